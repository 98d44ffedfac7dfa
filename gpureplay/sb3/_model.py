"""Finds the model that uses a buffer. Stable-Baselines3 passes a custom buffer neither itself nor its horizon."""

import math
import sys
from collections.abc import Container
from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

Horizon = tuple[int, float | None]  # (n_steps, gamma)


def calling_model(methods: Container[str], skipped: int, depth: int) -> Any:
    """The nearest model that is in one of these methods, or None.

    Args:
        skipped: The number of our own calls on top of the stack. Frames are made on demand, so these cost nothing.
        depth: The number of calls to look at below them.
    """
    try:
        frame: FrameType | None = sys._getframe(skipped + 1)  # noqa: SLF001
    except ValueError:  # The caller is not Python code.
        return None
    while frame is not None and depth:
        code = frame.f_code
        if code.co_name in methods and code.co_argcount:
            receiver = frame.f_locals.get(code.co_varnames[0])
            if isinstance(receiver, OffPolicyAlgorithm):
                return receiver
        frame, depth = frame.f_back, depth - 1
    return None


def is_loading(model: Any) -> bool:
    """Whether `load` is setting this model up. It must open whatever the settings, if only to predict."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None and frame.f_code is not OffPolicyAlgorithm.load.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("model") is model


def is_restart(depth: int) -> bool:
    """Whether the function `depth` calls above the caller is SB3's own set-up for `learn`."""
    setup = getattr(OffPolicyAlgorithm, "_setup_learn", None)
    return sys._getframe(depth + 1).f_code is getattr(setup, "__code__", None)  # noqa: SLF001


def last_reset(model: Any) -> Any:
    """An object that an off-policy model replaces whenever `learn` resets its envs, and at no other time."""
    return getattr(model, "_last_episode_starts", None)


def steps_asked_by(model: Any) -> int:
    """1 is the model's default, so it gives way to `replay_buffer_kwargs`."""
    return int(model.n_steps if model.n_steps != 1 else model.replay_buffer_kwargs.get("n_steps") or 1)


def agree(model: Any, held: Horizon, taken: Horizon) -> tuple[Horizon, Horizon]:
    """The buffer's new horizon, and the part of it that is the model's.

    Args:
        held: The buffer's horizon.
        taken: The second result of the last call. A value of `held` that differs from it was set on the buffer.

    Raises:
        ValueError: A value that was set on the buffer is not the model's.
    """
    (n_steps, gamma), asked = held, steps_asked_by(model)
    if n_steps == taken[0]:
        n_steps = asked
    elif asked not in (1, n_steps):
        raise mismatch("n_steps", n_steps, asked)
    if gamma is not None and gamma != taken[1] and not math.isclose(gamma, model.gamma, rel_tol=1e-7):
        raise mismatch("gamma", gamma, model.gamma)
    if n_steps > 1 or gamma is not None:  # Otherwise samples have no discounts, and the model applies its own.
        gamma = model.gamma
    return (n_steps, gamma), (asked, gamma)


def mismatch(name: str, own: Any, models: Any) -> ValueError:
    return ValueError(
        f"the buffer has {name}={own} and the model has {name}={models}. Give {name} to the model alone, and leave it "
        f"out of replay_buffer_kwargs. For a buffer that exists, set model.replay_buffer.{name} = {models}, or "
        f"model.{name} = {own}"
    )
