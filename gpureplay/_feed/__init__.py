"""Feeds one buffer from many actors, at a set ratio of samples to inserted rows.

| File | Job |
|---|---|
| `writer.py` | A writer's calls |
| `transports.py`, `queue.py` | How it reaches the learner; the ring that carries its rows there |
| `hub.py`, `limit.py`, `leases.py` | Admitting and storing rows; the rate limit; who owns which envs |
| `local.py`, `sockets.py` | Processes of one machine: the actor's side, and the way to the learner |
| `listener.py`, `collector.py` | The learner's side: who may connect, and the thread that serves them |
| `ranks.py`, `wire.py` | Both sides across `torch.distributed`, and between |
"""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, Protocol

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
from .._types import BatchSize, Envs
from .collector import Collector
from .hub import Hub, Message, WriterSession
from .leases import Leases
from .limit import RateLimit
from .local import LearnerSide, LocalWriter
from .ranks import RankReceiver
from .waiting import SHORTEST_ANSWER, deadline_of
from .wire import Wire
from .writer import FeedWriter

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from .._replay import ReplayBuffer
    from .._sequence import SequenceBuffer


class Shard(Protocol):
    """A `gpureplay.distributed.Sharded`, which samples collectively and passes other calls to its buffer."""

    @property
    def buffer(self) -> ReplayBuffer | SequenceBuffer: ...

    def __len__(self) -> int: ...

    def __getattr__(self, name: str) -> Any: ...


class _Threads:
    """A feed's threads. They hold no reference to the feed, so dropping that closes it."""

    def __init__(self, hub: Hub, leases: Leases) -> None:
        self._hub, self._leases = hub, leases
        self._collector: Collector | None = None
        self._starting = threading.Lock()
        self.receivers: dict[tuple[object, int], RankReceiver] = {}  # the latest of each group and rank

    def address(self) -> str | None:
        """Where other processes find the feed."""
        with self._starting:
            if self._collector is None and sys.platform == "linux":
                self._collector = Collector(self._hub, self._leases)
            return None if self._collector is None else self._collector.address

    def close(self) -> None:
        self._hub.close()
        # A finalizer or a signal handler may run on a thread that the others are waiting for.
        holds_lock = self._hub.lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001
        if holds_lock or threading.current_thread().name.startswith("gpureplay-feed"):
            return
        if self._collector is not None:
            self._collector.thread.join()
        latecomers = time.monotonic() + SHORTEST_ANSWER  # ranks whose writers have yet to speak share this time
        for receiver in list(self.receivers.values()):
            receiver.finish(self._hub, latecomers)
        self.receivers.clear()


class Feed:
    """Lets threads, processes and ranks write to one buffer, and keeps them and the learner in step.

    Whichever side would take `(inserted - min_size) * samples_per_insert - sampled` beyond `slack` either way blocks,
    but never both. Close the feed, or use it in a `with` block. The buffer's own calls, such as `update_priorities`
    and `save`, go on working and are not counted. No call of a feed can be captured in a CUDA graph.

    Args:
        buffer: A `ReplayBuffer`, a `SequenceBuffer`, or a `Sharded` one.
        samples_per_insert: The rows or windows to sample for each row inserted. None sets no limit.
        min_size: `sample` blocks until there are this many rows. Those already stored count, but earn no samples.
        slack: How many rows or windows the learner may be ahead or behind by. By default it is a tenth of
            `min_size * samples_per_insert`, or twice the largest batch or write so far if that is more.
        skip_overrides: Writers store their rows without calling `add` or `extend`. Pass True to allow that for a
            subclass which overrides them.

    Raises:
        ValueError, TypeError: An argument is bad, `slack` is given without `samples_per_insert`, or the buffer's class
            overrides `add` or `extend`.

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
        buffer: ReplayBuffer | SequenceBuffer | Shard,
        samples_per_insert: float | None = None,
        min_size: int = 1,
        slack: float | None = None,
        *,
        skip_overrides: bool = False,
    ) -> None:
        local = buffer if isinstance(buffer, Buffer) else getattr(buffer, "buffer", None)
        if not isinstance(local, Buffer) or not hasattr(buffer, "sample"):
            raise TypeError(
                f"buffer must be a ReplayBuffer, a SequenceBuffer or a Sharded, got {type(buffer).__name__}"
            )
        if not skip_overrides and (type(local).add, type(local).extend) != (Buffer.add, Buffer.extend):
            raise TypeError(
                f"{type(local).__name__} overrides add or extend, which a feed's writers do not call. Let the actors "
                "do what the override does to a step, and write Feed(buffer, skip_overrides=True)"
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
        self._leases = Leases(self._hub)
        self._threads = _Threads(self._hub, self._leases)
        # In this process only, and at its exit before it joins its actors, who might otherwise wait for ever.
        self._on_drop = Finalize(self, self._threads.close, exitpriority=10)

    @property
    def buffer(self) -> ReplayBuffer | SequenceBuffer | Shard:
        """The buffer as it was given."""
        return self._buffer

    @property
    def inserted(self) -> int:
        """The number of rows that this feed has stored. After a write with a mask on a GPU, it may synchronize."""
        return self._hub.count_inserted()

    @property
    def sampled(self) -> int:
        """The number of rows or windows sampled through this feed."""
        return self._limit.sampled

    def _require_learner(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a Feed belongs to the process that made it: give an actor feed.writer(env=...) instead")
        self._hub.require_open()
        self._hub.refuse_capture()
        self._store.refuse_nesting()

    def writer(self, env: Envs = None) -> FeedWriter:
        """Return a writer, to pass to a process or to use on a thread. Its first rows begin new episodes.

        Args:
            env: The env or the range of envs that it owns, or None for all. Its inputs are shaped as for the buffer's
                `add(env=env)`.

        Raises:
            ValueError: The buffer has no such env, or one of them has a writer that is still in use.
            RuntimeError: The feed is closed or belongs to another process, or its buffer is a copy from a parent.
        """
        self._require_learner()
        lease = self._leases.create(*self._store.settings.chosen_envs(env))
        learner = LearnerSide(self, self._hub, self._leases, lease)
        writer = LocalWriter(self._store.settings, lease.env_axis, self._threads.address(), lease.token, learner)
        lease.original = weakref.ref(writer)
        return writer

    def accept(self, rank: int, env: Envs = None, group: ProcessGroup | None = None) -> None:
        """Give envs to the next `gpureplay.distributed.Writer` of another rank, without waiting for it to connect.

        Args:
            rank: The writer's global rank.
            env: As for `writer`, whose errors it also raises.
            group: A process group of both ranks that can send from host memory, or None for the default one.

        Raises:
            ValueError: The rank is not another member of the group or is accepted already, or the group lacks Gloo.
        """
        self._require_learner()
        wire, envs = Wire("rank", whole_number("rank", rank, 0), group), self._store.settings.chosen_envs(env)

        def open_session(send: Callable[[Message], None]) -> WriterSession:
            lease = self._leases.create(*envs)
            with self._hub.lock:
                return self._leases.open_session(lease, send)

        self._threads.receivers[wire.group, wire.rank] = RankReceiver.accept(wire, self._hub, open_session)

    def sample(self, batch_size: BatchSize, timeout: float | None = None, **options: Any) -> Batch:
        """Block until `min_size` and the rate limit allow a sample and there is something to sample, and return it.

        Args:
            batch_size, options: As for the buffer's `sample`, which also gives the result and when it synchronizes.
            timeout: The most seconds to block for. None sets no limit.

        Raises:
            TimeoutError: The time has passed. The message says what was missing.
            RuntimeError: The feed is closed, or belongs to another process.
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
        return self._hub.sample(entries, sample, deadline_of(timeout), waits_for_rows=options.get("among") is None)

    def close(self) -> None:
        """Store the rows of every write that has returned, and make writers and blocked calls raise `RuntimeError`.

        The buffer stays. A rank gets 2 s to send its last rows, and if it is later its writer's `close` raises.

        Raises:
            RuntimeError: Storing has failed, and no other call of the feed has said so.
        """
        if os.getpid() == self._process:
            self._threads.close()
            self._on_drop.cancel()
            if self._hub.failure is not None and not self._hub.has_raised:
                self._hub.require_open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Feed belongs to its process: send an actor feed.writer(env=...), and save feed.buffer")

    def __repr__(self) -> str:
        closed = ", closed" * (self._hub.closed is not None)
        return f"Feed(samples_per_insert={self._limit.ratio}, inserted={self.inserted}, sampled={self.sampled}{closed})"
