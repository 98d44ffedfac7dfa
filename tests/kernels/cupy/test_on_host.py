"""The kernels' own seams, which the behaviour suite's small buffers miss, against the CPU backend.

And the harness itself: it must catch each kind of planted fault.
"""

import pytest
import torch

from gpureplay import Field, Frames, Prioritized, ReplayBuffer, SequenceBuffer
from gpureplay._self_check import WrongResult, self_check

from .host import KernelFault, on_host

CPU = torch.device("cpu")


def twins(kind, *arguments, **options):
    return [kind(*arguments, device="cpu", backend=backend, seed=3, **options) for backend in ("cupy", "cpu")]


def assert_same(buffers, read, **tolerances):
    found, expected = (read(buffer) for buffer in buffers)
    torch.testing.assert_close(dict(found), dict(expected), **(tolerances or {"rtol": 0, "atol": 0}), equal_nan=True)
    for name in expected._names:
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.filterwarnings("ignore:.*frames are running out")
@pytest.mark.parametrize(("envs", "steps"), [(600, 1), (257, 19), (2, 300)])
@pytest.mark.parametrize("kind", ["plain", "masked", "frames", "windows"])
def test_writes_of_several_blocks(host, kind, envs, steps):
    options = {"num_envs": envs, "frames": Frames(2, spare=0) if kind == "frames" else None}
    if kind == "windows":
        buffers = twins(SequenceBuffer, envs * (steps + 3), 2, boundary="pad", stride=2, **options)
    else:
        buffers = twins(ReplayBuffer, envs * (steps + 3), **options)
    for _ in range(5 if steps == 1 else 2):
        frames = torch.randint(2, (steps, envs, 3), dtype=torch.uint8)
        step = {"obs": frames[..., :2], "next_obs": frames[..., 1:], "terminated": torch.rand(steps, envs) < 0.3}
        mask = None if kind == "plain" else torch.rand(steps, envs) < 0.9
        added = [buffer.extend(step | {"reward": 1.0}, mask=mask, return_ids=True) for buffer in buffers]
        assert torch.equal(*added)
    assert torch.equal(*(buffer.ids() for buffer in buffers))
    assert torch.equal(*(buffer._ring.header for buffer in buffers))
    assert_same(
        buffers, lambda buffer: buffer.sample(300, **({} if kind == "windows" else {"n_step": 3, "gamma": 0.5}))
    )


@pytest.mark.filterwarnings("ignore:.*NaN or infinite priority")
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_priorities_of_several_blocks_and_levels(host, normalize):
    buffers = twins(ReplayBuffer, 2000, num_envs=4, priority=Prioritized(normalize=normalize))
    given = torch.rand(400, 4) * torch.arange(400)[:, None]
    given[torch.rand(400, 4) < 0.02] = torch.nan
    ids, updates = torch.randint(1700, (1100,)), torch.rand(1100)
    for buffer in buffers:
        buffer.extend({"x": given}, priorities=given)
        buffer.update_priorities(ids, updates)
    assert torch.equal(*(buffer.priorities(buffer.ids()) for buffer in buffers))
    assert_same(buffers, lambda buffer: buffer.sample(300))


@pytest.mark.parametrize("offset", [0, 1])
def test_every_word_size_at_any_alignment(host, offset):
    buffers = twins(ReplayBuffer, 8, num_envs=3, frames=Frames(1))
    widths = {str(width): width for width in (0, 1, 2, 12, 24, 48, 1025, 16 * 1025)} | {"obs": 32, "next_obs": 32}
    for _ in range(2):
        step = {name: random_bytes(3 * width + offset)[offset:].view(3, 1, width) for name, width in widths.items()}
        for buffer in buffers:
            buffer.add(step)
    assert_same(buffers, lambda buffer: buffer.get([5, 9, 0, 2]))


@pytest.mark.parametrize("width", [1, 2, 8])
def test_every_decoding_of_any_bits(host, width):
    floats, ints = (
        (torch.float16, torch.bfloat16, torch.float32, torch.float64),
        (torch.int16, torch.int32, torch.int64),
    )
    pairs = [(torch.float8_e4m3fn, wide) for wide in floats] + [(torch.int8, wide) for wide in ints]
    pairs += [(a, b) for kind in (floats, (torch.uint16, *ints)) for a in kind for b in kind if a.itemsize < b.itemsize]
    fields = {f"{narrow} {wide}": Field(store=narrow) for narrow, wide in pairs}
    step = {f"{a} {b}": random_bytes(400 // width, width * a.itemsize).view(a).to(b) for a, b in pairs}
    buffers = twins(ReplayBuffer, 400, fields=fields)
    for buffer in buffers:
        buffer.extend(step)
    assert_same(buffers, lambda buffer: buffer.get(range(-1, 400)))


def test_more_fields_than_a_launch_carries(host):
    buffer = ReplayBuffer(4, device="cpu", backend="cupy")
    seams = (0, 31, 32, 447, 448, 947, 948, 959)  # the others are empty, and so cost no blocks
    step = {str(index): random_bytes(2, index + 1 if index in seams else 0) for index in range(960)}
    buffer.extend(step)
    found = buffer.get([0, 1])
    assert all(torch.equal(found[name], value) for name, value in step.items())


def test_the_self_check_passes(host):
    self_check(CPU, "cupy")


def test_the_self_check_fails_on_a_wrong_kernel():
    with on_host(planted=("exp2(beta *", "exp2(-beta *")), pytest.raises(WrongResult, match="weights"):
        self_check(CPU, "cupy")


def test_a_planted_overrun_is_caught():
    with on_host(planted=("if (index < call.count) call.slots", "if (index <= call.count) call.slots")):
        buffer = ReplayBuffer(4, priority=Prioritized(), device="cpu", backend="cupy")
        buffer.add({"x": 1})
        with pytest.raises(KernelFault, match="find: access out of bounds"):
            buffer.priorities([0])


def test_a_planted_misalignment_is_caught():
    fault = ("alignment % 16 == 0", "bytes % 16 == 0")
    with on_host(planted=fault), pytest.raises(KernelFault, match="compare: misaligned access"):
        frames = random_bytes(2 * 32 + 8)[8:].view(2, 1, 32)
        ReplayBuffer(4, frames=Frames(1), device="cpu", backend="cupy").extend({"obs": frames, "next_obs": frames})


def test_a_planted_divergence_is_caught():
    fault = ("found[threadIdx.x] = 0;", "if (row >= call.rows) return; found[threadIdx.x] = 0;")
    with on_host(planted=fault), pytest.raises(KernelFault, match=r"compare: .* diverge"):
        self_check(CPU, "cupy")


def test_a_planted_race_between_warps_is_caught():
    store = "if (differs) atomicOr(found + own, differs);\n    }"
    frames = torch.zeros(40, 1, 16 * 256, dtype=torch.uint8)
    frames[1::2, :, -1] = 1  # only the last warp sees that obs is not the previous next_obs
    with on_host(planted=(store + "\n    __syncthreads();", store)):
        buffer = ReplayBuffer(100, frames=Frames(1), device="cpu", backend="cupy")
        buffer.extend({"obs": frames, "next_obs": frames})
        assert not torch.equal(buffer.get(range(40))["obs"], frames)


def test_a_planted_race_between_blocks_is_caught():
    """The last block of the draw advances the counter that the others read, which is harmless only in order."""
    staged = "if (thread == 0) *after_plan ="
    with on_host(planted=(staged, f"if (blockIdx.x == gridDim.x - 1) ring.header[DRAWS] = draws + 1; {staged}")):
        buffers = twins(ReplayBuffer, 100)
        for buffer in buffers:
            buffer.extend({"x": torch.arange(100)})
        found, expected = (buffer.sample(256 * 20).ids[: 256 * 19] for buffer in buffers)
    assert not torch.equal(found, expected)
