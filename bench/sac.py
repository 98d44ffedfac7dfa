"""A whole step of examples/sac_gymnasium.py, fed by any contender. The env's own time is left out."""

from collections.abc import Callable

import numpy as np

from bench.contenders.base import Batch, Contender
from bench.data import Fields
from bench.timing import Call, Step, Stopwatch
from examples.sac_gymnasium import SAC, captured


class TrainingStep(Step):
    """Acts on a NumPy observation, which waits for the device, and then adds a row, samples and updates.

    As a graph, the sample of a buffer on the device is replayed with the update. A buffer on the host stays outside the
    graph, and its batch is copied in. The buffer's part is the host's time in the calls that are not replayed.
    """

    def __init__(self, contender: Contender, add: Call, sample: Callable[[], Batch], as_graph: bool) -> None:
        (obs_size,), device = contender.workload.obs, contender.device
        self.agent, self.obs = SAC(obs_size, contender.workload.action, device), np.zeros(obs_size, np.float32)
        self.add, self.sample, self.buffer_part = add, sample, Stopwatch()
        self.as_graph, self.graph_samples = as_graph, as_graph and not contender.on_host
        self.batch = self._next_batch()
        self.learn = captured(self._learn) if as_graph and device.type == "cuda" else self._learn

    def _next_batch(self) -> Fields:
        batch = self.sample()
        used = {name: batch[name] for name in ("obs", "action", "reward", "next_obs", "terminated")}
        return used | {name: used[name][:, 0] for name in ("reward", "terminated") if used[name].ndim > 1}

    def _learn(self) -> None:
        self.agent.update(self._next_batch() if self.graph_samples else self.batch)

    def __call__(self) -> None:
        self.agent.act(self.obs)
        with self.buffer_part:
            self.add()
            if not self.as_graph:
                self.batch = self._next_batch()
            elif not self.graph_samples:
                for name, leaf in self._next_batch().items():
                    self.batch[name].copy_(leaf)
        self.learn()
