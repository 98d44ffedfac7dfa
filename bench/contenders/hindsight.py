"""Hindsight replay: four rows in five get a goal that was achieved later in their episode, and its reward."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import gpureplay
from bench.contenders.base import Batch
from bench.contenders.ours import Ours, OursOnCupy
from bench.contenders.ring import STACKS, Ring
from bench.data import Fields

SHARE = 0.8
NEAR = 0.3  # A goal is reached within this distance.


def reward(achieved: Any, desired: Any) -> Any:
    """Sparse, as in the Fetch tasks. Every contender runs these very operations, on tensors or on arrays."""
    gap = achieved - desired
    return ((gap * gap).sum(-1) > NEAR**2) * -1.0


def with_goals(rows: Fields, size: int) -> dict[str, Any]:
    """Observations as a goal env gives them: their last values are the two goals."""
    names, sizes = ("observation", "achieved_goal", "desired_goal"), (rows["obs"].shape[-1] - 2 * size, size, size)
    return rows | {name: dict(zip(names, rows[name].split(sizes, -1), strict=True)) for name in STACKS}


class Relabelling(Ours):
    def fill(self, chunks: Iterator[Fields]) -> None:
        for rows in self.held(chunks):
            self.buffer.extend(with_goals(rows, self.workload.goal))

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        return self._sampler(batch_size, variant, {"hindsight": gpureplay.Hindsight(reward, share=SHARE)})


class RelabellingOnCupy(Relabelling, OursOnCupy):
    pass


class Plain(Ring):
    """Each row holds the position of its episode's last."""

    def fill(self, chunks: Iterator[Fields]) -> None:
        super().fill(chunks)
        self.notes.append("is given each row's episode end ready-made")
        ended = self.tables["terminated"] | self.tables["truncated"]
        positions = torch.arange(self.rows, device=self.device)
        self.state["last"] = positions.where(ended, self.rows - 1).flip(0).cummin(0).values.flip(0)

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        size, count = self.workload.goal, int(SHARE * batch_size)
        achieved = with_goals(self.tables, size)["next_obs"]["achieved_goal"]

        def sample() -> Batch:
            ids = torch.randint(self.rows, (batch_size,), device=self.device)
            batch, chosen = with_goals(self._read(ids), size), ids[:count]
            left = self.state["last"].index_select(0, chosen) - chosen + 1
            goals = achieved[chosen + (torch.rand(count, device=self.device) * left).long()]
            for name in STACKS:
                batch[name]["desired_goal"][:count] = goals
            batch["reward"][:count] = reward(batch["next_obs"]["achieved_goal"][:count], goals)
            return batch

        return sample
