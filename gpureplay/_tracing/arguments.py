"""Splits a call's arguments into operands, which may change from run to run, and a template of all the rest."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from .._read_options import Image

# Tuples of constants, each led by a tag that says what the others are.
Template: TypeAlias = tuple[Any, ...]
Filler: TypeAlias = Callable[[Sequence[Tensor], Sequence[int]], Any]

_IMAGE_OPTIONS = tuple(field.name for field in dataclasses.fields(Image))


def as_operand(tensor: Tensor) -> Tensor:
    """A view that Inductor can handle. Older versions fail on an operator that writes and has other dtypes."""
    if tensor.dtype.is_complex:
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint8) if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 else tensor


def from_operand(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor of this dtype that `as_operand` was given."""
    if operand.dtype == dtype:
        return operand
    return torch.view_as_complex(operand.contiguous()) if dtype.is_complex else operand.view(dtype)


def split(value: Any, tensors: list[Tensor], integers: list[int], fixed: bool = False) -> Template:
    """Traced. Appends the operands in `value` to the lists. If it is `fixed`, each number makes a graph of its own."""
    if isinstance(value, Tensor):
        tensors.append(as_operand(value.detach()))
        return "tensor", len(tensors) - 1, value.dtype
    if isinstance(value, np.ndarray):  # the compiler holds NumPy's scalars as arrays too
        return "array", split(torch.from_numpy(value), tensors, integers)
    if value is None or isinstance(value, (bool, str, complex, torch.dtype)):
        return "constant", value
    if isinstance(value, (int, float)):
        if fixed or has_static_value(value):
            return "constant", guard_scalar(value)
        if isinstance(value, int):
            integers.append(value)
            return "int", len(integers) - 1
        # Arithmetic with a tensor is the one use of a float that does not tie the graph to its value.
        tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
        return "float", len(tensors) - 1

    if isinstance(value, Mapping):
        tag, keys, items = "dict", tuple(value.keys()), list(value.values())
    elif isinstance(value, Image):
        tag, keys, items = "image", _IMAGE_OPTIONS, [getattr(value, name) for name in _IMAGE_OPTIONS]
    elif isinstance(value, range):
        tag, keys, items = "range", (), [value.start, value.stop, value.step]
    elif isinstance(value, tuple):
        tag, keys, items = "tuple", (type(value),) if hasattr(value, "_fields") else (), list(value)
    elif isinstance(value, (list, set, frozenset, type({}.keys()))):
        tag, keys, items = "list", (), list(value)
    else:
        return "unknown", type(value).__name__
    return tag, keys, tuple([split(item, tensors, integers, fixed) for item in items])


def filler(template: Template) -> Filler:
    """The function from the operands to the value that was split."""
    tag, detail = template[:2]
    if tag == "tensor":
        return lambda tensors, integers: from_operand(tensors[detail], template[2])
    if tag == "array":
        tensor = filler(detail)
        return lambda tensors, integers: tensor(tensors, integers).numpy(force=True)[()]
    if tag == "float":
        return lambda tensors, integers: tensors[detail].item()
    if tag == "int":
        return lambda tensors, integers: integers[detail]
    if tag == "constant":
        return lambda tensors, integers: detail
    if tag == "unknown":
        raise TypeError(
            f"with fullgraph=True a buffer takes tensors, arrays, numbers and their containers, got {detail}"
        )
    parts, join = [*map(filler, template[2])], _JOINS[tag]
    if _is_constant(template):
        value = join(detail, [part((), ()) for part in parts])
        return lambda tensors, integers: value
    return lambda tensors, integers: join(detail, [part(tensors, integers) for part in parts])


def constant(option: str, template: Template) -> Any:
    """The value of an option that shapes the graph."""
    fill = filler(template)
    if not _is_constant(template):
        raise TypeError(f"with fullgraph=True, {option}= cannot hold tensors or arrays: pass their .tolist()")
    return fill((), ())


def _is_constant(template: Template) -> bool:
    return template[0] == "constant" or (template[0] in _JOINS and all(map(_is_constant, template[2])))


_JOINS: dict[str, Callable[[tuple[Any, ...], list[Any]], Any]] = {
    "dict": lambda keys, items: dict(zip(keys, items, strict=True)),
    "image": lambda keys, items: Image(**dict(zip(keys, items, strict=True))),
    "range": lambda _, items: range(*items),
    "tuple": lambda named, items: named[0](*items) if named else tuple(items),
    "list": lambda _, items: items,
}
