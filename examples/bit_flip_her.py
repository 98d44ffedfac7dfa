"""DQN flips bits until they match a goal: it learns with hindsight, and the same agent without it does not.

python examples/bit_flip_her.py [--bits 20] [--seed 0]
"""

import argparse
import copy
import sys

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gpureplay import Hindsight, ReplayBuffer

GOAL = 0.9  # the share of episodes to solve
ENVS, GAMMA, BATCH_SIZE, EXPLORING = 64, 0.9, 256, 0.2
STEPS_A_SYNC = 40


def reached(achieved: Tensor, desired: Tensor) -> Tensor:
    return (achieved == desired).all(-1)


def reward(achieved: Tensor, desired: Tensor) -> Tensor:
    """-1 until every bit is right, so a random agent all but never sees anything else."""
    return reached(achieved, desired).float() - 1


class BitFlipping:
    """Many envs at once. An action flips one bit, and an episode has as many steps as there are bits."""

    def __init__(self, envs: int, bits: int, device: torch.device) -> None:
        self.bits = bits
        self.state, self.goal = torch.rand(2, envs, bits, device=device) < 0.5
        self.steps = torch.zeros(envs, dtype=torch.int64, device=device)

    def observe(self) -> dict[str, Tensor]:
        return {"achieved_goal": self.state, "desired_goal": self.goal}

    def step(self, action: Tensor) -> dict:
        """The transition, as the buffer takes it. Envs whose episode ends start another."""
        obs = self.observe()
        self.state, self.steps = self.state ^ nn.functional.one_hot(action, self.bits).bool(), self.steps + 1
        step = {"obs": obs, "action": action, "reward": reward(self.state, self.goal), "next_obs": self.observe()}
        step |= {"terminated": reached(self.state, self.goal), "truncated": self.steps == self.bits}
        ended = step["terminated"] | step["truncated"]
        state, goal = torch.rand(2, *self.state.shape, device=action.device) < 0.5
        self.state, self.goal = state.where(ended[:, None], self.state), goal.where(ended[:, None], self.goal)
        self.steps = self.steps * ~ended
        return step


class QNetwork(nn.Module):
    """A dueling network over both strings of bits."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, 1 + bits))

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        out = self.layers(torch.cat([obs["achieved_goal"], obs["desired_goal"]], -1).float() * 2 - 1)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)


@torch.no_grad()
def evaluate(q: QNetwork, env: BitFlipping) -> float:
    """The share of the envs whose first episode the greedy policy solves."""
    solved = [env.step(q(env.observe()).argmax(1))["terminated"] for _ in range(env.bits)]
    return torch.stack(solved).any(0).float().mean().item()


def train(bits: int, steps: int, seed: int, with_hindsight: bool) -> float:
    """Take one update for each step of the envs, and return the share of 1,000 new episodes solved."""
    torch.manual_seed(seed)
    buffer = ReplayBuffer(100_000, num_envs=ENVS)
    device = buffer.device
    # Reaching a goal ends an episode here, so the flag follows the new goal as the reward does.
    hindsight = Hindsight(reward, terminated=reached) if with_hindsight else None
    env, q = BitFlipping(ENVS, bits, device), QNetwork(bits).to(device)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=3e-3, fused=True)

    for step in tqdm(
        range(steps), desc=f"{'With' if with_hindsight else 'Without'} hindsight on {device}", unit="step"
    ):
        with torch.no_grad():
            explores = torch.rand(ENVS, device=device) < EXPLORING
            action = torch.randint(bits, (ENVS,), device=device).where(explores, q(env.observe()).argmax(1))
            buffer.add(env.step(action))
            batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, hindsight=hindsight)
            wanted = batch["reward"] + batch.discounts * target(batch["next_obs"]).amax(1).clamp(max=0)
        optimizer.zero_grad()
        nn.functional.mse_loss(q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0], wanted).backward()
        optimizer.step()
        if step % STEPS_A_SYNC == 0:
            target.load_state_dict(q.state_dict())
    return evaluate(q, BitFlipping(1000, bits, device))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1200, help=f"of {ENVS} envs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # more only slow a network this small
    solved, plain = (train(options.bits, options.steps, options.seed, relabels) for relabels in (True, False))
    print(f"Solved at {options.bits} bits: {solved:.1%} with hindsight (goal {GOAL:.0%}), {plain:.1%} without")
    sys.exit(solved < GOAL)
