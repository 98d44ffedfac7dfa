"""The suite's one clock. Contenders are timed in interleaved rounds, so that a machine's drift falls on all alike."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
Call = Callable[[], object]

now = time.perf_counter


@dataclass
class Stopwatch:
    """Each `with` block is one lap. It calls `wait` before reading the clock, at both ends."""

    wait: Call = lambda: None
    laps: list[float] = field(default_factory=list)

    def __enter__(self) -> "Stopwatch":
        self.wait()
        self._start = now()
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()
        self.laps.append(now() - self._start)


class Step:
    """A call that clocks the buffer's part of itself in place, where the caches are cold."""

    buffer_part: Stopwatch


@dataclass
class Timer:
    """A round repeats `call` `count` times. `seconds` has the mean call of each round.

    With `disturb`, a round is one call, which meets the caches as `disturb` has left them.
    """

    call: Call
    wait: Call = lambda: None
    disturb: Call | None = None
    count: int = 1
    seconds: list[float] = field(default_factory=list)

    def calibrate(self, round_seconds: float) -> None:
        """Sets the number of calls that fill a round."""
        if self.disturb:
            return
        while (elapsed := self._run()) < round_seconds / 4:
            self.count *= 2
        self.count = max(1, round(self.count * round_seconds / elapsed))

    def round(self, warm: bool = True) -> None:
        if warm:
            self.call()  # The previous contender has just emptied the caches.
        if self.disturb:
            self.disturb()
        self.seconds.append(self._run() / self.count)

    def _run(self) -> float:
        call = self.call
        gc.disable()
        try:
            with Stopwatch(self.wait) as watch:
                for _ in range(self.count):
                    call()
        finally:
            gc.enable()
        return watch.laps[0]

    def summary(self) -> dict[str, float]:
        figures = summary(self.seconds, self.count)
        if isinstance(self.call, Step) and self.call.buffer_part.laps:
            figures["buffer_us"] = 1e6 * statistics.median(self.call.buffer_part.laps)
        return figures


def turns(entries: Collection[T], rounds: int, shuffled: bool = False, most_seconds: float = math.inf) -> Iterator[T]:
    """Yields every entry once a round. After the third, no round begins once `most_seconds` have passed."""
    shuffler, deadline = random.Random(0), now() + most_seconds
    for done in range(rounds):
        if done >= 3 and now() > deadline:
            return
        yield from shuffler.sample(list(entries), len(entries)) if shuffled else list(entries)


def quickest(calls: Mapping[T, Call], wait: Call, rounds: int = 3) -> T:
    """Returns the key of the call that does best in a short trial."""
    timers = {key: Timer(call, wait) for key, call in calls.items()}
    for timer in timers.values():
        timer.call()
        timer.calibrate(0.005)
    for timer in turns(timers.values(), rounds):
        timer.round()
    return min(timers, key=lambda key: min(timers[key].seconds))


def summary(seconds: list[float], calls_a_round: int) -> dict[str, float]:
    low, median, high = (1e6 * q for q in statistics.quantiles(seconds, n=4, method="inclusive"))
    return {"median_us": median, "q1_us": low, "q3_us": high, "calls_a_round": calls_a_round}
