"""Paged storage for trajectories of unknown length."""

import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.backends import choose
from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.streams import capturing

from .._batch import Batch
from .._inputs.arguments import id_vector, real_number, whole_number
from .._inputs.arrays import CPU
from .._options import Keys
from .._schema import nesting
from .._schema.nesting import Step
from .._schema.schema import Schema
from .._schema.settings import check_settings
from . import processes
from .ledger import Ints, Ledger
from .storage import Storage, allocate


class SlotPool:
    """Slots that actors fill a row at a time, and that a learner drains as padded trajectories.

    Any thread may call any method. Misuse raises, and changes nothing.

    Args:
        num_slots: Slots in all.
        slot_length: Rows in a slot. A longer trajectory takes several.
        example: One row, with no leading axis. It fixes the fields as a buffer's first write does.
        device: Where rows live. None takes CUDA where there is one, else the CPU.
        backend: Whose kernels run. None takes the best for the device.
        shared: Let the pool be passed to `torch.multiprocessing` workers. The process that made it must
            keep it while they use it. On a GPU, `write` and `gather` then wait for their copy.

    >>> pool = SlotPool(4, 2, {"obs": 0})
    >>> first, second, other = pool.acquire(3)
    >>> pool.write([first, other], {"obs": [10, 20]})
    >>> pool.write([first], {"obs": [11]})
    >>> pool.write([second], {"obs": [12]})
    >>> pool.gather([[first, second], [other]])["obs"].tolist()
    [[10, 11, 12], [20, 0, 0]]
    """

    def __init__(
        self,
        num_slots: int,
        slot_length: int,
        example: Step,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
        shared: bool = False,
    ) -> None:
        num_slots, slot_length = whole_number("num_slots", num_slots, 1), whole_number("slot_length", slot_length, 1)
        choice = choose(device, backend)
        schema = check_settings(1, None, None, None, None, Keys()).first_schema(example, (), choice.device)
        schema.leaves = [dataclasses.replace(leaf, ends_episodes=False) for leaf in schema.leaves]
        lock = processes.create() if shared else None
        memory, words = allocate(choice.ring_type.table_type, schema, num_slots, slot_length, bool(shared))
        ledger = Ledger(words, lock)
        ledger.initialize()
        self._attach(num_slots, slot_length, schema, choice.backend, memory, ledger)

    def _attach(
        self, num_slots: int, slot_length: int, schema: Schema, backend: str, memory: Tensor, ledger: Ledger
    ) -> None:
        table_type = choose(schema.device, backend).ring_type.table_type
        self._num_slots, self._backend, self._ledger = num_slots, backend, ledger
        self._storage = Storage(table_type, schema, num_slots, slot_length, memory, ledger.lock is not None)
        _pools[ledger.lock.path if ledger.lock else id(self)] = self

    @property
    def device(self) -> torch.device:
        """Where the rows are stored, and batches are returned."""
        return self._storage.device

    @property
    def backend(self) -> str:
        """Whose kernels run."""
        return self._backend

    @property
    def num_slots(self) -> int:
        return self._num_slots

    @property
    def slot_length(self) -> int:
        return self._storage.slot_length

    @between_graphs
    def acquire(self, k: int, timeout: float | None = None) -> list[int]:
        """Take `k` empty slots, all or none, waiting up to `timeout` seconds for them.

        Raises:
            TimeoutError: The time ran out. Without a timeout, the process that made the pool gives up
                after waiting 10 s beside `abandoned` slots, which nobody else may know to release.
            RuntimeError: The pool is closed, or the process that made it has ended.
        """
        k = whole_number("k", k, 0)
        if k > self._num_slots:
            raise ValueError(f"k must be at most num_slots ({self._num_slots}), got {k}")
        if timeout is not None and timeout != math.inf:
            timeout = real_number("timeout", timeout, 0)
        return self._ledger.acquire(k, timeout)

    @between_graphs
    def write(self, slots: Any, step: Step) -> None:
        """Append row `i` of `step` to `slots[i]`. Leaves are [len(slots), ...]."""
        self._refuse_capture()
        self._ledger.require_open()
        slots = self._distinct(slots)
        sources = self._storage.encoder.sources(step, (len(slots),))

        def append(lengths: Ints) -> None:
            if np.count_nonzero(full := lengths == self.slot_length):
                raise ValueError(f"slot {slots[full][0]} is full, with {self.slot_length} rows; acquire another")
            if len(slots):
                self._storage.append(slots, lengths, sources)
                self._ledger.grow(slots)

        self._ledger.with_claim(slots, append)

    @between_graphs
    def lengths(self, slots: Any) -> list[int]:
        """The rows in each slot. A free slot has none."""
        return _as_list(self._ledger.lengths(self._existing(slots)))

    @between_graphs
    def gather(self, trajectories: Iterable[Any], *, release: bool = True) -> Batch:
        """Join each list of slots into one trajectory, and free the slots unless `release` is false.

        Leaves are [N, longest, ...], padded with zeros. `batch.lengths` is [N] and `batch.mask` [N, longest].
        Only a trajectory's last slot may be less than full.
        """
        self._refuse_capture()
        listed, counts = _flattened(trajectories)
        slots = self._distinct(listed)

        def join(lengths: Ints) -> Batch:
            short = lengths < self.slot_length
            short[counts.cumsum()[counts > 0] - 1] = False
            if short.any():
                raise ValueError(
                    f"slot {slots[short][0]} is partly filled, with {lengths[short][0]} of {self.slot_length} rows, "
                    "so it can only be the last of its trajectory"
                )
            batch = self._storage.gather(slots, lengths, counts)
            if release:
                self._ledger.release(slots)
            return batch

        return self._ledger.with_claim(slots, join)

    @between_graphs
    def release(self, slots: Any) -> None:
        """Free the slots, and drop their rows."""
        slots = self._distinct(slots)
        self._ledger.with_claim(slots, lambda _: self._ledger.release(slots))

    @between_graphs
    def abandoned(self) -> list[int]:
        """The taken slots that were last acquired or written by a process that has ended, ascending.

        They keep their rows, since that process may have handed them on. Drain what it sent, then release these.
        """
        return _as_list(self._ledger.abandoned())

    @between_graphs
    def close(self) -> None:
        """Make `acquire` and `write` raise in every process, waiting calls too. Rows can still be gathered."""
        self._ledger.close()

    def _existing(self, given: Any) -> Ints:
        if type(given) is list and all(type(slot) is int and 0 <= slot < self._num_slots for slot in given):
            return np.array(given, np.int64)
        slots: Ints = id_vector("slots", given, CPU).numpy().copy()
        if np.count_nonzero(outside := (slots < 0) | (slots >= self._num_slots)):
            raise ValueError(f"slots must be from 0 to {self._num_slots - 1}, got {slots[outside][0]}")
        return slots

    def _distinct(self, given: Any) -> Ints:
        slots = self._existing(given)
        if len(set(slots.tolist())) < len(slots):
            values, counts = np.unique(slots, return_counts=True)
            raise ValueError(f"slot {values[counts > 1][0]} is repeated; a call takes each slot once")
        return slots

    def _refuse_capture(self) -> None:
        if capturing(self.device):
            raise RuntimeError("a pool counts its rows on the host, so its calls cannot be captured in a CUDA graph")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a SlotPool cannot be copied or saved; with shared=True, multiprocessing can pass it to workers"
        )

    def __repr__(self) -> str:
        fields = ", ".join(nesting.describe(leaf.path, leaf.dtype, leaf.shape) for leaf in self._storage.schema.leaves)
        return (
            f"SlotPool(num_slots={self._num_slots}, slot_length={self.slot_length}, device='{self.device}', "
            f"backend={self._backend!r}, shared={self._ledger.lock is not None}, free={self._ledger.free()}, "
            f"fields={{{fields}}})"
        )


def _as_list(values: Ints) -> list[int]:
    listed: list[int] = values.tolist()
    return listed


def _flattened(trajectories: Iterable[Any]) -> tuple[list[Any], Ints]:
    """All the slots, and how many each trajectory has."""
    expected = "trajectories must be a list of lists of slots, such as [[0, 3], [1]]"
    if not isinstance(trajectories, Iterable) or isinstance(trajectories, Mapping):
        raise TypeError(f"{expected}, got {type(trajectories).__name__}")
    slots, counts = [], []
    for trajectory in trajectories:
        if not isinstance(trajectory, Iterable) or getattr(trajectory, "ndim", 1) != 1:
            raise TypeError(f"{expected}, got the trajectory {trajectory!r}")
        own = trajectory if type(trajectory) is list else id_vector("slots", trajectory, CPU).tolist()
        slots += own
        counts.append(len(own))
    return slots, np.array(counts, np.int64)


# This process's pools. A shared one is found by its lock file, so that receiving it twice gives one object.
_pools: weakref.WeakValueDictionary[str | int, SlotPool] = weakref.WeakValueDictionary()
_receiving = threading.Lock()


def _send(pool: SlotPool) -> tuple[Any, ...]:
    """For multiprocessing's pickler, with which torch passes tensors as handles to the same memory."""
    ledger, storage = pool._ledger, pool._storage
    if ledger.lock is None:
        raise TypeError("only a SlotPool made with shared=True can be passed to another process")
    description = (pool.num_slots, pool.slot_length, storage.schema, pool.backend, storage.table.memory)
    return _receive, (ledger.lock.path, ledger.words, description)


def _receive(path: str, words: Tensor, description: tuple[int, int, Schema, str, Tensor]) -> SlotPool:
    with _receiving:
        pool = _pools.get(path)
        if pool is None:
            pool = SlotPool.__new__(SlotPool)
            pool._attach(*description, Ledger(words, processes.join(path)))
        return pool


def _after_fork() -> None:
    global _receiving
    _receiving = threading.Lock()
    processes.enrol_after_fork()
    for pool in list(_pools.values()):
        pool._ledger.after_fork()


ForkingPickler.register(SlotPool, _send)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
