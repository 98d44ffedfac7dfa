"""Drawing and gathering, shared by every kind of buffer."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs, increment_versions, keep_with_graph
from gpureplay_kernels.contract import Form, Output, PreparedRead, Read, Ring, Scalar
from gpureplay_kernels.layout import AMONG, CROSS, FAULTS, GET, NO_WINDOWS, NOTHING_TO_DRAW, READ_LANES, Layout
from gpureplay_kernels.streams import capturing

from .. import _memory
from .._batch import Batch, Maker
from .._errors import EmptyBufferError
from .._inputs.arguments import scalar, whole_number
from .._inputs.ids import shaped_ids
from .._schema import nesting, unsettled
from .._schema.names import as_paths
from .._schema.schema import Schema
from .._schema.selection import Choice, select
from .._tracing import read_in_full as read_in_full  # for the wrappers
from .assembly import Section
from .core import Core
from .prefetch import MOST_PREFETCH, Batches

KEPT_READS = 32
# Finding a description again is quicker than making it. Its arguments must be checked already.
described = functools.lru_cache(256)(Read)
MOST_BATCH_AXES = 8


class Reading(Core):
    sample: Callable[..., Batch]  # each kind of buffer has options of its own
    _batch_attribute_names: ClassVar[tuple[tuple[str, ...], ...]]  # of its batches, without and with discounts

    def batches(
        self,
        batch_size: int | tuple[int, ...],
        *,
        prefetch: int = 2,
        device: torch.device | str | int | None = None,
        **sample_options: Any,
    ) -> Batches:
        """An endless iterator over `sample(batch_size, **sample_options)`, drawn ahead on a thread.

        Use it in a `with` block or call its `close`; dropping it ends the thread too. An error in
        sampling is raised by `next`, and the `next` after that tries again.

        Args:
            prefetch: How many batches to keep ready. They do not see later writes or priorities.
            device: Where batches arrive; None is the buffer's device. From the CPU to a GPU they go
                through pinned memory, on a side stream.
        """
        prefetch = whole_number("prefetch", prefetch, 1, MOST_PREFETCH)
        if sample_options.pop("out", None) is not None:
            raise ValueError("batches takes no out=, since several batches are alive at once")
        if not isinstance(sample_options.get("fields"), str | None):  # an iterator would serve one batch
            sample_options["fields"] = as_paths("fields", sample_options["fields"])
        if sample_options.get("among") is not None:
            sample_options["among"] = shaped_ids("among", sample_options["among"], self._device)[0]
        sample = functools.partial(self.sample, batch_size, **sample_options)
        with contextlib.suppress(EmptyBufferError):  # checks every other option, and draws nothing
            sample(among=torch.empty(0, dtype=torch.int64, device=self._device))
        destination = self._device if device is None else torch.empty(0, device=device).device
        return Batches(sample, self._device, destination, prefetch, self._refuse_nesting)

    def _refuse_nesting(self) -> None:
        """Waiting for a thread that needs the lock, from inside a call that holds it, would never end."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._alone()

    def _batch_axes(self, batch_size: Any) -> tuple[int, ...]:
        """Their product is checked when the read is prepared."""
        sizes = batch_size if isinstance(batch_size, tuple | list) else [batch_size]
        if not 0 < len(sizes) <= MOST_BATCH_AXES:
            raise ValueError(f"batch_size must be a number, or a tuple of 1 to {MOST_BATCH_AXES}, got {batch_size!r}")
        return tuple(
            whole_number("batch_size", size, 1, _memory.MOST_BATCH_ROWS // self._settings.length) for size in sizes
        )

    @between_graphs
    def _sample(
        self, read: Read, choice: Choice | None, gamma: Scalar, beta: Any, among: Any, out: Batch | None
    ) -> Batch:
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = scalar("beta", beta, math.inf, self._device)
        ids = None if among is None else shaped_ids("among", among, self._device)[0]
        return self._read(read, choice, ids, gamma, beta, out)

    @between_graphs
    def _get(self, ids: Any, choice: Choice | None, gamma: Scalar, out: Batch | None, **options: Any) -> Batch:
        ids, axes = shaped_ids("ids", ids, self._device)
        if isinstance(out, Batch) and out._output is not None and out._output.form.axes == (*axes, 1):
            axes = (*axes, 1)  # the ids of a batch of (N, 1) fit that batch
        return self._read(Read(GET, axes, **options), choice, ids, gamma, 0.0, out)

    def _read(
        self, read: Read, choice: Choice | None, ids: Tensor | None, gamma: Scalar, beta: Scalar, out: Batch | None
    ) -> Batch:
        with self._lock:
            if self._in_quick_call or self._call_guard.locked() or self._copy_origin.lineage is not None:
                self._reading()
            try:
                self._in_quick_call = True
                found = self._prepared.get((read, choice)) or self._prepare_read(read, choice)
                ring, prepared, schema, attributes, depends_on_episodes = found
                if ids is not None and read.mode == AMONG and ids.numel() < (prepared.entries if read.distinct else 1):
                    reason = (
                        f"among has {ids.numel():,} ids, too few for replace=False" if ids.numel() else "among is empty"
                    )
                    raise EmptyBufferError(f"there is nothing to draw: {reason}")
                if out is None:
                    output = prepared.allocate()
                elif type(out) is Section:
                    output = out.output_for(self, read, choice, prepared)
                else:
                    output = self._checked_output(out, prepared, self._maker)
                ring.enter()
                if depends_on_episodes and not ring.is_linked:
                    self._stream_check.before_read(ring, self._settings)
                if out is not None and ring.table.streams.is_captured:
                    keep_with_graph(out, self._device)
                if ids is None:
                    if self._known_drawable < (prepared.entries if read.distinct else 1):
                        self._require_something_to_draw(ring, read)
                elif out is not None and _overlaps(ids, output):
                    ids = ids.clone()
                if prepared.entries and prepared.run(output, ids, gamma, beta) & NOTHING_TO_DRAW:
                    ring.header[FAULTS].bitwise_and_(~NOTHING_TO_DRAW)
                    raise self._nothing_to_draw(ring, read)
                self._in_quick_call = False
            except BaseException:
                self._in_quick_call = False
                raise
            if out is None:
                return Batch(schema.fields(output.tensors), attributes, output, self._maker)
            out._refilled(attributes, schema)
            return out

    def _prepare_read(
        self, read: Read, choice: Choice | None
    ) -> tuple[Ring, PreparedRead, Schema, tuple[str, ...], bool]:
        """Check and work out all that the arguments decide. The result is kept under all of them.

        It ends with the names of a batch's attributes, and whether the read depends on episodes.
        """
        name, most = "the number of ids" if read.mode == GET else "batch_size", _memory.MOST_BATCH_ROWS
        entries = whole_number(name, math.prod(read.axes), int(read.mode != GET), most // self._settings.length)
        if read.distinct and not read.uniform and self._settings.priority is not None:
            raise ValueError("replace=False draws every row equally often, so with priorities it needs uniform=True")
        ring, schema = self._ring, self._schema
        if ring is None or schema is None:
            raise EmptyBufferError("there is nothing to read: no row has been added yet")
        chosen, schema = (read, schema) if choice is None else select(read, choice, schema, ring.layout)
        depends_on_episodes = self._check_roles(chosen, ring.layout)
        # A row's plan takes a word a lane, and an entry's attributes and scratch about 64 bytes.
        needed = Form.of(chosen, ring.layout).nbytes + entries * (ring.layout.length * 8 * READ_LANES + 64)
        if needed > self._fitting_bytes and not capturing(self._device):
            _memory.require_memory(f"a batch of {entries:,}", needed, self._device, f"lower {name}")
            self._fitting_bytes = needed
        if len(self._prepared) >= KEPT_READS:
            self._prepared.clear()
        result = self._prepared[read, choice] = (
            ring,
            ring.prepare(chosen),
            schema,
            self._batch_attribute_names[read.discounted],
            depends_on_episodes,
        )
        return result

    def _check_roles(self, read: Read, layout: Layout) -> bool:
        """Whether the read depends on episodes. If so, it is refused while the role of a field is in doubt."""
        assert self._schema is not None
        settings, leaves, frames = self._settings, self._schema.leaves, layout.frames
        columns = layout.columns if read.columns is None else [layout.columns[index] for index in read.columns]
        builds_stacks = bool(frames and not frames.stacked and frames.stack > 1) and any(c.framed for c in columns)
        if builds_stacks or read.n_step > 1 or layout.boundary not in (NO_WINDOWS, CROSS):
            unsettled.require_known_boundaries(settings, leaves)
            if read.discounted:
                unsettled.require_known_discount(settings, leaves)
            if read.n_step > 1:
                unsettled.require_known_steps(settings, leaves)
            return True
        return layout.boundary == CROSS

    def _checked_output(self, out: Batch, prepared: PreparedRead, maker: Maker) -> Output:
        if not isinstance(out, Batch):
            raise TypeError(f"out must be a Batch that this buffer returned, got {type(out).__name__}")
        output, form = out._output, prepared.form
        if output is None or out._owner is not maker:
            kind = "buffer" if maker is self._maker else "Mix"
            raise ValueError(f"out must be a Batch that this {kind} returned, got another buffer's, or a copy")
        if output.form is not form and output.form != form:
            raise ValueError(self._misfit(output.form, form))
        if not output.intact():
            raise ValueError("out cannot be refilled: one of its tensors was resized, transposed or moved in place")
        increment_versions(output.tensors)  # so that autograd refuses a backward pass over the old rows
        return output

    def _misfit(self, held: Form, needed: Form) -> str:
        def size(form: Form) -> str:
            return f"{' x '.join(map(str, form.axes))} (time_major={form.time_major})"

        def fields(form: Form) -> list[str]:
            assert self._schema is not None
            columns = zip(form.columns, form.dtypes, strict=True)
            leaves = self._schema.leaves
            return [nesting.describe(leaves[i].path, dtype, leaves[i].shape) for i, dtype in columns if i < len(leaves)]

        if size(held) != size(needed):
            return f"out holds a batch of {size(held)}, but this call needs {size(needed)}"
        return f"out holds {fields(held)}, but this call's fields and images give {fields(needed)}"

    def _require_something_to_draw(self, ring: Ring, read: Read) -> None:
        """Waits for the device, unless the draw is being captured."""
        if ring.table.streams.is_captured:
            return
        total = ring.drawn_from(read).total_mass().item()  # Without priorities, this is the count of entries.
        if total <= (math.prod(read.axes) - 1 if read.distinct else 0):
            raise self._nothing_to_draw(ring, read)
        self._known_drawable = total if read.distinct else 1
        self._report_faults(ring)

    def _nothing_to_draw(self, ring: Ring, read: Read) -> EmptyBufferError:
        ring = ring.drawn_from(read)
        layout = ring.layout
        if not ring.live_rows():
            reason = "the buffer is empty"
        elif read.distinct and (drawable := int(ring.total_mass())):
            kind = "rows" if layout.boundary == NO_WINDOWS else "drawable windows"
            reason = f"replace=False needs {math.prod(read.axes):,} {kind}, and the buffer has {drawable:,}"
        elif layout.boundary == NO_WINDOWS:
            reason = "every priority is 0"
        else:  # telling the two apart would take a pass over the buffer
            reason = f"no window of {layout.length} steps is drawable yet"
            reason += ", or every priority is 0" * (layout.prioritized and not layout.eps)
        return EmptyBufferError(f"there is nothing to draw: {reason}")


def _overlaps(ids: Tensor, output: Output) -> bool:
    """Whether the ids lie in a tensor that the read would overwrite, such as the batch's own `ids`."""
    start = ids.data_ptr()
    stop = start + ids.nbytes
    return any(at < stop and start < at + size for at, size in zip(output.addresses, output.sizes, strict=True))
