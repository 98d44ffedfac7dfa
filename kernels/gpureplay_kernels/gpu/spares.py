"""Passes the attributes of a dropped batch on to a fresh one, if nobody ever asked for them.

Most programs read few of the five, and each allocation costs about as much as packing a launch. A tensor that was
handed out is never reused: it may be at work on another stream, which only torch's allocator knows.
"""

import weakref
from collections import deque
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..compat.torch import stream_getter

MOST_ROWS = 1 << 16  # of a batch whose attributes are kept, at about 25 bytes a row
_DEFAULT_STREAM = 0


class Spares:
    """The attributes of a read's last two outputs: a loop still holds one batch as it draws the next."""

    # Compiled code takes an attribute without saying so, and may keep it for its backward pass.
    any_traced: ClassVar[bool] = False

    def __init__(self, gpu: int | None, rows: int) -> None:
        self._gpu, self._stream_of, self._small = gpu, stream_getter(), rows <= MOST_ROWS
        self._lent: deque[tuple[weakref.ref[Any], list[Tensor | None]]] = deque(maxlen=2)

    def exchange(self, output: Any, unread: list[Tensor | None]) -> list[Tensor | None] | None:
        """Returns the `unread` of a dead output, if any, and keeps this one's for when it dies.

        Memory belongs to the stream that it was allocated on, or to the graph that is being captured there. So only
        the default stream takes part, which cannot be captured. Tensors of inference mode cannot serve outside it.
        """
        if (
            not self._small
            or Spares.any_traced
            or torch.is_inference_mode_enabled()
            or (self._gpu is not None and self._stream_of(self._gpu) != _DEFAULT_STREAM)
        ):
            return None
        lent = self._lent
        spare = lent.popleft()[1] if lent and lent[0][0]() is None else None
        lent.append((weakref.ref(output), unread))
        return spare
