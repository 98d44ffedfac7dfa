"""Timing in interleaved rounds, so that a machine's drift falls on all contenders alike."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Timer:
    call: Callable[[], object]
    wait: Callable[[], None]
    count: int = 1  # calls a round
    seconds: list[float] = field(default_factory=list)  # the mean call of each round

    def calibrate(self, round_seconds: float) -> None:
        """Sets the number of calls that fill a round."""
        while (elapsed := self._run()) < round_seconds / 4:
            self.count *= 2
        self.count = max(1, round(self.count * round_seconds / elapsed))

    def round(self, warm: bool = True) -> None:
        if warm:
            self.call()  # the previous contender has just emptied the caches
        self.seconds.append(self._run() / self.count)

    def _run(self) -> float:
        call = self.call
        gc.disable()
        try:
            self.wait()
            start = time.perf_counter()
            for _ in range(self.count):
                call()
            self.wait()
            return time.perf_counter() - start
        finally:
            gc.enable()

    def summary(self) -> dict[str, float]:
        return summary(self.seconds, self.count)


def summary(seconds: list[float], calls_a_round: int) -> dict[str, float]:
    low, median, high = (1e6 * q for q in statistics.quantiles(seconds, n=4, method="inclusive"))
    return {"median_us": median, "q1_us": low, "q3_us": high, "calls_a_round": calls_a_round}
