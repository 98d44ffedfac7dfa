"""Draws depend on the seed, and on nothing else."""

import numpy as np
import pytest
import torch

from gpureplay import Prioritized
from tests.behaviour.helpers import assert_close, filled, numbered


def draws(target, seed):
    return filled(target.replay(50, seed=seed), numbered(50)).sample(16).ids.tolist()


def test_a_seed_repeats_its_draws_and_other_seeds_differ(target):
    assert draws(target, 1) == draws(target, 1)
    assert len({tuple(draws(target, seed)) for seed in (0, 1, 2**32, 2**63 - 1)}) == 4


def test_successive_draws_are_fresh(target):
    buffer = filled(target.replay(50), numbered(50))
    first, second = (buffer.sample(16).ids.tolist() for _ in range(2))
    assert first[8:12] not in [second[at : at + 4] for at in range(16)]


def test_without_a_seed_torchs_global_seed_decides(target):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        first, second = draws(target, None), draws(target, None)
        torch.manual_seed(3)
        assert draws(target, None) == first != second


def test_a_seeded_buffer_leaves_the_global_generator_alone(target):
    before = torch.get_rng_state()
    draws(target, 1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("priority", [None, Prioritized()], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("kind", ["even", "uneven", "windows"])
def test_a_seed_gives_the_draws_of_the_cpu_backend(target, kind, priority):
    if target.backend == "cpu":
        pytest.skip("compares another backend with this one")
    rng = np.random.default_rng(0)
    written = {
        "mask": None if kind == "even" else rng.random((30, 3)) < [0.2, 0.6, 1],
        "priorities": rng.random((30, 3)) if priority else None,
    }

    def batches(**where):
        options = {"num_envs": 3, "priority": priority, "seed": 2**40 + 7, **where}
        if kind == "windows":
            buffer = target.sequences(60, 3, boundary="inside", stride=2, **options)
        else:
            buffer = target.replay(60, **options)
        buffer.extend(numbered(30, 3), **written)
        return [buffer.sample(37), buffer.sample(5, among=[1, 8, 29, 30]), buffer.sample(1)]

    for batch, expected in zip(batches(), batches(backend="cpu", device="cpu"), strict=True):
        assert batch.ids.tolist() == expected.ids.tolist()
        assert_close(batch.weights, expected.weights)
