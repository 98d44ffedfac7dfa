"""Applies a buffer's options to its fields: finds the roles, and lays the leaves out as columns."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import Any

import torch

from gpureplay_kernels.layout import (
    FIRST_ROW,
    LAST_ROW,
    LEAST_SPARE,
    NEXT_FRAMES,
    NO_WINDOWS,
    OBS_FRAMES,
    Column,
    FrameRing,
    Layout,
)

from .._inputs.arguments import whole_number
from .._inputs.arrays import as_array, dtype_of
from .._options import ROLES, Field, Frames, Keys, Name, Path, Prioritized, Unset, as_path, is_default
from . import nesting
from .known_names import OF_THE_LAST_STEP, meaning_of
from .leaf import NUMBERS, Leaf
from .nesting import label
from .schema import Schema, first_row

MOST_STACK = 1024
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
        "See 'Agents that end early' in docs/recipes.md"
    )


def _stored_form(leaf: Leaf) -> tuple[Any, ...]:
    """Two leaves with the same one can be compared bit by bit. Rows of shape [1] are those of shape []."""
    return leaf.shape or (1,), leaf.stored, leaf.field.quantize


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
class Settings:
    """A buffer's checked constructor arguments, other than where it runs."""

    capacity: int
    num_envs: int | None
    priority: Prioritized | None
    frames: Frames | None
    fields: Mapping[Path, Field]
    keys: Keys
    boundary: int = NO_WINDOWS
    length: int = 1
    stride: int = 1

    @property
    def envs(self) -> int:
        return self.num_envs or 1

    @property
    def rows(self) -> int:
        return self.capacity // self.envs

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
            if self.frames and root and any(below(path, root + leaf) for leaf in self._frame_leaves()):
                return role
        return None

    def _frame_leaves(self) -> list[Path]:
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
            dtype = dtype_of(as_array(label(path), value))
        return self.leaf(path, shape, field.dtype or dtype)

    def leaf(self, path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Leaf:
        is_flag = path in (self.role("terminated"), self.role("truncated"))
        return Leaf(path, shape, dtype, self.field(path), is_flag, self.present_of(path) is not None)

    def layout(self, leaves: Sequence[Leaf]) -> Layout:
        """One column a leaf, then a float32 copy of the discount if it has another dtype."""
        if not leaves:
            raise ValueError("a step must have at least one field")
        self._check_names([leaf.path for leaf in leaves])
        roles = {role: self._role_index(role, leaves) for role in ROLES[2:]}
        columns, sums = [self._column(leaf, leaves) for leaf in leaves], self._summed_columns(leaves)
        for index, repeated in self._links(leaves, roles.pop("episode")).items():
            columns[index] = dataclasses.replace(columns[index], repeats=repeated)
        if roles["discount"] >= 0 and leaves[roles["discount"]].dtype != torch.float32:
            shape = leaves[roles["discount"]].shape
            roles["discount"] = len(columns)
            columns.append(Column(shape, shape, torch.float32, torch.float32))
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
            **roles,
            sums=sums,
        )

    def _links(self, leaves: Sequence[Leaf], episode: int) -> dict[int, int]:
        """For each leaf that repeats one of the previous row within an episode, that leaf. Frames choose their own."""
        index_of = {leaf.path: index for index, leaf in enumerate(leaves)}
        links = {}
        for index, leaf in enumerate(leaves):
            if self.frames is None and self.role("obs") and below(leaf.path, self.role("next_obs")):
                twin = index_of.get(self.present_of(leaf.path) or ())
                if twin is not None and 0 not in leaf.shape and _stored_form(leaves[twin]) == _stored_form(leaf):
                    links[twin] = index
        return links if episode < 0 else links | {episode: episode}

    def _summed_columns(self, leaves: Sequence[Leaf]) -> tuple[int, ...]:
        summed = {index: leaf for index, leaf in enumerate(leaves) if self.is_summed(leaf.path)}
        for leaf in summed.values():
            for role in ROLES:
                if role != "reward" and below(leaf.path, self.role(role)) and leaf.path != self.role("reward"):
                    raise ValueError(f"{leaf.name} belongs to Keys.{role}, so it cannot be in Keys.sums too")
            if leaf.dtype != torch.float32 or not leaf.verbatim:
                raise TypeError(
                    f"{leaf.name} is in Keys.sums, so like the reward it must be real numbers, stored as plain "
                    "float32, with no Field that sets another dtype, store, quantize or batch_dim; "
                    f"got {leaf.dtype} with {leaf.field}"
                )
        return tuple(summed)

    def _check_names(self, paths: list[Path]) -> None:
        named = [(f"Keys.{role}", self.role(role)) for role in ROLES if not is_default(getattr(self.keys, role))]
        named += [("fields", path) for path in self.fields] + [("Keys.sums", path) for path in self.sums]
        patterns = set(self.keys.last) - set(Keys.last)
        named += [("Keys.last", (name,)) for name in patterns if not set(name) & set("*?[")]
        if self.frames:
            obs = self.role("obs")
            if obs is None:
                raise ValueError("Frames needs Keys.obs to name a field")
            named += [("Frames", obs + leaf) for leaf in self._frame_leaves()]
        for option, prefix in named:
            if prefix is not None and not any(below(path, prefix) for path in paths):
                known = [path[0] if len(path) == 1 else path for path in paths]
                lacks_obs = option == "Frames" and prefix == self.role("obs")
                advice = "; name the observation with Keys(obs=...)" if lacks_obs else ""
                raise ValueError(f"{option} needs {label(prefix)}, but the step has only {known}{advice}")

    def _role_index(self, role: str, leaves: Sequence[Leaf]) -> int:
        path = self.role(role)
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
            if leaf.stored != leaf.dtype or leaf.field.batch_dim or self.framed(leaf.path):
                raise ValueError(
                    f"{leaf.name} is the {role}, which takes no store, quantize, batch_dim or Frames; leave it out of "
                    "that option"
                )
            return index
        return -1

    def lane(self, leaf: Leaf) -> int:
        """LAST_ROW if an n-step row takes the leaf from its last step, and else FIRST_ROW."""
        if leaf.is_flag or below(leaf.path, self.role("next_obs")) or self.is_in_last(leaf.path[0]):
            return LAST_ROW
        # Where the flags are under "next", as in TorchRL, those outside it describe the state before the step.
        flags_are_next = any(below(self.role(role) or (), ("next",)) for role in ("terminated", "truncated"))
        is_ending = meaning_of(leaf.path, leaf.shape) in OF_THE_LAST_STEP and not self.has_role(leaf.path)
        return LAST_ROW if is_ending and not flags_are_next else FIRST_ROW

    def _column(self, leaf: Leaf, leaves: Sequence[Leaf]) -> Column:
        column = plain_column(leaf, self.lane(leaf))
        role = self.framed(leaf.path)
        if not role or not self.frames:
            return column
        stack = self.frames.stack
        if leaf.field.batch_dim:
            raise ValueError(f"{leaf.name} is stored as frames, so it takes no batch_dim")
        quantize = leaf.field.quantize
        if quantize and quantize[0] != 0 and self.frames.padding == "zero" and not self.frames.stacked:
            raise ValueError(
                f"{leaf.name} is padded with its lowest level, so padding='zero' needs a lowest level of 0, "
                f"got quantize={quantize}; use Field(store=...) or padding='repeat'"
            )
        if self.frames.stacked and stack > 1 and (not leaf.shape or leaf.shape[0] % stack):
            raise ValueError(
                f"{leaf.name} must stack {stack} frames on its leading axis, got rows of shape {leaf.shape}; if they "
                "are on another axis move it to the front with np.moveaxis, if it is one frame pass "
                "Frames(..., stacked=False), and if it is no stack leave it out of Frames(leaves=...)"
            )
        return dataclasses.replace(
            column,
            out_shape=leaf.shape if self.frames.stacked else (stack, *leaf.shape),
            lane=OBS_FRAMES if role == "obs" else NEXT_FRAMES,
            stack=stack,
            frames_of=-1 if role == "obs" else self._obs_twin(leaf, leaves),
        )

    def _obs_twin(self, leaf: Leaf, leaves: Sequence[Leaf]) -> int:
        for index, twin in enumerate(leaves):
            if twin.path == self.present_of(leaf.path):
                if (twin.shape, twin.dtype, twin.field) != (leaf.shape, leaf.dtype, leaf.field):
                    raise ValueError(
                        f"{leaf.name} shares frames with {twin.name}, so it needs the same shape, dtype and "
                        f"Field: expected {twin.shape} {twin.dtype} {twin.field}, "
                        f"got {leaf.shape} {leaf.dtype} {leaf.field}"
                    )
                return index
        raise ValueError(f"{leaf.name} is stored as frames, but obs has no such leaf")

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
            if alone and self.boundary == NO_WINDOWS and self.keys.next_obs is not None:
                raise ValueError(
                    f"Frames in a ReplayBuffer needs next_obs, which is missing (no field {self.keys.next_obs!r}). "
                    "Write it with each step, name yours with Keys(next_obs=...), or pass Keys(next_obs=None) to stack "
                    "obs alone"
                )
        zero_padding = frames.padding == "zero" and not frames.stacked
        ring = FrameRing(0, frames.stack, bool(frames.stacked), zero_padding, has_next, grows=frames.spare is None)
        # In decimal, as the user wrote it: 1.1 * 100 is above 110 in floating point.
        spare = Fraction(str(LEAST_SPARE if frames.spare is None else frames.spare))
        length = math.ceil((1 + spare) * self.rows) + 2 * frames.stack
        if ring.grows:  # It need not grow at once for one long episode.
            length = max(length, self.rows + frames.stack + 2 * ring.most_a_row)
        return dataclasses.replace(ring, length=length)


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
    return Settings(capacity, num_envs, priority, frames, paths, keys)


def plain_column(leaf: Leaf, lane: int = FIRST_ROW) -> Column:
    field = leaf.field
    return Column(leaf.shape, leaf.shape, leaf.stored, leaf.dtype, lane, field.batch_dim, quantize=field.quantize)
