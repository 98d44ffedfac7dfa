"""Samples that go through a buffer once before any row comes again."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._batch import Batch
from .._errors import EmptyBufferError
from .._inputs.arguments import whole_number
from .._replay import ReplayBuffer
from .._sequence import SequenceBuffer


@dataclass
class Epoch:
    """As in TorchRL, it starts again when the buffer grows, and a row that replaces another takes over its turn."""

    unseen: Tensor | None = None  # ids, in the order in which they are due
    size: int = 0  # how many there were at the start
    is_stale: bool = False  # rows have been written since `unseen` was made

    @property
    def is_over(self) -> bool:
        return self.unseen is None or not len(self.unseen)

    def take(
        self,
        buffer: ReplayBuffer | SequenceBuffer,
        batch_size: int,
        get: Callable[[Tensor], Batch],
        drop_last: bool = False,
        in_order: Callable[[], Tensor] | None = None,
    ) -> Batch:
        """The next ids, read by `get`. It synchronizes at first and after a write.

        Args:
            drop_last: The epoch ends when less than a batch is left.
            in_order: Gives the ids of a new epoch. By default they are shuffled.
        """
        count = whole_number("batch_size", batch_size, 1)
        unseen = None if self.unseen is None else self.unseen.to(buffer.device)
        if unseen is not None and len(unseen) and self.is_stale:
            live = buffer.ids()
            unseen = _successors(buffer, unseen, live) if len(live) == self.size else None
        if unseen is None or not len(unseen):
            if not (size := len(buffer.ids())):
                raise EmptyBufferError("there is nothing to draw: the buffer has no rows, or no whole slice yet")
            if drop_last and size < count:
                raise ValueError(f"drop_last=True gives only whole batches of {count}, and there are {size} rows")
            unseen = next(buffer.epochs(size, fields=[])).ids if in_order is None else in_order()
            self.size = size
        batch, rest = get(unseen[:count]), unseen[count:]
        self.unseen, self.is_stale = rest[:0] if drop_last and len(rest) < count else rest, False
        return batch


def _successors(buffer: ReplayBuffer | SequenceBuffer, ids: Tensor, live: Tensor) -> Tensor:
    """The `live` ids that now have the places of `ids`."""
    places = buffer.capacity - buffer.capacity % (buffer.num_envs or 1)
    holders = torch.full((places,), -1, device=live.device).index_put_([live % places], live)[ids % places]
    return holders[holders >= 0]
