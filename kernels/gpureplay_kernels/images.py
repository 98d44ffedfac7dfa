"""What every backend agrees on about images: their geometry, their arithmetic and their random shifts.

A shift comes from the key that the *next* draw will use, by words that no draw reads: word `STREAMS_AT - stream`
of that key is the stream's own key. Its word `i` serves step `i % length` of entry `i // length`, or with the
SHARED stream all of entry `i`. The high half of the word gives dy and the low half dx, each as
`(half * (2 * shift + 1) >> 32) - shift`.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

STREAMS_AT, SHARED = -3, 0
MOST_SHIFT = 2**20
MOST_PLANE = 2**30  # elements, so that places in a plane take 32 bits

# How an element becomes an output. Whichever is taken, the result is that of `exact`.
#   MOVE: it is only decoded.
#   SPLIT: a byte x gives (x * terms[0] + terms[1]) + (x * terms[2] + terms[3]) in float32, fused or not.
#   WIDE: x * scale + offset in float64, never fused. Most GPUs are 64 times slower at that.
MOVE, SPLIT, WIDE = range(3)
# The floats that images are read from and written as.
HALF, BRAIN, SINGLE, DOUBLE, BYTE = range(5)
NUMBER_KINDS = {
    torch.float16: HALF,
    torch.bfloat16: BRAIN,
    torch.float32: SINGLE,
    torch.float64: DOUBLE,
    torch.uint8: BYTE,
}

Terms = tuple[float, float, float, float]


class ImageCopy(NamedTuple):
    """How a gather shifts and converts one column. Each piece is `planes` planes of [height, width, channels]."""

    column: int
    dtype: torch.dtype  # of the output
    planes: int
    height: int
    width: int
    channels: int
    shift: int
    stream: int
    arithmetic: int
    scale: float
    offset: float
    terms: Terms

    @property
    def plane(self) -> int:
        return self.height * self.width * self.channels


def exact(values: Tensor, scale: float, offset: float, dtype: torch.dtype) -> Tensor:
    """The definition. As in torch's own casts, 16-bit floats are rounded by way of float32."""
    wide = values.double() * scale + offset
    return wide if dtype is torch.float64 else wide.float().to(dtype)


def _candidate_terms(scale: float, offset: float, size: float) -> Iterator[Terms]:
    yield scale, offset, 0, 0
    # On this grid the first product and sum are exact in float32, which leaves one rounding that counts.
    grid = 2.0 ** (math.frexp(size)[1] - 22)
    # Results are finest where they cross zero, so the small term is made smallest there. The digits of 1/255 repeat,
    # which puts some results next to a tie; a neighbouring small term then rounds to the right side.
    crossing = min(max(-offset / scale, 0), 255) if scale else 0
    for steps, nudge in product((0, 1, -1, 2, -2), repeat=2):
        high_scale = (round(scale / grid) + steps) * grid
        low_scale = np.float32(scale - high_scale)
        low_scale += nudge * np.spacing(low_scale)
        rest = offset + crossing * (scale - high_scale - float(low_scale))
        high_offset = round((rest + crossing * float(low_scale)) / grid) * grid
        yield high_scale, high_offset, float(low_scale), rest - high_offset


@lru_cache(256)
def split_terms(scale: float, offset: float, dtype: torch.dtype) -> Terms | None:
    """Terms that give `exact` for all 256 bytes, if any are found. The last two are 0 if the first two suffice."""
    size = max(255 * abs(scale), abs(offset))
    if not 2.0**-60 < size < 2.0**60:
        return None
    x = np.arange(256, dtype=np.float32)
    wanted = exact(torch.from_numpy(x), scale, offset, dtype)
    for candidate in _candidate_terms(scale, offset, size):
        a, b, c, d = terms = np.array(candidate, np.float32)
        if any(0 < abs(term) < 2.0**-126 for term in terms):  # a GPU may flush these to zero
            continue
        fused = (x.astype(float) * a + b).astype(np.float32) + (x.astype(float) * c + d).astype(np.float32)
        if all(torch.equal(torch.from_numpy(y).to(dtype), wanted) for y in (fused, (x * a + b) + (x * c + d))):
            return float(a), float(b), float(c), float(d)
    return None
