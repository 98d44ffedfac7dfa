"""Passes over a fixed set of ids, each in a new random order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.layout import DRAWS, GOLDEN, MIX_A, MIX_B, SEED
from gpureplay_kernels.streams import capturing

from ._batch import Batch
from ._inputs.arguments import as_seed
from ._store import Store, locked


def _mix(words: Tensor) -> Tensor:
    """SplitMix64's bijection, on int64, whose own shifts keep the sign."""
    for shift, factor in ((30, MIX_A), (27, MIX_B), (31, 1)):
        words = (words ^ (words >> shift & (1 << 64 - shift) - 1)) * as_seed(factor)
    return words


class Epochs(Iterator[Batch]):
    """What `epochs` returns. Its `len` is the number of batches in all, if no more rows are evicted."""

    def __init__(
        self,
        store: Store,
        get: Callable[[Tensor], Batch],
        ids: Tensor,
        axes: tuple[int, ...],
        keys: Tensor,
        drop_last: bool,
    ) -> None:
        self._store, self._get, self._axes, self._keys = store, get, axes, keys
        self._size = math.prod(axes)
        self._least = self._size if drop_last else 1  # A batch of fewer rows is left out.
        self._ids, self._due = ids, ids[:0]  # These are the ids of each pass to come, and the rest of this pass.
        self._writes = store.writes  # All of both were live at this count.
        self._passes = self._given = 0

    def __len__(self) -> int:
        with self._store.lock:
            self._forget_evicted()
            now, later = ((len(ids) + self._size - self._least) // self._size for ids in (self._due, self._ids))
            return self._given + now + later * (len(self._keys) - self._passes)

    @between_graphs
    def __next__(self) -> Batch:
        with self._store.lock:
            ids, rest = self._split()
            if len(ids) < self._least:
                self._begin_pass()
                ids, rest = self._due[: self._size], self._due[self._size :]
            batch = self._get(ids.view(self._axes if len(ids) == self._size else (*[1] * (len(self._axes) - 1), -1)))
            self._due, self._given = rest, self._given + 1
            return batch

    def _begin_pass(self) -> None:
        """The order is that of a keyed hash, which needs no synchronization and is the same on every device."""
        self._due = self._due[:0]
        if self._passes < len(self._keys):
            self._forget_evicted()
        if self._passes == len(self._keys) or len(self._ids) < self._least:
            self._passes = len(self._keys)
            raise StopIteration
        order = _mix(self._ids * as_seed(GOLDEN) + self._keys[self._passes]).argsort()
        self._due, self._passes = self._ids[order], self._passes + 1

    def _split(self) -> tuple[Tensor, Tensor]:
        """This pass's next live ids, and the ids after them. It looks only as far ahead as a batch needs."""
        due, size = self._due, self._size
        if not len(due) or not self._may_have_evicted():
            return due[:size], due[size:]
        ahead = 2 * size
        while len(places := _places_of_live(self._store, due[:ahead])[:size]) < size and ahead < len(due):
            ahead *= 2
        return due[places], due[int(places[-1]) + 1 if len(places) == size else len(due) :]

    def _forget_evicted(self) -> None:
        if self._may_have_evicted():
            self._ids, self._due = (live_among(self._store, ids) for ids in (self._ids, self._due))
            self._writes = self._store.writes

    def _may_have_evicted(self) -> bool:
        store = self._store
        if not capturing(store.device):
            return store.writes != self._writes or may_change_unseen(store)
        if store.writes != self._writes:
            raise ValueError(
                "rows were written since epochs was called, and a CUDA graph cannot leave out those that they evicted: "
                "pass epochs an out= batch that the graph reads, and call next() outside the capture"
            )
        return False


def may_change_unseen(store: Store) -> bool:
    """Whether a graph has captured a call, so that a replay may write without the host's knowledge."""
    return store.ring is not None and store.ring.table.streams.was_captured


def live_among(store: Store, ids: Tensor) -> Tensor:
    """Those of the ids that can be drawn, in their order. It synchronizes."""
    return ids[_places_of_live(store, ids)]


@locked()
def _places_of_live(store: Store, ids: Tensor) -> Tensor:
    return ids[:0] if store.ring is None or not len(ids) else store.drawable(store.ring, ids).nonzero()[:, 0]


def iter_epochs(
    store: Store,
    get: Callable[..., Batch],
    ids: Tensor,
    axes: tuple[int, ...],
    count: int,
    drop_last: bool,
    options: dict[str, Any],
) -> Epochs:
    """`get` is the buffer's, and `options` are its own. The lock must have been held since `ids` were found live."""
    if len(axes) > 1 and len(ids) % math.prod(axes) and not drop_last:
        raise ValueError(f"batches of {axes} do not divide the {len(ids):,} live ids, so they need drop_last=True")
    out, keys = options.pop("out", None), ids.new_zeros(count)
    if store.ring is not None:
        get(ids[:0], **options)  # This checks the options.
        keys = _pass_keys(store, count)
    return Epochs(
        store, lambda some: get(some, out=out if some.shape == axes else None, **options), ids, axes, keys, drop_last
    )


@locked(random=True)
def _pass_keys(store: Store, count: int) -> Tensor:
    """int64 [count], from the buffer's seed and counter. They use up one sample."""
    assert store.ring is not None
    header = store.ring.header
    key = _mix(_mix(header[SEED]) + header[DRAWS] * as_seed(GOLDEN))
    header[DRAWS].add_(1)
    return _mix(key + torch.arange(count, device=store.device) * as_seed(GOLDEN))
