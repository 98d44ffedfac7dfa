"""Progress bars for the calls that can take minutes. They need a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from ._checkpoint.checks import checked_chunks
from ._checkpoint.state import Chunk, State

_PROGRESS_BYTES = 256 << 20  # less is over before a bar could be read
_DELAY_SECONDS = 1.0


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress(state: State, action: str) -> Iterator[Iterator[Chunk]]:
    """The state's chunks, counted by a bar if they are many."""
    if state.nbytes < _PROGRESS_BYTES or not _has_terminal():
        yield checked_chunks(state)
        return
    from tqdm import tqdm

    def counted() -> Iterator[Chunk]:
        for chunk in checked_chunks(state):
            yield chunk
            bar.update(sum(data.size for data in chunk.data.values()))

    with tqdm(desc=f"{action} the buffer", total=state.nbytes, unit="B", unit_scale=True, leave=False) as bar:
        yield counted()


@contextlib.contextmanager
def counting(description: str, unit: str) -> Iterator[Callable[[int, int | None], None]]:
    """For work of unknown size, a bar that appears if it lasts. Gives a function of what is done and of the total."""
    if not _has_terminal():
        yield lambda done, total: None
        return
    from tqdm import tqdm

    def advance(done: int, total: int | None) -> None:
        bar.total = total
        bar.update(done)

    with tqdm(desc=description, unit=unit, unit_scale=True, leave=False, delay=_DELAY_SECONDS) as bar:
        yield advance
