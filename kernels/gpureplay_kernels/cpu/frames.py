"""Counts the frames that live rows need."""

from ..layout import FRAME_HEAD, HEAD, TAIL
from .native import int64s, kernel, most
from .records import ring_at
from .rows import cursor, slot_of


@kernel
def most_in_use(ring_address: int) -> int:
    ring, count = ring_at(ring_address), 0
    heads, tails, frame_heads = cursor(ring, HEAD), cursor(ring, TAIL), cursor(ring, FRAME_HEAD)
    for env in range(ring.envs):
        slot = slot_of(ring, env, tails[env])
        if tails[env] < heads[env]:
            count = most(count, frame_heads[env] - int64s(ring.stacks)[2 * slot])
    return count
