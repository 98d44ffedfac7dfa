"""A replay buffer for reinforcement learning that lives on the GPU."""

from . import _moved  # noqa: F401 - for released pickles
from ._batch import Batch
from ._errors import BufferFault, CheckpointError, EmptyBufferError
from ._feed import Feed
from ._feed.writer import FeedWriter
from ._mix import Mix
from ._options import Field, Frames, Keys, Prioritized
from ._pool import SlotPool
from ._read_options import Hindsight, Image
from ._replay import ReplayBuffer
from ._sequence import SequenceBuffer

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "BufferFault",
    "CheckpointError",
    "EmptyBufferError",
    "Feed",
    "FeedWriter",
    "Field",
    "Frames",
    "Hindsight",
    "Image",
    "Keys",
    "Mix",
    "Prioritized",
    "ReplayBuffer",
    "SequenceBuffer",
    "SlotPool",
]
