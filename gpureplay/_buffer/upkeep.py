"""The calls that trim a buffer, count what it has seen, and restart its priorities or its draws."""

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.layout import DRAWS, HEAD, SEED

from .._inputs.arguments import as_seed, whole_number
from .writing import Writing


class _Added:
    """The rows ever added, those that have left included. Waits for the device.

    Unlike a property, it gives way to a counter of the same name that a user keeps on the buffer.
    """

    def __get__(self, buffer: "Upkeep | None", owner: type) -> int:
        return self if buffer is None else buffer._count_added()  # type: ignore[return-value]


class Upkeep(Writing):
    added = _Added()

    @between_graphs
    def _count_added(self) -> int:
        with self._lock, self._looking() as outermost:
            ring = self._waited_ring(outermost)
            return 0 if ring is None else int(ring.cursors[HEAD].sum())

    @between_graphs
    def keep_newest(self, k: int) -> None:
        """Drop all but each env's newest `k` rows. `keep_newest(0)` is `clear()`."""
        k = whole_number("k", k, 0)
        with self._lock, self._changing():
            if (ring := self._ring) is not None and k < ring.layout.rows:
                self._known_drawable = min(self._known_drawable, k if k >= ring.layout.length else 0)
                ring.enter()
                if k:
                    ring.keep_newest(k)
                else:
                    ring.clear()

    @between_graphs
    def reset_max_priority(self) -> None:
        """From now on a new row gets the largest priority among the live rows, at least 1, until a larger is given."""
        self._require_priorities("reset_max_priority")
        with self._lock, self._changing():
            if self._ring is not None:
                self._ring.enter()
                self._ring.reset_largest_priority()

    @between_graphs
    def reseed(self, seed: int) -> None:
        """Draws go on as those of a new buffer with this seed."""
        seed = as_seed(seed)
        with self._lock, self._alone():
            self._set_seed(seed)
            if self._ring is not None:
                self._ring.enter()
                self._ring.header[SEED].fill_(seed)  # also where it is the same, for the sake of a graph
                self._ring.header[DRAWS].zero_()
