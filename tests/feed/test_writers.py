"""A writer stores what the buffer's own calls would, and refuses what they would."""

import collections
import gc
import pickle
import socket
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpureplay import Feed, Field, Frames, Keys, Prioritized
from gpureplay._buffer.handle import WritingHandle
from gpureplay._feed import queue
from tests.concurrency import run_together, threads_named, wait_until

from .helpers import assert_same_state, every_way, ids_of, needs_linux, numbered, whole_codes, writer_of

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
        with pytest.raises(ValueError, match="needs next_obs"):
            writer.add({"obs": np.zeros(2)})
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
def test_a_writer_starts_after_a_break(target, way):
    buffer = target.replay(40, num_envs=2)
    buffer.extend({"obs": np.zeros((2, 2))})
    with Feed(buffer) as feed:
        for _ in range(2):
            with writer_of(feed, way, 1) as writer:
                writer.extend({"obs": np.zeros(2)})
                writer.flush()
                writer.add({"obs": 0})
    buffer.add({"obs": 0}, env=0)
    assert buffer.episode_bounds(ids_of(buffer, 1))[0].tolist() == [1, 1, 5, 5, 5, 11, 11, 11]
    assert buffer.episode_bounds(ids_of(buffer, 0))[0].tolist() == [0, 0, 0]


def test_that_break_does_not_silence_the_warning_of_a_flag_without_a_role(target):
    buffer = target.sequences(8, 2, boundary="inside")
    with Feed(buffer) as feed:
        for _ in range(2):
            feed.writer().extend({"obs": np.zeros(3), "done": np.zeros(3, bool)})
        with pytest.warns(RuntimeWarning, match="done"):
            feed.sample(1)


@every_way
def test_envs_that_are_in_use_are_refused(target, way):
    with Feed(target.replay(8, num_envs=4)) as feed:
        writer = writer_of(feed, way, range(1, 3))
        writer.add({"obs": [1, 2]})
        with pytest.raises(ValueError, match="env 2 already has a writer"):
            feed.writer(env=range(2, 4))
        writer.add({"obs": [1, 2]})
        writer.close()
        feed.writer(env=range(2, 4)).add({"obs": [1, 2]})
        assert feed.inserted == 6


def test_a_writer_holds_its_envs_until_it_is_dropped_or_its_thread_ends(target):
    with Feed(target.replay(8)) as feed:
        unused = feed.writer()
        with pytest.raises(ValueError, match="already has a writer"):
            feed.writer()
        del unused
        abandoned = feed.writer()
        run_together(lambda: abandoned.add({"obs": 1}))
        feed.writer().add({"obs": 2})
        with pytest.raises(RuntimeError, match="newer writer"):
            abandoned.add({"obs": 3})
        assert feed.inserted == 2


@needs_linux
def test_one_copy_of_a_writer_is_used_at_a_time(target):
    buffer = target.replay(8)
    with Feed(buffer) as feed:
        original = feed.writer()
        original.add({"obs": 0})
        first, second, late = (pickle.loads(pickle.dumps(original)) for _ in range(3))
        first.add({"obs": 1})
        with pytest.raises(RuntimeError, match="taken over"):
            original.add({"obs": -1})
        with pytest.raises(RuntimeError, match="another process is using"):
            second.add({"obs": -1})
        del first
        second.add({"obs": 2})
        second.close()
        feed.writer()
        with pytest.raises(RuntimeError, match="newer writer"):
            late.add({"obs": -1})
    assert buffer.get(buffer.ids())["obs"].tolist() == buffer.episode_bounds(buffer.ids())[0].tolist() == [0, 1, 2]


@needs_linux
def test_calls_that_have_gathered_are_one_write(target):
    buffer = target.replay(400, num_envs=2)
    with Feed(buffer) as feed, writer_of(feed, "queued") as writer:
        writer.add({"obs": [0, 0]})
        writer.flush()
        with mock.patch.object(WritingHandle, "write", autospec=True, side_effect=WritingHandle.write) as write:
            with buffer._lock:
                for t in range(1, 100):
                    writer.add({"obs": [t, t]}, mask=[True, False] if t % 10 == 0 else None)
            writer.flush()
    assert write.call_count == 1 and feed.inserted == 200 - 9


@needs_linux
def test_rows_arrive_without_a_flush(target):
    with Feed(target.replay(8)) as feed, writer_of(feed, "queued") as writer:
        writer.add({"obs": 1})
        wait_until(lambda: feed.inserted == 1)


@needs_linux
def test_a_learner_that_falls_behind_holds_writers_back_and_their_waits_time_out(target):
    buffer = target.replay(100)
    with Feed(buffer) as feed, mock.patch.object(queue, "MOST_STEPS", 10):
        writer = writer_of(feed, "queued")
        writer.extend(numbered(0, 0, 1))
        writer.flush()
        with buffer._lock:
            with pytest.raises(TimeoutError, match="after the first 10 of its 15 steps"):
                writer.extend(numbered(0, 1, 15), timeout=0.01)
            for _ in range(2000):  # more requests than a socket holds
                with pytest.raises(TimeoutError, match="full queue, and added nothing"):
                    writer.extend(numbered(9, 0, 1), timeout=0)
            with pytest.raises(TimeoutError):
                writer.flush(timeout=0.01)
        writer.extend(numbered(0, 11, 2))
        writer.flush()
        with buffer._lock:
            writer.extend(numbered(0, 13, 2))
            with pytest.raises(TimeoutError):
                writer.close(timeout=0.01)
        wait_until(lambda: feed.inserted == 15)
    assert whole_codes(buffer.get(buffer.ids())).tolist() == [*range(15)]


@every_way
def test_closing_the_feed_keeps_what_was_written_and_refuses_the_rest(target, way):
    feed = Feed(buffer := target.replay(8, num_envs=2))
    writer, unused = writer_of(feed, way, 0), writer_of(feed, way, 1)
    writer.extend({"obs": [1, 2, 3]})
    feed.close()
    feed.close()
    assert len(buffer) == 3 and not threads_named("gpureplay-feed")
    for call in (lambda: writer.add({"obs": 4}), writer.flush, lambda: unused.add({"obs": 4}), feed.writer):
        with pytest.raises(RuntimeError, match="the feed is closed"):
            call()
    with pytest.raises(RuntimeError, match="the feed is closed"):
        feed.sample(1)
    writer.close()
    writer.close()
    with pytest.raises(RuntimeError, match="the writer is closed"):
        writer.add({"obs": 4})


@needs_linux
def test_a_first_write_just_before_the_feed_closes_is_kept(target):
    for _ in range(100):
        with Feed(target.replay(8)) as feed:
            writer = writer_of(feed, "queued")
            writer.add({"obs": 1})
        assert feed.inserted == 1


@needs_linux
def test_an_error_leaves_a_with_block_while_the_learner_does_not_answer(target):
    with Feed(buffer := target.replay(8)) as feed:
        writer = writer_of(feed, "queued")
        writer.add({"obs": 1})
        with buffer._lock, pytest.raises(ZeroDivisionError), writer:
            writer.add({"obs": 1 / 0})
    assert feed.inserted == 1


@needs_linux
@pytest.mark.parametrize("greeting", [b"hello", b"[1]", b"[" * 100_000, b'{"token": "guess"}'], ids=len)
def test_a_connection_without_a_token_is_dropped_and_harms_nobody(target, greeting):
    with Feed(target.replay(8)) as feed, writer_of(feed, "queued") as writer:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
            stranger.connect(writer._address)
            stranger.send(greeting)
            assert b"ended" in stranger.recv(999) and not stranger.recv(999)
        writer.add({"obs": 1})
    assert feed.inserted == 1


def test_without_linux_threads_work_and_processes_are_refused(target, monkeypatch):
    with Feed(target.replay(8, num_envs=2)) as feed:
        with monkeypatch.context() as patched:
            patched.setattr("sys.platform", "win32")
            here, elsewhere = writer_of(feed, "direct", 0), writer_of(feed, "queued", 1)
        here.add({"obs": 1})
        with pytest.raises(RuntimeError, match="needs Linux"):
            elsewhere.add({"obs": 1})
        assert feed.inserted == 1 and not threads_named("gpureplay-feed")


@needs_linux
def test_a_feed_that_is_dropped_closes(target):
    writer = writer_of(feed := Feed(target.replay(8)), "queued")
    writer.add({"obs": 1})
    del feed
    gc.collect()
    wait_until(lambda: not threads_named("gpureplay-feed"))
    with pytest.raises(RuntimeError, match="closed"):
        writer.add({"obs": 1})


@needs_linux
def test_an_error_in_storing_reaches_the_learner_and_the_writers(target):
    with Feed(target.replay(8)) as feed:
        writer = writer_of(feed, "queued")
        with mock.patch.object(WritingHandle, "write", side_effect=OSError("the card fell out")):
            writer.add({"obs": 1})
            with pytest.raises(RuntimeError, match=r"failed.*the card fell out"):
                writer.close()
        with pytest.raises(RuntimeError, match="the card fell out") as caught:
            feed.sample(1)
        assert isinstance(caught.value.__cause__, OSError)


@every_way
def test_a_call_inside_a_call_is_refused(target, way):
    class Meddling:
        def __array__(self, dtype=None, copy=None):
            writer.close()

    with Feed(target.replay(8)) as feed, writer_of(feed, way) as writer:
        with pytest.raises(RuntimeError, match="inside another of its calls"):
            writer.add({"obs": Meddling()})
        writer.add({"obs": 1})
    assert feed.inserted == 1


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
