"""What the package exports, and what a long call leaves behind in a program that has no terminal."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gpureplay
from gpureplay import Feed, FeedWriter, Keys, ReplayBuffer, distributed

ROOT = Path(__file__).parents[2]
LONG_CALL = """
import multiprocessing, threading
from gpureplay import _progress
_progress._DELAY_SECONDS = 0
with _progress.counting("adding", "row") as advance:
    advance(1, None), advance(1, 2)
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""


def test_the_version_is_that_of_pyproject():
    [given] = re.findall(r"^version = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert re.fullmatch(r"\d+\.\d+\.\d+", gpureplay.__version__)
    assert given == f'"{gpureplay.__version__}"' or re.fullmatch(r'{ ?attr = "gpureplay.__version__" ?}', given)


def test_every_writer_is_a_feed_writer():
    keys = Keys(obs="observation")
    with Feed(ReplayBuffer(4, device="cpu", keys=keys)) as feed, feed.writer() as writer:
        assert isinstance(writer, FeedWriter) and writer.buffer_keys == keys
    assert issubclass(distributed.Writer, FeedWriter) and "FeedWriter" in gpureplay.__all__


def test_a_hidden_bar_starts_no_thread_and_leaves_the_start_method_open():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", LONG_CALL], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "adding" not in done.stderr, done.stderr
