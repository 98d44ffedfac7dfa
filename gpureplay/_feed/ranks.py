"""A writer on another rank of a `torch.distributed` group.

A thread on each side talks, strictly in turns: the actor's sends what its queue holds and its latest request, and the
learner's stores that and sends its replies. The actor's speaks several times a second, so the learner's always gets a
turn to say that the feed is closed, and both can end.
"""

import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize

import numpy as np
from numpy.typing import NDArray

from .._mailbox import Mailbox
from .hub import Hub, Message, WriterSession
from .queue import MOST_STEPS, Queue, QueueLayout
from .transports import QueuedTransport
from .waiting import LONGEST_SLEEP, SHORTEST_ANSWER
from .wire import NO_BYTES, Wire

_PERIOD = 0.01  # seconds for which rows gather before they are sent
_HOLD = 0.02  # seconds for which the learner keeps its turn, in case a write that it holds back is admitted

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
        if is_running and (self.connected or self._session.ended is None):
            raise ValueError(f"rank {self.wire.rank} is accepted already: its writer must be closed first")
        self._hub, self._session = hub, open_session(self._replies.put)
        if not is_running:
            _receivers[key] = self
            self.wire.start("gpureplay-feed-rank", self._talk, self._end)

    def _end(self, reason: str) -> None:
        with _accepting:
            _receivers.pop((self.wire.group, self.wire.rank), None)
        self._hub.end(self._session, reason)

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
            ended = session.ended
            self.wire.send({"replies": replies, "stored": stored, "ended": ended, "held": held})
            if ended is not None:
                return ended
            turn, payload = self.wire.receive()
            with hub.lock:
                stored = session.ended is None
                try:
                    if stored and turn["slots"]:
                        hub.drain(session, self._as_queue(payload, turn["slots"]))
                    if turn["request"] is not None:
                        held = False
                        hub.answer(session, turn["request"])
                except Exception as error:
                    stored = False
                    hub.close(error)

    def _as_queue(self, payload: NDArray[np.uint8], slots: int) -> Queue:
        shape = self._shape = self._shape or self._hub.queue_shape(self._session)
        if not 0 < slots <= MOST_STEPS or len(payload) != shape.nbytes(slots):
            raise ValueError(f"rank {self.wire.rank} sent rows that do not fit the buffer's schema")
        return Queue(payload, shape, slots)


class RankSender:
    """The actor's side. Rows leave its queue once the learner has stored them."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self._key = wire, (wire.group, wire.rank)
        if (earlier := _senders.get(self._key)) is not None and not earlier.wire.over.wait(SHORTEST_ANSWER):
            raise ValueError(f"this rank has a Writer to rank {wire.rank} already, which must be closed first")
        self.queue: Queue | None = None
        self.requests: Mailbox[Message] = Mailbox()
        self.replies: Mailbox[Message] = Mailbox()
        _senders[self._key] = self
        wire.start("gpureplay-writer", self._talk, self._end)

    def _end(self, reason: str) -> None:
        _senders.pop(self._key, None)
        self.replies.put({"ended": reason})
        if self.queue is not None:
            self.queue.end()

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
            request = self._gather(0 if turn["held"] else LONGEST_SLEEP)
            slots, payload = 0, NO_BYTES
            if self.queue is not None and (slots := len(self.queue)):
                self.queue.copy_to(payload := wire.room(self.queue.shape.nbytes(slots)), slots)
            wire.send({"slots": slots, "request": request}, payload)

    def _gather(self, seconds: float) -> Message | None:
        """Wait, for at most `seconds`, until there is something to send. Gives the latest request."""
        deadline = time.monotonic() + seconds
        while not (messages := self.requests.take_all(min(seconds, _PERIOD))):
            if time.monotonic() >= deadline or (self.queue is not None and len(self.queue)):
                break
        return next((message for message in reversed(messages) if message["kind"] != "wake"), None)

    def finish(self) -> None:
        """Send the last rows, if the learner takes them soon."""
        self.requests.put({"kind": "close", "number": -1, "credit": 0})
        self.wire.join(SHORTEST_ANSWER)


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
        queue = self._sender.queue = Queue(np.zeros(shape.nbytes(capacity), np.uint8), shape, capacity)
        return queue

    def _hang_up(self) -> None:
        """The request to close is on its way, and the conversation ends with the reply."""

    def close(self, deadline: float) -> None:
        if self._connected:  # or it has no rows to wait for
            super().close(deadline)
        self._finish()
