"""A writer stores what the buffer's own calls would, and refuses what they would."""

import _thread
import collections
import itertools
import operator
import pickle
import time
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpureplay import Feed, Field, Frames, Keys, Prioritized, ReplayBuffer
from gpureplay._encode import Encoder
from gpureplay._feed import queue
from tests.behaviour.test_interrupts import interrupted
from tests.concurrency import run_together

from .helpers import assert_same_state, every_way, writer_of

State = collections.namedtuple("State", "h c")
calls = st.tuples(st.sampled_from(["add", "extend", "end", "flush"]), st.integers(0, 20), *[st.booleans()] * 3)


@every_way
@settings(max_examples=40)
@given(st.sampled_from([None, 1, range(1, 3), range(2, 3)]), st.booleans(), st.lists(calls, max_size=30))
def test_any_history_gives_the_state_that_direct_calls_give(target, way, env, windows, history):
    options = {"num_envs": 3, "priority": Prioritized()}
    ours, theirs = (
        target.sequences(90, 3, boundary="pad", **options) if windows else target.replay(90, **options) for _ in "12"
    )
    rng, axis = np.random.default_rng(0), () if env == 1 else (len(env or range(3)),)
    with Feed(ours) as feed, mock.patch.object(queue, "MOST_STEPS", 13), writer_of(feed, way, env) as writer:
        for call, steps, masked, prioritized, return_ids in history:
            lead = (steps, *axis) if call == "extend" else axis
            mask = np.asarray(rng.random(lead) < 0.6) if masked else None
            if call == "flush":
                writer.flush()
                assert_same_state(ours, theirs)
            elif call == "end":
                writer.end_episodes(mask)
                theirs.end_episodes(mask, env=env)
            else:
                step = {"obs": rng.random((*lead, 2), np.float32), "terminated": np.asarray(rng.random(lead) < 0.1)}
                given = {"mask": mask, "priorities": 3 * rng.random(lead) if prioritized else None}
                ids = getattr(writer, call)(step, return_ids=return_ids, **given)
                expected = getattr(theirs, call)(step, env=env, return_ids=return_ids, **given)
                assert torch.equal(ids.cpu(), expected.cpu()) if return_ids else ids is None
    assert_same_state(ours, theirs)
    assert feed.inserted == theirs.added


def rich_steps(count):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(count + 3, 2, 5), dtype=np.uint8)
    stacks = np.stack([frames[i : i + count + 1] for i in range(3)], 2)
    return {
        "obs": stacks[:-1],
        "next_obs": stacks[1:],
        "reward": rng.random((count, 2)),
        "weight": rng.random((count, 2)),
        "terminated": False,
        "state": State(torch.rand(count, 4, 2, 3), torch.rand(count, 4, 2, 3, requires_grad=True)),
        "extras": {0: torch.rand(count, 2, 3).bfloat16(), "small": rng.random((count, 2, 3), np.float32)},
        "levels": rng.random((count, 2, 3), np.float32),
        "phase": torch.rand(count, 2, dtype=torch.complex64).conj(),
        "nothing": np.zeros((count, 2, 0), np.float32),
    }


@every_way
def test_every_option_of_fields_is_applied_as_the_buffer_would(target, way):
    fields = {"state": Field(batch_dim=1), ("extras", "small"): Field(store=torch.bfloat16)}
    options = {"fields": fields | {"levels": Field(quantize=(0, 1))}, "keys": Keys(discount="weight")}
    ours, theirs = (target.replay(150, num_envs=3, frames=Frames(3), **options) for _ in "12")
    steps = rich_steps(30)
    theirs.extend(steps, env=range(1, 3))
    with Feed(ours) as feed, mock.patch.object(queue, "MOST_STEPS", 7), writer_of(feed, way, range(1, 3)) as writer:
        writer.extend(steps)
    assert_same_state(ours, theirs)
    assert type(ours.sample(2)["state"]) is State


FORMS = {
    "tensors": lambda obs, reward: {"obs": torch.tensor(obs), "reward": torch.tensor(reward)},
    "other order": lambda obs, reward: {"reward": reward, "obs": obs},
    "strides": lambda obs, reward: {"obs": np.asfortranarray(obs), "reward": reward[::-1].copy()[::-1]},
    "transposed": lambda obs, reward: {"obs": torch.tensor(obs.T.copy()).T, "reward": reward},
    "column": lambda obs, reward: {"obs": obs, "reward": reward[:, None]},
    "lists": lambda obs, reward: {"obs": obs.tolist(), "reward": reward.tolist()},
    "float64": lambda obs, reward: {"obs": obs.astype(float), "reward": reward.astype(">f8")},
    "gradient": lambda obs, reward: {"obs": torch.tensor(obs, requires_grad=True), "reward": reward},
}


@every_way
@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_hold_it_gives_the_same_rows(target, way, form):
    obs, reward = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(1, 5, dtype=np.float32)
    buffer = target.replay(8, priority=Prioritized())
    with Feed(buffer) as feed, writer_of(feed, way) as writer:
        writer.extend({"obs": obs, "reward": reward}, priorities=torch.tensor(reward, requires_grad=True))
        steps = FORMS[form](obs, reward)
        writer.extend(steps, priorities=steps["reward"], mask=[True] * 4)
    rows = buffer.get(buffer.ids())
    assert rows["obs"].tolist() == 2 * obs.tolist()
    assert rows["reward"].tolist() == buffer.priorities(rows.ids).tolist() == 2 * reward.tolist()


@every_way
def test_inputs_may_be_changed_as_soon_as_the_call_returns(target, way):
    buffer, obs, priority = target.replay(9, priority=Prioritized()), np.zeros(1, np.float32), np.zeros((), np.float32)
    with Feed(buffer) as feed, writer_of(feed, way) as writer:
        for value in range(1, 10):
            obs[:] = priority[...] = value
            writer.add({"obs": obs}, priorities=priority)
    assert buffer.get(buffer.ids())["obs"][:, 0].tolist() == buffer.priorities(buffer.ids()).tolist() == [*range(1, 10)]


@every_way
@pytest.mark.parametrize("form", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("env", [None, 4])
def test_one_step_whose_first_axis_is_longer_than_the_ring_is_stored_whole(target, way, env, form):
    ours, theirs = (target.replay(10, num_envs=5, priority=Prioritized()) for _ in "12")
    rng, lead = np.random.default_rng(0), (5,) if env is None else ()
    with Feed(ours) as feed, writer_of(feed, way, env) as writer:
        for kept in (0.0, 0.5, 1.0):
            step = {"obs": form(rng.random((*lead, 7), np.float32))}
            options = {"mask": form(np.array(rng.random(lead) < kept)), "priorities": form(rng.random(lead))}
            writer.add(step, **options)
            theirs.add(step, env=env, **options)
    assert len(theirs) > 0
    assert_same_state(ours, theirs)


@every_way
def test_ctrl_c_that_arrives_with_an_error_leaves_the_writer_usable(target, way):
    def fail_with_ctrl_c_pending(*_):  # in one call of C code, so that no bytecode runs between the two
        list(itertools.chain(itertools.starmap(_thread.interrupt_main, [()]), map(operator.truediv, [1], [0])))

    buffer = target.replay(9)
    with Feed(buffer) as feed, writer_of(feed, way) as writer:
        with mock.patch.object(Encoder, "encode", fail_with_ctrl_c_pending), pytest.raises(KeyboardInterrupt):
            try:
                writer.add({"obs": 1.0})
            finally:
                time.sleep(0)  # a Python that has put the interrupt off takes it here
        run_together(lambda: writer.add({"obs": 2.0}))
    assert buffer.get(buffer.ids())["obs"].tolist() == [2.0]


@pytest.mark.parametrize(("ratio", "masked"), [(None, False), (None, True), (1, True)])
def test_inserted_is_exact_wherever_ctrl_c_lands(target, ratio, masked):
    steps, mask = {"obs": np.zeros((3, 2))}, target.tensor([[True, False]] * 3) if masked else None
    with Feed(buffer := target.replay(6, num_envs=3), ratio, slack=ratio and 1e9) as feed:
        writer = feed.writer(env=range(1, 3))  # An env keeps fewer rows than it is given, so a write has two parts.
        writer.extend(steps, mask=mask)
        for point in itertools.count(0, 7 if target.is_slow else 1):
            if not interrupted(lambda: writer.extend(steps, mask=mask), point, False):
                break
            assert feed.inserted == buffer.added
    assert point > 20 and feed.inserted == buffer.added


def test_a_subclass_whose_writes_would_be_skipped_is_refused_unless_that_is_meant():
    class Clipping(ReplayBuffer):
        def add(self, step):
            super().add({"reward": np.sign(step["reward"])})

    buffer = Clipping(8, device="cpu")
    with pytest.raises(TypeError, match=r"Clipping overrides add.*skip_overrides=True"):
        Feed(buffer)
    with Feed(buffer, skip_overrides=True) as feed:
        feed.writer().add({"reward": 5})
    assert buffer.get([0])["reward"].tolist() == [5]
    Feed(type("Plain", (ReplayBuffer,), {})(8, device="cpu")).close()


GOOD = {"obs": np.zeros((2, 3), np.float32), "action": np.zeros(2, np.uint8)}


@every_way
@pytest.mark.parametrize(
    ("change", "options", "error", "words"),
    [
        ({"obs": np.zeros((2, 4), np.float32)}, {}, ValueError, "'obs' must have shape"),
        ({"action": np.zeros(3, np.uint8)}, {}, ValueError, "'action' must have shape"),
        ({"action": np.array([1, 256])}, {}, ValueError, "'action'.*256"),
        ({"action": np.ones(2) / 2}, {}, TypeError, "'action'.*cannot hold"),
        ({"action": "left"}, {}, TypeError, "'action'"),
        ({"other": 1}, {}, ValueError, "unknown.*other"),
        ({}, {"priorities": [1.0]}, ValueError, "priorities must have shape"),
        ({}, {"priorities": [1.0, float("nan")]}, ValueError, "priorities must be finite"),
        ({}, {"mask": [1, 0]}, TypeError, "mask must be bool"),
        ({}, {"timeout": -1}, ValueError, "timeout"),
        ({}, {"timeout": "soon"}, TypeError, "timeout"),
    ],
)
def test_bad_input_raises_in_the_writer_and_loses_nothing(target, way, change, options, error, words):
    buffer = target.replay(8, priority=Prioritized())
    with Feed(buffer) as feed, writer_of(feed, way) as writer:
        writer.extend(GOOD)
        with pytest.raises(error, match=words):
            writer.extend(GOOD | change, **options)
        writer.extend(GOOD, priorities=[2.0, float("nan")], mask=[True, False])
    assert len(buffer) == feed.inserted == 3
    buffer.check()


@every_way
def test_a_first_step_that_is_refused_fixes_no_schema(target, way):
    buffer = target.replay(8, frames=Frames(2))
    stacks = {"obs": np.zeros(2), "next_obs": np.zeros(2)}
    with Feed(buffer) as feed, writer_of(feed, way) as writer:
        with pytest.raises(ValueError, match="must stack 2 frames"):
            writer.add({"obs": np.zeros(3)})
        with pytest.raises(ValueError, match="Prioritized"):
            writer.add(stacks | {"other": 1}, priorities=1)
        with pytest.raises(ValueError, match="time axis"):
            writer.extend({"obs": 1})
        assert buffer.nbytes == 0
        writer.add(stacks)
    assert len(buffer) == 1


@every_way
def test_what_only_the_learner_can_refuse_raises_in_the_writer_too(target, way):
    with Feed(target.replay(10**12)) as feed, pytest.raises(MemoryError, match="capacity"):
        writer_of(feed, way).add({"obs": np.zeros(1000)})
    with Feed(target.replay(8, offload=["pixels"])) as feed, pytest.raises(ValueError, match="pixels"):
        writer_of(feed, way).add({"obs": 1})


@every_way
def test_the_first_writer_fixes_the_schema_for_the_others(target, way):
    buffer = target.replay(8, num_envs=2)
    with Feed(buffer) as feed, writer_of(feed, way, 0) as first, writer_of(feed, way, 1) as second:
        second.end_episodes()
        first.add({"obs": np.zeros(2, np.float32), "action": 1})
        with pytest.raises(ValueError, match="'obs' must have shape"):
            second.add({"obs": np.zeros(3), "action": 1})
        second.add({"action": 2, "obs": np.ones(2)})
    assert buffer.get([0, 1])["obs"].tolist() == [[0, 0], [1, 1]]


@every_way
def test_a_writers_rows_are_compared_and_those_that_are_no_stream_refuse_the_draw(target, way):
    obs = np.random.default_rng(0).random((44, 3), np.float32)
    rest = {"reward": 1.0, "terminated": False}
    with Feed(target.replay(300, num_envs=3)) as feed:
        with writer_of(feed, way, 0) as writer:
            for start in (0, 2, 10):
                writer.extend({"obs": obs[start : start + 2], "next_obs": obs[start + 1 : start + 3], **rest})
        assert feed.buffer.get(range(0, 18, 3), n_step=9, gamma=1).steps.tolist() == [4, 3, 2, 1, 2, 1]
    with Feed(target.replay(300, num_envs=3)) as feed:
        with writer_of(feed, way, 1) as writer:
            writer.extend({"obs": obs[:-4], "next_obs": obs[4:], **rest})
        with pytest.raises(ValueError, match="no stream"):
            feed.sample(4, n_step=2, gamma=1)
        assert feed.sampled == 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"samples_per_insert": 0}, ValueError, "above 0"),
        ({"samples_per_insert": float("inf")}, ValueError, "samples_per_insert"),
        ({"samples_per_insert": 1, "slack": -1}, ValueError, "slack"),
        ({"slack": 5}, ValueError, "needs samples_per_insert"),
        ({"min_size": 0.5}, TypeError, "min_size"),
        ({"buffer": []}, TypeError, "ReplayBuffer"),
    ],
)
def test_bad_options_are_named(target, options, error, words):
    with pytest.raises(error, match=words):
        Feed(**{"buffer": target.replay(8)} | options)


def test_misuse_is_named(target):
    with Feed(target.replay(8, num_envs=2)) as feed:
        with pytest.raises(ValueError, match="env must be at most 1"):
            feed.writer(env=2)
        with pytest.raises(TypeError, match=r"feed\.writer"):
            pickle.dumps(feed)
        with pytest.raises(ValueError, match="batch_size"):
            feed.sample(0)
