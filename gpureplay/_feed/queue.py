"""A ring of steps in a block of bytes, which one thread or process fills and another empties."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES
from gpureplay_kernels.layout import INT_OF_SIZE, Column

from .._encode import Chunk

MOST_BYTES, MOST_STEPS = 8 << 20, 8192

_LINE = 64
# int64 words, a cache line apart. `head` and `tail` count the slots ever filled and emptied.
_HEAD, _TAIL, _ENDED = 0, 8, 16
_HEADER_BYTES = 3 * _LINE
# A slot's kind. A break is no step: its mask has the envs whose streams it breaks.
_MASKED, _PRIORITIZED, _BREAK = 1, 2, 4
_KINDS = [bytes([kind]) for kind in range(_BREAK + 1)]


class QueueLayout:
    """What both sides of a queue agree on, its capacity aside."""

    def __init__(self, columns: Sequence[Column], env_axis: tuple[int, ...]) -> None:
        self.width = math.prod(env_axis)
        self.dtypes = [column.stored for column in columns]
        # Of one slot: its kind, mask and priorities, then each column. Integers carry a dtype that NumPy lacks.
        self.parts: list[tuple[tuple[int, ...], np.dtype[Any]]] = [((), np.dtype(np.uint8))]
        self.parts += [(env_axis, np.dtype(bool)), (env_axis, np.dtype(np.float32))]
        for column in columns:
            carrier = column.stored if column.stored in NUMPY_DTYPES else INT_OF_SIZE[column.stored.itemsize]
            self.parts.append(((*env_axis, *column.shape), NUMPY_DTYPES[carrier]))
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.parts]

    def offsets(self, capacity: int) -> list[int]:
        """Of each part, and last the size of the whole."""
        offsets = [_HEADER_BYTES]
        for size in self._sizes:
            offsets.append(offsets[-1] + -(-capacity * size // _LINE) * _LINE)
        return offsets

    def nbytes(self, capacity: int) -> int:
        return self.offsets(capacity)[-1]

    def capacity(self, most_bytes: int = MOST_BYTES) -> int:
        return max(1, min(min(most_bytes, MOST_BYTES) // sum(self._sizes), MOST_STEPS))


class Queue:
    """A slot is filled before `head` passes it, so a writer that dies leaves only whole steps.

    Each part is an array [capacity, ...] of its own, so neighbouring slots are one write to the buffer as they lie.
    """

    def __init__(self, memory: Any, shape: QueueLayout, capacity: int) -> None:
        self.capacity, self.shape = capacity, shape
        self._words = memoryview(memory)[:_HEADER_BYTES].cast("B").cast("q")
        self._parts: list[NDArray[Any]] = [
            np.ndarray((capacity, *axes), dtype, memory, offset)
            for (axes, dtype), offset in zip(shape.parts, shape.offsets(capacity), strict=False)
        ]
        self._kinds, self._masks, self._priorities, *self._columns = self._parts
        self._kind_bytes = self._kinds.data
        self._foreign = [(index, dtype) for index, dtype in enumerate(shape.dtypes) if dtype not in NUMPY_DTYPES]
        self._fence_lock = threading.Lock()

    def _fence(self) -> None:
        """Keeps the slots' accesses and the counters' in order: no CPU reorders across a release and an acquire."""
        with self._fence_lock:
            pass
        with self._fence_lock:
            pass

    def __len__(self) -> int:
        filled = self._words[_HEAD] - self._words[_TAIL]
        return filled if 0 <= filled <= self.capacity else 0  # The other process may have written anything there.

    @property
    def ended(self) -> bool:
        """Whether the reader has said that it takes no more."""
        return bool(self._words[_ENDED])

    def end(self) -> None:
        """The reader then empties it once more. That takes every slot whose `put` has returned True."""
        self._words[_ENDED] = 1
        self._fence()

    # The writer's side. It has made sure of room.

    def _publish(self, head: int) -> bool:
        self._fence()
        self._words[_HEAD] = head
        self._fence()
        return not self._words[_ENDED]

    def put(self, chunk: Chunk) -> bool:
        """False if the queue has ended, so that the reader's last look may have come too early."""
        head, steps = self._words[_HEAD], chunk.steps
        start = head % self.capacity
        if start + steps <= self.capacity:
            self._fill(start, chunk)
        else:
            self._fill(start, part_of(chunk, 0, self.capacity - start))
            self._fill(0, part_of(chunk, self.capacity - start, steps))
        return self._publish(head + steps)

    def _fill(self, start: int, chunk: Chunk) -> None:
        sources, steps, _, mask, priorities = chunk
        slots, kind = slice(start, start + steps), 0
        for column, source in zip(self._columns, sources):  # noqa: B905
            column[slots] = _on_host(source) if type(source) is Tensor else source
        if mask is not None:
            self._masks[slots], kind = mask, _MASKED
        if priorities is not None:
            self._priorities[slots], kind = priorities, kind | _PRIORITIZED
        self._kind_bytes[slots] = _KINDS[kind] * steps

    def put_break(self, mask: Any) -> bool:
        head = self._words[_HEAD]
        self._masks[head % self.capacity], self._kinds[head % self.capacity] = mask, _BREAK
        return self._publish(head + 1)

    # The reader's side.

    def _filled(self, most: int) -> list[slice]:
        """The oldest slots, on one side of the ring's end or on both."""
        start = self._words[_TAIL] % self.capacity
        stop = start + min(len(self), most)
        self._fence()
        spans = slice(start, min(stop, self.capacity)), slice(0, stop - self.capacity)
        return [span for span in spans if span.start < span.stop]

    def discard(self, slots: int) -> None:
        self._fence()
        self._words[_TAIL] += slots

    def take(self) -> Iterator[Chunk | NDArray[np.bool_]]:
        """What it holds now, as the fewest chunks and the masks of breaks. Each is valid until the next."""
        for span in self._filled(self.capacity):
            start = span.start
            kinds = self._kind_bytes[span].tobytes()
            edges: list[int] = []
            if kinds.count(kinds[0]) < len(kinds):  # a mask alone is no reason for another write
                edges = (np.flatnonzero(np.diff(self._kinds[span] | _MASKED)) + start + 1).tolist()
            for stop in (*edges, span.stop):
                if self._kinds[start] == _BREAK:
                    yield np.asarray(self._masks[start:stop].any(0))
                else:
                    yield self._chunk(slice(start, stop))
                self.discard(stop - start)
                start = stop

    def _chunk(self, slots: slice) -> Chunk:
        kinds, steps = self._kind_bytes[slots].tobytes(), slots.stop - slots.start
        sources: list[Any] = [column[slots] for column in self._columns]
        for index, dtype in self._foreign:
            sources[index] = torch.from_numpy(sources[index]).view(dtype)
        rows, mask = steps * self.shape.width, None
        if _MASKED in kinds or _MASKED | _PRIORITIZED in kinds:
            mask = self._masks[slots]
            mask[self._kinds[slots] & _MASKED == 0] = True
            rows = int(np.count_nonzero(mask))
        return Chunk(sources, steps, rows, mask, self._priorities[slots] if kinds[0] & _PRIORITIZED else None)

    def copy_to(self, memory: NDArray[np.uint8], slots: int) -> None:
        """Make `memory` a full queue of the oldest `slots` slots, which stay here too."""
        memory[:_HEADER_BYTES] = 0
        copy, start = Queue(memory, self.shape, slots), 0
        for span in self._filled(slots):
            stop = start + span.stop - span.start
            for theirs, ours in zip(copy._parts, self._parts, strict=True):
                theirs[start:stop] = ours[span]
            start = stop
        copy._words[_HEAD] = slots


def _on_host(source: Tensor) -> NDArray[Any]:
    source = source.detach()
    return (source if source.dtype in NUMPY_DTYPES else source.view(INT_OF_SIZE[source.itemsize])).numpy()


def part_of(chunk: Chunk, start: int, stop: int) -> Chunk:
    """Some of the steps of a chunk that has several, and whose mask is on the host."""
    parts: list[Any] = [*chunk.sources, chunk.mask, chunk.priorities]
    *sources, mask, priorities = (x[start:stop] if isinstance(x, Tensor | np.ndarray) else x for x in parts)
    rows = chunk.rows // chunk.steps * (stop - start) if mask is None else int(np.count_nonzero(mask))
    return Chunk(sources, stop - start, rows, mask, priorities)
