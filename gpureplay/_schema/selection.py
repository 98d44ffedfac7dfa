"""Applies a read's `fields`, `images` and `offsets` to the schema: which columns are copied, and how they nest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from gpureplay_kernels.contract import Read
from gpureplay_kernels.images import MOST_PLANE, MOVE, NUMBER_KINDS, SHARED, SPLIT, WIDE, ImageCopy, split_terms
from gpureplay_kernels.layout import VERBATIM, Column, Layout

from .._options import Path, as_path
from .._read_options import Image
from . import nesting
from .leaf import Leaf
from .names import as_paths, leaves_below
from .nesting import Nest
from .offsets import GivenOffsets, as_offsets, offsets_of_columns
from .schema import Schema

# A read's `fields`, `images` and `offsets`, in a form that can be hashed.
Choice: TypeAlias = tuple[tuple[Path, ...] | None, tuple[tuple[Path, Image], ...], GivenOffsets]


def as_choice(fields: Any, images: Any, offsets: Any = None, pad: Any = "edge") -> Choice | None:
    """Checks the options as far as can be done without a schema."""
    if not (images is None or type(images) is dict or isinstance(images, Mapping)):
        raise TypeError(f"images must map fields' names to Image(...), as in {{'obs': Image(shift=4)}}, got {images!r}")
    named = []
    for name, image in images.items() if images else ():
        if not isinstance(image, Image):
            raise TypeError(f"images[{name!r}] must be Image(...), got {image!r}")
        named.append(((name,) if type(name) is str else as_path("a key of images", name), image))
    steps = () if offsets is None and pad == "edge" else as_offsets(offsets, pad)
    if fields is None:
        return (None, tuple(named), steps) if named or steps else None
    return as_paths("fields", fields), tuple(named), steps


def chosen_columns(fields: Sequence[Path] | None, leaves: Sequence[Leaf], layout: Layout) -> list[int]:
    if fields is None:
        return list(range(len(layout.columns)))
    return sorted({index for path in fields for index in leaves_below("fields", path, leaves)})


def images_by_leaf(images: Sequence[tuple[Path, Image]], leaves: Sequence[Leaf]) -> dict[int, Image]:
    """Where paths nest, the inner one counts."""
    by_depth = sorted(images, key=lambda named: len(named[0]))
    return {index: image for path, image in by_depth for index in leaves_below("images", path, leaves)}


def select(read: Read, choice: Choice, schema: Schema, layout: Layout) -> tuple[Read, Schema]:
    """The read with its columns, images and offsets, and the schema of its batches."""
    fields, images, given = choice
    leaves = schema.leaves
    columns, by_leaf = chosen_columns(fields, leaves, layout), images_by_leaf(images, leaves)
    offsets = offsets_of_columns(given, leaves, columns, layout)
    if len(shifts := {image.shift for image in by_leaf.values() if image.shared}) > 1:
        raise ValueError(f"images with shared=True move together, so they need one shift, got {sorted(shifts)}")
    # A leaf's random stream goes by its name, so that neither key order nor `fields` changes its shifts.
    by_name = sorted(range(len(leaves)), key=lambda index: repr(leaves[index].path))
    copies = []
    for index, image in sorted(by_leaf.items()):
        if index in layout.sums:
            raise ValueError(f"{leaves[index].name} is the reward, or is summed like it, so it cannot be an Image")
        stream = SHARED if image.shared else SHARED + 1 + by_name.index(index if read.replaces < 0 else read.replaces)
        copy = _image_copy(image, leaves[index], index, layout.columns[index], stream)
        if index in columns and (copy.shift or copy.arithmetic != MOVE):
            copies.append(copy)
    if fields is not None:
        nest = _kept(schema.nest, {index: place for place, index in enumerate(columns)}) or {}
        schema = Schema(nest, [leaves[index] for index in columns], schema.device)
    return read._replace(columns=tuple(columns), images=tuple(copies), offsets=offsets), schema


def _kept(nest: Nest, places: dict[int, int]) -> Nest:
    """`nest` with only the leaves in `places`, or None. A tuple that loses an item becomes a dict of the others."""
    items = nesting.children(nest)
    if items is None:
        return places.get(nest)
    kept = {key: child for key, item in items.items() if (child := _kept(item, places)) is not None}
    return None if not kept else nesting.like(nest, kept) if len(kept) == len(items) else kept


def _image_copy(image: Image, leaf: Leaf, index: int, column: Column, stream: int) -> ImageCopy:
    dtype, scaled = image.dtype or leaf.dtype, (image.scale, image.offset) != (1, 0)
    if leaf.dtype not in NUMBER_KINDS:
        raise TypeError(f"{leaf.name} is {leaf.dtype}, but Image takes uint8, and floats of 16 bits or more")
    if scaled and not dtype.is_floating_point:
        raise ValueError(
            f"{leaf.name} is {leaf.dtype}, so Image's scale and offset need a dtype, such as torch.float32"
        )
    height, width, channels = _plane(image, leaf, column)
    planes = column.piece_elements // (height * width * channels)
    arithmetic, terms = MOVE if dtype == leaf.dtype and not scaled else WIDE, None
    if arithmetic == WIDE and leaf.dtype is torch.uint8 and column.decode == VERBATIM:
        terms = split_terms(image.scale, image.offset, dtype)
    return ImageCopy(
        column=index,
        dtype=dtype,
        planes=planes,
        height=height,
        width=width,
        channels=channels,
        shift=image.shift,
        stream=stream,
        arithmetic=SPLIT if terms else arithmetic,
        scale=image.scale,
        offset=image.offset,
        terms=terms or (0, 0, 0, 0),
    )


def _plane(image: Image, leaf: Leaf, column: Column) -> tuple[int, int, int]:
    """Its height, width and channels. Without a shift, a whole piece is one line."""
    axes, shape = "[..., H, W, C]" if image.channels_last else "[..., H, W]", column.out_shape[column.batch_dim :]
    count = 3 if image.channels_last else 2
    if len(shape) < count:
        where = f" after batch_dim={column.batch_dim}" if column.batch_dim else ""
        raise ValueError(
            f"{leaf.name} has too few axes for an Image, which needs {axes}{where}: got {column.out_shape}"
        )
    if not math.prod(column.out_shape):
        raise ValueError(f"{leaf.name} has no pixels for an Image: its rows have shape {column.out_shape}")
    if image.shift and image.channels_last is None and len(shape) > 2 and shape[-1] < shape[-3]:
        raise ValueError(
            f"{leaf.name} has rows of shape {column.out_shape}, whose last axis may be channels, which a shift would "
            "mix: write Image(..., channels_last=True) for [..., H, W, C], or channels_last=False for [..., H, W]"
        )
    height, width, channels = (*shape[-count:], 1)[:3] if image.shift else (1, column.piece_elements, 1)
    if column.piece_elements % (height * width * channels):
        raise ValueError(
            f"{leaf.name} stacks its frames along the first axis of {shape}, which an Image would shift as H; "
            "give the stack an axis of its own, in front"
        )
    if image.shift >= min(height, width):
        raise ValueError(
            f"Image(shift={image.shift}) could move all of {leaf.name} out of view: as {axes}, its rows of shape "
            f"{column.out_shape} are {height} x {width} pixels. Write a shift below {min(height, width)}"
            + ", or channels_last=True if the last axis is channels"
            * (len(shape) > 2 and not image.channels_last)
        )
    if height * width * channels > MOST_PLANE:
        raise ValueError(f"{leaf.name} has more than the {MOST_PLANE:,} elements in a plane that an Image takes")
    return height, width, channels
