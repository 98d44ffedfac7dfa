"""The operations that a backend implements, and the state that they share.

Callers validate every argument but ids, which kernels check, and serialize calls on one object.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .images import ImageCopy
from .layout import (
    ALPHA,
    CURSOR_WORDS,
    EPS,
    EVEN_ROWS,
    FIRST,
    FLOOR,
    GET,
    HEAD,
    HEADER_WORDS,
    LARGEST,
    LIVE_SUM,
    NEXT_MARK,
    PAD,
    SEED,
    TAIL,
    Column,
    Layout,
    level_sizes,
)
from .streams import StreamOrder

# The rows of one column, already of its stored dtype: a contiguous tensor on the buffer's device, a host
# array with any strides, or one number for every element. Only dtypes that NumPy has come from the host.
Source: TypeAlias = Tensor | NDArray[Any] | float
# A number, or a one-element float32 or float64 tensor on the device, to be read when the kernel runs.
Scalar: TypeAlias = float | Tensor

NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


class Read(NamedTuple):
    """The one description of a read. Only its ids, gamma and beta may change from call to call."""

    mode: int  # DRAW, GET or AMONG
    axes: tuple[int, ...]  # of the entries, which are rows or windows
    time_major: bool = False
    n_step: int = 1
    discounted: bool = False  # whether there is a gamma, and so `discounts`
    columns: tuple[int, ...] | None = None  # those to copy, ascending; None for all
    images: tuple[ImageCopy, ...] = ()  # those of them that are shifted or converted


class Form(NamedTuple):
    """What a batch's memory looks like. Any read of the same form may refill it."""

    axes: tuple[int, ...]
    time_major: bool
    columns: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, read: Read, layout: Layout) -> "Form":
        columns = tuple(range(len(layout.columns))) if read.columns is None else read.columns
        lead, converted = layout.lead(read.axes, read.time_major), {image.column: image.dtype for image in read.images}
        shapes = tuple(layout.columns[index].batch_shape(lead) for index in columns)
        dtypes = tuple(converted.get(index, layout.columns[index].dtype) for index in columns)
        return cls(read.axes, read.time_major, columns, shapes, dtypes)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(self.shapes, self.dtypes, strict=True))


class Output(ABC):
    """The memory of a batch: a tensor for each of the form's columns, and its attributes.

    `ids`, `steps` and `weights` have the form's axes, and `mask` has the batch's row axes. Windows also have `first`,
    shaped like `mask`, and their `steps` are their lengths. Rows have `discounts`, [*axes, *reward_axes].
    """

    __slots__ = ("addresses", "form", "sizes", "tensors")
    form: Form
    tensors: list[Tensor]  # the columns', then those attributes that are tensors yet
    # The address and bytes of each tensor as it was made. Kernels write to these addresses.
    addresses: list[int]
    sizes: list[int]

    @abstractmethod
    def attribute(self, name: str) -> Tensor:
        """The same tensor each time."""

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
        # A draw moves the random counter on anyway. So must a GET that shifts, or it would repeat its shifts.
        self.advance = int(read.mode == GET and any(image.shift for image in read.images))

    @abstractmethod
    def allocate(self) -> Output:
        """Uninitialized memory for a batch."""

    @abstractmethod
    def run(self, output: Output, ids: Tensor | None, gamma: Scalar, beta: Scalar) -> int:
        """Draw or look up at least one entry, and gather it. Returns the faults, as `Ring.write` does.

        `ids` is int64 on the device, or None for DRAW. A draw that finds rows advances DRAWS.
        """


class Table(ABC):
    """Slots that each hold one row of every column, and the two copies in and out of them."""

    def __init__(
        self, columns: Sequence[Column], slots: int, frame_slots: int, device: torch.device, memory: Tensor | None
    ) -> None:
        """`memory` is uint8, of `bytes_needed`. It may be shared with tables in other processes."""
        self.columns = columns
        self.device = device
        places, size, offloaded_size = self.arrange(columns, slots, frame_slots)
        offloaded = [self.allocate_offloaded(offloaded_size, device)] if any(c.offloaded for c in columns) else []
        self.memory = self.allocate(size, device) if memory is None else memory
        blocks = [self.memory, *offloaded]
        self.streams = StreamOrder(device, [*blocks])
        # uint8 [slots or frame slots, slot_bytes] for each column.
        self.stores = [
            blocks[c.offloaded][offset:].as_strided((frame_slots if c.framed else slots, c.slot_bytes), (pitch, 1))
            for c, (offset, pitch) in zip(columns, places, strict=True)
        ]

    @classmethod
    def bytes_needed(cls, columns: Sequence[Column], slots: int, frame_slots: int = 0) -> int:
        return sum(cls.arrange(columns, slots, frame_slots)[1:])

    @classmethod
    def arrange(cls, columns: Sequence[Column], slots: int, frame_slots: int) -> tuple[list[tuple[int, int]], int, int]:
        """Each column's byte offset and slot pitch, the bytes on the device, and the bytes that are offloaded."""
        packed = cls.packed(columns)
        record = sum(columns[index].slot_bytes for index in packed)
        places: dict[int, tuple[int, int]] = {}
        size = 0
        for index in packed:
            places[index] = (size, record)
            size += columns[index].slot_bytes
        sizes = [size * slots, 0]
        for index, column in enumerate(columns):
            if index not in places and column.frames_of < 0:
                start = sizes[column.offloaded] + -sizes[column.offloaded] % 256
                places[index] = (start, column.slot_bytes)
                sizes[column.offloaded] = start + column.slot_bytes * (frame_slots if column.framed else slots)
        return [places[i if c.frames_of < 0 else c.frames_of] for i, c in enumerate(columns)], sizes[0], sizes[1]

    @staticmethod
    def packed(columns: Sequence[Column]) -> list[int]:
        """The columns that lie side by side in one record a slot. The others have an array each."""
        return []

    @staticmethod
    def allocate(size: int, device: torch.device) -> Tensor:
        """Uninitialized bytes, aligned to at least 64."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    @classmethod
    def allocate_offloaded(cls, size: int, device: torch.device) -> Tensor:
        """As `allocate`, for the columns that are offloaded."""
        return cls.allocate(size, device)

    @abstractmethod
    def scatter(self, slots: Tensor, sources: Sequence[Source | None]) -> None:
        """Copy row i of each source to `slots[i]`. Slots are distinct, or -1 to skip the row.

        A column whose source is None is left alone, as frame columns must be.
        """

    @abstractmethod
    def gather(self, slots: Tensor, fields: Sequence[Tensor]) -> None:
        """Decode `slots[i]` into row i of each field, or zeros for -1. Not for tables with frames."""


class Ring(ABC):
    """A buffer's whole state, all of it on the device, so that a captured graph replays correctly."""

    table_type: ClassVar[type[Table]]
    fan_bits: ClassVar[int]
    can_offload: ClassVar[bool] = False

    def __init__(self, layout: Layout, device: torch.device, seed: int) -> None:
        self.layout = layout
        self.device = device
        self.table = self.table_type(layout.columns, layout.slots, layout.frame_slots, device, None)
        # Reading the fault word of a GPU would wait for it, so its faults are left for a call that may wait.
        self.defers_faults = device.type != "cpu"
        # Host arrays [envs, ...] in which a caller may put one step, or None for the columns that have none.
        # `write` is quickest when its sources are this very list.
        self.staging: list[NDArray[Any] | None] = [None] * len(layout.columns)
        self.levels = level_sizes(layout.slots, self.fan_bits)
        self.leaves_at = sum(self.levels[:-1])
        self.state = {
            name: self.table_type.allocate(math.prod(shape) * dtype.itemsize, device).view(dtype).view(shape).zero_()
            for name, (shape, dtype) in self._state_shapes(layout).items()
        }
        self.header, self.float_state = self.state["header"], self.state["float_state"]
        self.cursors, self.marks, self.stacks = self.state["cursors"], self.state["marks"], self.state["stacks"]
        self.priorities, self.tree = self.state["priorities"], self.state["tree"]
        self.min_tree = self.state["min_tree"]
        self.table.streams.held.extend(self.state.values())
        self.header[SEED].fill_(seed)
        self.float_state[ALPHA].fill_(layout.alpha)
        self.float_state[EPS].fill_(layout.eps)
        self.float_state[LARGEST].fill_(1)
        # True during an operation of several steps. If Ctrl-C cuts it short, `enter` repairs what it left.
        self.needs_rebuild = False
        self._next_marks = self.cursors[NEXT_MARK].fill_(FIRST)

    @classmethod
    def _state_shapes(cls, layout: Layout) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        # A part that the layout does without keeps one element, so that kernels still get a pointer.
        nodes = sum(level_sizes(layout.slots, cls.fan_bits))
        return {
            "header": ((HEADER_WORDS,), torch.int64),
            "float_state": ((4,), torch.float64),
            "cursors": ((CURSOR_WORDS, layout.envs), torch.int64),
            "marks": ((layout.slots,), torch.int64),
            # Positions in the env's frame ring of the first frame of obs, and of next_obs.
            "stacks": ((layout.slots if layout.frames else 1, 2), torch.int64),
            "priorities": ((layout.slots if layout.prioritized else 1,), torch.float32),
            # Levels top first, the last being one mass a slot. A parent is the sum of its children.
            "tree": ((nodes if layout.has_tree else 1,), torch.float64),
            # The same leaves. A parent is its least positive child, or 0.
            "min_tree": ((nodes if layout.normalize_by_buffer else 1,), torch.float64),
        }

    @classmethod
    def bytes_needed(cls, layout: Layout) -> int:
        state = sum(math.prod(shape) * dtype.itemsize for shape, dtype in cls._state_shapes(layout).values())
        return state + cls.table_type.bytes_needed(layout.columns, layout.slots, layout.frame_slots)

    @classmethod
    def bytes_offloaded(cls, layout: Layout) -> int:
        """The part of `bytes_needed` that is in host memory."""
        return cls.table_type.arrange(layout.columns, layout.slots, layout.frame_slots)[2]

    def numbers(self) -> dict[str, Any]:
        """The sizes and options that kernels read from a record, by name. Those of frames are 0 without them."""
        layout, frames = self.layout, self.layout.frames
        own = ("envs", "rows", "boundary", "length", "stride", "prioritized", "has_tree")
        of_frames = ("stack", "stacked", "zero_padding", "has_next", "overlap")
        return {
            **{name: getattr(layout, name) for name in own},
            **{name: getattr(frames, name, 0) for name in of_frames},
            "frame_length": frames.length if frames else 0,
            "has_min_tree": layout.normalize_by_buffer,
            "depth": len(self.levels),
            "leaves_at": self.leaves_at,
        }

    # Kernels. Those that return an int give header[FAULTS], or 0 if the ring defers its faults.

    @abstractmethod
    def write(
        self, sources: Sequence[Source], steps: int, mask: Tensor | None, priorities: Tensor | None, ids: Tensor | None
    ) -> int:
        """Append 1 <= steps <= layout.most_steps steps: place and scatter the rows, and repair the tree.

        `mask` (bool), `priorities` (float32) and the result `ids` (int64) are [steps, envs].
        """

    @abstractmethod
    def prepare(self, read: Read) -> PreparedRead: ...

    @abstractmethod
    def find(self, ids: Tensor) -> Tensor:
        """The slot of each id, or -1 unless it is live and, for windows, drawable."""

    @abstractmethod
    def set_priorities(self, ids: Tensor, priorities: Tensor) -> int:
        """Set the priorities (float32) of the ids that `find` finds. The last finite duplicate wins."""

    @abstractmethod
    def overwrite(self, ids: Tensor, sources: Sequence[Source | None]) -> None:
        """Scatter batch-major rows or windows over the live ones. The last duplicate wins."""

    @abstractmethod
    def refresh(self, steps: int) -> None:
        """Recompute every mass that the newest `steps` steps of each env can have changed."""

    # What needs no kernel of its own.

    def enter(self) -> None:
        """Call before any other method. It repairs what an interrupted call left."""
        if self.needs_rebuild:
            self.rebuild()

    def end_episodes(self, mask: Tensor | None) -> None:
        self.needs_rebuild = True
        if mask is None:
            self._next_marks.fill_(FIRST)
        else:
            self._next_marks.masked_fill_(mask, FIRST)
        if self.layout.boundary == PAD:
            self.refresh(0)
        self.needs_rebuild = False

    def clear(self) -> None:
        self.needs_rebuild = True
        self._next_marks.fill_(FIRST)
        self.cursors[TAIL : FLOOR + 1].copy_(self.cursors[HEAD])
        self._recount()
        self.needs_rebuild = False

    def rebuild(self) -> None:
        """Recompute all derived state: LIVE_SUM, EVEN_ROWS and the trees."""
        self.needs_rebuild = True
        self._recount()
        if self.layout.has_tree:
            self.refresh(self.layout.rows)
        self.needs_rebuild = False

    def _recount(self) -> None:
        counts = self.cursors[HEAD] - self.cursors[TAIL]
        self.cursors[LIVE_SUM].copy_(counts.cumsum(0))
        self.header[EVEN_ROWS].copy_(counts[0] * (counts == counts[0]).all())
        self.tree.zero_()
        self.min_tree.zero_()

    def live_rows(self) -> Tensor:
        return self.cursors[LIVE_SUM, -1]

    def total_mass(self) -> Tensor:
        """float64, 0-d. Without priorities each drawable row or window has mass 1."""
        return self.tree[: self.levels[0]].sum() if self.layout.has_tree else self.live_rows().double()

    def live_ids(self) -> Tensor:
        """Ids of all live rows, env by env and oldest first. Waits for the device."""
        heads, ends = self.cursors[HEAD], self.cursors[LIVE_SUM]
        env = torch.repeat_interleave(heads - self.cursors[TAIL])
        t = torch.arange(len(env), device=self.device) + (heads - ends)[env]
        return t * self.layout.envs + env
