"""What a buffer's options say of each field: its role and how it is stored, and so the leaves of a first step."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from gpureplay_kernels.layout import FIRST_ROW, LAST_ROW

from .._inputs.arrays import as_array, dtype_of
from .._options import ROLES, Field, Frames, Keys, Path, Unset, as_path, is_default
from . import nesting
from .known_names import OF_THE_LAST_STEP, meaning_of
from .leaf import NUMBERS, Leaf
from .nesting import label
from .schema import Schema, first_row

_PLAIN = Field()


def below(path: Path, prefix: Path | None) -> bool:
    return prefix is not None and path[: len(prefix)] == prefix


def _refuse_tuples_of_rows(node: Any, rows: int, path: Path = ()) -> None:
    """`zip(*transitions)` gives tuples. Read as nesting, each number would be repeated down every row."""
    if type(node) is tuple and len(node) == rows > 1 and all(isinstance(item, NUMBERS) for item in node):
        raise TypeError(
            f"{label(path)} is a tuple of {rows} numbers, which could be {rows} rows or {rows} nested fields; "
            "pass rows as a list, and nested fields as arrays"
        )
    for key, child in (nesting.children(node) or {}).items():
        _refuse_tuples_of_rows(child, rows, (*path, key))


def _refined(outer: Field, inner: Field) -> Field:
    """The options that `inner` sets, and otherwise those of `outer`."""
    encoding = inner if inner.store or inner.quantize else outer
    return Field(
        dtype=inner.dtype or outer.dtype,
        store=encoding.store,
        quantize=encoding.quantize,
        batch_dim=inner.batch_dim or outer.batch_dim,
    )


@dataclass(frozen=True)
class Roles:
    """The options that name fields."""

    frames: Frames | None
    fields: Mapping[Path, Field]
    keys: Keys

    def role(self, role: str) -> Path | None:
        name = getattr(self.keys, role)
        return None if name is None or name is Unset.UNSET else as_path(role, name)

    def is_given(self, role: str) -> bool:
        """Whether the user has named the role's field, or has said that there is none."""
        return not is_default(getattr(self.keys, role))

    @property
    def sums(self) -> list[Path]:
        """The fields that `Keys.sums` names."""
        return [as_path("Keys.sums", name) for name in self.keys.sums or ()]

    @property
    def further_sums(self) -> list[Path]:
        """The fields that are summed besides the reward, in a fixed order."""
        return sorted({path for path in self.sums if path != self.role("reward")}, key=repr)

    def is_summed(self, path: Path) -> bool:
        return path == self.role("reward") or any(below(path, field) for field in self.sums)

    def is_in_last(self, top: Any) -> bool:
        """Whether `Keys.last` matches this top-level key."""
        return isinstance(top, str) and any(fnmatchcase(top, pattern) for pattern in self.keys.last)

    def has_role(self, path: Path) -> bool:
        return self.is_summed(path) or any(below(path, self.role(role)) for role in ROLES)

    def present_of(self, path: Path) -> Path | None:
        """For a path at or below a next_x field, the same path below x."""
        obs, next_obs = self.role("obs"), self.role("next_obs")
        if obs and next_obs and below(path, next_obs):
            return obs + path[len(next_obs) :]
        for depth, key in enumerate(path):
            if isinstance(key, str) and key.startswith("next_"):
                return (*path[:depth], key.removeprefix("next_"), *path[depth + 1 :])
        return None

    def framed(self, path: Path) -> str | None:
        """Whether the leaf is stored as frames: "obs", "next_obs" or None."""
        for role in ("obs", "next_obs") if self.frames else ():
            root = self.role(role)
            if self.frames and root and any(below(path, root + leaf) for leaf in self.frame_leaves()):
                return role
        return None

    def frame_leaves(self) -> list[Path]:
        """The paths below obs that hold frames."""
        names = self.frames.leaves if self.frames else None
        return [()] if names is None else [as_path("leaves", name) for name in names]

    def field(self, path: Path) -> Field:
        """All the Fields that cover the leaf, as one. Frames of obs and next_obs share theirs."""
        paths, role = [path], self.framed(path)
        if role:
            own, other = self.role(role), self.role("obs" if role == "next_obs" else "next_obs")
            paths += [other + path[len(own) :]] if own and other else []
        for candidate in paths:
            prefixes = (candidate[:depth] for depth in range(1, len(candidate) + 1))
            if covering := [self.fields[prefix] for prefix in prefixes if prefix in self.fields]:
                return functools.reduce(_refined, covering)
        return _PLAIN

    def first_schema(self, step: Any, lead: tuple[int, ...], device: torch.device) -> Schema:
        """The schema that `step`, whose leaves are [*lead, ...], fixes."""
        fields = nesting.as_step(step)
        if not nesting.first_leaves(fields):
            raise ValueError("a step must have at least one field")
        if lead:
            _refuse_tuples_of_rows(fields, lead[0])
        given: list[tuple[Path, Any]] = []
        nest = nesting.outline(self._without_nones(fields, fields), given)
        return Schema(nest, [self._first_leaf(path, value, lead) for path, value in given], device)

    def _without_nones(self, step: dict[Any, Any], node: Any, path: Path = ()) -> Any:
        """`node` with each None in a next_x replaced by x, which shows its shape."""
        if node is None and (present := self.present_of(path)):
            node = step
            for key in present:
                node = (nesting.children(node) or {}).get(key)
            return node
        items = nesting.children(node)
        if items is None:
            return node
        return nesting.like(node, {key: self._without_nones(step, item, (*path, key)) for key, item in items.items()})

    def _first_leaf(self, path: Path, value: Any, lead: tuple[int, ...]) -> Leaf:
        field = self.field(path)
        shape, dtype = first_row(path, value, lead, field.batch_dim)
        if (
            (self.is_summed(path) and not (dtype.is_complex and path != self.role("reward")))
            or (path == self.role("discount") and type(value) in (int, bool))
            or (field.quantize and type(value) is int)
        ):
            dtype = torch.float32
        elif path == self.role("episode"):  # Python floats, such as timestamps, could merge as float32.
            dtype = dtype_of(as_array(label(path), value, under_mask=True))
        return self.leaf(path, shape, field.dtype or dtype)

    def leaf(self, path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Leaf:
        is_flag = path in (self.role("terminated"), self.role("truncated"))
        return Leaf(path, shape, dtype, self.field(path), is_flag, self.present_of(path) is not None)

    def lane(self, leaf: Leaf) -> int:
        """LAST_ROW if an n-step row takes the leaf from its last step, and else FIRST_ROW."""
        if leaf.is_flag or below(leaf.path, self.role("next_obs")) or self.is_in_last(leaf.path[0]):
            return LAST_ROW
        # Where the flags are under "next", as in TorchRL, those outside it describe the state before the step.
        flags_are_next = any(below(self.role(role) or (), ("next",)) for role in ("terminated", "truncated"))
        is_ending = meaning_of(leaf.path, leaf.shape) in OF_THE_LAST_STEP and not self.has_role(leaf.path)
        return LAST_ROW if is_ending and not flags_are_next else FIRST_ROW
