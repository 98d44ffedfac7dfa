"""Lets each kernel start while the one ahead of it still runs, which hides part of a launch's latency."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Every kernel calls this before it touches memory: it waits until the kernel ahead has ended."""
    if COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
