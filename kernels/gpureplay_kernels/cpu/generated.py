"""Functions that are written as LLVM instructions for one schema, and unloaded with their last user.

A loop is a few dozen instructions, so it compiles in milliseconds where a Numba kernel takes seconds. No optimizer
runs, since llvmlite never frees one: values must be in registers, and vectors written as vectors.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir

from ..compat.numba import compiler_lock
from ..forks import COMPILER_LOCKS

COMPILER_LOCKS.append(_compiling := compiler_lock())

INT, BYTE = ir.IntType(64), ir.IntType(8)
BYTES = BYTE.as_pointer()
# A line is read before it is written, and the hardware's own prefetch falls behind an output when memory is busy.
OUTPUT_AHEAD_BYTES = 1024


class Code:
    """The machine code of a function whose body is `emit(builder, *arguments)`.

    `address` is valid for as long as this object lives, so whoever passes it to a kernel holds the object.
    """

    def __init__(self, signature: Any, emit: Callable[..., object]) -> None:
        function = ir.Function(ir.Module(), signature, "generated")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        emit(builder, *function.args)
        builder.ret_void()
        with _compiling:
            # A context keeps every type and constant that it has seen, so each function gets its own.
            context = binding.create_context()
            engine = binding.create_mcjit_compiler(binding.parse_assembly("", context), _this_machine())
            weakref.finalize(self, _unload, engine, context).atexit = False  # a daemon thread may still be in it
            module = binding.parse_assembly(str(function.module), context)
            module.verify()
            engine.add_module(module)
            engine.finalize_object()
            self.address: int = engine.get_function_address(function.name)


def _unload(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


def _this_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ""
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=3, jit=True)


@contextlib.contextmanager
def counting(builder: Any, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """The block is the body of a loop over `range(start, stop, step)`, and is given its index."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(INT)
    index.add_incoming(start, before)
    yield index
    following = builder.add(index, INT(step))
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    builder.position_at_end(after)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function of the process, or one of LLVM's intrinsics."""
    module, signature = builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def emit_memcpy(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Addresses and the size are int64, here and below."""
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [BYTES, BYTES, INT])
    builder.call(memcpy, [builder.inttoptr(target, BYTES), builder.inttoptr(source, BYTES), size, ir.IntType(1)(0)])


def emit_zero(builder: Any, target: Any, size: Any) -> None:
    memset = builder.module.declare_intrinsic("llvm.memset", [BYTES, INT])
    builder.call(memset, [builder.inttoptr(target, BYTES), BYTE(0), size, ir.IntType(1)(0)])


def emit_prefetch(builder: Any, at: Any, level: int = 1) -> None:
    """Into that level of the cache. It never faults, whatever the address."""
    read, locality, data = (ir.IntType(32)(option) for option in (0, 4 - level, 1))
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(at, BYTES), read, locality, data)
