"""The floor on a CPU: a bare compiled loop that moves a batch's bytes on one core, and does nothing else.

Its rows are chosen in advance, its output exists already, and it does not split a row into fields. For images it only
fills the output, from one block that stays in the cache.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numba
import numpy as np
import torch

from bench.contenders.base import Batch, Contender
from bench.data import Fields, row_bytes
from bench.timing import quickest
from gpureplay_kernels.cpu.native import memcpy, prefetch, stream_line

LINE, PAGE = 64, 4096
PIECES_AHEAD, LINES_AHEAD = 16, 12  # The start of a piece is prefetched, and the hardware follows on from there.
CHOSEN_ROWS = 2**20  # No cache holds the rows from one round of the choices to the next.

Loop = Callable[[np.ndarray, int, int, int], None]


def _pitch(size: int, streams: bool) -> int:
    """Returns the bytes between pieces in the output. Streaming writes whole lines."""
    return -(-size // LINE) * LINE if streams else size


@functools.cache
def _loop(size: int, streams: bool) -> Loop:
    """Compiles a copy of pieces of `size` bytes to one place. If it streams, it writes around the cache."""
    pitch = _pitch(size, streams)
    fetched = min(size + LINE - 1, LINES_AHEAD * LINE)

    @numba.njit
    def copy(sources: np.ndarray, first: int, count: int, out: int) -> None:
        for piece in range(count):
            source, target = sources[first + piece], out + piece * pitch
            if piece + PIECES_AHEAD < count:
                for at in range(0, fetched, LINE):
                    prefetch(sources[first + piece + PIECES_AHEAD] + at)
            if streams:
                for at in range(0, pitch, LINE):
                    stream_line(target + at, source + at)
            else:
                memcpy(target, source, size)

    return copy


class Floor(Contender):
    def fill(self, chunks: Iterator[Fields]) -> None:
        workload = self.workload
        self.pitch = math.prod(workload.obs) if workload.stack else row_bytes(workload)  # It is a frame's or a row's.
        self.block = np.ones(PAGE, np.uint8)

    @functools.cached_property
    def table(self) -> np.ndarray:
        return np.ones(self.rows * self.pitch + LINE, np.uint8)  # Streaming reads whole lines.

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        """A row or a window is one piece. Two stacks are two pieces, which start one frame apart."""
        workload = self.workload
        starts = np.arange(2 if workload.stack else 1)
        length = workload.stack or workload.window or 1
        rows = np.random.default_rng(0).integers(self.rows - length, size=(CHOSEN_ROWS, 1))
        sources = self.table.ctypes.data + self.pitch * (rows + starts).ravel()
        return self._quicker_copy(sources, batch_size * len(starts), length * self.pitch)

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        pixels = 2 * batch_size * (self.workload.stack or 1) * math.prod(self.workload.obs)
        pages = pixels * dtype.itemsize // PAGE
        return self._quicker_copy(np.full(pages, self.block.ctypes.data), pages, PAGE)

    def _quicker_copy(self, sources: np.ndarray, count: int, size: int) -> Callable[[], Batch]:
        """Each call copies the next `count` of the pieces at `sources`, through the cache or around it."""
        out = torch.ones(count * _pitch(size, True), dtype=torch.uint8)  # Torch aligns it to a line.
        address = out.data_ptr()
        firsts = itertools.cycle(range(0, len(sources) - count + 1, count))

        def call(copy: Loop, batch: Batch, keeps_sources: object = self) -> Batch:
            copy(sources, next(firsts), count, address)
            return batch

        calls = {
            streams: functools.partial(call, _loop(size, streams), {"bytes": out[: count * _pitch(size, streams)]})
            for streams in (False, True)
        }
        return calls[quickest(calls, self.wait)]

    def nbytes(self) -> int:
        return 0
