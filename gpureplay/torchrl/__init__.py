"""A replay buffer of TensorDicts, in place of TorchRL's TensorDictReplayBuffer and its prioritized twin."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

try:
    import tensordict  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.torchrl needs TorchRL. In a checkout of gpureplay, run: pip install ".[torchrl]"'
    ) from error

from .. import _adapting, _replay
from .._inputs.arguments import real_number, whole_number
from .._options import Field, Frames, Keys, Name, Prioritized, Unset
from .._read_options import Image
from .._schema.selection import as_choice
from .._sequence import SequenceBuffer
from . import _advice, _data, _slices
from ._epochs import Epoch
from ._reading import ReadMethods
from ._writing import WriteMethods

__all__ = ["ReplayBuffer"]


class ReplayBuffer(WriteMethods, ReadMethods):
    """Stands in for TorchRL's TensorDictReplayBuffer and its prioritized twin. It takes and returns TensorDicts.

    Args:
        capacity: The number of transitions that it holds, over all envs.
        batch_size: The default for `sample`, and the size of the batches that iteration yields.
        num_envs: Take data as [num_envs, time], keeping each env's order. None takes rows in any batch shape.
        n_step: The steps in a return, reported in "steps_to_next_obs". Above 1, it needs `num_envs` and `gamma`.
        gamma: The loss's discount rate.
        alpha: Sample by priority as TorchRL does. It is short for `Prioritized(alpha, eps, normalize="buffer")`.
        eps: It goes with `alpha`, and is 1e-8 unless given.
        beta: The exponent of the importance weights. Assign to `buffer.beta` to anneal it.
        priority_key: The entry that holds priorities.
        keys: Roles left at their defaults take TorchRL's names: "observation", ("next", "reward") and so on.
        images: An `Image` for each entry that every read is to shift, scale or cast. Name those in "next" too.
        replace: False gives each row once an epoch, as SamplerWithoutReplacement does. Iteration ends with the epoch.
        slice_len: Samples are runs of this many steps of one episode, one after another, as from SliceSampler.
        device, priority, frames, fields, backend, seed, offload: As for `gpureplay.ReplayBuffer`.

    Raises:
        TypeError: An argument is TorchRL's own, such as `storage`. The message gives the call to write instead.
        ValueError: Options conflict, as `n_step` does with `slice_len`, or `replace=False` with priorities.
    """

    shared = False  # so that multi-process collectors call share(), rather than fill a copy

    def __init__(
        self,
        capacity: int | None = None,
        *,
        batch_size: int | None = None,
        num_envs: int | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        beta: float | Tensor = 0.4,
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
        **unsupported: NoReturn,
    ) -> None:
        if unsupported or capacity is None or hasattr(capacity, "max_size"):
            raise TypeError(_advice.for_torchrls_arguments(ReplayBuffer, locals()))
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.beta, self.priority_key = beta, priority_key
        as_choice(None, images)  # which checks them
        self.images = dict(images.items()) if images else None
        self._n_step = whole_number("n_step", n_step, 1)
        self._gamma = None if gamma is None else real_number("gamma", gamma, 0, 1)
        if self._n_step > 1 and gamma is None:
            raise ValueError(f"n_step={n_step} needs gamma, to sum the rewards")
        self._ordered = self._n_step > 1 or (isinstance(frames, Frames) and not frames.stacked)
        if slice_len is not None:
            self._slice_len = whole_number("slice_len", slice_len, 1)
            if self._n_step > 1:
                raise ValueError("slices hold single steps, so slice_len takes no n_step: use TorchRL's TD estimators")
            if self.batch_size is not None:
                _slices.count(self.batch_size, self._slice_len)
            self._ordered, self._flat_slices = True, num_envs is None
        elif self._ordered and num_envs is None:
            raise ValueError(
                "n_step and Frames(stacked=False) need each env's steps in order, which flat data does not give: "
                "pass num_envs, and extend with [num_envs, time]"
            )
        if alpha is not None and priority is None:
            priority = Prioritized(alpha, 1e-8 if eps is None else eps, normalize="buffer")
        elif alpha is not None or eps is not None:
            raise ValueError("pass either alpha, with eps if you like, or priority=Prioritized(...)")
        if replace not in (True, False):
            raise TypeError(f"replace must be True or False, got {replace!r}")
        if not replace:
            if priority is not None:
                raise ValueError("replace=False gives every row once an epoch, so it takes no alpha or priority")
            self._epoch = Epoch()
        self._given_keys = keys
        if isinstance(keys, Keys) and self._slice_len is not None:
            keys, self._endings = _slices.roles(_data.with_torchrl_names(keys, frames is not None, False))
        elif isinstance(keys, Keys):
            keys = _data.with_torchrl_names(keys, frames is not None, frames is not None or self._ordered)
        options: dict[str, Any] = {"device": device, "priority": priority, "frames": frames, "fields": fields}
        options |= {"keys": keys, "backend": backend, "seed": seed, "offload": offload}
        if self._slice_len is None:
            self._buffer = _replay.ReplayBuffer(capacity, num_envs=num_envs, **options)
        else:
            envs = 1 if num_envs is None else num_envs
            self._buffer = SequenceBuffer(capacity, self._slice_len, boundary="inside", num_envs=envs, **options)
        if any(field.batch_dim for field in (fields or {}).values()):
            raise ValueError("a TensorDict's batch axes come first, so its fields take no batch_dim")
        if keys.discount not in (None, Unset.UNSET):
            raise ValueError(
                "TorchRL's losses discount by gamma alone, so Keys.discount is not supported: where a discount is 0, "
                "set ('next', 'terminated') and ('next', 'done') instead"
            )
        self._prioritized, self._unsettled_keys = priority is not None, keys
        self._groups = {}
        self._stopped_at = []
        self._write_count = 0
        self._set_unsaved_state()

    @property
    def write_count(self) -> int:
        """The number of rows given to `add` and `extend`, padding included."""
        return self._write_count

    def __len__(self) -> int:
        """Return the number of stored transitions. It synchronizes."""
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"gpureplay.torchrl.ReplayBuffer({self._buffer!r}, batch_size={self.batch_size})"

    def empty(self, empty_write_count: bool = True) -> None:
        """Remove every transition, and set `write_count` to 0 unless `empty_write_count` is false."""
        with self._store.lock:
            self._buffer.clear()
            self._epoch = self._epoch and Epoch()
            if empty_write_count:
                self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the transitions, the priorities and the sampler's state. It synchronizes."""
        with self._store.lock:
            return {
                "buffer": self._buffer.state_dict(),
                "groups": dict(self._groups),
                "stopped_at": list(self._stopped_at),
                "write_count": self._write_count,
                "beta": self.beta,
            } | ({} if self._epoch is None else {"epoch": dict(vars(self._epoch))})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the `state_dict()` of a buffer made with the same arguments. TorchRL's raises `ValueError`."""
        if "buffer" not in state:
            raise ValueError("this is not the state of a gpureplay.torchrl.ReplayBuffer; copy rows in with extend()")
        with self._store.lock:
            self._host_indices.forget()
            _adapting.load_state_dict(self._store, state["buffer"], self._settle_roles)
            self._groups, self._stopped_at = dict(state["groups"]), list(state["stopped_at"])
            self._write_count, self.beta = state["write_count"], state["beta"]
            self._epoch = self._epoch and Epoch(**state.get("epoch", {}))

    def share(self, shared: bool = True) -> NoReturn:
        """Raise `NotImplementedError`, since other processes cannot write to this buffer."""
        raise NotImplementedError(_advice.unsupported("share"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_advice.unsupported(name))
