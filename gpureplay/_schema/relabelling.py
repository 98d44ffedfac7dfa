"""Applies a `Hindsight` to the schema: which leaves of a batch change, and where their new values are read."""

from typing import NamedTuple

import torch

from gpureplay_kernels.contract.goals import GoalCopies
from gpureplay_kernels.layout import Layout

from .._options import Name, Path, as_path
from .names import leaves_below
from .nesting import label
from .schema import Schema
from .selection import Choice, chosen_columns, images_by_leaf
from .settings import Settings


class Conversion(NamedTuple):
    """A leaf of the desired goal in the batch, whose new value is a leaf of the achieved goal, cast or as an Image."""

    place: int  # among the batch's tensors
    column: int
    batch_dim: int
    source: Path
    as_image: Choice | None  # if the leaf is an Image, the read that makes the goal one too


class Relabelling(NamedTuple):
    achieved: Path
    desired: Path  # in next_obs
    only_achieved: Choice
    # Whether the batch holds all of each, as they are stored.
    has_achieved: bool
    has_desired: bool
    copies: GoalCopies  # These are the leaves of the desired goal that the kernel which chooses goals writes.
    conversions: tuple[Conversion, ...]  # These are its others.
    # The places of these among the batch's tensors, or -1.
    reward: int
    terminated: int
    discount: int
    endings: tuple[Path, ...]  # if a discount is stored: its path, then that of any terminated flag


def plan_relabelling(
    achieved: Name, desired: Name, choice: Choice | None, settings: Settings, schema: Schema, layout: Layout
) -> Relabelling:
    obs, next_obs, leaves = settings.role("obs"), settings.role("next_obs"), schema.leaves
    if obs is None or next_obs is None:
        raise ValueError("Hindsight needs Keys.obs and Keys.next_obs to name the fields that hold the goals")
    if layout.reward < 0 and settings.keys.reward is not None:
        raise ValueError(
            "Hindsight replaces the reward, and there is no field 'reward': name yours with Keys(reward=...), or pass "
            "Keys(reward=None) if you store none"
        )

    def parts(option: str, root: Path) -> dict[Path, int]:
        return {leaves[index].path[len(root) :]: index for index in leaves_below(f"Hindsight.{option}", root, leaves)}

    def form(index: int) -> tuple[tuple[int, ...], int]:
        return layout.columns[index].out_shape, layout.columns[index].batch_dim

    fields, named_images, _ = choice or (None, (), ())
    columns, images = chosen_columns(fields, leaves, layout), images_by_leaf(named_images, leaves)
    source, targets = (
        next_obs + as_path("achieved", achieved),
        [root + as_path("desired", desired) for root in (obs, next_obs)],
    )
    sources, copies, conversions = parts("achieved", source), {}, []
    for target in targets:
        forms = [{part: form(index) for part, index in each.items()} for each in (sources, parts("desired", target))]
        if forms[0] != forms[1]:
            given, needed = ([(*part, shape) if part else shape for part, (shape, _) in each.items()] for each in forms)
            raise ValueError(
                f"{label(source)} replaces {label(target)}, so they need the same nesting, shapes and batch_dim, "
                f"got {given} and {needed}"
            )
        for part, index in parts("desired", target).items():
            path, dtypes = source + part, (leaves[sources[part]].dtype, leaves[index].dtype)
            if dtypes[0] != dtypes[1] and (index in images or not torch.can_cast(*dtypes)):
                raise TypeError(
                    f"{leaves[index].name} is {dtypes[1]}, so {label(path)}, {dtypes[0]}, cannot replace it"
                )
            if index not in columns:
                continue
            if dtypes[0] == dtypes[1] and index not in images:
                copies[columns.index(index)] = sources[part]
            else:
                as_image = ((path,), ((path, images[index]),), ()) if index in images else None
                conversions.append(Conversion(columns.index(index), index, form(index)[1], path, as_image))

    def is_whole(root: Path) -> bool:
        return all(index in columns and index not in images for index in leaves_below("", root, leaves))

    # `layout.discount` may be a float32 copy of the leaf.
    multiplier = next((index for index, leaf in enumerate(leaves) if leaf.path == settings.role("discount")), -1)
    roles = layout.reward, layout.terminated, multiplier
    reward, terminated, discount = (columns.index(role) if role in columns else -1 for role in roles)
    endings = [leaves[role].path for role in (multiplier, layout.terminated) if min(role, multiplier) >= 0]
    return Relabelling(
        achieved=source,
        desired=targets[1],
        only_achieved=((source,), (), ()),
        has_achieved=is_whole(source),
        has_desired=is_whole(targets[1]),
        copies=GoalCopies(tuple(copies.values()), tuple(copies)),
        conversions=tuple(conversions),
        reward=reward,
        terminated=terminated,
        discount=discount,
        endings=tuple(endings),
    )
