"""A Feed of a buffer on the GPU: actors that have none, threads that have rows there, and draws that do not wait."""

import contextlib

import pytest
import torch

from gpureplay import BufferFault, Feed, Field, Frames, Prioritized
from tests.concurrency import PATIENCE, run_together, wait_until
from tests.feed.helpers import count_until_timeout, needs_linux, running, succeeds, writer_of
from tests.gpu.helpers import BATCH, ENVS, STACK, new_stream, no_waits, rows
from tests.manual import BLOCKS

STEPS, CHUNK = 90, 15


def make(target):
    options = {"frames": Frames(STACK, spare=1.0), "fields": {"half": Field(store=torch.bfloat16)}}
    return target.replay(ENVS * STEPS, num_envs=ENVS, priority=Prioritized(), **options)


def rows_of(ids):
    return rows(ids) | {"half": (ids % 64).float()}


def act(writer, env, device):
    with writer:
        for start in range(0, STEPS, CHUNK):
            ids = torch.arange(start, start + CHUNK, device=device) * ENVS + env
            writer.extend(rows_of(ids), priorities=ids + 1, mask=ids >= 0)


def act_without_a_gpu(writer, env):
    act(writer, env, "cpu")
    assert not torch.cuda.is_initialized()


def assert_right(batch):
    assert batch.mask.all()
    torch.testing.assert_close({name: value.cpu() for name, value in batch.items()}, rows_of(batch.ids.cpu()))


@needs_linux
@pytest.mark.slow
def test_processes_and_a_thread_feed_a_learner_on_a_stream_of_its_own(target):
    def learn():
        with new_stream():
            for _ in range(ENVS * STEPS * 4 // BATCH):
                assert_right(feed.sample(BATCH, timeout=PATIENCE))

    buffer = make(target)
    buffer.extend(rows_of(torch.arange(0)), env=0)
    with (
        Feed(buffer, samples_per_insert=4, min_size=0, slack=100) as feed,
        running("spawn", act_without_a_gpu, feed.writer(env=0), 0) as spawned,
        running("fork", act, feed.writer(env=1), 1, "cpu") as forked,
    ):
        run_together(learn, lambda: act(feed.writer(env=2), 2, target.device))
        assert succeeds(spawned) and succeeds(forked)
    ids = buffer.ids()
    assert ids.tolist() == [*range(ENVS * STEPS)] and buffer.priorities(ids).tolist() == (ids + 1).tolist()
    assert_right(buffer.get(ids))
    buffer.check()


@needs_linux
def test_a_queued_writer_takes_rows_from_the_device(target):
    with Feed(buffer := make(target)) as feed:
        act(writer_of(feed, "queued", 1), 1, target.device)
    assert_right(buffer.get(buffer.ids()))
    assert len(buffer) == STEPS


def test_a_threads_write_and_a_draw_do_not_wait(target):
    steps = [rows_of(t * ENVS + target.tensor(range(ENVS))) for t in range(3)]
    priorities = target.tensor([1.0] * ENVS)
    with Feed(make(target), samples_per_insert=BATCH) as feed, feed.writer() as writer:
        for step in steps[:2]:
            writer.add(step, priorities=priorities)
            feed.sample(BATCH)
        with no_waits():
            writer.add(steps[2], priorities=priorities)
            batch = feed.sample(BATCH)
    assert_right(batch)


def test_capture_is_refused(target):
    step = rows_of(target.tensor(range(ENVS)))
    with Feed(make(target)) as feed, feed.writer() as writer:
        writer.add(step)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step["half"].add_(1)  # torch warns of an empty graph
            for call in (lambda: writer.add(step), writer.end_episodes, lambda: feed.sample(BATCH)):
                with pytest.raises(RuntimeError, match="cannot be captured"):
                    call()
    assert (feed.inserted, feed.sampled) == (ENVS, 0)


def test_a_threads_write_with_a_mask_on_the_gpu_waits_only_where_a_limit_needs_its_count(target):
    step, mask = {"x": target.tensor(range(ENVS))}, target.tensor([True, False, True])
    with Feed(buffer := target.replay(99, num_envs=ENVS), min_size=5) as feed, feed.writer() as writer:
        writer.add(step, mask=mask)
        with no_waits(), new_stream():
            writer.add(step, mask=mask)
        with pytest.raises(TimeoutError, match="min_size needs 1 more"):
            feed.sample(1, timeout=0)
        writer.add(step)
        feed.sample(1, timeout=0)
        with no_waits():
            writer.add(step, mask=mask)
            writer.extend({"x": step["x"][None].expand(4, -1)}, mask=mask[None].expand(4, -1))
            feed.sample(1)
    assert feed.inserted == len(buffer) == 17
    with Feed(buffer, samples_per_insert=1, min_size=0, slack=5) as feed, feed.writer() as writer:
        assert count_until_timeout(lambda: writer.add(step, mask=mask, timeout=0)) == 2
        writer.add(step, mask=mask & False, timeout=0)
        assert feed.inserted == 4


def test_a_thread_gives_a_wider_integer_tensor_without_a_wait(target):
    fits, misfit = target.tensor(5), target.tensor(2**15)
    with Feed(buffer := target.replay(4, fields={"x": Field(dtype=torch.int16)})) as feed, feed.writer() as writer:
        writer.add({"x": fits})
        buffer.check()
        with no_waits():
            writer.add({"x": misfit})
    with pytest.raises(BufferFault, match="cannot hold"):
        buffer.check()


def act_until_closed(writer):
    with contextlib.suppress(RuntimeError), writer:
        while True:
            writer.add({"obs": 1.0})
            writer.flush()


@needs_linux
def test_the_manuals_way_to_capture_while_actors_write(target):
    recipe = BLOCKS["actors"]["On a GPU"]
    total = target.tensor(0.0)

    def update(batch):
        total.add_(batch["obs"].sum())
        if torch.cuda.is_current_stream_capturing():
            inserted = feed.inserted
            wait_until(lambda: feed.inserted > inserted)
            run_together(lambda: len(feed.buffer))  # In torch's default mode, this wait would spoil the capture.

    with Feed(target.replay(8)) as feed, running("spawn", act_until_closed, feed.writer()):
        exec(recipe, {"feed": feed, "update": update, "torch": torch, "steps": 5})
    assert total.item() == (3 + 5) * 256
