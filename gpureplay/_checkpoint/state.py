"""The tensors of a saved state, and the interface through which a ring, a file or a dict gives them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpureplay_kernels.layout import Column

from .._errors import CheckpointError
from .._inputs.arrays import readable
from .description import Description, decode, encode

# Any other dtype is saved as its bytes, since safetensors or pickle cannot carry it.
SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}

Bytes: TypeAlias = NDArray[np.uint8]  # contiguous [items, bytes of one], on the host


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.item_bytes


@dataclass(frozen=True)
class Part:
    """The tensors that have one item for each env, for each live row, or for each live frame."""

    name: str
    length: int
    entries: dict[str, Entry]

    def only(self, *names: str) -> "Part":
        """For reading those of these tensors that the part has."""
        return Part(self.name, self.length, {name: entry for name, entry in self.entries.items() if name in names})


class StateChunk(NamedTuple):
    part: Part
    start: int
    stop: int
    data: dict[str, Bytes]

    def numbers(self, name: str, dtype: Any = np.int64) -> NDArray[Any]:
        """A tensor that has one number an item."""
        numbers: NDArray[Any] = self.data[name].reshape(-1).view(dtype)
        return numbers

    def flags(self, name: str) -> NDArray[np.bool_]:
        """A copy of a bool tensor. One that the state leaves out is all false."""
        return (
            self.numbers(name, np.uint8).astype(bool) if name in self.data else np.zeros(self.stop - self.start, bool)
        )


def parts_of(description: Description) -> list[Part]:
    """envs, rows and frames; or none, before the first write."""
    if description.nest is None:
        return []
    layout = description.layout
    frames = layout.frames
    envs, rows = Part("envs", layout.envs, {}), Part("rows", description.rows, {})
    stacked = Part("frames", description.frames, {})
    bookkeeping = [
        (envs, "added", torch.int64, True),
        (envs, "cleared", torch.int64, True),
        (envs, "rows", torch.int64, True),
        (envs, "frames", torch.int64, bool(frames)),
        (envs, "next_first", torch.bool, True),
        (envs, "next_step", torch.int64, layout.counts_steps),
        (rows, "first", torch.bool, True),
        (rows, "jump", torch.bool, description.has_jumps),
        (rows, "step", torch.int64, layout.counts_steps),
        (rows, "priority", torch.float32, layout.prioritized),
        (rows, "obs_at", torch.int64, bool(frames)),
        (rows, "next_obs_at", torch.int64, bool(frames and frames.has_next)),
    ]
    for part, name, dtype, present in bookkeeping:
        if present:
            part.entries[f"{part.name}.{name}"] = Entry(dtype, (part.length,))
    for index, column in enumerate(layout.columns[: len(description.leaves)]):
        if column.frames_of >= 0:
            continue
        part, shape, dtype = stacked if column.framed else rows, column.shape, column.stored
        if frames and frames.stacked and column.stack > 1:
            shape = (shape[0] // column.stack, *shape[1:])
        if dtype not in SAFETENSORS_DTYPES:
            shape, dtype = (*shape, dtype.itemsize), torch.uint8
        part.entries[leaf_name(index)] = Entry(dtype, (part.length, *shape))
        if description.has_newest and index in layout.repeated:
            envs.entries[newest_name(index)] = Entry(dtype, (envs.length, *shape))
    return [envs, rows, stacked]


def leaf_name(index: int) -> str:
    return f"leaves.{index}"


def newest_name(index: int) -> str:
    return f"envs.newest.{index}"


def as_values(rows: Bytes, column: Column) -> Tensor:
    """Stored rows [N, bytes] as the [N, elements] that a read gives. It is a copy."""
    values = torch.empty((len(rows), rows.shape[1] // column.stored.itemsize), dtype=column.stored, device="cpu")
    if rows.size:
        values.view(torch.uint8).numpy()[:] = rows
    return column.lookup()[values.int()] if column.quantize else values.to(column.dtype)


def as_bytes(tensor: Tensor) -> Bytes:
    """Shares the memory of a contiguous tensor on the host."""
    items, size = len(tensor), math.prod(tensor.shape[1:]) * tensor.element_size()
    if not items * size:
        return np.empty((items, size), np.uint8)
    flat = tensor.detach().resolve_neg().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().reshape(items, size)


def ranges(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """`arange(start, start + count)` for each pair, end to end."""
    joined: NDArray[np.int64] = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return joined


class Runs:
    """Where each env's items lie in a part: env by env, oldest first."""

    def __init__(self, counts: NDArray[np.int64]) -> None:
        self.bounds = np.concatenate([[0], np.cumsum(counts)])

    def locate(self, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For items [start, stop), their env and their place among its items."""
        low, high = np.searchsorted(self.bounds, [start, stop - 1], "right") - 1
        env = np.repeat(np.arange(low, high + 1), np.diff(self.bounds[low : high + 2].clip(start, stop)))
        return env, np.arange(start, stop) - self.bounds[env]


class State(ABC):
    """A buffer's whole state, wherever it is held."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.parts = parts_of(description)
        self.entries = {name: entry for part in self.parts for name, entry in part.entries.items()}
        self.nbytes = sum(entry.nbytes for entry in self.entries.values())

    @abstractmethod
    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        """Items [start, stop) of each of the part's tensors. The first pass reads all parts in order."""

    def _require_names(self, names: Iterable[Any]) -> None:
        if odd := sorted(self.entries.keys() ^ set(names), key=str):
            problem = "lacks" if odd[0] in self.entries else "has the unexpected"
            raise CheckpointError(f"it {problem} tensor {odd[0]!r}")


class DictState(State):
    """What `as_dict` made."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get("description"), str):
            raise CheckpointError("it is not the state_dict() of a gpureplay buffer")
        super().__init__(decode(state["description"]))
        self._require_names(state.keys() - {"description"})
        self._tensors = {name: state[name] for name in self.entries}
        for name, tensor in self._tensors.items():
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
                raise CheckpointError(f"{name!r} must be a dense tensor with data")
            try:
                self._tensors[name] = tensor = readable(repr(name), tensor)
            except (TypeError, ValueError) as error:
                raise CheckpointError(str(error)) from error
            given = Entry(tensor.dtype, tuple(tensor.shape))
            if given != self.entries[name]:
                raise CheckpointError(f"its description makes {name!r} {self.entries[name][:]}, but it is {given[:]}")

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        return {name: as_bytes(self._tensors[name][start:stop]) for name in part.entries}


def as_dict(state: State, chunks: Iterable[StateChunk]) -> dict[str, Any]:
    tensors = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (dtype, shape) in state.entries.items()}
    for chunk in chunks:
        for name, data in chunk.data.items():
            as_bytes(tensors[name])[chunk.start : chunk.stop] = data
    return {"description": encode(state.description), **tensors}
