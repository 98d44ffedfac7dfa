"""A step's nesting and dtypes as JSON."""

import collections
import json
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch

from .._options import Path
from . import nesting
from .leaf import Leaf
from .nesting import Nest
from .schema import Schema
from .settings import Settings


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Quantized tensors cannot be written to a buffer.
_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype and not dtype_name(dtype).startswith("q")
}


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def encode_nest(nest: Nest, leaves: Sequence[Leaf]) -> dict[str, Any]:
    items = nesting.children(nest)
    if items is None:
        return {"dtype": dtype_name(leaves[nest].dtype), "shape": leaves[nest].shape}
    # Pairs, since the keys of a JSON object have no order and cannot be integers.
    pairs = [(key, encode_nest(child, leaves)) for key, child in items.items()]
    if not isinstance(nest, tuple):
        return {"dict": pairs}
    if not hasattr(nest, "_fields"):
        return {"tuple": [child for _, child in pairs]}
    return {"namedtuple": pairs, "module": type(nest).__module__, "name": type(nest).__qualname__}


def decode_nest(node: Any, add_leaf: Callable[[Path, list[Any], torch.dtype], int], path: Path = ()) -> Nest:
    """`add_leaf` is given each leaf's path, shape and dtype, and returns its index."""
    if "dtype" in node:
        return add_leaf(path, node["shape"], dtype_named(node["dtype"]))
    if len(path) > nesting.MOST_LEVELS:
        raise ValueError(f"the step nests more than {nesting.MOST_LEVELS} levels deep")
    pairs = enumerate(node["tuple"]) if "tuple" in node else node["dict" if "dict" in node else "namedtuple"]
    items: dict[Any, Nest] = {}
    for key, child in pairs:
        if not isinstance(key, str | int) or key in items:
            raise ValueError(f"the keys of {nesting.label(path)} must be distinct strings or integers, got {key!r}")
        items[key] = decode_nest(child, add_leaf, (*path, key))
    if "tuple" in node:
        return tuple(items.values())
    if "dict" in node:
        return items
    identity = (node["module"], node["name"], tuple(items))
    if not all(isinstance(part, str) for part in (*identity[:2], *items)):
        raise ValueError(f"{nesting.label(path)} is a namedtuple, so its names must be strings")
    return (_imported_namedtuple(*identity) or _stand_in(*identity))(*items.values())


def _imported_namedtuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The user's own class, or None. A file can cause no import, and no call of a constructor of its choice."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
    if not (isinstance(found, type) and issubclass(found, tuple) and type(found) is type):
        return None
    bases = [vars(base) for base in found.__mro__ if base not in (tuple, object)]
    # Only the class that `collections.namedtuple` generated has its own `_field_defaults`.
    plain = all("_field_defaults" in base or not base.keys() & {"__new__", "__init__"} for base in bases)
    same = (found.__module__, found.__qualname__, getattr(found, "_fields", None)) == (module, name, fields)
    return found if plain and same else None


@lru_cache(256)
def _stand_in(module: str, name: str, fields: tuple[str, ...]) -> Any:
    kind = collections.namedtuple("StandIn", fields, rename=True, module=module)  # type: ignore[misc]
    kind.__name__, kind.__qualname__ = name.rpartition(".")[2], name
    return kind


def encode_schema(schema: Schema) -> str:
    return json.dumps(encode_nest(schema.nest, schema.leaves))


def decode_schema(text: str, settings: Settings, device: torch.device) -> Schema:
    """The schema that a buffer with these settings would get from the first write that gave `text`."""
    leaves: list[Leaf] = []

    def add_leaf(path: Path, shape: list[Any], dtype: torch.dtype) -> int:
        leaves.append(settings.leaf(path, tuple(shape), dtype))
        return len(leaves) - 1

    return Schema(decode_nest(json.loads(text), add_leaf), leaves, device)
