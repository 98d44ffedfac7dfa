"""How a writer reaches the hub: directly from a thread of the learner, or else through a queue."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch

from .._checkpoint.description import Description, decode
from .._encode import Chunk
from .._inputs.arrays import CPU
from .._schema.leaf import MisfitRecorder
from .hub import CLOSED, WRITER_CLOSED, Hub, Message, WriterSession
from .queue import Queue, QueueLayout, part_of
from .waiting import LONGEST_SLEEP, holding, next_sleep, with_time_to_answer

_HELD = "the write timed out, and added nothing: samples_per_insert holds it back until the learner draws more"
_REFUSALS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (ValueError, TypeError, MemoryError)}


class Transport(ABC):
    """Calls take turns. They raise `RuntimeError` once the session has ended, and `TimeoutError` at their deadline."""

    device: torch.device  # where chunks are packed
    record_misfit: MisfitRecorder | None = None
    closing = False  # set by another thread, to end a write that the limit holds back

    @abstractmethod
    def schema(self, proposal: str | None, deadline: float) -> Description:
        """As `Hub.schema`. Chunks can be sent once the result has leaves."""

    @abstractmethod
    def send(self, chunk: Chunk, deadline: float) -> None: ...

    @abstractmethod
    def send_break(self, mask: Any, deadline: float) -> None: ...

    @abstractmethod
    def flush(self, deadline: float) -> None: ...

    @abstractmethod
    def next_ids(self, deadline: float) -> list[int]:
        """Flush, and give the id that each env's next row will have."""

    @abstractmethod
    def close(self, deadline: float) -> None: ...


def raise_refusal(reply: Message) -> None:
    if "refusal" in reply:
        raise _REFUSALS.get(reply.get("type", ""), RuntimeError)(reply["refusal"])


def described(reply: Message) -> Description:
    raise_refusal(reply)
    return decode(reply["description"])


class DirectTransport(Transport):
    """The caller's thread writes to the buffer, so rows on the GPU stay there."""

    def __init__(self, hub: Hub, session: WriterSession) -> None:
        self._hub, self._session, self.device = hub, session, hub.device
        self.record_misfit = hub.store.record_misfit if hub.device.type == "cuda" else None

    def _require_open(self) -> None:
        if self._session.ended is not None:
            raise RuntimeError(self._session.ended) from self._hub.failure
        self._hub.refuse_capture()

    def schema(self, proposal: str | None, deadline: float) -> Description:
        with holding(self._hub.lock, deadline):
            self._require_open()
            return described(self._hub.schema(proposal))

    def send(self, chunk: Chunk, deadline: float) -> None:
        hub, session = self._hub, self._session
        if hub.limit.ratio is not None and isinstance(chunk.mask, torch.Tensor):
            self._require_open()
            chunk = chunk._replace(rows=int(chunk.mask.sum()))  # The limit needs the count, so this synchronizes.
            if not chunk.rows:
                return

        def store_if_admitted() -> bool:
            self._require_open()
            if not hub.is_asking(session):
                hub.write(session, chunk)
                return True
            if self.closing:
                raise RuntimeError(WRITER_CLOSED)
            return False

        asked = False
        try:
            with holding(hub.lock, deadline):
                self._require_open()
                if hub.limit.ratio is None:
                    return hub.write(session, chunk)
                hub.store.refuse_nesting()
                asked = True
                hub.ask(session, chunk.rows)
            if not hub.waiters.wait_for(store_if_admitted, deadline):
                raise TimeoutError(_HELD)
        except BaseException:
            if asked:  # a request that stays is as a stopped actor's, which blocks nobody
                with contextlib.suppress(TimeoutError), holding(hub.lock, deadline):
                    hub.withdraw(session)
            raise

    def send_break(self, mask: Any, deadline: float) -> None:
        with holding(self._hub.lock, deadline):
            self._require_open()
            self._hub.write_break(self._session, mask)

    def flush(self, deadline: float) -> None:
        self._require_open()

    def next_ids(self, deadline: float) -> list[int]:
        return self._hub.store.next_ids(self._session.envs)

    def close(self, deadline: float) -> None:
        self._session.ended = self._session.ended or WRITER_CLOSED  # frees its envs; the hub's other notes can stay
        with contextlib.suppress(TimeoutError), holding(self._hub.lock, deadline):
            self._hub.end(self._session, WRITER_CLOSED)


class QueuedTransport(Transport):
    """Rows go into a queue, which the hub empties every few milliseconds and before it answers a request.

    Requests are numbered, and a reply to any but the latest is ignored. So a wait can be given up at any point.
    """

    device = CPU

    def __init__(self) -> None:
        self._queue: Queue | None = None
        self._ended: str | None = None  # why
        self._number = 0
        self._credit = 0.0  # rows that may be queued without asking
        self._next_check = 0.0  # when to look again whether the learner still runs
        self._limited = False
        self._refused = 0  # the queue's last slots, whose call has raised

    @abstractmethod
    def _post(self, message: Message, deadline: float) -> None:
        """Send it, unless the deadline comes first or the learner has gone."""

    @abstractmethod
    def _receive(self, deadline: float) -> Message | None:
        """The next reply, which is {"ended": why} if there will be no more, or None at the deadline."""

    @abstractmethod
    def _make_queue(self, shape: QueueLayout, deadline: float) -> Queue: ...

    @abstractmethod
    def _hang_up(self) -> None:
        """Without waiting. What is queued is still stored."""

    def take_handshake(self, handshake: Message) -> None:
        self.env_axis: tuple[int, ...] = tuple(handshake["env_axis"])
        self.settings = described(handshake).settings
        self._limited = handshake["limited"]
        self._credit = 0 if self._limited else math.inf

    def _reply(self, deadline: float) -> Message | None:
        while self._ended is None:
            if (reply := self._receive(deadline)) is None or reply.get("number") == self._number:
                return reply
            self._ended = reply.get("ended")
        raise RuntimeError(self._ended + self._loss())

    def _loss(self) -> str:
        """Once the session has ended, the end of a sentence on what that has cost, if anything."""
        steps = 0 if self._queue is None else len(self._queue) - self._refused
        return f"; up to {steps:,} steps that this writer had taken were not stored" if steps > 0 else ""

    def _numbered(self, kind: str, **details: Any) -> Message:
        self._number += 1
        return {"kind": kind, "number": self._number, "credit": int(self._credit) if self._limited else 0, **details}

    def _await_reply(self, deadline: float, late: str) -> Message:
        if (reply := self._reply(deadline)) is None:
            raise TimeoutError(f"{late}: the learner's process is stopped, or busy with the buffer")
        return reply

    def _request(self, kind: str, deadline: float, late: str, **details: Any) -> Message:
        self._post(self._numbered(kind, **details), deadline)
        return self._await_reply(deadline, late)

    def schema(self, proposal: str | None, deadline: float) -> Description:
        deadline = with_time_to_answer(deadline)
        description = described(self._request("schema", deadline, "the call timed out", proposal=proposal))
        if description.leaves and self._queue is None:
            self._queue = self._make_queue(QueueLayout(description.layout.columns, self.env_axis), deadline)
        return description

    def _check_open(self, deadline: float) -> None:
        """Raise if the session has ended by then."""
        while self._reply(deadline) is not None:
            pass  # to a request that was given up
        self._next_check = time.monotonic() + LONGEST_SLEEP

    def _await_end(self, deadline: float) -> NoReturn:
        """The queue has ended. The learner says why once it has emptied it for the last time."""
        self._check_open(with_time_to_answer(deadline))
        raise RuntimeError(CLOSED)

    def _confirm(self, queue: Queue, slots: int, deadline: float) -> None:
        """The queue ended as these slots were filled. The call that filled them returns only if they are stored."""
        self._refused = slots
        try:
            self._await_end(deadline)
        except RuntimeError:
            if len(queue):
                raise

    def _room_for(self, slots: int, deadline: float) -> Queue:
        queue = self._queue
        assert queue is not None
        if queue.ended:
            self._await_end(deadline)
        if self._ended is not None or time.monotonic() > self._next_check:
            self._check_open(0)
        if len(queue) + slots > queue.capacity:
            self._request("drain", deadline, "the write timed out on a full queue, and added nothing")
        return queue

    def send(self, chunk: Chunk, deadline: float) -> None:
        assert self._queue is not None
        if chunk.steps > self._queue.capacity:
            return self._send_in_parts(chunk, self._queue.capacity, deadline)
        queue = self._room_for(chunk.steps, deadline)
        if chunk.rows > self._credit:
            self._ask(chunk.rows, deadline)
        self._credit -= chunk.rows
        if not queue.put(chunk):
            return self._confirm(queue, chunk.steps, deadline)
        # Others may be waiting for the last of its credit; and it will itself for room, once the queue is full.
        if self._credit < chunk.rows or 0 <= len(queue) - queue.capacity // 2 < chunk.steps:
            self._post({"kind": "wake"}, 0)

    def _send_in_parts(self, chunk: Chunk, size: int, deadline: float) -> None:
        start = 0
        try:
            if chunk.rows > self._credit:
                self._ask(chunk.rows, deadline)
            for start in range(0, chunk.steps, size):
                self.send(part_of(chunk, start, min(start + size, chunk.steps)), deadline)
        except TimeoutError:
            if not start:
                raise
            raise TimeoutError(
                f"the write timed out after the first {start:,} of its {chunk.steps:,} steps, which stay. It is longer "
                f"than the queue of {size:,}, and the learner's process is stopped, or busy with the buffer"
            ) from None

    def _ask(self, rows: int, deadline: float) -> None:
        self._credit = 0
        try:
            reply = self._request("ask", with_time_to_answer(deadline), "the write timed out", rows=rows)
            while "held" in reply:
                if grant := self._reply(time.monotonic() + next_sleep(deadline)):
                    reply = grant
                elif self.closing:
                    raise RuntimeError(WRITER_CLOSED)
                elif time.monotonic() >= deadline:
                    raise TimeoutError(_HELD)
            self._credit = reply["credit"]
        except BaseException:
            self._post(self._numbered("drain"), 0)  # withdraws the request
            raise

    def send_break(self, mask: Any, deadline: float) -> None:
        if not (queue := self._room_for(1, deadline)).put_break(mask):
            self._confirm(queue, 1, deadline)

    def _flush(self, kind: str, deadline: float) -> Message:
        if self._limited:
            self._credit = 0
        return self._request(kind, deadline, "timed out before the rows were stored, as they still will be")

    def flush(self, deadline: float) -> None:
        self._flush("drain", deadline)

    def next_ids(self, deadline: float) -> list[int]:
        return list(self._flush("ids", deadline)["ids"])

    def close(self, deadline: float) -> None:
        """A session that has ended is an error only if that has cost rows."""
        try:
            self._flush("close", deadline)
        except RuntimeError:
            if self._loss():
                raise
        finally:
            self._hang_up()
