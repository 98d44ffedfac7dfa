"""Reads the kernels' structs from their sources, so that Python fills them by name."""

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from .program import SOURCES

_FORMATS = {"int": "i", "float": "f", "double": "d"}  # any other number or pointer is an int64


class Member(NamedTuple):
    name: str
    type: str  # "*" for any pointer
    is_array: bool


@cache
def _sources() -> str:
    return re.sub(r"//.*", "", "".join(path.read_text("utf-8") for path in sorted(SOURCES.glob("*.cu*"))))


@cache
def members(name: str) -> list[Member]:
    [body] = re.findall(rf"struct (?:alignas\(\d+\) )?{name} {{(.*?)}};", _sources(), re.DOTALL)
    found = []
    for declaration in re.sub(r"\bconst\b", "", body).split(";")[:-1]:
        kind, *names = re.findall(r"\w+(?:\[\w+\])?", declaration)
        found += [Member(each.partition("[")[0], "*" if "*" in declaration else kind, "[" in each) for each in names]
    return found


@cache
def parameters(kernel: str) -> list[Member]:
    """The members of the one struct that the kernel takes."""
    [name] = re.findall(rf"KERNEL {kernel}\(const (\w+) ", _sources())
    return members(name)


def pack(wanted: Sequence[Member], values: Mapping[str, Any]) -> bytes:
    """A tensor gives its address, None a null pointer, and a nested struct or an array comes as bytes."""
    packed = b""
    for member in wanted:
        value = values[member.name]
        if not isinstance(value, bytes):
            number = value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value
            value = struct.pack(_FORMATS.get(member.type, "q"), number)
        packed += value
    return packed
