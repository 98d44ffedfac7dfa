"""Each buffer's part of a training step: it adds a step of every env, and gives a batch that the networks can take."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import gpureplay
from bench import data
from bench.contenders import build, shifts
from bench.contenders.base import first_row, to_numpy
from bench.contenders.hindsight import SHARE, reward, with_goals
from bench.contenders.ring import STACKS
from bench.data import Fields
from bench.workloads import FRESH, GAMMA, GRAPH, OFFSET, OURS, RING, SCALE, SHIFT, Setup, Workload


class Source(NamedTuple):
    arrive: Callable[[], None]  # It puts the envs' next step where `draw` finds it.
    draw: Callable[[], Fields]
    capturable: bool


def _arrivals(workload: Workload, setup: Setup, folded: bool = False) -> tuple[Fields, Callable[[], None]]:
    """Returns leaves [envs, ...], and a call that refills them with the next step of an episode that repeats."""
    length = workload.episode if workload.envs == 1 else 8
    episode = data.steps(workload, 0, length, torch.Generator(setup.device).manual_seed(1))
    episode["truncated"][-1] |= ~episode["terminated"][-1]  # Every buffer then knows where it starts again.
    episode = data.fold_n_step(episode, workload.n_step) if folded and workload.n_step > 1 else episode
    step, times = {name: leaf[0].clone() for name, leaf in episode.items()}, itertools.cycle(range(length))

    def arrive() -> None:
        t = next(times)
        for name, leaf in step.items():
            leaf.copy_(episode[name][t])

    return step, arrive


def _ready(batch: Mapping[str, Any], discounts: torch.Tensor | None = None) -> Fields:
    """Goals are joined to observations. Without `discounts`, rows are single steps."""
    names = ("observation", "desired_goal")
    ready = {
        name: batch[name] if isinstance(batch[name], torch.Tensor) else torch.cat([batch[name][n] for n in names], 1)
        for name in STACKS
    }
    if discounts is None:
        discounts = GAMMA * (batch["terminated"].flatten() == 0)
    action = batch["action"].float().view(len(discounts), -1)
    return ready | {"action": action, "reward": batch["reward"].flatten(), "discounts": discounts}


def ours(workload: Workload, size: int, setup: Setup) -> Source:
    buffer, (step, arrive) = build(OURS, workload, setup).buffer, _arrivals(workload, setup)
    options: dict[str, Any] = {"n_step": workload.n_step, "gamma": GAMMA}
    step = step if workload.envs > 1 else first_row(step)
    if workload.stack:
        step |= {name: step[name].flatten(0, 1) for name in STACKS}
        image = gpureplay.Image(shift=SHIFT, dtype=torch.float32, scale=SCALE, offset=OFFSET)
        options["images"] = dict.fromkeys(STACKS, image)
    if workload.goal:
        step, options["hindsight"] = with_goals(step, workload.goal), gpureplay.Hindsight(reward, share=SHARE)

    def draw() -> Fields:
        buffer.add(step)
        batch = buffer.sample(size, **options)
        return _ready(batch, batch.discounts)

    return Source(arrive, draw, True)


def torchrl(workload: Workload, size: int, setup: Setup) -> Source:
    """It is given n-step rows ready-made. Images are shifted as DrQ-v2 shifts them."""
    buffer, (step, arrive) = build("TorchRL", workload, setup).buffer, _arrivals(workload, setup, folded=True)
    from tensordict import TensorDict

    rows = TensorDict(step, [workload.envs])

    def draw() -> Fields:
        buffer.extend(rows)
        batch = dict(buffer.sample(size).items())
        if workload.stack:
            for name, corners in zip(STACKS, shifts.draw_corners(2, size, setup.device), strict=True):
                [shifted] = shifts.by_grid_sample(batch[name].flatten(1, 2), [(slice(None), corners)])
                batch[name] = shifted.mul_(SCALE).add_(OFFSET)
        return _ready(batch, batch.get("discounts"))

    return Source(arrive, draw, False)


def sb3(workload: Workload, size: int, setup: Setup) -> Source:
    contender, (step, arrive) = build("SB3", workload, setup), _arrivals(workload, setup)
    sample = contender.sampler(size, FRESH)

    def draw() -> Fields:
        row = with_goals(step, workload.goal)
        stacks, row = [to_numpy(row[name]) for name in STACKS], to_numpy(step)
        infos = [{"TimeLimit.truncated": bool(row["truncated"][0])}]
        contender.buffer.add(*stacks, row["action"], row["reward"], row["terminated"] | row["truncated"], infos)
        return _ready(sample())

    return Source(arrive, draw, False)


def plain(workload: Workload, size: int, setup: Setup) -> Source:
    """A ring in torch that sums n-step returns as it samples, as FastTD3's own does."""
    ring, (step, arrive) = build(RING, replace(workload, n_step=1), setup), _arrivals(workload, setup)
    add, tables, n_step = ring.adder(GRAPH), ring.tables, workload.n_step
    ahead = workload.envs * torch.arange(n_step, device=setup.device)
    powers = GAMMA ** torch.arange(n_step + 1, device=setup.device)

    def draw() -> Fields:
        add(step)
        ages = torch.randint(workload.rows - (n_step - 1) * workload.envs, (size, 1), device=setup.device)
        rows = (ring.device_cursor * workload.envs + ages + ahead) % workload.rows
        ended = tables["terminated"][rows] | tables["truncated"][rows]
        inside = ended.cumsum(1) == ended
        covered = inside.sum(1)
        first, last = rows[:, 0], rows.gather(1, covered[:, None] - 1)[:, 0]
        batch = {name: tables[name].index_select(0, first) for name in ("obs", "action")}
        batch["next_obs"] = tables["next_obs"].index_select(0, last)
        batch["reward"] = (tables["reward"][rows] * inside * powers[:n_step]).sum(1)
        return _ready(batch, powers[covered] * ~tables["terminated"][last])

    return Source(arrive, draw, True)
