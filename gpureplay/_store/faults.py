"""Reports what kernels recorded in the fault word."""

from collections.abc import Sequence

from torch import Tensor

from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import BAD_PRIORITY, FRAMES_SHORT, MISFIT, NO_STREAM, NOTHING_TO_DRAW
from gpureplay_kernels.warn import warn

from .._schema.leaf import Leaf

# The bits of the fault word from the first of these on say which leaves had a misfit. Past 55 leaves they are shared.
_LEAF_BITS = range(8, 63)
FAULT_MESSAGES = {
    BAD_PRIORITY: "a NaN or infinite priority was ignored",
    NOTHING_TO_DRAW: (
        "sample() found nothing to draw, or too few rows for replace=False, and returned rows with mask false "
        "and weight 0"
    ),
    NO_STREAM: (
        "a read depended on episodes, but the rows are no stream: in most of them obs is not the previous row's "
        "next_obs, so the episodes were cut there. Pass num_envs for interleaved envs, use extend_episodes for "
        "separate episodes, or pass Keys(next_obs=None) for observations that are changed as they are written"
    ),
    MISFIT: "a tensor on the GPU held a value that its field cannot hold, so another value was stored",
}
_FRAMES_SHORT = (
    "frames are running out, so the buffer holds at least a tenth fewer rows than its capacity. Raise "
    "Frames(spare=...) to about stack / episode length, and check that each obs is the previous next_obs "
    "and that stacks are oldest first on the leading axis"
)


def _bit_of(index: int) -> int:
    return 1 << _LEAF_BITS[index % len(_LEAF_BITS)]


def record_misfit(ring: Ring, leaves: Sequence[Leaf], leaf: Leaf, happened: Tensor) -> None:
    ring.record_fault(MISFIT | _bit_of(leaves.index(leaf)), happened)


def describe_faults(faults: int, leaves: Sequence[Leaf]) -> str:
    message = "; ".join(message for bit, message in FAULT_MESSAGES.items() if faults & bit)
    misfits = [f"{leaf.name}, of {leaf.stored}" for index, leaf in enumerate(leaves) if faults & _bit_of(index)]
    return f"{message} ({'; '.join(misfits)}): give it a wider dtype in its Field" if misfits else message


def warn_of_faults(faults: int, leaves: Sequence[Leaf]) -> None:
    if faults & FRAMES_SHORT:
        warn(_FRAMES_SHORT)
    if faults and (message := describe_faults(faults, leaves)):
        warn(message)
