"""Copies of a buffer in other processes: their draws differ, and their writes are warned of."""

import copy
import multiprocessing
import os
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from gpureplay import Prioritized, ReplayBuffer, SequenceBuffer
from gpureplay._store import locks
from tests.behaviour.helpers import everything, filled, numbered
from tests.concurrency import PATIENCE, run_together

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*(fork|worker processes)"),
]
DRAWS = {
    "rows": lambda buffer: buffer.sample(8),
    "among": lambda buffer: buffer.sample(8, among=range(500)),
    "epochs": lambda buffer: next(buffer.epochs(8)),
    "prefetched": lambda buffer: next(buffer.batches(8)),
}


def thousand(kind="uniform"):
    if kind == "windows":
        return filled(SequenceBuffer(1000, 2, boundary="cross", device="cpu", seed=0), numbered(1000))
    priority = Prioritized() if kind == "prioritized" else None
    return filled(ReplayBuffer(1000, priority=priority, device="cpu", seed=0), numbered(1000))


class Draws(IterableDataset):
    def __init__(self, source, how="rows"):
        self.source, self.how = source, how

    def __iter__(self):
        buffer = ReplayBuffer.load(self.source, "cpu") if isinstance(self.source, os.PathLike) else self.source
        yield str(DRAWS[self.how](buffer).ids.tolist())


def two_epochs(dataset, seed, context="fork", **options):
    torch.manual_seed(seed)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=context, timeout=PATIENCE, **options)
    return [ids for _ in range(2) for ids in loader]


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("uniform", "rows"),
        ("prioritized", "rows"),
        ("windows", "among"),
        ("uniform", "prefetched"),
        ("uniform", "epochs"),
    ],
)
def test_a_loaders_workers_draw_apart_and_follow_torchs_seed(kind, how):
    buffer = thousand(kind)
    first, again, other = (two_epochs(Draws(buffer, how), seed) for seed in (0, 0, 1))
    assert first == again and len({*first, *other}) == 8
    assert buffer.sample(8).ids.tolist() == thousand(kind).sample(8).ids.tolist()


@pytest.mark.slow
def test_spawned_workers_draw_as_forked_ones_do():
    dataset = Draws(thousand())
    spawned = two_epochs(dataset, 0, "spawn", persistent_workers=True)
    assert len(set(spawned)) == 4 and spawned == two_epochs(dataset, 0, persistent_workers=True)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_each_load_one_checkpoint_draw_apart(tmp_path, persistent):
    thousand().save(tmp_path / "buffer")
    assert len(set(two_epochs(Draws(tmp_path / "buffer"), 0, persistent_workers=persistent))) == 4


def report(job, buffer, pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = job(buffer)
    pipe.send((result, [str(warning.message) for warning in caught if warning.category is RuntimeWarning]))


def in_child(job, buffer, method="fork"):
    """What `job(buffer)` returns in a new process, and its warnings."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=report, args=(job, buffer, theirs), daemon=True)
    child.start()
    theirs.close()
    assert ours.poll(PATIENCE)
    result = ours.recv()
    child.join(PATIENCE)
    return result


def draw(buffer):
    return tuple(buffer.sample(8).ids.tolist())


def test_forked_children_draw_apart_and_a_run_repeats():
    def run():
        buffer = thousand()
        children = [in_child(draw, buffer) for _ in range(2)]
        grandchild = in_child(lambda own: (os.fork() and os._exit(os.wait()[1])) or draw(own), buffer)
        assert [caught for _, caught in children] == [[], []]
        return [*(ids for ids, _ in children), grandchild[0], draw(buffer)]

    draws = run()
    assert len(set(draws)) == 4 and draws == run() and draws[-1] == draw(thousand())


def test_a_child_that_reseeds_draws_by_that_seed():
    assert in_child(lambda own: own.reseed(0) or draw(own), thousand()) == (draw(thousand()), [])


def test_a_child_that_only_saves_gives_the_parents_state(tmp_path):
    buffer = thousand()
    assert in_child(lambda own: own.save(tmp_path / "buffer"), buffer) == (None, [])
    assert draw(ReplayBuffer.load(tmp_path / "buffer", "cpu")) == draw(buffer)


WRITES = {
    "add": lambda buffer: buffer.add({"x": -1}),
    "extend": lambda buffer: buffer.extend({"x": [-1]}),
    "update": lambda buffer: buffer.update([5], {"x": [-1]}),
    "update_priorities": lambda buffer: buffer.update_priorities([5], [9]),
    "end_episodes": lambda buffer: buffer.end_episodes(),
    "keep_newest": lambda buffer: buffer.keep_newest(1),
    "clear": lambda buffer: buffer.clear(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_forked_childs_write_is_warned_of_once_and_a_deep_copys_is_not(name):
    buffer, write = thousand("prioritized"), WRITES[name]
    _, [message] = in_child(lambda own: [write(own), write(own)], buffer)
    assert "parent never sees" in message and "Feed" in message and "deepcopy" in message
    assert in_child(lambda own: write(copy.deepcopy(own)) or write(thousand("prioritized")), buffer) == (None, [])
    write(buffer)


def test_a_childs_first_write_is_warned_of_too():
    length, caught = in_child(lambda own: own.add({"x": 1}) or len(own), ReplayBuffer(4, device="cpu"))
    assert (length, len(caught)) == (1, 1)


def draw_and_add(buffer):
    ids = draw(buffer)
    buffer.add({"x": -1})
    return ids, everything(buffer)["x"].tolist()


def test_a_written_buffer_is_copied_to_a_spawned_process():
    buffer = thousand()
    (ids, rows), [message] = in_child(draw_and_add, buffer, "spawn")
    assert ids == draw(buffer) and rows == [*range(1, 1000), -1] and "parent never sees" in message
    assert everything(buffer)["x"].tolist() == list(range(1000))


def test_the_first_copy_that_is_sent_goes_on_exactly_and_later_ones_draw_apart():
    buffer, (ours, theirs) = filled(ReplayBuffer(99, device="cpu"), numbered(99)), multiprocessing.Pipe()
    copies = [ours.send(buffer) or theirs.recv() for _ in range(3)]
    draws = [draw_and_add(each)[0] for each in copies]  # a worker may be handing its buffer back, so none warns
    assert len(set(draws)) == 3
    assert draws[0] == draw(pickle.loads(pickle.dumps(buffer))) == draw(buffer)


def test_ctrl_c_during_a_fork_leaves_no_lock_taken(monkeypatch):
    buffer, release, interrupts = thousand(), locks._release, [KeyboardInterrupt]

    def interrupted_once():
        if interrupts:
            raise interrupts.pop()
        return release

    class Held:
        """Raises as the first hook after the fork begins."""

        locks = property(lambda self: interrupted_once() and self.list, lambda self, new: setattr(self, "list", new))

    monkeypatch.setattr(locks, "_held", Held())
    monkeypatch.setattr("sys.unraisablehook", lambda unraisable: None)
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    assert not interrupts
    run_together(lambda: buffer.sample(1))
