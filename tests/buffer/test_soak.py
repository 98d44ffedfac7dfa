"""A million mixed calls leak nothing, and leave the priority total exact."""

import gc
import math
import sys

import numpy as np
import psutil
import pytest
import torch

from gpureplay import Frames, Prioritized

pytestmark = pytest.mark.slow

ENVS, BATCH, CALLS, VARIANTS = 2, 4, 10**6, 257


def test_a_million_mixed_calls(target):
    priority, random = Prioritized(alpha=1, eps=0, normalize="buffer"), np.random.default_rng(0)
    buffer = target.replay(2000, num_envs=ENVS, priority=priority, frames=Frames(1, spare=1.0))
    # Priorities over 40 orders of magnitude: a total that was patched by differences would be lost at once.
    priorities = [target.tensor(10 ** random.uniform(-20, 20, BATCH), torch.float32) for _ in range(VARIANTS)]
    obs, ended = random.random((VARIANTS + 1, ENVS, 3), np.float32), random.random((VARIANTS, ENVS)) < 0.05
    steps = [
        {"obs": obs[i], "next_obs": obs[i + 1], "reward": obs[i, :, 0], "terminated": ended[i]} for i in range(VARIANTS)
    ]
    chunk = {name: np.stack([step[name] for step in steps[:3]]) for name in steps[0]}
    mask = target.tensor([True, False])

    def run(calls):
        for _ in range(math.ceil(calls / (8 * VARIANTS + 6))):
            for step, given in zip(steps, priorities, strict=True):
                buffer.add(step)
                batch = buffer.sample(BATCH, n_step=3, gamma=0.9)
                ids = batch.ids
                buffer.update_priorities(ids, given)
                buffer.add(step, mask=mask)
                buffer.sample(BATCH, out=batch)
                buffer.update_priorities(ids, given)
                buffer.add(step)
                buffer.update_priorities(ids, batch.weights)
            buffer.extend(chunk)
            buffer.end_episodes(mask)
            buffer.update(ids, {"reward": buffer.get(ids)["reward"]})
            total = math.fsum(buffer.priorities(buffer.ids()).tolist())
            assert buffer._store.ring.total_mass().item() == pytest.approx(total, rel=1e-12)

    def memory():
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if target.device == "cuda" else 0
        return np.array([psutil.Process().memory_info().rss, sys.getallocatedblocks(), on_gpu, buffer.nbytes])

    run(20_000)
    before = memory()
    run(target.scaled(CALLS))
    # One object, or 16 bytes, for each call of any of the common kinds would exceed these.
    assert (memory() - before <= [2 * 10**6, 5000, 0, 0]).all()

    ids = buffer.ids()
    buffer.update_priorities(ids, 0.0)
    assert buffer._store.ring.total_mass().item() == 0
    buffer.update_priorities(ids[:1], 1e-20)
    assert (buffer.sample(64).ids == ids[0]).all()
