"""Fills a buffer from a Gymnasium env or vector env: `env = Record(env, buffer)`."""

from functools import partial
from typing import Any, overload

try:
    import gymnasium
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.gymnasium needs Gymnasium. In a checkout of gpureplay, run: pip install ".[gymnasium]"'
    ) from error

from .._replay import ReplayBuffer
from .._sequence import SequenceBuffer
from ._recorder import Recorder

__all__ = ["Record"]


@overload
def Record(env: gymnasium.Env[Any, Any], buffer: ReplayBuffer | SequenceBuffer) -> gymnasium.Env[Any, Any]: ...
@overload
def Record(env: VectorEnv, buffer: ReplayBuffer | SequenceBuffer) -> VectorEnv: ...
def Record(env: Any, buffer: ReplayBuffer | SequenceBuffer) -> Any:
    """Wrap `env` so that each real transition is added to `buffer`, under its `Keys` names and "action".

    In every autoreset mode, `next_obs` is the observation that the action led to, and a step that only
    resets an env is left out. A `reset` that cuts an episode short calls `end_episodes`. The buffer needs
    the `num_envs` of a vector env, or None for a single env.

    >>> buffer = ReplayBuffer(1000, num_envs=2)
    >>> envs = Record(gymnasium.make_vec("CartPole-v1", 2), buffer)
    >>> _ = envs.reset(seed=0), envs.step(envs.action_space.sample())
    >>> len(buffer)
    2
    """
    if not isinstance(buffer, ReplayBuffer | SequenceBuffer):
        raise TypeError(f"buffer must be a gpureplay.ReplayBuffer or SequenceBuffer, got {type(buffer)}")
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, got {type(env)}")
    num_envs = env.num_envs if isinstance(env, VectorEnv) else None
    if buffer.num_envs != num_envs:
        kind = "a single env" if num_envs is None else f"a vector env of {num_envs}"
        raise ValueError(f"{kind} needs a buffer made with num_envs={num_envs}, got num_envs={buffer.num_envs}")
    return _RecordVector(env, buffer) if isinstance(env, VectorEnv) else _RecordSingle(env, buffer)


class _RecordSingle(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A step after an episode's end is left out: it is the reset of `wrappers.Autoreset`, or undefined."""

    def __init__(self, env: gymnasium.Env[Any, Any], buffer: ReplayBuffer | SequenceBuffer) -> None:
        super().__init__(env)
        self._recorder = Recorder(buffer, env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        return self._recorder.reset(partial(self.env.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._recorder.step(self.env.step, action)


class _RecordVector(VectorWrapper):
    def __init__(self, env: VectorEnv, buffer: ReplayBuffer | SequenceBuffer) -> None:
        super().__init__(env)
        base = env.unwrapped
        if getattr(base, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError("Record needs every env in every step: make the env without batch_size")
        self._recorder = Recorder(
            buffer,
            env.single_observation_space,
            env.single_action_space,
            same_step=_autoreset_mode(env) is AutoresetMode.SAME_STEP,
            # Such workers still spend a step on their autoreset after an explicit reset.
            reset_keeps_filler=isinstance(base, AsyncVectorEnv) and not base.shared_memory,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        mask = (options or {}).get("reset_mask")  # the env may remove it
        return self._recorder.reset(partial(self.env.reset, seed=seed, options=options), mask)

    def step(self, actions: Any) -> Any:
        return self._recorder.step(self.env.step, actions)


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # ALE writes its mode into the base class's metadata, which it shares with every env that has none.
    shared = env.metadata is VectorEnv.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", None) if shared else env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{env.unwrapped} does not say when it resets: "
            "set env.metadata = {'autoreset_mode': gymnasium.vector.AutoresetMode.NEXT_STEP}, SAME_STEP or DISABLED"
        )
    return AutoresetMode(mode)
