"""Refuses what cannot fit, before anything is allocated."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from gpureplay_kernels.layout import Layout

MOST_BATCH_ROWS = 2**31 - 1
UNCHECKED_BYTES = 1 << 24  # asking what is free costs more than allocating this

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files of the limit and the usage, and the prefix of memory.stat's totals.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(what: str, needed: int, device: torch.device, advice: str) -> None:
    """Raise a MemoryError unless `needed` bytes are free. `advice` completes "To shrink it, ..."."""
    if not has_room(needed, device):
        raise MemoryError(
            f"{what} needs {_size(needed)}, and '{device}' has {_size(_free(device))} free. To shrink it, {advice}"
        )


def has_room(needed: int, device: torch.device) -> bool:
    return needed <= UNCHECKED_BYTES or needed <= _free(device)


def _free(device: torch.device) -> int:
    return _free_on_gpu(device) if device.type == "cuda" else _free_on_host()


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 1e9:,.2f} GB)" if count < 2**100 else "more than 2**100 bytes"


def _free_on_gpu(device: torch.device) -> int:
    """Blocks that torch has cached count as free, since it gives them back before it fails."""
    free, total = torch.cuda.mem_get_info(device)
    if _holds_file_cache(device):
        import psutil

        host = psutil.virtual_memory()
        free += max(0, host.available - host.free)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", None)  # torch 2.4 has none
    allowed = int(total * share(device)) if share else total
    return max(0, min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device))


def _holds_file_cache(device: torch.device) -> bool:
    """Whether Linux may cache files in a GPU's memory. The driver counts that as used, yet it is given up on demand.

    An integrated GPU (DGX Spark, Jetson) has the host's memory, and an Arm host may adopt its GPU's (GH200).
    """
    integrated = torch.cuda.get_device_properties(device).is_integrated
    return sys.platform == "linux" and bool(integrated or platform.machine() == "aarch64")


def _free_on_host() -> int:
    """Swap does not count: random reads from it would crawl."""
    return max(0, min([_available(), *_free_in_cgroups()]))


def _available() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def _free_in_cgroups() -> Iterator[int]:
    """The room under each memory limit, from this process's cgroup up to the root. psutil does not see these."""
    for membership in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, name = membership.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        own = PurePosixPath(name.lstrip("/"))
        # A container may see its host's name for the cgroup, which is itself mounted as the root.
        for folder in (CGROUPS / controller / level for level in (own, *own.parents)):
            try:
                limit, usage, stat = ((folder / file).read_text() for file in (limit_file, usage_file, "memory.stat"))
            except OSError:  # not mounted here, or with no memory controller
                continue
            if limit.strip() != "max":
                counts = dict(line.split() for line in stat.splitlines())
                reclaimable = sum(int(counts.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
                yield int(limit) - int(usage) + reclaimable


def ways_to_shrink(layout: Layout, needed: int, device: torch.device, repeats_observations: bool) -> str:
    """The options that apply to this buffer."""
    ways = [f"lower capacity (a row takes {needed // layout.slots:,} bytes)"]
    if (frames := layout.frames) is None and repeats_observations:
        ways.append("store each observation once with frames=Frames(...)")
    if frames and not frames.grows and 10 * frames.length > 11 * layout.rows + 20 * frames.stack + 10:
        ways.append("lower Frames(spare=...)")
    roles = (*layout.sums, layout.discount, layout.terminated, layout.truncated)
    stored = {column.stored for index, column in enumerate(layout.columns) if index not in roles}
    if any(dtype.itemsize > 1 and not dtype.is_complex for dtype in stored):
        ways.append("narrow a field with Field(store=...)")
    if any(dtype.itemsize > 1 and dtype.is_floating_point for dtype in stored):
        ways.append("keep floats in one byte with Field(quantize=...)")
    if device.type == "cuda":
        ways.append("keep large fields in host memory with offload=[...]")
        ways.append("keep it on device='cpu' and read it with batches(..., device='cuda')")
    return "; or ".join(ways)
