"""A replay buffer of TensorDicts, in place of TorchRL's TensorDictReplayBuffer and its prioritized twin."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import Self

try:
    from tensordict import TensorDict, TensorDictBase
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.torchrl needs TorchRL. In a checkout of gpureplay, run: pip install ".[torchrl]"'
    ) from error

from .._inputs.arguments import whole_number
from .._options import Field, Frames, Keys, Name, Prioritized
from .._read_options import Image
from .._schema.selection import as_choice
from .._types import Values
from . import _arguments
from ._capacity_form import CapacityForm
from ._data import batch_size_of
from ._storage_form import StorageForm

__all__ = ["ReplayBuffer"]


def _of_the_form(name: str, doc: str) -> Any:
    def read(buffer: Any) -> Any:
        return getattr(vars(buffer)["_form"], name)

    def write(buffer: Any, value: Any) -> None:
        setattr(vars(buffer)["_form"], name, value)

    return property(read, write, doc=doc)


class ReplayBuffer:
    """Stands in for TorchRL's TensorDictReplayBuffer and its prioritized twin. It takes and returns TensorDicts.

    With `storage=`, it behaves as they do with the same arguments, and an index is a position in the storage. With a
    `capacity` instead, it has n-step returns and shared frames, and an index is an id that is never reused.

    Args:
        storage: A LazyTensorStorage, LazyMemmapStorage or TensorStorage, whose size, `ndim` and device are used.
        sampler: With `storage`: a RandomSampler, PrioritizedSampler, SamplerWithoutReplacement, SliceSampler or
            PrioritizedSliceSampler.
        **torchrl_options: With `storage`: TorchRL's other arguments, such as `transform`, `reduction` and `generator`.
        batch_size: The default for `sample`, and the size of the batches that iteration yields.
        alpha: Sample by priority, as TensorDictPrioritizedReplayBuffer does.
        eps: It goes with `alpha`, and is 1e-8 unless given.
        beta: The exponent of the importance weights, which is 0.4 unless given.
        priority_key: The entry that holds priorities.
        device: Where rows are stored. By default it is the storage's device, or with a capacity a GPU if there is one.
        images: An `Image` for each entry that every read is to shift, scale or cast. Name those in "next" too.
        fields, backend, seed, offload: As for `gpureplay.ReplayBuffer`.
        capacity: The number of transitions that it holds, over all envs. The arguments below go only with it.
        num_envs: Take data as [num_envs, time], keeping each env's order. None takes rows in any batch shape.
        n_step: The steps in a return, reported in "steps_to_next_obs". Above 1, it needs `num_envs` and `gamma`.
        gamma: The loss's discount rate.
        keys: Roles left at their defaults take TorchRL's names: "observation", ("next", "reward") and so on.
        replace: False gives each row once an epoch, as SamplerWithoutReplacement does. Iteration ends with the epoch.
        slice_len: Samples are runs of this many steps of one episode. Every such run is equally likely.
        priority, frames: As for `gpureplay.ReplayBuffer`.

    Raises:
        TypeError, ValueError: A setting cannot be honoured, or conflicts with another. The message names it.
    """

    shared = False  # so that multi-process collectors call share(), rather than fill a copy

    batch_size = _of_the_form("batch_size", "The default for `sample`, or None.")
    beta = _of_the_form("beta", "The exponent of the importance weights. Assign to it to anneal it.")
    priority_key = _of_the_form("priority_key", "The entry that holds priorities.")
    images = _of_the_form("images", "The `Image` of each entry that has one, or None.")

    def __init__(
        self,
        capacity: int | None = None,
        *,
        storage: Any = None,
        sampler: Any = None,
        batch_size: int | None = None,
        num_envs: int | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        beta: float | Tensor | None = None,
        priority_key: str | tuple[str, ...] = "td_error",
        device: torch.device | str | int | None = None,
        priority: Prioritized | None = None,
        frames: Frames | None = None,
        fields: Mapping[Name, Field] | Mapping[str, Field] | None = None,
        keys: Keys = Keys(),
        backend: str | None = None,
        seed: int | None = None,
        images: Mapping[Name, Image] | Mapping[str, Image] | None = None,
        offload: Iterable[Name] | None = None,
        replace: bool = True,
        slice_len: int | None = None,
        **torchrl_options: Any,
    ) -> None:
        self._form: CapacityForm | StorageForm
        as_choice(None, images)  # which checks them
        if isinstance(fields, Mapping) and any(getattr(field, "batch_dim", 0) for field in fields.values()):
            raise ValueError("a TensorDict's batch axes come first, so its fields take no batch_dim")
        core: dict[str, Any] = {"device": device, "fields": fields, "backend": backend, "seed": seed}
        core["offload"] = offload
        own: dict[str, Any] = {"num_envs": num_envs, "n_step": n_step, "gamma": gamma, "priority": priority}
        own |= {"frames": frames, "keys": keys, "replace": replace, "slice_len": slice_len}
        asked = _arguments.asked_for(torchrl_options | {"sampler": sampler})
        if storage is None:
            _arguments.require_capacity(capacity, asked)
            self._form = CapacityForm(capacity, alpha, eps, 0.4 if beta is None else beta, core, **own)
        else:
            _arguments.refuse_capacity_options(own | {"capacity": capacity})
            sampler = _arguments.sampler_of(asked.pop("sampler", None), alpha, beta, eps, asked.pop("reduction", None))
            self._form = StorageForm(_arguments.storage_of(storage), sampler, core, **asked)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.priority_key, self.images = priority_key, dict(images.items()) if images else None
        if self.batch_size is not None:
            self._form.check_batch_size(self.batch_size)

    @property
    def write_count(self) -> int:
        """The number of rows written, padding included. With `ndim=2`, a step of all envs counts once."""
        return self._form.write_count

    def __len__(self) -> int:
        """Return the number of stored transitions. With a capacity, it synchronizes."""
        return len(self._form)

    def __repr__(self) -> str:
        return f"gpureplay.torchrl.ReplayBuffer({self._form!r}, batch_size={self.batch_size})"

    # Writing.

    def add(self, data: TensorDictBase) -> Any:
        """Append one step, which has no time axis, as `extend` would. Return its index."""
        return self._form.add(data)

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Append transitions, evicting the oldest if the buffer is full. It does not synchronize.

        Args:
            data: A TensorDict [N, ...], or [E, T] with `ndim=2` or `num_envs=E`.
            update_priority: Unless it is False, priorities are taken from `priority_key` if `data` has it.

        Returns:
            int64 indices. With `storage=` they are [N], or [T * E, 2] pairs of time and env. With a capacity they are
            shaped like `data`, and are also set as its "index" unless it is locked.

        Raises:
            ValueError, TypeError: `data` is no TensorDict of that batch size, or does not fit the stored entries.
        """
        if not batch_size_of(data):
            raise ValueError("extend needs a TensorDict with a batch size, got []; add takes one row")
        return self._form.extend(data, update_priority is not False)

    def __setitem__(self, index: Any, data: TensorDictBase) -> None:
        """Overwrite the entries that `data` has, in the rows that `buffer[index]` gives. It synchronizes.

        With a capacity, frames and the entries that episodes were cut by must be as stored or left out.
        """
        self._form[index] = data

    def update_priority(self, index: Any, priority: Values) -> None:
        """Set the priorities of the transitions at `index`. A uniform buffer ignores the call.

        Args:
            index: As `extend` or `sample` gave it. With a capacity, evicted ids are skipped.
            priority: One number, or some for each index. Those of one index are reduced, by default to the largest.

        Raises:
            IndexError, ValueError: The shapes differ, there is no such position, or positions were given for ids.
        """
        self._form.update_priority(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Call `update_priority` with a sample's "index" and the `priority_key` that a loss has written into it."""
        self._form.update_tensordict_priority(data)

    def empty(self, empty_write_count: bool = True) -> None:
        """Remove every transition, and set `write_count` to 0 unless `empty_write_count` is false."""
        self._form.empty(empty_write_count)

    # Reading.

    def sample(self, batch_size: int | None = None, return_info: bool = False, include_info: bool | None = None) -> Any:
        """Sample transitions or slices. It synchronizes as `gpureplay.ReplayBuffer.sample` does.

        Without replacement it also does at the start of an epoch and after a write, and with slices whose lengths
        can differ at every call.

        Args:
            batch_size: The number B of transitions. By default it is the constructor's.
            return_info: Also return a dict of "index", "priority_weight" and whatever else the sampler adds.
            include_info: Unless it is False, the sample holds those entries too.

        Returns:
            A TensorDict [B]. It is shorter at the end of an epoch, or if some slices are.

        Raises:
            EmptyBufferError: There is nothing to sample.
            ValueError: There is no batch size, or the sample depends on episodes and their boundaries are in doubt.
        """
        form = self._form
        batch_size = form.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass batch_size to sample(), or to the constructor")
        data, info = form.sample(batch_size, include_info is None or include_info)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[TensorDict]:
        """Yield samples without end, or without replacement until the epoch ends."""
        while True:
            with self._form.lock:
                data, is_last = self.sample(), self._form.ran_out
            yield data
            if is_last:
                return

    def __getitem__(self, index: Any) -> Any:
        """Return a copy of the transitions at these positions, or with a capacity with these ids. It synchronizes.

        Raises:
            IndexError: There is no such transition.
        """
        return self._form[index]

    # TorchRL's parts, which a buffer with a capacity lacks.

    @property
    def storage(self) -> Any:
        """The rows as TorchRL's storage shows them: `shape`, `max_size`, `ndim`, `device`, `len` and indexing."""
        return self._storage_form().storage

    @property
    def sampler(self) -> Any:
        """The sampler's settings. Assigning to its `beta`, as TorchRL's schedulers do, takes effect at once."""
        return self._storage_form().sampler_view()

    @property
    def transform(self) -> Any:
        """The `Compose` that is applied to what is read, and whose inverse is applied to what is written."""
        return self._storage_form().transform

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        """Add a transform or a callable after the others, and return the buffer. `invert` swaps its two directions."""
        _arguments.holding(self.transform).append_transform(transform, invert=invert)
        return self

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        """As `append_transform`, at this place among the others."""
        _arguments.holding(self.transform).insert_transform(index, transform, invert=invert)
        return self

    def _storage_form(self) -> StorageForm:
        if not isinstance(self._form, StorageForm):
            raise AttributeError  # `__getattr__` gives the message.
        return self._form

    def share(self, shared: bool = True) -> NoReturn:
        """Raise `NotImplementedError`, since other processes cannot write to this buffer."""
        raise NotImplementedError(_arguments.unsupported("share"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_arguments.unsupported(name))

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the transitions, the priorities and the sampler's state. It synchronizes."""
        return self._form.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state_dict()` of a buffer made with the same arguments. TorchRL's raises `ValueError`."""
        if "buffer" not in state:
            raise ValueError("this is not the state of a gpureplay.torchrl.ReplayBuffer; copy rows in with extend()")
        if ("storage" in state) != isinstance(self._form, StorageForm):
            saved = "storage=" if "storage" in state else "a capacity"
            raise ValueError(f"this is the state of a buffer with {saved}: load it into one, and extend with its rows")
        self._form.load_state_dict(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_form" not in state:  # Up to 0.2.0 the form's attributes were the buffer's own.
            self._form = CapacityForm.taken_from(vars(self))
