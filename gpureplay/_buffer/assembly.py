"""One batch that the reads of several buffers fill, each its own section."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Output, PreparedRead, Read

from .._batch import Batch, Maker
from .._options import Path
from .._schema.selection import Choice

if TYPE_CHECKING:
    from .reading import Reading

Index = tuple[int | slice, ...]  # into the batch axes
_ALIGNMENT = 16  # the widest store of a kernel


def _is_one_run(view: Tensor) -> bool:
    return view.is_contiguous() and not view.data_ptr() % _ALIGNMENT


class Assembly:
    """The first read allocates the whole batch, since its options decide the form. `out` is one to refill instead."""

    batch: Batch

    def __init__(self, axes: tuple[int, ...], maker: Maker, out: Batch | None) -> None:
        self.axes, self._maker, self._out = axes, maker, out
        self._fields: dict[Path, Tensor] | None = None
        self._time_axes = 0  # ahead of the batch axes

    def field_at(self, path: Path, batch_dim: int, index: Index) -> Tensor:
        assert self._fields is not None
        return self._fields[path][(slice(None),) * (batch_dim + self._time_axes) + index]

    def prepare(self, buffer: "Reading", read: Read, choice: Choice | None) -> None:
        if self._fields is not None:
            return
        whole = read._replace(axes=self.axes)
        _, prepared, schema, names, _ = buffer._prepared.get((whole, choice)) or buffer._prepare_read(whole, choice)
        if self._out is None:
            output = prepared.allocate()
            self.batch = Batch(schema.fields(output.tensors), names, output, self._maker)
        else:
            output, self.batch = buffer._checked_output(self._out, prepared, self._maker), self._out
            self.batch._refilled(names, schema)
        self._time_axes = int(read.time_major)
        self._fields = {leaf.path: tensor.detach() for leaf, tensor in zip(schema.leaves, output.tensors, strict=False)}

    def take_attributes(self, part: Batch, index: Index, source: int) -> None:
        """Each section's follow its rows at once, so an error in a later read leaves no row with another's id."""
        batch, whole, own = self.batch, self.batch._output, part._output
        assert whole is not None and own is not None
        goals = batch._own_ids("goal_ids") if "goal_ids" in part._names else None
        sources = batch._own_ids("source")
        with torch.inference_mode():  # the one mode in which torch overwrites every kind of tensor
            for name in part._names:
                if name != "goal_ids":
                    held = "steps" if name == "lengths" else name
                    ahead = (slice(None),) * self._time_axes if name in ("mask", "first") else ()
                    whole.attribute_memory(held)[ahead + index] = own.attribute_memory(held)
            if goals is not None:
                goals[index] = part.goal_ids
            sources[index].fill_(source)


class Section(Batch):
    """An `out=` for one read. Kernels write straight to the whole batch wherever the section is one run of memory."""

    _output: Any

    def __init__(self, assembly: Assembly, index: Index) -> None:
        super().__init__({}, ())
        self._assembly, self._index, self._edited = assembly, index, True
        self._copies: list[tuple[Tensor, Tensor]] = []

    def output_for(self, buffer: "Reading", read: Read, choice: Choice | None, prepared: PreparedRead) -> Output:
        leaves = buffer._prepared[read, choice][2].leaves  # before the whole's read can push it out
        self._assembly.prepare(buffer, read, choice)
        views = [self._assembly.field_at(leaf.path, leaf.field.batch_dim, self._index) for leaf in leaves]
        direct = {at: view for at, view in enumerate(views) if _is_one_run(view)}
        output = self._output = prepared.allocate_around(direct)
        self._copies = [(view, output.tensors[at]) for at, view in enumerate(views) if at not in direct]
        return output

    def finish(self) -> None:
        for view, values in self._copies:
            with torch.inference_mode():
                view.copy_(values)
