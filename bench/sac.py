"""A whole SAC step, to show what share of training the buffer takes."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from bench.contenders.base import Batch, Contender
from bench.timing import Step, Stopwatch
from bench.workloads import GAMMA

HIDDEN, TEMPERATURE, TAU = 256, 0.2, 0.005


def _mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, outputs))


class TrainingStep(Step):
    """Adds, samples, then updates two critics, the actor and the targets."""

    def __init__(self, contender: Contender, add_and_sample: Callable[[], Batch]) -> None:
        self.add_and_sample, self.buffer_part = add_and_sample, Stopwatch(contender.wait)
        (obs,), action = contender.workload.obs, contender.workload.action
        self.actor = _mlp(obs, 2 * action).to(contender.device)
        self.critics = nn.ModuleList(_mlp(obs + action, 1) for _ in range(2)).to(contender.device)
        self.targets = copy.deepcopy(self.critics)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 3e-4, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 3e-4, fused=True)

    def __call__(self) -> None:
        with self.buffer_part:
            batch = self.add_and_sample()

        with torch.no_grad():
            value = self._soft_value(self.targets, batch["next_obs"])
            target = batch["reward"].flatten() + GAMMA * (1 - batch["terminated"].flatten().float()) * value
        error = _q(self.critics, batch["obs"], batch["action"]) - target
        _descend(self.critic_optimizer, error.square().mean())
        _descend(self.actor_optimizer, -self._soft_value(self.critics, batch["obs"]).mean())
        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)

    def _soft_value(self, critics: nn.ModuleList, obs: torch.Tensor) -> torch.Tensor:
        mean, log_std = self.actor(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        action = torch.tanh(mean + noise * log_std.exp())
        log_prob = (-0.5 * noise.square() - log_std - torch.log(1 - action.square() + 1e-6)).sum(-1)
        return _q(critics, obs, action).amin(0) - TEMPERATURE * log_prob


def _q(critics: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    inputs = torch.cat([obs, action], -1)
    return torch.stack([critic(inputs).squeeze(-1) for critic in critics])


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
