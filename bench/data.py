"""The random transitions that every contender stores."""

import math
from collections.abc import Iterator

import torch

from bench.workloads import GAMMA, Workload

Fields = dict[str, torch.Tensor]

CHUNK_BYTES = 64 << 20


def chunks(workload: Workload, device: torch.device) -> Iterator[Fields]:
    """Yields a whole buffer's rows, as leaves `[T, E, ...]`. With frames, a chunk is one episode."""
    generator = torch.Generator(device).manual_seed(0)
    length = workload.episode if workload.stack else max(1, CHUNK_BYTES // add_bytes(workload))
    for start in range(0, workload.steps, length):
        yield steps(workload, start, min(length, workload.steps - start), generator)


def steps(workload: Workload, start: int, count: int, generator: torch.Generator) -> Fields:
    """Returns steps `start` onward of every env. Episodes end terminated and truncated by turns."""
    device, lead = generator.device, (count, workload.envs)
    like = {"generator": generator, "device": device}
    shape = (count + 1, workload.envs, *workload.obs)
    if workload.stack:
        frames = _random_bytes(shape, generator)
        padded = torch.cat([frames[:1]] * (workload.stack - 1) + [frames])
        stacks = padded.unfold(0, workload.stack, 1).movedim(-1, 2)
        fields = {"obs": stacks[:-1], "next_obs": stacks[1:], "action": torch.randint(18, lead, **like)}
    else:
        states = _random_bytes(shape, generator) if workload.camera else torch.rand(shape, **like)
        fields = {"obs": states[:-1], "action": torch.rand((*lead, workload.action), **like)}
        if workload.has_next_obs:
            fields["next_obs"] = states[1:]
    phase = (torch.arange(start, start + count, device=device) + 1) % (2 * workload.episode)
    fields["reward"] = torch.rand(lead, **like)
    fields["terminated"] = (phase == workload.episode)[:, None].expand(lead)
    fields["truncated"] = (phase == 0)[:, None].expand(lead)
    # Stacks stay views of their frames, since writing them out would take most of the time to fill a buffer.
    return {name: value if workload.stack and "obs" in name else value.contiguous() for name, value in fields.items()}


def _random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """They are made eight at a time."""
    size = math.prod(shape)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:size].view(shape)


def next_steps(workload: Workload, device: torch.device) -> list[Fields]:
    """Returns inputs for timed adds, as leaves `[E, ...]`. On a GPU, large ones together outgrow its cache."""
    count = min(128, math.ceil((256 << 20) / add_bytes(workload))) if device.type == "cuda" else 1
    fields = steps(workload, workload.steps, count, torch.Generator(device).manual_seed(1))
    return [{name: value[t].clone() for name, value in fields.items()} for t in range(count)]


def fold_n_step(episode: Fields, n_step: int) -> Fields:
    """Returns one episode as n-step transitions, for libraries that compute them when writing."""
    reward = episode["reward"]
    t = torch.arange(len(reward), device=reward.device)
    last = (t + n_step - 1).clamp(max=len(t) - 1)
    padded = torch.cat([reward, reward.new_zeros(n_step - 1, reward.shape[1])])
    folded = episode | {name: episode[name][last] for name in ("next_obs", "terminated", "truncated")}
    folded["reward"] = sum(GAMMA**i * padded[t + i] for i in range(n_step))
    folded["discounts"] = GAMMA ** (last - t + 1)[:, None] * ~folded["terminated"]
    return folded


def row_bytes(workload: Workload) -> int:
    """Returns the size of one transition as it is added and sampled."""
    obs = math.prod(workload.obs) * (1 if workload.camera else workload.stack or 4)
    action = 8 if workload.stack else 4 * workload.action
    return obs * (2 if workload.has_next_obs else 1) + action + 4 + 2


def add_bytes(workload: Workload) -> int:
    return workload.envs * row_bytes(workload)
