"""Finds the values that a leaf cannot hold. They are refused on the host, and are a fault on a GPU.

A write's kernels apply the same rules to the tensors that they encode themselves: see gpu/encoding.py.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.layout import ENOUGH_ROWS

from .._inputs.arrays import Array, as_array, as_tensor, holds_range, is_integer, on_host, to_device

# It gets a 0-d bool on a GPU, which says whether a value did not fit, and must not wait for it.
Recorder = Callable[[Tensor], None]

_FEW = 4096  # For so many values, argmin takes a fraction of the time of min. It may copy them.


class Rule(NamedTuple):
    """One way in which a value can be lost."""

    low: float  # Every value from `low` to `high` passes, so the host seldom needs `find`.
    high: float
    find: Callable[[Tensor], Tensor]  # It gets [rows, elements] on any device, and marks those that are lost.
    message: str  # It follows the leaf's name, and has a place for the value.
    error: type[Exception] = ValueError
    is_of_scale: bool = False  # One number shows no scale, so such a field is judged across a write's rows.


Rules = tuple[Rule, ...]

NAN_FLAG = Rule(
    -math.inf,
    math.inf,
    torch.isnan,
    "is a flag, which cannot hold {}: NaN would count as true, and end the episode. For a row that has no flag, such "
    "as a placeholder at a reset, write 0",
)
_PIXELS = (
    "Give quantize the range of the values as they are written, or clamp them yourself. Pixels need no Field: store "
    "them as uint8, and scale them as they are read, with "
    "sample(..., images={{name: Image(dtype=torch.float32, scale=1 / 255)}})"
)


@functools.cache
def rules_of_cast(given: torch.dtype, dtype: torch.dtype, stored: torch.dtype) -> Rules:
    """For values that become `dtype`, and are stored as `stored`. Floats may be rounded, and integers may not."""
    if given is torch.bool or given == stored:
        return ()
    if not (stored.is_floating_point or stored.is_complex):
        is_wider = is_integer(given) and is_integer(stored) and holds_range(stored, given)
        return () if is_wider else (_whole_numbers(given, stored),)
    largest, exact = torch.finfo(stored).max, 2 / torch.finfo(stored).eps
    reach = torch.iinfo(given).max if is_integer(given) else torch.finfo(given).max
    rules = []
    if reach > largest:
        message = (
            f"is stored as {stored}, which ends at {largest:g} and cannot hold {{}}. Scale the values down, or choose "
            "a dtype with more range"
        )
        rules.append(Rule(-largest, largest, functools.partial(_overflows, dtype, stored), message))
    if is_integer(given) and reach > exact:
        message = (
            f"is stored as {stored}, which cannot hold the integer {{}} exactly. Give a counter or a timestamp the "
            "dtype torch.int64, or pass floats to have them rounded"
        )
        rules.append(Rule(-exact, exact, functools.partial(_is_rounded, stored), message))
    return tuple(rules)


def _whole_numbers(given: torch.dtype, stored: torch.dtype) -> Rule:
    low, high = (0, 1) if stored is torch.bool else (torch.iinfo(stored).min, torch.iinfo(stored).max)

    def find(values: Tensor) -> Tensor:
        wide = values.double()
        changed = values.to(stored).double() != wide
        # A cast may saturate, and the largest 64-bit integer then looks like the float above it.
        return changed | (wide >= high + 1.0) if given.is_floating_point and stored.itemsize == 8 else changed

    if is_integer(given) and is_integer(stored):
        return Rule(low, high, find, f"is {stored}, from {low} to {high}, got {{}}. Choose a dtype with more range")
    message = f"is {stored}, which cannot hold the {given} given, got {{}}. Choose another dtype, or round the values"
    return Rule(math.inf, -math.inf, find, message, TypeError)


def _overflows(dtype: torch.dtype, stored: torch.dtype, values: Tensor) -> Tensor:
    cast = values.to(dtype).to(stored)
    if values.itemsize == 1 or is_integer(values.dtype):
        values = values.double()
    if stored.itemsize == 1:  # Most such dtypes have no infinity, and a cast gives NaN or their largest value.
        return (values.abs() > torch.finfo(stored).max) & (cast.float() != values)
    return (cast - values).isinf()  # An infinity that was given leaves NaN.


def _is_rounded(dtype: torch.dtype, values: Tensor) -> Tensor:
    cast = values.to(dtype.to_real() if dtype.is_complex else dtype).double()
    return (cast.to(values.dtype) != values) | (cast >= torch.iinfo(values.dtype).max + 1.0)


@functools.lru_cache(256)
def rules_of_levels(given: torch.dtype, low: float, high: float) -> Rules:
    """For `quantize`, which is there to clamp floating-point outliers, and not values on another scale."""
    intro = f"is quantized from {low:g} to {high:g}"
    if given is torch.bool or (is_integer(given) and low <= torch.iinfo(given).min and torch.iinfo(given).max <= high):
        return ()
    if is_integer(given):
        message = f"{intro}, and cannot hold the integer {{}}, which would be clamped and not scaled. {_PIXELS}"
        return (Rule(low, high, functools.partial(_is_outside, low, high), message),)
    lowest, highest = low - (high - low), high + (high - low)
    message = (
        f"{intro}, and cannot hold values that are mostly far outside that, such as {{}}, which would be clamped and "
        f"not scaled. {_PIXELS}"
    )
    return (
        Rule(-math.inf, math.inf, torch.isnan, f"{intro}, and cannot hold {{}}: no level stands for NaN"),
        Rule(lowest, highest, functools.partial(_is_off_scale, lowest, highest), message, is_of_scale=True),
    )


def _is_outside(low: float, high: float, values: Tensor) -> Tensor:
    wide = values.double()
    return wide.clamp(low, high) != wide


def _is_off_scale(lowest: float, highest: float, values: Tensor) -> Tensor:
    """The far values of rows in which they are several, and the majority. Zeros show no scale, so they do not count."""
    shown = values != 0
    far = _is_outside(lowest, highest, values) & shown
    return far & (far.sum(1, keepdim=True) * 2 > shown.sum(1, keepdim=True).clamp_(min=2))


def _is_off_scale_across_rows(rule: Rule, values: Tensor, mask: Any) -> Tensor:
    """As `_is_off_scale`, for [rows, 1]. The rows that `mask` leaves out do not count."""
    shown = _written(values != 0, mask)
    far = both(shown, _is_outside(rule.low, rule.high, values))
    return far & (far.sum() * 2 > shown.sum().clamp_(min=2 * ENOUGH_ROWS - 1))


def require_fit(
    name: str, array: Array, rules: Rules, width: int, mask: Any = None, record: Recorder | None = None
) -> None:
    """Raise if a value breaks a rule, or have `record` note that without a wait. Without `record`, the host waits.

    Args:
        array: One number, or rows of `width` elements. It is not empty.
        mask: The write's own, as the user gave it. The rows that it leaves out may hold anything. It may be a function
            that gives the mask on a device, which is called only if a value is in doubt.
    """
    least, most = _extremes(array)
    for rule in rules:
        if not rule.low <= least <= most <= rule.high:
            rows = as_tensor(array).reshape(-1, width if array.ndim else 1)
            is_pooled = rule.is_of_scale and width == 1 and len(rows) >= ENOUGH_ROWS
            found = _is_off_scale_across_rows(rule, rows, mask) if is_pooled else rule.find(rows)
            if (lost := refused(found, mask, record)) is not None:
                rows, lost = torch.broadcast_tensors(rows.cpu(), lost.cpu())  # type: ignore[no-untyped-call]
                row, element = divmod(int(lost.reshape(-1).byte().argmax()), lost.shape[1])
                raise rule.error(f"{name} {rule.message.format(rows[row, element].item())}")


def _extremes(array: Array) -> tuple[float, float]:
    """They are NaN if a value is, or if they cannot be had at once."""
    values = on_host(array)
    if values is None or values.dtype.kind == "c":
        return math.nan, math.nan
    if values.size <= _FEW:
        return values.item(values.argmin()), values.item(values.argmax())
    return np.minimum.reduce(values, None).item(), np.maximum.reduce(values, None).item()


def refused(lost: Tensor, mask: Any, record: Recorder | None) -> Tensor | None:
    """The part of `lost`, bool [rows or 1, elements], that the write would store, or None if it may go ahead."""
    lost = _written(lost, mask)
    if record is not None and lost.is_cuda:
        record(lost.any())
        return None
    return lost if lost.any() else None


def _written(marked: Tensor, mask: Any) -> Tensor:
    """`marked`, bool [rows or 1, elements], without the rows that `mask` leaves out."""
    if mask is None or (marked.is_cpu and not marked.any()):
        return marked
    if callable(mask):
        mask = mask(marked.device)
    kept = as_array("mask", list(mask) if isinstance(mask, tuple) else mask)
    return both(marked, as_tensor(kept).reshape(-1, 1))


def both(left: Tensor, right: Tensor) -> Tensor:
    """`left & right`, on a GPU if either is. One bool on the host takes no upload, which a graph could not capture."""
    for one, other in ((left, right), (right, left)):
        if one.is_cpu and one.numel() == 1:
            return other if one else one
    device = right.device if left.is_cpu else left.device
    return to_device(left, torch.bool, device) & to_device(right, torch.bool, device)
