"""Adds whole episodes to a store, from arrays, other buffers and checkpoints."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpureplay_kernels.warn import warn

from .._checkpoint.state import DictState, State
from .._errors import refusing
from .._progress import counting
from .._saving import opened_checkpoint, snapshot, verified
from .._schema.schema import Schema
from .._store import Store, locked
from .appender import Appender
from .arrays import FlatArrays
from .block import Block
from .episodes import EpisodeArrays
from .states import SavedEpisodes

Source = EpisodeArrays | FlatArrays | SavedEpisodes


def extend_episodes(store: Store, source: Any) -> None:
    """A source that is a buffer comes as its store."""
    store.refuse_nesting()
    with store.lock:
        destination = store.settings, store.schema, store.device
    with contextlib.ExitStack() as stack:
        if (state := _state_of(source, stack)) is not None:
            if state.description.rows:
                saved = SavedEpisodes(state, *destination)
                _append(store, saved, saved.blocks())
        elif isinstance(source, Mapping) or hasattr(source, "_fields"):
            flat = FlatArrays(*destination)
            _append(store, flat, flat.blocks(source))
        else:
            episodes = EpisodeArrays(*destination)
            _append(store, episodes, episodes.blocks(_as_iterable(source)))


def _append(store: Store, source: Source, blocks: Iterator[Block]) -> None:
    appender, settings = Appender(), store.settings
    with counting("adding episodes", "row") as advance:
        for block in blocks:
            _append_block(store, appender, source.destination.schema, block, source.total)
            advance(len(block), source.total)
    total, kept, room = appender.given + source.skipped, appender.kept(), settings.envs * settings.rows
    if kept < total:
        envs = settings.envs
        remedies = [f"capacity to {-(-total // envs) * envs:,}"] * (total > room)
        remedies += ["Frames(spare=...), since each episode takes a stack of frames more"] * (kept < min(total, room))
        warn(
            f"extend_episodes had room for the newest {kept:,} rows, so {total - kept:,} of the source's {total:,} "
            f"are not in the buffer. To keep them, raise {' and '.join(remedies)}"
        )


@locked(write=True)
def _append_block(store: Store, appender: Appender, schema: Schema, block: Block, total: int | None) -> None:
    if store.ring is None:
        store.attach(schema, store.allocate(schema))
    assert store.ring is not None
    if store.leaves != tuple(schema.leaves):
        raise RuntimeError("another write gave the buffer its fields while extend_episodes began; call it again")
    appender.append(store.ring, block, total)


def _state_of(source: Any, stack: contextlib.ExitStack) -> State | None:
    """A sound state that can be read in any order, if the source is one."""
    if isinstance(source, Store):
        return snapshot(source)
    state: State
    if isinstance(source, str | bytes | os.PathLike):
        stack.enter_context(refusing(f"cannot add the episodes of {os.fspath(source)!r}"))
        state = stack.enter_context(opened_checkpoint(source))
    elif isinstance(source, dict) and isinstance(source.get("description"), str):
        stack.enter_context(refusing("cannot add the episodes of the state"))
        state = DictState(source)
    else:
        return None
    return verified(state)


def _as_iterable(source: Any) -> Iterable[Any]:
    if hasattr(source, "sample") or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(
            "extend_episodes takes an iterable of episodes, one mapping of arrays, a gpureplay.ReplayBuffer or "
            f"SequenceBuffer, or a checkpoint's path, got {type(source).__module__}.{type(source).__name__}"
        )
    return source  # type: ignore[no-any-return]
