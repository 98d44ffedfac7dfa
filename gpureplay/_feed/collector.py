"""The learner's thread that moves the rows of other processes into the buffer."""

import array
import contextlib
import mmap
import os
import secrets
import select
import socket
import threading
import time
import weakref
from dataclasses import dataclass

from . import sockets
from .hub import Hub, Message, WriterSession, count_in
from .leases import Leases
from .listener import TOO_MANY_FILES, Listener
from .queue import Queue
from .waiting import SHORTEST_ANSWER

# Milliseconds between passes over the queues. Rows gather meanwhile, so that many calls become one write.
_PERIOD, _SHORT_PERIOD = 10, 1
_PEERS_A_PERIOD = 256  # With more, periods grow, so that passes take no larger a share of the time.
_TURN = 256  # the most messages of one peer, or new connections, that are taken before the others have their turn
MOST_STRANGERS = 16  # connections that have yet to greet; each holds one of the learner's descriptors


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    session: WriterSession | None = None
    queue: Queue | None = None

    def send(self, message: Message) -> None:
        """It never raises, since any thread may call it. A peer that cannot be reached is seen to have hung up."""
        try:
            sockets.send(self.connection, message)
        except OSError:
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLHUP)
        return bool(poll.poll(0))


class Collector:
    """Only its thread touches the queues, so Ctrl-C cannot come between a write and the note of it.

    Whatever a peer sends or leaves unsent ends at most its own connection. Once the hub is closed, the thread stores
    what is queued, and ends.
    """

    def __init__(self, hub: Hub, leases: Leases) -> None:
        self._hub, self._leases = hub, leases
        self.address = f"\0gpureplay-feed-{secrets.token_hex(16)}"
        self._listener = Listener(self.address)
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poll = select.epoll()
        self._poll.register(self._listener, select.EPOLLIN)
        self._poll.register(self._wakeup, select.EPOLLIN)
        self._peers: dict[int, _Peer] = {}  # by descriptor
        self._strangers: dict[_Peer, float] = {}  # when each must have greeted, the earliest first
        self._receive = sockets.Receiver()
        hub.on_drain_request = self._wake
        _collectors.add(self)
        self.thread = threading.Thread(target=self._run, name="gpureplay-feed", daemon=True)
        self.thread.start()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # it is awake already, or has ended
            self._waker.send(b"!")

    def unmap_queues(self) -> None:
        for peer in self._peers.values():
            peer.queue = None

    def _run(self) -> None:
        try:
            while self._hub.closed is None:
                self._serve_a_while()
        except BaseException as error:
            self._hub.close(error)
        for peer in list(self._peers.values()):
            self._drop(peer, {"ended": self._hub.closed})
        for own in (self._listener, self._wakeup, self._waker, self._poll):
            own.close()

    def _serve_a_while(self) -> None:
        period = _SHORT_PERIOD if time.monotonic() < self._hub.drain_often_until else _PERIOD
        pass_at = time.monotonic() + period / 1000 * max(1, len(self._peers) / _PEERS_A_PERIOD)
        while (left := pass_at - time.monotonic()) > 0:
            for descriptor, _ in self._poll.poll(left if self._peers else None):
                if descriptor == self._wakeup.fileno():
                    self._wakeup.recv(4096)
                    pass_at = 0
                elif descriptor == self._listener.fileno():
                    self._accept()
                elif descriptor in self._peers:
                    self._serve(self._peers[descriptor])
        self._dismiss_strangers()
        for peer in self._peers.values():
            self._drain(peer)

    def _drain(self, peer: _Peer) -> None:
        if peer.session is not None and peer.queue is not None and len(peer.queue):
            with self._hub.lock:
                self._hub.drain(peer.session, peer.queue)

    def _accept(self) -> None:
        for connection in self._listener.accept(_TURN):
            try:
                self._poll.register(connection, select.EPOLLIN)
            except OSError:  # The system limits these too.
                connection.close()
                continue
            peer = self._peers[connection.fileno()] = _Peer(connection)
            self._strangers[peer] = time.monotonic() + SHORTEST_ANSWER
            self._dismiss_strangers()

    def _dismiss_strangers(self) -> None:
        """A writer that was merely slow to greet connects again."""
        for peer, deadline in list(self._strangers.items()):
            if len(self._strangers) > MOST_STRANGERS or deadline < time.monotonic():
                self._serve(peer)
                if peer in self._strangers:
                    self._drop(peer, {"again": True})

    def _serve(self, peer: _Peer) -> None:
        try:
            if peer.session is not None:
                self._answer(peer, peer.session)
            elif (greeting := self._receive(peer.connection)) is not None:
                self._shake_hands(peer, greeting)
        except EOFError:
            self._drop(peer, {"ended": "the writer's process has ended"})
        except Exception as error:
            self._drop(peer, {"ended": f"the feed has dropped this connection, after {error!r:.500}"})

    def _shake_hands(self, peer: _Peer, greeting: Message) -> None:
        """Any process of this user can connect, and only one with a writer's token gets further."""
        with self._hub.lock:
            try:
                lease = self._leases.find(str(greeting.get("token")))
            except RuntimeError as error:
                return self._drop(peer, {"ended": str(error)})
            if lease.used_elsewhere:
                return self._drop(peer, {"again": True, "busy": True})
            peer.session = self._leases.open_session(lease, peer.send)
            peer.session.has_hung_up = peer.has_hung_up
            del self._strangers[peer]
            peer.send(self._hub.handshake(peer.session))

    def _answer(self, peer: _Peer, session: WriterSession) -> None:
        request = None  # the writer has given up on all but its latest
        for _ in range(_TURN):
            descriptors = array.array("i")
            try:
                if (message := self._receive(peer.connection, descriptors)) is None:
                    break
                if message["kind"] == "queue":
                    peer.send({"number": count_in(message, "number"), **self._attach(peer, message, descriptors)})
                elif message["kind"] != "wake":
                    request = message
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
        self._drain(peer)
        if request is not None:
            with self._hub.lock:
                self._hub.answer(session, request)
        if session.ended is not None:
            self._drop(peer, {"ended": session.ended})

    def _attach(self, peer: _Peer, message: Message, descriptors: "array.array[int]") -> Message:
        """The writer queues nothing before the reply, and may try again after a refusal."""
        assert peer.session is not None
        shape, capacity = self._hub.queue_shape(peer.session), count_in(message, "capacity", 1)
        if not descriptors:  # The kernel had no room for it.
            return {"refusal": TOO_MANY_FILES}
        try:
            peer.queue = Queue(mmap.mmap(descriptors[0], shape.nbytes(capacity)), shape, capacity)
        except OSError as error:
            return {"refusal": f"{TOO_MANY_FILES} ({error})"}
        return {}

    def _drop(self, peer: _Peer, farewell: Message) -> None:
        if peer.queue is not None:
            peer.queue.end()
            self._drain(peer)
            peer.queue = None  # its memory is freed now, and not by some later garbage collection
        if peer.session is not None:
            self._hub.end(peer.session, farewell["ended"])  # first, so that no other thread sends it anything more
            farewell = {"ended": peer.session.ended}
        peer.send(farewell)
        self._poll.unregister(peer.connection)
        self._strangers.pop(peer, None)
        del self._peers[peer.connection.fileno()]
        peer.connection.close()


_collectors: "weakref.WeakSet[Collector]" = weakref.WeakSet()


def _unmap_inherited() -> None:
    """A forked actor would keep the queues of the others in memory after their deaths."""
    for collector in list(_collectors):
        collector.unmap_queues()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unmap_inherited)
