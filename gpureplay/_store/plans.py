"""What is checked and worked out once for each kind of read, and the checks of a batch that is to be refilled."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gpureplay_kernels.compat.torch import increment_versions
from gpureplay_kernels.contract import Form, Output, PreparedRead, Read, Ring
from gpureplay_kernels.layout import (
    AMONG,
    BY_EPISODE,
    CROSS,
    ENDED,
    GET,
    NO_WINDOWS,
    READ_LANES,
    TERMINATED,
    VERBATIM,
    Layout,
)

from .._batch import Batch, BatchOwner
from .._errors import EmptyBufferError
from .._memory import MOST_BATCH_ROWS
from .._schema import nesting, unsettled
from .._schema.schema import Schema
from .._schema.selection import Choice
from .._schema.settings import Settings


class ReadPlan(NamedTuple):
    read: Read  # This and `choice` are as they were asked for.
    choice: Choice | None
    ring: Ring
    prepared: PreparedRead
    schema: Schema  # It has only the leaves that the batch holds.
    attributes: tuple[str, ...]
    depends_on_episodes: bool


class ReadInto:
    """An `out=` that has a read write to views of other tensors. The read returns a new batch over them."""

    fields: Mapping[Any, Any]  # These are that batch's.

    def output_for(self, plan: ReadPlan) -> tuple[PreparedRead, Output]:
        """The read to run in place of the plan's, and its output. It is called inside the read."""
        raise NotImplementedError


def bytes_needed(read: Read, layout: Layout) -> int:
    """Those of a batch and its scratch. A row's plan takes a word a lane, and an entry takes about 64 bytes more."""
    entries, rows = math.prod(read.axes), layout.length + sum(len(each.steps) for each in read.offsets)
    for each in read.offsets:
        if entries * len(each.steps) > MOST_BATCH_ROWS:
            raise ValueError(
                f"offsets[{each.key!r}] has {len(each.steps):,} steps, so a batch may have at most "
                f"{MOST_BATCH_ROWS // len(each.steps):,} entries, got {entries:,}"
            )
    form = Form.of(read, layout)
    return form.nbytes + entries * (rows * 8 * READ_LANES + 64 + _staged_bytes(read, form, layout))


def _staged_bytes(read: Read, form: Form, layout: Layout) -> int:
    """For each entry, at most. A GPU holds offloaded rows as they are stored, before it converts them."""
    pictured, columns = {image.column for image in read.images}, layout.columns
    converted = (i for i in form.columns if i in pictured or (columns[i].framed and columns[i].decode != VERBATIM))
    staged = {index: columns[index] for index in converted if columns[index].offloaded}
    rows = max([layout.length, *(len(each.steps) for each in read.offsets if staged.keys() & each.columns)])
    return rows * sum(column.pieces * column.piece_elements * column.stored.itemsize for column in staged.values())


def check_roles(read: Read, settings: Settings, schema: Schema, layout: Layout) -> bool:
    """Whether the read depends on episodes. If so, it is refused while the role of a field is in doubt."""
    frames = layout.frames
    columns = layout.columns if read.columns is None else [layout.columns[index] for index in read.columns]
    builds_stacks = bool(frames and not frames.stacked and frames.stack > 1) and any(c.framed for c in columns)
    stops_at_flags = bool(read.offsets) if layout.boundary == NO_WINDOWS else layout.boundary != CROSS
    draws_by_them = read.mode == BY_EPISODE or (layout.has_horizon and read.mode != GET)
    if builds_stacks or stops_at_flags or read.n_step > 1 or draws_by_them:
        unsettled.require_known_boundaries(settings, schema.leaves)
        if read.discounted:
            unsettled.require_known_discount(settings, schema.leaves)
        if read.n_step > 1:
            unsettled.require_known_steps(settings, schema.leaves)
        return True
    if layout.boundary == CROSS:
        unsettled.require_comparable(settings, schema.leaves)
    return layout.boundary == CROSS


def output_to_refill(out: Batch, form: Form, owner: BatchOwner, schema: Schema) -> Output:
    """The memory behind `out`, which must be `owner`'s and have this form. `schema` has all the buffer's leaves."""
    if not isinstance(out, Batch):
        raise TypeError(f"out must be a Batch that this buffer returned, got {type(out).__name__}")
    output = out._output
    if output is None or out._owner is not owner:
        raise ValueError(f"out must be a Batch that this {owner.kind} returned, got another buffer's, or a copy")
    if output.form is not form and output.form != form:
        raise ValueError(_misfit(output.form, form, schema))
    if not output.intact():
        raise ValueError("out cannot be refilled: one of its tensors was resized, transposed or moved in place")
    increment_versions(output.tensors)  # Autograd then refuses a backward pass over the old rows.
    return output


def _misfit(held: Form, needed: Form, schema: Schema) -> str:
    def size(form: Form) -> str:
        return f"{' x '.join(map(str, form.axes))} (time_major={form.time_major})"

    def fields(form: Form) -> list[str]:
        columns, leaves = zip(form.columns, form.dtypes, strict=True), schema.leaves
        return [nesting.describe(leaves[i].path, dtype, leaves[i].shape) for i, dtype in columns if i < len(leaves)]

    if size(held) != size(needed):
        return f"out holds a batch of {size(held)}, but this call needs {size(needed)}"
    if held.valid != needed.valid:
        axes = [{key: list(axis) for key, axis in form.valid} for form in (held, needed)]
        return f"out holds offsets that add the axes {axes[0]}, but this call's add {axes[1]}: drop out="
    return f"out holds {fields(held)}, but this call's fields and images give {fields(needed)}"


def overlaps(ids: Tensor, output: Output) -> bool:
    """Whether the ids lie in a tensor that the read would overwrite, such as the batch's own `ids`."""
    start = ids.data_ptr()
    stop = start + ids.nbytes
    return any(at < stop and start < at + size for at, size in zip(output.addresses, output.sizes, strict=False))


def nothing_to_draw(ring: Ring, read: Read) -> EmptyBufferError:
    """The error, with its cause. It synchronizes."""
    ring = ring.drawn_from(read)
    layout, needed = ring.layout, math.prod(read.axes)
    kind = "live " * (read.mode == AMONG) + "rows" if layout.boundary == NO_WINDOWS else "drawable windows"
    if layout.has_horizon:
        kind = f"rows that can be drawn with horizon={layout.horizon}"
    if not ring.live_rows():
        reason = "the buffer is empty"
    elif read.mode == AMONG:
        reason = (
            f"replace=False needs {needed:,} {kind}, and among has fewer" if read.distinct else f"among has no {kind}"
        )
    elif read.distinct and (drawable := int(ring.total_mass())):
        reason = f"replace=False needs {needed:,} {kind}, and the buffer has {drawable:,}"
    elif not layout.counts_steps:
        reason = "every priority is 0"
    else:  # Telling the two apart would take a pass over the buffer.
        reason = f"no window of {layout.length} steps is drawable yet"
        if layout.has_horizon:
            besides = {ENDED: ", and none is over", TERMINATED: ", and none has terminated"}.get(layout.short, "")
            reason = f"no episode has the {layout.horizon} live rows that horizon={layout.horizon} needs{besides}"
        reason += ", or every priority is 0" * (layout.prioritized and not layout.eps and read.mode != BY_EPISODE)
    return EmptyBufferError(f"there is nothing to draw: {reason}")
