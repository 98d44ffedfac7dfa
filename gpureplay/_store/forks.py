"""What a buffer knows of being a copy in another process, whose draws and writes are not the original's."""

import hashlib
import itertools
import os
import weakref

from torch.utils.data import get_worker_info

LOST_WRITE = (
    "this process has only a copy of its parent's buffer, so the parent never sees what is written here. In "
    "the parent, make a Feed(buffer), and give this process its feed.writer(env=...) instead. "
    "To write to a private copy on purpose, take copy.deepcopy(buffer) first"
)

_states: "set[weakref.ref[ForkState]]" = set()
_copies_in_worker = itertools.count()  # only a DataLoader's workers advance it, so each starts from 0


class ForkState:
    """A copy keeps the original's seed until its first read, so that saving it gives the original's state."""

    __slots__ = ("__weakref__", "forks", "inherited", "lineage", "sent")

    def __init__(self) -> None:
        # None once the draws are the buffer's own. Else what tells it from other copies: empty for an exact one.
        self.lineage: tuple[int, ...] | None = None
        self.inherited = False  # from the parent process, and not yet warned of
        self.forks = self.sent = 0
        _states.add(weakref.ref(self, _states.discard))

    def own_seed(self, seed: int) -> int:
        """The seed that this copy draws with."""
        worker = get_worker_info()
        # A worker's seed is new each epoch and follows torch.manual_seed, which the count of forks does not.
        salt = self.lineage if worker is None else (worker.seed, next(_copies_in_worker))
        if not salt:
            return seed
        digest = hashlib.blake2b(repr((seed, *salt)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def _count_fork() -> None:
    for reference in _states.copy():
        if (state := reference()) is not None:
            state.forks += 1


def _become_copies() -> None:
    for reference in _states.copy():
        if (state := reference()) is not None:
            state.lineage, state.inherited = (*(state.lineage or ()), state.forks), True
            state.forks = state.sent = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_become_copies)
