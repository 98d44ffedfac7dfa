"""Places and scatters one step in a single launch, for a ring without frames or counted steps.

Every program reads HEAD and TAIL as they were before the step, so those two are left to the last that arrives.
"""

import triton
import triton.language as tl

from .constants import BLOCK, ENVS, EVEN_ROWS, FIRST, HEAD, LARGEST, LIVE_SUM, NEXT_MARK, ROWS, TAIL, WRITES
from .copy import scatter_tiles
from .kernel import kernel
from .place import is_present, mark_rows, read_flags
from .rows import cursor, size, slot_of
from .turns import is_last_to_arrive, wait_for_previous_kernel

SWEPT = tl.constexpr(1024)  # A program that visits many envs has so many in flight.


@triton.jit
def _advanced(
    ring: tl.tuple, env: tl.tensor, valid: tl.tensor, mask: tl.tensor, first_env: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Whether each env gets a row, and its HEAD and TAIL after the step. Both are 0 unless it is `valid`."""
    present = is_present(mask, env - first_env, valid & (env >= first_env) & (env < first_env + width))
    head = cursor(ring, HEAD, env, valid) + present.to(tl.int64)
    return present, head, tl.maximum(cursor(ring, TAIL, env, valid), head - size(ring, ROWS))


@triton.jit
def _count_rows(
    start: tl.tensor, own: tl.tensor, mask: tl.tensor, first_env: tl.tensor, width: tl.tensor, ring: tl.tuple
) -> None:
    """Stores LIVE_SUM for the BLOCK envs from `start`, which will have `own` rows. The last block stores EVEN_ROWS."""
    envs, before, fullest, swept = size(ring, ENVS), start * 0, tl.max(own), start * 0
    while swept < start:
        earlier = swept + tl.arange(0, SWEPT)
        _, head, tail = _advanced(ring, earlier, earlier < start, mask, first_env, width)
        before += tl.sum(head - tail)
        fullest = tl.maximum(fullest, tl.max(head - tail))
        swept += SWEPT
    env = start + tl.arange(0, BLOCK)
    tl.store(ring.cursors + envs * LIVE_SUM + env, before + tl.cumsum(own, 0), mask=env < envs)
    if start + BLOCK >= envs:
        tl.store(ring.header + EVEN_ROWS, tl.where(before + tl.sum(own) == fullest * envs, fullest, 0))


@triton.jit
def _commit_cursors(mask: tl.tensor, first_env: tl.tensor, width: tl.tensor, ring: tl.tuple) -> None:
    envs, start, stop = size(ring, ENVS), first_env, first_env + width
    while start < stop:
        env = start + tl.arange(0, SWEPT)
        present, head, tail = _advanced(ring, env, env < stop, mask, first_env, width)
        tl.debug_barrier()
        tl.store(ring.cursors + envs * HEAD + env, head, mask=present)
        tl.store(ring.cursors + envs * TAIL + env, tail, mask=present)
        start += SWEPT


@kernel()
def add(
    sources: tl.tuple,
    mask: tl.tensor,
    breaks: tl.tensor,
    ids: tl.tensor,
    first_env: tl.int64,
    width: tl.int64,
    stores: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    FLAG_FORMAT: tl.constexpr,
) -> None:
    """`mask`, `breaks` and `ids` are [width], for the envs from `first_env`.

    The first programs do the bookkeeping of BLOCK of the ring's envs each, and the rest copy a tile.
    """
    wait_for_previous_kernel()
    program, first_env, width = tl.program_id(0).to(tl.int64), first_env.to(tl.int64), width.to(tl.int64)
    envs = size(ring, ENVS)
    keepers = (envs + (BLOCK - 1)) // BLOCK
    if program < keepers:
        env = program * BLOCK + tl.arange(0, BLOCK)
        present, head, tail = _advanced(ring, env, env < envs, mask, first_env, width)
        row, t = env - first_env, head - present.to(tl.int64)
        terminations, truncations = sources[FLAG_FORMAT.terminated_column], sources[FLAG_FORMAT.truncated_column]
        terminated, ended = read_flags(ring, terminations, truncations, row, present, FLAG_FORMAT)
        first = cursor(ring, NEXT_MARK, env, present) & FIRST != 0
        mark, _ = mark_rows(first, terminated, tl.zeros((BLOCK,), tl.int64), breaks, row, present, KIND)
        slot = slot_of(ring, env, t, KIND)
        tl.store(ring.marks + slot, mark, mask=present)
        if KIND.prioritized:
            tl.store(ring.priorities + slot, tl.load(ring.float_state + LARGEST).to(tl.float32), mask=present)
        if ids is not None:
            tl.store(ids + row, tl.where(present, t * envs + env, -1), mask=(row >= 0) & (row < width))
        tl.debug_barrier()
        tl.store(ring.cursors + envs * NEXT_MARK + env, ended.to(tl.int64) * FIRST, mask=present)
        _count_rows(program * BLOCK, head - tail, mask, first_env, width, ring)
    else:
        scatter_tiles(program - keepers, sources, stores, None, width, ring, COLUMNS, KIND, mask, first_env)
    if is_last_to_arrive(ring.arrivals + WRITES):
        _commit_cursors(mask, first_env, width, ring)
