"""The learner's side of every writer, be it a thread, a process or a rank: admits its rows, and stores them."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.streams import capturing

from .._batch import Batch
from .._checkpoint.description import Description, encode
from .._encode import Chunk
from .._errors import EmptyBufferError
from .._inputs.arrays import to_device
from .._schema.as_json import decode_schema
from .._store import Store, inspecting, locked
from .limit import RateLimit
from .queue import Queue, Shape
from .waiting import LONGEST_SLEEP, SHORTEST_ANSWER, Sleepers, next_sleep, turn

Message = dict[str, Any]  # as JSON holds it
CLOSED, WRITER_CLOSED = "the feed is closed", "the writer is closed"


@dataclass(eq=False)
class Lane:
    """One writer's stay, from its first call to its end."""

    envs: range
    env_axis: tuple[int, ...]
    tell: Callable[[Message], None] | None = None  # sends to the writer without waiting; None for a thread
    has_hung_up: Callable[[], bool] = lambda: False  # whether its process has ended; ask only before `ended`
    ended: str | None = None  # why
    credit: int = 0  # rows that are admitted, and not yet stored
    due: float = 0  # until then, a write that was admitted counts as on its way
    written: int = 0
    heard: float = math.inf  # when a rank last spoke; a process's end is known at once


@locked()
def _tallied(store: Store, tally: Tensor | None, mask: Tensor) -> Tensor:
    """The 0-d tally on the device, with the rows of this mask added."""
    assert store.ring is not None
    if tally is None:
        tally = store.ring.allocate_late("write with a mask", 1, torch.int64)[0]
    return tally.add_(mask.sum())


@inspecting
def _read_tally(store: Store, tally: Any) -> int:
    return int(tally)


_report_faults = inspecting(Store.report_faults)


class Hub:
    """Its lock is the buffer's own, so the counts always match the rows. Nothing waits while holding it.

    A write is admitted before it is queued. So whatever is queued can be stored at once, also after its writer's death.
    """

    def __init__(self, store: Store, limit: RateLimit) -> None:
        self.store, self.device, self.limit, self.lock = store, store.device, limit, store.lock
        self.sleepers = Sleepers(self.lock)
        self.closed: str | None = None  # why
        self.failure: BaseException | None = None
        self.hungry_until = 0.0  # a draw is waiting for rows
        self.on_hunger: Callable[[], None] = lambda: None
        self._lanes: set[Lane] = set()
        self._asking: dict[Lane, tuple[int, int]] = {}  # rows and the request's number, first come first served
        self._credited: set[Lane] = set()
        self._drawing: dict[int, int] = {}  # the entries that each thread is drawing now
        self._writes = 0
        # Without a ratio, rows under a mask on the GPU are tallied there. The limit has counted this many of them.
        self._tally: Tensor | None = None
        self._tallied, self._tally_has_grown = 0, False

    def require_open(self) -> None:
        if self.closed is not None:
            raise RuntimeError(self.closed) from self.failure

    def refuse_capture(self) -> None:
        if capturing(self.device):
            raise RuntimeError(
                "a Feed counts rows and waits on the host, so its calls cannot be captured in a CUDA graph"
            )

    def open(self, lane: Lane) -> Lane:
        with self.lock:
            self.require_open()
            self.store.end_episodes(None, lane.envs)
            self._lanes.add(lane)
        return lane

    def end(self, lane: Lane, reason: str) -> None:
        with self.lock:
            lane.ended = lane.ended or reason
            self._lanes.discard(lane)
            self.withdraw(lane)
            self.sleepers.wake()

    def close(self, failure: BaseException | None = None) -> None:
        with self.lock:
            if self.closed is None:
                self.failure = failure
                self.closed = f"the feed has failed, with {type(failure).__name__}: {failure}" if failure else CLOSED
            self._asking.clear()
            for lane in self._lanes.copy():
                self.end(lane, self.closed)
            self.sleepers.wake()

    # Admitting writes. These need the lock.

    def ask(self, lane: Lane, rows: int, number: int = 0) -> None:
        """`lane.credit` covers `rows` once they are admitted."""
        self._asking[lane] = rows, number
        self._admit()

    def is_asking(self, lane: Lane) -> bool:
        self._admit()
        return lane in self._asking

    def withdraw(self, lane: Lane, kept: int = 0) -> None:
        """Drop its request, and its credit beyond `kept`."""
        self._asking.pop(lane, None)
        lane.credit, lane.due = min(lane.credit, kept), 0
        if not lane.credit:
            self._credited.discard(lane)
        self._admit()

    def _settled(self) -> bool:
        if self._drawing or not self._credited:
            return not self._drawing
        now = time.monotonic()
        return all(lane.due < now for lane in self._credited)

    def _admit(self) -> None:
        while self._asking:
            lane, (rows, number) = next(iter(self._asking.items()))
            promised = sum(other.credit for other in self._credited)
            if not self.limit.admits_write(rows, promised, self._settled()):
                return
            if lane.tell is not None:  # asking is slow for it. One that writes little gets little to sit on.
                spare = min(self.limit.spare_rows(promised + rows, len(self._lanes)), lane.written)
                rows += spare - spare % rows
                lane.tell({"number": number, "credit": rows})
            self._credited.add(lane)
            lane.credit, lane.due = rows, time.monotonic() + SHORTEST_ANSWER
            self._asking.pop(lane, None)  # a signal handler may have closed the feed
            self.sleepers.wake()

    # Storing. These need the lock.

    def write(self, lane: Lane, chunk: Chunk) -> None:
        sources, steps, rows, mask, priorities = chunk
        device = self.device
        if device.type != "cpu":
            sources = [to_device(x, x.dtype, device) if isinstance(x, Tensor) else x for x in sources]
        kept = None if mask is None else to_device(mask, torch.bool, device)
        priorities = None if priorities is None else to_device(priorities, torch.float32, device)
        faults = self.store.write(Chunk(sources, steps, rows, kept, priorities), lane.envs)
        if isinstance(mask, Tensor) and self.limit.ratio is None:
            self._tally = _tallied(self.store, self._tally, mask)
            rows, self._tally_has_grown = 0, True
        self.limit.count_write(rows)
        self._writes += 1
        lane.written += rows
        if lane.credit:
            lane.credit, lane.due = max(0, lane.credit - rows), 0
            if not lane.credit:
                self._credited.discard(lane)
        self._admit()
        self.sleepers.wake()
        if faults:
            _report_faults(self.store)

    def count_inserted(self) -> int:
        """The rows stored so far. It waits for the device if the latest have been counted only there."""
        if self._tally_has_grown:
            with self.lock:
                before, self._tallied = self._tallied, _read_tally(self.store, self._tally)
                self.limit.count_write(self._tallied - before)
                self._tally_has_grown = False
        return self.limit.inserted

    def write_break(self, lane: Lane, mask: Any) -> None:
        self.store.end_episodes(mask.reshape(-1), lane.envs)
        self.sleepers.wake()

    def drain(self, lane: Lane, queue: Queue) -> None:
        for item in queue.take() if lane.ended is None else ():
            if isinstance(item, Chunk):
                self.write(lane, item)
            else:
                self.write_break(lane, item)

    # Writers elsewhere.

    def greeting(self, lane: Lane) -> Message:
        return {"env_axis": lane.env_axis, "limited": self.limit.ratio is not None, **self.schema(None)}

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

    def queue_shape(self, lane: Lane) -> Shape:
        return Shape(self._description().layout.columns, lane.env_axis)

    def answer(self, lane: Lane, request: Message) -> None:
        """Needs the lock, and the lane's queue drained. A request stands in place of every earlier one."""
        assert lane.tell is not None
        kind, reply = request["kind"], {"number": request["number"]}
        if lane.ended is not None:
            return
        self.withdraw(lane, request["credit"])
        if kind == "ask":
            self.ask(lane, request["rows"], request["number"])
            if lane in self._asking:
                lane.tell(reply | {"held": True})
        elif kind == "schema":
            lane.tell(reply | self.schema(request["proposal"]))
        elif kind == "ids":
            lane.tell(reply | {"ids": self.store.next_ids(lane.envs)})
        else:
            lane.tell(reply)
        if kind == "close":
            self.end(lane, WRITER_CLOSED)

    # Drawing.

    def draw(self, entries: int, sample: Callable[[], Batch], deadline: float, waits_for_rows: bool) -> Batch:
        """`sample` runs without the lock, since it may wait for other ranks."""
        thread, limit = threading.get_ident(), self.limit
        while True:
            try:
                if not self.sleepers.wait_for(lambda: self._begin_draw(thread, entries), deadline):
                    raise TimeoutError(f"sample timed out: {self._why_no_draw(entries)}")
                writes = self._writes
                batch = sample()
                with self.lock:
                    limit.count_draw(entries)
                    self._end_draw(thread)
                return batch
            except EmptyBufferError as error:
                if not waits_for_rows:
                    raise
                reason = str(error)
            finally:
                if thread in self._drawing:
                    with self.lock:
                        self._end_draw(thread)
            self._starve(writes, deadline)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"sample timed out: {reason}")

    def _begin_draw(self, thread: int, entries: int) -> bool:
        self.require_open()
        if self.limit.inserted < self.limit.missing:
            self.count_inserted()
        if self.limit.admits_draw(entries, sum(self._drawing.values()), self._settled()):
            self._drawing[thread] = entries
            return True
        self._hunger()
        return False

    def _end_draw(self, thread: int) -> None:
        del self._drawing[thread]
        self._admit()
        self.sleepers.wake()

    def _hunger(self) -> None:
        self._admit()
        now, until = time.monotonic(), self.hungry_until
        self.hungry_until = now + 2 * LONGEST_SLEEP
        if until < now:
            self.on_hunger()

    def _starve(self, writes: int, deadline: float) -> None:
        """After a draw that found nothing in so many writes: let more in, whatever the limit, and wait for them."""
        with turn(self.lock, deadline):
            self.limit.starved = self._writes == writes
            self._hunger()
        self.sleepers.linger(lambda: self._writes != writes or self.closed, next_sleep(deadline))

    def _why_no_draw(self, entries: int) -> str:
        limit = self.limit
        if limit.inserted < limit.missing:
            return f"min_size needs {limit.missing - limit.inserted:,} more rows"
        return (
            f"after {limit.inserted:,} rows inserted and {limit.sampled:,} drawn, {entries:,} more would exceed "
            f"samples_per_insert={limit.ratio:g} by more than slack={limit.slack:g}"
        )
