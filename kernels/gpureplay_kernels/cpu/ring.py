"""The CPU ring: each operation is one kernel call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..contract import Read, Ring, Source
from ..contract.goals import GoalCopies, GoalRule
from ..forks import cached_property
from ..layout import GET
from . import by_episode, encode, episodes, frames, link, place, records, rows, tree
from .native import direct
from .read import CpuOutput, CpuRead
from .recycler import Recycler
from .table import CpuTable


class CpuRing(Ring):
    table_type = CpuTable
    fan_bits = tree.FAN_BITS
    takes_layers = True
    encoder = staticmethod(encode.encoder)
    table: CpuTable

    def _bind(self) -> None:
        layout = self.layout
        self.table.record["frame_step"] = layout.envs
        self._lists = {name: np.array([*getattr(layout, name), -1], np.int64) for name in ("linked", "sums")}
        self._record = records.make_records(records.RING, [self._describe()])
        self.address = self._record.ctypes.data
        vars(self).pop("_write", None)  # a twin's record has no options yet
        self.scratch_words = 0
        self.recycler = Recycler()
        self.staging = self.table.staging(layout.envs)
        addresses = [0 if array is None else array.ctypes.data for array in self.staging]
        self._staged_addresses = np.array(addresses + [0] * len(addresses), np.int64).data
        self.reserve(self._refresh_words(1, layout.envs))

    def _rebind(self) -> None:
        self._record["frame_length"] = self.numbers()["frame_length"]

    @cached_property
    def _write(self) -> Callable[..., int]:
        if self.layout.compares_early:
            self._record["compare"] = link.compare.address
        if self.layout.frames:
            self._record["place_frames"], self._record["evict"] = place.place_frames.address, place.evict.address
        if self.layout.has_tree:
            self._record["update_tree"] = place.update_tree.address
        return direct(place.write, *[int] * 8)

    @cached_property
    def _link(self) -> Callable[..., int]:
        return direct(link.link, int, int)

    @cached_property
    def _set_priorities(self) -> Callable[..., int]:
        return direct(tree.set_priorities, *[int] * 4)

    @cached_property
    def _most_in_use(self) -> Callable[..., int]:
        return direct(frames.most_in_use, int)

    @cached_property
    def _choose_goals(self) -> Callable[..., int]:
        return direct(episodes.choose_goals, *[int] * 9, float, float, int)

    @cached_property
    def _copy_goals(self) -> Callable[..., None]:
        return direct(episodes.copy_goals, *[int] * 6)

    def frames_in_use(self) -> int:
        return self._most_in_use(self.address)

    def _describe(self) -> dict[str, int]:
        layout = self.layout
        return {
            **self.numbers(),
            **{name: tensor.data_ptr() for name, tensor in self.state.items()},
            **{name: columns.ctypes.data for name, columns in self._lists.items()},
            **{role: getattr(layout, role) for role in ("discount", "terminated", "truncated")},
            "table": self.table.address,
            "env_stride": layout.strides[0],
            "time_stride": layout.strides[1],
            "terminated_bits": layout.truth_bits(layout.terminated),
            "truncated_bits": layout.truth_bits(layout.truncated),
        }

    def _refresh_words(self, steps: int, envs: int, dropped: int = 0) -> int:
        """Enough for the plan of a write of `steps` steps to so many envs, and for the leaves that it changes."""
        layout = self.layout
        evicted = 2 * layout.frames.stack * steps if layout.frames else 0
        return envs * min(layout.rows, steps + layout.span - 1 + evicted + dropped)

    def reserve(self, words: int) -> None:
        if words > self.scratch_words:
            scratch = np.empty(words, np.int64)
            # No call comes between these, so neither does Ctrl-C.
            self._record["scratch"], self._scratch, self.scratch_words = scratch.ctypes.data, scratch, words

    def write(
        self,
        sources: Sequence[Source],
        steps: int,
        mask: Tensor | None,
        priorities: Tensor | None,
        ids: Tensor | None,
        envs: range,
        breaks: Tensor | None = None,
    ) -> int:
        table, self.is_linked = self.table, False
        io_columns = table.io_columns
        io_columns[:] = self._staged_addresses
        if sources is not self.staging:
            count, layered, held = steps * len(envs), table.layered, []
            if steps > 1:
                self.reserve(self._refresh_words(steps, len(envs)))
            for index, source in enumerate(sources):
                if type(source) is Tensor and index not in layered:
                    io_columns[index] = source.data_ptr()
                elif source is not self.staging[index]:
                    held.append(table.point_at(index, source, count))
            if count >= table.threaded_rows:
                table.invite_helpers(count * table.row_bytes)
        self.needs_rebuild = self._counts_drawable  # in a tree of its own, which takes a second call
        faults = self._write(
            self.address,
            steps,
            envs.start,
            len(envs),
            0 if mask is None else mask.data_ptr(),
            0 if priorities is None else priorities.data_ptr(),
            0 if ids is None else ids.data_ptr(),
            0 if breaks is None else breaks.data_ptr(),
        )
        if self.needs_rebuild:
            if counts := self._drawable_counts():
                counts._refresh(steps, envs, 0)
            self.needs_rebuild = False
        return faults

    def link(self) -> int:
        return self._link(self.address, self.layout.compares_late)

    def _set_newest_aside(self, ids: Tensor) -> None:
        link.set_newest_aside(self.address, ids.data_ptr(), ids.numel())

    def _prepare(self, read: Read) -> CpuRead:
        return CpuRead(self, read)

    def find(self, ids: Tensor, only_drawable: bool) -> Tensor:
        slots = torch.empty_like(ids)
        rows.find(self.address, ids.data_ptr(), slots.data_ptr(), ids.numel(), int(only_drawable))
        return slots

    def set_priorities(self, ids: Tensor, priorities: Tensor) -> int:
        if not (count := ids.numel()):
            return 0
        if count > self.scratch_words:
            self.reserve(count)
        return self._set_priorities(self.address, ids.data_ptr(), priorities.data_ptr(), count)

    def overwrite(self, ids: Tensor, sources: Sequence[Source | None], steps: range) -> None:
        count = ids.numel() * len(steps)
        held = [self.table.point_at(index, source, count) for index, source in enumerate(sources)]
        self._prepare(Read(GET, (ids.numel(),))).overwrite(ids, steps)
        del held

    def _refresh(self, steps: int, envs: range, dropped: int) -> None:
        self.reserve(min(self._refresh_words(steps, len(envs), dropped), tree.MOST_PENDING))
        evicted = 2 * self.layout.frames.stack * steps if self.layout.frames else 0
        tree.refresh(self.address, steps, envs.start, len(envs), evicted + dropped)

    def list_episodes(self) -> None:
        by_episode.list_episodes(self.address, self.episode_list().data_ptr())

    def episode_bounds(self, ids: Tensor, first: Tensor, last: Tensor, ended: Tensor) -> None:
        numbers, indexed = map(Tensor.data_ptr, self.episode_index())
        results = first.data_ptr(), last.data_ptr(), ended.data_ptr()
        episodes.episode_bounds(self.address, numbers, indexed, ids.data_ptr(), ids.numel(), *results)

    def choose_goals(self, ids: Tensor, goals: Tensor, rule: GoalRule) -> None:
        self._find_goals(ids.data_ptr(), goals.data_ptr(), 0, ids.numel(), -1, rule)

    def relabel(self, output: CpuOutput, copies: GoalCopies, goals: Tensor, chosen: Tensor, rule: GoalRule) -> None:  # type: ignore[override]
        (columns, places, start), count = copies, goals.numel()
        self.reserve(2 * count)
        ids = output.address + 8 * start  # They begin the block. A tensor of them would take as long as the kernels.
        found = self._find_goals(ids, goals.data_ptr(), chosen.data_ptr(), count, columns[0] if columns else -1, rule)
        for column, at in zip(columns, places):  # noqa: B905
            self._copy_goals(self.address, start, count, found, column, output.addresses[at])

    def _find_goals(self, ids: int, goals: int, chosen: int, count: int, copied: int, rule: GoalRule) -> int:
        numbers, indexed = self.episode_index()
        return self._choose_goals(
            self.address, numbers.data_ptr(), indexed.data_ptr(), ids, goals, chosen, count, copied, *rule
        )
