"""Large copies go through the cache or around it, as suits the processor. Both ways run here, whatever that is."""

import pytest
import torch

from gpureplay import Image, ReplayBuffer
from gpureplay_kernels.cpu import table
from gpureplay_kernels.cpu.copy import STREAMING_BYTES
from tests.behaviour.image_model import assert_same_numbers, expected_images

SHAPE = (3, 61, 67)  # odd, so that rows start at every alignment
ROWS = STREAMING_BYTES // (3 * 61 * 67) + 1


@pytest.fixture(params=[False, True], ids=["through", "around"])
def stored(request, monkeypatch):
    monkeypatch.setattr(table, "MAY_STREAM", request.param)
    buffer, pixels = ReplayBuffer(ROWS, device="cpu", seed=0), torch.randint(256, (ROWS, *SHAPE), dtype=torch.uint8)
    buffer.extend({"x": pixels})
    return buffer, pixels, request.param


def test_rows_come_back_as_they_were_written(stored):
    (buffer, pixels, around), ids = stored, torch.randperm(ROWS)
    assert torch.equal(buffer.get(ids)["x"], pixels[ids])
    assert buffer._store.ring.table.record["streaming"] == around


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_images_follow_the_formula(stored, dtype):
    (buffer, pixels, _), image = stored, Image(shift=2, dtype=dtype, scale=1 / 255, offset=-0.5)
    batch = buffer.get(torch.arange(ROWS), images={"x": image})
    assert_same_numbers(batch["x"], expected_images(pixels, batch.mask, image, reads=1))
