"""Which offloaded columns a read brings over the bus with `fetch`, a launch between the draw and the gather.

The gather would load a frame once for each stack that holds it, and an image element by element. `fetch` loads whole
words, and stores a frame that a row's two stacks share in both. Rows that are read as stored go straight to the batch.
Those of images are staged in the scratch, in one record for each row, from where `gather_images` converts them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..images import MOST_PLANE, MOVE, NUMBER_KINDS, ImageCopy
from ..layout import VERBATIM, Column
from .geometry import blocks

STAGING_UNIT = 16  # Places in the scratch are counted in units of this many bytes, which keeps them aligned.


@dataclass(frozen=True)
class Fetch:
    """What `fetch` does with one column. It is the same for any number of rows, so kernels are compiled for it."""

    twin: int  # This is the other column with the same frames, or -1. The twin of obs leaves the shared ones to it.
    at: int  # This is the column's place in a staged record, or -1 if it is not staged.
    record: int  # This is the size of a record.


def _twins(columns: Sequence[Column], rows: Mapping[int, int]) -> dict[int, int]:
    """Both ways round, the offloaded columns of a read whose rows can share frames."""
    twins = {}
    for index, count in rows.items():
        column = columns[index]
        # Only the kernel of images decodes staged rows, and it knows floats alone.
        fetchable = column.decode == VERBATIM or (column.dtype in NUMBER_KINDS and column.piece_elements < MOST_PLANE)
        has_twin = column.stack > 1 and rows.get(column.frames_of) == count
        if column.offloaded and column.slot_bytes and has_twin and fetchable:
            twins[index], twins[column.frames_of] = column.frames_of, index
    return twins


def _only_decoded(index: int, column: Column) -> ImageCopy:
    return ImageCopy(index, column.dtype, 1, 1, column.piece_elements, 1, 0, 0, MOVE, 1.0, 0.0, (0.0, 0.0, 0.0, 0.0))


class Fetching:
    """The part that `fetch` has in one read.

    Args:
        rows: For each column that the read copies, the number of its rows.
        images: Those of the read.
        plan_words: The scratch that the read needs otherwise.
    """

    def __init__(
        self, columns: Sequence[Column], rows: Mapping[int, int], images: tuple[ImageCopy, ...], plan_words: int
    ) -> None:
        twins, pictured = _twins(columns, rows), {image.column for image in images}
        decoded = [index for index in sorted(twins.keys() - pictured) if columns[index].decode != VERBATIM]
        self.images = (*images, *(_only_decoded(index, columns[index]) for index in decoded))  # for the gather
        places, record = {}, 0
        for image in self.images:
            if (column := columns[image.column]).offloaded:
                places[image.column] = record
                record += blocks(column.pieces * column.piece_elements * column.stored.itemsize, STAGING_UNIT)
        self.columns = twins.keys() | places.keys()  # If there are none, the read has no such launch.
        self.direct = twins.keys() - places.keys()  # The gather leaves these out.
        fetches = (Fetch(twins.get(index, -1), places.get(index, -1), record) for index in range(len(columns)))
        self.fetches = tuple(fetches) if self.columns else None
        unit_words, records = STAGING_UNIT // 8, max((rows[index] for index in places), default=0)
        self.staged_at = blocks(plan_words, unit_words)
        self.scratch_words = (self.staged_at + records * record) * unit_words
