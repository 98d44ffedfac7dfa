"""Paged storage for trajectories of unknown length."""

from __future__ import annotations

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
from .._types import Device, Ids
from . import processes
from .ledger import Ints, Ledger
from .storage import Storage, allocate

_State = tuple[int, int, Schema, str, Tensor, Ledger]  # num_slots, slot_length, schema, backend, memory and ledger


class SlotPool:
    """Slots that actors fill one row at a time, and that a learner gathers as padded trajectories.

    Any thread may call any method. A bad argument raises `ValueError` or `TypeError`, and changes nothing. Slots are
    counted on the host, so no call synchronizes unless the pool is shared, the slot numbers are on a GPU, or a tensor
    there needs a cast that can lose a value.

    Args:
        num_slots: The number of slots.
        slot_length: The number of rows in a slot. A longer trajectory takes several slots.
        example: One row, with no leading axis. It fixes the fields, as a buffer's first write does.
        device: Where rows are stored. By default it is CUDA where there is one, and otherwise the CPU.
        backend: The backend whose kernels run. By default it is the best for the device.
        shared: Let the pool be passed to `torch.multiprocessing` workers. The process that made it must keep it while
            they use it. On a GPU, `write` and `gather` then synchronize.

    Raises:
        MemoryError: The pool would not fit.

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
        device: Device = None,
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
        self.__setstate__((num_slots, slot_length, schema, choice.backend, memory, ledger))

    def __getstate__(self) -> _State:
        """For `_send` alone, since `__reduce__` refuses every other pickler."""
        storage = self._storage
        return self._num_slots, storage.slot_length, storage.schema, self._backend, storage.table.memory, self._ledger

    def __setstate__(self, state: _State) -> None:
        num_slots, slot_length, schema, backend, memory, ledger = state
        table_type = choose(schema.device, backend).ring_type.table_type
        self._num_slots, self._backend, self._ledger = num_slots, backend, ledger
        self._storage = Storage(table_type, schema, num_slots, slot_length, memory, ledger.lock is not None)
        _ledgers.add(ledger)
        if ledger.lock is not None:
            _shared_pools[ledger.lock.path] = self

    @property
    def device(self) -> torch.device:
        """Where the rows are stored, and batches are returned."""
        return self._storage.device

    @property
    def backend(self) -> str:
        """The name of the backend whose kernels run."""
        return self._backend

    @property
    def num_slots(self) -> int:
        """The number of slots, free or taken."""
        return self._num_slots

    @property
    def slot_length(self) -> int:
        """The number of rows in a full slot."""
        return self._storage.slot_length

    @between_graphs
    def acquire(self, k: int, timeout: float | None = None) -> list[int]:
        """Take `k` empty slots, all or none, and return their numbers. It blocks until so many are free.

        Raises:
            TimeoutError: `timeout` seconds have passed. Without a timeout, the process that made the pool gives up
                after 10 s if there are `abandoned` slots, which nobody else may know to release.
            RuntimeError: The pool is closed, or the process that made it has ended.
        """
        k = whole_number("k", k, 0)
        if k > self._num_slots:
            raise ValueError(f"k must be at most num_slots ({self._num_slots}), got {k}")
        if timeout is not None and timeout != math.inf:
            timeout = real_number("timeout", timeout, 0)
        return self._ledger.acquire(k, timeout)

    @between_graphs
    def write(self, slots: Ids, step: Step) -> None:
        """Append row `i` of `step`, whose leaves are [N, ...], to the `i`th of the N `slots`.

        Raises:
            ValueError: A slot is free, full or repeated, or the step does not fit the fields.
            RuntimeError: The pool is closed, or a CUDA graph is being captured.
        """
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
    def lengths(self, slots: Ids) -> list[int]:
        """Return the number of rows in each of `slots`. A free slot has 0."""
        return _as_list(self._ledger.lengths(self._existing(slots)))

    @between_graphs
    def gather(self, trajectories: Iterable[Ids], *, release: bool = True) -> Batch:
        """Join each list of slots into one trajectory.

        Args:
            trajectories: N lists of slots, each in the order of its rows.
            release: Free the slots afterwards.

        Returns:
            A `Batch` with leaves [N, longest, ...] that are padded with zeros, `lengths` [N] and `mask` [N, longest].

        Raises:
            ValueError: A slot is free or repeated, or is partly filled and not the last of its trajectory.
            RuntimeError: A CUDA graph is being captured.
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
    def release(self, slots: Ids) -> None:
        """Free the slots, and drop their rows. A slot that is already free or is repeated raises `ValueError`."""
        slots = self._distinct(slots)
        self._ledger.with_claim(slots, lambda _: self._ledger.release(slots))

    @between_graphs
    def abandoned(self) -> list[int]:
        """Return the taken slots that were last acquired or written by a process that has ended, in ascending order.

        They keep their rows, since that process may have handed them on. Gather what it sent, then release the rest.
        """
        return _as_list(self._ledger.abandoned())

    @between_graphs
    def close(self) -> None:
        """Make `acquire` and `write` raise in every process, blocked calls included. Rows can still be gathered."""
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


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
# A shared pool is found by its lock file, so that receiving it twice gives one object.
_shared_pools: weakref.WeakValueDictionary[str, SlotPool] = weakref.WeakValueDictionary()
_receiving = threading.Lock()


def _send(pool: SlotPool) -> tuple[Any, ...]:
    """For multiprocessing's pickler, with which torch passes tensors as handles to the same memory."""
    *description, ledger = pool.__getstate__()
    if ledger.lock is None:
        raise TypeError("only a SlotPool made with shared=True can be passed to another process")
    return _receive, (ledger.lock.path, ledger.words, tuple(description))


def _receive(path: str, words: Tensor, description: tuple[int, int, Schema, str, Tensor]) -> SlotPool:
    with _receiving:
        pool = _shared_pools.get(path)
        if pool is None:
            pool = SlotPool.__new__(SlotPool)
            pool.__setstate__((*description, Ledger(words, processes.join(path))))
        return pool


def _after_fork() -> None:
    global _receiving
    _receiving = threading.Lock()
    processes.enrol_after_fork()
    for ledger in list(_ledgers):
        ledger.after_fork()


ForkingPickler.register(SlotPool, _send)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
