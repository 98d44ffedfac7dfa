"""What a call on the Triton backend costs the host, measured on the simulator with kernels that do not run.

The times include torch's real allocator and streams, and the simulator's small share of a launch. They leave out the
CUDA driver and the kernels, so they are not GPU times. As in a training loop, a sample's batch lives until the next is
drawn, and the attributes that its options call for are read.

python -m tests.simulator -m bench.host_cost
"""

import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from bench.timing import Timer
from gpureplay import Batch, Frames, Prioritized, ReplayBuffer
from gpureplay_kernels.triton import launch
from tests import simulator

ROUNDS, ROUND_SECONDS = 401, 0.001  # most rounds this short run without an interruption
FRESH_TARGET = 1.5
ENVS, BATCH = 8, 256


def _step(obs: torch.Tensor) -> dict[str, torch.Tensor]:
    flag = torch.zeros(ENVS, dtype=torch.bool)
    step = {"obs": obs, "action": torch.zeros(ENVS, 6), "reward": torch.zeros(ENVS), "next_obs": obs}
    return {name: value.cuda() for name, value in (step | {"terminated": flag, "truncated": flag}).items()}


def _sampler(buffer: ReplayBuffer, attributes: tuple[str, ...], **options: object) -> Callable[[], object]:
    latest: deque[Batch] = deque(maxlen=1)

    def sample() -> None:
        latest.append(batch := buffer.sample(BATCH, **options))
        for name in attributes:
            getattr(batch, name)

    return sample


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    """Each has been made once, with kernels that ran."""
    states, stacks = torch.zeros(ENVS, 17), torch.zeros(ENVS, 4, 84, 84, dtype=torch.uint8)
    atari, n_step = {"frames": Frames(4), "priority": Prioritized()}, {"n_step": 3, "gamma": 0.99}
    for name, obs, kind, options, attributes in [
        ("control", states, {}, {}, ()),
        ("prioritized", states, {"priority": Prioritized()}, {}, ("ids", "weights")),
        ("atari, prioritized, n_step=3", stacks, atari, n_step, ("ids", "weights", "discounts")),
    ]:
        buffer, step = ReplayBuffer(2**20, num_envs=ENVS, backend="triton", **kind), _step(obs)
        buffer.add(step)
        out = buffer.sample(BATCH, **options)
        yield f"{name}: add", lambda b=buffer, s=step: b.add(s)
        yield f"{name}: sample, out=", _sampler(buffer, attributes, out=out, **options)
        yield f"{name}: sample", _sampler(buffer, attributes, **options)
        if kind:
            buffer.update_priorities(out.ids, out.weights)
            yield f"{name}: update_priorities", lambda b=buffer, i=out.ids, p=out.weights: b.update_priorities(i, p)


def main() -> None:
    ours, launches = {name: Timer(call, wait=lambda: None) for name, call in calls()}, {}
    with mock.patch.object(launch, "_takes_words", lambda compiled, count: False):
        tritons = {name: Timer(call, wait=lambda: None) for name, call in calls()}
    with simulator.dry_run():
        for name in ours:
            with simulator.launches() as launches[name]:
                ours[name].call()
            ours[name].calibrate(ROUND_SECONDS)
            tritons[name].calibrate(ROUND_SECONDS)
        for _ in range(ROUNDS):
            for name in ours:
                ours[name].round()
                tritons[name].round()
    print("| Call | Host µs | With Triton's cached launcher | Ratio | Launches |\n|---|---:|---:|---:|---|")
    for name, kernels in launches.items():
        own, other = (timers[name].summary()["median_us"] for timers in (ours, tritons))
        listed = ", ".join(kernel.name for kernel in kernels)
        print(f"| {name} | {own:.0f} | {other:.0f} | {other / own:.1f}x | {len(kernels)}: {listed} |")
    print("\n| Fresh sample | Time over that of `out=` | Target |\n|---|---:|---|")
    for name in ours:
        if name.endswith(": sample"):
            rounds = zip(ours[name].seconds, ours[f"{name}, out="].seconds, strict=True)
            ratio = statistics.median(fresh / refill for fresh, refill in rounds)
            verdict = "met" if ratio <= FRESH_TARGET else "**missed**"
            print(f"| {name.removesuffix(': sample')} | {ratio:.2f}x | within {FRESH_TARGET}x: {verdict} |")


if __name__ == "__main__":
    if not simulator.is_running():
        sys.exit("Run it on the simulator: python -m tests.simulator -m bench.host_cost")
    main()
