"""Streams a state in chunks, and checks on the way everything that kernels take on trust."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpureplay_kernels.layout import CROSS, Layout

from .._errors import CheckpointError
from .description import Description
from .state import Part, Runs, State, StateChunk, leaf_name

CHUNK_BYTES = 8 << 20
CHUNK_ITEMS = 1 << 16  # bounds the indices, which can outweigh narrow rows
_MOST_IDS, _MOST_STEPS = 1 << 60, 1 << 58  # These leave room in int64 for the ids and the marks to come.


def checked_chunks(state: State, chunk_bytes: int | None = None) -> Iterator[StateChunk]:
    """The chunks of `spans`. The state is sound if this runs to its end."""
    checker = None
    for part, start, stop in spans(state.parts, chunk_bytes or CHUNK_BYTES):
        chunk = StateChunk(part, start, stop, state.read(part, start, stop))
        if checker is None:
            checker = Checker(state.description, chunk)
        elif part.name == "rows":
            checker.check_rows(chunk)
        yield chunk


def spans(parts: list[Part], chunk_bytes: int) -> Iterator[tuple[Part, int, int]]:
    """All envs in one chunk, then the rows, then the frames."""
    for part in parts:
        item_bytes = sum(entry.item_bytes for entry in part.entries.values())
        size = part.length if part.name == "envs" else max(1, min(CHUNK_ITEMS, chunk_bytes // max(item_bytes, 1)))
        for start in range(0, part.length, size):
            yield part, start, min(start + size, part.length)


def raised(chunk: StateChunk, layout: Layout, flag: int) -> NDArray[np.bool_]:
    """Which of the chunk's rows have the flag in column `flag`, or -1, set."""
    if flag < 0:
        return np.zeros(chunk.stop - chunk.start, bool)
    bits = chunk.numbers(leaf_name(flag), f"i{layout.columns[flag].stored.itemsize}").astype(np.int64)
    return (bits & layout.truth_bits(flag)).astype(np.bool_)


def _require(holds: Any, otherwise: str) -> None:
    if not np.all(holds):
        raise CheckpointError(f"it is inconsistent: {otherwise}")


def _within(values: NDArray[Any], low: Any, high: Any, name: str) -> NDArray[Any]:
    """Call before any arithmetic on `values`, which could overflow."""
    _require((low <= values) & (values <= high), f"{name} is out of range")
    return values


def _bounded(chunk: StateChunk, name: str, high: Any, dtype: Any = np.int64) -> NDArray[Any]:
    """A tensor of numbers from 0 to `high`, or zeros if this kind of buffer has none."""
    if name not in chunk.data:
        return np.zeros(chunk.stop - chunk.start, dtype)
    return _within(chunk.numbers(name, dtype), 0, high, name)


class Checker:
    """It checks the envs as it is made, and then takes the rows in order."""

    def __init__(self, description: Description, envs: StateChunk) -> None:
        self._layout = layout = description.layout
        added = _bounded(envs, "envs.added", _MOST_IDS // layout.envs)
        self._counts = _bounded(envs, "envs.rows", np.minimum(added, layout.rows))
        self._tails = added - self._counts
        _bounded(envs, "envs.cleared", self._tails)
        frames = _bounded(envs, "envs.frames", layout.most_frames)
        self._rows, self._frames = Runs(self._counts), Runs(frames)
        _require(self._rows.bounds[-1] == description.rows, "envs.rows does not sum to the number of rows")
        _require(self._frames.bounds[-1] == description.frames, "envs.frames does not sum to the number of frames")
        self._next_first = _bounded(envs, "envs.next_first", 1, np.uint8) != 0
        self._next_step = _bounded(envs, "envs.next_step", np.minimum(added, _MOST_STEPS))
        fresh = self._next_first & (self._next_step == 0) & (frames == 0)
        _require(fresh | (self._counts > 0), "an env without rows has frames, or is within an episode")
        # Of the last row of the previous chunk: whether it ended an episode, its step, its newest stack.
        self._previous: tuple[Any, ...] = (False, 0, 0)

    def check_rows(self, chunk: StateChunk) -> None:
        layout = self._layout
        env, place = self._rows.locate(chunk.start, chunk.stop)
        oldest, newest = place == 0, place == self._counts[env] - 1
        _bounded(chunk, "rows.priority", np.finfo(np.float32).max, np.float32)
        first = _bounded(chunk, "rows.first", 1, np.uint8) != 0
        step = _bounded(chunk, "rows.step", np.minimum(self._tails[env] + place, _MOST_STEPS))
        jump = _bounded(chunk, "rows.jump", 1, np.uint8) != 0
        _require(~jump | (first & (step == 0)), "a row jumps without beginning an episode")
        obs_at = _bounded(chunk, "rows.obs_at", self._frames.bounds[-1])
        next_at = obs_at
        if "rows.next_obs_at" in chunk.data:
            next_at = _bounded(chunk, "rows.next_obs_at", self._frames.bounds[-1])
        ended = raised(chunk, layout, layout.terminated) | raised(chunk, layout, layout.truncated)

        own = (ended, step, next_at)
        ended_before, step_before, stack_before = (
            np.concatenate([[previous], values[:-1]]) for previous, values in zip(self._previous, own, strict=True)
        )
        self._previous = tuple(values[-1] for values in own)
        _require(oldest | self._follows(ended_before, step_before, first, step), "a row does not follow the one before")
        due = self._next_first[env[newest]], self._next_step[env[newest]]
        _require(self._follows(ended[newest], step[newest], *due), "an env's next row does not follow its newest")
        _require(self._starts_rightly(first, step), "rows.first disagrees with rows.step")

        if (frames := layout.frames) is None:
            return
        stack, gap, moved = frames.stack, obs_at - stack_before, next_at - obs_at
        if frames.has_next:
            placed = gap == np.where(first, stack, 0)
            _require((moved == 1) | (frames.stacked & (moved == stack)), "a next_obs is not placed after its obs")
        else:
            placed = np.where(first, gap == stack, (gap == 1) | (frames.stacked & (gap == stack)))
        _require(np.where(oldest, obs_at == self._frames.bounds[env], placed), "an obs is not placed after the last")
        _require(next_at[newest] + stack == self._frames.bounds[env[newest] + 1], "an env's frames outlast its rows")

    def _starts_rightly(self, first: NDArray[Any], step: NDArray[Any]) -> Any:
        if not self._layout.counts_steps:
            return True
        return first | (step > 0) if self._layout.boundary == CROSS else first == (step == 0)

    def _follows(self, ended: NDArray[Any], before: NDArray[Any], first: NDArray[Any], step: NDArray[Any]) -> Any:
        """Whether rows with `first` and `step` can come after rows with `ended` and the step `before`."""
        counted = (step == 0) | (step == before + 1)
        return (first | ~ended) & counted & self._starts_rightly(first, step)
