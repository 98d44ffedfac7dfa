"""Translates between a saved state and a ring, whose slots and marks no other checkpoint code knows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import (
    COMPARED,
    DRAWS,
    FAULTS,
    FIRST,
    FLOOR,
    FRAME_HEAD,
    HEAD,
    JUMP,
    JUMPS,
    KEPT_AT,
    LARGEST,
    NEXT_MARK,
    SEED,
    STEP_SHIFT,
    TAIL,
    TERMINAL,
    WARNED_OF_SPARE,
    frame_bytes,
)

from .. import _memory
from .._errors import CheckpointError
from .._inputs.arrays import CPU
from .._schema.leaf import Leaf
from .._schema.schema import Schema
from .._schema.settings import Settings
from .checks import raised
from .description import Description
from .state import Bytes, Part, Runs, State, StateChunk, as_bytes, leaf_name, newest_name

Integers = NDArray[np.int64]


def row_slots(ring: Ring, env: Integers, t: Integers) -> Tensor:
    layout = ring.layout
    return torch.from_numpy(env * layout.strides[0] + t % layout.rows * layout.strides[1]).to(ring.device)


def frame_slots(ring: Ring, env: Integers, position: Integers) -> Tensor:
    layout = ring.layout
    assert layout.frames is not None
    return torch.from_numpy(position % layout.frames.length * layout.envs + env).to(ring.device)


def _records(store: Tensor) -> NDArray[Any] | None:
    """A host store with each slot as one opaque element: NumPy moves those many times quicker than torch."""
    if not store.is_cpu:
        return None
    array = store.numpy().reshape(len(store), -1)
    return array.view(f"V{array[0].nbytes}")[:, 0]


def take(store: Tensor, slots: Tensor) -> Bytes:
    if not store.numel():
        return np.empty((len(slots), 0), np.uint8)
    if (records := _records(store)) is None:
        return as_bytes(store.index_select(0, slots))
    items: Bytes = records[slots.numpy()].view(np.uint8)
    return items.reshape(len(slots), -1)


def put(store: Tensor, slots: Tensor, items: NDArray[Any]) -> None:
    if not store.numel():
        return
    if (records := _records(store)) is None:
        store.index_copy_(0, slots, torch.from_numpy(items).to(store.device))
    else:
        records[slots.numpy()] = items.reshape(-1).view(records.dtype)


class RingState(State):
    """A ring as it is now. The caller holds the buffer's lock for as long as this is read."""

    def __init__(self, ring: Ring, settings: Settings, schema: Schema, faults: int) -> None:
        self._ring = ring
        if ring.may_jump or ring.layout.compares_late:
            ring.link()
        header, cursors = ring.header.tolist(), ring.cursors.cpu().numpy().copy()
        self._tails, counts = cursors[TAIL], cursors[HEAD] - cursors[TAIL]
        self._oldest_frames = frames = np.zeros_like(counts)
        if ring.layout.frames:
            self._oldest_frames = ring.frame_cursors()[-1].cpu().numpy()
            frames = np.where(counts > 0, cursors[FRAME_HEAD] - self._oldest_frames, 0)
        self._rows, self._frames = Runs(counts), Runs(frames)
        self._envs = {
            "envs.added": cursors[HEAD],
            "envs.cleared": cursors[FLOOR],
            "envs.rows": counts,
            "envs.frames": frames,
            "envs.next_first": cursors[NEXT_MARK] & FIRST != 0,
            "envs.next_step": cursors[NEXT_MARK] >> STEP_SHIFT,
        }
        self._stores = {leaf_name(index): ring.table.stores[index] for index in range(len(schema.leaves))}
        self._newest = self._updated_newest(cursors)
        description = Description(
            settings,
            header[SEED],
            schema.nest,
            tuple(schema.leaves),
            rows=int(counts.sum()),
            frames=int(frames.sum()),
            draws=header[DRAWS] % 2**62,  # A description takes no more, whatever count was loaded.
            largest_priority=float(ring.float_state[LARGEST]),
            faults=faults,
            warned_of_spare=bool(header[WARNED_OF_SPARE]),
            has_jumps=header[JUMPS] > 0,
            has_newest=bool(self._newest),
        )
        super().__init__(description)

    def _updated_newest(self, cursors: Integers) -> dict[str, Bytes]:
        """The next_obs of each env's newest row as it was first stored, if an update has changed any."""
        ring, envs, has_rows = self._ring, np.arange(cursors.shape[1]), cursors[HEAD] > cursors[TAIL]
        if not (is_kept := has_rows & (cursors[KEPT_AT] == cursors[HEAD])).any():
            return {}
        own = row_slots(ring, envs, cursors[HEAD] - 1)
        kept = torch.from_numpy(np.where(is_kept, ring.layout.slots + envs, own.cpu().numpy())).to(ring.device)
        now, at_first = (
            {newest_name(i): take(ring.table.stores[i], slots) * has_rows[:, None] for i in ring.layout.repeated}
            for slots in (own, kept)
        )
        return {} if all(np.array_equal(now[name], at_first[name]) for name in now) else at_first

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        if part.name == "envs":
            items = {name: as_bytes(torch.from_numpy(values[start:stop])) for name, values in self._envs.items()}
            items |= {name: values[start:stop] for name, values in self._newest.items()}
            return {name: items[name] for name in part.entries}
        if part.name == "frames":
            env, place = self._frames.locate(start, stop)
            slots = frame_slots(self._ring, env, self._oldest_frames[env] + place)
            return {name: take(self._stores[name], slots) for name in part.entries}
        env, place = self._rows.locate(start, stop)
        slots = row_slots(self._ring, env, self._tails[env] + place)
        bookkeeping, leaves = self._bookkeeping(env, slots), self._leaves(part, slots)
        return {
            name: as_bytes(torch.from_numpy(bookkeeping[name])) if name in bookkeeping else leaves[name]
            for name in part.entries
        }

    def _leaves(self, part: Part, slots: Tensor) -> dict[str, Bytes]:
        """Leaves that share a record are cut from one copy of it, so that memory is visited once."""
        stores = {name: self._stores[name] for name in part.entries if name in self._stores}
        packed = {name: store for name, store in stores.items() if 0 < store.shape[1] < store.stride(0)}
        leaves = {name: take(store, slots) for name, store in stores.items() if name not in packed}
        if packed:
            memory, count = self._ring.table.memory, self._ring.layout.slots
            [size] = {store.stride(0) for store in packed.values()}  # records lie at the start of host memory
            records = memory[: count * size].numpy().reshape(count, size).take(slots.numpy(), 0)
            for name, store in packed.items():
                start, width = store.data_ptr() - memory.data_ptr(), store.shape[1]
                leaves[name] = records[:, start : start + width].view(f"V{width}").copy().view(np.uint8)
        return leaves

    def _bookkeeping(self, env: Integers, slots: Tensor) -> dict[str, NDArray[Any]]:
        ring = self._ring
        marks = take(ring.marks, slots).view(np.int64)[:, 0]
        bookkeeping = {
            "rows.first": marks & FIRST != 0,
            "rows.jump": marks & JUMP != 0,
            "rows.step": marks >> STEP_SHIFT,
        }
        if ring.layout.prioritized:
            bookkeeping["rows.priority"] = take(ring.priorities, slots)
        if ring.layout.frames:
            stacks = take(ring.stacks, slots).view(np.int64)
            shift = self._frames.bounds[env] - self._oldest_frames[env]
            bookkeeping["rows.obs_at"], bookkeeping["rows.next_obs_at"] = stacks[:, 0] + shift, stacks[:, 1] + shift
        return bookkeeping


def fill(ring: Ring, leaves: Sequence[Leaf], description: Description, chunks: Iterable[StateChunk]) -> None:
    """All of a `Filler`'s work."""
    filler = Filler(ring, leaves, description)
    for chunk in chunks:
        filler.put(chunk)
    filler.finish()


def _reserve_frames(ring: Ring, length: int) -> None:
    """Give each env room for at least so many frames, or raise with the ring's rows as they were."""
    layout = ring.layout
    if layout.frames is None or length <= layout.frames.length:
        return
    if ring.table.streams.was_captured:
        raise CheckpointError(
            "it has more frames than this buffer has room for, whose storage cannot grow once a call has been "
            "captured in a graph; load the state before capturing"
        )
    for offloaded, device in ((False, ring.device), (True, CPU)):
        size = layout.envs * frame_bytes(column for column in layout.columns if column.offloaded == offloaded)
        more = (length - layout.frames.length) * size
        _memory.require_memory("room for its short episodes", more, device, "offload the observations")
    ring.resize_frames(length)
    if ring.layout.frame_slots < length * layout.envs:
        raise MemoryError(f"room for {length * layout.envs:,} frames cannot be allocated")


class Filler:
    """Makes a ring, whose `leaves` are the description's in any order, hold a state.

    Addresses stay, unless the frames need more room. The ring is empty from the first chunk until `finish`, so no
    kernel sees a state that is refused or cut short. Each env's frames are
    placed from position 0: only the distances between positions have meaning.
    """

    def __init__(self, ring: Ring, leaves: Sequence[Leaf], description: Description) -> None:
        self._ring, self._leaves, self._description = ring, leaves, description
        self._stores: dict[str, Tensor] = {}
        self.cursors = np.zeros(ring.cursors.shape, np.int64)
        self.cursors[NEXT_MARK] = FIRST

    def put(self, chunk: StateChunk) -> None:
        {"envs": self._take_envs, "rows": self._put_rows, "frames": self._put_frames}[chunk.part.name](chunk)

    def finish(self) -> None:
        ring, description, frames = self._ring, self._description, self._ring.layout.frames
        if not self._stores:  # The state has no fields yet.
            ring.clear()
        ring.header[SEED].fill_(description.seed)
        ring.header[DRAWS].fill_(description.draws)
        ring.header[FAULTS].zero_()
        ring.header[WARNED_OF_SPARE].fill_(description.warned_of_spare and not (frames and frames.grows))
        ring.float_state[LARGEST].fill_(description.largest_priority)
        ring.needs_rebuild = True
        ring.cursors.copy_(torch.from_numpy(self.cursors))
        ring.rebuild()

    def _take_envs(self, chunk: StateChunk) -> None:
        ring, cursors, counts = self._ring, self.cursors, chunk.numbers("envs.rows")
        if ring.layout.frames:
            cursors[FRAME_HEAD] = chunk.numbers("envs.frames")
            _reserve_frames(ring, int(cursors[FRAME_HEAD].max()))
        ring.clear()
        ring.may_jump |= self._description.has_jumps
        stores = {leaf.path: store for leaf, store in zip(self._leaves, ring.table.stores, strict=False)}
        self._stores = {leaf_name(index): stores[leaf.path] for index, leaf in enumerate(self._description.leaves)}
        cursors[HEAD], cursors[FLOOR] = chunk.numbers("envs.added"), chunk.numbers("envs.cleared")
        cursors[TAIL] = cursors[HEAD] - counts
        if ring.layout.frames and ring.layout.frames.grows:  # Rows that were evicted early are not this ring's loss.
            cursors[FLOOR] = np.where(counts < ring.layout.rows, cursors[TAIL], cursors[FLOOR])
        cursors[NEXT_MARK] = self._marks(chunk, "envs.next_first", "envs.next_step")
        self._rows, self._frames = Runs(counts), Runs(cursors[FRAME_HEAD])
        for index in self._description.layout.repeated if self._description.has_newest else ():
            spare_slots = torch.arange(len(counts), device=self._ring.device) + self._ring.layout.slots
            put(self._stores[leaf_name(index)], spare_slots, chunk.data[newest_name(index)])
            cursors[KEPT_AT] = cursors[HEAD]

    @staticmethod
    def _marks(chunk: StateChunk, first: str, step: str) -> Integers:
        marks = chunk.numbers(first, np.uint8).astype(np.int64) * FIRST
        return marks | chunk.numbers(step) << STEP_SHIFT if step in chunk.data else marks

    def _put_rows(self, chunk: StateChunk) -> None:
        ring, saved = self._ring, self._description.layout
        env, place = self._rows.locate(chunk.start, chunk.stop)
        slots = row_slots(ring, env, self.cursors[TAIL][env] + place)
        # Saved rows keep their boundaries. They may have been updated since, or be from a release that did not compare.
        marks = self._marks(chunk, "rows.first", "rows.step") | chunk.flags("rows.jump") * JUMP | COMPARED
        put(ring.marks, slots, marks | raised(chunk, saved, saved.terminated) * TERMINAL)
        if saved.prioritized:
            put(ring.priorities, slots, chunk.numbers("rows.priority", np.float32))
        if saved.frames:
            names = ("rows.obs_at", "rows.next_obs_at" if saved.frames.has_next else "rows.obs_at")
            put(ring.stacks, slots, np.stack([chunk.numbers(name) - self._frames.bounds[env] for name in names], 1))
        self._put_leaves(chunk, slots)
        if saved.discount == len(self._stores):
            put(ring.table.stores[ring.layout.discount], slots, self._float32_discounts(chunk))

    def _float32_discounts(self, chunk: StateChunk) -> Bytes:
        path = self._description.settings.role("discount")
        index, leaf = next((index, leaf) for index, leaf in enumerate(self._description.leaves) if leaf.path == path)
        return as_bytes(torch.from_numpy(chunk.numbers(leaf_name(index), np.uint8)).view(leaf.dtype).float())

    def _put_frames(self, chunk: StateChunk) -> None:
        self._put_leaves(chunk, frame_slots(self._ring, *self._frames.locate(chunk.start, chunk.stop)))

    def _put_leaves(self, chunk: StateChunk, slots: Tensor) -> None:
        for name, items in chunk.data.items():
            if name in self._stores:
                put(self._stores[name], slots, items)
