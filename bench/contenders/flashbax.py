"""Flashbax, with every call jitted and the state donated. Batches reach torch without a copy."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of a shared GPU.

import flashbax
import jax
import numpy as np
import torch

from bench import machine
from bench.contenders.base import Absent, Batch, Contender, first_row, to_numpy
from bench.data import Fields
from bench.workloads import ALPHA, BETA, Setup, Workload


class Flashbax(Contender):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.platform = "gpu" if self.device.type == "cuda" else "cpu"
        if jax.default_backend() != self.platform:
            raise Absent(f"JAX runs on the {jax.default_backend()} here; see JAX_PLATFORMS")
        if self.platform == "cpu" and machine.cores() > torch.get_num_threads():
            self.notes.append("may use every core")
        if workload.window:
            self.notes.append("lets windows cross episodes")
        if workload.prioritized:
            self.notes.append("lets stale ids through")
        if workload.stack:
            self.store_whole_stacks()
        self.buffer = self._functions(batch_size=1)
        self.add = jax.jit(self.buffer.add, donate_argnums=0)
        self.key = jax.random.PRNGKey(0)
        self.state: Any = None

    def _functions(self, batch_size: int) -> Any:
        """A Flashbax buffer is functions of a state, with the batch size built in."""
        workload = self.workload
        if workload.window:
            return flashbax.make_trajectory_buffer(
                workload.envs, batch_size, workload.window, 1, workload.window, None, workload.steps
            )
        if workload.prioritized:
            return flashbax.make_prioritised_item_buffer(
                self.rows, 1, batch_size, add_batches=True, priority_exponent=ALPHA, device=self.platform
            )
        return flashbax.make_item_buffer(self.rows, 1, batch_size, add_batches=True)

    def fill(self, chunks: Iterator[Fields]) -> None:
        if self.workload.window:
            chunks = ({name: value.transpose(0, 1) for name, value in chunk.items()} for chunk in chunks)
        else:
            chunks = self.held(chunks)
        for rows in map(jax.device_put, map(to_numpy, chunks)):
            if self.state is None:
                self.state = self.buffer.init(first_row(first_row(rows) if self.workload.window else rows))
            self.state = jax.block_until_ready(self.add(self.state, rows))

    def stage(self, step: Fields) -> Any:
        return to_numpy(step) if self.workload.host_inputs else jax.device_put(to_numpy(step))

    def adder(self, variant: str) -> Callable[[Any], object]:
        def add(step: Any) -> None:
            self.state = self.add(self.state, step)

        return add

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        functions = self._functions(batch_size)

        @jax.jit
        def draw(state: Any, key: Any) -> Any:
            key, used = jax.random.split(key)
            drawn = functions.sample(state, used)
            if not self.workload.prioritized:
                return key, drawn.experience, None
            weights = (drawn.probabilities / drawn.probabilities.min()) ** -BETA
            return key, drawn.experience | {"weights": weights}, drawn.indices

        to_torch = torch.from_dlpack if self.platform == "gpu" else _through_numpy
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

        def sample() -> Batch:
            self.key, arrays, indices = draw(self.state, self.key)
            return {name: to_torch(array) for name, array in arrays.items()} | {"indices": indices}

        return sample

    def updater(self, priorities: torch.Tensor) -> Callable[[Batch], object]:
        set_priorities = jax.jit(self.buffer.set_priorities, donate_argnums=0)
        native = jax.device_put(priorities.cpu().numpy())

        def update(batch: Batch) -> None:
            self.state = set_priorities(self.state, batch["indices"], native)

        return update

    def wait(self) -> None:
        jax.block_until_ready(self.state)
        super().wait()

    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))


def _through_numpy(array: jax.Array) -> torch.Tensor:
    """Cheaper than DLPack on a CPU."""
    return torch.from_numpy(np.asarray(array))
