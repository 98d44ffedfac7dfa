"""Buffers of the kinds and sizes that people use, each with a function that makes steps from their leading axes."""

import contextlib
from dataclasses import replace

import torch

from gpureplay import Field, Frames, Keys, Prioritized
from tests import simulator


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def ids(count):
    return zeros(count, dtype=torch.int64)


@contextlib.contextmanager
def kernels_without_running():
    """Gives a list that holds, after the block, the simulator's record of each of our kernels that was launched."""
    kernels = []
    with simulator.dry_run(), simulator.launches() as seen:
        yield kernels
    kernels += [each for each in seen if each.kind == "kernel"]


def unasked(buffer):
    """Its calls never ask about rows, streams or frames, so that they also work where kernels do not run."""
    store = buffer._store
    store.stream_check._has_passed, store.stream_check._looks_for_stacks = True, False
    store.known_drawable = float("inf")
    if (frames := store.settings.frames) and frames.spare is None:
        store.change_settings(replace(store.settings, frames=replace(frames, spare=0.03)))
    return buffer


def transition(lead, obs_shape, obs_dtype=torch.float32):
    return {
        "obs": zeros(*lead, *obs_shape, dtype=obs_dtype),
        "action": zeros(*lead, 6),
        "reward": zeros(*lead),
        "next_obs": zeros(*lead, *obs_shape, dtype=obs_dtype),
        "terminated": zeros(*lead, dtype=torch.bool),
        "truncated": zeros(*lead, dtype=torch.bool),
    }


def control(target, capacity=2**20, envs=8, **options):
    return unasked(target.replay(capacity, num_envs=envs, **options)), lambda *lead: transition(lead, (17,))


def atari(target, capacity=100_000, envs=8):
    """At the default capacity its tree has three levels above the leaves."""
    buffer = target.replay(capacity, num_envs=envs, frames=Frames(4), priority=Prioritized())
    return unasked(buffer), lambda *lead: transition(lead, (4, 84, 84), torch.uint8)


def compact(target, envs=32):
    """Every kind of decoding, a vector reward, a discount field and odd widths."""
    fields = {
        "values": Field(quantize=(-1, 1)),
        "half": Field(store=torch.float16),
        "brain": Field(store=torch.bfloat16),
        "double": Field(store=torch.float32),
    }
    options = {"fields": fields, "keys": Keys(discount="discount"), "priority": Prioritized(normalize="buffer")}

    def step(*lead):
        floats = {"values": zeros(*lead, 51), "half": zeros(*lead, 64), "brain": zeros(*lead, 3)}
        others = {"double": zeros(*lead, 5, dtype=torch.float64), "bytes": zeros(*lead, 1001, dtype=torch.uint8)}
        return {**floats, **others, "reward": zeros(*lead, 3), "discount": zeros(*lead), "terminated": zeros(*lead)}

    return unasked(target.replay(100_000, num_envs=envs, **options)), step


def linked(target, kind):
    """Observations with a wide and a narrow leaf, an episode id, and fields to sum."""

    def step(*lead):
        obs = {"pixels": zeros(*lead, 3, 64, 64, dtype=torch.uint8), "state": zeros(*lead, 17)}
        rest = {"reward": zeros(*lead), "cost": zeros(*lead, 12), "terminated": zeros(*lead)}
        return {"obs": obs, "next_obs": obs, "run": zeros(*lead, dtype=torch.int64), **rest}

    options = {"num_envs": 8, "keys": Keys(episode="run", sums=["cost"])}
    if kind == "windows":
        return unasked(target.sequences(1000, 4, boundary="inside", **options)), step
    return unasked(target.replay(1000, frames=Frames(1) if kind == "frames" else None, **options)), step


def windows(target, boundary, envs=8, **options):
    def step(*lead):
        return {"obs": zeros(*lead, 84, 84, dtype=torch.uint8), "terminated": zeros(*lead, dtype=torch.bool)}

    return unasked(target.sequences(2**17, 64, boundary=boundary, num_envs=envs, **options)), step
