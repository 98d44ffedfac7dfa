"""Finds the methods of Stable-Baselines3's buffers that a user has overridden."""

import functools
import inspect
from typing import Any

# Samples pass through the host if one of these is overridden, since they take NumPy arrays.
ON_HOST = frozenset({"_normalize_obs", "_normalize_reward", "to_torch"})
OF_HINDSIGHT = frozenset({"_get_real_samples", "_get_virtual_samples", "_sample_goals"})
_OF_SAMPLING = ON_HOST | OF_HINDSIGHT | {"_get_samples"}
# The adapters call each of these where SB3 does. A method that a later SB3 adds is refused until it is listed.
_HONOURED = _OF_SAMPLING | {
    *("add", "extend", "reset", "sample", "size", "swap_and_flatten", "_maybe_cast_dtype"),
    *("set_env", "truncate_last_trajectory"),
}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def is_ours(kind: type) -> bool:
    return _package(kind) == "gpureplay"


def _is_users(kind: type) -> bool:
    return _package(kind) not in ("gpureplay", "stable_baselines3")


def _methods(kind: type) -> set[str]:
    """Those that the SB3 classes among its bases define."""
    return {
        name
        for base in kind.__mro__
        if _package(base) == "stable_baselines3"
        for name, value in vars(base).items()
        if inspect.isroutine(value) and not name.startswith("__")
    }


@functools.lru_cache(maxsize=32)
def _of_class(kind: type) -> frozenset[str]:
    return frozenset(_methods(kind) & {name for base in filter(_is_users, kind.__mro__) for name in vars(base)})


def overridden(buffer: Any) -> frozenset[str]:
    """The methods that its class overrides, and the hooks of sampling that were assigned to the buffer itself."""
    attributes = vars(buffer).keys()
    hooks = _of_class(buffer.__class__)
    return hooks if attributes.isdisjoint(_OF_SAMPLING) else hooks | (attributes & _OF_SAMPLING)


def require_honoured(buffer: Any) -> None:
    """Refuses an override that would never be called."""
    kind, hooks = type(buffer), overridden(buffer)
    if ignored := sorted(hooks - _HONOURED):
        raise TypeError(
            f"{kind.__name__} overrides {', '.join(ignored)}, which gpureplay's buffer has no use for and would never "
            "call. Move that code to an override of add or sample"
        )
    for name in sorted(hooks):
        owners = [base for base in kind.__mro__ if name in vars(base)]
        if (user := next(filter(_is_users, owners), None)) and user is not owners[0]:
            raise TypeError(
                f"{owners[0].__name__}.{name} hides {user.__name__}.{name}, which would never be called: list "
                f"{user.__name__} first among the bases of {kind.__name__}"
            )
