"""What a buffer with a capacity holds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._adapting import set_keys
from .._inputs.ids import shaped_ids
from .._options import Keys, Name, Path
from .._read_options import Image
from .._replay import ReplayBuffer
from .._schema.leaf import Leaf
from .._schema.settings import Settings
from .._sequence import SequenceBuffer
from .._single_rows import SingleRows
from .._store import store_of
from ._data import Groups, is_key
from ._epochs import Epoch
from ._indices import HostIndices
from ._rewards import Rewards
from ._roles import settled_keys, without_doubts

_UNSAVED = ("_store", "_rows", "_reward_path", "_compared", "_rewards", "_writing", "_host_indices", "_has_endings")


class AdapterState:
    """Pickles hold these attributes by name. Those with a value here are missing from older ones."""

    batch_size: int | None
    beta: float | Tensor
    priority_key: str | tuple[str, ...]
    images: Mapping[Name, Image] | Mapping[str, Image] | None = None

    _buffer: ReplayBuffer | SequenceBuffer  # the latter for slices
    _n_step: int
    _gamma: float | None
    _slice_len: int | None = None
    _endings: tuple[Path, ...] = ()  # for slices, the flags that end an episode if the data has them
    _flat_slices: bool = False  # slices without num_envs: all data goes into the buffer's one env
    _epoch: Epoch | None = None  # with replace=False
    _ordered: bool  # whether reads depend on which steps follow each other
    _prioritized: bool
    _groups: Groups
    _stopped_at: list[Tensor | None]  # where the last write left each env, for each link that the adapter compares
    _given_keys: Keys  # These are the user's own.
    _unsettled_keys: Keys  # These have TorchRL's names, but none of the roles that depend on the data.
    _write_count: int
    _was_sampled: bool = False

    def _set_unsaved_state(self) -> None:
        self._store = store_of(self._buffer)
        self._rows = self._buffer if isinstance(self._buffer, ReplayBuffer) else SingleRows(self._store)
        self._reward_path = self._store.settings.role("reward") or ()
        self._compared: set[Path] = set()  # The buffer itself compares these entries.
        self._rewards: Rewards | None = None  # found by the first n-step read
        self._writing = False
        self._has_endings = False  # The first sample of slices checks that they are known.
        self._host_indices = HostIndices(self._store, self._buffer.num_envs or 1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNSAVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_unsaved_state()
        if "_given_keys" not in state:  # Up to 0.2.0 the adapter did all the comparing and summing.
            self._given_keys = self._unsettled_keys = self._store.settings.keys
            set_keys(self._store, without_doubts(self._given_keys))

    def _settle_roles(self, leaves: Sequence[Leaf]) -> None:
        """Call with the leaves that are about to become the buffer's."""
        if self._ordered and leaves:
            set_keys(self._store, settled_keys(self._unsettled_settings(), leaves, self._n_step))

    def _unsettled_settings(self) -> Settings:
        return dataclasses.replace(self._store.settings, keys=self._unsettled_keys)

    @property
    def _num_envs(self) -> int | None:
        return None if self._flat_slices else self._buffer.num_envs

    def _live_ids(self, index: Any) -> tuple[Tensor, tuple[int, ...]]:
        """What `buffer[index]` stands for: int64 [N], and the batch size. It synchronizes."""
        if isinstance(index, slice):
            ids = self._rows.ids()[index]
            return ids, (len(ids),)
        if is_key(index):
            raise TypeError(
                f"an index is ids or a slice, got {index!r}: read an entry with buffer[:][key], and change one with "
                "buffer[:] = TensorDict({key: value}, [len(buffer)])"
            )
        if isinstance(index, tuple):
            raise TypeError(
                "with a capacity, an index is ids or a slice, and has no env axis: pass several ids as a list, or for "
                "buffer[env, time] make the buffer with storage=LazyTensorStorage(capacity, ndim=2)"
            )
        ids, axes = shaped_ids("index", index, self._buffer.device)
        live = self._rows.get(ids, fields=[]).mask
        if not live.all():
            raise IndexError(f"no live row has the index {int(ids[~live][0])}: an index is an id, not a position")
        return ids, () if isinstance(index, int) or getattr(index, "ndim", None) == 0 else axes
