"""A pool's rows, as a table in which row `i` of slot `s` is at `s * slot_length + i`."""

import os
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import Source, Table

from .. import _memory
from .._batch import Batch, assemble
from .._encode.leaves import LeafEncoder
from .._schema.schema import Schema
from .._schema.settings import plain_column
from .ledger import Ints, words_needed

SHARED_MEMORY = "/dev/shm"  # where Linux keeps it; a container's is often just 64 MB


def allocate(
    table_type: type[Table], schema: Schema, num_slots: int, slot_length: int, shared: bool
) -> tuple[Tensor, Tensor]:
    """Uninitialized memory for the table and for the ledger."""
    device, words = schema.device, words_needed(num_slots)
    size = table_type.bytes_needed([plain_column(leaf) for leaf in schema.leaves], num_slots * slot_length)
    what, advice = f"a pool of {num_slots:,} slots of {slot_length:,} rows", "lower num_slots or slot_length"
    on_host = 8 * words + size * (device.type == "cpu")
    _memory.require_memory(what, on_host if device.type == "cpu" else size, device, advice)
    if shared and os.path.isdir(SHARED_MEMORY):  # running out of it later would be a SIGBUS
        free = shutil.disk_usage(SHARED_MEMORY).free
        if on_host > free:
            raise MemoryError(
                f"{what} needs {on_host:,} bytes of {SHARED_MEMORY}, which has {free:,} free; "
                f"{advice}, or in Docker raise --shm-size"
            )
    with torch.inference_mode(False):
        memory, ledger = table_type.allocate(size, device), torch.from_numpy(np.empty(words, np.int64))
    for tensor in (memory, ledger) if shared else ():
        tensor.share_memory_()  # type: ignore[no-untyped-call]  # CUDA memory needs nothing, and is left alone
    return memory, ledger


class Storage:
    """Callers serialize calls, and claim the slots."""

    def __init__(
        self, table_type: type[Table], schema: Schema, num_slots: int, slot_length: int, memory: Tensor, shared: bool
    ) -> None:
        self.schema, self.slot_length, self.device = schema, slot_length, schema.device
        columns = [plain_column(leaf) for leaf in schema.leaves]
        self.table = table_type(columns, num_slots * slot_length, 0, self.device, memory)
        self.encoder = LeafEncoder(schema)
        self._on_host = self.device.type == "cpu"
        self._waits = shared and self.device.type == "cuda"
        self._finish()  # the memory's previous user may still have work queued

    def _finish(self) -> None:
        """Streams order one process's copies. Another's can be ordered only by finishing before the claim ends."""
        if self._waits:
            torch.cuda.current_stream(self.device).synchronize()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._on_host:
            return tensor
        # From pinned memory the host does not wait, and torch keeps the block until the copy has run.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def append(self, slots: Ints, lengths: Ints, sources: Sequence[Source]) -> None:
        self.table.streams.follow()
        try:
            self.table.scatter(self._upload(slots * self.slot_length + lengths), sources)
        finally:
            self._finish()

    def gather(self, slots: Ints, lengths: Ints, counts: Ints) -> Batch:
        """Trajectory `n` is the next `counts[n]` of `slots`, of which all but the last are full."""
        owners = np.repeat(np.arange(len(counts)), counts)
        totals = np.bincount(owners, lengths, len(counts)).astype(np.int64)
        pages = np.zeros((len(counts), counts.max(initial=0)), np.int64)  # [N, most slots]
        pages[np.arange(pages.shape[1]) < counts[:, None]] = slots
        steps = np.arange(totals.max(initial=0))
        mask = steps < totals[:, None]  # [N, longest]
        page, offset = np.divmod(steps, self.slot_length)
        rows = np.where(mask, pages[:, page] * self.slot_length + offset, -1).ravel()

        fields = [torch.empty(mask.shape + c.shape, dtype=c.dtype, device=self.device) for c in self.table.columns]
        self.table.streams.follow()
        try:
            if len(rows):
                self.table.gather(self._upload(rows), fields)
            return assemble(self.schema.fields(fields), {"lengths": self._upload(totals), "mask": self._upload(mask)})
        finally:
            self._finish()
