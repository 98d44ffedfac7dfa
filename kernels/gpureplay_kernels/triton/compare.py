"""Finds which rows of a write follow the one before, and which frames are new. Flags are not trusted to say so."""

import triton
import triton.language as tl

from .constants import (
    DIFFERS,
    ENVS,
    FIRST,
    FRAME_HEAD,
    FRAME_LENGTH,
    HEAD,
    ID_DIFFERS,
    KEPT_AT,
    NEXT_DIFFERS,
    NEXT_MARK,
    OBS_DIFFERS,
    OBS_FRAMES,
    PLAN_GAP,
    ROWS,
    STAGED_WORDS,
)
from .encode import encode
from .kernel import kernel
from .rows import cursor, only_if, size, slot_of
from .turns import wait_for_previous_kernel


@triton.jit
def _pieces_differ(
    left: tl.tensor, right: tl.tensor, valid: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """`left` and `right` point to one piece, such as a frame, for each row: of the column, and of its successor."""
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    LEFT: tl.constexpr = COLUMN.encoding
    RIGHT: tl.constexpr = COLUMNS[COLUMN.successor].encoding
    SPAN: tl.constexpr = COLUMN.span
    changed = tl.zeros((valid.shape[0], SPAN), tl.int1)
    for span in range(COLUMN.spans):
        word = (span * SPAN + tl.arange(0, SPAN))[None, :]
        inside = valid[:, None] & (word < COLUMN.width)
        left_words = encode(tl.load(left[:, None] + word, mask=inside, other=0), LEFT)
        right_words = encode(tl.load(right[:, None] + word, mask=inside, other=0), RIGHT)
        changed |= inside & (left_words != right_words)
    return tl.max(changed.to(tl.int32), 1)


@triton.jit
def linked_differs(
    given: tl.tensor, expected: tl.tensor, valid: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """ID_DIFFERS or OBS_DIFFERS where the rows of a linked column differ from those that it should repeat, else 0."""
    differs = tl.zeros(valid.shape, tl.int32)
    for piece in range(COLUMNS[INDEX].pieces):
        offset = tl.full((), COLUMNS[INDEX].width, tl.int64) * piece
        differs |= _pieces_differ(given + offset, expected + offset, valid, COLUMNS, INDEX)
    return differs * (ID_DIFFERS if COLUMNS[INDEX].successor == INDEX else OBS_DIFFERS)


@triton.jit
def slots_before(ring: tl.tuple, env: tl.tensor, t: tl.tensor, valid: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The slot of row t - 1, and the slot that has its next_obs as it was first stored."""
    own, spare = slot_of(ring, env, tl.maximum(t - 1, 0), KIND), size(ring, ENVS) * size(ring, ROWS) + env
    return own, tl.where(cursor(ring, KEPT_AT, env, valid) == t, spare, own)


@triton.jit
def _previous_row(mask: tl.tensor, row: tl.tensor, present: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The same env's last row before `row` in this write, or a negative number."""
    previous = row - width
    if mask is not None:
        absent = tl.load(mask + previous, mask=present & (previous >= 0), other=1) == 0
        while tl.max(absent.to(tl.int32)) > 0:
            previous = tl.where(absent, previous - width, previous)
            absent = tl.load(mask + previous, mask=absent & (previous >= 0), other=1) == 0
    return previous


@triton.jit
def _compare_frames(
    sources: tl.tuple,
    stores: tl.tuple,
    frame: tl.tensor,
    row: tl.tensor,
    previous: tl.tensor,
    env: tl.tensor,
    present: tl.tensor,
    follows_store: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    GIVEN: tl.constexpr = KIND.stack if KIND.stacked else 1
    position = cursor(ring, FRAME_HEAD, env, present) - KIND.overlap + frame
    stored = position % size(ring, FRAME_LENGTH) * size(ring, ENVS) + env
    differs = tl.zeros(row.shape, tl.int32)
    for i in tl.static_range(len(sources)):
        if COLUMNS[i].lane == OBS_FRAMES and COLUMNS[i].spans > 0:
            obs = sources[i] + (row * GIVEN + frame) * COLUMNS[i].width
            successors = sources[COLUMNS[i].successor]
            given = successors + (previous * GIVEN + (GIVEN - KIND.overlap) + frame) * COLUMNS[i].width
            differs |= _pieces_differ(obs, given, present & (previous >= 0), COLUMNS, i) * OBS_DIFFERS
            differs |= OBS_DIFFERS * _pieces_differ(
                obs, stores[i] + stored * COLUMNS[i].width, follows_store, COLUMNS, i
            )
            if KIND.has_next and GIVEN > 1:
                next_obs = successors + (row * GIVEN + frame) * COLUMNS[i].width
                shared = only_if(present, frame < GIVEN - 1)
                differs |= _pieces_differ(obs + COLUMNS[i].width, next_obs, shared, COLUMNS, i) * NEXT_DIFFERS
    return differs


@triton.jit
def _compare_linked(
    sources: tl.tuple,
    stores: tl.tuple,
    row: tl.tensor,
    previous: tl.tensor,
    env: tl.tensor,
    present: tl.tensor,
    follows_store: tl.tensor,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    newest, as_first_stored = slots_before(ring, env, cursor(ring, HEAD, env, present), present, KIND)
    differs = tl.zeros(row.shape, tl.int32)
    for i in tl.static_range(len(sources)):
        if COLUMNS[i].lane < OBS_FRAMES and COLUMNS[i].spans > 0:
            own = sources[i] + row * (COLUMNS[i].pieces * COLUMNS[i].width)
            given = sources[COLUMNS[i].successor] + previous * (COLUMNS[i].pieces * COLUMNS[i].width)
            slot = newest if COLUMNS[i].successor == i else as_first_stored
            stored = stores[COLUMNS[i].successor] + slot * (COLUMNS[i].pieces * COLUMNS[i].width)
            differs |= linked_differs(own, given, present & (previous >= 0), COLUMNS, i)
            differs |= linked_differs(own, stored, follows_store, COLUMNS, i)
    return differs


@kernel()
def compare(
    sources: tl.tuple,
    mask: tl.tensor,
    scratch: tl.tensor,
    rows: tl.int64,
    first_env: tl.int64,
    width: tl.int64,
    stores: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """A program takes one frame of ROW_BLOCK rows, or their linked columns, and fills that DIFFERS lane of the plan.

    OBS_DIFFERS: obs, or its frame, is not what the env's previous row left in its place.
    NEXT_DIFFERS: the frame of next_obs is not the following frame of obs.
    ID_DIFFERS: the episode id is not the previous row's.
    """
    wait_for_previous_kernel()
    LANES: tl.constexpr = KIND.overlap + (1 if KIND.compares_early else 0)
    program, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    lane, row = program % LANES, program // LANES * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    present, env = row < rows, first_env + row % width
    if mask is not None:
        present = tl.load(mask + row, mask=present, other=0) != 0
    previous = _previous_row(mask, row, present, width)
    follows_store = present & (previous < 0) & (cursor(ring, NEXT_MARK, env, present) & FIRST == 0)

    differs = tl.zeros((ROW_BLOCK,), tl.int32)
    if KIND.overlap > 0 and lane < KIND.overlap:
        differs = _compare_frames(
            sources, stores, lane, row, previous, env, present, follows_store, ring, COLUMNS, KIND
        )
    if KIND.compares_early and lane == KIND.overlap:
        differs = _compare_linked(sources, stores, row, previous, env, present, follows_store, ring, COLUMNS, KIND)
    plan = scratch + width * STAGED_WORDS + PLAN_GAP
    tl.store(plan + rows * (lane + DIFFERS) + row, differs, mask=row < rows)
