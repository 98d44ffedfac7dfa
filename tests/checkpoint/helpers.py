"""Buffers that use every part of the format, and a second writer of it, built on the safetensors library."""

import json
import zlib

import numpy as np
import safetensors.torch

from gpureplay import Field, Frames, Keys, Prioritized, ReplayBuffer, SequenceBuffer
from tests.behaviour.helpers import bits, filled, numbered

DESCRIPTION, CHECKSUMS = "gpureplay.checkpoint.description", "gpureplay.checkpoint.checksums"
# These are the options for loading a buffer and for making one. conftest.py points both at the target.
PLACE, ON_TARGET = {"device": "cpu"}, {"device": "cpu", "seed": 5}


def counting(rows):
    return filled(ReplayBuffer(max(rows, 1), **ON_TARGET), numbered(rows))


def stacked_steps(start, stop):
    """Two envs. Step t of env e shows the frames 100e + t and the next. Env 0 terminates at t = 4."""
    t = np.arange(start, stop)[:, None] + np.array([0, 100])
    obs = np.stack([t, t + 1], axis=-1).astype(np.uint8)
    return {
        "obs": obs,
        "next_obs": obs + 1,
        "reward": t.astype(np.float32),
        "terminated": t == 4,
        "extra": {"value": (t % 2).astype(np.float32), 7: (t.astype(np.int16), t / 4)},
        "discount": np.where(t == 5, 0.5, 1.0),
    }


def replay_example():
    """Wrapped and mid-episode. Env 0 keeps t = 3..6, and env 1, which skipped its last step, t = 2..5."""
    buffer = ReplayBuffer(
        8,
        num_envs=2,
        priority=Prioritized(alpha=0.5, normalize="buffer"),
        frames=Frames(2, spare=1),
        fields={("extra", "value"): Field(quantize=(0, 1))},
        keys=Keys(discount="discount"),
        **ON_TARGET,
    )
    steps = stacked_steps(0, 7)
    buffer.extend(steps, mask=steps["reward"] != 106, priorities=steps["reward"] + 1)
    buffer.sample(2)
    return buffer


def window_steps(start, stop):
    t = np.arange(start, stop)
    return {"obs": t.astype(np.int32), "truncated": t == 5}


def sequence_example(boundary="pad"):
    """Keeps t = 2..8, and an episode ends at t = 5."""
    buffer = SequenceBuffer(7, 3, boundary=boundary, stride=2, frames=Frames(2, stacked=False, spare=1), **ON_TARGET)
    buffer.extend(window_steps(0, 9))
    buffer.sample(1)
    return buffer


def split(buffer):
    """The description as a dict, and the tensors."""
    tensors = buffer.state_dict()
    return json.loads(tensors.pop("description")), tensors


def write_checkpoint(path, description, tensors):
    """Follows docs/checkpoints.md, so the checksums are right whatever the contents."""
    text = description if isinstance(description, str) else json.dumps(description)
    contents = {"description": text.encode(), **{name: bits(tensor) for name, tensor in tensors.items()}}
    checksums = {name: f"{zlib.crc32(data):08x}" for name, data in contents.items()}
    path.write_bytes(safetensors.torch.save(tensors, {DESCRIPTION: text, CHECKSUMS: json.dumps(checksums)}))
