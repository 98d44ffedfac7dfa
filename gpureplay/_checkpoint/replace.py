"""Replaces a checkpoint so that its path holds the old one or the new one, whole, at every moment."""

import contextlib
import errno
import os
import re
import secrets
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .file import is_checkpoint

if sys.platform != "win32":
    import fcntl

_UNLOCKED_SECONDS = 60  # a save makes its partial file, then locks it, and only then writes to it


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of what it links to, if the block ends without an error."""
    target = Path(os.path.realpath(path))
    mode = _replaceable_mode(target)
    # A digest stands for the target's name, which may be as long as a name can be.
    prefix = f".gpureplay-{zlib.crc32(os.fsencode(target.name)):08x}-"
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # some network file systems have no locks, and some no modes
                    fcntl.flock(file, fcntl.LOCK_EX)
                if mode is not None:
                    with contextlib.suppress(OSError):
                        os.chmod(partial, mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            _replaceable_mode(target)  # a long write gives others time to put something there
            if sys.platform == "win32":  # cannot rename an open file; elsewhere the lock must outlast the name
                file.close()
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _replaceable_mode(target: Path) -> int | None:
    """The permissions of the checkpoint or empty file at `target`, or None. Raises for anything else there."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "a checkpoint is one file, and this is a directory", str(target))
    if stat.S_ISREG(status.st_mode):
        with open(target, "rb") as file:
            if not status.st_size or is_checkpoint(file):
                return stat.S_IMODE(status.st_mode)
    raise FileExistsError(errno.EEXIST, "save replaces only gpureplay checkpoints, and this is not one", str(target))


def _remove_abandoned(directory: Path, prefix: str) -> None:
    """Free the space that killed saves to the same path hold. A running save's file is locked."""
    for name in os.listdir(directory):
        if not re.fullmatch(re.escape(prefix) + r"[0-9a-f]{16}\.partial", name):
            continue
        with contextlib.suppress(OSError):  # in use, or gone, or not ours to remove
            status = (directory / name).lstat()
            if not stat.S_ISREG(status.st_mode):
                continue
            with open(directory / name, "rb") as file:
                if not (is_checkpoint(file) if status.st_size else time.time() - status.st_mtime > _UNLOCKED_SECONDS):
                    continue
                if sys.platform != "win32":  # there the unlink itself fails while the file is open
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            (directory / name).unlink()


def _sync_directory(directory: Path) -> None:
    """Make the rename outlast a power cut, where the system has a way."""
    if sys.platform == "win32":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
