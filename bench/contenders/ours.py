"""gpureplay, through its public API."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

import gpureplay
from bench.contenders.base import Absent, Batch, Contender, first_row, to_numpy
from bench.contenders.ring import STACKS
from bench.data import Fields
from bench.workloads import ALPHA, BETA, FRESH, GAMMA, OFFSET, SCALE, SHIFT, Setup, Workload
from gpureplay_kernels.backends import OBSTACLES, choose


class Ours(Contender):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.has_env_axis = workload.envs > 1
        options = {
            "num_envs": workload.envs if self.has_env_axis else None,
            "device": setup.device,
            "backend": setup.backend,
            "priority": gpureplay.Prioritized(ALPHA) if workload.prioritized else None,
            "frames": gpureplay.Frames(workload.stack) if workload.stack else None,
            "offload": STACKS if workload.offload else None,
            "seed": 0,
        }
        if workload.window:
            self.buffer = gpureplay.SequenceBuffer(self.rows, workload.window, boundary="inside", **options)
        else:
            self.buffer = gpureplay.ReplayBuffer(self.rows, **options)

    def fill(self, chunks: Iterator[Fields]) -> None:
        for chunk in chunks:
            if self.workload.stack:  # Frames of several channels are stacked along them.
                chunk.update({name: chunk[name].flatten(2, -3) for name in STACKS})
            self.buffer.extend(chunk if self.has_env_axis else {k: v[:, 0] for k, v in chunk.items()})
        self.rows = len(self.buffer)

    def stage(self, step: Fields) -> Any:
        staged = to_numpy(step) if self.numpy_inputs else step
        return staged if self.has_env_axis else first_row(staged)

    def adder(self, variant: str) -> Callable[[Any], object]:
        return self.buffer.add

    def sampler(self, batch_size: int, variant: str) -> Callable[[], Batch]:
        n_step = self.workload.n_step
        options: dict[str, Any] = {"beta": BETA} if self.workload.prioritized else {}
        if n_step > 1:
            options |= {"n_step": n_step, "gamma": GAMMA}
        return self._sampler(batch_size, variant, options)

    def image_sampler(self, batch_size: int, variant: str, dtype: torch.dtype) -> Callable[[], Batch]:
        image = gpureplay.Image(shift=SHIFT, dtype=dtype, scale=SCALE, offset=OFFSET)
        return self._sampler(batch_size, variant, {"images": dict.fromkeys(STACKS, image)})

    def _sampler(self, batch_size: int, variant: str, options: dict[str, Any]) -> Callable[[], Batch]:
        sample = self.buffer.sample
        if variant != FRESH:
            options["out"] = sample(batch_size, **options)
        return lambda: sample(batch_size, **options)

    def updater(self, priorities: torch.Tensor) -> Callable[[Any], object]:
        return lambda batch: self.buffer.update_priorities(batch.ids, priorities)

    def extra(self, batch: Batch, name: str) -> torch.Tensor:
        return getattr(batch, name)

    def nbytes(self) -> int:
        return self.buffer.nbytes


class OursOnCupy(Ours):
    def __init__(self, workload: Workload, setup: Setup) -> None:
        if obstacle := OBSTACLES["cupy"](setup.device):
            raise Absent(obstacle)
        if choose(setup.device, setup.backend).backend != "triton":
            raise Absent("it is only compared with the Triton backend")
        super().__init__(workload, replace(setup, backend="cupy"))
