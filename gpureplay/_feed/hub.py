"""The learner's side of every writer, be it a thread, a process or a rank: admits its rows, and stores them."""

import functools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.layout import HEAD
from gpureplay_kernels.streams import capturing

from .._batch import Batch
from .._checkpoint.description import Description, encode
from .._encode import Chunk
from .._errors import EmptyBufferError
from .._inputs.arguments import whole_number
from .._inputs.arrays import to_device
from .._schema.as_json import decode_schema
from .._store import Store, inspecting, locked
from .limit import RateLimit
from .queue import Queue, QueueLayout
from .waiting import LONGEST_SLEEP, SHORTEST_ANSWER, Waiters, holding, next_sleep

Message = dict[str, Any]  # as JSON holds it
CLOSED, WRITER_CLOSED = "the feed is closed", "the writer is closed"


@dataclass(eq=False)
class WriterSession:
    """One writer's connection to the hub, from its first call until it is closed or replaced."""

    envs: range
    env_axis: tuple[int, ...]
    send: Callable[[Message], None] | None = None  # sends to the writer without waiting; None for a thread
    has_hung_up: Callable[[], bool] = lambda: False  # whether its process has ended; ask only before `ended`
    ended: str | None = None  # why
    credit: int = 0  # rows that are admitted, and not yet stored
    written: int = 0
    heard: float = math.inf  # when a rank last spoke; a process's end is known at once


@locked()
def _tallied(store: Store, tally: Tensor | None, mask: Tensor) -> Tensor:
    """The 0-d tally on the device, with the rows of this mask added."""
    assert store.ring is not None
    if tally is None:
        tally = store.ring.allocate_late("write with a mask", 1, torch.int64)[0]
    return tally.add_(mask.sum())


_as_array = functools.lru_cache(4)(Tensor.numpy)


@locked()
def _untallied(store: Store, envs: range, tally: Tensor | None) -> Any:
    """Numbers on the device, whose sum is the rows that these envs have ever got, less the tally."""
    assert store.ring is not None
    cursors = store.ring.cursors
    if cursors.is_cpu and tally is None:  # Torch's sum would double the time of a small write.
        return _as_array(cursors)[HEAD, envs.start : envs.stop].copy()
    rows = cursors[HEAD, envs.start : envs.stop].sum()
    return rows if tally is None else rows - tally


@inspecting
def _read_count(store: Store, counts: Any) -> int:
    return int(counts.sum())


def count_in(message: Message, name: str, least: int = 0) -> int:
    """A number that a peer has sent, which may be anything."""
    return whole_number(name, message[name], least, 2**53)


_report_faults = inspecting(Store.report_faults)


class Hub:
    """Its lock is the buffer's own, so the counts always match the rows. Nothing waits while holding it.

    A write is admitted before it is queued. So whatever is queued can be stored at once, also after its writer's death.
    """

    def __init__(self, store: Store, limit: RateLimit) -> None:
        self.store, self.device, self.limit, self.lock = store, store.device, limit, store.lock
        self.waiters = Waiters(self.lock)
        self.closed: str | None = None  # why
        self.failure: BaseException | None = None
        self.has_raised = False  # A call in this process has said why it is closed.
        self.drain_often_until = 0.0  # Until then, a sample is waiting for rows.
        self.on_drain_request: Callable[[], None] = lambda: None
        self._sessions: set[WriterSession] = set()
        # The rows and the number of each request that waits, first come first served.
        self._asking: dict[WriterSession, tuple[int, int]] = {}
        self._promised = 0  # the credit of all sessions
        # Until these times, the latest last, a write that was admitted counts as on its way.
        self._due: dict[WriterSession, float] = {}
        self._sampling: dict[int, int] = {}  # the entries that each thread is sampling now
        self._writes = 0
        # Without a ratio, rows under a mask on the GPU are tallied there. The limit has counted this many of them.
        self._tally: Tensor | None = None
        self._tallied, self._tally_has_grown = 0, False

    def require_open(self) -> None:
        if self.closed is not None:
            self.has_raised = True
            raise RuntimeError(self.closed) from self.failure

    def refuse_capture(self) -> None:
        if capturing(self.device):
            raise RuntimeError(
                "a Feed counts rows and waits on the host, so its calls cannot be captured in a CUDA graph"
            )

    def open(self, session: WriterSession) -> WriterSession:
        with self.lock:
            self.require_open()
            self.store.end_episodes(None, session.envs)
            self._sessions.add(session)
        return session

    def end(self, session: WriterSession, reason: str) -> None:
        with self.lock:
            session.ended = session.ended or reason
            self._sessions.discard(session)
            self.withdraw(session)
            self.waiters.wake()

    def close(self, failure: BaseException | None = None) -> None:
        """Unless it has failed, sessions with a queue go on until the threads that serve them have emptied it."""
        with self.lock:
            if failure is not None and self.failure is None:
                self.failure, self.has_raised = failure, False
                self.closed = f"the feed has failed, with {type(failure).__name__}: {failure}"
            self.closed = self.closed or CLOSED
            self._asking.clear()
            for session in self._sessions.copy():
                if session.send is None or self.failure is not None:
                    self.end(session, self.closed)
            self.waiters.wake()
            self.on_drain_request()

    # Admitting writes. These need the lock.

    def ask(self, session: WriterSession, rows: int, number: int = 0) -> None:
        """`session.credit` covers `rows` once they are admitted."""
        self._asking[session] = rows, number
        self._admit()

    def is_asking(self, session: WriterSession) -> bool:
        self._admit()
        return session in self._asking

    def withdraw(self, session: WriterSession, kept: int = 0) -> None:
        """Drop its request, and its credit beyond `kept`."""
        self._asking.pop(session, None)
        self._set_credit(session, min(session.credit, kept))
        self._admit()

    def _set_credit(self, session: WriterSession, rows: int) -> None:
        self._due.pop(session, None)
        session.credit, self._promised = rows, self._promised + rows - session.credit

    def _settled(self) -> bool:
        return not self._sampling and next(reversed(self._due.values()), 0) < time.monotonic()

    def _admit(self) -> None:
        while self._asking:
            session, (rows, number) = next(iter(self._asking.items()))
            if not self.limit.admits_write(rows, self._promised, self._settled()):
                return
            if session.send is not None:  # asking is slow for it. One that writes little gets little to sit on.
                spare = min(self.limit.spare_rows(self._promised + rows, len(self._sessions)), session.written)
                rows += spare - spare % rows
                session.send({"number": number, "credit": rows})
            self._set_credit(session, rows)
            self._due[session] = time.monotonic() + SHORTEST_ANSWER
            self._asking.pop(session, None)  # a signal handler may have closed the feed
            self.waiters.wake()

    # Storing. These need the lock.

    def write(self, session: WriterSession, chunk: Chunk) -> None:
        """Ctrl-C can come between storing rows and counting them, and then only the ring knows how many there were."""
        if threading.current_thread() is not threading.main_thread():  # Signal handlers run on no other.
            return self._write(session, chunk)
        counted, before = self.limit.inserted - self._tallied, _untallied(self.store, session.envs, self._tally)
        try:
            self._write(session, chunk)
        except BaseException:
            after = _untallied(self.store, session.envs, self._tally)
            counted += _read_count(self.store, after) - _read_count(self.store, before)
            self.limit.count_write(counted + self._tallied - self.limit.inserted)
            self._tally_has_grown = self._tally is not None
            raise

    def _write(self, session: WriterSession, chunk: Chunk) -> None:
        sources, steps, rows, mask, priorities = chunk
        device = self.device
        if device.type != "cpu":
            sources = [to_device(x, x.dtype, device) if isinstance(x, Tensor) else x for x in sources]
        kept = None if mask is None else to_device(mask, torch.bool, device)
        priorities = None if priorities is None else to_device(priorities, torch.float32, device)
        faults = self.store.write(Chunk(sources, steps, rows, kept, priorities), session.envs)
        if isinstance(mask, Tensor) and self.limit.ratio is None:
            self._tally = _tallied(self.store, self._tally, mask)
            rows, self._tally_has_grown = 0, True
        self.limit.count_write(rows)
        self._writes += 1
        session.written += rows
        if session.credit:
            self._set_credit(session, max(0, session.credit - rows))
        self._admit()
        self.waiters.wake()
        if faults:
            _report_faults(self.store)

    def count_inserted(self) -> int:
        """The rows stored so far. It synchronizes if the latest have been counted only there."""
        if self._tally_has_grown:
            with self.lock:
                tallied = _read_count(self.store, self._tally)
                self._tallied, self.limit.inserted = tallied, self.limit.inserted + tallied - self._tallied
                self._tally_has_grown = False
        return self.limit.inserted

    def write_break(self, session: WriterSession, mask: Any) -> None:
        self.store.end_episodes(mask.reshape(-1), session.envs)
        self.waiters.wake()

    def drain(self, session: WriterSession, queue: Queue) -> None:
        """A writer has checked its rows, so an error here is the buffer's, and closes the feed."""
        try:
            for item in queue.take() if session.ended is None else ():
                if isinstance(item, Chunk):
                    self._write(session, item)
                else:
                    self.write_break(session, item)
        except Exception as error:
            self.close(error)

    # Writers elsewhere.

    def handshake(self, session: WriterSession) -> Message:
        return {"env_axis": session.env_axis, "limited": self.limit.ratio is not None, **self.schema(None)}

    def schema(self, proposal: str | None) -> Message:
        """The buffer's options and schema. One that has no schema takes `proposal`."""
        try:
            if proposal is not None:
                self.store.adopt_schema(decode_schema(proposal, self.store.settings, self.device))
        except (ValueError, TypeError, MemoryError, RuntimeError) as error:
            return {"refusal": str(error), "type": type(error).__name__}
        return {"description": encode(self._description())}

    def _description(self) -> Description:
        schema = self.store.schema
        return Description(self.store.settings, 0, *(() if schema is None else (schema.nest, self.store.leaves)))

    def queue_shape(self, session: WriterSession) -> QueueLayout:
        return QueueLayout(self._description().layout.columns, session.env_axis)

    def answer(self, session: WriterSession, request: Message) -> None:
        """Needs the lock, and the session's queue drained. A request stands in place of every earlier one.

        It may raise anything for a request that no writer would make, and the caller then ends that session.
        """
        assert session.send is not None
        kind, reply = request["kind"], {"number": count_in(request, "number")}
        if session.ended is not None:
            return
        self.withdraw(session, count_in(request, "credit"))
        if kind == "ask":
            self.ask(session, count_in(request, "rows", 1), reply["number"])
            if session in self._asking:
                session.send(reply | {"held": True})
        elif kind == "schema":
            session.send(reply | self.schema(request["proposal"]))
        elif kind == "ids":
            session.send(reply | {"ids": self.store.next_ids(session.envs)})
        else:
            session.send(reply)
        if kind == "close":
            self.end(session, WRITER_CLOSED)

    # Sampling.

    def sample(self, entries: int, read: Callable[[], Batch], deadline: float, waits_for_rows: bool) -> Batch:
        """`read` runs without the lock, since it may wait for other ranks."""
        thread, limit = threading.get_ident(), self.limit
        while True:
            try:
                if not self.waiters.wait_for(lambda: self._begin_sample(thread, entries), deadline):
                    raise TimeoutError(f"sample timed out: {self._why_no_sample(entries)}")
                writes = self._writes
                batch = read()
                with self.lock:
                    limit.count_sample(entries)
                    self._end_sample(thread)
                return batch
            except EmptyBufferError as error:
                if not waits_for_rows:
                    raise
                reason = str(error)
            finally:
                if thread in self._sampling:
                    with self.lock:
                        self._end_sample(thread)
            self._wait_for_rows(writes, deadline)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"sample timed out: {reason}")

    def _begin_sample(self, thread: int, entries: int) -> bool:
        self.require_open()
        if self.limit.inserted < self.limit.missing:
            self.count_inserted()
        if self.limit.admits_sample(entries, sum(self._sampling.values()), self._settled()):
            self._sampling[thread] = entries
            return True
        self._request_drain()
        return False

    def _end_sample(self, thread: int) -> None:
        del self._sampling[thread]
        self._admit()
        self.waiters.wake()

    def _request_drain(self) -> None:
        """Have the collector drain the queues now, and more often for a while."""
        self._admit()
        now, until = time.monotonic(), self.drain_often_until
        self.drain_often_until = now + 2 * LONGEST_SLEEP
        if until < now:
            self.on_drain_request()

    def _wait_for_rows(self, writes: int, deadline: float) -> None:
        """Admit more rows whatever the limit, and wait for them: a sample found nothing after `writes` writes."""
        with holding(self.lock, deadline):
            self.limit.starved = self._writes == writes
            self._request_drain()
        self.waiters.wait_briefly(lambda: self._writes != writes or self.closed, next_sleep(deadline))

    def _why_no_sample(self, entries: int) -> str:
        limit = self.limit
        if limit.inserted < limit.missing:
            return f"min_size needs {limit.missing - limit.inserted:,} more rows"
        return (
            f"after {limit.inserted:,} rows inserted and {limit.sampled:,} drawn, {entries:,} more would exceed "
            f"samples_per_insert={limit.ratio:g} by more than slack={limit.slack:g}"
        )
