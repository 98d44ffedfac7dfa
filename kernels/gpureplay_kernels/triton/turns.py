"""Lets each kernel start while the one ahead of it still runs, which hides part of a launch's latency."""

import triton
import triton.language as tl

from ..compat.triton import CAN_WAIT, cuda_capability_geq, gdc_launch_dependents, gdc_wait

WAITS = tl.constexpr(CAN_WAIT)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Every kernel calls this before it touches memory: it waits until the kernel ahead has ended."""
    if WAITS and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
