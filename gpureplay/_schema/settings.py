"""A buffer's checked constructor arguments, and the sizes that follow from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from gpureplay_kernels.layout import (
    ALWAYS,
    ENDED,
    LEAST_SPARE,
    NEVER,
    NO_WINDOWS,
    OBS_FRAMES,
    TERMINATED,
    Column,
    FrameRing,
    Layout,
)

from .._inputs.arguments import whole_number
from .._options import Field, Frames, Keys, Name, Prioritized, as_path
from .columns import lay_out, plain_column
from .leaf import Leaf
from .roles import Roles, below

__all__ = ["Settings", "below", "check_settings", "plain_column"]

MOST_STACK = 1024
_SHORT = {"ended": ENDED, "terminated": TERMINATED, "never": NEVER}


@dataclass(frozen=True)
class Settings(Roles):
    """A buffer's checked constructor arguments, other than where it runs."""

    capacity: int
    num_envs: int | None
    priority: Prioritized | None
    boundary: int = NO_WINDOWS
    length: int = 1
    stride: int = 1
    horizon: int | None = None  # It is above 1, since every row has a horizon of 1.
    short: str = "ended"

    @property
    def envs(self) -> int:
        return self.num_envs or 1

    @property
    def rows(self) -> int:
        return self.capacity // self.envs

    @property
    def horizon_options(self) -> dict[str, Any]:
        """The constructor's arguments for the horizon, if there is one."""
        return {} if self.horizon is None else {"horizon": self.horizon, "short": self.short}

    def with_horizon(self, horizon: Any, short: Any) -> "Settings":
        if not isinstance(short, str) or short not in _SHORT:
            raise ValueError(f"short must be one of {tuple(_SHORT)}, got {short!r}")
        if horizon is None and short != "ended":
            raise ValueError(f"short={short!r} is about rows that lack a whole horizon, so it needs horizon=n as well")
        if horizon is None or (horizon := whole_number("horizon", horizon, 1, 2**31 - 1)) == 1:
            return self
        if short == "never" and horizon > self.rows:
            raise ValueError(
                f"each env keeps {self.rows:,} rows, so with short='never' none could ever be drawn for "
                f"horizon={horizon}: pass capacity={horizon * self.envs} or more"
            )
        return replace(self, horizon=horizon, short=short)

    def chosen_envs(self, env: Any) -> tuple[range, tuple[int, ...]]:
        """The envs that a call's `env=` stands for, and the axis that their inputs have, if any."""
        count = self.envs
        if env is None:
            return range(count), () if self.num_envs is None else (count,)
        if not isinstance(env, range):
            if isinstance(env, slice | list | tuple) or getattr(env, "ndim", 0) != 0:
                raise TypeError(f"env must be one env's number or a range, got {env!r}; for other sets, pass a mask")
            first = whole_number("env", env, 0, count - 1)
            return range(first, first + 1), ()
        if env.step != 1 or not 0 <= env.start < env.stop <= count:
            raise ValueError(f"env must be a range of consecutive envs within range({count}), and not empty, got {env}")
        return env, (len(env),)

    def require_priorities(self, what: str) -> None:
        if self.priority is None:
            raise ValueError(f"{what} needs a buffer made with priority=Prioritized(...)")

    def layout(self, leaves: Sequence[Leaf]) -> Layout:
        columns, roles = lay_out(self, leaves)
        priority = self.priority or Prioritized()
        return Layout(
            tuple(columns),
            self.envs,
            self.rows,
            self._frame_ring(columns, leaves),
            self.boundary,
            self.length,
            self.stride,
            self.priority is not None,
            priority.alpha,
            priority.eps,
            priority.normalize == "buffer",
            horizon=self.horizon or 1,
            short=_SHORT[self.short] if self.horizon else ALWAYS,
            **roles,
        )

    def _frame_ring(self, columns: list[Column], leaves: Sequence[Leaf]) -> FrameRing | None:
        frames = self.frames
        if frames is None:
            return None
        has_next = any(below(leaf.path, self.role("next_obs")) for leaf in leaves)
        twinned = {column.frames_of for column in columns}
        for index, column in enumerate(columns):
            alone = column.lane == OBS_FRAMES and index not in twinned
            if alone and has_next:
                raise ValueError(
                    f"Frames needs a match for {leaves[index].name} in next_obs ({self.keys.next_obs!r}); "
                    "add it there, or leave it out of Frames(leaves=...)"
                )
        zero_padding = frames.padding == "zero" and not frames.stacked
        ring = FrameRing(0, frames.stack, bool(frames.stacked), zero_padding, has_next, grows=frames.spare is None)
        # In decimal, as the user wrote it: 1.1 * 100 is above 110 in floating point.
        spare = Fraction(str(LEAST_SPARE if frames.spare is None else frames.spare))
        length = math.ceil((1 + spare) * self.rows) + 2 * frames.stack
        if ring.grows:  # It need not grow at once for one long episode.
            length = max(length, self.rows + frames.stack + 2 * ring.most_a_row)
        return replace(ring, length=length)


def check_settings(
    capacity: int,
    num_envs: int | None,
    priority: Prioritized | None,
    frames: Frames | None,
    fields: Mapping[Name, Field] | Mapping[str, Field] | None,
    keys: Keys,
) -> Settings:
    capacity = whole_number("capacity", capacity, 1)
    if num_envs is not None and (num_envs := whole_number("num_envs", num_envs, 1)) > capacity:
        raise ValueError(f"capacity must be at least num_envs ({num_envs}), one row for each, got {capacity}")
    typed: list[tuple[str, Any, Any, str]] = [
        ("priority", priority, Prioritized | None, "Prioritized(...) or None"),
        ("frames", frames, Frames | None, "Frames(...) or None"),
        ("keys", keys, Keys, "Keys(...)"),
        ("fields", fields, Mapping | None, "a mapping of names to Field(...)"),
    ]
    if isinstance(fields, Mapping):
        typed += [(f"fields[{name!r}]", field, Field, "Field(...)") for name, field in fields.items()]
    for name, value, kind, expected in typed:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {expected}, got {value!r}")
    if frames is not None:
        whole_number("Frames.stack", frames.stack, 1, MOST_STACK)
    paths = {as_path("a key of fields", name): field for name, field in (fields or {}).items()}
    return Settings(frames, paths, keys, capacity, num_envs, priority)
