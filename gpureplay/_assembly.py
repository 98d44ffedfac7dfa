"""One batch that the reads of several buffers fill, each its own section."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Form, Output, PreparedRead
from gpureplay_kernels.contract.read import Index
from gpureplay_kernels.contract.section import Section, SectionOutput

from ._batch import Batch, BatchOwner
from ._schema.schema import Schema
from ._store import ReadInto, ReadPlan, Store
from ._store.plans import output_to_refill

KEPT_SECTIONS = 256  # This many are kept for each plan, and a batch needs one for each of its slices at most.


class _MadeAs:
    """The form of a whole batch, and the order of its leaves, which is that of the buffer that allocates it."""

    def __init__(self, schema: Schema, form: Form) -> None:
        self.schema, self.form = schema, form
        leaves = {leaf.path: rest for leaf, *rest in zip(schema.leaves, form.shapes, form.dtypes, strict=False)}
        self.by_path = form.axes, form.time_major, form.valid, leaves  # This is the same in any order.


class _Views(Mapping[Any, Any]):
    """The fields of a section. Only hindsight and a subclass's `sample` look at them, so they are made on first use."""

    __slots__ = ("_fields", "_output", "_schema")

    def __init__(self, schema: Schema, output: Output) -> None:
        self._schema, self._output = schema, output
        self._fields: Mapping[Any, Any] | None = None

    def __getitem__(self, name: Any) -> Any:
        if self._fields is None:
            self._fields = self._schema.fields(self._output.tensors)
        return self._fields[name]

    def __iter__(self) -> Iterator[Any]:
        yield from self._schema.nest

    def __len__(self) -> int:
        return len(self._schema.nest)


class Assembly(ReadInto):
    """The `out=` of each read in turn. The first allocates the whole batch, since its options decide the form."""

    batch: Batch
    place: tuple[int, ...]  # If it is not empty, the next read fills only this slice of the other batch axes.
    _output: SectionOutput  # This is that of the latest read.

    def __init__(self, axes: tuple[int, ...], owner: BatchOwner, out: Batch | None) -> None:
        """`out` is a batch to refill instead."""
        self.axes, self._owner, self._out = axes, owner, out
        self._whole: Output | None = None
        self.sampled: list[Store] = []  # It has a store once for each step that its random counter has moved on.

    def begin(self, store: Store, source: int, start: int) -> None:
        """The next reads are of this store, and their rows begin at `start` on the last batch axis."""
        self._store, self._source, self._start, self.place = store, source, start, ()

    def output_for(self, plan: ReadPlan) -> tuple[PreparedRead, Output]:
        # All that is worked out here lasts as long as the plan.
        if (kept := self._store.plans.get(plan.prepared)) is None:
            kept = self._store.plans[plan.prepared] = {}
        whole = self._whole or self._allocate(plan, kept)
        if plan.read.discounted:
            whole.attribute("discounts")  # A batch that was allocated without a gamma may have no room for them yet.
        key = self._made_as, self._source, self._start, self.place
        if (section := kept.get(key)) is None:
            if len(kept) > KEPT_SECTIONS:
                kept.clear()
            section = kept[key] = self._section(plan, whole)
        self._output = output = section.output_in(whole)
        self.fields = _Views(plan.schema, output)
        return section.prepared, output

    def _plan_whole(self, part: ReadPlan) -> tuple[PreparedRead, _MadeAs, tuple[str, ...]]:
        key = part.read._replace(axes=self.axes, source=0), part.choice
        plan = self._store.plans.get(key) or self._store.plan(*key)
        return plan.prepared, _MadeAs(plan.schema, plan.prepared.form), (*plan.attributes, "source")

    def _allocate(self, part: ReadPlan, kept: dict[Any, Any]) -> Output:
        prepared, made_as, names = kept.get(self.axes) or kept.setdefault(self.axes, self._plan_whole(part))
        if (batch := self._out) is None:
            whole: Output = prepared.allocate()
            batch = Batch(made_as.schema.fields(whole.tensors), names, whole, self._owner)
            batch.__dict__["_made_as"] = made_as
        else:
            held = getattr(batch, "_made_as", made_as)
            if held.by_path == made_as.by_path:
                made_as = held
            whole = output_to_refill(batch, made_as.form, self._owner, self._store.schema or made_as.schema)
            batch._refilled(names, made_as.schema)
        self.batch, self._whole, self._made_as = batch, whole, made_as
        return whole

    def _section(self, plan: ReadPlan, whole: Output) -> Section:
        *outer, count = plan.read.axes
        fits = (*self.axes[: len(self.place)], *outer) == self.axes[:-1] and self._start + count <= self.axes[-1]
        form = Form.of(plan.prepared.read._replace(axes=self.axes), plan.ring.layout)
        if not fits or _MadeAs(plan.schema, form).by_path != self._made_as.by_path:
            raise ValueError(
                f"buffers[{self._source}] reads other rows or fields than the batch has room for: its `sample` must "
                "pass batch_size on as it is, and give the same fields, shapes and dtypes as the other buffers'"
            )
        places = {leaf.path: place for place, leaf in enumerate(self._made_as.schema.leaves)}
        index: Index = (*self.place, *(slice(None) for _ in outer), slice(self._start, self._start + count))
        prepared = plan.ring.prepare(plan.prepared.read._replace(source=self._source))
        return Section(prepared, whole, [places[leaf.path] for leaf in plan.schema.leaves], index)

    def finish(self, part: Batch) -> None:
        """Call with each read's result at once, so that an error in a later one leaves no row with another's id."""
        section = self._output.section
        if section.prepared.is_random:
            self.sampled.append(self._store)
        section.finish(self._output)
        if "goal_ids" in part._names:
            self.take(self.batch._own_ids("goal_ids"), part.goal_ids)

    def take(self, attribute: Tensor, values: Tensor) -> None:
        """Copy the present store's values of an attribute that is shaped like `ids`."""
        with torch.inference_mode():  # This is the one mode in which torch overwrites every kind of tensor.
            attribute.view(self.axes)[..., self._start : self._start + values.shape[-1]] = values
