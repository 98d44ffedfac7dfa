"""What every backend agrees on: the description of a buffer, and the meaning of each number in its state."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .forks import cached_property

# A plan is int64 [lanes, rows]: for each row of a call, the slot to copy from or to, or -1 for none.
FIRST_ROW, LAST_ROW, OBS_FRAMES, NEXT_FRAMES = range(4)
READ_LANES = 4

# Ring.header, int64. EVEN_ROWS is each env's count of live rows if all are known to have the same,
# else 0. JUMPS and FOLLOWS count the live rows that jump from the live row before them, and that follow it, as of
# the latest `Ring.link`.
SEED, DRAWS, FAULTS, WARNED_OF_SPARE, EVEN_ROWS, JUMPS, FOLLOWS = range(7)
HEADER_WORDS = 7

# Ring.float_state, float64. SMALLEST is the mass that the latest prioritized draw normalized its weights by.
ALPHA, EPS, LARGEST, SMALLEST = range(4)

# Ring.cursors, int64 [CURSOR_WORDS, envs]. An env's live rows are TAIL <= t < HEAD; FLOOR is the TAIL that rows
# were last dropped up to; NEXT_MARK is the mark due to its next row; LIVE_SUM counts live rows up to and with it.
# Row KEPT_AT is compared with the env's spare slot, which holds the row before it as that was first stored.
HEAD, TAIL, FLOOR, FRAME_HEAD, NEXT_MARK, LIVE_SUM, KEPT_AT = range(7)
CURSOR_WORDS = 7

# A row's mark is `step << STEP_SHIFT` and these bits. FIRST begins an episode, and comes with JUMP if only the
# observations show that. COMPARED says that `Ring.link` need not compare the row with the one before it.
# Only buffers with windows or a horizon count steps: from the episode's start, or with CROSS from the last break. So
# rows t and t + j are joined iff their steps differ by j.
FIRST, TERMINAL, JUMP, COMPARED, STEP_SHIFT = 1, 2, 4, 8, 4

# Bits of header[FAULTS]. MISFIT is for a value that its field cannot hold, and NO_STREAM for more JUMPS than FOLLOWS.
BAD_PRIORITY, NOTHING_TO_DRAW, FRAMES_SHORT, MISFIT, NO_STREAM = 1, 2, 4, 8, 16

# Layout.boundary.
NO_WINDOWS, INSIDE, PAD, CROSS = range(4)
EPISODE_STRIDE = 1 << 62  # a stride that only step 0 is a multiple of

# A row's span is its window or its horizon, and is whole if all its rows are joined. Layout.short_spans says when a row
# whose span is short can be drawn: always, once its episode is over, if that ended with `terminated`, or never.
ALWAYS, ENDED, TERMINATED, NEVER = range(4)

# Read.mode: draw among all rows, read the given ids, draw among the given ids that are drawable, or draw an episode
# and then one of its rows.
DRAW, GET, AMONG, BY_EPISODE = range(4)
# With AMONG, try `a` of entry `i` takes word `a * entries + i`. After so many dead ids, the next such word is its rank
# among the drawable ones, which takes a pass over them. A distinct draw passes over the dead places of its shuffle.
AMONG_TRIES = 64

# Ring.episode_list, int64: [LIST_WORDS, envs], and then a ring of items [rows + 1, envs, 2]. Zeros are an empty list.
# The drawable rows of an episode are every `stride`th from its first drawable one, up to some last. An item has the t
# of that first one, and a running count of the env's drawable rows before it. So the next item tells how many there
# are, and the newest is followed by one that has only the count.
# An env has EPISODES items from place OLDEST on, which cover its live rows before t = LISTED. BEGUN is the last of
# those rows that began an episode. The CPU keeps the TAIL of the time in DROPPED, to pass over envs that are unchanged.
# Envs are cut into bands: EPISODE_SUM counts a band's episodes up to and with the env, and word b of BAND_SUM those
# before band b. The first word of TOTAL counts all.
LISTED, DROPPED, BEGUN, OLDEST, EPISODES, EPISODE_SUM, BAND_SUM, TOTAL = range(8)
LIST_WORDS = 8

# How a goal is chosen within a row's episode.
FUTURE, FINAL, EPISODE, GEOMETRIC = range(4)
GOALS_AT = -1073741824  # the word of a call's key that is the key of its goals

# Column.decode: what a stored element is, if it is not the output. Floats widen to float32 or float64.
# Column.encode says the same, but has LOOKUP only for the levels of `quantize`.
VERBATIM, LOOKUP, FLOAT16, BFLOAT16, FLOAT32, SIGNED, UNSIGNED, FLOAT64 = range(8)
FLOAT_KINDS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64}
INT_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

ENOUGH_ROWS = 32  # So many far values of a quantized one-number field, in one write, are not outliers.
COUNT_BITS = 21  # A GPU's kernels count far values in so many bits.

LEAST_SPARE = 0.03  # A ring of frames that grows begins with this share of its rows as extra room.

MAX_LOG2_MASS = 900.0  # masses are clamped to 2 ** +-this, so that sums stay finite and nonzero

# SplitMix64. Word i of a call is mix(key + (i + 2) * GOLDEN), with key = mix(mix(seed) + draws * GOLDEN).
# Words -2 and -1 key the order in which strata are returned, and those below them the shifts of images.
GOLDEN, MIX_A, MIX_B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
SCRAMBLE_ODD, SCRAMBLE_ROUNDS = 0x2C1B3C6D, 3
# A draw without replacement takes the first places of a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which
# needs no memory. Each round halves what is left of any bias in a pair of places.
SHUFFLE_ROUNDS = 32


def misfit_bit(column: int) -> int:
    """The bit of header[FAULTS] that says, beside MISFIT, which column had one. Past 55 columns they are shared."""
    return 1 << 8 + column % 55


@dataclass(frozen=True)
class Column:
    """One leaf of a row. It is copied as `pieces` equal runs: a stack's frames, or an LSTM's layers."""

    shape: tuple[int, ...]  # of one incoming row
    out_shape: tuple[int, ...]  # of one outgoing row
    stored: torch.dtype  # also the dtype of incoming rows, unless the write encodes them
    dtype: torch.dtype  # of outgoing rows
    lane: int = FIRST_ROW
    batch_dim: int = 0  # where outputs have their row axes
    stack: int = 1
    frames_of: int = -1  # for a NEXT_FRAMES column, the OBS_FRAMES column whose storage it shares
    quantize: tuple[float, float] | None = None
    offloaded: bool = False  # stored in host memory, which a GPU's kernels reach directly
    # Within an episode this column repeats that one of the previous row: a leaf of obs its twin in next_obs, and an
    # episode id itself. Frames are compared in their own way, so they have -1 like any other column.
    repeats: int = -1

    @cached_property
    def framed(self) -> bool:
        return self.lane >= OBS_FRAMES

    @cached_property
    def pieces(self) -> int:
        return self.stack if self.framed else math.prod(self.out_shape[: self.batch_dim])

    @cached_property
    def piece_elements(self) -> int:
        return math.prod(self.out_shape) // max(self.pieces, 1)

    @cached_property
    def slot_bytes(self) -> int:
        """Bytes of one row, or of one frame."""
        return self.piece_elements * (1 if self.framed else self.pieces) * self.stored.itemsize

    def batch_shape(self, lead: tuple[int, ...]) -> tuple[int, ...]:
        return self.out_shape[: self.batch_dim] + lead + self.out_shape[self.batch_dim :]

    @cached_property
    def decode(self) -> int:
        if self.stored == self.dtype:
            return VERBATIM
        if self.stored.itemsize == 1:
            return LOOKUP
        return FLOAT_KINDS.get(self.stored, SIGNED if self.stored.is_signed else UNSIGNED)

    @cached_property
    def encode(self) -> int:
        """It is also VERBATIM for casts that are left to torch.

        Those are to floats of one byte, and from float64 to 16 bits, which some releases round twice and others once.
        """
        if self.quantize:
            return LOOKUP
        if self.stored.is_floating_point:
            is_halved = self.stored in FLOAT_KINDS and self.dtype.itemsize == 2 * self.stored.itemsize
            return FLOAT_KINDS[self.stored] if is_halved else VERBATIM
        return VERBATIM if self.stored == self.dtype else SIGNED if self.stored.is_signed else UNSIGNED

    @cached_property
    def is_judged_across_rows(self) -> bool:
        """One number shows no scale, so whether such a quantized column fits depends on all the rows of a write."""
        return self.quantize is not None and math.prod(self.shape) == 1

    def lookup(self) -> torch.Tensor:
        """On the CPU, the output for each bit pattern of a stored dtype of one or two bytes."""
        if self.quantize:
            return torch.linspace(*self.quantize, 256, dtype=torch.float64, device="cpu").to(self.dtype)
        size = self.stored.itemsize
        return torch.arange(256**size, device="cpu").to(INT_OF_SIZE[size]).view(self.stored).to(self.dtype)


def frame_bytes(columns: Iterable[Column]) -> int:
    """The bytes of one frame slot, in all of these columns together."""
    return sum(column.slot_bytes for column in columns if column.lane == OBS_FRAMES)


@dataclass(frozen=True)
class FrameRing:
    """Frame `position` of an env is in slot `position % length * envs + env`."""

    length: int
    stack: int
    stacked: bool
    zero_padding: bool
    has_next: bool
    grows: bool = False  # The length follows the need, so that no row is evicted early.

    @property
    def most_a_row(self) -> int:
        """The most frames that one row can append."""
        return self.stack + self.has_next * (self.stack if self.stacked else 1)

    @property
    def overlap(self) -> int:
        """How many leading frames of a continuing row's obs repeat the ring's newest frames."""
        return (self.stack if self.stacked else 1) - (not self.has_next)


@dataclass(frozen=True)
class Layout:
    """Only the length of its frame ring can change in a buffer's life. Roles are indices into `columns`, or -1."""

    columns: tuple[Column, ...]
    envs: int
    rows: int  # kept by each env
    frames: FrameRing | None = None
    boundary: int = NO_WINDOWS
    length: int = 1
    stride: int = 1
    prioritized: bool = False
    alpha: float = 1.0
    eps: float = 0.0
    normalize_by_buffer: bool = False
    reward: int = -1  # float32
    discount: int = -1  # float32, one element
    terminated: int = -1
    truncated: int = -1
    sums: tuple[int, ...] = ()  # These float32 columns are summed in n-step rows. The reward is one of them.
    horizon: int = 1  # A buffer of windows has none.
    short: int = ALWAYS  # It is another value if and only if the horizon is above 1.

    @cached_property
    def slots(self) -> int:
        return self.envs * self.rows

    @cached_property
    def has_horizon(self) -> bool:
        """If so, a live row that cannot be drawn can still be read and updated. Such a window cannot."""
        return self.horizon > 1

    @cached_property
    def span(self) -> int:
        return max(self.length, self.horizon)

    @cached_property
    def short_spans(self) -> int:
        return {NO_WINDOWS: self.short, PAD: ENDED}.get(self.boundary, NEVER)

    @cached_property
    def counts_steps(self) -> bool:
        """It is by their steps that rows are known to be drawable."""
        return self.short_spans != ALWAYS

    @cached_property
    def linked(self) -> tuple[int, ...]:
        """The columns that repeat one of the previous row."""
        return tuple(index for index, column in enumerate(self.columns) if column.repeats >= 0)

    @cached_property
    def repeated(self) -> tuple[int, ...]:
        """The columns of next_obs that the following row is compared with, frames aside."""
        return tuple(self.columns[index].repeats for index in self.linked if self.columns[index].repeats != index)

    @cached_property
    def compares_observations(self) -> bool:
        return bool(self.repeated or (self.frames and self.frames.has_next))

    @cached_property
    def compares_early(self) -> bool:
        """Whether a write compares the linked columns. It must if frames or drawable rows depend on the result."""
        return bool(self.linked) and (self.frames is not None or self.counts_steps)

    @cached_property
    def compares_late(self) -> bool:
        """Whether that is left to `Ring.link`, so that a program which never asks for episodes pays nothing."""
        return bool(self.linked) and not self.compares_early

    @cached_property
    def table_slots(self) -> int:
        """The rows' slots, and then each env's spare slot if it can need one."""
        return self.slots + self.envs * bool(self.repeated)

    @cached_property
    def frame_slots(self) -> int:
        return self.envs * self.frames.length if self.frames else 0

    @cached_property
    def most_frames(self) -> int:
        """The most frames that one env can ever hold."""
        frames = self.frames
        return 0 if frames is None else self.rows * frames.most_a_row + frames.stack if frames.grows else frames.length

    def most_steps(self, envs: int) -> int:
        """The steps that one write to so many envs takes: no slot twice, and bounded scratch and staging memory."""
        return max(1, min(self.rows, self._most_written // envs))

    def may_split(self, steps: int, envs: int) -> bool:
        """Whether so many steps can take several writes. Frames that grow do so between two."""
        return steps > (1 if self.frames and self.frames.grows else self.most_steps(envs))

    @cached_property
    def most_rows(self) -> int:
        """The rows that one write takes, to whichever envs."""
        return min(self.slots, max(self.envs, self._most_written))

    @cached_property
    def encoded(self) -> frozenset[int]:
        """The columns that a write on a GPU also takes in their own `dtype`. It encodes them, and records misfits."""
        return frozenset(
            index
            for index, column in enumerate(self.columns)
            for counted in [self.most_rows if column.is_judged_across_rows else math.prod(column.shape)]
            if column.encode != VERBATIM and not (column.quantize and counted >> COUNT_BITS)
        )

    @cached_property
    def _most_written(self) -> int:
        row_bytes = sum(math.prod(column.shape) * column.stored.itemsize for column in self.columns)
        return min(1 << 18, (1 << 28) // max(row_bytes, 1))

    @cached_property
    def row_bytes(self) -> int:
        """Of one row as it is read."""
        return sum(math.prod(column.out_shape) * column.dtype.itemsize for column in self.columns)

    @cached_property
    def has_tree(self) -> bool:
        """A row that cannot be drawn has no mass, so windows and horizons need the tree even without priorities."""
        return self.prioritized or self.counts_steps

    @cached_property
    def strides(self) -> tuple[int, int]:
        """Row t of an env is in slot `env * strides[0] + t % rows * strides[1]`.

        Windows are read along time, and the rows of other buffers are written across envs.
        """
        return (1, self.envs) if self.boundary == NO_WINDOWS else (self.rows, 1)

    def truth_bits(self, flag: int) -> int:
        """As int64, the bits of which any makes a value of column `flag` nonzero (-0.0 is zero)."""
        if flag < 0:
            return 0
        dtype = self.columns[flag].stored
        bits = 8 * dtype.itemsize - dtype.is_floating_point
        return -1 if bits == 64 else (1 << bits) - 1

    @cached_property
    def reward_axes(self) -> tuple[int, ...]:
        """What follows the batch axis of the discounts, so that they multiply like the reward."""
        return (1,) * len(self.columns[self.reward].shape) if self.reward >= 0 else ()

    def lead(self, axes: int | tuple[int, ...], time_major: bool) -> tuple[int, ...]:
        """The row axes of a batch whose entries have `axes`."""
        axes = axes if isinstance(axes, tuple) else (axes,)
        if self.boundary == NO_WINDOWS:
            return axes
        return (self.length, *axes) if time_major else (*axes, self.length)


def level_sizes(leaves: int, fan_bits: int) -> list[int]:
    """Nodes on each level of a tree, top first, each padded to whole groups of `1 << fan_bits`.

    The top level is one group, and there is no root above it.
    """
    sizes = [(((leaves - 1) >> fan_bits) + 1) << fan_bits]
    return sizes if leaves <= 1 << fan_bits else level_sizes(sizes[0] >> fan_bits, fan_bits) + sizes
