"""Adds whole episodes to a store, from arrays, other buffers and checkpoints.

A source (`arrays.py`, `items.py`, `states.py`) encodes rows for the `Destination` and finds its `Episodes`. `room.py`
plans which env each goes to, and `writing.py` passes them to `Store.write`, whose kernels place and evict rows.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpureplay_kernels.layout import HEAD, MISFIT, TAIL
from gpureplay_kernels.warn import warn

from .._checkpoint.ring import Integers
from .._checkpoint.state import DictState, State
from .._errors import refusing
from .._progress import counting
from .._saving import opened_checkpoint, snapshot, verified
from .._schema.settings import Settings
from .._store import Store
from .arrays import flat_arrays
from .episodes import Episodes, Outline, Source
from .items import Items
from .lazy import with_plain_groups
from .room import Plan, Room, overflow_error, pack
from .states import SavedEpisodes
from .writing import EpisodeWriter, cursors_of


def extend_episodes(store: Store, given: Any, ends: Any, overflow: str) -> None:
    """The body of the public call. A source that is a buffer comes as its store."""
    if not isinstance(overflow, str) or overflow not in ("error", "newest"):
        raise ValueError(f'overflow must be "error" or "newest", got {overflow!r}')
    store.refuse_nesting()
    for each in (store, given) if isinstance(given, Store) else (store,):
        each.raise_faults()
    with contextlib.ExitStack() as stack:
        if (source := _as_source(store, given, ends, overflow == "newest", stack)) is None:
            return
        writer = None
        with counting("adding episodes", "row") as advance:
            for episodes, plan in _newest(store, source) if overflow == "newest" else _whole(store, source):
                writer = writer or EpisodeWriter(store, source.destination)
                for rows in writer.write(episodes, plan):
                    advance(rows, source.total)
    if writer is not None:
        skipped = source.skipped if isinstance(source, SavedEpisodes) else 0
        _warn_of_loss(store.settings, writer.kept, writer.given + skipped)


def _room(store: Store, source: Source) -> tuple[Integers, Integers, int, int]:
    """The arguments of `Room`, as the buffer is now."""
    cursors, layout = cursors_of(store, TAIL + 1, range(store.settings.envs)), source.destination.layout
    frames = layout.most_frames
    if (ring := store.ring) is not None and ring.layout.frames and ring.table.streams.was_captured:
        frames = ring.layout.frames.length
    return cursors[HEAD] - cursors[TAIL], cursors[HEAD], layout.rows, frames


def _newest(store: Store, source: Source) -> Iterator[tuple[Episodes, Plan]]:
    room = None
    for episodes in source.episodes():
        room = room or Room(*_room(store, source))
        ring = source.destination.layout.frames
        padding = ring.stack - (not ring.has_next) if ring else 0
        yield episodes, room.cut(np.diff(episodes.bounds), episodes.frames, padding, source.total)


def _whole(store: Store, source: Source) -> Iterator[tuple[Episodes, Plan]]:
    """A source that has an outline is planned, or refused, before any of it is written."""
    outline = None
    for outline in source.outlines():
        if (plan := pack(outline, *_room(store, source))) is not None:
            return _as_planned(source, plan)
    if outline is not None:
        raise overflow_error(outline, source.destination, "cannot add the source, so nothing was added")
    return _as_they_come(store, source)


def _as_planned(source: Source, plan: Plan) -> Iterator[tuple[Episodes, Plan]]:
    bounds, start = np.append(0, np.cumsum(plan.counts)), 0
    for episodes in source.episodes():
        stop = start + int(episodes.bounds[-1])
        low, high = np.searchsorted(bounds, [start + 1, stop])
        cuts = bounds[low - 1 : high + 1] - start
        if stop > bounds[-1] or not np.isin(cuts[1:-1], episodes.bounds).all():
            raise _changed(start)
        yield episodes, Plan(np.diff(cuts.clip(0, stop - start)), plan.envs[low - 1 : high])
        start = stop
    if start < bounds[-1]:
        raise _changed(start)


def _changed(added: int) -> RuntimeError:
    return RuntimeError(
        f"the source gave other episodes when it was read again, so only its first {added:,} rows were added; pass "
        "iter(source), which is read once"
    )


def _as_they_come(store: Store, source: Source) -> Iterator[tuple[Episodes, Plan]]:
    room, seen, added = None, [], 0
    for episodes in source.episodes():
        room = room or Room(*_room(store, source))
        seen.append((lengths := np.diff(episodes.bounds), episodes.frames))
        yield episodes, (plan := room.whole(lengths, episodes.frames))
        added += int(plan.counts.sum())
        if len(plan.counts) < len(lengths):
            lengths, frames = map(np.concatenate, zip(*seen, strict=True))
            what = f"cannot add more than the iterator's first {added:,} rows, which stay. Of what it has given so far"
            raise overflow_error(Outline(lengths, frames), source.destination, what, in_order=True)


def _warn_of_loss(settings: Settings, kept: int, total: int) -> None:
    envs, room = settings.envs, settings.envs * settings.rows
    if kept < total:
        remedies = [f"capacity to {-(-total // envs) * envs:,}"] * (total > room)
        remedies += ["Frames(spare=...), since each episode takes a stack of frames more"] * (kept < min(total, room))
        warn(
            f"extend_episodes had room for the newest {kept:,} rows, so {total - kept:,} of the source's {total:,} "
            f"are not in the buffer. To keep them, raise {' and '.join(remedies)}"
        )


def _as_source(store: Store, given: Any, ends: Any, newest: bool, stack: contextlib.ExitStack) -> Source | None:
    """None stands for a source that is known to have no rows."""
    with store.lock:
        buffer = store.settings, store.schema, store.device
    given = with_plain_groups(given)
    is_state = isinstance(given, dict) and isinstance(given.get("description"), str)
    if not is_state and (isinstance(given, Mapping) or hasattr(given, "_fields")):
        return flat_arrays(given, ends, *buffer)
    if ends is not None:
        raise TypeError("ends is for one mapping of [N, ...] arrays; any other source has episodes of its own")
    state: State
    if isinstance(given, Store):
        state = snapshot(given)
    elif isinstance(given, str | bytes | os.PathLike):
        stack.enter_context(refusing(f"cannot add the episodes of {os.fspath(given)!r}"))
        state = verified(stack.enter_context(opened_checkpoint(given)))
    elif is_state:
        stack.enter_context(refusing("cannot add the episodes of the state"))
        state = verified(DictState(given))
    elif hasattr(given, "sample") or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise TypeError(
            "extend_episodes takes an iterable of episodes, one mapping of arrays, a gpureplay.ReplayBuffer or "
            f"SequenceBuffer, or a checkpoint's path, got {type(given).__module__}.{type(given).__name__}"
        )
    else:
        return Items(given, *buffer)
    with store.lock:  # A value that did not fit its field comes along, so the next call that waits says so.
        store.unchecked_faults |= state.description.faults & MISFIT
    return SavedEpisodes(state, newest, *buffer) if state.description.rows else None
