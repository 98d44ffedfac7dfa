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
from .hub import Hub, Lane, Message
from .queue import Queue
from .seats import Seats

# Milliseconds between passes over the queues. Rows gather meanwhile, so that many calls become one write.
_PERIOD, _PERIOD_WHEN_HUNGRY = 10, 1


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    lane: Lane | None = None
    queue: Queue | None = None

    def tell(self, message: Message) -> None:
        sockets.send(self.connection, message)

    def has_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLHUP)
        return bool(poll.poll(0))


class Collector:
    """Only its thread touches the queues, so Ctrl-C cannot come between a write and the note of it."""

    def __init__(self, hub: Hub, seats: Seats) -> None:
        self._hub, self._seats = hub, seats
        self.address = f"\0gpureplay-feed-{secrets.token_hex(16)}"
        self._listener = sockets.make()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self._poll.register(self._bell, select.POLLIN)
        self._peers: dict[int, _Peer] = {}  # by descriptor
        self._receive = sockets.Receiver()
        self._stopping = False
        hub.on_hunger = self._wake
        _collectors.add(self)
        self.thread = threading.Thread(target=self._run, name="gpureplay-feed", daemon=True)
        self.thread.start()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # it is awake already, or has ended
            self._ringer.send(b"!")

    def stop(self) -> None:
        """The thread stores what is queued, closes the hub, and ends."""
        self._stopping = True
        self._wake()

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
        for own in (self._listener, self._bell, self._ringer):
            own.close()

    def _serve_a_while(self) -> None:
        period = _PERIOD_WHEN_HUNGRY if time.monotonic() < self._hub.hungry_until else _PERIOD
        pass_at = time.monotonic() + period / 1000
        while (left := pass_at - time.monotonic()) > 0:
            for descriptor, _ in self._poll.poll(1000 * left if self._peers else None):
                if descriptor == self._bell.fileno():
                    self._bell.recv(4096)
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
        if peer.lane is not None and peer.queue is not None and len(peer.queue):
            with self._hub.lock:
                self._hub.drain(peer.lane, peer.queue)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection = sockets.make(lambda: self._listener.accept()[0])
            self._peers[connection.fileno()] = _Peer(connection)
            self._poll.register(connection, select.POLLIN)

    def _serve(self, peer: _Peer) -> None:
        request = None  # the writer has given up on all but its latest
        try:
            while (message := self._receive(peer.connection)) is not None:
                if peer.lane is None:
                    return self._greet(peer, message)
                if message["kind"] == "queue":
                    self._attach(peer, peer.lane, message)
                elif message["kind"] != "nudge":
                    request = message
        except EOFError:
            self._drain(peer)
            return self._drop(peer, "the writer's process has ended")
        except (ValueError, TypeError, RecursionError):
            if peer.lane is not None:
                raise
            return self._drop(peer, "this is no writer's greeting")
        self._drain(peer)
        if peer.lane is not None and request is not None:
            with self._hub.lock:
                self._hub.answer(peer.lane, request)

    def _greet(self, peer: _Peer, message: Message) -> None:
        """Any process can connect, and only one with a writer's token gets further."""
        if message["descriptor"] is not None:
            os.close(message["descriptor"])
        with self._hub.lock:
            try:
                seat = self._seats.find(str(message.get("token")))
            except RuntimeError as error:
                return self._drop(peer, str(error))
            if seat.used_elsewhere:
                return peer.tell({"number": message["number"], "busy": True})
            peer.lane = self._seats.occupy(seat, peer.tell)
            peer.lane.has_hung_up = peer.has_hung_up
            peer.tell({"number": message["number"], **self._hub.greeting(peer.lane)})

    def _attach(self, peer: _Peer, lane: Lane, message: Message) -> None:
        shape = self._hub.queue_shape(lane)
        if message["descriptor"] is None:
            raise OSError("the learner has too many open files to take another writer; raise ulimit -n")
        with open(message["descriptor"], "r+b", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), shape.nbytes(message["capacity"]))
        peer.queue = Queue(memory, shape, message["capacity"])

    def _drop(self, peer: _Peer, reason: str) -> None:
        if peer.lane is not None:
            self._hub.end(peer.lane, reason)  # first, so that no other thread tells it anything more
            reason = peer.lane.ended or reason
        peer.tell({"ended": reason})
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
        for peer in collector._peers.values():
            peer.queue = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unmap_inherited)
