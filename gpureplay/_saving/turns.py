"""Lets processes take turns at a checkpoint's path, so that each can look at what the one before has put there."""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def turn_at(path: str | os.PathLike[str]) -> Iterator[None]:
    """It locks a file beside the checkpoint, which lasts only for the turn. The lock ends with a killed process."""
    if sys.platform == "win32":  # It has no such locks.
        yield
        return
    target = Path(os.path.realpath(path))
    name = target.with_name(f".gpureplay-{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    while True:
        with open(name, "ab") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks either.
                fcntl.lockf(file, fcntl.LOCK_EX)
            if _is_named(file.fileno(), name):  # Otherwise the previous holder has removed it meanwhile.
                try:
                    yield
                finally:
                    name.unlink(missing_ok=True)
                return


def _is_named(descriptor: int, name: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), name.stat())
    except OSError:
        return False
