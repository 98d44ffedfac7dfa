"""What a buffer knows of being a copy in another process, which has draws of its own and refuses changes."""

import contextlib
import hashlib
import itertools
import os
import socket
import weakref

from torch.utils.data import get_worker_info

Process = tuple[str, int]  # The name of its machine, and its id.

_states: "set[weakref.ref[ForkState]]" = set()
_copies_in_worker = itertools.count()  # only a DataLoader's workers advance it, so each starts from 0


class ForkState:
    """A copy keeps the original's seed until its first read, so that saving it gives the original's state."""

    __slots__ = ("__weakref__", "forks", "inherited_from", "lineage", "sent")

    def __init__(self) -> None:
        # None once the draws are the buffer's own. Else what tells it from other copies: empty for an exact one.
        self.lineage: tuple[int, ...] | None = None
        self.inherited_from: Process | None = None  # In a child's copy, this ancestor has the original.
        self.forks = self.sent = 0
        _states.add(weakref.ref(self, _states.discard))

    def require_original(self) -> None:
        """Call before any change."""
        if self.inherited_from is not None:
            raise RuntimeError(
                "this process has only a copy of its parent's buffer, and the parent would never see a change to it. "
                "In the parent, make a Feed(buffer), and give this process its feed.writer(env=...) instead. To change "
                "a private copy on purpose, take buffer = copy.deepcopy(buffer) first"
            )

    def origin(self) -> Process:
        """The process that has the original."""
        return self.inherited_from or (socket.gethostname(), os.getpid())

    def own_seed(self, seed: int) -> int:
        """The seed that this copy draws with."""
        worker = get_worker_info()
        # A worker's seed is new each epoch and follows torch.manual_seed, which the count of forks does not.
        salt = self.lineage if worker is None else (worker.seed, next(_copies_in_worker))
        if not salt:
            return seed
        digest = hashlib.blake2b(repr((seed, *salt)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def is_ancestor(process: Process) -> bool:
    """Whether this process descends from it. A fork server or a launcher may stand between the two."""
    import psutil

    machine, pid = process
    ancestors = {os.getppid()}
    with contextlib.suppress(psutil.Error):  # The system may hide the processes of other users.
        ancestor = psutil.Process().parent()
        while ancestor is not None:
            ancestors.add(ancestor.ppid())
            ancestor = ancestor.parent()
    return pid in ancestors and machine == socket.gethostname()


def _count_fork() -> None:
    for reference in _states.copy():
        if (state := reference()) is not None:
            state.forks += 1


def _become_copies() -> None:
    for reference in _states.copy():
        if (state := reference()) is not None:
            state.lineage = (*(state.lineage or ()), state.forks)
            state.inherited_from = state.inherited_from or (socket.gethostname(), os.getppid())
            state.forks = state.sent = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_become_copies)
