"""Drawing and gathering, shared by every kind of buffer."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Output, PreparedRead, Read, Ring, Scalar
from gpureplay_kernels.layout import DRAW, FAULTS, GET, NO_WINDOWS, NOTHING_TO_DRAW
from gpureplay_kernels.streams import capturing

from .. import _memory
from .._batch import Batch
from .._errors import EmptyBufferError
from .._inputs.arguments import id_vector, scalar, whole_number
from .core import Core
from .prefetch import MOST_PREFETCH, Batches

KEPT_READS = 32
_mark_changed = torch.autograd.graph.increment_version


@between_graphs
def read_in_full(read: Callable[..., Batch], *arguments: Any, **options: Any) -> Batch:
    """A read for torch.compile, which cannot trace the making of an attribute on first use.

    Callers spell out `torch.compiler.is_dynamo_compiling()`: a function that never names torch is not traced.
    """
    batch = read(*arguments, **options)
    for name in batch._names:
        getattr(batch, name)
    return batch


class Reading(Core):
    sample: Callable[..., Batch]  # each kind of buffer has options of its own
    _attributes: ClassVar[tuple[tuple[str, ...], ...]]  # of its batches, without and with discounts

    def batches(
        self,
        batch_size: int,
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
        if sample_options.get("among") is not None:
            sample_options["among"] = id_vector("among", sample_options["among"], self._device)
        sample = functools.partial(self.sample, batch_size, **sample_options)
        with contextlib.suppress(EmptyBufferError):  # checks every other option, and draws nothing
            sample(among=torch.empty(0, dtype=torch.int64, device=self._device))
        destination = self._device if device is None else torch.empty(0, device=device).device
        return Batches(sample, self._device, destination, prefetch)

    def _entries(self, name: str, count: Any, least: int) -> int:
        return whole_number(name, count, least, _memory.MOST_BATCH_ROWS // self._settings.length)

    @between_graphs
    def _sample(self, read: Read, gamma: Scalar, beta: Any, among: Any, out: Batch | None) -> Batch:
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = scalar("beta", beta, math.inf, self._device)
        if among is not None:
            among = id_vector("among", among, self._device)
            if not among.numel():
                self._entries("batch_size", read.entries, 1)
                raise EmptyBufferError("there is nothing to draw: among is empty")
            if isinstance(out, Batch) and out._owner is self._lock and _overlap(among, out.ids):
                among = among.clone()
        return self._read(read, among, gamma, beta, out)

    @between_graphs
    def _get(self, ids: Any, gamma: Scalar, **options: Any) -> Batch:
        ids = id_vector("ids", ids, self._device)
        return self._read(Read(GET, ids.numel(), **options), ids, gamma, 0.0, None)

    def _read(self, read: Read, ids: Tensor | None, gamma: Scalar, beta: Scalar, out: Batch | None) -> Batch:
        with self._lock:
            prepared = self._prepared.get(read) or self._prepare(read)
            ring, schema = self._ring, self._schema
            assert ring is not None and schema is not None
            output = prepared.allocate() if out is None else self._refillable(out, prepared)
            ring.enter()
            if not self._has_drawn and read.mode == DRAW:
                self._require_something_to_draw(ring)
            if read.entries and prepared.run(output, ids, gamma, beta) & NOTHING_TO_DRAW:
                ring.header[FAULTS].bitwise_and_(~NOTHING_TO_DRAW)
                raise self._nothing_to_draw(ring)
            if out is None:
                return Batch(schema.fields(output.tensors), self._attributes[read.discounted], output, self._lock)
            out._refilled(
                self._attributes[read.discounted], None if schema.flat_names else schema.fields(output.tensors)
            )
            return out

    def _prepare(self, read: Read) -> PreparedRead:
        """Check all that the description alone decides. The result is kept under the whole of it."""
        name = "the number of ids" if read.mode == GET else "batch_size"
        self._entries(name, read.entries, int(read.mode != GET))
        ring = self._ring
        if ring is None:
            raise EmptyBufferError("there is nothing to read: no row has been added yet")
        needed = _memory.batch_bytes(ring.layout, read.entries)
        if needed > self._fitting_bytes and not capturing(self._device):
            _memory.require_memory(f"a batch of {read.entries:,}", needed, self._device, f"lower {name}")
            self._fitting_bytes = needed
        if len(self._prepared) >= KEPT_READS:
            self._prepared.clear()
        prepared = self._prepared[read] = ring.prepare(read)
        return prepared

    def _refillable(self, out: Batch, prepared: PreparedRead) -> Output:
        if not isinstance(out, Batch):
            raise TypeError(f"out must be a Batch that this buffer returned, got {type(out).__name__}")
        output, form = out._output, prepared.form
        if output is None or out._owner is not self._lock:
            raise ValueError("out must be a Batch that this buffer returned, got another buffer's, or a copy")
        if output.form is not form and output.form != form:
            raise ValueError(
                f"out holds a batch of {output.form.entries} (time_major={output.form.time_major}), "
                f"but this call needs {form.entries} (time_major={form.time_major})"
            )
        if not output.intact():
            raise ValueError("out cannot be refilled: one of its tensors was resized, transposed or moved in place")
        _mark_changed(output.tensors)  # so that autograd refuses a backward pass over the old rows
        return output

    def _require_something_to_draw(self, ring: Ring) -> None:
        if self._device.type == "meta" or capturing(self._device):  # neither can be waited for
            return
        if not ring.total_mass().item():
            raise self._nothing_to_draw(ring)
        self._has_drawn = True
        self._report_faults(ring)

    def _nothing_to_draw(self, ring: Ring) -> EmptyBufferError:
        if not ring.live_rows():
            reason = "the buffer is empty"
        elif ring.layout.boundary != NO_WINDOWS and not (ring.find(ring.live_ids()) >= 0).any():
            reason = f"no window of {ring.layout.length} steps is drawable yet"
        else:
            reason = "every priority is 0"
        return EmptyBufferError(f"there is nothing to draw: {reason}")


def _overlap(left: Tensor, right: Tensor) -> bool:
    return left.data_ptr() < right.data_ptr() + right.nbytes and right.data_ptr() < left.data_ptr() + left.nbytes
