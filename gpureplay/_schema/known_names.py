"""The names that usually have a meaning for episodes. A field is known by its exact name alone, never by a guess."""

import enum
import math
from fnmatch import fnmatchcase

from .._options import Path


class Meaning(enum.Enum):
    TERMINAL = "is set at true endings"
    TIMEOUT = "is set at time limits"
    ENDING = "is set at either"
    GOING_ON = "is 0 at an ending"
    START = "marks an episode's first step"
    EPISODE_ID = "changes with the episode"
    DISCOUNT = "multiplies gamma"


ENDINGS = (Meaning.TERMINAL, Meaning.TIMEOUT, Meaning.ENDING)
OF_THE_LAST_STEP = (*ENDINGS, Meaning.GOING_ON)

_NAMES = {
    Meaning.TERMINAL: ("terminal", "termination", "is_terminal"),
    Meaning.TIMEOUT: ("timeout", "time_out", "truncation", "timelimit.truncated"),
    Meaning.ENDING: ("done", "is_last"),
    Meaning.GOING_ON: ("not_done", "nonterminal", "cont", "mask"),
    Meaning.START: ("is_first", "step_type"),
    Meaning.EPISODE_ID: ("episode", "episode_id", "episode_index", "episode_indexes", "episode_indices", "traj_id"),
    Meaning.DISCOUNT: ("discount",),
}
_MEANINGS = {name + plural: meaning for meaning, names in _NAMES.items() for name in names for plural in ("", "s")}
_SUMMANDS = ("cost", "costs", "*_reward", "*_rewards", "reward_*", "rewards_*")


def meaning_of(path: Path, shape: tuple[int, ...]) -> Meaning | None:
    """Only a leaf with one number a row has one."""
    return _MEANINGS.get(str(path[-1]).lower()) if math.prod(shape) == 1 else None


def summand_at(path: Path) -> Path | None:
    """The field, at or above this leaf, that is named as a reward or a cost is."""
    for depth, key in enumerate(path, 1):
        if any(fnmatchcase(str(key).lower(), pattern) for pattern in _SUMMANDS):
            return path[:depth]
    return None
