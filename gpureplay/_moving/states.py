"""The episodes of a saved state, which may be a file's or a live buffer's."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from gpureplay_kernels.layout import NEXT_FRAMES, OBS_FRAMES

from .._checkpoint.checks import CHUNK_BYTES, CHUNK_ITEMS
from .._checkpoint.ring import Integers
from .._checkpoint.state import Bytes, Chunk, Runs, State, as_values, leaf_name
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.settings import Settings
from .arrays import refusal
from .block import Block, Stacks, merged
from .destination import Destination, encoded, first_schema

# Envs take turns, so that what is old in the source is old in the destination too. A turn is a read of its own.
_MOST_ROUNDS, _FREE_TURNS, _BYTES_A_TURN = 64, 64, 2 << 20


def newest_counts(counts: Integers, room: int) -> Integers:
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
    """The state must be sound, and have rows. Rows that the destination has no room for are not read."""

    def __init__(self, state: State, settings: Settings, schema: Schema | None, device: torch.device) -> None:
        self._state, self._saved = state, state.description.layout
        envs, self._rows, self._frames = state.parts
        # A destination that is told not to compare observations takes no break that only they show.
        self._drops_jumps = settings.keys.next_obs is None and state.description.settings.keys.next_obs is not None
        per_env = Chunk(envs, 0, envs.length, state.read(envs, 0, envs.length))
        counts, self._added = per_env.numbers("envs.rows"), per_env.numbers("envs.added")
        self._stops = Runs(counts).bounds[1:]
        self._starts = self._stops - newest_counts(counts, settings.envs * settings.rows)
        self.total: int | None = int((self._stops - self._starts).sum())
        self.skipped = state.description.rows - self.total
        try:
            self._match(settings, schema, device)
        except (TypeError, ValueError) as error:
            raise refusal("episode 0, or any other", error) from error

    def _match(self, settings: Settings, schema: Schema | None, device: torch.device) -> None:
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
        self._keeps_frames = self._frames_fit()
        self._compared = [index for index in self.destination.layout.linked if self._was_compared(index)]

    def _was_compared(self, index: int) -> bool:
        """Whether the source has compared this observation leaf of the destination with the same next observation."""
        repeats, columns = self.destination.layout.columns[index].repeats, self._saved.columns
        own, following = self._origins[index], self._origins[repeats]
        return repeats != index and (columns[own].repeats == following or columns[following].frames_of == own)

    def _frames_fit(self) -> bool:
        """Whether frames can be copied as they are saved, and need not be made into stacks and back."""
        ours, saved, origins = self.destination.layout, self._saved, self._origins
        if not (ours.frames and saved.frames and ours.frames.stack == saved.frames.stack):
            return False
        flags = {origins.get(ours.terminated, -1), origins.get(ours.truncated, -1)}
        pairs = [(index, ours.columns[index], saved.columns[origin]) for index, origin in origins.items()]
        return (
            (ours.frames.stacked or (self.destination.restacks and not saved.frames.stacked))
            and flags <= {saved.terminated, saved.truncated, -1}
            and {origins[index] for index in ours.linked} <= {*saved.linked}
            and all(
                (own.lane, origins.get(own.frames_of, -1)) == (other.lane, other.frames_of)
                and index not in self._recoded
                for index, own, other in pairs
                if own.framed or other.framed
            )
        )

    def blocks(self) -> Iterator[Block]:
        most = self.destination.most_rows
        if self._keeps_frames and (frames := self._saved.frames):  # a row has one new frame, or at worst two stacks
            usual = sum(entry.item_bytes for part in self._state.parts[1:] for entry in part.entries.values())
            most = max(1, min(CHUNK_ITEMS, CHUNK_BYTES // usual, 6 * CHUNK_BYTES // (2 * frames.stack * usual)))
        slices = [(run, at, min(at + most, stop)) for run, stop in self._runs() for at in range(run, stop, most)]
        if self._recoded or (self.destination.restacks and not self._keeps_frames):  # values may be refused
            for run, start, stop in slices:
                try:
                    self._slice(run, start, stop)
                except (TypeError, ValueError):
                    yield from self._up_to_the_fault(slices[: slices.index((run, start, stop))], run, start, stop)
        yield from merged((self._slice(*each) for each in slices), most)

    def _up_to_the_fault(self, sound: list[tuple[int, int, int]], run: int, start: int, stop: int) -> Iterator[Block]:
        """Gives the whole episodes before the first bad row of a slice, and then raises."""
        good, bad = start, stop  # the rows before `good` can be added, and those before `bad` cannot
        while True:
            middle = (good + bad + 1) // 2
            try:
                self._slice(run, start, middle)
                good = middle
            except (TypeError, ValueError) as error:
                bad, fault = middle, error
                if bad - good == 1:
                    break
        begin = bad
        while not (first := self._first(low := max(run, begin - CHUNK_ITEMS), begin)).any():
            begin = low
        begin = low + int(np.flatnonzero(first)[-1])
        slices = [
            (other, at, min(end, begin) if other == run else end) for other, at, end in [*sound, (run, start, stop)]
        ]
        slices = [each for each in slices if each[1] < each[2]]
        self.total, self.skipped = sum(end - at for _, at, end in slices), 0
        yield from (self._slice(*each) for each in slices)
        env = int(np.searchsorted(self._stops, begin, "right"))
        first_id = (self._added[env] - self._stops[env] + begin) * len(self._stops) + env
        raise refusal(f"the episode of env {env} that begins at id {first_id}", fault) from fault

    def _runs(self) -> list[tuple[int, int]]:
        """Ranges of saved rows, each of which begins an episode, in the order in which they go in."""
        starts, stops = self._starts, self._stops
        turns = _FREE_TURNS + self._state.nbytes // _BYTES_A_TURN
        rounds = 1 if len(starts) == 1 else max(1, min(_MOST_ROUNDS, turns // len(starts)))
        wanted = starts[:, None] + (stops - starts)[:, None] * np.arange(1, rounds) // rounds
        cuts = np.column_stack([starts, self._next_firsts(wanted.ravel()).reshape(wanted.shape), stops])
        cuts = np.minimum(cuts, stops[:, None])
        runs: list[tuple[int, int]] = []
        for start, stop in zip(cuts[:, :-1].T.ravel().tolist(), cuts[:, 1:].T.ravel().tolist(), strict=True):
            if start < stop:
                runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, stop))
        return runs

    def _next_firsts(self, rows: Integers) -> Integers:
        """For ascending rows, the first row from each on that begins an episode, or the end."""
        found, done, at = np.full(len(rows), self._rows.length), 0, 0
        while done < len(rows) and (at := max(at, int(rows[done]))) < self._rows.length:
            stop = min(at + CHUNK_ITEMS, self._rows.length)
            if len(firsts := at + np.flatnonzero(self._first(at, stop))):
                count = int(np.searchsorted(rows, firsts[-1], "right"))
                found[done:count], done = firsts[np.searchsorted(firsts, rows[done:count])], max(done, count)
            at = stop
        return found

    def _first(self, start: int, stop: int, rows: Chunk | None = None) -> np.ndarray:
        """Which of these rows begin an episode, or what an env keeps of one."""
        if rows is None:
            part = self._rows.only("rows.first", "rows.jump")
            rows = Chunk(part, start, stop, self._state.read(part, start, stop))
        first: np.ndarray = rows.flags("rows.first") & ~(rows.flags("rows.jump") & self._drops_jumps)
        first[self._oldest(start, stop)] = True
        return first

    def _oldest(self, start: int, stop: int) -> Integers:
        """The places among these rows at which what an env keeps begins."""
        low, high = np.searchsorted(self._starts, [start, stop])
        places: Integers = self._starts[low:high] - start
        return places

    def _slice(self, run: int, start: int, stop: int) -> Block:
        ahead = min(self.destination.overlap, start - run)
        start -= ahead
        rows = Chunk(self._rows, start, stop, self._state.read(self._rows, start, stop))
        first = self._first(start, stop, rows)
        jumps = rows.flags("rows.jump") & (not self._drops_jumps)
        jumps[self._oldest(start, stop)] = False  # The row that it jumped from is not here.
        priorities = rows.numbers("rows.priority", np.float32) if self._saved.prioritized else None
        stacks, data = self._stacks(rows), {}
        for index, origin in self._origins.items():
            column = self._saved.columns[origin]
            if not column.framed:
                data[index] = rows.data[leaf_name(origin)]
            elif stacks is not None and not self._keeps_frames:
                frames = stacks.frames[origin if column.lane == OBS_FRAMES else column.frames_of]
                places = stacks.at[:, int(column.lane == NEXT_FRAMES), None] + np.arange(stacks.stack)
                data[index] = frames[places].reshape(stop - start, stacks.stack * column.slot_bytes)
            if index in self._recoded:
                data[index] = self._recode(index, data[index])
        if stacks is not None and self._keeps_frames:
            frames_by_leaf = {index: stacks.frames[at] for index, at in self._origins.items() if at in stacks.frames}
            stacks = dataclasses.replace(stacks, frames=frames_by_leaf)
        kept_stacks = stacks if self._keeps_frames else None
        return self.destination.block(data, first, priorities, kept_stacks, jumps, self._compared).rows(ahead)

    def _stacks(self, rows: Chunk) -> Stacks | None:
        if (ring := self._saved.frames) is None:
            return None
        at = np.stack([rows.numbers("rows.obs_at"), rows.numbers(f"rows.{'next_' * ring.has_next}obs_at")], 1)
        low = int(at[0, 0])
        data = self._state.read(self._frames, low, int(at[-1, 1]) + ring.stack)
        columns = enumerate(self._saved.columns)
        return Stacks(
            {i: data[leaf_name(i)] for i, column in columns if column.lane == OBS_FRAMES}, at - low, ring.stack
        )

    def _recode(self, index: int, data: Bytes) -> Bytes:
        """The values that a read of the source gives, stored as a write to the destination would."""
        leaf, column = self.destination.leaves[index], self._saved.columns[self._origins[index]]
        values = as_values(data, column).view(len(data), *leaf.shape)
        return encoded(leaf, values.movedim(0, leaf.field.batch_dim), len(data))
