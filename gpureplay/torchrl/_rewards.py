"""Finds the rewards of n-step rows. The buffer sums those of plain float32, and this module any others."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor

from .._adapting import covered_ids, discounted_sum
from .._batch import Batch
from .._options import Keys, Path
from .._replay import ReplayBuffer
from .._schema.leaf import Leaf
from .._schema.settings import Settings
from .._schema.unsettled import line, require_known_sums
from ._data import entry, expanded

STEPS = "steps_to_next_obs"
_WHERE = "Pass it to the constructor. The rows of an existing buffer move with new.load_state_dict(old.state_dict())"


def other_rewards(settings: Settings, leaves: Sequence[Leaf]) -> list[Path]:
    """The entries of "next" that are named as TorchRL names rewards, or as the role's is, and have no role yet."""
    role = settings.role("reward")
    paths = [leaf.path for leaf in leaves if not settings.has_role(leaf.path)]
    ahead = paths if role and role[0] != "next" else [path for path in paths if path[0] == "next"]
    return [path for path in ahead if role and ("reward" in path or path[-1] == role[-1])]


class Rewards(NamedTuple):
    unsummed: list[Path]  # The buffer does not sum these.
    in_groups: list[Path]  # These get their group's steps beside them, since the shapes of groups differ.

    @classmethod
    def of(cls, settings: Settings, leaves: Sequence[Leaf], given: Keys) -> "Rewards":
        """Refuses the entries whose part in an n-step row is in doubt. `given` are the user's own keys."""
        paths, unsummed = {leaf.path for leaf in leaves}, other_rewards(settings, leaves)
        has_next = any(path[0] == "next" for path in paths)
        if has_next and not any(fnmatchcase("next", pattern) for pattern in given.last):
            raise ValueError(
                "Keys.last leaves out 'next', so n-step rows would take it from their first step: pass "
                f"{line(given, last=[*given.last, 'next'])}"
            )
        if given.reward is None and given.sums is None and ("next", "reward") in paths:
            raise ValueError(
                f"Keys.reward is None, so n-step rows would hold one step's ('next', 'reward'). To sum it, pass "
                f"{line(given, reward=('next', 'reward'))}. To keep one step's, pass {line(given, sums=[])}"
            )
        # What stands both at the root and in "next" is an observation, as is the total that RewardSum writes.
        doubtful = [
            leaf.path
            for leaf in leaves
            if not (settings.has_role(leaf.path) or leaf.path in unsummed or leaf.path[-1] == "episode_reward")
            and (leaf.path[1:] if leaf.path[0] == "next" else ("next", *leaf.path)) not in paths
        ]
        require_known_sums(given, doubtful, _WHERE)
        summed = [leaf.path for leaf in leaves if settings.is_summed(leaf.path)]
        return cls(unsummed, [path for path in (*summed, *unsummed) if len(path) > 2])

    def complete(self, data: TensorDict, buffer: ReplayBuffer, batch: Batch, n_step: int, gamma: float) -> None:
        if self.unsummed:
            ids = covered_ids(buffer, batch, n_step)
            rows = buffer.get(ids.view(-1), fields=self.unsummed)
            for path in self.unsummed:
                rewards: Any = entry(rows, path)
                data.set(path, discounted_sum(rewards, ids, gamma))
        for path in self.in_groups:
            steps = steps_like(entry(batch, path), batch.steps)
            data.set((*path[:-1], STEPS), expanded(steps, data.get(path[:-1]).batch_size))


def steps_like(reward: Tensor | None, steps: Tensor) -> Tensor:
    """`steps` [B], repeated for a reward of several numbers a row: TorchRL's estimators view one as the other."""
    if reward is None or reward.shape[1:].numel() == 1:
        return steps
    return steps.view(-1, *[1] * (reward.ndim - 1)).expand(reward.shape).contiguous()
