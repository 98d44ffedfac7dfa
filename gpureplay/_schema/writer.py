"""Checks steps against a schema, and turns them into the sources that kernels copy."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Source

from .._options import Path
from . import nesting
from .leaf import Leaf
from .schema import Schema

KEPT_SHAPES = 8


def _integers(leaf: Leaf) -> range:
    """The Python integers that a leaf stores as they are."""
    if not leaf.verbatim_numbers or leaf.is_flag or NUMPY_DTYPES[leaf.dtype].kind not in "iu":
        return range(0)
    limits = np.iinfo(NUMPY_DTYPES[leaf.dtype])
    return range(limits.min, limits.max + 1)


class Writer:
    """Every form of write goes through one. It changes no row, so a step that is refused half way loses nothing.

    Args:
        staging: A ring's room for one step of `staged_rows` rows. Host values are checked and copied there in one pass.
        discount: The path of a discount that is not float32. Kernels read a copy that is, from a last column.
    """

    def __init__(
        self,
        schema: Schema,
        staging: Sequence[NDArray[Any] | None] = (),
        staged_rows: int = -1,
        discount: Path | None = None,
    ) -> None:
        self._schema, self._staging, self._staged_rows = schema, staging, staged_rows
        self._discount = next((index for index, leaf in enumerate(schema.leaves) if leaf.path == discount), -1)
        self._flat_count = len(schema.nest) if schema.flat_names and len(schema.nest) > 1 else -1
        self._flat_values = operator.itemgetter(*schema.nest or [None])
        self._integers = [_integers(leaf) for leaf in schema.leaves]
        self._dtypes = [leaf.dtype if leaf.verbatim else None for leaf in schema.leaves]
        self._expected: dict[tuple[int, ...], tuple[Any, list[tuple[Any, ...]]]] = {}  # by a write's leading axes

    def values(self, step: Any) -> Sequence[Any]:
        """The step's leaves, in the schema's order."""
        if type(step) is dict and len(step) == self._flat_count:
            try:
                return self._flat_values(step)  # type: ignore[no-any-return]
            except KeyError:
                pass  # the walk below names the field
        found: dict[int, Any] = {}
        nesting.match(self._schema.nest, nesting.as_step(step), found)
        return [found[index] for index in range(len(self._schema.leaves))]

    def sources(self, values: Sequence[Any], lead: tuple[int, ...]) -> list[Source]:
        """A source for each column, from leaves [*lead, ...]. Clean data passes with a few comparisons.

        If every leaf was staged, the result is the ring's `staging` itself.
        """
        staged, expected = self._expected.get(lead) or self._expect(lead)
        sources = staged
        for index, shape, numpy_dtype, numbers, stage, elements, key in expected:
            value = values[index]
            kind = type(value)
            if kind is ndarray and value.dtype is numpy_dtype and value.shape == shape:
                if stage is not None:
                    stage[...] = value
                    continue
            elif kind in numbers or (kind is int and value in self._integers[index]):
                if stage is not None:
                    elements[key] = value
                    continue
            elif not (
                kind is Tensor
                and value.dtype is self._dtypes[index]
                and value.shape == shape
                and value.device == self._schema.device
                and value.is_contiguous()
                and not value.is_neg()
            ):
                value = self._schema.leaves[index].convert(value, lead, self._schema.device)
                if stage is not None and not isinstance(value, Tensor):
                    stage[...] = value
                    continue
            if sources is staged:
                sources = [*staged]
            sources[index] = value
        return sources if self._discount < 0 else self._with_discount_copy(sources)

    def _expect(self, lead: tuple[int, ...]) -> tuple[Any, list[tuple[Any, ...]]]:
        """The staging arrays that such a write uses, and for each leaf what `sources` unpacks."""
        leaves = self._schema.leaves
        staged = self._staging if math.prod(lead) == self._staged_rows else [None] * len(leaves)
        expected = []
        for index, (leaf, array) in enumerate(zip(leaves, staged, strict=False)):
            shape, numpy_dtype = lead + leaf.shape, NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim else None
            views: tuple[Any, ...] = (None, None, None)
            if array is not None:  # one element is several times quicker to set by its index
                views = (array.reshape(shape), array.reshape(-1), 0 if array.size == 1 else ...)
            expected.append((index, shape, numpy_dtype, leaf.verbatim_numbers, *views))
        if len(self._expected) >= KEPT_SHAPES:
            self._expected.clear()
        self._expected[lead] = staged, expected
        return staged, expected

    def some_values(self, step: Any) -> dict[int, Any]:
        """The leaves that a step with only some of the fields has, by their index."""
        found: dict[int, Any] = {}
        nesting.match(self._schema.nest, nesting.as_step(step), found, partial=True)
        return found

    def some_sources(self, values: dict[int, Any], lead: tuple[int, ...]) -> list[Source | None]:
        """As `sources`, with None for the other columns. The leaves are shaped like those of a batch."""
        sources: list[Source | None] = [None] * len(self._schema.leaves)
        for index, value in values.items():
            sources[index] = self._schema.leaves[index].convert(value, lead, self._schema.device, row_axes=len(lead))
        return sources if self._discount < 0 else self._with_discount_copy(sources)

    def _with_discount_copy(self, sources: Sequence[Any]) -> list[Any]:
        discount = sources[self._discount]
        if discount is not None:
            discount = discount.float() if isinstance(discount, Tensor) else np.asarray(discount, np.float32)[()]
        return [*sources[: len(self._schema.leaves)], discount]
