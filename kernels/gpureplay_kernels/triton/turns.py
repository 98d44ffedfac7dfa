"""How a kernel is ordered after the one ahead of it, and one of its programs after the others."""

import triton
import triton.language as tl

from ..compat.triton import CAN_WAIT, cuda_capability_geq, gdc_launch_dependents, gdc_wait

WAITS = tl.constexpr(CAN_WAIT)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Every kernel calls this before it touches memory: it waits until the kernel ahead has ended.

    So a kernel may start while that one still runs, which hides part of a launch's latency.
    """
    if WAITS and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def is_last_to_arrive(counter: tl.tensor) -> tl.tensor:
    """Every program of a launch calls this once, and none waits. It is true in the last to do so.

    That program may then change what the others read before their calls, and read what they wrote. The int32
    `counter` is 0 again afterwards.
    """
    tl.debug_barrier()  # One thread counts for the whole program.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(0) - 1
    tl.debug_barrier()
    if is_last:
        tl.atomic_xchg(counter, 0, sem="relaxed")
    return is_last
