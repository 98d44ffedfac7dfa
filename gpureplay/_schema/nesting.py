"""The nesting of a step: dicts and tuples around leaves."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from .._options import Path

# A step with each leaf replaced by its index: dicts, tuples and namedtuples around ints.
Nest: TypeAlias = Any
Step: TypeAlias = Mapping[Any, Any] | tuple[Any, ...]

MOST_LEVELS = 16
MOST_LEAVES = 1024
MOST_NODES = MOST_LEAVES * (MOST_LEVELS + 2)  # room for every leaf to nest alone to full depth


def label(path: Path) -> str:
    return f"field {path[0]!r}" if len(path) == 1 else f"field {path!r}" if path else "the step"


def describe(path: Path, dtype: object, shape: Sequence[int]) -> str:
    return f"{'.'.join(map(str, path))}: {str(dtype).removeprefix('torch.')}{list(shape)}"


def children(node: Any) -> dict[Any, Any] | None:
    """A container's items by name or position, or None for a leaf."""
    if type(node) is dict:
        return node
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    return None


def as_step(step: Any) -> dict[Any, Any]:
    if not (isinstance(step, Mapping) or hasattr(step, "_fields")) or (items := children(step)) is None:
        raise TypeError(f"a step must be a mapping of fields or a namedtuple, got {type(step).__name__}")
    return items


def like(node: Any, items: dict[Any, Any]) -> Any:
    """A container of the kind of `node`, holding `items`."""
    if not isinstance(node, tuple):
        return items
    return type(node)(*items.values()) if hasattr(node, "_fields") else tuple(items.values())


def outline(node: Any, leaves: list[tuple[Path, Any]], path: Path = ()) -> Nest:
    """The nest of `node`. Its leaves are appended to `leaves`."""
    items = children(node)
    if items is None:
        if len(leaves) == MOST_LEAVES:
            raise ValueError(f"a step may have at most {MOST_LEAVES} leaves; put {label(path[:1])} in one array")
        leaves.append((path, node))
        return len(leaves) - 1
    if len(path) > MOST_LEVELS:
        raise ValueError(f"{label(path[:1])} nests more than {MOST_LEVELS} levels deep")
    for key in items:
        if not isinstance(key, str | int):
            raise TypeError(f"the keys of {label(path)} must be strings or integers, got {key!r}")
    return like(node, {key: outline(child, leaves, (*path, key)) for key, child in items.items()})


def first_leaves(step: dict[Any, Any]) -> list[tuple[Path, Any]]:
    """The leaves of a step that no schema has vetted. One of absurd size is refused before it is walked."""
    level: list[Any] = [step]
    nodes = 0  # containers shared among branches can hide billions of empty ones
    for _ in range(MOST_LEVELS + 1):
        below: list[Any] = []
        for node in level:
            below += (children(node) or {}).values()
            if nodes + len(below) > MOST_NODES:
                raise ValueError(
                    f"a step may have at most {MOST_LEAVES} leaves, at most {MOST_LEVELS} levels deep, "
                    f"got more than {MOST_NODES} items"
                )
        level, nodes = below, nodes + len(below)
    leaves: list[tuple[Path, Any]] = []
    outline(step, leaves)
    return leaves


def indices(nest: Nest) -> Iterator[int]:
    items = children(nest)
    if items is None:
        yield nest
    else:
        for child in items.values():
            yield from indices(child)


def match(nest: Nest, node: Any, found: dict[int, Any], partial: bool = False, path: Path = ()) -> None:
    """Put the leaves of `node` into `found` by index. None stands for every leaf below it."""
    expected, given = children(nest), children(node)
    if expected is None:
        if given is not None:
            raise TypeError(f"{label(path)} must be one array or number, got a {type(node).__name__}")
        found[nest] = node
        return
    if node is None:
        found.update(dict.fromkeys(indices(nest)))
        return
    if given is None:
        raise TypeError(f"{label(path)} must be a {type(nest).__name__} of {list(expected)}, got {type(node).__name__}")
    if isinstance(nest, tuple) and isinstance(node, tuple) and tuple in (type(nest), type(node)):
        if len(node) != len(nest):
            raise ValueError(f"{label(path)} must be a tuple of {len(nest)} items, got {len(node)}")
        given = dict(zip(expected, node, strict=True))
    if given.keys() != expected.keys():
        missing = [] if partial else [key for key in expected if key not in given]
        unknown = [key for key in given if key not in expected]
        problems = [f"{what} {keys}" for what, keys in (("missing", missing), ("unknown", unknown)) if keys]
        if problems:
            raise ValueError(f"{label(path)} must have the fields {list(expected)}: {', '.join(problems)}")
    for key, child in given.items():
        match(expected[key], child, found, partial, (*path, key))


class Walk:
    """Reads the leaves of a step that is built of the very containers that `nest` is, with one call for each."""

    def __init__(self, nest: Nest) -> None:
        nodes, self._branches = [nest], []
        for place, node in enumerate(nodes):  # which grows, level by level
            if (items := children(node)) is not None:
                keys = [*(items if isinstance(node, dict) else range(len(node)))]
                kinds = (dict, OrderedDict) if isinstance(node, dict) else (type(node),)
                self._branches.append((place, kinds, len(keys), len(keys) == 1, itemgetter(*keys) if keys else tuple))
                nodes += items.values()
        places = {node: place for place, node in enumerate(nodes) if type(node) is int}
        self._count, self._leaves = len(places), itemgetter(*(places[index] for index in sorted(places)), 0)

    def leaves(self, step: Any) -> Sequence[Any] | None:
        """In the order of their indices, or None if it takes `match`. A container in a leaf's place is not noticed."""
        nodes = [step]
        try:
            for place, kinds, size, lone, items in self._branches:
                node = nodes[place]
                if type(node) not in kinds or len(node) != size:
                    return None
                if lone:  # for which an itemgetter makes no tuple
                    nodes.append(items(node))
                else:
                    nodes += items(node)
        except KeyError:
            return None
        return self._leaves(nodes)[: self._count]  # type: ignore[no-any-return]


def fill(nest: Nest, leaves: Sequence[Any]) -> Any:
    if type(nest) is dict:  # every read of nested fields comes here, so the usual case makes no call for a leaf
        return {key: leaves[child] if type(child) is int else fill(child, leaves) for key, child in nest.items()}
    items = children(nest)
    if items is None:
        return leaves[nest]
    return like(nest, {key: fill(child, leaves) for key, child in items.items()})
