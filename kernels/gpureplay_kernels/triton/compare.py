"""Finds which frames of a write are new, since flags are not trusted to say so."""

import triton
import triton.language as tl

from .constants import (
    DIFFERS,
    ENVS,
    FIRST,
    FRAME_HEAD,
    FRAME_LENGTH,
    NEXT_DIFFERS,
    NEXT_MARK,
    OBS_DIFFERS,
    OBS_FRAMES,
    PLAN_GAP,
    STAGED_WORDS,
)
from .kernel import kernel
from .rows import cursor, only_if, size
from .turns import wait_for_previous_kernel


@triton.jit
def _frames_differ(
    left: tl.tensor, right: tl.tensor, valid: tl.tensor, COLUMNS: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """`left` and `right` point to one frame for each row."""
    COLUMN: tl.constexpr = COLUMNS[INDEX]
    SPAN: tl.constexpr = COLUMN.span
    changed = tl.zeros((valid.shape[0], SPAN), tl.int1)
    for span in range(COLUMN.spans):
        word = (span * SPAN + tl.arange(0, SPAN))[None, :]
        inside = valid[:, None] & (word < COLUMN.width)
        left_words = tl.load(left[:, None] + word, mask=inside, other=0)
        changed |= left_words != tl.load(right[:, None] + word, mask=inside, other=0)
    return tl.max(changed.to(tl.int32), 1)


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
    """A program takes one frame of ROW_BLOCK rows, and fills that frame's DIFFERS lane of the plan.

    OBS_DIFFERS: the frame of obs is not the one that the env's previous row left in its place.
    NEXT_DIFFERS: the frame of next_obs is not the following frame of obs.
    """
    wait_for_previous_kernel()
    GIVEN: tl.constexpr = KIND.stack if KIND.stacked else 1
    program, rows, envs = tl.program_id(0).to(tl.int64), rows.to(tl.int64), size(ring, ENVS)
    frame, row = program % KIND.overlap, program // KIND.overlap * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    present, env = row < rows, first_env + row % width
    if mask is not None:
        present = tl.load(mask + row, mask=present, other=0) != 0
    previous = _previous_row(mask, row, present, width)
    follows_store = present & (previous < 0) & (cursor(ring, NEXT_MARK, env, present) & FIRST == 0)
    position = cursor(ring, FRAME_HEAD, env, present) - KIND.overlap + frame
    stored = position % size(ring, FRAME_LENGTH) * envs + env

    differs = tl.zeros((ROW_BLOCK,), tl.int32)
    for i in tl.static_range(len(sources)):
        if COLUMNS[i].lane == OBS_FRAMES and COLUMNS[i].spans > 0:
            obs = sources[i] + (row * GIVEN + frame) * COLUMNS[i].width
            successors = sources[COLUMNS[i].successor]
            given = successors + (previous * GIVEN + (GIVEN - KIND.overlap) + frame) * COLUMNS[i].width
            differs |= _frames_differ(obs, given, present & (previous >= 0), COLUMNS, i) * OBS_DIFFERS
            differs |= OBS_DIFFERS * _frames_differ(
                obs, stores[i] + stored * COLUMNS[i].width, follows_store, COLUMNS, i
            )
            if KIND.has_next and GIVEN > 1:
                next_obs = successors + (row * GIVEN + frame) * COLUMNS[i].width
                shared = only_if(present, frame < GIVEN - 1)
                differs |= _frames_differ(obs + COLUMNS[i].width, next_obs, shared, COLUMNS, i) * NEXT_DIFFERS
    plan = scratch + width * STAGED_WORDS + PLAN_GAP
    tl.store(plan + rows * (frame + DIFFERS) + row, differs, mask=row < rows)
