"""The calls of a feed's writer, wherever it runs."""

from __future__ import annotations

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import Self

from gpureplay_kernels.compat.torch import between_graphs

from .._encode import Chunk, Encoder
from .._errors import nested_call
from .._inputs.ids import ids_of_newest
from .._options import Keys
from .._schema.as_json import encode_schema
from .._schema.nesting import Step
from .._schema.schema import Schema
from .._schema.settings import Settings
from .._types import Values
from .hub import WRITER_CLOSED
from .transports import Transport
from .waiting import SHORTEST_ANSWER, deadline_of, holding

_SHARED = "the call timed out: another thread is waiting in a call of this writer"


class FeedWriter(ABC):
    """Writes the transitions of some envs to a `Feed`'s buffer, from a thread, a process or a rank.

    `Feed.writer` and `gpureplay.distributed.Writer` make one. Close it, or use it in a `with` block. Every call takes a
    `timeout` in seconds, where None sets no limit. Another process, or a thread that is busy with the buffer, always
    gets 2 s to answer.

    Raises:
        TimeoutError: A call's `timeout` has passed.
        RuntimeError: The writer or the feed is closed, the learner has died, or another writer has taken over its envs.
    """

    def __init__(self) -> None:
        self._lock, self._in_call = threading.RLock(), threading.Lock()
        self._closed = self._released = False
        self._transport: Transport | None = None
        self._encoder: Encoder | None = None
        self._env_axis: tuple[int, ...] = ()  # It is known once there is an encoder.

    @abstractmethod
    def _connect(self, deadline: float) -> Transport: ...

    @abstractmethod
    def _describe(self) -> tuple[Settings, tuple[int, ...]]:
        """The buffer's options, and the axis that this writer's envs have in its inputs."""

    def _close_unused(self, deadline: float) -> None:  # noqa: B027
        """`close`, before any other call has connected."""

    @property
    def num_envs(self) -> int | None:
        """The size E of the env axis of its inputs, or None if they have no such axis."""
        return next(iter(self._describe()[1]), None)

    @property
    def buffer_keys(self) -> Keys:
        """The `Keys` of the buffer that it feeds, which name the fields of a step."""
        return self._describe()[0].keys

    @between_graphs
    def add(
        self,
        step: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> Tensor | None:
        """Append one row for each of its envs. It blocks while the rate limit holds it back, or its queue is full.

        The inputs may be changed as soon as it returns. In another process or rank, tensors on a GPU are copied to the
        host, which synchronizes. On a thread, only `return_ids` does, or a mask on the GPU under a rate limit.

        Args:
            step: As for the buffer's `add`, with leaves [E, ...]. They have no env axis if `num_envs` is None.
            mask: bool [E]. An env where it is false did not step, and gets no row.
            priorities: [E]. By default a row gets the largest priority so far.
            return_ids: Flush, and return the new rows' ids.

        Returns:
            With `return_ids`, int64 [E], which is -1 where the mask is false. Otherwise None.

        Raises:
            ValueError, TypeError: The step does not fit the fields, or another argument is bad. Nothing is changed.
            MemoryError: This is the first write, and the buffer or the writer's queue would not fit.
        """
        return self._call(self._write, timeout, step, False, mask, priorities, return_ids)

    @between_graphs
    def extend(
        self,
        steps: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> Tensor | None:
        """Append T steps as `add` would, from leaves [T, E, ...]. The mask, the priorities and the ids are [T, E].

        If it times out and is longer than its queue, its first steps may have been added. The message counts them.
        """
        return self._call(self._write, timeout, steps, True, mask, priorities, return_ids)

    @between_graphs
    def end_episodes(self, mask: Values | None = None, *, timeout: float | None = None) -> None:
        """Put an episode boundary after the rows written so far, in all its envs or where `mask`, bool [E], is true."""
        self._call(self._end_episodes, timeout, mask)

    @between_graphs
    def flush(self, timeout: float | None = None) -> None:
        """Block until every row written so far is in the buffer. If it times out, the rows still arrive."""
        self._call(lambda transport, encoder, deadline: transport.flush(deadline), timeout)

    @between_graphs
    def close(self, timeout: float | None = None) -> None:
        """Flush, and give up its envs. It is closed even if that times out, and the rows still arrive.

        Another thread's write that the rate limit holds back raises `RuntimeError`.

        Raises:
            RuntimeError: Rows of writes that had returned were not stored, as after the learner's death.
        """
        deadline = deadline_of(timeout)
        if self._lock._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            self._refuse_nesting()
        self._closed = True
        if (transport := self._transport) is not None:
            transport.closing = True
        with holding(self._lock, deadline, _SHARED):
            if not self._released:
                self._released = True
                transport, self._transport = self._transport, None
                (self._close_unused if transport is None else transport.close)(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            return self.close()
        with contextlib.suppress(TimeoutError, RuntimeError):  # the error under way is neither held up nor hidden
            self.close(SHORTEST_ANSWER)

    def _refuse_nesting(self) -> None:
        if self._in_call.locked():
            raise nested_call("writer", "Let the handler set a flag that your loop acts on")

    def _call(self, method: Callable[..., Tensor | None], timeout: Any, *arguments: Any) -> Tensor | None:
        deadline = math.inf if timeout is None else deadline_of(timeout)
        with holding(self._lock, deadline, _SHARED):
            if self._in_call.locked() or self._closed:
                self._refuse_nesting()
                raise RuntimeError(WRITER_CLOSED)
            with self._in_call:
                try:
                    if self._transport is None:
                        self._transport = self._connect(deadline)
                        self._transport.closing = self._closed
                    if self._encoder is None:
                        self._env_axis = self._describe()[1]
                        self._encoder = Encoder(self._describe()[0], self._transport.device, for_feed=True)
                    return method(self._transport, self._encoder, deadline, *arguments)
                except Exception as error:
                    # Python 3.10 takes a pending Ctrl-C as it enters a handler, and skips that handler. So an error,
                    # such as a routine timeout, must not be what enters the two that release the locks here.
                    failures = [error]
        raise failures.pop()  # a local that kept it would make a cycle with its traceback

    def _write(
        self,
        transport: Transport,
        encoder: Encoder,
        deadline: float,
        step: Step,
        timed: bool,
        mask: Any,
        priorities: Any,
        ids: bool,
    ) -> Tensor | None:
        if encoder.schema is None:
            description = transport.schema(None, deadline)
            if not description.leaves:
                proposal = encoder.first_schema(step, timed, self._env_axis, mask, priorities)
                description = transport.schema(encode_schema(proposal), deadline)
            encoder.adopt(Schema(description.nest, description.leaves, transport.device), None, transport.record_misfit)
        chunk = encoder.encode(step, timed, self._env_axis, mask, priorities)
        if chunk.rows:
            transport.send(chunk, deadline)
        return self._ids(chunk, timed, transport.next_ids(deadline)).to(transport.device) if ids else None

    def _ids(self, chunk: Chunk, timed: bool, next_ids: list[int]) -> Tensor:
        """Of the chunk that was written last."""
        settings, env_axis = self._describe()
        ids = ids_of_newest(next_ids, chunk.steps, chunk.mask, settings.envs)
        return ids.reshape((chunk.steps, *env_axis) if timed else env_axis)

    def _end_episodes(self, transport: Transport, encoder: Encoder, deadline: float, mask: Any) -> None:
        env_axis = self._describe()[1]
        mask = np.ones(env_axis, bool) if mask is None else encoder.mask(mask, env_axis)
        # Its streams begin with a break, so there is nothing to break before its first row.
        if encoder.schema is not None and (isinstance(mask, Tensor) or np.count_nonzero(mask)):
            transport.send_break(mask, deadline)
