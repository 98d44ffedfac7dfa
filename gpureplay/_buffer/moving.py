"""The calls that take whole episodes out of a buffer, and put them into one."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import FIRST, HEAD, NO_WINDOWS, TAIL
from gpureplay_kernels.warn import warn

from .._batch import TRANSITION, Batch
from .._checkpoint.checks import CHUNK_BYTES, CHUNK_ITEMS
from .._checkpoint.ring import row_slots, take
from .._checkpoint.state import DictState, State
from .._errors import refusing
from .._moving.appender import Appender
from .._moving.arrays import FlatArrays
from .._moving.block import Block
from .._moving.episodes import EpisodeArrays
from .._moving.states import SavedEpisodes
from .._options import Name
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.selection import Choice, as_choice
from .progress import counting
from .reading import Reading
from .saving import Saving, opened_checkpoint, verified
from .single_rows import SingleRows

Source = EpisodeArrays | FlatArrays | SavedEpisodes


class Moving(Saving, Reading):
    @between_graphs
    def episodes(self, fields: Iterable[Name] | None = None) -> Iterator[Batch]:
        """Each episode's live rows, as a batch of [T, ...] leaves: env by env, and oldest first. Waits for the device.

        Rows are read as their turn comes. Those added after this call are left out, as are those evicted by then.
        """
        choice = as_choice(fields, None)
        with self._lock:
            with self._alone():
                ring = self._waited_ring()
                if ring is None:
                    return iter(())
                self._look_up_episodes(ring)
                heads = ring.cursors[HEAD].tolist()
            reader = self if ring.layout.boundary == NO_WINDOWS else SingleRows(self)
            self._single_rows(reader, ring.header[:0], choice)  # checks the names
        return self._episodes(ring, reader, heads, choice)

    def _single_rows(self, reader: "Moving | SingleRows", ids: Tensor, choice: Choice | None) -> Batch:
        if isinstance(reader, SingleRows):
            return reader.get(ids, fields=choice and choice[0])
        return self._get(ids, choice, 0.0, None)

    def _episodes(
        self, ring: Ring, reader: "Moving | SingleRows", heads: list[int], choice: Choice | None
    ) -> Iterator[Batch]:
        layout = ring.layout
        most = max(1, min(CHUNK_ITEMS, CHUNK_BYTES // max(layout.row_bytes, 1)))
        for env in range(layout.envs):
            t, head = 0, heads[env]
            while t < head:
                with self._lock:  # short episodes are read many at a time
                    with self._alone():
                        ring.enter()
                        head = min(head, int(ring.cursors[HEAD, env]))  # `load_state_dict` can move it back
                        bounds = _episode_bounds(ring, env, t, head, most)
                    ids = torch.arange(bounds[0], bounds[-1], device=self._device) * layout.envs + env
                    rows = self._single_rows(reader, ids, choice)
                yield from self._cut(rows, bounds)
                t = bounds[-1] if len(bounds) > 1 else head

    def _cut(self, rows: Batch, bounds: list[int]) -> Iterator[Batch]:
        """Each episode owns its memory, so that keeping or saving one keeps or saves no other."""
        leaves: list[Any] = []
        nest = nesting.outline(rows, leaves)
        parts = [(leaf, self._settings.field(path).batch_dim) for path, leaf in leaves]
        parts += [(rows.ids, 0), (rows.weights, 0), (rows.mask, 0), (torch.ones_like(rows.ids), 0)]
        lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
        for views in zip(*(tensor.split_with_sizes(lengths, dim) for tensor, dim in parts), strict=True):
            own = views if len(lengths) == 1 else [view.clone(memory_format=torch.contiguous_format) for view in views]
            episode = Batch(nesting.fill(nest, own), TRANSITION, None, self._maker)
            vars(episode).update(zip(TRANSITION, own[len(leaves) :], strict=True))
            yield episode

    @between_graphs
    def extend_episodes(self, source: Any) -> None:
        """Add whole episodes, whatever the `num_envs` of either side. Waits for the device.

        Each goes to the env with the most room, between two breaks. Beyond the buffer's room the newest rows stay,
        and a warning counts the others. Other threads' calls run between blocks of a few megabytes.

        Args:
            source: An iterable of episodes, each a mapping of [T, ...] leaves; one mapping of [N, ...] leaves, which
                is cut at its flags, its episode ids and wherever obs is not the previous next_obs; or a buffer, its
                `state_dict()` or its checkpoint's path, with their priorities.

        Raises:
            ValueError, TypeError: An episode does not fit the schema. Those before it stay, and no part of it does.
            CheckpointError: The checkpoint is damaged. Nothing is added.
        """
        with self._lock, self._alone():
            destination = self._settings, self._schema, self._device
        with contextlib.ExitStack() as stack:
            if (state := _state_of(source, stack)) is not None:
                if state.description.rows:
                    saved = SavedEpisodes(state, *destination)
                    self._append(saved, saved.blocks())
            elif isinstance(source, Mapping) or hasattr(source, "_fields"):
                flat = FlatArrays(*destination)
                self._append(flat, flat.blocks(source))
            else:
                episodes = EpisodeArrays(*destination)
                self._append(episodes, episodes.blocks(_as_iterable(source)))

    def _append(self, source: Source, blocks: Iterator[Block]) -> None:
        appender = Appender()
        with counting("adding episodes", "row") as advance:
            for block in blocks:
                with self._lock, self._changing():
                    ring = self._ring_for(source.destination.schema)
                    ring.enter()
                    appender.append(ring, block, source.total)
                advance(len(block), source.total)
        total, kept, room = appender.given + source.skipped, appender.kept(), self._settings.envs * self._settings.rows
        if kept < total:
            envs = self._settings.envs
            remedies = [f"capacity to {-(-total // envs) * envs:,}"] * (total > room)
            remedies += ["Frames(spare=...), since each episode takes a stack of frames more"] * (
                kept < min(total, room)
            )
            warn(
                f"extend_episodes had room for the newest {kept:,} rows, so {total - kept:,} of the source's {total:,} "
                f"are not in the buffer. To keep them, raise {' and '.join(remedies)}"
            )

    def _ring_for(self, schema: Schema) -> Ring:
        if self._ring is None:
            self._attach_ring(schema, self._allocate(schema))
        assert self._ring is not None and self._schema is not None
        if list(self._schema.leaves) != list(schema.leaves):
            raise RuntimeError("another write gave the buffer its fields while extend_episodes began; call it again")
        return self._ring


def _episode_bounds(ring: Ring, env: int, start: int, head: int, most: int) -> list[int]:
    """Of the env's next whole episodes from `start` on: one, or as many as make about `most` rows."""
    bounds = [min(head, max(start, int(ring.cursors[TAIL, env])))]
    for at in range(bounds[0] + 1, head, most):
        t = np.arange(at, min(at + most, head))
        marks = take(ring.marks, row_slots(ring, np.full_like(t, env), t)).view(np.int64)[:, 0]
        bounds += t[marks & FIRST != 0].tolist()
        if len(bounds) > 1 and at + most < head:
            return bounds
    return [*bounds, head] if bounds[0] < head else bounds


def _state_of(source: Any, stack: contextlib.ExitStack) -> State | None:
    """A sound state that can be read in any order, if the source is one."""
    if isinstance(source, Saving):
        return source._snapshot()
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
