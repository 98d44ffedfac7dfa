"""A Feed of a buffer on the GPU: actors that have none, threads that have rows there, and draws that do not wait."""

import contextlib

import pytest
import torch

from gpureplay import Feed, Field, Frames, Prioritized
from tests.concurrency import PATIENCE, run_together
from tests.feed.helpers import needs_linux, running, succeeds, writer_of
from tests.gpu.helpers import BATCH, ENVS, STACK, needs_a_gpu, rows
from tests.gpu.test_waits import no_waits

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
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


def on_a_side_stream(target):
    return torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" else contextlib.nullcontext()


def assert_right(batch):
    assert batch.mask.all()
    torch.testing.assert_close({name: value.cpu() for name, value in batch.items()}, rows_of(batch.ids.cpu()))


@needs_linux
def test_processes_and_a_thread_feed_a_learner_on_a_stream_of_its_own(target):
    def learn():
        with on_a_side_stream(target):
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
        with no_waits(target):
            writer.add(steps[2], priorities=priorities)
            batch = feed.sample(BATCH)
    assert_right(batch)


def test_capture_is_refused(target):
    needs_a_gpu(target)
    step = rows_of(target.tensor(range(ENVS)))
    with Feed(make(target)) as feed, feed.writer() as writer:
        writer.add(step)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step["half"].add_(1)  # torch warns of an empty graph
            for call in (lambda: writer.add(step), lambda: feed.sample(BATCH)):
                with pytest.raises(RuntimeError, match="cannot be captured"):
                    call()
    assert (feed.inserted, feed.sampled) == (ENVS, 0)
