"""Writers of each kind, and rows that say where they came from."""

import contextlib
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import torch

from tests.concurrency import PATIENCE

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="writers in other processes need Linux")
# A pickled copy takes the way of another process, through shared memory, even where it stays in this one.
every_way = pytest.mark.parametrize("way", ["direct", pytest.param("queued", marks=needs_linux)])
WIDTH = 500


def writer_of(feed, way, env=None):
    writer = feed.writer(env=env)
    return writer if way == "direct" else pickle.loads(pickle.dumps(writer))


def numbered(life, start, count):
    """Rows `start` onward of one actor's life. Every element of every field tells both."""
    codes = life * 10**6 + np.arange(start, start + count)
    return {"code": codes, "wide": np.repeat(codes[:, None], WIDTH, 1), "negated": -codes}


def whole_codes(batch):
    codes = batch["code"]
    assert (batch["wide"] == codes[..., None]).all() and (batch["negated"] == -codes).all(), "a row is torn"
    return codes.cpu().numpy()


def ids_of(buffer, env):
    ids = buffer.ids()
    return ids[ids % buffer.num_envs == env]


def assert_same_state(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert torch.equal(ours[name], value) if isinstance(value, torch.Tensor) else ours[name] == value, name


@contextlib.contextmanager
def running(method, function, *arguments):
    """A process, which is killed if it outlasts the block."""
    process = multiprocessing.get_context(method).Process(target=function, args=arguments, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def succeeds(process):
    process.join(PATIENCE)
    return process.exitcode == 0


def count_until_timeout(call):
    for count in range(10_000):
        try:
            call()
        except TimeoutError:
            return count
    raise AssertionError("it was never held back")
