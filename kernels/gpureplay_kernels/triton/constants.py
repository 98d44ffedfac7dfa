"""Constants and argument types of the kernels.

A kernel may only use globals that are `tl.constexpr`, and only those named directly key Triton's cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from .. import images, layout
from ..gpu import geometry, offsets
from ..gpu.encoding import Encoding

FIRST_ROW = tl.constexpr(layout.FIRST_ROW)
LAST_ROW = tl.constexpr(layout.LAST_ROW)
OBS_FRAMES = tl.constexpr(layout.OBS_FRAMES)
NEXT_FRAMES = tl.constexpr(layout.NEXT_FRAMES)
READ_LANES = tl.constexpr(layout.READ_LANES)

SEED = tl.constexpr(layout.SEED)
DRAWS = tl.constexpr(layout.DRAWS)
FAULTS = tl.constexpr(layout.FAULTS)
WARNED_OF_SPARE = tl.constexpr(layout.WARNED_OF_SPARE)
EVEN_ROWS = tl.constexpr(layout.EVEN_ROWS)
JUMPS = tl.constexpr(layout.JUMPS)
FOLLOWS = tl.constexpr(layout.FOLLOWS)

ALPHA = tl.constexpr(layout.ALPHA)
EPS = tl.constexpr(layout.EPS)
LARGEST = tl.constexpr(layout.LARGEST)
SMALLEST = tl.constexpr(layout.SMALLEST)

HEAD = tl.constexpr(layout.HEAD)
TAIL = tl.constexpr(layout.TAIL)
FLOOR = tl.constexpr(layout.FLOOR)
FRAME_HEAD = tl.constexpr(layout.FRAME_HEAD)
NEXT_MARK = tl.constexpr(layout.NEXT_MARK)
LIVE_SUM = tl.constexpr(layout.LIVE_SUM)
KEPT_AT = tl.constexpr(layout.KEPT_AT)

FIRST = tl.constexpr(layout.FIRST)
TERMINAL = tl.constexpr(layout.TERMINAL)
JUMP = tl.constexpr(layout.JUMP)
COMPARED = tl.constexpr(layout.COMPARED)
STEP_SHIFT = tl.constexpr(layout.STEP_SHIFT)

BAD_PRIORITY = tl.constexpr(layout.BAD_PRIORITY)
NOTHING_TO_DRAW = tl.constexpr(layout.NOTHING_TO_DRAW)
FRAMES_SHORT = tl.constexpr(layout.FRAMES_SHORT)

NO_WINDOWS = tl.constexpr(layout.NO_WINDOWS)
CROSS = tl.constexpr(layout.CROSS)
ALWAYS, ENDED, TERMINATED = map(tl.constexpr, (layout.ALWAYS, layout.ENDED, layout.TERMINATED))

DRAW = tl.constexpr(layout.DRAW)
GET = tl.constexpr(layout.GET)
AMONG = tl.constexpr(layout.AMONG)
BY_EPISODE = tl.constexpr(layout.BY_EPISODE)
AMONG_TRIES = tl.constexpr(layout.AMONG_TRIES)

LISTED = tl.constexpr(layout.LISTED)
BEGUN = tl.constexpr(layout.BEGUN)
OLDEST = tl.constexpr(layout.OLDEST)
EPISODES = tl.constexpr(layout.EPISODES)
EPISODE_SUM = tl.constexpr(layout.EPISODE_SUM)
BAND_SUM = tl.constexpr(layout.BAND_SUM)
TOTAL = tl.constexpr(layout.TOTAL)
LIST_WORDS = tl.constexpr(layout.LIST_WORDS)

LOOKUP = tl.constexpr(layout.LOOKUP)
FLOAT16 = tl.constexpr(layout.FLOAT16)
BFLOAT16 = tl.constexpr(layout.BFLOAT16)
FLOAT32 = tl.constexpr(layout.FLOAT32)
FLOAT64 = tl.constexpr(layout.FLOAT64)
SIGNED = tl.constexpr(layout.SIGNED)
UNSIGNED = tl.constexpr(layout.UNSIGNED)
COUNT_BITS = tl.constexpr(layout.COUNT_BITS)

MAX_LOG2_MASS = tl.constexpr(layout.MAX_LOG2_MASS)
GOLDEN = tl.constexpr(layout.GOLDEN)
MIX_A = tl.constexpr(layout.MIX_A)
MIX_B = tl.constexpr(layout.MIX_B)
SCRAMBLE_ODD = tl.constexpr(layout.SCRAMBLE_ODD)
SCRAMBLE_ROUNDS = tl.constexpr(layout.SCRAMBLE_ROUNDS)
SHUFFLE_ROUNDS = tl.constexpr(layout.SHUFFLE_ROUNDS)

GOALS_AT = tl.constexpr(layout.GOALS_AT)
FUTURE, FINAL, EPISODE = map(tl.constexpr, (layout.FUTURE, layout.FINAL, layout.EPISODE))

STREAMS_AT, SHARED = tl.constexpr(images.STREAMS_AT), tl.constexpr(images.SHARED)
MOVE, SPLIT = tl.constexpr(images.MOVE), tl.constexpr(images.SPLIT)
HALF, BRAIN, SINGLE, DOUBLE = map(tl.constexpr, (images.HALF, images.BRAIN, images.SINGLE, images.DOUBLE))

STEPS_BACK = tl.constexpr(offsets.STEPS_BACK)
STEPS_AHEAD = tl.constexpr(offsets.STEPS_AHEAD)
PLACES = tl.constexpr(offsets.PLACES)
PADS_ZEROS = tl.constexpr(offsets.PADS_ZEROS)
PLACES_AT = tl.constexpr(offsets.PLACES_AT)
COLUMNS_AT = tl.constexpr(offsets.COLUMNS_AT)
OWN_PLACES = tl.constexpr(offsets.OWN_PLACES)
OWN_START = tl.constexpr(offsets.OWN_START)
COLUMN_WORDS = tl.constexpr(offsets.COLUMN_WORDS)
PLACE_STEP = tl.constexpr(offsets.PLACE_STEP)
KEY_START = tl.constexpr(offsets.KEY_START)
KEY_PLACES = tl.constexpr(offsets.KEY_PLACES)
PLACE_WORDS = tl.constexpr(offsets.PLACE_WORDS)

# State.sizes. They are read from memory, so that no capacity or env count costs a compilation.
SIZES = ("envs", "rows", "length", "stride", "frame_length", "depth", "leaves_at", "span")
ENVS, ROWS, LENGTH, STRIDE, FRAME_LENGTH, DEPTH, LEAVES_AT, SPAN_ROWS = map(tl.constexpr, range(len(SIZES)))

# The lanes of a write's plan, besides the slots that a read has:
# the row's mark; how many of each stack's last frames to write; where each stack begins in the frame
# ring; how many frames obs appends; and from DIFFERS on, what `compare` found.
STAGED_WORDS = tl.constexpr(geometry.STAGED_WORDS)
PLAN_GAP = tl.constexpr(geometry.PLAN_GAP)
MARK, DIFFERS = tl.constexpr(geometry.MARK), tl.constexpr(geometry.DIFFERS)
OBS_WRITTEN, NEXT_WRITTEN, OBS_AT, NEXT_AT, OBS_APPENDED = map(tl.constexpr, range(layout.READ_LANES, geometry.DIFFERS))
OBS_DIFFERS, NEXT_DIFFERS, ID_DIFFERS = map(tl.constexpr, (1, 2, 4))

READS, WRITES = tl.constexpr(geometry.READS), tl.constexpr(geometry.WRITES)
MOST_MINIMA = tl.constexpr(geometry.MOST_MINIMA)
PLACED_ENVS = tl.constexpr(geometry.PLACED_ENVS)
FAN_BITS = tl.constexpr(geometry.FAN_BITS)  # a group of siblings is one warp's load
FAN = tl.constexpr(1 << geometry.FAN_BITS)
BLOCK = tl.constexpr(geometry.BLOCK)  # rows or envs that a program does the bookkeeping of at a time


class State(NamedTuple):
    """What kernels take as `ring`: pointers to its state. The contract describes those without a comment."""

    sizes: tl.tensor  # int64, in the order of SIZES
    header: tl.tensor
    float_state: tl.tensor
    cursors: tl.tensor
    marks: tl.tensor
    stacks: tl.tensor
    priorities: tl.tensor
    tree: tl.tensor
    min_tree: tl.tensor
    last_writer: tl.tensor  # int32 for each slot, 0 between calls: which duplicate of an id came last
    counters: tl.tensor  # int64, 0 between calls: those of gpu/encoding.py
    arrivals: tl.tensor  # int32, 0 between launches: the counters of `is_last_to_arrive`


@dataclass(frozen=True)
class Kind:
    """The features of a ring that kernels are compiled for. `stack` is 0 without frames."""

    boundary: int
    short_spans: int
    has_horizon: bool
    prioritized: bool
    has_tree: bool
    has_min_tree: bool
    compares_early: bool
    stack: int
    stacked: bool
    zero_padding: bool
    has_next: bool
    overlap: int


@dataclass(frozen=True)
class Tiling:
    """How a column is copied: each program takes `rows` rows by `span` words of one piece."""

    index: int  # of the column's store
    lane: int
    pieces: int
    width: int  # words in a piece
    rows: int
    span: int
    spans: int  # that cover a piece
    piece_major: bool
    decode: int
    successor: int  # This is the column of the previous row that it repeats within an episode, or -1.
    encoding: Encoding


@dataclass(frozen=True)
class Sum:
    """A column that n-step rows sum, `span` of its `width` elements at a time. A width of 0 sums nothing."""

    width: int
    span: int


@dataclass(frozen=True)
class ImageTiling:
    """How an image is gathered. A program takes `span` elements of up to `depth` planes of one row, `block` at a time.

    The rest is as in an ImageCopy, with dtypes as kinds of number and floats as their bits.
    """

    column: int
    planes: int
    height: int
    width: int
    channels: int
    shift: int
    stream: int
    arithmetic: int
    kind: int  # of the decoded element
    out_kind: int
    scale: int
    offset: int
    high_scale: int
    high_offset: int
    low_scale: int
    low_offset: int
    span: int
    spans: int  # that cover a plane
    block: int
    depth: int
    depths: int  # that cover a row's planes
