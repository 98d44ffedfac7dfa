"""`Mix`: one batch from several buffers."""

import pickle
import weakref

import numpy as np
import pytest
import torch

from gpureplay import EmptyBufferError, Field, Frames, Hindsight, Image, Mix, _mix
from gpureplay._store import store_of
from tests.behaviour.helpers import PROPORTIONAL, assert_close, assert_same, filled, not_interpreted, numbered

FIELDS = {"state": Field(batch_dim=1)}


def steps(seed, count=12):
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(count + 2, 4, 6), dtype=np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    return {
        "obs": stacks[:-1],
        "next_obs": stacks[1:],
        "action": {"arm": rng.random((count, 3), np.float32), "grip": rng.random(count) < 0.5},
        "state": rng.random((2, count, 4), np.float32),
        "reward": rng.integers(9, size=count).astype(np.float32),
        "terminated": np.arange(count) % 5 == 4,
    }


def unlike_buffers(make):
    """They differ in all that a batch does not show, the order of their fields included."""
    online = filled(make(12, frames=Frames(2, spare=1), priority=PROPORTIONAL, fields=FIELDS), steps(0))
    online.update_priorities(online.ids(), 1.0 + online.ids())
    demonstrations = make(30, num_envs=2, fields=FIELDS)
    demonstrations.extend_episodes([dict(reversed(steps(1).items()))])
    return [online, demonstrations]


def assert_rows_are_their_buffers(batch, buffers, counts, **options):
    assert_same(batch.source, torch.repeat_interleave(torch.tensor(counts)).expand_as(batch.ids))
    axis, start = batch.ids.ndim - 1, 0
    for buffer, count in zip(buffers, counts, strict=True):
        ids = batch.ids.narrow(axis, start, count)
        expected = buffer.get(ids, **options)
        assert expected.mask.any()
        ahead = int(options.get("time_major", False))

        def part(leaf, dim, start=start, count=count):
            if isinstance(leaf, dict):
                return {name: part(child, dim) for name, child in leaf.items()}
            return leaf.narrow(dim, start, count)

        assert_same({k: part(v, axis + ahead + (k == "state")) for k, v in batch.items()}, dict(expected))
        for name in set(expected._names) - {"weights"}:
            assert_same(part(getattr(batch, name), axis + ahead * (name in ("mask", "first"))), getattr(expected, name))
        start += count


@pytest.mark.parametrize("size", [8, (3, 8)], ids=["flat", "slices"])
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": 3, "gamma": 0.5},
        {"fields": ["obs", ("action", "arm")], "images": {"obs": Image(dtype=torch.half)}},
    ],
    ids=["plain", "n-step", "chosen"],
)
def test_each_section_is_what_its_buffer_gives(target, monkeypatch, size, wide, options):
    if target.is_slow and (wide, size) != (True, (3, 8)):
        pytest.skip("too slow for this target")
    monkeypatch.setattr(_mix, "_GATHERED_BYTES", 0 if wide else 1 << 30)
    buffers = unlike_buffers(target.replay)
    mix = Mix(buffers, [5, 3])
    batch = mix.sample(size, beta=1.0, **options)
    assert_rows_are_their_buffers(batch, buffers, [5, 3], **options)
    masses = 1.0 + batch.ids[..., :5]
    assert_close(batch.weights, torch.cat([masses.min() / masses, torch.ones_like(batch.weights[..., 5:])], -1))
    addresses, before = [x.data_ptr() for x in (batch["obs"], batch.ids, batch.source)], batch.ids.clone()
    mix.shares = [2, 6]
    assert mix.sample(size, out=batch, **options) is batch
    assert [x.data_ptr() for x in (batch["obs"], batch.ids, batch.source)] == addresses
    assert not torch.equal(batch.ids, before)
    assert_rows_are_their_buffers(batch, buffers, [2, 6], **options)


@not_interpreted
@pytest.mark.parametrize("size", [6, (2, 6)], ids=["flat", "slices"])
@pytest.mark.parametrize("time_major", [False, True])
def test_windows_are_mixed_too(target, monkeypatch, size, time_major):
    monkeypatch.setattr(_mix, "_GATHERED_BYTES", 0)
    buffers = unlike_buffers(lambda capacity, **options: target.sequences(capacity, 3, boundary="pad", **options))
    batch = Mix(buffers, [2, 1]).sample(size, time_major=time_major)
    assert_rows_are_their_buffers(batch, buffers, [4, 2], time_major=time_major)


@not_interpreted
@pytest.mark.parametrize("size", [32, (2, 32)], ids=["flat", "slices"])
def test_kernels_write_images_straight_to_the_batch(target, monkeypatch, size):
    rows = [{"obs": np.full((4, 3, 80, 80), k, np.uint8), "state": np.ones((2, 4, 1))} for k in (1, 2)]
    buffers = [filled(target.replay(4, fields=FIELDS), each) for each in rows]
    copied, copy = [], torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, values: copied.append(values.dtype) or copy(to, values))
    batch = Mix(buffers, [1, 1]).sample(size, images={"obs": Image(shift=2, dtype=torch.float32)})
    assert set(copied) == {torch.float64}  # the state, whose sections are not one run of memory
    assert (batch["obs"] == batch.source[..., None, None, None] + 1).all()


def counting_buffers(target, count=2, **options):
    return [filled(target.replay(9, **options), numbered(9, start=100 * k)) for k in range(count)]


@not_interpreted
@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [
        ([0.5, 0.5], 7, [4, 3]),
        ([0.7, 0.2, 0.1], 10, [7, 2, 1]),
        ([1, 1, 1], 2, [1, 1, 0]),
        (np.array([0.01, 0.64, 0.35]), 10, [0, 6, 4]),
        (torch.tensor([0, 3]), 1, [0, 1]),
    ],
)
def test_shares_are_as_exact_as_whole_numbers_allow(target, shares, size, counts):
    batch = Mix(counting_buffers(target, len(counts)), shares).sample((2, size))
    assert [row.bincount(minlength=len(counts)).tolist() for row in batch.source] == [counts, counts]
    assert torch.equal(batch["x"], 100 * batch.source + batch.ids)


def test_priorities_go_to_each_rows_own_buffer(target):
    buffers = [*counting_buffers(target, priority=PROPORTIONAL), *counting_buffers(target, 1)]
    mix = Mix(buffers, [1, 1, 1])
    batch = mix.sample((2, 3), among=[[1], range(2, 3), None])
    mix.update_priorities(batch, np.array([[[9], [9], [np.nan]], [[5], [7], [np.nan]]]))
    assert [buffer.priorities([1, 2]).tolist() for buffer in buffers[:2]] == [[5, 1], [1, 7]]
    for buffer in buffers:
        buffer.check()
    with pytest.raises(ValueError, match="priorities"):
        mix.update_priorities(batch, [1.0, 2.0])
    for other in (batch.ids, buffers[0].sample(2)):
        with pytest.raises(TypeError, match=r"the batch that Mix\.sample returned"):
            mix.update_priorities(other, 1.0)


def test_a_batch_of_other_buffers_sets_no_priority(target):
    buffers = counting_buffers(target, priority=PROPORTIONAL)
    mix = Mix(buffers, [1, 1])
    batch = mix.sample(2, among=[[1], [2]])
    with pytest.raises(ValueError, match="the Mix that drew it"):
        Mix(buffers[::-1], [1, 1]).update_priorities(batch, [8.0, 9.0])
    Mix(buffers, [3, 1]).update_priorities(batch, [5.0, 7.0])
    assert [buffer.priorities([1, 2]).tolist() for buffer in buffers] == [[5, 1], [1, 7]]


@not_interpreted
def test_draws_without_replacement_and_hindsight_work_in_each_buffer(target):
    def buffer(start):
        t = np.arange(start, start + 6, dtype=np.float32)
        seen = [{"achieved_goal": at, "desired_goal": t * 0 - 1} for at in (t, t + 1)]
        return filled(target.replay(6), {"obs": seen[0], "next_obs": seen[1], "reward": t * 0})

    mix, batch = Mix([buffer(0), buffer(100)], [1, 1]), None
    for _ in range(2):
        batch = mix.sample((2, 6), replace=False, hindsight=Hindsight(torch.sub, share=1), out=batch)
        assert sorted(batch["obs", "achieved_goal"].view(-1).tolist()) == [*range(6), *range(100, 106)]
        assert torch.equal(batch["obs", "desired_goal"], 100.0 * batch.source + batch.goal_ids + 1)
        assert torch.equal(batch["reward"], (batch.ids - batch.goal_ids).float())
    assert not hasattr(mix.sample((2, 6), out=batch), "goal_ids")


def test_an_empty_buffer_is_named_unless_its_share_is_zero(target):
    mix = Mix([*counting_buffers(target, 1), target.replay(4)], [1, 1])
    with pytest.raises(EmptyBufferError, match=r"buffers\[1\].*share of 0"):
        mix.sample(4)
    mix.shares = [1, 0]
    assert mix.sample(4).source.tolist() == [0] * 4
    mix.buffers[1].add({"x": [1, 2]})
    with pytest.raises(ValueError, match=r"'x' is torch.int64\[B\] in buffers\[0\], and torch.int64\[B, 2\] in"):
        mix.sample(4)


def test_misuse_is_refused(target):
    one, other = counting_buffers(target)
    cases = [
        (one, [1], TypeError, "buffers must be a list"),
        ([], [], TypeError, "buffers must be a list"),
        ([one, target.sequences(4, 2, boundary="pad")], [1, 1], ValueError, "one class"),
        ([one, filled(target.replay(2), {"x": [1], "y": [2]})], [1, 1], ValueError, "'y' is missing"),
        ([one, other], [1], ValueError, "each of the 2 buffers"),
        ([one, other], [1, -1], ValueError, r"shares\[1\]"),
        ([one, other], [1, float("nan")], ValueError, r"shares\[1\]"),
        ([one, other], [1, float("inf")], ValueError, r"shares\[1\]"),
        ([one, other], [0, 0], ValueError, "all be 0"),
    ]
    for buffers, shares, error, message in cases:
        with pytest.raises(error, match=message):
            Mix(buffers, shares)
    mix = Mix([one, other], [1, 1])
    with pytest.raises(ValueError, match="that this Mix returned"):
        mix.sample(2, out=one.sample(2))
    with pytest.raises(ValueError, match="holds a batch of 2"):
        mix.sample(4, out=mix.sample(2))
    with pytest.raises(ValueError, match="among must have"):
        mix.sample(2, among=[None])


@not_interpreted
def test_a_mix_and_its_batches_can_be_pickled(target):
    mix = Mix(counting_buffers(target), [1, 2])
    twin = pickle.loads(pickle.dumps(mix))
    batch, other = pickle.loads(pickle.dumps(mix.sample(6))), twin.sample(6)
    assert_same((batch["x"], batch.source), (other["x"], other.source))


@not_interpreted
def test_a_batch_is_refilled_in_any_mode_of_autograd(target):
    mix = Mix([filled(target.replay(4), {"x": np.full((4, 3), k, np.float32)}) for k in range(2)], [1, 1])
    with torch.inference_mode():
        made_in_inference = mix.sample((2, 4))
    for batch in (made_in_inference, mix.sample((2, 4))):
        if not batch["x"].is_inference():
            batch["x"].requires_grad_()
        mix.shares = [3, 1]
        assert mix.sample((2, 4), out=batch)["x"][..., 0].tolist() == [[0, 0, 0, 1]] * 2
        mix.shares = [1, 1]


def counts_of(batch, buffers):
    return batch.source.view(-1).bincount(minlength=buffers).cpu().numpy()


@not_interpreted
def test_a_share_below_one_row_is_met_in_the_long_run(target):
    mix = Mix(counting_buffers(target), [255, 1])
    assert [counts_of(mix.sample(32), 2)[1] for _ in range(16)] == [0, 0, 0, 0, 1, 0, 0, 0] * 2


@pytest.mark.needs("cpu")
def test_shares_hold_while_they_and_the_batch_size_change(target):
    rng, mix, owed = np.random.default_rng(0), Mix(counting_buffers(target, 5), [1] * 5), np.zeros(5)
    for _ in range(300):
        mix.shares = shares = np.append(rng.random(4) ** 4 * (rng.random(4) < 0.8), 0.1)
        slices, size = rng.integers(1, [3, 9]).tolist()
        exact, counts = size * shares / shares.sum(), counts_of(mix.sample((slices, size)), 5)
        assert (abs(counts / slices - exact) < 1).all()
        owed += slices * exact - counts
        assert abs(owed).max() < 4


@not_interpreted
def test_a_pickle_keeps_the_remainders(target):
    mix = Mix(counting_buffers(target), [1, 1])
    assert mix.sample(1).source.item() == 0
    assert pickle.loads(pickle.dumps(mix)).sample(1).source.item() == mix.sample(1).source.item() == 1


@not_interpreted
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"among": [None, None, []]}, EmptyBufferError),
        ({"among": [[1], None, [0.5]]}, TypeError),
        ({"replace": False}, ValueError),
    ],
    ids=["nothing to draw", "bad ids", "priorities"],
)
def test_a_sample_that_a_later_buffer_refuses_changes_nothing(target, monkeypatch, wide, options, error):
    def make():
        steps = {"x": np.arange(81, dtype=np.uint8).reshape(9, 3, 3)}
        first, last = filled(target.replay(9), steps), filled(target.replay(9, priority=PROPORTIONAL), steps)
        return Mix([first, first, last], [1, 1, 1])

    monkeypatch.setattr(_mix, "_GATHERED_BYTES", 0 if wide else 1 << 30)
    mix, twin, images = make(), make(), {"x": Image(shift=1)}
    with pytest.raises(error):
        mix.sample((2, 7), images=images, **options)
    batch, expected = (each.sample((2, 7), images=images) for each in (mix, twin))
    assert_same((batch["x"], batch.ids, batch.source), (expected["x"], expected.ids, expected.source))


@pytest.mark.needs("cpu")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_function_carries_the_remainders_too(target):
    mix = Mix(counting_buffers(target), [7, 1])
    step = torch.compile(lambda: mix.sample(2).source.sum(), backend="eager")
    assert sum(int(step()) for _ in range(8)) == 2


@pytest.mark.needs("gpu")
@pytest.mark.tour
def test_a_graph_may_not_freeze_a_share_at_no_rows(target):
    mix = Mix(counting_buffers(target), [255, 1])
    small, large = mix.sample(32), mix.sample(256)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(ValueError, match=r"buffers\[1\] would never give one.*at least 256"):
            mix.sample(32, out=small)
        mix.sample(256, out=large)
    large.source.zero_()
    graph.replay()
    assert counts_of(large, 2).tolist() == [255, 1]


@pytest.mark.parametrize("options", [{}, {"offsets": {"action": [0, 1]}}], ids=["plain", "offsets"])
def test_a_refill_keeps_each_field_whichever_buffer_comes_first(target, options):
    first, second = target.replay(9), target.replay(9)
    first.add({"obs": 1.0, "action": -1.0})
    second.add({"action": -2.0, "obs": 2.0})
    mix = Mix([first, second], [0, 1])
    batch = mix.sample(4, **options)
    mix.shares = [1, 1]
    assert mix.sample(4, out=batch, **options)["obs"].tolist() == [1, 1, 2, 2]
    assert batch["action"].view(4, -1)[:, 0].tolist() == [-1, -1, -2, -2]


def test_the_masks_of_a_batch_can_weigh_a_loss_wherever_they_are_first_read(target):
    buffers = [filled(target.replay(4), {"obs": np.arange(4.0)}) for _ in range(2)]
    batch = Mix(buffers, [1, 1]).sample(4, offsets={"obs": [0, 1]})
    with torch.inference_mode():
        weights = batch.weights
    errors = torch.ones(4, 2, requires_grad=True, device=batch.ids.device)
    (errors * batch.valid["obs"] * weights[:, None]).sum().backward()
    assert torch.equal(errors.grad, batch.valid["obs"].float())


def twins(target, **options):
    """Rows of 8, 24 and 3 bytes, so that most sections begin off a multiple of 16."""
    values = np.arange(9.0, dtype=np.float32)[:, None]
    rows = {"reward": values + np.float32([0, 1]), "action": values + np.ones(6, np.float32), "terminated": [False] * 9}
    return [filled(target.replay(9, seed=k, **options), rows | {"x": np.full((9, 3), k, np.uint8)}) for k in range(2)]


@not_interpreted
@pytest.mark.parametrize("options", [{}, {"n_step": 2, "gamma": 0.5}], ids=["plain", "n-step"])
def test_sections_at_any_alignment_are_the_buffers_own_samples(target, options):
    mix, alone, batch = Mix(twins(target), [1, 1]), twins(target), None
    for counts in [(4, 3), (1, 3), (4, 3), (1, 3)]:  # The second buffer's count stays, and its place changes.
        mix.shares = counts
        batch, parts = (
            mix.sample(sum(counts), **options),
            [x.sample(n, **options) for x, n in zip(alone, counts, strict=True)],
        )
        assert_same(dict(batch), {name: torch.cat([part[name] for part in parts]) for name in parts[0]})
        for name in parts[0]._names:
            assert_same(getattr(batch, name), torch.cat([getattr(part, name) for part in parts]))


@not_interpreted
@pytest.mark.parametrize("size", [7, (2, 7)], ids=["flat", "slices"])
def test_a_refill_may_add_discounts_and_drop_them(target, size):
    buffers = twins(target)
    mix = Mix(buffers, [4, 3])
    batch = mix.sample(size)
    for options in ({"n_step": 2, "gamma": 0.5}, {}):
        assert_rows_are_their_buffers(mix.sample(size, out=batch, **options), buffers, [4, 3], **options)
        assert hasattr(batch, "discounts") == bool(options)


@not_interpreted
@pytest.mark.parametrize("size", [7, (2, 7)], ids=["flat", "slices"])
def test_a_subclass_sees_its_own_rows_and_may_change_them_in_place(target, size):
    first, second = twins(target)
    seen = []

    class Scaled(type(second)):
        __slots__ = ()

        def sample(self, batch_size, **options):
            batch = super().sample(batch_size, **options)
            seen.append((list(batch), batch.ids, batch["action"][..., 0] - 1))
            batch["x"].mul_(9)
            batch.weights.mul_(0.5)
            return batch

    second.__class__ = Scaled
    batch = Mix([first, second], [4, 3]).sample(size)
    [(names, ids, values)] = seen
    assert names == list(batch)
    assert torch.equal(ids, batch.ids[..., 4:])
    assert torch.equal(values, ids.float())
    assert torch.equal(batch["x"][..., 0].long(), 9 * batch.source)
    assert torch.equal(batch.weights, 1 - 0.5 * batch.source)


@not_interpreted
def test_a_subclass_may_read_with_options_of_its_own_unless_its_rows_do_not_fit(target):
    first, second = twins(target)
    own = {"n_step": 2, "gamma": 0.5}

    class Opinionated(type(second)):
        __slots__ = ()

        def sample(self, batch_size, **options):
            return super().sample(**{"batch_size": batch_size} | options | own)

    second.__class__ = Opinionated
    mix = Mix([first, second], [4, 3])
    batch = mix.sample(7)
    assert batch.mask.all()
    assert_same(batch["reward"][4:], second.get(batch.ids[4:], **own)["reward"])
    for own in ({"batch_size": 4}, {"fields": ["x"]}):  # noqa: B007
        with pytest.raises(ValueError, match=r"buffers\[1\] reads other rows or fields"):
            mix.sample(7)


@pytest.mark.needs("cpu")
def test_a_batch_does_not_keep_its_buffers_alive(target):
    mix = Mix(twins(target), [1, 1])
    batch, buffers = mix.sample(4), [weakref.ref(store_of(buffer).ring) for buffer in mix.buffers]
    del mix
    assert [buffer() for buffer in buffers] == [None, None]
    assert batch.source.tolist() == [0, 0, 1, 1]


@not_interpreted
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [7, (2, 7)], ids=["flat", "slices"])
def test_a_refill_of_tensors_that_were_reshaped_in_place_is_right_and_spoils_no_later_batch(target, size, axis):
    buffers = twins(target)
    mix = Mix(buffers, [4, 3])
    batch = mix.sample(size)
    reshaped = [*batch.values(), batch.ids, batch.weights, batch.source]
    for tensor in reshaped:
        tensor.unsqueeze_(axis)
    mix.shares = [2, 5]
    mix.sample(size, out=batch)
    for tensor in reshaped:
        tensor.squeeze_(axis)
    for each in (batch, mix.sample(size)):
        assert_rows_are_their_buffers(each, buffers, [2, 5])
