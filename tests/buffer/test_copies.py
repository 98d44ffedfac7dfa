"""Copies of a buffer in other processes: their draws differ, and they refuse changes."""

import copy
import multiprocessing
import os
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from gpureplay import CheckpointError, Feed, Mix, Prioritized, ReplayBuffer, SequenceBuffer
from gpureplay._store import locks
from gpureplay.gymnasium import Record
from tests.behaviour.helpers import everything, filled, numbered
from tests.concurrency import PATIENCE, run_together
from tests.feed.helpers import assert_same_state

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
    "reset_max_priority": lambda buffer: buffer.reset_max_priority(),
    "extend_episodes": lambda buffer: buffer.extend_episodes([{"x": [-1]}]),
    "load_state_dict": lambda buffer: buffer.load_state_dict(buffer.state_dict()),
    "__setstate__": lambda buffer: buffer.__setstate__(buffer.__getstate__()),
    "feed": lambda buffer: Feed(buffer).writer().add({"x": -1}),
    "mix": lambda buffer: Mix([buffer], [1]).update_priorities(Mix([thousand("prioritized")], [1]).sample(1), [9]),
}
REFUSAL = r"copy of its parent's buffer.*Feed.*deepcopy"


def assert_refuses(buffer, *writes):
    before = copy.deepcopy(buffer)
    for write in 2 * (writes or (WRITES["add"],)):
        with pytest.raises(RuntimeError, match=REFUSAL):
            write(buffer)
    assert_same_state(buffer, before)


def test_a_forked_copy_refuses_every_change_and_a_deep_copy_of_it_takes_them():
    def job(own):
        assert_refuses(own, *WRITES.values())
        for write in WRITES.values():
            for private in (copy.deepcopy(own), pickle.loads(pickle.dumps(own)), thousand("prioritized")):
                write(private)

    buffer = thousand("prioritized")
    for write in WRITES.values():
        write(copy.deepcopy(buffer))  # loads the kernels once
    assert in_child(job, buffer) == (None, [])
    buffer.clear()


@pytest.mark.parametrize("name", ["add", "extend_episodes", "feed"])
def test_a_refused_first_write_fixes_no_fields(name):
    assert in_child(lambda own: assert_refuses(own, WRITES[name]) or own.nbytes, ReplayBuffer(4, device="cpu"))[0] == 0


def refuse_and_draw(buffer):
    assert_refuses(buffer)
    return draw(buffer)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_the_argument_of_a_new_process_refuses_changes(method):
    buffer = thousand()
    assert in_child(refuse_and_draw, buffer, method) == (draw(buffer), [])


def refuse_and_return(buffer):
    assert_refuses(buffer)
    return buffer


def pass_on(buffer):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(refuse_and_return, buffer).result()


def test_a_pools_task_refuses_changes_and_what_it_returns_takes_them(tmp_path):
    thousand().save(tmp_path / "buffer")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # The worker is older than the buffers.
        tasks = [(refuse_and_return, thousand()), (pass_on, thousand()), (thousand,)]
        tasks += [(ReplayBuffer.load, tmp_path / "buffer", "cpu"), (pickle.loads, pickle.dumps(thousand()))]
        for task in tasks:
            returned = pool.submit(*task).result(PATIENCE)
            returned.add({"x": -1})
            assert everything(returned)["x"].tolist() == [*range(1, 1000), -1]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_record_in_an_async_vector_env_is_refused(method):
    buffer = ReplayBuffer(8, device="cpu")
    envs = gymnasium.vector.AsyncVectorEnv([lambda: Record(gymnasium.make("CartPole-v1"), buffer)], context=method)
    try:
        with pytest.raises(RuntimeError, match=REFUSAL):
            envs.reset()
            envs.step([0])
    finally:
        envs.close(terminate=True)


def test_the_adapters_refuse_changes_too():
    for library in ("stable_baselines3", "torchrl"):
        pytest.importorskip(library)
    from tensordict import TensorDict

    from gpureplay import sb3, torchrl

    space, data = gymnasium.spaces.Box(0, 1, (1,)), TensorDict({"x": torch.zeros(2)}, [2])
    step = (*[torch.zeros(1, 1).numpy()] * 3, [0.0], [False], [{}])
    first, second = sb3.ReplayBuffer(8, space, space, "cpu"), torchrl.ReplayBuffer(8, device="cpu")
    writes = [lambda: first.add(*step), lambda: second.extend(data), lambda: second.__setitem__(slice(None), data)]
    for write in writes:
        write()
    writes += [first.reset, lambda: first.set_n_envs(2), second.empty]

    def job(_):
        for write in [*writes, lambda: second.load_state_dict(second.state_dict())]:
            with pytest.raises(RuntimeError, match=REFUSAL):
                write()
        copy.deepcopy(first).add(*step)
        copy.deepcopy(second).extend(data)
        return first.size(), len(first.sample(3).rewards), second.write_count, len(second.sample(3))

    assert in_child(job, None) == ((1, 3, 2, 3), [])


def test_the_first_copy_that_is_sent_goes_on_exactly_and_later_ones_draw_apart():
    buffer, (ours, theirs) = filled(ReplayBuffer(99, device="cpu"), numbered(99)), multiprocessing.Pipe()
    copies = [ours.send(buffer) or theirs.recv() for _ in range(3)]
    draws = [draw(each) for each in copies]
    assert len(set(draws)) == 3
    assert draws[0] == draw(pickle.loads(pickle.dumps(buffer))) == draw(buffer)
    copies[0].add({"x": -1})  # This process is no child of the sender.


def test_setstate_of_a_buffer_in_use_is_seen_by_what_wraps_it():
    buffer = ReplayBuffer(1000, device="cpu")
    with Feed(buffer) as feed, feed.writer() as writer:
        mix = Mix([buffer], [1])
        writer.add({"x": -2})
        buffer.__setstate__(thousand().__getstate__())
        assert draw(buffer) == draw(thousand()) and len(mix.sample(64)["x"].unique()) > 1
        writer.add({"x": -1})
        with pytest.raises(CheckpointError, match="capacity=8"):
            buffer.__setstate__(ReplayBuffer(8, device="cpu").__getstate__())
    assert everything(buffer)["x"].tolist() == [*range(1, 1000), -1]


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
