"""A thread's conversation with one other rank, in turns of JSON and bytes.

It never gives up a transfer, because a timeout there closes every connection of a Gloo group. And Gloo does not end
a transfer whose peer dies half way through it, so a second thread watches for that.
"""

from __future__ import annotations  # a build of torch may lack `dist.ProcessGroup`

import datetime
import json
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .hub import Message
from .waiting import SHORTEST_ANSWER

NO_BYTES = np.empty(0, np.uint8)
_TAG, _PROBE_TAG = 0x46454544, 0x46454545  # apart from the small tags of a program's own sends
_FOREVER = datetime.timedelta(days=3650)
_FIRST_BYTES = 256  # of a turn's first tensor: two int64 sizes, then as much of the JSON as fits
_STALL = 1.0  # seconds without a turn, after which the connection is probed


class Wire:
    def __init__(self, name: str, rank: int, group: dist.ProcessGroup | None) -> None:
        """`name` is the argument that gave the global `rank`."""
        own = dist.get_rank()
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {own} is not a member of the group")
        self.rank, self.group = rank, group or dist.group.WORLD
        members = dist.get_process_group_ranks(self.group)  # type: ignore[arg-type, unused-ignore]
        if rank not in members or rank == own:
            raise ValueError(f"{name} must be another rank of the group {members}, got {rank} on rank {own}")
        if "cpu:" not in dist.get_backend_config(group):
            raise ValueError(
                "rows travel from host memory, which this group cannot send: on every rank, make one that can with "
                'torch.distributed.new_group(backend="gloo"), and pass it as group='
            )
        self.over = threading.Event()
        self._threads: list[threading.Thread] = []  # the one that talks, and the one that watches
        self._stuck = False  # the first is in a transfer that may never end
        self._room = NO_BYTES
        self._turns = 0  # received

    def start(self, name: str, talk: Callable[[], str], end: Callable[[str], None]) -> None:
        """Run `talk` on a thread. `end` gets its result, or why the connection is lost, and then `over` is set."""

        def run(job: Callable[[], str | None]) -> None:
            reason: str | None = f"the thread that talks to rank {self.rank} has failed"
            try:
                reason = job()
            except ConnectionError as error:
                reason = str(error)
            finally:
                if reason is not None:
                    self._stuck = job is not talk
                    try:
                        end(reason)
                    finally:
                        self.over.set()

        for job, suffix in ((talk, ""), (self._watch, "-watch")):
            thread = threading.Thread(target=run, args=(job,), name=name + suffix, daemon=True)
            thread.start()
            self._threads.append(thread)

    def join(self, seconds: float) -> None:
        """Wait this long for the conversation's end, and then for its threads.

        One that outlived the group would free it, and a thread inside torch at Python's exit aborts the process.
        """
        if threading.current_thread() not in self._threads and self.over.wait(seconds):
            for thread in self._threads[self._stuck :]:
                thread.join(SHORTEST_ANSWER)

    def _watch(self) -> None:
        turns = 0
        while not self.over.wait(_STALL):
            if self._turns == turns > 0:
                self._move(dist.irecv, np.empty(1, np.uint8), probe=True)
            turns = self._turns

    def _move(self, begin: Any, data: NDArray[np.uint8], probe: bool = False) -> None:
        """Nothing answers a probe, but it is refused at once if the connection has closed."""
        try:
            if len(data):
                transfer = begin(torch.from_numpy(data), self.rank, self.group, _PROBE_TAG if probe else _TAG)
                if not probe:
                    transfer.wait(_FOREVER)
        except (RuntimeError, ValueError) as error:  # the second, once the group is destroyed
            raise ConnectionError(f"rank {self.rank} has ended, or the connection to it is lost: {error}") from None

    def room(self, size: int) -> NDArray[np.uint8]:
        """For a turn's bytes, until the next call."""
        if size > len(self._room):
            self._room = np.zeros(size, np.uint8)
        return self._room[:size]

    def send(self, message: Message, payload: NDArray[np.uint8] = NO_BYTES) -> None:
        text = json.dumps(message).encode()
        sizes = np.array([len(text), len(payload)], "<i8").tobytes()
        framed = np.frombuffer(bytearray((sizes + text).ljust(_FIRST_BYTES)), np.uint8)
        for data in (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:], payload):
            self._move(dist.isend, data)

    def receive(self) -> tuple[Message, NDArray[np.uint8]]:
        self._move(dist.irecv, first := np.empty(_FIRST_BYTES, np.uint8))
        text_size, payload_size = first[:16].view("<i8").tolist()
        self._move(dist.irecv, rest := np.empty(max(0, 16 + text_size - _FIRST_BYTES), np.uint8))
        self._move(dist.irecv, payload := self.room(payload_size))
        self._turns += 1
        return json.loads((first[16:].tobytes() + rest.tobytes())[:text_size]), payload
