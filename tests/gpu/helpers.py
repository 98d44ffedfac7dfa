"""A small training loop on each kind of buffer, and ways to see what a call asks of the GPU."""

import contextlib
import warnings

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpureplay import Frames, Prioritized
from tests import simulator

ENVS, STACK, WINDOW, BATCH, CAPACITY = 3, 3, 4, 32, 60
KINDS = ["plain", "prioritized", "frames", "windows"]

every_kind = pytest.mark.parametrize("kind", KINDS)


def keep_busy():
    """Queues half a second of work on the current stream. On the simulator it lasts until the host waits."""
    torch.cuda._sleep(10**9)


def new_stream(device=None):
    return torch.cuda.stream(torch.cuda.Stream(device))


@contextlib.contextmanager
def no_waits():
    """Torch raises at the waits that it knows of. Any other lets the GPU finish the work that is queued here."""
    keep_busy()
    finished = torch.cuda.current_stream().record_event()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not finished.query(), "a call waited for the GPU"


def launches(call):
    """The names of all that a warm call runs on the GPU, with "torch" for each of torch's kernels, and "copy"."""
    call()
    if simulator.is_running():
        with simulator.launches() as seen:
            call()
        return [{"kernel": each.name, "operator": "torch", "copy": "copy"}[each.kind] for each in seen]
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="torch.profiler")
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as trace:
            call()
            torch.cuda.synchronize()
        names = [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
    return ["copy" if name.startswith("Mem") else "torch" if "at::" in name else name for name in names]


def replayed(replay):
    """As `launches`, without the kernels by which some releases of torch set their generator before every replay."""
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
    return launches(replay)[len(launches(graph.replay)) - 1 :]


def stacks(ids):
    """The observation of each row: frames of 5 bytes, moving on by one a step."""
    frames = ids[..., None] + ENVS * torch.arange(STACK, device=ids.device)
    return ((frames[..., None] + torch.arange(5, device=ids.device)) % 251).to(torch.uint8)


def rows(ids):
    """The rows with these ids. Episodes last 9 steps, and end at a different time in each env."""
    t, env = ids // ENVS, ids % ENVS
    ended = (t + env) % 9 == 8
    return {
        "obs": stacks(ids),
        "next_obs": stacks(ids + ENVS),
        "action": ids.clone(),
        "reward": (ids % 7).float(),
        "terminated": ended & (env != 1),
        "truncated": ended & (env == 1),
    }


def step(t):
    return rows(t * ENVS + torch.arange(ENVS))


class Loop:
    """`turn` adds, samples and updates. Its inputs stay at their addresses, as a graph needs.

    Frames come with priorities and 3-step returns.
    """

    def __init__(self, target, kind, **options):
        options |= {"num_envs": ENVS, "priority": None if kind == "plain" else Prioritized()}
        self.kind, self.read = kind, {}
        if kind == "windows":
            self.buffer = target.sequences(CAPACITY, WINDOW, boundary="inside", **options)
        elif kind == "frames":
            self.buffer = target.replay(CAPACITY, frames=Frames(STACK, spare=1.0), **options)
            self.read = {"n_step": 3, "gamma": 0.5}
        else:
            self.buffer = target.replay(CAPACITY, **options)
        self.inputs = {name: value.to(self.buffer.device) for name, value in step(0).items()}
        self.t = 0
        for _ in range(WINDOW):
            self.advance()
            self.buffer.add(self.inputs)
        for _ in range(2):  # warm: compiled, and past the first draw
            self.advance()
            self.turn()

    def advance(self):
        for name, value in step(self.t).items():
            self.inputs[name].copy_(value)
        self.t += 1

    def turn(self, out=None):
        self.buffer.add(self.inputs)
        batch = self.buffer.sample(BATCH, out=out, **self.read)
        if self.kind != "plain":
            self.buffer.update_priorities(batch.ids, (batch.ids % 5 + 1).float())
        return batch

    def assert_right(self, batch):
        """The batch holds live rows, as they were written."""
        ids = batch.ids.cpu()
        assert batch.mask.all()
        assert self.t * ENVS - CAPACITY <= ids.min() <= ids.max() < self.t * ENVS
        expected = rows(ids[:, None] + ENVS * torch.arange(WINDOW) if self.kind == "windows" else ids)
        if self.kind == "frames":
            t, env = ids // ENVS, ids % ENVS
            covered = torch.minimum(9 - (t + env) % 9, self.t - t).clamp(max=3)
            last = rows(ids + ENVS * (covered - 1))
            expected |= {name: last[name] for name in ("next_obs", "terminated", "truncated")}
            expected["reward"] = sum(0.5**i * ((ids + ENVS * i) % 7) * (i < covered) for i in range(3))
            torch.testing.assert_close(batch.discounts.cpu(), 0.5**covered * ~last["terminated"])
        torch.testing.assert_close({name: value.cpu() for name, value in batch.items()}, expected)
