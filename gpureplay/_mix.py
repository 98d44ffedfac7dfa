"""Draws from several buffers into one batch."""

import functools
import itertools
import math
import weakref
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.layout import DRAWS
from gpureplay_kernels.streams import capturing

from ._assembly import Assembly
from ._base import Buffer
from ._batch import Batch, BatchOwner
from ._checkpoint.description import kind_of
from ._errors import EmptyBufferError
from ._inputs.arguments import one_a_row, real_number
from ._memory import MOST_BATCH_ROWS
from ._options import Path
from ._reads import batch_axes
from ._replay import ReplayBuffer
from ._schema.names import with_reusable_fields
from ._schema.nesting import label
from ._sequence import SequenceBuffer
from ._store import Store, locked, store_of
from ._tracing import read_in_full
from ._types import BatchSize, Values

_GATHERED_BYTES = 1 << 18  # From this size on, a read of its own is quicker than a second copy.
_OF_GET = ("fields", "images", "offsets", "pad", "n_step", "gamma")


def _shared_options(store: Store) -> dict[str, Any]:
    """What buffers must share, besides their fields, for their batches to be alike."""
    settings = store.settings
    options = {"class": kind_of(settings), "length": settings.length, "device": store.device}
    return options | {"reward": settings.role("reward"), "sums": settings.further_sums}


def _batch_fields(store: Store) -> dict[Path, str]:
    """How batches hold each leaf, in words. There are none before the first write."""
    return {
        leaf.path: f"{column.dtype}{list(column.batch_shape((-1,)))}".replace("-1", "B")
        for leaf, column in zip(store.leaves, store.ring.layout.columns if store.ring else (), strict=False)
    }


def _has_wide_slices(store: Store, count: int, options: dict[str, Any]) -> bool:
    if store.ring is None or options.get("hindsight") or options.get("time_major"):
        return False
    return count * store.ring.layout.length * store.ring.layout.row_bytes >= _GATHERED_BYTES


def _sample_by_slices(assembly: Assembly, buffer: Buffer, axes: tuple[int, ...], options: dict[str, Any]) -> None:
    """Sample the ids, and then gather a slice at a time, since only a slice is one run of memory."""
    store, of_get = store_of(buffer), {name: options[name] for name in _OF_GET if name in options}
    with store.lock:
        drawn = buffer.sample(axes, **options | {"fields": [], "images": None})
        assembly.sampled.append(store)
        for place in itertools.product(*map(range, axes[:-1])):
            assembly.place = place
            assembly.finish(buffer.get(drawn.ids[place], out=assembly, **of_get))
    assembly.take(assembly.batch.weights, drawn.weights)


@locked()
def _take_back_a_sample(store: Store) -> None:
    assert store.ring is not None
    store.ring.header[DRAWS].sub_(1)


@functools.lru_cache(256)
def _quotas(shares: tuple[float, ...], rows: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Each buffer's whole rows, and the fraction of a row that remains."""
    parts = [Fraction(str(share)) for share in shares]  # in decimal, as the user wrote them
    exact = [part * rows / sum(parts) for part in parts]
    return tuple(map(math.floor, exact)), tuple(float(each % 1) for each in exact)


def _row_counts(shares: tuple[float, ...], axes: tuple[int, ...], owed: list[float]) -> tuple[list[int], list[float]]:
    """Each buffer's rows in a slice, and the rows that it is owed afterwards.

    A count is the exact one rounded down, or up for the buffers that are owed most. Of equals, the earlier goes first.
    """
    whole, remainders = _quotas(shares, axes[-1])
    counts, slices = list(whole), math.prod(axes[:-1])
    if spare := axes[-1] - sum(counts):
        owed = [rows + slices * remainder for rows, remainder in zip(owed, remainders, strict=True)]
        for index in sorted(range(len(owed)), key=lambda index: (not remainders[index], -owed[index]))[:spare]:
            counts[index] += 1
            owed[index] -= slices
    return counts, owed


def _frozen_counts(shares: tuple[float, ...], axes: tuple[int, ...]) -> list[int]:
    """Those of a graph, whose replays all take the same."""
    counts, _ = _row_counts(shares, axes, [0.0] * len(shares))
    for index, share in enumerate(shares):
        if share and not counts[index]:
            raise ValueError(
                f"a CUDA graph freezes each buffer's rows, and buffers[{index}] would never give one of the "
                f"{axes[-1]}: write a last batch axis of at least {math.ceil(sum(shares) / share):,}, set its share to "
                "0, or call sample(..., out=batch) outside the graph"
            )
    return counts


class Mix:
    """Several buffers with the same fields and device, drawn from in set shares. Write to each buffer itself.

    Args:
        buffers: All `ReplayBuffer`s, or all `SequenceBuffer`s of one length. Their other options may differ.
        shares: For each buffer, its part of a batch, in any unit. It can be set later, and 0 leaves a buffer out.
            Fractions of a row are carried from sample to sample, so that the shares hold in the long run.

    >>> online, demonstrations = ReplayBuffer(100), ReplayBuffer(100)
    >>> online.add({"obs": 1.0})
    >>> demonstrations.add({"obs": 2.0})
    >>> batch = Mix([online, demonstrations], [0.75, 0.25]).sample(4)
    >>> batch["obs"].tolist(), batch.source.tolist()
    ([1.0, 1.0, 1.0, 2.0], [0, 0, 0, 1])
    """

    def __init__(self, buffers: Iterable[ReplayBuffer | SequenceBuffer], shares: Iterable[float]) -> None:
        self._buffers = tuple(buffers) if isinstance(buffers, Iterable) else ()
        if not self._buffers or not all(isinstance(buffer, Buffer) for buffer in self._buffers):
            raise TypeError(f"buffers must be a list of ReplayBuffers or of SequenceBuffers, got {buffers!r}")
        self._stores = [store_of(buffer) for buffer in self._buffers]
        for index, store in enumerate(self._stores):
            for what, own in _shared_options(self._stores[0]).items():
                if (other := _shared_options(store)[what]) != own:
                    raise ValueError(f"buffers must have one {what}, got {own} at 0, and {other} at {index}")
        self.shares = shares
        self._owed = [0.0] * len(self._buffers)  # These are the rows by which each has fallen short of its share.
        self._owner = BatchOwner(self._stores[0].settings, weakref.ref(self), "Mix")
        self._most_rows = MOST_BATCH_ROWS // self._stores[0].settings.length
        self._compared = False
        self._compare_fields()

    @property
    def buffers(self) -> tuple[ReplayBuffer | SequenceBuffer, ...]:
        """The buffers, in the order that `batch.source` refers to."""
        return self._buffers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each buffer's part of a batch. It can be set between samples."""
        return self._shares

    @shares.setter
    def shares(self, shares: Iterable[float]) -> None:
        if isinstance(shares, Tensor):
            shares = shares.tolist()
        if not isinstance(shares, Iterable) or len(shares := list(shares)) != len(self._buffers):
            raise ValueError(f"shares must have a number for each of the {len(self._buffers)} buffers, got {shares!r}")
        checked = tuple(real_number(f"shares[{index}]", share, 0) for index, share in enumerate(shares))
        if not any(checked):
            raise ValueError("shares must not all be 0")
        self._shares = checked

    def sample(self, batch_size: BatchSize, **options: Any) -> Batch:
        """Sample from each buffer by its own priorities and seed. It synchronizes only where a buffer's `sample` does.

        Args:
            batch_size: As for a buffer's `sample`. The last axis is shared out, and holds the buffers' rows in order.
            **options: Those of the buffers' `sample`. `among` may also be a list with ids or None for each buffer.

        Returns:
            One batch. Its `source` is each row's place in `buffers`, and its `ids` are the rows' ids there.

        Raises:
            EmptyBufferError: A buffer that is to give rows has none to sample.
            ValueError: The buffers' fields differ, or a CUDA graph would freeze a share at no rows.
        """
        if torch.compiler.is_dynamo_compiling():
            return read_in_full(self._sample, batch_size, options)
        return self._sample(batch_size, options)

    @between_graphs
    def _sample(self, batch_size: Any, options: dict[str, Any]) -> Batch:
        if not self._compared:
            self._compare_fields()
        is_plain = type(batch_size) is int and 0 < batch_size <= self._most_rows
        axes = (batch_size,) if is_plain else batch_axes(self._stores[0].settings, batch_size)
        assembly, among = Assembly(axes, self._owner, options.pop("out", None)), options.pop("among", None)
        if among is not None:
            among = self._among(among)
        if "fields" in options:
            options = with_reusable_fields(options)
        owed, outer, start = self._owed, axes[:-1], 0
        counts, remainders = _quotas(self._shares, axes[-1])
        if any(remainders):
            counts = self._rounded_counts(axes)
        try:
            for source, count in enumerate(counts):
                if not count:
                    continue
                buffer, store = self._buffers[source], self._stores[source]
                own = options if among is None or among[source] is None else options | {"among": among[source]}
                assembly.begin(store, source, start)
                if outer and _has_wide_slices(store, count, own):
                    _sample_by_slices(assembly, buffer, (*outer, count), own)
                else:
                    into: Any = assembly  # Only a `Mix` passes an `out` that is no batch.
                    assembly.finish(buffer.sample((*outer, count) if outer else count, out=into, **own))
                start += count
        except Exception as error:  # One buffer may refuse what those before it took.
            self._owed = owed
            for store in assembly.sampled:
                _take_back_a_sample(store)
            if isinstance(error, EmptyBufferError):
                raise EmptyBufferError(f"in buffers[{source}], {error}; a share of 0 leaves a buffer out") from None
            raise
        return assembly.batch

    def _rounded_counts(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        if capturing(self._stores[0].device):
            return tuple(_frozen_counts(self._shares, axes))
        counts, self._owed = _row_counts(self._shares, axes, self._owed)
        return tuple(counts)

    def _among(self, among: Any) -> Any:
        count = len(self._buffers)
        items = among if isinstance(among, list | tuple) else ()
        if not any(ids is None or isinstance(ids, list | range) or getattr(ids, "ndim", 0) for ids in items):
            return [among] * count
        if len(among) != count:
            raise ValueError(f"among must have ids or None for each of the {count} buffers, got {len(among)} items")
        return among

    def _compare_fields(self) -> None:
        """Of the buffers that have been written to."""
        written = [(index, fields) for index, store in enumerate(self._stores) if (fields := _batch_fields(store))]
        for index, fields in written[1:]:
            first, own = written[0]
            for path in sorted(own.keys() | fields.keys(), key=repr):
                if own.get(path) != fields.get(path):
                    raise ValueError(
                        f"buffers must have the same fields, but {label(path)} is {own.get(path, 'missing')} in "
                        f"buffers[{first}], and {fields.get(path, 'missing')} in buffers[{index}]"
                    )
        self._compared = len(written) == len(self._buffers)

    @between_graphs
    def update_priorities(self, batch: Batch, priorities: Values) -> None:
        """Set each row's priority in the buffer that it came from, if that has priorities. It does not synchronize.

        Args:
            batch: One that `sample` returned.
            priorities: One for each of its ids, as for a buffer's `update_priorities`.

        Raises:
            ValueError, TypeError: The batch is not from a `Mix` of these buffers, or the shapes differ.
        """
        if not isinstance(batch, Batch) or not hasattr(batch, "source"):
            raise TypeError(
                f"update_priorities needs the batch that Mix.sample returned, whose `source` tells each row's buffer, "
                f"got {'a batch of one buffer' if isinstance(batch, Batch) else type(batch).__name__}"
            )
        drawer = batch._owner and batch._owner.buffer()
        if isinstance(drawer, Mix) and drawer.buffers != self._buffers[: len(drawer.buffers)]:
            raise ValueError(
                "the batch is from a Mix of other buffers, or of another order, so its `source` does not tell these: "
                "call update_priorities of the Mix that drew it"
            )
        device = self._buffers[0].device
        ids, sources = batch.ids.to(device).reshape(-1), batch.source.to(device).reshape(-1)
        values = one_a_row("priorities", priorities, tuple(batch.ids.shape), torch.float32, device)
        for source, buffer in enumerate(self._buffers):
            if store_of(buffer).settings.priority is not None:
                own = sources == source
                buffer.update_priorities(ids.where(own, -1), values.view(-1).where(own, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._buffers, self._shares), {"_owed": self._owed}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._buffers)!r}, {list(self._shares)!r})"
