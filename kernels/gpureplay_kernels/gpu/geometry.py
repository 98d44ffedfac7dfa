"""How work is cut into programs, and how scratch memory is laid out. Kernels and launches must agree on both."""

from ..layout import NEXT_MARK

BLOCK = 256  # rows or envs whose bookkeeping a program does at a time
FAN_BITS = 5
ONE_PROGRAM_ROWS = 1024  # up to here a repair is quicker in one program than in a launch for each level
MOST_MINIMA = 1024  # that each program of weights reads; a larger draw's are first folded into so many
LINKED_BYTES = 1 << 19  # About so much of the rows is compared at a time by all the workers of `link`.
MOST_LINKERS = 1 << 14
PLACED_ENVS = 16  # in a program of `place` that has several steps and many envs
# A multiprocessor has so many registers, and `read_rows` is compiled so that it holds so many threads at once.
REGISTERS, RESIDENT_THREADS = 1 << 16, 512
MOST_READ_COLUMNS = 128  # `read_rows` has room among its arguments for the addresses of so many columns and sums.

# A write's scratch is the first STAGED_WORDS cursors of the envs that it writes, as they will be; then PLAN_GAP
# words, the last of those envs' LIVE_SUM and the largest priority before the write; and the plan.
# That ends at lane MARK. If the write compares, it has from DIFFERS on a lane for each frame that is compared, and then
# one for the linked columns.
# A read's is the plan, the next value of DRAWS, and as float64 each entry's mass and each program's least.
# In `read_rows` it is a word for each thread.
STAGED_WORDS, PLAN_GAP, MARK, DIFFERS = NEXT_MARK + 1, 2, 1, 9

# Ring.arrivals, int32, which is 0 between launches: how many programs of a read, and of a write, have arrived.
READS, WRITES = range(2)


def listed_band(envs: int) -> int:
    """The envs of a program of `list_episodes`. It adds to the sum of each later band, so bands must be few."""
    return 1 if envs < PLACED_ENVS else PLACED_ENVS if envs <= PLACED_ENVS * BLOCK else BLOCK


def blocks(count: int, block: int = BLOCK) -> int:
    return -(-count // block)
