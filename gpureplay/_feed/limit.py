"""The rule that keeps sampling in step with writing. It only counts and decides: it has no lock, and never waits."""

import math

_ROUNDING = 1e-6  # of a ratio such as 0.1, in entries


class RateLimit:
    """A call goes ahead if it leaves `lead` within `slack` of 0.

    Where neither side's call would, one of them goes ahead all the same, and never one that moves `lead` further
    from a band that it has left. So `lead` stays within `slack` and one call.

    Args:
        ratio: Entries sampled for each row inserted, or None for no limit.
        missing: The rows to insert before the first sample.
        slack: In entries. None grows with the calls.
    """

    def __init__(self, ratio: float | None, missing: int, slack: float | None) -> None:
        self.ratio, self.missing, self._slack = ratio, missing, slack
        self.inserted = self.sampled = 0
        self.starved = False  # a sample has found nothing, and no row has come since
        self._largest_write = self._largest_sample = 0.0  # in entries
        # The size of each side's latest refused call, in entries, until that side next moves.
        self._refused_write: float | None = None
        self._refused_sample: float | None = None

    @property
    def lead(self) -> float:
        """The entries that the learner is behind by."""
        return (self.inserted - self.missing) * (self.ratio or 0) - self.sampled

    @property
    def slack(self) -> float:
        if self._slack is not None:
            return self._slack
        return max(self.missing * (self.ratio or 0) / 10, 2 * self._largest_write, 2 * self._largest_sample)

    def admits_write(self, rows: int, promised: int = 0, settled: bool = True) -> bool:
        """`promised` rows are admitted, and not yet inserted. Unless `settled`, a call is about to move `lead`."""
        if self.ratio is None:
            return True
        size = rows * self.ratio
        self._largest_write = max(self._largest_write, size)
        lead, slack = self.lead, self.slack + _ROUNDING
        if lead + promised * self.ratio + size <= slack:
            return True
        no_sample_can_go = self.inserted < self.missing or self.starved or lead < -slack
        sample_is_stuck = self._refused_sample is not None and lead - self._refused_sample < -slack
        if settled and (no_sample_can_go or (sample_is_stuck and lead <= slack)):
            return True
        self._refused_write = size
        return False

    def admits_sample(self, entries: int, promised: int = 0, settled: bool = True) -> bool:
        """As `admits_write`, with `promised` entries."""
        self._largest_sample = max(self._largest_sample, entries)
        if self.inserted < self.missing:
            return False
        if self.ratio is None:
            return True
        lead, slack = self.lead, self.slack + _ROUNDING
        if lead - promised - entries >= -slack:
            return True
        write_is_stuck = self._refused_write is not None and lead + self._refused_write > slack
        if settled and (lead > slack or (write_is_stuck and lead >= -slack)):
            return True
        self._refused_sample = entries
        return False

    def spare_rows(self, promised: int, writers: int) -> int:
        """How many rows one of `writers` may be admitted ahead of its need, which saves it from asking each time.

        Were all of them to sit on theirs, the band would still have room for one write and one sample.
        """
        assert self.ratio is not None
        slack = self.slack
        share = (2 * slack - self._largest_write - (self._largest_sample or slack)) / writers
        room = slack - self.lead - promised * self.ratio
        return max(0, math.floor(min(share, room) / self.ratio))

    def count_write(self, rows: int) -> None:
        self.inserted += rows
        self.starved, self._refused_write = False, None

    def count_sample(self, entries: int) -> None:
        self.sampled += entries
        self.starved, self._refused_sample = False, None
