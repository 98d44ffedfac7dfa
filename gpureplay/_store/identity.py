"""How a graph refers to a buffer. It holds none, so that one graph serves all buffers of a kind, and can be cached."""

import hashlib
import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.layout import Layout

from .._schema import nesting
from .._schema.nesting import Nest
from .._schema.schema import Schema

_numbers = itertools.count()
_stores: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_kinds: "weakref.WeakValueDictionary[str, Kind]" = weakref.WeakValueDictionary()


def new_token(store: Any) -> Tensor:
    """int64 [1] on the host: the buffer's number. It is an input of the graph, and stands for the buffer's state.

    Every operator claims to write to it. So the compiler keeps them in order, and neither drops nor merges any.
    """
    number = next(_numbers)
    _stores[number] = store
    with torch.inference_mode(False):  # or a graph could not write to it outside that mode
        return torch.from_numpy(np.array([number], np.int64))


def store_with(token: Tensor) -> Any:
    return _stores[int(token)]


class Kind:
    """All that decides what a buffer's batches look like. The compiler guards on `name`."""

    def __init__(self, name: str, schema: Schema, layout: Layout) -> None:
        self.name, self.schema, self.layout = name, schema, layout


def kind_of(schema: Schema, layout: Layout) -> Kind:
    """The same one for all buffers whose batches are alike. It lasts as long as one of them holds it."""
    columns = [(column.out_shape, column.dtype, column.batch_dim) for column in layout.columns]
    windows = layout.boundary, layout.length
    fields = schema.nest, _containers(schema.nest), tuple(schema.leaves)
    name = digest(fields, schema.device, columns, windows, layout.reward)
    return _kinds.setdefault(name, Kind(name, schema, layout))


def kind_named(name: str) -> Kind:
    return _kinds[name]


def digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _containers(nest: Nest) -> list[Any]:
    """Their classes. Two namedtuples may print alike, so those go by identity, which no other process shares."""
    items, kind = nesting.children(nest), type(nest)
    return [] if items is None else [id(kind) if hasattr(kind, "_fields") else kind, *map(_containers, items.values())]
