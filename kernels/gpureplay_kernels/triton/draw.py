"""The two launches of a read: `draw` picks rows and resolves them into a plan, and `gather` copies by it.

A read's scratch is the plan, then the next value of DRAWS, then as float64 each entry's mass and each
draw program's least mass. The plan of any offsets comes last.
"""

import triton
import triton.language as tl

from .by_episode import choose_by_episode
from .choose import choose_by_mass, choose_uniform, random_key
from .constants import (
    AMONG,
    BLOCK,
    BY_EPISODE,
    DRAW,
    DRAWS,
    FAN,
    FAULTS,
    FIRST,
    GET,
    HEAD,
    LAST_ROW,
    LENGTH,
    MOST_MINIMA,
    NEXT_FRAMES,
    NO_WINDOWS,
    NOTHING_TO_DRAW,
    OBS_FRAMES,
    READ_LANES,
    SMALLEST,
    STEP_SHIFT,
    TERMINAL,
)
from .copy import gather_tiles
from .kernel import kernel
from .offsets import plan_offsets
from .rows import cursor, frame_slot, id_of, locate, mark_of, only_if, size, slot_of
from .tree import least_positive
from .turns import wait_for_previous_kernel

WINDOW_SPAN = tl.constexpr(16)


@triton.jit
def scalar(tensor: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """A float64 given as its bits, since a float argument would be rounded to 32, or in a tensor of `bits` bytes."""
    if tensor is None:
        value = bits.to(tl.int64).to(tl.float64, bitcast=True)
    elif bits == 4:
        value = tl.load(tensor.to(tl.pointer_type(tl.float32))).to(tl.float64)
    else:
        value = tl.load(tensor.to(tl.pointer_type(tl.float64)))
    return value


@triton.jit
def _plan_rows(
    lanes: tl.tensor,
    rows: tl.tensor,
    env: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    real: tl.tensor,
    valid: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    tl.store(lanes, tl.where(real, first, -1), mask=valid)
    tl.store(lanes + rows * LAST_ROW, tl.where(real, last, -1), mask=valid)
    if KIND.stack > 0:
        obs_at, next_at = frame_slot(ring, env, first, 0, real), frame_slot(ring, env, last, 1, real)
        tl.store(lanes + rows * OBS_FRAMES, tl.where(real, obs_at, -1), mask=valid)
        tl.store(lanes + rows * NEXT_FRAMES, tl.where(real, next_at, -1), mask=valid)


@triton.jit
def discounted_walk(
    env: tl.tensor,
    t: tl.tensor,
    real: tl.tensor,
    n_step: tl.tensor,
    gamma: tl.tensor,
    element: tl.tensor,
    rewards: tl.tensor,
    step_discounts: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    REWARD_WIDTH: tl.constexpr,
) -> tl.tuple:
    """Follow each entry for up to n_step rows. Returns the steps taken, the discount, and the sums of
    the reward's elements `element` [1, span].
    """
    reach = tl.minimum(cursor(ring, HEAD, env, real) - t, n_step)
    steps, scale = tl.zeros(t.shape, tl.int64), real.to(tl.float64)
    total = tl.zeros((t.shape[0], element.shape[1]), tl.float64)
    going = real
    while tl.max(going.to(tl.int32)) > 0:
        slot = slot_of(ring, env, t + steps, KIND)
        mark = tl.load(ring.marks + slot, mask=going, other=0)
        multiplier = gamma
        if step_discounts is not None:
            multiplier = gamma * tl.load(step_discounts + slot, mask=going, other=0.0).to(tl.float64)
        if REWARD_WIDTH > 0:
            inside = going[:, None] & (element < REWARD_WIDTH)
            reward = tl.load(rewards + slot[:, None] * REWARD_WIDTH + element, mask=inside, other=0.0)
        going = going & ((steps == 0) | (mark & FIRST == 0))
        if REWARD_WIDTH > 0:
            total += tl.where((going & (scale != 0))[:, None], scale[:, None] * reward.to(tl.float64), 0.0)
        # Once the scale is 0 it stays so, whatever later steps hold.
        stops = (mark & TERMINAL != 0) | (scale * gamma == 0)
        scale = tl.where(going, tl.where(stops, 0.0, scale * multiplier), scale)
        steps += going.to(tl.int64)
        going = going & (steps < reach)
    return steps, scale, total


@triton.jit
def store_returns(
    returns: tl.tuple,
    discounts: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    env: tl.tensor,
    t: tl.tensor,
    real: tl.tensor,
    n_step: tl.tensor,
    gamma: tl.tensor,
    summands: tl.tuple,
    step_discounts: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    SUMS: tl.constexpr,
) -> tl.tensor:
    """Store each entry's discount, and its n-step sum of each summand. Returns the steps taken."""
    taken, scale = real.to(tl.int64), real.to(tl.float64)
    for i in tl.static_range(len(returns)):
        for start in range(0, max(SUMS[i].width, 1), SUMS[i].span):
            element = start + tl.arange(0, SUMS[i].span)[None, :]
            taken, scale, total = discounted_walk(
                env, t, real, n_step, gamma, element, summands[i], step_discounts, ring, KIND, SUMS[i].width
            )
            if SUMS[i].width > 0:
                bits, inside = total.to(tl.float32).to(tl.int32, bitcast=True), element < SUMS[i].width
                tl.store(returns[i] + index[:, None] * SUMS[i].width + element, bits, mask=valid[:, None] & inside)
    tl.store(discounts + index, scale.to(tl.float32), mask=valid)
    return taken


@triton.jit
def _plan_windows(
    plan: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    env: tl.tensor,
    t: tl.tensor,
    real: tl.tensor,
    time_major: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Returns each window's real steps."""
    length, step = size(ring, LENGTH), mark_of(ring, env, t, real, KIND) >> STEP_SHIFT
    reach = tl.where(real, tl.minimum(cursor(ring, HEAD, env, real) - t, length), 0)
    lengths, start = tl.zeros(t.shape, tl.int64), length * 0
    while start < length:
        offset = start + tl.arange(0, WINDOW_SPAN)[None, :]
        slot, written = slot_of(ring, env[:, None], t[:, None] + offset, KIND), offset < reach[:, None]
        mark = tl.load(ring.marks + slot, mask=written, other=0)
        joined = written & (mark >> STEP_SHIFT == step[:, None] + offset)
        row = tl.where(time_major != 0, offset * count + index[:, None], index[:, None] * length + offset)
        valid = (index < count)[:, None] & (offset < length)
        _plan_rows(plan + row, count * length, env[:, None], slot, slot, joined, valid, ring, KIND)
        tl.store(mask + row, joined, mask=valid)
        tl.store(first + row, joined & (mark & FIRST != 0), mask=valid)
        lengths += tl.sum(joined.to(tl.int64), 1)
        start += WINDOW_SPAN
    return lengths


@triton.jit
def choose_without_tree(
    ids: tl.tensor,
    given: tl.tensor,
    band_bits: tl.tensor,
    key: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    count: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    MODE: tl.constexpr,
    DISTINCT: tl.constexpr,
) -> tl.tuple:
    """Each entry's id, env and t, and whether it is real."""
    if MODE == GET:
        chosen = tl.load(given + index, mask=valid, other=-1)
        env, t, real = locate(ring, chosen, valid, KIND)
    elif MODE == AMONG:
        chosen = tl.load(ids + index, mask=only_if(valid, tl.load(ids + count - 1) >= 0), other=-1)
        env, t, real = locate(ring, chosen, valid, KIND)
    else:
        if MODE == BY_EPISODE:
            env, t, real = choose_by_episode(given, band_bits.to(tl.int64), ring, key, index, valid, count)
        else:
            env, t, real = choose_uniform(ring, key, index, valid, count, DISTINCT)
        chosen = id_of(ring, env, t, real)
    return chosen, env, t, real


@triton.jit
def count_draw(counter: tl.tensor, draws: tl.tensor, real: tl.tensor, ring: tl.tuple) -> None:
    """Store the next value of DRAWS. The entries of a draw are all real, or none is, which is a fault."""
    found = tl.max(real.to(tl.int64))
    tl.store(counter, draws + found)
    if found == 0:
        tl.atomic_or(ring.header + FAULTS, NOTHING_TO_DRAW, sem="relaxed")


@triton.jit
def store_entries(
    ids: tl.tensor,
    steps: tl.tensor,
    weights: tl.tensor,
    source_out: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    chosen: tl.tensor,
    taken: tl.tensor,
    real: tl.tensor,
    MODE: tl.constexpr,
) -> None:
    valid = index < count
    # With AMONG every program reads the last id, which is right either way.
    tl.store(ids + index, chosen, mask=(index < count - 1) & (chosen < 0) if MODE == AMONG else valid)
    tl.store(steps + index, taken, mask=valid)
    tl.store(weights + index, real.to(tl.float32), mask=valid)
    if source_out is not None:
        tl.store(source_out + index, source.to(tl.int64), mask=valid)


@kernel(fixed=("step_discounts",))
def draw(
    returns: tl.tuple,
    ids: tl.tensor,
    steps: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    discounts_or_first: tl.tensor,
    source_out: tl.tensor,
    validity: tl.tensor,
    offsets: tl.tensor,
    given: tl.tensor,
    gamma: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    source: tl.int64,
    band_bits: tl.int64,
    n_step: tl.int64,
    gamma_bits: tl.int64,
    time_major: tl.int64,
    summands: tl.tuple,
    step_discounts: tl.tensor,
    ring: tl.tuple,
    KIND: tl.constexpr,
    MODE: tl.constexpr,
    DISTINCT: tl.constexpr,
    ENTRIES: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """A program takes ENTRIES of the batch's `count` entries, and fills their attributes and their plan.

    `discounts_or_first` is the `first` of windows, or the discounts of rows, or None without gamma. Each of
    `returns` receives the n-step sums of one of the stores in `summands`, as SUMS describes it. `given` is the
    ids of a GET, or the list of episodes. With AMONG, `ids` is already filled, unless it ends with -1. `validity` and
    `offsets` are None for a read without offsets. Unless `source_out` is None, it is filled with `source`.
    """
    wait_for_previous_kernel()
    program, count = tl.program_id(0).to(tl.int64), count.to(tl.int64)
    index = program * ENTRIES + tl.arange(0, ENTRIES)
    valid, draws = index < count, tl.load(ring.header + DRAWS)
    key, after_plan = random_key(ring, draws), plan + count * READ_LANES * size(ring, LENGTH)
    if MODE == DRAW and KIND.has_tree:
        env, t, mass = choose_by_mass(ring, key, index, count, KIND, DISTINCT)
        real = valid & (mass > 0)
        chosen = id_of(ring, env, t, real)
        if KIND.prioritized:
            masses = (after_plan + 1).to(tl.pointer_type(tl.float64))
            tl.store(masses + index, mass, mask=valid)
            if KIND.has_min_tree:
                tl.store(masses + count + program, least_positive(tl.load(ring.min_tree + tl.arange(0, FAN)), 0))
            else:
                tl.store(masses + count + program, least_positive(tl.where(real, mass, 0.0), 0))
    else:
        chosen, env, t, real = choose_without_tree(
            ids, given, band_bits, key, index, valid, count, ring, KIND, MODE, DISTINCT
        )
    if program == 0:
        if MODE == GET:
            tl.store(after_plan, draws)
        else:
            count_draw(after_plan, draws, real, ring)

    if KIND.boundary != NO_WINDOWS:
        taken = _plan_windows(plan, mask, discounts_or_first, index, count, env, t, real, time_major, ring, KIND)
    else:
        taken = real.to(tl.int64)
        if discounts_or_first is not None:
            taken = store_returns(
                returns,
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
        first, last = slot_of(ring, env, t, KIND), slot_of(ring, env, t + tl.maximum(taken - 1, 0), KIND)
        _plan_rows(plan + index, count, env, first, last, real, valid, ring, KIND)
        tl.store(mask + index, real, mask=valid)
    if offsets is not None:
        plan_offsets(plan, offsets, validity, index, count, env, t, real, taken, time_major, ring, KIND)
    store_entries(ids, steps, weights, source_out, source, index, count, chosen, taken, real, MODE)


@kernel()
def fold_minima(plan: tl.tensor, minima_at: tl.int64, count: tl.int64) -> None:
    """Leaves the least of the draw's `count` minima among the first MOST_MINIMA. A thread folds into one of those."""
    wait_for_previous_kernel()
    minima = (plan + minima_at).to(tl.pointer_type(tl.float64))
    own, start = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count.to(tl.int64) * 0
    least = tl.full((BLOCK,), float("inf"), tl.float64)
    while start < count:
        least = tl.minimum(least, tl.load(minima + start + own, mask=start + own < count, other=float("inf")))
        start += MOST_MINIMA
    tl.debug_barrier()
    tl.store(minima + own, least)


@triton.jit
def weigh(
    weights: tl.tensor, masses: tl.tensor, count: tl.tensor, beta: tl.tensor, ring: tl.tuple, ENTRIES: tl.constexpr
) -> None:
    """Importance weights for this program's BLOCK entries."""
    draw_programs, start = tl.minimum((count + (ENTRIES - 1)) // ENTRIES, MOST_MINIMA), count * 0
    least = tl.full((BLOCK,), float("inf"), tl.float64)
    while start < draw_programs:
        program = start + tl.arange(0, BLOCK)
        least = tl.minimum(least, tl.load(masses + count + program, mask=program < draw_programs, other=float("inf")))
        start += BLOCK
    smallest, index = tl.min(least), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mass = tl.load(masses + index, mask=index < count, other=0.0)
    real = mass > 0
    exponent = beta * (tl.log2(tl.where(real, smallest, 1.0)) - tl.log2(tl.where(real, mass, 1.0)))
    tl.store(weights + index, tl.exp2(exponent).to(tl.float32), mask=real)
    if tl.program_id(0) == 0:
        tl.store(ring.float_state + SMALLEST, smallest)


@kernel()
def gather(
    outs: tl.tuple,
    weights: tl.tensor,
    beta: tl.tensor,
    offsets: tl.tensor,
    plan: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    beta_bits: tl.int64,
    stores: tl.tuple,
    lookups: tl.tuple,
    ring: tl.tuple,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The first programs finish what needed the whole draw, and the rest copy a tile each.

    `weights` is None unless the draw was by priority.
    """
    wait_for_previous_kernel()
    program, count, rows = tl.program_id(0).to(tl.int64), count.to(tl.int64), rows.to(tl.int64)
    after_plan = plan + rows * READ_LANES
    finishers = 1 if weights is None else (count + (BLOCK - 1)) // BLOCK
    if program == 0:
        tl.store(ring.header + DRAWS, tl.load(after_plan))
    if program >= finishers:
        gather_tiles(program - finishers, outs, stores, lookups, plan, offsets, count, rows, ring, COLUMNS)
    elif weights is not None:
        masses = (after_plan + 1).to(tl.pointer_type(tl.float64))
        weigh(weights, masses, count, scalar(beta, beta_bits), ring, ENTRIES)
