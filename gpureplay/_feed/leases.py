"""Which writer owns which envs."""

import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .hub import Hub, Message, WriterSession
from .waiting import SHORTEST_ANSWER

SILENCE = 10.0  # seconds after which a rank, which speaks several times a second, may be replaced
REPLACED = "a newer writer has taken over this writer's envs"

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


@dataclass(eq=False)
class EnvLease:
    """The right to write to some envs, which every copy of one writer has. One copy at a time uses it."""

    envs: range
    env_axis: tuple[int, ...]
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    session: WriterSession | None = None  # the latest
    # The writer in the learner's process, until it is closed or pickled, and the thread that began to use it.
    original: "weakref.ref[Any] | None" = None
    thread: threading.Thread | None = None
    forks: int = field(default_factory=lambda: _forks)

    @property
    def used_elsewhere(self) -> bool:
        session = self.session
        if session is None or session.send is None or session.ended is not None:
            return False
        return time.monotonic() < session.heard + SILENCE

    @property
    def has_hung_up(self) -> bool:
        """Needs the lock. Whether its process has ended, and the learner has yet to notice."""
        return self.session is not None and self.session.ended is None and self.session.has_hung_up()

    @property
    def used_here(self) -> bool:
        """False where that cannot be known: an actor may be killed before the learner has ever heard from it."""
        if self.original is None or self.original() is None:
            return False
        if self.session is None:
            return self.forks == _forks
        return self.session.ended is None and self.thread is not None and self.thread.is_alive()


class Leases:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._by_token: dict[str, EnvLease] = {}
        self._by_env: list[EnvLease | None] = [None] * hub.store.settings.envs

    def create(self, envs: range, env_axis: tuple[int, ...]) -> EnvLease:
        """It replaces the leases that have any of these envs, unless one of them is known to be in use."""
        hub = self._hub
        hub.store.fork.require_original()

        def overlapping() -> list[EnvLease]:
            return [lease for lease in dict.fromkeys(self._by_env[envs.start : envs.stop]) if lease is not None]

        # The last rows of an actor that has just been killed come first.
        hub.waiters.wait_briefly(lambda: not any(s.used_elsewhere for s in overlapping()), SHORTEST_ANSWER)
        hub.waiters.wait_for(lambda: not any(s.has_hung_up for s in overlapping()), math.inf)
        with hub.lock:
            hub.require_open()
            for other in overlapping():
                if other.used_elsewhere or other.used_here:
                    raise ValueError(
                        f"env {max(envs.start, other.envs.start)} already has a writer, and two would mix their "
                        "streams. Give each actor envs of its own; to replace one, close it or end its process first"
                    )
            for other in overlapping():
                self._by_token.pop(other.token, None)
                if other.session is not None:
                    hub.end(other.session, REPLACED)
                self._by_env[other.envs.start : other.envs.stop] = [None] * len(other.envs)
            lease = EnvLease(envs, env_axis)
            self._by_env[envs.start : envs.stop] = [lease] * len(envs)
            self._by_token[lease.token] = lease
            return lease

    def find(self, token: str) -> EnvLease:
        self._hub.require_open()
        if token not in self._by_token:
            raise RuntimeError(REPLACED)
        return self._by_token[token]

    def open_session(self, lease: EnvLease, send: Callable[[Message], None] | None = None) -> WriterSession:
        """Needs the lock, and a lease that is not used elsewhere."""
        if lease.session is not None:
            self._hub.end(lease.session, "a copy of this writer in another process has taken over its envs")
        lease.session = self._hub.open(WriterSession(lease.envs, lease.env_axis, send))
        return lease.session
