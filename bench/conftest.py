"""Options of `pytest bench`, beside pytest-benchmark's own."""

from collections.abc import Iterator

import pytest
import torch

from bench import machine
from bench.contenders import CONTENDERS, entrants, variants
from bench.options import add_backend_option, add_setup_options
from bench.verdicts import label
from bench.workloads import GROUPS, Setup, cases_of


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpureplay benchmarks").addoption
    add_setup_options(add)
    add_backend_option(add)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.getoption
    setup = Setup(option("device"), option("backend"), option("tiny"))
    entries = []
    for group_name, group in GROUPS.items():
        for name in entrants(group, CONTENDERS):  # A contender's cases are adjacent: they share a buffer.
            for case in cases_of(group, setup):
                title = f"{group_name}: {case.name}" + (f", {case.workload.rows} rows" if group.growth else "")
                for variant in variants(name, case, setup):
                    test_id = f"{title}, {label(name, variant)}"
                    entries.append(pytest.param(setup, title, case, name, variant, id=test_id))
    metafunc.parametrize(("bench_setup", "title", "case", "name", "variant"), entries)


@pytest.fixture(scope="session", autouse=True)
def _threads(pytestconfig: pytest.Config) -> Iterator[None]:
    threads, on_cpu = pytestconfig.getoption("threads"), pytestconfig.getoption("device").type == "cpu"
    torch.set_num_threads(threads)
    with machine.pinned(threads if on_cpu else machine.cores()):
        yield
