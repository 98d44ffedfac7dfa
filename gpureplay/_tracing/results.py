"""The shapes and dtypes of what a call returns, worked out without making it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpureplay_kernels.contract import Form, Read
from gpureplay_kernels.contract.offsets import ValidForm, count_places
from gpureplay_kernels.layout import GET

from .._schema.nesting import Nest
from .._schema.selection import Choice, select
from .._store.identity import Kind

AXES = -1  # in a shape: all the axes of the call's entries, whose sizes may differ from run to run


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def empty(self, axes: Sequence[int], device: torch.device) -> Tensor:
        shape = [size for given in self.shape for size in (axes if given == AXES else [given])]
        return torch.empty(shape, dtype=self.dtype, device=device)


IDS, FLOATS = Result((AXES,), torch.int64), Result((AXES,), torch.float32)


def of_read(
    kind: Kind, choice: Choice | None, time_major: bool, names: Sequence[str]
) -> tuple[Nest, ValidForm, list[Result]]:
    """The nest of a batch's fields, and the keys of its `valid`. The results are its leaves, and then `names`."""
    read, schema, layout = Read(GET, (AXES,), time_major), kind.schema, kind.layout
    if choice is not None:
        read, schema = select(read, choice, schema, layout)
    form = Form.of(read, layout)
    leaves = [*map(Result, form.shapes, form.dtypes)][: len(schema.leaves)]  # a last column may be the kernels' own
    flags = Result(layout.lead((AXES,), time_major), torch.bool)
    attributes = {
        "ids": IDS,
        "steps": IDS,
        "lengths": IDS,
        "weights": FLOATS,
        "mask": flags,
        "first": flags,
        "discounts": Result((AXES, *layout.reward_axes), torch.float32),
        "valid": Result((AXES, count_places(form.valid)), torch.bool),
    }
    return schema.nest, form.valid, [*leaves, *(attributes[name] for name in names)]
