"""Describes a read's images to the kernel that gathers them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contract import Form, Output
from ..images import BYTE, MOVE, NUMBER_KINDS, SPLIT, ImageCopy, exact
from ..layout import VERBATIM, Column, Layout
from . import records, shift
from .convert import WAYS
from .copy import SHARE_BYTES
from .native import direct
from .threads import THREADED_BYTES, helpers

BAND_BYTES = 16384


@cache
def _gather_images() -> Any:
    return direct(shift.gather_images, int, int, bool)


def _lookup(image: ImageCopy, column: Column) -> Tensor:
    """The output for each stored element, of one or two bytes."""
    return (
        column.lookup() if image.arithmetic == MOVE else exact(column.lookup(), image.scale, image.offset, image.dtype)
    )


class CpuImages:
    def __init__(
        self, ring_address: int, layout: Layout, form: Form, images: Sequence[ImageCopy], **numbers: int
    ) -> None:
        """The images of one plan. `numbers` are those of an IMAGES record that the read decides."""
        self._places = [form.columns.index(image.column) for image in images]
        self._held: list[Tensor] = []
        self._scratch_bytes = 0
        self._images = records.make_records(
            records.IMAGE, [self._describe(x, layout.columns[x.column]) for x in images]
        )
        self._outs = self._images["out"]
        row_bytes = sum(layout.columns[x.column].pieces * x.planes * x.plane * x.dtype.itemsize for x in images)
        self._size = numbers["entries"] * numbers["length"] * row_bytes
        self._job = np.zeros(records.JOB_WORDS, np.int64)
        description = {
            "ring": ring_address,
            "images": self._images.ctypes.data,
            "count": len(images),
            "share": max(1, SHARE_BYTES // row_bytes),
            "row_bytes": row_bytes,
            "job": self._job.ctypes.data,
        }
        self._record = records.make_records(records.IMAGES, [description | numbers])
        self._scratch = np.empty(self._scratch_bytes, np.uint8)
        self._addresses = self._record.ctypes.data, self._scratch.ctypes.data

    def _hold(self, tensor: Tensor) -> int:
        self._held.append(tensor)
        return tensor.data_ptr()

    def _describe(self, image: ImageCopy, column: Column) -> dict[str, Any]:
        line = image.width * image.channels * column.stored.itemsize
        lines = min(image.height, max(1, BAND_BYTES // line))
        self._scratch_bytes = max(self._scratch_bytes, lines * line * bool(image.shift))
        described = image._asdict() | {"out_size": image.dtype.itemsize, "lines": lines, "terms": 0}
        if image.arithmetic == MOVE and column.decode == VERBATIM:
            return described | {"way": shift.MOVED}
        if image.arithmetic != SPLIT and column.stored.itemsize <= 2:
            return described | {"way": shift.LOOKED_UP, "lookup": self._hold(_lookup(image, column))}
        return described | {
            "way": WAYS.index(
                (BYTE if image.arithmetic == SPLIT else NUMBER_KINDS[column.stored], NUMBER_KINDS[image.dtype])
            ),
            "terms": self._hold(torch.tensor(image.terms, dtype=torch.float32, device="cpu")),
            "affine": self._hold(torch.tensor([image.scale, image.offset], dtype=torch.float64, device="cpu")),
        }

    def gather(self, output: Output) -> None:
        """By the plan in the ring's scratch."""
        self._outs[:] = [output.addresses[place] for place in self._places]
        if self._size >= THREADED_BYTES:
            helpers.invite(self._assist, self._size)
        _gather_images()(*self._addresses, False)

    def _assist(self) -> None:
        scratch = np.empty(self._scratch_bytes, np.uint8)
        _gather_images()(self._addresses[0], scratch.ctypes.data, True)
