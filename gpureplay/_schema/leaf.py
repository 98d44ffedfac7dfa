"""One leaf of the schema: checks what is written to it, and turns that into a kernel's source."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import NUMPY_DTYPES, Source
from gpureplay_kernels.forks import cached_property

from .._inputs.arrays import (
    Array,
    as_array,
    as_tensor,
    dtype_of,
    filled,
    from_tensor,
    hidden_by_mask,
    holds_range,
    is_integer,
    on_host,
    to_device,
)
from .._options import Field, Path
from .losses import Losses
from .nesting import label

NUMBERS = (int, float, complex, np.generic)
# It gets a leaf, and a 0-d bool on a GPU that says whether a value that was given to it does not fit.
MisfitRecorder = Callable[["Leaf", Tensor], None]
_can_cast = functools.cache(torch.can_cast)


@functools.cache
def _can_overflow(given: torch.dtype, stored: torch.dtype) -> bool:
    """Whether `stored` is a floating-point dtype with less range than `given`."""
    if given is torch.bool or not (stored.is_floating_point or stored.is_complex):
        return False
    return torch.finfo(stored).max < (torch.iinfo(given).max if is_integer(given) else torch.finfo(given).max)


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
    def losses(self) -> Losses:
        return Losses(self.name)

    @cached_property
    def may_hide_nan(self) -> bool:
        """Whether a NaN can be in data of the leaf's own dtype, and would end an episode."""
        return self.is_flag and self.ends_episodes and self.dtype.is_floating_point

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
    ) -> Source:
        """`value` as rows [*lead, *shape] of the stored dtype. The last `row_axes` of `lead` sit at batch_dim.

        Rows that the write's `mask` leaves out are not warned of. Without `record_misfit`, the host waits to check a
        tensor on a GPU whose values the leaf may not hold.
        """
        if value is None and not self.optional:
            raise TypeError(f"{self.name} must be an array or a number, got None; only a next_* field may be None")
        if self.is_flag and type(value) in (float, int) and value in (0, 1) and self.dtype in NUMPY_DTYPES:
            return NUMPY_DTYPES[self.dtype].type(value)  # type: ignore[no-any-return]
        array = as_array(self.name, False if value is None else value)
        plain = type(value) is np.ndarray or (type(value) is list and value and type(value[0]) is float)
        if plain and array.dtype is self._wider and array.shape == lead + self.shape:
            return self._narrowed(array, mask)
        repeated = value is None or (isinstance(value, NUMBERS) and math.prod(self.shape) == 1)
        if not repeated:
            array = self._in_row_order(array, lead, row_axes)
            if type(value) is not np.ndarray and (hidden := hidden_by_mask(self.name, value)) is not None:
                self.losses.masked(np.asarray(self._in_row_order(hidden, lead, row_axes)), mask)
        array = self._encoded(array, mask, record_misfit)
        if repeated and isinstance(array, Tensor):
            return filled(lead + self.shape, array, self.stored, device)
        if repeated:
            return array[()]
        return to_device(array, self.stored, device) if isinstance(array, Tensor) else array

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

    def _encoded(self, array: Array, mask: Any, record_misfit: MisfitRecorder | None) -> Array:
        given, quantize = dtype_of(array), self.field.quantize
        if given != self.dtype and self.is_flag:
            if given.is_floating_point:
                self.losses.nan_flag(array, mask)
            array, given = as_array(self.name, array != 0), torch.bool
        if 0 not in array.shape:
            if isinstance(array, Tensor) and array.is_cuda and self._takes_only_some_values(given):
                if record_misfit is not None:
                    cast = array.to(self.stored)
                    record_misfit(self, (cast.double() != array.double()).any())
                    return cast
                array = from_tensor(array.cpu())
            self._check_cast(array, given)
            if quantize:
                self.losses.clamping(array, *quantize, mask)
        if given == self.stored and not quantize:
            if self.may_hide_nan and isinstance(array, Tensor):  # the writer sees it only after the upload
                self.losses.nan_flag(array, mask)
            return array
        narrows = _can_overflow(given, self.stored)
        # torch rounds to 16 bits by way of float32 and NumPy does not, so torch does all such casts.
        through_torch = quantize or (self.stored.is_floating_point and self.stored.itemsize < 4)
        if isinstance(array, np.ndarray) and not through_torch:
            return self._narrowed(array, mask) if narrows else array.astype(NUMPY_DTYPES[self.stored])
        if narrows:
            self.losses.overflow(array, self.stored, mask)
        tensor = as_tensor(array).to(self.dtype)
        return from_tensor(self._quantized(tensor) if quantize else tensor.to(self.stored))

    def _narrowed(self, array: NDArray[Any], mask: Any) -> NDArray[Any]:
        """The cast itself notices an overflow, which spares clean data a pass."""
        try:
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                return array.astype(NUMPY_DTYPES[self.stored])
        except FloatingPointError:
            pass
        self.losses.overflow(array, self.stored, mask)
        with np.errstate(all="ignore"):
            return array.astype(NUMPY_DTYPES[self.stored])

    def _takes_only_some_values(self, given: torch.dtype) -> bool:
        """Whether it depends on the values if the leaf takes this dtype, as for int64 in a leaf of int16."""
        if not _can_cast(given, self.dtype):
            return self.field.dtype is not None and not given.is_complex
        return is_integer(given) and is_integer(self.dtype) and not holds_range(self.stored, given)

    def _check_cast(self, array: Array, given: torch.dtype) -> None:
        if given != self.dtype and not _can_cast(given, self.dtype) and not self._converts_exactly(array):
            advice = (
                "give its Field a dtype that can, or round the values yourself"
                if self.field.dtype
                else "the first write or Field(dtype=...) sets the dtype"
            )
            raise TypeError(f"{self.name} is {self.dtype}, which cannot hold the {given} given; {advice}")
        if not (is_integer(given) and is_integer(self.dtype)) or holds_range(self.stored, given):
            return
        limits = torch.iinfo(self.stored)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{self.name} is {self.stored}, from {limits.min} to {limits.max}, got {extreme}")

    def _converts_exactly(self, array: Array) -> bool:
        """Field(dtype=...) asks for a conversion, so it also takes host values that happen to fit, such as 3.0."""
        if self.field.dtype is None or self.stored not in NUMPY_DTYPES or (values := on_host(array)) is None:
            return False
        with np.errstate(invalid="ignore"):
            return not np.iscomplexobj(values) and np.array_equal(values.astype(NUMPY_DTYPES[self.stored]), values)

    def _quantized(self, tensor: Tensor) -> Tensor:
        assert self.field.quantize is not None
        low, high = self.field.quantize
        wide = tensor.double()
        if wide.is_cpu and np.count_nonzero(np.isnan(wide.numpy())):
            raise ValueError(f"{self.name} is quantized, and no level stands for the NaN given")
        levels = (wide - low).mul_(255 / (high - low))
        return levels.nan_to_num_(0).clamp_(0, 255).round_().to(torch.uint8)
