"""The form that rows must take for the buffer that they go to."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checkpoint.checks import CHUNK_BYTES, CHUNK_ITEMS
from .._checkpoint.state import Bytes, as_bytes
from .._inputs.arrays import CPU
from .._schema.leaf import Leaf
from .._schema.schema import Schema
from .._schema.settings import Settings

BAD_DATA = (TypeError, ValueError, OSError)


def refusal(what: str, error: Exception) -> Exception:
    """An error of the same kind that says which part of the source is at fault."""
    kind = next(kind for kind in BAD_DATA if isinstance(error, kind))
    return kind(f"cannot add {what}: {error}")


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
    if isinstance(source, Tensor):
        return as_bytes(source)
    rows = np.ascontiguousarray(np.broadcast_to(source, (count, *leaf.shape)))
    return rows.reshape(-1).view(np.uint8).reshape(count, rows.nbytes // count)


class Destination:
    """`given_shapes` are those of the source's rows. They tell whether single frames come already stacked."""

    def __init__(self, settings: Settings, schema: Schema, given_shapes: Sequence[tuple[int, ...] | None]) -> None:
        self.settings, self.schema, self.layout = settings, schema, settings.layout(schema.leaves)
        columns, frames = self.layout.columns, self.layout.frames
        framed = [index for index, column in enumerate(columns) if column.framed]
        self.restacks = bool(frames and not frames.stacked) and any(
            given_shapes[index] == columns[index].out_shape for index in framed
        )
        # Whether the source gives single frames, which a write pads to a stack after each break.
        self.pads = bool(frames and not frames.stacked and not self.restacks)
        self.leaves = list(schema.leaves)  # with the shapes that the source must have
        for index in framed if self.restacks else ():
            self.leaves[index] = dataclasses.replace(self.leaves[index], shape=columns[index].out_shape)
        row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)
        self.row_bytes = max(row_bytes, 1)
        # Stacks repeat each other's frames, so a block of them is larger for the same work.
        repeats = min(frames.stack, 4) if frames and not self.pads else 1
        self.most_rows = max(1, min(CHUNK_ITEMS, repeats * CHUNK_BYTES // self.row_bytes))  # in one block
