"""The buffer of transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from gpureplay_kernels.contract import Scalar
from gpureplay_kernels.layout import AMONG, DRAW

from . import _reads
from ._base import Buffer
from ._batch import Batch
from ._hindsight import sample_in_hindsight
from ._inputs.arguments import scalar, whole_number
from ._options import Field, Frames, Keys, Name, Prioritized
from ._read_options import Hindsight
from ._reads import batch_axes, described
from ._schema.selection import as_choice
from ._schema.settings import check_settings
from ._schema.unsettled import require_known_boundaries
from ._store import Store
from ._tracing import route
from ._types import BatchSize, Device, Ids, Images, Names, TimeOffsets


class ReplayBuffer(Buffer):
    """A ring of transitions for each env, sampled uniformly or by priority.

    The first write fixes the fields and allocates storage. Row `t` of env `e` has the id `t * num_envs + e`, which is
    never reused. Each call is atomic among threads. One that is said to synchronize makes the host wait for the GPU.

    Args:
        capacity: The number of rows in all. Each env keeps its newest `capacity // num_envs`.
        num_envs: The size of the env axis of every write, or None for one stream without that axis.
        device: Where the rows are stored. By default it is the current GPU if there is one, and otherwise the CPU.
        priority: Sample by priority rather than uniformly.
        frames: Store each frame of obs and next_obs once.
        fields: A `Field` for each name, or tuple path, that is to be stored in a special way.
        keys: The names of the fields that have a role.
        backend: Whose kernels run. By default it is the best one for the device.
        seed: Seeds the sampler. By default it is taken from torch's global generator.
        offload: The fields to keep in page-locked host memory, so that the buffer can be larger than the GPU.
        horizon: Sample only the rows that have `horizon - 1` more after them in their episode. `ids` and `epochs` cover
            the same rows, and like samples then depend on episodes. `get`, `len` and updates go by all live rows.
        short: The other rows that are sampled: the last rows of every episode that has "ended", those of an episode
            that has "terminated", or "never" any.

    Raises:
        ValueError, TypeError: An argument is bad.
        RuntimeError: The device or the backend is not available.

    >>> buffer = ReplayBuffer(1000)
    >>> buffer.add({"obs": [0.0, 1.0], "reward": 1, "next_obs": [1.0, 2.0], "terminated": False})
    >>> buffer.sample(4, gamma=0.5).discounts.tolist()
    [0.5, 0.5, 0.5, 0.5]
    """

    _kind = "ReplayBuffer"

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int | None = None,
        device: Device = None,
        priority: Prioritized | None = None,
        frames: Frames | None = None,
        fields: Mapping[Name, Field] | Mapping[str, Field] | None = None,
        keys: Keys = Keys(),
        backend: str | None = None,
        seed: int | None = None,
        offload: Names | None = None,
        horizon: int | None = None,
        short: Literal["ended", "terminated", "never"] = "ended",
    ) -> None:
        settings = check_settings(capacity, num_envs, priority, frames, fields, keys).with_horizon(horizon, short)
        self._hold(Store(settings, device, backend, seed, offload))

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._store.settings.horizon_options

    def sample(
        self,
        batch_size: BatchSize,
        *,
        fields: Names | None = None,
        images: Images | None = None,
        offsets: TimeOffsets | None = None,
        pad: Literal["edge", "zero"] = "edge",
        hindsight: Hindsight | None = None,
        uniform: bool = False,
        replace: bool = True,
        by: Literal["episode"] | None = None,
        n_step: int = 1,
        gamma: float | Tensor | None = None,
        beta: float | Tensor = 0.4,
        among: Ids | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """Sample a batch of transitions.

        It synchronizes until it has once found something to sample, and again after rows were cleared. A buffer's
        first read that depends on episodes may do so too.

        Args:
            batch_size: A number B, or a tuple such as (G, B) for one sample of G * B rows with those two axes.
            fields: Copy only the leaves below these names or tuple paths.
            images: An `Image` for each name or path whose leaves are to be shifted, scaled or cast.
            offsets: For a name or path, the steps from each row at which to read the leaves below it. A sequence of
                K integers gives [B, K, ...], and one integer adds no axis. `n_step` leaves those leaves alone.
            pad: What an offset gives outside the live rows of the episode, where `batch.valid[key]` is false: with
                "edge" the nearest of those rows, and with "zero" zeros.
            hindsight: Relabel rows with goals that their episodes reached.
            uniform: Ignore priorities: every live row is equally likely, and has weight 1.
            replace: If false, the rows are distinct and equally likely, and there must be enough of them.
            by: With "episode", each row is from an episode that is chosen uniformly, so long episodes count no more
                than short ones. With priorities it needs `uniform`. The first such call builds an index.
            n_step: Each row covers up to this many steps, and stops at an episode's end or the newest row. Its reward
                and `Keys.sums` are discounted sums, and its flags and next_obs are those of its last step.
            gamma: The discount rate. It is needed for `n_step > 1` and for `batch.discounts`.
            beta: The exponent of the importance weights.
            among: Sample uniformly from those of these ids that are live. It does not synchronize to find that none is.
            out: An earlier batch of the same size and fields, to refill in place.

        Returns:
            A `Batch` with leaves [B, ...], and the attributes `ids`, `weights`, `mask` and `steps`, each [B].

        Raises:
            EmptyBufferError: There is nothing to sample. Where only a GPU can know that, as when every priority has
                become 0, the batch has `mask` false instead, and a fault is recorded.
            ValueError, TypeError: An option is bad. Or the read depends on episodes, and either a field that may mark
                them has no role, or most rows' obs is not the previous next_obs. The message gives the line to write.
        """
        if torch.compiler.is_dynamo_compiling():
            options: dict[str, Any] = {"n_step": n_step, "gamma": gamma, "beta": beta, "among": among, "out": out}
            options |= {"hindsight": hindsight, "uniform": uniform, "replace": replace, "by": by}
            options |= {"offsets": offsets, "pad": pad}
            return route()(ReplayBuffer.sample, self, batch_size=batch_size, fields=fields, images=images, **options)
        axes = (batch_size,) if type(batch_size) is int else batch_axes(self._store.settings, batch_size)
        rate: Scalar = 0.0
        if gamma is not None or type(n_step) is not int or n_step != 1:
            n_step, rate = self._horizon(n_step, gamma)
        read = described(DRAW if among is None else AMONG, axes, False, n_step, gamma is not None)
        if uniform or not replace:
            read = read._replace(uniform=bool(uniform), distinct=not replace)
        if by is not None:
            read = _reads.by_episode(self._store.settings, read, by, among)
        is_plain = fields is None and images is None and offsets is None and pad == "edge"
        choice = None if is_plain else as_choice(fields, images, offsets, pad)
        if hindsight is not None:
            return sample_in_hindsight(self._store, hindsight, read, choice, rate, beta, among, out)
        return _reads.sample(self._store, read, choice, rate, beta, among, out)

    def get(
        self,
        ids: Ids,
        *,
        fields: Names | None = None,
        images: Images | None = None,
        offsets: TimeOffsets | None = None,
        pad: Literal["edge", "zero"] = "edge",
        n_step: int = 1,
        gamma: float | Tensor | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """Gather the given rows. Only a buffer's first read that depends on episodes may synchronize.

        Args:
            ids: Integers of any shape.
            fields, images, offsets, pad, n_step, gamma, out: As for `sample`.

        Returns:
            A `Batch` with leaves [*ids.shape, ...] and weights of 1. An id that is not live gives zeros, `mask` false
            and weight 0.

        Raises:
            EmptyBufferError: Nothing has been written yet.
            ValueError, TypeError: As for `sample`.
        """
        if torch.compiler.is_dynamo_compiling():
            options = {"offsets": offsets, "pad": pad, "n_step": n_step, "gamma": gamma, "out": out}
            return route()(ReplayBuffer.get, self, ids=ids, fields=fields, images=images, **options)
        n_step, rate = self._horizon(n_step, gamma)
        is_plain = fields is None and images is None and offsets is None and pad == "edge"
        choice = None if is_plain else as_choice(fields, images, offsets, pad)
        return _reads.get(self._store, ids, choice, rate, out, n_step=n_step, discounted=gamma is not None)

    def _horizon(self, n_step: Any, gamma: Any) -> tuple[int, Scalar]:
        """Checked `n_step` and `gamma`. Kernels ignore the latter if there is none."""
        if type(n_step) is not int or not 0 < n_step < 2**31:
            n_step = min(whole_number("n_step", n_step, 1), 2**31)
        if gamma is None:
            if n_step > 1:
                raise ValueError(f"n_step={n_step} needs gamma, to sum the rewards")
            return 1, 0.0
        if type(gamma) is not float or not 0 <= gamma <= 1:
            gamma = scalar("gamma", gamma, 1, self._store.device)
        if (ring := self._store.ring) is not None:
            layout, keys = ring.layout, self._store.settings.keys
            if layout.terminated < 0 and layout.discount < 0 and keys.terminated is not None:
                if n_step > 1:  # If a field may be that flag, this names it.
                    require_known_boundaries(self._store.settings, self._store.leaves)
                raise ValueError(
                    "gamma needs to know where not to bootstrap, and there is no field 'terminated'. Name a flag that "
                    "is set only at true endings with Keys(terminated=...), one that is also set at time limits with "
                    "Keys(truncated=...), or a multiplier with Keys(discount=...). Only a task that never terminates "
                    "takes Keys(terminated=None)"
                )
            if n_step > 1 and layout.reward < 0 and keys.reward is not None:
                raise ValueError(
                    f"n_step={n_step} sums rewards, and there is no field 'reward': name yours with "
                    "Keys(reward=...), or pass Keys(reward=None) if no field is to be summed"
                )
        return n_step, gamma
