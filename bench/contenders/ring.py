"""The ring that one would write in plain torch: `index_select`, and `cumsum` with `searchsorted`.

Nothing in it waits for the GPU, so every call can be captured in a CUDA graph.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bench.contenders.base import Batch, Contender, to_numpy
from bench.data import Fields
from bench.workloads import ALPHA, BETA, GAMMA, GRAPH, Setup, Workload

STACKS = ("obs", "next_obs")


class Ring(Contender):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.notes.append("checks no input, and assumes that it is full")
        self.tables: Fields = {}  # Each is [rows, ...].
        self.by_time: Fields = {}  # These view the tables as [steps, envs, ...].
        self.cursor = 0
        self.device_cursor = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.offsets = torch.arange(max(workload.stack, workload.window, workload.n_step), device=self.device)
        self.state: Fields = {}  # The draw needs these beside the fields.
        if workload.prioritized:
            self.notes.append("sums priorities in float32, and lets stale ids through")
            self.state["mass"] = torch.ones(self.rows, device=self.device)
            self.top_mass = torch.ones((), device=self.device)

    def _time_major(self, table: torch.Tensor) -> torch.Tensor:
        steps, envs = self.workload.steps, self.workload.envs
        if self.workload.window:  # Env-major storage keeps a window contiguous.
            return table.unflatten(0, (envs, steps)).transpose(0, 1)
        return table.unflatten(0, (steps, envs))

    def fill(self, chunks: Iterator[Fields]) -> None:
        start, frames, frame_count = 0, [], 0
        for chunk in chunks:
            count = len(chunk["reward"])
            if self.workload.stack:  # Each frame is stored once, and a row holds the position of its first.
                obs, next_obs = (chunk.pop(name)[:, 0] for name in STACKS)
                frames.append(torch.cat([obs[0], next_obs[:, -1]]))
                chunk["frame"] = frame_count + torch.arange(count, device=self.device)[:, None]
                frame_count += len(frames[-1])
            for name, value in chunk.items():
                if name not in self.tables:
                    self.tables[name] = value.new_empty(self.rows, *value.shape[2:])
                    self.by_time[name] = self._time_major(self.tables[name])
                self.by_time[name][start : start + count] = value
            start += count
        if frames:
            self.state["frames"] = torch.cat(frames)
        if self.workload.window:
            self._index_windows()
        if self.workload.n_step > 1:
            self.powers = GAMMA ** torch.arange(self.workload.n_step + 1, device=self.device)
            self.state["ended"] = self.tables["terminated"] | self.tables["truncated"]
            self.state["ended"][-1:].fill_(True)  # Nothing follows the newest row.

    def _index_windows(self) -> None:
        """Marks the rows at which a whole window ends."""
        ended = (self.tables["terminated"] | self.tables["truncated"]).view(self.workload.envs, -1)
        count = torch.arange(1, self.workload.steps + 1, device=self.device)
        since_end = count - (count * ended).cummax(1).values
        self.episode_steps = since_end[:, -1].clone()
        whole = torch.nn.functional.pad(since_end[:, :-1], (1, 0)) >= self.workload.window - 1
        self.state["whole"] = whole.flatten()
        self.state["cumulative"] = self.state["whole"].cumsum(0, dtype=torch.int32)
        self.false = torch.zeros((), dtype=torch.bool, device=self.device)

    def stage(self, step: Fields) -> Any:
        return to_numpy(step) if self.numpy_inputs else step

    def adder(self, variant: str) -> Callable[[Any], object]:
        def add(step: Any) -> None:
            if self.numpy_inputs:
                step = {name: torch.from_numpy(value) for name, value in step.items()}
            self._write(step, self.cursor)
            self.cursor = (self.cursor + 1) % self.workload.steps

        def add_in_graph(step: Fields) -> None:
            self._write(step, self.device_cursor)
            self.device_cursor.add_(1).remainder_(self.workload.steps)

        return add_in_graph if variant == GRAPH else add

    def _write(self, step: Fields, slot: int | torch.Tensor) -> None:
        for name, value in step.items():
            self.by_time[name][slot] = value
        if self.workload.prioritized:
            self._time_major(self.state["mass"])[slot] = self.top_mass
        if window := self.workload.window:
            whole = self._time_major(self.state["whole"])
            whole[slot] = self.episode_steps >= window - 1
            whole[(slot + window - 1) % self.workload.steps] = self.false  # Its first row is gone.
            self.episode_steps.add_(1).masked_fill_(step["terminated"] | step["truncated"], 0)
            torch.cumsum(self.state["whole"], 0, dtype=torch.int32, out=self.state["cumulative"])

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        if self.workload.window:
            return lambda: self._windows(batch_size)
        if not self.workload.prioritized:
            return lambda: self._read(torch.randint(self.rows, (batch_size,), device=self.device))
        segments = torch.arange(batch_size, device=self.device)

        def sample() -> Batch:
            cumulative = self.state["mass"].cumsum(0)
            points = (segments + torch.rand(batch_size, device=self.device)) * (cumulative[-1] / batch_size)
            ids = torch.searchsorted(cumulative, points).clamp_(max=self.rows - 1)
            mass = self.state["mass"].index_select(0, ids)
            return self._read(ids) | {"ids": ids, "weights": (mass / mass.min()) ** -BETA}

        return sample

    def _read(self, ids: torch.Tensor) -> Fields:
        batch = {name: table.index_select(0, ids) for name, table in self.tables.items()}
        if not self.workload.stack:
            return batch
        first, covered = batch.pop("frame"), 1
        if (n_step := self.workload.n_step) > 1:
            rows = (ids[:, None] + self.offsets[:n_step]).clamp_(max=self.rows - 1)
            ended = self.state["ended"][rows]
            inside = ended.cumsum(1) == ended
            covered = inside.sum(1)
            last = ids + covered - 1
            batch["reward"] = (self.tables["reward"][rows] * inside * self.powers[:n_step]).sum(1)
            batch |= {name: self.tables[name].index_select(0, last) for name in ("terminated", "truncated")}
            batch["discounts"] = self.powers[covered] * ~batch["terminated"]
        for name, start in zip(STACKS, (first, first + covered), strict=True):
            positions = start[:, None] + self.offsets[: self.workload.stack]
            batch[name] = select(self.state["frames"], positions)
        return batch

    def _windows(self, batch_size: int) -> Fields:
        cumulative, steps, window = self.state["cumulative"], self.workload.steps, self.workload.window
        ranks = torch.randint(2**62, (batch_size,), device=self.device) % cumulative[-1]
        last = torch.searchsorted(cumulative, ranks.int(), right=True)[:, None]
        slot = last % steps
        rows = last - slot + (slot + (1 - window) + self.offsets) % steps
        return {name: select(table, rows) for name, table in self.tables.items()}

    def updater(self, priorities: torch.Tensor) -> Callable[[Batch], object]:
        def update(batch: Batch) -> None:
            mass = (priorities.abs() + 1e-6) ** ALPHA
            self.state["mass"].index_copy_(0, batch["ids"], mass)
            torch.maximum(self.top_mass, mass.max(), out=self.top_mass)

        return update

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.tables | self.state).values())


def select(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])
