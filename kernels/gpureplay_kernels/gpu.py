"""The host side that GPU backends share: uploads, scratch memory and outputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .contract import NUMPY_DTYPES, Output, Source, Table
from .layout import NO_WINDOWS, Layout
from .streams import refuse_capture

KEPT_SCRATCH_WORDS = 1 << 20  # a larger call can afford to allocate its own


def on_device(table: Table, sources: Sequence[Source | None], rows: int) -> list[Tensor | None]:
    """The sources as device tensors. Host values travel together, in one copy from pinned memory."""
    tensors = [source if isinstance(source, Tensor) else None for source in sources]
    hosted = [index for index, source in enumerate(sources) if source is not tensors[index]]
    if not hosted:
        return tensors
    device, columns = table.device, table.columns
    if not any(isinstance(sources[index], np.ndarray) for index in hosted):
        for index in hosted:  # unlike an upload, a fill can be captured in a graph
            column = columns[index]
            number = np.asarray(sources[index], NUMPY_DTYPES[column.stored]).item()
            tensors[index] = torch.full((rows, *column.shape), number, dtype=column.stored, device=device)
        return tensors
    refuse_capture(device)
    spans, size = [], 0
    for index in hosted:
        length = rows * math.prod(columns[index].shape) * columns[index].stored.itemsize
        spans.append(slice(size, size + length))
        size += length + -length % 16
    # torch's allocator keeps a pinned block from reuse until the copy out of it has run.
    staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    block = staged.numpy()
    for index, span in zip(hosted, spans, strict=True):
        source = sources[index]
        view = block[span].view(NUMPY_DTYPES[columns[index].stored])
        (view.reshape(source.shape) if isinstance(source, np.ndarray) else view)[...] = source
    uploaded = staged.to(device, non_blocking=True)
    for index, span in zip(hosted, spans, strict=True):
        tensors[index] = uploaded[span].view(columns[index].stored)
    return tensors


class Scratch:
    """int64 words that one call's kernels pass to each other."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._kept: Tensor | None = None
        self._kept_words = 0

    def __call__(self, words: int) -> Tensor:
        if self._kept is not None and words <= self._kept_words:
            return self._kept
        if words > KEPT_SCRATCH_WORDS:
            return torch.empty(words, dtype=torch.int64, device=self._table.device)
        words = max(4096, 1 << words.bit_length())
        kept = torch.empty(words, dtype=torch.int64, device=self._table.device)
        self._table.streams.held.append(kept)
        self._kept, self._kept_words = kept, words
        return kept


def empty_notes(layout: Layout, count: int, time_major: bool, device: torch.device) -> list[Tensor]:
    """ids, steps, weights and mask, then the discounts of rows or the `first` of windows."""
    lead = layout.lead(count, time_major)
    windows = layout.boundary != NO_WINDOWS
    last = (lead, torch.bool) if windows else ((count, *layout.reward_axes), torch.float32)
    notes = [((count,), torch.int64), ((count,), torch.int64), ((count,), torch.float32), (lead, torch.bool), last]
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in notes]


class GpuOutput(Output):
    __slots__ = ()
    _NOTE_PLACES = {"ids": -5, "steps": -4, "weights": -3, "mask": -2, "discounts": -1, "first": -1}  # noqa: RUF012

    def __init__(self, layout: Layout, count: int, time_major: bool, device: torch.device) -> None:
        lead = layout.lead(count, time_major)
        self.count, self.time_major = count, time_major
        self.tensors = [torch.empty(c.batch_shape(lead), dtype=c.dtype, device=device) for c in layout.columns]
        self.tensors += empty_notes(layout, count, time_major, device)
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.sizes = [tensor.nbytes for tensor in self.tensors]

    def note(self, name: str) -> Tensor:
        return self.tensors[self._NOTE_PLACES[name]]
