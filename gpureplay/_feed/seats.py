"""Which writer owns which envs."""

import math
import os
import secrets
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from .hub import Hub, Lane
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
class Seat:
    """The right to write to some envs, which every copy of one writer has. One copy at a time uses it."""

    envs: range
    env_axis: tuple[int, ...]
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    lane: Lane | None = None  # the latest
    # The writer in the learner's process, until it is closed or pickled, and the thread that began to use it.
    original: "weakref.ref[Any] | None" = None
    thread: threading.Thread | None = None
    forks: int = field(default_factory=lambda: _forks)

    @property
    def used_elsewhere(self) -> bool:
        lane = self.lane
        if lane is None or lane.tell is None or lane.ended is not None:
            return False
        return time.monotonic() < lane.heard + SILENCE

    @property
    def is_leaving(self) -> bool:
        """Needs the lock. Whether its process has ended, and the learner has yet to notice."""
        return self.lane is not None and self.lane.ended is None and self.lane.has_hung_up()

    @property
    def used_here(self) -> bool:
        """False where that cannot be known: an actor may be killed before the learner has ever heard from it."""
        if self.original is None or self.original() is None:
            return False
        if self.lane is None:
            return self.forks == _forks
        return self.lane.ended is None and self.thread is not None and self.thread.is_alive()


class Seats:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._by_token: dict[str, Seat] = {}

    def create(self, envs: range, env_axis: tuple[int, ...]) -> Seat:
        """It replaces the seats that have any of these envs, unless one of them is known to be in use."""
        hub = self._hub

        def rivals() -> list[Seat]:
            return [s for s in self._by_token.values() if s.envs.start < envs.stop and envs.start < s.envs.stop]

        # The last rows of an actor that has just been killed come first.
        hub.sleepers.linger(lambda: not any(s.used_elsewhere for s in rivals()), SHORTEST_ANSWER)
        hub.sleepers.wait_for(lambda: not any(s.is_leaving for s in rivals()), math.inf)
        with hub.lock:
            hub.require_open()
            for rival in rivals():
                if rival.used_elsewhere or rival.used_here:
                    raise ValueError(
                        f"env {max(envs.start, rival.envs.start)} already has a writer, and two would mix their "
                        "streams. Give each actor envs of its own; to replace one, close it or end its process first"
                    )
            for rival in rivals():
                del self._by_token[rival.token]
                if rival.lane is not None:
                    hub.end(rival.lane, REPLACED)
            seat = Seat(envs, env_axis)
            self._by_token[seat.token] = seat
            return seat

    def find(self, token: str) -> Seat:
        self._hub.require_open()
        if token not in self._by_token:
            raise RuntimeError(REPLACED)
        return self._by_token[token]

    def occupy(self, seat: Seat, tell: Any = None) -> Lane:
        """Needs the lock, and a seat that is not used elsewhere."""
        if seat.lane is not None:
            self._hub.end(seat.lane, "a copy of this writer in another process has taken over its envs")
        seat.lane = self._hub.open(Lane(seat.envs, seat.env_axis, tell))
        return seat.lane
