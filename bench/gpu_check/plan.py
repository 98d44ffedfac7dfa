"""The stages of the GPU check, in the order in which they run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tests:
    """A run of pytest."""

    name: str
    args: tuple[str, ...]
    backend: str = "triton"
    core_share: float = 0  # Its tests are dealt out to processes on this part of the cores, since most compile.
    sanitizer: str | None = None
    needs: tuple[str, ...] = ()  # Without these modules it is skipped.


@dataclass(frozen=True)
class Benchmarks:
    """A run of `python -m bench`."""

    name: str
    args: tuple[str, ...] = ()


Stage = Tests | Benchmarks


@dataclass(frozen=True)
class Wave:
    """Stages that run side by side. They are stopped at the limit if a later wave still needs the time."""

    stages: tuple[Stage, ...]
    limit_s: float


def _timed(name: str, *workloads: str) -> tuple[Stage]:
    return (Benchmarks(name, ("--rounds", "7", "--workloads", *workloads)),)


_SMALL = ("tests/gpu/test_small.py",)
WAVES = (
    Wave(
        (
            Tests("gpu", ("tests/gpu",), core_share=0.4),
            Tests("cupy-gpu", ("tests/gpu",), "cupy", core_share=0.15),
            Tests(
                "training",
                tuple(f"tests/examples/test_{name}.py" for name in ("control", "drq", "sac")),
                core_share=0.2,
            ),
            Tests("memcheck", _SMALL, sanitizer="memcheck"),
            Tests("racecheck", _SMALL, sanitizer="racecheck"),
            Tests("cupy-memcheck", _SMALL, "cupy", sanitizer="memcheck"),
            Tests("cupy-racecheck", _SMALL, "cupy", sanitizer="racecheck"),
        ),
        limit_s=180,
    ),
    # No card has a figure for this code in these workloads yet. The first five have the targets that matter most.
    Wave(
        _timed(
            "new-benchmarks",
            *("sac", "pixels", "offload", "control", "prioritized"),
            *("chunks", "steps", "hindsight", "goals", "boundaries", "moving", "writes", "draws", "slices"),
        ),
        limit_s=200,
    ),
    Wave(
        (
            Tests("feed", ("tests/feed",), core_share=0.15),
            Tests("checkpoint", ("tests/checkpoint",), core_share=0.15),
            Tests("prefetch", ("tests/buffer/test_prefetch.py",)),
            Tests(
                "compiled", ("tests/buffer/test_full_graph.py", "tests/buffer/test_torch_compile.py"), core_share=0.2
            ),
            Tests("contenders", ("tests/project/test_bench_pixels.py", "tests/project/test_bench_chunks.py")),
            Tests("gymnasium", ("tests/gymnasium",), core_share=0.15, needs=("gymnasium",)),
            Tests("sb3", ("tests/sb3",), core_share=0.15, needs=("stable_baselines3",)),
            Tests("torchrl", ("tests/torchrl",), core_share=0.15, needs=("torchrl", "gymnasium")),
        ),
        limit_s=120,
    ),
    Wave(_timed("benchmarks", "parallel", "atari", "sequences", "rainbow", "bulk"), 150),
    # The simulator runs all of these too, so they come last.
    Wave(
        (
            Tests("behaviour", ("tests/behaviour",), core_share=0.8),
            Tests("cupy-behaviour", ("tests/behaviour",), "cupy", core_share=0.2),
        ),
        limit_s=300,
    ),
)
