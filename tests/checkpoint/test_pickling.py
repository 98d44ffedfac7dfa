"""Pickles stream their rows, hold one moment, and are checked as they arrive."""

import copy
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpureplay import CheckpointError, ReplayBuffer
from gpureplay._saving import pickling
from tests.behaviour.helpers import everything, filled, numbered
from tests.behaviour.test_saving import assert_same_state
from tests.checkpoint.helpers import ON_TARGET, PLACE, counting, replay_example, sequence_example
from tests.concurrency import python, run_together


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pickling, "PIECE_BYTES", 64)


def through_torch(buffer, **options):
    torch.save(buffer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


ROUTES = {
    **{f"protocol {n}": lambda buffer, n=n: pickle.loads(pickle.dumps(buffer, n)) for n in range(2, 6)},
    "python": lambda buffer: pickle._loads(pickle._dumps(buffer, 5)),
    "out of band": lambda buffer: pickle.loads(pickle.dumps(buffer, 5, buffer_callback=pytest.fail)),
    "torch": lambda buffer: through_torch(buffer, weights_only=False),
    "copy": copy.copy,
}
EXAMPLES = {
    "replay": replay_example,
    "sequence": sequence_example,
    "unwritten": lambda: ReplayBuffer(3, **ON_TARGET),
    "no rows": lambda: filled(ReplayBuffer(3, **ON_TARGET), numbered(0)),
    "no bytes": lambda: filled(ReplayBuffer(3, **ON_TARGET), numbered(2, 0)),
}


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_same_state(route, example):
    buffer = EXAMPLES[example]()
    buffer.notes = {"owner": buffer}
    twin = ROUTES[route](buffer)
    assert_same_state(twin, buffer)
    assert twin.notes["owner"] is (buffer if route == "copy" else twin)


def test_a_pickle_in_pieces_that_an_earlier_version_wrote():
    buffer = pickle.loads((Path(__file__).parents[1] / "fixtures" / "pieces-format-1.pickle").read_bytes())
    buffer.add({"obs": [3, 4], "next_obs": [4, 5]})
    assert everything(buffer)["obs"].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert buffer.priorities(buffer.ids()).tolist() == [1, 2, 3, 3]


class Portable(ReplayBuffer):
    def __getstate__(self):
        return {"inner": super().__getstate__() | {"device": "cuda:99"}}

    def __setstate__(self, state):
        super().__setstate__(state["inner"])


def test_a_subclass_may_wrap_the_state_and_change_its_place():
    buffer = filled(Portable(3, **ON_TARGET), numbered(3))
    twin = pickle.loads(pickle.dumps(buffer))
    assert type(twin) is Portable and everything(twin)["x"].tolist() == [0, 1, 2]


class Meddling(io.BytesIO):
    """A file that calls `meddle` whenever it is written."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle = meddle

    def write(self, data):
        self.meddle()
        return super().write(data)


def wide(value, buffer=None):
    """Its pickle takes several writes."""
    return filled(buffer or ReplayBuffer(8, **ON_TARGET), {"x": np.full((8, 10_000), value)})


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.add({"x": np.full(10_000, 2)}),
        lambda buffer: wide(2, buffer),
        lambda buffer: buffer.update([7], {"x": np.full((1, 10_000), 2)}),
        lambda buffer: buffer.load_state_dict(wide(2).state_dict()),
    ],
    ids=["add", "extend", "update", "load_state_dict"],
)
def test_other_threads_write_meanwhile_and_the_pickle_holds_its_first_moment(change):
    buffer = wide(1)
    pickle.dump(buffer, file := Meddling(lambda: run_together(lambda: change(buffer))), 5)
    assert_same_state(pickle.loads(file.getvalue()), wide(1))
    assert everything(buffer)["x"].max() == 2


def test_a_write_meanwhile_goes_on_even_if_the_copy_for_the_pickle_does_not_fit(monkeypatch):
    buffer = wide(1)
    monkeypatch.setattr("gpureplay._memory.UNCHECKED_BYTES", 0)
    monkeypatch.setattr("gpureplay._memory._free_on_host", lambda: 5000)
    with pytest.raises(MemoryError, match=r"written while it was pickled.*save"):
        pickle.dump(buffer, Meddling(lambda: wide(2, buffer)), 5)
    monkeypatch.undo()
    assert everything(buffer)["x"].min() == 2


def test_a_pickle_that_is_cut_short_keeps_no_lock_and_a_finished_one_costs_writes_nothing():
    def interrupt():
        raise KeyboardInterrupt

    buffer = wide(1)
    pickle.dumps(buffer)
    assert not buffer._store.snapshots
    with pytest.raises(KeyboardInterrupt) as kept:
        pickle._dump(buffer, Meddling(interrupt), 5)
    run_together(lambda: wide(2, buffer))
    assert kept.traceback and everything(buffer)["x"].min() == 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda calls: calls[:-1], "missing"),
        (lambda calls: [*calls, calls[-1]], "out of order"),
        (lambda calls: [calls[0], *calls[2:]], "out of order"),
        (lambda calls: [(*calls[0][:3], calls[0][3][1:]), *calls[1:]], "wrong size"),
        (lambda calls: [(*calls[0][:3], b"\xff" * len(calls[0][3])), *calls[1:]], "out of range"),
        (lambda calls: [calls[0], (*calls[1][:3], b"\xff" * len(calls[1][3])), *calls[2:]], "out of range"),
    ],
)
def test_damaged_pieces_are_refused(spoil, cause):
    make, arguments, (pieces,) = counting(30).__getstate__()["state"].__reduce_ex__(5)
    calls = [(*call[1:4], bytes(call[4])) for call in (piece.__reduce__()[1] for piece in pieces)]
    with pytest.raises(CheckpointError, match=f"cannot unpickle.*{cause}"):
        arrival = make(*arguments)
        for *place, data in spoil(calls):
            pickling.receive(arrival, *place, bytearray(data))
        arrival.__setstate__(())


PEAKS = """
import pickle, sys
from pathlib import Path
import numpy as np
from gpureplay import ReplayBuffer

def growth(job):
    def kilobytes(name):
        return int(Path("/proc/self/status").read_text().partition(name + ":")[2].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    result = job()
    print(1024 * (kilobytes("VmHWM") - before) / (ROWS * 1000))
    return result

ROWS, buffer = 100_000, ReplayBuffer(100_000, device="cpu")
for t in range(100):
    buffer.extend({"x": np.full((1000, 124), t), "y": np.full(1000, t)})
with open(sys.argv[1], "wb") as file:
    growth(lambda: pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL))  # as Stable-Baselines3 does
with open(sys.argv[1], "rb") as file:
    twin = growth(lambda: pickle.load(file))
assert twin.get([0, ROWS - 1])["x"][:, -1].tolist() == [0, 99]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.needs("cpu")
def test_neither_side_holds_a_second_copy_of_the_rows(path):
    saving, loading = map(float, python("-c", PEAKS, path).split())
    assert saving < 0.2 and 0.9 < loading < 1.2


@pytest.mark.parametrize("example", [replay_example, sequence_example])
def test_load_called_on_a_buffer_is_refused(path, example):
    saved, buffer = example(), example()
    saved.save(path)
    buffer.clear()
    kind = type(buffer)
    with pytest.raises(TypeError, match=rf"buffer = {kind.__name__}\.load\(path\)"):
        buffer.load(path, **PLACE)
    assert len(buffer) == 0
    buffer.load_state_dict(kind.load(path).state_dict())
    assert_same_state(buffer, saved)
