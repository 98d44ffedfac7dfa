"""Buffers on the `meta` device, which holds no data: any call that waits for a value raises."""

import torch

from gpureplay import Field, Frames, Keys, Prioritized, ReplayBuffer, SequenceBuffer

ON_META = {"device": "meta", "backend": "triton", "seed": 0}


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(count):
    return meta(count, dtype=torch.int64)


def transition(lead, obs_shape, obs_dtype=torch.float32):
    return {
        "obs": meta(*lead, *obs_shape, dtype=obs_dtype),
        "action": meta(*lead, 6),
        "reward": meta(*lead),
        "next_obs": meta(*lead, *obs_shape, dtype=obs_dtype),
        "terminated": meta(*lead, dtype=torch.bool),
        "truncated": meta(*lead, dtype=torch.bool),
    }


def control(capacity=2**20, envs=8, **options):
    """A buffer, and the function that makes steps for it from their leading axes."""
    return ReplayBuffer(capacity, num_envs=envs, **ON_META, **options), lambda *lead: transition(lead, (17,))


def atari(capacity=10_000_000, envs=8):
    """70 GB at the default capacity."""
    buffer = ReplayBuffer(capacity, num_envs=envs, frames=Frames(4), priority=Prioritized(), **ON_META)
    return buffer, lambda *lead: transition(lead, (4, 84, 84), torch.uint8)


def compact(envs=32):
    """Every kind of decoding, a vector reward, a discount field and odd widths."""
    fields = {
        "values": Field(quantize=(-1, 1)),
        "half": Field(store=torch.float16),
        "brain": Field(store=torch.bfloat16),
        "double": Field(store=torch.float32),
    }
    options = {"fields": fields, "keys": Keys(discount="discount"), "priority": Prioritized(normalize="buffer")}

    def step(*lead):
        floats = {"values": meta(*lead, 51), "half": meta(*lead, 64), "brain": meta(*lead, 3)}
        others = {"double": meta(*lead, 5, dtype=torch.float64), "bytes": meta(*lead, 1001, dtype=torch.uint8)}
        return {**floats, **others, "reward": meta(*lead, 3), "discount": meta(*lead), "terminated": meta(*lead)}

    return ReplayBuffer(100_000, num_envs=envs, **ON_META, **options), step


def windows(boundary, envs=8, **options):
    buffer = SequenceBuffer(2**20, 64, boundary=boundary, num_envs=envs, **ON_META, **options)

    def step(*lead):
        return {"obs": meta(*lead, 84, 84, dtype=torch.uint8), "terminated": meta(*lead, dtype=torch.bool)}

    return buffer, step
