"""Short JSON messages between the processes of one Linux machine.

The sockets have abstract names, so no file is left behind. The kernel closes them when a process ends, however
it ends, which is how each side learns of the other's death.
"""

import array
import contextlib
import errno
import json
import mmap
import os
import socket
import struct
import weakref
from collections.abc import Callable, Sequence

from .._store.locks import fork_safe_lock
from .hub import Message

_MOST_BYTES = 1 << 20  # of a message; the longest describe a schema
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_making = fork_safe_lock()  # take no other lock with it


def _close_inherited() -> None:
    """A forked child's copy would hide its parent's death."""
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _new() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def make(maker: Callable[[], socket.socket] = _new) -> socket.socket:
    """One that never blocks, and stays in this process."""
    with _making:
        made = maker()
        _sockets.add(made)
    made.setblocking(False)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MOST_BYTES)
    return made


def connect(connection: socket.socket, address: str) -> bool:
    """False if the listener's backlog has stayed full for a second. Only a call that blocks has a turn at its room."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 1, 0))
    connection.setblocking(True)
    try:
        connection.connect(address)
        connection.getpeername()  # A signal can end the wait without an error.
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
            raise
        return False
    connection.setblocking(False)
    return True


def user_of(connection: socket.socket) -> int:
    """The effective user id of the process at the other end, as the kernel noted it when that connected or listened."""
    credentials = struct.Struct("iII")  # its process, user and group
    return int(credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[1])


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> bool:
    """False if there is no room for it yet. A peer that has gone shows in `receive`."""
    data = json.dumps(message).encode()
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    try:
        with contextlib.suppress(ConnectionError):
            connection.sendmsg([data], rights, socket.MSG_NOSIGNAL)
    except BlockingIOError:
        return False
    return True


class Receiver:
    """For one thread."""

    def __init__(self) -> None:
        self._room = memoryview(mmap.mmap(-1, _MOST_BYTES, mmap.MAP_PRIVATE))  # only the pages in use cost memory

    def __call__(self, connection: socket.socket, descriptors: "array.array[int] | None" = None) -> Message | None:
        """The next message, or None if there is none yet.

        Args:
            descriptors: It gets the one that came with the message, which the caller must close even after an error.
                Without it, the kernel discards any.

        Raises:
            EOFError: The peer has gone, and all that it sent has been received.
            ValueError, RecursionError: What it sent is no message.
        """
        room = 0 if descriptors is None else socket.CMSG_LEN(descriptors.itemsize)
        try:
            size, extras, flags, _ = connection.recvmsg_into([self._room], room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # it left messages of ours unread. This is said once, ahead of its own.
            return self(connection, descriptors)
        if descriptors is not None and extras:
            descriptors.frombytes(extras[0][2])
        if not size:
            raise EOFError
        if flags & socket.MSG_TRUNC or not isinstance(message := json.loads(self._room[:size].tobytes()), dict):
            raise ValueError(f"a message must be a JSON object of at most {_MOST_BYTES:,} bytes")
        return message
