"""The ways to shift and cast images in plain torch.

A way takes images [B, C, H, W] and, for each output, a slice of their channels and its corners [2, B]: where each
row's window starts in the image that is padded by `SHIFT`. It returns one shifted tensor for each output.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bench.workloads import OFFSET, SCALE, SHIFT

Crops = Sequence[tuple[slice, Tensor]]
Way = Callable[[Tensor, Crops], list[Tensor]]
Cast = Callable[[Tensor, Tensor | None], Tensor]


def draw_corners(outputs: int, rows: int, device: torch.device) -> Tensor:
    return torch.randint(2 * SHIFT + 1, (outputs, 2, rows), device=device)


def sources(corners: Tensor, size: int) -> Tensor:
    """The line or column [B, size] that each of an output's comes from."""
    return (corners[:, None] + torch.arange(-SHIFT, size - SHIFT, device=corners.device)).clamp(0, size - 1)


def by_unfold(images: Tensor, crops: Crops) -> list[Tensor]:
    """Pads, and indexes a view of every window."""
    count, _, height, width = images.shape
    windows = functional.pad(images, (SHIFT,) * 4, "replicate").unfold(2, height, 1).unfold(3, width, 1)
    rows = torch.arange(count, device=images.device)
    return [windows[rows, channels, top, left] for channels, (top, left) in crops]


def by_strides(images: Tensor, crops: Crops) -> list[Tensor]:
    """Pads, and selects from a view that has a window at every byte."""
    padded = functional.pad(images, (SHIFT,) * 4, "replicate")
    row, plane, line, _ = padded.stride()
    starts = torch.arange(0, padded.numel(), row, device=images.device)
    places = padded.numel() - row + 2 * SHIFT * (line + 1) + 1
    shifted = []
    for channels, (top, left) in crops:
        windows = padded[:, channels].as_strided((places, *images[0, channels].shape), (1, plane, line, 1))
        shifted.append(windows.index_select(0, starts + top * line + left))
    return shifted


def by_lines(images: Tensor, crops: Crops) -> list[Tensor]:
    """Pads only the sides, and selects whole lines."""
    count, depth, height, width = images.shape
    padded = functional.pad(images, (SHIFT, SHIFT, 0, 0), "replicate")
    _, plane, line, _ = padded.stride()
    lines = padded.flatten().unfold(0, width, 1)
    planes = torch.arange(0, padded.numel(), plane, device=images.device).view(count, depth, 1)
    shifted = []
    for channels, (top, left) in crops:
        starts = planes[:, channels] + (sources(top, height) * line + left[:, None])[:, None]
        shifted.append(lines.index_select(0, starts.flatten()).view(count, -1, height, width))
    return shifted


def by_gather(images: Tensor, crops: Crops) -> list[Tensor]:
    """Pads nothing: every channel gathers through one index."""
    count, _, height, width = images.shape
    shifted = []
    for channels, (top, left) in crops:
        planes = images[:, channels].flatten(2)
        index = (sources(top, height) * width)[:, :, None] + sources(left, width)[:, None]
        shifted.append(planes.gather(2, index.view(count, 1, -1).expand_as(planes)).unflatten(2, (height, width)))
    return shifted


def by_grid_sample(images: Tensor, crops: Crops) -> list[Tensor]:
    """DrQ-v2's way: casts, pads, and interpolates at the centres of pixels. The images are square."""
    size = images.shape[-1]
    pixel = 2 / (size + 2 * SHIFT)  # The grid runs from -1 to 1.
    centres = (torch.arange(size, device=images.device) + 0.5) * pixel - 1
    unmoved = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)
    shifted = []
    for channels, corners in crops:
        padded = functional.pad(images[:, channels].float(), (SHIFT,) * 4, "replicate")
        grid = unmoved + pixel * corners.flip(0).T[:, None, None]
        shifted.append(functional.grid_sample(padded, grid, align_corners=False))
    return shifted


IN_UINT8: tuple[Way, ...] = (by_unfold, by_strides, by_lines, by_gather)


def caster(dtype: torch.dtype, device: torch.device) -> Cast:
    """A call that scales and offsets images into an output, or into a new one. It may overwrite the images."""
    offset = torch.full((), OFFSET, dtype=dtype, device=device)

    def cast(images: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            out = images if images.dtype == dtype else torch.empty(images.shape, dtype=dtype, device=device)
        if device.type == "cpu":  # There `add` would cast into a temporary.
            images = out.copy_(images)
        return torch.add(offset, images, alpha=SCALE, out=out)

    return cast
