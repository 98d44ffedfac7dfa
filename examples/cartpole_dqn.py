"""Double DQN on CartPole, through a prioritized n-step buffer on the best device present.

python examples/cartpole_dqn.py [--seed 0]
"""

import argparse
import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from gpureplay import Prioritized, ReplayBuffer

GOAL = 200
GAMMA, N_STEP, BATCH_SIZE = 0.99, 3, 128
WARM_UP_STEPS, EXPLORING_STEPS = 1_000, 8_000
STEPS_AN_UPDATE, STEPS_A_SYNC, STEPS_AN_EVALUATION = 2, 200, 2_000


@torch.no_grad()
def greedy(q: nn.Module, obs: np.ndarray, device: torch.device) -> int:
    return int(q(torch.as_tensor(obs, device=device)).argmax())


def evaluate(q: nn.Module, device: torch.device, seeds: range) -> float:
    """The greedy policy's mean return, over one episode for each seed."""
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in seeds:
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(greedy(q, obs, device))
            total, done = total + float(reward), terminated or truncated
    return total / len(seeds)


def learn(buffer: ReplayBuffer, q: nn.Module, target: nn.Module, beta: float) -> Tensor:
    batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA, beta=beta)
    with torch.no_grad():
        best = q(batch["next_obs"]).argmax(1, keepdim=True)
        wanted = batch["reward"] + batch.discounts * target(batch["next_obs"]).gather(1, best)[:, 0]
    value = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    buffer.update_priorities(batch.ids, wanted - value)
    return (batch.weights * nn.functional.smooth_l1_loss(value, wanted, reduction="none")).mean()


def train(seed: int, steps: int) -> float:
    """Train until the goal is well passed, and return the mean return of 20 unseen episodes."""
    torch.manual_seed(seed)
    rng, env = np.random.default_rng(seed), gym.make("CartPole-v1")
    buffer = ReplayBuffer(100_000, priority=Prioritized(alpha=0.6))
    device = buffer.device
    q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)

    obs, _ = env.reset(seed=seed)
    with tqdm(range(1, steps + 1), desc=f"DQN on {device} ({buffer.backend} kernels)", unit="step") as progress:
        for step in progress:
            explores = rng.random() < max(0.05, 1 - step / EXPLORING_STEPS)
            action = int(rng.integers(2)) if explores else greedy(q, obs, device)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            flags = {"terminated": terminated, "truncated": truncated}
            buffer.add({"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **flags})
            obs = env.reset()[0] if terminated or truncated else next_obs

            if step >= WARM_UP_STEPS and step % STEPS_AN_UPDATE == 0:
                optimizer.zero_grad()
                learn(buffer, q, target, beta=0.4 + 0.6 * step / steps).backward()
                optimizer.step()
            if step % STEPS_A_SYNC == 0:
                target.load_state_dict(q.state_dict())
            if step % STEPS_AN_EVALUATION == 0:
                score = evaluate(q, device, range(10))
                progress.set_postfix(greedy_return=score)
                if score >= 1.5 * GOAL:
                    break
    return evaluate(q, device, range(100, 120))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=80_000, help="at most this many env steps")
    options = parser.parse_args()
    torch.set_num_threads(1)  # more only slow a network this small
    result = train(options.seed, options.steps)
    print(f"Greedy mean return over 20 new episodes: {result:.0f} (goal {GOAL})")
    sys.exit(result < GOAL)
