"""Lays the leaves out as the columns that kernels store, and refuses options that do not fit them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpureplay_kernels.layout import FIRST_ROW, NEXT_FRAMES, OBS_FRAMES, Column

from .._options import ROLES, Keys, Path, is_default
from .leaf import Leaf
from .nesting import label
from .roles import Roles, below


def lay_out(roles: Roles, leaves: Sequence[Leaf]) -> tuple[list[Column], dict[str, Any]]:
    """One column a leaf, then a float32 copy of the discount if it has another dtype; and the roles of `Layout`."""
    if not leaves:
        raise ValueError("a step must have at least one field")
    _check_names(roles, [leaf.path for leaf in leaves])
    indices = {role: _role_index(roles, role, leaves) for role in ROLES[2:]}
    columns, sums = [_column(roles, leaf, leaves) for leaf in leaves], _summed_columns(roles, leaves)
    for index, repeated in _links(roles, leaves, indices.pop("episode")).items():
        columns[index] = dataclasses.replace(columns[index], repeats=repeated)
    if indices["discount"] >= 0 and leaves[indices["discount"]].dtype != torch.float32:
        shape = leaves[indices["discount"]].shape
        indices["discount"] = len(columns)
        columns.append(Column(shape, shape, torch.float32, torch.float32))
    return columns, {**indices, "sums": sums}


def plain_column(leaf: Leaf, lane: int = FIRST_ROW) -> Column:
    field = leaf.field
    return Column(leaf.shape, leaf.shape, leaf.stored, leaf.dtype, lane, field.batch_dim, quantize=field.quantize)


def _one_array(role: str) -> str:
    """Advice for a role that came in parts, as one for each agent does. Turning it off would change the returns."""
    if role == "reward":
        return "stack its parts on a last axis, and n-step returns sum each of them"
    if role == "episode":
        return "name a field that holds one id for the env's episode"
    if role == "discount":
        return "name a field that holds one joint discount for the env, or multiply yours in after the read"
    joint = "true once every agent has terminated" if role == "terminated" else "true when it is cut short"
    return (
        f"add a joint flag for the whole env, {joint}, and name it, as in Keys({role}='env_{role}'). The agents' own "
        "flags are then plain data: list them in Keys(last=...) for n-step returns. "
        "See 'Agents that end early' in docs/transitions.md"
    )


def _observation_pairs(roles: Roles, leaves: Sequence[Leaf]) -> dict[int, int]:
    """For each leaf of obs that next_obs has too, with rows of the same shape, that one. Frames choose their own."""
    index_of, pairs = {leaf.path: index for index, leaf in enumerate(leaves)}, {}
    for index, leaf in enumerate(leaves):
        if roles.frames is None and roles.role("obs") and below(leaf.path, roles.role("next_obs")):
            twin = index_of.get(roles.present_of(leaf.path) or ())
            # Rows of shape [1] are those of shape [].
            if twin is not None and 0 not in leaf.shape and (leaves[twin].shape or (1,)) == (leaf.shape or (1,)):
                pairs[twin] = index
    return pairs


def _are_comparable(left: Leaf, right: Leaf) -> bool:
    """Whether equal values are stored as equal bits."""
    return (left.stored, left.field.quantize) == (right.stored, right.field.quantize)


def uncompared_pair(roles: Roles, leaves: Sequence[Leaf]) -> tuple[Leaf, Leaf] | None:
    """A leaf of obs and that of next_obs, if only their stored forms keep the two from being compared at all."""
    pairs = [(leaves[obs], leaves[next_obs]) for obs, next_obs in _observation_pairs(roles, leaves).items()]
    return pairs[0] if pairs and not any(_are_comparable(*pair) for pair in pairs) else None


def _links(roles: Roles, leaves: Sequence[Leaf], episode: int) -> dict[int, int]:
    """For each leaf that repeats one of the previous row within an episode, that leaf."""
    pairs = _observation_pairs(roles, leaves).items()
    links = {obs: next_obs for obs, next_obs in pairs if _are_comparable(leaves[obs], leaves[next_obs])}
    return links if episode < 0 else links | {episode: episode}


def _summed_columns(roles: Roles, leaves: Sequence[Leaf]) -> tuple[int, ...]:
    summed = {index: leaf for index, leaf in enumerate(leaves) if roles.is_summed(leaf.path)}
    for leaf in summed.values():
        for role in ROLES:
            if role != "reward" and below(leaf.path, roles.role(role)) and leaf.path != roles.role("reward"):
                raise ValueError(f"{leaf.name} belongs to Keys.{role}, so it cannot be in Keys.sums too")
        if leaf.dtype != torch.float32 or not leaf.verbatim:
            raise TypeError(
                f"{leaf.name} is in Keys.sums, so like the reward it must be real numbers, stored as plain "
                "float32, with no Field that sets another dtype, store, quantize or batch_dim; "
                f"got {leaf.dtype} with {leaf.field}"
            )
    return tuple(summed)


def _check_names(roles: Roles, paths: list[Path]) -> None:
    named = [(f"Keys.{role}", roles.role(role)) for role in ROLES if not is_default(getattr(roles.keys, role))]
    named += [("fields", path) for path in roles.fields] + [("Keys.sums", path) for path in roles.sums]
    patterns = set(roles.keys.last) - set(Keys.last)
    named += [("Keys.last", (name,)) for name in patterns if not set(name) & set("*?[")]
    if roles.frames:
        obs = roles.role("obs")
        if obs is None:
            raise ValueError("Frames needs Keys.obs to name a field")
        named += [("Frames", obs + leaf) for leaf in roles.frame_leaves()]
    for option, prefix in named:
        if prefix is not None and not any(below(path, prefix) for path in paths):
            known = [path[0] if len(path) == 1 else path for path in paths]
            lacks_obs = option == "Frames" and prefix == roles.role("obs")
            advice = "; name the observation with Keys(obs=...)" if lacks_obs else ""
            raise ValueError(f"{option} needs {label(prefix)}, but the step has only {known}{advice}")


def _role_index(roles: Roles, role: str, leaves: Sequence[Leaf]) -> int:
    path = roles.role(role)
    for index, leaf in enumerate(leaves):
        if not below(leaf.path, path):
            continue
        if leaf.path != path:
            raise TypeError(f"{label(path or ())} is the {role}, so it must be one array; {_one_array(role)}")
        if role != "reward" and math.prod(leaf.shape) != 1:
            raise ValueError(
                f"{leaf.name} must have one value a row, got rows of shape {leaf.shape}; {_one_array(role)}"
            )
        if (leaf.dtype.is_complex and role != "episode") or (role == "reward" and leaf.dtype != torch.float32):
            raise TypeError(
                f"{leaf.name} is the {role}, which cannot be {leaf.dtype}; write real numbers with no "
                "Field(dtype=...), and keep a copy under another name if you need one"
            )
        if leaf.stored != leaf.dtype or leaf.field.batch_dim or roles.framed(leaf.path):
            raise ValueError(
                f"{leaf.name} is the {role}, which takes no store, quantize, batch_dim or Frames; leave it out of "
                "that option"
            )
        return index
    return -1


def _column(roles: Roles, leaf: Leaf, leaves: Sequence[Leaf]) -> Column:
    column = plain_column(leaf, roles.lane(leaf))
    role = roles.framed(leaf.path)
    if not role or not roles.frames:
        return column
    stack = roles.frames.stack
    if leaf.field.batch_dim:
        raise ValueError(f"{leaf.name} is stored as frames, so it takes no batch_dim")
    quantize = leaf.field.quantize
    if quantize and quantize[0] != 0 and roles.frames.padding == "zero" and not roles.frames.stacked:
        raise ValueError(
            f"{leaf.name} is padded with its lowest level, so padding='zero' needs a lowest level of 0, "
            f"got quantize={quantize}; use Field(store=...) or padding='repeat'"
        )
    if roles.frames.stacked and stack > 1 and (not leaf.shape or leaf.shape[0] % stack):
        raise ValueError(
            f"{leaf.name} must stack {stack} frames on its leading axis, got rows of shape {leaf.shape}; if they "
            "are on another axis move it to the front with np.moveaxis, if it is one frame pass "
            "Frames(..., stacked=False), and if it is no stack leave it out of Frames(leaves=...)"
        )
    return dataclasses.replace(
        column,
        out_shape=leaf.shape if roles.frames.stacked else (stack, *leaf.shape),
        lane=OBS_FRAMES if role == "obs" else NEXT_FRAMES,
        stack=stack,
        frames_of=-1 if role == "obs" else _obs_twin(roles, leaf, leaves),
    )


def _obs_twin(roles: Roles, leaf: Leaf, leaves: Sequence[Leaf]) -> int:
    for index, twin in enumerate(leaves):
        if twin.path == roles.present_of(leaf.path):
            if (twin.shape, twin.dtype, twin.field) != (leaf.shape, leaf.dtype, leaf.field):
                raise ValueError(
                    f"{leaf.name} shares frames with {twin.name}, so it needs the same shape, dtype and "
                    f"Field: expected {twin.shape} {twin.dtype} {twin.field}, "
                    f"got {leaf.shape} {leaf.dtype} {leaf.field}"
                )
            return index
    raise ValueError(f"{leaf.name} is stored as frames, but obs has no such leaf")
