"""The calls that change rows, shared by every kind of buffer."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gpureplay_kernels.compat.torch import traced_only_inline
from gpureplay_kernels.contract import Ring, Source
from gpureplay_kernels.layout import NO_WINDOWS

from .._inputs.arguments import id_vector, one_a_row, whole_number
from .._inputs.arrays import as_array
from .._inputs.ids import shaped_ids
from .._schema import nesting
from .._schema.leaf import NUMBERS, Leaf
from .._schema.nesting import Step
from .._schema.schema import count_steps
from .._schema.stacks import warn_of_stacking_twice
from .._schema.writer import Writer
from .._tracing import route
from .core import Core

Envs = int | range | None


class Writing(Core):
    @overload
    def add(
        self,
        step: Step,
        *,
        mask: Any = None,
        priorities: Any = None,
        env: Envs = None,
        return_ids: Literal[False] = False,
    ) -> None: ...
    @overload
    def add(
        self, step: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: Literal[True]
    ) -> Tensor: ...
    @overload
    def add(
        self, step: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: bool
    ) -> Tensor | None: ...
    @traced_only_inline
    def add(
        self, step: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: bool = False
    ) -> Tensor | None:
        """Append one row for each env. Leaves are [num_envs, ...], or have no env axis if that is None.

        Envs where `mask` is false add nothing, and their id is -1. A row without a priority gets the
        largest so far. `env=i` writes to that env alone, with no env axis, and `env=range(a, b)` to those, with
        an axis of `b - a`. Bad input raises, and changes nothing.
        """
        if is_dynamo_compiling():
            return route()(
                Writing.add, self, step=step, mask=mask, priorities=priorities, env=env, return_ids=return_ids
            )
        with self._lock:
            ring, writer = self._ring, self._step_writer
            if (
                ring is None
                or writer is None
                or return_ids
                or env is not None
                # All that `_changing` could have to do.
                or self._in_quick_call
                or self._call_guard.locked()
                or self._open_snapshots
                or self._copy_origin.inherited
            ):
                with self._changing():
                    envs, env_axis = self._chosen_envs(env)
                    return self._write(step, None, env_axis, 1, envs, mask, priorities, return_ids)
            try:
                self._in_quick_call = True
                kept = None
                if mask is not None or priorities is not None:
                    kept, priorities = self._per_row(mask, priorities, self._env_axis)
                sources = writer.sources(step, self._env_axis, mask)
                ring.enter()
                faults = ring.write(sources, 1, kept, priorities, None, ring.every_env)
                self._in_quick_call = False
            except BaseException:
                self._in_quick_call = False
                raise
            if faults:
                self._report_faults(ring)
            return None

    @overload
    def extend(
        self,
        steps: Step,
        *,
        mask: Any = None,
        priorities: Any = None,
        env: Envs = None,
        return_ids: Literal[False] = False,
    ) -> None: ...
    @overload
    def extend(
        self, steps: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: Literal[True]
    ) -> Tensor: ...
    @overload
    def extend(
        self, steps: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: bool
    ) -> Tensor | None: ...
    @traced_only_inline
    def extend(
        self, steps: Step, *, mask: Any = None, priorities: Any = None, env: Envs = None, return_ids: bool = False
    ) -> Tensor | None:
        """As T calls of `add`. Leaves, `mask` and `priorities` are [T, num_envs, ...], or [T, ...].

        With `env=i` they are [T, ...], and with `env=range(a, b)` [T, b - a, ...].
        """
        if is_dynamo_compiling():
            return route()(
                Writing.extend, self, steps=steps, mask=mask, priorities=priorities, env=env, return_ids=return_ids
            )
        with self._lock, self._changing():
            envs, env_axis = self._chosen_envs(env)
            values = None if self._step_writer is None else self._step_writer.values(steps)
            count = self._count_steps(steps, values, mask, priorities, bool(env_axis))
            return self._write(steps, values, (count, *env_axis), count, envs, mask, priorities, return_ids)

    def _chosen_envs(self, env: Any) -> tuple[range, tuple[int, ...]]:
        """The envs that `env=` stands for, and the axis that their inputs have, if any."""
        count = self._settings.envs
        if env is None:
            return range(count), self._env_axis
        if not isinstance(env, range):
            if isinstance(env, slice | list | tuple) or getattr(env, "ndim", 0) != 0:
                raise TypeError(f"env must be one env's number or a range, got {env!r}; for other sets, pass a mask")
            first = whole_number("env", env, 0, count - 1)
            return range(first, first + 1), ()
        if env.step != 1 or not 0 <= env.start < env.stop <= count:
            raise ValueError(f"env must be a range of consecutive envs within range({count}), and not empty, got {env}")
        return env, (len(env),)

    def _count_steps(
        self, steps: Step, values: Sequence[Any] | None, mask: Any, priorities: Any, has_envs: bool
    ) -> int:
        if self._schema is None or values is None:
            given = nesting.first_leaves(nesting.as_step(steps))
            named = [(path, value, self._settings.field(path).batch_dim) for path, value in given]
        else:
            first = values[0]
            is_array = type(first) is np.ndarray or (type(first) is Tensor and not first.is_nested)
            if is_array and first.ndim and not self._schema.leaves[0].field.batch_dim:
                return int(first.shape[0])
            pairs = zip(self._schema.leaves, values, strict=True)
            named = [(leaf.path, value, leaf.field.batch_dim) for leaf, value in pairs]
        count = count_steps([*named, (("mask",), mask, 0), (("priorities",), priorities, 0)], has_envs)
        if count is None:
            raise ValueError("extend needs an array with a time axis, got only numbers; add takes one step")
        return count

    def _write(
        self,
        step: Step,
        values: Sequence[Any] | None,
        lead: tuple[int, ...],
        steps: int,
        envs: range,
        mask: Any,
        priorities: Any,
        return_ids: bool,
        breaks: Tensor | None = None,
    ) -> Tensor | None:
        """`values` are the step's leaves, if the caller has walked it already. `breaks` are as for `Ring.write`."""
        given_mask = mask
        mask, priorities = self._per_row(mask, priorities, lead)
        ring, writer = self._ring, self._step_writer
        if ring is None or writer is None:
            ring, writer = self._first_write(step, lead, len(envs), given_mask)
        sources = writer.sources(step, lead, given_mask, values)
        ids = torch.empty(lead, dtype=torch.int64, device=self._device) if return_ids else None
        ring.enter()
        ring.may_jump |= breaks is not None
        if self._write_chunks(ring, steps, envs, sources, mask, priorities, ids, breaks):
            self._report_faults(ring)
        return ids

    def _per_row(self, mask: Any, priorities: Any, lead: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
        if mask is not None:
            mask = one_a_row("mask", mask, lead, torch.bool, self._device, self._given_warnings)
        if priorities is not None:
            if self._settings.priority is None:
                self._require_priorities("priorities")
            priorities = one_a_row("priorities", priorities, lead, torch.float32, self._device, self._given_warnings)
        return mask, priorities

    @staticmethod
    def _write_chunks(
        ring: Ring,
        steps: int,
        envs: range,
        sources: Sequence[Source],
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        breaks: Tensor | None = None,
    ) -> int:
        """In as few writes as the ring takes. One step is never sliced, since it may have no time axis."""
        if steps == 1 or 0 < steps <= ring.layout.most_steps(len(envs)):
            return ring.write(sources, steps, mask, priorities, ids, envs, breaks)
        size, faults = ring.layout.most_steps(len(envs)), 0
        whole: list[Any] = [*sources, mask, priorities, ids, breaks]
        for start in range(0, steps, size):
            parts: list[Any] = [x[start : start + size] if isinstance(x, Tensor | np.ndarray) else x for x in whole]
            *columns, mask, priorities, ids, breaks = parts
            faults |= ring.write(columns, min(size, steps - start), mask, priorities, ids, envs, breaks)
        return faults

    def _first_write(self, step: Step, lead: tuple[int, ...], envs: int, mask: Any) -> tuple[Ring, Writer]:
        """Fix the schema and allocate, once the step is known to be good."""
        schema = self._settings.first_schema(step, lead, self._device)
        sources = Writer(schema).sources(step, lead, mask)
        warn_of_stacking_twice(self._settings.layout(schema.leaves), schema.leaves, sources, lead, envs)
        self._attach_ring(schema, ring := self._allocate(schema))
        assert self._step_writer is not None
        return ring, self._step_writer

    @traced_only_inline
    def end_episodes(self, mask: Any = None, *, env: Envs = None) -> None:
        """Break the streams of the envs in `mask`, or of all: no stack or window reaches across.

        `env` limits it to one env or a range, for which `mask` is then shaped.
        """
        if is_dynamo_compiling():
            return route()(Writing.end_episodes, self, mask=mask, env=env)
        envs, env_axis = self._chosen_envs(env)
        if mask is not None:
            mask = one_a_row("mask", mask, env_axis, torch.bool, self._device, self._given_warnings)
        with self._lock, self._changing():
            if self._ring is not None:
                self._ring.enter()
                self._ring.end_episodes(mask, None if env is None else envs)

    @traced_only_inline
    def update(self, ids: Any, values: Step) -> None:
        """Overwrite some fields of the live rows among `ids`. The last duplicate wins.

        `values` is shaped like a batch (batch-major, for windows). Flags, the episode id and frames cannot be changed.
        Episode boundaries stay where the observations first showed them.
        """
        if is_dynamo_compiling():
            return route()(Writing.update, self, ids=ids, values=values)
        self._overwrite_fields(ids, values, 0)

    def _overwrite_fields(self, ids: Any, values: Step, start: int) -> None:
        ids, axes = shaped_ids("ids", ids, self._device)
        with self._lock, self._changing():
            ring, schema, writer = self._ring, self._schema, self._step_writer
            if ring is None or schema is None or writer is None:
                raise ValueError("update needs fields that exist, and nothing has been written yet")
            given = writer.some_values(values)
            for index in given:
                leaf = schema.leaves[index]
                cuts_episodes = leaf.is_flag or leaf.path == self._settings.role("episode")
                if cuts_episodes or ring.layout.columns[index].framed:
                    reason = "episodes are cut by it" if cuts_episodes else "rows share its frames"
                    raise ValueError(f"{leaf.name} cannot be updated, since {reason}")
            steps, lead = range(1), ring.layout.lead(len(ids), time_major=False)
            if ring.layout.boundary != NO_WINDOWS:
                steps = range(start, start + self._steps_given(given, schema.leaves, len(ids), start))
                lead = (len(ids), len(steps))
            sources = writer.some_sources(given, lead, axes)
            if given and len(ids) and steps:
                ring.enter()
                ring.prepare_overwrite(ids, given)
                ring.overwrite(ids, sources, steps)

    def _steps_given(self, values: dict[int, Any], leaves: Sequence[Leaf], windows: int, start: int) -> int:
        """Of each window, by the size of the first array. If that says nothing, all that are left from `start`."""
        left = self._settings.length - start
        for index, value in values.items():
            leaf = leaves[index]
            if value is not None and not isinstance(value, NUMBERS) and (size := windows * math.prod(leaf.shape)):
                steps, rest = divmod(math.prod(as_array(leaf.name, value).shape), size)
                if steps > left and not rest:
                    raise ValueError(
                        f"{leaf.name} has {steps} steps a window, but windows of {self._settings.length} have only "
                        f"{left} from start={start}"
                    )
                return left if rest else steps
        return left

    @traced_only_inline
    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of the live rows among `ids` to `|priorities|`. The last duplicate wins.

        A NaN or infinite priority is ignored, and recorded as a fault.
        """
        if is_dynamo_compiling():
            return route()(Writing.update_priorities, self, ids=ids, priorities=priorities)
        if self._settings.priority is None:
            self._require_priorities("update_priorities")
        device = self._device
        if type(ids) is Tensor and ids.ndim == 1:
            ids = id_vector("ids", ids, device)
            count = ids.numel()
            priorities = one_a_row("priorities", priorities, (count,), torch.float32, device, self._given_warnings)
        else:
            ids, axes = shaped_ids("ids", ids, device)
            count = ids.numel()
            if axes == (count,) and getattr(priorities, "ndim", 0) == 3:  # from ids [N, 1]
                axes = (count, 1)
            priorities = one_a_row("priorities", priorities, axes, torch.float32, device, self._given_warnings).view(
                count
            )
        with self._lock:
            if self._in_quick_call or self._call_guard.locked() or self._open_snapshots or self._copy_origin.inherited:
                self._changing()
            if (ring := self._ring) is None or not count:
                return
            try:
                self._in_quick_call = True
                ring.enter()
                faults = ring.set_priorities(ids, priorities)
                self._in_quick_call = False
            except BaseException:
                self._in_quick_call = False
                raise
            if faults:
                self._report_faults(ring)

    @traced_only_inline
    def priorities(self, ids: Any) -> Tensor:
        """float32, shaped like `ids`: the absolute priority of each id, or 0 if it is not live."""
        if is_dynamo_compiling():
            return route()(Writing.priorities, self, ids=ids)
        self._require_priorities("priorities")
        ids, axes = shaped_ids("ids", ids, self._device)
        with self._lock, self._alone():
            ring = self._ring
            if ring is None or not len(ids):
                return torch.zeros(axes, dtype=torch.float32, device=self._device)
            ring.enter()
            slots = ring.find(ids)
            return ring.priorities[slots].where(slots >= 0, 0).view(axes)

    def _require_priorities(self, what: str) -> None:
        if self._settings.priority is None:
            raise ValueError(f"{what} needs a buffer made with priority=Prioritized(...)")
