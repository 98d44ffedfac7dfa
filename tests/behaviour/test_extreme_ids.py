"""No id that a user can pass is taken for a live row, or makes a kernel reach outside the buffer."""

import numpy as np
import pytest
import torch

from gpureplay import Frames, Prioritized

from .helpers import assert_same

ROWS, STEPS, LIVE = 4, 6, 9  # with 1 to 3 envs, the ring has wrapped
TOP = 2**63 - 1


def strays(envs):
    """Ids next to the live range, and ids that an overflow or a cut to 32 bits would bring into it."""
    live = 3 * envs
    near = [-1, -envs, -envs - 1, 0, (STEPS - ROWS) * envs - 1, STEPS * envs]
    aliases = [live + offset for power in (31, 32, 33, 53, 62) for offset in (2**power, -(2**power))]
    return near + aliases + [-live, live - 2**63, -(2**63), -TOP, TOP, TOP - 1, TOP - envs, TOP // envs]


def make(target, kind):
    envs = 1 if kind == "pad" else 3
    options = {"num_envs": envs, "priority": Prioritized(normalize="buffer")}
    if kind in ("pad", "inside", "cross"):
        buffer = target.sequences(ROWS * envs, 2, boundary=kind, **options)
    else:
        buffer = target.replay(ROWS * envs, frames=Frames(2, stacked=False) if kind == "frames" else None, **options)
    x = np.arange(1, STEPS * envs + 1, dtype=np.float32).reshape(STEPS, envs)
    buffer.extend({"x": x, "obs": x, "next_obs": x + envs, "reward": x, "terminated": x < 0})
    return buffer, envs


def assert_nothing_real(batch):
    assert not batch.mask.any()
    assert not batch.weights.any()
    assert not any(leaf.any() for leaf in batch.values())


@pytest.mark.parametrize("kind", ["plain", "frames", "pad", "inside", "cross"])
def test_extreme_ids_read_zeros_and_change_nothing(target, kind):
    if target.is_slow and kind in ("plain", "cross"):
        pytest.skip("frames and inside take the same paths")
    buffer, envs = make(target, kind)
    ids, live = target.tensor(strays(envs)), buffer.ids()
    before, priorities = buffer.get(live), buffer.priorities(live)
    options = {"n_step": 2**62, "gamma": 0.5} if kind in ("plain", "frames") else {}

    batch = buffer.get(ids, **options)
    assert_nothing_real(batch)
    assert torch.equal(batch.ids, ids)
    assert buffer.sample(32, among=torch.cat([ids, live[:1]]), **options).ids.eq(live[0]).all()
    assert not buffer.priorities(ids).any()

    buffer.update(ids, {"x": torch.full_like(batch["x"], -1)})
    buffer.update_priorities(ids, 99.0)
    assert_same(buffer.get(live), before)
    assert_same(buffer.priorities(live), priorities)


UNSIGNED = [2**64 - 1, 2**64 - LIVE, 2**63, 2**63 + LIVE, 2**32 + LIVE, LIVE]


@pytest.mark.parametrize(
    "ids",
    [np.array(UNSIGNED, np.uint64), torch.tensor(UNSIGNED, dtype=torch.uint64), np.array([-128, 127, LIVE], np.int8)],
    ids=["numpy uint64", "torch uint64", "int8"],
)
def test_other_integer_dtypes_find_only_the_live_id(target, ids):
    batch = make(target, "plain")[0].get(ids)
    assert batch["x"].tolist() == [0] * (len(ids) - 1) + [LIVE + 1]


@pytest.mark.parametrize("number", [2**64, 2**64 + LIVE, -(2**63) - 1, 10**100])
def test_an_id_beyond_64_bits_is_refused(target, number):
    with pytest.raises(ValueError, match="64 bits"):
        target.replay(4, priority=Prioritized()).priorities([number])


TOO_MANY = {
    "9 axes": torch.zeros([1] * 9, dtype=torch.int64),
    "9 axes in NumPy": np.zeros([1] * 9, int),
    "9 axes of lists": np.zeros([1] * 9, int).tolist(),
    "broadcast": torch.zeros(1, dtype=torch.int64).expand(2**31),
    "broadcast over two axes": torch.zeros(1, dtype=torch.int32).expand(2**20, 2**20),
    "broadcast in NumPy": np.broadcast_to(0, 2**40),
    "range": range(2**70),
    "repeated lists": [[0] * 2**16] * 2**16,
}


@pytest.mark.parametrize("ids", TOO_MANY.values(), ids=TOO_MANY)
def test_ids_beyond_the_limits_are_refused_before_they_are_copied(target, ids):
    buffer, _ = make(target, "plain")
    calls = [buffer.get, buffer.priorities, buffer.episode_bounds, buffer.goal_ids]
    calls += [lambda ids: buffer.update(ids, {"x": 1.0}), lambda ids: buffer.update_priorities(ids, 1.0)]
    calls += [lambda ids, read=read: read(2, among=ids) for read in (buffer.sample, buffer.epochs, buffer.batches)]
    for call in calls:
        with pytest.raises(ValueError, match=r"at most (8 axes|2,147,483,647 ids)"):
            call(ids)


def test_the_limit_counts_the_rows_of_windows_and_takes_8_axes(target):
    buffer, _ = make(target, "inside")
    with pytest.raises(ValueError, match="at most 1,073,741,823 ids"):
        buffer.get(np.broadcast_to(0, 2**30))
    assert buffer.get(np.full([1] * 8, LIVE)).mask.shape == (*[1] * 8, 2)
