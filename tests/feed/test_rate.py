"""Who waits, and when, with real threads and queues."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpureplay import EmptyBufferError, Feed, Image, Keys, Prioritized, ReplayBuffer
from tests.concurrency import PATIENCE, run_together, wait_until

from .helpers import count_until_timeout, every_way, needs_linux, writer_of


def rows(count):
    return {"obs": np.zeros(count, np.float32)}


@every_way
def test_each_side_stops_at_slack(target, way):
    with Feed(target.replay(100), samples_per_insert=2, min_size=10, slack=12) as feed, writer_of(feed, way) as writer:
        writer.extend(rows(9))
        writer.flush()
        with pytest.raises(TimeoutError, match="min_size needs 1 more"):
            feed.sample(1, timeout=0.01)
        assert count_until_timeout(lambda: writer.add({"obs": 0}, timeout=0)) == 1 + 12 // 2
        writer.flush()
        assert count_until_timeout(lambda: feed.sample((2, 2), timeout=0)) == 2 * 12 // 4
        with pytest.raises(TimeoutError, match="samples_per_insert=2 by more than slack=12"):
            feed.sample(1, timeout=0.01)
        assert count_until_timeout(lambda: writer.extend(rows(3), timeout=0.01)) == 2 * 12 // (2 * 3)
        with pytest.raises(TimeoutError, match="added nothing: samples_per_insert"):
            writer.extend(rows(1), timeout=0)
        writer.flush()
        assert (feed.inserted, feed.sampled, len(feed.buffer)) == (28, 24, 28)


@every_way
def test_masked_rows_do_not_count(target, way):
    buffer = target.replay(100, num_envs=4)
    with Feed(buffer, samples_per_insert=1, min_size=0, slack=5) as feed, writer_of(feed, way) as writer:
        assert count_until_timeout(lambda: writer.add(rows(4), mask=np.arange(4) == 2, timeout=0)) == 5
        writer.add(rows(4), mask=False, timeout=0)
        writer.end_episodes(timeout=0)
    assert feed.inserted == len(buffer) == 5


@settings(max_examples=settings().max_examples * 2 // 5)
@given(
    st.lists(st.tuples(st.sampled_from(["direct", "queued"]), st.integers(1, 60)), min_size=1, max_size=3),
    st.lists(st.integers(1, 200), min_size=1, max_size=2),
    st.sampled_from([0.3, 1, 8]),
    st.integers(0, 100),
    st.none() | st.integers(0, 10) | st.integers(0, 2000),
)
@needs_linux
def test_writers_and_learners_of_any_sizes_keep_moving_and_keep_the_ratio(target, actors, batches, ratio, least, slack):
    buffer = target.replay(300, num_envs=3)
    feed, leads = Feed(buffer, ratio, least, slack), []
    writers = [writer_of(feed, way, env) for env, (way, _) in enumerate(actors)]
    unfinished = [*batches]

    def act(writer, chunk):
        with pytest.raises(RuntimeError, match="the feed is closed"), writer:
            while True:
                writer.extend(rows(chunk), timeout=PATIENCE / 2)

    def learn(batch):
        for _ in range(8):
            feed.sample(batch, timeout=PATIENCE / 2)
            with buffer._store.lock:
                leads.append((feed.inserted - least) * ratio - feed.sampled)
        unfinished.remove(batch)
        if not unfinished:
            feed.close()

    with feed:
        acting = [lambda w=writer, c=chunk: act(w, c) for writer, (_, chunk) in zip(writers, actors, strict=True)]
        run_together(*acting, *(lambda b=batch: learn(b) for batch in batches))
    write, draw = max(chunk for _, chunk in actors) * ratio, max(batches)
    band = max(least * ratio / 10, 2 * write, 2 * draw) if slack is None else slack
    assert max(map(abs, leads)) <= band + (0 if band >= write + draw else max(write, draw)) + 1e-3
    assert feed.sampled == 8 * sum(batches) and feed.inserted == buffer.added


@needs_linux
def test_an_idle_writer_blocks_nobody_and_gives_its_credit_back(target):
    with Feed(target.replay(400, num_envs=2), samples_per_insert=1, min_size=0, slack=100) as feed:
        idle, busy = writer_of(feed, "queued", 0), writer_of(feed, "queued", 1)
        for _ in range(16):
            idle.add({"obs": 0.0})
        for _ in range(5):
            assert count_until_timeout(lambda: busy.add({"obs": 0.0}, timeout=0)) > 50
            busy.flush()
            assert count_until_timeout(lambda: feed.sample(10, timeout=0)) > 5
        idle.flush()
        count_until_timeout(lambda: busy.add({"obs": 0.0}, timeout=0))
        busy.flush()
        assert feed.inserted - feed.sampled == 100


@needs_linux
def test_a_limited_process_seldom_has_to_ask(target, monkeypatch):
    with Feed(target.replay(400), samples_per_insert=1, min_size=0, slack=1000) as feed:
        asked, ask = [], feed._hub.ask
        monkeypatch.setattr(feed._hub, "ask", lambda *arguments: asked.append(ask(*arguments)))
        with writer_of(feed, "queued") as writer:
            for _ in range(1000):
                writer.add({"obs": 0.0})
    assert feed.inserted == 1000 and len(asked) < 20


@every_way
@pytest.mark.parametrize("need", ["window", "distinct"])
def test_writers_pass_the_limit_while_there_is_nothing_to_draw(target, way, need):
    buffer = target.sequences(100, 30, boundary="inside") if need == "window" else target.replay(100)
    with Feed(buffer, samples_per_insert=40, slack=80) as feed, writer_of(feed, way) as writer:
        draw = {"batch_size": 1} if need == "window" else {"batch_size": 30, "replace": False}
        with pytest.raises(TimeoutError):
            feed.sample(timeout=0, **draw)
        batches = []
        run_together(
            lambda: [writer.add({"obs": t}) for t in range(30)],
            lambda: batches.append(feed.sample(fields=iter(["obs"]), **draw)),
        )
    assert sorted(batches[0]["obs"].flatten().tolist()) == [*range(30)]
    assert feed.sampled == draw["batch_size"]


def test_a_timeout_says_why_there_is_nothing_to_draw(target):
    with Feed(target.sequences(100, 30, boundary="inside")) as feed:
        feed.writer().extend(rows(5))
        with pytest.raises(TimeoutError, match="no window of 30 steps"):
            feed.sample(1, timeout=0.01)
        with pytest.raises(EmptyBufferError, match="among"):
            feed.sample(1, among=[])
        assert feed.sampled == 0


def test_a_buffer_that_was_cleared_is_waited_for_too(target):
    buffer = target.sequences(100, 3, boundary="inside")
    buffer.extend(rows(3))
    buffer.sample(1)
    buffer.clear()
    buffer.extend(rows(1))
    with Feed(buffer) as feed:
        with pytest.raises(TimeoutError):
            feed.sample(1, timeout=0.01)
        feed.writer().extend(rows(3))
        assert feed.sample(1, timeout=0).mask.all()
    buffer.check()


def test_a_draw_notices_what_is_done_to_the_buffer_itself(target):
    buffer = target.replay(8, priority=Prioritized(eps=0))
    buffer.add({"obs": 1}, priorities=0)
    with Feed(buffer) as feed:

        def revive():
            wait_until(lambda: feed._limit.starved)
            buffer.update_priorities([0], [1.0])

        run_together(lambda: feed.sample(1), revive)
        assert feed.sampled == 1


def test_options_are_passed_on_and_a_draw_that_fails_does_not_count(target):
    ours, theirs = (target.replay(8, priority=Prioritized(), keys=Keys(next_obs=None)) for _ in "12")
    steps = {"obs": torch.arange(72, dtype=torch.uint8).view(8, 3, 3), "reward": torch.ones(8), "terminated": False}
    options = {"n_step": 2, "gamma": 0.5, "images": {"obs": Image(shift=1)}, "fields": ["obs"], "uniform": True}
    theirs.extend(steps)
    with Feed(ours, samples_per_insert=8) as feed:
        feed.writer().extend(steps)
        with pytest.raises(ValueError, match="gamma"):
            feed.sample(4, n_step=2)
        batch = feed.sample((2, 3), **options)
        assert torch.equal(batch["obs"], theirs.sample((2, 3), **options)["obs"])
        assert feed.sample((2, 3), out=batch, **options) is batch and feed.sampled == 12


@pytest.mark.filterwarnings("ignore:Guards may run slower on Python 3.13.0")  # torch's, for any object
def test_a_compiled_step_may_draw(target):
    with Feed(target.replay(8)) as feed:
        writer = feed.writer()

        @torch.compile(backend="eager")
        def step(obs):
            writer.add({"obs": obs + 1})
            batch = feed.sample(4)
            return (batch["obs"] * batch.weights).sum()

        assert [step(target.tensor(1.0)).item() for _ in range(3)] == [8] * 3
    assert (feed.inserted, feed.sampled) == (3, 12)


@every_way
@pytest.mark.parametrize("waiter", ["writer", "learner"])
def test_closing_ends_a_wait(target, way, waiter):
    feed = Feed(target.replay(8), samples_per_insert=1, slack=2)
    writer, limit = writer_of(feed, way), feed._limit
    writer.add({"obs": 0.0})

    def wait():
        with pytest.raises(RuntimeError, match="the feed is closed"):
            feed.sample(5) if waiter == "learner" else writer.extend(rows(5))

    def close():
        wait_until(lambda: limit._refused_sample or limit._refused_write)
        feed.close()

    run_together(wait, close)
    assert (feed.inserted, feed.sampled) == (1, 0)


@every_way
@pytest.mark.parametrize(("held", "missing"), [(500, 0), (20, 30)])
def test_a_feed_on_a_loaded_buffer_resumes_without_a_burst(target, tmp_path, way, held, missing):
    saved = target.replay(1000)
    saved.extend(rows(held))
    saved.save(tmp_path / "replay")
    buffer = ReplayBuffer.load(tmp_path / "replay", target.device, backend=target.backend)
    with Feed(buffer, samples_per_insert=4, min_size=50, slack=40) as feed, writer_of(feed, way) as writer:
        draws = count_until_timeout(lambda: feed.sample(8, timeout=0))
        assert draws == (0 if missing else 40 // 8)
        assert count_until_timeout(lambda: writer.add({"obs": 0}, timeout=0)) == missing + (40 + 8 * draws) // 4
