"""A buffer's state, and the operations on it: those that a backend implements, and those that need no kernel.

Callers validate every argument but ids, which kernels check, and serialize calls on one ring.
"""

import copy
import dataclasses
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import (
    ALPHA,
    BY_EPISODE,
    CURSOR_WORDS,
    DRAW,
    ENDED,
    EPS,
    EVEN_ROWS,
    FAULTS,
    FIRST,
    FLOOR,
    FOLLOWS,
    FRAME_HEAD,
    HEAD,
    HEADER_WORDS,
    INSIDE,
    JUMPS,
    LARGEST,
    LIST_WORDS,
    LIVE_SUM,
    NEXT_MARK,
    SEED,
    TAIL,
    TOTAL,
    Layout,
    frame_bytes,
    level_sizes,
)
from ..streams import capturing
from .goals import GoalCopies, GoalRule
from .read import Output, PreparedRead, Read
from .resizing import LiveFrames, Resize
from .table import Table
from .values import Source


class EpisodeIndex(NamedTuple):
    """Writes never touch it. Each call that looks up episodes first numbers the rows that are new since the last."""

    numbers: Tensor  # int32 [envs * rows], env by env, by which a backend's kernels tell the episodes apart
    indexed: Tensor  # int64 [envs]: the rows before this t are numbered


class Ring(ABC):
    """A buffer's whole state, all of it on the device, so that a captured graph replays correctly."""

    table_type: ClassVar[type[Table]]
    fan_bits: ClassVar[int]
    can_offload: ClassVar[bool] = False
    # Whether `write` also takes, for a column with a batch_dim of 1, a view in row order of a contiguous tensor.
    takes_layers: ClassVar[bool] = False

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        self.layout = layout
        self.device = device
        self.table = self.table_type(layout.columns, layout.table_slots, layout.frame_slots, device, None)
        # Reading the fault word of a GPU would wait for it, so its faults are left for a call that may wait.
        self.defers_faults = device.type != "cpu"
        # Host arrays [envs, ...] in which a caller may put one step, or None for the columns that have none.
        # `write` is quickest when its sources are this very list. They are not for a call that a graph captures.
        self.staging: list[NDArray[Any] | None] = [None] * len(layout.columns)
        self.levels = level_sizes(layout.slots, self.fan_bits)
        self.leaves_at = sum(self.levels[:-1])
        self.state = {
            name: self.table_type.allocate(math.prod(shape) * dtype.itemsize, device).view(dtype).view(shape).zero_()
            for name, (shape, dtype) in self._state_shapes(layout).items()
        }
        self.header, self.float_state = self.state["header"], self.state["float_state"]
        self.cursors, self.marks, self.stacks = self.state["cursors"], self.state["marks"], self.state["stacks"]
        self.priorities, self.tree = self.state["priorities"], self.state["tree"]
        self.min_tree = self.state["min_tree"]
        self.table.streams.held.extend(self.state.values())
        self.header[SEED].fill_(seed)
        self.float_state[ALPHA].fill_(layout.alpha)
        self.float_state[EPS].fill_(layout.eps)
        self.float_state[LARGEST].fill_(1)
        # True during an operation of several steps. If Ctrl-C cuts it short, `enter` repairs what it left.
        self.needs_rebuild = False
        # Every change of rows clears this. A reader of episodes sets it, so that the next one can skip `link`.
        self.is_linked = False
        self.may_jump = layout.compares_observations  # It is also set by whoever gives a row a JUMP.
        self._next_marks = self.cursors[NEXT_MARK].fill_(FIRST)
        self.every_env = range(layout.envs)
        # These are made on first use, so that they cost other programs nothing.
        self._episode_index: EpisodeIndex | None = None
        self._episode_list: Tensor | None = None
        self._unprioritized: Ring | None = None
        self._takes_stacks: Ring | None = None
        self._counts_drawable = layout.prioritized and layout.counts_steps  # in a second tree, once it is made
        self._changed_in_a_graph = False
        self.frames_held = threading.Lock()  # The frames keep their memory for as long as it is held.
        self._resize: Resize | None = None  # This one has been begun, and may not have ended.
        self._bind()

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        # A part that the layout does without keeps one element, so that kernels still get a pointer.
        nodes = sum(level_sizes(layout.slots, cls.fan_bits))
        return {
            "header": ((HEADER_WORDS,), torch.int64),
            "float_state": ((4,), torch.float64),
            "cursors": ((CURSOR_WORDS, layout.envs), torch.int64),
            "marks": ((layout.slots,), torch.int64),
            # What the slot's row is counted as: 1 in JUMPS, -1 in FOLLOWS, or 0. Only `link` changes it.
            "votes": ((layout.slots,), torch.int8),
            # For each lane of each env, the TAIL and the HEAD that `link` has come up to.
            "link_cursors": ((2, cls.link_lanes(layout) * layout.envs), torch.int64),
            # Positions in the env's frame ring of the first frame of obs, and of next_obs.
            "stacks": ((layout.slots if layout.frames else 1, 2), torch.int64),
            "priorities": ((layout.slots if layout.prioritized else 1,), torch.float32),
            # Levels top first, the last being one mass a slot. A parent is the sum of its children.
            "tree": ((nodes if layout.has_tree else 1,), torch.float64),
            # The same leaves. A parent is its least positive child, or 0.
            "min_tree": ((nodes if layout.normalize_by_buffer else 1,), torch.float64),
        }

    @classmethod
    def link_lanes(cls, layout: Layout) -> int:
        """How many workers of `link` share an env's rows. Row t belongs to lane `t % lanes`."""
        return 1

    @classmethod
    def bytes_needed(cls, layout: Layout) -> int:
        state = sum(math.prod(shape) * dtype.itemsize for shape, dtype in cls._state_shapes(layout).values())
        return state + cls.table_type.bytes_needed(layout.columns, layout.table_slots, layout.frame_slots)

    @classmethod
    def bytes_offloaded(cls, layout: Layout) -> int:
        """The part of `bytes_needed` that is in host memory."""
        frames = layout.frame_slots * frame_bytes(column for column in layout.columns if column.offloaded)
        return cls.table_type.arrange(layout.columns, layout.table_slots)[2] + frames

    def numbers(self) -> dict[str, Any]:
        """The sizes and options that kernels read from a record, by name. Those of frames are 0 without them."""
        layout, frames = self.layout, self.layout.frames
        own = ("envs", "rows", "boundary", "length", "stride", "prioritized", "has_tree", "compares_early")
        of_spans = ("span", "short_spans", "has_horizon")
        of_frames = ("stack", "stacked", "zero_padding", "has_next", "overlap")
        return {
            **{name: getattr(layout, name) for name in own + of_spans},
            **{name: getattr(frames, name, 0) for name in of_frames},
            "frame_length": frames.length if frames else 0,
            "has_min_tree": layout.normalize_by_buffer,
            "depth": len(self.levels),
            "leaves_at": self.leaves_at,
        }

    @property
    def nbytes(self) -> int:
        """With what was allocated on first use."""
        counts = self._unprioritized.tree if self._unprioritized and self._unprioritized.layout.has_tree else None
        return self.bytes_needed(self.layout) + sum(
            x.nbytes for x in (counts, self._episode_list, *(self._episode_index or ())) if x is not None
        )

    @abstractmethod
    def _bind(self) -> None:
        """Describe the layout and the state to the kernels."""

    def encoder(
        self, wide: NDArray[np.float64], target: NDArray[Any], quantize: tuple[float, float] | None, single: bool
    ) -> Callable[[], int]:
        """For a ring with `staging`: a call that narrows `wide` to float32 in `target`, or quantizes it there.

        `single` rounds to float32 first. The call returns 0 unless a value overflows, or no level is near it.
        The caller keeps both arrays alive. A ring without a kernel for this leaves all values to the caller.
        """
        return lambda: 1

    # Kernels. Those that return an int give header[FAULTS], or 0 if the ring defers its faults.

    @abstractmethod
    def write(
        self,
        sources: Sequence[Source],
        steps: int,
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        envs: range,
        breaks: Tensor | None = None,
    ) -> int:
        """Append 1 <= steps <= layout.most_steps steps to `envs`: place and scatter the rows, and repair the tree.

        `mask` (bool), `priorities` (float32), `breaks` (uint8) and the result `ids` (int64) are [steps, len(envs)].
        A row's break is 0, FIRST for one as from `end_episodes` before the row, or FIRST | JUMP for one that counts as
        a jump unless other evidence begins an episode there. With COMPARED added, the caller has weighed the evidence:
        a jump counts whatever precedes it, and the row's linked columns are never compared. Flags and frames still
        begin episodes. The break of a masked row is ignored.
        """

    @abstractmethod
    def link(self) -> int:
        """Bring the marks, JUMPS and FOLLOWS up to date. It visits only the rows that have come or left since.

        Returns `excess_jumps()`, or 0 if the ring defers its faults.
        """

    @abstractmethod
    def _set_newest_aside(self, ids: Tensor) -> None:
        """Copy the next_obs of an env's newest row to its spare slot, once, for the comparison with the row to come.

        It must cover the envs whose newest row is in the rows or windows `ids`, and may cover others.
        """

    @abstractmethod
    def _prepare(self, read: Read) -> PreparedRead: ...

    @abstractmethod
    def find(self, ids: Tensor, only_drawable: bool) -> Tensor:
        """The slot of each id, or -1 unless it is live and, for windows or with `only_drawable`, drawable."""

    @abstractmethod
    def set_priorities(self, ids: Tensor, priorities: Tensor) -> int:
        """Set the priorities (float32) of the live rows or drawable windows. The last finite duplicate wins."""

    @abstractmethod
    def overwrite(self, ids: Tensor, sources: Sequence[Source | None], steps: range) -> None:
        """Scatter batch-major rows, or these steps of windows, over the live ones. The last duplicate wins."""

    @abstractmethod
    def _refresh(self, steps: int, envs: range, dropped: int) -> None:
        """As `refresh`, for this ring's own trees."""

    @abstractmethod
    def list_episodes(self) -> None:
        """Bring `episode_list` up to date, after `link`. It visits only what has come or left since."""

    @abstractmethod
    def episode_bounds(self, ids: Tensor, first: Tensor, last: Tensor, ended: Tensor) -> None:
        """For each of at least one id: the ids of its episode's oldest and newest live rows, and whether it is over."""

    @abstractmethod
    def choose_goals(self, ids: Tensor, goals: Tensor, rule: GoalRule) -> None:
        """For each of at least one id, with probability `share`, a row of its episode; else -1.

        With `advance` 1 it is a call of its own, and with 0 a part of the latest draw. Word 2i of the goals' key
        chooses the goal of id i, and word 2i + 1 whether it gets one.
        """

    @abstractmethod
    def relabel(self, output: Output, copies: GoalCopies, goals: Tensor, chosen: Tensor, rule: GoalRule) -> None:
        """As `choose_goals`, for the ids of an output of rows, into which it also copies the goals.

        The bool `chosen` is set to whether each entry gets one. The others' rows stay as they are.
        """

    # What needs no kernel of its own.

    def enter(self) -> None:
        """Call before any other method. It repairs what an interrupted call left."""
        if self.needs_rebuild:
            self.rebuild()

    def frame_cursors(self) -> Tensor:
        """int64 [NEXT_MARK + 2, envs]: the cursors up to NEXT_MARK, and the first frame of each env's oldest row."""
        oldest = self._stacks_by_time()[..., 0].gather(0, self.cursors[TAIL : TAIL + 1] % self.layout.rows)
        return torch.cat([self.cursors[: NEXT_MARK + 1], oldest])

    def frames_in_use(self) -> int | None:
        """The most frames that the live rows of one env need, or None if finding out would wait for the device."""
        return None

    def _stacks_by_time(self) -> Tensor:
        layout = self.layout
        return self.stacks.as_strided((layout.rows, layout.envs, 2), (2 * layout.strides[1], 2 * layout.strides[0], 1))

    def resize_frames(self, length: int) -> None:
        """Give each env room for so many frames, which must hold its live ones. Without the memory, the length stays.

        It waits for the device. No call may have been captured, and earlier prepared reads and twins of single steps
        must not be used again.
        """
        assert self.layout.frames is not None
        if self.frames_held.locked():
            return
        live = LiveFrames.of(self.frame_cursors().cpu().numpy(), self.layout.frames.length)
        self.needs_rebuild = True
        self._resize = Resize(self.table, live, length, self._renumber_frames, self._rebind_frames)
        self.finish_resize()
        self.needs_rebuild = False

    def finish_resize(self) -> None:
        if (resize := self._resize) is not None:
            resize.finish()
            self._resize = None

    def _renumber_frames(self, new: LiveFrames) -> None:
        """Positions only ever grow, so that those of evicted rows stay valid too."""
        heads = self.cursors[FRAME_HEAD].cpu().numpy()
        shifts = torch.from_numpy((new.starts + new.counts - heads) % new.length).to(self.device)
        self._stacks_by_time().add_(shifts[:, None])
        self.cursors[FRAME_HEAD].add_(shifts)
        for ring in filter(None, (self, self._unprioritized)):
            assert ring.layout.frames is not None
            frames = dataclasses.replace(ring.layout.frames, length=new.length)
            ring.layout = dataclasses.replace(ring.layout, frames=frames)

    def _rebind_frames(self) -> None:
        self.table.rebind(self.layout.frame_slots)
        self._takes_stacks = None
        for ring in filter(None, (self, self._unprioritized)):
            ring._rebind()

    def _rebind(self) -> None:
        """As `_bind`, for a ring that has been in use."""
        self._bind()

    def record_fault(self, bits: int, happened: Tensor) -> None:
        """Set these bits of header[FAULTS] if the 0-d `happened` is true, without waiting to know."""
        self.header[FAULTS].bitwise_or_(happened.to(self.device) * bits)

    def stream_counts(self) -> tuple[int, int]:
        """JUMPS and FOLLOWS. Waits for the device."""
        jumps, follows = self.header[JUMPS : FOLLOWS + 1].tolist()
        return jumps, follows

    def excess_jumps(self) -> int:
        """The rows are no stream if this is positive. Waits for the device."""
        jumps, follows = self.stream_counts()
        return jumps - follows

    def prepare_overwrite(self, ids: Tensor, columns: Collection[int]) -> None:
        """Call before these columns of `ids` change, since rows are compared as they were first stored."""
        layout = self.layout
        changes_next_obs = any(index in columns for index in layout.repeated)
        if layout.compares_late and (changes_next_obs or any(index in columns for index in layout.linked)):
            self.link()
        if changes_next_obs:
            self._set_newest_aside(ids)

    def prepare(self, read: Read) -> PreparedRead:
        return self.drawn_from(read)._prepare(read)

    def drawn_from(self, read: Read) -> "Ring":
        """This ring, or for a uniform draw a twin that shares all its state and knows of no priorities."""
        if not (read.uniform and read.mode == DRAW and self.layout.prioritized):
            return self
        if self._unprioritized is None:
            twin = copy.copy(self)
            twin.layout = dataclasses.replace(self.layout, prioritized=False, normalize_by_buffer=False)
            twin._counts_drawable = False
            if twin.layout.has_tree:  # whose masses are 1 for each drawable row or window
                if self._changed_in_a_graph:
                    raise RuntimeError(
                        "the first draw with uniform=True starts a count of the drawable rows or windows, which a "
                        "graph that was captured before it would not keep: draw once before capturing any write"
                    )
                twin.tree = self.allocate_late("draw with uniform=True", len(self.tree), torch.float64)
                twin.state = self.state | {"tree": twin.tree}
            twin._bind()
            self.enter()
            if twin.layout.has_tree:
                twin._refresh(self.layout.rows, self.every_env, 0)
            self._unprioritized = twin
        return self._unprioritized

    def of_single_steps(self) -> "Ring":
        """For a ring of windows: a twin that shares its state, in which every live row is a window of one step.

        It may only look up, gather and overwrite: the tree is this ring's.
        """
        twin = copy.copy(self)
        twin.layout = dataclasses.replace(self.layout, boundary=INSIDE, length=1, stride=1)
        twin._own_sizes()
        twin._bind()
        return twin

    def write_stacks(
        self,
        sources: Sequence[Source],
        steps: int,
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        envs: range,
        breaks: Tensor | None = None,
    ) -> int:
        """As `write`, for a ring that takes single frames, from tensors of whole stacks.

        A row that begins an episode keeps the stack that it is given, where `write` would pad its frame. Within an
        episode, each stack must be the one before it moved on by one frame.
        """
        if (twin := self._takes_stacks) is None:
            assert self.layout.frames is not None
            frames = dataclasses.replace(self.layout.frames, stacked=True, zero_padding=False)
            twin = copy.copy(self)
            twin.layout = dataclasses.replace(self.layout, frames=frames)
            twin._bind()
            self._takes_stacks = twin
        twin._unprioritized = self._unprioritized
        self.is_linked, self.needs_rebuild = False, True
        faults = twin.write(sources, steps, mask, priorities, ids, envs, breaks)
        self.needs_rebuild = False
        return faults

    def _own_sizes(self) -> None:  # noqa: B027
        """For a twin of other sizes, in a backend that keeps them in its state."""

    def _drawable_counts(self) -> "Ring | None":
        """The twin whose tree must follow this ring's drawable rows, if there is one. Call it for each change."""
        if self._counts_drawable and self._unprioritized is None:
            self._changed_in_a_graph |= capturing(self.device)
        return self._unprioritized if self._counts_drawable else None

    def allocate_late(self, what: str, count: int, dtype: torch.dtype) -> Tensor:
        """Zeros, for state that only some programs need."""
        if capturing(self.device):
            raise RuntimeError(f"the first {what} allocates, so it must come before a graph is captured")
        with torch.inference_mode(False):
            tensor = self.table_type.allocate(count * dtype.itemsize, self.device).view(dtype).zero_()
        self.table.streams.held.append(tensor)
        return tensor

    def episode_index(self) -> EpisodeIndex:
        if self._episode_index is None:
            if self.layout.rows > 2**32:
                raise ValueError(f"episodes are numbered in 32 bits, so an env may keep at most {2**32:,} rows")
            numbers = self.allocate_late("call that looks up episodes", self.layout.slots, torch.int32)
            self._episode_index = EpisodeIndex(numbers, self.allocate_late("such call", self.layout.envs, torch.int64))
        return self._episode_index

    def episode_list(self) -> Tensor:
        if self._episode_list is None:
            words = (LIST_WORDS + 2 * (self.layout.rows + 1)) * self.layout.envs
            self._episode_list = self.allocate_late('sample with by="episode"', words, torch.int64)
        return self._episode_list

    def refresh(self, steps: int, envs: range, dropped: int = 0) -> None:
        """Recompute the masses that the newest `steps` steps of `envs` can have changed, and `dropped` older ones."""
        self._refresh(steps, envs, dropped)
        if counts := self._drawable_counts():
            counts._refresh(steps, envs, dropped)

    def end_episodes(self, mask: Tensor | None, envs: range | None = None) -> None:
        """`mask` has an item for each of `envs`."""
        self.needs_rebuild = True
        marks = self._next_marks if envs is None else self._next_marks[envs.start : envs.stop]
        if mask is None:
            marks.fill_(FIRST)
        else:
            marks.masked_fill_(mask, FIRST)
        if self.layout.short_spans == ENDED:
            self.refresh(0, envs or self.every_env)
        self.needs_rebuild = False

    def clear(self) -> None:
        self.needs_rebuild = True
        self._next_marks.fill_(FIRST)
        self.cursors[TAIL : FLOOR + 1].copy_(self.cursors[HEAD])
        self.recount()
        self._empty_trees()
        self.needs_rebuild = False

    def keep_newest(self, count: int) -> None:
        """For 1 <= count < layout.rows. A GPU does not say how many rows leave, so it visits all that may have."""
        tails = self.cursors[HEAD] - count
        leaving = tails - self.cursors[TAIL]
        dropped = self.layout.rows - count if self.defers_faults else max(0, int(leaving.max()))
        self.needs_rebuild = True
        self.cursors[TAIL : FLOOR + 1].copy_(tails.where(leaving > 0, self.cursors[TAIL : FLOOR + 1]))
        self.recount()
        if self.layout.has_tree:
            self.refresh(0, self.every_env, dropped)
        self.needs_rebuild = False

    def rebuild(self) -> None:
        """Recompute all derived state: LIVE_SUM, EVEN_ROWS, the trees, the votes and the indexes of episodes."""
        self.needs_rebuild = True
        self.finish_resize()
        for derived in (self.state["votes"], self.state["link_cursors"], self.header[JUMPS : FOLLOWS + 1]):
            derived.zero_()
        self.recount()
        self._empty_trees()
        if self.layout.has_tree:
            self.refresh(self.layout.rows, self.every_env)
        if self._episode_index is not None:
            self._episode_index.indexed.zero_()
        if self._episode_list is not None:
            self._episode_list[: LIST_WORDS * self.layout.envs].zero_()
        self.needs_rebuild = False

    def recount(self) -> None:
        self.is_linked = False
        counts = self.cursors[HEAD] - self.cursors[TAIL]
        self.cursors[LIVE_SUM].copy_(counts.cumsum(0))
        self.header[EVEN_ROWS].copy_(counts[0] * (counts == counts[0]).all())

    def _empty_trees(self) -> None:
        self.tree.zero_()
        self.min_tree.zero_()
        if counts := self._drawable_counts():
            counts.tree.zero_()

    def reset_largest_priority(self) -> None:
        """To the largest of the live rows, or 1."""
        layout, tails = self.layout, self.cursors[TAIL]
        by_time = self.priorities.as_strided((layout.rows, layout.envs), layout.strides[::-1])
        # A slot is live if it is one of the `head - tail` from the tail's on, round the ring.
        phase, oldest = torch.arange(layout.rows, device=self.device)[:, None], tails % layout.rows
        stop = oldest + self.cursors[HEAD] - tails
        live = ((phase >= oldest) & (phase < stop)) | (phase < stop - layout.rows)
        self.float_state[LARGEST].copy_(by_time.where(live, 0).max().clamp(min=1))

    def live_rows(self) -> Tensor:
        return self.cursors[LIVE_SUM, -1]

    def total_mass(self) -> Tensor:
        """float64, 0-d. Without priorities each drawable row or window has mass 1."""
        return self.tree[: self.levels[0]].sum() if self.layout.has_tree else self.live_rows().double()

    def mass_for(self, read: Read) -> Tensor:
        """float64, 0-d: the total mass that this draw is from. With BY_EPISODE each episode has mass 1."""
        if read.mode != BY_EPISODE:
            return self.drawn_from(read).total_mass()
        self.list_episodes()
        return self.episode_list()[TOTAL * self.layout.envs].double()

    def live_ids(self, newest: int | None = None) -> Tensor:
        """The ids of the live rows, or of each env's `newest`, ascending. Waits for the device."""
        envs, heads, tails = self.layout.envs, self.cursors[HEAD], self.cursors[TAIL]
        if newest is not None:
            tails = tails.maximum(heads - newest)
        counts = heads - tails
        start, stop, rows = torch.stack([tails.min(), heads.max(), counts.sum()]).tolist()
        if (stop - start) * envs <= 2 * rows:  # the envs are nearly in step, so most ids in this span are live
            ids = torch.arange(start * envs, stop * envs, device=self.device)
            if len(ids) == rows:
                return ids
            t = torch.arange(start, stop, device=self.device)[:, None]
            return ids[((t >= tails) & (t < heads)).view(-1)]
        env = torch.repeat_interleave(counts, output_size=rows)
        t = torch.arange(rows, device=self.device) + (heads - counts.cumsum(0))[env]
        return (t * envs + env).sort().values
