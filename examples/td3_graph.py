"""TD3 on thousands of pendulums simulated in torch. On a GPU the whole step is one CUDA graph.

Acting, simulating, `add`, `sample`, the gradient steps and `update_priorities` never wait for the device,
so they are captured once and replayed. On a CPU the same function runs eagerly.

python examples/td3_graph.py [--envs 4096] [--steps 1500]
"""

import argparse
import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange

from gpureplay import Prioritized, ReplayBuffer

EPISODE_STEPS, GAMMA, N_STEP, BATCH_SIZE = 200, 0.98, 3, 512
ROUNDS_A_STEP = 2  # of acting and critic updates for each actor update: TD3's delay, with no branch to capture


class Pendulums:
    """Swing-up with a weak motor. All state changes in place, so that a graph can be replayed over it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.limits = torch.tensor([math.pi, 1.0], device=device)
        self.state = (2 * torch.rand(count, 2, device=device) - 1) * self.limits  # angle, speed
        self.age = torch.zeros(count, dtype=torch.int64, device=device)

    def observe(self) -> Tensor:
        angle, speed = self.state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed / 8], 1)

    def step(self, action: Tensor) -> dict[str, Tensor]:
        """Takes actions in [-1, 1]. `next_obs` is from before any reset."""
        (angle, speed), torque = self.state.unbind(1), 2 * action[:, 0]
        from_top = (angle + math.pi).remainder(2 * math.pi) - math.pi
        reward = -(from_top**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state.copy_(torch.stack([angle + 0.05 * speed, speed], 1))
        next_obs, truncated = self.observe(), self.age.add_(1) >= EPISODE_STEPS
        fresh = (2 * torch.rand_like(self.state) - 1) * self.limits
        self.state.copy_(torch.where(truncated[:, None], fresh, self.state))
        self.age.masked_fill_(truncated, 0)
        flags = {"terminated": torch.zeros_like(truncated), "truncated": truncated}
        return {"reward": reward, "next_obs": next_obs, **flags}


def network(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


class TD3:
    def __init__(self, envs: int) -> None:
        self.buffer = ReplayBuffer(2 * EPISODE_STEPS * envs, num_envs=envs, priority=Prioritized(alpha=0.3))
        device = self.buffer.device
        self.envs = Pendulums(envs, device)
        self.envs.age.random_(EPISODE_STEPS)  # so that episodes do not all end together
        self.actor = network(3).append(nn.Tanh()).to(device)
        self.critics = nn.ModuleList([network(4), network(4)]).to(device)
        self.online = nn.ModuleList([self.actor, self.critics])
        self.targets = copy.deepcopy(self.online).requires_grad_(False)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(part.parameters(), lr=2e-3, fused=True, capturable=device.type == "cuda")
            for part in self.online
        )
        self.beta = torch.tensor(0.4, device=device)  # a tensor, since capture would freeze a float

    @torch.no_grad()
    def act(self) -> None:
        obs = self.envs.observe()
        action = self.actor(obs)
        action = (action + 0.2 * torch.randn_like(action)).clamp(-1, 1)
        self.buffer.add({"obs": obs, "action": action, **self.envs.step(action)})

    def update_critics(self) -> Tensor:
        batch = self.buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA, beta=self.beta)
        target_actor, target_critics = self.targets
        noise = (0.2 * torch.randn_like(batch["action"])).clamp(-0.5, 0.5)
        following = torch.cat([batch["next_obs"], (target_actor(batch["next_obs"]) + noise).clamp(-1, 1)], 1)
        future = torch.minimum(*(critic(following)[:, 0] for critic in target_critics))
        wanted = 0.1 * batch["reward"] + batch.discounts * future
        taken = torch.cat([batch["obs"], batch["action"]], 1)
        errors = torch.stack([critic(taken)[:, 0] - wanted for critic in self.critics])
        self.critic_optimizer.zero_grad()
        (batch.weights * errors**2).mean().backward()
        self.critic_optimizer.step()
        self.buffer.update_priorities(batch.ids, errors.abs().amax(0))
        return batch["obs"]

    def step(self) -> None:
        for _ in range(ROUNDS_A_STEP):
            self.act()
            obs = self.update_critics()
        self.actor_optimizer.zero_grad()
        (-self.critics[0](torch.cat([obs, self.actor(obs)], 1)).mean()).backward()
        self.actor_optimizer.step()
        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.online.parameters(), strict=True):
                target.lerp_(online, 0.02)
        self.beta.lerp_(torch.ones_like(self.beta), 0.002)

    @torch.no_grad()
    def evaluate(self) -> float:
        envs = Pendulums(256, self.buffer.device)
        rewards = [envs.step(self.actor(envs.observe()))["reward"] for _ in range(EPISODE_STEPS)]
        return torch.stack(rewards).sum(0).mean().item()


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Warm up on a side stream, which allocates the buffer and compiles its kernels, then capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def train(envs: int, steps: int, seed: int) -> tuple[float, float]:
    """The greedy mean return before and after."""
    torch.manual_seed(seed)
    agent = TD3(envs)
    before, device = agent.evaluate(), agent.buffer.device
    step = captured(agent.step) if device.type == "cuda" else agent.step
    for _ in trange(steps, desc=f"TD3 on {envs} envs ({device})"):
        step()
    agent.buffer.check()
    return before, agent.evaluate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    before, after = train(options.envs, options.steps, options.seed)
    print(f"Greedy mean return: {before:.0f} before, {after:.0f} after")
