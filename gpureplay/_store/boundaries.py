"""Brings episode boundaries up to date before a read that depends on them, and refuses rows that are no stream."""

from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import TERMINATED, Layout

from .._encode.stacks import refuse_stored_stacks
from .._errors import NoStreamError
from .._schema.settings import Settings
from .._schema.unsettled import as_name, line, without_comparing


class StreamCheck:
    """On a GPU only the first such read waits to count the jumps. Later ones leave that to the next call that waits."""

    __slots__ = ("_has_passed", "_is_due", "_is_in_a_graph", "_looks_for_stacks", "_reported")

    def __init__(self) -> None:
        self._has_passed = False
        self._is_due = False  # A read has gone ahead without the count.
        self._is_in_a_graph = False  # Replays make such reads without the host's knowledge.
        self._looks_for_stacks = True
        self._reported: tuple[int, int] | None = None  # These counts were a fault once, so a repeated call goes on.

    def before_read(self, ring: Ring, settings: Settings) -> None:
        """It can be skipped while `ring.is_linked`."""
        is_captured = ring.table.streams.is_captured
        if self._looks_for_stacks and not is_captured:
            self._looks_for_stacks = not (refuse_stored_stacks(ring) or ring.defers_faults)
        if not ring.may_jump or (ring.defers_faults and (self._has_passed or is_captured)):
            if ring.layout.compares_late:
                ring.link()
            self._is_due = ring.defers_faults
            self._is_in_a_graph |= is_captured
        elif ring.link() > 0 or (ring.defers_faults and ring.excess_jumps() > 0):
            raise NoStreamError(_refusal(settings, *ring.stream_counts()))
        else:
            self._has_passed, self._reported = True, None
        ring.is_linked = True

    def finds_fault(self, ring: Ring) -> bool:
        """For a call that waits: whether reads have gone ahead on rows that are no stream. The next one then raises."""
        if not (ring.may_jump and (self._is_due or self._is_in_a_graph)):
            return False
        ring.link()
        self._is_due = False
        jumps, follows = counts = ring.stream_counts()
        if jumps <= follows:
            self._reported = None
            return False
        self._has_passed = ring.is_linked = False
        is_new, self._reported = counts != self._reported, counts
        return is_new


def require_terminals(settings: Settings, layout: Layout) -> None:
    """For a read of the drawable rows. Without the flag, the last rows of every episode would be left out."""
    if layout.short == TERMINATED and layout.terminated < 0 and settings.keys.terminated is not None:
        raise ValueError(
            "short='terminated' needs to know which episodes have terminated, and there is no field 'terminated'. Name "
            "a flag that is set only at true endings with Keys(terminated=...), in the constructor or in "
            f"load(path, keys=...). A task that never terminates takes {line(settings.keys, terminated=None)}"
        )


def _refusal(settings: Settings, jumps: int, follows: int) -> str:
    obs, next_obs = (repr(as_name(settings.role(role) or (role,))) for role in ("obs", "next_obs"))
    return (
        f"this read depends on episodes, and the rows are no stream: in {jumps:,} of them {obs} is not the previous "
        f"row's {next_obs}, with no ending between the two, and only {follows:,} follow the row before.\n"
        "- If steps of several envs are interleaved, pass num_envs=..., and write each step with an env axis.\n"
        "- If they are separate episodes, or rows of another buffer, add them with extend_episodes([episode, ...]) or "
        "extend_episodes(that_buffer).\n"
        "- If observations are normalized or perturbed as they are written, and flags mark every ending: "
        + without_comparing(settings)
        + (
            f". Frames then stacks {obs} alone. For stacks of {next_obs} too, change each frame once, and write that "
            "same array in both rows"
            if settings.frames
            else ""
        )
    )
