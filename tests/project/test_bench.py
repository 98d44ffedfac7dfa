"""The benchmark suite compares like with like, names who is missing, and survives failures."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from bench import ROOT, machine, results, suite
from bench.calls import make_call
from bench.cli import main
from bench.contenders import LIBRARIES, build, variants
from bench.contenders.base import Absent
from bench.contenders.ring import Ring
from bench.data import chunks, next_steps, row_bytes
from bench.sac import TrainingStep
from bench.verdicts import verdicts
from bench.workloads import (
    ALPHA,
    ATARI,
    BETA,
    CONTROL,
    CUPY,
    FLOOR,
    FRESH,
    GAMMA,
    GRAPH,
    GROUPS,
    HOST_RING,
    OURS,
    PARALLEL,
    PRIORITIZED,
    RAINBOW,
    RING,
    SEQUENCES,
    Case,
    Op,
    Setup,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # the peers'

CPU = torch.device("cpu")
SETUP = Setup(CPU, tiny=True, rehearse_gpu=True)
WORKLOADS = {
    "control": CONTROL.tiny(),
    "parallel": PARALLEL.tiny(),
    "prioritized": PRIORITIZED.tiny(),
    "atari": replace(ATARI.tiny(), obs=(6, 6)),
    "rainbow": replace(RAINBOW.tiny(), obs=(6, 6)),
    "sequences": SEQUENCES.tiny(),
}
BUFFERS = [pytest.param(name, marks=[pytest.mark.flashbax] * (name == "Flashbax")) for name in (OURS, *LIBRARIES, RING)]
every_buffer = pytest.mark.parametrize("name", BUFFERS)


@pytest.fixture(autouse=True)
def quick_jax_compiles(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")


def full(name, workload):
    try:
        return build(name, workload, SETUP)
    except Absent as reason:
        pytest.skip(f"{name}: {reason}")


def written(workload):
    parts = list(chunks(workload, CPU))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def locate(data, observations):
    """The step and env that each observation came from."""
    stored = data["obs"]
    places = {stored[t, e].numpy().tobytes(): (t, e) for t in range(len(stored)) for e in range(stored.shape[1])}
    return [places[obs.numpy().tobytes()] for obs in observations]


def transition(data, t, env, n_step):
    last = t
    while last - t + 1 < n_step and last + 1 < len(data["obs"]) and not ends(data)[last, env]:
        last += 1
    row = {name: data[name][t if name in ("obs", "action") else last, env] for name in data}
    row["reward"] = sum(GAMMA ** (i - t) * data["reward"][i, env] for i in range(t, last + 1))
    row["discounts"] = GAMMA ** (last - t + 1) * ~row["terminated"]
    return row


def ends(data):
    return data["terminated"] | data["truncated"]


@every_buffer
@pytest.mark.parametrize("title", [title for title in WORKLOADS if title != "sequences"])
def test_contenders_return_the_transitions_written(name, title):
    workload = WORKLOADS[title]
    contender, data = full(name, workload), written(workload)
    for variant in variants(name, Case(workload, Op.SAMPLE), SETUP):
        rows = contender.sampler(64, variant)()
        places = locate(data, rows["obs"])
        assert len(set(places)) > 24
        expected = [transition(data, t, env, workload.n_step) for t, env in places]
        fields = {field: rows[field] for field in data if (name, field) != ("SB3", "truncated")}
        if workload.n_step > 1:
            fields["discounts"] = contender.extra(rows, "discounts")
        for field, actual in fields.items():
            wanted = torch.stack([row[field] for row in expected])
            torch.testing.assert_close(actual.reshape(wanted.shape).float(), wanted.float(), msg=field)
    assert sum(value[0, 0].nbytes for value in data.values()) == row_bytes(workload)


def assert_whole_windows(batch, data, may_cross):
    length = batch["obs"].shape[1]
    for window, (t, env) in enumerate(locate(data, batch["obs"][:, 0])):
        for field, values in data.items():
            assert torch.equal(batch[field][window], values[t : t + length, env]), field
        assert may_cross or not ends(data)[t : t + length - 1, env].any()


@every_buffer
def test_contenders_return_whole_windows(name):
    workload = WORKLOADS["sequences"]
    contender = full(name, workload)
    batch = contender.sampler(64, FRESH)()
    assert batch["obs"].shape == (64, workload.window, *workload.obs)
    assert_whole_windows(batch, written(workload), "lets windows cross episodes" in contender.notes)


@pytest.mark.parametrize("variant", [FRESH, GRAPH])
def test_the_plain_ring_keeps_its_windows_whole_as_it_wraps(variant):
    workload = replace(WORKLOADS["sequences"], rows=4 * 30, episode=13, window=4)
    ring, data = Ring(workload, SETUP), written(replace(workload, rows=4 * 70))
    ring.fill(iter([{field: values[:30] for field, values in data.items()}]))
    add, sample = ring.adder(variant), ring.sampler(512, variant)
    for t in range(30, 70, 5):
        for step in range(t, t + 5):
            add({field: values[step] for field, values in data.items()})
        live, batch = {field: values[t - 25 : t + 5] for field, values in data.items()}, sample()
        assert_whole_windows({field: values[:64] for field, values in batch.items()}, live, may_cross=False)
        starts = {start for start in range(27) if not ends(live)[start : start + 3, 0].any()}
        assert {start for start, _ in locate(live, batch["obs"][:, 0])} == starts


@pytest.mark.parametrize("name", [*BUFFERS, HOST_RING])
@pytest.mark.parametrize("title", ["control", "parallel"])
def test_a_timed_add_stores_its_step(name, title):
    workload = WORKLOADS[title]
    workload = replace(workload, rows=64 * workload.envs)
    (step,) = next_steps(workload, CPU)
    for variant in variants(name, Case(workload, Op.ADD), SETUP):
        contender = full(name, workload)
        add = make_call(contender, Case(workload, Op.ADD), variant)
        for _ in range(workload.steps):
            add()
        batch = contender.sampler(64, FRESH)()
        envs = [env for _, env in locate({"obs": step["obs"][None]}, batch["obs"])]
        for field in ("action", "reward", "next_obs"):
            assert torch.equal(batch[field].reshape(step[field][envs].shape), step[field][envs])


@every_buffer
def test_a_timed_update_changes_draws_and_weights(name):
    workload = WORKLOADS["prioritized"]
    contender, data = full(name, workload), written(workload)
    sample = contender.sampler(64, FRESH)
    batch = sample()
    raised = set(locate(data, batch["obs"]))
    contender.updater(torch.full((64,), 100.0))(batch)

    batch = sample()
    is_raised = torch.tensor([place in raised for place in locate(data, batch["obs"])])
    assert 12 < is_raised.sum() < 52  # about half, against 4 before
    weights = torch.where(is_raised, 100 ** (-ALPHA * BETA), 1.0)
    torch.testing.assert_close(contender.extra(batch, "weights").float(), weights, rtol=1e-3, atol=0)


def test_verdicts_compare_with_the_fastest_library_only():
    (case, _), on_cpu = GROUPS["prioritized"].cases, Setup(CPU)
    medians = {OURS: 10, f"{OURS} out=": 9, "SB3": 500, "cpprb": 70, RING: 1}
    timings = {name: {"median_us": median} for name, median in medians.items()}
    assert [verdict["met"] for verdict in verdicts(case, timings, on_cpu)] == [True, False]  # 7x and 7.8x
    assert [verdict["met"] for verdict in verdicts(case, {OURS: timings[OURS]}, on_cpu)] == [None, None]


def test_a_limit_in_microseconds_holds_only_on_a_gpu():
    (case, _), timings = GROUPS["control"].cases, {OURS: {"median_us": 15.1}}
    assert [(v["target"], v["met"]) for v in verdicts(case, timings, SETUP)] == [("15 us on an H100", False)]
    assert not any("H100" in verdict["target"] for verdict in verdicts(case, timings, Setup(CPU)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("title", "size"), [("control", 166), ("atari", 4 * 36), ("sequences", 64 * 286)])
def test_the_floor_copies_a_batchs_bytes_from_all_over_its_table(monkeypatch, title, size, streams):
    monkeypatch.setattr("bench.contenders.floor.quickest", lambda *args: streams)
    floor, pieces = full(FLOOR, WORKLOADS[title]), 32 * (2 if title == "atari" else 1)
    floor.table[:] = torch.randint(256, floor.table.shape).numpy()
    sample, table = floor.sampler(32, FRESH), floor.table.tobytes()
    pitch = -(-size // 64) * 64 if streams else size
    starts = []
    for _ in range(2):
        out = sample()["bytes"]
        assert len(out) == pieces * pitch
        starts += [table.index(piece[:size].numpy().tobytes()) for piece in out.view(pieces, pitch)]
    assert len(set(starts)) > pieces and all(start % floor.pitch == 0 for start in starts)


def test_the_cupy_backend_is_held_to_tritons_time():
    (case, _), on_gpu = GROUPS["parallel"].cases, Setup(CPU, rehearse_gpu=True)
    medians = {OURS: 10, CUPY: 11.9, f"{OURS} {GRAPH}": 5, f"{CUPY} {GRAPH}": 6.1}
    timings = {name: {"median_us": median} for name, median in medians.items()}
    assert {v["of"]: v["met"] for v in verdicts(case, timings, on_gpu)} == {CUPY: True, f"{CUPY} {GRAPH}": False}
    assert variants(CUPY, case, on_gpu) == variants(OURS, case, on_gpu)
    assert variants(CUPY, case, Setup(CPU)) == []


def run_suite(tmp_path, *args):
    threads = f"--threads={torch.get_num_threads()}"
    return main(["--tiny", "--device=cpu", threads, f"--out={tmp_path / 'run.json'}", "--workloads", *args])


def compared(tmp_path, workload):
    (run,) = results.read(tmp_path / "run.json")
    return run.comparisons(workload)


def test_missing_and_failing_peers_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "bench.contenders.cpprb", raising=False)
    monkeypatch.setitem(sys.modules, "cpprb", None)
    monkeypatch.setattr(Ring, "sampler", lambda *args: 1 / 0)
    assert run_suite(tmp_path, "control", "--peers", "cpprb", RING) == 0

    printed = capsys.readouterr()
    assert "cpprb: not installed" in printed.out
    assert f"{RING} **failed**: ZeroDivisionError" in printed.out
    add, sample = compared(tmp_path, "control")
    assert (set(add.timings), set(sample.timings)) == ({OURS, RING}, {OURS, f"{OURS} out="})
    assert (tmp_path / "run.png").exists() != ("matplotlib is not installed" in printed.err)


def test_the_sac_step_is_timed_eagerly_and_as_a_graph_without_sb3(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bench.contenders.sb3", None)
    assert run_suite(tmp_path, "sac", "--no-chart", "--rehearse-gpu", "--peers", "SB3", HOST_RING) == 0
    (case,) = compared(tmp_path, "sac")
    assert set(case.timings) == {OURS, f"{OURS} {GRAPH}", HOST_RING, f"{HOST_RING} {GRAPH}"}
    assert all("buffer_us" in timing for timing in case.timings.values())
    printed = capsys.readouterr().out
    assert "Share of a training step" in printed and "SB3: not installed" in printed
    assert "1x SB3 graph: not measured" in printed and "NumPy ring graph: not measured" not in printed


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("name", [OURS, "SB3", HOST_RING])
def test_each_sac_step_adds_a_row_and_learns_from_a_new_batch(name, as_graph):
    contender, data, added, batches = full(name, CONTROL.tiny()), written(CONTROL.tiny()), [], []
    step = TrainingStep(contender, lambda: added.append(1), contender.sampler(8, FRESH), as_graph)
    step.agent.update = lambda batch: batches.append({field: leaf.clone() for field, leaf in batch.items()})
    step(), step()
    assert len(added) == len(batches) == 2 and not torch.equal(batches[0]["obs"], batches[1]["obs"])
    for batch in batches:
        times = [t for t, _ in locate(data, batch["obs"])]
        for field in ("action", "reward", "next_obs", "terminated"):
            assert torch.equal(batch[field].float(), data[field][times, 0].float())


@pytest.mark.skipif(not machine.CAN_PIN, reason="pinning needs Linux")
def test_a_workload_of_one_process_gets_as_many_cores_as_threads(tmp_path, monkeypatch):
    allowed, seen = os.sched_getaffinity(0), []

    def note_cores(setup):
        seen.append(set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))))
        return []

    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for name in ("writes", "actors"):
        monkeypatch.setitem(suite.WORKLOADS, name, note_cores)
    assert run_suite(tmp_path, "writes", "actors", "--threads=1") == 0
    assert (len(seen[0]), seen[1], os.sched_getaffinity(0)) == (1, allowed, allowed)


@pytest.mark.skipif(sys.platform != "linux", reason="writers in other processes need Linux")
def test_actors_are_timed_through_a_feed_and_through_pipes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bench.actors.ACTORS", 2)
    assert run_suite(tmp_path, "actors") == 0
    loads = compared(tmp_path, "actors")
    assert [(load.rows, set(load.timings)) for load in loads] == [(n, {"Feed", "pipes"}) for n in (40, 40, 1, 1)]
    assert capsys.readouterr().out.count("| 3x: ") == 2


def test_our_own_failure_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.contenders.ours.Ours.sampler", lambda *args: 1 / 0)
    assert run_suite(tmp_path, "control", "--no-chart", "--peers") == 1


def test_results_hold_no_paths_of_the_machine():
    text = f'{ROOT}/bench/cli.py:3 and File "/opt/env/lib/torch/a.py", ../../opt/b.py, 1/2'
    assert machine.without_paths(text) == 'bench/cli.py:3 and File "a.py", b.py, 1/2'


@pytest.mark.parametrize(
    ("workload", "count"),
    [("moving", 13), ("writes", 10), ("boundaries", 4), ("draws", 10), ("slices", 5), ("fresh", 1)],
)
@pytest.mark.slow
def test_each_pair_is_timed_and_judged(tmp_path, capsys, workload, count):
    assert run_suite(tmp_path, workload, "--peers") == 0
    pairs = compared(tmp_path, workload)
    met = 0
    for ours, baseline in (pair.results.values() for pair in pairs):
        (target,) = (float(text.removeprefix("within ").removesuffix("x")) for text in ours.targets)
        met += ours.figures["median_us"] <= target * baseline.figures["median_us"]
    report = capsys.readouterr().out
    assert (len(pairs), report.count("x: met"), report.count("x: **missed**")) == (count, met, count - met)
