"""Finds the breaks in an env's steps that the buffer does not find by itself.

Steps are nested dicts of [T, E, ...]. Tensors on a GPU are not read on the host.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._adapting import differ
from .._options import Path
from ._data import Step, entry

_COLLECTORS_IDS = ("collector", "traj_ids")
_OTHER_IDS = (("traj_ids",), ("episode",))
IDS = (_COLLECTORS_IDS, *_OTHER_IDS)
# These stand at the root and in "next" too, but describe a transition: the root's need not be the last step's.
_OUTCOMES = ("reward", "done", "terminated", "truncated")
EVIDENCE = (*IDS, ("is_init",))  # of breaks, besides observations


class Link(NamedTuple):
    """An entry that joins steps: where a step follows another, its `start` is that one's `stop`."""

    path: Path
    start: Tensor
    stop: Tensor


def _carried(step: Step, following: Step, path: Path = ()) -> Iterator[Link]:
    """The entries that a collector carries from one step's "next" to the root of the step after it."""
    for key, after in following.items():
        before = step.get(key)
        if type(before) is dict and type(after) is dict:
            yield from _carried(before, after, (*path, key))
        elif isinstance(before, Tensor) and isinstance(after, Tensor) and before.shape == after.shape:
            yield Link((*path, key), before, after)


def links_of(steps: Step) -> list[Link]:
    """Saved states hold a tensor for each, in this order, so new kinds of link go last."""
    following = steps.get("next")
    links = {link.path: link for link in _carried(steps, following if type(following) is dict else {})}
    if (ids := entry(steps, _COLLECTORS_IDS)) is not None:
        links[_COLLECTORS_IDS] = Link(_COLLECTORS_IDS, ids, ids)
    ordered = [links[path] for path in sorted(links)]
    others = {path: one_a_row(steps, path) for path in _OTHER_IDS if path not in links}
    more = [Link(path, ids, ids) for path, ids in others.items() if ids is not None]
    return ordered + sorted(more, key=lambda link: link.start.is_floating_point())


def one_a_row(steps: Step, path: Path | None) -> Tensor | None:
    """The entry as [T, E], if it has that many elements."""
    tensor = None if path is None else entry(steps, path)
    return None if tensor is None or tensor.shape[2:].numel() != 1 else tensor.reshape(tensor.shape[:2])


def is_own(link: Link, compared: set[Path]) -> bool:
    """Whether the adapter must compare it, given what the buffer compares."""
    return link.path not in compared and link.path[-1] not in _OUTCOMES


def breaks_of(
    steps: Step, links: list[Link], compared: set[Path], stopped_at: list[Tensor | None], mask: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """bool [T, E] each: the steps that are known to begin an episode, and those whose observations jump."""
    cuts: list[Tensor] = []
    jumps: list[Tensor] = []
    for index, link in enumerate(links):
        if is_own(link, compared):
            stop = stopped_at[index] if index < len(stopped_at) else None
            (cuts if link.path in IDS else jumps).append(_differs(link, stop))
    if links and not stopped_at:  # These steps continue no earlier write.
        cuts.append(torch.zeros(links[0].start.shape[:2], dtype=torch.bool, device=links[0].start.device))
        cuts[-1][0] = True
    if mask is not None:  # The steps on the two sides of padding stay apart.
        cuts.append((mask.reshape(mask.shape[:2]) == 0).roll(1, 0))
        cuts[-1][0] = False
    if (first := one_a_row(steps, ("is_init",))) is not None:
        cuts.append(first != 0)
    return cuts, jumps


def _differs(link: Link, stopped_at: Tensor | None) -> Tensor:
    """bool [T, E]: the steps that do not start where the one before stopped, if that is known."""
    _, start, stop = link
    if stopped_at is None:
        first = torch.zeros((1, start.shape[1]), dtype=torch.bool, device=start.device)
    else:
        first = differ(start[:1], stopped_at[None], axes=2)
    return first if len(start) == 1 else torch.cat([first, differ(start[1:], stop[:-1], axes=2)])


def union(breaks: list[Tensor]) -> Tensor:
    return functools.reduce(lambda total, more: total | more.to(total.device), breaks)


def no_stream(paths: Iterable[Path]) -> ValueError:
    """The refusal for a buffer with these entries, most of whose steps jump."""
    known = list(paths)
    carried = [path for path in known if ("next", *path) in known and path[-1] not in _OUTCOMES]
    return ValueError(
        f"most steps do not follow the one before them: one of the entries {carried} is not the same entry of that "
        "step's 'next', so returns, stacks and slices would stop after one step. Write each env's steps in order, as "
        "[num_envs, time]. If a policy or a transform changes such an entry, have it write to another key, or leave "
        "it out with data.exclude(('next', key))"
    )
