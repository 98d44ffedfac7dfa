"""Copies of packed records, generated for a schema: constant widths make each field a few vector moves."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

from llvmlite import ir

from .generated import BYTE, INT, Code, counting, emit_memcpy, emit_prefetch
from .native import RECORD_COPY

# How many rows before a copy each prefetch is. A record's first line goes first, since finding its page takes longest.
PAGE_AHEAD, RECORD_AHEAD, OUTPUT_AHEAD = 32, 12, 4
KEPT_LOOPS = 16  # that outlive their buffers, so that a copied or loaded buffer compiles nothing
_RUN = 128  # LLVM calls memcpy for more than about this


class Part(NamedTuple):
    """A column's place in the record."""

    column: int
    offset: int
    width: int
    from_last_row: bool


class _Loop:
    """Emits `copy(records, io_columns, firsts, lasts, start, stop)`. A column at address 0 is skipped."""

    def __init__(
        self, parts: tuple[Part, ...], record_bytes: int, used: range, inward: bool, builder: Any, *arguments: Any
    ) -> None:
        self.builder, self.record_bytes, self.used = builder, record_bytes, used
        self.records, io_columns, self.firsts, self.lasts, start, stop = arguments
        self.two_rows = not inward and any(part.from_last_row for part in parts)
        addresses = [self.word(io_columns, INT(part.column)) for part in parts]
        zeros = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, record_bytes), "zeros")
        zeros.initializer, zeros.global_constant, zeros.linkage = zeros.value_type(None), True, "internal"
        zeros = builder.ptrtoint(zeros, INT)

        self.scattered = self.begins_apart(start, stop)
        prefetches = {PAGE_AHEAD: self.prefetch_page, RECORD_AHEAD: self.prefetch}
        for ahead, prefetch in prefetches.items():
            with counting(builder, start, self.least(builder.add(start, INT(ahead)), stop)) as row:
                prefetch(row)
        with counting(builder, start, stop) as row:
            for ahead, prefetch in prefetches.items():
                prefetch(self.least(builder.add(row, INT(ahead)), builder.sub(stop, INT(1))))
            first, last = self.word(self.firsts, row), self.word(self.lasts if self.two_rows else self.firsts, row)
            real = builder.icmp_signed(">=", first, INT(0))
            first, last = (builder.select(real, self.record(slot), zeros) for slot in (first, last))
            for part, address in zip(parts, addresses, strict=True):
                wanted = builder.icmp_signed("!=", address, INT(0))
                with builder.if_then(builder.and_(wanted, real) if inward else wanted, likely=True):
                    stored = builder.add(last if part.from_last_row else first, INT(part.offset))
                    given = builder.add(address, builder.mul(row, INT(part.width)))
                    for offset in range(0, 0 if inward else part.width - 31, 64):  # each half line or more
                        emit_prefetch(builder, builder.add(given, INT(OUTPUT_AHEAD * part.width + offset)))
                    self.move(*((stored, given) if inward else (given, stored)), part.width)

    def least(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def word(self, array: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(self.builder.inttoptr(array, INT.as_pointer()), [index]))

    def record(self, slot: Any) -> Any:
        return self.builder.add(self.records, self.builder.mul(slot, INT(self.record_bytes)))

    def move(self, target: Any, source: Any, width: int) -> None:
        for offset in range(0, width, _RUN):
            into, out_of = (self.builder.add(address, INT(offset)) for address in (target, source))
            emit_memcpy(self.builder, into, out_of, INT(min(_RUN, width - offset)))

    def begins_apart(self, start: Any, stop: Any) -> Any:
        """Whether the second record does not follow the first. There is at least one row."""
        builder = self.builder
        second = self.word(self.firsts, self.least(builder.add(start, INT(1)), builder.sub(stop, INT(1))))
        return builder.icmp_signed("!=", second, builder.add(self.word(self.firsts, start), INT(1)))

    def prefetch_page(self, row: Any) -> None:
        with self.builder.if_then(self.scattered):  # it slows the hardware's own prefetch of a run, such as a window
            emit_prefetch(
                self.builder, self.builder.add(self.record(self.word(self.firsts, row)), INT(self.used.start)), level=2
            )

    def prefetch(self, row: Any) -> None:
        first = self.word(self.firsts, row)
        self.prefetch_record(first)
        if self.two_rows:
            last = self.word(self.lasts, row)
            with self.builder.if_then(self.builder.icmp_signed("!=", first, last)):
                self.prefetch_record(last)

    def prefetch_record(self, slot: Any) -> None:
        record, size = self.record(slot), min(len(self.used), 2048)  # the hardware follows a longer run
        for offset in (*range(0, size - 1, 64), size - 1):
            emit_prefetch(self.builder, self.builder.add(record, INT(self.used.start + offset)))


@lru_cache(KEPT_LOOPS)
def record_copy(parts: tuple[Part, ...], record_bytes: int, inward: bool, used: range | None = None) -> Code:
    """The loop that copies `parts` into records, or out of them. It prefetches the `used` bytes, by default all."""
    return Code(RECORD_COPY, partial(_Loop, parts, record_bytes, used or range(record_bytes), inward))
