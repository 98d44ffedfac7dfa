"""The memory of a batch on a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..contract import Output
from ..contract.read import Index, behind
from ..contract.section import SectionOutput

# The attributes end an output's tensors. The last is the discounts of rows, or the `first` of windows.
# Only a read with offsets has `valid`, which comes before the others. A section's `source` comes before that.
PLACES = {"valid": -6, "ids": -5, "steps": -4, "weights": -3, "mask": -2, "discounts": -1, "first": -1}


class GpuOutput(Output):
    """Rows that were read without a gamma have no discounts yet, and their mask stands in, without a size."""

    __slots__ = ("make_last",)
    make_last: Callable[[], Tensor] | None

    def attribute(self, name: str) -> Tensor:
        if self.make_last is not None and name == "discounts":
            with torch.inference_mode(self.tensors[-1].is_inference()):
                last = self.make_last()
            addresses, sizes = (*self.addresses[:-1], last.data_ptr()), [*self.sizes, last.nbytes]
            self.tensors[-1], self.addresses, self.sizes, self.make_last = last, addresses, sizes, None
        return self.tensors[len(self.form.columns) if name == "source" else PLACES[name]]


class GpuSectionOutput(SectionOutput, GpuOutput):
    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        views = super().tensors
        return views if self.make_last is None else [*views, views[-1]]


def copy_valid(index: Index, section: Output, whole: Output) -> None:
    """Copy a section's `valid` to these entries of the whole batch's."""
    parts = zip(whole.form.valid, section.valid().values(), whole.valid().values(), strict=True)
    with torch.inference_mode():  # This is the one mode in which torch overwrites every kind of tensor.
        for (_, axis), own, all_entries in parts:
            all_entries[behind(len(axis) * whole.form.time_major, index)] = own
