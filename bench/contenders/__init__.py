"""Everyone who takes part. A contender's module, and so its library, is imported on first use."""

import importlib
from collections.abc import Iterable

from bench.contenders.base import Absent, Contender
from bench.data import chunks
from bench.workloads import (
    ADAPTER,
    CASTING,
    COMPILED,
    COPY,
    CUPY,
    DATASET,
    FLOOR,
    FRESH,
    GRAPH,
    GRID,
    HOST_RING,
    NUMPY,
    OURS,
    OUT,
    PINNED,
    PREFETCHED,
    RING,
    TAKE,
    UNFOLD,
    WINDOWS,
    Case,
    Group,
    Op,
    Setup,
    Workload,
)

LIBRARIES = {
    "SB3": "sb3.StableBaselines",
    "cpprb": "cpprb.Cpprb",
    "TorchRL": "torchrl.TorchRL",
    "Flashbax": "flashbax.Flashbax",
}
FLOORS = {COPY: "copy.Copy", FLOOR: "floor.Floor", PINNED: "copy.PinnedCopy"}  # They only move bytes.
CONTENDERS = {
    OURS: "ours.Ours",
    CUPY: "ours.OursOnCupy",
    ADAPTER: "hindsight_sb3.Adapter",
    **LIBRARIES,
    RING: "pixels.Plain",
    GRID: "pixels.GridSample",
    UNFOLD: "pixels.Unfold",
    COMPILED: "pixels.Compiled",
    HOST_RING: "numpy_ring.NumpyRing",
    PREFETCHED: "prefetch.Prefetched",
    DATASET: "action_chunks.Collated",
    CASTING: "action_chunks.CollatedFloats",
    WINDOWS: "action_chunks.Windows",
    NUMPY: "goals.InNumpy",
    TAKE: "goals.Taking",
    **FLOORS,
}
WITH_GOALS = CONTENDERS | {
    OURS: "hindsight.Relabelling",
    CUPY: "hindsight.RelabellingOnCupy",
    "SB3": "hindsight_sb3.StableBaselines",
    RING: "hindsight.Plain",
}
WITH_GOAL_SETS = CONTENDERS | {OURS: "goals.TwoSets", CUPY: "goals.TwoSetsOnCupy"}
WITH_CHUNKS = CONTENDERS | {
    OURS: "action_chunks.Chunking",
    CUPY: "action_chunks.ChunkingOnCupy",
    "TorchRL": "action_chunks_torchrl.Slices",
    RING: "action_chunks.Plain",
}
USUAL_PEERS = (*LIBRARIES, RING, COPY, FLOOR)


def entrants(group: Group, names: Iterable[str]) -> list[str]:
    invited = (OURS, RING) if group.growth else (OURS, CUPY, *(group.peers or USUAL_PEERS))
    return [name for name in names if name in invited]


def variants(name: str, case: Case, setup: Setup) -> list[str]:
    """The ways in which a contender is timed on a case."""
    if name == FLOOR:
        return [FRESH] if case.has_floor and not setup.gpu_plan else []
    if name == COPY and not setup.gpu_plan and case.op is not Op.ADD:  # There the floor stands in for it.
        return []
    if (name == WINDOWS and case.images) or (name == CASTING and not case.images):
        return []
    if name in FLOORS:
        return [FRESH] if case.op in (Op.ADD, Op.SAMPLE) else []
    if name == CUPY:
        return variants(OURS, case, setup) if setup.gpu_plan else []
    if case.op is Op.TRAIN:
        return [FRESH, GRAPH] if setup.gpu_plan else [FRESH]
    found = [FRESH]
    if name == OURS and case.op is not Op.ADD:
        found.append(OUT)
    if name == RING and case.images and not setup.gpu_plan:  # A CPU pays for each new output's pages.
        found.append(OUT)
    reads_host = case.workload.host_inputs and case.op not in (Op.SAMPLE, Op.SAMPLE_UPDATE)
    if name in (OURS, RING, GRID, UNFOLD, COMPILED, WINDOWS) and setup.gpu_plan and not reads_host:
        found.append(GRAPH)
    return found


def build(name: str, workload: Workload, setup: Setup) -> Contender:
    """The named contender with a full buffer. Raises `Absent` if it cannot take part."""
    classes = WITH_GOALS if workload.goal else WITH_CHUNKS if workload.chunk else CONTENDERS
    classes = WITH_GOAL_SETS if workload.goal_sets else classes
    module, _, cls = classes[name].partition(".")
    try:
        contender: Contender = getattr(importlib.import_module(f"{__name__}.{module}"), cls)(workload, setup)
    except ModuleNotFoundError as error:
        if name == OURS:
            raise
        raise Absent(f"not installed (no module named {error.name})") from error
    contender.fill(chunks(workload, setup.device))
    return contender
