"""Passes over a fixed set of ids, each in a new random order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.layout import DRAWS, GOLDEN, MIX_A, MIX_B, SEED

from ._batch import Batch
from ._inputs.arguments import as_seed
from ._store import Store, locked


def _mix(words: Tensor) -> Tensor:
    """SplitMix64's bijection, on int64, whose own shifts keep the sign."""
    for shift, factor in ((30, MIX_A), (27, MIX_B), (31, 1)):
        words = (words ^ (words >> shift & (1 << 64 - shift) - 1)) * as_seed(factor)
    return words


class Epochs(Iterator[Batch]):
    """What `epochs` returns. Its `len` is the number of batches in all."""

    def __init__(
        self,
        get: Callable[[Tensor], Batch],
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
        batch = self._get(ids.view(self._axes) if len(ids) == self._size else ids)
        self._given += 1
        return batch


def iter_epochs(
    store: Store,
    get: Callable[..., Batch],
    ids: Tensor,
    axes: tuple[int, ...],
    count: int,
    drop_last: bool,
    options: dict[str, Any],
) -> Epochs:
    """`get` is the buffer's, and `options` are its own. The lock must have been held since `ids` were found."""
    if len(axes) > 1 and len(ids) % math.prod(axes) and not drop_last:
        raise ValueError(f"batches of {axes} do not divide the {len(ids):,} ids, so they need drop_last=True")
    out, keys = options.pop("out", None), ids.new_zeros(count)
    if len(ids) or store.ring is not None:
        get(ids[:0], **options)  # This checks the options.
        keys = _pass_keys(store, count)
    return Epochs(
        lambda some: get(some, out=out if some.shape == axes else None, **options), ids, axes, keys, drop_last
    )


@locked(random=True)
def _pass_keys(store: Store, count: int) -> Tensor:
    """int64 [count], from the buffer's seed and counter. They use up one sample."""
    assert store.ring is not None
    header = store.ring.header
    key = _mix(_mix(header[SEED]) + header[DRAWS] * as_seed(GOLDEN))
    header[DRAWS].add_(1)
    return _mix(key + torch.arange(count, device=store.device) * as_seed(GOLDEN))
