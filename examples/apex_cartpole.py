"""Ape-X on CartPole: actors explore and set their rows' first priorities, and a learner draws at a set ratio.

python examples/apex_cartpole.py [--actors 2]           # the actors are processes of this machine
torchrun --nproc-per-node 3 examples/apex_cartpole.py   # rank 0 learns and the others act, on any machines
"""

import argparse
import copy
import os
import sys
import threading
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import tqdm

from gpureplay import Feed, Prioritized, ReplayBuffer
from gpureplay.distributed import Writer

GOAL = 475  # at which CartPole-v1 counts as solved
GAMMA, N_STEP, BATCH_SIZE, CHUNK = 0.99, 3, 128, 40
SAMPLES_PER_INSERT, MIN_SIZE = 32, 1_000
UPDATES_A_PUBLICATION, UPDATES_A_SYNC, UPDATES_AN_EVALUATION = 25, 100, 200
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def td_errors(q: nn.Module, target: nn.Module, rows, discounts: Tensor) -> Tensor:
    with torch.no_grad():
        best = q(rows["next_obs"]).argmax(1, keepdim=True)
        wanted = rows["reward"] + discounts * target(rows["next_obs"]).gather(1, best)[:, 0]
    return wanted - q(rows["obs"]).gather(1, rows["action"][:, None])[:, 0]


@torch.no_grad()
def act(writer, index: int, actors: int, weights: Tensor, seed: int) -> None:
    """Explore on the CPU with the latest `weights`, until the learner closes the feed."""
    torch.set_num_threads(1)
    rng, env, q = np.random.default_rng([seed, index]), gym.make("CartPole-v1"), network()
    epsilon = 0.4 ** (1 + 2 * index / max(1, actors - 1))  # each actor explores at a rate of its own
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    while True:
        vector_to_parameters(weights.clone(), q.parameters())
        steps = []
        for _ in range(CHUNK):
            action = int(rng.integers(2) if rng.random() < epsilon else q(torch.as_tensor(obs)).argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs
        rows = {name: torch.as_tensor(np.array(values)) for name, *values in zip(FIELDS, *steps, strict=True)}
        priorities = td_errors(q, q, rows, GAMMA * ~rows["terminated"])
        try:
            writer.extend(rows, priorities=priorities)  # waits while the learner is behind
        except RuntimeError:  # the feed is closed
            return


@torch.no_grad()
def evaluate(q: nn.Module, device: torch.device, seed: int, episodes: int = 100) -> float:
    """The greedy policy's mean return."""
    envs = gym.make_vec("CartPole-v1", episodes)
    (obs, _), running, total = envs.reset(seed=seed), np.ones(episodes, bool), 0.0
    while running.any():
        actions = q(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()
        obs, reward, terminated, truncated, _ = envs.step(actions)
        total, running = total + reward[running].sum(), running & ~(terminated | truncated)
    return float(total) / episodes


def learn(feed: Feed, q: nn.Module, publish: Callable[[Tensor], object], updates: int) -> float:
    """Train until the goal is well passed, and return the mean return of 100 unseen episodes."""
    buffer, device = feed.buffer, feed.buffer.device
    target, optimizer = copy.deepcopy(q.to(device)), torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)
    with tqdm(range(1, updates + 1), desc=f"Ape-X on {device}", unit="update") as progress:
        for update in progress:
            batch = feed.sample(BATCH_SIZE, timeout=300, n_step=N_STEP, gamma=GAMMA)  # waits for the actors
            errors = td_errors(q, target, batch, batch.discounts)
            buffer.update_priorities(batch.ids, errors)
            optimizer.zero_grad()
            losses = nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")
            (batch.weights * losses).mean().backward()
            optimizer.step()
            if update % UPDATES_A_PUBLICATION == 0:
                publish(parameters_to_vector(q.parameters()).detach().cpu())
            if update % UPDATES_A_SYNC == 0:
                target.load_state_dict(q.state_dict())
            if update % UPDATES_AN_EVALUATION == 0:
                progress.set_postfix(rows=feed.inserted, greedy_return=(score := evaluate(q, device, seed=1)))
                if score >= 498:
                    break
    print(f"{feed.inserted} rows inserted, {feed.sampled} drawn")
    return evaluate(q, device, seed=2)


def make_feed(actors: int) -> Feed:
    buffer = ReplayBuffer(100_000, num_envs=actors, priority=Prioritized(alpha=0.6))
    return Feed(buffer, samples_per_insert=SAMPLES_PER_INSERT, min_size=MIN_SIZE)


def train_with_processes(q: nn.Module, options: argparse.Namespace) -> float:
    weights, actors = parameters_to_vector(q.parameters()).detach().share_memory_(), options.actors
    with make_feed(actors) as feed:
        for index in range(actors):
            arguments = feed.writer(env=index), index, actors, weights, options.seed
            torch.multiprocessing.get_context("spawn").Process(target=act, args=arguments).start()
        return learn(feed, q, weights.copy_, options.updates)


def train_with_ranks(q: nn.Module, options: argparse.Namespace) -> float | None:
    """Each broadcast is the weights, and then whether it is the last."""
    rank, actors = dist.get_rank(), dist.get_world_size() - 1
    message = torch.cat([parameters_to_vector(q.parameters()).detach(), torch.zeros(1)])

    def broadcast(weights: Tensor) -> None:
        message[:-1] = weights
        dist.broadcast(message, 0)

    def listen() -> None:
        while not message[-1]:
            dist.broadcast(message, 0)

    if rank > 0:
        listener = threading.Thread(target=listen, daemon=True)  # an actor that waits must not hold the learner up
        listener.start()
        with Writer(learner=0) as writer:
            act(writer, rank - 1, actors, message[:-1], options.seed)
        listener.join()
        return None
    with make_feed(actors) as feed:
        for index in range(actors):
            feed.accept(index + 1, env=index)
        result = learn(feed, q, broadcast, options.updates)
    message[-1] = 1
    dist.broadcast(message, 0)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=2, help="without torchrun")
    parser.add_argument("--updates", type=int, default=60_000, help="at most this many")
    options = parser.parse_args()
    torch.set_num_threads(1)  # more only slow a network this small
    torch.manual_seed(options.seed)
    if "RANK" in os.environ:
        if int(os.environ["WORLD_SIZE"]) < 2:
            parser.error("it needs a rank that learns and at least one that acts")
        dist.init_process_group("gloo")
        result = train_with_ranks(network(), options)
        dist.destroy_process_group()
    else:
        result = train_with_processes(network(), options)
    if result is not None:
        print(f"Greedy mean return over 100 new episodes: {result:.0f} (goal {GOAL})")
        sys.exit(result < GOAL)


if __name__ == "__main__":
    main()
