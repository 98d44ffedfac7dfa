"""The Ape-X example solves CartPole, with processes and under torchrun, and the manual's programs of that kind run."""

import re

import pytest

from tests.concurrency import python
from tests.feed.helpers import needs_linux
from tests.manual import BLOCKS

pytestmark = [pytest.mark.slow, needs_linux]
EXAMPLE = "examples/apex_cartpole.py"
WITH_PROCESSES, RESUMING, WITH_RANKS, _CAPTURING = BLOCKS["actors"].values()


def torchrun(script):
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return python("-m", "torch.distributed.run", "--nproc-per-node", 3, *loopback, script)


def counts(output):
    return map(int, re.search(r"(\d+) rows inserted, (\d+) drawn", output).groups())


def assert_solved_at_the_ratio(output):
    inserted, drawn = counts(output)
    assert abs((inserted - 1000) * 32 - drawn) <= 1000 * 32 / 10
    assert int(re.search(r"new episodes: (\d+)", output)[1]) >= 475


def test_processes_solve_it():
    assert_solved_at_the_ratio(python(EXAMPLE))


def test_ranks_solve_it():
    assert_solved_at_the_ratio(torchrun(EXAMPLE))


@pytest.mark.parametrize(
    ("code", "run"), [(WITH_PROCESSES, python), (WITH_RANKS, torchrun)], ids=["processes", "ranks"]
)
def test_the_pages_programs_keep_the_ratio_and_end(tmp_path, code, run):
    (script := tmp_path / "program.py").write_text(code)
    inserted, drawn = counts(output := run(script))
    assert drawn == 100 * 256 and abs((inserted - 1000) * 8 - drawn) <= 1000 * 8 / 10
    assert output.count("the feed is closed") == 2


def test_the_pages_resumed_feed_waits_for_new_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(RESUMING, names := {})
    with names["resumed"] as feed, feed.writer() as writer:
        writer.extend({"obs": [0] * 15})
        with pytest.raises(TimeoutError):
            feed.sample(64, timeout=0)
        writer.add({"obs": 0})
        feed.sample(64, timeout=0)


def test_the_manuals_shards_hold_their_own_rows(tmp_path):
    (script := tmp_path / "program.py").write_text(BLOCKS["concurrency"]["Data-parallel training"])
    assert sorted(re.findall(r"Rank (\d) holds (\d+)", torchrun(script))) == [("0", "100"), ("1", "200"), ("2", "300")]
