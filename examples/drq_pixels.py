"""DrQ-v2 learns from pixels to push a puck onto a target. On a GPU the whole step is one CUDA graph.

The buffer stores each uint8 frame once, and `Image` shifts, casts and scales the stacks while it gathers them.
`--augment torch` does the same to a plain batch afterwards, and `python -m bench drq` times the two side by side.

python examples/drq_pixels.py [--augment image|torch] [--steps 3000]
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gpureplay import Batch, Frames, Image, ReplayBuffer

ENVS, EPISODE_STEPS, STACK, GAMMA, N_STEP = 16, 30, 3, 0.8, 3
SCALE, OFFSET = 1 / 255, -0.5
ARENA = 0.75  # of the view, so that no shift hides the puck


@dataclass(frozen=True)
class Size:
    """The defaults suit a CPU."""

    pixels: int = 24
    shift: int = 2
    strides: tuple[int, ...] = (2, 2)  # of the encoder's 3x3 convolutions
    filters: int = 16
    hidden: int = 128
    batch: int = 64


class Pucks:
    """Each puck slides, so its speed shows only across frames. All state changes in place, for a graph's sake."""

    def __init__(self, count: int, pixels: int, device: torch.device) -> None:
        self.axis = torch.linspace(-1, 1, pixels, device=device)
        self.colours = torch.tensor([[127.0, -127, 0], [0, 127, -127]], device=device)  # on grey
        self.places = torch.empty(count, 2, 2, device=device).uniform_(-ARENA, ARENA)  # puck and target, y and x
        self.speed = torch.zeros(count, 2, device=device)
        self.age = torch.zeros(count, dtype=torch.int64, device=device)
        self.obs = self.render().repeat(1, STACK, 1, 1)  # [count, 3 * STACK, pixels, pixels], oldest frame first

    def render(self) -> Tensor:
        lines, columns = (-12 * (self.axis - self.places[..., None]) ** 2).exp().unbind(2)
        blobs = lines[..., :, None] * columns[..., None, :]
        return (blobs[:, :, None] * self.colours[..., None, None]).sum(1).add_(128).to(torch.uint8)

    def step(self, action: Tensor) -> dict[str, Tensor]:
        """Takes forces in [-1, 1], and returns the transition. `next_obs` is from before any reset."""
        obs, (puck, target) = self.obs.clone(), self.places.unbind(1)
        puck.add_(self.speed.lerp_(0.25 * action, 0.5)).clamp_(-ARENA, ARENA)
        reward, next_obs = -(puck - target).norm(dim=1), torch.cat([obs[:, 3:], self.render()], 1)
        truncated = self.age.add_(1) >= EPISODE_STEPS
        anywhere = torch.empty_like(self.places).uniform_(-ARENA, ARENA)
        self.places.copy_(torch.where(truncated[:, None, None], anywhere, self.places))
        self.speed.masked_fill_(truncated[:, None], 0)
        self.age.masked_fill_(truncated, 0)
        self.obs.copy_(torch.where(truncated[:, None, None, None], self.render().repeat(1, STACK, 1, 1), next_obs))
        flags = {"terminated": torch.zeros_like(truncated), "truncated": truncated}
        return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **flags}


def scaled(images: Tensor) -> Tensor:
    return images.float().mul_(SCALE).add_(OFFSET)


def shifted(images: Tensor, shift: int) -> Tensor:
    """Moves each of the images [B, C, H, H] at random, repeating its edges."""
    count, _, size, _ = images.shape
    moves = torch.randint(-shift, shift + 1, (2, count, 1), device=images.device)
    lines, columns = (moves + torch.arange(size, device=images.device)).clamp(0, size - 1)
    planes, index = images.flatten(2), size * lines[:, :, None] + columns[:, None]
    return planes.gather(2, index.view(count, 1, -1).expand_as(planes)).view_as(images)


def encoder(size: Size) -> tuple[nn.Module, int]:
    """The convolutions, and the number of features that they give."""
    layers, channels, side = nn.Sequential(), 3 * STACK, size.pixels
    for stride in size.strides:
        layers.append(nn.Conv2d(channels, size.filters, 3, stride)).append(nn.ReLU())
        channels, side = size.filters, (side - 3) // stride + 1
    return layers.append(nn.Flatten()), channels * side**2


def trunk(features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(features, 50), nn.LayerNorm(50), nn.Tanh())


def head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Critics(nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.trunk, self.heads = trunk(features), nn.ModuleList(head(50 + 2, hidden, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.trunk(features), action], 1)
        return torch.stack([critic(inputs)[:, 0] for critic in self.heads])


class DrQ:
    def __init__(self, size: Size, augment: str, device: torch.device, capacity: int = 50_000) -> None:
        self.size, self.augment, self.device = size, augment, device
        # Each episode stores STACK frames more than it has steps. The step is captured before one has ended, and
        # after that the storage cannot grow, so `spare` makes room for them.
        frames = Frames(STACK, spare=1.5 * STACK / EPISODE_STEPS)
        self.buffer = ReplayBuffer(capacity, num_envs=ENVS, device=device, frames=frames)
        self.image = Image(shift=size.shift, dtype=torch.float32, scale=SCALE, offset=OFFSET)
        self.envs = Pucks(ENVS, size.pixels, device)
        self.envs.age.random_(EPISODE_STEPS)  # so that episodes do not all end together

        self.encoder, features = encoder(size)
        self.actor = nn.Sequential(trunk(features), head(50, size.hidden, 2), nn.Tanh()).to(device)
        self.critics = Critics(features, size.hidden)
        valuing = nn.ModuleList([self.encoder, self.critics]).to(device)  # only the critics train the encoder
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(part.parameters(), lr=rate, fused=True, capturable=device.type == "cuda")
            for part, rate in ((self.actor, 3e-4), (valuing, 1e-3))
        )
        self.noise = torch.tensor(1.0, device=device)  # a tensor, since capture would freeze a float

    def sample(self) -> Batch:
        """A batch whose obs and next_obs are ready for the encoder."""
        if self.augment == "image":
            images = {"obs": self.image, "next_obs": self.image}
            return self.buffer.sample(self.size.batch, n_step=N_STEP, gamma=GAMMA, images=images)
        batch = self.buffer.sample(self.size.batch, n_step=N_STEP, gamma=GAMMA)
        for name in ("obs", "next_obs"):
            batch[name] = scaled(shifted(batch[name], self.size.shift))
        return batch

    def noisy(self, action: Tensor, most: float) -> Tensor:
        return (action + (self.noise * torch.randn_like(action)).clamp(-most, most)).clamp(-1, 1)

    def explore(self, steps: int) -> None:
        for _ in range(steps):
            self.buffer.add(self.envs.step(2 * torch.rand(ENVS, 2, device=self.device) - 1))

    def step(self) -> None:
        """One step of every env, and one update of the encoder, the critics and the actor."""
        with torch.no_grad():
            action = self.noisy(self.actor(self.encoder(scaled(self.envs.obs))), most=2)
            self.buffer.add(self.envs.step(action))
            batch = self.sample()
            following = self.encoder(batch["next_obs"])
            future = self.targets(following, self.noisy(self.actor(following), most=0.3)).amin(0)
        features = self.encoder(batch["obs"])
        errors = self.critics(features, batch["action"]) - (batch["reward"] + batch.discounts * future)
        descend(self.critic_optimizer, errors.square().mean())
        features = features.detach()
        action = self.actor(features)
        effort = 0.1 * action.square().mean()  # or the critics' first guesses drive the tanh to where it is flat
        descend(self.actor_optimizer, effort - self.critics(features, action).amin(0).mean())
        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, 0.05)
        self.noise.sub_(1e-3).clamp_(min=0.2)

    @torch.no_grad()
    def evaluate(self) -> float:
        """How far from its target a puck ends, on average."""
        envs = Pucks(128, self.size.pixels, self.device)
        for _ in range(EPISODE_STEPS):
            reward = envs.step(self.actor(self.encoder(scaled(envs.obs))))["reward"]
        return -reward.mean().item()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    torch.autograd.backward(loss, inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def captured(step: Callable[[], object]) -> Callable[[], None]:
    """Warm up on a side stream, which compiles the kernels, then capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def train(steps: int, augment: str = "image", seed: int = 0) -> tuple[float, float]:
    """The greedy policy's distance from the target, before and after."""
    from tqdm import trange  # The benchmarks import this module on machines that lack tqdm.

    torch.manual_seed(seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    agent = DrQ(Size(), augment, device)
    before = agent.evaluate()
    agent.explore(100)
    step = captured(agent.step) if device.type == "cuda" else agent.step
    for _ in trange(steps, desc=f"DrQ-v2, shifted by {augment} ({device})"):
        step()
    agent.buffer.check()
    return before, agent.evaluate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--augment", choices=["image", "torch"], default="image", help="who shifts and casts")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    before, after = train(options.steps, options.augment, options.seed)
    print(f"Distance from the target, in an arena {2 * ARENA} wide: {before:.2f} before, {after:.2f} after")
