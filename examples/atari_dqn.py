"""Double DQN on Atari, with frames stored once, 3-step returns, prioritized replay and batches cast by `Image`.

    pip install ".[examples]"
    python examples/atari_dqn.py --game pong --checkpoint runs/pong

Run the same command again to resume. A million transitions take 7.3 GB, in the buffer and in the checkpoint.
"""

import argparse
import copy
import statistics
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward
from torch import Tensor, nn

from gpureplay import Frames, Image, Prioritized, ReplayBuffer
from gpureplay.gymnasium import Record

STACK = 4
GAMMA = 0.99
FINAL_EPSILON = 0.01
SCALE = 1 / 255


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--game", default="pong", help="an ALE ROM name, such as ms_pacman")
    parser.add_argument("--steps", type=int, default=10_000_000, help="transitions in all, earlier runs included")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--n-step", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--shift", type=int, default=0, help="pixels of random shift; DrQ takes 4")
    parser.add_argument("--learning-starts", type=int, default=20_000)
    parser.add_argument("--learn-every", type=int, default=4, help="transitions for each gradient step")
    parser.add_argument("--target-every", type=int, default=8_000)
    parser.add_argument("--exploration", type=int, default=250_000, help="transitions over which epsilon falls")
    parser.add_argument("--log-every", type=int, default=10_000)
    parser.add_argument("--checkpoint", type=Path, help="a directory to save to, and to resume from")
    parser.add_argument("--checkpoint-every", type=int, default=500_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


class Learner:
    def __init__(self, actions: int, device: torch.device, shift: int) -> None:
        self.actions, self.device = actions, device
        self.image = Image(shift=shift, dtype=torch.float32, scale=SCALE)
        self.online = nn.Sequential(
            *(nn.Conv2d(STACK, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
            nn.Linear(512, actions),
        ).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=6.25e-5, eps=1.5e-4)

    def parts(self) -> dict[str, Any]:
        return {"online": self.online, "target": self.target, "optimizer": self.optimizer}

    @torch.no_grad()
    def act(self, obs: Any, epsilon: float, rng: np.random.Generator) -> Any:
        explore = rng.random(len(obs)) < epsilon
        actions = rng.integers(self.actions, size=len(obs))
        if explore.all():
            return actions
        greedy = self.online(torch.as_tensor(obs, device=self.device) * SCALE).argmax(1)
        return np.where(explore, actions, greedy.cpu().numpy())

    def learn(self, buffer: ReplayBuffer, batch_size: int, n_step: int, beta: float) -> Tensor:
        images = {"obs": self.image, "next_obs": self.image}
        batch = buffer.sample(batch_size, images=images, n_step=n_step, gamma=GAMMA, beta=beta)
        obs, next_obs = batch["obs"], batch["next_obs"]  # [B, 4, 84, 84], float32 in [0, 1]
        with torch.no_grad():
            best = self.online(next_obs).argmax(1, keepdim=True)
            # discounts is 0 after a terminal step, and gamma**k for a window of k steps otherwise.
            target = batch["reward"] + batch.discounts * self.target(next_obs).gather(1, best).squeeze(1)
        value = self.online(obs).gather(1, batch["action"][:, None]).squeeze(1)
        loss = (batch.weights * nn.functional.huber_loss(value, target, reduction="none")).mean()
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        self.optimizer.step()
        buffer.update_priorities(batch.ids, target - value)
        return loss.detach()


def save(directory: Path, game: str, step: int, learner: Learner, buffer: ReplayBuffer) -> None:
    """learner.pt names its buffer and is replaced last, so a crash while saving leaves the previous pair."""
    directory.mkdir(parents=True, exist_ok=True)
    current = directory / f"buffer-{step}.safetensors"
    buffer.save(current)
    parts = {name: part.state_dict() for name, part in learner.parts().items()}
    torch.save({"game": game, "step": step, **parts}, directory / "learner.partial")
    (directory / "learner.partial").replace(directory / "learner.pt")
    for stale in set(directory.glob("buffer-*.safetensors")) - {current}:
        stale.unlink()


def load(directory: Path, game: str, learner: Learner) -> tuple[int, ReplayBuffer]:
    state = torch.load(directory / "learner.pt", map_location="cpu")
    if state["game"] != game:
        raise SystemExit(f"{directory} holds a run of {state['game']}, not {game}: choose another --checkpoint")
    for name, part in learner.parts().items():
        part.load_state_dict(state[name])
    return state["step"], ReplayBuffer.load(directory / f"buffer-{state['step']}.safetensors", device=learner.device)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    torch.manual_seed(args.seed)
    # ALE skips, resizes and stacks frames itself.
    atari = AtariVectorEnv(
        args.game, args.envs, stack_num=STACK, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP
    )
    actions = int(atari.single_action_space.n)  # type: ignore[attr-defined]
    learner = Learner(actions, torch.device(args.device), args.shift)
    if args.checkpoint and (args.checkpoint / "learner.pt").exists():
        step, buffer = load(args.checkpoint, args.game, learner)
        print(f"resumed at step {step} with {len(buffer)} transitions")
    else:
        step = 0
        buffer = ReplayBuffer(
            args.capacity, num_envs=args.envs, device=args.device, frames=Frames(STACK), priority=Prioritized(alpha=0.5)
        )

    # Scores are logged whole, and rewards are clipped before they are stored and summed.
    envs = Record(TransformReward(RecordEpisodeStatistics(atari), np.sign), buffer)
    rng = np.random.default_rng([args.seed, step])
    # Emulators are not saved. On a resume, this reset tells the buffer that its open episodes are over.
    obs, _ = envs.reset(seed=int(rng.integers(2**30)))
    scores: deque[float] = deque(maxlen=20)
    loss = None

    def due(period: int) -> int:
        """How many multiples of `period` the last vector step passed."""
        return int(step // period - (step - args.envs) // period)

    while step < args.steps:
        epsilon = max(FINAL_EPSILON, 1 - step / args.exploration)
        obs, _, _, _, info = envs.step(learner.act(obs, epsilon, rng))
        step += args.envs
        if "episode" in info:
            scores.extend(info["episode"]["r"][info["_episode"]])

        if step > args.learning_starts:
            beta = min(1.0, 0.4 + 0.6 * step / args.steps)
            for _ in range(due(args.learn_every)):
                loss = learner.learn(buffer, args.batch_size, args.n_step, beta)
            if due(args.target_every):
                learner.target.load_state_dict(learner.online.state_dict())

        finished = step >= args.steps
        if due(args.log_every) or finished:
            report = [f"step {step}", f"epsilon {epsilon:.2f}"]
            report += [f"score {statistics.fmean(scores):.1f}"] if scores else []
            report += [] if loss is None else [f"loss {loss:.5f}"]
            print(*report, sep="  ", flush=True)
        if args.checkpoint and (due(args.checkpoint_every) or finished):
            save(args.checkpoint, args.game, step, learner, buffer)
    envs.close()


if __name__ == "__main__":
    main()
