"""SAC for a Gymnasium env with continuous actions. On a GPU, the sample and the update are one CUDA graph.

The env runs on the CPU, so each transition is added eagerly, as the NumPy arrays that the env returns. The buffer keeps
its cursor on the device, so every replay of the graph samples from all the rows that have been added by then. On a CPU
the same function runs eagerly.

python examples/sac_gymnasium.py [--env Pendulum-v1] [--steps 5000]
"""

import argparse
import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpureplay import ReplayBuffer

CAPACITY, BATCH_SIZE, RANDOM_STEPS = 1_000_000, 256, 500
GAMMA, TAU, LEARNING_RATE = 0.98, 0.02, 2e-3  # These suit Pendulum. MuJoCo's tasks use 0.99, 0.005 and 3e-4.


def network(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def q_values(critics: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
    """Returns [critics, batch]."""
    inputs = torch.cat([obs, action], 1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics])


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class SAC:
    """Twin critics, a squashed Gaussian actor with actions in [-1, 1], and a learned temperature."""

    def __init__(self, obs_size: int, action_size: int, device: torch.device, hidden: int = 256) -> None:
        self.device, self.target_entropy = device, -action_size
        self.actor = network(obs_size, hidden, 2 * action_size).to(device)
        self.critics = nn.ModuleList(network(obs_size + action_size, hidden, 1) for _ in range(2)).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.zeros(1, device=device, requires_grad=True)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(parameters, LEARNING_RATE, fused=True, capturable=device.type == "cuda")
            for parameters in ([*self.actor.parameters(), self.log_temperature], self.critics.parameters())
        )

    def policy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Samples actions, and returns them with their log-probabilities."""
        mean, log_std = self.actor(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        action = torch.tanh(mean + noise * log_std.exp())
        gaussian = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std
        return action, (gaussian - torch.log(1 - action**2 + 1e-6)).sum(-1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, explore: bool = True) -> np.ndarray:
        mean, log_std = self.actor(torch.as_tensor(obs, device=self.device)).chunk(2, -1)
        if explore:
            mean = mean + torch.randn_like(mean) * log_std.clamp(-5, 2).exp()
        return mean.tanh().cpu().numpy()

    def update(self, batch: Mapping[str, Tensor]) -> None:
        """Changes all state in place and reads no value back from the device, so it can be captured."""
        with torch.no_grad():
            temperature = self.log_temperature.exp()
            action, log_prob = self.policy(batch["next_obs"])
            value = q_values(self.targets, batch["next_obs"], action).amin(0) - temperature * log_prob
            wanted = batch["reward"] + GAMMA * (1 - batch["terminated"].float()) * value
        errors = q_values(self.critics, batch["obs"], batch["action"]) - wanted
        descend(self.critic_optimizer, errors.square().mean())

        action, log_prob = self.policy(batch["obs"])
        actor_loss = temperature * log_prob - q_values(self.critics, batch["obs"], action).amin(0)
        temperature_loss = -self.log_temperature * (log_prob.detach() + self.target_entropy)
        descend(self.actor_optimizer, (actor_loss + temperature_loss).mean())

        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, TAU)


def captured(learn: Callable[[], None]) -> Callable[[], None]:
    """Warms up on a side stream, which compiles the buffer's kernels, and then captures, as torch's docs advise."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            learn()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        learn()
    return graph.replay


def make_env(name: str) -> Any:
    """Returns the env with flat float32 observations, and actions in [-1, 1]."""
    import gymnasium as gym  # The benchmarks import this module on machines that lack Gymnasium and tqdm.

    env = gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(gym.make(name)), np.float32)
    one = np.ones(env.action_space.shape, np.float32)
    return gym.wrappers.RescaleAction(env, -one, one)


def evaluate(agent: SAC, env_name: str, episodes: int = 10) -> float:
    """Returns the mean return of the policy without noise."""
    env, total = make_env(env_name), 0.0
    for seed in range(episodes):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs, explore=False))
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def train(env_name: str, steps: int, seed: int, hidden: int = 256) -> SAC:
    from tqdm import trange

    torch.manual_seed(seed)
    env, buffer = make_env(env_name), ReplayBuffer(CAPACITY)
    env.action_space.seed(seed)
    agent = SAC(env.observation_space.shape[0], env.action_space.shape[0], buffer.device, hidden)

    def learn() -> None:
        agent.update(buffer.sample(BATCH_SIZE))

    obs, _ = env.reset(seed=seed)
    for step in trange(steps, desc=f"SAC on {env_name} ({buffer.device})"):
        action = env.action_space.sample() if step < RANDOM_STEPS else agent.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        flags = {"terminated": terminated, "truncated": truncated}
        buffer.add({"obs": obs, "action": action, "reward": float(reward), "next_obs": next_obs, **flags})
        obs = env.reset()[0] if terminated or truncated else next_obs

        if step == RANDOM_STEPS:
            sample_and_update = captured(learn) if buffer.device.type == "cuda" else learn
        if step >= RANDOM_STEPS:
            sample_and_update()
    buffer.check()
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    trained = train(options.env, options.steps, options.seed)
    print(f"Mean return over 10 episodes without noise: {evaluate(trained, options.env):.0f}")
