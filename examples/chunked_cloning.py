"""Behaviour cloning with action chunks: a network learns from images to carry a block to a goal, as a script does.

python examples/chunked_cloning.py [--loader buffer|dataloader] [--workers 0] [--epochs 20] [--seed 0]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from gpureplay import Image, ReplayBuffer

GOAL = 0.9  # the share of episodes to solve
SIZE, SPEED, REACH, TIME_LIMIT = 64, 0.1, 0.12, 60  # The table is SIZE pixels wide, and spans -1 to 1.
HISTORY, CHUNK, EXECUTED = [-1, 0], range(16), 4  # The policy sees two images, plans 16 actions, and takes four.
BATCH_SIZE = 64

Episode = dict[str, Tensor]
# One epoch of images [B, 2, 3, SIZE, SIZE] from 0 to 1, actions [B, 16, 2], and which of those are real [B, 16].
Epoch = Callable[[], Iterator[tuple[Tensor, Tensor, Tensor]]]


class Carrying:
    """Many tables at once. A hand picks up the block by reaching it, and succeeds by bringing it to the goal."""

    COLOURS = torch.tensor([[40.0, 80, 255], [255, 60, 30], [30, 220, 60]]) / 1.5  # of the hand, block and goal

    def __init__(self, envs: int, reach: float = REACH) -> None:
        self.reach = reach
        self.hand, self.block, self.goal = 1.6 * torch.rand(3, envs, 2) - 0.8
        self.holding = torch.zeros(envs, 1, dtype=torch.bool)

    def observe(self) -> Tensor:
        """Returns uint8 [envs, 3, SIZE, SIZE], with a soft spot of colour for each thing."""
        places = torch.stack([self.hand, self.block, self.goal], 1)
        across, down = (-(((torch.linspace(-1, 1, SIZE) - places[..., None]) / 0.12) ** 2)).exp().unbind(2)
        spots = (down[..., None] * across[..., None, :]).flatten(2)  # [envs, things, pixels]
        return (self.COLOURS.T @ spots).clamp_(max=255).byte().unflatten(2, (SIZE, SIZE))

    def script(self) -> Tensor:
        """Heads for the block, and then for the goal."""
        way = (self.goal.where(self.holding, self.block) - self.hand) / SPEED
        return way / way.norm(dim=1, keepdim=True).clamp(min=1)

    def step(self, action: Tensor) -> Tensor:
        """Returns whether each block is at its goal."""
        self.hand = (self.hand + SPEED * action.clamp(-1, 1)).clamp(-1, 1)
        self.holding = self.holding | ((self.hand - self.block).norm(dim=1, keepdim=True) < self.reach)
        self.block = self.hand.where(self.holding, self.block)
        return self.holding[:, 0] & ((self.block - self.goal).norm(dim=1) < self.reach)


def demonstrate(count: int) -> list[Episode]:
    """The script's episodes. It aims closer than it must, and its hand shakes, so that they show how to recover."""
    episodes = []
    for _ in range(count):
        env, images, actions, solved = Carrying(1, REACH / 3), [], [], False
        while not solved:
            images.append(env.observe())
            actions.append(env.script())
            solved = env.step(actions[-1] + 0.2 * torch.randn(1, 2)).item()
        episodes.append({"image": torch.cat(images), "action": torch.cat(actions)})
    return episodes


def from_buffer(episodes: list[Episode], device: torch.device) -> Epoch:
    buffer = ReplayBuffer(sum(len(episode["action"]) for episode in episodes), device=device)
    buffer.extend_episodes(episodes)
    offsets, images = {"image": HISTORY, "action": CHUNK}, {"image": Image(dtype=torch.float32, scale=1 / 255)}

    def epoch() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in buffer.epochs(BATCH_SIZE, offsets=offsets, images=images):
            yield batch["image"], batch["action"], batch.valid["action"]

    return epoch


class Chunks(Dataset):
    """The same samples for a DataLoader. Images stay uint8 until the batch is on the device."""

    def __init__(self, episodes: list[Episode]) -> None:
        arrays = [(episode["image"].numpy(), episode["action"].numpy()) for episode in episodes]
        self.steps = [(images, actions, t) for images, actions in arrays for t in range(len(actions))]
        self.history, self.chunk = np.array(HISTORY), np.array(CHUNK)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images, actions, t = self.steps[index]
        ahead = t + self.chunk
        return images.take(t + self.history, 0, mode="clip"), actions.take(ahead, 0, mode="clip"), ahead < len(actions)


def from_dataloader(episodes: list[Episode], device: torch.device, workers: int = 0) -> Epoch:
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device.type == "cuda"}
    loader = DataLoader(Chunks(episodes), BATCH_SIZE, shuffle=True, **options)

    def epoch() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in loader:
            images, actions, valid = (tensor.to(device, non_blocking=True) for tensor in batch)
            yield images.float().mul_(1 / 255), actions, valid

    return epoch


class Policy(nn.Module):
    """A spatial softmax finds keypoints in each image, and an MLP turns them into a chunk of actions."""

    def __init__(self, keypoints: int = 8) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, keypoints, 1))
        line = torch.linspace(-1, 1, SIZE // 4)
        self.register_buffer("grid", torch.cartesian_prod(line, line))
        self.head = nn.Sequential(
            *(nn.Linear(len(HISTORY) * keypoints * 2, 256), nn.ReLU()),
            *(nn.Linear(256, 256), nn.ReLU()),
            nn.Linear(256, len(CHUNK) * 2),
        )

    def forward(self, images: Tensor) -> Tensor:
        heat = (4 * self.encoder(images.flatten(0, 1))).flatten(2).softmax(2)
        return self.head(3 * (heat @ self.grid).view(len(images), -1)).view(-1, len(CHUNK), 2)


def train(epoch: Epoch, epochs: int, device: torch.device) -> tuple[Policy, list[tuple[float, float]]]:
    """Returns the policy, and each epoch's seconds on the clock and of this process's CPU time."""
    policy, seconds = Policy().to(device), []
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in (bar := tqdm(range(epochs), desc=f"Cloning on {device}", unit="epoch")):
        clock, cpu = time.perf_counter(), time.process_time()
        for images, actions, valid in epoch():
            loss = ((policy(images) - actions).abs().mean(2) * valid).sum() / valid.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        bar.set_postfix(loss=loss.item())  # This waits for a GPU.
        seconds.append((time.perf_counter() - clock, time.process_time() - cpu))
        schedule.step()
    return policy, seconds


@torch.no_grad()
def evaluate(policy: Policy, episodes: int, device: torch.device) -> float:
    """The share of new episodes that the policy solves."""
    env, solved = Carrying(episodes), torch.zeros(episodes, dtype=torch.bool)
    images = [env.observe()] * len(HISTORY)  # The first image is repeated, as in training.
    for _ in range(TIME_LIMIT // EXECUTED):
        chunk = policy(torch.stack(images, 1).to(device) / 255).cpu()
        for action in chunk.unbind(1)[:EXECUTED]:
            solved |= env.step(action)
            images = [*images[1:], env.observe()]
    return solved.float().mean().item()


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=["buffer", "dataloader"], default="buffer")
    parser.add_argument("--workers", type=int, default=0, help="of the DataLoader")
    parser.add_argument("--demonstrations", type=int, default=600)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--trials", type=int, default=200, help="episodes of evaluation")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    episodes = demonstrate(options.demonstrations)
    if options.loader == "buffer":
        epoch = from_buffer(episodes, device)
    else:
        epoch = from_dataloader(episodes, device, options.workers)
    policy, seconds = train(epoch, options.epochs, device)
    solved = evaluate(policy, options.trials, device)

    rows = sum(len(episode["action"]) for episode in episodes)
    clock, cpu = map(statistics.median, zip(*seconds, strict=True))
    print(f"Solved {solved:.1%} of {options.trials} new episodes (goal {GOAL:.0%})")
    print(f"An epoch of {rows:,} samples from the {options.loader}: {clock:.2f} s, and {cpu:.2f} s of process time")
    return solved


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    sys.exit(main() < GOAL)
