"""Times save, load and extend_episodes beside a plain write and read, and measures their extra host memory."""

import ctypes
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.results import Figures, Result
from bench.timing import Stopwatch
from bench.workloads import Setup
from gpureplay import Frames, Prioritized, ReplayBuffer

BLOCK_BYTES = 8 << 20
ENVS = 8
STACKS = Frames(4, spare=0)  # Spare frames would stay untouched, and hide as much extra memory.


def frames(size: int, device: torch.device) -> ReplayBuffer:
    """Atari: stacks of four 84x84 frames, with priorities."""
    steps, rng = 256, np.random.default_rng(0)
    # The reel loops, so that each block continues the one before.
    reel = rng.integers(256, size=(steps, ENVS, 84, 84), dtype=np.uint8)
    obs = np.stack([np.roll(reel, -shift, 0) for shift in range(4)], axis=2)
    block = {"obs": obs, "next_obs": np.roll(obs, -1, 0), "action": rng.integers(18, size=(steps, ENVS))}
    buffer = ReplayBuffer(size // 7077, num_envs=ENVS, device=device, frames=STACKS, priority=Prioritized())
    return _filled(buffer, block, steps)


def narrow(size: int, device: torch.device) -> ReplayBuffer:
    """HalfCheetah: rows of 165 bytes in five fields, with priorities."""
    steps, rng = 8192, np.random.default_rng(0)
    obs, action = (rng.random((steps, ENVS, width), np.float32) for width in (17, 6))
    block = {"obs": obs, "next_obs": np.roll(obs, -1, 0), "action": action}
    return _filled(ReplayBuffer(size // 170, num_envs=ENVS, device=device, priority=Prioritized()), block, steps)


def _filled(buffer: ReplayBuffer, block: dict[str, Any], steps: int) -> ReplayBuffer:
    for _ in range(buffer.capacity // (steps * ENVS) + 2):  # This makes it wrap.
        buffer.extend({**block, "reward": 1.0, "terminated": False})
    len(buffer)  # This waits for the device.
    return buffer


BUFFERS = {"frames": frames, "narrow": narrow}


def _cost(call: Callable[[], Any]) -> tuple[Figures, Any]:
    """Returns the call's seconds and its peak of extra resident memory, and then the call's own result."""
    import psutil  # The GPU check imports this module on machines that lack psutil.

    if platform.libc_ver()[0] == "glibc":  # Without a trim, the call could reuse freed memory unseen.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with Stopwatch() as stopwatch:
            returned = call()
    finally:
        done.set()
        watcher.join()
    return {"seconds": stopwatch.laps[0], "extra_bytes": max(peak, process.memory_info().rss) - before}, returned


def plain_write(path: Path, size: int) -> None:
    block = memoryview(np.random.default_rng(0).bytes(BLOCK_BYTES))
    with open(path, "wb") as file:
        for start in range(0, size, BLOCK_BYTES):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def evict(path: Path) -> None:
    """Where the system has a way, make the next read come from the disk."""
    if sys.platform == "linux":
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, size: int, folder: Path, setup: Setup) -> list[Result]:
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        return _compare(name, size, Path(temporary, "buffer"), setup.device)


def _compare(name: str, size: int, path: Path, device: torch.device) -> list[Result]:
    """One buffer and one file exist at a time."""
    buffer = BUFFERS[name](size, device)
    rows, (save, _) = len(buffer), _cost(partial(buffer.save, path))
    del buffer
    size = save["file_bytes"] = path.stat().st_size

    evict(path)
    load, buffer = _cost(partial(ReplayBuffer.load, path, device))
    assert len(buffer) == rows
    load["extra_bytes"] -= buffer.nbytes if device.type == "cpu" else 0
    del buffer

    evict(path)
    stacks = STACKS if name == "frames" else None
    other = ReplayBuffer(rows + rows // 50, num_envs=ENVS - 3, device=device, frames=stacks, priority=Prioritized())
    moved = _cost(partial(other.extend_episodes, path, overflow="newest"))[0]
    assert len(other) == rows
    moved["extra_bytes"] -= other.nbytes * rows // other.capacity if device.type == "cpu" else 0
    del other
    path.unlink()

    write = {"seconds": _cost(partial(plain_write, path, size))[0]["seconds"]}
    evict(path)
    read = {"seconds": _cost(partial(np.fromfile, path, np.uint8))[0]["seconds"]}
    costs = {"save": save, "plain write": write, "load": load, "extend_episodes": moved, "plain read": read}
    return [Result("checkpoint", name, call, cost, rows) for call, cost in costs.items()]
