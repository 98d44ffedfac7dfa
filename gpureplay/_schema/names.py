"""Options that name fields, and the leaves that the names stand for."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpureplay_kernels.layout import Layout

from .._options import Path, as_path
from .leaf import Leaf
from .nesting import label


def as_paths(option: str, names: Any) -> tuple[Path, ...]:
    """From one name, or from a collection of names and tuple paths."""
    if isinstance(names, str):
        return ((names,),)
    if not isinstance(names, Iterable) or isinstance(names, Mapping | bytes):
        raise TypeError(f"{option} must be a list of fields' names, or of tuples for nested ones, got {names!r}")
    return tuple(as_path(f"an item of {option}", name) for name in names)


def leaves_below(option: str, path: Path, leaves: Sequence[Leaf]) -> list[int]:
    """Their indices. There is at least one."""
    found = [index for index, leaf in enumerate(leaves) if leaf.path[: len(path)] == path]
    if not found:
        known = [leaf.path[0] if len(leaf.path) == 1 else leaf.path for leaf in leaves]
        raise ValueError(f"{option} names {label(path)}, but the buffer has only {known}")
    return found


def offloaded_columns(paths: Sequence[Path], leaves: Sequence[Leaf], layout: Layout) -> set[int]:
    """Columns that share frames go together. Those that have a role are tiny or read by the draw, and stay."""
    named = {index for path in paths for index in leaves_below("offload", path, leaves)}
    named |= {layout.columns[index].frames_of for index in named}
    named |= {
        index for index, column in enumerate(layout.columns) if column.framed and column.frames_of in named - {-1}
    }
    return named - {-1, *layout.sums, layout.discount, layout.terminated, layout.truncated}


def with_offloaded(layout: Layout, indices: set[int]) -> Layout:
    columns = (dataclasses.replace(column, offloaded=index in indices) for index, column in enumerate(layout.columns))
    return dataclasses.replace(layout, columns=tuple(columns))


def with_reusable_fields(options: dict[str, Any]) -> dict[str, Any]:
    """A read's options, for use in several reads. An iterator of `fields` would serve only the first."""
    fields = options.get("fields")
    return options if isinstance(fields, str | None) else options | {"fields": as_paths("fields", fields)}
