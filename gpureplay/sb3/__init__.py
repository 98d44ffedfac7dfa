"""A replay buffer for Stable-Baselines3: `SAC(..., replay_buffer_class=gpureplay.sb3.ReplayBuffer)`."""

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.sb3 needs Stable-Baselines3. In a checkout of gpureplay, run: pip install ".[sb3]"'
    ) from error

from ._her import HerReplayBuffer
from ._replay import ReplayBuffer, _Dones

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

# Pickles and saved models name these classes, by this module.
HerReplayBuffer.__module__ = ReplayBuffer.__module__ = _Dones.__module__ = __name__
