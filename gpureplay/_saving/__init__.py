"""Carries a store's whole state to and from files, state dicts and other stores."""

import contextlib
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from .._checkpoint.checks import checked_chunks
from .._checkpoint.description import Description, encode_options, kind_of
from .._checkpoint.file import FileState, write_state
from .._checkpoint.new_roles import WithNewRoles
from .._checkpoint.ring import RingState, fill
from .._checkpoint.state import Bytes, Part, State, StateChunk
from .._errors import CheckpointError, nested_call
from .._options import ROLES, Keys, Name
from .._progress import progress
from .._schema import nesting
from .._schema.schema import Schema
from .._schema.settings import Settings
from .._store import Store, inspecting, locked
from .._store.faults import HARMLESS, warn_of_faults
from .._store.snapshot import Snapshot, whole_copy
from .._types import Device


class _Unwritten(State):
    """A buffer has no parts before its first write."""

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        return {}


def _state_of(store: Store, warns: bool = True) -> State:
    """It can be read only while the lock is held. Between any two lines of a write, rows are whole.

    Raising a fault would lose the copy, so it stays due, here and in the copy.
    """
    if store.restoring.locked():
        raise nested_call("buffer", "It has no state to save until load_state_dict has returned")
    store.report_faults()  # This moves the ring's faults to `unchecked_faults`.
    if warns:
        warn_of_faults(store.unchecked_faults & ~HARMLESS, store.leaves)
    if store.ring is None or store.schema is None:
        return _Unwritten(Description(store.settings, store.seed))
    return RingState(store.ring, store.settings, store.schema, store.unchecked_faults)


@inspecting
def write_file(store: Store, file: BinaryIO) -> None:
    state = _state_of(store, warns=False)  # `save` raises them once the file is in place.
    with progress(state, "saving") as chunks:
        write_state(file, state, chunks)


@inspecting
def state_dict(store: Store) -> dict[str, Any]:
    return whole_copy(_state_of(store))


@inspecting
def snapshot(store: Store) -> Snapshot:
    result = Snapshot(_state_of(store), store.ring, store.lock)
    store.snapshots.add(weakref.ref(result, store.snapshots.discard))
    return result


@inspecting
def copied(store: Store, device: Device, backend: str | None) -> Store:
    """Rows go from ring to ring, with no whole copy on the host."""
    state = _state_of(store)
    twin = restored(state.description, checked_chunks(state), device, backend, store.offload)
    twin.fork.lineage, twin.fork.inherited_from = store.fork.lineage, store.fork.inherited_from
    return twin


def restored(
    description: Description,
    chunks: Iterable[StateChunk],
    device: Device,
    backend: str | None,
    offload: Iterable[Name] | None,
) -> Store:
    """A new store with this state."""
    store = Store(description.settings, device, backend, description.seed, offload)
    _restore(store, description, chunks)
    return store


def read_file(path: "str | os.PathLike[str]", kind: str, keys: Keys | None, *place: Any) -> Store:
    """`place` is the device, the backend and the offloaded fields."""
    with opened_checkpoint(path) as state:
        require_kind(state.description, kind)
        if keys is not None and repr(keys) != repr(state.description.settings.keys):
            state = WithNewRoles(verified(state), keys)
        with progress(state, "loading") as chunks:
            return restored(state.description, chunks, *place)


@locked()
def load_state(store: Store, state: State) -> None:
    """In place, so that captured graphs stay valid. A state that does not fit changes nothing."""
    store.fork.require_original()
    _require_fit(store, state.description)
    for _ in checked_chunks(state):  # All of it is checked before anything is overwritten.
        pass
    store.detach_snapshots()
    store.writes += 1
    with store.restoring:
        _restore(store, state.description, checked_chunks(state))


def _restore(store: Store, description: Description, chunks: Iterable[StateChunk]) -> None:
    ring, schema = store.ring, store.schema
    if ring is None and description.nest is not None:
        schema = Schema(description.nest, description.leaves, store.device)
        ring = store.allocate(schema)
    if ring is not None and schema is not None:
        store.forget_rows()
        fill(ring, schema.leaves, description, chunks)
        if store.ring is None:
            store.attach(schema, ring)
    store.seed, store.unchecked_faults = description.seed, description.faults
    store.fork.lineage = ()  # A DataLoader's workers may each be loading this same state.


def differing_roles(store: Store, description: Description) -> set[str]:
    """The arguments of Keys in which a state differs from the store."""
    theirs, ours = _comparable_keys(description.settings), _comparable_keys(store.settings)
    return {role for role in ours if theirs[role] != ours[role]}


def with_roles_of(store: Store, state: State, compares: bool) -> State:
    """`compares` is as for `WithNewRoles`."""
    try:
        return WithNewRoles(verified(state), store.settings.keys, compares)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"this buffer's keys do not fit it: {error}") from error


def require_kind(description: Description, kind: str) -> None:
    if (saved := kind_of(description.settings)) != kind:
        raise CheckpointError(f"it holds a {saved}, not a {kind}")


def _require_fit(store: Store, description: Description) -> None:
    require_kind(description, kind_of(store.settings))
    theirs, ours = _comparable_options(description.settings), _comparable_options(store.settings)
    if theirs["frames"] and ours["frames"] and ours["frames"]["spare"] is None:  # Such frames fit any spare.
        theirs["frames"]["spare"] = None
    for name in ours:
        if theirs[name] != ours[name]:
            raise CheckpointError(f"it has {name}={theirs[name]!r}, and this buffer has {ours[name]!r}")
    if differing_roles(store, description):
        raise CheckpointError(
            f"it has keys={description.settings.keys!r}, and this buffer has {store.settings.keys!r}. To change "
            f"roles, save it from a buffer with its own keys, and call load(path, keys={store.settings.keys!r})"
        )
    saved, own = set(description.leaves), set(store.leaves)
    if saved and own and saved != own:
        only_saved, only_own = (
            sorted(nesting.describe(leaf.path, leaf.dtype, leaf.shape) for leaf in leaves)
            for leaves in (saved - own, own - saved)
        )
        raise CheckpointError(f"its fields differ: it has {only_saved}, where this buffer has {only_own}")


def _comparable_keys(settings: Settings) -> dict[str, Any]:
    """It does not matter whether a role's default was spelled out."""
    roles = {role: settings.role(role) for role in ROLES}
    return roles | {"last": tuple(settings.keys.last), "sums": settings.further_sums}


def _comparable_options(settings: Settings) -> dict[str, Any]:
    """The order of `fields` does not matter, and keys are compared apart."""
    return encode_options(settings) | {"fields": dict(settings.fields), "keys": None, "horizon": settings.horizon}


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
