"""Rows that are taken as consecutive steps, and cannot be, are warned of."""

import numpy as np
import pytest

from gpureplay import Frames
from tests.behaviour.helpers import everything, filled, not_interpreted, transitions, warns_once


def walk(steps, seed=0):
    """One stream, of observations that never repeat."""
    path = np.random.default_rng(seed).random((steps + 1, 2), np.float32)
    return {"obs": path[:-1], "next_obs": path[1:], "reward": np.ones(steps, "f4"), "terminated": np.zeros(steps, bool)}


def two_walks(target):
    buffer = target.replay(40, num_envs=2)
    for env in range(2):
        buffer.extend(walk(20, env), env=env)
    return buffer


NOT_STREAMS = {
    "interleaved": (lambda target: everything(two_walks(target)), "not consecutive steps"),
    "drawn": (lambda target: filled(target.replay(20), walk(20)).sample(9), "not consecutive steps"),
    "n-step": (lambda target: everything(filled(target.replay(9), walk(9)), n_step=2, gamma=1.0), "n-step rows"),
    "dict": (lambda target: {k: v.cpu() for k, v in everything(two_walks(target)).items()}, "interleaves"),
}


@not_interpreted
@pytest.mark.parametrize("kind", NOT_STREAMS)
def test_extend_warns_of_a_batch_that_is_no_stream(target, kind):
    make, flaw = NOT_STREAMS[kind]
    batch, buffer = make(target), target.replay(99)
    with warns_once(f"{flaw}.*extend_episodes"):
        buffer.extend(batch)
        buffer.extend(batch)


def test_extend_warns_of_a_break_that_would_be_lost(target):
    old = filled(target.replay(9), transitions([0, 1]))
    old.end_episodes()
    with warns_once("that no flag marks.*extend_episodes"):
        target.replay(9).extend(everything(filled(old, transitions([2, 3]))))


def test_extend_warns_of_a_reshaped_data_set(target):
    steps = {name: leaf.reshape(10, 4, *leaf.shape[1:]) for name, leaf in walk(40).items()}
    with warns_once("along the env axis.*extend_episodes"):
        target.replay(40, num_envs=4).extend(steps)


def test_extend_warns_of_stacks_that_would_be_stacked_again(target):
    frames = Frames(3, stacked=False)
    old = filled(target.replay(9, frames=frames), walk(9))
    with warns_once("stack again.*extend_episodes"):
        target.replay(9, frames=frames).extend(everything(old))
    for method in ("extend", "extend_episodes"):
        with warns_once("already.*stacked=True"):
            getattr(target.replay(9, frames=frames), method)({k: v.cpu() for k, v in everything(old).items()})


def test_extend_is_silent_for_streams(target):
    old = two_walks(target)
    target.replay(40, num_envs=2).extend(old.get(old.ids().view(-1, 2)))
    target.replay(40).extend(old.get(old.ids()[1::2]))
    target.replay(40).extend(next(old.episodes()))
    flagged = filled(target.replay(9), transitions([0, 1, 5, 6], terminated=[0, 1, 0, 0]))
    target.replay(9).extend(everything(flagged))
    target.replay(40, num_envs=4).extend(transitions(np.arange(40).reshape(10, 4)))
    shuffled = np.random.default_rng(0).permutation(40)
    target.replay(40).extend({name: leaf[shuffled] for name, leaf in walk(40).items()})


@not_interpreted
@pytest.mark.parametrize(
    ("kind", "in_a_list"), [(kind, False) for kind in NOT_STREAMS] + [("interleaved", True), ("n-step", True)]
)
def test_extend_episodes_warns_of_them_too(target, kind, in_a_list):
    make, flaw = NOT_STREAMS[kind]
    source, buffer = [make(target)] if in_a_list else make(target), target.replay(99)
    with warns_once(f"{flaw}.*Give it the buffer"):
        buffer.extend_episodes(source)
        buffer.extend_episodes(source)


@pytest.mark.parametrize("method", ["extend", "extend_episodes"])
def test_whole_episodes_may_be_read_in_any_order(target, method):
    old, new = filled(target.replay(9), transitions([0, 1, 5, 6], terminated=[0, 1, 0, 1])), target.replay(9)
    getattr(new, method)(old.get([2, 3, 0, 1]))
    assert [episode["obs"].tolist() for episode in new.episodes()] == [[5, 6], [0, 1]]
