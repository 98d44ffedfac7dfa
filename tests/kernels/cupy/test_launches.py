"""Counts launches on the `meta` device, which holds no data: any call that waits for a value raises."""

from unittest import mock

import pytest
import torch

from bench.stubs import scenarios
from bench.stubs.cuda_driver import FakeLibrary
from bench.stubs.scenarios import ON_META, atari, compact, control, ids, meta, windows
from gpureplay import Image, Prioritized, ReplayBuffer
from gpureplay_kernels import backends
from gpureplay_kernels.cupy import program
from tests.kernels.triton.test_compiled import TorchKernels


class Recorder:
    def __init__(self):
        self.blocks = []  # (name, blocks) of each launch
        self.loaded = set()
        self.library = FakeLibrary(self._run)

    def load(self, name, device, carried):
        self.loaded.add((name, carried))
        return self.library.register(name)

    def _run(self, name, config, parameters, size):
        assert 0 < config.grid[0] < 2**31
        assert size <= 4096
        self.blocks.append((name, config.grid[0]))

    def __call__(self, call):
        """The kernels of a warm call, which must run none of torch's."""
        call()
        self.blocks.clear()
        with TorchKernels() as torch_kernels:
            call()
        assert torch_kernels.names == []
        return [name for name, _ in self.blocks]


@pytest.fixture
def launches():
    recorder = Recorder()
    with (
        recorder.library.installed(),
        mock.patch.dict(scenarios.ON_META, backend="cupy"),
        mock.patch.dict(backends.OBSTACLES, cupy=lambda device: None),
        mock.patch.object(program, "load", recorder.load),
    ):
        yield recorder


def test_a_plain_buffer_takes_two_launches_a_call(launches):
    buffer, step = control()
    one, many = step(8), step(1000, 8)
    assert launches(lambda: buffer.add(one)) == ["place", "scatter"]
    assert launches(lambda: buffer.extend(many, return_ids=True)) == ["place", "scatter"]
    batch = buffer.sample(256)
    assert launches(lambda: buffer.sample(256)) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(256, out=batch)) == ["draw", "gather"]


def test_frames_add_one_launch_and_a_small_repair_at_most_two(launches):
    buffer, step = atari()
    assert launches(lambda: buffer.add(step(8))) == ["compare", "place", "scatter", "refresh"]
    assert launches(lambda: buffer.sample(32, n_step=3, gamma=meta(), beta=meta())) == ["draw", "gather"]
    assert launches(lambda: buffer.update_priorities(ids(1024), meta(1024))) == ["set_priorities"]
    assert launches(lambda: buffer.update_priorities(ids(1025), meta(1025))) == ["set_priorities"] * 2 + ["repair"] * 4
    buffer, step = atari(envs=1024)
    assert launches(lambda: buffer.add(step(1024))) == ["compare", "place", "scatter", "refresh", "repair"]


def test_images_take_no_launch_of_their_own(launches):
    buffer, step = atari()
    buffer.add(step(8))
    images = {"obs": Image(shift=4, dtype=torch.bfloat16, scale=1 / 255)}
    assert launches(lambda: buffer.sample(32, n_step=3, gamma=0.99, images=images)) == ["draw", "gather_images"]
    assert dict(launches.blocks)["gather_images"] >= 132  # an H100's multiprocessors


@pytest.mark.parametrize(("fields", "ahead"), [(448, 0), (449, 1), (1024, 2)])
def test_only_hundreds_of_fields_cost_more_launches(launches, fields, ahead):
    buffer, step = ReplayBuffer(10, **ON_META), dict.fromkeys(map(str, range(fields)), meta(3))
    assert launches(lambda: buffer.add(step)) == ["place", *["point"] * ahead, "scatter"]


def test_both_small_and_large_batches_fill_the_card(launches):
    buffer, step = atari()
    buffer.add(step(8))
    launches(lambda: buffer.sample(32, n_step=3, gamma=0.99))
    assert dict(launches.blocks)["gather"] >= 132  # an H100's multiprocessors
    buffer, step = control(envs=2**16)
    for call in (lambda: buffer.add(step(2**16)), lambda: buffer.sample(2**16)):
        launches(call)
        assert min(blocks for _, blocks in launches.blocks) >= 132


def test_one_compilation_serves_every_schema(launches):
    def use(made, envs):
        buffer, step = made
        buffer.add(step(envs))
        buffer.sample(7)

    use(atari(), 8)
    loaded = set(launches.loaded)
    use(compact(), 32)
    use(windows("pad", envs=3, priority=Prioritized()), 3)
    use(control(2**34, 5), 5)
    assert launches.loaded == loaded


def test_no_call_with_device_inputs_waits(launches):
    buffer, step = control(priority=Prioritized())
    mask = meta(8, dtype=torch.bool)
    added = buffer.add(step(8) | {"reward": 1}, mask=mask, priorities=2.0, return_ids=True)
    buffer.end_episodes(mask)
    batch = buffer.sample(8, among=added)
    buffer.update_priorities(batch.ids, meta(8))
    buffer.update(added, {"action": meta(8, 6)})
    assert buffer.priorities(buffer.get(added).ids).is_meta
    with pytest.raises(RuntimeError, match="meta"):
        len(buffer)
