"""Scales and casts a run of image elements, in vector code that is written out as LLVM instructions.

Numba has no 16-bit floats, and no stores that bypass the cache.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..images import BRAIN, BYTE, DOUBLE, HALF, SINGLE
from .generated import OUTPUT_AHEAD_BYTES, counting, emit_prefetch

# The kinds of stored element and of output that have a loop. Bytes take SPLIT arithmetic, and floats WIDE.
WAYS = [
    (kind, out)
    for kind in (BYTE, SINGLE, DOUBLE)
    for out in (HALF, BRAIN, SINGLE, DOUBLE)
    if (kind, out) != (BYTE, DOUBLE)
]

_BYTE, _SHORT, _INT, _LONG = map(ir.IntType, (8, 16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_TYPES = {BYTE: _BYTE, HALF: _SHORT, BRAIN: _SHORT, SINGLE: _FLOAT, DOUBLE: _DOUBLE}
_SIZES = {BYTE: 1, HALF: 2, BRAIN: 2, SINGLE: 4, DOUBLE: 8}


class _Lanes:
    """Emits the conversion of `count` elements at a time."""

    def __init__(self, builder: Any, count: int, kind: int, out: int, terms: Any, affine: Any) -> None:
        self.builder, self.count, self.kind, self.out = builder, count, kind, out
        constants = (terms, _FLOAT, 4) if kind == BYTE else (affine, _DOUBLE, 2)
        self.constants = [self.splat(self.item(*constants[:2], index)) for index in range(constants[2])]

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.count)

    def ints(self, value: int) -> Any:
        return ir.Constant(self.of(_INT), [value] * self.count)

    def item(self, array: Any, element: Any, index: int) -> Any:
        return self.builder.load(self.builder.gep(self.builder.inttoptr(array, element.as_pointer()), [_INT(index)]))

    def splat(self, value: Any) -> Any:
        vector = self.builder.insert_element(ir.Constant(self.of(value.type), None), value, _INT(0))
        return self.builder.shuffle_vector(vector, vector, self.ints(0))

    def place(self, address: Any, index: Any, kind: int) -> Any:
        at = self.builder.add(address, self.builder.mul(index, _LONG(_SIZES[kind])))
        return self.builder.inttoptr(at, self.of(_TYPES[kind]).as_pointer())

    def convert(self, target: Any, source: Any, index: Any, streaming: bool) -> None:
        builder, (scale, offset, *low) = self.builder, self.constants
        x = builder.load(self.place(source, index, self.kind), align=1)
        if self.kind != DOUBLE:
            x = builder.uitofp(x, self.of(_FLOAT)) if self.kind == BYTE else builder.fpext(x, self.of(_DOUBLE))
        flags = ("contract",) if low else ()
        value = builder.fadd(builder.fmul(x, scale, flags=flags), offset, flags=flags)
        if low:
            value = builder.fadd(value, builder.fadd(builder.fmul(x, low[0], flags=flags), low[1], flags=flags))
        elif self.out != DOUBLE:
            value = builder.fptrunc(value, self.of(_FLOAT))
        if self.out in (HALF, BRAIN):
            value = builder.trunc(self.half(value) if self.out == HALF else self.brain(value), self.of(_SHORT))
        alignment = min(64, self.count * _SIZES[self.out]) if streaming else 1
        store = builder.store(value, self.place(target, index, self.out), align=alignment)
        if streaming:
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    def rounded(self, bits: Any, dropped: int) -> Any:
        """Without their last `dropped` bits: to the nearest, ties to even."""
        builder = self.builder
        odd = builder.and_(builder.lshr(bits, self.ints(dropped)), self.ints(1))
        return builder.lshr(builder.add(builder.add(bits, self.ints((1 << dropped - 1) - 1)), odd), self.ints(dropped))

    def unless_nan(self, value: Any, result: Any, nan: int) -> Any:
        if self.kind == BYTE:
            return result
        return self.builder.select(self.builder.fcmp_unordered("uno", value, value), self.ints(nan), result)

    def brain(self, value: Any) -> Any:
        return self.unless_nan(value, self.rounded(self.builder.bitcast(value, self.of(_INT)), 16), 0x7FC0)

    def half(self, value: Any) -> Any:
        """By integers, since LLVM's own cast calls a library that Numba lacks on processors without one."""
        builder, bits = self.builder, self.builder.bitcast(value, self.of(_INT))
        size, one_half = builder.and_(bits, self.ints(0x7FFFFFFF)), self.ints(126 << 23)
        normal = self.rounded(builder.sub(size, self.ints(112 << 23)), 13)
        normal = builder.select(builder.icmp_unsigned("<", normal, self.ints(0x7C00)), normal, self.ints(0x7C00))
        # Adding 0.5 rounds to the step of the subnormals, 2 ** -24, and leaves their count in the last bits.
        sum_ = builder.fadd(builder.bitcast(size, self.of(_FLOAT)), builder.bitcast(one_half, self.of(_FLOAT)))
        subnormal = builder.sub(builder.bitcast(sum_, self.of(_INT)), one_half)
        result = builder.select(builder.icmp_unsigned("<", size, self.ints(113 << 23)), subnormal, normal)
        sign = builder.and_(builder.lshr(bits, self.ints(16)), self.ints(0x8000))
        return self.unless_nan(value, builder.or_(result, sign), 0x7E00)


def _emit_run(builder: Any, kind: int, out: int, arguments: list[Any]) -> None:
    """Whole vectors from the first aligned output on, and single elements on either side of them."""
    target, source, count, terms, affine, upcoming, streaming = arguments
    lanes = max(16, 64 // _SIZES[out])  # whole cache lines: streaming stores of half a line are slower
    one, many = (_Lanes(builder, each, kind, out, terms, affine) for each in (1, lanes))
    unaligned = builder.udiv(builder.and_(builder.neg(target), _LONG(63)), _LONG(_SIZES[out]))
    start = builder.select(builder.icmp_signed("<", unaligned, count), unaligned, count)
    stop = builder.add(start, builder.and_(builder.sub(count, start), _LONG(-lanes)))
    for edge in ((_LONG(0), start), (stop, count)):
        with counting(builder, *edge) as index:
            one.convert(target, source, index, False)
    with builder.if_else(builder.icmp_signed("!=", streaming, _LONG(0))) as branches:
        for branch, bypasses in zip(branches, (True, False), strict=True):
            with branch, counting(builder, start, stop, lanes) as index:
                emit_prefetch(builder, builder.add(upcoming, builder.mul(index, _LONG(_SIZES[kind]))))
                line = builder.add(target, builder.mul(index, _LONG(_SIZES[out])))
                for offset in range(0, 0 if bypasses else lanes * _SIZES[out], 64):
                    emit_prefetch(builder, builder.add(line, _LONG(OUTPUT_AHEAD_BYTES + offset)))
                many.convert(target, source, index, bypasses)


@intrinsic  # type: ignore[untyped-decorator]
def convert(
    typing: Any, way: Any, target: Any, source: Any, count: Any, terms: Any, affine: Any, upcoming: Any, streaming: Any
) -> Any:
    """Convert `count` elements by WAYS[way], while fetching as many from `upcoming`. All arguments are int64."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        for index, kinds in enumerate(WAYS):
            with builder.if_then(builder.icmp_signed("==", values[0], _LONG(index))):
                _emit_run(builder, *kinds, values[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 8), generate
