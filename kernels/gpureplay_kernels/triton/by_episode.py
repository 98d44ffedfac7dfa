"""Lists the episodes that have something to draw, and draws an episode first. layout.py describes the list."""

import triton
import triton.language as tl

from .choose import random_below
from .constants import (
    BAND_SUM,
    BEGUN,
    BLOCK,
    ENVS,
    EPISODE_SUM,
    EPISODES,
    FIRST,
    LIST_WORDS,
    LISTED,
    OLDEST,
    ROWS,
    STRIDE,
    TAIL,
    TOTAL,
)
from .kernel import kernel
from .place import running_max
from .rows import cursor, drawable, mark_of, only_if, settled, size
from .turns import wait_for_previous_kernel


@triton.jit
def _word_at(listed: tl.tensor, ring: tl.tuple, word: tl.constexpr) -> tl.tensor:
    """The address of the first env's."""
    return listed + size(ring, ENVS) * word


@triton.jit
def _word(listed: tl.tensor, ring: tl.tuple, word: tl.constexpr, env: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(_word_at(listed, ring, word) + env, mask=valid, other=0)


@triton.jit
def _place(ring: tl.tuple, place: tl.tensor) -> tl.tensor:
    """For one that is less than a lap too far."""
    return tl.where(place > size(ring, ROWS), place - size(ring, ROWS) - 1, place)


@triton.jit
def _item_at(listed: tl.tensor, ring: tl.tuple, env: tl.tensor, place: tl.tensor) -> tl.tensor:
    return _word_at(listed, ring, LIST_WORDS) + (_place(ring, place) * size(ring, ENVS) + env) * 2


@triton.jit
def _episode(listed: tl.tensor, ring: tl.tuple, env: tl.tensor, place: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Its first drawable t, and the count of them."""
    item, following = _item_at(listed, ring, env, place), _item_at(listed, ring, env, place + 1)
    count = tl.load(following + 1, mask=valid, other=0) - tl.load(item + 1, mask=valid, other=0)
    return tl.load(item, mask=valid, other=0), count


@triton.jit
def _running_sum(values: tl.tensor) -> tl.tensor:
    """Along the first axis."""
    if values.shape[0] > 1:
        values = tl.cumsum(values, 0)
    return values


@triton.jit
def _count_gone(
    listed: tl.tensor, ring: tl.tuple, env: tl.tensor, oldest: tl.tensor, count: tl.tensor, tail: tl.tensor
) -> tl.tensor:
    """How many of the env's episodes have left. Probes reach twice as far each time, and then halve the gap."""
    gone, kept = count * 0, count
    while tl.max(kept - gone) > 0:
        searching, probe = gone < kept, tl.minimum(gone * 2, (gone + kept) // 2)
        first, rows = _episode(listed, ring, env, oldest + probe, searching)
        has_left = first + (rows - 1) * size(ring, STRIDE) < tail
        gone, kept = tl.where(searching & has_left, probe + 1, gone), tl.where(searching & ~has_left, probe, kept)
    return gone


@kernel()
def list_episodes(
    listed: tl.tensor,
    bands: tl.int64,
    ring: tl.tuple,
    KIND: tl.constexpr,
    STEP_BLOCK: tl.constexpr,
    ENV_BLOCK: tl.constexpr,
) -> None:
    """A program has a band of ENV_BLOCK envs. It drops what has left them, and then lists the newly settled rows."""
    wait_for_previous_kernel()
    band, stride = tl.program_id(0).to(tl.int64), size(ring, STRIDE)
    env = band * ENV_BLOCK + tl.arange(0, ENV_BLOCK)
    is_env = env < size(ring, ENVS)
    start, begun = _word(listed, ring, LISTED, env, is_env), _word(listed, ring, BEGUN, env, is_env)
    oldest, count = _word(listed, ring, OLDEST, env, is_env), _word(listed, ring, EPISODES, env, is_env)
    tail, stop, earlier = cursor(ring, TAIL, env, is_env), settled(ring, env, is_env, KIND), tl.sum(count)
    holds = start <= stop  # It does unless a break has been taken back.
    start, begun = tl.maximum(tl.where(holds, start, 0), tail), tl.where(holds, begun, 0)
    count = tl.where(holds, count, 0)
    gone = _count_gone(listed, ring, env, oldest, count, tail)
    oldest, count = _place(ring, oldest + gone), count - gone
    item = _item_at(listed, ring, env, oldest)
    first, before = tl.load(item, mask=count > 0, other=0), tl.load(item + 1, mask=count > 0, other=0)
    passed = tl.load(_item_at(listed, ring, env, oldest + count) + 1, mask=is_env, other=0)
    is_cut, skipped = (count > 0) & (first < tail), tl.maximum(tail - first - 1, 0) // stride + 1
    tl.debug_barrier()  # Several threads may hold one env, and each must have read its words.
    tl.store(item, first + skipped * stride, mask=is_cut)
    tl.store(item + 1, before + skipped, mask=is_cut)
    while tl.max(stop - start) > 0:
        t = start[None, :] + tl.arange(0, STEP_BLOCK)[:, None]
        envs, is_new = t * 0 + env[None, :], t < stop[None, :]
        begins = mark_of(ring, envs, t, is_new, KIND) & FIRST != 0
        latest = tl.maximum(running_max(tl.where(begins, t, 0)), begun[None, :])
        draws = drawable(ring, envs, t, is_new, KIND)
        leads = draws & (t - stride < tl.maximum(latest, tail[None, :]))
        items = _item_at(listed, ring, envs, (oldest + count)[None, :] + _running_sum(leads.to(tl.int32)) - 1)
        tl.store(items, t, mask=leads)
        tl.store(items + 1, passed[None, :] + _running_sum(draws.to(tl.int32)) - 1, mask=leads)
        count += tl.sum(leads.to(tl.int32), 0)
        passed += tl.sum(draws.to(tl.int32), 0)
        begun, start = tl.max(latest, 0), start + STEP_BLOCK
    tl.store(_item_at(listed, ring, env, oldest + count) + 1, passed, mask=is_env)
    tl.store(_word_at(listed, ring, LISTED) + env, stop, mask=is_env)
    tl.store(_word_at(listed, ring, BEGUN) + env, begun, mask=is_env)
    tl.store(_word_at(listed, ring, OLDEST) + env, oldest, mask=is_env)
    tl.store(_word_at(listed, ring, EPISODES) + env, count, mask=is_env)
    tl.store(_word_at(listed, ring, EPISODE_SUM) + env, _running_sum(count), mask=is_env)
    change = tl.sum(count) - earlier
    if change != 0:
        tl.atomic_add(_word_at(listed, ring, TOTAL), change, sem="relaxed")
        while band + 1 < bands:
            later = band + 1 + tl.arange(0, BLOCK)
            sums = _word_at(listed, ring, BAND_SUM) + later
            tl.atomic_add(sums, later * 0 + change, mask=later < bands, sem="relaxed")
            band += BLOCK


@triton.jit
def _episodes_up_to(
    listed: tl.tensor, band_bits: tl.tensor, ring: tl.tuple, env: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """With those of the env itself."""
    return _word(listed, ring, BAND_SUM, env >> band_bits, valid) + _word(listed, ring, EPISODE_SUM, env, valid)


@triton.jit
def choose_by_episode(
    listed: tl.tensor,
    band_bits: tl.tensor,
    ring: tl.tuple,
    key: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:
    """Each entry's env and t, and whether there was an episode to draw."""
    total = tl.load(_word_at(listed, ring, TOTAL))
    valid, rank = only_if(valid, total > 0), random_below(key, index, tl.maximum(total, 1))
    env, span = index * 0, size(ring, ENVS)
    while span > 1:
        half = span // 2
        env += tl.where(_episodes_up_to(listed, band_bits, ring, env + half - 1, valid) <= rank, half, 0)
        span -= half
    end = _word(listed, ring, OLDEST, env, valid) + _word(listed, ring, EPISODES, env, valid)
    first, rows = _episode(listed, ring, env, end - _episodes_up_to(listed, band_bits, ring, env, valid) + rank, valid)
    return env, first + random_below(key, count + index, tl.maximum(rows, 1)) * size(ring, STRIDE), valid
