"""The indices that a write sets in data on the host, without asking the GPU that holds the rows."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._inputs.ids import ids_of_newest
from .._store import Store


class HostIndices:
    """Follows each env's next id through the adapter's writes, which are the only ones that its buffer gets."""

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
