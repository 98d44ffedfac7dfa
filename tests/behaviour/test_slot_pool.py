"""A pool in one process: against a plain-Python model, then misuse, waiting and threads."""

import copy
import operator
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpureplay import SlotPool
from gpureplay._pool import ledger
from tests.behaviour.helpers import assert_same

PATIENCE = 60  # seconds; only a failing test waits this long


def make(target, num_slots=4, slot_length=2, example=None, **options):
    example = {"x": 0} if example is None else example
    return SlotPool(num_slots, slot_length, example, device=target.device, backend=target.backend, **options)


def rows(numbers):
    """Nested rows of odd widths, each made from one number. Number 0 gives zeros, as padding is."""
    numbers = np.array(numbers, np.int64)
    pixels = (numbers[..., None, None] * np.arange(1, 16).reshape(3, 5) % 251).astype(np.uint8)
    return {"x": numbers, "obs": {"pixels": pixels, "pair": (np.asarray(numbers / 4), np.asarray(numbers % 2 == 1))}}


class Model:
    """`taken` maps each slot that is not free to its numbers."""

    def __init__(self, num_slots, slot_length):
        self.num_slots, self.slot_length, self.taken = num_slots, slot_length, {}

    def allows(self, slots):
        return len(set(slots)) == len(slots) and all(slot in self.taken for slot in slots)

    def is_full(self, slot):
        return len(self.taken[slot]) == self.slot_length

    def lengths(self):
        return [len(self.taken.get(slot, [])) for slot in range(self.num_slots)]

    def release(self, slots):
        for slot in slots:
            del self.taken[slot]


class History:
    """Each action draws arguments, mostly good ones, and gives them to the pool and the model."""

    def __init__(self, pool, draw):
        self.pool, self.draw, self.written = pool, draw, 0
        self.model = Model(pool.num_slots, pool.slot_length)

    def slots(self, good):
        if not self.draw(st.integers(0, 5)):
            return self.draw(st.lists(st.integers(-1, self.model.num_slots), max_size=4))
        return self.draw(st.permutations(good))[self.draw(st.integers(0, 1)) :]

    def acquire(self):
        model, k = self.model, self.draw(st.integers(0, 4))
        if k > model.num_slots - len(model.taken):
            with pytest.raises(ValueError if k > model.num_slots else TimeoutError):
                self.pool.acquire(k, timeout=0)
            return
        slots = self.pool.acquire(k, timeout=0)
        assert len(set(slots) & set(range(model.num_slots)) - set(model.taken)) == len(slots) == k
        model.taken |= {slot: [] for slot in slots}

    def write(self):
        model = self.model
        slots = self.slots([slot for slot in model.taken if not model.is_full(slot)])
        numbers = [self.written + 1 + index for index in range(len(slots))]
        self.written += len(slots)
        if not model.allows(slots) or any(map(model.is_full, slots)):
            with pytest.raises(ValueError, match="slot"):
                self.pool.write(slots, rows(numbers))
            return
        self.pool.write(slots, rows(numbers))
        for slot, number in zip(slots, numbers, strict=True):
            model.taken[slot].append(number)

    def gather(self):
        model, release, trajectories = self.model, self.draw(st.booleans()), []
        slots = self.slots(list(model.taken))
        for slot in slots:
            if not trajectories or not self.draw(st.integers(0, 3)):
                trajectories.append([])
            trajectories[-1].append(slot)
            if slot in model.taken and not model.is_full(slot) and self.draw(st.integers(0, 5)):
                trajectories.append([])
        if not model.allows(slots) or not all(model.is_full(slot) for own in trajectories for slot in own[:-1]):
            with pytest.raises(ValueError, match="slot"):
                self.pool.gather(trajectories, release=release)
            return
        argument = copy.deepcopy(trajectories)
        batch = self.pool.gather(argument, release=release)
        assert argument == trajectories
        joined = [[number for slot in own for number in model.taken[slot]] for own in trajectories]
        longest = max(map(len, joined), default=0)
        padded = np.array([own + [0] * (longest - len(own)) for own in joined]).reshape(len(joined), longest)
        assert_same(batch, rows(padded))
        assert_same(batch.mask, padded != 0)
        assert_same(batch.lengths, np.array([len(own) for own in joined], np.int64))
        model.release(slots if release else [])

    def release(self):
        slots = self.slots(list(self.model.taken))[:2]
        if not self.model.allows(slots):
            with pytest.raises(ValueError, match="slot"):
                self.pool.release(slots)
            return
        self.pool.release(slots)
        self.model.release(slots)


@pytest.mark.parametrize("shared", [False, True])
def test_histories_match_the_model(target, shared):
    actions = st.sampled_from([History.write] * 4 + [History.acquire, History.gather] * 2 + [History.release])

    @settings(max_examples=target.scaled(30, at_least=3))
    @given(st.integers(1, 7), st.integers(1, 3), st.lists(actions, min_size=12, max_size=30), st.data())
    def run(num_slots, slot_length, chosen, data):
        history = History(make(target, num_slots, slot_length, rows(1), shared=shared), data.draw)
        for action in [History.acquire, *chosen, History.gather]:
            action(history)
            assert history.pool.lengths(range(num_slots)) == history.model.lengths()

    run()


def test_a_trajectory_follows_its_slots_and_outlives_them(target):
    pool = make(target, example=rows(1))
    a, b, c, d = pool.acquire(4)
    pool.write([d, b, a], rows([1, 7, 3]))
    pool.write([d], rows([2]))
    batch = pool.gather([[d, a], [], [b], [c]])
    pool.write(pool.acquire(4, timeout=0), rows([9] * 4))
    assert_same(batch, rows([[1, 2, 3], [0, 0, 0], [7, 0, 0], [0, 0, 0]]))
    assert batch.lengths.tolist() == [3, 0, 1, 0]
    assert {batch["x"].device, batch.mask.device, batch.lengths.device} == {pool.device}


def test_rows_are_read_as_a_buffer_reads_them(target):
    example = {"obs": torch.zeros(2, dtype=torch.bfloat16), "next_obs": None, "reward": 0, "terminated": False}
    pool = make(target, example=example)
    slots = pool.acquire(2)
    obs = target.tensor([[1.0, 2], [3, 4]]).requires_grad_().T
    pool.write(slots, {"terminated": np.array([0.0, 2.0]), "reward": 0.5, "next_obs": None, "obs": obs})
    obs = obs.detach().bfloat16()[:, None]
    expected = {"obs": obs, "next_obs": 0 * obs, "reward": torch.full((2, 1), 0.5), "terminated": [[False], [True]]}
    assert_same(pool.gather([[slot] for slot in slots]), expected)


def test_slots_may_be_any_sequence_of_integers(target):
    pool = make(target, slot_length=1)
    a, b, c, d = pool.acquire(4)
    pool.write(target.tensor([d, c, b, a], torch.int32), {"x": [4, 3, 2, 1]})
    for trajectories in (np.array([[b, a], [c, d]]), target.tensor([[b, a], [c, d]]), iter([(b, a), [np.int8(c), d]])):
        assert pool.gather(trajectories, release=False)["x"].tolist() == [[2, 1], [3, 4]]


MISUSES = [
    (lambda pool: pool.write([1, 0], {"x": 9}), ValueError, "slot 0 is full"),
    (lambda pool: pool.write([1, 3], {"x": 9}), ValueError, "slot 3 is free"),
    (lambda pool: pool.write([1, 1], {"x": 9}), ValueError, "slot 1 is repeated"),
    (lambda pool: pool.write([1, 2], {"x": [9]}), ValueError, r"'x' must have shape \(2,\)"),
    (lambda pool: pool.write([1], {"x": [0.5]}), TypeError, "'x' is torch.int64"),
    (lambda pool: pool.write([1], {"y": [9]}), ValueError, "missing"),
    (lambda pool: pool.write([1.0], {"x": [9]}), TypeError, "slots must be integers"),
    (lambda pool: pool.gather([[0], [3]]), ValueError, "slot 3 is free"),
    (lambda pool: pool.gather([[0, 1], [0]]), ValueError, "slot 0 is repeated"),
    (lambda pool: pool.gather([[1, 0]]), ValueError, "slot 1 is partly filled"),
    (lambda pool: pool.gather([[2, 1]]), ValueError, "slot 2 is partly filled"),
    (lambda pool: pool.gather([0, 1]), TypeError, "list of lists"),
    (lambda pool: pool.gather(torch.tensor([0, 1])), TypeError, "list of lists"),
    (lambda pool: pool.gather(0), TypeError, "list of lists"),
    (lambda pool: pool.release([0, 3]), ValueError, "slot 3 is free"),
    (lambda pool: pool.release([0, 0]), ValueError, "slot 0 is repeated"),
    (lambda pool: pool.release([0, -3]), ValueError, "from 0 to 3, got -3"),
    (lambda pool: pool.release([True]), TypeError, "slots must be integers"),
    (lambda pool: pool.lengths([4]), ValueError, "from 0 to 3, got 4"),
    (lambda pool: pool.acquire(5), ValueError, "at most num_slots"),
    (lambda pool: pool.acquire(-1), ValueError, "at least 0"),
    (lambda pool: pool.acquire(1, timeout=-1), ValueError, "timeout"),
    (lambda pool: pool.acquire(1, timeout=float("nan")), ValueError, "timeout"),
    (lambda pool: pool.acquire(2, timeout=0.01), TimeoutError, "2 of 4 slots, and 1 are free"),
    (pickle.dumps, TypeError, "cannot be copied or saved"),
    (copy.deepcopy, TypeError, "cannot be copied or saved"),
    (ForkingPickler.dumps, TypeError, "made with shared=True"),
]


def test_misuse_names_its_cause_and_changes_nothing(target):
    pool = make(target)
    assert pool.acquire(3) == [0, 1, 2]
    pool.write([0, 1], {"x": [1, 3]})
    pool.write([0], {"x": [2]})
    for misuse, error, message in MISUSES:
        with pytest.raises(error, match=message):
            misuse(pool)
        assert pool.lengths(range(4)) == [2, 1, 0, 0], message
        assert "free=1," in repr(pool), message
    assert pool.gather([[0, 1], [2]])["x"].tolist() == [[1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 2), ValueError, "num_slots"),
        ((2, 1.5), TypeError, "slot_length"),
        ((2, 2, {}), ValueError, "at least one field"),
        ((2, 2, np.zeros(3)), TypeError, "mapping"),
        ((2, 2, {"name": "text"}), TypeError, "'name'"),
    ],
)
def test_a_bad_constructor_argument_is_named(target, arguments, error, message):
    with pytest.raises(error, match=message):
        make(target, *arguments)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("slot_length", [2**45, 2**62])
def test_a_pool_that_cannot_fit_is_refused_with_its_size(target, slot_length, shared):
    with pytest.raises(
        MemoryError, match=f"1,024 slots of {slot_length:,} rows needs [0-9,]+ bytes .* lower num_slots"
    ):
        make(target, 1024, slot_length, shared=shared)


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(ledger, "LONGEST_PAUSE", 2 * PATIENCE)  # so that a missing wake-up fails
    executor = ThreadPoolExecutor(4)
    yield executor
    executor.shutdown(wait=False)


@pytest.mark.parametrize("shared", [False, True])
def test_a_waiter_takes_nothing_until_it_can_take_all(target, threads, shared):
    pool = make(target, shared=shared)
    a, b, c, _ = pool.acquire(4)
    waiter = threads.submit(pool.acquire, 3, 2 * PATIENCE)
    pool.release([a, b])
    assert not wait([waiter], 0.05).done
    pool.release(pool.acquire(2, timeout=0))
    pool.gather([[c]])
    assert waiter.result(PATIENCE) == [a, b, c]


@pytest.mark.parametrize("shared", [False, True])
def test_close_wakes_every_waiter_and_leaves_rows_to_drain(target, threads, shared):
    pool = make(target, shared=shared)
    slot = pool.acquire(4)[0]
    pool.write([slot], {"x": 5})
    waiters = [threads.submit(pool.acquire, 1, timeout) for timeout in (None, float("inf"), 1e300)]
    assert not wait(waiters, 0.05).done
    pool.close()
    pool.close()
    for call in [*(lambda w=waiter: w.result(PATIENCE) for waiter in waiters), lambda: pool.write([slot], {"x": 6})]:
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert pool.gather([[slot]])["x"].tolist() == [[5]]
    with pytest.raises(RuntimeError, match="closed"):
        pool.acquire(1)


def test_threads_fill_while_one_drains(target, threads):
    pool, finished, episodes = make(target, num_slots=7), queue.SimpleQueue(), target.scaled(100, at_least=3)

    def act(actor):
        for episode in range(episodes):
            numbers = [(actor * 1000 + episode) * 10 + t for t in range(1 + episode % 4)]
            slots = []
            for t, number in enumerate(numbers):
                slots += [] if t % 2 else pool.acquire(1, PATIENCE)
                pool.write(slots[-1:], {"x": number})
            finished.put((slots, numbers))

    actors = [threads.submit(act, actor) for actor in range(3)]
    for _ in range(3 * episodes):
        slots, numbers = finished.get(timeout=PATIENCE)
        assert pool.gather([slots])["x"].tolist() == [numbers]
    for actor in actors:
        actor.result(PATIENCE)
    assert len(pool.acquire(7, timeout=0)) == 7


def test_threads_that_write_to_one_slot_lose_no_row(target, threads):
    each, start = target.scaled(300, at_least=4), threading.Barrier(4)
    pool = make(target, 1, 4 * each, shared=True)
    slots = pool.acquire(1)

    def write(first):
        start.wait(PATIENCE)
        for number in range(first, first + each):
            pool.write(slots, {"x": number})

    list(threads.map(write, range(0, 4 * each, each), timeout=PATIENCE))
    assert sorted(pool.gather([slots])["x"][0].tolist()) == list(range(4 * each))


def test_an_interrupted_write_adds_nothing(target, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pool = make(target)
    slots = pool.acquire(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool._storage.table, "scatter", interrupt)
        pool.write(slots, {"x": 1})
    pool.write(slots, {"x": 2})
    assert pool.gather([slots])["x"].tolist() == [[2]]


def test_a_compiled_function_may_use_a_pool(target):
    if target.is_slow:
        pytest.skip("importing the compiler takes seconds, and the backend plays no part")
    pool, operations = make(target), set()

    def record(graph, _):
        operations.update(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    @torch.compile(backend=record)
    def round_trip(x):
        slots = pool.acquire(2)
        pool.write(slots, {"x": x * 2})
        return pool.gather([slots[:1], slots[1:]])["x"] + pool.lengths(slots)[0] + 1

    for number in range(3):
        assert round_trip(target.tensor([number, 5])).tolist() == [[2 * number + 1], [11]]
    assert operator.mul in operations
    assert operations <= {operator.mul, operator.add}  # nothing of the pool's
