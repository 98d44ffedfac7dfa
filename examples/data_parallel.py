"""Data-parallel Q-learning, with each rank's buffer as a shard of one prioritized buffer.

The task is a corridor whose far end pays 1, so the true values are known. Each rank explores only its own
stretch, with a different number of envs; neither could learn the values alone.

    torchrun --nproc-per-node 2 examples/data_parallel.py [--updates 400] [--checkpoints DIRECTORY]

With --checkpoints each rank saves its shard there, and a later run starts from it.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gpureplay import Prioritized, ReplayBuffer
from gpureplay.distributed import Sharded

CELLS_A_RANK, GAMMA, BATCH = 4, 0.9, 64


def explore(rank, envs, cells, device):
    """One step for each env, from a random cell of this rank's stretch. Action 1 moves on, and 0 back."""
    obs = rank * CELLS_A_RANK + torch.randint(CELLS_A_RANK, (envs,), device=device)
    action = torch.randint(2, (envs,), device=device)
    next_obs = (obs + 2 * action - 1).clamp(min=0)
    arrived = next_obs == cells
    return {"obs": obs, "action": action, "reward": arrived, "next_obs": next_obs % cells, "terminated": arrived}


def train(arguments, device):
    rank, cells = dist.get_rank(), CELLS_A_RANK * dist.get_world_size()
    torch.manual_seed(rank)
    envs = 4 * (rank + 1)
    checkpoint = arguments.checkpoints and arguments.checkpoints / f"replay-{rank}.safetensors"
    if checkpoint and checkpoint.exists():
        buffer = ReplayBuffer.load(checkpoint, device)
    else:
        buffer = ReplayBuffer(10_000, num_envs=envs, device=device, priority=Prioritized())
    replay = Sharded(buffer)

    values = nn.Embedding.from_pretrained(torch.zeros(cells, 2, device=device), freeze=False)
    model = DistributedDataParallel(values)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, betas=(0.5, 0.999))
    for _ in range(arguments.updates):
        replay.add(explore(rank, envs, cells, device))
        batch = replay.sample(BATCH, gamma=GAMMA)  # collective: the weights allow for the shards' sizes
        with torch.no_grad():
            target = batch["reward"] + batch.discounts * values(batch["next_obs"]).amax(1)
        error = target - model(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        optimizer.step()
        replay.update_priorities(batch.ids, error)

    if checkpoint:
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        replay.save(checkpoint)
    truth = GAMMA ** torch.arange(cells - 1, -1, -1, device=device)
    worst = (values.weight[:, 1] - truth).abs().max().item()
    print(f"rank {rank}: {len(replay)} rows, largest error of a value {worst:.3f}\n", end="")  # in one write


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=400)
    parser.add_argument("--checkpoints", type=Path)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL needs a GPU for each rank
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
