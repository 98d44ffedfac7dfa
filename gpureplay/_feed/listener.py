"""The socket at which processes reach a feed. Its name is visible to every process of the machine."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from . import sockets

TOO_MANY_FILES = "the learner has too many open files to take another writer: raise its ulimit -n"
_OTHER_USER = "the feed belongs to another user: run the actor as the learner's user, or make it a rank"


class Listener:
    """It turns away other users, and everybody for as long as this process has no descriptor left."""

    def __init__(self, address: str) -> None:
        self._socket = sockets.make()
        self._socket.bind(address)
        self._socket.listen(socket.SOMAXCONN)
        self._spare = sockets.make()  # Closing it makes room to tell a writer that there is none.

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self, most: int) -> Iterator[socket.socket]:
        """Take up to `most` of the connections that wait, and give those that may stay."""
        for _ in range(most):
            try:
                connection = self._next()
            except BlockingIOError:
                return
            except OSError:
                return self._turn_away_for_want_of_room()
            if sockets.user_of(connection) == os.geteuid():
                yield connection
            else:
                _turn_away(connection, _OTHER_USER)

    def _next(self) -> socket.socket:
        return sockets.make(lambda: self._socket.accept()[0])

    def _turn_away_for_want_of_room(self) -> None:
        self._spare.close()
        try:
            _turn_away(self._next(), TOO_MANY_FILES)
        except OSError:  # Another thread has taken the room, and the connection that still waits must not cause a spin.
            time.sleep(0.001)
        with contextlib.suppress(OSError):
            self._spare = sockets.make()

    def close(self) -> None:
        self._socket.close()
        self._spare.close()


def _turn_away(connection: socket.socket, reason: str) -> None:
    """Nothing that it has sent is read."""
    with connection, contextlib.suppress(OSError):
        sockets.send(connection, {"ended": reason})
