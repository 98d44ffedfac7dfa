"""Copies of packed records, generated for a schema: constant widths make each field a few vector moves.

A loop is a few dozen LLVM instructions, so it compiles in milliseconds where a Numba kernel takes seconds.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .native import RECORD_COPY, emit_prefetch

AHEAD = 12  # rows between a record's prefetch and its copy
_RUN = 128  # LLVM calls memcpy for more than about this
_INT, _BYTE = ir.IntType(64), ir.IntType(8)
_names = (f"gpureplay_records_{number}" for number in itertools.count())


class Part(NamedTuple):
    """A column's place in the record."""

    column: int
    offset: int
    width: int
    from_last_row: bool


class _Loop:
    """Emits `copy(records, io_columns, firsts, lasts, start, stop)`. A column at address 0 is skipped."""

    def __init__(self, function: Any, parts: tuple[Part, ...], record_bytes: int, inward: bool) -> None:
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.record_bytes = record_bytes
        self.records, io_columns, self.firsts, self.lasts, start, stop = function.args
        self.two_rows = not inward and any(part.from_last_row for part in parts)
        addresses = [self.word(io_columns, _INT(part.column)) for part in parts]
        zeros = cgutils.global_constant(function.module, "zeros", ir.ArrayType(_BYTE, record_bytes)(None))
        zeros = builder.ptrtoint(zeros, _INT)

        with cgutils.for_range(builder, self.least(builder.add(start, _INT(AHEAD)), stop), start=start) as loop:
            self.prefetch(loop.index)
        with cgutils.for_range(builder, stop, start=start) as loop:
            row = loop.index
            self.prefetch(self.least(builder.add(row, _INT(AHEAD)), builder.sub(stop, _INT(1))))
            first, last = self.word(self.firsts, row), self.word(self.lasts if self.two_rows else self.firsts, row)
            real = builder.icmp_signed(">=", first, _INT(0))
            first, last = (builder.select(real, self.record(slot), zeros) for slot in (first, last))
            for part, address in zip(parts, addresses, strict=True):
                wanted = builder.icmp_signed("!=", address, _INT(0))
                with builder.if_then(builder.and_(wanted, real) if inward else wanted, likely=True):
                    stored = builder.add(last if part.from_last_row else first, _INT(part.offset))
                    given = builder.add(address, builder.mul(row, _INT(part.width)))
                    self.move(*((stored, given) if inward else (given, stored)), part.width)
        builder.ret_void()

    def least(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def pointer(self, address: Any, offset: int) -> Any:
        return self.builder.inttoptr(self.builder.add(address, _INT(offset)), _BYTE.as_pointer())

    def word(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(self.builder.inttoptr(array, _INT.as_pointer()), [index]))

    def record(self, slot: Any) -> Any:
        return self.builder.add(self.records, self.builder.mul(slot, _INT(self.record_bytes)))

    def move(self, target: Any, source: Any, width: int) -> None:
        for offset in range(0, width, _RUN):
            size = _INT(min(_RUN, width - offset))
            cgutils.raw_memcpy(self.builder, self.pointer(target, offset), self.pointer(source, offset), size, 1)

    def prefetch(self, row: Any) -> None:
        first = self.word(self.firsts, row)
        self.prefetch_record(first)
        if self.two_rows:
            last = self.word(self.lasts, row)
            with self.builder.if_then(self.builder.icmp_signed("!=", first, last)):
                self.prefetch_record(last)

    def prefetch_record(self, slot: Any) -> None:
        record, size = self.record(slot), min(self.record_bytes, 2048)  # the hardware follows a longer run
        for offset in (*range(0, size - 1, 64), size - 1):
            emit_prefetch(None, self.builder, self.builder.add(record, _INT(offset)))


@cache
def record_copy(parts: tuple[Part, ...], record_bytes: int, inward: bool) -> int:
    """The address of the loop that copies `parts` into records, or out of them. It is never unloaded."""
    with global_compiler_lock:
        name = next(_names)
        library = cpu_target.target_context.codegen().create_library(name)
        module = library.create_ir_module(name)
        _Loop(ir.Function(module, RECORD_COPY, name), parts, record_bytes, inward)
        library.add_ir_module(module)
        return int(library.get_pointer_to_function(name))
