"""Reports what kernels recorded in the fault word."""

from gpureplay_kernels.layout import BAD_PRIORITY, FRAMES_SHORT, NOTHING_TO_DRAW
from gpureplay_kernels.warn import warn

FAULT_MESSAGES = {
    BAD_PRIORITY: "a NaN or infinite priority was ignored",
    NOTHING_TO_DRAW: (
        "sample() found nothing to draw, or too few rows for replace=False, and returned rows with mask false "
        "and weight 0"
    ),
}
_FRAMES_SHORT = (
    "frames are running out, so the buffer holds at least a tenth fewer rows than its capacity. Raise "
    "Frames(spare=...) to about stack / episode length, and check that each obs is the previous next_obs "
    "and that stacks are oldest first on the leading axis"
)


def describe_faults(faults: int) -> str:
    return "; ".join(message for bit, message in FAULT_MESSAGES.items() if faults & bit)


def warn_of_faults(faults: int) -> None:
    if faults & FRAMES_SHORT:
        warn(_FRAMES_SHORT)
    if describe_faults(faults):
        warn(describe_faults(faults))
