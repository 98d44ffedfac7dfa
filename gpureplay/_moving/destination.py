"""The form that rows must take for the buffer that they go to."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.layout import NEXT_FRAMES

from .._checkpoint.checks import CHUNK_BYTES, CHUNK_ITEMS
from .._checkpoint.evidence import Flags, apply_evidence
from .._checkpoint.state import Bytes, as_bytes
from .._inputs.arrays import CPU
from .._schema.leaf import Leaf
from .._schema.schema import Schema
from .._schema.settings import Settings
from .block import Block, Stacks, UnrelatedStacks, stack_frames


def first_schema(settings: Settings, rows: Any, count: int, device: torch.device, read_with: Settings | None) -> Schema:
    """The schema that an episode fixes. If it was read from a buffer, that one's settings tell what is a stack."""
    schema = settings.first_schema(rows, (count,), device)
    ours, theirs = settings.frames, read_with and read_with.frames
    if read_with is None or not ours or ours.stacked or not theirs or (theirs.stacked and theirs.stack == 1):
        return schema
    leaves = list(schema.leaves)
    for index, leaf in enumerate(leaves):
        if settings.framed(leaf.path) and read_with.framed(leaf.path):
            if theirs.stack != ours.stack or leaf.shape[:1] != (ours.stack,):
                raise ValueError(
                    f"{leaf.name} holds stacks of {theirs.stack} frames in rows of shape {leaf.shape}, which {ours!r} "
                    f"cannot give back as they are; use Frames({theirs.stack}, stacked={theirs.stacked})"
                )
            leaves[index] = dataclasses.replace(leaf, shape=leaf.shape[1:])
    return Schema(schema.nest, leaves, device)


def encoded(leaf: Leaf, value: Any, count: int) -> Bytes:
    """`count` rows of a leaf, checked and cast as by `extend`. It may share the value's memory."""
    source = leaf.convert(value.cpu() if isinstance(value, Tensor) and value.is_cuda else value, (count,), CPU)
    if leaf.may_hide_nan and not isinstance(source, Tensor):
        leaf.losses.nan_flag(np.asarray(source), None)
    if isinstance(source, Tensor):
        return as_bytes(source)
    rows = np.ascontiguousarray(np.broadcast_to(source, (count, *leaf.shape)))
    return rows.reshape(-1).view(np.uint8).reshape(count, rows.nbytes // count)


class Destination:
    """`given_shapes` are those of the source's rows. They tell whether single frames come already stacked."""

    def __init__(self, settings: Settings, schema: Schema, given_shapes: Sequence[tuple[int, ...] | None]) -> None:
        self.schema, self.layout = schema, settings.layout(schema.leaves)
        columns, frames = self.layout.columns, self.layout.frames
        self._framed = [index for index, column in enumerate(columns) if column.framed]
        self.restacks = bool(frames and not frames.stacked) and any(
            given_shapes[index] == columns[index].out_shape for index in self._framed
        )
        self.leaves = list(schema.leaves)  # with the shapes that the source must have
        for index in self._framed if self.restacks else ():
            self.leaves[index] = dataclasses.replace(self.leaves[index], shape=columns[index].out_shape)
        self._discount = [index for index, leaf in enumerate(self.leaves) if leaf.path == settings.role("discount")]
        # Rows ahead of a slice that decide its first row's stack.
        self.overlap = frames.stack if frames else 1
        row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)
        self.most_rows = max(1, min(CHUNK_ITEMS, CHUNK_BYTES // max(row_bytes, 1)))

    def block(
        self,
        data: dict[int, Bytes],
        first: Flags,
        priorities: NDArray[np.float32] | None = None,
        stacks: Stacks | None = None,
        saved_jumps: Flags | None = None,
        compared: Sequence[int] = (),
    ) -> Block:
        """From the stored bytes of the leaves that `stacks` lacks. Row 0 and those after an ending become `first`.

        Saved rows come with their jumps. The leaves that were `compared` are skipped: they may have been updated.
        """
        layout = self.layout
        columns = {index: rows for index, rows in data.items() if not layout.columns[index].framed}
        jumps = np.zeros_like(first) if saved_jumps is None else saved_jumps
        first[0] = True
        pairs = [index for index in layout.linked if index not in compared]
        apply_evidence(columns, layout, pairs, first, jumps)
        if layout.discount == len(self.leaves):
            [index] = self._discount
            given = torch.from_numpy(np.array(data[index])).view(self.leaves[index].dtype)
            columns[layout.discount] = as_bytes(given.float())
        if layout.frames and stacks is None:
            framed, follows = {index: data[index] for index in self._framed}, ~first
            try:
                stacks = stack_frames(layout, framed, first, layout.frames.stacked or self.restacks)
            except UnrelatedStacks:
                leaf = next(self.leaves[index] for index in self._framed if layout.columns[index].lane == NEXT_FRAMES)
                raise ValueError(
                    f"{leaf.name} is not always its obs moved on by one frame, so Frames(stacked=False) cannot give it "
                    "back as it is; use stacked=True"
                ) from None
            jumps |= first & follows & layout.frames.has_next
        return Block(first, jumps, columns, priorities if layout.prioritized else None, stacks)
