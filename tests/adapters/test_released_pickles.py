"""Pickles that a release wrote open in every later one. They name private classes, which must therefore stay."""

import pickle
from pathlib import Path

import numpy as np
import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"


def load(name):
    return pickle.loads((FIXTURES / f"{name}-format-1.pickle").read_bytes())


def test_a_buffer_and_a_batch():
    buffer, batch = load("replay")
    assert batch["obs"].tolist() == [0, 1, 2] and batch.weights.tolist() == [1, 1, 1]
    buffer.add({"obs": 3, "next_obs": 4})
    assert buffer.get(buffer.ids())["next_obs"].tolist() == [1, 2, 3, 4]


def test_a_stable_baselines3_buffer():
    buffer = load("sb3")
    buffer.add(np.array([[1.0]]), np.array([[2.0]]), np.array([1]), np.array([4.0]), np.array([True]), [{}])
    samples = buffer.sample(32)
    assert buffer.size() == 2
    assert set(zip(samples.observations[:, 0].tolist(), samples.rewards[:, 0].tolist(), strict=True)) == {
        (0, 3),
        (1, 4),
    }


def test_a_torchrl_buffer():
    buffer = load("torchrl")
    buffer.extend(buffer[:].exclude("index", "priority_weight"))
    assert torch.equal(buffer[:]["next", "observation"], torch.tensor([1.0, 2.0, 1.0, 2.0]))
    assert buffer.sample()["priority_weight"].tolist() == [1, 1, 1]
