"""Makes Triton's interpreter report what would be a fault on a GPU.

The stock interpreter runs programs in order, on host memory, with zeros in masked lanes, so it hides
races and stray accesses. Under `checked()`:

- programs run in a shuffled order;
- every access must be aligned, and inside one of the tensors that the launch was given;
- two accesses to one address conflict unless both are loads, both are atomics, or both store the same
  value. Conflicts are faults between programs, and within a program unless a barrier separates them;
- an atomic that acquires and releases is a program's arrival. What the last program does after its own
  conflicts with nothing that a barrier put before the others';
- a masked load without `other=` yields garbage.
"""

import contextlib
import itertools
import random
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

LOAD, STORE, ATOMIC = range(3)


class KernelFault(AssertionError):
    pass


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


class _Launch:
    """The accesses of one launch. Races are looked for at its end, in one sort."""

    def __init__(self, arguments):
        spans = sorted({(t.data_ptr(), t.data_ptr() + t.nbytes) for t in _tensors(arguments) if t.numel()})
        self.starts = np.array([0] + [start for start, _ in spans], np.uint64)
        self.stops = np.maximum.accumulate(np.array([0] + [stop for _, stop in spans], np.uint64))
        self.program = 0
        self.epoch = 0  # grows at each barrier and each program
        self.addresses, self.values, self.facts = [], [], []
        self.arrivals = {}  # for each program, the epoch in which it arrived

    def access(self, kind, pointers, mask, values=None):
        active = np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)
        addresses = pointers.data[active]
        if not addresses.size:
            return
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = addresses.min(), addresses.max()
        if int(high) + size > self.stops[np.searchsorted(self.starts, low, "right") - 1]:
            raise KernelFault("access out of bounds")
        if np.bitwise_or.reduce(addresses) % size:
            raise KernelFault("misaligned access")
        self.addresses.append(addresses)
        self.facts.append((kind, self.program, self.epoch))
        stored = None if values is None else np.broadcast_to(values.data, active.shape)[active]
        self.values.append(stored if stored is None else stored.view(f"u{stored.itemsize}").astype(np.uint64))

    def arrive(self, is_last):
        self.arrivals[self.program] = self.epoch
        if is_last:
            self.find_races()
            kept = [epoch >= self.arrivals.get(program, 0) for _, program, epoch in self.facts]
            for record in (self.addresses, self.values, self.facts):
                record[:] = itertools.compress(record, kept)

    def find_races(self):
        written = [a for a, (kind, _, _) in zip(self.addresses, self.facts, strict=True) if kind != LOAD]
        if not written:
            return
        addresses = np.concatenate(self.addresses)
        order = np.argsort(addresses, kind="stable")  # an address's accesses stay in the order of time
        repeats = np.flatnonzero(addresses[order[1:]] == addresses[order[:-1]])
        earlier, later = order[repeats], order[repeats + 1]
        kind, program, epoch = np.repeat(self.facts, [len(a) for a in self.addresses], axis=0).T
        pairs = zip(self.addresses, self.values, strict=True)
        value = np.concatenate([np.zeros(len(a), np.uint64) if v is None else v for a, v in pairs])
        conflict = (kind[earlier] != kind[later]) | (value[earlier] != value[later])
        shared = addresses[earlier[program[earlier] != program[later]]]
        if np.isin(addresses[earlier[conflict]], shared).any():
            raise KernelFault("race between programs")
        if (conflict & (epoch[earlier] == epoch[later])).any():
            raise KernelFault("race within a program, for want of a barrier")


@contextlib.contextmanager
def checked(seed=0):
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    shuffler, pending, launch = random.Random(seed), [], None

    def run(original, self, *arguments, **options):
        nonlocal launch
        launch = _Launch([*arguments, *options.values()])
        with np.errstate(all="ignore"):  # a GPU does not warn of overflow, or of what masked lanes compute
            original(self, *arguments, **options)
        try:
            launch.find_races()
        except KernelFault as fault:
            raise KernelFault(f"{self.fn.__name__}: {fault}") from None

    def set_grid_dim(original, self, *grid):
        if not 0 < grid[0] < 2**31 or max(grid[1:]) > 65535:
            raise KernelFault(f"CUDA has no grid of {grid}")
        pending[:] = itertools.product(*map(range, grid))
        shuffler.shuffle(pending)
        original(self, *grid)

    def set_grid_idx(original, self, *_):
        launch.program += 1
        launch.epoch += 1
        original(self, *pending.pop())

    def load(original, self, pointers, mask, other, *rest):
        launch.access(LOAD, pointers, mask)
        result = original(self, pointers, mask, other, *rest)
        if other is None:
            masked = ~np.broadcast_to(mask.data, result.data.shape).astype(bool)
            result.data[masked] = np.nan if result.data.dtype.kind == "f" else 85
        return result

    def store(original, self, pointers, values, mask, *rest):
        launch.access(STORE, pointers, mask, values)
        return original(self, pointers, values, mask, *rest)

    def atomic(original, self, operation, pointers, values, mask, order, *rest):
        launch.access(ATOMIC, pointers, mask)
        if order.name == "ACQUIRE_RELEASE":
            launch.arrive(is_last=not pending)
        return original(self, operation, pointers, values, mask, order, *rest)

    def barrier(original, self):
        launch.epoch += 1

    def wrapped(owner, name, wrapper):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: wrapper(original, *a, **k))

    with (
        wrapped(executor, "__call__", run),
        wrapped(builder, "set_grid_dim", set_grid_dim),
        wrapped(builder, "set_grid_idx", set_grid_idx),
        wrapped(builder, "create_masked_load", load),
        wrapped(builder, "create_masked_store", store),
        wrapped(builder, "create_atomic_rmw", atomic),
        wrapped(builder, "create_barrier", barrier),
    ):
        yield
