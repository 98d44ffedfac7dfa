"""States that no test could reach by adding rows or by chance. These set the ring's words directly."""

import copy

import numpy as np
import pytest
import torch

from gpureplay import Frames, Prioritized, ReplayBuffer
from gpureplay_kernels.layout import FRAME_HEAD, GOLDEN, HEAD, MIX_A, MIX_B

WORD = 2**64


def unmix(word):
    """The inverse of SplitMix64's mixing function."""
    for shift, multiplier in ((31, MIX_B), (27, MIX_A), (30, 1)):
        word ^= (word >> shift) ^ (word >> 2 * shift)
        word = word * pow(multiplier, -1, WORD) % WORD
    return word


def seed_that_gives(word, index=0):
    """The seed whose first call has `word` as its random number `index`."""
    return unmix(unmix((unmix(word) - (index + 2) * GOLDEN) % WORD))


ZERO, ALMOST_ONE = seed_that_gives(0), seed_that_gives(WORD - 1)


@pytest.mark.parametrize(("seed", "expected"), [(ZERO, 0), (ALMOST_ONE, 99)])
@pytest.mark.parametrize("priority", [None, Prioritized()])
def test_the_extreme_random_numbers_draw_the_first_and_last_live_rows(target, priority, seed, expected):
    buffer = target.replay(500, priority=priority, seed=seed)
    buffer.extend({"obs": np.arange(100)})
    assert buffer.sample(1)["obs"].tolist() == [expected]


@pytest.mark.parametrize("seed", [ZERO, ALMOST_ONE])
def test_the_extreme_random_numbers_land_on_mass_however_sums_round(target, seed):
    rng = np.random.default_rng(0)
    for _ in range(target.scaled(300, at_least=12)):
        priorities = np.where(rng.random(100) < 0.3, 10.0 ** rng.uniform(-8, 8, 100), 0)
        priorities[[0, 50, 99]] = 0, 1, 0
        buffer = target.replay(500, priority=Prioritized(alpha=0.7, eps=0), seed=seed)
        buffer.extend({"obs": np.arange(100)}, priorities=priorities)
        batch = buffer.sample(1)
        assert batch.mask.item() and batch.weights.item() == 1
        assert priorities[batch["obs"].item()] > 0


def skip_ahead(buffer, t):
    """As if each env had added and cleared `t` rows and frames."""
    buffer._store.ring.cursors[[HEAD, FRAME_HEAD]] = t
    buffer.clear()


def test_a_field_beyond_two_to_the_31_elements_is_right_at_both_ends(target):
    width, capacity = 1024, 2**21 + 5
    buffer = target.replay(capacity)
    rows = torch.randint(256, (6, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    buffer.extend({"obs": rows[:0]})
    skip_ahead(buffer, capacity - 3)
    ids = buffer.extend({"obs": rows}, return_ids=True)
    assert torch.equal(buffer.get(ids)["obs"].cpu(), rows)
    batch = buffer.sample(16)
    assert torch.equal(batch["obs"].cpu(), rows[batch.ids.cpu() - (capacity - 3)])


def test_frames_beyond_two_to_the_31_elements_are_right_at_both_ends(target):
    capacity = 2**21 + 5
    buffer = target.replay(capacity, frames=Frames(2, spare=0))
    frames = torch.randint(256, (9, 1024), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stacks = torch.stack([frames[:-1], frames[1:]], 1)
    buffer.extend({"obs": stacks[:0], "next_obs": stacks[:0]})
    skip_ahead(buffer, capacity)
    batch = buffer.get(buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:]}, return_ids=True))
    assert torch.equal(batch["obs"].cpu(), stacks[:-1]) and torch.equal(batch["next_obs"].cpu(), stacks[1:])


def test_ids_beyond_two_to_the_32(target):
    buffer = target.replay(21, num_envs=3, priority=Prioritized(alpha=1, eps=0), frames=Frames(1, spare=1))
    obs = np.arange(30).reshape(10, 3)
    step = {"obs": obs, "reward": 1.0, "next_obs": obs + 3, "terminated": False}
    buffer.extend(step)
    skip_ahead(buffer, 2**40)
    buffer.extend(step)
    ids = buffer.ids()
    assert ids.tolist() == [3 * 2**40 + n for n in range(9, 30)]
    buffer.update_priorities(ids, ids == ids[4])
    batch = buffer.sample(2, n_step=2, gamma=0.5)
    assert batch.ids.tolist() == [3 * 2**40 + 13] * 2
    assert (batch["next_obs"].tolist(), batch["reward"].tolist()) == ([19, 19], [1.5, 1.5])
    assert not buffer.get(ids % 2**32).mask.any()


def test_batches_too_large_for_one_program_repair_the_same_tree(target):
    rng = np.random.default_rng(0)
    buffer = target.replay(1500, num_envs=3, priority=Prioritized(alpha=1, eps=0, normalize="buffer"))
    given = rng.uniform(1, 9, (450, 3)).astype(np.float32) + np.arange(450, dtype=np.float32)[:, None] % 200
    given[[100, 420], 1] = np.nan  # these get the largest priority before them, which lies in another block
    ended = rng.random((450, 3)) < 0.5
    with pytest.warns(RuntimeWarning, match="NaN"):
        buffer.extend({"reward": 1.0, "terminated": ended}, priorities=given)
        len(buffer)
    expected = np.where(np.isnan(given.ravel()), np.fmax.accumulate(given.ravel()), given.ravel())
    assert buffer.priorities(buffer.ids()).tolist() == expected.tolist()
    assert buffer.get(np.arange(1347), n_step=2, gamma=1.0).steps.tolist() == (2 - ended[:-1]).ravel().tolist()

    ids, priorities = rng.integers(1350, size=1100), rng.uniform(0.1, 9, 1100).astype(np.float32)
    buffer.update_priorities(ids, priorities)
    for row, priority in zip(ids, priorities, strict=True):
        expected[row] = priority
    assert buffer.priorities(buffer.ids()).tolist() == expected.tolist()
    batch = buffer.sample(300, beta=1.0)
    drawn = np.sort(batch.ids.cpu().numpy())
    np.testing.assert_allclose(batch.weights.cpu(), expected.min() / expected[batch.ids.cpu().numpy()], rtol=1e-6)
    ends = np.cumsum(expected, dtype=np.float64) / expected.sum(dtype=np.float64) * 300
    assert (ends[drawn] > np.arange(300)).all() and (np.append(0, ends)[drawn] < np.arange(1, 301)).all()


def test_many_fields_and_large_copies_on_several_threads(target):
    threads, generator = torch.get_num_threads(), torch.Generator().manual_seed(0)
    count = 4 if target.is_slow else 3000
    step = {f"x{width}": torch.randn(count, width, generator=generator) for width in (*range(40), 128, 129)}
    torch.set_num_threads(3)
    try:
        buffer = target.replay(count)
        for _ in range(target.scaled(10)):
            buffer.extend(step)
            batch = buffer.sample(count)
            assert all(torch.equal(batch[name].cpu(), step[name][batch.ids.cpu() % count]) for name in step)
    finally:
        torch.set_num_threads(threads)


def test_a_batch_too_large_for_the_cache(target):
    if target.is_slow:
        pytest.skip("copies 10 MB")
    rows = torch.randint(256, (50, 4099), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    buffer = target.replay(50)
    buffer.extend({"obs": rows})
    batch = buffer.sample(2500)
    assert torch.equal(batch["obs"].cpu(), rows[batch.ids.cpu()])


def test_a_large_tree_is_rebuilt_whole(target):
    if target.is_slow:
        pytest.skip("has 150,000 rows")
    buffer = target.replay(150_000, priority=Prioritized(alpha=1, eps=0))
    buffer.extend({"obs": np.arange(150_000)}, priorities=np.arange(150_000) % 7)
    twin = copy.deepcopy(buffer)
    assert twin._store.ring.total_mass().item() == (np.arange(150_000) % 7).sum()
    assert torch.equal(twin.sample(1000).ids, buffer.sample(1000).ids)


def test_a_list_that_holds_itself_is_refused(target):
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match=r"'x'.*nested"):
        target.replay(4).add({"x": endless})


def test_envs_in_several_blocks_are_counted_together(target):
    envs, rng = 530, np.random.default_rng(0)
    buffer, twin = (
        ReplayBuffer(4 * envs, num_envs=envs, frames=Frames(1, spare=0), seed=0, backend=backend, device=device)
        for backend, device in ((target.backend, target.device), ("cpu", "cpu"))
    )
    obs = rng.integers(2**30, size=(5, envs))  # never the previous next_obs, so each row takes two frames
    uneven = rng.random((2, envs)) < 0.5
    for rows, mask in ((0, None), (slice(1, 3), uneven)):
        for each in (buffer, twin):
            (each.add if mask is None else each.extend)({"obs": obs[rows], "next_obs": -obs[rows]}, mask=mask)
        assert len(buffer) == envs + (0 if mask is None else mask.sum())
        assert torch.equal(buffer.sample(128).ids.cpu(), twin.sample(128).ids)
    with pytest.warns(RuntimeWarning, match="spare"):  # only the first block's envs lose a row
        buffer.extend({"obs": obs[:4], "next_obs": -obs[:4]}, mask=np.tile(np.arange(envs) < 256, (4, 1)))
        assert len(buffer) == 3 * 256 + envs - 256 + uneven[:, 256:].sum()
