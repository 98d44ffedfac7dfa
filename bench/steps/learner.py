"""The update that every buffer of a task feeds: twin critics, a deterministic actor and their targets."""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bench.data import Fields
from examples import drq_pixels


def _mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Learner:
    """Its networks are sized by a first batch. Images go through DrQ-v2's encoder."""

    def __init__(self, batch: Fields, critic_widths: Sequence[int], actor_widths: Sequence[int]) -> None:
        device, features, actions = batch["obs"].device, batch["obs"].shape[1], batch["action"].shape[1]
        self.encoder: nn.Module = nn.Identity()
        if batch["obs"].ndim == 4:
            convolutions, flat = drq_pixels.encoder(drq_pixels.Size(pixels=84, strides=(2, 1, 1, 1), filters=32))
            self.encoder, features = nn.Sequential(convolutions, drq_pixels.trunk(flat)), 50
        self.actor = _mlp(features, *actor_widths, actions).append(nn.Tanh()).to(device)
        self.critics = nn.ModuleList(_mlp(features + actions, *critic_widths, 1) for _ in range(2))
        valuing = nn.ModuleList([self.encoder, self.critics]).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer, self.critic_optimizer = (
            torch.optim.Adam(part.parameters(), 1e-4, fused=True, capturable=device.type == "cuda")
            for part in (self.actor, valuing)
        )

    def update(self, batch: Fields) -> None:
        with torch.no_grad():
            following = self.encoder(batch["next_obs"])
            action = self.actor(following)
            action = (action + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
            wanted = batch["reward"] + batch["discounts"] * _values(self.targets, following, action).amin(0)
        features = self.encoder(batch["obs"])
        errors = _values(self.critics, features, batch["action"]) - wanted
        drq_pixels.descend(self.critic_optimizer, errors.square().mean())
        features = features.detach()
        drq_pixels.descend(self.actor_optimizer, -_values(self.critics[:1], features, self.actor(features)).mean())
        with torch.no_grad():
            for target, online in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, 0.01)


def _values(critics: nn.Module, features: Tensor, action: Tensor) -> Tensor:
    inputs = torch.cat([features, action], 1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics.children()])
