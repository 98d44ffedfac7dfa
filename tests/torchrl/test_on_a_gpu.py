"""Writes to a buffer on a GPU do not wait for it, wherever their data is."""

import pickle

import pytest
import torch

from gpureplay import Keys
from tests.gpu.helpers import no_waits
from tests.torchrl.streams import steps_of, stream

pytestmark = pytest.mark.needs("gpu")


@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
@pytest.mark.parametrize("keys", [Keys(), Keys(terminated=None, truncated=None)], ids=["flags", "no flags"])
def test_breaks_are_found_and_written_without_a_wait(make, keys, device):
    buffer = make(100, num_envs=1, n_step=3, gamma=1, keys=keys)
    data = stream(range(12), {"traj_ids": [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 4], "is_init": [[False]] * 12})
    first, *others = (part.clone().to(device) if device else part.clone() for part in data.split(4, 1))
    buffer.extend(first)
    with no_waits():
        for part in others:
            buffer.extend(part)
    assert steps_of(buffer) == [2, 1] * 4 + [3, 3, 2, 1]


def rollout(device, kept=None):
    """Two envs of three steps, with enough bytes that an upload from pageable memory would wait."""
    data = torch.cat([stream(range(3), {"pixels": torch.zeros(3, 20_000, dtype=torch.bfloat16)})] * 2)
    data["td_error"] = torch.ones(2, 3)
    data["collector", "mask"] = torch.ones(2, 3, dtype=torch.bool) if kept is None else torch.tensor(kept).bool()
    return data.to(device)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_data_on_the_host_gets_its_indices_there_without_a_wait(make, num_envs):
    buffer, written = make(8, num_envs=num_envs, alpha=0.5), [rollout("cpu", [[1, 0, 0], [1, 1, 0]]), rollout("cpu")]
    buffer.extend(rollout("cpu"))
    step = rollout("cpu")[:, 0] if num_envs else rollout("cpu")[0, 0]
    with no_waits():
        indices = [*map(buffer.extend, written), buffer.add(step)]
    for data, index in zip([*written, step], indices, strict=True):
        assert data["index"].is_cpu and data["index"].tolist() == index.tolist()
    assert written[0]["index"].lt(0).sum() == 3


def test_indices_on_the_host_stay_right_after_every_other_change(make):
    buffer = make(8, num_envs=2)
    buffer.extend(rollout("cpu"))
    state, on_gpu, graph = buffer.state_dict(), rollout("cuda", [[1, 0, 0], [1, 1, 0]]), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            buffer.extend(on_gpu)

    def refuse():
        with pytest.raises(ValueError, match="extra"):
            buffer.extend(rollout("cpu").set("extra", torch.zeros(2, 3)))

    others = [lambda: buffer.extend(on_gpu), buffer.empty, lambda: buffer.load_state_dict(state), refuse]
    for change in [*others, capture, graph.replay, graph.replay]:
        change()
        for each in (pickle.loads(pickle.dumps(buffer)), buffer):
            index = each.extend(data := rollout("cpu"))
            assert data["index"].tolist() == index.tolist()


def test_a_write_that_is_compared_with_the_one_before_refuses_to_be_captured(make):
    buffer, data = make(8, num_envs=1, n_step=2, gamma=1), stream(range(2)).to("cuda")
    buffer.extend(data)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        data["observation"].add_(1)  # Torch warns of an empty graph.
        with pytest.raises(RuntimeError, match="cannot be captured"):
            buffer.extend(data)
    assert len(buffer) == buffer.write_count == 2
