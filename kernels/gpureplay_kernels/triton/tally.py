"""What `place` sums over each of its bands of envs, so that no program of `scatter` has to visit every env.

Only a write to more than BLOCK envs keeps tallies. They fit where the scratch has room to stage FLOOR.
"""

import triton
import triton.language as tl

from .constants import BLOCK, FLOOR, ROWS
from .rows import cursor, size


@triton.jit
def tally(
    ring: tl.tuple, env: tl.tensor, valid: tl.tensor, head: tl.tensor, tail: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Of the `valid` envs: their rows, the rows of the fullest, and those that left for want of frames."""
    live = tl.where(valid, head - tail, 0)
    lost = live * 0
    if KIND.stack > 0:
        lost = tl.where(valid, tail - tl.maximum(cursor(ring, FLOOR, env, valid), head - size(ring, ROWS)), 0)
    return tl.sum(live), tl.max(live), tl.sum(lost)


@triton.jit
def store_tally(
    scratch: tl.tensor,
    width: tl.tensor,
    band: tl.tensor,
    ring: tl.tuple,
    env: tl.tensor,
    valid: tl.tensor,
    head: tl.tensor,
    tail: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    live, most, lost = tally(ring, env, valid, head, tail, KIND)
    words = scratch + width * FLOOR + band * 3
    tl.store(words, live)
    tl.store(words + 1, most)
    tl.store(words + 2, lost)


@triton.jit
def first_tallies(scratch: tl.tensor, width: tl.tensor, bands: tl.tensor) -> tl.tuple:
    """The first `bands` tallies, as one."""
    live, most, lost, start = bands * 0, bands * 0, bands * 0, bands * 0
    while start < bands:
        band = start + tl.arange(0, BLOCK)
        words = scratch + width * FLOOR + band * 3
        live += tl.sum(tl.load(words, mask=band < bands, other=0))
        most = tl.maximum(most, tl.max(tl.load(words + 1, mask=band < bands, other=0)))
        lost += tl.sum(tl.load(words + 2, mask=band < bands, other=0))
        start += BLOCK
    return live, most, lost
