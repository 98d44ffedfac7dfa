"""A replay buffer of TensorDicts, in place of TorchRL's TensorDictReplayBuffer and its prioritized twin."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

try:
    from tensordict import TensorDict, TensorDictBase
except ModuleNotFoundError as error:
    raise ImportError(
        'gpureplay.torchrl needs TorchRL. In a checkout of gpureplay, run: pip install ".[torchrl]"'
    ) from error

from .. import _replay
from .._batch import Batch
from .._buffer.adapting import AdapterHandle
from .._inputs.arguments import id_vector, real_number, whole_number
from .._options import Field, Frames, Keys, Name, Path, Prioritized
from .._read_options import Image
from .._schema.selection import as_choice
from . import _advice, _breaks, _data, _rewards

__all__ = ["ReplayBuffer"]

_UNSAVED = ("_handle", "_watch", "_other_rewards", "_writing")


class ReplayBuffer:
    """TensorDicts in and out. Samples carry "index", and "priority_weight" if drawn by priority.

    Args:
        capacity: Rows in all.
        batch_size: The default for `sample`, and the size of the batches that iteration yields.
        num_envs: Take data as [num_envs, time], keeping each env's order. None takes rows in any batch shape.
        n_step: Steps in a return, reported in "steps_to_next_obs". Above 1, it needs `num_envs` and `gamma`.
        gamma: The loss's discount rate.
        alpha: Draw by priority as TorchRL does: short for `Prioritized(alpha, eps, normalize="buffer")`.
        eps: Goes with `alpha`, and is 1e-8 unless given.
        beta: The exponent of the importance weights. Assign to `buffer.beta` to anneal it.
        priority_key: The entry that holds priorities.
        keys: Roles left at their defaults take TorchRL's names: "observation", ("next", "reward") and so on.
        images: An `Image` for each entry that every read is to shift, scale or cast. Name those in "next" too.

    The other arguments are those of `gpureplay.ReplayBuffer`.
    """

    shared = False  # so that multi-process collectors call share(), rather than fill a copy
    images: Mapping[Name, Image] | Mapping[str, Image] | None = None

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
        if self._ordered and num_envs is None:
            raise ValueError(
                "n_step and Frames(stacked=False) need each env's steps in order, which flat data does not give: "
                "pass num_envs, and extend with [num_envs, time]"
            )
        if alpha is not None and priority is None:
            priority = Prioritized(alpha, 1e-8 if eps is None else eps, normalize="buffer")
        elif alpha is not None or eps is not None:
            raise ValueError("pass either alpha, with eps if you like, or priority=Prioritized(...)")
        if isinstance(keys, Keys):
            keys = _data.with_torchrl_names(keys, frames is not None, frames is not None or self._ordered)
        self._buffer = _replay.ReplayBuffer(
            whole_number("capacity", capacity, 1),
            num_envs=num_envs,
            device=device,
            priority=priority,
            frames=frames,
            fields=fields,
            keys=keys,
            backend=backend,
            seed=seed,
            offload=offload,
        )
        if any(field.batch_dim for field in (fields or {}).values()):
            raise ValueError("a TensorDict's batch axes come first, so its fields take no batch_dim")
        if keys.discount is not None:
            raise ValueError("TorchRL's losses discount by gamma alone, so Keys.discount is not supported")
        self._prioritized = priority is not None
        self._groups: _data.Groups = {}
        self._stopped_at: list[Tensor] = []  # where the last write left each env
        self._write_count = 0
        self._set_unsaved_state()

    def _set_unsaved_state(self) -> None:
        self._handle = AdapterHandle(self._buffer)
        self._watch = _breaks.JumpWatch()
        self._other_rewards: list[Path] | None = None  # found by the first n-step read
        self._writing = False

    @property
    def write_count(self) -> int:
        """Rows given to `add` and `extend`, padding included."""
        return self._write_count

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"gpureplay.torchrl.ReplayBuffer({self._buffer!r}, batch_size={self.batch_size})"

    def add(self, data: TensorDictBase) -> Tensor:
        """Append one row, or with `num_envs` one for each env. Returns the index, and sets it in `data`."""
        envs = self._buffer.num_envs
        expected = () if envs is None else (envs,)
        if _batch_size(data) != expected:
            raise ValueError(
                f"add takes one step, of batch size {list(expected)} for num_envs={envs}, "
                f"got {list(data.batch_size)}; extend takes many"
            )
        return self._write(data, True)

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Append rows. Returns their indices, shaped like `data`, and sets them in it.

        Rows take their priorities from `priority_key`, if it is there and `update_priority` is not False.
        """
        size, envs = _batch_size(data), self._buffer.num_envs
        if not size:
            raise ValueError("extend needs a TensorDict with a batch size, got []; add takes one row")
        if envs is not None and (len(size) < 2 or math.prod(size[:-1]) != envs):
            raise ValueError(
                f"a buffer with num_envs={envs} takes [{envs}, time], got batch size {list(size)}: match num_envs to "
                "the collector's and do not flatten its data; for one unbatched env, pass data.unsqueeze(0)"
            )
        return self._write(data, update_priority is not False, has_time=True)

    def _write(self, data: TensorDictBase, with_priorities: bool, has_time: bool = False) -> Tensor:
        size, envs = data.batch_size, self._buffer.num_envs
        if self._n_step > 1 and "steps_to_next_obs" in data:
            raise ValueError("the data has n-step returns already: drop the MultiStep postproc, or n_step")
        count, time = size.numel(), size[-1] if has_time else 1

        def time_first(tensor: Tensor) -> Tensor:
            row = tensor.shape[len(size) :]
            return tensor.reshape(count, *row) if envs is None else tensor.reshape(envs, time, *row).transpose(0, 1)

        groups: _data.Groups = {}
        stored = data.exclude("index", "priority_weight", *[self.priority_key] * self._prioritized)
        steps = _data.to_step(stored, groups)
        if envs is not None or len(size) != 1:
            steps = _data.map_tensors(steps, time_first)
        mask = _data.padding_mask(data)
        priorities = data.get(self.priority_key, None) if self._prioritized and with_priorities else None
        mask = None if mask is None else time_first(mask)
        priorities = None if priorities is None else time_first(_largest(priorities, size))
        with self._handle.lock:  # makes a write and its breaks one step
            if self._ordered and count:
                ids = self._extend_in_order(steps, mask, priorities)
            else:
                ids = self._buffer.extend(steps, mask=mask, priorities=priorities, return_ids=True)
            self._groups = groups
            self._write_count += count
        index = (ids if envs is None else ids.T).reshape(size)
        if not data.is_locked:
            data.set("index", index)
        return index

    def _extend_in_order(self, steps: _data.Step, mask: Tensor | None, priorities: Tensor | None) -> Tensor:
        """Steps [T, E] continue the steps before them, in this write or the last, unless the data shows a reset."""
        if self._writing:
            raise RuntimeError("a signal handler cannot write to a buffer while the program is writing to it")
        try:
            self._writing = True
            links, stopped_at = _breaks.links_of(steps), self._stopped_at
            if any(link.start.shape[1:] != stop.shape for link, stop in zip(links, stopped_at, strict=False)):
                self._buffer.extend(steps, mask=False)  # adds nothing, but refuses wrong shapes before any break
                stopped_at = []
            jumps, declared = _breaks.jumps_of(links, stopped_at), _breaks.declared_breaks(steps, mask)
            if self._watch.active:
                self._watch.see(self._handle, steps, jumps, declared)
            if evidence := [*jumps.values(), *declared]:
                ids = _breaks.extend_apart(self._buffer, steps, _breaks.union(evidence), mask, priorities)
            else:
                ids = self._buffer.extend(steps, priorities=priorities, return_ids=True)
            # Padded data is a row for each trajectory, not each env, so the next write does not continue it.
            self._stopped_at = [link.stop[-1].detach().clone() for link in links] if mask is None else []
        finally:
            self._writing = False
        return ids

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A TensorDict [batch_size]. With `return_info`, also a dict of its index and weights."""
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ValueError("pass batch_size to sample(), or to the constructor")
        with self._handle.lock:  # rewards may be read in a second call
            batch = self._buffer.sample(
                batch_size, images=self.images, n_step=self._n_step, gamma=self._horizon(), beta=self.beta
            )
            info = {"index": batch.ids, "priority_weight": batch.weights} if self._prioritized else {"index": batch.ids}
            data = self._as_tensordict(batch, info)
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[TensorDict]:
        """Samples without end."""
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """The rows with these values of "index", or a slice of the live rows in the order of "index". Waits."""
        ids = self._buffer.ids()[index] if isinstance(index, slice) else id_vector("index", index, self._buffer.device)
        with self._handle.lock:
            batch = self._buffer.get(ids, images=self.images, n_step=self._n_step, gamma=self._horizon())
            data = self._as_tensordict(batch, {"index": batch.ids})
        if not batch.mask.all():
            raise IndexError(f"no live row has the index {int(ids[~batch.mask][0])}: an index is an id, not a position")
        return data[0] if isinstance(index, int) or getattr(index, "ndim", None) == 0 else data

    def _horizon(self) -> float | None:
        return self._gamma if self._n_step > 1 else None

    def _as_tensordict(self, batch: Batch, info: dict[str, Tensor]) -> TensorDict:
        entries = {**batch._fields, **info}
        if self._n_step == 1 or self._gamma is None:
            return _data.to_tensordict(entries, batch.ids.shape, self._buffer.device, self._groups)
        reward = _data.entry(entries, self._handle.role("reward") or ())
        entries[_rewards.STEPS] = _rewards.steps_like(reward, batch.steps)
        data = _data.to_tensordict(entries, batch.ids.shape, self._buffer.device, self._groups)
        if self._other_rewards is None and batch:
            self._other_rewards = _rewards.other_rewards(self._handle, batch)
        if self._other_rewards:
            _rewards.sum_rewards(data, self._buffer, batch, self._other_rewards, self._n_step, self._gamma)
        return data

    def update_priority(self, index: Any, priority: Any) -> None:
        """Rows that were replaced since are skipped. Does nothing in a buffer without priorities."""
        if self._prioritized:
            index, priority = torch.as_tensor(index), torch.as_tensor(priority)
            largest = _largest(priority, index.shape) if priority.numel() != 1 else priority.reshape(())
            self._buffer.update_priorities(index.reshape(-1), largest.expand(index.shape).reshape(-1))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Apply the priorities that a loss wrote into a sample."""
        if self._prioritized:
            self.update_priority(data["index"], data[self.priority_key])

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row."""
        with self._handle.lock:
            self._buffer.clear()
            if empty_write_count:
                self._write_count = 0

    def state_dict(self) -> dict[str, Any]:
        with self._handle.lock:
            return {
                "buffer": self._buffer.state_dict(),
                "groups": dict(self._groups),
                "stopped_at": list(self._stopped_at),
                "write_count": self._write_count,
                "beta": self.beta,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()` of a buffer made with the same arguments."""
        if "buffer" not in state:
            raise ValueError("this is not the state of a gpureplay.torchrl.ReplayBuffer; copy rows in with extend()")
        with self._handle.lock:
            self._buffer.load_state_dict(state["buffer"])
            self._groups, self._stopped_at = dict(state["groups"]), list(state["stopped_at"])
            self._write_count, self.beta = state["write_count"], state["beta"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _UNSAVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_unsaved_state()

    def share(self, shared: bool = True) -> NoReturn:
        raise NotImplementedError(_advice.unsupported("share"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_advice.unsupported(name))


def _batch_size(data: Any) -> torch.Size:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"data must be a TensorDict, got {type(data).__name__}; gpureplay.ReplayBuffer takes dicts")
    size: torch.Size = data.batch_size
    return size


def _largest(priorities: Tensor, size: torch.Size) -> Tensor:
    """One priority a row, from [*size, ...]."""
    if priorities.shape[: len(size)] != size:
        raise ValueError(f"priorities must have shape {tuple(size)}, one for each row, got {tuple(priorities.shape)}")
    if priorities.numel() == size.numel():
        return priorities.reshape(size)
    return priorities.detach().reshape(*size, -1).abs().amax(-1)
