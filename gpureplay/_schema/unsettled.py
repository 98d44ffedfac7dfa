"""Refuses a read that depends on episodes while a field with a known name has no role, and gives the line to write."""

import dataclasses
import glob
from collections.abc import Iterable, Sequence
from typing import Any

from gpureplay_kernels.layout import FIRST_ROW

from .._options import Keys, Name, Path
from .columns import uncompared_pair
from .known_names import ENDINGS, OF_THE_LAST_STEP, Meaning, meaning_of, summand_at
from .leaf import Leaf
from .nesting import label
from .settings import Settings, below

_FLAGS = ("terminated", "truncated")
_WHERE = "Pass it to the constructor, or for a saved buffer to load(path, keys=...)"


def as_name(path: Path) -> Name:
    return path[0] if len(path) == 1 and isinstance(path[0], str) else path


def line(keys: Keys, **roles: Any) -> str:
    """The argument to write, with the roles that the user has given already."""
    return f"keys={dataclasses.replace(keys, **roles)!r}"


def _refusal(cause: str, *remedies: str, where: str = _WHERE) -> ValueError:
    return ValueError("\n- ".join([f"{cause}.", *remedies]) + f"\n{where}")


def _named(settings: Settings, leaves: Sequence[Leaf]) -> dict[Path, Meaning]:
    """The leaves that have a known name and no role."""
    meanings = {leaf.path: meaning_of(leaf.path, leaf.shape) for leaf in leaves if not settings.has_role(leaf.path)}
    return {path: meaning for path, meaning in meanings.items() if meaning}


def _has_field(settings: Settings, leaves: Sequence[Leaf], role: str) -> bool:
    return any(below(leaf.path, settings.role(role)) for leaf in leaves)


def without_comparing(settings: Settings) -> str:
    """The next observation loses its role, and must still come from an n-step row's last step."""
    keys, top = settings.keys, (settings.role("next_obs") or ("next_obs",))[0]
    where = "in the constructor or in load(path, keys=...)"
    if settings.is_in_last(top):
        return f"{line(keys, next_obs=None)}, {where}"
    if isinstance(top, str) and (settings.role("obs") or ())[:1] != (top,):
        return f"{line(keys, next_obs=None, last=(*keys.last, glob.escape(top)))}, {where}"
    return f"write the next observation as a top-level field 'next_obs', and pass {line(keys, next_obs=None)}"


def require_comparable(settings: Settings, leaves: Sequence[Leaf]) -> None:
    """For every read that stops at a break, which observations with different stored forms would fail to show."""
    if (pair := uncompared_pair(settings, leaves)) is None:
        return
    obs, next_obs = pair
    compact = min(pair, key=lambda leaf: (not leaf.dtype.is_floating_point, leaf.stored.itemsize))
    options = {"dtype": compact.dtype, "store": compact.field.store, "quantize": compact.field.quantize}
    fields = []
    for leaf in pair:
        own = options | {"batch_dim": leaf.field.batch_dim}
        arguments = ", ".join(f"{name}={value}" for name, value in own.items() if value)
        fields.append(f"{as_name(leaf.path)!r}: Field({arguments})")
    forms = [f"{leaf.field.quantize} in 256 levels" if leaf.field.quantize else leaf.stored for leaf in pair]
    raise _refusal(
        f"{obs.name} is stored as {forms[0]} and {next_obs.name} as {forms[1]}, so they cannot be compared, and this "
        "read could run across a reset that no flag marks",
        f"To compare them, make the buffer with fields={{{', '.join(fields)}}}",
        f"If flags or calls mark every ending: {without_comparing(settings)}",
        where="Saved rows go into such a new buffer with extend_episodes(path)",
    )


def require_known_boundaries(settings: Settings, leaves: Sequence[Leaf]) -> None:
    """For every read that stops at an episode's end."""
    require_comparable(settings, leaves)
    keys, named = settings.keys, _named(settings, leaves)
    unsettled = [role for role in _FLAGS if getattr(keys, role) is not None and not _has_field(settings, leaves, role)]
    if unsettled and (endings := {path: meaning for path, meaning in named.items() if meaning in ENDINGS}):
        raise _ending_refusal(keys, endings, unsettled)
    if len(unsettled) < len(_FLAGS):
        return
    for path, meaning in named.items():
        cause = f"{label(path)} may mark episodes but has no role, so this read could run across them"
        ignored = f"If obs and next_obs, or your calls, already show every ending: {line(keys, truncated=None)}"
        if meaning is Meaning.GOING_ON:
            raise _refusal(cause, f"If it is 0 at endings, also write 'terminated' as {as_name(path)!r} == 0", ignored)
        if meaning is Meaning.EPISODE_ID and not settings.is_given("episode"):
            raise _refusal(cause, f"If it changes with the episode: {line(keys, episode=as_name(path))}", ignored)
        if meaning is Meaning.START and not settings.is_given("episode"):
            counted = "If it marks first steps, also write each env's running count of them as 'episode'"
            raise _refusal(cause, f"{counted}: {line(keys, episode='episode')}", ignored)


def _ending_refusal(keys: Keys, endings: dict[Path, Meaning], unsettled: list[str]) -> ValueError:
    """Each line leaves no field of `endings` in doubt, so that following it is the only step."""

    def settling(**roles: Name | None) -> str:
        if len(endings) > len(roles):
            roles = dict.fromkeys(unsettled) | roles
        return line(keys, **roles)

    first_of = {meaning: as_name(path) for path, meaning in reversed(endings.items())}
    meanings = {"terminated": Meaning.TERMINAL, "truncated": Meaning.TIMEOUT}
    plain = {role: first_of[meanings[role]] for role in unsettled if meanings[role] in first_of}
    lacks_terminals, remedies = "terminated" in unsettled and "terminated" not in plain, []
    if (either := first_of.get(Meaning.ENDING)) is not None and lacks_terminals:
        remedies.append(f"If {either!r} is set only at true endings: {settling(**plain, terminated=either)}")
    if either is not None and "truncated" in unsettled:  # It covers the time limits, whatever else it is set at.
        remedies.append(
            f"If {either!r} is set at every ending, time limits included: {settling(**plain | {'truncated': either})}"
            + ". To stop bootstrapping at true endings, also write them in a field 'terminated'" * lacks_terminals
        )
    if plain and not remedies:
        remedies.append(f"If the names mean what they say: {settling(**plain)}")
    if not remedies:  # The role that the name suggests has another field already.
        role = next(role for role in _FLAGS if role not in unsettled)
        name = next(iter(first_of.values()))
        remedies.append(f"If {name!r} is the {role} flag: {line(keys, **dict.fromkeys(unsettled), **{role: name})}")
        remedies.append("If it marks only some of those endings, write all of them in one field, and name that so")
    remedies.append(f"If no further ending is marked: {settling()}")
    names = " and ".join(map(label, endings))
    return _refusal(
        f"{names} may end episodes, but Keys has no field for {' or '.join(unsettled)}, so this read could run across "
        "those endings",
        *remedies,
    )


def require_known_discount(settings: Settings, leaves: Sequence[Leaf]) -> None:
    """For such a read with `gamma`."""
    for path, meaning in _named(settings, leaves).items():
        if meaning is Meaning.DISCOUNT and not settings.is_given("discount"):
            raise _refusal(
                f"{label(path)} has no role, so the returns and the discounts would leave it out",
                f"If it multiplies gamma: {line(settings.keys, discount=as_name(path))}",
                f"If not: {line(settings.keys, discount=None)}",
            )


def require_known_sums(keys: Keys, paths: Iterable[Path], where: str = _WHERE) -> None:
    """`paths` are those of the leaves that have no role."""
    names = [as_name(field) for field in dict.fromkeys(map(summand_at, paths)) if field]
    if names and keys.sums is None:
        raise _refusal(
            f"an n-step row sums the reward, but would hold only one step's {', '.join(map(repr, names))}",
            f"To sum them too: {line(keys, sums=names)}",
            f"To keep one step's: {line(keys, sums=[])}",
            where=where,
        )


def require_known_steps(settings: Settings, leaves: Sequence[Leaf]) -> None:
    """For `n_step > 1`: it must be clear which fields are summed, and which come from the last step."""
    keys = settings.keys
    plain = [leaf.path for leaf in leaves if not settings.has_role(leaf.path)]
    require_known_sums(keys, plain)
    if keys.next_obs is None or not _has_field(settings, leaves, "obs"):
        return
    if all(settings.lane(leaf) == FIRST_ROW or _is_like_a_flag(settings, leaf) for leaf in leaves):
        named_so = [f"If it is {name!r}: {line(keys, next_obs=name)}" for name in _shaped_like_obs(settings, leaves)]
        raise _refusal(
            "an n-step row takes its next observation from its last step, and no field is known to be that",
            *(named_so or ["If you have it, write it as 'next_obs', or name its field with Keys(next_obs=...)"]),
            f"If there is none: {line(keys, next_obs=None)}",
        )


def _is_like_a_flag(settings: Settings, leaf: Leaf) -> bool:
    """By its role or its name, as `done` and `next_done` are."""
    if below(leaf.path, settings.role("next_obs")):
        return False
    path = settings.present_of(leaf.path) or leaf.path
    return leaf.is_flag or path[-1] in _FLAGS or meaning_of(path, leaf.shape) in OF_THE_LAST_STEP


def _shaped_like_obs(settings: Settings, leaves: Sequence[Leaf]) -> list[Name]:
    """The fields without a role that have the leaves of obs. They only fill in the advice."""

    def form(root: Path) -> set[Any]:
        return {(leaf.path[len(root) :], leaf.shape) for leaf in leaves if below(leaf.path, root)}

    roots = dict.fromkeys(leaf.path[:depth] for leaf in leaves for depth in range(1, len(leaf.path) + 1))
    obs = form(settings.role("obs") or ())
    return [as_name(root) for root in roots if not settings.has_role(root) and form(root) == obs]
