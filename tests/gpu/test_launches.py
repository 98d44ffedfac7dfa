"""What the GPU really runs for a call, as the profiler sees it."""

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpureplay import Frames, Prioritized
from tests.gpu.helpers import ENVS, STACK, needs_a_gpu, step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch.profiler")

REPEATS = 4


def launches(target, call):
    """The names of all that runs on the GPU, copies included, in `REPEATS` warm calls."""
    call()
    call()
    device = torch.get_device_module(target.device)
    device.synchronize()
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (target.device == "cuda")
    with profile(activities=activities, acc_events=True) as trace:
        for _ in range(REPEATS):
            call()
        device.synchronize()
    return [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]


def is_torchs(name):
    return "at::" in name or name.startswith(("Memcpy", "Memset"))


@pytest.mark.parametrize(
    ("options", "extra_fields", "add_budget"),
    [({}, 0, 2), ({}, 12, 2), ({"frames": Frames(STACK)}, 0, 3), ({"priority": Prioritized()}, 0, 4)],
    ids=["plain", "many fields", "frames", "prioritized"],
)
def test_calls_keep_to_their_launch_budgets(target, options, extra_fields, add_budget):
    buffer = target.replay(ENVS * 2**16, num_envs=ENVS, **options)
    fields = step(0) | {f"extra{i}": torch.zeros(ENVS, i + 1) for i in range(extra_fields)}
    fields = {name: value.to(target.device) for name, value in fields.items()}
    buffer.add(fields)
    out, priorities = buffer.sample(1024), torch.ones(1024, device=target.device)
    calls = {
        "add": (add_budget, lambda: buffer.add(fields)),
        "sample": (2, lambda: buffer.sample(1024)),
        "sample out=": (2, lambda: buffer.sample(1024, out=out)),
        "sample n-step": (2, lambda: buffer.sample(1024, n_step=3, gamma=0.99)),
    }
    if "priority" in options:
        calls["update_priorities"] = (2, lambda: buffer.update_priorities(out.ids, priorities))
    seen = {name: launches(target, call) for name, (_, call) in calls.items()}

    needs_a_gpu(target)
    for name, (budget, _) in calls.items():
        assert 0 < len(seen[name]) <= budget * REPEATS, (name, seen[name])
        assert not any(map(is_torchs, seen[name])), (name, seen[name])


def test_torchs_own_kernels_are_recognised(target):
    needs_a_gpu(target)
    x, y = torch.ones(2, 64, device=target.device)
    names = launches(target, lambda: y.copy_(x + 1))
    assert len(names) == 2 * REPEATS
    assert all(map(is_torchs, names)), names
