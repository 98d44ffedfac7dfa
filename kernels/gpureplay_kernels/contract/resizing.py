"""Moves the live frames of a ring to a ring of another length, in little more memory than the larger one."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import FRAME_HEAD, HEAD, TAIL
from .frame_memory import HostBytes
from .table import Table

SLAB_BYTES = 4 << 20  # So much is moved at a time.
SLAB_FRAMES = 1 << 16  # This bounds the indices, which can outweigh small frames.
_OUT_OF_MEMORY = MemoryError, torch.cuda.OutOfMemoryError

Integers = NDArray[np.int64]


class LiveFrames(NamedTuple):
    """Each env's frames take `counts` places from `starts` on, in a ring of `length` places."""

    starts: Integers  # [envs]
    counts: Integers  # [envs]
    length: int

    @classmethod
    def of(cls, cursors: Integers, length: int) -> "LiveFrames":
        """From `Ring.frame_cursors`."""
        return cls(cursors[-1] % length, (cursors[FRAME_HEAD] - cursors[-1]) * (cursors[HEAD] > cursors[TAIL]), length)

    @property
    def extent(self) -> int:
        """No env has a frame at this place or beyond it."""
        return min(self.length, int((self.starts + self.counts).max(where=self.counts > 0, initial=0)))

    def resized(self, length: int) -> "LiveFrames":
        """The free places are added or removed between an env's newest frame and its oldest.

        So no frame moves further than the change of length, and the new ring is filled where the old one is emptied.
        """
        wraps = self.starts + self.counts > self.length
        starts = np.where(wraps, self.starts + length - self.length, np.minimum(self.starts, length - self.counts))
        return LiveFrames(starts, self.counts, length)


class _Move:
    """Copies a table's frames to new memory. Wherever it fails, `run` can be called again, and goes on from there."""

    def __init__(self, table: Table, old: LiveFrames, length: int) -> None:
        self.old, self.new, envs = old, old.resized(length), len(old.starts)
        self._widths = {index: table.columns[index].slot_bytes for index in table.frames}
        self._left = old.extent * envs  # The slots before this one have yet to be copied.
        self._sources = {i: table.frames[i].withdraw(self._left * width) for i, width in self._widths.items()}
        self.targets = table.allocate_frames(length * envs)

    def run(self) -> None:
        size = max(1, min(SLAB_FRAMES, SLAB_BYTES // max(1, *self._widths.values())))
        while True:
            start = max(self._left - size, 0)
            slots, moved = _moves(self.old, self.new, np.arange(start, self._left))
            for index, width in self._widths.items():
                if width:
                    _copy(self._sources[index], slots, self.targets[index].tensor, moved, width)
            self._left = start
            for index, width in self._widths.items():
                self._sources[index].truncate(start * width)
            if not start:
                return


class Resize:
    """One change of length. The table is unusable from the first call of `finish` until one has returned.

    Args:
        renumber: It is told where the frames are, at least once each time that they have moved.
        rebind: It publishes the table's frames, and has the kernels use them.
    """

    def __init__(
        self,
        table: Table,
        live: LiveFrames,
        length: int,
        renumber: Callable[[LiveFrames], None],
        rebind: Callable[[], None],
    ) -> None:
        self._table, self._live, self._renumber, self._rebind = table, live, renumber, rebind
        self._lengths = [live.length, length]  # These are still to be tried, from the last.
        self._move: _Move | None = None
        self._stream = torch.cuda.current_stream(table.device) if table.device.type == "cuda" else None
        self._lock, self._is_done = threading.Lock(), False

    def finish(self) -> None:
        """It waits for the device. If the new length cannot be allocated, the old one stays.

        Signal handlers run on the main thread, so the work is done on another. Then Ctrl-C cannot cut it short, and
        a handler that saves the buffer can wait for it.
        """
        errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                if self._stream is not None:  # Selecting it for a block would start CUDA on the first GPU too.
                    torch.cuda.set_stream(self._stream)
                self._run()
            except Exception as error:
                errors.put(error)
            else:
                errors.put(None)

        try:
            threading.Thread(target=work, name="gpureplay-frames").start()
        except RuntimeError:  # Python starts no thread while it shuts down.
            with torch.cuda.stream(self._stream):
                return self._run()
        try:
            error = errors.get()
        except KeyboardInterrupt:
            with self._lock:  # A fork must not find the frames half moved.
                raise
        if error is not None:
            raise error
        return None

    def _run(self) -> None:
        with self._lock, torch.inference_mode(False):
            while not self._is_done:
                if self._move is None and self._lengths and (length := self._lengths.pop()) != self._live.length:
                    with contextlib.suppress(*_OUT_OF_MEMORY):
                        self._move = _Move(self._table, self._live, length)
                if self._move is not None:
                    self._move.run()
                    self._renumber(self._move.new)
                    self._table.frames, self._live, self._move = self._move.targets, self._move.new, None
                with contextlib.suppress(*_OUT_OF_MEMORY if self._lengths else ()):
                    self._rebind()
                    self._is_done = True


def _moves(old: LiveFrames, new: LiveFrames, slots: Integers) -> tuple[Integers, Integers]:
    """Those of the old slots that hold a live frame, and the new slot of each."""
    place, env = np.divmod(slots, len(old.starts))
    age = (place - old.starts[env]) % old.length
    is_live = age < old.counts[env]
    return slots[is_live], ((new.starts[env] + age) % new.length * len(old.starts) + env)[is_live]


def _copy(source: HostBytes, slots: Integers, target: Tensor, moved: Integers, width: int) -> None:
    frames = source.array.view(f"V{width}")[slots]  # NumPy moves such opaque elements many times quicker than torch.
    if target.is_cpu:
        target.numpy().view(frames.dtype)[moved] = frames
    else:
        uploaded = torch.from_numpy(frames.view(np.uint8).reshape(len(frames), width)).to(target.device)
        target.view(-1, width).index_copy_(0, torch.from_numpy(moved).to(target.device), uploaded)
