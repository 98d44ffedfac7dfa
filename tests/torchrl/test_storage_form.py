"""What test_against_torchrl.py does not reach of a buffer with storage=: other arguments, and what is refused."""

import copy
import functools
import io
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorage,
)
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import MultiStepTransform, RewardScaling
from torchrl.trainers import ReplayBufferTrainer

from gpureplay import EmptyBufferError, Field, Frames, Image, Keys
from gpureplay.torchrl import ReplayBuffer
from tests.manual import BLOCKS
from tests.torchrl.scenarios import assert_same
from tests.torchrl.streams import stream
from tests.torchrl.test_buffer import collector, counters

REWARD = ("next", "reward")


def grid(*size):
    return TensorDict(x=torch.arange(np.prod(size)).view(size), batch_size=size)


@pytest.fixture
def both(drop_in):
    """Ours and TorchRL's, each from arguments of its own, with this data."""

    def both(arguments, *writes, theirs=TensorDictReplayBuffer):
        pair = drop_in(**arguments()), theirs(**arguments())
        for buffer in pair:
            for data in writes:
                buffer.extend(data.clone())
        return pair

    return both


INDICES = [(1, 2), -1, [1, 0], slice(1, None), (slice(None), -2), (..., 0), (torch.tensor([1, 0]), np.array([-1, 2]))]
INDICES += [torch.tensor([False, True]), (None, 1), ([[0], [1]], [1, 2]), (range(2), 1)]


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_an_index_is_of_envs_and_then_time(both, index):
    ours, theirs = both(lambda: {"storage": LazyTensorStorage(8, ndim=2)}, grid(2, 3), grid(2, 3) + 10)
    expected = theirs[:].clone()
    assert_same(ours[index], expected[index])
    ours[index] = expected[index] = expected[index].exclude("index").set("x", -expected[index]["x"])
    assert_same(ours[:], expected)
    assert_same(ours.storage[3, [1, 0]], expected[[1, 0], 3])


@pytest.mark.parametrize("index", [1, (1, 2), (..., 0), [1, 0], (slice(None), 1)], ids=repr)
@pytest.mark.parametrize("dim_extend", [None, 1])
def test_rows_keep_their_other_batch_axes_and_those_names(both, index, dim_extend):
    data = grid(3, 3).refine_names("env", "time")  # With dim_extend, TorchRL's takes only square data.
    ours, theirs = both(lambda: {"storage": LazyTensorStorage(8), "dim_extend": dim_extend}, data)
    assert_same(ours[index], theirs[:][index])
    assert ours.sample(4).names == theirs.sample(4).names


def test_entries_are_read_and_assigned_by_key(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(8, ndim=2))
    buffer.extend(grid(2, 3))
    buffer["x"] = buffer["x"] * 2
    assert buffer["x"].tolist() == buffer.storage["x"].T.tolist() == [[0, 2, 4], [6, 8, 10]]


def test_a_write_that_is_longer_than_the_storage_leaves_its_newest_steps(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(5, ndim=2), sampler=SliceSampler(slice_len=3, end_key="end"))
    buffer.extend(grid(2, 4).set("end", torch.zeros(2, 4)))
    buffer.sample(3)
    buffer.extend(grid(2, 7).set("end", torch.zeros(2, 7)))
    assert (len(buffer), buffer["x"].tolist()) == (6, [[5, 6, 4], [12, 13, 11]])
    assert buffer.sample(90)["x"].view(-1, 3).unique(dim=0).tolist() == [[4, 5, 6], [11, 12, 13]]


def test_a_new_entry_widens_the_rows_in_the_middle_of_an_epoch(both):
    def arguments():
        return {"storage": LazyTensorStorage(5), "sampler": SamplerWithoutReplacement(shuffle=False), "batch_size": 2}

    pair = both(arguments, grid(4), grid(4) + 10)
    for buffer in pair:
        buffer.sample()
        buffer.extend(grid(1).set(("policy", "loc"), torch.ones(1, 2)))
    assert_same(*(torch.cat(list(buffer)) for buffer in pair))
    assert pair[0]["policy", "loc"][:, 0].tolist() == [0, 0, 0, 1, 0]


def test_a_tensor_storage_is_copied_and_then_overwritten_from_its_start(both):
    ours, theirs = both(lambda: {"storage": TensorStorage(grid(5))}, grid(2) + 10)
    assert (ours["x"].tolist(), ours.write_count) == (theirs["x"].tolist(), theirs.write_count)
    assert len(ours) == 5


def weights(buffer):
    sample = buffer.sample(300).cpu()
    index = sample["index"].reshape(300, -1)
    return dict(zip(map(tuple, index.tolist()), sample["priority_weight"].tolist(), strict=True))


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_the_arguments_of_the_prioritized_class(both, reduction):
    options = {"alpha": 0.7, "beta": 0.5, "eps": 0.1, "priority_key": ("loss", "error"), "reduction": reduction}
    data = grid(4).set(("loss", "error"), torch.tensor([1.0, 2, 3, 1]))
    pair = both(lambda: {"storage": LazyTensorStorage(4), **options}, data, theirs=TensorDictPrioritizedReplayBuffer)
    for buffer in pair:
        buffer.update_tensordict_priority(data[:1].set("index", [3]).set(("loss", "error"), [[1.0, 4.0]]))
    assert weights(pair[0]) == pytest.approx(weights(pair[1]))


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # TorchRL's
def test_positions_after_a_wrap_and_priorities_shaped_like_the_data(both):
    def arguments():
        return {"storage": LazyTensorStorage(4, ndim=2), "sampler": PrioritizedSampler(4, 1, 1)}

    pair = both(arguments, grid(2, 2), grid(2, 2))
    for scale, index in enumerate([torch.arange(4), torch.tensor([[1, 0], [1, 1], [0, 0], [0, 1]])], 1):
        for buffer in pair:
            buffer.update_priority(index, torch.tensor([[1.0, 2], [3, 4]]) + scale)
            buffer.sampler.update_priority(torch.tensor([-1, 0]), torch.tensor([9.0, 5]), storage=buffer.storage)
        assert weights(pair[0]) == pytest.approx(weights(pair[1]))


@pytest.mark.parametrize("through", ["buffer.sampler", "the sampler"])
def test_a_scheduler_anneals_beta_and_is_refused_alpha(drop_in, through):
    sampler = PrioritizedSampler(4, 1.0, 0.0)
    buffer = drop_in(storage=LazyTensorStorage(4), sampler=sampler)
    buffer.extend(grid(2).set("td_error", [1.0, 4.0]))
    sampler = buffer.sampler if through == "buffer.sampler" else sampler
    scheduler = LinearScheduler(sampler, "beta", 1.0, 2)
    scheduler.step()
    assert (buffer.beta, weights(buffer)) == (0.5, pytest.approx({(0,): 1, (1,): 0.5}))
    with pytest.raises(ValueError, match="a change of alpha"):
        LinearScheduler(sampler, "alpha", 0.0, 2).step()
        buffer.sample(1)


def test_transforms_run_in_order_and_in_their_directions(both):
    def arguments():
        return {"storage": LazyTensorStorage(4), "transform_factory": lambda: RewardScaling(1, 2, in_keys=[REWARD])}

    pair = both(arguments)
    for buffer in pair:
        buffer.append_transform(lambda data: data.set("seen", data[REWARD] + data["index"][..., None]))
        buffer.insert_transform(0, RewardScaling(0, 10, in_keys=[REWARD]))
        buffer.append_transform(RewardScaling(5, 1, in_keys=["observation"]), invert=True)
        buffer.extend(stream(range(3))[0])
    assert_same(pair[0][:], pair[1][:])
    sample = pair[0].sample(8).cpu()
    assert_same(sample, pair[1][sample["index"]])
    assert sample[REWARD].eq(21).all() and sample["observation"].min() >= 5


def test_multi_step_returns_run_over_a_state_that_the_policy_rewrites(both):
    data = stream(range(8), {"state": torch.rand(8, 2), ("next", "state"): torch.rand(8, 2)})[0]
    pair = both(lambda: {"storage": LazyTensorStorage(9), "transform": MultiStepTransform(3, 1.0)}, *data.split(2))
    assert_same(pair[0][:], pair[1][:])
    assert pair[0]["steps_to_next_obs"].tolist() == [3] * 5


def test_a_transform_that_reshapes_needs_the_info_apart(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(4), collate_fn=lambda data: data.reshape(2, 3))
    buffer.extend(grid(4))
    with pytest.raises(ValueError, match=r"include_info=False"):
        buffer.sample(6)
    sample, info = buffer.sample(6, return_info=True, include_info=False)
    assert sample["x"].flatten().equal(info["index"])


@pytest.mark.needs("cpu")
def test_a_generator_decides_the_samples():
    def sampled(seed):
        buffer = ReplayBuffer(storage=LazyTensorStorage(50), generator=torch.Generator().manual_seed(seed))
        buffer.extend(grid(50))
        return buffer.sample(20)["x"].tolist()

    assert sampled(1) == sampled(1) != sampled(2)


@pytest.mark.needs("cpu")
def test_factories_subclasses_and_options_that_ask_for_nothing_are_taken():
    class Counting(ReplayBuffer):
        def __init__(self):
            inert = {"pin_memory": False, "prefetch": 0, "shared": False, "collate_fn": None, "sync": True}
            parts = {"storage": lambda: LazyTensorStorage(4, device="auto"), "sampler": RandomSampler}
            super().__init__(**parts, writer=TensorDictRoundRobinWriter(), batch_size=2, **inert)
            self.samples = 0

        def sample(self):
            self.samples += 1
            return super().sample()

    buffer = Counting()
    buffer.extend(grid(1))
    twin = copy.deepcopy(buffer)
    assert (next(iter(twin))["x"].tolist(), twin.samples, buffer.samples) == ([0, 0], 1, 0)


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_by_itself(drop_in, extend_buffer):
    buffer = drop_in(storage=LazyTensorStorage(100, ndim=2), sampler=SliceSampler(slice_len=4))
    list(collector(counters((9,)), 2, batches=2, replay_buffer=buffer, extend_buffer=extend_buffer))
    assert (buffer.storage.shape, buffer.sample(4)["observation"].diff(dim=0).tolist()) == ((4, 2), [[1]] * 3)


def test_a_trainer_samples_and_sets_priorities(drop_in):
    hook = ReplayBufferTrainer(drop_in(storage=LazyTensorStorage(2), alpha=1, beta=1), 20, flatten_tensordicts=True)
    hook.extend(stream(range(2)))
    sample = hook.sample(None)
    hook.update_priority(sample.set("td_error", sample["observation"] + 1))
    assert weights(hook.replay_buffer) == pytest.approx({(0,): 1, (1,): 0.5})


def test_fields_and_images_apply(drop_in):
    options = {"fields": {"x": Field(store=torch.int8)}, "images": {"pixels": Image(dtype=torch.float32, scale=0.5)}}
    buffer = drop_in(storage=LazyTensorStorage(4), **options)
    buffer.extend(grid(1).set("pixels", torch.ones(1, 2, 2, dtype=torch.uint8)))
    assert buffer.sample(1)["pixels"].eq(0.5).all() and buffer[0]["x"].dtype is torch.int64
    with pytest.raises(ValueError, match="read through an Image"):
        buffer[:] = buffer[:]


SAMPLERS = {
    "slices": lambda: SliceSampler(slice_len=2),
    "short slices": lambda: SliceSampler(slice_len=2, strict_length=False),
    "prioritized slices": lambda: PrioritizedSliceSampler(8, 1, 1, slice_len=2),
    "epochs": SamplerWithoutReplacement,
}


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_restored_buffer_continues_exactly(drop_in, sampler, way):
    first, second = (drop_in(storage=LazyTensorStorage(8), sampler=SAMPLERS[sampler](), seed=seed) for seed in (1, 2))
    data = stream(range(12), {"episode": [0] * 5 + [1] + [2] * 6, "td_error": torch.arange(12.0) + 1})[0]
    first.extend(data[:3])
    first.empty()
    first.extend(data[:10])
    first.sample(4)
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for buffer in (first, second):
        buffer.extend(data[10:])
    for _ in range(2):
        assert_same(second.sample(40), first.sample(40))


def test_slices_follow_an_assignment_and_wait_for_a_long_enough_trajectory(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(4), sampler=SliceSampler(slice_len=3, cache_values=True))
    buffer.extend(grid(4).set("episode", [0.5, 0.5, 0.5, 0.75]))
    assert set(buffer.sample(60)["x"].tolist()) == {0, 1, 2}
    buffer["episode"] = torch.tensor([0.5, 0.75, 0.75, 0.75])
    assert set(buffer.sample(60)["x"].tolist()) == {1, 2, 3}
    buffer.extend(grid(2).set("episode", [1.0, 1.0]))
    with pytest.raises(EmptyBufferError, match="sufficient length"):  # A GPU has found a slice before.
        buffer.sample(3)
    buffer.add(grid(3).set("episode", [1.0] * 3)[2])
    assert buffer.sample(3)["x"].tolist() == [0, 1, 2]


def test_slices_keep_the_shape_of_flags_and_end_at_a_tensor_storages_last_row(drop_in):
    data = grid(5).set(("next", "done"), torch.arange(5) == 1)
    sample = drop_in(storage=TensorStorage(data), sampler=SliceSampler(slice_len=2)).sample(120)
    assert sample["x"].view(-1, 2).unique(dim=0).tolist() == [[0, 1], [2, 3], [3, 4]]
    assert sample["next", "done"].tolist() == sample["next", "truncated"].tolist() == [False, True] * 60


@pytest.mark.needs("speed")
@pytest.mark.parametrize("sampler", [SliceSampler, functools.partial(PrioritizedSliceSampler, 1, 1, 1)])
def test_the_trajectories_of_many_rows_are_found(drop_in, sampler):
    """They are read in blocks, and the only long one lies across the end of the first."""
    data = grid(70_000)
    data["episode"] = data["x"].where((data["x"] - 2**16).abs() > 1, -1)
    buffer = drop_in(storage=LazyTensorStorage(70_000), sampler=sampler(slice_len=3))
    buffer.extend(data)
    assert buffer.sample(6)["x"].tolist() == [2**16 - 1, 2**16, 2**16 + 1] * 2


def test_a_span_is_cut_to_a_short_trajectory(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(4), sampler=SliceSampler(slice_len=3, strict_length=False, span=2))
    buffer.extend(grid(2).set("episode", [0, 1]))
    sample = buffer.sample(90)
    assert sample["next", "truncated"].tolist() == [[True]] * 30 and set(sample["x"].tolist()) == {0, 1}


def test_with_envs_each_row_of_a_reshaped_sample_gets_its_priorities_reduced(drop_in):
    sampler = PrioritizedSliceSampler(4, 1, 1, reduction="sum", slice_len=1, end_key="x")
    buffer = drop_in(storage=LazyTensorStorage(4, ndim=3), sampler=sampler)
    buffer.extend(grid(2, 1, 2).set("td_error", torch.ones(2, 1, 2, 2)))
    rows = TensorDict(index=[[[0, 0, 1], [1, 0, 0]]], td_error=[[[1.0, 3], [4, 4]]], batch_size=[1, 2])
    buffer.update_tensordict_priority(rows)
    assert weights(buffer) == pytest.approx({(0, 0, 0): 1, (0, 0, 1): 0.5, (1, 0, 0): 0.25, (1, 0, 1): 1})


def test_slices_need_an_entry_that_the_sampler_knows(drop_in):
    unnamed, named = (
        drop_in(storage=LazyTensorStorage(4), sampler=SliceSampler(slice_len=2, traj_key=key))
        for key in (None, "episode_index")
    )
    for buffer in (unnamed, named):
        buffer.extend(grid(4).set("episode_index", [0, 0, 1, 1]))
    with pytest.raises(ValueError, match=r"'episode_index'.*SliceSampler\(traj_key="):
        unnamed.sample(2)
    assert named.sample(60)["x"].view(-1, 2).unique(dim=0).tolist() == [[0, 1], [2, 3]]


class OwnSampler(RandomSampler):
    pass


def filled(storage):
    storage.set(range(2), grid(2))
    return storage


REFUSED = {
    "storage=ListStorage": lambda: {"storage": ListStorage(4)},
    "holds rows already": lambda: {"storage": filled(LazyMemmapStorage(4))},
    "sampler=OwnSampler": lambda: {"sampler": OwnSampler()},
    "sampler=SliceSamplerWithoutReplacement": lambda: {"sampler": SliceSamplerWithoutReplacement(slice_len=2)},
    "max_priority_within_buffer": lambda: {"sampler": PrioritizedSampler(4, 1, 1, max_priority_within_buffer=True)},
    "fragmented": lambda: {"sampler": SliceSampler(slice_len=2, fragmented=True)},
    "ends=": lambda: {"sampler": SliceSampler(slice_len=2, ends=torch.ones(4).bool(), cache_values=True)},
    "trajectories=": lambda: {"sampler": SliceSampler(slice_len=2, trajectories=torch.ones(4), cache_values=True)},
    "multiple of num_slices=2": lambda: {"sampler": SliceSampler(num_slices=2), "batch_size": 3},
    "writer=TensorDictMaxValueWriter": lambda: {"writer": TensorDictMaxValueWriter(rank_key="x")},
    "generations": lambda: {"writer": TensorDictRoundRobinWriter(track_generations=True)},
    "'shared'": lambda: {"shared": True},
    "'sync'": lambda: {"alpha": 1, "sync": False},
    "'checkpointer'": lambda: {"checkpointer": object()},
    "'consume_after_n_samples'": lambda: {"consume_after_n_samples": 1},
    "'sample_unit'": lambda: {"sample_unit": object()},
    "'service_backend'": lambda: {"service_backend": "ray"},
    "'colour'": lambda: {"colour": None},
    "reduction must be": lambda: {"alpha": 1, "reduction": "none"},
    "beta goes either": lambda: {"sampler": PrioritizedSampler(4, 1, 1), "beta": 0.4},
    "alpha goes either": lambda: {"sampler": SliceSampler(slice_len=2), "alpha": 1},
    "seed or generator": lambda: {"generator": torch.Generator()},
    "capacity does not go": lambda: {"capacity": 4},
    "n_step does not go": lambda: {"n_step": 3, "gamma": 0.9},
    "frames does not go": lambda: {"frames": Frames(2)},
    "keys does not go": lambda: {"keys": Keys(obs="pixels")},
    "needs storage=": lambda: {"storage": None},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(drop_in, name):
    with pytest.raises((TypeError, ValueError), match=name):
        drop_in(**{"storage": LazyTensorStorage(4)} | REFUSED[name]())


@pytest.mark.parametrize("name", ["_eps", "_max_priority_within_buffer", "_fetch_traj"])
def test_a_private_setting_that_is_gone_is_not_guessed(drop_in, name):
    sampler = PrioritizedSliceSampler(4, 1, 1, slice_len=2)
    delattr(sampler, name)
    with pytest.raises(TypeError, match=name):
        buffer = drop_in(storage=LazyTensorStorage(4), sampler=sampler)
        buffer.extend(stream(range(2))[0])
        buffer.sample(2)


def test_misuse_names_the_cause_and_changes_nothing(drop_in, make):
    buffer = drop_in(storage=LazyTensorStorage(8, ndim=2), alpha=1, beta=1)
    with pytest.raises(EmptyBufferError):
        buffer.sample(2)
    with pytest.raises(TypeError, match="only tensors"):
        buffer.extend(grid(3, 2).set_non_tensor("task", "lift"))
    buffer.extend(grid(2, 3))
    for call, error, message in [
        (lambda: buffer.extend(grid(6)), ValueError, "too few axes for ndim=2"),
        (lambda: buffer.extend(grid(3, 2)), ValueError, r"batch size \[2\], as in its first write"),
        (lambda: buffer.extend(grid(2, 1).rename_key_("x", "y")), ValueError, "must have the fields"),
        (lambda: buffer.extend(grid(2, 1).update({"x": torch.ones(2, 1, 3), "y": [[0], [0]]})), ValueError, "shape"),
        (lambda: buffer.add({"x": 1}), TypeError, "must be a TensorDict"),
        (lambda: buffer[0, 3], IndexError, "beyond the storage"),
        (lambda: buffer[2], IndexError, "out of bounds"),
        (lambda: buffer.__setitem__(0, grid(2)), ValueError, r"batch size \[3\], but the data has \[2\]"),
        (lambda: buffer.update_priority(([0], [2]), 9.0), IndexError, "beyond the storage"),
        (lambda: buffer.update_priority([0.5], 9.0), TypeError, "must be integers"),
        (lambda: buffer.update_priority([0, 1], [9.0] * 3), ValueError, "priorities must have shape"),
        (lambda: buffer.update_tensordict_priority(buffer[:].set("td_error", buffer["x"])), ValueError, "a sample's"),
        (lambda: buffer.sampler.default_priority, AttributeError, "only its settings"),
        (lambda: buffer.dumps, AttributeError, "state_dict"),
        (lambda: buffer.load_state_dict(make(8).state_dict()), ValueError, "with a capacity"),
        (lambda: make(8).load_state_dict(buffer.state_dict()), ValueError, "with storage="),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (buffer["x"].tolist(), buffer.write_count) == ([[0, 1, 2], [3, 4, 5]], 3)
    assert set(weights(buffer).values()) == {1}


@pytest.mark.needs("cpu")
def test_the_blocks_of_the_docs():
    slices, n_step = ({} for _ in range(2))
    for code, variables in zip(BLOCKS["torchrl"].values(), (slices, n_step), strict=True):
        exec(code, variables)
    assert (slices["buffer"].storage.shape, slices["slices"].shape) == ((24, 2), (8, 4))
    assert (slices["slices"]["collector", "traj_ids"].diff() == 0).all()
    assert len(n_step["buffer"]) == 48 and n_step["buffer"].sample()["priority_weight"].std() > 0
