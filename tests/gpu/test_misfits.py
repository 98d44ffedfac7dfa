"""Values that a field cannot hold are found without a wait, also in a graph, and raised by the next call that waits."""

import copy
import pickle

import pytest
import torch

from gpureplay import BufferFault, Field, ReplayBuffer
from tests.behaviour.helpers import filled, transitions
from tests.gpu.helpers import launches, no_waits


def floats(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


@pytest.mark.tour
def test_a_graph_finds_each_kind_and_names_only_its_field(target):
    fields = {"half": Field(store=torch.float16), "level": Field(quantize=(0, 1))}
    buffer, mask = target.replay(64, num_envs=2, fields=fields), floats(1, 0).bool()
    step = {"terminated": floats(1, torch.nan), "half": floats(1, 1e6), "level": floats(1, torch.nan)}
    step |= {"obs": floats(0, 0), "next_obs": None}
    buffer.add(step, mask=mask)
    with no_waits():
        buffer.add(step, mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.add(step, mask=mask)
    spoilers = [("terminated", torch.nan, "terminated"), ("half", 1e6, "half"), ("level", torch.nan, "level")]
    for name, value, blamed in [*spoilers, ("terminated", 0, "next_obs")]:
        graph.replay()
        buffer.check()
        step[name][0] = value
        graph.replay()
        with pytest.raises(BufferFault, match=f"\\(field '{blamed}' got [^;]*$"):
            len(buffer)
        step[name][0] = 1


def test_float_flags_take_no_launch_of_their_own(target):
    buffer, step = target.replay(64, num_envs=2), {"terminated": floats(0, 1), "truncated": floats(0, 1)}
    assert launches(lambda: buffer.add(step)) == ["add"]


def test_rows_that_are_no_stream_under_a_graph_are_raised_once(target):
    buffer = filled(target.replay(16), transitions([0, 1]))
    batch = buffer.sample(2, n_step=2, gamma=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.sample(2, n_step=2, gamma=1, out=batch)
    buffer.extend(transitions([10, 20, 30]))
    graph.replay()
    with pytest.raises(BufferFault, match="no stream"):
        len(buffer)
    assert len(buffer) == 5


@pytest.fixture
def faulty(target):
    return filled(target.replay(8, fields={"x": Field(store=torch.float16)}), {"x": floats(1, 1e6)})


WAITING = {
    "len": len,
    "added": lambda buffer: buffer.added,
    "ids": lambda buffer: buffer.ids(),
    "sample": lambda buffer: buffer.sample(1),
    "epochs": lambda buffer: buffer.epochs(1),
    "episodes": lambda buffer: buffer.episodes(),
    "extend_episodes": lambda buffer: buffer.extend_episodes([{"x": [1.0]}]),
    "as a source": lambda buffer: ReplayBuffer(8, device="cpu").extend_episodes(buffer),
    "check": lambda buffer: buffer.check(),
}


@pytest.mark.parametrize("call", WAITING)
def test_the_next_call_that_waits_raises_once_and_can_be_repeated(faulty, call):
    assert "len=2" in repr(faulty)
    with pytest.raises(BufferFault, match="'x'"):
        WAITING[call](faulty)
    assert len(faulty) == 2
    WAITING[call](faulty)
    faulty.check()


def test_save_writes_the_checkpoint_before_it_raises(faulty, tmp_path):
    with pytest.raises(BufferFault, match=r"'x'.*saved all the same"):
        faulty.save(tmp_path / "first")
    faulty.save(tmp_path / "second")
    told, spared = (ReplayBuffer.load(tmp_path / name, "cpu") for name in ("first", "second"))
    with pytest.raises(BufferFault, match="cannot hold"):
        len(told)
    assert len(told) == len(spared) == 2


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_made_and_the_fault_stays_due_in_both(faulty, copied):
    with pytest.warns(RuntimeWarning, match="'x'"):
        twin = copied(faulty)
    for buffer in (faulty, twin):
        with pytest.raises(BufferFault, match="cannot hold"):
            len(buffer)
        assert len(buffer) == 2
