"""Checks steps against a schema, and turns them into the sources that kernels copy."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Ring, Source

from .._inputs.arrays import SURE_ADDRESS, has_memory, is_plain
from .._schema import nesting
from .._schema.leaf import Leaf, MisfitRecorder
from .._schema.roles import Roles
from .._schema.schema import Schema
from .nones import NoneCheck

KEPT_SHAPES = 8
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}
_bytes_type = functools.lru_cache(KEPT_SHAPES)(lambda size: ctypes.c_char * size)


class CastPlan(NamedTuple):
    """What to do with an array of the right shape and of some other dtype than the leaf's own."""

    into: NDArray[Any] | None  # where to copy it
    encode: Callable[[], int] | None  # stages it from there, and returns 0 unless it takes `Leaf.convert` after all
    clean: bool  # whether it is a source as it stands


@dataclass(frozen=True, slots=True)
class LeafFastPath:
    """The fast paths for a leaf's values other than clean arrays and tensors."""

    numbers: tuple[Any, ...]  # `_plain_numbers`, then `_element` of its staging
    casts: dict[np.dtype[Any], CastPlan]
    layered: tuple[tuple[int, ...], int] | None  # under a batch_dim of 1, the shape given and the axis of the layers


def _plain_numbers(leaf: Leaf) -> tuple[set[type], set[type], float, float]:
    """The types of number that a leaf stores as they are: whatever their value, and from a least to a most."""
    if not leaf.verbatim or leaf.dtype not in NUMPY_DTYPES or math.prod(leaf.shape) != 1:
        return set(), set(), 0, 0
    dtype = NUMPY_DTYPES[leaf.dtype]
    always: set[type] = {bool, np.bool_, dtype.type}
    floats: set[type] = {float, np.float64}
    if leaf.dtype is torch.float64 and not leaf.is_flag:
        return always | floats, set(), 0, 0
    if leaf.dtype is torch.float32 and not leaf.is_flag:
        return always, floats, float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    if dtype.kind in "iu" and not leaf.is_flag:
        return always, {int}, np.iinfo(dtype).min, np.iinfo(dtype).max
    return always, set(), 0, 0


def _element(array: NDArray[Any]) -> tuple[Any, Any]:
    """A view and a key that set all of `array` to a number. One element is several times quicker by its index."""
    flat = array.reshape(-1)
    if array.size != 1:
        return flat, ...
    return (flat.data if array.dtype.char in "?fd" else flat), 0


class LeafEncoder:
    """Encodes the leaves of steps. Data that needs no checks takes a fast path, and the rest goes to `Leaf.convert`.

    Args:
        ring: The one that takes the sources. Host values of one step are checked and copied to its staging in one pass.
        roles: Those of a buffer. In a pool, fields have none.
        record_misfit: As for `Leaf.convert`.
    """

    def __init__(
        self,
        schema: Schema,
        ring: Ring | None = None,
        roles: Roles | None = None,
        record_misfit: MisfitRecorder | None = None,
    ) -> None:
        self._record_misfit = record_misfit
        self._schema, self._ring, self._walk = schema, ring, nesting.Walk(schema.nest)
        self._streams = ring.table.streams if ring is not None and schema.device.type == "cuda" else None
        self._nones = roles and NoneCheck(roles, schema.leaves, record_misfit)
        # Kernels read a discount that is not float32 from a copy that is, in a last column.
        copied = {leaf.path: index for index, leaf in enumerate(schema.leaves) if leaf.dtype != torch.float32}
        self._discount = copied.get((roles and roles.role("discount")) or (), -1)
        self._flat_count = len(schema.nest) if schema.flat_names and len(schema.nest) > 1 else -1
        self._flat_values = operator.itemgetter(*schema.nest or [None])
        self._numbers = [_plain_numbers(leaf) for leaf in schema.leaves]
        self._float_flags = [index for index, leaf in enumerate(schema.leaves) if leaf.may_hide_nan]
        self._on_host, self._gpu = schema.device.type == "cpu", schema.device.index
        self._encoded = ring.layout.encoded if ring is not None and ring.defers_faults else frozenset()
        self._dtypes = [
            leaf.dtype if leaf.verbatim or (index in self._encoded and not leaf.field.batch_dim) else None
            for index, leaf in enumerate(schema.leaves)
        ]
        self._expected: dict[tuple[int, ...], tuple[Any, list[tuple[Any, ...]]]] = {}  # by a write's leading axes

    def values(self, step: Any) -> Sequence[Any]:
        """The step's leaves, in the schema's order."""
        if (leaves := self._walk.leaves(step)) is not None:
            return leaves
        found: dict[int, Any] = {}
        nesting.match(self._schema.nest, nesting.as_step(step), found)
        return [found[index] for index in range(len(self._schema.leaves))]

    def sources(self, step: Any, lead: tuple[int, ...], mask: Any = None, values: Any = None) -> list[Source]:
        """A source for each column, from leaves [*lead, ...]. Clean data passes with a few comparisons.

        If every leaf was staged, the result is the ring's `staging` itself. `mask` is the write's, as it was given.
        `values` are the step's, if the caller has walked it already.
        """
        if values is None:
            try:  # the call of `values` would show in the time of an add
                flat = type(step) is dict and len(step) == self._flat_count
                values = self._flat_values(step) if flat else self.values(step)
            except KeyError:
                values = self.values(step)
        # A graph takes numbers and refuses arrays, which would look alike once they were staged.
        captured = self._streams is not None and self._streams.is_captured
        staged, expected = self._expect(lead, False) if captured else self._expected.get(lead) or self._expect(lead)
        sources = staged
        for index, shape, numpy_dtype, stage, vector, fast in expected:
            value = values[index]
            kind = type(value)
            if kind is ndarray:
                clean = value.dtype is numpy_dtype
                if clean and vector is not None:
                    try:
                        vector[:] = value  # a memoryview checks the shape and copies, in less time than NumPy
                        continue
                    except ValueError:
                        clean = False
                elif (clean := clean and value.shape == shape) and stage is not None:
                    stage[...] = value
                    continue
                if not clean and value.shape == shape:
                    into, encode, clean = fast.casts.get(value.dtype) or self._plan_cast(
                        index, value.dtype, stage, fast
                    )
                    if into is not None:
                        into[...] = value
                        if encode is None or not encode():
                            continue
            elif kind is Tensor:
                try:
                    clean = (
                        value.dtype is self._dtypes[index]
                        and value.shape == shape
                        and (value.is_cpu if self._on_host else value.get_device() == self._gpu)
                        and value.is_contiguous()
                        and not value.is_neg()
                        and (value.data_ptr() > SURE_ADDRESS or has_memory(value))
                    )
                except RuntimeError:  # it has no shape, strides or address; `convert` names the cause
                    clean = False
            else:
                numbers, ranged, least, most, elements, key = fast.numbers
                clean = least <= value <= most if kind in ranged else kind in numbers
                if clean and stage is not None:
                    elements[key] = value
                    continue
            if not clean:
                leaf = self._schema.leaves[index]
                if value is None and self._nones:
                    self._nones.in_write(index, values, lead, mask)
                if fast.layered and (rows := self._rows_of_layers(leaf, value, *fast.layered)) is not None:
                    value = rows
                else:
                    in_kernel = index in self._encoded
                    value = leaf.convert(value, lead, self._schema.device, 1, mask, self._record_misfit, in_kernel)
                if stage is not None and not isinstance(value, Tensor):
                    stage[...] = value
                    continue
            if sources is staged:
                sources = [*staged]
            sources[index] = value
        if self._float_flags:
            for index in self._float_flags:
                flags = sources[index]
                # A NaN of 32 or 64 bits has a byte of 127 or 255, which 0.0 and 1.0 have not.
                if type(flags) is not ndarray or 127 in (data := flags.tobytes()) or 255 in data or flags.itemsize < 4:
                    self._look_for_nan(index, flags, values[index], lead, mask)
        return sources if self._discount < 0 else self.with_discount_copy(sources)

    def sources_of_steps(self, values: Sequence[Any], lead: tuple[int, ...], mask: Any) -> list[Source]:
        """As `sources`, for `values` with a time axis, which the ring may have to take in several writes.

        No kernel then sees all the rows, so torch encodes the leaves that are judged across them.
        """
        sources = self.sources(None, lead, mask, values)
        if self._encoded and self._ring is not None and self._ring.layout.may_split(lead[0], math.prod(lead[1:])):
            for index in self._encoded:
                leaf, source, device = self._schema.leaves[index], sources[index], self._schema.device
                is_left_to_kernel = isinstance(source, Tensor) and source.dtype is leaf.dtype
                if is_left_to_kernel and self._ring.layout.columns[index].is_judged_across_rows:
                    sources[index] = leaf.convert(values[index], lead, device, 1, mask, self._record_misfit)
        return sources

    def _plan_cast(self, index: int, given: np.dtype[Any], stage: NDArray[Any] | None, fast: LeafFastPath) -> CastPlan:
        leaf, plan = self._schema.leaves[index], CastPlan(None, None, False)
        own = NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim else None
        is_same = own is not None and given == own  # an unpickled dtype is equal, but another object
        if stage is None or self._ring is None:
            plan = CastPlan(None, None, is_same)
        elif is_same or (own is not None and given.kind == "b"):
            plan = CastPlan(stage, None, False)
        elif given in _FLOATS and NUMPY_DTYPES.get(leaf.dtype, "") in _FLOATS and not leaf.is_flag:
            single = leaf.dtype is torch.float32
            if not leaf.field.batch_dim and (leaf.field.quantize or (leaf.verbatim and single)):
                wide = np.empty(stage.shape)
                plan = CastPlan(wide, self._ring.encoder(wide, stage, leaf.field.quantize, single), False)
        if len(fast.casts) < KEPT_SHAPES:
            fast.casts[given] = plan
        return plan

    def _rows_of_layers(self, leaf: Leaf, value: Any, shape: tuple[int, ...], axis: int) -> Any:
        """A view in row order of a clean leaf with a batch_dim of 1, or None."""
        if type(value) is ndarray:
            clean = value.shape == shape and leaf.dtype in NUMPY_DTYPES and value.dtype == NUMPY_DTYPES[leaf.dtype]
            return value.swapaxes(axis, axis + 1) if clean else None
        if type(value) is Tensor and self._ring is not None and self._ring.takes_layers and is_plain(value):
            clean = value.dtype is leaf.dtype and value.is_cpu and value.shape == shape
            return value.transpose(axis, axis + 1) if clean else None
        return None

    def _look_for_nan(self, index: int, flags: Any, value: Any, lead: tuple[int, ...], mask: Any) -> None:
        """`flags` is the source of `value`, and may have taken a fast path. On a GPU, the write's kernel looks."""
        if type(flags) is Tensor:
            if not self._on_host:
                return
            data = _bytes_type(flags.nbytes).from_address(flags.data_ptr()).raw
            if not (127 in data or 255 in data or flags.itemsize < 4):
                return
        elif type(flags) is not ndarray and flags == flags:
            return
        self._schema.leaves[index].convert(value, lead, self._schema.device, 1, mask, self._record_misfit)

    def _expect(self, lead: tuple[int, ...], stages: bool = True) -> tuple[Any, list[tuple[Any, ...]]]:
        """The staging arrays that such a write uses, and for each leaf what `sources` unpacks."""
        leaves = self._schema.leaves
        staged: Sequence[NDArray[Any] | None] = [None] * len(leaves)
        if stages and self._ring is not None and math.prod(lead) == max(lead, default=1) == self._ring.layout.envs:
            staged = self._ring.staging  # which has the rows on one axis
        expected = []
        for index, (leaf, array) in enumerate(zip(leaves, staged, strict=False)):
            shape, numpy_dtype = lead + leaf.shape, NUMPY_DTYPES.get(leaf.dtype) if leaf.verbatim else None
            stage, element = (None, (None, None)) if array is None else (array.reshape(shape), _element(array))
            vector = stage.data if stage is not None and numpy_dtype is not None and len(shape) == 1 else None
            layered = None
            if lead and leaf.field.batch_dim == 1 and leaf.stored == leaf.dtype and not leaf.dtype.is_complex:
                layered = (*lead[:-1], leaf.shape[0], lead[-1], *leaf.shape[1:]), len(lead) - 1
            fast = LeafFastPath((*self._numbers[index], *element), {}, layered)
            expected.append((index, shape, numpy_dtype, stage, vector, fast))
        if len(self._expected) >= KEPT_SHAPES:
            self._expected.clear()
        if stages:
            self._expected[lead] = staged, expected
        return staged, expected

    def some_values(self, step: Any) -> dict[int, Any]:
        """The leaves that a step with only some of the fields has, by their index."""
        found: dict[int, Any] = {}
        nesting.match(self._schema.nest, nesting.as_step(step), found, partial=True)
        return found

    def some_sources(
        self, values: dict[int, Any], lead: tuple[int, ...], axes: tuple[int, ...], mask: Any = None
    ) -> list[Source | None]:
        """As `sources`, with None for the other columns. The leaves have the batch `axes` for the first of `lead`."""
        sources: list[Source | None] = [None] * len(self._schema.leaves)
        for index, value in values.items():
            leaf, given = self._schema.leaves[index], (*axes, *lead[1:])
            if value is None and self._nones:
                self._nones.in_update(index)
            source = leaf.convert(value, given, self._schema.device, len(given), mask, self._record_misfit)
            sources[index] = source.reshape(lead + leaf.shape) if isinstance(source, Tensor | ndarray) else source
        return sources if self._discount < 0 else self.with_discount_copy(sources)

    def with_discount_copy(self, sources: Sequence[Any]) -> list[Any]:
        """The sources of the leaves, and then the float32 copy of the discount if the ring has a column for one."""
        if self._discount < 0:
            return [*sources]
        discount = sources[self._discount]
        if discount is not None:
            discount = discount.float() if isinstance(discount, Tensor) else np.asarray(discount, np.float32)[()]
        return [*sources[: len(self._schema.leaves)], discount]
