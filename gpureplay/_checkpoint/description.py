"""The part of a saved state that is JSON: options, schema and counters. See docs/checkpoints.md."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from gpureplay_kernels.forks import cached_property
from gpureplay_kernels.layout import (
    BAD_PRIORITY,
    CROSS,
    EPISODE_STRIDE,
    INSIDE,
    LOOKUP,
    MISFIT,
    NO_STREAM,
    NO_WINDOWS,
    NOTHING_TO_DRAW,
    PAD,
    Layout,
)

from .._errors import CheckpointError
from .._inputs.arguments import real_number, whole_number
from .._options import ROLES, Field, Frames, Keys, Path, Prioritized, is_default, without_earlier_defaults
from .._schema import nesting
from .._schema.as_json import decode_nest, dtype_name, dtype_named, encode_nest
from .._schema.leaf import Leaf
from .._schema.settings import Settings, check_settings

FORMAT = 1
MOST_BYTES = 1 << 48  # more than a process can address, so no buffer that was saved had more
_MOST_AXES = 62  # NumPy's limit, less the row axes
_BOUNDARIES = {"inside": INSIDE, "pad": PAD, "cross": CROSS}
_FAULTS = {"bad_priority": BAD_PRIORITY, "nothing_to_draw": NOTHING_TO_DRAW, "misfit": MISFIT, "no_stream": NO_STREAM}


@dataclass(frozen=True)
class Description:
    settings: Settings
    seed: int
    nest: nesting.Nest = None  # None before the first write
    leaves: tuple[Leaf, ...] = ()
    rows: int = 0  # live, in all envs
    frames: int = 0
    draws: int = 0
    largest_priority: float = 1.0
    faults: int = 0  # that have yet to be raised
    warned_of_spare: bool = False
    has_jumps: bool = False  # Some rows begin an episode only because their observations do not follow.
    has_newest: bool = False  # The next_obs of each env's newest row is also saved as it was first stored.
    is_earlier: bool = False  # A release up to 0.2.0 saved it. This is not saved again.

    @cached_property
    def layout(self) -> Layout:
        return self.settings.layout(self.leaves)


def kind_of(settings: Settings) -> str:
    return "ReplayBuffer" if settings.boundary == NO_WINDOWS else "SequenceBuffer"


def encode(description: Description) -> str:
    return json.dumps(_document(description), allow_nan=False, separators=(",", ":"))


def decode(text: str) -> Description:
    """Trusts nothing in `text`: it passes the checks that a constructor and a first write make."""
    try:
        document = json.loads(text)
        version = whole_number("format", document["format"], 1)
        if version > FORMAT:
            raise CheckpointError(f"it has format {version} and this release reads up to {FORMAT}; upgrade gpureplay")
        keys = dict(document["options"]["keys"])
        document["options"]["keys"] = {"last": list(Keys.last), "sums": None} | without_earlier_defaults(keys)
        description = dataclasses.replace(_description(document), is_earlier="sums" not in keys)
        # What was ignored or converted on the way in shows here.
        rewritten = json.loads(encode(description))
        if odd := [key for key in document | rewritten if document[key] != rewritten.get(key, ...)]:
            raise ValueError(f"unexpected contents in {odd[0]!r}")
        if description.is_earlier:  # Such a release has warned of its empty draws, which must not stop a resumed run.
            description = dataclasses.replace(description, faults=description.faults & ~NOTHING_TO_DRAW)
    except KeyError as error:
        raise CheckpointError(f"its description is invalid: {error} is missing or unknown") from error
    except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise CheckpointError(f"its description is invalid: {error}") from error
    return description


def encode_options(settings: Settings) -> dict[str, Any]:
    priority, frames, keys = settings.priority, settings.frames, settings.keys
    options: dict[str, Any] = {
        "capacity": settings.capacity,
        "num_envs": settings.num_envs,
        "priority": priority and {"alpha": priority.alpha, "eps": priority.eps, "normalize": priority.normalize},
        "frames": frames and _encode_frames(frames),
        "fields": [_encode_field(path, field) for path, field in settings.fields.items()],
        # A role is left out if it has its default name, which need not exist in the step.
        "keys": {role: getattr(keys, role) for role in (*ROLES, "last", "sums") if not is_default(getattr(keys, role))},
    }
    if settings.boundary != NO_WINDOWS:
        options["length"] = settings.length
        options["boundary"] = next(name for name, code in _BOUNDARIES.items() if code == settings.boundary)
        options["stride"] = None if settings.stride == EPISODE_STRIDE else settings.stride
    return options | settings.horizon_options


def _encode_frames(frames: Frames) -> dict[str, Any]:
    return {
        "stack": frames.stack,
        "stacked": bool(frames.stacked),
        "padding": frames.padding,
        "leaves": frames.leaves,
        "spare": frames.spare,
    }


def _encode_field(path: Path, field: Field) -> dict[str, Any]:
    return {
        "path": path,
        "dtype": field.dtype and dtype_name(field.dtype),
        "store": field.store and dtype_name(field.store),
        "quantize": field.quantize,
        "batch_dim": field.batch_dim,
    }


def _document(description: Description) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": kind_of(description.settings),
        "options": encode_options(description.settings),
        "step": None if description.nest is None else encode_nest(description.nest, description.leaves),
        "rows": description.rows,
        "frames": description.frames,
        "seed": description.seed,
        "draws": description.draws,
        "largest_priority": description.largest_priority,
        "faults": [name for name, bit in _FAULTS.items() if description.faults & bit],
        "warned_of_spare": description.warned_of_spare,
    } | {name: True for name in ("has_jumps", "has_newest") if getattr(description, name)}


def _description(document: dict[str, Any]) -> Description:
    settings = _settings(document["options"])
    seed = whole_number("seed", document["seed"], -(2**63), 2**63 - 1)
    if document["step"] is None:
        return Description(settings, seed)
    leaves: list[Leaf] = []

    def add_leaf(path: Path, shape: list[Any], dtype: torch.dtype) -> int:
        if len(leaves) == nesting.MOST_LEAVES:
            raise ValueError(f"the step has more than {nesting.MOST_LEAVES} leaves")
        leaves.append(_leaf(settings, path, shape, dtype))
        return len(leaves) - 1

    nest = decode_nest(document["step"], add_leaf)
    if not isinstance(nest, dict):
        raise ValueError("the step must be a dict")
    layout = settings.layout(leaves)
    _check_storage(layout)
    largest = real_number("largest_priority", document["largest_priority"], 1, torch.finfo(torch.float32).max)
    return Description(
        settings,
        seed,
        nest,
        tuple(leaves),
        rows=whole_number("rows", document["rows"], 0, layout.slots),
        frames=whole_number("frames", document["frames"], 0, layout.envs * layout.most_frames),
        draws=whole_number("draws", document["draws"], 0),
        largest_priority=largest,
        faults=sum({_FAULTS[name] for name in document["faults"]}),
        warned_of_spare=bool(document["warned_of_spare"]),
        has_jumps="has_jumps" in document,
        has_newest="has_newest" in document,
    )


def _name(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _settings(options: dict[str, Any]) -> Settings:
    priority = None if options["priority"] is None else Prioritized(**options["priority"])
    frames = None
    if (given := options["frames"]) is not None:
        leaves = None if given["leaves"] is None else [_name(leaf) for leaf in given["leaves"]]
        frames = Frames(**given | {"leaves": leaves})
    fields = {
        tuple(field["path"]): Field(
            dtype=None if field["dtype"] is None else dtype_named(field["dtype"]),
            store=None if field["store"] is None else dtype_named(field["store"]),
            quantize=field["quantize"],
            batch_dim=field["batch_dim"],
        )
        for field in options["fields"]
    }
    roles: dict[str, Any] = {role: _name(name) for role, name in options["keys"].items()}
    roles["sums"] = None if roles["sums"] is None else [*map(_name, roles["sums"])]
    keys = Keys(**roles)
    named: Any = fields
    settings = check_settings(options["capacity"], options["num_envs"], priority, frames, named, keys)
    if "horizon" in options:
        return settings.with_horizon(options["horizon"], options["short"])
    if "boundary" not in options:
        return settings
    boundary, stride = _BOUNDARIES[options["boundary"]], options["stride"]
    pads = boundary == PAD
    length = whole_number("length", options["length"], 1, 2**31 - 1 if pads else min(settings.rows, 2**31 - 1))
    stride = EPISODE_STRIDE if pads and stride is None else whole_number("stride", stride, 1)
    return dataclasses.replace(settings, boundary=boundary, length=length, stride=stride)


def _leaf(settings: Settings, path: Path, axes: list[Any], dtype: torch.dtype) -> Leaf:
    name = nesting.label(path)
    if len(axes) > _MOST_AXES:
        raise ValueError(f"{name} has {len(axes)} axes")
    shape = tuple(whole_number(f"an axis of {name}", size, 0) for size in axes)
    if math.prod(max(size, 1) for size in shape) > MOST_BYTES:
        raise ValueError(f"{name} has rows of shape {shape}, which no machine holds")
    leaf = settings.leaf(path, shape, dtype)
    if leaf.field.batch_dim > len(shape) or leaf.field.dtype not in (None, dtype):
        raise ValueError(f"{name} is {dtype} with rows of shape {shape}, which disagrees with {leaf.field}")
    return leaf


def _check_storage(layout: Layout) -> None:
    size = 8 * (layout.slots + layout.frame_slots)
    for column in layout.columns:
        size += column.slot_bytes * (layout.frame_slots if column.framed else layout.slots)
        if column.decode == LOOKUP:
            column.lookup()  # raises for dtypes that torch cannot convert between
    if size > MOST_BYTES:
        raise ValueError(f"the buffer would take {size:,} bytes, which no machine holds")
