"""Finds where an env's steps stop following each other, and writes steps so that nothing reaches across.

Steps are nested dicts of [T, E, ...]. Tensors on a GPU are not read on the host.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpureplay_kernels.warn import warn

from .._buffer.adapting import AdapterHandle, differ
from .._options import Path
from .._replay import ReplayBuffer
from .._sequence import SequenceBuffer
from ._data import Step, entry, map_tensors, with_entry

_COLLECTORS_IDS = ("collector", "traj_ids")
_OTHER_IDS = (("traj_ids",), ("episode",))
# These stand at the root and in "next" too, but describe a transition: the root's need not be the last step's.
_OUTCOMES = ("reward", "done", "terminated", "truncated")
_JUMPS_TO_WARN = 8
EVIDENCE = (_COLLECTORS_IDS, *_OTHER_IDS, ("is_init",))  # of breaks, besides observations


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
    for path in _OTHER_IDS:
        ids = None if path in links else one_a_row(steps, path)
        if ids is not None and not ids.is_floating_point():
            ordered.append(Link(path, ids, ids))
    return ordered


def one_a_row(steps: Step, path: Path | None) -> Tensor | None:
    """The entry as [T, E], if it has that many elements."""
    tensor = None if path is None else entry(steps, path)
    return None if tensor is None or tensor.shape[2:].numel() != 1 else tensor.reshape(tensor.shape[:2])


def jumps_of(links: list[Link], stopped_at: list[Tensor]) -> dict[Path, Tensor]:
    """bool [T, E] for each link: the steps that do not start where the one before stopped, if that is known."""
    jumps = {}
    for index, (path, start, stop) in enumerate(links):
        if path[-1] in _OUTCOMES:
            continue
        if index < len(stopped_at):
            jump = differ(start[:1], stopped_at[index][None], axes=2)
        else:
            jump = torch.full((1, start.shape[1]), not stopped_at, device=start.device)
        jumps[path] = jump if len(start) == 1 else torch.cat([jump, differ(start[1:], stop[:-1], axes=2)])
    return jumps


def declared_breaks(steps: Step, mask: Tensor | None) -> list[Tensor]:
    """bool [T, E] each. Padding counts as a break, so that the steps on its two sides stay apart."""
    declared = [] if mask is None else [mask.reshape(mask.shape[:2]) == 0]
    if (first := one_a_row(steps, ("is_init",))) is not None:
        declared.append(first != 0)
    return declared


def union(breaks: list[Tensor]) -> Tensor:
    return functools.reduce(lambda total, more: total | more.to(total.device), breaks)


class JumpWatch:
    """Warns if a stream never continues, since every return then covers one step. It reads host tensors only."""

    def __init__(self) -> None:
        self.active = True
        self._jumps = 0
        self._ended: Tensor | bool = True  # each env's newest step

    def see(self, handle: AdapterHandle, steps: Step, jumps: dict[Path, Tensor], declared: list[Tensor]) -> None:
        flags = [one_a_row(steps, handle.role(role)) for role in ("terminated", "truncated")]
        endings = [flag != 0 for flag in flags if flag is not None]
        declared = declared + [jump for path, jump in jumps.items() if path in (_COLLECTORS_IDS, *_OTHER_IDS)]
        if not jumps or not all(part.is_cpu for part in (*jumps.values(), *declared, *endings)):
            self.active = False
            return
        jumped = union(list(jumps.values()))
        ended = union([torch.zeros_like(jumped), *endings])
        after_ending = ended.roll(1, 0)
        after_ending[0], self._ended = self._ended, ended[-1]
        running = ~union([after_ending, *declared])
        self._jumps += int(running.sum())
        self.active = not (running & ~jumped).any()
        if self.active and self._jumps >= _JUMPS_TO_WARN:
            self.active = False
            path = max(jumps, key=lambda path: int(jumps[path][running].sum()))
            warn(
                f"no step so far follows the one before it: entry {path} is not that step's {('next', *path)}, so "
                "every return, stack and slice stops after one step. Write each env's steps in order, as "
                "[num_envs, time]. If a policy or a transform changes that entry, have it write to another key"
            )


def extend_apart(
    buffer: ReplayBuffer | SequenceBuffer, steps: Step, breaks: Tensor, mask: Tensor | None, priorities: Tensor | None
) -> Tensor:
    """`buffer.extend`, with a break before each step in `breaks` [T, E]. Returns the ids. Needs the buffer's lock."""
    on_host = breaks.is_cpu
    inside = len(breaks) > 1 and (not on_host or bool(breaks[1:].any()))
    handle = AdapterHandle(buffer)
    path = handle.role("truncated")
    flag = one_a_row(steps, path) if inside else None
    if inside and flag is None:
        return _extend_in_pieces(buffer, steps, breaks, mask, priorities)
    if not on_host or breaks[0].any():
        if on_host and buffer.nbytes:
            buffer.extend(map_tensors(steps, lambda tensor: tensor[:0]))  # bad steps must leave no break behind
        buffer.end_episodes(breaks[0])
    if flag is None or path is None:
        return buffer.extend(steps, mask=mask, priorities=priorities, return_ids=True)
    # A write ends an episode at each raised flag, and the break outlasts the flag. So any number take one write.
    before_break = torch.cat([breaks[1:], torch.zeros_like(breaks[:1])]).to(flag.device)
    given: Any = entry(steps, path)
    raised = with_entry(steps, path, flag.masked_fill(before_break, 1).reshape(given.shape))
    ids = buffer.extend(raised, mask=mask, priorities=priorities, return_ids=True)
    if isinstance(buffer, ReplayBuffer):  # the flag of slices is the adapter's own
        handle.rewrite_flags(ids.reshape(-1), with_entry({}, path, given.flatten(0, 1)))
    return ids


def _extend_in_pieces(
    buffer: ReplayBuffer | SequenceBuffer, steps: Step, breaks: Tensor, mask: Tensor | None, priorities: Tensor | None
) -> Tensor:
    """For steps without a flag: a write from each break to the next. On a GPU, any step may be one."""
    buffer.extend(steps, mask=False)  # adds nothing, but refuses bad steps before the first piece is in
    cuts = breaks.any(1).nonzero().flatten().tolist() if breaks.is_cpu else range(len(breaks))
    ids = []
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(breaks)})):
        piece = slice(start, stop)
        buffer.end_episodes(breaks[start])
        ids.append(
            buffer.extend(
                map_tensors(steps, operator.itemgetter(piece)),
                mask=None if mask is None else mask[piece],
                priorities=None if priorities is None else priorities[piece],
                return_ids=True,
            )
        )
    return torch.cat(ids)
