"""Recurrent Q-learning from prioritized windows, with stored state and burn-in as in R2D2.

The agent must stand on a goal that shows only in an episode's first frame, and a gust keeps moving it to a
random cell. The same learner is trained twice, with and without memory.

    python examples/recurrent_q.py [--seed 0] [--updates 1500]
"""

import argparse
import copy

import torch
from torch import nn
from torch.nn.functional import one_hot
from tqdm import trange

from gpureplay import Field, Prioritized, SequenceBuffer

CELLS, EPISODE, GUST, ACTIONS = 7, 24, 6, 3
ENVS, HIDDEN, BATCH, GAMMA = 16, 64, 32, 0.7
WINDOW, BURN_IN = 12, 3  # most windows start after the goal was shown, and know it only from their stored state


class Corridor:
    """Step left, stay or step right, and earn 1 for each step on the goal. The best policy earns 76% of them."""

    def __init__(self, count, device):
        self.goals, self.cells = torch.randint(CELLS, (2, count), device=device)
        self.t = 0

    def observe(self):
        return torch.cat([one_hot(self.goals, CELLS) * (self.t == 0), one_hot(self.cells, CELLS)], -1).float()

    def step(self, actions):
        self.cells = (self.cells + actions - 1).clamp(0, CELLS - 1)
        reward = (self.cells == self.goals).float()
        self.t += 1
        if self.t % GUST == 0:
            self.cells = torch.randint_like(self.cells, CELLS)
        return reward, self.t == EPISODE


class QNetwork(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory
        self.core = nn.GRU(2 * CELLS, HIDDEN)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, ACTIONS))

    def forward(self, obs, state):
        """obs [L, B, features] and state [1, B, HIDDEN] -> values [L, B, ACTIONS] and the next state."""
        if self.memory:
            features, state = self.core(obs, state)
        else:  # every frame starts from a blank state
            features = self.core(obs.flatten(0, 1)[None])[0].view(*obs.shape[:2], HIDDEN)
        return self.head(features), state


@torch.no_grad()
def play(network, count, epsilon, device):
    """Yields the steps of `count` episodes, side by side."""
    env, state = Corridor(count, device), torch.zeros(1, count, HIDDEN, device=device)
    for _ in range(EPISODE):
        obs = env.observe()
        values, next_state = network(obs[None], state)
        explore = torch.rand(count, device=device) < epsilon
        action = torch.where(explore, torch.randint(ACTIONS, (count,), device=device), values[0].argmax(-1))
        reward, truncated = env.step(action)
        yield {"obs": obs, "state": state, "action": action, "reward": reward, "truncated": truncated}
        state = next_state


def unroll(network, batch):
    """Values [L, B, ACTIONS]. The stored state came from older weights, so the first steps only refresh it."""
    early, state = network(batch["obs"][:BURN_IN], batch["state"][:, 0].contiguous())
    exact = batch.first[0, :, None]  # an episode's blank first state is never stale
    late, _ = network(batch["obs"][BURN_IN:], torch.where(exact, state, state.detach()))
    return torch.cat([early, late])


def td_errors(network, target, batch):
    """Double Q-learning errors [L - 1, B], zero in burn-in and padding. The last step only gives a value."""
    values = unroll(network, batch)
    with torch.no_grad():
        following = unroll(target, batch).gather(-1, values.argmax(-1, keepdim=True))[1:, :, 0]
    wanted = batch["reward"][:-1] + GAMMA * following  # episodes end only by their time limit
    taken = values.gather(-1, batch["action"][..., None])[:-1, :, 0]
    warm = (torch.arange(WINDOW - 1, device=values.device)[:, None] >= BURN_IN) | batch.first[0]
    return (wanted - taken) * (warm & batch.mask[1:])


def train(memory, seed, updates):
    """The share of its steps that the final greedy policy spends on the goal."""
    torch.manual_seed(seed)
    buffer = SequenceBuffer(
        20_000,
        WINDOW,
        boundary="pad",
        stride=6,
        num_envs=ENVS,
        priority=Prioritized(),
        fields={"state": Field(batch_dim=1)},
    )
    network = QNetwork(memory).to(buffer.device)
    target = copy.deepcopy(network).to(buffer.device)  # `to` packs a copied GRU's weights for cuDNN again
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)

    for update in trange(updates, desc="recurrent" if memory else "memoryless"):
        if update % 10 == 0:
            for step in play(network, ENVS, max(0.1, 1 - 2 * update / updates), buffer.device):
                buffer.add(step)
        if update % 15 == 0:
            target.load_state_dict(network.state_dict())
        batch = buffer.sample(BATCH, time_major=True)
        errors = td_errors(network, target, batch)
        optimizer.zero_grad()
        (batch.weights * errors**2).mean().backward()
        optimizer.step()
        sizes = errors.detach().abs()
        buffer.update_priorities(batch.ids, 0.9 * sizes.amax(0) + 0.1 * sizes.mean(0))

    return torch.stack([step["reward"] for step in play(network, 1000, 0, buffer.device)]).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=1500)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the network is too small to gain from more
    recurrent, memoryless = (train(memory, options.seed, options.updates) for memory in (True, False))
    print(f"Steps on the goal: recurrent {recurrent:.0%}, memoryless {memoryless:.0%}, by chance {1 / CELLS:.0%}")


if __name__ == "__main__":
    main()
