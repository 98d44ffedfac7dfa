"""How goals are chosen, and where in a batch they go."""

from typing import NamedTuple, TypeAlias

from .values import Scalar

GoalRule: TypeAlias = tuple[int, Scalar, float, int]  # the strategy, gamma, share and advance of `Ring.choose_goals`


class GoalCopies(NamedTuple):
    """Each of a goal's `columns` replaces its row of the tensor at the same one of `places` in an output.

    That tensor has the shape and the dtype that a read gives the column.
    """

    columns: tuple[int, ...]
    places: tuple[int, ...]
    # The entries before this one are left out. If there are any, each tensor's only batch axis is first.
    start: int = 0
