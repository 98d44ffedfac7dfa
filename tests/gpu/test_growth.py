"""Frames grow on a GPU with few waits and little memory, and are sized before a graph fixes their place."""

from unittest import mock

import numpy as np
import pytest
import torch

from bench.graphs import capture
from gpureplay import CheckpointError, Frames, Image, Mix
from gpureplay_kernels.gpu import table
from gpureplay_kernels.gpu.frame_memory import LockedFrames
from tests.behaviour.helpers import assert_same, everything, filled, warns_once
from tests.behaviour.test_frames import episodes, newest
from tests.behaviour.test_growth import part, wide
from tests.gpu.helpers import new_stream, no_waits


def on_device(steps, target):
    return {name: torch.as_tensor(np.asarray(values)).to(target.device) for name, values in steps.items()}


def test_adds_do_not_wait_while_there_is_room(target):
    steps, buffer = on_device(episodes([90], stack=4), target), target.replay(1000, frames=Frames(4))
    for t in range(20):
        buffer.add(part(steps, t))
    with no_waits():
        for t in range(20, 90):
            buffer.add(part(steps, t))
    assert_same(everything(buffer), steps)


def test_a_gpu_that_keeps_up_is_never_waited_for_even_with_little_room(target):
    steps, buffer = on_device(episodes([90], stack=4), target), target.replay(20, frames=Frames(4))
    buffer.add(part(steps, 0))
    with mock.patch.object(torch.cuda.Event, "synchronize") as wait:
        for t in range(1, 90):
            torch.cuda.synchronize()
            buffer.add(part(steps, t))
    assert not wait.called
    assert_same(everything(buffer), newest(steps, 20))


def test_a_growth_takes_little_more_device_memory_than_its_result(target):
    steps, buffer = wide(episodes([2] * 8, stack=1), 1 << 14), target.replay(4000, frames=Frames(1))
    before = torch.cuda.memory_allocated()
    buffer.add(part(steps, 0))
    size = buffer.nbytes
    torch.cuda.reset_peak_memory_stats()
    buffer.extend(part(steps, slice(1, None)))
    buffer.sample(1)
    assert buffer.nbytes > 1.4 * size
    assert torch.cuda.max_memory_allocated() - before < 1.05 * buffer.nbytes
    assert_same(everything(buffer), steps)


@pytest.mark.parametrize("in_place", [True, False], ids=["locked in place", "from the driver"])
def test_offloaded_frames_grow_on_any_stream(target, in_place):
    steps = episodes([12, 12] + [1] * 8, stack=4)
    with mock.patch.object(table, "can_lock_in_place", lambda device: in_place):
        buffer = filled(target.replay(12, frames=Frames(4), offload=["obs"]), part(steps, slice(24)))
        with new_stream():
            buffer.extend(part(steps, slice(24, None)))
    assert_same(everything(buffer), newest(steps, 12))


def test_frames_that_cannot_be_page_locked_go_back_to_their_length(target):
    steps = episodes([12] + [1] * 8, stack=4)
    buffer = filled(target.replay(12, frames=Frames(4), offload=["obs"]), part(steps, slice(12)))
    publish, size, first = LockedFrames.publish, buffer.nbytes, buffer._store.ring.table.stores[0].nbytes

    def lock_no_more(memory):
        if memory.tensor.nbytes > first:
            raise MemoryError
        publish(memory)

    with mock.patch.object(LockedFrames, "publish", lock_no_more), warns_once("not enough free memory"):
        kept = len(filled(buffer, part(steps, slice(12, None))))
    assert buffer.nbytes == size
    assert_same(everything(buffer), newest(steps, kept))


def captured_add(buffer, steps, target):
    """A call that adds step t of `steps` by replaying a graph."""
    inputs = on_device(part(steps, 0), target)
    replay = capture(lambda: buffer.add(inputs), target.device)

    def add(t):
        for name, value in part(steps, t).items():
            inputs[name].copy_(torch.as_tensor(np.asarray(value)))
        replay()

    return add


@pytest.mark.tour
@pytest.mark.parametrize("samples", [True, False], ids=["after a sample", "after adds alone"])
def test_a_captured_buffer_has_room_for_episodes_like_those_before(target, samples):
    steps, buffer = episodes([5] * 30, stack=4), target.replay(100, frames=Frames(4))
    for t in range(warm := 20 if samples else 40):
        buffer.add(on_device(part(steps, t), target))
    if samples:
        buffer.sample(1)
    add = captured_add(buffer, steps, target)
    for t in range(warm, 150):
        add(t)
    assert_same(everything(buffer), newest(steps, 100))


def test_shorter_episodes_after_a_capture_warn_as_soon_as_a_row_leaves_early(target):
    steps, buffer = episodes([60] + [1] * 5, stack=4), target.replay(60, frames=Frames(4))
    for t in range(60):
        buffer.add(on_device(part(steps, t), target))
    add, size = captured_add(buffer, steps, target), buffer.nbytes
    with warns_once("cannot grow once a call has been captured"):
        for t in range(60, 64):
            add(t)
        buffer.add(part(steps, 64))
        kept = len(buffer)
    assert 54 < kept < 60
    assert buffer.nbytes == size
    assert_same(everything(buffer), newest(steps, kept))

    short = filled(target.replay(60, frames=Frames(4)), episodes([1] * 60, stack=4))
    with pytest.raises(CheckpointError, match="load the state before capturing"):
        buffer.load_state_dict(short.state_dict())
    with pytest.raises(ValueError, match="do not fit"):
        buffer.extend_episodes(short)
    assert_same(everything(buffer), newest(steps, kept))


def test_a_read_that_was_warm_before_a_growth_can_be_captured_after_it(target):
    steps = wide(wide(episodes([12] + [1] * 8, stack=4), 4), 4)
    steps |= {name: steps[name].astype("f4") for name in ("obs", "next_obs")}
    buffer, images = filled(target.replay(12, frames=Frames(4)), part(steps, slice(12))), {"obs": Image(scale=2)}
    buffer.sample(4, images=images)
    buffer.extend(part(steps, slice(12, None)))
    batch = capture(lambda: buffer.sample(4, images=images), target.device)()
    assert_same(batch["obs"], 2 * steps["obs"][batch.ids.cpu().numpy()])


def test_a_mix_reads_frames_that_its_own_sample_has_moved(target):
    steps, buffers = episodes([4] * 10, stack=4), [target.replay(2000, frames=Frames(4)) for _ in range(2)]
    for buffer in buffers:
        filled(buffer, episodes([12], stack=4)).sample(8)
        buffer.clear()
        buffer.extend(steps)
    batch = Mix(buffers, [1, 1]).sample(16)
    assert_same(batch, part(steps, batch.ids.cpu().numpy() - 12))
