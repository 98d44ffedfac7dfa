"""The calls that carry a buffer's whole state: files, state dicts, pickles and copies."""

import contextlib
import copy
import functools
import os
import stat
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import Self

from .._checkpoint.checks import checked_chunks
from .._checkpoint.description import Description, encode_options, kind_of
from .._checkpoint.file import FileState, write_state
from .._checkpoint.new_roles import WithNewRoles
from .._checkpoint.replace import replacing
from .._checkpoint.ring import RingState, fill
from .._checkpoint.state import Bytes, Chunk, DictState, Part, State
from .._errors import CheckpointError, nested_call, refusing
from .._options import ROLES, Keys, Name
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.settings import Settings
from .core import Core, nearest_place
from .pickling import CANNOT_UNPICKLE, Arrival, Departure
from .progress import progress
from .snapshot import Snapshot, whole_copy

_LOAD_ON_A_BUFFER = (
    "load returns a new buffer with the checkpoint's own options, and leaves the one that it is called on as it was. "
    "Write buffer = {0}.load(path), or to fill a buffer with the same options, "
    "buffer.load_state_dict({0}.load(path).state_dict()). To add the checkpoint's rows to any buffer, call "
    "buffer.extend_episodes(path)"
)

if TYPE_CHECKING:
    _constructor = classmethod
else:

    class _constructor(classmethod):
        """A class method that warns when it is called on a buffer, which it would seem to fill."""

        def __get__(self, buffer, owner=None):
            method = super().__get__(buffer, owner)
            if buffer is None:
                return method

            @functools.wraps(method)
            def warning(*arguments, **options):
                buffer._given_warnings.once("load", _LOAD_ON_A_BUFFER.format(type(buffer).__name__))
                return method(*arguments, **options)

            return warning


class Saving(Core):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to one file, atomically: `path` always holds the old checkpoint or the new one.

        Other threads' calls wait while the rows are copied out, but not for the disk to sync.

        Raises:
            FileExistsError: `path` holds something other than a checkpoint or an empty file.
        """
        with (
            refusing(f"cannot save {os.fspath(path)!r}"),
            replacing(path) as file,
            self._lock,
            self._looking() as outermost,
        ):
            state = self._state(outermost)
            with progress(state, "saving") as chunks:
                write_state(file, state, chunks)

    @_constructor
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str | int | None = None,
        *,
        backend: str | None = None,
        offload: Iterable[Name] | None = None,
        keys: Keys | None = None,
    ) -> Self:
        """The buffer that `save` wrote. It continues exactly as that one would have, on any device.

        `device`, `backend` and `offload` are the constructor's: the file does not say where it was saved from.

        Args:
            keys: These take the place of the saved keys. The rows keep their episode boundaries, and gain those that
                the new roles show. `Keys(next_obs=None)` removes those that only the observations showed.

        Raises:
            CheckpointError: The file is damaged, is not a checkpoint of this class, or is from a newer release.
            ValueError, TypeError: The keys do not fit the saved fields.
        """
        if not isinstance(keys, Keys | None):
            raise TypeError(f"keys must be Keys(...) or None, got {keys!r}")
        buffer = cls.__new__(cls)
        with refusing(f"cannot load {os.fspath(path)!r}"), opened_checkpoint(path) as state:
            if keys is not None and repr(keys) != repr(state.description.settings.keys):
                buffer._require_kind(state.description)
                state = WithNewRoles(verified(state), keys)
            with progress(state, "loading") as chunks:
                buffer._become(state.description, chunks, device, backend, offload)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole state: a string and CPU tensors, which `torch.load(weights_only=True)` takes."""
        with refusing("cannot copy the buffer's state"), self._lock, self._looking() as outermost:
            return whole_copy(self._state(outermost))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on the state of a buffer with the same options and fields, its seed included.

        Storage stays where it is, so captured graphs and batches for `out=` remain valid. A state that 0.2.0 or an
        earlier release saved takes this buffer's keys, as in `load(path, keys=...)`.

        Raises:
            CheckpointError: The state is damaged or does not fit this buffer, which is left unchanged.
        """
        with refusing("cannot load the state"):
            state: State = DictState(state_dict)
            if state.description.is_earlier and self._roles_unlike(state.description):
                state = self._with_own_roles(state, compares=True)
            self._load_state(state)

    def _roles_unlike(self, description: Description) -> set[str]:
        """The arguments of Keys in which a state differs from this buffer."""
        theirs, ours = _comparable_keys(description.settings), _comparable_keys(self._settings)
        return {role for role in ours if theirs[role] != ours[role]}

    def _with_own_roles(self, state: State, compares: bool) -> State:
        try:
            return WithNewRoles(verified(state), self._settings.keys, compares)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"this buffer's keys do not fit it: {error}") from error

    def _load_state(self, state: State) -> None:
        with self._lock, self._alone():
            self._require_fit(state.description)
            for _ in checked_chunks(state):  # to its end, before anything is overwritten
                pass
            self._detach_snapshots()
            with self._restore_guard:
                self._restore(state.description, checked_chunks(state))

    def _snapshot(self) -> Snapshot:
        with self._lock, self._looking() as outermost:
            snapshot = Snapshot(self._state(outermost), self._ring, self._lock)
            self._open_snapshots.add(weakref.ref(snapshot, self._open_snapshots.discard))
        return snapshot

    def __getstate__(self) -> dict[str, Any]:
        snapshot = self._snapshot()
        place = {"device": str(self._device), "backend": self._backend, "offload": self._offloaded_paths}
        return {"state": Departure(self, snapshot), "attributes": dict(vars(self)), **place}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        given = pickled["state"]
        with refusing(CANNOT_UNPICKLE):
            if isinstance(given, Arrival):
                self._take_over(given)
                if (place := (pickled["device"], pickled["backend"])) != given.place:  # a subclass has chosen another
                    moved = self._state(outermost=True)
                    self._become(
                        moved.description, checked_chunks(moved), *nearest_place(*place), self._offloaded_paths
                    )
            else:
                state = given.snapshot if isinstance(given, Departure) else DictState(given)
                place = nearest_place(pickled["device"], pickled["backend"])
                self._become(state.description, checked_chunks(state), *place, pickled.get("offload"))
        vars(self).update(pickled["attributes"])

    def _take_over(self, arrival: Arrival) -> None:
        core, description = arrival.core, arrival.description
        self._require_kind(description)
        Core.__init__(self, description.settings, core.device, core.backend, description.seed, core._offloaded_paths)
        if core._ring is not None and core._schema is not None:
            self._attach_ring(core._schema, core._ring)
        self._unchecked = description.faults
        self._copy_origin.lineage, self._copy_origin.inherited = arrival.lineage, arrival.inherited

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._copy_to(self._device, self._backend)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _copy_to(self, device: torch.device | str | int | None, backend: str | None) -> Self:
        """Ring to ring, with no whole copy on the host. It has none of the attributes that a user has set."""
        twin = type(self).__new__(type(self))
        with refusing("cannot copy the buffer"), self._lock, self._looking() as outermost:
            state = self._state(outermost)
            twin._become(state.description, checked_chunks(state), device, backend, self._offloaded_paths)
        twin._copy_origin.lineage = self._copy_origin.lineage
        return twin

    def _state(self, outermost: bool) -> State:
        """Needs the lock, until the state has been read. Between any two lines of a write, rows are whole."""
        if self._restore_guard.locked():
            raise nested_call("buffer", "It has no state to save until load_state_dict has returned")
        ring = self._waited_ring(outermost)  # which moves the ring's faults to `_unchecked`
        if ring is None or self._schema is None:
            return _Unwritten(Description(self._settings, self._seed))
        return RingState(ring, self._settings, self._schema, self._unchecked)

    def _become(
        self,
        description: Description,
        chunks: Iterable[Chunk],
        device: torch.device | str | int | None,
        backend: str | None,
        offload: Iterable[Name] | None,
    ) -> None:
        """Stands in for `__init__`, whose arguments a subclass may have changed."""
        self._require_kind(description)
        Core.__init__(self, description.settings, device, backend, description.seed, offload)
        self._restore(description, chunks)

    def _restore(self, description: Description, chunks: Iterable[Chunk]) -> None:
        ring, schema = self._ring, self._schema
        if ring is None and description.nest is not None:
            schema = Schema(description.nest, description.leaves, self._device)
            ring = self._allocate(schema)
        if ring is not None and schema is not None:
            self._known_drawable = 0
            ring.enter()
            fill(ring, schema.leaves, description, chunks)
            if self._ring is None:
                self._attach_ring(schema, ring)
        self._seed, self._unchecked = description.seed, description.faults
        self._copy_origin.lineage = ()  # a DataLoader's workers may each be loading this same state

    def _require_kind(self, description: Description) -> None:
        kind = kind_of(description.settings)
        if kind != self._checkpoint_kind:
            raise CheckpointError(f"it holds a {kind}, not a {self._checkpoint_kind}")

    def _require_fit(self, description: Description) -> None:
        self._require_kind(description)
        theirs, ours = _comparable_options(description.settings), _comparable_options(self._settings)
        for name in ours:
            if theirs[name] != ours[name]:
                raise CheckpointError(f"it has {name}={theirs[name]!r}, and this buffer has {ours[name]!r}")
        if self._roles_unlike(description):
            raise CheckpointError(
                f"it has keys={description.settings.keys!r}, and this buffer has {self._settings.keys!r}. To change "
                f"roles, save it from a buffer with its own keys, and call load(path, keys={self._settings.keys!r})"
            )
        if self._schema is None or description.nest is None:
            return
        saved, own = set(description.leaves), set(self._schema.leaves)
        if saved != own:
            only_saved, only_own = (
                sorted(nesting.describe(leaf.path, leaf.dtype, leaf.shape) for leaf in leaves)
                for leaves in (saved - own, own - saved)
            )
            raise CheckpointError(f"its fields differ: it has {only_saved}, where this buffer has {only_own}")


class _Unwritten(State):
    """A buffer before its first write has no parts."""

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        return {}


def _comparable_keys(settings: Settings) -> dict[str, Any]:
    """It does not matter whether a role's default was spelled out."""
    sums = sorted({*settings.sums} - {settings.role("reward")}, key=repr)
    return {role: settings.role(role) for role in ROLES} | {"last": tuple(settings.keys.last), "sums": sums}


def _comparable_options(settings: Settings) -> dict[str, Any]:
    """The order of `fields` does not matter, and keys are compared apart."""
    return encode_options(settings) | {"fields": dict(settings.fields), "keys": None}


def verified(state: State) -> State:
    """The state, which is now known to be sound, and so can be read in any order."""
    with progress(state, "checking") as chunks:  # A checksum covers a whole field, so no row is sure before the last.
        for _ in chunks:
            pass
    return state


@contextlib.contextmanager
def opened_checkpoint(path: "str | bytes | os.PathLike[Any]") -> Iterator[State]:
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise CheckpointError("it is not a file, so not a gpureplay checkpoint")
    with open(path, "rb") as file:
        yield FileState(file)
