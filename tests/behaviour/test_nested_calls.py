"""A signal handler's call, in the middle of another, gives whole rows or a RuntimeError. Saving always works."""

import copy
import itertools
import pickle
import signal
import sys
import time

import numpy as np
import pytest

from gpureplay import SlotPool
from tests.behaviour.helpers import PROPORTIONAL, everything, filled, not_interpreted
from tests.behaviour.test_interrupts import CALLS, CASES, ROWS, WHEN_SLOW, contents, make, steps, traced

NESTED = "inside another of its calls"
ONE = {name: rows[0] for name, rows in steps(ROWS, 1).items()}
MORE = {
    "keep_newest": lambda b: b.keep_newest(1),
    "reseed": lambda b: b.reseed(1),
    "reset_max_priority": lambda b: b.reset_max_priority(),
    "episode_bounds": lambda b: b.episode_bounds([0]),
    "goal_ids": lambda b: b.goal_ids([0]),
    "epochs": lambda b: b.epochs(2),
}


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_handler_can_save_at_every_point_of_a_call(target, kind, name, tmp_path):
    if target.is_slow and (kind, name) not in WHEN_SLOW:
        pytest.skip("too slow")
    call = CALLS[name]
    buffer, undisturbed, ended = (filled(make(target, kind), steps(0, ROWS)) for _ in range(3))
    ended.end_episodes()  # the first step of `clear`
    allowed, saved = [contents(undisturbed), contents(ended)], {}
    call(undisturbed)
    allowed.append(contents(undisturbed))

    def handler():
        repr(buffer)
        state = buffer.state_dict()
        if (key := repr(state)) not in saved:
            buffer.save(tmp_path / str(len(saved)))
            saved[key] = type(buffer).load(tmp_path / str(len(saved)), "cpu"), copy.deepcopy(buffer)
            assert repr(pickle.loads(pickle.dumps(buffer)).state_dict()) == key

    traced(lambda: call(buffer), handler, by_launch=target.backend != "cpu")
    assert contents(buffer) == allowed[-1]
    assert name == "clear" or buffer.sample(4).ids.tolist() == undisturbed.sample(4).ids.tolist()
    assert saved and all(contents(twin) in allowed for twins in saved.values() for twin in twins)


class Meddler(dict):
    """A step that calls `handler` while it is read, as a signal would."""

    def __init__(self, step, handler):
        super().__init__(step)
        self.handler = handler

    def items(self):
        self.handler()
        return super().items()


@not_interpreted
@pytest.mark.parametrize("outer", ["add", "extend", "update"])
@pytest.mark.parametrize("inner", [*CALLS, "get", "ids", "priorities", "load_state_dict", *MORE])
def test_any_other_call_is_refused_and_changes_nothing(target, outer, inner):
    buffer, undisturbed = (filled(make(target, "frames"), steps(0, ROWS)) for _ in range(2))
    state, refusals = buffer.state_dict(), []
    others = {
        "get": lambda b: b.get([0]),
        "ids": lambda b: b.ids(),
        "priorities": lambda b: b.priorities([0]),
        "load_state_dict": lambda b: b.load_state_dict(state),
    }

    def handler():
        with pytest.raises(RuntimeError, match=NESTED) as refusal:
            (CALLS | MORE | others)[inner](buffer)
        refusals.append(refusal)

    *ids, step = {"add": [ONE], "extend": [steps(ROWS, 1)], "update": [[2], {"note": [7]}]}[outer]
    getattr(buffer, outer)(*ids, Meddler(step, handler))
    getattr(undisturbed, outer)(*ids, step)
    assert refusals and contents(buffer) == contents(undisturbed)


@pytest.mark.parametrize("outer", ["sample", "state_dict", "pickle", "load_state_dict"])
def test_a_handler_that_writes_or_saves_never_leaves_half_a_state(target, outer):
    if target.backend != "cpu":
        pytest.skip("the guards are the same on every backend")
    buffer, turns, refused = filled(target.replay(4), {"a": [0] * 4, "b": [0] * 4}), itertools.count(1), []
    state = buffer.state_dict()

    def handler():
        try:
            if outer == "load_state_dict":
                assert len(buffer.state_dict()["leaves.0"]) == 4
            else:
                buffer.extend(dict.fromkeys("ab", [next(turns)] * 4))
        except RuntimeError as error:
            refused.append(NESTED in str(error))

    call = {
        "sample": lambda: buffer.sample(4),
        "state_dict": buffer.state_dict,
        "pickle": lambda: pickle.dumps(buffer),
        "load_state_dict": lambda: buffer.load_state_dict(state),
    }[outer]
    result = traced(call, handler)
    if outer == "state_dict":
        buffer.load_state_dict(result)
    rows = result if outer == "sample" else everything(pickle.loads(result) if outer == "pickle" else buffer)
    assert len({*rows["a"].tolist(), *rows["b"].tolist()}) == 1 and len(rows["a"]) == 4
    assert refused and all(refused)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_timer_that_samples_while_the_program_adds(target):
    if target.backend != "cpu" and target.device == "cpu":
        pytest.skip("a signal would land inside an emulated kernel")
    buffer, outcomes = target.replay(8, priority=PROPORTIONAL), []

    def add(t):
        buffer.add({"a": np.full(4000, t, np.float32), "b": np.full(4000, t, np.float32)})

    def whole(batch):
        return bool((batch["a"] == batch["a"][:, :1]).all() and (batch["a"] == batch["b"]).all())

    def goes_on():
        """On a busy machine, the first few hundred signals can all land in the same place."""
        return len(outcomes) < (300 if len(set(outcomes)) > 1 else 10_000)

    def handler(number, frame):
        try:
            outcomes.append(whole(buffer.sample(4)))
        except RuntimeError as error:
            outcomes.append(NESTED in str(error) and "refused")
        if goes_on():
            signal.setitimer(signal.ITIMER_REAL, 2e-4)

    add(0)
    buffer.sample(4)
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 2e-4)
        for t in itertools.takewhile(lambda _: goes_on(), itertools.count()):
            add(t)
            if t % 8 == 0:  # Where kernels take nearly all of the time, the timer might never land between two calls.
                time.sleep(3e-4)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert set(outcomes) == {True, "refused"} and whole(everything(buffer))


@pytest.mark.parametrize("shared", [False, True][: 1 + (sys.platform != "win32")], ids=lambda shared: f"{shared=}")
def test_a_handler_inside_a_pools_calls(target, shared):
    if target.backend != "cpu":
        pytest.skip("the ledger is the same on every backend")
    pool, refused = SlotPool(3, 2, {"a": 0, "b": 0}, target.device, target.backend, shared), []

    def episode(value, slots):
        slots += pool.acquire(1, timeout=0)
        pool.write(slots, {"a": [value], "b": [value]})
        batch = pool.gather([slots])
        slots.clear()
        assert batch["a"].tolist() == batch["b"].tolist() == [[value]]

    held = []

    def handler():
        assert pool.lengths([2]) == [0] and "free=" in repr(pool)
        try:
            if held:
                pool.release(held)
                held.clear()
            episode(2, held)
        except RuntimeError as error:
            refused.append(NESTED in str(error))

    traced(lambda: episode(1, []), handler)
    pool.release(held)
    assert refused and all(refused) and len(pool.acquire(3, timeout=0)) == 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_handler_can_end_the_wait_that_it_interrupts(target):
    pool = SlotPool(1, 1, {"x": 0}, target.device, target.backend)
    slots, actions = pool.acquire(1), [lambda: pool.close(), lambda: pool.release(slots)]
    previous = signal.signal(signal.SIGALRM, lambda *_: actions.pop()())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        assert pool.acquire(1, timeout=60) == slots
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(RuntimeError, match="closed"):
            pool.acquire(1, timeout=60)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
