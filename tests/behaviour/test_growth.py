"""Without a `spare`, frames take the room that the episodes need, and every row stays."""

import copy
import itertools
import pickle
import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np
import pytest
import torch

from gpureplay import CheckpointError, Field, Frames, Keys, ReplayBuffer, _memory
from gpureplay._checkpoint import ring as checkpoint_ring
from gpureplay_kernels.contract import resizing
from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled, not_interpreted, warns_once
from tests.behaviour.test_frames import episodes, newest
from tests.behaviour.test_interrupts import interrupted, traced

pytestmark = not_interpreted


def wide(steps, width):
    """Each frame becomes `width` equal numbers."""
    return steps | {name: np.repeat(steps[name][..., None], width, -1) for name in ("obs", "next_obs")}


def part(steps, rows):
    return {name: values[rows] for name, values in steps.items()}


def write(buffer, steps, way):
    if way == "extend_episodes":
        return buffer.extend_episodes(steps)
    if way == "extend":
        return buffer.extend(steps)
    for t in range(len(steps["obs"])):
        buffer.add(part(steps, t))


def frames_held(buffer, steps):
    """The frames that its storage has room for, from its size beside that of a buffer whose room is known."""
    known = ReplayBuffer(buffer.capacity, device=buffer.device, backend=buffer.backend, frames=Frames(4, spare=0))
    known.add(part(steps, 0))
    return buffer.capacity + 8 + (buffer.nbytes - known.nbytes) // steps["obs"][0, 0].nbytes


@pytest.mark.tour
@pytest.mark.parametrize("way", ["add", "extend", "extend_episodes"])
@pytest.mark.parametrize("length", [1, 20])
def test_every_row_stays_however_short_the_episodes(target, way, length):
    capacity = 1000 if target.backend == "cpu" else 60
    steps, buffer = episodes([length] * (capacity // length), stack=4), target.replay(capacity, frames=Frames(4))
    for _ in range(2):
        write(buffer, steps, way)
        assert_same(everything(buffer), steps)
    assert frames_held(buffer, steps) <= 1.3 * (capacity + 4 * capacity // length)


@pytest.mark.needs("speed")
@pytest.mark.parametrize("way", ["add", "extend"])
def test_the_storage_follows_episodes_that_shorten_and_lengthen_again(target, way):
    steps = episodes([90] * 25 + [1] * 1500 + [7] * 200 + [90] * 25, stack=4)
    buffer, sizes = target.replay(1000, frames=Frames(4)), []
    for stop in range(50, len(steps["obs"]) + 1, 50):
        write(buffer, part(steps, slice(stop - 50, stop)), way)
        live = part(steps, slice(max(stop - 1000, 0), stop))
        assert_same(everything(buffer), live)
        sizes.append(buffer.nbytes)
        if stop >= 1000:
            assert frames_held(buffer, steps) <= 1.3 * (1004 + 4 * live["terminated"][:-1].sum())
    assert len([*itertools.groupby(sizes)]) < 35


@pytest.mark.needs("speed")
def test_long_episodes_take_little_more_than_a_frame_a_row_after_a_short_start(target):
    steps = wide(episodes([10] * 5 + [900] * 6, stack=4), 7056 // 4)
    buffer = filled(target.replay(2000, frames=Frames(4)), part(steps, slice(50)))
    buffer.extend(part(steps, slice(50, None)))
    assert buffer.nbytes <= 1.05 * 2000 * 7056
    assert_same(everything(buffer), newest(steps, 2000))


@pytest.mark.tour
@pytest.mark.parametrize("offload", [None, ["obs"]], ids=["on the device", "offloaded"])
def test_ids_priorities_and_batches_outlast_a_growth(target, offload):
    steps = episodes([24, 24] + [1] * 12, stack=4)
    buffer = target.replay(24, frames=Frames(4), priority=PROPORTIONAL, offload=offload)
    buffer.extend(part(steps, slice(48)), priorities=np.arange(48))
    outs = buffer.sample(8), buffer.sample(8, uniform=True)
    size = buffer.nbytes
    buffer.extend(part(steps, slice(48, None)), priorities=np.arange(48, 60))
    assert buffer.nbytes > size
    assert buffer.priorities(buffer.ids()).tolist() == buffer.ids().tolist() == [*range(36, 60)]
    for out, uniform in zip(outs, (False, True), strict=True):
        assert buffer.sample(8, uniform=uniform, out=out) is out
        assert_same(out, part(steps, out.ids.cpu().numpy()))


@pytest.mark.parametrize("slab", [1, 1 << 16])
@pytest.mark.parametrize("windows", [False, True], ids=["rows", "windows"])
def test_envs_with_episodes_and_paces_of_their_own(target, windows, slab):
    """Each env is somewhere else in its ring when the length changes, in two leaves of different widths."""
    rng, rows, count = np.random.default_rng(0), 40, 400 if target.backend == "cpu" else 120
    streams = [episodes(lengths, stack=3) for lengths in ([50] * 9, [60] + [1] * 40 + [60] * 5, [2, 30] * 15)]
    streams = [s | {n: {"a": s[n], "b": wide(s, 5)[n].astype(np.int16)} for n in ("obs", "next_obs")} for s in streams]
    options = {"num_envs": 4, "frames": Frames(3), "fields": {("obs", "b"): Field(dtype=torch.int16)}}
    buffer = (
        target.sequences(4 * rows, 1, boundary="inside", **options) if windows else target.replay(4 * rows, **options)
    )

    def cut(stream, start, stop):
        return {
            name: cut(leaf, start, stop) if isinstance(leaf, dict) else leaf[start:stop]
            for name, leaf in stream.items()
        }

    heads = [0] * 3
    with mock.patch.object(resizing, "SLAB_FRAMES", slab):
        while unfinished := [env for env in range(3) if heads[env] < count]:
            env = rng.choice(unfinished)
            start, heads[env] = heads[env], min(count, heads[env] + int(rng.integers(1, 30)))
            buffer.extend(cut(streams[env], start, heads[env]), env=int(env))
            for env, head in enumerate(heads):
                expected = cut(streams[env], max(head - rows, 0), head)
                batch = buffer.get(np.arange(max(head - rows, 0), head) * 4 + env)
                for name, leaf in itertools.product(("obs", "next_obs"), "ab"):
                    assert batch[name][leaf].flatten().tolist() == expected[name][leaf].flatten().tolist()


@pytest.mark.parametrize("keys", [Keys(), Keys(next_obs=None)], ids=["with next_obs", "without"])
def test_single_frames_of_one_step_episodes(target, keys):
    steps = {"obs": np.arange(40, dtype=np.int32), "terminated": np.ones(40, bool)}
    steps |= {"next_obs": steps["obs"] + 100} if keys.next_obs else {}
    buffer = filled(target.replay(16, frames=Frames(3, stacked=False), keys=keys), steps)
    assert everything(buffer)["obs"].tolist() == [[obs] * 3 for obs in range(24, 40)]


@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy", "state dict"])
def test_a_grown_buffer_is_saved_whole_and_goes_on_growing(target, way, tmp_path):
    steps = episodes([3] * 12 + [1] * 30, stack=4)
    saved = filled(target.replay(30, frames=Frames(4)), part(steps, slice(36)))
    if way == "file":
        saved.save(tmp_path / "buffer")
        buffer = ReplayBuffer.load(tmp_path / "buffer", saved.device, backend=saved.backend)
    elif way == "state dict":
        out = (buffer := filled(target.replay(30, frames=Frames(4)), episodes([9], stack=4))).sample(4)
        buffer.load_state_dict(saved.state_dict())
        assert_same(buffer.sample(4, out=out), saved.sample(4))
    else:
        buffer = copy.deepcopy(saved) if way == "deepcopy" else pickle.loads(pickle.dumps(saved))
    assert_same(everything(buffer), everything(saved))
    assert_same(everything(filled(buffer, part(steps, slice(36, None)))), newest(steps, 30))


def test_a_saved_spare_is_kept_by_load_and_fits_a_buffer_without_one(target, tmp_path):
    saved = filled(target.replay(30, frames=Frames(4, spare=0.03)), episodes([30], stack=4))
    saved.save(tmp_path / "buffer")
    assert "spare=0.03" in repr(ReplayBuffer.load(tmp_path / "buffer", saved.device, backend=saved.backend))
    (growing := target.replay(30, frames=Frames(4))).load_state_dict(saved.state_dict())
    assert_same(everything(growing), everything(saved))
    assert len(filled(growing, episodes([1] * 30, stack=4))) == 30
    with pytest.raises(CheckpointError, match="'spare': None"):
        saved.load_state_dict(growing.state_dict())


def test_rows_that_a_fixed_spare_had_lost_are_not_warned_of_again(target):
    with warns_once("spare"):
        len(old := filled(target.replay(30, frames=Frames(4, spare=0)), episodes([2] * 30, stack=4)))
    (buffer := target.replay(30, frames=Frames(4))).load_state_dict(old.state_dict())
    assert len(filled(buffer, episodes([2], stack=4))) == len(old) + 2


def test_without_free_memory_rows_leave_early_with_one_warning_and_none_is_damaged(target):
    steps, buffer = episodes([60] + [10] * 6, stack=4), target.replay(60, frames=Frames(4))
    buffer.extend(part(steps, slice(60)))
    with mock.patch.object(_memory, "has_room", lambda *_: False), warns_once("not enough free memory"):
        buffer.extend(part(steps, slice(60, None)))
        kept = len(buffer)
    assert kept < 60
    assert_same(everything(buffer), newest(steps, kept))
    assert len(filled(buffer, episodes([10] * 12, stack=4))) == 60


@pytest.mark.parametrize("offload", [None, ["obs"]], ids=["on the device", "offloaded"])
def test_an_allocation_that_fails_leaves_the_frames_as_they_were(target, offload):
    steps, buffer = episodes([60] + [10] * 6, stack=4), target.replay(60, frames=Frames(4), offload=offload)
    buffer.extend(part(steps, slice(60)))
    table, size = buffer._store.ring.table, buffer.nbytes
    with mock.patch.object(table, "allocate_frames", side_effect=MemoryError) as allocate, warns_once("free memory"):
        buffer.extend(part(steps, slice(60, None)))
        kept = len(buffer)
    assert buffer.nbytes == size
    assert allocate.call_count <= 4
    assert_same(everything(buffer), newest(steps, kept))


def test_a_large_ring_does_not_creep_past_the_free_memory_in_small_steps(target):
    steps, buffer = wide(episodes([60] + [5] * 6, stack=4), 1 << 16), target.replay(60, frames=Frames(4))
    size = filled(buffer, part(steps, slice(60))).nbytes
    with mock.patch.object(_memory, "_free", lambda device: 0), warns_once("not enough free memory"):
        len(filled(buffer, part(steps, slice(60, None))))
    assert buffer.nbytes == size


def test_a_move_that_runs_out_of_memory_goes_on_at_the_next_call(target):
    (buffer, steps), copy_slab, calls = about_to_grow(target), resizing._copy, itertools.count()

    def fail_once(*arguments):
        if next(calls) == 3:
            raise MemoryError
        copy_slab(*arguments)

    with mock.patch.multiple(resizing, SLAB_FRAMES=2, _copy=fail_once), pytest.raises(MemoryError):
        buffer.extend(part(steps, slice(9, None)))
    assert_same(everything(filled(buffer, part(steps, slice(buffer.added, None)))), newest(steps, 8))


@pytest.mark.needs("cpu")
@pytest.mark.filterwarnings("ignore:.*frames have run out")
def test_a_handler_that_writes_in_the_middle_of_a_pickle_frees_no_frames_that_it_reads(target):
    buffer, steps = about_to_grow(target)
    steps, take = wide(steps, 1 << 16), checkpoint_ring.take
    buffer = filled(target.replay(8, frames=Frames(4)), part(steps, slice(9)))

    def write_then_take(store, slots):
        if store.shape[-1] > 1 << 16 and not writes:
            writes.append(part(steps, slice(9, None)))
            buffer.extend(writes[0])
        return take(store, slots)

    writes = []
    with mock.patch.object(checkpoint_ring, "take", write_then_take):
        copied = pickle.loads(pickle.dumps(buffer))
    assert buffer.added == 12
    assert_same(everything(copied), part(steps, slice(1, 9)))


def about_to_grow(target):
    """A buffer, and the steps of which it holds 8 and cannot take the next two without more room."""
    steps = episodes([8, 1, 1, 1, 1], stack=4)
    return filled(target.replay(8, frames=Frames(4)), part(steps, slice(9))), steps


@pytest.mark.needs("cpu")
def test_an_interrupt_at_every_point_of_a_growth_loses_nothing(target):
    for point in itertools.count():
        buffer, steps = about_to_grow(target)
        size = buffer.nbytes
        if not interrupted(lambda b=buffer, s=steps: b.extend(part(s, slice(9, None))), point, by_launch=False):
            break
        assert_same(everything(buffer), part(steps, slice(buffer.added - 8, buffer.added)))
        assert_same(everything(filled(buffer, part(steps, slice(buffer.added, None)))), newest(steps, 8))
    assert buffer.nbytes > size


@pytest.mark.needs("cpu")
def test_a_handler_can_save_at_every_point_of_a_growth(target):
    (buffer, steps), states = about_to_grow(target), []
    traced(lambda: buffer.extend(part(steps, slice(9, None))), lambda: states.append(buffer.state_dict()))
    for state in states:
        buffer.load_state_dict(state)
        assert_same(everything(buffer), part(steps, slice(buffer.added - 8, buffer.added)))
    assert buffer.added == 12


GROWS = """
    import numpy as np, psutil, re
    from gpureplay import Frames, ReplayBuffer

    def run(capacity, width):
        buffer = ReplayBuffer(capacity, num_envs=4, frames=Frames(1), device={device!r}, backend={backend!r},
                              offload=["obs"])
        frames = np.repeat(np.arange(251, dtype=np.uint8), 4 * width).reshape(251, 4, width)
        before, sizes = psutil.Process().memory_info().rss, []
        for t in range(capacity // 2 + capacity // 8):
            ended = np.full(4, t > capacity // 2 and t % 2 == 0)
            buffer.add({{"obs": frames[t % 251], "next_obs": frames[(t + 1) % 251], "terminated": ended}})
            sizes.append(buffer.nbytes)
        assert len(buffer) == capacity
        peak = 1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
        return sizes[0], sizes[-1], peak - before

    run(16, 1 << 17)
    print(*run(2400, 1 << 17))
"""


@pytest.mark.slow
@pytest.mark.needs("speed")
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_a_growth_takes_little_more_host_memory_than_its_result(target):
    program = textwrap.dedent(GROWS).format(device=str(target.device), backend=target.backend)
    first, last, peak = map(int, subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert last > 1.15 * first
    assert peak < 1.1 * last
