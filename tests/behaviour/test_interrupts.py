"""Ctrl-C anywhere in a call leaves a usable buffer, with the call's rows and priorities all there or all absent."""

import itertools
import linecache
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

import gpureplay
import gpureplay_kernels
from gpureplay import Frames, Prioritized
from gpureplay_kernels.layout import HEAD

ENVS, ROWS, WINDOW = 2, 4, 2
PRIORITY = Prioritized(alpha=1, eps=0, normalize="buffer")
PACKAGES = tuple(os.path.dirname(package.__file__) + os.sep for package in (gpureplay, gpureplay_kernels))
# These change nothing, so an interrupt in them is one at their caller's line.
PURE = ("arguments.py", "arrays.py", "leaf.py", "_memory.py", "nesting.py", "_options.py", "settings.py", "layout.py")
PURE += ("lookalikes.py", "losses.py", "stacks.py")
LAUNCH_POINTS = {
    ("TritonLauncher.launch", "return"),
    ("Kernel.launch", "return"),
    ("Ring.clear", "line"),
    ("Ring.end_episodes", "line"),
}


def steps(start, count, width=1):
    """Each row holds its id, in stacks of two frames."""
    ids = np.arange(start * ENVS, (start + count) * ENVS).reshape(count, ENVS)
    obs = np.repeat((ids[..., None] + [0, ENVS])[..., None], width, -1)
    return {"id": ids, "note": np.zeros_like(ids), "obs": obs, "next_obs": obs + ENVS}


def make(target, kind):
    if kind == "windows":
        return target.sequences(ENVS * ROWS, WINDOW, boundary="pad", num_envs=ENVS, priority=PRIORITY)
    if kind == "horizon":
        return target.replay(ENVS * ROWS, num_envs=ENVS, priority=PRIORITY, horizon=WINDOW)
    return target.replay(ENVS * ROWS, num_envs=ENVS, priority=PRIORITY, frames=Frames(2, spare=2.0))


CALLS = {
    "add": lambda b: b.add({name: rows[0] for name, rows in steps(ROWS, 1).items()}, priorities=[3, 5]),
    "plain add": lambda b: b.add({name: rows[0] for name, rows in steps(ROWS, 1).items()}),
    "extend": lambda b: b.extend(steps(ROWS, 2), return_ids=True),
    "update_priorities": lambda b: b.update_priorities([2, 3, 2], [7, 8, 9]),
    "update": lambda b: b.update([2, 2], {"note": np.full(b._store.ring.layout.lead(2, time_major=False), 7)}),
    "sample": lambda b: b.sample(3),
    "end_episodes": lambda b: b.end_episodes(),
    "clear": lambda b: b.clear(),
}
WHEN_SLOW = [("frames", "add"), ("frames", "update_priorities"), ("windows", "end_episodes")]
CASES = [*WHEN_SLOW, ("frames", "sample"), ("frames", "update"), ("windows", "extend"), ("windows", "clear")]
CASES += [("frames", "plain add"), ("horizon", "plain add"), ("horizon", "end_episodes")]


def contents(buffer):
    """All that a buffer holds, once it is seen to be untorn and in step with its tree."""
    ids = buffer.ids()
    batch, priorities = buffer.get(ids), buffer.priorities(ids)
    real = batch.mask.cpu()
    row, obs, next_obs = (batch[name].cpu()[real] for name in ("id", "obs", "next_obs"))
    assert (obs == (row[:, None] + torch.tensor([0, ENVS]))[..., None]).all()
    assert (next_obs == obs + ENVS).all()
    assert batch["id"].tolist() == ids.tolist() or batch["id"][:, 0].tolist() == ids.tolist()
    assert buffer._store.ring.total_mass().item() == pytest.approx(priorities.sum().item())
    return len(buffer), ids.tolist(), priorities.tolist(), batch["note"].tolist()


def assert_usable(buffer):
    """A write and a priority take effect, and the lock is free."""
    assert not buffer._store.lock._is_owned()
    newest = buffer.extend(steps(0, WINDOW), priorities=0, return_ids=True)[0, 0].item()
    live = buffer.ids().tolist()
    buffer.update_priorities([*live, newest], [0] * len(live) + [2])
    assert buffer.sample(2).ids.tolist() == [newest] * 2


def is_a_point(frame, event, by_launch):
    code = frame.f_code
    if by_launch:  # after each launch and each torch operation on the state; a kernel itself is never cut short
        classes = type(frame.f_locals.get("self")).__mro__
        return any((f"{kind.__name__}.{code.co_name}", event) in LAUNCH_POINTS for kind in classes)
    # Python traces a line, but runs no signal handler, at a `try` and between a `with` block's end and the release.
    line = linecache.getline(code.co_filename, frame.f_lineno).lstrip()
    return event != "line" or not line.startswith(("with ", "try:"))


def traced(call, handler, by_launch=False):
    """The result of `call`, with `handler` called at each of its lines and returns, as a signal's might be."""

    def trace(frame, event, _):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        # Comprehensions are pure too, and Python would ignore an exception in a generator that it is closing.
        if not file.startswith(PACKAGES) or file.endswith(PURE) or name in ("<genexpr>", "<listcomp>"):
            return None
        if event in ("line", "return") and is_a_point(frame, event, by_launch):
            handler()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(previous)


def interrupted(call, point, by_launch):
    """Whether `call` got as far as its `point`th line or return, where KeyboardInterrupt is raised."""
    points = itertools.count()

    def handler():
        if next(points) == point:
            raise KeyboardInterrupt

    try:
        traced(call, handler, by_launch)
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_an_interrupt_at_every_point_of_a_call(target, kind, name):
    if target.is_slow and (kind, name) not in WHEN_SLOW:
        pytest.skip("too slow")

    def fresh():
        buffer = make(target, kind)
        buffer.extend(steps(0, ROWS))
        return buffer

    buffer, call = fresh(), CALLS[name]
    before = contents(buffer)
    call(buffer)
    allowed = [before, contents(buffer)]
    if name == "clear":  # its first step ends the episodes
        buffer = fresh()
        buffer.end_episodes()
        allowed.append(contents(buffer))

    seen = []
    for point in itertools.count():
        buffer = fresh()
        if not interrupted(lambda buffer=buffer: call(buffer), point, by_launch=target.backend != "cpu"):
            break
        seen.append(contents(buffer))
        assert seen[-1] in allowed, f"point {point}"
        if not target.is_slow or name == "update_priorities":  # whose launch must leave no claim behind
            assert_usable(buffer)
    assert allowed[1] in seen
    assert before in seen or target.backend != "cpu"


def test_an_interrupt_in_the_first_write(target):
    if target.backend != "cpu":
        pytest.skip("the first write is the same on every backend")
    for point in itertools.count(step=11):
        buffer = make(target, "frames")
        if not interrupted(lambda buffer=buffer: buffer.extend(steps(0, 1)), point, by_launch=False):
            break
        assert len(buffer) in (0, ENVS)
        assert_usable(buffer)
    assert point > 100


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("width", [1, 4096], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["frames", "windows"])
def test_real_signals(target, kind, width):
    if target.is_slow:
        pytest.skip("a signal would land inside an interpreted kernel")
    buffer, delays = make(target, kind), random.Random(0)

    def turn(t):
        buffer.extend(steps(t, 2, width))
        batch = buffer.sample(8)
        buffer.update_priorities(batch.ids, batch.ids % 5 + 1)

    def interrupt(number, frame):
        """Only in the buffer's own code: elsewhere it might land in a finalizer, which would swallow it."""
        if frame.f_code.co_filename.startswith(PACKAGES) and frame.f_code.co_name != "<genexpr>":
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 2e-5)

    turn(0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(100 if width == 1 else 25):
            t = buffer._store.ring.cursors[HEAD, 0].item()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
                for turns in itertools.count():
                    turn(t + 2 * turns)
            assert not buffer._store.lock._is_owned()
            assert contents(buffer)[0] in (ENVS * 2, ENVS * ROWS)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
