"""One batch that the reads of several buffers fill, each its own section."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Form, Output, PreparedRead
from gpureplay_kernels.contract.section import Section, SectionOutput

from ._batch import Batch, BatchOwner
from ._schema.schema import Schema
from ._store import ReadInto, ReadPlan, Store
from ._store.plans import output_to_refill

KEPT_SECTIONS = 256  # This many are kept for each plan, and a batch needs one for each of its slices at most.


def _by_path(schema: Schema, form: Form) -> tuple[object, ...]:
    """A batch's form, whatever the order of its leaves."""
    leaves = {leaf.path: rest for leaf, *rest in zip(schema.leaves, form.shapes, form.dtypes, strict=False)}
    return form.axes, form.time_major, form.valid, leaves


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
        return iter(self._schema.nest)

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
        key = self.axes, self._schema, self._source, self._start, self.place
        if (section := kept.get(key)) is None:
            if len(kept) > KEPT_SECTIONS:
                kept.clear()
            section = kept[key] = self._section(plan, whole)
        self._output = output = section.output_in(whole)
        self.fields = _Views(plan.schema, output)
        return section.prepared, output

    def _allocate(self, part: ReadPlan, kept: dict[Any, Any]) -> Output:
        if (plan := kept.get(self.axes)) is None:
            plan = self._store.plan(part.read._replace(axes=self.axes, source=0), part.choice)
            plan = kept[self.axes] = plan._replace(attributes=(*plan.attributes, "source"))
        schema, form = made_as = plan.schema, plan.prepared.form
        if self._out is None:
            whole = plan.prepared.allocate()
            self.batch = Batch(schema.fields(whole.tensors), plan.attributes, whole, self._owner)
            self.batch.__dict__["_made_as"] = made_as
        else:
            held = getattr(self._out, "_made_as", made_as)
            if held == made_as or _by_path(*held) == _by_path(*made_as):
                schema, form = held  # A buffer with another order of fields may have allocated it.
            whole = output_to_refill(self._out, form, self._owner, self._store.schema or schema)
            if plan.read.discounted:
                whole.attribute("discounts")  # A batch that was read without a gamma may have no room for them yet.
            self.batch = self._out
            self.batch._refilled(plan.attributes, schema)
        self._whole, self._schema = whole, schema
        return whole

    def _section(self, plan: ReadPlan, whole: Output) -> Section:
        places = {leaf.path: place for place, leaf in enumerate(self._schema.leaves)}
        span = slice(self._start, self._start + plan.read.axes[-1])
        index = self.place or (slice(None),) * (len(self.axes) - 1)
        prepared = plan.ring.prepare(plan.prepared.read._replace(source=self._source))
        return Section(prepared, whole, [places[leaf.path] for leaf in plan.schema.leaves], (*index, span))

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
            attribute[..., self._start : self._start + values.shape[-1]] = values
