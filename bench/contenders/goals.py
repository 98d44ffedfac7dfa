"""Offline goal-conditioned RL, as in OGBench: each row comes with two later observations of its episode.

The critic's goal is a geometric number of steps on, and the actor's is uniform up to the episode's end.
"""

import functools
import operator
from collections.abc import Callable, Iterator

import numpy as np
import torch

from bench.contenders.base import Batch, Contender, to_numpy
from bench.contenders.ours import Ours, OursOnCupy
from bench.data import Fields
from bench.workloads import FRESH, GAMMA


class TwoSets(Ours):
    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        buffer, draw = self.buffer, self._sampler(batch_size, variant, {})
        value = actor = None
        if variant != FRESH:
            value, actor = (buffer.get(draw().ids, fields="obs") for _ in range(2))

        def sample() -> Batch:
            batch = draw()
            value_ids, actor_ids = buffer.goal_ids(batch.ids, "geometric", gamma=GAMMA), buffer.goal_ids(batch.ids)
            batch["value_goal"] = buffer.get(value_ids, fields="obs", out=value)["obs"]
            batch["actor_goal"] = buffer.get(actor_ids, fields="obs", out=actor)["obs"]
            return batch

        return sample


class TwoSetsOnCupy(TwoSets, OursOnCupy):
    pass


class InNumpy(Contender):
    """It searches a sorted list of the episodes' last rows once a batch, and indexes its arrays, as OGBench does."""

    select = staticmethod(operator.getitem)

    def fill(self, chunks: Iterator[Fields]) -> None:
        held = [to_numpy(rows) for rows in self.held(chunks)]
        self.arrays = {name: np.concatenate([rows[name] for rows in held]) for name in held[0]}
        self.last_rows = np.union1d(np.flatnonzero(self.arrays["terminated"] | self.arrays["truncated"]), self.rows - 1)
        self.notes.append("holds a fixed data set on the host, and is given its episodes' ends ready-made")

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        random, obs, select = np.random.default_rng(0), self.arrays["obs"], self.select

        def sample() -> Batch:
            ids = random.integers(self.rows, size=batch_size)
            batch = {name: select(array, ids) for name, array in self.arrays.items()}
            last = self.last_rows[self.last_rows.searchsorted(ids)]
            batch["value_goal"] = select(obs, np.minimum(ids + random.geometric(1 - GAMMA, batch_size) - 1, last))
            batch["actor_goal"] = select(obs, ids + (random.random(batch_size) * (last - ids + 1)).astype(np.int64))
            tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
            return tensors if self.device.type == "cpu" else {name: x.to(self.device) for name, x in tensors.items()}

        return sample

    def nbytes(self) -> int:
        return self.last_rows.nbytes + sum(array.nbytes for array in self.arrays.values())


class Taking(InNumpy):
    """`take` copies rows much more quickly than indexing does."""

    select = staticmethod(functools.partial(np.ndarray.take, axis=0))
