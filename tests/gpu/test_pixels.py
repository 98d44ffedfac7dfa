"""Images on a card: in graphs, without waits, in one launch and past 32-bit offsets."""

import pytest
import torch

from bench.graphs import capture
from gpureplay import Frames, Image, Prioritized
from tests.behaviour.image_model import assert_same_numbers, expected_images, moved, shift_of
from tests.gpu.helpers import launches, no_waits

everywhere = pytest.mark.parametrize("offload", [None, ["obs"]], ids=["on the card", "offloaded"])


def drq(target, dtype, **options):
    """A buffer of DrQ-v2's observations, and the options of its reads."""
    frames = torch.randint(256, (43, 3, 84, 84), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stacks = torch.cat([frames[:-2], frames[1:-1], frames[2:]], 1)
    buffer = target.replay(32, frames=Frames(3), priority=Prioritized(), **options)
    buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:], "reward": 1, "terminated": False})
    image = Image(shift=4, dtype=dtype, scale=1 / 255, offset=-0.5)
    return buffer, {"n_step": 3, "gamma": 0.5, "images": {"obs": image, "next_obs": image}}


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_replay_of_a_graph_has_new_rows_and_shifts(target, dtype, offload):
    buffer, read = drq(target, dtype, offload=offload)
    buffer.sample(16, **read)
    replay = capture(lambda: buffer.sample(16, **read), target.device)
    for reads in (2, 3, 4):
        batch = replay()
        plain = buffer.get(batch.ids, n_step=3, gamma=0.5).to("cpu")
        for stream, name in enumerate(["next_obs", "obs"], start=1):
            expected = expected_images(plain[name], plain.mask, read["images"][name], reads=reads, stream=stream)
            assert_same_numbers(batch[name], expected)


@everywhere
def test_images_take_no_launch_of_their_own_no_wait_and_no_temporary(target, offload):
    buffer, read = drq(target, torch.float32, offload=offload)
    out = buffer.sample(8, **read)
    assert launches(lambda: buffer.sample(8, **read)) == ["draw", *["fetch"] * bool(offload), "gather_images"]
    buffer.get(out.ids, **read)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_waits():
        buffer.sample(8, out=out, **read)
        buffer.get(out.ids, out=out, **read)
    assert torch.cuda.max_memory_allocated() - before < 2**16


@pytest.mark.needs("card")
def test_a_batch_of_more_than_two_billion_pixels(target):
    planes = torch.randint(256, (2, 4, 512, 512), dtype=torch.uint8)
    buffer, image = target.replay(2), Image(shift=3, dtype=torch.float16, shared=True)
    buffer.extend({"x": planes})
    ids = torch.arange(2100) % 2
    batch = buffer.get(ids, images={"x": image})
    assert batch["x"][:2090].numel() > 2**31
    for row in (0, 2098, 2099):
        assert_same_numbers(batch["x"][row], moved(planes[row % 2], *shift_of(0, 1, 0, row, 3)).half())
