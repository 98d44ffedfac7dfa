"""What the harness asks of a contender."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from bench.data import Fields, fold_n_step
from bench.workloads import Setup, Workload

Batch = Mapping[str, Any]


class Absent(Exception):
    """A contender cannot take part. The message says why, and goes into the report."""


class Contender(ABC):
    """One full buffer. Batches hold torch tensors on the device, under the workload's field names."""

    on_host = False  # Its rows are on the host whatever the device, so a graph cannot hold its calls.

    def __init__(self, workload: Workload, setup: Setup) -> None:
        self.workload, self.setup, self.device = workload, setup, setup.device
        self.rows = workload.rows
        self.notes: list[str] = []  # These say where it does less, or something else.

    @abstractmethod
    def fill(self, chunks: Iterator[Fields]) -> None:
        """Stores the workload's rows. Not timed."""

    @abstractmethod
    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        """A call that draws a batch."""

    @abstractmethod
    def nbytes(self) -> int:
        """Bytes of storage, as far as the library shows them."""

    def stage(self, step: Fields) -> Any:
        """Turns leaves `[E, ...]` into the input that suits the library best. Not timed."""
        return step

    def adder(self, variant: str) -> Callable[[Any], object]:
        """A call that adds a staged step."""
        raise Absent("holds a fixed data set")

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        """A call that draws a batch whose images are scaled and cast. Stacks [B, C, H, W] are also shifted."""
        raise Absent("does not make images ready")

    def updater(self, priorities: torch.Tensor) -> Callable[[Batch], object]:
        """A call that gives these priorities to a batch's rows."""
        raise Absent("has no priorities")

    def extra(self, batch: Batch, name: str) -> torch.Tensor:
        """A batch's `weights` or `discounts`."""
        return batch[name]

    def wait(self) -> None:
        """Returns when all queued work is done."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def numpy_inputs(self) -> bool:
        return self.workload.host_inputs or not self.setup.gpu_plan

    def store_whole_stacks(self) -> None:
        """For a library that shares no frames: it gets the same memory, and so fewer rows."""
        workload = self.workload
        self.rows = max(1, workload.rows // (2 * workload.stack * workload.episode)) * workload.episode
        self.notes.append(f"stores whole stacks, so it holds only {self.rows:,} rows")
        if workload.n_step > 1:
            self.notes.append("is given n-step returns ready-made")

    def held(self, chunks: Iterator[Fields]) -> Iterator[Fields]:
        """The chunks that this contender stores, as flat rows `[T * E, ...]`."""
        workload = self.workload
        if workload.stack:
            chunks = itertools.islice(chunks, self.rows // workload.episode)
        for chunk in chunks:
            rows = fold_n_step(chunk, workload.n_step) if workload.n_step > 1 else chunk
            yield {name: value.flatten(0, 1).contiguous() for name, value in rows.items()}


def to_numpy(fields: Fields) -> dict[str, Any]:
    return {name: value.cpu().numpy() for name, value in fields.items()}


def first_row(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value[0] for name, value in fields.items()}
