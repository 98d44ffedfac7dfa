"""The option objects that configure a read. Each checks itself when it is made."""

from dataclasses import dataclass

import torch

from gpureplay_kernels.images import MOST_SHIFT

from ._inputs.arguments import real_number, whole_number


@dataclass(frozen=True, kw_only=True)
class Image:
    """Makes a leaf ready for the network inside the gather: a random shift, then `scale * x + offset` as `dtype`.

    The leaf is [..., H, W], or [..., H, W, C] with `channels_last`, and keeps its shape. Each row is moved by up to
    `shift` pixels each way, with its edges repeated: DrQ's augmentation. Leaves with `shared=True` move together,
    and so do all the steps of their window.

    >>> pixels = Image(shift=4, dtype=torch.float32, scale=1 / 255, offset=-0.5)
    """

    shift: int = 0
    dtype: torch.dtype | None = None
    scale: float = 1.0
    offset: float = 0.0
    channels_last: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype | None):
            raise TypeError(f"Image.dtype must be a torch dtype, got {self.dtype!r}")
        if self.dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"Image.dtype must be float16, bfloat16, float32 or None, got {self.dtype}")
        for name in ("channels_last", "shared"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"Image.{name} must be True or False, got {getattr(self, name)!r}")
        vars(self).update(
            shift=whole_number("Image.shift", self.shift, 0, MOST_SHIFT),
            scale=real_number("Image.scale", self.scale),
            offset=real_number("Image.offset", self.offset),
        )
