"""The buffer of windows."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import traced_only_inline
from gpureplay_kernels.layout import AMONG, CROSS, DRAW, EPISODE_STRIDE, INSIDE, PAD

from ._batch import WINDOW, Batch
from ._buffer.epochs import Passing
from ._buffer.goals import Goals
from ._buffer.moving import Moving
from ._buffer.reading import described
from ._buffer.upkeep import Upkeep
from ._inputs.arguments import whole_number
from ._options import Field, Frames, Keys, Name, Prioritized
from ._read_options import Image
from ._schema.nesting import Step
from ._schema.selection import as_choice
from ._schema.settings import check_settings
from ._tracing import route

BOUNDARIES = {"inside": INSIDE, "pad": PAD, "cross": CROSS}


class SequenceBuffer(Upkeep, Goals, Passing, Moving):
    """Written like a `ReplayBuffer`, and read as windows of `length` steps. Each step is stored once.

    A window's id is its first row's, and a priority belongs to a window.

    Args:
        length: Steps in a window.
        boundary: What a window does at an episode's end. "inside": it is never drawn. "pad": it is
            filled with zeros. "cross": it runs on past a flag, but not past a break: `end_episodes`, or a
            reset that only the observations or the episode id show.
        stride: Steps between the starts of windows, counted from the episode's start, or with "cross"
            from the last break. With "pad", None gives one window an episode.

    The other arguments are those of `ReplayBuffer`.

    >>> buffer = SequenceBuffer(100, 3, boundary="inside", stride=2)
    >>> buffer.extend({"obs": [10, 11, 12, 13, 14, 15]})
    >>> buffer.get(buffer.ids())["obs"].tolist()
    [[10, 11, 12], [12, 13, 14]]
    """

    _checkpoint_kind, _batch_attribute_names = "SequenceBuffer", (WINDOW,)

    def __init__(
        self,
        capacity: int,
        length: int,
        *,
        boundary: Literal["inside", "pad", "cross"],
        stride: int | None = 1,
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
        settings = check_settings(capacity, num_envs, priority, frames, fields, keys)
        if not isinstance(boundary, str) or boundary not in BOUNDARIES:
            raise ValueError(f"boundary must be one of {tuple(BOUNDARIES)}, got {boundary!r}")
        length = whole_number("length", length, 1, 2**31 - 1)
        if boundary != "pad" and length > settings.rows:
            raise ValueError(f"length must be at most the {settings.rows} rows that each env keeps, got {length}")
        if boundary != "pad" and stride is None:
            raise ValueError(f"stride=None gives whole episodes, and needs boundary='pad', got {boundary!r}")
        stride = EPISODE_STRIDE if stride is None else whole_number("stride", stride, 1)
        settings = dataclasses.replace(settings, boundary=BOUNDARIES[boundary], length=length, stride=stride)
        super().__init__(settings, device, backend, seed, offload)

    def sample(
        self,
        batch_size: int | tuple[int, ...],
        *,
        fields: Iterable[Name] | None = None,
        images: Mapping[Name, Image] | Mapping[str, Image] | None = None,
        uniform: bool = False,
        replace: bool = True,
        time_major: bool = False,
        beta: float | Tensor = 0.4,
        among: Any = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw `batch_size` of the drawable windows.

        Leaves, `batch.mask` and `batch.first` are [B, L, ...], or [L, B, ...] with `time_major`. The other
        arguments are those of `ReplayBuffer.sample`.
        """
        if torch.compiler.is_dynamo_compiling():
            options = {"time_major": time_major, "beta": beta, "among": among, "out": out}
            options |= {"uniform": uniform, "replace": replace}
            return route()(SequenceBuffer.sample, self, batch_size=batch_size, fields=fields, images=images, **options)
        axes = (batch_size,) if type(batch_size) is int else self._batch_axes(batch_size)
        read = described(DRAW if among is None else AMONG, axes, bool(time_major))
        if uniform or not replace:
            read = read._replace(uniform=bool(uniform), distinct=not replace)
        choice = None if fields is None and images is None else as_choice(fields, images)
        return self._sample(read, choice, 0.0, beta, among, out)

    def get(
        self,
        ids: Any,
        *,
        fields: Iterable[Name] | None = None,
        images: Mapping[Name, Image] | Mapping[str, Image] | None = None,
        time_major: bool = False,
        out: Batch | None = None,
    ) -> Batch:
        """The given windows, with weight 1. One that is not drawable gives zeros, `mask` false and weight 0."""
        if torch.compiler.is_dynamo_compiling():
            options = {"time_major": time_major, "out": out}
            return route()(SequenceBuffer.get, self, ids=ids, fields=fields, images=images, **options)
        return self._get(ids, as_choice(fields, images), 0.0, out, time_major=bool(time_major))

    @traced_only_inline
    def update(self, ids: Any, values: Step, start: int = 0) -> None:
        """Overwrite some fields of the drawable windows among `ids`, but not their padding. The last duplicate wins.

        `values` is batch-major, and holds `K <= length - start` steps, for the steps from `start` on. Flags, the
        episode id and frames cannot be changed.
        """
        if torch.compiler.is_dynamo_compiling():
            return route()(SequenceBuffer.update, self, ids=ids, values=values, start=start)
        self._overwrite_fields(ids, values, whole_number("start", start, 0, self._settings.length - 1))

    def _options(self) -> dict[str, Any]:
        settings = self._settings
        boundary = next(name for name, code in BOUNDARIES.items() if code == settings.boundary)
        stride = None if settings.stride == EPISODE_STRIDE else settings.stride
        return super()._options() | {"length": settings.length, "boundary": boundary, "stride": stride}
