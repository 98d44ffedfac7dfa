"""A writer on another rank of a `torch.distributed` group.

A thread on each side talks, strictly in turns: the actor's sends what its queue holds and its latest request, and the
learner's stores that and sends its replies. The actor's speaks several times a second, so the learner's always gets a
turn to say that the feed is closing. The actor's then ends its queue and sends the last rows, and both can end.
"""

import os
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.warn import warn

from .._mailbox import Mailbox
from .hub import CLOSED, Hub, Message, WriterSession, count_in
from .queue import Queue, QueueLayout
from .transports import QueuedTransport
from .waiting import LONGEST_SLEEP, SHORTEST_ANSWER
from .wire import NO_BYTES, Wire

_PERIOD = 0.01  # seconds for which rows gather before they are sent
_HOLD = 0.02  # seconds for which the learner keeps its turn, in case a write that it holds back is admitted
_LAST_ROWS = 30.0  # seconds for which a writer that is dropped, or whose process exits, waits to be rid of its rows

# Two threads must never talk to one rank. These are the ones that do, by group and rank.
_receivers: dict[tuple[object, int], "RankReceiver"] = {}
_senders: dict[tuple[object, int], "RankSender"] = {}
_accepting = threading.Lock()
_OpenSession = Callable[[Callable[[Message], None]], WriterSession]  # It takes the function that sends to the writer.


class RankReceiver:
    """The learner's side, for one writer of one rank."""

    _hub: Hub
    _session: WriterSession

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.connected = False  # until then, it can be given another session
        self._replies: Mailbox[Message] = Mailbox()
        self._shape: QueueLayout | None = None

    @staticmethod
    def accept(wire: Wire, hub: Hub, open_session: _OpenSession) -> "RankReceiver":
        """A receiver that still waits for its writer cannot be stopped, so that of a closed feed is reused."""
        key = wire.group, wire.rank
        if (earlier := _receivers.get(key)) is not None and earlier.connected:
            earlier.wire.over.wait(SHORTEST_ANSWER)
        with _accepting:
            receiver = _receivers.get(key) or RankReceiver(wire)
            receiver.attach(hub, open_session)
            return receiver

    def attach(self, hub: Hub, open_session: _OpenSession) -> None:
        """Serve this hub, and start the thread unless it runs already. It needs `_accepting`."""
        key = self.wire.group, self.wire.rank
        is_running = key in _receivers
        if is_running and (self.connected or not (self._session.ended or self._hub.closed)):
            raise ValueError(f"rank {self.wire.rank} is accepted already: its writer must be closed first")
        self._hub, self._session = hub, open_session(self._replies.put)
        if not is_running:
            _receivers[key] = self
            self.wire.start("gpureplay-feed-rank", self._talk, self._end)

    def _end(self, reason: str) -> None:
        with _accepting:
            _receivers.pop((self.wire.group, self.wire.rank), None)
        is_lost = self.connected and self._session.ended is None
        self._hub.end(self._session, reason)
        if is_lost:
            warn(f"the rows that rank {self.wire.rank} wrote after its last flush may be lost, since {reason}")

    def finish(self, hub: Hub, latecomers: float) -> None:
        """The hub is closed. Wait for the rank's last rows, or until `latecomers` if its writer has yet to speak."""
        if self._hub is hub:  # Otherwise the next feed has taken it over.
            session = self._session
            self.wire.join(SHORTEST_ANSWER if self.connected else latecomers - time.monotonic())
            hub.end(session, CLOSED)  # A rank that is later than this is told of its loss.

    def _talk(self) -> str:
        self.wire.receive()
        with _accepting:
            self.connected, hub, session = True, self._hub, self._session
        self._replies.put({"number": 0, **hub.handshake(session)})
        held, stored = False, True
        while True:
            session.heard = time.monotonic()
            if replies := self._replies.take_all(_HOLD if held else 0):
                held = "held" in replies[-1]
            ended, closing = session.ended, hub.closed is not None
            self.wire.send({"replies": replies, "stored": stored, "ended": ended, "closing": closing, "held": held})
            if ended is not None:
                return ended
            turn, payload = self.wire.receive()
            with hub.lock:
                stored = False
                try:
                    if turn["slots"]:
                        hub.drain(session, self._as_queue(payload, count_in(turn, "slots")))
                    stored = session.ended is None
                    if turn["request"] is not None:
                        held = False
                        hub.answer(session, turn["request"])
                except Exception as error:
                    hub.end(session, f"the feed has dropped this rank, after {error!r:.500}")
                if closing:
                    held = False
                    hub.end(session, CLOSED)

    def _as_queue(self, payload: NDArray[np.uint8], slots: int) -> Queue:
        shape = self._shape = self._shape or self._hub.queue_shape(self._session)
        if len(payload) != shape.nbytes(slots):
            raise ValueError("its rows do not fit the buffer's schema")
        return Queue(payload, shape, slots)


class RankSender:
    """The actor's side. Rows leave its queue once the learner has stored them."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self._key = wire, (wire.group, wire.rank)
        if (earlier := _senders.get(self._key)) is not None and not earlier.wire.over.wait(SHORTEST_ANSWER):
            raise ValueError(f"this rank has a Writer to rank {wire.rank} already, which must be closed first")
        self.queue: Queue | None = None
        self._takes_rows = True
        self.requests: Mailbox[Message] = Mailbox()
        self.replies: Mailbox[Message] = Mailbox()
        _senders[self._key] = self
        wire.start("gpureplay-writer", self._talk, self._end)

    def use(self, queue: Queue) -> None:
        self.queue = queue
        if not self._takes_rows:
            queue.end()

    def _end_queue(self) -> None:
        self._takes_rows = False
        if self.queue is not None:
            self.queue.end()

    def _end(self, reason: str) -> None:
        _senders.pop(self._key, None)
        self.replies.put({"ended": reason})
        self._end_queue()

    def after_fork(self) -> None:
        """A forked child has no thread to send its rows, and those that are queued are its parent's to send."""
        if self.queue is not None:
            self.queue.discard(len(self.queue))
        self._end("a Writer belongs to its rank's process, and this is a forked copy: write from the rank itself")

    def _talk(self) -> str:
        wire, slots = self.wire, 0
        wire.send({})
        while True:
            turn, _ = wire.receive()
            if self.queue is not None and turn["stored"]:
                self.queue.discard(slots)
            for reply in turn["replies"]:
                self.replies.put(reply)
            if turn["ended"] is not None:
                return str(turn["ended"])
            if turn["closing"]:
                self._end_queue()
            request = self._gather(0 if turn["held"] or turn["closing"] else LONGEST_SLEEP)
            slots, payload = 0, NO_BYTES
            if self.queue is not None and (slots := len(self.queue)):
                self.queue.copy_to(payload := wire.room(self.queue.shape.nbytes(slots)), slots)
            wire.send({"slots": slots, "request": request}, payload)

    def _gather(self, seconds: float) -> Message | None:
        """Wait, for at most `seconds`, until there is something to send. Gives the latest request."""
        deadline = time.monotonic() + seconds
        while not (messages := self.requests.take_all(min(seconds, _PERIOD))):
            if time.monotonic() >= deadline or self._unsent():
                break
        return next((message for message in reversed(messages) if message["kind"] != "wake"), None)

    def finish(self) -> None:
        """Send the last rows, and end the conversation."""
        self.requests.put({"kind": "close", "number": 0, "credit": 0})
        self.wire.join(_LAST_ROWS if self._unsent() else SHORTEST_ANSWER)
        if self._unsent() and not self.wire.over.is_set():
            warn(f"rank {self.wire.rank} has yet to take this writer's last {self._unsent():,} steps: call close()")

    def _unsent(self) -> int:
        return 0 if self.queue is None else len(self.queue)


def _after_fork() -> None:
    for sender in list(_senders.values()):
        sender.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class RankTransport(QueuedTransport):
    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._sender = RankSender(wire)
        self._finish = Finalize(self, self._sender.finish, exitpriority=10)
        self._connected = False

    def await_handshake(self, deadline: float) -> None:
        if not self._connected:
            if (handshake := self._reply(deadline)) is None:
                raise TimeoutError("the call timed out: the learner has not called feed.accept for this rank")
            self.take_handshake(handshake)
            self._connected = True

    def _post(self, message: Message, deadline: float) -> None:
        if self._ended is None:
            self._sender.requests.put(message)

    def _receive(self, deadline: float) -> Message | None:
        return self._sender.replies.take(deadline)

    def _make_queue(self, shape: QueueLayout, deadline: float) -> Queue:
        capacity = shape.capacity()
        self._sender.use(queue := Queue(np.zeros(shape.nbytes(capacity), np.uint8), shape, capacity))
        return queue

    def _hang_up(self) -> None:
        """The request to close is on its way, and the conversation ends with the reply."""

    def close(self, deadline: float) -> None:
        try:
            if self._connected:  # or it has no rows to wait for
                super().close(deadline)
        except RuntimeError:  # The conversation is over. After a timeout, it goes on until the rows have arrived.
            self._finish()
            raise
        self._finish()
