"""Fills a buffer from a Gymnasium env or vector env: `env = Record(env, buffer)`."""

from __future__ import annotations

from functools import partial
from typing import Any, overload

try:
    import gymnasium
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.gymnasium needs Gymnasium. In a checkout of gpureplay, run: pip install ".[gymnasium]"'
    ) from error

from .._feed.writer import FeedWriter
from . import _envs
from ._finals import FinalObsCheck
from ._recorder import Destination, Recorder

__all__ = ["Record"]


@overload
def Record(env: gymnasium.Env[Any, Any], buffer: Destination) -> gymnasium.Env[Any, Any]: ...
@overload
def Record(env: VectorEnv, buffer: Destination) -> VectorEnv: ...
def Record(env: gymnasium.Env[Any, Any] | VectorEnv, buffer: Destination) -> gymnasium.Env[Any, Any] | VectorEnv:
    """Wrap `env` so that each real transition is added to `buffer`, under its `Keys` names and "action".

    In every autoreset mode, `next_obs` is the observation that the action led to, and a step that only resets an env
    is left out. A `reset` that cuts an episode short calls `end_episodes`. Tensors stay on their device, and a step
    synchronizes only in SAME_STEP mode, when `info` has no dense final observation.

    Args:
        env: A single env or a vector env. Isaac Lab's envs count as vector envs.
        buffer: A buffer or a `FeedWriter` whose `num_envs` is that of the vector env, or None for a single env.

    Returns:
        A wrapper of the same kind as `env`. Its `step` raises `ResetNeeded` before the first `reset`, and after a call
        that raised. It raises `ValueError`, and stores no row, for a value that its space's dtype cannot hold, or a
        final observation in `info` that does not go with the declared autoreset mode, or that a wrapper has
        left unchanged.

    Raises:
        ValueError: `num_envs` differs, a vector env does not declare its autoreset mode, or a wrapper changes the
            observations of a SAME_STEP env but not its final ones.
        TypeError: An argument is of another type, or a space does not hold arrays of a fixed shape.

    >>> from gpureplay import ReplayBuffer
    >>> buffer = ReplayBuffer(1000, num_envs=2)
    >>> envs = Record(gymnasium.make_vec("CartPole-v1", 2), buffer)
    >>> _ = envs.reset(seed=0), envs.step(envs.action_space.sample())
    >>> len(buffer)
    2
    """
    if not isinstance(buffer, Destination):
        raise TypeError(
            f"buffer must be a gpureplay.ReplayBuffer or SequenceBuffer, or a Feed's writer, got {type(buffer)}"
        )
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, got {type(env)}")
    num_envs = _envs.num_envs_of(env)
    if buffer.num_envs != num_envs:
        if num_envs is None and buffer.num_envs == _envs.attribute(env, "num_envs"):
            raise ValueError(
                f"{env.unwrapped} has num_envs={buffer.num_envs}, but is not a vector env: wrap it in its library's "
                "first, such as ManiSkillVectorEnv. If it returns no env axis, make the buffer with num_envs=None"
            )
        kind = "a single env" if num_envs is None else f"a vector env of {num_envs}"
        if isinstance(buffer, FeedWriter):
            wanted = "env=i" if num_envs is None else f"env=range(i, i + {num_envs})"
            raise ValueError(f"{kind} needs a writer made with {wanted}, got one with num_envs={buffer.num_envs}")
        raise ValueError(f"{kind} needs a buffer made with num_envs={num_envs}, got num_envs={buffer.num_envs}")
    if isinstance(env, VectorEnv):
        return _RecordVector(env, buffer)
    return _RecordSingle(env, buffer) if num_envs is None else _RecordBatched(env, buffer)


class _RecordSingle(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A step after an episode's end is left out: it is the reset of `wrappers.Autoreset`, or undefined."""

    def __init__(self, env: gymnasium.Env[Any, Any], buffer: Destination) -> None:
        super().__init__(env)
        self._recorder = Recorder(buffer, env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        return self._recorder.reset(partial(self.env.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._recorder.step(self.env.step, action)


class _RecordVector(VectorWrapper):
    _finals: FinalObsCheck | None = None

    def __init__(self, env: VectorEnv, buffer: Destination) -> None:
        super().__init__(env)
        base = env.unwrapped
        if getattr(base, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError("Record needs every env in every step: make the env without batch_size")
        if same_step := _resets_in_the_same_step(env):
            self._finals = FinalObsCheck(env)
        self._recorder = Recorder(
            buffer,
            env.single_observation_space,
            env.single_action_space,
            same_step=same_step,
            # Such workers still spend a step on their autoreset after an explicit reset.
            reset_keeps_filler=isinstance(base, AsyncVectorEnv) and not base.shared_memory,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        mask = _envs.reset_mask(self, options)  # first, since the env may remove it
        reset = partial(self.env.reset, seed=seed, options=options)
        return self._recorder.reset(reset, mask, obeyed=_envs.obeys_reset_mask(self))

    def step(self, actions: Any) -> Any:
        inner = self.env if self._finals is None or self._finals.is_settled else self._finals
        return self._recorder.step(inner.step, actions)


class _RecordBatched(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For a `gymnasium.Env` that steps many envs. Its values give the nesting: its spaces often leave parts out."""

    def __init__(self, env: gymnasium.Env[Any, Any], buffer: Destination) -> None:
        super().__init__(env)
        self._recorder = Recorder(buffer, None, None, same_step=_resets_in_the_same_step(env))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None, env_ids: Any = None) -> Any:
        chosen = {} if env_ids is None else {"env_ids": env_ids}
        reset = partial(self.env.reset, seed=seed, options=options, **chosen)
        return self._recorder.reset(reset, _envs.reset_mask(self, options, env_ids), obeyed=False)

    def step(self, action: Any) -> Any:
        return self._recorder.step(self.env.step, action)

    def __getattr__(self, name: str) -> Any:
        if name in ("is_vector_env", "num_envs", "single_observation_space", "single_action_space"):
            return self.env.get_wrapper_attr(name)
        raise AttributeError(f"Record has no attribute {name!r}: use env.unwrapped, or env.get_wrapper_attr")


def _resets_in_the_same_step(env: Any) -> bool:
    same_step = _envs.autoreset_mode(env) is AutoresetMode.SAME_STEP
    if same_step:
        _envs.refuse_unchanged_final_obs(env)
    return same_step
