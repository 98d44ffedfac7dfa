"""A buffer's state at one moment, which can be read bit by bit with no lock held in between."""

import contextlib
import threading

from gpureplay_kernels.contract import Ring

from .. import _memory
from .._checkpoint.checks import checked_chunks
from .._checkpoint.state import Bytes, DictState, Part, State, as_dict
from .._inputs.arrays import CPU


def whole_copy(state: State) -> dict[str, object]:
    _memory.require_memory("a copy of the state", state.nbytes, CPU, "call save() instead, which streams")
    return as_dict(state, checked_chunks(state))


class Snapshot(State):
    """It reads the ring itself until a call is about to change that, and then takes a copy."""

    def __init__(self, state: State, ring: Ring | None, lock: "threading.RLock") -> None:
        super().__init__(state.description)
        self._source: State | str = state  # or why there is no copy
        self._ring, self._lock = ring, lock

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        with self._lock:
            while not isinstance(source := self._source, str):
                if (ring := self._ring) is not None:
                    ring.table.streams.follow()
                with contextlib.nullcontext() if ring is None or ring.frames_held.locked() else ring.frames_held:
                    items = source.read(part, start, stop)
                if source is self._source:  # or a signal handler has written meanwhile
                    return items
        raise MemoryError(f"the buffer was written while it was pickled or copied, and {source}")

    def detach(self) -> None:
        """Needs the lock. It is the reader who fails for want of memory, and not the call that changes the ring."""
        if self._ring is not None:
            try:
                self._source = DictState(whole_copy(self))
            except MemoryError as error:
                self._source = str(error)
            self._ring = None
