"""Passes over a fixed set of ids, each in a new random order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.layout import DRAWS, GOLDEN, MIX_A, MIX_B, SEED

from .._batch import Batch
from .._inputs.arguments import as_seed, whole_number
from .._inputs.ids import Shaped, shaped_ids
from .._schema.names import as_paths
from .reading import Reading


def _mix(words: Tensor) -> Tensor:
    """SplitMix64's bijection, on int64, whose own shifts keep the sign."""
    for shift, factor in ((30, MIX_A), (27, MIX_B), (31, 1)):
        words = (words ^ (words >> shift & (1 << 64 - shift) - 1)) * as_seed(factor)
    return words


class Epochs(Iterator[Batch]):
    """What `epochs` returns. Its `len` is the number of batches in all."""

    def __init__(
        self,
        get: Callable[[Tensor, tuple[int, ...]], Batch],
        ids: Tensor,
        axes: tuple[int, ...],
        keys: Tensor,
        drop_last: bool,
    ) -> None:
        self._get, self._ids, self._axes, self._keys = get, ids, axes, keys
        self._size = math.prod(axes)
        self._per_pass = len(ids) // self._size if drop_last else -(-len(ids) // self._size)
        self._given, self._order = 0, ids

    def __len__(self) -> int:
        return self._per_pass * len(self._keys)

    @between_graphs
    def __next__(self) -> Batch:
        if self._given == len(self):
            raise StopIteration
        turn, place = divmod(self._given, self._per_pass)
        if not place:  # sorted by a keyed hash, which needs no wait and is the same on every device
            self._order = self._ids[_mix(self._ids * as_seed(GOLDEN) + self._keys[turn]).argsort()]
        ids = self._order[place * self._size : (place + 1) * self._size]
        batch = self._get(ids, self._axes if len(ids) == self._size else (len(ids),))
        self._given += 1
        return batch


class Passing(Reading):
    get: Callable[..., Batch]  # each kind of buffer has options of its own

    @between_graphs
    def epochs(
        self,
        batch_size: int | tuple[int, ...],
        count: int = 1,
        *,
        drop_last: bool = False,
        among: Any = None,
        **options: Any,
    ) -> Epochs:
        """An iterator over `count` passes, each of which gives every id once, in a new random order.

        The ids are those that are live now, or those in `among`; one that has left by its turn reads as zeros. A pass
        ends with a smaller batch, unless `drop_last`. The options are those of `get`. This call waits for the device.
        """
        axes, count = self._batch_axes(batch_size), whole_number("count", count, 0, 2**31)
        if not isinstance(options.get("fields"), str | None):  # an iterator would serve one batch
            options["fields"] = as_paths("fields", options["fields"])
        out = options.pop("out", None)
        with self._lock:
            ids = self.ids() if among is None else torch.unique(shaped_ids("among", among, self._device)[0])
            if len(axes) > 1 and len(ids) % math.prod(axes) and not drop_last:
                raise ValueError(f"batches of {axes} do not divide the {len(ids):,} ids, so they need drop_last=True")
            keys = ids.new_zeros(count)
            if len(ids) or self._ring is not None:
                self.get(ids[:0], **options)  # checks the options
                keys = self._pass_keys(count)

        def get(some: Tensor, shape: tuple[int, ...]) -> Batch:
            # A subclass's `get` receives a tensor where one can stand for the shape, and only the user's options.
            shaped = Shaped(some, shape) if shape[1:] == (1,) else some.view(shape)
            return self.get(shaped, **options, **({"out": out} if out is not None and shape == axes else {}))

        return Epochs(get, ids, axes, keys, bool(drop_last))

    def _pass_keys(self, count: int) -> Tensor:
        """int64 [count], from the buffer's seed and counter. They use up one draw."""
        with self._reading():
            assert self._ring is not None
            self._ring.enter()
            header = self._ring.header
            key = _mix(_mix(header[SEED]) + header[DRAWS] * as_seed(GOLDEN))
            header[DRAWS].add_(1)
        return _mix(key + torch.arange(count, device=self._device) * as_seed(GOLDEN))
