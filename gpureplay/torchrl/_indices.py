"""The ids that a buffer with a capacity hands out as indices, and how they are told from TorchRL's positions."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.streams import capturing

from .._inputs.ids import ids_of_newest
from .._store import Store

_MARK = "gpureplay_ids"


class HostIndices:
    """Follows each env's next id through the adapter's writes, so that data on the host gets its ids without a wait."""

    def __init__(self, store: Store, envs: int) -> None:
        self._store, self._envs = store, envs
        self._next_ids: NDArray[np.int64] | None = None  # While it is None, only the device knows them.
        self.is_in_a_graph = False  # Replays then write without the host's knowledge.

    def forget(self) -> NDArray[np.int64] | None:
        """Call it before any change, since a write that fails may have added some steps. `advance` takes its result."""
        before, self._next_ids = self._next_ids, None
        return before

    def advance(self, before: NDArray[np.int64] | None, steps: int, mask: Tensor | None) -> None:
        """Call it after a write of [steps, envs]."""
        if before is not None and not self.is_in_a_graph and (mask is None or mask.is_cpu):
            added = steps if mask is None else mask.numpy().reshape(steps, self._envs).sum(0)
            self._next_ids = before + added * self._envs

    def of_latest_write(self, steps: int, mask: Tensor | None) -> Tensor:
        """int64 [steps, envs]. It waits for the device only if the count has been lost."""
        if self._next_ids is None:
            self._next_ids = np.array(self._store.next_ids(range(self._envs)))
        return ids_of_newest(self._next_ids, steps, mask, self._envs)


def _whole(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    whole: Tensor | None = getattr(tensor, "_base", None)
    return tensor if whole is None else whole


def mark_as_ids(ids: Tensor) -> Tensor:
    """For those of a write or a look-up, which count up as positions do. The mark covers their views."""
    setattr(_whole(ids), _MARK, True)
    return ids


def may_be_positions(index: Tensor, store: Store, was_sampled: bool) -> bool:
    """A quick test, which does not synchronize. It is false for all but a few of a sample's indices."""
    if not index.numel() or hasattr(_whole(index), _MARK) or index.dtype is torch.bool:
        return False
    if index.is_cpu:
        return not was_sampled or index.numpy().flat[0] == 0
    covers_all = index.numel() == store.settings.rows * store.settings.envs
    return (covers_all or not was_sampled) and not capturing(index.device)


def refuse_positions(index: Tensor, rows: Any, count: int, was_sampled: bool) -> None:
    """A late update skips evicted ids, and so would lose positions among `count` rows. It synchronizes.

    Numbers that could all be positions are no sample's ids if there has been no sample, or if they count up from 0.
    """
    numbers = index.reshape(-1).cpu()
    counts_up = len(numbers) > 1 and numbers.equal(torch.arange(len(numbers), dtype=numbers.dtype))
    if (counts_up or not was_sampled) and numbers.max() < count:
        numbers = numbers[numbers >= 0]
        if count and not (is_live := rows.get(numbers, fields=[]).mask.cpu()).all():
            raise IndexError(
                f"no live row has the index {int(numbers[~is_live][0])}: with a capacity, an index is an id, not a "
                'position. Pass buffer[:]["index"][positions], or make the buffer with storage=LazyTensorStorage(...)'
            )
