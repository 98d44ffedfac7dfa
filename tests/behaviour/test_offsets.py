"""Each field at its own time offsets."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from gpureplay import EmptyBufferError, Feed, Field, Frames, Hindsight, Image, Keys, Mix, Prioritized
from tests.behaviour.helpers import assert_same, everything, filled, transitions

CHUNKS = {"x": [-1, 0, 2], "y": 1}


def steps(count=12, episode=4):
    """Row t has x = t + 1 and y = -x."""
    x = np.arange(1, count + 1)
    return {"x": x, "y": -x.astype(np.float32), "terminated": x % episode == 0}


def assert_chunks(batch, episode=4):
    """The batch was read from `steps` with CHUNKS."""
    ids = batch.ids.cpu()[..., None]
    first, wanted = ids - ids % episode, ids + torch.tensor([-1, 0, 2, 1])
    nearest = wanted.clamp(first, first + episode - 1)
    assert_same(batch["x"], nearest[..., :3] + 1)
    assert_same(batch["y"], -(nearest[..., 3] + 1).float())
    assert_same(batch.valid, {"x": (nearest == wanted)[..., :3], "y": (nearest == wanted)[..., 3]})


@pytest.mark.tour
def test_offsets_stop_at_an_episodes_live_rows(target):
    buffer = filled(target.replay(6), steps(7))  # Row 0 has left, and the second episode is not over.
    offsets, ids = {"x": [2, -1, 0, -1]}, [1, 3, 4, 6, 0, 7]
    edge, zero = (buffer.get(ids, offsets=offsets, pad=pad) for pad in ("edge", "zero"))
    assert edge["x"].tolist() == [[4, 2, 2, 2], [4, 3, 4, 3], [7, 5, 5, 5], [7, 6, 7, 6], [0] * 4, [0] * 4]
    assert zero["x"].tolist() == [[4, 0, 2, 0], [0, 3, 4, 3], [7, 0, 5, 0], [0, 6, 7, 6], [0] * 4, [0] * 4]
    for batch in (edge, zero):
        assert_same(batch.valid, {"x": zero["x"] != 0})
        assert batch["y"].tolist() == [-2, -4, -5, -7, 0, 0]


def test_the_furthest_and_the_most_offsets(target):
    buffer = filled(target.replay(12), steps())
    batch = buffer.get([5], offsets={"x": [-(2**16), 2**16], "y": range(-2048, 2048)})
    assert batch["x"].tolist() == [[5, 8]]
    assert batch["y"].tolist() == [[-5] * 2048 + [-6, -7] + [-8] * 2046]
    assert batch.valid["y"].nonzero()[:, 1].tolist() == [2047, 2048, 2049, 2050]


@pytest.mark.parametrize("envs", [1, 3])
def test_long_episodes_in_a_ring_that_has_wrapped(target, envs):
    t = torch.arange(250)[:, None].expand(-1, envs)
    buffer = filled(target.replay(150 * envs, num_envs=envs), {"x": t, "truncated": t == 199 - torch.arange(envs)})
    ids = buffer.ids().cpu()[::7]
    t, end = ids[:, None] // envs, 200 - ids[:, None] % envs
    expected = (t + torch.arange(-70, 71, 5)).clamp(end.where(t >= end, 100), torch.where(t >= end, 249, end - 1))
    assert_same(buffer.get(ids, offsets={"x": range(-70, 71, 5)})["x"], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"uniform": True},
        {"uniform": True, "by": "episode"},
        {"among": [2, 3, 99]},
        {"uniform": True, "replace": False},
    ],
    ids=str,
)
def test_offsets_change_neither_the_ids_nor_the_attributes(target, options):
    buffer = filled(target.replay(12, priority=Prioritized()), steps(), priorities=np.arange(1.0, 13))
    plain, batch = copy.deepcopy(buffer).sample((2, 5), **options), buffer.sample((2, 5), offsets=CHUNKS, **options)
    assert_chunks(batch)
    for name in ("ids", "weights", "mask", "steps"):
        assert_same(getattr(batch, name), getattr(plain, name))
    assert not hasattr(plain, "valid")


def test_a_field_with_offsets_is_neither_summed_nor_from_the_last_step(target):
    buffer = filled(target.replay(8), transitions([0, 1, 2, 3], reward=[1, 2, 4, 8]))
    batch = buffer.get([0], n_step=3, gamma=0.5, offsets={"reward": [0, 1], "next_obs": 0})
    assert (batch["reward"].tolist(), batch["next_obs"].tolist(), batch.discounts.tolist()) == ([[1, 2]], [1], [0.125])
    batch = buffer.get([0], n_step=3, gamma=0.5, offsets={"obs": [1]})
    assert (batch["reward"].tolist(), batch["next_obs"].tolist(), batch["obs"].tolist()) == ([3], [3], [[1]])


def test_a_reset_that_only_the_observations_show_ends_the_offsets(target):
    buffer = filled(target.replay(8), transitions([0, 1]))
    assert everything(buffer, offsets={"obs": 1})["obs"].tolist() == [1, 1]
    buffer.extend(transitions([2, 7, 8]))
    assert everything(buffer, offsets={"obs": 1})["obs"].tolist() == [1, 2, 2, 8, 8]


def test_offsets_are_refused_while_a_flag_has_no_role(target):
    step = {"x": np.arange(3), "done": np.arange(3) == 1}
    with pytest.raises(ValueError, match="'done' may end episodes"):
        filled(target.replay(8), step).sample(2, offsets={"x": [0, 1]})
    buffer = filled(target.replay(8, keys=Keys(terminated="done")), step)
    assert everything(buffer, offsets={"x": 1})["x"].tolist() == [1, 1, 2]


def test_paths_fields_and_stored_forms(target):
    x = torch.arange(4.0)
    fields = {("obs", "half"): Field(store=torch.float16), "state": Field(batch_dim=1)}
    step = {"obs": {"half": x, "own": x}, "state": torch.stack([x, -x])[..., None], "x": x}
    buffer = filled(target.replay(4, fields=fields), step)
    offsets = {("obs", "own"): -1, "obs": [0, 1], "state": [1, 0, 3], "x": [3]}
    batch = buffer.get([1, 2], offsets=offsets, fields=["obs", "state"])
    state = torch.tensor([[2.0, 1, 3], [3, 2, 3]])
    obs = {"half": torch.tensor([[1.0, 2], [2, 3]]), "own": x[:2]}
    assert_same(batch, {"obs": obs, "state": torch.stack([state, -state])[..., None]})
    assert batch.valid.keys() == offsets.keys()
    assert batch.valid["obs", "own"].tolist() == [True, True]
    assert batch.valid["x"].tolist() == [[False], [False]]


def test_keys_with_the_same_steps_have_their_own_validity(target):
    batch = filled(target.replay(12), steps()).get([2], offsets={"x": range(3), "y": [0, 1, 2], "terminated": range(3)})
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([[3, 4, 4]], [[-3, -4, -4]])
    batch.valid["x"].zero_()
    assert batch.valid["y"].tolist() == batch.valid["terminated"].tolist() == [[True, True, False]]


def test_frames_without_next_obs_are_read_in_pairs(target):
    step = {"obs": np.array([[1], [2], [3], [7]], np.uint8), "terminated": np.arange(4) == 2}
    batch = filled(target.replay(8, frames=Frames(2, stacked=False)), step).get([0, 2], offsets={"obs": [0, 1]})
    assert batch["obs"][..., 0].tolist() == [[[1, 1], [1, 2]], [[2, 3], [2, 3]]]
    assert batch.valid["obs"].tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("shared", [False, True])
def test_each_place_draws_its_own_shift_unless_it_is_shared(target, shared):
    buffer = filled(target.replay(4), {"obs": torch.arange(64, dtype=torch.uint8).view(1, 8, 8)})
    obs = buffer.sample(8, offsets={"obs": [0, 0, 0]}, images={"obs": Image(shift=3, shared=shared)})["obs"].cpu()
    assert (obs == obs[:, :1]).all() == shared
    assert not (obs == obs[:1]).all()


@pytest.mark.parametrize("time_major", [False, True])
def test_offsets_take_the_place_of_a_windows_time_axis(target, time_major):
    buffer = filled(target.sequences(12, 3, boundary="pad"), steps())
    for pad, last in [("edge", 4), ("zero", 0)]:
        batch = buffer.get([0, 2], offsets={"x": [2, 0], "y": 0}, pad=pad, time_major=time_major)
        x, valid, flags = (t.T if time_major else t for t in (batch["x"], batch.valid["x"], batch["terminated"]))
        assert (x.tolist(), valid.tolist()) == ([[3, 1], [last, 3]], [[True, True], [False, True]])
        assert (batch["y"].tolist(), batch.valid["y"].tolist(), flags.shape) == ([-1, -3], [True, True], (2, 3))


def test_the_offsets_of_a_crossing_window_run_over_flags_as_it_does(target):
    batch = filled(target.sequences(12, 3, boundary="cross"), steps()).get([3], offsets={"x": 2})
    assert (batch["x"].tolist(), batch.valid["x"].tolist()) == ([6], [True])


def test_a_refill_keeps_its_tensors_and_takes_other_steps(target):
    buffer = filled(target.replay(12), steps())
    batch = buffer.sample(9, offsets={"y": 3, "x": [0, 0, 0]}, pad="zero")
    valid = batch.valid.pop("x")
    assert buffer.sample(9, offsets=CHUNKS, out=batch) is batch
    assert batch.valid["x"] is valid
    assert_chunks(batch)
    for offsets in (None, {"x": [0, 1], "y": 1}, {"x": [0, 1, 2], "terminated": 1}):
        with pytest.raises(ValueError, match="out holds offsets"):
            buffer.sample(9, offsets=offsets, out=batch)


def test_validity_goes_wherever_a_batch_does(target):
    batch = filled(target.replay(12), steps()).sample(9, offsets=CHUNKS)
    for other in (tree_map(torch.clone, batch), pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
        assert_chunks(other)
    assert batch.to("meta").valid["x"].is_meta
    assert_same(batch.valid, batch.to_numpy(attributes=True)["valid"])


def test_iterators_and_feeds_take_offsets(target):
    buffer = filled(target.replay(12), steps())
    passed = [*buffer.epochs(5, offsets=CHUNKS)]
    assert sorted(i for batch in passed for i in batch.ids.tolist()) == [*range(12)]
    with buffer.batches(9, offsets=CHUNKS) as batches, Feed(buffer) as feed:
        for batch in (*passed, next(batches), feed.sample(9, offsets=CHUNKS), buffer.get([], offsets=CHUNKS)):
            assert_chunks(batch)


@pytest.mark.parametrize("size", [7, (2, 7), pytest.param((2, 50_000), marks=pytest.mark.needs("cpu"))], ids=str)
def test_a_mix_takes_offsets(target, size):
    mix = Mix([filled(target.replay(12), dict(order(steps().items()))) for order in (list, reversed)], [1, 2])
    assert_chunks(batch := mix.sample(size, offsets=CHUNKS))
    assert_chunks(mix.sample(size, offsets=CHUNKS, out=batch))


def test_a_mix_of_time_major_windows_takes_offsets(target):
    buffers = [filled(target.sequences(12, 3, boundary="pad"), steps()) for _ in range(2)]
    options = {"offsets": {"x": [2, 0], "y": 1}, "time_major": True}
    batch = Mix(buffers, [1, 2]).sample((2, 5), **options)
    expected = buffers[0].get(batch.ids, **options)
    assert_same(batch, expected)
    assert_same(batch.valid, expected.valid)


@pytest.mark.parametrize("held", [tuple, np.array, torch.tensor, lambda steps: [*np.array(steps, np.int8)]])
def test_steps_as_users_hold_them(target, held):
    assert_chunks(everything(filled(target.replay(12), steps()), offsets={"y": np.int64(1), "x": held([-1, 0, 2])}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [0, 1]}, "offsets must map"),
        ({"offsets": {"z": 0}}, "offsets names field 'z'"),
        ({"offsets": {1.5: 0}}, "a key of offsets"),
        ({"offsets": {"x": 0, ("x",): 1}}, "field 'x' twice"),
        *[({"offsets": {"x": bad}}, r"offsets\['x'\] is empty") for bad in ([], range(0), np.zeros(0, int))],
        *[
            ({"offsets": {"x": bad}}, r"offsets\['x'\] must be a whole number")
            for bad in (1.0, True, None, "1", b"1", [0, 1.0], [True], [[0]], {0}, slice(2), iter([0]), np.ones(2))
        ],
        *[({"offsets": {"x": bad}}, r"offsets\['x'\] has .* at most 65,536") for bad in (2**16 + 1, [0, -(2**70)])],
        *[({"offsets": {"x": bad}}, r"offsets\['x'\] has more than 4,096") for bad in ([0] * 4097, range(10**30))],
        ({"offsets": {"x": 1}, "pad": "repeat"}, "pad must be"),
        ({"pad": None}, "pad must be"),
        ({"offsets": {"x": 1}, "hindsight": Hindsight(torch.sub)}, r"hindsight .* offsets\['x'\]"),
        ({"offsets": {"x": range(4096)}, "batch_size": 2**19}, r"offsets\['x'\] .* at most 524,287 entries"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(target, options, message):
    buffer, twin = (filled(target.replay(12), steps()) for _ in range(2))
    for each in (buffer, twin):
        each.sample(8, offsets={"x": 1})  # True and 1.0 must not find its plan.
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.sample(**{"batch_size": 8} | options)
    assert_same(buffer.sample(8).ids, twin.sample(8).ids)


@pytest.mark.parametrize("step", [-1, 3])
def test_offsets_outside_a_window_are_refused(target, step):
    with pytest.raises(ValueError, match=rf"offsets\['x'\] has {step}, .* range\(3\)"):
        filled(target.sequences(12, 3, boundary="pad"), steps()).sample(2, offsets={"x": [0, step]})


def test_an_empty_buffer_has_nothing_to_read(target):
    buffer = filled(target.replay(12), steps())
    buffer.clear()
    with pytest.raises(EmptyBufferError):
        buffer.sample(2, offsets=CHUNKS)
    batch = buffer.get([0, 11, -1, 2**63 - 1], offsets=CHUNKS)
    assert not (batch["x"].any() or batch["y"].any() or batch.valid["x"].any() or batch.valid["y"].any())


@pytest.mark.needs("cpu")
def test_threads_share_a_large_copy(target):
    x, threads = torch.arange(200.0)[:, None].expand(-1, 100), torch.get_num_threads()
    buffer = filled(target.replay(200), {"x": x, "y": -x, "wide": x.repeat(1, 3)})
    torch.set_num_threads(3)
    try:
        batches = [buffer.sample(1000, offsets={"x": range(5), "wide": [-3, 0]}) for _ in range(3)]
    finally:
        torch.set_num_threads(threads)
    for batch in batches:
        rows = (batch.ids[:, None] + torch.tensor([*range(5), -3, 0])).clamp(0, 199)
        assert_same(batch, {"x": x[rows[:, :5]], "y": -x[batch.ids], "wide": x.repeat(1, 3)[rows[:, 5:]]})
