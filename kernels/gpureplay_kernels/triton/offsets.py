"""Plans the places of a read's offsets, and finds a column's own plan. `gpu/offsets.py` describes the memory."""

import triton
import triton.language as tl

from .constants import (
    COLUMN_WORDS,
    COLUMNS_AT,
    ENVS,
    FIRST,
    FRAME_LENGTH,
    HEAD,
    KEY_PLACES,
    KEY_START,
    LENGTH,
    NO_WINDOWS,
    OWN_PLACES,
    OWN_START,
    PADS_ZEROS,
    PLACE_STEP,
    PLACE_WORDS,
    PLACES,
    PLACES_AT,
    READ_LANES,
    STEPS_AHEAD,
    STEPS_BACK,
    TAIL,
)
from .rows import cursor, mark_of, only_if, size, slot_of

PLACE_SPAN = tl.constexpr(16)  # marks or places of an entry that are taken at a time


@triton.jit
def _word(offsets: tl.tensor, at: tl.constexpr) -> tl.tensor:
    return tl.load(offsets + at).to(tl.int64)


@triton.jit
def _plan_at(count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where the offsets' plan begins in the scratch. That leaves room for the draw's masses and minima."""
    return rows * READ_LANES + 1 + 2 * count


@triton.jit
def own_plan(
    plan: tl.tensor, offsets: tl.tensor, count: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """The slots that a column is copied from, and their number. `offsets` is None for a read that has none."""
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    start = rows * COLUMN.lane
    if offsets is not None:
        words = offsets + COLUMNS_AT + COLUMN_WORDS * INDEX
        places = _word(words, OWN_PLACES)
        start = tl.where(places > 0, _plan_at(count, rows) + _word(words, OWN_START) * count, start)
        rows = tl.where(places > 0, places * count, rows)
    return plan + start, rows


@triton.jit
def _rows_beside(
    ring: tl.tuple, env: tl.tensor, t: tl.tensor, reach: tl.tensor, AHEAD: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """How many of the `reach` live rows on one side of each row are of its episode. FIRST parts a row from the last."""
    start = tl.full((), 0, tl.int64)
    while start < tl.max(reach):
        passed = start + tl.arange(0, PLACE_SPAN)[None, :]
        later = t[:, None] + passed + 1 if AHEAD else t[:, None] - passed
        inside = passed < reach[:, None]
        parts = mark_of(ring, env[:, None], tl.where(inside, later, 0), inside, KIND) & FIRST != 0
        reach = tl.min(tl.where(parts, passed, reach[:, None]), 1)
        start += PLACE_SPAN
    return reach


@triton.jit
def plan_offsets(
    plan: tl.tensor,
    offsets: tl.tensor,
    validity: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    env: tl.tensor,
    t: tl.tensor,
    real: tl.tensor,
    steps: tl.tensor,
    time_major: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    """`validity` is the output's `valid`, and `steps` has the real steps of windows."""
    env, t = tl.where(real, env, 0), tl.where(real, t, 0)
    if KIND.boundary == NO_WINDOWS:
        back = tl.minimum(t - cursor(ring, TAIL, env, real), _word(offsets, STEPS_BACK))
        ahead = tl.minimum(tl.maximum(cursor(ring, HEAD, env, real) - 1 - t, 0), _word(offsets, STEPS_AHEAD))
        back, ahead = _rows_beside(ring, env, t, back, False, KIND), _rows_beside(ring, env, t, ahead, True, KIND)
    else:
        back, ahead = t * 0, tl.maximum(steps - 1, 0)
    lanes, places = plan + _plan_at(count, count * size(ring, LENGTH)), _word(offsets, PLACES)
    repeats, start = _word(offsets, PADS_ZEROS) == 0, places * 0
    while start < places:
        place = start + tl.arange(0, PLACE_SPAN)[None, :]
        words, listed = offsets + _word(offsets, PLACES_AT) + place * PLACE_WORDS, place < places
        step = tl.load(words + PLACE_STEP, mask=listed, other=0).to(tl.int64)
        first = tl.load(words + KEY_START, mask=listed, other=0).to(tl.int64)
        length = tl.load(words + KEY_PLACES, mask=listed, other=0).to(tl.int64)
        nearest = tl.minimum(tl.maximum(step, -back[:, None]), ahead[:, None])
        valid, stored = real[:, None] & (nearest == step), (index < count)[:, None] & listed
        filled = stored & (valid | only_if(real[:, None], repeats))
        by_entry = first * count + index[:, None] * length + (place - first)
        row = tl.where(time_major != 0, place * count + index[:, None], by_entry)
        slot = slot_of(ring, env[:, None], t[:, None] + nearest, KIND)
        tl.store(validity + row, valid, mask=stored)
        tl.store(lanes + row, tl.where(filled, slot, -1), mask=stored)
        if KIND.stack > 0:
            for stack in tl.static_range(2):
                position = tl.load(ring.stacks + 2 * slot + stack, mask=filled, other=0)
                frame = position % size(ring, FRAME_LENGTH) * size(ring, ENVS) + env[:, None]
                tl.store(lanes + places * count * (1 + stack) + row, tl.where(filled, frame, -1), mask=stored)
        start += PLACE_SPAN
