"""Brings the host values of a write to the device, together in one copy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contract import NUMPY_DTYPES, Source, Table
from ..streams import SMALL_UPLOAD_BYTES, refuse_capture


class Stage(NamedTuple):
    """A block on the host and its twin on the device. A part is a column's index and its rows in each."""

    host: Tensor
    device: Tensor
    parts: list[tuple[int, NDArray[Any], Tensor]]


class Uploader:
    def __init__(self, table: Table) -> None:
        self._columns, self._device, self._held = table.columns, table.device, table.streams.held
        self._small_block: Tensor | None = None
        # The latest small stage, and its rows and columns. Stream order keeps an upload behind the last one's use.
        self._kept: tuple[tuple[int, ...], Stage | None] = ((), None)

    def __call__(self, sources: Sequence[Source | None], rows: int) -> Sequence[Any]:
        """The sources as device tensors. None stays None."""
        for source in sources:
            if type(source) is not Tensor:
                break
        else:
            return sources
        tensors: list[Any] = [*sources]
        hosted = [index for index, source in enumerate(tensors) if not (source is None or isinstance(source, Tensor))]
        if np.ndarray not in map(type, sources):
            for index in hosted:  # unlike an upload, a fill can be captured in a graph
                column = self._columns[index]
                number = np.asarray(sources[index], NUMPY_DTYPES[column.stored]).item()
                tensors[index] = torch.full((rows, *column.shape), number, dtype=column.stored, device=self._device)
            return tensors
        refuse_capture(self._device)
        key, stage = self._kept
        if stage is None or key != (rows, *hosted):
            stage = self._stage(rows, hosted)
        for index, staged, uploaded in stage.parts:
            source = tensors[index]
            if source.__class__ is np.ndarray and source.ndim > staged.ndim:  # with both a time and an env axis
                staged = staged.reshape(source.shape)
            staged[...] = source
            tensors[index] = uploaded
        stage.device.copy_(stage.host, non_blocking=True)
        return tensors

    def _stage(self, rows: int, hosted: list[int]) -> Stage:
        spans, size = [], 0
        for index in hosted:
            length = rows * math.prod(self._columns[index].shape) * self._columns[index].stored.itemsize
            spans.append(slice(size, size + length))
            size += length + -length % 16
        small = size <= SMALL_UPLOAD_BYTES
        with torch.inference_mode(False):
            # torch's allocator keeps a pinned block from reuse until the copy out of it has run.
            pinned = not small and self._device.type == "cuda"
            host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            device = self._small()[:size] if small else torch.empty(size, dtype=torch.uint8, device=self._device)
            stage, block = Stage(host, device, []), host.numpy()
            for index, span in zip(hosted, spans, strict=True):
                column = self._columns[index]
                staged = block[span].view(NUMPY_DTYPES[column.stored]).reshape(rows, *column.shape)
                stage.parts.append((index, staged, device[span].view(column.stored)))
        if small:
            self._kept = ((rows, *hosted), stage)
        return stage

    def _small(self) -> Tensor:
        if self._small_block is None:
            self._held.append(torch.empty(SMALL_UPLOAD_BYTES, dtype=torch.uint8, device=self._device))
            self._small_block = self._held[-1]
        return self._small_block
