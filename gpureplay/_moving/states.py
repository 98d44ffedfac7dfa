"""The episodes of a saved state, which may be a file's or a live buffer's."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from gpureplay_kernels.layout import CROSS

from .._checkpoint.checks import CHUNK_ITEMS, raised
from .._checkpoint.evidence import Flags
from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes, Part, Runs, State, StateChunk, as_values, leaf_name, ranges
from .._encode.stacks import refuse_written_stacks
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.settings import Settings
from .destination import BAD_DATA, Destination, encoded, first_schema, refusal
from .episodes import Block, Episodes, Outline, find_episodes

# Envs take turns, so that what is old in the source is old in the destination too. A turn is a read of its own.
_MOST_ROUNDS, _FREE_TURNS, _BYTES_A_TURN = 64, 64, 2 << 20
# The short episodes of a larger source are planned in bundles, which bounds the memory of the plan.
_MOST_BUNDLES = 1 << 18
_COMPARED_ROWS = 64


def _newest_counts(counts: Integers, room: int) -> Integers:
    """How many of its newest rows each env keeps, as evenly as can be, for `room` in all."""
    if counts.sum() <= room:
        return counts
    low, high = 0, int(counts.max())  # a limit that fits, and one that does not
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if counts.clip(max=middle).sum() <= room else (low, middle)
    kept = counts.clip(max=low)
    kept[np.flatnonzero(counts > low)[: room - kept.sum()]] += 1
    return kept


class SavedEpisodes:
    """The state must be sound, and have rows. With `newest`, rows that the destination has no room for are not read.

    For "cross" windows an episode here is a run of rows between two breaks, since those windows run over flags.
    """

    def __init__(
        self, state: State, newest: bool, settings: Settings, schema: Schema | None, device: torch.device
    ) -> None:
        self._state, self._saved = state, state.description.layout
        envs, self._rows, self._frames = state.parts
        per_env = self._chunk(envs, 0, envs.length)
        counts, self._added = per_env.numbers("envs.rows"), per_env.numbers("envs.added")
        self._stops = Runs(counts).bounds[1:]
        self._starts = self._stops - (_newest_counts(counts, settings.envs * settings.rows) if newest else counts)
        self.skipped = state.description.rows - int((self._stops - self._starts).sum())
        try:
            self._match(settings, schema, device)
            self._refuse_stacks()
        except (TypeError, ValueError) as error:
            raise refusal("episode 0, or any other", error) from error
        self.total: int | None = state.description.rows - self.skipped
        layout = self.destination.layout
        flags = {self._origins[flag] for flag in (layout.terminated, layout.truncated) if flag >= 0}
        shared_flags = flags & {self._saved.terminated, self._saved.truncated}
        self._passed_flags = shared_flags if layout.boundary == CROSS else set()
        self._compared = [index for index in layout.linked if self._was_compared(index)]
        sees_more = flags != shared_flags or (*self._compared,) != layout.linked or not self._has_same_frames()
        # The leaves are read ahead only if the destination can refuse them, or can see further endings in them.
        self._reads_ahead = sees_more or bool(self._recoded)
        self._counts_frames = bool(layout.frames and self._saved.frames)
        # What an env keeps begins with a break, and the row that it may have jumped from is not here.
        self._oldest = np.union1d(self._starts, np.append(0, self._stops))
        self._find_bundles()

    def episodes(self) -> Iterator[Episodes]:
        for _, episodes in self._groups():
            yield episodes

    def outlines(self) -> Iterator[Outline]:
        if not (self._reads_ahead and self.destination.layout.frames):  # Further endings would take further frames.
            yield Outline(self._lengths, self._frame_counts, np.searchsorted(self._stops, self._bundles, "right"))
        if self._reads_ahead:
            found = [(np.zeros(0, np.int64),) * 3]
            with contextlib.suppress(*BAD_DATA):  # It is raised again once the episodes before it are written.
                for start, (bounds, _, frames, _) in self._groups():
                    at = np.flatnonzero(self._begins_bundle(start + bounds[:-1]))
                    origins = np.searchsorted(self._stops, start + bounds[at], "right")
                    found.append((np.add.reduceat(np.diff(bounds), at), np.add.reduceat(frames, at), origins))
            yield Outline(*map(np.concatenate, zip(*found, strict=True)))

    def _chunk(self, part: Part, start: int, stop: int) -> StateChunk:
        return StateChunk(part, start, stop, self._state.read(part, start, stop))

    def _match(self, settings: Settings, schema: Schema | None, device: torch.device) -> None:
        """Settle the destination, and find each of its leaves in the source."""
        description, columns = self._state.description, self._saved.columns
        if schema is None:
            no_rows = []
            for leaf, column in zip(description.leaves, columns, strict=False):
                shape, dim = column.out_shape, settings.field(leaf.path).batch_dim
                no_rows.append(torch.empty((*shape[:dim], 0, *shape[dim:]), dtype=leaf.dtype, device="cpu"))
            schema = first_schema(settings, nesting.fill(description.nest, no_rows), 0, device, description.settings)
        self._origins: dict[int, int] = {}  # for each of the destination's leaves, the source's
        nesting.match(schema.nest, nesting.fill(description.nest, range(len(description.leaves))), self._origins)
        shapes = [columns[self._origins[index]].out_shape for index in range(len(schema.leaves))]
        self.destination = Destination(settings, schema, shapes)
        self._recoded = set()
        for index, leaf in enumerate(self.destination.leaves):
            saved = columns[self._origins[index]]
            if saved.out_shape != leaf.shape and {saved.out_shape, leaf.shape} != {(), (1,)}:
                raise ValueError(f"{leaf.name} must have rows of shape {leaf.shape}, got {saved.out_shape}")
            if (saved.stored, saved.dtype, saved.quantize) != (leaf.stored, leaf.dtype, leaf.field.quantize):
                self._recoded.add(index)

    def _refuse_stacks(self) -> None:
        """A source without `Frames` does not say whether it holds stacks, so its first rows must."""
        destination, count = self.destination, min(int(self._stops[self._stops > 0][0]), _COMPARED_ROWS)
        if not destination.pads:
            return
        try:
            rows, layout = self._read(0, 0, count).leaves, destination.layout
        except BAD_DATA:  # It is raised again once the episodes before it are written.
            return
        values = [as_values(rows[at], layout.columns[at]).view(count, *layout.columns[at].shape) for at in sorted(rows)]
        refuse_written_stacks(layout, destination.leaves, values, (count,), 1)

    def _was_compared(self, index: int) -> bool:
        """Whether the source has compared this linked column of the destination with the same other column."""
        own, other = self._origins[index], self._origins[self.destination.layout.columns[index].repeats]
        return self._saved.columns[own].repeats == other or self._saved.columns[other].frames_of == own

    def _has_same_frames(self) -> bool:
        """Whether the destination's frames, if it has any, will be those of the source."""
        ours, saved, origins = self.destination.layout, self._saved, self._origins
        if not (ours.frames and saved.frames):
            return not ours.frames
        pairs = [(ours.columns[index], saved.columns[origin]) for index, origin in origins.items()]
        return (
            ours.frames.stack == saved.frames.stack
            and (ours.frames.stacked or (self.destination.restacks and not saved.frames.stacked))
            and all(
                (own.lane, origins.get(own.frames_of, -1)) == (other.lane, other.frames_of)
                for own, other in pairs
                if own.framed or other.framed
            )
        )

    def _saved_starts(self, start: int, stop: int) -> Iterator[tuple[Integers, Flags, Integers]]:
        """Some at a time: the rows that begin an episode, whether each is a jump, and its first frame or 0."""
        saved, keys, ended = self._saved, self._state.description.settings.keys, False
        # A destination that is told not to compare observations takes no break that only they show.
        drops_jumps = self.destination.settings.keys.next_obs is None and keys.next_obs is not None
        names = "rows.first", "rows.jump", "rows.step", "rows.obs_at", *map(leaf_name, self._passed_flags)
        for low in range(start, stop, CHUNK_ITEMS):
            rows = self._chunk(self._rows.only(*names), low, min(low + CHUNK_ITEMS, stop))
            jumps = rows.flags("rows.jump")
            first = rows.flags("rows.first") & ~(jumps & drops_jumps)
            if self._passed_flags:  # An episode runs on over these, unless the source has a break there too.
                flagged = np.logical_or.reduce([raised(rows, saved, flag) for flag in self._passed_flags])
                restarts = rows.numbers("rows.step") == 0 if saved.boundary == CROSS else False
                first &= ~np.append(ended, flagged[:-1]) | restarts | jumps
                ended = flagged[-1]
            oldest = self._oldest[slice(*np.searchsorted(self._oldest, [low, rows.stop]))] - low
            first[oldest], jumps[oldest] = True, False
            at = np.flatnonzero(first)
            yield low + at, jumps[at], rows.numbers("rows.obs_at")[at] if self._counts_frames else 0 * at

    def _begins_bundle(self, starts: Integers) -> Flags:
        """Of the episodes with these ascending starts. A bundle is some consecutive episodes of one env."""
        grain = -(-self._rows.length // _MOST_BUNDLES)
        begins: Flags = (np.diff(starts // grain, prepend=-1) != 0) | np.isin(starts, self._oldest)
        return begins

    def _find_bundles(self) -> None:
        """Set the first row, the length and the frames of each bundle, in the order in which they go in."""
        found = []
        for starts, _, first_frames in self._saved_starts(0, self._rows.length):
            begins = self._begins_bundle(starts)
            found.append((starts[begins], first_frames[begins]))
        starts, first_frames = map(np.concatenate, zip(*found, strict=True))
        turns, envs = _FREE_TURNS + self._state.nbytes // _BYTES_A_TURN, len(self._stops)
        rounds = 1 if envs == 1 else max(1, min(_MOST_ROUNDS, turns // envs))
        wanted = self._starts[:, None] + (self._stops - self._starts)[:, None] * np.arange(rounds + 1) // rounds
        cuts = np.searchsorted(starts, wanted).T  # [rounds + 1, envs]
        order = ranges(cuts[:-1].ravel(), np.diff(cuts, axis=0).ravel())
        self._bundles, self._lengths = starts[order], np.diff(starts, append=self._rows.length)[order]
        self._frame_counts = np.diff(first_frames, append=self._frames.length * self._counts_frames)[order]

    def _groups(self) -> Iterator[tuple[int, Episodes]]:
        """The episodes of some consecutive saved rows at a time, and the first of those rows."""
        starts, stops = self._bundles, self._bundles + self._lengths
        apart = (starts != np.append(-1, stops[:-1])) | (np.diff(starts // CHUNK_ITEMS, prepend=-1) != 0)
        for low, high in itertools.pairwise([*np.flatnonzero(apart).tolist(), len(starts)]):
            start, stop = int(starts[low]), int(stops[high - 1])
            firsts, jumps, frames = map(np.concatenate, zip(*self._saved_starts(start, stop), strict=True))
            frames = np.diff(frames, append=frames[0] + self._frame_counts[low:high].sum())
            bounds, read = np.append(firsts, stop) - start, functools.partial(self._read, start)
            episodes, error = Episodes(bounds, jumps, frames, read), None
            if self._reads_ahead:
                over_flags = self.destination.layout.boundary == CROSS
                episodes, error = find_episodes(self.destination, read, bounds, jumps, self._compared, over_flags)
            yield start, episodes
            if error is not None:
                env = int(np.searchsorted(self._stops, row := start + episodes.bounds[-1], "right"))
                first_id = (self._added[env] - self._stops[env] + row) * len(self._stops) + env
                raise refusal(f"the episode of env {env} that begins at id {first_id}", error) from error

    def _read(self, offset: int, start: int, stop: int) -> Block:
        rows = self._chunk(self._rows, offset + start, offset + stop)
        saved = rows.data | self._stacks(rows)
        leaves = {index: saved[leaf_name(origin)] for index, origin in self._origins.items()}
        leaves |= {index: self._recode(index, leaves[index]) for index in self._recoded}
        return Block(leaves, rows.numbers("rows.priority", np.float32) if self._saved.prioritized else None)

    def _stacks(self, rows: StateChunk) -> dict[str, Bytes]:
        """[N, bytes] for each leaf that is saved as frames."""
        if (ring := self._saved.frames) is None:
            return {}
        obs_at, next_at = rows.numbers("rows.obs_at"), rows.numbers(f"rows.{'next_' * ring.has_next}obs_at")
        frames, count = self._state.read(self._frames, int(obs_at[0]), int(next_at[-1]) + ring.stack), len(obs_at)
        # Within an episode each next_obs is the following obs, and then both are views of one copy.
        at = np.append(obs_at, next_at[-1:] if np.array_equal(obs_at[1:], next_at[:-1]) else next_at)
        places = (at if ring.has_next else obs_at)[:, None] - obs_at[0] + np.arange(ring.stack)
        stacks = {
            name: data.take(places, 0).reshape(len(places), ring.stack * data.shape[1]) for name, data in frames.items()
        }
        columns = enumerate(self._saved.columns)
        following = {
            leaf_name(i): stacks[leaf_name(each.frames_of)][-count:] for i, each in columns if each.frames_of >= 0
        }
        return {name: data[:count] for name, data in stacks.items()} | following

    def _recode(self, index: int, data: Bytes) -> Bytes:
        """The values that a read of the source gives, stored as a write to the destination would."""
        leaf, column = self.destination.leaves[index], self._saved.columns[self._origins[index]]
        values = as_values(data, column).view(len(data), *leaf.shape)
        return encoded(leaf, values.movedim(0, leaf.field.batch_dim), len(data))
