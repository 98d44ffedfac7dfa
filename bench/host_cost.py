"""What a call on the Triton backend costs the host, measured without a GPU.

Kernels are compiled, and launched into a driver that does nothing, on tensors of the `meta` device. So the
times are the host's share alone: no driver and no kernel. Batches are on the CPU, and are allocated by the call that a
GPU's are, so `malloc` stands in for the caching allocator. As in a training loop, a sample's batch lives until the next
is drawn, and the attributes that its options call for are read.

python -m bench.host_cost
"""

import statistics
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from bench.stubs import scenarios, triton_driver
from bench.timing import Timer
from gpureplay import Batch, Prioritized, ReplayBuffer
from gpureplay_kernels.compat.torch import tensor_maker
from gpureplay_kernels.gpu import ring
from gpureplay_kernels.gpu.read import GpuRead
from gpureplay_kernels.triton import launch

ROUNDS, ROUND_SECONDS = 401, 0.001  # most rounds this short run without an interruption
FRESH_TARGET = 1.5


class _ReadIntoHostMemory(GpuRead):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._makers = [tensor_maker(*form, "cpu") for form in zip(self._shapes, self._dtypes, strict=True)]


def _sampler(buffer: ReplayBuffer, attributes: tuple[str, ...], **options: object) -> Callable[[], object]:
    latest: deque[Batch] = deque(maxlen=1)

    def sample() -> None:
        latest.append(batch := buffer.sample(256, **options))
        for name in attributes:
            getattr(batch, name)

    return sample


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    control, prioritized = scenarios.control(), scenarios.control(priority=Prioritized())
    n_step = {"n_step": 3, "gamma": 0.99}
    for name, (buffer, make_step), options, attributes in [
        ("control", control, {}, ()),
        ("prioritized", prioritized, {}, ("ids", "weights")),
        ("atari, prioritized, n_step=3", scenarios.atari(), n_step, ("ids", "weights", "discounts")),
    ]:
        step, ids, priorities = make_step(buffer.num_envs), scenarios.ids(256), scenarios.meta(256)
        buffer.add(step)
        out = buffer.sample(256, **options)
        yield f"{name}: add", lambda b=buffer, s=step: b.add(s)
        yield f"{name}: sample, out=", _sampler(buffer, attributes, out=out, **options)
        yield f"{name}: sample", _sampler(buffer, attributes, **options)
        if name != "control":
            yield f"{name}: update_priorities", lambda b=buffer, i=ids, p=priorities: b.update_priorities(i, p)


def _calibrated(call: Callable[[], object]) -> Timer:
    call()
    timer = Timer(call, wait=lambda: None)
    timer.calibrate(ROUND_SECONDS)
    return timer


@mock.patch.object(ring, "GpuRead", _ReadIntoHostMemory)
def main() -> None:
    driver, launches = triton_driver.install(), {}
    for name, call in calls():
        call()
        with driver.launched() as launches[name]:
            call()
    silent = triton_driver.install()  # records nothing
    silent.library.cuLaunchKernelEx = lambda config, function, parameters, extra: 0
    silent.launcher_cls = lambda source, metadata: lambda *arguments: None
    ours = {name: _calibrated(call) for name, call in calls()}
    with mock.patch.object(launch, "_takes_words", lambda compiled, count: False):
        tritons = {name: _calibrated(call) for name, call in calls()}
    for _ in range(ROUNDS):
        for name in ours:
            ours[name].round()
            tritons[name].round()
    print("| Call | Host µs | With Triton's cached launcher | Ratio | Launches |\n|---|---:|---:|---:|---|")
    for name, kernels in launches.items():
        own, other = (timers[name].summary()["median_us"] for timers in (ours, tritons))
        print(f"| {name} | {own:.0f} | {other:.0f} | {other / own:.1f}x | {len(kernels)}: {', '.join(kernels)} |")
    print("\n| Fresh sample | Time over that of `out=` | Target |\n|---|---:|---|")
    for name in ours:
        if name.endswith(": sample"):
            rounds = zip(ours[name].seconds, ours[f"{name}, out="].seconds, strict=True)
            ratio = statistics.median(fresh / refill for fresh, refill in rounds)
            verdict = "met" if ratio <= FRESH_TARGET else "**missed**"
            print(f"| {name.removesuffix(': sample')} | {ratio:.2f}x | within {FRESH_TARGET}x: {verdict} |")


if __name__ == "__main__":
    main()
