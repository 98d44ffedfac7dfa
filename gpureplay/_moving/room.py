"""Shares episodes among the envs of a buffer."""

import functools
import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._checkpoint.ring import Integers
from .._schema.settings import Settings
from .destination import Destination
from .episodes import Outline

_NO_LIMIT = 1 << 62


class Plan(NamedTuple):
    """Consecutive runs of a source's rows. Each goes to the end of one env."""

    counts: Integers
    envs: Integers


class Room:
    """Gives each episode of one source to the env with the fewest rows. Use either `whole` or `cut`, not both.

    K episodes can only go to the K emptiest envs, so the others are left out until they are needed. Envs go by rank
    here: of those with equally many rows, the one with the fewest ever added is first, so full envs take turns. The
    heap's keys are `rows * envs + rank`, since numbers compare several times quicker than tuples.

    Args:
        live, added: [envs], the rows that each env holds, and those that it has ever been given.
        rows, frames: What one env can hold.
    """

    def __init__(self, live: Integers, added: Integers, rows: int, frames: int) -> None:
        self._all_live, self._added, self._rows, self._frames = live, added, rows, frames
        self._envs: Integers = np.zeros(0, np.int64)
        self._live: list[int] = []
        self._heap: list[int] = []
        # [2, envs]: the rows and the frames that each env can still take without evicting a row of this source.
        self._left: Integers = np.zeros((2, 0), np.int64)
        self._given = self._episodes = 0

    def _admit(self, episodes: int) -> None:
        """Rank enough envs for so many more episodes."""
        self._episodes += episodes
        if len(earlier := self._envs) >= min(self._episodes + 1, len(self._added)):
            return
        envs = _emptiest(self._all_live, self._added, 2 * self._episodes + 2)
        order = np.argsort(self._added[envs], kind="stable")
        kept, self._envs = np.argsort(order)[np.searchsorted(envs, earlier)], envs[order]
        held, left = self._all_live[self._envs], np.repeat([[self._rows], [self._frames]], len(envs), 1)
        self._live = held.tolist()
        rows, ranks = np.divmod(np.array(self._heap, np.int64), max(len(earlier), 1))
        held[kept[ranks]], left[:, kept] = rows, self._left
        self._heap, self._left = np.sort(held * len(envs) + np.arange(len(envs))).tolist(), left

    def whole(self, lengths: Integers, frames: Integers) -> Plan:
        """The plan of the episodes before the first that no env can take whole. Older rows make room for them."""
        self._admit(len(lengths))
        envs, (ranks, heap) = len(self._envs), self._without_limits(lengths)
        left = self._left - np.array([np.bincount(ranks, sizes, envs) for sizes in (lengths, frames)], np.int64)
        if (left >= 0).all():
            self._heap, self._left = heap, left
        else:
            ranks = self._one_at_a_time(lengths, frames)
        return Plan(lengths[: len(ranks)], self._envs[ranks])

    def _without_limits(self, lengths: Integers) -> tuple[Integers, list[int]]:
        """The ranks, and the heap afterwards. Nearly always all fit so, and checking that last is far quicker."""
        envs, heap = len(self._envs), self._heap.copy()
        if envs == 1:
            return np.zeros_like(lengths), heap
        keys = [heapq.heapreplace(heap, heap[0] + step) for step in (lengths * envs).tolist()]
        return np.array(keys, np.int64) % envs, heap

    def _one_at_a_time(self, lengths: Integers, frames: Integers) -> Integers:
        """The ranks for `whole`. An env that is too full for an episode is passed over until all others are too."""
        heap, envs, (rows_left, frames_left) = self._heap, len(self._envs), self._left.tolist()
        ranks: list[int] = []
        passed: list[int] = []
        for count, cost in zip(lengths.tolist(), frames.tolist(), strict=True):
            while heap and (count > rows_left[heap[0] % envs] or cost > frames_left[heap[0] % envs]):
                passed.append(heapq.heappop(heap))
            if not heap:
                heap = sorted(
                    key for key in passed if count <= rows_left[key % envs] and cost <= frames_left[key % envs]
                )
                passed = [*{*passed} - {*heap}]
            if not heap:
                break
            ranks.append(rank := heapq.heapreplace(heap, heap[0] + count * envs) % envs)
            rows_left[rank] -= count
            frames_left[rank] -= cost
        self._heap, self._left = sorted(heap + passed), np.array([rows_left, frames_left])
        return np.array(ranks, np.int64)

    def cut(self, lengths: Integers, frames: Integers, padding: int, total: int | None) -> Plan:
        """The plan of all episodes. What does not fit in one env goes on in another.

        Rows go to free room first, then over the buffer's older rows, and last over the source's own. If `total`, the
        source's number of rows, is known, then exactly its newest ones stay. `padding` is the frames that a cut costs.
        """
        self._admit(len(lengths))
        given, self._given = self._given, self._given + int(lengths.sum())
        # The rows from this one on fill every env.
        last_lap = max(total or 0, self._given) - self._rows * len(self._added)
        envs, (ranks, after) = len(self._envs), self._without_limits(lengths)
        frames_left = self._left[1] - np.bincount(ranks, frames, envs).astype(np.int64)
        fits = max(after) // envs <= self._rows and frames_left.min() >= 0 and not given <= last_lap < self._given
        if fits or envs == 1:
            self._heap, self._left[1] = after, frames_left
            return Plan(lengths, self._envs[ranks])
        self._admit(envs := len(self._added))
        heap, full = self._heap, self._rows * envs
        counts, chosen = [], []
        for length, cost in zip(lengths.tolist(), frames.tolist(), strict=True):
            left, rank = length, -1
            while left:
                if given == last_lap or heap[0] >= full:
                    self._make_room(given == last_lap)
                    # An episode stays in its env if that has room again.
                    heap.remove(key := next((k for k in heap if k % envs == rank and k < full), heap[0]))
                    heapq.heapify(heap)
                else:
                    key = heapq.heappop(heap)
                rank = key % envs
                count = wanted = min(left, self._rows - key // envs, last_lap - given if given < last_lap else left)
                if self._frames:
                    count = self._take_frames(rank, wanted, (cost - padding) / length, padding)
                heapq.heappush(heap, key + count * envs if count == wanted else full + rank)
                if count:
                    counts.append(count)
                    chosen.append(rank)
                given, left = given + count, left - count
        return Plan(np.array(counts, np.int64), self._envs[chosen])

    def _take_frames(self, rank: int, wanted: int, rate: float, padding: int) -> int:
        """Spend an env's frames on up to `wanted` rows, each of which takes `rate`. Returns the number of rows."""
        left = int(self._left[1, rank])
        count = max(min(wanted, int((left - padding) / rate)), int(left == self._frames))
        self._left[1, rank] -= padding + math.ceil(count * rate) if count else 0
        return count

    def _make_room(self, is_last_lap: bool) -> None:
        """Count the buffer's older rows as free, or all rows if those are used up."""
        envs, is_all = len(self._envs), is_last_lap or not any(self._live)
        self._heap[:] = sorted(key % envs if is_all else key - self._live[key % envs] * envs for key in self._heap)
        self._live = [0] * envs
        if is_all:
            self._left[1] = self._frames


def _emptiest(live: Integers, added: Integers, count: int) -> Integers:
    """Ascending, the `count` envs that come first by their live rows, then by their added ones, then by number."""
    chosen, tied = [], np.arange(len(live))
    for values in (live, added) if count < len(live) else ():
        values = values if len(tied) == len(values) else values[tied]
        least = values.min()
        if np.count_nonzero(values == least) < count:  # Partitioning takes several times as long.
            least = np.partition(values, count - 1)[count - 1]
            chosen.append(tied[values < least])
            count -= len(chosen[-1])
        tied = tied[values == least]
    return np.sort(np.concatenate([*chosen, tied[:count]]))


def _orders(outline: Outline) -> Iterator[tuple[Integers, Integers]]:
    """Ways to bundle the episodes and to order the bundles: each episode's bundle, and the order."""
    each = np.arange(len(outline.lengths))
    yield each, each
    if outline.origins is not None:  # The envs of a saved buffer fit into envs of the same size.
        yield outline.origins, np.argsort(-np.bincount(outline.origins, outline.lengths), kind="stable")
    yield each, np.argsort(-outline.lengths, kind="stable")


def _packings(outline: Outline, envs: int, rows: int, frames: int) -> Iterator[Integers]:
    """Each episode's env, for each of the `_orders` in which all fit into an empty buffer."""
    for bundles, order in _orders(outline):
        lengths, costs = (np.bincount(bundles, sizes).astype(np.int64)[order] for sizes in outline[:2])
        empty = np.zeros(envs, np.int64)
        if len(chosen := Room(empty, empty, rows, frames).whole(lengths, costs).envs) == len(order):
            yield chosen[np.argsort(order)][bundles]


def pack(outline: Outline, live: Integers, added: Integers, rows: int, frames: int) -> Plan | None:
    """A plan in which every episode is whole and stays, if one is found. The arguments are those of `Room`."""
    if outline.lengths.sum() > rows * len(live):
        return None
    plan = Room(live, added, rows, frames).whole(outline.lengths, outline.frames)
    if len(plan.envs) == len(outline.lengths):
        return plan
    envs = next(_packings(outline, len(live), rows, frames), None)
    return None if envs is None else Plan(outline.lengths, np.lexsort([added, live])[envs])


def _rows_needed(outline: Outline, settings: Settings, envs: int, in_order: bool, with_frames: bool = True) -> int:
    """The rows that each of so many empty envs must keep for all episodes to fit."""

    def needed(chosen: Integers) -> int:
        rows, frames = (int(np.bincount(chosen, sizes).max()) for sizes in outline[:2])
        if settings.frames is None or settings.frames.spare is None or not with_frames:
            return rows
        return max(rows, math.ceil((frames - 2 * settings.frames.stack) / (1 + settings.frames.spare)))

    sizes = map(needed, _packings(outline, envs, _NO_LIMIT, _NO_LIMIT))
    return max(settings.length, next(sizes) if in_order else min(sizes))


def overflow_error(outline: Outline, destination: Destination, what: str, in_order: bool = False) -> ValueError:
    """The refusal of episodes that do not fit, with the sizes that would hold them, `in_order` if they must come so."""
    settings, total, longest = destination.settings, int(outline.lengths.sum()), int(outline.lengths.max())
    envs, capacity = settings.envs, settings.capacity
    rows_needed = functools.partial(_rows_needed, outline, settings, in_order=in_order)
    remedies = [f"capacity={max(rows_needed(envs), settings.rows + 1) * envs}"]
    if total <= capacity:
        divisors = (fewer for fewer in range(min(envs - 1, capacity // longest), 0, -1) if capacity % fewer == 0)
        if fewer := next((e for e in divisors if rows_needed(e) <= capacity // e), None):
            remedies.append(f"num_envs={fewer}")
        if settings.frames and rows_needed(envs, with_frames=False) <= settings.rows:
            remedies.append("a larger Frames(spare=...), since each episode takes a stack of frames more")
    return ValueError(
        f"{what}: {total:,} rows, in episodes of up to {longest:,}, do not fit whole into {envs:,} env(s) of "
        f'{settings.rows:,} rows. Make the buffer with {", or ".join(remedies)}; or pass overflow="newest" to cut '
        "episodes and keep the newest rows"
    )
