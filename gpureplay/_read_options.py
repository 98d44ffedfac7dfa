"""The option objects that configure a read. Each checks itself when it is made."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gpureplay_kernels.images import MOST_SHIFT
from gpureplay_kernels.layout import EPISODE, FINAL, FUTURE, GEOMETRIC

from ._inputs.arguments import real_number, whole_number
from ._options import Name, as_path

STRATEGIES = {"future": FUTURE, "final": FINAL, "episode": EPISODE, "geometric": GEOMETRIC}


@dataclass(frozen=True, kw_only=True)
class Image:
    """Prepares an image for the network as it is sampled: a random shift, and then `scale * x + offset` as `dtype`.

    Args:
        shift: Each image is moved by up to this many pixels each way, with its edges repeated, as in DrQ. It must be
            less than the height and the width.
        dtype: float16, bfloat16 or float32. None keeps the leaf's own.
        scale, offset: They are applied after the shift, and need a floating-point result.
        channels_last: The leaf is [..., H, W, C], and not [..., H, W]. It keeps its shape either way. A shift of a
            leaf whose last axis is shorter than its third from last needs this, as true or false.
        shared: The leaves that set this get one shift for each transition, or for all the steps of a window.

    Raises:
        ValueError, TypeError: An argument is out of its range, or of another type.

    >>> pixels = Image(shift=4, dtype=torch.float32, scale=1 / 255, offset=-0.5)
    """

    shift: int = 0
    dtype: torch.dtype | None = None
    scale: float = 1.0
    offset: float = 0.0
    channels_last: bool | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype | None):
            raise TypeError(f"Image.dtype must be a torch dtype, got {self.dtype!r}")
        if self.dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"Image.dtype must be float16, bfloat16, float32 or None, got {self.dtype}")
        for name in ("channels_last", "shared"):
            if getattr(self, name) not in (True, False, getattr(Image, name)):
                raise ValueError(f"Image.{name} must be True or False, got {getattr(self, name)!r}")
        object.__setattr__(self, "shift", whole_number("Image.shift", self.shift, 0, MOST_SHIFT))
        object.__setattr__(self, "scale", real_number("Image.scale", self.scale))
        object.__setattr__(self, "offset", real_number("Image.offset", self.offset))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to 0.2.0 there was no format, and the default of `channels_last` was false."""
        vars(self).update(state)
        if vars(self).pop("format", None) is None:
            vars(self).update(channels_last=self.channels_last or None)


def check_strategy(strategy: Any, gamma: Any) -> None:
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {tuple(STRATEGIES)}, got {strategy!r}")
    if strategy == "geometric" and gamma is None:
        raise ValueError("strategy='geometric' needs gamma, the chance of going one more row on")
    if strategy != "geometric" and gamma is not None:
        raise ValueError(f"gamma goes with strategy='geometric', and would do nothing with {strategy!r}")


@dataclass(frozen=True)
class Hindsight:
    """Relabels sampled transitions with a goal that their episode reached, as in hindsight experience replay.

    Args:
        reward: A function of `(next_obs[achieved], goal)`, both [B, ...], that returns the new rewards, [B].
        share: The probability that a transition is relabelled.
        strategy, gamma: How the transition that gives the goal is chosen, as for the buffer's `goal_ids`.
        achieved: The key of next_obs that holds the goal which a transition reached.
        desired: The key of obs and next_obs that the new goal replaces.
        terminated: A function like `reward` that returns the new `terminated` flags. By default the flags stay.

    Raises:
        ValueError, TypeError: An argument is bad, or `gamma` is given without "geometric" or missing with it.

    >>> hindsight = Hindsight(lambda achieved, goal: -((achieved - goal).norm(dim=-1) > 0.05).float())
    """

    reward: Callable[[Any, Any], Any]
    _: KW_ONLY
    share: float = 0.8
    strategy: Literal["future", "final", "episode", "geometric"] = "future"
    gamma: float | Tensor | None = None
    achieved: Name = "achieved_goal"
    desired: Name = "desired_goal"
    terminated: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, function in (("reward", self.reward), ("terminated", self.terminated)):
            if not (callable(function) or (function is None and name == "terminated")):
                raise TypeError(f"Hindsight.{name} must be a function of (achieved, goal), got {function!r}")
        check_strategy(self.strategy, self.gamma)
        if as_path("Hindsight.achieved", self.achieved) == as_path("Hindsight.desired", self.desired):
            raise ValueError(f"Hindsight.achieved and Hindsight.desired both name {self.achieved!r}")
        vars(self).update(share=real_number("Hindsight.share", self.share, 0, 1))
        if not isinstance(self.gamma, Tensor | None):
            vars(self).update(gamma=real_number("Hindsight.gamma", self.gamma, 0, 1))
