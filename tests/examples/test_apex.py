"""The Ape-X example solves CartPole, and the same file runs under torchrun."""

import re

from tests.concurrency import python
from tests.feed.helpers import needs_linux

pytestmark = needs_linux
EXAMPLE = "examples/apex_cartpole.py"


def assert_solved_at_the_ratio(output):
    inserted, drawn = map(int, re.search(r"(\d+) rows inserted, (\d+) drawn", output).groups())
    assert abs((inserted - 1000) * 32 - drawn) <= 1000 * 32 / 10
    assert int(re.search(r"new episodes: (\d+)", output)[1]) >= 475


def test_processes_solve_it():
    assert_solved_at_the_ratio(python(EXAMPLE))


def test_ranks_solve_it():
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    assert_solved_at_the_ratio(python("-m", "torch.distributed.run", "--nproc-per-node", 3, *loopback, EXAMPLE))
