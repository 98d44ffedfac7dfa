"""The machine code that a card would run for the launches of real calls, for sm_80 and sm_90."""

import pytest
import torch
import triton
import triton.language as tl

from gpureplay import Field, Frames, Hindsight, Image, Prioritized
from gpureplay_kernels.cupy.program import FILES
from tests.gpu.scenarios import atari, compact, control, ids, kernels_without_running, linked, unasked, windows, zeros
from tests.kernels.machine_code import assemble

# A first write looks at its values, which are garbage where kernels do not run.
pytestmark = [
    pytest.mark.needs("simulator", "triton"),
    pytest.mark.filterwarnings("ignore:.*(stack|stream):RuntimeWarning"),
]


@pytest.fixture(params=[80, 90])
def arch(request):
    """The simulated GPU of that compute capability is the current one."""
    (index,) = (index for index in range(2) if torch.cuda.get_device_capability(index) == divmod(request.param, 10))
    with torch.cuda.device(index):
        yield request.param


def use_control(target):
    buffer, step = control(target)
    buffer.add(step(8))
    buffer.add(step(8), mask=zeros(8, dtype=torch.bool), return_ids=True)
    buffer.extend(step(1000, 8), return_ids=True)
    buffer.sample(256)
    buffer.sample(2**16)
    buffer.sample(2**16, replace=False)
    buffer.sample(2**16, among=ids(9))
    buffer.sample(256, among=ids(9))
    buffer.sample(256, replace=False)
    buffer.sample(300, among=ids(999), replace=False)
    buffer.sample(256, by="episode")
    buffer.episode_bounds(ids(9))
    buffer.goal_ids(ids(9), "geometric", gamma=zeros())
    buffer.update(ids(8), {"action": zeros(8, 6)})
    buffer._store.ring.table.gather(ids(3), list(step(3).values()))  # as a SlotPool does
    for goal in (zeros(3), zeros(3, 84, 84, dtype=torch.uint8)):
        buffer, obs = unasked(target.replay(100)), {"achieved_goal": goal, "desired_goal": goal}
        buffer.add({"obs": obs, "next_obs": obs, "reward": zeros()})
        buffer.sample(256, hindsight=Hindsight(lambda *_: zeros(256)))


def use_atari(target):
    buffer, step = atari(target)
    buffer.add(step(8))
    buffer.extend(step(200, 8), mask=zeros(200, 8, dtype=torch.bool), priorities=zeros(200, 8))
    batch = buffer.sample(32, n_step=3, gamma=0.99)
    buffer.update_priorities(batch.ids, zeros(32))
    buffer.update_priorities(ids(5000), zeros(5000))
    buffer.priorities(batch.ids)
    buffer.sample(10_000, n_step=3, gamma=0.99)
    buffer.sample(32, n_step=3, gamma=0.99, uniform=True)


def use_compact(target):
    buffer, step = compact(target)
    buffer.extend(step(3, 32))
    buffer.sample(256, n_step=5, gamma=zeros(), beta=zeros(dtype=torch.float64))
    buffer.get(ids(8), n_step=5, gamma=zeros())
    buffer, step = control(target, envs=5000)
    buffer.add(step(5000))
    buffer.sample(256, by="episode")


def use_windows(target):
    buffer, step = windows(target, "pad", frames=Frames(4, stacked=False, padding="zero"), priority=Prioritized())
    buffer.add(step(8), mask=zeros(8, dtype=torch.bool))
    buffer.sample(64, time_major=True)
    buffer.sample(64, by="episode", uniform=True)
    buffer, step = windows(target, "cross", envs=16, frames=Frames(2))
    buffer.extend(step(10, 16), mask=zeros(10, 16, dtype=torch.bool))
    buffer.get(ids(3))
    buffer.sample(3, by="episode")
    buffer.sample(3, among=ids(9))
    buffer.sample(3, among=ids(9), replace=False)


def use_horizons(target):
    buffer, step = control(target, horizon=16, short="terminated", priority=Prioritized())
    buffer.add(step(8))
    buffer.update_priorities(ids(32), zeros(32))
    buffer.priorities(ids(32))
    for options in [{}, {"by": "episode"}, {"among": ids(9)}, {"among": ids(9), "replace": False}]:
        buffer.sample(3, uniform=True, **options)


def use_links(target):
    for kind in ("plain", "frames", "windows"):
        buffer, step = linked(target, kind)
        buffer.extend(step(3, 8), mask=zeros(3, 8, dtype=torch.bool))
        buffer.sample(32, **{} if kind == "windows" else {"n_step": 3, "gamma": 0.99})


def drq(dtype):
    return dict.fromkeys(["obs", "next_obs"], Image(shift=4, dtype=dtype, scale=1 / 255, offset=-0.5))


def use_images(target):
    buffer = target.replay(1000, fields={"depth": Field(quantize=(0, 5))}, offload=["odd"])
    buffer.add(
        {"depth": zeros(64, 48), "odd": zeros(5, 7, 3, dtype=torch.uint8), "wide": zeros(9, 9, dtype=torch.float64)}
    )
    images = {"depth": Image(shift=2, dtype=torch.bfloat16), "odd": Image(shift=1, channels_last=True)}
    buffer.get(ids(3), images=images | {"wide": Image(scale=3)})


def use_offsets(target):
    buffer, step = control(target)
    buffer.add(step(8))
    buffer.sample(256, offsets={"obs": [-1, 0], "action": range(50)})
    buffer, step = atari(target)
    buffer.add(step(8))
    buffer.sample(32, n_step=3, gamma=0.99, offsets={"next_obs": range(5)}, images=drq(torch.float32))
    buffer, step = windows(target, "cross", envs=16, frames=Frames(2))
    buffer.add(step(16))
    buffer.sample(3, by="episode", offsets={"obs": 0})


def test_every_kernel_compiles_without_spills(target, arch):
    with kernels_without_running() as kernels:
        uses = use_control, use_atari, use_compact, use_windows, use_horizons, use_links, use_images, use_offsets
        for use in uses:
            use(target)
    assert {each.name for each in kernels} == FILES.keys() - {"point"}
    code = [(each.name, assemble(each)) for each in {each.function: each for each in kernels}.values()]
    assert [name for name, each in code if each.spills] == []
    assert {each.waits_first for _, each in code} == {arch >= 90}
    # Triton's own launcher would not start them early.
    assert {each.starts_early for each in kernels} == {arch >= 90}


def test_aligned_frames_move_as_128_bit_words(target, arch):
    with kernels_without_running() as kernels:
        buffer = unasked(target.replay(1000, frames=Frames(4)))
        buffer.add({name: zeros(4, 84, 84, dtype=torch.uint8) for name in ("obs", "next_obs")})
        buffer.sample(32)
        buffer.sample(1024)
    code = {each.name: assemble(each) for each in kernels if each.name in ("compare", "scatter", "gather", "read_rows")}
    for name in ("compare", "scatter", "gather", "read_rows"):
        assert code[name].count("LDG", ".128") >= 4
        assert code[name].count("LDG", "8") == code[name].count("LDG", ".128")  # no .U8 or .S8
    for name in ("scatter", "gather"):
        assert code[name].count("STG", ".128") >= 4
        assert code[name].count("STG", ".U8") == 0
    assert code["read_rows"].count("STG", ".128") >= 4
    assert code["read_rows"].count("STG", ".U8") == 1  # the mask


def test_stored_observations_are_compared_in_128_bit_words(target, arch):
    with kernels_without_running() as kernels:
        buffer, step = linked(target, "plain")
        buffer.add(step(8))
        buffer.episode_bounds(ids(1))
    [code] = [assemble(each) for each in kernels if each.name == "link"]
    assert code.count("LDG", ".128") >= 4


@pytest.mark.parametrize(
    ("arch", "dtype"), [(90, torch.float32), (80, torch.bfloat16), (90, torch.float16)], ids=str, indirect=["arch"]
)
def test_images_leave_as_128_bit_words_in_the_gathers_own_launch(target, arch, dtype):
    with kernels_without_running():
        buffer = unasked(target.replay(1000, frames=Frames(3), offload=["obs"]))
        buffer.add({name: zeros(9, 84, 84, dtype=torch.uint8) for name in ("obs", "next_obs")})
    with kernels_without_running() as kernels:
        buffer.sample(256, images=drq(dtype))
    assert [each.name for each in kernels] == ["draw", "fetch", "gather_images"]
    fetch = assemble(kernels[1])
    assert not fetch.spills and fetch.count("LDG", "8") == fetch.count("LDG", ".128") >= 4  # no .U8 or .S8
    assert kernels[-1].blocks >= 132  # an H100's multiprocessors
    code = assemble(kernels[-1])
    assert not code.spills
    assert code.count("STG", ".128") == code.count("STG") - 1 >= 2  # all but the store of the draws' counter


def test_an_unaligned_source_is_not_given_to_the_aligned_kernel(target):
    with kernels_without_running() as kernels:
        buffer, pixels = target.replay(1000), zeros(4097, dtype=torch.uint8)
        for obs in (pixels[:-1], pixels[:-1], pixels[1:]):
            buffer.add({"obs": obs})
    aligned, again, unaligned = (each for each in kernels if each.name == "add")
    assert aligned.function == again.function
    assert assemble(aligned).count("LDG", ".U8") == 0
    assert assemble(unaligned).count("LDG", ".U8") > 0


@triton.jit
def _hoard(values, COUNT: tl.constexpr):
    held = tl.load(values + tl.arange(0, COUNT))
    tl.store(values + tl.arange(0, COUNT), held - tl.sum(held))


def test_a_planted_spill_is_seen():
    with kernels_without_running() as kernels:
        for count in (256, 2048):
            _hoard[(1,)](zeros(count), count, num_warps=1, maxnreg=32, enable_fp_fusion=True)
    assert [assemble(each).spills for each in kernels] == [False, True]
