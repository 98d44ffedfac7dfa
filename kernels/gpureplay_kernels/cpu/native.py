"""What the kernels need below Python's level: raw pointers, prefetches, atomics and the GIL.

Kernels take addresses rather than arrays. A call then costs no unboxing or reference counting, and one
compilation serves every schema.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..compat.numba import entry_point, jit_callback, jit_helper, jit_kernel
from .generated import BYTES, INT, emit_call, emit_memcpy, emit_prefetch, emit_zero

Function = TypeVar("Function", bound=Callable[..., Any])

RECORD_COPY = ir.FunctionType(ir.VoidType(), [INT] * 6)

_HERE = Path(__file__).parent
# Every module whose code, constants or compiler options end up in a kernel.
_SOURCES = [
    *sorted(_HERE.glob("*.py")),
    *(_HERE.parent / name for name in ("layout.py", "images.py", "compat/numba.py")),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, jit_helper(function, inline=False))


def inlined(function: Function) -> Function:
    """A helper of inner loops."""
    return cast(Function, jit_helper(function, inline=True))


def kernel(function: Function) -> Function:
    """An entry point, compiled at its first call and cached on disk."""
    return cast(Function, jit_kernel(function, _DIGEST))


class Option:
    """Code that only some buffers need, and that kernels therefore `call` by an address in a record.

    It is compiled when that address is first asked for. Compiling all options would treble a plain buffer's cold start.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: list[Any] = []  # all are kept, if threads race to compile

    @property
    def address(self) -> int:
        if not self._compiled:
            kinds = [numba.typeof(kind()) for name, kind in self._function.__annotations__.items() if name != "return"]
            self._compiled.append(jit_callback(self._function, _DIGEST, types.int64(*kinds)))
        return int(self._compiled[0].address)


def direct(function: Function, *kinds: type) -> Function:
    """A kernel compiled for arguments of `kinds`, called without Numba's look at their types."""
    return cast(Function, entry_point(function, *kinds))


def _operation(result: Any, emit: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """An intrinsic of int64 arguments, whose code is `emit(builder, *arguments)`."""

    def typed(*given: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            is_pointer = isinstance(result, (types.CPointer, types.Record))
            return builder.inttoptr(value, context.get_value_type(result)) if is_pointer else value

        return result(*[types.int64] * len(given)), generate

    by_arity = {
        0: lambda typing: typed(),
        1: lambda typing, a: typed(a),
        2: lambda typing, a, b: typed(a, b),
        3: lambda typing, a, b, c: typed(a, b, c),
        7: lambda typing, a, b, c, d, e, f, g: typed(a, b, c, d, e, f, g),
    }
    return cast(Callable[..., Any], intrinsic(by_arity[arguments]))


@intrinsic  # type: ignore[untyped-decorator]
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls an `Option` with a tuple of numbers, which become int64 and float64. Every option returns an int64."""
    kinds = [types.float64 if isinstance(kind, types.Float) else types.int64 for kind in arguments]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        given = [
            context.cast(builder, builder.extract_value(values[1], at), arguments[at], kind)
            for at, kind in enumerate(kinds)
        ]
        function = ir.FunctionType(INT, [each.type for each in given])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), given)

    return types.int64(types.int64, arguments), generate


def _address_as(kind: Any) -> Callable[[int], Any]:
    return _operation(kind, lambda builder, at: at, 1)


def record_at(dtype: np.dtype[Any]) -> Callable[[int], Any]:
    """The kernel function that views an address as a record of `dtype`."""
    return _address_as(numba.from_dtype(dtype))


uint8s = _address_as(types.CPointer(types.uint8))
int8s = _address_as(types.CPointer(types.int8))
uint16s = _address_as(types.CPointer(types.uint16))
int32s = _address_as(types.CPointer(types.int32))
int64s = _address_as(types.CPointer(types.int64))
float32s = _address_as(types.CPointer(types.float32))
float64s = _address_as(types.CPointer(types.float64))


def _stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy 64 bytes to an aligned target, around the cache."""
    line = ir.VectorType(INT, 8)
    value = builder.load(builder.inttoptr(source, line.as_pointer()), align=1)
    store = builder.store(value, builder.inttoptr(target, line.as_pointer()), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def _same(builder: Any, left: Any, right: Any, size: Any) -> Any:
    pointers = (builder.inttoptr(left, BYTES), builder.inttoptr(right, BYTES))
    order = emit_call(builder, "memcmp", ir.IntType(32), *pointers, size)
    return builder.icmp_signed("==", order, order.type(0))


def _atomic(name: str) -> Callable[[int, int], int]:
    def emit(builder: Any, at: Any, value: Any) -> Any:
        return builder.atomic_rmw(name, builder.inttoptr(at, INT.as_pointer()), value, "seq_cst")

    return _operation(types.int64, emit, 2)


def _atomic_load(builder: Any, at: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(at, INT.as_pointer()), "acquire", 8)


def _release_gil(builder: Any) -> Any:
    return builder.ptrtoint(emit_call(builder, "PyEval_SaveThread", BYTES), INT)


def _acquire_gil(builder: Any, thread: Any) -> None:
    emit_call(builder, "PyEval_RestoreThread", ir.VoidType(), builder.inttoptr(thread, BYTES))


def _call_record_copy(builder: Any, function: Any, *arguments: Any) -> None:
    builder.call(builder.inttoptr(function, RECORD_COPY.as_pointer()), arguments)


# Of numbers that are not negative. Python's operators spend as much again on signs and on zero.
quotient = _operation(types.int64, lambda builder, left, right: builder.udiv(left, right), 2)
remainder = _operation(types.int64, lambda builder, left, right: builder.urem(left, right), 2)
# Of int64s. Numba compiles `min` and `max` anew in each process.
least = _operation(types.int64, lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b), 2)
most = _operation(types.int64, lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b), 2)
call_record_copy = _operation(types.void, _call_record_copy, 7)
memcpy = _operation(types.void, emit_memcpy, 3)
stream_line = _operation(types.void, _stream_line, 2)
zero = _operation(types.void, emit_zero, 2)
same_bytes = _operation(types.boolean, _same, 3)
prefetch = _operation(types.void, emit_prefetch, 1)
atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")
atomic_load = _operation(types.int64, _atomic_load, 1)
release_gil = _operation(types.int64, _release_gil, 0)
acquire_gil = _operation(types.void, _acquire_gil, 1)
