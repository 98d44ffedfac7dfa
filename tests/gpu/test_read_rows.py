"""A small read takes one kernel where a large one takes two, and both give the same batch."""

from unittest import mock

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, Field, Frames, Keys, Prioritized
from gpureplay_kernels.gpu import read_launches
from tests.behaviour.helpers import assert_same, filled, numbered

ENVS, STEPS, CAPACITY = 3, 150, 420
ENTRIES = 300  # This is more than a program's, and no multiple of them.
N_STEP = {"n_step": 3, "gamma": 0.9}
SOME_IDS = np.arange(-2, 2 * ENTRIES - 2, 2)  # The first have been evicted, and the last are yet to come.
slow = pytest.mark.slow


def steps(stack=None):
    """Episodes of 7 steps. Without a stack, each kind of tile is among the fields."""
    ids = np.arange(STEPS * ENVS).reshape(STEPS, ENVS)

    def spread(values, *shape, dtype=np.float32):
        return np.add.outer(values, np.arange(np.prod(shape)).reshape(shape)).astype(dtype)

    def obs(ids):
        return spread(np.add.outer(ids, ENVS * np.arange(stack)), 5, dtype=np.uint8) if stack else spread(ids, 17)

    ended = (ids // ENVS + ids % ENVS) % 7 == 6
    fields = {"obs": obs(ids), "next_obs": obs(ids + ENVS), "reward": spread(ids % 5, 1)[..., 0], "terminated": ended}
    others = {"cost": spread(ids, 9), "half": spread(ids, 3), "state": spread(ids, 2, 4).swapaxes(1, 2)}
    return fields if stack else fields | others


def plain(target):
    fields = {"half": Field(store=torch.float16), "state": Field(batch_dim=1)}
    buffer = target.replay(CAPACITY, num_envs=ENVS, fields=fields, keys=Keys(sums=["cost"]))
    return filled(buffer, steps())


def stacks(target):
    buffer = target.replay(CAPACITY, num_envs=ENVS, frames=Frames(3, spare=1.0), priority=Prioritized())
    return filled(buffer, steps(stack=3))


def two_batches(buffer, options):
    """The second shows that the first moved the random counter on once."""
    options = dict(options)
    ids = options.pop("ids", None)
    batches = [buffer.sample(ENTRIES, **options) if ids is None else buffer.get(ids, **options) for _ in range(2)]
    return tuple({name: torch.from_numpy(x) for name, x in batch.to_numpy(True).items()} for batch in batches)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(plain, N_STEP, id="n_step"),
        pytest.param(plain, {"ids": SOME_IDS, "fields": ["next_obs", "cost"], **N_STEP}, id="get", marks=slow),
        pytest.param(plain, {"fields": ["reward"], **N_STEP}, id="only sums", marks=slow),
        pytest.param(plain, {"replace": False, "fields": ["obs"]}, id="distinct", marks=slow),
        pytest.param(plain, {"among": SOME_IDS, "fields": ["obs"]}, id="among", marks=slow),
        pytest.param(plain, {"by": "episode", "fields": ["obs"]}, id="by episode", marks=slow),
        pytest.param(stacks, {"uniform": True, **N_STEP}, id="stacks", marks=slow),
    ],
)
def test_one_kernel_gives_the_batches_of_two(target, make, options):
    with mock.patch.object(read_launches, "_multiprocessors", lambda device: 0):
        expected = two_batches(make(target), options)
    assert_same(two_batches(make(target), options), expected)


@pytest.mark.needs("cupy")
def test_sums_that_follow_32_columns_have_their_addresses(target):
    """CuPy carries so many in the arguments of its smaller kernel."""
    fields = steps(stack=1) | {f"extra{i}": numbered(STEPS, ENVS)["x"] for i in range(28)}
    batch = filled(target.replay(CAPACITY, num_envs=ENVS), fields).get([90], **N_STEP)
    assert batch["reward"].item() == pytest.approx(0 + 0.9 * 3 + 0.81 * 1)
    assert batch["extra27"].item() == 90


def test_a_sample_that_finds_nothing_leaves_the_random_counter_alone(target):
    options = {"among": SOME_IDS, "fields": ["obs"]}
    buffer = plain(target)
    batch = buffer.sample(ENTRIES, among=[0, 1], fields=["obs"])
    with pytest.raises(BufferFault, match="nothing to draw"):
        buffer.check()
    assert batch.ids.tolist() == [-1] * ENTRIES
    assert not batch["obs"].any()
    assert_same(two_batches(buffer, options), two_batches(plain(target), options))
