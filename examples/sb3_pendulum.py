"""Trains Stable-Baselines3's SAC on Pendulum with its own buffer and with gpureplay's.

Run it as `python examples/sb3_pendulum.py`.
"""

import argparse
import statistics
import time
from typing import NamedTuple, cast

import stable_baselines3
import torch
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import gpureplay.sb3

BUFFERS = {"SB3": buffers.ReplayBuffer, "gpureplay": gpureplay.sb3.ReplayBuffer}
EVALUATION_SEED = 1000  # Every policy meets the same start states.
LEARNING_STARTS = 200


class Result(NamedTuple):
    untrained: float  # Scores are mean returns.
    trained: float
    wall: float  # Times are the seconds spent in learn().
    cpu: float


def mean_return(model: SAC, episodes: int) -> float:
    env = make_vec_env("Pendulum-v1", episodes, seed=EVALUATION_SEED)
    return cast(float, evaluate_policy(model, env, episodes)[0])


def train(buffer: type[buffers.ReplayBuffer], seed: int, steps: int, episodes: int, device: str) -> Result:
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        replay_buffer_class=buffer,
        learning_rate=3e-3,
        learning_starts=LEARNING_STARTS,
        batch_size=128,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        device=device,
    )
    untrained = mean_return(model, episodes)
    wall, cpu = time.perf_counter(), time.process_time()
    model.learn(steps)
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return Result(untrained, mean_return(model, episodes), wall, cpu)


def print_row(label: object, results: list[Result]) -> None:
    cells = [f"{results[0].untrained:.0f}", *(f"{result.trained:.0f}" for result in results)]
    cells += [f"{result.wall:.1f}" for result in results] + [f"{result.cpu:.1f}" for result in results]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20, help="of each evaluation")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{args.device}, torch {torch.__version__}, Stable-Baselines3 {stable_baselines3.__version__}\n")

    for buffer in BUFFERS.values():  # Imports and kernel compilation stay out of the timings.
        train(buffer, 0, LEARNING_STARTS + 5, 1, args.device)
    columns = [f"{measure}, {name}" for measure in ("Return", "Wall s", "CPU s") for name in BUFFERS]
    print(f"| Seed | Untrained | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    results: dict[str, list[Result]] = {name: [] for name in BUFFERS}
    for turn, seed in enumerate(args.seeds):
        for name in reversed(BUFFERS) if turn % 2 else BUFFERS:  # Drift then favours neither.
            results[name].append(train(BUFFERS[name], seed, args.steps, args.episodes, args.device))
        print_row(seed, [runs[-1] for runs in results.values()])
    print_row("Mean", [Result(*map(statistics.fmean, zip(*runs, strict=True))) for runs in results.values()])


if __name__ == "__main__":
    main()
