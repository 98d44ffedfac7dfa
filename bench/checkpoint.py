"""Times save, load and extend_episodes beside a plain write and read, and measures their extra host memory.

python -m bench.checkpoint --gigabytes 10
"""

import argparse
import ctypes
import os
import platform
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from bench.machine import describe
from gpureplay import Frames, Prioritized, ReplayBuffer

BLOCK_BYTES = 8 << 20
ENVS = 8
STACKS = Frames(4, spare=0)  # spare frames would stay untouched, and hide as much extra memory


def frames(size: int, device: str) -> ReplayBuffer:
    """Atari: stacks of four 84x84 frames, with priorities."""
    steps, rng = 256, np.random.default_rng(0)
    # The reel loops, so that each block continues the one before.
    reel = rng.integers(256, size=(steps, ENVS, 84, 84), dtype=np.uint8)
    obs = np.stack([np.roll(reel, -shift, 0) for shift in range(4)], axis=2)
    block = {"obs": obs, "next_obs": np.roll(obs, -1, 0), "action": rng.integers(18, size=(steps, ENVS))}
    buffer = ReplayBuffer(size // 7077, num_envs=ENVS, device=device, frames=STACKS, priority=Prioritized())
    return _filled(buffer, block, steps)


def narrow(size: int, device: str) -> ReplayBuffer:
    """HalfCheetah: rows of 165 bytes in five fields, with priorities."""
    steps, rng = 8192, np.random.default_rng(0)
    widths = {"obs": 17, "next_obs": 17, "action": 6}
    block = {name: rng.random((steps, ENVS, width), np.float32) for name, width in widths.items()}
    return _filled(ReplayBuffer(size // 170, num_envs=ENVS, device=device, priority=Prioritized()), block, steps)


def _filled(buffer: ReplayBuffer, block: dict[str, Any], steps: int) -> ReplayBuffer:
    for _ in range(buffer.capacity // (steps * ENVS) + 2):  # until it has wrapped
        buffer.extend({**block, "reward": 1.0, "terminated": False})
    len(buffer)  # waits for the device
    return buffer


WORKLOADS = {"frames": frames, "narrow": narrow}


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # resident, above the level at the start
    result: Any


def measure(call: Callable[[], Any]) -> Cost:
    if platform.libc_ver()[0] == "glibc":  # or the call could reuse freed memory unseen
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        result = call()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return Cost(seconds, max(peak, process.memory_info().rss) - before, result)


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


def compare(workload: str, size: int, device: str, folder: Path) -> str:
    """One row of the table. One buffer and one file exist at a time."""
    path = folder / "buffer"
    buffer = WORKLOADS[workload](size, device)
    rows, save = len(buffer), measure(partial(buffer.save, path))
    frames_of = STACKS if workload == "frames" else None
    del buffer
    size = path.stat().st_size
    evict(path)
    load_seconds, load_peak, buffer = measure(partial(ReplayBuffer.load, path, device))
    assert len(buffer) == rows
    load_peak -= buffer.nbytes if buffer.device.type == "cpu" else 0
    del buffer
    evict(path)
    other = ReplayBuffer(rows + rows // 50, num_envs=ENVS - 3, device=device, frames=frames_of, priority=Prioritized())
    moved = measure(partial(other.extend_episodes, path))
    assert len(other) == rows
    moved_peak = moved.peak_bytes - (other.nbytes * rows // other.capacity if other.device.type == "cpu" else 0)
    moved_seconds = moved.seconds
    del other, moved
    path.unlink()

    write = measure(partial(plain_write, path, size))
    evict(path)
    read_seconds = measure(partial(np.fromfile, path, np.uint8)).seconds
    path.unlink()
    times = (f"{seconds:.1f} s" for seconds in (save.seconds, write.seconds, load_seconds, moved_seconds, read_seconds))
    peaks = (f"{max(peak, 0) / 1e6:.0f} MB" for peak in (save.peak_bytes, load_peak, moved_peak))
    return "| " + " | ".join([workload, f"{rows:,}", f"{size / 1e9:.1f} GB", *times, *peaks]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1, help="of rows in the buffer (default 1)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", default=".", help="on the disk to measure; nothing is left in it")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()
    machine = describe(torch.device(options.device))
    print(f"{machine['device']}, {machine['cores']} cores, {machine['system']}, torch {torch.__version__}\n")
    print("| Buffer | Rows | File | save | Plain write | load | extend_episodes | Plain read", end=" ")
    print("| Extra memory: save | load | extend_episodes |\n" + "|---" * 11 + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for workload in options.workloads:
            print(compare(workload, int(options.gigabytes * 1e9), options.device, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
