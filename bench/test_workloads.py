"""The suite's cases under pytest-benchmark, one contender after another."""

import functools

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.calls import make_call
from bench.contenders import build
from bench.contenders.base import Absent
from bench.timing import now
from bench.workloads import Case, Setup

latest_buffer = functools.lru_cache(maxsize=1)(build)


@pytest.mark.benchmark(timer=now)
def test_speed(
    benchmark: BenchmarkFixture, bench_setup: Setup, title: str, case: Case, name: str, variant: str
) -> None:
    try:
        contender = latest_buffer(name, case.workload, bench_setup)
    except Absent as reason:
        pytest.skip(f"{name}: {reason}")
    call = make_call(contender, case, variant)

    def call_and_wait() -> None:
        call()
        contender.wait()

    benchmark.group = title
    benchmark.extra_info["notes"] = contender.notes
    benchmark(call_and_wait)
