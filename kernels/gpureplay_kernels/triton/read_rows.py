"""A small read of rows in one launch. Each program chooses the rows that it needs, so none waits for another."""

import triton
import triton.language as tl

from .choose import random_key
from .constants import DRAWS, GET, LAST_ROW, NEXT_FRAMES, OBS_FRAMES, READS
from .copy import gather_tiles
from .draw import choose_without_tree, count_draw, discounted_walk, scalar, store_entries, store_returns
from .kernel import kernel
from .rows import frame_slot, slot_of
from .turns import is_last_to_arrive, wait_for_previous_kernel


@triton.jit
def _entries_of(
    program: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tl.tuple:
    """The program's first entry, the one after its last, and its lane of a plan. Without a tile, `tile` is negative."""
    first, rows, lane = program * ENTRIES, program * 0 + ENTRIES, program * 0
    for i in tl.static_range(COUNT):
        if COLUMNS[i].spans > 0:
            band, reached = tl.maximum(tile, 0) // (COLUMNS[i].spans * COLUMNS[i].pieces), tile >= 0
            first = tl.where(reached, band * COLUMNS[i].rows, first)
            rows, lane = tl.where(reached, COLUMNS[i].rows, rows), tl.where(reached, COLUMNS[i].lane, lane)
            tile -= (count + (COLUMNS[i].rows - 1)) // COLUMNS[i].rows * (COLUMNS[i].spans * COLUMNS[i].pieces)
    return first, tl.minimum(first + rows, count), lane


@triton.jit
def _slots_in_lane(
    lane: tl.tensor,
    env: tl.tensor,
    t: tl.tensor,
    real: tl.tensor,
    n_step: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    WALKS: tl.constexpr,
) -> tl.tensor:
    """What `draw` would put in that lane of its plan."""
    if WALKS:
        if (n_step > 1) & ((lane == LAST_ROW) | (lane == NEXT_FRAMES)):
            # How far a walk goes depends on neither gamma nor the rewards.
            gamma, element = tl.zeros((), tl.float64), tl.arange(0, 1)[None, :]
            taken, _, _ = discounted_walk(env, t, real, n_step, gamma, element, None, None, ring, KIND, 0)
            t += tl.maximum(taken - 1, 0)
    slot = slot_of(ring, env, t, KIND)
    if KIND.stack > 0:
        if lane >= OBS_FRAMES:
            slot = frame_slot(ring, env, slot, lane - OBS_FRAMES, real)
    return tl.where(real, slot, -1)


@kernel(fixed=("step_discounts",))
def read_rows(
    outs: tl.tuple,
    ids: tl.tensor,
    steps: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    discounts_or_first: tl.tensor,
    source_out: tl.tensor,
    given: tl.tensor,
    gamma: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    source: tl.int64,
    band_bits: tl.int64,
    n_step: tl.int64,
    gamma_bits: tl.int64,
    summands: tl.tuple,
    step_discounts: tl.tensor,
    stores: tl.tuple,
    lookups: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    MODE: tl.constexpr,
    DISTINCT: tl.constexpr,
    ENTRIES: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """The first programs fill the attributes of ENTRIES entries each, and the rest copy a tile of at most so many rows.

    `outs` is those of `gather`, and then the `returns` of `draw`, which describes the other arguments. Each program
    has ENTRIES words of `plan` to itself. Its slots go through them so that each is worked out by one thread, where
    Triton would repeat the work in every thread that copies a part of the row.
    """
    wait_for_previous_kernel()
    program, count, draws = tl.program_id(0).to(tl.int64), count.to(tl.int64), tl.load(ring.header + DRAWS)
    tile = program - (count + (ENTRIES - 1)) // ENTRIES
    first, stop, lane = _entries_of(program, tile, count, len(stores), COLUMNS, ENTRIES)
    index, key = first + tl.arange(0, ENTRIES), random_key(ring, draws)
    valid = index < stop
    chosen, env, t, real = choose_without_tree(
        ids, given, band_bits, key, index, valid, count, ring, KIND, MODE, DISTINCT
    )
    if tile < 0:
        taken = real.to(tl.int64)
        if discounts_or_first is not None:
            taken = store_returns(
                outs[len(stores) :],
                discounts_or_first,
                index,
                valid,
                env,
                t,
                real,
                n_step,
                scalar(gamma, gamma_bits),
                summands,
                step_discounts,
                ring,
                KIND,
                SUMS,
            )
        tl.store(mask + index, real, mask=valid)
        store_entries(ids, steps, weights, source_out, source, index, count, chosen, taken, real, MODE)
    else:
        slots = _slots_in_lane(lane, env, t, real, n_step, ring, KIND, discounts_or_first is not None)
        own = plan + (program * ENTRIES - first)  # This is where the lane would begin, if it had every row.
        tl.store(own + index, slots, mask=valid)
        tl.debug_barrier()
        gather_tiles(tile, outs[: len(stores)], stores, lookups, own - lane * count, None, count, count, ring, COLUMNS)
    if MODE != GET:
        if is_last_to_arrive(ring.arrivals + READS):
            count_draw(ring.header + DRAWS, draws, real, ring)
