"""Time offsets: the columns of a read that come from other rows than the entry's own."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

# An entry's episode is found by a walk over marks, which is as long as its furthest offset.
MOST_OFFSET, MOST_OFFSETS = 2**16, 2**12

# For each `Offsets` of a read, its key and its axis.
ValidForm: TypeAlias = tuple[tuple[Hashable, tuple[int, ...]], ...]


class Offsets(NamedTuple):
    """Place k of these columns holds the row that is `steps[k]` after the entry's own.

    A place is valid if that is a live row of the entry's episode, or for windows a real step. Otherwise it holds the
    nearest such row, or zeros. An entry that is not real has only zeros.
    """

    key: Hashable  # It names the validity of these places in a batch.
    steps: tuple[int, ...]
    axis: tuple[int, ...]  # It is (len(steps),), or () for a single step that adds no axis.
    zeros: bool  # It is the same for all the keys of a read.
    columns: tuple[int, ...]  # The read copies them all. There may be none.


def offset_lead(axes: Sequence[int], axis: tuple[int, ...], time_major: bool) -> tuple[int, ...]:
    """The row axes of a column with offsets, and the shape of their validity."""
    return (*axis, *axes) if time_major else (*axes, *axis)


def count_places(form: ValidForm) -> int:
    """Those of one entry."""
    return sum(math.prod(axis) for _, axis in form)


def split_valid(block: Tensor, form: ValidForm, time_major: bool) -> dict[Any, Tensor]:
    """Views of an output's `valid`, in whose memory each key's values are one run. torch.compile can follow this."""
    axes, flat, views, start = block.shape[:-1], block.view(-1), {}, 0
    for key, axis in form:
        shape = offset_lead(axes, axis, time_major)
        stop = start + math.prod(shape)
        views[key], start = flat[start:stop].view(shape), stop
    return views
