"""Decides what of `buffer[index] = data` can be stored."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._adapting import differ
from .._options import Name, Path, as_path
from .._replay import ReplayBuffer
from .._schema.settings import Settings
from .._single_rows import SingleRows
from ._breaks import EVIDENCE
from ._data import Step, entry, leaf_paths, with_entry
from ._rewards import STEPS
from ._slices import ENDED, FLAGS

_SELECT = "assign only the entries that you have changed, with data.select(...)"


def without_steps(values: Step) -> Step:
    """The root of an n-step row is its first step's, but its "next" is no one step's."""
    if STEPS in values and "next" in values:
        raise ValueError(f"the data holds n-step returns, which would take the place of single steps: {_SELECT}")
    return {key: value for key, value in values.items() if key != STEPS}


def refuse_images(values: Step, images: Iterable[Name]) -> None:
    """For data that a read gave."""
    for path in leaf_paths(values):
        if any(path[: len(name)] == name for name in (as_path("images", name) for name in images)):
            raise ValueError(f"entry {path} was read through an Image, which would be applied to it again: {_SELECT}")


def without_fixed(
    settings: Settings, rows: ReplayBuffer | SingleRows, ids: Tensor, values: Step, ordered: bool
) -> Step:
    """`values` less the entries that cannot change, each of which must be as it is stored."""
    cutting: set[Path | None] = {settings.role("terminated"), settings.role("truncated"), settings.role("episode")}
    cutting |= {*FLAGS} if (ENDED,) in cutting else set()
    cutting |= {*EVIDENCE} if ordered else set()
    changing: Step = {}
    for path in leaf_paths(values):
        value: Any = entry(values, path)
        if path not in cutting and not settings.framed(path):
            changing = with_entry(changing, path, value)
            continue
        stored: Any = entry(rows.get(ids, fields=[path]), path)
        if stored.numel() != value.numel() or differ(stored, value.reshape(stored.shape), axes=1).any():
            reason = "episodes were cut by it" if path in cutting else "rows share its frames"
            raise ValueError(f"entry {path} cannot be changed, since {reason}: {_SELECT}, or extend with new rows")
    return changing
