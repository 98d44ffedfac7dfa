"""Trains Stable-Baselines3's SAC with its own buffer and with gpureplay's, on Pendulum or with hindsight on FetchReach.

Run it as `python examples/sb3_sac.py pendulum`. For `fetch`, first run
`pip install gymnasium-robotics==1.4.2 "mujoco==3.3.*"`.
"""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import gpureplay.sb3

EVALUATION_SEED = 1000  # Every policy meets the same start states and goals.


class Task(NamedTuple):
    env: str
    has_goals: bool
    stops: list[int]  # The policy is evaluated after these numbers of steps.
    options: dict[str, Any]


TASKS = {
    "pendulum": Task(
        "Pendulum-v1",
        False,
        [0, 4000],
        {"learning_rate": 3e-3, "learning_starts": 200, "batch_size": 128, "gamma": 0.98, "tau": 0.02},
    ),
    "fetch": Task(
        "gymnasium_robotics:FetchReach-v4",
        True,
        [500, 700, 1000],
        {"learning_rate": 2e-3, "learning_starts": 500, "gamma": 0.9, "tau": 0.05, "ent_coef": "auto_0.1"},
    ),
}


def score(task: Task, model: SAC, episodes: int) -> float:
    """The mean return of deterministic episodes, or the percentage of them that end at their goal."""
    env = make_vec_env(task.env, 1 if task.has_goals else episodes, seed=EVALUATION_SEED)
    obs, normalizer, scores = env.reset(), model.get_vec_normalize_env(), []
    while len(scores) < episodes:
        obs = obs if normalizer is None else normalizer.normalize_obs(obs)
        obs, _, _, infos = env.step(model.predict(obs, deterministic=True)[0])
        ended = [info for info in infos if "episode" in info]
        scores += [100 * info["is_success"] if task.has_goals else info["episode"]["r"] for info in ended]
    return float(np.mean(scores))


def train(task: Task, buffer: Any, seed: int, stops: list[int], episodes: int, device: str) -> list[float]:
    """The score at each stop, and then the wall and CPU seconds spent in learn()."""
    env = make_vec_env(task.env)
    model = SAC(
        "MultiInputPolicy" if task.has_goals else "MlpPolicy",
        VecNormalize(env, norm_reward=False) if task.has_goals else env,
        replay_buffer_class=buffer,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        device=device,
        **task.options,
    )
    scores, wall, cpu = [], 0.0, 0.0
    for stop in stops:
        wall, cpu = wall - time.perf_counter(), cpu - time.process_time()
        model.learn(stop - model.num_timesteps, reset_num_timesteps=False)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
        wall, cpu = wall + time.perf_counter(), cpu + time.process_time()
        scores.append(score(task, model, episodes))
    return [*scores, wall, cpu]


def print_row(seed: object, name: str, result: Any) -> None:
    *scores, wall, cpu = result
    print(f"| {seed} | {name} | {' | '.join(f'{each:.0f}' for each in scores)} | {wall:.1f} | {cpu:.1f} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, nargs="+", help="at which to evaluate")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20, help="of each evaluation")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)
    task = TASKS[args.task]
    stops, kinds = args.steps or task.stops, {"SB3": buffers.ReplayBuffer, "gpureplay": gpureplay.sb3.ReplayBuffer}
    if task.has_goals:
        kinds = {"SB3": stable_baselines3.HerReplayBuffer, "gpureplay": gpureplay.sb3.HerReplayBuffer}
    torch.set_num_threads(1)
    print(f"{args.device}, torch {torch.__version__}, Stable-Baselines3 {stable_baselines3.__version__}\n")

    for kind in kinds.values():  # Imports and kernel compilation stay out of the timings.
        train(task, kind, 0, [task.options["learning_starts"] + 5], 1, args.device)
    measure = "Success %" if task.has_goals else "Return"
    columns = ["Seed", "Buffer", *(f"{measure} at {stop:,}" for stop in stops), "Wall s", "CPU s"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    results: dict[str, list[list[float]]] = {name: [] for name in kinds}
    for turn, seed in enumerate(args.seeds):
        for name in reversed(kinds) if turn % 2 else kinds:  # Drift then favours neither.
            results[name].append(train(task, kinds[name], seed, stops, args.episodes, args.device))
            print_row(seed, name, results[name][-1])
    for name, runs in results.items():
        print_row("Mean", name, np.mean(runs, 0))


if __name__ == "__main__":
    main()
