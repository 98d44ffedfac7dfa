"""The plain ring with images made ready in torch: as DrQ-v2 does, in the quickest way, and compiled."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from bench.contenders import shifts
from bench.contenders.base import Batch
from bench.contenders.ring import STACKS, Ring, select
from bench.data import Fields
from bench.graphs import capture
from bench.timing import quickest
from bench.workloads import GRAPH, OFFSET, OUT, SCALE, dtype_name


class Plain(Ring):
    """Tries every way of shifting on the device at hand, and keeps the quickest."""

    ways = shifts.IN_UINT8

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        samplers = {way: self.shifting_sampler(batch_size, variant, dtype, way) for way in self.ways}
        best = self.ways[0]
        if len(samplers) > 1:
            calls = {way: self._as_timed(sample, variant) for way, sample in samplers.items()}
            best = quickest(calls, self.wait, rounds=1 if self.setup.tiny else 3)
            self.notes.append(f"is quickest with `{best.__name__}` for {dtype_name(dtype)}, {variant}")
        return samplers[best]

    def _as_timed(self, call: Callable[[], Batch], variant: str) -> Callable[[], Batch]:
        if variant != GRAPH:
            return call
        call()
        return capture(call, self.device)

    def caster(self, dtype: torch.dtype) -> shifts.Cast:
        return shifts.caster(dtype, self.device)

    def draw(self, batch_size: int) -> Fields:
        ids = torch.randint(self.rows, (batch_size,), device=self.device)
        return {name: table.index_select(0, ids) for name, table in self.tables.items()}

    def shifting_sampler(
        self, batch_size: int, variant: str, dtype: torch.dtype, way: shifts.Way
    ) -> Callable[[], Batch]:
        frames, stack = self.state["frames"], self.workload.stack
        steps = torch.arange(stack + 1, device=self.device)  # A row's two stacks are read, and padded, as one.
        depth = frames[0, ..., 0, 0].numel()
        channels = slice(0, stack * depth), slice(depth, None)
        cast, kept = self.caster(dtype), dict[str, torch.Tensor]()

        def sample() -> Batch:
            batch = self.draw(batch_size)
            images = select(frames, batch.pop("frame")[:, None] + steps).flatten(1, -3)
            crops = list(zip(channels, shifts.draw_corners(2, batch_size, self.device), strict=True))
            for name, shifted in zip(STACKS, way(images, crops), strict=True):
                batch[name] = cast(shifted, kept.get(name))
            return batch

        if variant == OUT:
            kept.update(sample())
        return sample


class GridSample(Plain):
    ways = (shifts.by_grid_sample,)


class Unfold(Plain):
    ways = (shifts.by_unfold,)


class Compiled(Plain):
    """On a GPU, one expression from the stored frames to each output, which the compiler makes one pass.

    On a CPU that loop finds each pixel alone, and takes three times as long as plain torch. So there the shift
    stays eager, and the cast is compiled.
    """

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        if self.setup.gpu_plan:
            return functools.partial(_compile(self.expression), batch_size, dtype)
        return super().image_sampler(batch_size, variant, dtype)

    def caster(self, dtype: torch.dtype) -> shifts.Cast:
        ready = _compile(_ready)
        return lambda images, out: ready(images.contiguous(), dtype)

    def expression(self, batch_size: int, dtype: torch.dtype) -> Fields:
        frames, stack = self.state["frames"], self.workload.stack
        planes = frames.flatten(0, -3)
        depth, (height, width) = len(planes) // len(frames), planes.shape[1:]
        batch = self.draw(batch_size)
        first = batch.pop("frame")[:, None] * depth + torch.arange(stack * depth, device=self.device)
        for step, (top, left) in enumerate(shifts.draw_corners(2, batch_size, self.device)):
            lines, columns = shifts.sources(top, height), shifts.sources(left, width)
            images = planes[first[:, :, None, None] + step * depth, lines[:, None, :, None], columns[:, None, None]]
            batch[STACKS[step]] = _ready(images, dtype)
        return batch


def _ready(images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (images * SCALE + OFFSET).to(dtype)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options={"assert_indirect_indexing": False})
