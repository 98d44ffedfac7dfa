"""Feeds one buffer from many actors, at a set ratio of draws to rows.

| File | Job |
|---|---|
| `writer.py` | A writer's calls |
| `links.py`, `queue.py` | Its way to the learner; the ring that carries its rows there |
| `hub.py`, `limit.py`, `seats.py` | Admitting and storing rows; the rate limit; who owns which envs |
| `local.py`, `collector.py`, `sockets.py` | Processes of one machine: the actor's side, the learner's, and between |
| `ranks.py`, `wire.py` | Both sides across `torch.distributed`, and between |
"""

import functools
import math
import os
import sys
import threading
import time
import weakref
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import Self

from gpureplay_kernels.compat.torch import between_graphs

from .._base import Buffer
from .._batch import Batch
from .._inputs.arguments import real_number, whole_number
from .._reads import batch_axes
from .._schema.names import with_reusable_fields
from .._store import store_of
from .._tracing import read_in_full
from .collector import Collector
from .hub import Hub
from .limit import RateLimit
from .local import Home, LocalWriter
from .ranks import Relay
from .seats import Seats
from .waiting import SHORTEST_ANSWER, deadline_of
from .wire import Wire
from .writer import FeedWriter

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .._replay import ReplayBuffer
    from .._sequence import SequenceBuffer
    from ..distributed import Sharded


class _Threads:
    """A feed's threads. They hold no reference to the feed, so dropping that closes it."""

    def __init__(self, hub: Hub, seats: Seats) -> None:
        self._hub, self._seats = hub, seats
        self._collector: Collector | None = None
        self._starting = threading.Lock()
        self.relays: dict[tuple[object, int], Relay] = {}  # the latest of each group and rank

    def address(self) -> str | None:
        """Where other processes find the feed."""
        with self._starting:
            if self._collector is None and sys.platform == "linux":
                self._collector = Collector(self._hub, self._seats)
            return None if self._collector is None else self._collector.address

    def close(self) -> None:
        # A finalizer or a signal handler may run on a thread that the others are waiting for.
        holds_lock = self._hub.lock._is_owned()  # type: ignore[attr-defined]
        may_wait = not holds_lock and not threading.current_thread().name.startswith("gpureplay-feed")
        if self._collector is not None:
            self._collector.stop()
            if not may_wait:
                return
            self._collector.thread.join()
        self._hub.close()
        latecomers = time.monotonic() + SHORTEST_ANSWER  # ranks whose writers have yet to speak share this time
        while may_wait and self.relays:
            relay = self.relays.popitem()[1]
            relay.wire.join(SHORTEST_ANSWER if relay.greeted else latecomers - time.monotonic())


class Feed:
    """Lets threads, processes and ranks write to one buffer, and keeps them and the learner in step.

    With `I` rows inserted and `S` rows or windows drawn, whichever side would take
    `(I - min_size) * samples_per_insert - S` beyond `slack` either way waits, but never both. Close the feed, or
    use it in a `with` block. The buffer's own calls, such as `update_priorities` and `save`, go on working.

    Args:
        buffer: A `ReplayBuffer`, a `SequenceBuffer`, or a `Sharded` one.
        samples_per_insert: Rows or windows to draw for each row inserted. None sets no limit.
        min_size: `sample` waits for this many rows. Those that the buffer holds already count, and earn no draws.
        slack: In rows or windows drawn. None takes a tenth of `min_size * samples_per_insert`, or twice the
            largest batch or write so far if that is more.

    >>> from gpureplay import ReplayBuffer
    >>> with Feed(ReplayBuffer(1000, num_envs=2), samples_per_insert=4, min_size=2) as feed:
    ...     with feed.writer(env=1) as writer:  # on a thread, or in another process
    ...         writer.extend({"obs": [1.0, 2.0, 3.0]})
    ...     batch = feed.sample(4)
    >>> feed.inserted, feed.sampled
    (3, 4)
    """

    def __init__(
        self,
        buffer: "ReplayBuffer | SequenceBuffer | Sharded",
        samples_per_insert: float | None = None,
        min_size: int = 1,
        slack: float | None = None,
    ) -> None:
        local = buffer if isinstance(buffer, Buffer) else getattr(buffer, "buffer", None)
        if not isinstance(local, Buffer) or not hasattr(buffer, "sample"):
            raise TypeError(
                f"buffer must be a ReplayBuffer, a SequenceBuffer or a Sharded, got {type(buffer).__name__}"
            )
        min_size = whole_number("min_size", min_size, 0)
        if samples_per_insert is not None:
            samples_per_insert = real_number("samples_per_insert", samples_per_insert, 0)
            if not samples_per_insert:
                raise ValueError("samples_per_insert must be above 0, or None for no limit")
        if slack is not None:
            slack = real_number("slack", slack, 0)
            if samples_per_insert is None:
                raise ValueError("slack is how far samples_per_insert may be missed, so it needs samples_per_insert")
        self._buffer, self._store, self._process = buffer, store_of(local), os.getpid()
        self._limit = RateLimit(samples_per_insert, max(0, min_size - len(local)), slack)
        self._hub = Hub(self._store, self._limit)
        self._seats = Seats(self._hub)
        self._threads = _Threads(self._hub, self._seats)
        # In this process only, and at its exit before it joins its actors, who might otherwise wait for ever.
        self._close = Finalize(self, self._threads.close, exitpriority=10)

    @property
    def buffer(self) -> "ReplayBuffer | SequenceBuffer | Sharded":
        return self._buffer

    @property
    def inserted(self) -> int:
        """The rows that this feed has put in the buffer. After a write with a mask on a GPU, it waits for the GPU."""
        return self._hub.count_inserted()

    @property
    def sampled(self) -> int:
        """The rows or windows that have been drawn through this feed."""
        return self._limit.sampled

    def _require_learner(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a Feed belongs to the process that made it: give an actor feed.writer(env=...) instead")
        self._hub.require_open()
        self._hub.refuse_capture()
        self._store.refuse_nesting()

    def writer(self, env: int | range | None = None) -> FeedWriter:
        """A writer that owns one env, a range of them, or all. Pass it to a process, or use it on a thread.

        Its inputs are shaped as for the buffer's `add(env=env)`, and its streams start after a break.

        Raises:
            ValueError: One of the envs has a writer that is still in use.
        """
        self._require_learner()
        seat = self._seats.create(*self._store.settings.chosen_envs(env))
        home = Home(self, self._hub, self._seats, seat)
        writer = LocalWriter(self._store.settings, seat.env_axis, self._threads.address(), seat.token, home)
        seat.original = weakref.ref(writer)
        return writer

    def accept(self, rank: int, env: int | range | None = None, group: "ProcessGroup | None" = None) -> None:
        """Give these envs to the next `gpureplay.distributed.Writer` of the global `rank`. It does not wait."""
        self._require_learner()
        wire, envs = Wire("rank", whole_number("rank", rank, 0), group), self._store.settings.chosen_envs(env)

        def open_lane(tell: Any) -> Any:
            seat = self._seats.create(*envs)
            with self._hub.lock:
                return self._seats.occupy(seat, tell)

        self._threads.relays[wire.group, wire.rank] = Relay.accept(wire, self._hub, open_lane)

    def sample(self, batch_size: int | tuple[int, ...], timeout: float | None = None, **options: Any) -> Batch:
        """The buffer's `sample`, once `min_size` and the limit allow it and there is something to draw.

        Raises:
            TimeoutError: That was not so within `timeout` seconds.
            RuntimeError: The feed is closed.
        """
        if torch.compiler.is_dynamo_compiling():
            return read_in_full(self._sample, batch_size, timeout, options)
        return self._sample(batch_size, timeout, options)

    @between_graphs
    def _sample(self, batch_size: Any, timeout: float | None, options: dict[str, Any]) -> Batch:
        self._require_learner()
        sample = functools.partial(self._buffer.sample, batch_size, **with_reusable_fields(options))
        is_usual = type(batch_size) is int and 0 < batch_size < 2**16
        entries = batch_size if is_usual else math.prod(batch_axes(self._store.settings, batch_size))
        return self._hub.draw(entries, sample, deadline_of(timeout), waits_for_rows=options.get("among") is None)

    def close(self) -> None:
        """Store the rows that processes have queued, and end every wait with a `RuntimeError`. The buffer stays."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Feed belongs to its process: send an actor feed.writer(env=...), and save feed.buffer")

    def __repr__(self) -> str:
        closed = ", closed" * (self._hub.closed is not None)
        return f"Feed(samples_per_insert={self._limit.ratio}, inserted={self.inserted}, sampled={self.sampled}{closed})"
