"""The seams between a kernel's blocks, which the behaviour suite's small buffers miss, against the CPU backend."""

import pytest
import torch

from gpureplay import Field, Frames, Prioritized, ReplayBuffer, SequenceBuffer

pytestmark = pytest.mark.slow


@pytest.fixture
def twins(target):
    places = target.place, {"device": "cpu"}
    return lambda kind, *arguments, **options: [kind(*arguments, seed=3, **place, **options) for place in places]


def assert_same(buffers, read, **tolerances):
    found, expected = (read(buffer).to("cpu") for buffer in buffers)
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
def test_writes_of_several_blocks(twins, kind, envs, steps):
    options = {"num_envs": envs, "frames": Frames(2, spare=0) if kind == "frames" else None}
    if kind == "windows":
        buffers = twins(SequenceBuffer, envs * (steps + 3), 2, boundary="pad", stride=2, **options)
    else:
        buffers = twins(ReplayBuffer, envs * (steps + 3), **options)
    for _ in range(5 if steps == 1 else 2):
        frames = (torch.rand(steps, envs, 3) < 0.1).byte()  # About a third of the rows jump.
        step = {"obs": frames[..., :2], "next_obs": frames[..., 1:], "terminated": torch.rand(steps, envs) < 0.3}
        mask = None if kind == "plain" else torch.rand(steps, envs) < 0.9
        added = [buffer.extend(step | {"reward": 1.0}, mask=mask, return_ids=True) for buffer in buffers]
        assert torch.equal(*(ids.cpu() for ids in added))
    assert torch.equal(*(buffer.ids().cpu() for buffer in buffers))
    assert_same(
        buffers, lambda buffer: buffer.sample(300, **({} if kind == "windows" else {"n_step": 3, "gamma": 0.5}))
    )
    assert torch.equal(*(buffer._store.ring.header.cpu() for buffer in buffers))


@pytest.mark.filterwarnings("ignore:.*NaN or infinite priority")
@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_priorities_of_several_blocks_and_levels(twins, normalize):
    buffers = twins(ReplayBuffer, 2000, num_envs=4, priority=Prioritized(normalize=normalize))
    given = torch.rand(400, 4) * torch.arange(400)[:, None]
    given[torch.rand(400, 4) < 0.02] = torch.nan
    ids, updates = torch.randint(1700, (1100,)), torch.rand(1100)
    for buffer in buffers:
        buffer.extend({"x": given}, priorities=given)
        buffer.update_priorities(ids, updates)
    assert torch.equal(*(buffer.priorities(buffer.ids()).cpu() for buffer in buffers))
    assert_same(buffers, lambda buffer: buffer.sample(300))


@pytest.mark.parametrize("offset", [0, 1])
def test_every_word_size_at_any_alignment(twins, offset):
    buffers = twins(ReplayBuffer, 8, num_envs=3, frames=Frames(1))
    widths = {str(width): width for width in (0, 1, 2, 12, 24, 48, 1025, 16 * 1025)} | {"obs": 32, "next_obs": 32}
    for _ in range(2):
        step = {name: random_bytes(3 * width + offset) for name, width in widths.items()}
        for buffer in buffers:
            buffer.add(
                {name: step[name].to(buffer.device)[offset:].view(3, 1, width) for name, width in widths.items()}
            )
    assert_same(buffers, lambda buffer: buffer.get([5, 9, 0, 2]))


@pytest.mark.parametrize("width", [1, 2, 8])
def test_every_decoding_of_any_bits(twins, width):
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


@pytest.mark.needs("cupy")
def test_more_fields_than_a_launch_carries(target):
    buffer = target.replay(4)
    seams = (0, 31, 32, 439, 440, 939, 940, 959)  # the others are empty, and so cost no blocks
    step = {str(index): random_bytes(2, index + 1 if index in seams else 0) for index in range(960)}
    buffer.extend(step)
    found = buffer.get([0, 1]).to("cpu")
    assert all(torch.equal(found[name], value) for name, value in step.items())
