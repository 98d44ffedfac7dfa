"""The option objects that configure a buffer. Each checks itself when it is made."""

import enum
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import torch

from ._inputs.arguments import real_number, whole_number

Path: TypeAlias = tuple[str | int, ...]
Name: TypeAlias = str | Path


class _Default(str):
    """A name that the user did not give, so that the field need not exist."""

    __slots__ = ()


class Unset(enum.Enum):
    """The default of a role that has no usual name. Unlike None, it does not say that no field has the role."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "<unset>"


def is_default(name: Name | Unset | None) -> bool:
    return isinstance(name, _Default | Unset)


def as_path(what: str, name: Any) -> Path:
    path = name if isinstance(name, tuple) else (name,)
    if not path or not all(isinstance(key, str | int) for key in path):
        raise TypeError(f"{what} must be a field's name, or a tuple of names for a nested one, got {name!r}")
    return path


def _settle(options: object, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(options, name, value)


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


ROLES = ("obs", "next_obs", "reward", "terminated", "truncated", "discount", "episode")


@dataclass(frozen=True, repr=False)
class Keys:
    """Names the fields that have a role. A nested one is named by a tuple, and None turns a role off.

    A name that you give must exist; a default need not.

    Args:
        obs, next_obs: The observations. An episode ends wherever a row's `obs` is not the previous row's `next_obs`.
        reward: The reward. An n-step transition holds its discounted sum.
        terminated, truncated: Either flag ends an episode, and `terminated` also stops bootstrapping.
        discount: A field that multiplies gamma at each step.
        last: Glob patterns for the top-level fields that an n-step transition takes from its last step.
        episode: A field with one number a row. An episode ends wherever its value changes.
        sums: Further fields that are summed over n steps as the reward is. Like it, they are stored as float32.

    Raises:
        ValueError, TypeError: Two roles name one field, or a name is neither a string nor a tuple.

    >>> keys = Keys(obs="observation", next_obs=("next", "observation"), terminated="done")
    """

    obs: Name | None = _Default("obs")
    next_obs: Name | None = _Default("next_obs")
    reward: Name | None = _Default("reward")
    terminated: Name | None = _Default("terminated")
    truncated: Name | None = _Default("truncated")
    discount: Name | Unset | None = Unset.UNSET
    last: Sequence[str] = ("next", "next_*", "*_next", "*_next_*")
    episode: Name | Unset | None = Unset.UNSET
    sums: Sequence[Name] | None = None

    def __post_init__(self) -> None:
        taken: dict[Path, str] = {}
        for role in ROLES:
            name = getattr(self, role)
            if (
                name is not None
                and name is not Unset.UNSET
                and taken.setdefault(as_path(f"Keys.{role}", name), role) != role
            ):
                other = taken[as_path(role, name)]
                advice = "keep the role that it has, and give the other another name or None"
                if (other, role) == ("terminated", "truncated"):
                    advice = (
                        "a flag that is also set at time limits is truncated, and terminated needs a field of its "
                        "own that is set only at true endings, or None if there are none"
                    )
                raise ValueError(f"Keys.{other} and Keys.{role} both name {name!r}; {advice}")
        last = (self.last,) if isinstance(self.last, str) else self.last
        if not isinstance(last, tuple | list) or not all(isinstance(pattern, str) for pattern in last):
            raise TypeError(f"Keys.last must be top-level names or glob patterns, got {self.last!r}")
        sums = (self.sums,) if isinstance(self.sums, str) else self.sums
        if not isinstance(sums, tuple | list | None):
            raise TypeError(f"Keys.sums must be a list of fields' names, or of tuples for nested ones, got {sums!r}")
        for name in sums or ():
            as_path("an item of Keys.sums", name)
        _settle(self, last=tuple(last), sums=None if sums is None else tuple(sums))

    def __repr__(self) -> str:
        """The call that makes these keys, with only the arguments that were given."""
        given: dict[str, Any] = {role: getattr(self, role) for role in ROLES if not is_default(getattr(self, role))}
        if self.last != Keys.last:
            given["last"] = list(self.last)
        if self.sums is not None:
            given["sums"] = list(self.sums)
        return f"Keys({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(without_earlier_defaults(state))


def without_earlier_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """The saved arguments of Keys. Up to 0.2.0 they lacked `sums`, and spelled out two defaults that have changed."""
    if "sums" in saved:
        return saved
    earlier: dict[str, list[Any]] = {"discount": [None], "last": [("next", "next_*"), ["next", "next_*"]]}
    return {name: value for name, value in saved.items() if value not in earlier.get(name, [])}


@dataclass(frozen=True)
class Prioritized:
    """Samples transitions in proportion to `p = (|priority| + eps) ** alpha`, as in prioritized experience replay.

    Args:
        alpha: The exponent, at least 0. With 0 every transition is equally likely.
        eps: It is added to each priority, so that one of 0 can still be sampled. It is at least 0.
        normalize: Importance weights are `(p / least) ** -beta`, with the least `p` of the "batch" or of the "buffer".

    Raises:
        ValueError, TypeError: An argument is out of its range, or of another type.
    """

    alpha: float = 0.6
    eps: float = 1e-6
    normalize: Literal["batch", "buffer"] = "batch"

    def __post_init__(self) -> None:
        _settle(self, alpha=real_number("alpha", self.alpha, 0), eps=real_number("eps", self.eps, 0))
        _one_of("normalize", self.normalize, ("batch", "buffer"))


@dataclass(frozen=True)
class Frames:
    """Stores each observation frame once, and rebuilds the stacks when transitions are sampled.

    Args:
        stack: The number of frames in a stack. Sampled observations are [B, stack, ...], oldest first.
        stacked: If true, observations are written as [stack, ...] and come back exactly as they went in. If false,
            they are written as single frames.
        padding: With `stacked=False`, an episode's first stacks "repeat" its first frame, or are filled with "zero".
        leaves: The keys of obs that hold frames. By default all do.
        spare: Each episode needs `stack` more frames than it has steps. By default their storage grows and shrinks with
            that need, so every transition is kept. A number fixes the extra room, as a share of the capacity, and the
            oldest transitions are then evicted early when it runs out.

    Raises:
        ValueError, TypeError: An argument is out of its range, or of another type.
    """

    stack: int
    _: KW_ONLY
    stacked: bool = True
    padding: Literal["repeat", "zero"] = "repeat"
    leaves: Sequence[Name] | None = None
    spare: float | None = None

    def __post_init__(self) -> None:
        spare = None if self.spare is None else real_number("spare", self.spare, 0)
        _settle(self, stack=whole_number("stack", self.stack, 1), spare=spare)
        _one_of("stacked", self.stacked, (True, False))
        _one_of("padding", self.padding, ("repeat", "zero"))
        if self.leaves is not None:
            leaves = (self.leaves,) if isinstance(self.leaves, str) else tuple(self.leaves)
            if not [as_path("Frames.leaves", name) for name in leaves]:
                raise ValueError("Frames.leaves is empty; leave it out to cover every leaf of obs")
            _settle(self, leaves=leaves)


@dataclass(frozen=True, kw_only=True)
class Field:
    """Says how a field, and every leaf below it, is stored.

    Args:
        dtype: Values are converted to this dtype when they are written, and are sampled in it.
        store: Values are stored in this narrower dtype, and are sampled in the field's own.
        quantize: Values from `(low, high)` are stored as one of 256 levels, and are sampled in the field's own dtype.
        batch_dim: Where the env axis sits in a write and the batch axis in a sample, as 1 does in an LSTM's state.

    Raises:
        ValueError, TypeError: Both `store` and `quantize` are given, `low` is not below `high`, or a type is wrong.

    >>> fields = {"values": Field(quantize=(-10, 10)), "state": Field(batch_dim=1)}
    """

    dtype: torch.dtype | None = None
    store: torch.dtype | None = None
    quantize: tuple[float, float] | None = None
    batch_dim: int = 0

    def __post_init__(self) -> None:
        for name, dtype in (("dtype", self.dtype), ("store", self.store)):
            if not isinstance(dtype, torch.dtype | None):
                raise TypeError(f"Field.{name} must be a torch dtype, got {dtype!r}")
        _settle(self, batch_dim=whole_number("batch_dim", self.batch_dim, 0))
        if self.quantize is None:
            return
        if self.store is not None:
            raise ValueError("Field takes store or quantize, not both")
        if not isinstance(self.quantize, tuple | list) or len(self.quantize) != 2:
            raise TypeError(f"quantize must be (low, high), got {self.quantize!r}")
        low, high = (real_number("quantize", bound) for bound in self.quantize)
        if low >= high:
            raise ValueError(f"quantize needs low < high, got {self.quantize!r}")
        _settle(self, quantize=(low, high))
