"""Pickles a buffer a piece at a time, so that neither side holds a second copy of its rows.

A pickler and an unpickler both keep every object until they are done. So rows travel in bytearrays, each of which
is emptied once it has passed. Pickles name `PickleReader` and `receive`, which must keep their arguments.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import numpy as np

from gpureplay_kernels.backends import choose

from .._checkpoint.checks import Checker, checked_chunks, spans
from .._checkpoint.description import decode, encode
from .._checkpoint.ring import Filler
from .._checkpoint.state import DictState, StateChunk, parts_of
from .._errors import CheckpointError, refusing
from .._options import Path
from .._schema.schema import Schema
from .._store import Store
from .._store.forks import Process, is_ancestor
from .._store.snapshot import whole_copy
from . import copied, load_state, require_kind, restored, snapshot

PIECE_BYTES = 1 << 20
CANNOT_UNPICKLE = "cannot unpickle the buffer"


def _nearest_place(device: str, backend: str) -> tuple[str | None, str | None]:
    """Where a pickle was made, or as near as this machine has."""
    for place in ((device, backend), (device, None)):
        with contextlib.suppress(RuntimeError, ValueError):
            choose(*place)
            return place
    return None, None


def pickled_state(store: Store) -> dict[str, Any]:
    return {
        "state": PickleWriter(store),
        "device": str(store.device),
        "backend": store.backend,
        "offload": store.offload,
    }


def unpickled_store(pickled: dict[str, Any], kind: str) -> Store:
    """From what `pickled_state` gave, be it after pickling or, as `copy.copy` passes it, unchanged."""
    given, place = pickled["state"], (pickled["device"], pickled["backend"])
    with refusing(CANNOT_UNPICKLE):
        if isinstance(given, PickleReader):
            require_kind(given.description, kind)
            # A subclass may have chosen another place.
            return given.store if place == given.place else copied(given.store, *_nearest_place(*place))
        state = given.snapshot if isinstance(given, PickleWriter) else DictState(given)
        require_kind(state.description, kind)
        return restored(state.description, checked_chunks(state), *_nearest_place(*place), pickled.get("offload"))


def take_over(store: Store, unpickled: Store) -> None:
    """For `__setstate__` of a buffer that has a store already, which a `Feed`, `Sharded` or `Mix` may hold too."""
    with refusing("__setstate__ loads a buffer that exists in place, as load_state_dict does, and cannot"):
        load_state(store, snapshot(unpickled))
    store.fork.lineage, store.fork.inherited_from = unpickled.fork.lineage, unpickled.fork.inherited_from


class PickleWriter:
    """A store's state at one moment. Pickled, it becomes a `PickleReader`, or under an old protocol a state dict."""

    def __init__(self, store: Store) -> None:
        self.snapshot, self._fork = snapshot(store), store.fork
        self._place = (str(store.device), store.backend, store.offload)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) < 3:  # these lack bytes. torch.save uses one, and stores tensors beside the pickle.
            return OrderedDict, (), None, None, iter(whole_copy(self.snapshot).items())
        # The arguments of a new process may be wrapped for another pickler, as those of an AsyncVectorEnv are.
        return self._in_pieces((), None) if get_spawning_popen() is None else self.sent()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PickleWriter":
        return self  # it never changes

    def sent(self) -> tuple[Any, ...]:
        """For multiprocessing's pickler. The first copy takes over the buffer's draws, and the others get their own."""
        number, self._fork.sent = self._fork.sent, self._fork.sent + 1
        return self._in_pieces((-number,) if number else (), self._fork.origin())

    def _in_pieces(self, lineage: tuple[int, ...], origin: Process | None) -> tuple[Any, ...]:
        snapshot, calls = self.snapshot, self._calls()
        pieces = [_Piece(calls) for _ in spans(snapshot.parts, PIECE_BYTES)]
        return PickleReader, (encode(snapshot.description), *self._place, lineage, origin), (pieces,)

    def _calls(self) -> Iterator[tuple[Any, ...]]:
        """A pickler asks for a piece's call when it has written out the one before."""
        for chunk in checked_chunks(self.snapshot, PIECE_BYTES):
            data = bytearray().join(chunk.data[name].reshape(-1).data for name in chunk.part.entries)
            yield receive, (self, chunk.part.name, chunk.start, chunk.stop, data)
            data.clear()


class _Piece:
    """The next chunk, which is read only when the pickler gets to it."""

    def __init__(self, calls: Iterator[tuple[Any, ...]]) -> None:
        self._calls = calls

    def __reduce__(self) -> tuple[Any, ...]:
        return next(self._calls)


class PickleReader:
    """A store that fills as its pieces are unpickled, for `__setstate__` to take. All of them are checked."""

    def __init__(
        self,
        description: str,
        device: str,
        backend: str,
        offload: tuple[Path, ...],
        lineage: tuple[int, ...],
        origin: Process | None,
    ) -> None:
        with refusing(CANNOT_UNPICKLE):
            self.description = saved = decode(description)
        self.place = (device, backend)
        self.store = store = Store(saved.settings, *_nearest_place(device, backend), saved.seed, offload)
        store.fork.lineage, store.unchecked_faults = lineage, saved.faults
        if isinstance(origin, tuple) and is_ancestor(origin):  # Pickles of 0.2.0 have a bool here.
            store.fork.inherited_from = origin
        self._due = [part for part in parts_of(saved) if part.length]
        self._start = 0  # of the next piece, in the first part that is due
        self._checker: Checker | None = None
        self._filler: Filler | None = None
        if saved.nest is not None:
            schema = Schema(saved.nest, saved.leaves, store.device)
            store.attach(schema, ring := store.allocate(schema))
            self._filler = Filler(ring, schema.leaves, saved)

    def take(self, name: str, start: int, stop: int, data: bytearray) -> None:
        part = self._due[0] if self._due else None
        if part is None or (name, start) != (part.name, self._start) or not start < stop <= part.length:
            raise CheckpointError("it is damaged: its pieces are out of order")
        sizes = [(stop - start) * entry.item_bytes for entry in part.entries.values()]
        if len(data) != sum(sizes) or (name == "envs" and stop < part.length):
            raise CheckpointError("it is damaged: a piece has the wrong size")
        # Copies, since a bytearray with views cannot be emptied, and since they are then aligned.
        blocks = np.split(np.frombuffer(data, np.uint8), np.cumsum(sizes[:-1]))
        items = [block.reshape(stop - start, len(block) // (stop - start)).copy() for block in blocks]
        chunk = StateChunk(part, start, stop, dict(zip(part.entries, items, strict=True)))
        if self._checker is None:
            self._checker = Checker(self.description, chunk)
        elif name == "rows":
            self._checker.check_rows(chunk)
        assert self._filler is not None
        self._filler.put(chunk)
        self._due, self._start = (self._due[1:], 0) if stop == part.length else (self._due, stop)

    def __setstate__(self, pieces: object) -> None:
        """The unpickler calls it after the last piece."""
        if self._due:
            raise CheckpointError(f"{CANNOT_UNPICKLE}: it is damaged: some of its pieces are missing")
        if self._filler is not None:
            self._filler.finish()
            self._filler = None


def receive(reader: PickleReader, part: str, start: int, stop: int, data: bytearray) -> None:
    with refusing(CANNOT_UNPICKLE):
        reader.take(part, start, stop, data)
    data.clear()


ForkingPickler.register(PickleWriter, PickleWriter.sent)
