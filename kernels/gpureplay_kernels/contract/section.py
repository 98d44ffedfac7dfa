"""A read that writes inside the output of a larger read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .read import Index, Output, PreparedRead, behind


class SectionOutput(Output):
    """Kernels need only its addresses. Its tensors are views of the larger output, which are made on first use."""

    section: "Section"
    whole: Output
    staged: dict[int, Tensor]  # These are the tensors, by their place, that have memory of their own.
    views: list[Tensor] | None

    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        if self.views is None:
            self.views = self.section.tensors(self.whole, self.staged)
        return self.views


class Section:
    """Where a read's entries lie in every larger output of one form. It is worked out once, from the first of them.

    Kernels write straight to each tensor whose section is one run of memory. The others are staged, and then copied.
    Every output is aligned alike, so the section's alignment never changes. But it may be less than 16 bytes, so no
    other output may be given to `prepared`.
    """

    def __init__(self, prepared: PreparedRead, whole: Output, order: Sequence[int], index: Index) -> None:
        """`order` has the place in `whole` of each of the read's columns, and `index` indexes its batch axes."""
        self.prepared, self._join = prepared, prepared.joiner(index, whole)
        axes, span = whole.form.axes, index[-1]
        assert isinstance(span, slice)
        self._first = span.start * math.prod(axes[:-1])
        self._offsets: list[tuple[int, int]] = []  # Each has a place in `whole`, and the bytes from its start.
        self._cuts: dict[int, tuple[tuple[int, ...], Index]] = {}  # Each has the whole's shape, and the section in it.
        self._staged: list[int] = []
        for at, ahead in enumerate(prepared.axes_ahead()):
            place = order[at] if at < len(order) else at
            self._offsets.append((place, 0))
            if ahead is not None:
                own = prepared.shapes[at]
                self._cuts[at] = (*own[:ahead], *axes, *own[ahead + len(prepared.form.axes) :]), behind(ahead, index)
            if ahead is not None and (view := self._view(whole, at)).is_contiguous():
                self._offsets[at] = place, view.data_ptr() - whole.addresses[place]
            else:
                self._staged.append(at)

    def _view(self, whole: Output, at: int) -> Tensor:
        shape, index = self._cuts[at]  # The user may have changed the tensor's shape in place, as by `unsqueeze_`.
        return whole.tensors[self._offsets[at][0]].detach().view(shape)[index]

    def tensors(self, whole: Output, staged: dict[int, Tensor]) -> list[Tensor]:
        return [staged[at] if at in staged else self._view(whole, at) for at in range(len(self._offsets))]

    def output_in(self, whole: Output) -> SectionOutput:
        starts, staged = whole.addresses, {}
        addresses = [starts[place] + offset for place, offset in self._offsets]
        for at in self._staged:
            staged[at] = self.prepared.allocate_one(at)
            addresses[at] = staged[at].data_ptr()
        output: SectionOutput = self.prepared.output_at(addresses, whole, self._first)  # type: ignore[assignment]
        output.section, output.whole, output.staged, output.views = self, whole, staged, None
        return output

    def finish(self, output: SectionOutput) -> None:
        """Copy to the larger output all that the read has written elsewhere."""
        for at in self._staged:
            if at in self._cuts:
                with torch.inference_mode():  # This is the one mode in which torch overwrites every kind of tensor.
                    self._view(output.whole, at).copy_(output.staged[at])
        if self._join is not None:
            self._join(output, output.whole)
