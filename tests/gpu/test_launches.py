"""What the GPU runs for a call, by the simulator's log or, on a card, by the profiler."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch

from gpureplay import Image, Prioritized, SlotPool
from tests import simulator
from tests.gpu.helpers import launches as really_launched
from tests.gpu.scenarios import atari, compact, control, ids, kernels_without_running, transition, windows, zeros

MULTIPROCESSORS = 132  # An H100 has so many.
IMAGES = {"obs": Image(shift=4, dtype=torch.bfloat16, scale=1 / 255)}
# A first write looks at its values, which are garbage where kernels do not run.
pytestmark = pytest.mark.filterwarnings("ignore:.*(stack|stream):RuntimeWarning")


@pytest.fixture
def launches(target):
    """These buffers are large, so the simulator only logs their work."""
    with simulator.dry_run() if target.simulated else contextlib.nullcontext():
        yield really_launched


@pytest.mark.parametrize("extra_fields", [0, 12])
def test_a_plain_write_and_a_large_read_take_two_launches(target, launches, extra_fields):
    buffer, step = control(target)
    one, many = (
        step(*lead) | {f"extra{i}": zeros(*lead, i + 1) for i in range(extra_fields)} for lead in [(8,), (1000, 8)]
    )
    assert launches(lambda: buffer.add(one)) == ["add"]
    assert launches(lambda: buffer.extend(many, return_ids=True)) == ["place", "scatter"]
    batch = buffer.sample(2**17)
    assert launches(lambda: buffer.sample(2**17)) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(2**17, out=batch)) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(2**17, n_step=3, gamma=0.99)) == ["draw", "gather"]  # No row is new.


@pytest.mark.parametrize("extra_fields", [0, 12])
def test_a_small_uniform_sample_or_get_takes_one_launch(target, launches, extra_fields):
    (buffer, step), some, gamma = control(target), ids(256), zeros()
    buffer.add(step(8) | {f"extra{i}": zeros(8, i + 1) for i in range(extra_fields)})
    batch = buffer.sample(256)
    assert launches(lambda: buffer.sample(256)) == ["read_rows"]
    assert launches(lambda: buffer.sample(256, out=batch)) == ["read_rows"]
    assert launches(lambda: buffer.sample(256, n_step=3, gamma=0.99)) == ["read_rows"]  # No row is new.
    assert launches(lambda: buffer.sample(64, replace=False, fields=["obs"])) == ["read_rows"]
    assert launches(lambda: buffer.get(some)) == ["read_rows"]
    assert launches(lambda: buffer.get(some, n_step=3, gamma=gamma)) == ["read_rows"]


def test_so_do_those_of_a_prioritized_buffer_of_frames(target, launches):
    (buffer, step), some = atari(target), ids(8)
    buffer.add(step(8))
    assert launches(lambda: buffer.sample(8, uniform=True, n_step=3, gamma=0.99)) == ["read_rows"]
    assert launches(lambda: buffer.get(some)) == ["read_rows"]


@pytest.mark.needs("simulator")
@pytest.mark.parametrize("replace", [True, False])
def test_one_launch_has_no_more_programs_than_run_at_once(target, replace):
    """A multiprocessor holds 512 of its threads, and shuffles are too long for it to share."""
    each = {"triton": 4, "cupy": 2}[target.backend] if replace else 1
    with kernels_without_running() as kernels:
        buffer, step = control(target)
        buffer.add(step(8))
        for count in range(256, 8192, 256):
            buffer.sample(count, replace=replace)
    most = max(kernel.blocks for kernel in kernels if kernel.name == "read_rows")
    assert 0.8 * each * MULTIPROCESSORS < most <= each * MULTIPROCESSORS
    assert kernels[-1].name == "gather"


@pytest.mark.parametrize("extra_fields", [0, 12])
def test_a_sample_by_episode_or_with_a_horizon_takes_at_most_three_launches_after_a_write(
    target, launches, extra_fields
):
    for horizon, options in [(1, {"by": "episode"}), (4, {}), (4, {"by": "episode"})]:
        buffer, step = control(target, horizon=horizon)
        one = step(8) | {f"extra{i}": zeros(8, i + 1) for i in range(extra_fields)}
        add, sample = partial(buffer.add, one), partial(buffer.sample, 256, **options)
        assert len(launches(lambda add=add, sample=sample: (add(), sample()))) <= len(launches(add)) + 3


def test_a_draw_by_episode_or_among_ids_first_lists_or_picks(target, launches):
    (buffer, step), some = control(target), ids(999)
    buffer.add(step(8))
    assert launches(lambda: buffer.sample(8, by="episode", n_step=3, gamma=0.9)) == ["list_episodes", "read_rows"]
    assert launches(lambda: buffer.sample(8, among=some)) == ["pick", "read_rows"]
    assert launches(lambda: buffer.sample(8, among=some, replace=False)) == ["pick_distinct", "read_rows"]
    assert launches(lambda: buffer.sample(257, among=some, replace=False)) == ["pick_distinct"] * 2 + ["read_rows"]


@pytest.mark.parametrize("extra_fields", [0, 12])
def test_offsets_take_no_launch_of_their_own(target, launches, extra_fields):
    buffer, step = control(target)
    buffer.add(step(8) | {f"extra{i}": zeros(8, i + 1) for i in range(extra_fields)})
    offsets = {"obs": [-1, 0], "action": range(50)} | {f"extra{i}": range(i + 1) for i in range(extra_fields)}
    assert launches(lambda: buffer.sample(256, offsets=offsets).valid) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(256, offsets=offsets, by="episode")) == ["list_episodes", "draw", "gather"]


def test_frames_add_one_launch_and_a_small_repair_at_most_two(target, launches):
    buffer, step = atari(target)
    one, gamma, some, priorities = step(8), zeros(), ids(1025), zeros(1025)
    assert launches(lambda: buffer.add(one)) == ["compare", "place", "scatter", "refresh"]
    assert launches(lambda: buffer.sample(32, n_step=3, gamma=gamma, beta=gamma)) == ["draw", "gather"]
    assert launches(lambda: buffer.sample(32, n_step=3, gamma=0.99, images=IMAGES)) == ["draw", "gather_images"]
    assert launches(lambda: buffer.update_priorities(some[1:], priorities[1:])) == ["set_priorities"]
    assert launches(lambda: buffer.update_priorities(some, priorities)) == ["set_priorities"] * 2 + ["repair"] * 3
    buffer, step = atari(target, envs=1024)
    one = step(1024)
    assert launches(lambda: buffer.add(one)) == ["compare", "place", "scatter", "refresh", "repair"]


def test_torchs_kernels_and_uploads_are_seen(target, launches):
    buffer, step = control(target)
    buffer.add(one := step(8))
    needs_a_cast, on_host = (
        one | {"reward": zeros(8, dtype=torch.float16)},
        {k: v.cpu().numpy() for k, v in one.items()},
    )
    assert launches(lambda: buffer.add(needs_a_cast)) == ["torch", "add"]
    assert launches(lambda: buffer.extend({name: np.stack([rows] * 2) for name, rows in on_host.items()})) == [
        "copy",
        "place",
        "scatter",
    ]


@pytest.mark.needs("cupy")
@pytest.mark.parametrize(("fields", "ahead"), [(440, 0), (441, 1), (1024, 2)])
def test_only_hundreds_of_fields_cost_more_launches(target, launches, fields, ahead):
    buffer, step = target.replay(10), dict.fromkeys(map(str, range(fields)), zeros(3))
    assert launches(lambda: buffer.add(step)) == [*["point"] * ahead, "add"]


def test_a_pools_write_and_gather_are_one_kernel_each_whatever_their_size(target, launches):
    def step(*lead):
        return {"obs": zeros(*lead, 84, 84, dtype=torch.uint8), "state": (zeros(*lead, 5), zeros(*lead).long())}

    pool = SlotPool(1000, 16, step(), **target.place)
    for count, steps in [(1, 2), (16, 16), (3, 100)]:
        trajectories, rows = [[] for _ in range(count)], step(count)
        for t in range(0, steps, 2):  # `launches` writes twice.
            if t % pool.slot_length == 0:
                slots = pool.acquire(count)
                trajectories = [[*own, slot] for own, slot in zip(trajectories, slots, strict=True)]
            assert launches(partial(pool.write, slots, rows)) == ["copy", "scatter_slots"]
        # The copies are of the plan, the lengths and the mask.
        assert launches(partial(pool.gather, trajectories, release=False)) == ["copy", "gather_slots", "copy", "copy"]
        assert pool.gather(trajectories)["obs"].shape == (count, steps, 84, 84)


@pytest.mark.needs("simulator")
def test_both_small_and_large_calls_fill_the_card(target):
    with kernels_without_running() as small:
        buffer, step = atari(target)
        buffer.add(step(8))
        buffer.sample(32, n_step=3, gamma=0.99)
        buffer.sample(32, n_step=3, gamma=0.99, images=IMAGES)
    with kernels_without_running() as large:
        buffer, step = control(target, envs=2**16)
        buffer.add(step(2**16))
        buffer.sample(2**15 if target.backend == "triton" else 2**16)
    gathers = [each for each in small if each.name.startswith("gather")]
    assert [each.blocks >= MULTIPROCESSORS for each in gathers + large] == [True] * 6


def compiled_for(use):
    """The variants of our kernels that a function launches."""
    with kernels_without_running() as kernels:
        use()
    return {each.function for each in kernels}


@pytest.mark.needs("simulator")
def test_other_arguments_and_sizes_compile_nothing(target):
    def use(capacity, envs, count, shape=(4, 16)):
        buffer, _ = atari(target, capacity, envs)
        for _ in range(2):
            buffer.add(transition((envs,), shape, torch.uint8))
            batch = buffer.sample(count, n_step=1 + count, gamma=1 / count, beta=1 / count)
            buffer.update_priorities(ids(count + 1)[1:], batch.weights)

    compiled = compiled_for(lambda: use(1000, 8, 32))
    for sizes in [(1, 1, 1), (4096, 16, 16), (10**7, 3, 1000), (2**34, 5, 7)]:
        assert compiled_for(partial(use, *sizes)) == compiled
    # Triton compiles for each schema, and CuPy once for all.
    assert (compiled_for(lambda: use(1000, 8, 32, (4, 84, 84))) == compiled) == (target.backend == "cupy")


@pytest.mark.needs("simulator")
def test_other_offsets_compile_nothing(target):
    buffer, step = control(target)
    with kernels_without_running():
        buffer.add(step(8))
    compiled = compiled_for(lambda: buffer.sample(8, offsets={"obs": [-1, 0]}))
    assert compiled_for(lambda: buffer.sample(9, offsets={"action": range(99), "reward": 1}, pad="zero")) <= compiled


@pytest.mark.needs("simulator")
def test_views_of_narrow_columns_at_any_offset_compile_nothing(target):
    def use():
        buffer, step = control(target, envs=3)
        rollout = step(16, 3) | {"action": zeros(16, 3, 5)}
        for t in range(16):
            buffer.add({name: rows[t] for name, rows in rollout.items()})

    assert len(compiled_for(use)) == 1


@pytest.mark.needs("simulator", "cupy")
def test_one_compilation_serves_every_kind_of_buffer(target):
    def use(make, envs):
        buffer, step = make()
        buffer.add(step(envs))
        buffer.sample(7)

    compiled = compiled_for(lambda: (use(lambda: atari(target), 8), use(lambda: control(target), 8)))
    assert compiled_for(lambda: use(lambda: compact(target), 32)) <= compiled
    assert compiled_for(lambda: use(lambda: windows(target, "pad", envs=3, priority=Prioritized()), 3)) <= compiled
