"""Once warm, and given device inputs, no call waits for the GPU."""

import contextlib

import numpy as np
import pytest
import torch

from tests.gpu.helpers import BATCH, Loop, every_kind, keep_busy, needs_a_gpu

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")


@contextlib.contextmanager
def no_waits(target):
    """torch raises at the waits that it knows of. Any other lets the GPU finish the work queued here."""
    needs_a_gpu(target)
    keep_busy(target)
    finished = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not finished.query(), "a call waited for the GPU"


@every_kind
def test_no_call_waits(target, kind):
    loop = Loop(target, kind)
    buffer, out = loop.buffer, loop.buffer.sample(BATCH, **loop.read)
    mask = target.tensor([True, False, True])

    def every_call():
        batch = loop.turn()
        buffer.sample(BATCH, out=out, **loop.read)
        buffer.sample(BATCH, among=batch.ids, **loop.read)
        buffer.get(batch.ids, **loop.read)
        buffer.update(batch.ids, {"action": batch["action"]})
        buffer.end_episodes(mask)
        buffer.add(loop.inputs, mask=mask, return_ids=True)
        buffer.extend({name: value[None] for name, value in loop.inputs.items()})

    every_call()
    with no_waits(target):
        every_call()


@pytest.mark.parametrize("width", [17, 100_000], ids=["small", "large"])
def test_an_add_from_the_host_does_not_wait(target, width):
    buffer, row = target.replay(32), np.zeros(width, np.float32)
    buffer.add({"x": row, "t": 0})
    with no_waits(target):
        for t in range(1, 16):
            row[:] = t
            buffer.add({"x": row, "t": t})
    batch = buffer.get(buffer.ids())
    assert batch["t"].tolist() == list(range(16))
    assert (batch["x"] == batch["t"][:, None]).all()


def test_a_planted_wait_is_caught(target):
    x = target.tensor(1)
    with pytest.raises(RuntimeError, match="synchronizing"), no_waits(target):
        x.item()
    with pytest.raises((AssertionError, RuntimeError), match=r"waited|synchronizing"), no_waits(target):
        torch.cuda.synchronize()
