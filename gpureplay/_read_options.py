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
    """Makes a leaf ready for the network inside the gather: a random shift, then `scale * x + offset` as `dtype`.

    The leaf is [..., H, W], or [..., H, W, C] with `channels_last`, and keeps its shape. Each row is moved by up to
    `shift` pixels each way, with its edges repeated: DrQ's augmentation. Leaves with `shared=True` move together,
    and so do all the steps of their window.

    >>> pixels = Image(shift=4, dtype=torch.float32, scale=1 / 255, offset=-0.5)
    """

    shift: int = 0
    dtype: torch.dtype | None = None
    scale: float = 1.0
    offset: float = 0.0
    channels_last: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype | None):
            raise TypeError(f"Image.dtype must be a torch dtype, got {self.dtype!r}")
        if self.dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"Image.dtype must be float16, bfloat16, float32 or None, got {self.dtype}")
        for name in ("channels_last", "shared"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"Image.{name} must be True or False, got {getattr(self, name)!r}")
        object.__setattr__(self, "shift", whole_number("Image.shift", self.shift, 0, MOST_SHIFT))
        object.__setattr__(self, "scale", real_number("Image.scale", self.scale))
        object.__setattr__(self, "offset", real_number("Image.offset", self.offset))


def check_strategy(strategy: Any, gamma: Any) -> None:
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {tuple(STRATEGIES)}, got {strategy!r}")
    if strategy == "geometric" and gamma is None:
        raise ValueError("strategy='geometric' needs gamma, the chance of going one more row on")
    if strategy != "geometric" and gamma is not None:
        raise ValueError(f"gamma goes with strategy='geometric', and would do nothing with {strategy!r}")


@dataclass(frozen=True)
class Hindsight:
    """Relabels a `share` of the sampled rows with a goal that their episode really reached.

    The goal is `next_obs[achieved]` of a row that `goal_ids` picks by `strategy` and `gamma`. It replaces `desired` in
    obs and next_obs, and the reward becomes `reward(next_obs[achieved], goal)`, a function of whole batches. The flags
    stay, unless `terminated` is such a function too.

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
