"""Checkpoints beside other threads, and in a new process."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from gpureplay import Frames, Prioritized, ReplayBuffer
from gpureplay._checkpoint import checks
from tests.behaviour.helpers import everything
from tests.behaviour.test_saving import assert_same_state
from tests.checkpoint.helpers import ON_TARGET, PLACE, replay_example
from tests.concurrency import python

ROUNDS = """
for t in range(7, 17):
    buffer.add({**step, "obs": [[t, t + 1]] * 2, "next_obs": [[t + 1, t + 2]] * 2})
    batch = buffer.sample(4, n_step=2, gamma=0.5)
    buffer.update_priorities(batch.ids, batch.weights * t)
"""
RESUME = f"""
import sys, torch
before = set(sys.modules)
import gpureplay
assert not {{"safetensors", "tqdm"}} & (set(sys.modules) - before)
buffer = gpureplay.ReplayBuffer.load(sys.argv[1], sys.argv[2], backend=sys.argv[3])
step = dict(buffer.get([6, 7]))
{ROUNDS}
buffer.save(sys.argv[1])
"""


def test_a_new_process_continues_as_an_uninterrupted_run(path):
    buffer = replay_example()
    buffer.save(path)
    exec(ROUNDS, {"buffer": buffer, "step": dict(buffer.get([6, 7]))})
    python("-c", RESUME, path, buffer.device, buffer.backend)
    assert_same_state(ReplayBuffer.load(path, **PLACE), buffer)


def test_saves_beside_writers_and_samplers_each_hold_one_moment(path, monkeypatch):
    monkeypatch.setattr(checks, "CHUNK_ITEMS", 16)
    buffer = ReplayBuffer(64, num_envs=2, priority=Prioritized(), frames=Frames(1), **ON_TARGET)
    stop, progress = threading.Event(), threading.Semaphore(0)

    def add(env, t):
        """Every value of a row tells its id."""
        row = np.full((2, 50), 2 * t + env)
        buffer.add({"obs": row, "next_obs": row + 2, "id": row[:, 0]}, mask=np.arange(2) == env, priorities=row[:, 0])

    def write(env):
        t = 1
        while not stop.wait(1e-4):
            add(env, t)
            progress.release()
            t += 1

    def learn():
        while not stop.wait(1e-4):
            ids = buffer.sample(8).ids
            buffer.update_priorities(ids, ids)

    def through_a_file():
        buffer.save(path)
        return ReplayBuffer.load(path, **PLACE)

    def snapshots(take):
        newest = set()
        for _ in range(8):
            assert progress.acquire(timeout=60)
            twin = take()
            batch = everything(twin)
            assert torch.equal(batch["id"], batch.ids)
            assert (batch["obs"] == batch.ids[:, None]).all()
            assert (batch["next_obs"] == batch.ids[:, None] + 2).all()
            assert torch.equal(twin.priorities(batch.ids), batch.ids.float())
            newest.add(batch.ids.sum().item())
        return newest

    add(0, 0)
    add(1, 0)
    takes = [through_a_file, through_a_file, lambda: copy.deepcopy(buffer), lambda: pickle.loads(pickle.dumps(buffer))]
    with ThreadPoolExecutor(7) as pool:
        background = [pool.submit(write, 0), pool.submit(write, 1), pool.submit(learn)]
        try:
            moments = set().union(*pool.map(snapshots, takes, timeout=120))
        finally:
            stop.set()
    for job in background:
        job.result()
    assert len(moments) > 1
