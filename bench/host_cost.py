"""What a call on the Triton backend costs the host, measured on the simulator with kernels that do not run.

The times include torch's real allocator and streams, and the simulator's small share of a launch. They leave out the
CUDA driver and the kernels, so they are not GPU times. As in a training loop, a sample's batch lives until the next is
drawn, and the attributes that its options call for are read.

Each call is timed in a loop, and cold: alone, after a real update of small networks has had the host's caches.
"""

import statistics
from collections import deque
from collections.abc import Iterator
from unittest import mock

import torch

from bench.processes import Entry
from bench.results import Result
from bench.steps.learner import Learner
from bench.timing import Call, Timer, turns
from bench.workloads import MAX_OVER_RELEASE, OURS, Setup
from gpureplay import Batch, Frames, Prioritized, ReplayBuffer
from gpureplay_kernels.triton import launch
from tests import simulator

ROUND_SECONDS = 0.001  # Most rounds this short run without an interruption.
FRESH_TARGET = 1.5
OVER_RELEASE = 0.67  # This is the target for `add` and `sample(out=)`.
ENVS, BATCH = 8, 256
COLD = "cold"


def _step(obs: torch.Tensor) -> dict[str, torch.Tensor]:
    flag = torch.zeros(ENVS, dtype=torch.bool)
    step = {"obs": obs, "action": torch.zeros(ENVS, 6), "reward": torch.zeros(ENVS), "next_obs": obs}
    return {name: value.cuda() for name, value in (step | {"terminated": flag, "truncated": flag}).items()}


def _sampler(buffer: ReplayBuffer, attributes: tuple[str, ...], **options: object) -> Call:
    latest: deque[Batch] = deque(maxlen=1)

    def sample() -> None:
        latest.append(batch := buffer.sample(BATCH, **options))
        for name in attributes:
            getattr(batch, name)

    return sample


def calls(rows: int) -> Iterator[tuple[str, Call]]:
    """Each has been made once, with kernels that ran."""
    row = {name: leaf[0].cpu().numpy() for name, leaf in _step(torch.zeros(ENVS, 17)).items()}
    one_env = ReplayBuffer(rows, backend="triton")
    one_env.add(row)
    yield "one NumPy row: add", lambda: one_env.add(row)
    states, stacks = torch.zeros(ENVS, 17), torch.zeros(ENVS, 4, 84, 84, dtype=torch.uint8)
    # Frames that grow go by what they read from the device, and so need kernels that run.
    atari, n_step = {"frames": Frames(4, spare=0.03), "priority": Prioritized()}, {"n_step": 3, "gamma": 0.99}
    for name, obs, kind, options, attributes in [
        ("control", states, {}, {}, ()),
        ("prioritized", states, {"priority": Prioritized()}, {}, ("ids", "weights")),
        ("atari, prioritized, n_step=3", stacks, atari, n_step, ("ids", "weights", "discounts")),
    ]:
        buffer, step = ReplayBuffer(rows, num_envs=ENVS, backend="triton", **kind), _step(obs)
        buffer.add(step)
        out = buffer.sample(BATCH, **options)
        yield f"{name}: add", lambda b=buffer, s=step: b.add(s)
        yield f"{name}: sample, out=", _sampler(buffer, attributes, out=out, **options)
        yield f"{name}: sample", _sampler(buffer, attributes, **options)
        if kind:
            buffer.update_priorities(out.ids, out.weights)
            yield f"{name}: update_priorities", lambda b=buffer, i=out.ids, p=out.weights: b.update_priorities(i, p)


def is_simulated() -> bool:
    return simulator.is_running()


def _update() -> Call:
    """Returns an update of twin critics and an actor. It runs on the CPU, since the simulator would only launch it."""
    shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "discounts": ()}
    batch = {name: torch.rand(BATCH, *shape) for name, shape in shapes.items()}
    learner = Learner(batch, (256, 256), (256, 256))
    return lambda: learner.update(batch)


def _rows(setup: Setup) -> int:
    return 2**10 if setup.tiny else 2**17


def entries(setup: Setup) -> Iterator[Entry]:
    """Kernels do not run from the first entry until the last has been timed."""
    found, update = dict(calls(_rows(setup))), _update()
    with simulator.dry_run():
        for name, call in found.items():
            most = OVER_RELEASE if name.endswith(("add", "out=")) else MAX_OVER_RELEASE
            yield Entry(name, Timer(call), most)
            yield Entry(f"{name}, {COLD}", Timer(call, disturb=update), most)


def measure(setup: Setup) -> Iterator[Result]:
    ours, update, launches = {name: Timer(call) for name, call in calls(_rows(setup))}, _update(), {}
    cold = {name: Timer(timer.call, disturb=update) for name, timer in ours.items()}
    with mock.patch.object(launch, "_takes_words", lambda compiled, count: False):
        tritons = {name: Timer(call) for name, call in calls(_rows(setup))}
    with simulator.dry_run():
        for name in ours:
            with simulator.launches() as launches[name]:
                ours[name].call()
            ours[name].calibrate(ROUND_SECONDS)
            tritons[name].calibrate(ROUND_SECONDS)
        for name in turns(ours, setup.rounds):
            for timers in (ours, tritons, cold):
                timers[name].round()
    for name, timer in ours.items():
        result = Result("host-cost", name, OURS, timer.summary(), notes=[kernel.name for kernel in launches[name]])
        if name.endswith(": sample"):
            rounds = zip(timer.seconds, ours[f"{name}, out="].seconds, strict=True)
            ratio = result.figures["times_out"] = statistics.median(fresh / refill for fresh, refill in rounds)
            result.targets[f"within {FRESH_TARGET}x"] = ratio <= FRESH_TARGET
        yield result
        yield Result("host-cost", name, f"{OURS} {COLD}", cold[name].summary())
        yield Result("host-cost", name, "Triton's cached launcher", tritons[name].summary())
