"""Chooses slices as TorchRL's SliceSampler and PrioritizedSliceSampler do.

Only the entries that the sampler names end a trajectory, they can be assigned to, and the length of a slice can change
from call to call. So the boundaries are kept apart from the rows, in a small buffer that can be made again from them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.layout import SMALLEST
from gpureplay_kernels.streams import capturing

from .._batch import Batch
from .._errors import EmptyBufferError
from .._inputs.arrays import to_device
from .._options import Keys, Path, Prioritized
from .._replay import ReplayBuffer
from .._schema.unsettled import as_name
from .._sequence import SequenceBuffer
from .._store import store_of
from ._arguments import private_setting
from ._breaks import union
from ._data import entry, key_path
from ._priorities import float_state
from ._storage import Storage

_USUAL_IDS = (("collector", "traj_ids"), ("episode",))
_BLOCK_ROWS = 2**16  # A read keeps scratch memory for each of its rows.


class Slices(NamedTuple):
    ids: Tensor  # int64 [N]: the rows of all slices, one after another
    firsts: Tensor | slice  # These two index the slices' first rows, and their last real ones.
    lasts: Tensor | slice
    real: Tensor | None = None  # bool [N]. It is false for padding, which repeats a slice's last row.
    weights: Tensor | None = None  # float32 [N]


class Rule(NamedTuple):
    """What decides where a slice can start."""

    length: int
    strict: bool
    left: bool | int  # TorchRL's `span`: how far a slice may reach past its trajectory's two ends
    right: bool | int
    paths: tuple[Path, ...]
    are_ids: bool  # Otherwise `paths` are flags.
    revision: int  # the storage's

    @property
    def has_one_length(self) -> bool:
        return self.strict and not self.left and not self.right


def boundary_entries(sampler: Any, storage: Storage) -> tuple[tuple[Path, ...], bool]:
    """The entries that end trajectories, and whether they are ids. It looks for them in TorchRL's order."""
    shapes = {leaf.path: leaf.shape for leaf in store_of(storage.buffer).leaves}
    end_keys = getattr(sampler, "end_keys", None)
    flags = [([key_path(key) for key in end_keys or [sampler.end_key]], False)]
    ids = [([path], True) for path in (_USUAL_IDS if sampler.traj_key is None else [key_path(sampler.traj_key)])]
    choices = ids + flags if private_setting(sampler, "_fetch_traj") else flags + ids if end_keys else flags
    for wanted, are_ids in choices:
        paths = tuple(path for path in wanted if path in shapes)
        for path in paths:
            if math.prod(shapes[path]) != 1:
                raise ValueError(
                    f"{as_name(path)!r} marks trajectories, so it needs one number a row, got {list(shapes[path])}. "
                    "To take slices of data [envs, time], give the storage ndim=2"
                )
        if paths:
            return paths, are_ids
    names = [as_name(path) for wanted, _ in choices for path in wanted]
    raise ValueError(
        f"the data has none of {names}, so its trajectories are unknown: name one of "
        f"{[as_name(path) for path in shapes]} with SliceSampler(traj_key=...) or SliceSampler(end_key=...)"
    )


class Trajectories:
    """The boundaries of a storage's rows. Row `i` of its own buffer is the storage's row `base + i`."""

    def __init__(self, storage: Storage, rule: Rule, seed: int, base: int) -> None:
        self.storage, self.rule, self.base = storage, rule, base
        self.stop = base  # It has the rows before this id. If that is not the storage's next, it must be made again.
        self._known_start = -1  # Until this row is evicted, a slice can start there.
        rows, envs = storage.buffer, storage.envs
        self._priority = store_of(rows).settings.priority
        keys = Keys(episode="mark") if rule.are_ids else Keys(truncated="mark")
        options: dict[str, Any] = {"num_envs": envs, "device": rows.device, "backend": rows.backend}
        options |= {"keys": keys, "seed": seed}
        if self._priority is not None:  # A row's priority here is its mass, or 0 unless a slice can start there.
            buffer: Any = ReplayBuffer(rows.capacity, priority=Prioritized(1, 0), **options)
        elif rule.strict and rule.length > rows.capacity // envs:
            raise self._too_short()
        else:
            buffer = SequenceBuffer(rows.capacity, rule.length if rule.strict else 1, boundary="inside", **options)
        self.buffer = storage.under_the_lock(buffer)
        with torch.inference_mode(False):
            self._offsets = base + envs * self._ids(0, rule.length)

    @classmethod
    def of(cls, storage: Storage, rule: Rule, seed: int) -> "Trajectories":
        """It passes over the entries that mark trajectories."""
        if capturing(storage.device):
            raise RuntimeError("the first sample of slices of a length allocates, so it must come before a capture")
        made = cls(storage, rule, seed, storage.oldest_id)
        block = max(1, _BLOCK_ROWS // storage.envs) * storage.envs
        for start in range(storage.oldest_id, storage.next_id, block):
            ids = made._ids(start, min(start + block, storage.next_id))
            made.follow(storage.buffer.get(ids, fields=rule.paths))
        return made

    def _ids(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.storage.device)

    def _too_short(self) -> EmptyBufferError:
        return EmptyBufferError(  # Programs look for TorchRL's words "sufficient length".
            f"there is nothing to draw: no trajectory has sufficient length for a slice of {self.rule.length} steps"
        )

    # Following the storage.

    def follow(self, steps: Mapping[Any, Any]) -> None:
        """Take the boundaries of the storage's steps from `stop` on."""
        storage, envs, start = self.storage, self.storage.envs, self.stop
        marks = [mark.reshape(-1, envs) for path in self.rule.paths if (mark := entry(steps, path)) is not None]
        self.buffer.extend({"mark": marks[0] if self.rule.are_ids else union([mark != 0 for mark in marks])})
        stop = start + marks[0].numel()
        if self._priority is not None:  # Slices can now start at some earlier rows, and maybe at the oldest.
            oldest = storage.oldest_id
            self.reweigh(self._ids(max(oldest, start - self._steps_needed * envs), stop))
            self.reweigh(self._ids(oldest, oldest + envs))
        self.stop = stop

    @property
    def _steps_needed(self) -> int:
        """From a prioritized slice's first row to its trajectory's end."""
        return 2 if self.rule.right is True else max(self.rule.length - self.rule.right, 1)

    def reweigh(self, ids: Tensor) -> None:
        """Call with the storage's ids of the rows whose priorities have changed."""
        assert self._priority is not None
        masses = (self.storage.buffer.priorities(ids) + self._priority.eps) ** self._priority.alpha
        own = to_device(ids, torch.int64, self.storage.device) - self.base
        first, last, _ = self.buffer.episode_bounds(own)
        can_start = last - own >= (self._steps_needed - 1) * self.storage.envs
        if not self.rule.strict:
            can_start |= own == first
        self.buffer.update_priorities(own, masses.where(can_start, 0))

    # Sampling.

    def sample(self, count: int, padded: bool, beta: Any, random: np.random.Generator) -> Slices:
        drawn = self._drawn(count, beta)
        starts, weights = drawn.ids, None if self._priority is None else self._weights(drawn, beta)
        if self.rule.has_one_length:
            length, ids = self.rule.length, (starts.unsqueeze(1) + self._offsets).view(-1)
            weights = None if weights is None else weights[:, None].expand(count, length).reshape(-1).contiguous()
            return Slices(ids, slice(0, None, length), slice(length - 1, None, length), None, weights)
        return self._laid_out(*self._uneven(starts, random), padded, weights)

    def _drawn(self, count: int, beta: Any) -> Batch:
        """Where slices start. A GPU is asked whether it found any only once the last that it found has been evicted."""
        options = {"by": "episode"} if self._priority is None else {"beta": beta}
        try:
            drawn: Batch = self.buffer.sample(count, fields=[], **options)
        except EmptyBufferError:
            raise self._too_short() from None
        if self._known_start < self.storage.oldest_id and not capturing(self.storage.device):
            if (newest := int(drawn.ids.max())) < 0:
                self.stop = -1  # The buffer has recorded a fault, which goes with it.
                raise self._too_short()
            self._known_start = self.base + newest
        return drawn

    def _weights(self, drawn: Batch, beta: Any) -> Tensor:
        """They are relative to the least priority of all rows, whether or not a slice can start at that one."""
        self.storage.buffer.sample(1, fields=[])  # This finds it.
        ratio = float_state(store_of(self.storage.buffer), SMALLEST) / float_state(store_of(self.buffer), SMALLEST)
        weights: Tensor = drawn.weights * ratio**beta
        return weights

    def _uneven(self, drawn: Tensor, random: np.random.Generator) -> tuple[Any, Any]:
        """Each slice's first id and its length, as arrays. It synchronizes."""
        (length, _, left, right, *_), envs = self.rule, self.storage.envs
        first, last = (ids.cpu().numpy() for ids in self.buffer.episode_bounds(drawn)[:2])
        if self._priority is not None:
            starts = drawn.cpu().numpy()
            return starts, np.minimum((last - starts) // envs + 1, length)
        steps = (last - first) // envs + 1
        lengths = np.minimum(steps, length)
        low = 1 - lengths if left is True else -np.minimum(left, lengths - 1)
        high = steps if right is True else np.maximum(steps - right, 1) if right else steps - lengths + 1
        start = low + (random.random(len(steps)) * (high - low)).astype(np.int64)
        stop, start = np.minimum(start + lengths, steps), np.maximum(start, 0)
        return first + start * envs, stop - start

    def _laid_out(self, starts: Any, lengths: Any, padded: bool, weights: Tensor | None) -> Slices:
        widths = np.full_like(lengths, self.rule.length) if padded else lengths
        firsts, owners = widths.cumsum() - widths, np.arange(len(widths)).repeat(widths)
        step, last_step = np.arange(len(owners)) - firsts[owners], lengths[owners] - 1
        ids = self.base + starts[owners] + np.minimum(step, last_step) * self.storage.envs

        def moved(array: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return to_device(array, dtype, self.storage.device)

        real = moved(step <= last_step, torch.bool) if padded else None
        weights = None if weights is None else weights[moved(owners)]
        return Slices(moved(ids), moved(firsts), moved(firsts + lengths - 1), real, weights)

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        return {"rule": tuple(self.rule), "base": self.base, "stop": self.stop, "buffer": self.buffer.state_dict()}

    @classmethod
    def from_state_dict(cls, storage: Storage, state: Mapping[str, Any]) -> "Trajectories":
        made = cls(storage, Rule(*state["rule"]), 0, state["base"])
        made.buffer.load_state_dict(state["buffer"])
        made.stop = state["stop"]
        return made
