"""What is measured, and against which targets."""

from dataclasses import dataclass, replace
from enum import Enum

import torch

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
SHIFT, SCALE, OFFSET = 4, 1 / 255, -0.5  # These make an image ready for the network.

FRESH, OUT, GRAPH = "fresh", "out=", "graph"  # A call makes new tensors, refills a batch, or replays a graph.
OURS, RING, COPY = "gpureplay", "plain torch", "plain copy"
CUPY = f"{OURS} on CuPy"  # It is timed beside ours where that is Triton.
ADAPTED = "adapter"  # This goes through the stand-in for SB3's buffer.
ADAPTER = f"{OURS} {ADAPTED}"
RING_GRAPH = f"{RING} {GRAPH}"
LIBRARY = "fastest library"
FLOOR = "floor"  # On a CPU, this is a bare loop that moves the bytes of a batch.
HOST_RING = "NumPy ring"  # It needs no library, so it stands in for SB3's buffer where that is missing.
GRID, UNFOLD, COMPILED = "grid_sample", "pad and unfold", "torch.compile"
PREFETCHED, PINNED = "CPU buffer", "pinned copy"  # These are the peers for rows in host memory.
NUMPY, TAKE = "NumPy", "np.take"  # These are the peers for sets of goals.
DATASET, CASTING, WINDOWS = "Dataset", "Dataset of floats", "windows"  # These are peers for action chunks.

MAX_OVER_RELEASE = 1.1  # A call may take this many times as long as in the last release, unless its case says more.


class Op(str, Enum):
    ADD = "add"
    SAMPLE = "sample"
    SAMPLE_UPDATE = "sample + update"
    ADD_SAMPLE = "add + sample"
    CYCLE = "add + sample + update"
    TRAIN = "SAC step"

    __str__ = str.__str__


@dataclass(frozen=True)
class Setup:
    """Where, how long and beside whom a workload is measured."""

    device: torch.device
    backend: str | None = None
    tiny: bool = False
    rehearse_gpu: bool = False
    rounds: int = 3
    peers: tuple[str, ...] = ()

    @property
    def gpu_plan(self) -> bool:
        """Whether the GPU's cases, variants and targets apply."""
        return self.rehearse_gpu or self.device.type == "cuda"

    def round_seconds(self, usual: float) -> float:
        return 0.001 if self.tiny else usual

    def wait(self) -> None:
        """Returns when the device has done all queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()


@dataclass(frozen=True)
class Workload:
    """A full buffer of random transitions."""

    rows: int
    obs: tuple[int, ...] = (17,)
    action: int = 6
    envs: int = 1
    episode: int = 500
    stack: int = 0  # If set, `obs` is a uint8 frame and the action is one integer.
    window: int = 0  # If set, samples are windows and there is no next_obs.
    goal: int = 0  # If set, `obs` ends in an achieved and a desired goal of this size, and samples are relabelled.
    goal_sets: bool = False  # If set, a sample also has two later observations of each row's episode, as goals.
    chunk: int = 0  # If set, a sample is two observations and this many actions, and there is no next_obs.
    camera: bool = False  # If set, `obs` is a uint8 image.
    n_step: int = 1
    prioritized: bool = False
    host_inputs: bool = False  # Inputs are NumPy arrays, even on a GPU.
    offload: bool = False  # Both obs and next_obs are in host memory.

    @property
    def steps(self) -> int:
        return self.rows // self.envs

    @property
    def has_next_obs(self) -> bool:
        return not (self.window or self.chunk)

    def tiny(self) -> "Workload":
        envs = min(self.envs, 4)
        return replace(self, rows=max(self.rows // envs // 1000, 400) * envs, envs=envs, episode=80)


@dataclass(frozen=True)
class Target:
    """Our `variant` should be `speedup` times as fast as `against`."""

    variant: str
    speedup: float
    against: str = LIBRARY


@dataclass(frozen=True)
class Case:
    workload: Workload
    op: Op
    batch: int = 0
    cpu: tuple[Target, ...] = ()
    gpu: tuple[Target, ...] = ()
    gpu_limit: tuple[str, float] | None = None  # This variant should take at most so many microseconds on an H100.
    over_release: float = MAX_OVER_RELEASE
    gpu_only: bool = False
    images: torch.dtype | None = None  # If set, observations are scaled and cast to it, and stacks are shifted.

    @property
    def name(self) -> str:
        name = f"{self.op} {self.batch or self.workload.envs}"
        return f"{name} as {dtype_name(self.images)}" if self.images else name

    @property
    def has_floor(self) -> bool:
        """Whether a CPU's time should be that of moving the batch's bytes."""
        return self.op is Op.SAMPLE and bool(self.images or not (self.workload.goal or self.workload.chunk))


@dataclass(frozen=True)
class Group:
    """Cases whose buffers are alive together, and whose calls take turns."""

    cases: tuple[Case, ...]
    growth: bool = False  # One call is timed at several capacities. The libraries sit out, to fit in memory.
    peers: tuple[str, ...] = ()  # These replace the usual peers.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _near_the_floor(kernel_share: float, against: str = LIBRARY) -> tuple[Target, ...]:
    """The kernel should be within 15% of the floor. Profiles give its share of a call, and the rest is Python."""
    return Target(FRESH, 1, against), Target(OUT, round(kernel_share / 1.15, 2), FLOOR)


def _growth(workload: Workload, op: Op) -> Group:
    sizes = (10**5, 10**6, 10**7, 10**8)
    return Group(tuple(Case(replace(workload, rows=n), op, 256, gpu_only=n > 10**7) for n in sizes), True)


CONTROL = Workload(1_000_000, host_inputs=True)
PARALLEL = Workload(2**21, obs=(64,), action=16, envs=4096)
PRIORITIZED = Workload(2**20, prioritized=True)
ATARI = Workload(100_000, obs=(84, 84), stack=4)
RAINBOW = replace(ATARI, rows=1_000_000, prioritized=True, n_step=3)
SEQUENCES = Workload(1_000_000, obs=(64,), envs=16, window=64)
BULK = Workload(2**20, obs=(256,), action=16, envs=2**16)  # A call moves 139 MB.
PIXELS = Workload(50_000, obs=(3, 84, 84), stack=3)
OFFLOAD = replace(ATARI, offload=True)
HINDSIGHT = Workload(1_000_000, obs=(16,), action=4, episode=50, goal=3)  # It has FetchReach's sizes.
GOALS = Workload(1_000_000, obs=(29,), action=8, episode=1000, goal_sets=True)  # It has OGBench's AntMaze's sizes.
ALOHA = Workload(1_000_000, obs=(14,), action=14, episode=400, chunk=50)
PUSH_T = Workload(25_000, obs=(96, 96, 3), action=2, episode=125, chunk=16, camera=True)

_FUSED = (Target(FRESH, 4, RING), Target(GRAPH, 2, RING_GRAPH), Target(FRESH, 10, "TorchRL"))
_PIXELS_ON_GPU = (
    *(Target(FRESH, 5, RING), Target(FRESH, 1.5, COMPILED), Target(OUT, 0.7, COPY)),
    *(Target(GRAPH, 5, RING_GRAPH), Target(GRAPH, 1.5, f"{COMPILED} {GRAPH}"), Target(GRAPH, 0.7, COPY)),
)
_OFFLOADED = (Target(FRESH, 1, PREFETCHED), Target(OUT, 0.7, PINNED))
_OVER_PLAIN_TORCH = (Target(FRESH, 4, RING), Target(OUT, 7, RING))
_RELABELLED = (Target(FRESH, 15, "SB3"), Target(FRESH, 2, RING), Target(ADAPTED, 10, "SB3"))
_REPLAYED = tuple(Target(GRAPH, 1, f"{peer} {GRAPH}") for peer in ("SB3", HOST_RING))
MAX_GPU_GROWTH = 2
MAX_CUPY_OVER_TRITON = 1.2
MAX_FRAMES_A_ROW = 1.05
MAX_WARM_START_S = 1.5

GROUPS = {
    "control": Group(
        (
            Case(
                CONTROL, Op.ADD, cpu=(Target(FRESH, 1), Target(FRESH, 1, RING)), gpu_limit=(FRESH, 15), over_release=1.3
            ),
            Case(CONTROL, Op.SAMPLE, 256, cpu=_near_the_floor(0.5), gpu=_OVER_PLAIN_TORCH),
        )
    ),
    "parallel": Group(
        (Case(PARALLEL, Op.ADD, cpu=(Target(FRESH, 1),)), Case(PARALLEL, Op.SAMPLE, 8192, cpu=_near_the_floor(0.88)))
    ),
    "prioritized": Group(
        (
            Case(PRIORITIZED, Op.SAMPLE_UPDATE, 256, cpu=(Target(FRESH, 5), Target(OUT, 8)), gpu=_FUSED),
            Case(PRIORITIZED, Op.CYCLE, 256, gpu_limit=(GRAPH, 15), gpu_only=True),
        )
    ),
    "atari": Group(tuple(Case(ATARI, Op.SAMPLE, n, cpu=_near_the_floor(share)) for n, share in ((32, 0.9), (256, 1)))),
    "sequences": Group((Case(SEQUENCES, Op.SAMPLE, 64, cpu=_near_the_floor(0.8)),)),
    "rainbow": Group(tuple(Case(RAINBOW, Op.SAMPLE_UPDATE, n, gpu=_FUSED, gpu_only=True) for n in (32, 256))),
    "bulk": Group(
        (
            Case(BULK, Op.ADD, gpu=(Target(FRESH, 0.8, COPY),), gpu_only=True),
            Case(BULK, Op.SAMPLE, 2**16, gpu=(Target(OUT, 0.8, COPY),), gpu_only=True),
        )
    ),
    "pixels": Group(
        tuple(
            Case(PIXELS, Op.SAMPLE, 256, _near_the_floor(1, RING), _PIXELS_ON_GPU, images=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ),
        peers=(RING, GRID, UNFOLD, COMPILED, COPY, FLOOR),
    ),
    "offload": Group(
        tuple(Case(OFFLOAD, Op.SAMPLE, 256, (), _OFFLOADED, gpu_only=True, images=d) for d in (None, torch.float32)),
        peers=(PREFETCHED, PINNED),
    ),
    "hindsight": Group(
        (Case(HINDSIGHT, Op.SAMPLE, 256, cpu=_RELABELLED),),
        peers=(ADAPTER, "SB3", RING),
    ),
    "goals": Group((Case(GOALS, Op.SAMPLE, 256, cpu=(Target(FRESH, 1.5, NUMPY),)),), peers=(NUMPY, TAKE)),
    "chunks": Group(
        (
            Case(ALOHA, Op.SAMPLE, 256, cpu=(Target(FRESH, 0.77, WINDOWS),)),  # That is 1.3 times their time.
            Case(PUSH_T, Op.SAMPLE, 64, cpu=(Target(FRESH, 5, CASTING),), images=torch.float32),
        ),
        peers=(WINDOWS, DATASET, CASTING, "TorchRL", RING, FLOOR),
    ),
    "batches": Group(tuple(Case(CONTROL, Op.SAMPLE, n) for n in (32, 256, 2048, 32768))),
    "sac": Group((Case(CONTROL, Op.TRAIN, 256, gpu=_REPLAYED),), peers=("SB3", HOST_RING)),
    "growth-control": _growth(CONTROL, Op.SAMPLE),
    "growth-prioritized": _growth(PRIORITIZED, Op.SAMPLE_UPDATE),
    "growth-sequences": _growth(Workload(0, envs=16, window=4), Op.ADD_SAMPLE),
}


def cases_of(group: Group, setup: Setup) -> list[Case]:
    cases = [case for case in group.cases if setup.gpu_plan or not case.gpu_only]
    if setup.tiny:
        return [replace(case, workload=case.workload.tiny(), batch=min(case.batch, 64)) for case in cases]
    return cases
