"""Every contender of the chunks workload gives the same samples."""

from dataclasses import replace

import pytest
import torch

from bench import results
from bench.calls import make_call
from bench.cli import main
from bench.contenders import build, variants
from bench.contenders.base import Absent
from bench.data import chunks, row_bytes
from bench.workloads import CASTING, DATASET, FLOOR, GROUPS, OURS, RING, WINDOWS, Setup

SETUP = Setup(torch.device("cuda" if torch.cuda.is_available() else "cpu"), tiny=True)
STATES, IMAGES = GROUPS["chunks"].cases
CASES = {
    "states": replace(STATES, workload=replace(STATES.workload, rows=190, episode=70), batch=2000),
    "images": replace(IMAGES, workload=replace(IMAGES.workload, rows=60, episode=21, obs=(5, 5, 3)), batch=1000),
}


def batches(name, case):
    """Yields the rows written, a batch of each variant, and the row of each sample's first action."""
    try:
        contender = build(name, case.workload, SETUP)
    except Absent as reason:
        pytest.skip(f"{name}: {reason}")
    (data,) = ({key: value[:, 0].cpu() for key, value in part.items()} for part in chunks(case.workload, SETUP.device))
    assert sum(value[0].nbytes for value in data.values()) == row_bytes(case.workload)
    for variant in variants(name, case, SETUP):
        batch = {key: value.cpu() for key, value in make_call(contender, case, variant)().items()}
        yield data, batch, (batch["action"][:, :1] == data["action"]).all(2).max(1).indices


@pytest.mark.parametrize("name", [OURS, DATASET, CASTING, RING, "TorchRL"])
@pytest.mark.parametrize("title", CASES)
def test_contenders_give_the_same_chunks(name, title):
    if not variants(name, CASES[title], SETUP):
        pytest.skip("it sits this case out")
    workload = CASES[title].workload
    before, ahead, whole = [], [], []
    for row in range(workload.rows):
        first = row - row % workload.episode
        last = min(first + workload.episode, workload.rows) - 1
        before.append([max(row - 1, first), row])
        ahead.append([min(row + k, last) for k in range(workload.chunk)])
        whole += [row] if first < row <= last - workload.chunk + 1 else []
    for data, batch, rows in batches(name, CASES[title]):
        assert rows.unique().tolist() == (whole if name == "TorchRL" else list(range(workload.rows)))
        assert set(batch) == {"obs", "action"}
        assert torch.equal(batch["action"], data["action"][torch.tensor(ahead)[rows]])
        obs = data["obs"][torch.tensor(before)[rows]]
        torch.testing.assert_close(batch["obs"], obs / 255 if workload.camera else obs)


def test_windows_hold_the_same_fields_for_as_many_steps():
    ((data, batch, rows), *_) = batches(WINDOWS, CASES["states"])
    assert set(batch) == {"obs", "action"}
    for name, values in batch.items():
        assert torch.equal(values, data[name][rows[:, None] + torch.arange(50)])


def test_both_targets_are_judged(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(GROUPS, "chunks", replace(GROUPS["chunks"], cases=tuple(CASES.values())))
    out, threads = tmp_path / "run.json", f"--threads={torch.get_num_threads()}"
    options = ["--no-chart", "--workloads", "chunks", "--peers", WINDOWS, DATASET, CASTING, FLOOR]
    assert main(["--tiny", "--device=cpu", threads, f"--out={out}", *options]) == 0
    states, images = results.read(out)[0].comparisons("chunks")
    assert set(states.results) == {OURS, f"{OURS} out=", DATASET, WINDOWS}
    assert set(images.results) == {OURS, f"{OURS} out=", DATASET, CASTING, FLOOR}
    printed = capsys.readouterr().out
    assert "0.77x windows: " in printed and "5x Dataset of floats: " in printed and "not measured" not in printed
