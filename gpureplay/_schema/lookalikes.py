"""Finds fields that are named as if they had a role and have none, where a read would differ if they had it."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from gpureplay_kernels.layout import FIRST_ROW, INSIDE, PAD, Layout

from .._options import ROLES, Name, Path, is_default
from .leaf import Leaf
from .nesting import label
from .settings import Settings, below

# What a name says of episodes. "ending" is either kind, "start" any other sign of a boundary, and "going" is 0 at one.
Kind: TypeAlias = Literal["ending", "terminal", "timeout", "start", "going", "discount"]

_NAMES: list[tuple[Kind, str]] = [
    ("ending", "done end ended ending last over finished eoe"),
    ("terminal", "terminal terminated termination terminate term dead absorbing gameover donenomax donenotimeout"),
    ("timeout", "timeout timedout timelimit timelimittruncated truncated truncation truncate trunc"),
    ("start", "first start begin init reset steptype prevdone lastdone"),
    ("going", "notdone nondone undone nonterminal notterminal notterminated nonfinal continue cont continuation"),
    ("discount", "discount pcont pcontinue"),
]
_KINDS = {name + plural: kind for kind, names in _NAMES for name in names.split() for plural in ("", "s")}
_KINDS["masks"] = "going"
_EPISODE_ID = re.compile(r"(episode|eps?|traj|trajectory)(ids?|idx|index|num|number)?")
# Words that say nothing of a flag's kind.
_FILLER = {"is", "was", "has", "of", "episode", "ep", "env", "agent", "agents", "all", "team", "next", "real"}
_FILLER |= {"flag", "flags", "buf", "mask", "bool", "float"}
_OBSERVATION = {"o", "ob", "obs", "obses", "observation", "observations", "s", "state", "states"}
_NEXT = {"next", "nxt"}
_MAYBE_NEXT = {"new", "prime", "p", "t", "1", "2", "after", "final", "terminal"}  # or just another observation
_REWARD = {"reward", "rewards", "rew", "rews"}
_NOT_SUMMED = {"prev", "previous", "last", "next", "go", "total", "cumulative", "episode", "sum", "mean", "scale"}


def doubts(
    settings: Settings, leaves: Sequence[Leaf], layout: Layout, n_step: int, has_breaks: bool, of_episodes: bool
) -> dict[Path, str]:
    """What to say of each such field, for a read of `n_step` steps or a look-up `of_episodes`.

    With `has_breaks` the user is known to end episodes by hand.
    """
    roles = [settings.role(role) for role in ROLES]
    plain = [
        (leaf, column.lane == FIRST_ROW)
        for leaf, column in zip(leaves, layout.columns, strict=False)
        if not any(below(leaf.path, role) for role in roles)
    ]
    found: dict[Path, str] = {}
    crossing = "episode bounds and goals run across them" if of_episodes else _what_crosses(layout, n_step)
    if crossing and not has_breaks:
        for leaf, _ in plain:
            for path, kind in _kinds(leaf):
                if advice := _ending_advice(settings, layout, leaf, path, kind, crossing):
                    found[path] = f"{label(path)} seems to mark episodes but has no role, so {crossing}. {advice}"
    if n_step > 1:
        for leaf, from_first_step in plain:
            if from_first_step:
                found = dict(_n_step_doubts(settings, layout, leaves, leaf)) | found
    return found


def _words(key: str | int) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", str(key).replace("tp1", "_next"))]


def _kind(key: str | int) -> Kind | None:
    words = _words(key)
    if _EPISODE_ID.fullmatch("".join(words)):
        return "start"
    return _KINDS.get("".join(word for word in words if word not in _FILLER))


def _kinds(leaf: Leaf) -> Iterator[tuple[Path, Kind]]:
    """A flag is one number, or one for each agent: a vector, or a dict under a flag's name."""
    if (kind := _kind(leaf.path[-1])) and math.prod(leaf.shape) == 1:
        yield leaf.path, kind
    elif math.prod(leaf.shape[1:]) == 1:
        for depth, key in enumerate(leaf.path, 1):
            if re.search("done|termina|trunca", str(key).lower()) and (kind := _kind(key)):
                yield leaf.path[:depth], kind


def _name(path: Path) -> Name:
    return path[0] if len(path) == 1 and isinstance(path[0], str) else path


def _what_crosses(layout: Layout, n_step: int) -> str | None:
    frames = layout.frames
    if layout.boundary in (INSIDE, PAD) and (layout.length > 1 or layout.stride > 1):
        return "windows run across them"
    if frames and not frames.stacked and frames.stack > 1:
        return "stacks of frames can reach across them"
    return "n-step returns run across them" if n_step > 1 else None


def _ending_advice(settings: Settings, layout: Layout, leaf: Leaf, path: Path, kind: Kind, crossing: str) -> str | None:
    """None if the roles that there are cover this field. A role that is None has been thought of."""
    keys, name = settings.keys, _name(path)
    knows_terminals = layout.terminated >= 0 or keys.terminated is None
    knows_timeouts = layout.truncated >= 0 or keys.truncated is None
    named = {role: _kind((settings.role(role) or ("",))[-1]) for role in ("terminated", "truncated")}
    if kind == "discount" or (knows_terminals and knows_timeouts) or named["truncated"] == "ending":
        return None
    flagless = layout.terminated < 0 and layout.truncated < 0
    unsettled = [role for role, known in (("terminated", knows_terminals), ("truncated", knows_timeouts)) if not known]
    ignore = f"If it marks no further endings, say so with Keys({', '.join(f'{role}=None' for role in unsettled)})"
    if path != leaf.path or math.prod(leaf.shape) != 1:
        joint = "Add joint flags for the whole env, called 'terminated' and 'truncated' or named in Keys"
        return f"{joint}. {ignore}" if flagless else None
    if kind in ("start", "going"):
        flags = "Write 'terminated' and 'truncated' with each episode's last step, or call end_episodes after it"
        return f"{flags}. {ignore}" if flagless else None
    if kind == "timeout" and not knows_timeouts:
        return f"Pass Keys(truncated={name!r}), and see that terminated is false at a mere time limit. {ignore}"
    if kind == "terminal" and not knows_terminals and not (layout.discount >= 0 and crossing.startswith("n-step")):
        return f"Pass Keys(terminated={name!r}). {ignore}"
    if kind != "ending" or named["terminated"] == "ending":
        return None
    if layout.terminated >= 0:
        return f"Pass Keys(truncated={name!r}), which may be set at every kind of ending. {ignore}"
    if layout.truncated >= 0:
        return f"Write it as false at a mere time limit, and pass Keys(terminated={name!r}). {ignore}"
    return (
        f"If it is set only at true endings, pass Keys(terminated={name!r}). If it is set at time limits too, pass "
        f"Keys(truncated={name!r}), and give true endings a field 'terminated'. {ignore}"
    )


def _n_step_doubts(
    settings: Settings, layout: Layout, leaves: Sequence[Leaf], leaf: Leaf
) -> Iterator[tuple[Path, str]]:
    """Of a plain leaf that an n-step row takes from its first step."""
    keys, words, kind = settings.keys, set(_words(leaf.path[-1])), _kind(leaf.path[-1])
    first_step = "but has no role, so an n-step row holds only its first step's"
    if path := _successor(settings, leaves, leaf):
        last = (*keys.last, path[0])
        advice = f"Pass Keys(last={last!r})"
        if len(path) > 1:
            advice = f"Pass Keys(next_obs={path!r}), or move it to the top level and list it in Keys(last=...)"
        yield path, f"{label(path)} seems to belong to the next step {first_step}. {advice}"
    elif layout.discount < 0 and math.prod(leaf.shape) == 1 and kind in ("discount", "going"):
        if kind == "discount" or layout.terminated < 0:
            advice = f"If it multiplies gamma, pass Keys(discount={_name(leaf.path)!r}); if not, rename it"
            yield leaf.path, f"{leaf.name} seems to be a discount {first_step}. {advice}"
    elif words & _REWARD and not words & _NOT_SUMMED and is_default(keys.reward):
        advice = (
            "To have it summed, stack it with 'reward' on a last axis. To keep it as it is, pass Keys(reward='reward')"
        )
        yield leaf.path, f"{leaf.name} seems to be a reward {first_step}. {advice}"


def _successor(settings: Settings, leaves: Sequence[Leaf], leaf: Leaf) -> Path | None:
    """The path, at or above the leaf, whose name says that it is another field one step on."""
    has_next_obs = any(below(other.path, settings.role("next_obs")) for other in leaves)
    for depth, key in enumerate(leaf.path):
        above = leaf.path[:depth]
        siblings = {other.path[depth] for other in leaves if other.path[:depth] == above and other.path != above} - {
            key
        }
        words = _words(re.sub("^next|next$|prime$", r"_\g<0>_", str(key)))
        if (stem := [word for word in words if word not in _NEXT]) != words:
            # A name that the default Keys.last covers has been left out of it, perhaps on purpose.
            overlooked = bool(depth) or not re.match("next(_|$)", str(key))
            follows = overlooked and (not stem or stem in map(_words, siblings))
            follows = follows or (len(stem) == 1 and stem[0] in _OBSERVATION)
        else:
            stem = [word for word in words if word not in _MAYBE_NEXT]
            marked = (
                (bool(set(words) & (_MAYBE_NEXT - {"t"})) or str(key).endswith(("_", "'")))
                and len(stem) == 1
                and stem[0] in _OBSERVATION
            )
            presents = ([word for word in _words(other) if word not in ("0", "t")] for other in siblings)
            follows = marked and not has_next_obs and any(name and set(name) <= _OBSERVATION for name in presents)
        if follows:
            return (*above, key)
    return None
