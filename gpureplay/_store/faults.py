"""Reports what kernels recorded in the fault word."""

from collections.abc import Sequence

from torch import Tensor

from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import BAD_PRIORITY, FRAMES_SHORT, MISFIT, NO_STREAM, NOTHING_TO_DRAW, misfit_bit
from gpureplay_kernels.warn import warn

from .._schema.leaf import Leaf

# These faults leave rows and batches right, so they only warn. Any other is raised by the next call that waits.
HARMLESS = BAD_PRIORITY | FRAMES_SHORT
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
    MISFIT: (
        "a write on the GPU had a value that its field cannot hold, so another value was stored. Mend those rows with "
        "update, or drop them with clear. The same write from the host is refused with its remedy"
    ),
}
_FRAMES_SHORT = (
    "frames are running out, so the buffer holds at least a tenth fewer rows than its capacity. Raise "
    "Frames(spare=...) to about stack / episode length, and check that each obs is the previous next_obs "
    "and that stacks are oldest first on the leading axis"
)


def record_misfit(ring: Ring, leaves: Sequence[Leaf], leaf: Leaf, happened: Tensor) -> None:
    ring.record_fault(MISFIT | misfit_bit(leaves.index(leaf)), happened)


def describe_faults(faults: int, leaves: Sequence[Leaf]) -> str:
    message = "; ".join(message for bit, message in FAULT_MESSAGES.items() if faults & bit)
    misfits = [_misfit_of(leaf) for index, leaf in enumerate(leaves) if faults & misfit_bit(index)]
    return f"{message} ({'; '.join(misfits)})" if misfits else message


def _misfit_of(leaf: Leaf) -> str:
    """The fault word tells only the leaf, and not the value."""
    if leaf.is_flag:
        return f"{leaf.name} got NaN"
    if leaf.field.quantize:
        cause = f"NaN, or values on another scale than quantize={leaf.field.quantize}"
    else:
        cause = f"a value that does not fit {leaf.stored}"
    return f"{leaf.name} got {cause}" + ", or None in a row that is not terminated" * leaf.optional


def warn_of_faults(faults: int, leaves: Sequence[Leaf]) -> None:
    if faults & FRAMES_SHORT:
        warn(_FRAMES_SHORT)
    if faults and (message := describe_faults(faults, leaves)):
        warn(message)
