"""Trains Stable-Baselines3's SAC on FetchReach with its own hindsight buffer and with gpureplay's.

Run it as `python examples/sb3_fetch.py`, after `pip install gymnasium-robotics==1.4.2 "mujoco==3.3.*"`.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import gpureplay.sb3

BUFFERS = {"SB3": stable_baselines3.HerReplayBuffer, "gpureplay": gpureplay.sb3.HerReplayBuffer}
ENV = "gymnasium_robotics:FetchReach-v4"
EPISODE_STEPS = 50
EVALUATION_SEED = 1000  # Every policy meets the same goals.
LEARNING_STARTS = 500


class Result(NamedTuple):
    success: list[float]  # Each evaluation gives the share of episodes that end at their goal.
    wall: float  # Times are the seconds spent in learn().
    cpu: float


def success_rate(model: SAC, training: VecNormalize, env: VecEnv, episodes: int) -> float:
    env.seed(EVALUATION_SEED)
    obs, successes = env.reset(), 0
    for _ in range(episodes * EPISODE_STEPS):
        obs, _, done, infos = env.step(model.predict(training.normalize_obs(obs), deterministic=True)[0])
        successes += bool(done[0] and infos[0]["is_success"])
    return successes / episodes


def train(
    buffer: type[stable_baselines3.HerReplayBuffer], seed: int, stops: list[int], episodes: int, device: str
) -> Result:
    env, evaluation = VecNormalize(make_vec_env(ENV), norm_reward=False), make_vec_env(ENV)
    model = SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=buffer,
        learning_rate=2e-3,
        learning_starts=LEARNING_STARTS,
        batch_size=256,
        gamma=0.9,
        tau=0.05,
        ent_coef="auto_0.1",
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        device=device,
    )
    success, wall, cpu = [], 0.0, 0.0
    for stop in stops:
        wall, cpu = wall - time.perf_counter(), cpu - time.process_time()
        model.learn(stop - model.num_timesteps, reset_num_timesteps=False)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        wall, cpu = wall + time.perf_counter(), cpu + time.process_time()
        success.append(success_rate(model, env, evaluation, episodes))
    return Result(success, wall, cpu)


def print_row(seed: object, name: str, result: Result) -> None:
    success = " | ".join(f"{share:.0%}" for share in result.success)
    print(f"| {seed} | {name} | {success} | {result.wall:.1f} | {result.cpu:.1f} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[500, 700, 1000], help="at which to evaluate")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20, help="of each evaluation")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{args.device}, torch {torch.__version__}, Stable-Baselines3 {stable_baselines3.__version__}\n")

    for name in BUFFERS:  # Imports and kernel compilation stay out of the timings.
        train(BUFFERS[name], 0, [LEARNING_STARTS + 5], 1, args.device)
    columns = ["Seed", "Buffer", *(f"Success at {steps:,}" for steps in args.steps), "Wall s", "CPU s"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    results: dict[str, list[Result]] = {name: [] for name in BUFFERS}
    for turn, seed in enumerate(args.seeds):
        for name in reversed(results) if turn % 2 else results:  # Drift then favours neither.
            results[name].append(train(BUFFERS[name], seed, args.steps, args.episodes, args.device))
            print_row(seed, name, results[name][-1])
    for name, runs in results.items():
        success, wall, cpu = zip(*runs, strict=True)
        print_row("Mean", name, Result(np.mean(success, 0).tolist(), statistics.fmean(wall), statistics.fmean(cpu)))


if __name__ == "__main__":
    main()
