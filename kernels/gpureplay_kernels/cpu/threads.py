"""Threads that help with large copies. They follow `torch.get_num_threads()`, and start on first need."""

import os
import queue
import threading
from collections.abc import Callable

import torch

BYTES_A_THREAD = 512 * 1024  # below this, waking a thread costs more than its share saves
THREADED_BYTES = 2 * BYTES_A_THREAD
MOST_THREADS = 8  # memory is saturated by then


class _Helpers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child has none of its parent's threads."""
        self.requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.started = 0

    def serve(self) -> None:
        while True:
            self.requests.get()()

    def invite(self, assist: Callable[[], None], size: int) -> None:
        """Ask for help with a copy of `size` bytes that the caller is about to start, and will finish."""
        wanted = min(torch.get_num_threads(), size // BYTES_A_THREAD, MOST_THREADS) - 1
        while self.started < wanted:
            assist()  # nothing to do yet, but it compiles here and not behind the caller's back
            self.started += 1
            threading.Thread(target=self.serve, name="gpureplay-copy", daemon=True).start()
        for _ in range(wanted - self.requests.qsize()):
            self.requests.put(assist)


helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helpers.forget)
