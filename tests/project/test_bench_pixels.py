"""Every contender of the `pixels` and `offload` workloads makes the same batch, on a GPU if there is one."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch._inductor.config

from bench import results
from bench.calls import make_call
from bench.cli import main
from bench.contenders import build, shifts, variants
from bench.contenders.base import Absent
from bench.contenders.prefetch import AHEAD
from bench.data import chunks
from bench.verdicts import verdicts
from bench.workloads import (
    COMPILED,
    COPY,
    CUPY,
    FLOOR,
    FRESH,
    GRAPH,
    GRID,
    GROUPS,
    OFFLOAD,
    OURS,
    OUT,
    PINNED,
    PIXELS,
    PREFETCHED,
    RING,
    UNFOLD,
    Case,
    Op,
    Setup,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # the compiler's

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
SETUP = Setup(DEVICE, tiny=True, rehearse_gpu=True)
SMALL_PIXELS = replace(PIXELS.tiny(), obs=(3, 12, 12))
SMALL_OFFLOAD = replace(OFFLOAD.tiny(), obs=(12, 12))
MOVES = [(dy, dx) for dy in range(-4, 5) for dx in range(-4, 5)]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-7}  # plain torch rounds the scale to bfloat16 too


@pytest.fixture(autouse=True)
def _no_tuning_on_the_simulator(target):
    """Inductor would time its kernels to choose among them, and a simulated GPU gives no times."""
    with torch._inductor.config.patch({"triton.autotune_pointwise": False}) if target.simulated else nullcontext():
        yield


def full(name, workload, setup=SETUP):
    try:
        return build(name, workload, setup)
    except Absent as reason:
        pytest.skip(f"{name}: {reason}")


def rows_written(workload, batch):
    """The rows that a batch holds, known by their rewards."""
    parts = list(chunks(workload, DEVICE))
    data = {name: torch.cat([part[name][:, 0] for part in parts]).cpu() for name in parts[0]}
    found = batch["reward"].cpu()[:, None] == data["reward"]
    assert found.sum(1).eq(1).all()
    return {name: values[found.int().argmax(1)] for name, values in data.items()}


def moved(images, dy, dx):
    size = images.shape[-1]
    lines, columns = (torch.arange(start, start + size).clamp(0, size - 1) for start in (dy, dx))
    return images[..., lines[:, None], columns]


def moves_of(workload, batch, dtype):
    """Checks that the batch is written rows, shifted and scaled. Returns the moves of obs and next_obs, [2, B]."""
    rows, moves = rows_written(workload, batch), []
    assert set(batch) == set(rows) and all(value.device.type == DEVICE.type for value in batch.values())
    for name in ("obs", "next_obs"):
        stored = rows.pop(name).flatten(1, -3) / 255 - 0.5
        assert (batch[name].dtype, batch[name].shape) == (dtype, stored.shape) and batch[name].is_contiguous()
        actual, plane = batch[name].cpu().float(), stored[:, 0].contiguous()
        move = torch.stack([(moved(plane, *move) - actual[:, 0]).abs().sum((1, 2)) for move in MOVES]).argmin(0)
        expected = torch.stack([moved(image, *MOVES[index]) for image, index in zip(stored, move, strict=True)])
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])
        moves.append(move)
    assert all(torch.equal(batch[name].cpu(), values) for name, values in rows.items())
    return torch.stack(moves)


def assert_shifts_at_random(workload, sample, dtype):
    first, second = (moves_of(workload, sample(), dtype) for _ in range(2))
    assert len(torch.cat([first, second]).unique()) > 70  # 512 draws of 81 moves
    assert (first[0] == first[1]).sum() < 16 and (first == second).sum() < 24


@pytest.mark.parametrize(
    ("name", "workload", "dtype"),
    [
        *((name, SMALL_PIXELS, dtype) for name in (OURS, CUPY, RING, GRID, UNFOLD, COMPILED) for dtype in TOLERANCE),
        *((name, SMALL_OFFLOAD, torch.float32) for name in (OURS, CUPY, PREFETCHED)),
    ],
)
def test_contenders_make_the_written_rows_ready(name, workload, dtype, monkeypatch):
    if DEVICE == CPU:  # the same trace, without a minute in the C++ compiler
        monkeypatch.setattr(torch, "compile", lambda f, options, real=torch.compile, **k: real(f, backend="eager", **k))
    case = Case(workload, Op.SAMPLE, 128, images=dtype)
    for setup in {SETUP, replace(SETUP, rehearse_gpu=name not in (RING, COMPILED))}:  # these differ on a CPU
        contender = full(name, workload, setup)
        for variant in variants(name, case, setup):
            assert_shifts_at_random(workload, make_call(contender, case, variant), dtype)


@pytest.mark.parametrize("way", [*shifts.IN_UINT8, shifts.by_grid_sample])
def test_every_way_in_torch_makes_every_move(way):
    images = torch.randint(256, (len(MOVES), 4, 84, 84), dtype=torch.uint8)
    crops = [(slice(0, 3), MOVES), (slice(1, None), MOVES[::-1])]
    corners = [(channels, torch.tensor(moves, device=DEVICE).T + 4) for channels, moves in crops]
    for actual, (channels, moves) in zip(way(images.to(DEVICE), corners), crops, strict=True):
        expected = torch.stack([moved(image[channels], *move) for image, move in zip(images, moves, strict=True)])
        torch.testing.assert_close(actual.cpu().float(), expected.float(), rtol=0, atol=0.01)


@pytest.mark.parametrize("name", [OURS, PREFETCHED])
def test_rows_from_host_memory_are_those_written(name):
    contender, case = full(name, SMALL_OFFLOAD), Case(SMALL_OFFLOAD, Op.SAMPLE, 64)
    assert "offload=['obs', 'next_obs']" in repr(contender.buffer)
    for variant in variants(name, case, SETUP):
        batch = make_call(contender, case, variant)()
        assert batch["obs"].device.type == DEVICE.type
        assert all(torch.equal(batch[k].cpu(), values) for k, values in rows_written(SMALL_OFFLOAD, batch).items())


def test_a_round_of_prefetched_batches_makes_as_many_as_it_takes(monkeypatch):
    contender, draws = full(PREFETCHED, SMALL_OFFLOAD), []
    draw = contender.buffer.sample
    monkeypatch.setattr(contender.buffer, "sample", lambda *a, **k: (draw(*a, **k), draws.append(1))[0])
    sample = contender.sampler(4096, FRESH)
    contender.wait()
    before = len(draws)
    for _ in range(AHEAD + 3):
        sample()
    contender.wait()
    assert len(draws) - before == AHEAD + 3


def test_the_floors_move_the_bytes_of_a_batch():
    def moved_bytes(name, workload, dtype):
        return full(name, workload).image_sampler(8, FRESH, dtype)()["bytes"].nbytes

    pixels, others = 8 * 2 * 9 * 84 * 84, 8 * 14
    assert moved_bytes(FLOOR, PIXELS, torch.bfloat16) == 2 * pixels // 4096 * 4096
    assert 2 * moved_bytes(COPY, PIXELS, torch.float32) == (pixels + others) + (4 * pixels + others)
    assert moved_bytes(PINNED, OFFLOAD, torch.float32) == 8 * 2 * 4 * 84 * 84 + others


def test_the_pixel_targets_are_each_against_their_own_peer():
    def met(medians, setup):
        timings = {name: {"median_us": median} for name, median in medians.items()}
        return [verdict["met"] for verdict in verdicts(GROUPS["pixels"].cases[0], timings, setup)]

    assert met({OURS: 10, f"{OURS} {OUT}": 7, RING: 11, FLOOR: 6}, Setup(CPU)) == [True, False]
    assert met({OURS: 10, f"{OURS} {OUT}": 7, RING: 9, FLOOR: 6.1}, Setup(CPU)) == [False, True]
    eager = {OURS: 100, f"{OURS} {OUT}": 80, RING: 501, COMPILED: 149, COPY: 55}
    replays = {f"{OURS} {GRAPH}": 70, f"{RING} {GRAPH}": 349, f"{COMPILED} {GRAPH}": 106}
    assert met(eager | replays, SETUP) == [True, False, False, False, True, True]


def test_a_run_reports_and_charts_both_workloads(tmp_path, capsys, monkeypatch):
    for name, small in (("pixels", SMALL_PIXELS), ("offload", SMALL_OFFLOAD)):
        cases = tuple(replace(case, workload=small) for case in GROUPS[name].cases)
        monkeypatch.setitem(GROUPS, name, replace(GROUPS[name], cases=cases))
    options = f"--tiny --rehearse-gpu --device=cpu --threads={torch.get_num_threads()} --workloads pixels offload"
    peers = ["--peers", "SB3", RING, GRID, COPY, FLOOR, PREFETCHED, PINNED]
    assert main([*options.split(), f"--out={tmp_path / 'run.json'}", *peers]) == 0

    (run,), printed = results.read(tmp_path / "run.json"), capsys.readouterr()
    ours, replays = {OURS, f"{OURS} {OUT}", f"{OURS} {GRAPH}"}, {f"{RING} {GRAPH}", f"{GRID} {GRAPH}"}
    assert [set(case.timings) for case in run.comparisons("pixels")] == 2 * [{*ours, RING, GRID, *replays, COPY}]
    assert [set(case.timings) for case in run.comparisons("offload")] == 2 * [{*ours, PREFETCHED, PINNED}]
    for text in (
        "sample 64 as bfloat16, graph",
        "Over grid_sample",
        "0.7x pinned copy: ",
        "quickest with `by_",
    ):
        assert text in printed.out
    assert (tmp_path / "run.png").exists() != ("matplotlib is not installed" in printed.err)
