"""A saved state as it is under other Keys, with every row and id that it had."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.layout import CROSS, NEXT_FRAMES, OBS_FRAMES, Layout

from .._inputs.arrays import from_tensor
from .._options import ROLES, Keys
from .._schema.leaf import Leaf
from .._schema.losses import NAN_FLAG, Rules, require_fit, rules_of_cast
from .._schema.settings import Settings, below
from .checks import CHUNK_BYTES, spans
from .description import Description
from .evidence import Flags, apply_evidence, raised
from .ring import Integers
from .state import Bytes, Part, Runs, State, StateChunk, as_bytes, as_values, leaf_name, ranges

_BOOKKEEPING = ("rows.first", "rows.jump", "rows.step", "rows.obs_at", "rows.next_obs_at")


def _with_roles(saved: Description, keys: Keys) -> Description:
    """The fields stay as they are stored, except where a new role needs them plain."""
    settings = dataclasses.replace(saved.settings, keys=keys)
    plain = {leaf.path: dtype for leaf in saved.leaves if (dtype := _plain_dtype(settings, leaf))}
    fields = {name: field for name, field in settings.fields.items() if not any(below(path, name) for path in plain)}
    settings = dataclasses.replace(settings, fields=fields)
    # A leaf may have had its Field from one of those, or as a next_obs that shared the frames of obs.
    lost = {leaf.path: leaf.field for leaf in saved.leaves if settings.field(leaf.path) != leaf.field}
    settings = dataclasses.replace(settings, fields=fields | {path: lost[path] for path in lost if path not in plain})
    leaves = tuple(settings.leaf(leaf.path, leaf.shape, plain.get(leaf.path, leaf.dtype)) for leaf in saved.leaves)
    return dataclasses.replace(saved, settings=settings, leaves=leaves)


def _plain_dtype(settings: Settings, leaf: Leaf) -> torch.dtype | None:
    """The dtype that kernels need this leaf stored in for its role, if it is stored in another and can be cast."""
    if leaf.field.batch_dim or leaf.dtype.is_complex or settings.framed(leaf.path):
        return None
    if settings.is_summed(leaf.path):
        return None if leaf.stored == leaf.dtype == torch.float32 else torch.float32
    return leaf.dtype if leaf.stored != leaf.dtype and leaf.path in map(settings.role, ROLES[2:]) else None


def _columns_in(layout: Layout, lane: int) -> set[int]:
    return {index for index, column in enumerate(layout.columns) if column.lane == lane}


class WithNewRoles(State):
    """The source must be sound, and readable in any order. The bookkeeping of all its rows is held in memory.

    Saved boundaries stay, and new roles add theirs. Turning next_obs off also takes away the jumps that it showed.

    Args:
        compares: Whether observations that only now have both roles are compared.

    Raises:
        ValueError, TypeError: A first write of these fields would refuse the keys, or the frames cannot stay frames.
            A value that its field cannot hold in its new role is refused too, at the latest when it is read.
    """

    def __init__(self, source: State, keys: Keys, compares: bool = True) -> None:
        self._source, self._saved = source, source.description
        description = _with_roles(self._saved, keys)
        if description.nest is not None:
            description = self._recompute(description, compares)
        super().__init__(description)

    def _recompute(self, description: Description, compares: bool) -> Description:
        old, new = self._saved.layout, description.layout
        if _columns_in(new, OBS_FRAMES) != _columns_in(old, OBS_FRAMES) or (
            _columns_in(new, NEXT_FRAMES) not in (_columns_in(old, NEXT_FRAMES), set())
        ):
            raise ValueError(
                "these keys would store other fields as frames than the saved ones: make a buffer with them, and call "
                "buffer.extend_episodes(path)"
            )
        envs = self._source.parts[0]
        saved_envs = StateChunk(envs, 0, envs.length, self._source.read(envs, 0, envs.length))
        counts = saved_envs.numbers("envs.rows")
        self._bounds, self._has_rows = Runs(counts).bounds, counts > 0
        self._oldest = np.zeros(self._saved.rows, bool)
        self._oldest[self._bounds[:-1][self._has_rows]] = True
        self._new: dict[str, Any] = {}  # These tensors take the place of the saved ones.
        saved = {name: self._whole(name) for name in _BOOKKEEPING if name in self._source.entries}
        self._find_boundaries(description, saved, saved_envs, compares)
        description = dataclasses.replace(
            description,
            has_jumps=bool(self._new["rows.jump"].any()),
            has_newest=description.has_newest and new.repeated == old.repeated,
        )
        return self._place_frames(description, saved) if new.frames else description

    def _whole(self, name: str) -> Any:
        rows = self._source.parts[1].only(name)
        dtype = bool if rows.entries[name].dtype is torch.bool else np.int64
        pieces = [self._source.read(*span)[name].reshape(-1).view(dtype) for span in spans([rows], CHUNK_BYTES)]
        return np.concatenate([np.zeros(0, dtype), *pieces])

    def _find_boundaries(
        self, description: Description, saved: dict[str, Any], envs: StateChunk, compares: bool
    ) -> None:
        old, new, oldest = self._saved.layout, description.layout, self._oldest
        first, jumps = saved["rows.first"].copy(), saved.get("rows.jump", np.zeros_like(oldest)) & ~oldest
        # These rows come after a call or a change of the saved episode id, where even "cross" windows stop.
        broken = (saved["rows.step"] == 0) & ~jumps if "rows.step" in saved else np.zeros_like(oldest)
        if description.settings.keys.next_obs is None and self._saved.settings.keys.next_obs is not None:
            first, jumps = first & ~jumps, np.zeros_like(jumps)
        was_cut, ended = first & ~jumps, np.zeros_like(first)
        linked = [
            index
            for index in new.linked
            if new.columns[index].repeats != old.columns[index].repeats
            and (compares or new.columns[index].repeats == index)
        ]
        needed = {new.terminated, new.truncated, *linked, *(new.columns[index].repeats for index in linked)} - {-1}
        rows = self._source.parts[1].only(*map(leaf_name, needed))
        for _, start, stop in spans([rows], CHUNK_BYTES) if needed else ():
            start -= start > 0  # The first row of a span is compared with the last of the span before.
            items = self._source.read(rows, start, stop)
            columns = {index: self._recast(index, items[leaf_name(index)], new) for index in needed}
            for index in {new.terminated, new.truncated} - {old.terminated, old.truncated, -1}:
                self._require_fit(index, as_values(columns[index], new.columns[index]), (NAN_FLAG,))
            apply_evidence(columns, new, linked, first[start:stop], jumps[start:stop])
            ended[start:stop] = raised(columns, new, new.terminated, new.truncated)
        first[oldest], jumps[oldest] = saved["rows.first"][oldest], False  # Before each comes another env's row.
        newest = self._bounds[1:][self._has_rows] - 1
        next_first = envs.flags("envs.next_first")
        next_first[self._has_rows] |= ended[newest]
        self._new |= {"rows.first": first, "rows.jump": jumps, "envs.next_first": next_first}
        if new.counts_steps:
            restarts = broken | (first & ~was_cut & ~np.roll(ended, 1)) if new.boundary == CROSS else first
            steps = self._new["rows.step"] = self._count_steps(restarts, saved["rows.step"])
            next_step = self._new["envs.next_step"] = envs.numbers("envs.next_step").copy()
            counts_on = (next_step[self._has_rows] > 0) & ((new.boundary == CROSS) | ~ended[newest])
            next_step[self._has_rows] = (steps[newest] + 1) * counts_on

    def _count_steps(self, restarts: Flags, saved_steps: Integers) -> Integers:
        """From each restart, and from the saved step of each env's oldest row."""
        row = np.arange(len(restarts))
        origin = np.maximum.accumulate(np.where(restarts | self._oldest, row, 0))
        steps: Integers = row - origin + saved_steps[origin] * self._oldest[origin]
        return steps

    def _place_frames(self, description: Description, saved: dict[str, Any]) -> Description:
        """A row that now begins an episode gets a stack of its own, and `spare` grows if that needs more room."""
        ring, settings = description.layout.frames, description.settings
        assert ring is not None and settings.frames is not None
        stack, first, obs_at = ring.stack, self._new["rows.first"], saved["rows.obs_at"]
        self._next_at = saved.get("rows.next_obs_at", obs_at)
        own_stack = first | self._oldest
        if ring.has_next:
            new_obs, new_next = own_stack * stack, self._next_at - obs_at
        else:
            own_stack |= ring.stacked & self._stacks_differ(obs_at)
            new_obs, new_next = np.where(own_stack, stack, 1), np.zeros_like(obs_at)
        ends = np.cumsum(new_obs + new_next)
        self._new |= {"rows.obs_at": ends - new_next - stack, "rows.next_obs_at": ends - stack}
        # For each frame, the saved one that it is a copy of, or -1 for zeros.
        stops, counts = np.stack([obs_at, self._next_at], 1) + stack, np.stack([new_obs, new_next], 1)
        self._origins = ranges((stops - counts).ravel(), counts.ravel())
        padded = np.flatnonzero(first & ~saved["rows.first"] & (not ring.stacked))
        padding = self._new["rows.obs_at"][padded, None] + np.arange(stack - 1)
        self._origins[padding] = -1 if ring.zero_padding else obs_at[padded, None] + stack - 1
        frames = self._new["envs.frames"] = np.diff(np.concatenate([[0], ends])[self._bounds])
        if (most := int(frames.max())) > description.layout.most_frames:
            spare = math.ceil(1000 * ((most - 2 * stack) / settings.rows - 1) + 1e-6) / 1000
            settings = dataclasses.replace(settings, frames=dataclasses.replace(settings.frames, spare=spare))
        return dataclasses.replace(description, settings=settings, frames=len(self._origins))

    @staticmethod
    def _stacks_differ(obs_at: Integers) -> Flags:
        """Whether each saved obs is not the one before it moved on by one frame."""
        differs: Flags = np.diff(obs_at, prepend=-1) != 1
        return differs

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        if part.name == "frames":
            return self._frames(part.entries, self._origins[start:stop])
        source = self._source.parts[part.name == "rows"]
        items = self._source.read(source.only(*part.entries.keys() - self._new.keys()), start, stop)
        for name in part.entries.keys() & self._new.keys():
            items[name] = as_bytes(torch.from_numpy(self._new[name][start:stop].copy()))
        for index in range(len(self._saved.leaves)):
            name = leaf_name(index)
            if name in part.entries and name not in items:
                items[name] = self._next_obs_from_frames(index, start, stop)
            elif name in items:
                items[name] = self._recast(index, items[name], self.description.layout)
        return {name: items[name] for name in part.entries}

    def _recast(self, index: int, rows: Bytes, new: Layout) -> Bytes:
        saved, stored = self._saved.layout.columns[index], new.columns[index].stored
        if stored == saved.stored:
            return rows
        values = as_values(rows, saved)
        self._require_fit(index, values, rules_of_cast(values.dtype, stored, stored))
        return as_bytes(values.to(stored))

    def _require_fit(self, index: int, values: Tensor, rules: Rules) -> None:
        if values.numel():
            name = f"with these keys, {self._saved.leaves[index].name}"
            require_fit(name, from_tensor(values), rules, 1)

    def _frames(self, names: Any, origins: Integers) -> dict[str, Bytes]:
        high = max(int(origins.max()), 0)
        low = int(origins.min(where=origins >= 0, initial=high))
        items = self._source.read(self._source.parts[2].only(*names), low, high + 1)
        return {name: items[name][np.maximum(origins - low, 0)] * (origins >= 0)[:, None] for name in names}

    def _next_obs_from_frames(self, index: int, start: int, stop: int) -> Bytes:
        """As it was written: a whole stack, or its newest frame."""
        ring, name = self._saved.layout.frames, leaf_name(self._saved.layout.columns[index].frames_of)
        assert ring is not None
        origins = self._next_at[start:stop, None] + np.arange(0 if ring.stacked else ring.stack - 1, ring.stack)
        frames = self._frames([name], origins.ravel())[name]
        return frames.reshape(stop - start, frames.size // (stop - start))
