"""A state as one safetensors file, with checksums.

The safetensors library takes whole tensors, so it could neither stream a buffer nor spare the host a copy.
"""

import json
import os
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from .._errors import CheckpointError
from .description import decode, encode
from .state import SAFETENSORS_DTYPES, Bytes, Entry, Part, State, StateChunk, leaf_name

_DESCRIPTION, _CHECKSUMS = "gpureplay.checkpoint.description", "gpureplay.checkpoint.checksums"
_SIGNATURE = b'{"__metadata__":{"gpureplay.checkpoint.'
_LENGTH_BYTES = 8  # the header's length comes first
_MOST_HEADER_BYTES = 100_000_000  # as in the safetensors library


def is_checkpoint(file: BinaryIO) -> bool:
    """Whether the file begins as ours do, even if it was cut short or two of those bytes are damaged."""
    start = file.read(_LENGTH_BYTES + len(_SIGNATURE))[_LENGTH_BYTES:]
    if len(start) < len(_SIGNATURE):
        return _SIGNATURE.startswith(start) and b"gpureplay" in start
    return sum(found != expected for found, expected in zip(start, _SIGNATURE, strict=True)) <= 2


def _hex(checksum: int) -> str:
    return f"{checksum:08x}"


def _table_row(entry: Entry, offset: int) -> dict[str, Any]:
    dtype = SAFETENSORS_DTYPES[entry.dtype]
    return {"dtype": dtype, "shape": list(entry.shape), "data_offsets": [offset, offset + entry.nbytes]}


def _header(description: str, table: Mapping[str, Any], checksums: Mapping[str, int]) -> bytes:
    """Its length does not depend on the checksums' values."""
    sums = {"description": zlib.crc32(description.encode()), **checksums}
    metadata = {_DESCRIPTION: description, _CHECKSUMS: json.dumps({name: _hex(value) for name, value in sums.items()})}
    text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise CheckpointError(f"its header would take {len(text):,} bytes; the names of its fields are too long")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write_state(file: BinaryIO, state: State, chunks: Iterable[StateChunk]) -> None:
    description = encode(state.description)
    decode(description)  # a file that cannot be loaded must never replace one that can
    table, size = {}, 0
    # Wide dtypes first, so that every tensor is aligned.
    for name, entry in sorted(state.entries.items(), key=lambda item: -item[1].dtype.itemsize):
        table[name] = _table_row(entry, size)
        size += entry.nbytes
    checksums = dict.fromkeys(table, 0)
    data_at = file.write(_header(description, table, checksums))
    for chunk in chunks:
        for name, data in chunk.data.items():
            checksums[name] = zlib.crc32(data.data, checksums[name])
            file.seek(data_at + table[name]["data_offsets"][0] + chunk.start * data.shape[1])
            file.write(data.data)
        if sys.platform == "linux":
            # Starts the disk on what is written and drops what it has, so the page cache needs no second buffer.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    file.seek(0)
    file.write(_header(description, table, checksums))
    file.flush()  # while the caller's lock holds forks back: a child would flush its copy of these bytes too


class FileState(State):
    """The read that reaches a tensor's end verifies its checksum. After that it can be read in any order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        size = os.fstat(file.fileno()).st_size
        table, description, self._expected = _read_header(file, size)
        data_at = file.tell()
        if self._expected.pop("description", None) != _hex(zlib.crc32(description.encode(errors="replace"))):
            raise CheckpointError("it is damaged: its description fails its checksum")
        super().__init__(decode(description))
        self._require_names(table)
        self._require_names(self._expected)
        self._offsets, self._checksums = {}, dict.fromkeys(table, 0)
        end = 0
        for name in _in_file_order(table):
            entry = self.entries[name]
            if table[name] != _table_row(entry, end):
                raise CheckpointError(f"its description makes {name!r} {_table_row(entry, end)}, not {table[name]}")
            self._offsets[name] = data_at + end
            end += entry.nbytes
            if not entry.shape[0]:
                self._verify(name)
        if data_at + end != size:
            raise CheckpointError(f"it is damaged: it has {size:,} bytes, and should have {data_at + end:,}")

    def read(self, part: Part, start: int, stop: int) -> dict[str, Bytes]:
        items = {}
        for name, entry in part.entries.items():
            items[name] = data = np.empty((stop - start, entry.item_bytes), np.uint8)
            self._file.seek(self._offsets[name] + start * entry.item_bytes)
            if self._file.readinto(data.reshape(-1).data) != data.size:  # type: ignore[attr-defined]
                raise CheckpointError("it was cut short while it was read")
            if name in self._checksums:
                self._checksums[name] = zlib.crc32(data.data, self._checksums[name])
                if stop == part.length:
                    self._verify(name)
        return items

    def _verify(self, name: str) -> None:
        if _hex(self._checksums[name]) != self._expected[name]:
            leaves = {leaf_name(index): f", in {leaf.name}" for index, leaf in enumerate(self.description.leaves)}
            raise CheckpointError(f"it is damaged: tensor {name!r} fails its checksum{leaves.get(name, '')}")
        del self._checksums[name]


def _read_header(file: BinaryIO, size: int) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """The table of tensors, the description and the checksums."""
    ours = is_checkpoint(file)
    problem = "it is damaged: its header is unreadable or cut short" if ours else "it is not a gpureplay checkpoint"
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > min(size - _LENGTH_BYTES, _MOST_HEADER_BYTES):
        raise CheckpointError(problem)
    try:
        table = json.loads(file.read(length).decode())
        metadata = table["__metadata__"]
        description, checksums = metadata[_DESCRIPTION], json.loads(metadata[_CHECKSUMS])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(problem) from error
    if not isinstance(description, str) or not isinstance(checksums, dict):
        raise CheckpointError(problem)
    del table["__metadata__"]
    return table, description, checksums


def _in_file_order(table: dict[str, Any]) -> list[str]:
    try:
        return sorted(table, key=lambda name: table[name]["data_offsets"])
    except (KeyError, TypeError) as error:
        raise CheckpointError("it is damaged: its table of tensors is unreadable") from error
