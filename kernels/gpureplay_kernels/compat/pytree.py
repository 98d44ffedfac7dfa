"""torch's registry of containers, whose module is private. Without it a batch is a leaf, as any other object is."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def register_pytree(
    kind: type,
    flatten: Callable[[Any], tuple[list[Any], Any]],
    unflatten: Callable[[Iterable[Any], Any], Any],
    names: Callable[[Any], tuple[Sequence[Any], Sequence[str]]],
) -> None:
    """`names(context)` gives the keys of the first children, and the attributes that the rest are."""
    with contextlib.suppress(ImportError, TypeError):
        from torch.utils._pytree import GetAttrKey, MappingKey, register_pytree_node

        def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
            children, context = flatten(node)
            keys, attributes = names(context)
            return list(zip([*map(MappingKey, keys), *map(GetAttrKey, attributes)], children, strict=True)), context

        register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
