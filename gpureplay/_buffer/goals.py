"""The calls that look up a row's episode."""

from typing import Any, Literal

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Scalar

from .._inputs.arguments import scalar
from .._inputs.ids import shaped_ids
from .._read_options import STRATEGIES, check_strategy
from .core import Core


class Goals(Core):
    """An episode is an env's run of rows between two endings: a flag, or any other break of the stream."""

    @between_graphs
    def episode_bounds(self, ids: Any) -> tuple[Tensor, Tensor, Tensor]:
        """`first, last, ended`: the ids of the oldest and newest live rows of each row's episode, and if it is over.

        They are shaped like `ids`, and are -1, -1 and false for an id that is not a live row's.
        """
        ids, axes = shaped_ids("ids", ids, self._device)
        first, last = (torch.empty(axes, dtype=torch.int64, device=self._device) for _ in range(2))
        ended = torch.empty(axes, dtype=torch.bool, device=self._device)
        with self._lock, self._alone():
            if self._ring is None or not ids.numel():
                return first.fill_(-1), last.fill_(-1), ended.zero_()
            self._ring.enter()
            self._look_up_episodes(self._ring)
            self._ring.episode_bounds(ids, first, last, ended)
        return first, last, ended

    @between_graphs
    def goal_ids(
        self,
        ids: Any,
        strategy: Literal["future", "final", "episode", "geometric"] = "future",
        *,
        gamma: float | Tensor | None = None,
    ) -> Tensor:
        """A random live row of each row's episode, shaped like `ids`; -1 for an id that is not a live row's.

        "future" is uniform from the row itself to the episode's last, "final" is that last, and "episode" is uniform
        over all. "geometric" is `k >= 0` rows on with probability `(1 - gamma) * gamma**k`, at most to the last.
        """
        check_strategy(strategy, gamma)
        return self._choose_goals(
            *shaped_ids("ids", ids, self._device), strategy, self._goal_rate(gamma), 1.0, advance=1
        )

    def _goal_rate(self, gamma: Any) -> Scalar:
        return 0.0 if gamma is None else scalar("gamma", gamma, 1, self._device)

    def _choose_goals(
        self, ids: Tensor, axes: tuple[int, ...], strategy: str, gamma: Scalar, share: float, advance: int
    ) -> Tensor:
        goals = torch.empty(axes, dtype=torch.int64, device=self._device)
        with self._lock, self._reading():
            if self._ring is None or not ids.numel():
                return goals.fill_(-1)
            self._ring.enter()
            if advance:  # Hindsight has done this before its draw.
                self._look_up_episodes(self._ring)
            self._ring.choose_goals(ids, goals, STRATEGIES[strategy], gamma, share, advance)
        return goals
