"""An offloaded read brings each frame of a row over the bus once, in wide loads, and gives the same batch."""

import contextlib

import pytest
import torch

from gpureplay import Field, Frames, Image, _memory
from tests import simulator
from tests.behaviour.helpers import assert_same
from tests.gpu.helpers import launches

ROWS, FRAME = 3, 84 * 84
PIXELS = Image(shift=4, dtype=torch.float32, scale=1 / 255)
BOTH = {"obs": PIXELS, "next_obs": PIXELS}

counts_loads = pytest.mark.needs("simulator")


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def atari(target):
    buffer, frames = target.replay(16, frames=Frames(4, stacked=False), offload=["obs"]), noise(9, 84, 84)
    buffer.extend({"obs": frames[:-1], "next_obs": frames[1:], "reward": 1.0, "terminated": False})
    return buffer


@counts_loads
@pytest.mark.parametrize("images", [None, BOTH], ids=["as stored", "images"])
@pytest.mark.parametrize(("n_step", "frames"), [(1, 5), (3, 7), (5, 8)])
def test_an_atari_row_moves_its_distinct_frames_in_loads_of_16_bytes(target, images, n_step, frames):
    buffer = atari(target)
    with simulator.host_loads() as loads:
        buffer.get([*range(ROWS), -1], n_step=n_step, gamma=0.5, images=images)
    assert loads == {16: ROWS * frames * FRAME}


@counts_loads
def test_an_image_without_frames_moves_once_in_loads_of_16_bytes(target):
    buffer, twin = target.replay(4, offload=["x"]), target.replay(4)
    for each in (buffer, twin):
        each.extend({"x": noise(4, 3, 8, 10)})
    with simulator.host_loads() as loads:
        batch = buffer.sample(ROWS, images={"x": PIXELS})
    assert loads == {16: ROWS * 3 * 8 * 10}
    assert_same(batch, twin.sample(ROWS, images={"x": PIXELS}))


def test_it_is_one_launch_more_and_only_where_it_saves_loads(target):
    buffer = atari(target)
    assert launches(lambda: buffer.sample(1, n_step=3, gamma=0.5)) == ["draw", "fetch", "gather"]
    assert "fetch" not in launches(lambda: buffer.sample(1, n_step=3, gamma=0.5, fields=["obs"]))


def episodes(make, padding):
    """Two buffers that have wrapped, with short episodes. One has offloaded its leaves of odd and even sizes."""
    steps, envs, buffers = 23, 3, []
    leaves = {"rgb": noise(steps + 1, envs, 4, 8), "odd": noise(steps + 1, envs, 3, 5), "kept": noise(steps + 1, envs)}
    leaves["depth"] = noise(steps + 1, envs, 2, 6).float()
    rows = {
        "obs": {name: leaf[:-1] for name, leaf in leaves.items()},
        "next_obs": {name: leaf[1:] for name, leaf in leaves.items()},
        "reward": 1.0,
        "terminated": noise(steps, envs) % 4 == 0,
    }
    options = {"num_envs": envs, "fields": {("obs", "depth"): Field(store=torch.float16)}}
    for offload in ([("obs", name) for name in ("rgb", "odd", "depth")], None):
        buffers.append(make(frames=Frames(3, stacked=False, padding=padding, spare=2.0), offload=offload, **options))
        buffers[-1].extend(rows)
    return buffers


MIXED = {("obs", "rgb"): Image(shift=2, dtype=torch.float32, scale=1 / 255), ("next_obs", "odd"): Image(shift=1)}


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ("repeat", {"images": MIXED}),
        ("zero", {"images": MIXED, "n_step": 2, "gamma": 0.5}),
        pytest.param("zero", {"offsets": {"obs": [-1, 2], "next_obs": [0, 1]}, "pad": "zero"}, marks=pytest.mark.slow),
        pytest.param("zero", {"offsets": {"obs": [-1, 0, 1]}, "images": MIXED}, marks=pytest.mark.slow),
    ],
)
def test_stacks_are_right_at_every_place_of_an_episode_and_of_the_ring(target, padding, options):
    buffer, twin = episodes(lambda **shared: target.replay(18, **shared), padding)
    ids = [-1, 0, *buffer.ids().tolist()]
    assert_same(buffer.get(ids, **options), twin.get(ids, **options))


@pytest.mark.slow
def test_windows_are_right_too(target):
    buffer, twin = episodes(lambda **shared: target.sequences(18, 3, boundary="pad", **shared), "repeat")
    assert_same(*(each.sample(9, time_major=True, images=MIXED) for each in (buffer, twin)))


def test_the_memory_check_counts_the_rows_that_are_staged(target, monkeypatch):
    buffer, asked = atari(target), []
    buffer.get([0], images=BOTH)
    monkeypatch.setattr(_memory, "require_memory", lambda what, needed, *rest: asked.append(needed))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with simulator.dry_run() if target.simulated else contextlib.nullcontext():
        buffer.get([0] * 1024, images=BOTH)
        assert asked == [pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.02)]
