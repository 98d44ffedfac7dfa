"""Writes to a buffer on a GPU do not wait for it, wherever their data is."""

import pickle

import pytest
import torch
from torchrl.data import LazyTensorStorage, PrioritizedSampler, PrioritizedSliceSampler, SliceSampler

from gpureplay import Keys
from gpureplay.torchrl import ReplayBuffer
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


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: PrioritizedSampler(64, 1, 1),
        lambda: SliceSampler(slice_len=2),
        lambda: PrioritizedSliceSampler(64, 1, 1, slice_len=2),
    ],
    ids=["priorities", "slices", "prioritized slices"],
)
def test_a_training_step_with_a_storage_does_not_wait(target, sampler, device):
    storage = LazyTensorStorage(64, ndim=2, device="cuda")
    buffer = ReplayBuffer(storage=storage, sampler=sampler(), batch_size=8, backend=target.backend)
    data = torch.cat([stream(range(9)), stream(range(10, 19))]).to(device)
    buffer.extend(data[:, :3])
    buffer.sample()
    with no_waits():
        buffer.extend(data[:, 3:8])
        buffer.add(data[:, 8])
        sample = buffer.sample()
        buffer.update_tensordict_priority(sample.set("td_error", sample["observation"]))
        assert (len(buffer), buffer.storage.shape) == (18, (9, 2))
    time, env = sample["index"].unbind(-1)
    assert sample.device.type == "cuda" and sample["observation"][:, 0].equal(time + 10.0 * env)


def test_a_sample_of_slices_can_be_captured_and_a_write_to_a_storage_cannot(drop_in):
    buffer = drop_in(storage=LazyTensorStorage(4), sampler=SliceSampler(slice_len=4), batch_size=4)
    data, graph = stream(range(7))[0].to("cuda"), torch.cuda.CUDAGraph()
    buffer.extend(data[:4])
    buffer.sample()
    with torch.cuda.graph(graph):
        sample = buffer.sample()
        with pytest.raises(RuntimeError, match="cannot be captured"):
            buffer.extend(data)
    buffer.extend(data[4:])
    graph.replay()
    assert (sample["observation"][:, 0].tolist(), sample["index"][:, 0].tolist()) == ([3, 4, 5, 6], [3, 0, 1, 2])


def test_a_storage_on_the_host_pins_its_samples_if_asked():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), pin_memory=True)
    buffer.extend(stream(range(3))[0].to("cuda"))
    assert buffer.sample(2)["next", "reward"].is_pinned()
