"""The records through which Python describes a buffer to the kernels. Addresses are int64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .native import record_at


def _int64_record(names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


# `width` and `out_width` are the bytes of a piece, `size` and `out_size` those of an element. `gather` and `scatter`
# are the options that copy the column, or 0 if the table's generated loops do.
COLUMN = _int64_record(
    "store pitch lane pieces piece_major width out_width size out_size decode lookup repeats gather scatter"
)
COLUMN_BYTES = COLUMN.itemsize

# `io_columns` points to one address a column: the call's source or output, or 0 to skip the column. One more word
# a column follows: if its source has the pieces of a row apart, the rows from one piece to the next, or else 0.
# `pack` and `unpack` are the loops that copy the packed columns to and from `records`, or 0.
# `row_bytes` is of a whole row. `may_stream` allows stores that bypass the cache. `plan`, `rows`, `inward`, `share` and
# `streaming` describe the copy under way, and `job` points to its JOB_WORDS.
TABLE = _int64_record(
    "columns count io_columns records copy pack unpack row_bytes may_stream share frame_slots frame_step "
    "plan rows inward streaming job"
)

# Threads share a copy through three atomic words, given as byte offsets.
JOB_OPEN, JOB_UNCLAIMED, JOB_UNFINISHED = 0, 8, 16
JOB_WORDS = 3

# `linked` and `sums` point to lists of columns, which end with -1.
# `compare`, `place_frames`, `evict` and `update_tree` are the options of a write, or 0.
RING = _int64_record(
    "table header float_state cursors marks stacks priorities tree min_tree votes link_cursors scratch "
    "envs rows env_stride time_stride boundary length stride span short_spans has_horizon "
    "stack frame_length stacked zero_padding has_next overlap "
    "prioritized has_tree has_min_tree depth leaves_at "
    "linked sums discount terminated truncated terminated_bits truncated_bits compare place_frames evict update_tree"
)

# The numbers of a contract.Read, and the bytes of a row that the plain gather copies. Then its options and the list
# of episodes, or 0.
READ = _int64_record("entries time_major n_step discounted distinct row_bytes choose plan listed")

# One list of `count` offsets. `distances` points to them, in slots, and `back` and `ahead` are the furthest, in rows.
# Their plan is `plan_at` words into the scratch, and their validity `valid_at` bytes into the attributes. `row_bytes`
# is of the columns that the plain gather copies, and `framed` says whether any column is of frames. `unpack` takes the
# place of the table's.
OFFSETS = _int64_record("entries time_major distances count back ahead zeros framed row_bytes unpack plan_at valid_at")

# An ImageCopy. `out` is the call's output. `way` says how a band of `lines` lines of a plane is converted; if by
# table, `lookup` has the output for each stored element. `terms` are four float32s, and `affine` two float64s.
IMAGE = _int64_record("column planes height width channels shift stream out out_size lines way lookup terms affine")
IMAGE_BYTES = IMAGE.itemsize
# The images of one plan, which is `plan_at` words into the scratch and has `length` rows an entry. A thread takes
# `share` rows at a time. `key` is that of the call under way.
IMAGES = _int64_record("ring images count entries length plan_at time_major advance share row_bytes key job")

column_at, table_at, ring_at, read_at, image_at, images_at = map(record_at, (COLUMN, TABLE, RING, READ, IMAGE, IMAGES))
offsets_at = record_at(OFFSETS)


def make_records(dtype: np.dtype[Any], values: list[dict[str, int]]) -> NDArray[Any]:
    """One record for each dict, with 0 in the fields that it leaves out."""
    return np.array([tuple(fields.get(name, 0) for name in dtype.names or ()) for fields in values], dtype)
