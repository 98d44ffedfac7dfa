"""A few seconds of real calls on one backend, with answers that are known in advance."""

from typing import Any

import torch
from torch import Tensor

from ._options import Frames, Prioritized
from ._replay import ReplayBuffer
from ._sequence import SequenceBuffer

ENVS, KEPT, STEPS, EPISODE, STACK, WINDOW = 3, 40, 100, 10, 4, 5
GAMMA, DRAWS = 0.5, 1000
# What seed 0 first draws from the windows below. Every backend must agree.
FIRST_WINDOWS = [274, 243, 221, 273, 225, 180, 275, 195]


class WrongResult(Exception):
    pass


def _expect(what: str, found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape or not torch.allclose(found.cpu().double(), expected.double(), rtol=1e-5):
        raise WrongResult(f"wrong {what}")


def _stacks(ids: Tensor) -> Tensor:
    """[..., STACK, 48] uint8: frames that move on by one a step."""
    return ((ids[..., None, None] + ENVS * torch.arange(STACK)[:, None] + torch.arange(48)) % 251).to(torch.uint8)


def _rows(ids: Tensor) -> dict[str, Tensor]:
    ended = ids // ENVS % EPISODE == EPISODE - 1
    return {"obs": _stacks(ids), "next_obs": _stacks(ids + ENVS), "reward": ids.float(), "terminated": ended}


def _fill(buffer: ReplayBuffer | SequenceBuffer) -> None:
    """More than a lap: in bulk from the host, and then a step from the device."""
    ids = torch.arange(STEPS * ENVS).view(STEPS, ENVS)
    buffer.extend(_rows(ids[:-1]))
    buffer.add({name: value.to(buffer.device) for name, value in _rows(ids[-1]).items()})


def _check_transitions(**place: Any) -> None:
    options: dict[str, Any] = {"frames": Frames(STACK, spare=1), "priority": Prioritized(alpha=1, eps=0)}
    buffer = ReplayBuffer(KEPT * ENVS, num_envs=ENVS, seed=0, **options, **place)
    _fill(buffer)
    live = torch.arange((STEPS - KEPT) * ENVS, STEPS * ENVS)
    _expect("live ids", buffer.ids(), live)
    buffer.update_priorities(live, live % 4)
    batch = buffer.sample(DRAWS, n_step=3, gamma=GAMMA, beta=1.0)
    ids = batch.ids.cpu()
    # Stratified draws give each row its share of the batch, to within two.
    shares = DRAWS * (live % 4) / (live % 4).sum()
    if ((ids[:, None] == live).sum(0) - shares).abs().max() >= 2:
        raise WrongResult("wrong frequencies of prioritized draws")
    left = EPISODE - ids // ENVS % EPISODE
    steps = left.clamp(max=3)
    returns = torch.stack([GAMMA**i * (ids + i * ENVS) * (i < steps) for i in range(3)]).sum(0)
    _expect("weights", batch.weights, 1 / (ids % 4))
    _expect("obs", batch["obs"], _stacks(ids))
    _expect("next_obs", batch["next_obs"], _stacks(ids + steps * ENVS))
    _expect("n-step returns", batch["reward"], returns)
    _expect("discounts", batch.discounts, GAMMA**steps * (left > 3))
    buffer.check()


def _check_windows(**place: Any) -> None:
    buffer = SequenceBuffer(KEPT * ENVS, WINDOW, boundary="inside", num_envs=ENVS, seed=0, **place)
    _fill(buffer)
    batch, expected = buffer.sample(len(FIRST_WINDOWS)), torch.tensor(FIRST_WINDOWS)
    _expect("draws for a seed", batch.ids, expected)
    for name, value in _rows(expected[:, None] + ENVS * torch.arange(WINDOW)).items():
        _expect(f"windows of {name}", batch[name], value)
    buffer.check()


def self_check(device: torch.device, backend: str) -> None:
    """Raises WrongResult, or whatever the backend raises."""
    _check_transitions(device=device, backend=backend)
    _check_windows(device=device, backend=backend)
