"""Compiles the launches that real calls make, and inspects them. Run apart from interpreted tests."""

import gc
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from bench.stubs import triton_driver
from bench.stubs.scenarios import ON_META, atari, compact, control, ids, meta, transition, windows
from gpureplay import Field, Frames, Image, Prioritized, ReplayBuffer
from gpureplay_kernels import backends
from gpureplay_kernels.triton import launch
from gpureplay_kernels.triton.kernel import kernel
from gpureplay_kernels.triton.launch import TritonLauncher


@pytest.fixture(scope="module", autouse=True)
def compiled_only(target):
    if target.name != "cpu":
        pytest.skip("needs the compiler, and replaces the driver")


@pytest.fixture
def driver():
    return triton_driver.install()


class TorchKernels(TorchDispatchMode):
    """Records the torch operations that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self.names.append(operation.name())
        return operation(*args, **(kwargs or {}))


def use_control():
    buffer, step = control()
    buffer.add(step(8))
    buffer.extend(step(1000, 8), return_ids=True)
    buffer.sample(256)
    buffer.sample(256, among=ids(9))
    buffer.sample(256, replace=False)
    buffer.episode_bounds(ids(9))
    buffer.goal_ids(ids(9), "geometric", gamma=meta())
    buffer.update(ids(8), {"action": meta(8, 6)})
    buffer._ring.table.gather(ids(3), list(step(3).values()))  # as a SlotPool does


def use_atari():
    buffer, step = atari()
    buffer.add(step(8))
    buffer.extend(step(200, 8), mask=meta(200, 8, dtype=torch.bool), priorities=meta(200, 8))
    batch = buffer.sample(32, n_step=3, gamma=0.99)
    buffer.update_priorities(batch.ids, meta(32))
    buffer.update_priorities(ids(5000), meta(5000))
    buffer.priorities(batch.ids)
    buffer.sample(10_000, n_step=3, gamma=0.99)


def use_compact():
    buffer, step = compact()
    buffer.extend(step(3, 32))
    buffer.sample(256, n_step=5, gamma=meta(), beta=meta(dtype=torch.float64))


def use_windows():
    buffer, step = windows("pad", frames=Frames(4, stacked=False, padding="zero"), priority=Prioritized())
    buffer.add(step(8), mask=meta(8, dtype=torch.bool))
    buffer.sample(64, time_major=True)
    buffer, step = windows("cross", envs=16, frames=Frames(2))
    buffer.extend(step(10, 16), mask=meta(10, 16, dtype=torch.bool))
    buffer.get(ids(3))


def drq(dtype):
    return dict.fromkeys(["obs", "next_obs"], Image(shift=4, dtype=dtype, scale=1 / 255, offset=-0.5))


def use_images():
    buffer = ReplayBuffer(1000, fields={"depth": Field(quantize=(0, 5))}, **ON_META)
    buffer.add(
        {"depth": meta(64, 48), "odd": meta(5, 7, 3, dtype=torch.uint8), "wide": meta(9, 9, dtype=torch.float64)}
    )
    images = {"depth": Image(shift=2, dtype=torch.bfloat16), "odd": Image(shift=1, channels_last=True)}
    buffer.get(ids(3), images=images | {"wide": Image(scale=3)})


@pytest.mark.parametrize("arch", [80, 90])
def test_every_kernel_compiles_without_spills(arch):
    driver = triton_driver.install(arch)
    for use in (use_control, use_atari, use_compact, use_windows, use_images):
        use()
    episodes = {"number_episodes", "episode_bounds", "choose_goals"}
    writes = {"compare", "place", "scatter", "scatter_slots", "keep_last", "refresh", "set_priorities", "repair"}
    assert {name for name, _ in driver.binaries} == writes | {
        "draw",
        "gather",
        "fold_minima",
        "gather_images",
        "gather_slots",
        "find",
    } | episodes
    code = [(name, triton_driver.disassemble(cubin)) for name, cubin in driver.binaries]
    assert [name for name, machinery in code if machinery.spills] == []
    assert {machinery.waits_first for _, machinery in code} == {arch >= 90}  # where they are started early
    assert driver.triton_launches == []


@pytest.mark.parametrize("arch", [80, 90])
def test_aligned_frames_move_as_128_bit_words(arch):
    driver = triton_driver.install(arch)
    buffer = ReplayBuffer(1000, frames=Frames(4), **ON_META)
    buffer.add({name: meta(4, 84, 84, dtype=torch.uint8) for name in ("obs", "next_obs")})
    buffer.sample(32)
    code = {name: triton_driver.disassemble(cubin) for name, cubin in driver.binaries}
    for name in ("compare", "scatter", "gather"):
        assert code[name].count("LDG", ".128") >= 4
        assert code[name].count("LDG", "8") == code[name].count("LDG", ".128")  # no .U8 or .S8
    for name in ("scatter", "gather"):
        assert code[name].count("STG", ".128") >= 4
        assert code[name].count("STG", ".U8") == 0


@pytest.mark.parametrize(("arch", "dtype"), [(90, torch.float32), (80, torch.bfloat16), (90, torch.float16)], ids=str)
def test_images_leave_as_128_bit_words_in_the_gathers_own_launch(arch, dtype):
    driver = triton_driver.install(arch)
    buffer = ReplayBuffer(1000, frames=Frames(3), offload=["obs"], **ON_META)
    buffer.add({name: meta(9, 84, 84, dtype=torch.uint8) for name in ("obs", "next_obs")})
    assert launches(driver, lambda: buffer.sample(256, images=drq(dtype))) == ["draw", "gather_images"]
    assert driver.launches[-1].programs >= 132  # an H100's multiprocessors
    code = triton_driver.disassemble(driver.binaries[-1][1])
    assert not code.spills
    assert code.count("STG", ".128") == code.count("STG") - 1 >= 2  # all but the store of the draws' counter


def test_an_unaligned_source_is_not_given_to_the_aligned_kernel(driver):
    buffer = ReplayBuffer(1000, **ON_META)
    pixels = meta(4097, dtype=torch.uint8)
    for obs in (pixels[:-1], pixels[:-1], pixels[1:]):
        buffer.add({"obs": obs})
    aligned, unaligned = (triton_driver.disassemble(cubin) for name, cubin in driver.binaries if name == "scatter")
    assert aligned.count("LDG", ".U8") == 0
    assert unaligned.count("LDG", ".U8") > 0


@triton.jit
def _hoard(values, COUNT: tl.constexpr):
    held = tl.load(values + tl.arange(0, COUNT))
    tl.store(values + tl.arange(0, COUNT), held - tl.sum(held))


def test_a_planted_spill_is_seen(driver):
    _hoard[(1,)](meta(1), 256, num_warps=1, maxnreg=32, enable_fp_fusion=True)
    _hoard[(1,)](meta(1), 2048, num_warps=1, maxnreg=32, enable_fp_fusion=True)
    assert [triton_driver.disassemble(cubin).spills for _, cubin in driver.binaries] == [False, True]


def launches(driver, call):
    """The Triton kernels of a warm call, which must run no torch kernel."""
    call()
    with driver.launched() as names, TorchKernels() as torch_kernels:
        call()
    assert torch_kernels.names == []
    return names


def test_a_plain_buffer_takes_two_launches_a_call(driver):
    buffer, step = control()
    one, many = step(8), step(1000, 8)
    assert launches(driver, lambda: buffer.add(one)) == ["place", "scatter"]
    assert launches(driver, lambda: buffer.extend(many, return_ids=True)) == ["place", "scatter"]
    batch = buffer.sample(256)
    assert launches(driver, lambda: buffer.sample(256)) == ["draw", "gather"]
    assert launches(driver, lambda: buffer.sample(256, out=batch)) == ["draw", "gather"]


def test_frames_add_one_launch_and_a_small_repair_at_most_two(driver):
    buffer, step = atari()
    one = step(8)
    assert launches(driver, lambda: buffer.add(one)) == ["compare", "place", "scatter", "refresh"]
    assert launches(driver, lambda: buffer.sample(32, n_step=3, gamma=0.99)) == ["draw", "gather"]
    assert launches(driver, lambda: buffer.update_priorities(ids(1024), meta(1024))) == ["set_priorities"]
    # Ten million leaves have four levels of 32 above them.
    assert (
        launches(driver, lambda: buffer.update_priorities(ids(1025), meta(1025)))
        == ["set_priorities"] * 2 + ["repair"] * 4
    )
    buffer, step = atari(envs=1024)
    one = step(1024)
    assert launches(driver, lambda: buffer.add(one)) == ["compare", "place", "scatter", "refresh", "repair"]


def test_a_planted_torch_kernel_is_seen(driver):
    buffer, step = control()
    needs_a_cast = step(8) | {"reward": meta(8, dtype=torch.float64)}
    with pytest.raises(AssertionError, match="_to_copy"):
        launches(driver, lambda: buffer.add(needs_a_cast))


def test_both_small_and_large_batches_fill_the_card(driver):
    buffer, step = atari()
    buffer.add(step(8))
    buffer.sample(32, n_step=3, gamma=0.99)
    assert driver.launches[-1].programs >= 132  # an H100's multiprocessors
    buffer, step = control()
    buffer.add(step(8))
    buffer.sample(32_768)
    assert min(each.programs for each in driver.launches[-2:]) >= 132


def test_moving_arguments_and_other_sizes_compile_nothing(driver):
    def use(capacity, envs, count):
        buffer, step = atari(capacity, envs)
        for _ in range(2):
            buffer.add(step(envs))
            batch = buffer.sample(count, n_step=1 + count, gamma=1 / count, beta=1 / count)
            buffer.update_priorities(ids(count + 1)[1:], batch.weights)

    use(1000, 8, 32)
    compiled = len(driver.binaries)
    for capacity, envs, count in [(1, 1, 1), (4096, 16, 16), (10**7, 3, 1000), (2**34, 5, 7)]:
        use(capacity, envs, count)
    assert len(driver.binaries) == compiled

    buffer, _ = atari()  # whereas another schema does compile
    buffer.add(transition((8,), (4, 16), torch.uint8))
    assert len(driver.binaries) > compiled


def test_a_direct_launch_passes_what_tritons_own_would(driver):
    """Every `meta` address is 0, so these buffers are on the CPU. No kernel runs."""
    stacks = torch.zeros(8, 4, 16, dtype=torch.uint8)
    step = {"obs": stacks, "next_obs": stacks.clone(), "reward": torch.zeros(8), "terminated": torch.zeros(8)}
    with mock.patch.dict(backends.OBSTACLES, triton=lambda device: None):
        buffer = ReplayBuffer(
            1000, num_envs=8, frames=Frames(4), priority=Prioritized(), backend="triton", device="cpu"
        )
    buffer._require_something_to_draw = lambda ring, read: None
    buffer.add(step)
    out = buffer.sample(32, n_step=3, gamma=0.99)

    def calls():
        buffer.add(step)
        buffer.update_priorities(buffer.sample(32, n_step=3, gamma=0.99, out=out).ids, out.weights)

    driver.launches.clear()
    calls()
    assert len(driver.launches) == 7 and driver.triton_launches == []
    for launcher in (x for x in gc.get_objects() if type(x) is TritonLauncher):
        launcher._variants.clear()
    buffer._prepared.clear()
    with mock.patch.object(launch, "_takes_words", lambda compiled, count: False):
        calls()
    assert driver.triton_launches == driver.launches


def test_a_kernel_with_other_parameters_is_left_to_triton(driver):
    @kernel()
    def narrow(values: tl.tensor, count: tl.int32):
        tl.store(values, count)

    TritonLauncher(narrow, torch.device("meta"), {})(1, values=meta(1), count=5)
    assert (driver.launches, [each.words for each in driver.triton_launches]) == ([], [[0, 5, 0, 0]])


def test_views_of_narrow_columns_at_any_offset_compile_nothing(driver):
    buffer, step = control(envs=3)
    rollout = step(16, 3) | {"action": meta(16, 3, 5)}
    for t in range(16):
        buffer.add({name: rows[t] for name, rows in rollout.items()})
    assert [name for name, _ in driver.binaries] == ["place", "scatter"]


def test_no_call_with_device_inputs_waits(driver):
    buffer, step = control(priority=Prioritized())
    mask = meta(8, dtype=torch.bool)
    added = buffer.add(step(8) | {"reward": 1, "truncated": False}, mask=mask, priorities=2.0, return_ids=True)
    buffer.end_episodes(mask)
    buffer.end_episodes()
    batch = buffer.sample(8, n_step=3, gamma=meta(), beta=meta())
    buffer.update_priorities(batch.ids[:, None], meta(8, 1, dtype=torch.bfloat16).requires_grad_())
    buffer.update(added, {"action": meta(6, 8).T})
    got = buffer.get(added)
    buffer.clear()
    outputs = [added, buffer.priorities(added), *batch.values(), *got.values(), batch.discounts, batch.weights]
    assert {tensor.device.type for tensor in outputs} == {"meta"}


def test_a_planted_wait_raises(driver):
    buffer, step = control()
    buffer.add(step(8))
    with pytest.raises(RuntimeError, match="meta"):
        len(buffer)
