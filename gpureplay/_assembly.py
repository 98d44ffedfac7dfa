"""One batch that the reads of several buffers fill, each its own section."""

import torch
from torch import Tensor

from gpureplay_kernels.contract import Form, Output
from gpureplay_kernels.layout import GET

from ._batch import Batch, BatchOwner
from ._options import Path
from ._schema.schema import Schema
from ._store import ReadInto, ReadPlan, Store
from ._store.plans import output_to_refill

Index = tuple[int | slice, ...]  # It indexes the batch axes.
_ALIGNMENT = 16  # This is the widest store of a kernel, in bytes.


def _is_one_run(view: Tensor) -> bool:
    return view.is_contiguous() and not view.data_ptr() % _ALIGNMENT


def _by_path(schema: Schema, form: Form) -> tuple[object, ...]:
    """A batch's form, whatever the order of its leaves."""
    leaves = {leaf.path: rest for leaf, *rest in zip(schema.leaves, form.shapes, form.dtypes, strict=False)}
    return form.axes, form.time_major, form.valid, leaves


class Assembly:
    """The first read allocates the whole batch, since its options decide the form. `out` is one to refill instead."""

    batch: Batch

    def __init__(self, axes: tuple[int, ...], owner: BatchOwner, out: Batch | None) -> None:
        self.axes, self._owner, self._out = axes, owner, out
        self._fields: dict[Path, Tensor] = {}
        self._time_axes: tuple[slice, ...] | None = None  # These come ahead of the batch axes.
        self.sampled: list[Store] = []  # It has a store once for each step that its random counter has moved on.

    def views(self, store: Store, plan: ReadPlan, index: Index) -> list[Tensor]:
        """For each leaf that the read gives, its section of the whole batch."""
        if self._time_axes is None:
            self._allocate(store, plan)
            self._time_axes = (slice(None),) * plan.read.time_major
        views, columns = [], plan.ring.layout.columns
        for leaf, column in zip(plan.schema.leaves, plan.prepared.form.columns, strict=False):
            whole = self._fields[leaf.path]
            time_axes = self._time_axes and self._time_axes_of(whole.ndim - len(columns[column].out_shape))
            views.append(whole[(slice(None),) * leaf.field.batch_dim + time_axes + index])
        return views

    def _time_axes_of(self, row_axes: int) -> tuple[slice, ...]:
        """A single offset adds no axis."""
        assert self._time_axes is not None
        return self._time_axes[: row_axes - len(self.axes)]

    def _allocate(self, store: Store, part: ReadPlan) -> None:
        key = part.read._replace(axes=self.axes), part.choice
        whole = store.plans.get(key) or store.plan(*key)
        schema, form = whole.schema, whole.prepared.form
        if self._out is None:
            output = whole.prepared.allocate()
            self.batch = Batch(schema.fields(output.tensors), whole.attributes, output, self._owner)
            vars(self.batch)["_made_as"] = schema, form
        else:
            made_as = getattr(self._out, "_made_as", None)
            if made_as is not None and _by_path(*made_as) == _by_path(schema, form):
                schema, form = made_as  # A buffer with another order of fields may have allocated it.
            output = output_to_refill(self._out, form, self._owner, store.schema or schema)
            self.batch = self._out
            self.batch._refilled(whole.attributes, schema)
        self._fields = {leaf.path: x.detach() for leaf, x in zip(schema.leaves, output.tensors, strict=False)}

    def take_attributes(self, part: Batch, index: Index, source: int) -> None:
        """Each section's follow its rows at once, so an error in a later read leaves no row with another's id."""
        batch, whole, own = self.batch, self.batch._output, part._output
        assert whole is not None and own is not None and self._time_axes is not None
        goals = batch._own_ids("goal_ids") if "goal_ids" in part._names else None
        sources = batch._own_ids("source")
        with torch.inference_mode():  # This is the one mode in which torch overwrites every kind of tensor.
            for name in part._names:
                if name == "valid":
                    for key, values in part.valid.items():
                        batch.valid[key][self._time_axes_of(values.ndim) + index] = values
                elif name != "goal_ids":
                    held = "steps" if name == "lengths" else name
                    ahead = self._time_axes if name in ("mask", "first") else ()
                    whole.attribute_memory(held)[ahead + index] = own.attribute_memory(held)
            if goals is not None:
                goals[index] = part.goal_ids
            sources[index].fill_(source)


class Section(ReadInto):
    """Kernels write straight to the whole batch where the section is one run of memory. `finish` copies the rest."""

    def __init__(self, assembly: Assembly, store: Store, index: Index) -> None:
        self._assembly, self._store, self._index = assembly, store, index
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._is_random = False

    def output_for(self, plan: ReadPlan) -> Output:
        views = self._assembly.views(self._store, plan, self._index)
        direct = {at: view for at, view in enumerate(views) if _is_one_run(view)}
        output = plan.prepared.allocate_around(direct)
        self._is_random = plan.read.mode != GET or bool(plan.prepared.advance)
        self._copies = [(view, output.tensors[at]) for at, view in enumerate(views) if at not in direct]
        return output

    def finish(self) -> None:
        self._assembly.sampled += [self._store] * self._is_random
        for view, values in self._copies:
            with torch.inference_mode():
                view.copy_(values)
