"""Progress bars for the calls that can take minutes. tqdm shows them only on a terminal."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._checkpoint.checks import checked_chunks
from ._checkpoint.state import State, StateChunk

_PROGRESS_BYTES = 256 << 20  # Less is over before a bar could be read.
_DELAY_SECONDS = 1.0


def _bar(description: str, unit: str, total: int | None, done: int = 0) -> Any:
    """Only long work imports tqdm."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # Even a disabled bar would start a thread, and every later fork would warn of it.

    Bar.set_lock(threading.RLock())  # The default lock would fix multiprocessing's start method.
    disable = None if sys.stderr else True
    return Bar(desc=description, unit=unit, total=total, initial=done, unit_scale=True, leave=False, disable=disable)


@contextlib.contextmanager
def progress(state: State, action: str) -> Iterator[Iterator[StateChunk]]:
    """The state's chunks, counted by a bar if they are many."""
    if state.nbytes < _PROGRESS_BYTES:
        yield checked_chunks(state)
        return

    def counted() -> Iterator[StateChunk]:
        for chunk in checked_chunks(state):
            yield chunk
            bar.update(sum(data.size for data in chunk.data.values()))

    with _bar(f"{action} the buffer", "B", state.nbytes) as bar:
        yield counted()


@contextlib.contextmanager
def counting(description: str, unit: str) -> Iterator[Callable[[int, int | None], None]]:
    """For work of unknown size, a bar that appears if it lasts. Gives a function of what is done and of the total."""
    bar, count, due = None, 0, time.monotonic() + _DELAY_SECONDS

    def advance(done: int, total: int | None) -> None:
        nonlocal bar, count
        count += done
        if bar is not None:
            bar.total = total
            bar.update(done)
        elif time.monotonic() >= due:
            bar = stack.enter_context(_bar(description, unit, total, count))

    with contextlib.ExitStack() as stack:
        yield advance
