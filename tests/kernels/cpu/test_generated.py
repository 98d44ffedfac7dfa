"""Code that is generated for a schema lives as long as its buffers, and little longer."""

import ctypes
import gc

import numpy as np
import psutil
import pytest
from llvmlite import ir

from gpureplay import ReplayBuffer
from gpureplay_kernels.cpu.generated import INT, Code, counting


def round_trip(width, buffer=None):
    buffer, row = ReplayBuffer(1, device="cpu") if buffer is None else buffer, np.arange(width).astype(np.uint8)
    buffer.add({"obs": row, "reward": 1.0})
    assert buffer.sample(1)["obs"].tolist() == [row.tolist()]
    return buffer


@pytest.mark.slow
def test_dropped_schemas_leave_no_memory_behind_and_a_kept_one_keeps_its_code():
    def resident_after(widths):
        for width in widths:
            round_trip(width)
        gc.collect()
        return psutil.Process().memory_info().rss

    kept = round_trip(500)
    settled = resident_after(range(1, 51))
    assert resident_after(range(51, 301)) - settled < 10e6  # code that stayed would take over 200 MB
    round_trip(500, kept)


@pytest.mark.parametrize("bounds", [(0, 0, 1), (3, 1, 1), (0, 1, 1), (-2, 5, 1), (1, 8, 3), (1, 7, 3)])
def test_a_loop_counts_as_range_does(bounds):
    def emit(builder, total, start, stop):
        total = builder.inttoptr(total, INT.as_pointer())
        with counting(builder, start, stop, bounds[2]) as index:
            builder.store(builder.add(builder.load(total), builder.add(index, INT(1000))), total)

    code, total = Code(ir.FunctionType(ir.VoidType(), [INT] * 3), emit), ctypes.c_int64()
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.address)(ctypes.addressof(total), *bounds[:2])
    assert total.value == sum(index + 1000 for index in range(*bounds))
