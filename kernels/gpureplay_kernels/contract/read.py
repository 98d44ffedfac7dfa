"""What a read is, and what it fills."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..images import ImageCopy
from ..layout import (
    GET,
    Layout,
)
from .offsets import Offsets, ValidForm, offset_lead, split_valid
from .values import Scalar

Index: TypeAlias = tuple[int | slice, ...]


def behind(ahead: int, index: Index) -> Index:
    """An index of the batch axes, for a tensor that has so many other axes before them."""
    return (slice(None),) * ahead + index


class Read(NamedTuple):
    """The one description of a read. Only its ids, gamma and beta may change from call to call."""

    mode: int  # DRAW, GET, AMONG or BY_EPISODE
    axes: tuple[int, ...]  # of the entries, which are rows or windows
    time_major: bool = False
    n_step: int = 1
    discounted: bool = False  # whether there is a gamma, and so `discounts`
    uniform: bool = False  # a draw ignores priorities
    distinct: bool = False  # a draw is uniform and without replacement, or finds nothing if there are too few
    columns: tuple[int, ...] | None = None  # those to copy, ascending; None for all
    images: tuple[ImageCopy, ...] = ()  # those of them that are shifted or converted
    # For a GET that replaces a column of the latest read: that column, whose very shifts its images then get.
    replaces: int = -1
    offsets: tuple[Offsets, ...] = ()  # Their columns are neither summed nor taken from the last step.
    source: int = -1  # Unless it is negative, the read is for a `Section`, and this is every entry's `source`.


class Form(NamedTuple):
    """What a batch's memory looks like. Any read of the same form may refill it."""

    axes: tuple[int, ...]
    time_major: bool
    columns: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    valid: ValidForm

    @classmethod
    def of(cls, read: Read, layout: Layout) -> "Form":
        columns = tuple(range(len(layout.columns))) if read.columns is None else read.columns
        lead, converted = layout.lead(read.axes, read.time_major), {image.column: image.dtype for image in read.images}
        leads = {i: offset_lead(read.axes, each.axis, read.time_major) for each in read.offsets for i in each.columns}
        shapes = tuple(layout.columns[index].batch_shape(leads.get(index, lead)) for index in columns)
        dtypes = tuple(converted.get(index, layout.columns[index].dtype) for index in columns)
        return cls(read.axes, read.time_major, columns, shapes, dtypes, tuple((x.key, x.axis) for x in read.offsets))

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.dtypes, strict=True))


class Output(ABC):
    """The memory of a batch: a tensor for each of the form's columns, and its attributes.

    `ids`, `steps` and `weights` have the form's axes, and `mask` has the batch's row axes. Windows also have `first`,
    shaped like `mask`, and their `steps` are their lengths. Rows have `discounts`, [*axes, *reward_axes].
    A read with offsets has `valid`, bool [*axes, places], which only `split_valid` makes sense of.
    One with a `source` has that attribute too, which is like `ids`.
    """

    __slots__ = ("addresses", "form", "sizes", "tensors")
    form: Form
    tensors: list[Tensor]  # the columns', then those attributes that are tensors yet
    # The address and bytes of each tensor as it was made. Kernels write to these addresses.
    addresses: Sequence[int]
    sizes: list[int]

    @abstractmethod
    def attribute(self, name: str) -> Tensor:
        """The same tensor each time."""

    def valid(self) -> dict[Any, Tensor]:
        """For each key of the read's offsets, its part of that attribute."""
        return split_valid(self.attribute("valid"), self.form.valid, self.form.time_major)

    def traced_attribute(self, name: str) -> Tensor:
        """The same values, by steps that torch.compile can follow."""
        return self.attribute(name)

    def intact(self) -> bool:
        """Whether the tensors still are the memory that was allocated: users can change that in place."""
        for tensor, address, size in zip(self.tensors, self.addresses, self.sizes):  # noqa: B905
            if tensor.data_ptr() != address or tensor.nbytes != size or not tensor.is_contiguous():
                return False
        return True


class PreparedRead(ABC):
    """A `Read` made ready for one ring. It owns the form of its outputs, and its launches.

    All that it keeps is derived from the description, and all else is an argument of `run`. So no call can
    run with an earlier call's options.
    """

    def __init__(self, layout: Layout, read: Read) -> None:
        self.form, self.entries, self.images = Form.of(read, layout), math.prod(read.axes), read.images
        self.read, self._layout = read, layout
        self.shapes = [*self.form.shapes]  # A backend adds those of the attributes that are among an output's tensors.
        # A draw moves the random counter on anyway. So must a GET that shifts, or it would repeat its shifts.
        self.advance = int(read.mode == GET and read.replaces < 0 and any(image.shift for image in read.images))
        self.is_random = read.mode != GET or bool(self.advance)

    @abstractmethod
    def allocate(self) -> Output:
        """Uninitialized memory for a batch."""

    @abstractmethod
    def run(self, output: Output, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:
        """Draw or look up at least one entry, and gather it. Returns the faults, as `Ring.write` does.

        `ids` is int64 on the device, or None for DRAW and BY_EPISODE. A draw that finds rows advances DRAWS.
        """

    # The rest is for a `Section`.

    def axes_ahead(self) -> list[int | None]:
        """For each tensor of a new output, how many axes come before the batch's, or None if `joiner` copies it."""
        form = self.form
        ahead: list[int | None] = []
        for index, shape in zip(form.columns, form.shapes, strict=True):
            column = self._layout.columns[index]
            time_axes = len(shape) - len(column.out_shape) - len(form.axes)
            ahead.append(column.batch_dim + time_axes * form.time_major)
        return ahead

    @abstractmethod
    def allocate_one(self, place: int) -> Tensor:
        """Uninitialized memory for that one of an output's tensors."""

    @abstractmethod
    def output_at(self, addresses: list[int], whole: Output, first: int) -> Output:
        """A `SectionOutput` with its tensors at these addresses. Earlier sections have `first` of `whole`'s entries."""

    @abstractmethod
    def joiner(self, index: Index, whole: Output) -> Callable[[Any, Any], None] | None:
        """The function, if one is needed, that copies an output's other attributes to a larger one like `whole`."""
