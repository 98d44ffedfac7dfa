"""The learner's thread that moves the rows of other processes into the buffer."""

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
from .hub import Hub, Message, WriterSession
from .leases import Leases
from .queue import Queue

# Milliseconds between passes over the queues. Rows gather meanwhile, so that many calls become one write.
_PERIOD, _SHORT_PERIOD = 10, 1


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    session: WriterSession | None = None
    queue: Queue | None = None

    def send(self, message: Message) -> None:
        sockets.send(self.connection, message)

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLHUP)
        return bool(poll.poll(0))


class Collector:
    """Only its thread touches the queues, so Ctrl-C cannot come between a write and the note of it."""

    def __init__(self, hub: Hub, leases: Leases) -> None:
        self._hub, self._leases = hub, leases
        self.address = f"\0gpureplay-feed-{secrets.token_hex(16)}"
        self._listener = sockets.make()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self._poll.register(self._wakeup, select.POLLIN)
        self._peers: dict[int, _Peer] = {}  # by descriptor
        self._receive = sockets.Receiver()
        self._stopping = False
        hub.on_drain_request = self._wake
        _collectors.add(self)
        self.thread = threading.Thread(target=self._run, name="gpureplay-feed", daemon=True)
        self.thread.start()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # it is awake already, or has ended
            self._waker.send(b"!")

    def stop(self) -> None:
        """The thread stores what is queued, closes the hub, and ends."""
        self._stopping = True
        self._wake()

    def unmap_queues(self) -> None:
        for peer in self._peers.values():
            peer.queue = None

    def _run(self) -> None:
        hub, failure = self._hub, None
        try:
            while not self._stopping and hub.closed is None:
                self._serve_a_while()
            for peer in list(self._peers.values()):
                self._serve(peer)  # its queue may be news
                if peer.queue is not None:
                    peer.queue.end()
            self._drain_all()
        except BaseException as error:
            failure = error
        hub.close(failure)
        for peer in list(self._peers.values()):
            self._drop(peer, hub.closed or "")
        for own in (self._listener, self._wakeup, self._waker):
            own.close()

    def _serve_a_while(self) -> None:
        period = _SHORT_PERIOD if time.monotonic() < self._hub.drain_often_until else _PERIOD
        pass_at = time.monotonic() + period / 1000
        while (left := pass_at - time.monotonic()) > 0:
            for descriptor, _ in self._poll.poll(1000 * left if self._peers else None):
                if descriptor == self._wakeup.fileno():
                    self._wakeup.recv(4096)
                    pass_at = 0
                elif descriptor == self._listener.fileno():
                    self._accept()
                elif descriptor in self._peers:
                    self._serve(self._peers[descriptor])
        self._drain_all()

    def _drain_all(self) -> None:
        for peer in self._peers.values():
            self._drain(peer)

    def _drain(self, peer: _Peer) -> None:
        if peer.session is not None and peer.queue is not None and len(peer.queue):
            with self._hub.lock:
                self._hub.drain(peer.session, peer.queue)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection = sockets.make(lambda: self._listener.accept()[0])
            self._peers[connection.fileno()] = _Peer(connection)
            self._poll.register(connection, select.POLLIN)

    def _serve(self, peer: _Peer) -> None:
        request = None  # the writer has given up on all but its latest
        try:
            while (message := self._receive(peer.connection)) is not None:
                if peer.session is None:
                    return self._shake_hands(peer, message)
                if message["kind"] == "queue":
                    self._attach(peer, peer.session, message)
                elif message["kind"] != "wake":
                    request = message
        except EOFError:
            self._drain(peer)
            return self._drop(peer, "the writer's process has ended")
        except (ValueError, TypeError, RecursionError):
            if peer.session is not None:
                raise
            return self._drop(peer, "this is no writer's handshake")
        self._drain(peer)
        if peer.session is not None and request is not None:
            with self._hub.lock:
                self._hub.answer(peer.session, request)

    def _shake_hands(self, peer: _Peer, message: Message) -> None:
        """Any process can connect, and only one with a writer's token gets further."""
        if message["descriptor"] is not None:
            os.close(message["descriptor"])
        with self._hub.lock:
            try:
                lease = self._leases.find(str(message.get("token")))
            except RuntimeError as error:
                return self._drop(peer, str(error))
            if lease.used_elsewhere:
                return peer.send({"number": message["number"], "busy": True})
            peer.session = self._leases.open_session(lease, peer.send)
            peer.session.has_hung_up = peer.has_hung_up
            peer.send({"number": message["number"], **self._hub.handshake(peer.session)})

    def _attach(self, peer: _Peer, session: WriterSession, message: Message) -> None:
        shape = self._hub.queue_shape(session)
        if message["descriptor"] is None:
            raise OSError("the learner has too many open files to take another writer; raise ulimit -n")
        with open(message["descriptor"], "r+b", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), shape.nbytes(message["capacity"]))
        peer.queue = Queue(memory, shape, message["capacity"])

    def _drop(self, peer: _Peer, reason: str) -> None:
        if peer.session is not None:
            self._hub.end(peer.session, reason)  # first, so that no other thread sends it anything more
            reason = peer.session.ended or reason
        peer.send({"ended": reason})
        if peer.queue is not None:
            peer.queue.end()
            peer.queue = None  # its memory is freed now, and not by some later garbage collection
        self._poll.unregister(peer.connection)
        del self._peers[peer.connection.fileno()]
        peer.connection.close()


_collectors: "weakref.WeakSet[Collector]" = weakref.WeakSet()


def _unmap_inherited() -> None:
    """A forked actor would keep the queues of the others in memory after their deaths."""
    for collector in list(_collectors):
        collector.unmap_queues()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unmap_inherited)
