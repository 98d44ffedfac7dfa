"""What cannot fit is refused at once, with the numbers and a way out, and changes nothing."""

import platform
import re
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from gpureplay import Field, Frames, ReplayBuffer, _memory

MB = 10**6
PIXELS = np.zeros((4, 84, 84), np.uint8)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the host's free memory, and lays out cgroup files."""

    def arrange(available, memberships="", files=()):
        monkeypatch.setattr(_memory, "_available", lambda: available)
        monkeypatch.setattr(_memory, "MEMBERSHIPS", tmp_path / "memberships")
        monkeypatch.setattr(_memory, "CGROUPS", tmp_path)
        if memberships:
            (tmp_path / "memberships").write_text(memberships)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return arrange


def refusal(call):
    """The bytes needed and free that the MemoryError gives, and its message."""
    with pytest.raises(MemoryError) as caught:
        call()
    needed, free = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes \(", str(caught.value)))
    return needed, free, str(caught.value)


def test_a_buffer_beyond_this_machine_is_refused(target):
    buffer = target.replay(10**9)
    needed, free, _ = refusal(lambda: buffer.add({"obs": PIXELS}))
    assert needed >= 10**9 * PIXELS.nbytes > free > 0
    assert (buffer.nbytes, len(buffer)) == (0, 0)


def test_the_limit_is_exact_and_a_refusal_changes_nothing(host):
    buffer = ReplayBuffer(1000, device="cpu")
    host(20 * MB)
    needed, free, _ = refusal(lambda: buffer.add({"obs": PIXELS}))
    assert free == 20 * MB
    host(needed - 1)
    refusal(lambda: buffer.extend({"obs": PIXELS[None]}))
    host(needed)
    assert buffer.add({"renamed": PIXELS}, return_ids=True) == 0
    assert buffer.nbytes == needed


@pytest.mark.parametrize(
    ("options", "step", "advised"),
    [
        ({}, {"obs": PIXELS, "next_obs": PIXELS, "reward": 0.0}, {"frames="}),
        ({}, {"obs": {"eye": PIXELS}, "next_obs": {"eye": PIXELS}}, {"frames="}),
        ({"frames": Frames(4)}, {"obs": PIXELS, "next_obs": PIXELS}, set()),
        ({"frames": Frames(4, spare=2)}, {"obs": PIXELS, "next_obs": PIXELS}, {"spare="}),
        ({}, {"latent": np.zeros(99)}, {"store=", "quantize="}),
        ({}, {"tokens": np.zeros(99, int)}, {"store="}),
        ({"fields": {"latent": Field(quantize=(0, 1))}}, {"latent": np.zeros(99)}, set()),
    ],
)
def test_the_advice_fits_the_buffer(target, options, step, advised):
    message = refusal(lambda: target.replay(10**13, **options).add(step))[2]
    assert "capacity" in message
    assert {option for option in ("frames=", "spare=", "store=", "quantize=") if option in message} == advised


def v2(folder, limit, used=0, cache=0):
    stat = f"anon 1\nactive_file {cache // 2}\ninactive_file {cache // 2}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": used, f"{folder}memory.stat": stat}


def v1(folder, limit, used=0, cache=0):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": f"inactive_file 1\ntotal_inactive_file {cache}"}
    return {f"memory/{folder}memory.{name}": text for name, text in files.items()}


CONTAINERS = {
    "v2 at the root": ("0::/", v2("", 90 * MB, 50 * MB, 10 * MB), 50 * MB),
    "v2 limited by a parent": ("0::/job/step", v2("job/step/", "max") | v2("job/", 70 * MB, 10 * MB), 60 * MB),
    "v2 tighter than its parent": ("0::/job/step", v2("job/step/", 30 * MB) | v2("job/", 70 * MB), 30 * MB),
    "v2 over its limit": ("0::/", v2("", 10 * MB, 11 * MB), 0),
    "v2 looser than the host": ("0::/", v2("", 900 * MB), 100 * MB),
    "v1": ("5:cpu,cpuacct:/x\n4:memory:/a:b\n0::/", v1("a:b/", 90 * MB, 50 * MB, 20 * MB), 60 * MB),
    "v1 under its host's name": ("4:memory:/docker/abc", v1("", 40 * MB), 40 * MB),
    "v1 unlimited": ("4:memory:/", v1("", 9223372036854771712), 100 * MB),
    "not mounted": ("0::/job", {}, 100 * MB),
}


@pytest.mark.parametrize(("memberships", "files", "free"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limit_counts(host, memberships, files, free):
    host(100 * MB, memberships, files)
    assert refusal(lambda: ReplayBuffer(10**5, device="cpu").add({"obs": PIXELS}))[1] == free


@pytest.fixture
def free_on_gpu(monkeypatch, tmp_path):
    """What counts as free on a GPU of 1,000 MB, where the driver has 100 free, and torch holds 400 and uses 200."""

    def measure(fraction=1.0, integrated=False, processor="x86_64", file_cache=256 * MB):
        answers = {
            "mem_get_info": (100 * MB, 1000 * MB),
            "get_device_properties": SimpleNamespace(is_integrated=int(integrated)),
            "memory_reserved": 400 * MB,
            "memory_allocated": 200 * MB,
            "get_per_process_memory_fraction": fraction,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer, raising=False)
        if fraction is None:
            monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(free=7168, available=7168 + file_cache))
        gpu = torch.device("cuda", 0)
        free = refusal(lambda: _memory.require_memory("it", 1001 * MB, gpu, ""))[1]
        _memory.require_memory("it", free, gpu, "")
        assert refusal(lambda: _memory.require_memory("it", free + 1, gpu, ""))[:2] == (free + 1, free)
        return free

    return measure


@pytest.mark.parametrize(("fraction", "free"), [(1.0, 300 * MB), (0.25, 50 * MB), (None, 300 * MB)])
def test_cached_gpu_blocks_are_free_within_the_processs_share(free_on_gpu, fraction, free):
    assert free_on_gpu(fraction) == free


@pytest.mark.parametrize("unified", [{"integrated": True}, {"processor": "aarch64"}], ids=["DGX Spark", "GH200"])
def test_file_cache_in_unified_memory_is_free_up_to_the_gpus_size(free_on_gpu, unified):
    assert free_on_gpu(**unified) == 556 * MB
    assert free_on_gpu(**unified, file_cache=5000 * MB) == 800 * MB


@pytest.mark.parametrize("options", [{"capacity": 2**62}, {"capacity": 9, "frames": Frames(1, spare=1e308)}])
def test_absurd_capacities(target, options):
    with pytest.raises(MemoryError, match="capacity"):
        target.replay(**options).add({"obs": 0.0, "next_obs": 0.0})


def test_absurd_options(target):
    with pytest.raises(ValueError, match="capacity must be at most"):
        target.replay(10**30)
    with pytest.raises(ValueError, match="stack must be at most 1024"):
        target.replay(10, frames=Frames(1025))
    target.replay(10, frames=Frames(1024))


def nested(levels, branches, bottom):
    for _ in range(levels):
        bottom = dict.fromkeys(range(branches), bottom)
    return bottom


def circular():
    step = {}
    step["x"] = step["y"] = step
    return step


ABSURD_STEPS = {
    "deep": lambda: nested(2000, 1, [0]),
    "wide": lambda: nested(1, 1025, [0]),
    "very wide": lambda: nested(1, 10**5, [0]),
    "10**16 shared leaves": lambda: nested(16, 10, [0]),
    "10**15 shared empty dicts": lambda: nested(15, 10, {}),
    "circular": circular,
}


@pytest.mark.parametrize("write", ["add", "extend"])
@pytest.mark.parametrize("name", ABSURD_STEPS)
def test_absurd_steps_are_refused_first_and_later(target, name, write):
    buffer, step = target.replay(4), ABSURD_STEPS[name]()
    with pytest.raises(ValueError, match=r"leaves|levels"):
        getattr(buffer, write)(step)
    buffer.add({"x": 1})
    with pytest.raises(ValueError):
        getattr(buffer, write)(step)
    assert len(buffer) == 1


def test_the_widest_and_deepest_step_is_taken():
    buffer = ReplayBuffer(2, device="cpu")
    buffer.add({index: nested(15, 1, index) for index in range(1024)})
    assert len(buffer.sample(1)) == 1024


def test_a_batch_that_cannot_fit_is_refused_and_draws_nothing(target):
    buffer, twin = target.replay(4), target.replay(4)
    for each in (buffer, twin):
        each.extend({"obs": np.zeros((4, MB), np.uint8)})
    needed, _, message = refusal(lambda: buffer.sample(10**9))
    assert needed >= 10**9 * MB
    assert "batch_size" in message
    refusal(lambda: buffer.sample(10**9, among=[0]))
    refusal(lambda: buffer.batches(10**9))
    refusal(lambda: buffer.get(torch.zeros(2 * MB, dtype=torch.int64)))
    with pytest.raises(ValueError, match="batch_size must be at most"):
        buffer.sample(2**31)
    assert torch.equal(buffer.sample(16).ids, twin.sample(16).ids)


def test_stacks_count_in_a_batch(host):
    buffer = ReplayBuffer(4, device="cpu", frames=Frames(100, stacked=False))
    buffer.add({"obs": PIXELS, "next_obs": PIXELS})
    host(20 * MB)
    assert refusal(lambda: buffer.sample(10))[0] >= 10 * 2 * 100 * PIXELS.nbytes


def test_absurd_windows(target):
    buffer = target.sequences(4, 2**30, boundary="pad")
    buffer.add({"obs": PIXELS})
    assert refusal(lambda: buffer.get([0]))[0] >= 2**30 * PIXELS.nbytes
    with pytest.raises(ValueError, match="batch_size must be at most 1,"):
        buffer.sample(2)


def test_a_size_that_has_fitted_is_not_checked_again(host):
    buffer = ReplayBuffer(4, device="cpu")
    buffer.add({"obs": PIXELS})
    buffer.sample(700)
    host(0)
    buffer.sample(700)
    buffer.get([0] * 699)
    refusal(lambda: buffer.sample(701))


def test_available_memory_is_what_psutil_reports():
    assert _memory._available() == pytest.approx(psutil.virtual_memory().available, rel=0.25)
