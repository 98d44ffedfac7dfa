"""`Image` in plain Python: the random shifts that a seed gives, and the formula."""

import numpy as np
import torch

from tests.behaviour.model import random_key, random_word


def shift_of(seed, reads, stream, index, shift):
    """(dy, dx) in the buffer's `reads`th random read. Stream 0 is shared, and the others are the leaves by name."""
    word = random_word(random_word(random_key(seed, reads), -3 - stream), index)
    return tuple((half * (2 * shift + 1) >> 32) - shift for half in divmod(word, 2**32))


def moved(row, dy, dx, channels_last=False):
    y_axis = row.ndim - 2 - bool(channels_last)
    for axis, distance in ((y_axis, dy), (y_axis + 1, dx)):
        row = row.index_select(axis, (torch.arange(row.shape[axis]) + distance).clamp(0, row.shape[axis] - 1))
    return row


def converted(values, image):
    dtype = image.dtype or values.dtype
    if (dtype, image.scale, image.offset) == (values.dtype, 1, 0):
        return values
    wide = values.double() * image.scale + image.offset
    return wide if dtype is torch.float64 else wide.float().to(dtype)


def expected_images(plain, mask, image, *, reads, stream=1, seed=0, length=1):
    """What `image` makes of the leaf `plain`, whose row axes are those of `mask`, with steps last."""
    rows, real = plain.flatten(0, mask.ndim - 1), np.asarray(mask).reshape(-1)
    results = []
    for index, row in enumerate(rows):
        place = (0, index // length) if image.shared else (stream, index)
        result = converted(moved(row, *shift_of(seed, reads, *place, image.shift), image.channels_last), image)
        results.append(result if real[index] else torch.zeros_like(result))
    return torch.stack(results).view(plain.shape)


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)
