"""Fields of more than 2^31 elements, where a 32-bit offset wraps."""

import pytest
import torch

from gpureplay import Frames

pytestmark = pytest.mark.slow

ROWS, WIDTH = 2100, 2**20


def contents(ids, width):
    """Rows of bytes that differ from row to row, and along each row."""
    along = (torch.arange(width, device=ids.device) % 241).to(torch.uint8)
    return along + (ids % 251).to(torch.uint8)[:, None]


def test_rows_at_both_ends_of_a_large_input_and_field(target):
    """Only the two ends are written, so the simulator never has to map the rest."""
    ends = target.tensor([0, 1, ROWS - 2, ROWS - 1])
    x = torch.empty(ROWS, WIDTH, dtype=torch.uint8, device=target.device)
    assert x[: ROWS - 2].numel() > 2**31
    x[ends] = contents(ends, WIDTH)
    buffer = target.replay(ROWS, num_envs=ROWS)
    buffer.add({"x": x}, mask=torch.isin(torch.arange(ROWS, device=target.device), ends))
    assert torch.equal(buffer.get(ends)["x"], x[ends])
    batch = buffer.sample(8)
    assert torch.equal(batch["x"], contents(batch.ids, WIDTH))


@pytest.mark.parametrize("frames", [None, Frames(1)], ids=["plain", "frames"])
def test_every_row_of_a_large_wrapped_ring_in_one_batch(target, frames):
    width = 256 if target.simulated else WIDTH
    buffer = target.replay(ROWS, frames=frames)
    for ids in torch.arange(ROWS + 300, device=target.device).split(100):
        buffer.extend({"obs": contents(ids, width), "next_obs": contents(ids + 1, width)})

    live = buffer.ids()
    assert live.tolist() == list(range(300, ROWS + 300))
    batch = buffer.get(live)
    for ids, obs, next_obs in zip(*(x.split(100) for x in (live, batch["obs"], batch["next_obs"])), strict=True):
        assert torch.equal(obs, contents(ids, width))
        assert torch.equal(next_obs, contents(ids + 1, width))
