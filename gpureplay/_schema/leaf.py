"""One leaf of the schema: checks what is written to it, and turns that into a kernel's source."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Source
from gpureplay_kernels.forks import cached_property

from .._inputs.arrays import (
    LISTS,
    Array,
    as_array,
    as_tensor,
    dtype_of,
    filled,
    first_item,
    from_tensor,
    hidden_by_mask,
    holds_range,
    is_integer,
    masked_array,
    to_device,
)
from .._options import Field, Path
from .losses import NAN_FLAG, Recorder, Rules, refused, require_fit, rules_of_cast, rules_of_levels
from .nesting import label

NUMBERS = (int, float, complex, np.generic)
# It gets a leaf, and a 0-d bool on a GPU that says whether a value that was given to it does not fit.
MisfitRecorder = Callable[["Leaf", Tensor], None]
_can_cast = functools.cache(torch.can_cast)


@dataclass(frozen=True)
class Leaf:
    path: Path
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype
    field: Field
    is_flag: bool = False
    optional: bool = False  # None stands for zeros
    ends_episodes: bool = dataclasses.field(default=True, compare=False)  # if it is a flag; in a pool it does not

    def __post_init__(self) -> None:
        store, dtype = self.field.store, self.dtype
        if self.field.quantize and not (dtype.is_floating_point and dtype.itemsize > 1):
            raise TypeError(f"{self.name} must be floating point, of 16 bits or more, to be quantized, got {dtype}")
        if store is not None and store != dtype:
            floats = store.is_floating_point and dtype.is_floating_point
            integers = is_integer(store) and is_integer(dtype) and holds_range(dtype, store)
            if not (floats or integers) or store.itemsize >= dtype.itemsize:
                raise TypeError(f"{self.name} is {dtype}, so store must be a narrower dtype of its kind, got {store}")

    @cached_property
    def name(self) -> str:
        return label(self.path)

    @cached_property
    def stored(self) -> torch.dtype:
        return torch.uint8 if self.field.quantize else self.field.store or self.dtype

    @cached_property
    def verbatim(self) -> bool:
        """Whether contiguous data of the leaf's dtype and shape is a source as it stands."""
        return self.stored == self.dtype and not self.field.batch_dim and not self.dtype.is_complex

    @cached_property
    def may_hide_nan(self) -> bool:
        """Whether a NaN can be in data of the leaf's own dtype, and would end an episode."""
        return self.is_flag and self.ends_episodes and self.dtype.is_floating_point

    @cached_property
    def _width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _wider(self) -> np.dtype[Any] | None:
        """float64 for a float32 leaf: the commonest cast, which needs no checks but its own."""
        return np.dtype(np.float64) if self.verbatim and self.dtype is torch.float32 and not self.is_flag else None

    def convert(
        self,
        value: Any,
        lead: tuple[int, ...],
        device: torch.device,
        row_axes: int = 1,
        mask: Any = None,
        record_misfit: MisfitRecorder | None = None,
        kernel_encodes: bool = False,
    ) -> Source:
        """`value` as rows [*lead, *shape] of the stored dtype. The last `row_axes` of `lead` sit at batch_dim.

        A value that the leaf cannot hold is refused, unless the write's `mask` leaves its row out. If that cannot be
        known without waiting for a GPU, it goes to `record_misfit`, and without one the host waits.
        If the write's `kernel_encodes` the leaf, a GPU's tensor of the leaf's own dtype is left to it, and keeps that.
        """
        if self.is_flag and type(value) in (float, int) and value in (0, 1) and self.dtype in NUMPY_DTYPES:
            return NUMPY_DTYPES[self.dtype].type(value)  # type: ignore[no-any-return]
        if self._wider is not None and (narrowed := self._plainly_narrowed(value, lead)) is not None:
            return narrowed
        array = self.in_rows(value, lead, row_axes)
        if kernel_encodes and isinstance(array, Tensor) and array.is_cuda and array.dtype is self.dtype:
            return to_device(array, self.dtype, device)
        is_own = type(value) in (Tensor, np.ndarray) and dtype_of(array) is self.dtype is self.stored
        if is_own and not self.may_hide_nan:
            return to_device(array, self.stored, device) if isinstance(array, Tensor) else array
        if value is not None and 0 not in array.shape:
            self._check(value, array, lead, row_axes, mask, record_misfit and functools.partial(record_misfit, self))
        array, repeated = self._encoded(array), value is None or (isinstance(value, NUMBERS) and not array.ndim)
        if repeated and isinstance(array, Tensor):
            return filled(lead + self.shape, array, self.stored, device)
        if repeated:
            return array[()]
        return to_device(array, self.stored, device) if isinstance(array, Tensor) else array

    def _plainly_narrowed(self, value: Any, lead: tuple[int, ...]) -> Source | None:
        """The fast path to float32, for a small number or float64 rows. It gives None for all that needs checks."""
        kind = type(value)
        if kind in (float, int) and self._width == 1 and abs(value) <= 2**24:
            return np.float32(value)  # type: ignore[no-any-return]
        array = np.array(value) if kind is list and {*map(type, value)} == {float} else value
        if type(array) is not np.ndarray or array.dtype is not self._wider or array.shape != lead + self.shape:
            return None
        try:  # The cast itself notices an overflow, which spares clean data a pass.
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                return array.astype(np.float32)
        except FloatingPointError:
            return None

    def in_rows(self, value: Any, lead: tuple[int, ...], row_axes: int = 1) -> Array:
        """`value` as [*lead, *shape], or as one number for all rows. Only its shape is checked."""
        if value is None and not self.optional:
            raise TypeError(f"{self.name} must be an array or a number, got None; only a next_* field may be None")
        array = as_array(self.name, False if value is None else value, True)
        if value is None or (isinstance(value, NUMBERS) and self._width == 1):
            return array
        return self._in_row_order(array, lead, row_axes)

    def _in_row_order(self, array: Array, lead: tuple[int, ...], row_axes: int) -> Array:
        given, dim = tuple(array.shape), self.field.batch_dim
        outer = max(len(lead) - row_axes, 0)
        expected = lead[:outer] + self.shape[:dim] + lead[outer:] + self.shape[dim:]
        if given != expected:
            one_element = not dim and self.shape in ((), (1,))
            no_steps = given == (0,) and lead[:1] == (0,)  # as in an empty list
            if not (no_steps or (one_element and given in (lead, (*lead, 1)))):
                raise ValueError(f"{self.name} must have shape {expected}, got {given}")
            return array.reshape(lead + self.shape)
        if not dim:
            return array
        moved = (tuple(range(outer + dim, len(lead) + dim)), tuple(range(outer, len(lead))))
        return array.movedim(*moved) if isinstance(array, Tensor) else np.moveaxis(array, *moved)

    def _check(
        self, value: Any, array: Array, lead: tuple[int, ...], row_axes: int, mask: Any, record: Recorder | None
    ) -> None:
        """`array` is `value` in rows."""
        given = dtype_of(array)
        # Field(dtype=...) asks for a conversion, so it also takes values that happen to fit, such as 3.0.
        converts = self.is_flag or (self.field.dtype is not None and not given.is_complex)
        if given != self.dtype and not converts and not _can_cast(given, self.dtype):
            raise TypeError(
                f"{self.name} is {self.dtype}, which cannot hold the {given} given; the first write or "
                "Field(dtype=...) sets the dtype"
            )
        if type(value) is not np.ndarray and (hidden := hidden_by_mask(self.name, value)) is not None:
            hidden_rows = as_tensor(self._in_row_order(hidden, lead, row_axes)).reshape(-1, self._width)
            if refused(hidden_rows, mask, record) is not None:
                raise masked_array(self.name)
        # The write's own kernel finds a NaN in flags that reach it as they are.
        is_left_to_kernel = self.is_flag and given == self.dtype and record and getattr(array, "is_cuda", False)
        if not is_left_to_kernel and (rules := self._rules(given)):
            require_fit(self.name, array, rules, self._width, mask, record)
        if isinstance(value, LISTS) and given is torch.float64 and not (self.is_flag or self.field.quantize):
            self._check_listed_integers(value, array, lead, row_axes, mask, record)

    def _rules(self, given: torch.dtype) -> Rules:
        if self.is_flag:
            is_read = self.ends_episodes or given != self.dtype
            return (NAN_FLAG,) if is_read and (given.is_floating_point or given.is_complex) else ()
        if self.field.quantize:
            return rules_of_levels(given, *self.field.quantize)
        return rules_of_cast(given, self.dtype, self.stored)

    def _check_listed_integers(
        self, items: Any, array: Any, lead: tuple[int, ...], row_axes: int, mask: Any, record: Recorder | None
    ) -> None:
        """Beside a float, NumPy has made floats of a list's integers."""
        rules = rules_of_cast(torch.int64, self.dtype, self.stored)
        if rules and isinstance(first_item(self.name, items), NUMBERS) and (abs(array) >= rules[-1].high).any():
            listed = np.array(items, object)
            whole = [item if isinstance(item, int | np.integer) and abs(item) < 2**63 else 0 for item in listed.flat]
            integers = self._in_row_order(np.array(whole, np.int64).reshape(listed.shape), lead, row_axes)
            require_fit(self.name, integers, rules, self._width, mask, record)

    def _encoded(self, array: Array) -> Array:
        """Rows that a mask leaves out may still hold anything."""
        given, quantize = dtype_of(array), self.field.quantize
        if given != self.dtype and self.is_flag:
            array, given = as_array(self.name, array != 0), torch.bool
        if given == self.stored and not quantize:
            return array
        # torch rounds to 16 bits by way of float32 and NumPy does not, so torch does all such casts.
        through_torch = quantize or (self.stored.is_floating_point and self.stored.itemsize < 4)
        if isinstance(array, np.ndarray) and not through_torch:
            if array.dtype.kind not in "fc":
                return array.astype(NUMPY_DTYPES[self.stored])
            with np.errstate(all="ignore"):
                return array.astype(NUMPY_DTYPES[self.stored])
        tensor = as_tensor(array).to(self.dtype)
        if quantize:
            low, high = quantize
            tensor = (tensor.double() - low).mul_(255 / (high - low)).nan_to_num_(0).clamp_(0, 255).round_()
        return from_tensor(tensor.to(self.stored))
