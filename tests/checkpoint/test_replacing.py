"""The path holds the old checkpoint or the new one whatever happens, and nothing else is ever destroyed."""

import collections
import errno
import itertools
import os
import signal
import stat
import sys

import pytest
import safetensors.torch
import torch

from gpureplay import CheckpointError, ReplayBuffer
from gpureplay._checkpoint import replace
from gpureplay._checkpoint.file import write_state
from gpureplay_kernels.layout import FIRST, NEXT_MARK
from tests.behaviour.helpers import everything
from tests.checkpoint.helpers import counting

pytestmark = pytest.mark.needs("cpu")

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals, links or modes")


def rows_in(path):
    return everything(ReplayBuffer.load(path, "cpu"))["x"].tolist()


def kill_at_line(count):
    """SIGKILL this process before the `count`th line that it runs of the code that touches files."""
    lines, visits = itertools.count(), collections.Counter()
    watched = {write_state.__code__, replace.replacing.__wrapped__.__code__}

    def trace(frame, event, _):
        if event == "line":
            visits[frame.f_lineno] += 1
            if visits[frame.f_lineno] in (1, 2, 6) and next(lines) == count:  # a few turns of each loop
                os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code in watched else None

    sys.settrace(trace)


@posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_line_leaves_the_old_or_the_new_and_the_next_save_tidies_up(path, monkeypatch):
    monkeypatch.setattr(replace, "_UNLOCKED_SECONDS", -1)
    old, new, outcomes = counting(2), counting(3), []
    for line in itertools.count():
        old.save(path)
        assert os.listdir(path.parent) == [path.name]
        if not (child := os.fork()):
            try:
                kill_at_line(line)
                new.save(path)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        outcomes.append((rows_in(path), len(os.listdir(path.parent))))
        if not killed:
            break
    assert len(outcomes) > 40
    phases = [phase for phase, _ in itertools.groupby(outcomes)]
    assert phases == [([0, 1], 1), ([0, 1], 2), ([0, 1, 2], 1)]


@posix
def test_a_full_disk_at_any_size_keeps_the_old_checkpoint_and_frees_the_space(path):
    import resource

    new = counting(3000)
    new.save(path)
    size = path.stat().st_size
    counting(2).save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 7, 500, size // 2, size - 1):
        with pytest.raises(OSError) as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                new.save(path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert (rows_in(path), os.listdir(path.parent)) == ([0, 1], [path.name])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_a_failure_as_late_as_the_sync_keeps_the_old_checkpoint(error, path, monkeypatch):
    def fail(descriptor):
        raise error

    counting(2).save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        counting(3).save(path)
    assert (rows_in(path), os.listdir(path.parent)) == ([0, 1], [path.name])


@posix
def test_the_data_is_synced_before_the_rename_and_the_directory_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), path.exists())))
    counting(2).save(path)
    (file, renamed_first), (directory, renamed_then) = synced
    assert (file.st_ino, file.st_size, renamed_first) == (path.stat().st_ino, path.stat().st_size, False)
    assert (directory.st_ino, renamed_then) == (path.parent.stat().st_ino, True)


def test_a_state_that_could_not_be_loaded_never_replaces_a_checkpoint(path):
    counting(2).save(path)
    broken = counting(0)
    broken._store.ring.cursors[NEXT_MARK] ^= FIRST
    with pytest.raises(CheckpointError, match="cannot save"):
        broken.save(path)
    assert rows_in(path) == [0, 1]


@pytest.mark.parametrize(
    "contents",
    [
        b"x",
        b"notes on gpureplay.checkpoint.description" * 3,
        safetensors.torch.save({"w": torch.ones(9)}, {"gpureplay": "1"}),
    ],
    ids=["short", "text", "model"],
)
def test_a_foreign_file_is_not_replaced(contents, path):
    path.write_bytes(contents)
    with pytest.raises(FileExistsError, match="only gpureplay checkpoints"):
        counting(2).save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (contents, [path.name])


def test_a_foreign_file_that_appears_during_the_save_is_not_replaced(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: path.write_text("mine"))
    with pytest.raises(FileExistsError):
        counting(2).save(path)
    assert path.read_text() == "mine"


def test_a_directory_or_a_missing_one_is_refused(path):
    with pytest.raises(IsADirectoryError):
        counting(2).save(path.parent)
    with pytest.raises(FileNotFoundError):
        counting(2).save(path / "below")
    assert not os.listdir(path.parent)


def test_an_empty_file_or_a_damaged_checkpoint_is_replaced(path):
    counting(2).save(path)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in (0, 8, 30, 100, len(good) - 1)]
    for damaged in [b"", good[:36], good[:-1], *flipped]:
        path.write_bytes(damaged)
        counting(3).save(str(path))
        assert rows_in(path) == [0, 1, 2]


@posix
def test_links_permissions_and_pipes_are_kept(path):
    link, pipe = path.with_name("latest"), path.with_name("pipe")
    link.symlink_to(path.name)
    counting(2).save(link)
    path.chmod(0o600)
    counting(3).save(link)
    assert link.is_symlink()
    assert (rows_in(path), stat.S_IMODE(path.stat().st_mode)) == ([0, 1, 2], 0o600)
    os.mkfifo(pipe)
    with pytest.raises(FileExistsError):
        counting(2).save(pipe)
    with pytest.raises(CheckpointError):
        ReplayBuffer.load(pipe)


@posix
def test_the_longest_file_name_works(tmp_path):
    counting(2).save(tmp_path / ("n" * 255))
    assert rows_in(tmp_path / ("n" * 255)) == [0, 1]


def test_tidying_spares_a_running_save_and_files_that_only_look_like_ours(path):
    counting(2).save(path)
    contents = path.read_bytes()
    with replace.replacing(path) as running:
        running.write(contents)
        running.flush()
        stem = os.path.basename(running.name)[: -len("0123456789abcdef.partial")]
        foreign, just_made, abandoned = (path.with_name(f"{stem}{digit * 16}.partial") for digit in "012")
        foreign.write_text("mine")
        just_made.touch()
        abandoned.write_bytes(contents[:100])
        counting(3).save(path)
    assert rows_in(path) == [0, 1]
    assert set(path.parent.iterdir()) == {path, foreign, just_made}
