"""The buffer of windows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import traced_only_inline
from gpureplay_kernels.layout import AMONG, CROSS, DRAW, EPISODE_STRIDE, INSIDE, PAD

from . import _reads
from ._base import Buffer
from ._batch import Batch
from ._inputs.arguments import whole_number
from ._inputs.ids import shaped_ids
from ._options import Field, Frames, Keys, Name, Prioritized
from ._reads import batch_axes, described
from ._schema.nesting import Step
from ._schema.selection import as_choice
from ._schema.settings import check_settings
from ._store import Store
from ._tracing import route
from ._types import BatchSize, Device, Ids, Images, Names, TimeOffsets
from ._update import update

BOUNDARIES = {"inside": INSIDE, "pad": PAD, "cross": CROSS}


class SequenceBuffer(Buffer):
    """Written like a `ReplayBuffer`, and read as windows of `length` steps. Each step is stored once.

    A window's id is its first row's, and a priority belongs to a window.

    Args:
        capacity, num_envs, device, priority, frames, fields, keys, backend, seed, offload: As for `ReplayBuffer`.
        length: The number of steps in a window.
        boundary: What a window does at an episode's end. "inside": it is never sampled. "pad": it is
            filled with zeros. "cross": it runs on past a flag, but not past a break: `end_episodes`, or a
            reset that only the observations or the episode id show.
        stride: The steps between the starts of windows, counted from the episode's start, or with "cross"
            from the last break. With "pad", None gives one window an episode.

    Raises:
        ValueError, TypeError: An argument is bad.
        RuntimeError: The device or the backend is not available.

    >>> buffer = SequenceBuffer(100, 3, boundary="inside", stride=2)
    >>> buffer.extend({"obs": [10, 11, 12, 13, 14, 15]})
    >>> buffer.get(buffer.ids())["obs"].tolist()
    [[10, 11, 12], [12, 13, 14]]
    """

    _kind = "SequenceBuffer"

    def __init__(
        self,
        capacity: int,
        length: int,
        *,
        boundary: Literal["inside", "pad", "cross"],
        stride: int | None = 1,
        num_envs: int | None = None,
        device: Device = None,
        priority: Prioritized | None = None,
        frames: Frames | None = None,
        fields: Mapping[Name, Field] | Mapping[str, Field] | None = None,
        keys: Keys = Keys(),
        backend: str | None = None,
        seed: int | None = None,
        offload: Names | None = None,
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
        self._hold(Store(settings, device, backend, seed, offload))

    def sample(
        self,
        batch_size: BatchSize,
        *,
        fields: Names | None = None,
        images: Images | None = None,
        offsets: TimeOffsets | None = None,
        pad: Literal["edge", "zero"] = "edge",
        uniform: bool = False,
        replace: bool = True,
        by: Literal["episode"] | None = None,
        time_major: bool = False,
        beta: float | Tensor = 0.4,
        among: Ids | None = None,
        out: Batch | None = None,
    ) -> Batch:
        """Sample a batch of the windows that `boundary` and `stride` allow.

        It synchronizes only where `ReplayBuffer.sample` would.

        Args:
            batch_size, fields, images, uniform, replace, beta, among, out: As for `ReplayBuffer.sample`.
            offsets: For a name or path, the steps of each window at which to read the leaves below it. A sequence of
                K integers in `range(length)` takes the place of their time axis, and one integer removes it.
            pad: What an offset gives at a padded step, where `batch.valid[key]` is false: with "edge" the window's
                last real step, and with "zero" zeros.
            by: With "episode", choose uniformly an episode in which a window starts, and then one of those windows.
            time_major: Put the time axis ahead of the batch axes.

        Returns:
            A `Batch` whose leaves, `mask` and `first` are [B, length, ...], or [length, B, ...] with `time_major`. Its
            `ids`, `weights` and `lengths` are [B].

        Raises:
            EmptyBufferError: No window can be sampled. Where only a GPU can know that, the batch has `mask` false
                instead, and a fault is recorded.
            ValueError, TypeError: An option is bad, or the episode boundaries are in doubt.
        """
        if torch.compiler.is_dynamo_compiling():
            options: dict[str, Any] = {"time_major": time_major, "beta": beta, "among": among, "out": out}
            options |= {"uniform": uniform, "replace": replace, "by": by}
            options |= {"offsets": offsets, "pad": pad}
            return route()(SequenceBuffer.sample, self, batch_size=batch_size, fields=fields, images=images, **options)
        axes = (batch_size,) if type(batch_size) is int else batch_axes(self._store.settings, batch_size)
        read = described(DRAW if among is None else AMONG, axes, bool(time_major))
        if uniform or not replace:
            read = read._replace(uniform=bool(uniform), distinct=not replace)
        if by is not None:
            read = _reads.by_episode(self._store.settings, read, by, among)
        is_plain = fields is None and images is None and offsets is None and pad == "edge"
        choice = None if is_plain else as_choice(fields, images, offsets, pad)
        return _reads.sample(self._store, read, choice, 0.0, beta, among, out)

    def get(
        self,
        ids: Ids,
        *,
        fields: Names | None = None,
        images: Images | None = None,
        offsets: TimeOffsets | None = None,
        pad: Literal["edge", "zero"] = "edge",
        time_major: bool = False,
        out: Batch | None = None,
    ) -> Batch:
        """Gather the given windows. Only a buffer's first read may synchronize.

        Args:
            ids: Integers of any shape, each the id of a window's first row.
            fields, images, offsets, pad, time_major, out: As for `sample`.

        Returns:
            A `Batch` with leaves [*ids.shape, length, ...] and weights of 1. A window that could not be sampled gives
            zeros, `mask` false and weight 0.

        Raises:
            EmptyBufferError: Nothing has been written yet.
            ValueError, TypeError: As for `sample`.
        """
        if torch.compiler.is_dynamo_compiling():
            options = {"offsets": offsets, "pad": pad, "time_major": time_major, "out": out}
            return route()(SequenceBuffer.get, self, ids=ids, fields=fields, images=images, **options)
        is_plain = fields is None and images is None and offsets is None and pad == "edge"
        choice = None if is_plain else as_choice(fields, images, offsets, pad)
        return _reads.get(self._store, ids, choice, 0.0, out, time_major=bool(time_major))

    @traced_only_inline
    def update(self, ids: Ids, values: Step, start: int = 0) -> None:
        """Overwrite some fields of the given windows, but not their padding. It does not synchronize.

        Args:
            ids: Integers of any shape. Windows that could not be sampled are skipped, and of duplicates the last wins.
            values: Some of the fields, with leaves [*ids.shape, K, ...] for `K <= length - start` steps.
            start: The step of each window at which the values begin.

        Raises:
            ValueError, TypeError: A value does not fit its field, or the field is a flag, the episode id or frames.
        """
        if torch.compiler.is_dynamo_compiling():
            return route()(SequenceBuffer.update, self, ids=ids, values=values, start=start)
        start = whole_number("start", start, 0, self._store.settings.length - 1)
        update(self._store, *shaped_ids("ids", ids, self._store.device), values, start)

    def _arguments(self) -> dict[str, Any]:
        settings = self._store.settings
        boundary = next(name for name, code in BOUNDARIES.items() if code == settings.boundary)
        stride = None if settings.stride == EPISODE_STRIDE else settings.stride
        return super()._arguments() | {"length": settings.length, "boundary": boundary, "stride": stride}
