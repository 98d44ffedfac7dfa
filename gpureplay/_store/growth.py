"""Decides when a ring of frames changes its length, so that it keeps every row in little more memory than they need.

Only the device knows how many frames a write takes. So the host counts steps, and assumes the worst of those since its
latest look at the cursors. On a GPU it asks for the next look well ahead, and waits only if that has not arrived.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import LiveFrames, Ring
from gpureplay_kernels.layout import (
    FIRST,
    FLOOR,
    HEAD,
    LEAST_SPARE,
    NEXT_MARK,
    TAIL,
    WARNED_OF_SPARE,
    Layout,
    frame_bytes,
)
from gpureplay_kernels.warn import warn

from .. import _memory
from .._inputs.arrays import CPU

_LEAST_EVIDENCE = 16  # The need of a full ring is not estimated from fewer rows.
_LEAST_SAVING = 64  # A ring does not shrink by fewer frames, in all envs together.
_LOOKS_A_LAP, _LEAST_INTERVAL = 128, 16  # A ring that has grown shrinks in time if it is looked at so often.
_NEVER = 1 << 62


class _Look(NamedTuple):
    clock: int
    cursors: Tensor  # These are `Ring.frame_cursors` on the host, once the event has happened.
    event: "torch.cuda.Event | None"

    def has_arrived(self) -> bool:
        return self.event is None or bool(self.event.query())  # type: ignore[no-untyped-call, unused-ignore]


class FrameGrowth:
    """Between a look and any later time, no env is given more steps than the clock has moved on.

    Args:
        before_resize: It is called when prepared reads are about to become invalid.
    """

    def __init__(self, ring: Ring, before_resize: Callable[[], None]) -> None:
        self._ring, self._before_resize = ring, before_resize
        self._times = np.zeros(ring.layout.envs, np.int64)  # It has the clock of each env's latest write of its own.
        self._clock = self._floor = 0  # No env's time counts as less than the floor.
        self.is_short = False  # The ring could not grow when it last had to.
        self._retry_at = 0  # After an allocation has failed, the length stays until this time.
        self.restart()

    def restart(self) -> None:
        """Forget what is known of the rows."""
        self._safe = self._due = self._clock  # Writes fit up to the first, and need no attention up to the second.
        self._pending: _Look | None = None
        self._settled = range(0)  # While the fullest env uses so many frames, the length needs no thought.
        self._next_estimate = _LEAST_EVIDENCE  # The need is estimated anew once so many rows are live.

    def passes(self, steps: int, envs: range) -> bool:
        """Count a write, unless it has to go through `pieces`."""
        if self._clock + steps > self._due and not (self._renews() and self._clock + steps <= self._due):
            return False
        self._count(steps, envs)
        return True

    def _count(self, steps: int, envs: range) -> None:
        if len(envs) == len(self._times):
            self._clock = self._floor = self._clock + steps
        else:  # Writers that take turns move the clock once a round.
            times = self._times[envs.start : envs.stop]
            times[:] = time = max(int(times.max()), self._floor) + steps
            self._clock = max(self._clock, time)

    def pieces(self, steps: int, envs: range) -> Iterator[tuple[int, int]]:
        """The start and the stop of each run of steps, which is sure to fit if it is written before the next."""
        start, layout = 0, self._ring.layout
        while start < steps:
            count = min(steps - start, layout.most_steps(len(envs)))
            if self._ring.table.streams.was_captured:  # A pending look stays, since freeing it records an event.
                self._safe, self._due, self.is_short = _NEVER, _NEVER, False
            elif self._pending and (self._clock + count > self._safe or self._pending.has_arrived()):
                self._act_on(self._pending)
            if self._clock + min(count, _least_piece(layout)) > self._safe and not self._renews():
                self._act_on(self._ask())
            count = min(count, self._safe - self._clock)
            self._count(count, envs)
            yield start, (start := start + count)
        if self._clock >= self._due and not (self._pending or self._renews()) and (look := self._ask()).has_arrived():
            self._act_on(look)

    def before_waiting_sample(self) -> None:
        """Size a GPU's ring for the episodes so far, since this may be the last call before a capture."""
        if self._ring.defers_faults and not self._ring.table.streams.was_captured:
            self.restart()
            self._act_on(self._ask())

    def _ask(self) -> _Look:
        ring, self._floor = self._ring, self._clock
        cursors = ring.frame_cursors().to(CPU, non_blocking=True)
        event = torch.cuda.current_stream(ring.device).record_event() if ring.device.type == "cuda" else None
        self._pending = _Look(self._clock, cursors, event)
        return self._pending

    def _renews(self) -> bool:
        """Whether a count that costs no wait has shown that all is well."""
        if (in_use := self._ring.frames_in_use()) is None or in_use not in self._settled:
            return False
        self._floor = self._clock
        self._schedule(self._clock, in_use)
        return True

    def _schedule(self, clock: int, in_use: int) -> None:
        """From the frames that were in use at that time. A GPU is asked when half of the room may be gone."""
        layout = self._ring.layout
        assert layout.frames is not None
        # A graph may be captured at any time, so looks keep up with a ring that is filling.
        interval = max(_LEAST_INTERVAL, max(in_use, clock) // 8)
        if self.is_short or layout.frames.length > (1 + 2 * LEAST_SPARE) * layout.rows:
            interval = min(interval, max(_LEAST_INTERVAL, layout.rows // _LOOKS_A_LAP))
        room = 2 * interval if self.is_short else (layout.frames.length - in_use) // layout.frames.most_a_row
        self._safe, self._due = clock + room, clock + min(room // 2 if self._ring.defers_faults else room, interval)

    def _act_on(self, look: _Look) -> None:
        """Wait for the look, change the length if that is due, and schedule the next."""
        ring, layout = self._ring, self._ring.layout
        assert layout.frames is not None
        if look.event is not None and not look.has_arrived():
            look.event.synchronize()
        cursors, length, self._pending = look.cursors.numpy(), layout.frames.length, None
        in_use = int(LiveFrames.of(cursors, length).counts.max())
        if in_use not in self._settled:
            headroom, live = layout.frames.most_a_row * _least_piece(layout), cursors[HEAD] - cursors[TAIL]
            is_due = live.sum() >= self._next_estimate
            wanted, least = length, in_use + headroom
            if self._clock >= self._retry_at and (is_due or least > length or 10 * live.max() >= 9 * layout.rows):
                wanted = _affordable_length(ring, _fitting_length(layout, cursors), least, in_use)
            if wanted != length and look.clock != self._clock:
                return self._act_on(self._ask())
            self._safe, self._due, self._settled = self._clock, self._clock, range(0)
            if wanted != length:
                self._before_resize()
                ring.resize_frames(wanted)
                length = ring.layout.frame_slots // layout.envs
                self._retry_at = 0 if length == wanted else self._clock + layout.rows // 4
            self._next_estimate = int(live.sum()) * 5 // 4 if is_due else self._next_estimate
            self.is_short = least > length
            if not self.is_short:
                self._settled = range(in_use * 63 // 64, min(in_use * 17 // 16, length - headroom) + 1)
        return self._schedule(look.clock, in_use)

    def warn_of_lost_rows(self, is_reported: bool) -> None:
        """Once. Kernels report the loss of a tenth, and this finds any. It synchronizes if the ring cannot grow."""
        ring, was_captured = self._ring, self._ring.table.streams.was_captured
        if not is_reported:
            if not (self.is_short or was_captured) or ring.header[WARNED_OF_SPARE]:
                return
            cursors = ring.cursors.cpu().numpy()
            if (cursors[TAIL] <= np.maximum(cursors[FLOOR], cursors[HEAD] - ring.layout.rows)).all():
                return
            ring.header[WARNED_OF_SPARE].fill_(1)
        cause, remedy = "there is not enough free memory for more", "Lower capacity, or offload the observations"
        if was_captured:
            cause = "their storage cannot grow once a call has been captured in a graph"
            remedy = "Capture after some typical episodes, or pass Frames(spare=stack / shortest episode length)"
        warn(f"frames have run out, so the buffer holds fewer rows than its capacity: {cause}. {remedy}")


def _least_piece(layout: Layout) -> int:
    """A ring grows before it has room for fewer steps than this, so that a long write has few pieces."""
    return 1 + layout.rows // 2048


def _fitting_length(layout: Layout, cursors: NDArray[np.int64]) -> int:
    """For the full ring, if the rows to come need as many frames as the live ones. It is the present one if that does.

    A change leaves a margin on both sides, so that the next takes a number of writes in proportion to the capacity.
    """
    frames = layout.frames
    assert frames is not None
    used, live = LiveFrames.of(cursors, frames.length).counts, cursors[HEAD] - cursors[TAIL]
    # Each episode that has ended costs a stack, and the one that has not is left out.
    unfinished = np.count_nonzero((live > 0) & (cursors[NEXT_MARK] & FIRST == 0))
    rate = (used.sum() - frames.stack * unfinished) / live.sum() if live.sum() >= _LEAST_EVIDENCE else 1
    need = int(used.max()) + math.ceil((layout.rows - live.max()) * rate)
    # The margin is an eighth, and less for long episodes, whose need cannot vary much.
    margin = min(need // 8, max(layout.rows // 100, (need - layout.rows) // 2))
    headroom = frames.most_a_row * _least_piece(layout)
    fitting = max(need + margin, need + 2 * headroom, math.ceil((1 + LEAST_SPARE) * layout.rows))
    is_wasteful = frames.length > fitting + margin and (frames.length - fitting) * layout.envs >= _LEAST_SAVING
    return fitting if need + headroom > frames.length or is_wasteful else frames.length


def _affordable_length(ring: Ring, wanted: int, least: int, in_use: int) -> int:
    """Memory that is not needed yet is taken only while as much again stays free, for the learner."""
    layout, device = ring.layout, ring.device
    if wanted == (length := layout.frame_slots // layout.envs):
        return length
    on_gpu = layout.envs * frame_bytes(c for c in layout.columns if not c.offloaded and device.type == "cuda")
    on_host = layout.envs * frame_bytes(layout.columns) - on_gpu

    def fits(more: int) -> bool:
        """A GPU's live frames wait on the host while it allocates. The reserve makes a small step count too."""
        reserve = min((on_gpu + on_host) * length, _memory.UNCHECKED_BYTES)
        sizes = [(on_host * more + on_gpu * in_use, CPU), (on_gpu * more, device)]
        return all(_memory.has_room(size + reserve, place) for size, place in sizes if size)

    if fits(2 * max(wanted - length, 0)):
        return wanted
    if least <= length or not fits((least := max(least, length + length // 64)) - length):
        return length
    while wanted > least and not fits(2 * (wanted - length)):
        wanted = (wanted + least) // 2
    return max(wanted, least)
