"""One step is one launch, which reads host values from pinned memory."""

import contextlib
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from bench.graphs import capture
from gpureplay import Frames, Prioritized
from gpureplay_kernels.gpu import pinned
from tests import simulator
from tests.behaviour.test_interrupts import interrupted
from tests.gpu.helpers import keep_busy, launches, new_stream, no_waits, replayed


def step(number, envs=()):
    """NumPy values that all follow from `number`."""
    number = np.broadcast_to(number, envs)
    x = np.stack([number] * 3, -1).astype(np.float32)
    return {"x": x, "reward": number.astype(np.float32), "terminated": np.asarray(number % 5 == 4)}


def on_device(values, target):
    return {name: torch.as_tensor(value, device=target.device) for name, value in values.items()}


def assert_holds(batch, numbers):
    expected = step(np.array(numbers), len(numbers))
    assert {name: value.tolist() for name, value in batch.items()} == {k: v.tolist() for k, v in expected.items()}


@pytest.fixture
def few_places(monkeypatch):
    monkeypatch.setattr(pinned, "MOST_PLACES", 8)


@pytest.mark.tour
def test_an_add_is_one_launch(target):
    buffer, mask = target.replay(64, num_envs=4), target.tensor([True, False, True, True])
    host, device = step(1, 4), on_device(step(1, 4), target)
    mixed, numbers = device | {"x": host["x"]}, device | {"reward": 0.5, "terminated": False}
    for values in (device, host, mixed, numbers, host | {"reward": np.ones(4)}):
        assert launches(partial(buffer.add, values)) == ["add"]
        assert launches(partial(buffer.add, values, mask=mask, return_ids=True)) == ["add"]
    assert launches(lambda: buffer.add(step(1), env=2)) == ["add"]
    single = target.replay(4)
    assert launches(lambda: single.add(step(1) | {"reward": 1.0, "terminated": False})) == ["add"]


def test_a_tree_or_frames_take_no_upload_either(target):
    prioritized, framed = target.replay(8, priority=Prioritized()), target.replay(8, frames=Frames(2, spare=2.0))
    assert launches(lambda: prioritized.add(step(1))) == ["add", "refresh"]
    values = {"obs": np.zeros((2, 5), np.uint8), "reward": 1.0, "terminated": False}
    assert launches(lambda: framed.add(values)) == ["compare", "place", "scatter"]


@pytest.mark.parametrize(
    ("envs", "width", "expected"),
    [(4096, 3, ["add"]), (4097, 3, ["place", "scatter"]), (1, 2**20, ["add"]), (2, 2**20, ["place", "scatter"])],
)
def test_only_a_large_step_takes_two_launches(target, envs, width, expected):
    with simulator.dry_run() if target.simulated else contextlib.nullcontext():
        buffer, values = target.replay(envs, num_envs=envs), {"x": torch.zeros(envs, width, device=target.device)}
        assert launches(lambda: buffer.add(values)) == expected


def test_many_envs_out_of_step_are_counted_as_by_a_longer_write(target):
    """The envs span several programs, and several rounds of the one that commits them."""
    envs, random = 1300, np.random.default_rng(0)
    added, extended = (target.replay(2 * envs, num_envs=envs, seed=0) for _ in range(2))
    for t, env in enumerate([range(envs), range(200, 1290), range(envs), range(3, 4), range(envs)]):
        values = step(np.array(env) + t, len(env))
        mask = random.random(len(env)) < 0.7 if t % 4 else np.ones(len(env), bool)
        ids = added.add(values, mask=mask, env=env, return_ids=True)
        twice = {name: np.stack([value] * 2) for name, value in values.items()}
        expected = extended.extend(twice, mask=np.stack([mask, mask & False]), env=env, return_ids=True)
        assert torch.equal(ids, expected[0])
        assert len(added) == len(extended)
        batch, expected = added.sample(64), extended.sample(64)
        torch.testing.assert_close([batch.ids, *batch.values()], [expected.ids, *expected.values()])
    torch.testing.assert_close(added.episode_bounds(batch.ids), extended.episode_bounds(batch.ids))


def test_the_host_runs_far_ahead_without_waiting_and_changes_its_arrays_at_once(target):
    buffer, values = target.replay(256), step(0)
    buffer.add(values)
    with no_waits():
        for number in range(1, 190):
            for name, value in step(number).items():
                values[name][...] = value
            buffer.add(values)
    assert_holds(buffer.get(buffer.ids()), range(190))


@pytest.mark.parametrize("device", [0, 1])
def test_a_place_is_not_reused_before_its_launch_on_any_stream_or_gpu(target, few_places, device):
    if device >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    buffer = target.replay(64, device=device)
    buffer.add(step(0))
    streams = [torch.cuda.Stream(device) for _ in range(3)]
    for number in range(1, 30):
        with torch.cuda.stream(streams[number % 3]):
            if number % 12 == 1:
                keep_busy()
            with torch.cuda.device(0):
                buffer.add(step(number))
    assert_holds(buffer.get(buffer.ids()), range(30))


def test_a_dropped_buffer_keeps_its_pinned_memory_until_its_launches_have_run(target):
    buffer, other = target.replay(8), target.replay(8)
    for each in (buffer, other):
        each.add(on_device(step(0), target))
    ids = target.tensor([0, 1, 2])
    buffer.get(ids)
    with new_stream():
        keep_busy()
        buffer.add(step(1))
        buffer.add(step(2))
        batch = dict(buffer.get(ids))
    memory = weakref.ref(buffer._store.ring._pinned._lease.memory)
    del buffer
    gc.collect()
    other.add(step(7))
    assert memory() is not None
    torch.cuda.synchronize()
    assert_holds(batch, range(3))
    target.replay(8).add(step(0))
    assert memory() is None


def test_an_interrupt_at_any_line_spoils_no_queued_add(target, few_places):
    buffer, added = target.replay(1024), [0]
    buffer.add(step(0))
    buffer.add(step(0), mask=False)
    for point in itertools.count():
        if point % 16 == 0:
            keep_busy()
        finished = not interrupted(partial(buffer.add, step(2 * point + 1)), point, by_launch=False)
        buffer.add(step(2 * point + 2))
        added.append(2 * point + 2)
        if finished:
            break
    batch = buffer.get(buffer.ids())
    numbers = batch["reward"].long().tolist()
    assert_holds(batch, numbers)
    assert numbers == sorted({*numbers, *added})


def test_a_graph_keeps_the_numbers_that_it_captured_and_refuses_arrays(target, few_places):
    buffer, x = target.replay(64), on_device(step(4), target)["x"]

    def add(reward):
        buffer.add({"x": x, "reward": reward, "terminated": reward == 4})

    add(0.0)
    replays = [capture(partial(add, reward), target.device) for reward in (4.0, 5.0)]
    for _ in range(20):
        add(0.0)
    assert replayed(replays[0]) == ["add"]
    replays[1]()
    batch = buffer.get(buffer.ids())
    assert batch["reward"].tolist() == [0] * 21 + [4, 4, 5]
    assert batch["terminated"].tolist() == [False] * 21 + [True, True, False]
    for values in (step(1), {"x": x, "reward": np.ones((), np.float32), "terminated": False}):
        with pytest.raises(ValueError, match="must already be on the buffer's device"):
            capture(lambda values=values: (x.add_(0), buffer.add(values)), target.device)
    assert len(buffer) == 24


def test_a_captured_number_that_finds_no_room_is_filled_in(target, monkeypatch):
    buffer, values = target.replay(4), on_device(step(1), target)
    buffer.add(values | {"reward": 0.0})
    monkeypatch.setattr(pinned, "FROZEN_BYTES", 0)
    capture(lambda: buffer.add(values | {"reward": 123.25}), target.device)()
    assert buffer.get(buffer.ids())["reward"].tolist() == [0, 123.25]


def test_adds_from_the_host_do_not_spoil_another_threads_capture(target, few_places):
    buffer, x = target.replay(32), target.tensor(0)
    buffer.add(on_device(step(0), target))

    def add_meanwhile():
        x.add_(1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [buffer.add(step(number)) for number in range(1, 20)]).result()

    capture(add_meanwhile, target.device)()
    assert x.item() == 1
    assert_holds(buffer.get(buffer.ids()), range(20))
