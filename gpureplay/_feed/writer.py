"""The calls of a feed's writer, wherever it runs."""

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
from .._schema.as_json import encode_schema
from .._schema.nesting import Step
from .._schema.schema import Schema
from .._schema.settings import Settings
from .hub import WRITER_CLOSED
from .links import Link
from .waiting import SHORTEST_ANSWER, deadline_of, turn

_SHARED = "the call timed out: another thread is waiting in a call of this writer"


class FeedWriter(ABC):
    """Owns the streams of some envs of a feed's buffer. Also a context manager, which closes it.

    Every call takes a `timeout` in seconds, and raises `TimeoutError` after it. Once the feed is closed or the
    learner has died, calls raise `RuntimeError`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_call = self._closed = self._released = False
        self._link: Link | None = None
        self._encoder: Encoder | None = None
        self._env_axis: tuple[int, ...] = ()  # It is known once there is an encoder.

    @abstractmethod
    def _connect(self, deadline: float) -> Link: ...

    @abstractmethod
    def _outline(self) -> tuple[Settings, tuple[int, ...]]:
        """The buffer's options, and the axis that this writer's envs have in its inputs."""

    def _close_unused(self, deadline: float) -> None:  # noqa: B027
        """`close`, before any other call has connected."""

    @property
    def num_envs(self) -> int | None:
        """The size of the env axis of its inputs, or None if they have none."""
        return next(iter(self._outline()[1]), None)

    @between_graphs
    def add(
        self,
        step: Step,
        *,
        mask: Any = None,
        priorities: Any = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> Tensor | None:
        """As the buffer's `add(env=...)`. The inputs may be changed as soon as it returns.

        Bad input raises here, and changes nothing. `return_ids` flushes.
        """
        return self._call(self._write, timeout, step, False, mask, priorities, return_ids)

    @between_graphs
    def extend(
        self,
        steps: Step,
        *,
        mask: Any = None,
        priorities: Any = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> Tensor | None:
        """As `add`, from leaves [T, ...]."""
        return self._call(self._write, timeout, steps, True, mask, priorities, return_ids)

    @between_graphs
    def end_episodes(self, mask: Any = None, *, timeout: float | None = None) -> None:
        """Break the streams of its envs, or of those in `mask`, after the rows written so far."""
        self._call(self._end_episodes, timeout, mask)

    @between_graphs
    def flush(self, timeout: float | None = None) -> None:
        """Return once every row written so far can be drawn."""
        self._call(lambda link, encoder, deadline: link.flush(deadline), timeout)

    @between_graphs
    def close(self, timeout: float | None = None) -> None:
        """Flush, and give up its envs. It is closed even if that times out, and the rows still arrive.

        Another thread's write that the limit holds back raises `RuntimeError`.
        """
        deadline = deadline_of(timeout)
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._refuse_nesting()
        self._closed = True
        if (link := self._link) is not None:
            link.closing = True
        with turn(self._lock, deadline, _SHARED):
            if not self._released:
                self._released = True
                link, self._link = self._link, None
                (self._close_unused if link is None else link.close)(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            return self.close()
        with contextlib.suppress(TimeoutError, RuntimeError):  # the error under way is neither held up nor hidden
            self.close(SHORTEST_ANSWER)

    def _refuse_nesting(self) -> None:
        if self._in_call:
            raise nested_call("writer", "Let the handler set a flag that your loop acts on")

    def _call(self, method: Callable[..., Tensor | None], timeout: Any, *arguments: Any) -> Tensor | None:
        deadline = math.inf if timeout is None else deadline_of(timeout)
        with turn(self._lock, deadline, _SHARED):
            if self._in_call or self._closed:
                self._refuse_nesting()
                raise RuntimeError(WRITER_CLOSED)
            try:
                self._in_call = True
                if self._link is None:
                    self._link = self._connect(deadline)
                    self._link.closing = self._closed
                if self._encoder is None:
                    self._encoder = Encoder(self._outline()[0], self._link.device, for_feed=True)
                    self._env_axis = self._outline()[1]
                return method(self._link, self._encoder, deadline, *arguments)
            except Exception as error:
                # Python 3.10 takes a pending Ctrl-C as it enters a handler, and skips that handler. So an error, such
                # as a routine timeout, must not be what enters the two that clean up here.
                failures = [error]
            finally:
                self._in_call = False
        raise failures.pop()  # a local that kept it would make a cycle with its traceback

    def _write(
        self,
        link: Link,
        encoder: Encoder,
        deadline: float,
        step: Step,
        timed: bool,
        mask: Any,
        priorities: Any,
        ids: bool,
    ) -> Tensor | None:
        if encoder.schema is None:
            description = link.schema(None, deadline)
            if not description.leaves:
                proposal = encoder.first_schema(step, timed, self._env_axis, mask, priorities)
                description = link.schema(encode_schema(proposal), deadline)
            encoder.adopt(Schema(description.nest, description.leaves, link.device), None, link.record_misfit)
        chunk = encoder.encode(step, timed, self._env_axis, mask, priorities)
        if chunk.rows:
            link.send(chunk, deadline)
        return self._ids(chunk, timed, link.next_ids(deadline)).to(link.device) if ids else None

    def _ids(self, chunk: Chunk, timed: bool, next_ids: list[int]) -> Tensor:
        """Of the chunk that was written last."""
        settings, env_axis = self._outline()
        ids = ids_of_newest(next_ids, chunk.steps, chunk.mask, settings.envs)
        return ids.reshape((chunk.steps, *env_axis) if timed else env_axis)

    def _end_episodes(self, link: Link, encoder: Encoder, deadline: float, mask: Any) -> None:
        env_axis = self._outline()[1]
        mask = np.ones(env_axis, bool) if mask is None else encoder.mask(mask, env_axis)
        # Its streams begin with a break, so there is nothing to break before its first row.
        if encoder.schema is not None and (isinstance(mask, Tensor) or np.count_nonzero(mask)):
            link.send_break(mask, deadline)


def settings_of(writer: FeedWriter) -> Settings:
    """The options of the buffer that it feeds."""
    return writer._outline()[0]
