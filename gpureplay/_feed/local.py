"""The writer that `Feed.writer` returns, for a thread or another process of the same machine."""

import mmap
import os
import select
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._schema.settings import Settings
from . import sockets
from .hub import Hub, Message
from .leases import EnvLease, Leases
from .queue import Queue, QueueLayout
from .transports import DirectTransport, QueuedTransport, Transport, raise_refusal
from .waiting import SHORTEST_ANSWER, holding, next_sleep, with_time_to_answer
from .writer import FeedWriter

SHARED_MEMORY = "/dev/shm"
_SHARE = 16  # a queue takes at most this fraction of what is free there
_GONE = "the feed is closed, or the learner's process has ended"
_IN_USE = "another process is using a copy of this writer, and two would mix their streams: give each actor its own"


class LearnerSide(NamedTuple):
    """What only the learner's own copy of a writer has."""

    feed: object  # which closes when it is dropped
    hub: Hub
    leases: Leases
    lease: EnvLease


class LocalWriter(FeedWriter):
    """A copy holds only an address and a token, and connects at its first call."""

    def __init__(
        self,
        settings: Settings,
        env_axis: tuple[int, ...],
        address: str | None,
        token: str,
        learner: LearnerSide | None = None,
    ) -> None:
        super().__init__()
        self._settings, self._env_axis, self._address, self._token = settings, env_axis, address, token
        self._learner = learner
        _writers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._closed:
            raise RuntimeError("the writer is closed, so it cannot be sent anywhere")
        if self._learner is not None:
            self._learner.lease.original = None
        return LocalWriter, (self._settings, self._env_axis, self._address, self._token)

    def __repr__(self) -> str:
        return f"<writer of a Feed, num_envs={self.num_envs}{', closed' * self._closed}>"

    def _describe(self) -> tuple[Settings, tuple[int, ...]]:
        return self._settings, self._env_axis

    def _connect(self, deadline: float) -> Transport:
        if self._learner is None:
            if self._address is None:
                raise RuntimeError("a writer in another process needs Linux; here, use it on a thread, or use ranks")
            return ProcessTransport(self._address, self._token, deadline)
        _, hub, leases, lease = self._learner
        if lease.used_elsewhere:  # by a copy that may be about to end
            hub.waiters.wait_briefly(lambda: not lease.used_elsewhere, SHORTEST_ANSWER)
        with holding(hub.lock, deadline):
            if leases.find(self._token).used_elsewhere:
                raise RuntimeError(_IN_USE)
            lease.thread = threading.current_thread()
            return DirectTransport(hub, leases.open_session(lease))

    def _close_unused(self, deadline: float) -> None:
        if self._learner is not None:
            self._learner.lease.original = None

    def after_fork(self) -> None:
        """In a forked child, become a copy such as unpickling gives."""
        closed, self._learner = self._closed, None
        FeedWriter.__init__(self)
        self._closed = closed


_writers: "weakref.WeakSet[LocalWriter]" = weakref.WeakSet()


def _after_fork() -> None:
    for writer in list(_writers):
        writer.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ProcessTransport(QueuedTransport):
    """The queue is shared memory, and a socket carries the requests."""

    def __init__(self, address: str, token: str, deadline: float) -> None:
        super().__init__()
        self._next_message, deadline = sockets.Receiver(), with_time_to_answer(deadline)
        patience = time.monotonic() + SHORTEST_ANSWER  # for a copy that is about to end
        while "again" in (reply := self._greet(address, token, deadline)):
            if "busy" in reply and time.monotonic() > patience:
                raise RuntimeError(_IN_USE)
            if "busy" not in reply and time.monotonic() > deadline:
                raise TimeoutError("the call timed out: the learner's process is stopped, or busy with the buffer")
            time.sleep(0.01)
        if "ended" in reply:
            raise RuntimeError(reply["ended"])
        self.take_handshake(reply)

    def _greet(self, address: str, token: str, deadline: float) -> Message:
        """On a new connection, which stays open only if the reply is a handshake."""
        self._connection = sockets.make()
        self._close = weakref.finalize(self, self._connection.close)
        self._close.atexit = False
        reply: Message = {"again": True}
        try:
            if not sockets.connect(self._connection, address):
                return reply
            if sockets.user_of(self._connection) not in (0, os.geteuid()):  # Anyone can take a closed feed's name.
                raise RuntimeError(f"{_GONE}, or is another user's")
            self._post({"token": token}, deadline)
            reply = self._receive(deadline) or reply
        except ConnectionError:
            raise RuntimeError(f"{_GONE}, or is on another machine") from None
        finally:
            if "description" not in reply:
                self._close()
        return reply

    def _wait(self, event: int, deadline: float) -> bool:
        """False once the deadline has passed."""
        if seconds := next_sleep(deadline):
            poll = select.poll()
            poll.register(self._connection, event)
            poll.poll(1000 * seconds)
        return bool(seconds)

    def _post(self, message: Message, deadline: float, descriptors: Sequence[int] = ()) -> None:
        while not sockets.send(self._connection, message, descriptors) and self._wait(select.POLLOUT, deadline):
            pass

    def _receive(self, deadline: float) -> Message | None:
        try:
            while (message := self._next_message(self._connection)) is None:
                if not self._wait(select.POLLIN, deadline):
                    break
        except EOFError:
            return {"ended": _GONE}
        return message

    def _make_queue(self, shape: QueueLayout, deadline: float) -> Queue:
        """In a file without a name, which ends with its last user. Its pages are reserved, so touching them is safe."""
        capacity = shape.capacity(shutil.disk_usage(SHARED_MEMORY).free // _SHARE)
        size = shape.nbytes(capacity)
        with tempfile.TemporaryFile(dir=SHARED_MEMORY, buffering=0) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise MemoryError(
                    f"the writer's queue needs {size:,} bytes of {SHARED_MEMORY}: {error.strerror}. Free some, or make "
                    "it larger, as with docker run --shm-size"
                ) from None
            queue = Queue(mmap.mmap(file.fileno(), size), shape, capacity)
            self._post(self._numbered("queue", capacity=capacity), deadline, [file.fileno()])
        raise_refusal(self._await_reply(deadline, "the call timed out"))
        return queue

    def _hang_up(self) -> None:
        self._close()
