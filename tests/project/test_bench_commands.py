"""The commands of `python -m bench` write one kind of record, and refuse what they cannot do."""

import shutil

import pytest
import torch

from bench import ROOT, results, timing
from bench.cli import main
from bench.results import Result, Run
from bench.workloads import GROUPS, Op, Setup, cases_of

pytestmark = pytest.mark.needs("cpu")
RESULTS = ROOT / "bench" / "results"


@pytest.fixture
def measure(tmp_path, capsys):
    """Runs a tiny command, checks that `report` prints the same from its file, and returns the run and the text."""

    def measure(*args):
        out = tmp_path / "run.json"
        assert main([*args, "--tiny", "--device=cpu", f"--threads={torch.get_num_threads()}", f"--out={out}"]) == 0
        printed = capsys.readouterr().out
        assert main(["report", str(out)]) == 0
        assert capsys.readouterr().out == printed
        (run,) = results.read(out)
        return run, printed

    return measure


def test_tiny_cases_of_one_name_stay_apart(measure):
    run, printed = measure("run", "--workloads", "batches", "--no-chart", "--peers")
    assert [case.case for case in run.comparisons("batches")] == ["sample 32", *["sample 64"] * 3]
    assert printed.count("| batches: sample 64, out= |") == 3


@pytest.mark.slow
def test_another_checkout_is_timed_with_its_own_code_and_what_it_lacks_is_named(measure, tmp_path):
    """Its `add` sleeps, and it cannot sample with `out=`."""
    other = tmp_path / "release"
    shutil.copytree(ROOT / "gpureplay", other / "gpureplay")
    (other / "kernels").symlink_to(ROOT / "kernels")
    with (other / "gpureplay" / "__init__.py").open("a") as file:
        file.write("import time\nsample = ReplayBuffer.sample\n")
        file.write("ReplayBuffer.add = lambda self, step: time.sleep(0.05)\n")
        file.write("ReplayBuffer.sample = lambda self, size: sample(self, size)\n")
    run, printed = measure("run", "--workloads", "control", "actors", f"--against={other}")
    add, sample = run.comparisons("against")
    assert (add.case, sample.case) == ("control: add 1", "control: sample 64")
    assert add.timings["the other checkout"]["median_us"] >= 50_000
    assert [[*case.results["gpureplay"].targets] for case in (add, sample)] == [["within 1.3x"], ["within 1.1x"]]
    assert "The other checkout is release." in printed and "the other checkout: TypeError: " in printed


def test_checkpoints_are_timed_beside_a_plain_write_and_read(measure, tmp_path):
    run, printed = measure("checkpoint", f"--folder={tmp_path}")
    calls = ["save", "plain write", "load", "extend_episodes", "plain read"]
    assert [(case.case, [*case.results]) for case in run.comparisons("checkpoint")] == [
        ("frames", calls),
        ("narrow", calls),
    ]
    assert printed.count(" MB)") == 6
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_kernels_are_timed_with_and_without_early_starts(measure):
    run, printed = measure("kernels", "--rehearse-gpu", "--workloads", "sequences", "--backends", "cpu")
    assert [[*result.figures] for result in run.results] == [["replay_us", "in_turn_us"]]
    assert "| sequences: sample 64 | cpu |" in printed


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.stem)
def test_committed_results_are_reported_and_written_back_unchanged(path, tmp_path, capsys):
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out.strip()
    results.write(tmp_path / "again.json", results.read(path))
    assert (tmp_path / "again.json").read_text() == path.read_text()


def test_a_saved_run_is_charted(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["report", str(RESULTS / "bench-amd-epyc-2-threads.json"), f"--chart={tmp_path / 'run.png'}"]) == 0
    assert (tmp_path / "run.png").exists()


def test_every_headline_of_the_chart_is_a_case_on_a_cpu():
    pytest.importorskip("matplotlib")
    from bench.chart import HEADLINES

    for (workload, position), title in HEADLINES.items():
        case = cases_of(GROUPS[workload], Setup(torch.device("cpu")))[position]
        assert ("Add" in title) == (case.op is Op.ADD)
        assert f"{case.batch:,}" in title or case.op is Op.ADD


def test_a_target_that_was_not_measured_survives_the_file(tmp_path):
    runs = [Run("run", results=[Result("control", "add 1", "gpureplay", {"median_us": 0}, 0, {"2x SB3": None})])]
    results.write(tmp_path / "run.json", runs)
    assert results.read(tmp_path / "run.json") == runs


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--rounds=1"], "at least 2 rounds"),
        (["drq", "--rounds=1"], "at least 2 rounds"),
        (["--device=cpu", "--workloads", "bulk"], "need a GPU"),
        ([f"--against={ROOT / 'docs'}"], "is not a checkout"),
        ([f"--against={ROOT}", "--workloads", "actors"], "takes these workloads"),
        (["kernels", "--device=cpu"], "on a CUDA device"),
        (["checkpoint", f"--folder={ROOT / 'README.md'}"], "is not a folder"),
        (["host-cost"], "on the simulator"),
        (["report", str(ROOT / "README.md")], "is not a list of benchmark runs"),
        (["report", str(ROOT / "missing.json")], "No such file"),
    ],
)
def test_what_cannot_be_done_is_refused(args, message, capsys):
    if args == ["host-cost"]:
        pytest.importorskip("triton")
    with pytest.raises(SystemExit):
        main(args)
    assert message in capsys.readouterr().err


def test_everyone_has_a_turn_in_each_round_and_a_deadline_leaves_three():
    shuffled = "".join(timing.turns("abcd", 5, shuffled=True))
    assert {"".join(sorted(shuffled[start : start + 4])) for start in range(0, 20, 4)} == {"abcd"}
    assert shuffled != "abcd" * 5
    assert "".join(timing.turns("ab", 9, most_seconds=-1)) == "ab" * 3
