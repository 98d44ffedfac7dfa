"""What a call on the Triton backend costs the host, measured without a GPU.

Kernels are compiled, and launched into a driver that does nothing, on tensors of the `meta` device. So the
times are Python's share alone: no driver, no kernel, and outputs that no allocator had to find room for.

python -m bench.host_cost
"""

from collections.abc import Callable, Iterator
from unittest import mock

from bench.stubs import scenarios, triton_driver
from bench.timing import Timer
from gpureplay import Prioritized
from gpureplay_kernels.triton import launch

ROUNDS, ROUND_SECONDS = 21, 0.02


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    control, prioritized = scenarios.control(), scenarios.control(priority=Prioritized())
    n_step = {"n_step": 3, "gamma": 0.99}
    for name, (buffer, make_step), options in [
        ("control", control, {}),
        ("prioritized", prioritized, {}),
        ("atari, prioritized, n_step=3", scenarios.atari(), n_step),
    ]:
        step, priorities = make_step(buffer.num_envs), scenarios.meta(256)
        buffer.add(step)
        out = buffer.sample(256, **options)
        yield f"{name}: add", lambda b=buffer, s=step: b.add(s)
        yield f"{name}: sample, out=", lambda b=buffer, k=options, o=out: b.sample(256, out=o, **k)
        if name != "control":
            yield f"{name}: update_priorities", lambda b=buffer, o=out, p=priorities: b.update_priorities(o.ids, p)


def _calibrated(call: Callable[[], object]) -> Timer:
    call()
    timer = Timer(call, wait=lambda: None)
    timer.calibrate(ROUND_SECONDS)
    return timer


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


if __name__ == "__main__":
    main()
