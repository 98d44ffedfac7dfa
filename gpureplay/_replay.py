"""The buffer of transitions."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Scalar
from gpureplay_kernels.layout import AMONG, DRAW

from ._batch import DISCOUNTED, TRANSITION, Batch
from ._buffer.epochs import Passing
from ._buffer.hindsight import Relabeller
from ._buffer.moving import Moving
from ._buffer.reading import described
from ._buffer.upkeep import Upkeep
from ._inputs.arguments import scalar, whole_number
from ._options import Field, Frames, Keys, Name, Prioritized
from ._read_options import Hindsight, Image
from ._schema.selection import as_choice
from ._schema.settings import check_settings
from ._schema.unsettled import require_known_boundaries
from ._tracing import route


class ReplayBuffer(Upkeep, Relabeller, Passing, Moving):
    """A ring of transitions for each env, sampled uniformly or by priority.

    The first write fixes the fields and allocates storage. Row `t` of env `e` has the id
    `t * num_envs + e`, which is never reused.

    Args:
        capacity: Rows in all. Each env keeps its newest `capacity // num_envs`.
        num_envs: The size of the env axis of every write, or None for one stream without that axis.
        device: Where rows live. None takes CUDA where there is one, else the CPU.
        priority: Draw by priority rather than uniformly.
        frames: Store each frame of obs and next_obs once.
        fields: A `Field` for each name, or tuple path, that needs one.
        keys: The names of the fields that have a role.
        backend: Whose kernels run. None takes the best for the device.
        seed: Of the draws. None takes one from torch's global generator.
        offload: The fields to keep in page-locked host memory, so that the buffer can be larger than the GPU.

    >>> buffer = ReplayBuffer(1000)
    >>> buffer.add({"obs": [0.0, 1.0], "reward": 1, "next_obs": [1.0, 2.0], "terminated": False})
    >>> buffer.sample(4, gamma=0.5).discounts.tolist()
    [0.5, 0.5, 0.5, 0.5]
    """

    _checkpoint_kind, _batch_attribute_names = "ReplayBuffer", (TRANSITION, DISCOUNTED)

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int | None = None,
        device: torch.device | str | int | None = None,
        priority: Prioritized | None = None,
        frames: Frames | None = None,
        fields: Mapping[Name, Field] | Mapping[str, Field] | None = None,
        keys: Keys = Keys(),
        backend: str | None = None,
        seed: int | None = None,
        offload: Iterable[Name] | None = None,
    ) -> None:
        super().__init__(
            check_settings(capacity, num_envs, priority, frames, fields, keys), device, backend, seed, offload
        )

    def sample(
        self,
        batch_size: int | tuple[int, ...],
        *,
        fields: Iterable[Name] | None = None,
        images: Mapping[Name, Image] | Mapping[str, Image] | None = None,
        hindsight: Hindsight | None = None,
        uniform: bool = False,
        replace: bool = True,
        n_step: int = 1,
        gamma: float | Tensor | None = None,
        beta: float | Tensor = 0.4,
        among: Any = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw `batch_size` rows.

        Args:
            batch_size: A number, or a tuple such as (G, B): one draw of G * B rows, with those two axes.
            fields: Copy only the leaves below these names or tuple paths.
            images: An `Image` for each name or path whose leaves are to be shifted, scaled or cast.
            hindsight: Relabel rows with goals that their episodes reached.
            uniform: Ignore priorities: every live row is equally likely, with weight 1.
            replace: False draws distinct rows, each equally likely. Too few rows are nothing to draw.
            n_step: Each row covers up to this many steps, stopping at an episode's end or the newest row.
                Its reward and `Keys.sums` are discounted sums, and its flags and next_obs are the last step's.
            gamma: The discount rate. It is needed for `n_step > 1` and for `batch.discounts`.
            beta: The exponent of the importance weights.
            among: Draw uniformly from these ids instead, and return them as `get` would.
            out: An earlier batch of the same size and fields, to refill in place.

        Raises:
            EmptyBufferError: There is nothing to draw. Where only a GPU can know that, as when every
                priority has become 0, the batch has `mask` false instead, and a fault is recorded.
            ValueError: The read depends on episodes, and a field that may mark them has no role, or most rows' obs is
                not the previous row's next_obs. The message gives the line to write.
        """
        if torch.compiler.is_dynamo_compiling():
            options = {"n_step": n_step, "gamma": gamma, "beta": beta, "among": among, "out": out}
            options |= {"hindsight": hindsight, "uniform": uniform, "replace": replace}
            return route()(ReplayBuffer.sample, self, batch_size=batch_size, fields=fields, images=images, **options)
        axes = (batch_size,) if type(batch_size) is int else self._batch_axes(batch_size)
        rate: Scalar = 0.0
        if gamma is not None or type(n_step) is not int or n_step != 1:
            n_step, rate = self._horizon(n_step, gamma)
        read = described(DRAW if among is None else AMONG, axes, False, n_step, gamma is not None)
        if uniform or not replace:
            read = read._replace(uniform=bool(uniform), distinct=not replace)
        choice = None if fields is None and images is None else as_choice(fields, images)
        if hindsight is not None:
            return self._sample_in_hindsight(hindsight, read, choice, rate, beta, among, out)
        return self._sample(read, choice, rate, beta, among, out)

    def get(
        self,
        ids: Any,
        *,
        fields: Iterable[Name] | None = None,
        images: Mapping[Name, Image] | Mapping[str, Image] | None = None,
        n_step: int = 1,
        gamma: float | Tensor | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """The given rows, with weight 1. An id that is not live gives zeros, `mask` false and weight 0.

        The batch has the axes of `ids`, except that [N, 1] is N rows. The options are those of `sample`.
        """
        if torch.compiler.is_dynamo_compiling():
            options = {"n_step": n_step, "gamma": gamma, "out": out}
            return route()(ReplayBuffer.get, self, ids=ids, fields=fields, images=images, **options)
        n_step, rate = self._horizon(n_step, gamma)
        return self._get(ids, as_choice(fields, images), rate, out, n_step=n_step, discounted=gamma is not None)

    def _horizon(self, n_step: Any, gamma: Any) -> tuple[int, Scalar]:
        """Checked `n_step` and `gamma`. Kernels ignore the latter if there is none."""
        if type(n_step) is not int or not 0 < n_step < 2**31:
            n_step = min(whole_number("n_step", n_step, 1), 2**31)
        if gamma is None:
            if n_step > 1:
                raise ValueError(f"n_step={n_step} needs gamma, to sum the rewards")
            return 1, 0.0
        if type(gamma) is not float or not 0 <= gamma <= 1:
            gamma = scalar("gamma", gamma, 1, self._device)
        if self._ring is not None and self._schema is not None:
            layout, keys = self._ring.layout, self._settings.keys
            if layout.terminated < 0 and layout.discount < 0 and keys.terminated is not None:
                if n_step > 1:  # If a field may be that flag, this names it.
                    require_known_boundaries(self._settings, self._schema.leaves)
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
