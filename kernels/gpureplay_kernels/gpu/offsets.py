"""A read's offsets as kernels take them: in memory, so that other offsets compile nothing.

Their plan follows the rest of the scratch. It is int64 [lanes, places * entries], with one lane of slots, and for a
ring with frames two more, as OBS_FRAMES and NEXT_FRAMES. In each lane, as in `valid`, a key's places are one run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..compat.torch import keep_with_graph, stream_getter
from ..contract import Offsets
from ..layout import LAST_ROW, Column
from ..streams import SMALL_UPLOAD_BYTES, StreamOrder, capturing

# The words are int32. They begin with the furthest steps each way, the places of an entry, whether padding is zeros,
# and where the places' words begin.
STEPS_BACK, STEPS_AHEAD, PLACES, PADS_ZEROS, PLACES_AT, COLUMNS_AT = range(6)
# Each column then has two: its places, or 0 without offsets, and how many runs of `entries` come before its plan.
OWN_PLACES, OWN_START, COLUMN_WORDS = range(3)
# Each place has three: its step, and the first place of its key and their number.
PLACE_STEP, KEY_START, KEY_PLACES, PLACE_WORDS = range(4)

KEPT_OFFSETS = 256


def _words(offsets: Sequence[Offsets], columns: Sequence[Column]) -> tuple[int, ...]:
    steps = [step for each in offsets for step in each.steps]
    of_columns, of_places, start = [(0, 0)] * len(columns), [], 0
    for each in offsets:
        for index in each.columns:
            of_columns[index] = len(each.steps), max(columns[index].lane - LAST_ROW, 0) * len(steps) + start
        of_places += [(step, start, len(each.steps)) for step in each.steps]
        start += len(each.steps)
    reach = max(-min(steps), 0), max(max(steps), 0)
    header = *reach, len(steps), int(offsets[0].zeros), COLUMNS_AT + COLUMN_WORDS * len(columns)
    return tuple(word for words in (header, *of_columns, *of_places) for word in words)


class DeviceOffsets:
    """Unlike the rest of a buffer's memory they can be dropped, since a program may vary its offsets without end."""

    def __init__(self, words: tuple[int, ...], streams: StreamOrder) -> None:
        if capturing(streams.device):  # The upload would not run until the graph does.
            raise RuntimeError("the first read with these offsets must come before a graph is captured")
        host = torch.tensor(words, dtype=torch.int32, device="cpu")
        self._streams, self._on_gpu = streams, streams.device.type == "cuda"
        if self._on_gpu and host.nbytes > SMALL_UPLOAD_BYTES:
            host = host.pin_memory()
        self.words: Tensor = host.to(streams.device, non_blocking=True)
        self._stream_of, self._recorded = stream_getter(), -1

    def use(self) -> None:
        """Call before each launch that reads them, so that their memory is not reused until it has run."""
        device = self._streams.device
        if self._streams.is_captured:
            keep_with_graph(self.words, device)
        elif self._on_gpu and (handle := self._stream_of(device.index)) != self._recorded:
            self.words.record_stream(torch.cuda.current_stream(device))
            self._recorded = handle


class UploadedOffsets:
    """A table's latest ones. They outlive its prepared reads, so that a call which was warmed up can be captured."""

    def __init__(self, columns: Sequence[Column], streams: StreamOrder) -> None:
        self._columns, self._streams = columns, streams
        self._kept: dict[tuple[int, ...], DeviceOffsets] = {}

    def __call__(self, offsets: Sequence[Offsets]) -> DeviceOffsets:
        words = _words(offsets, self._columns)
        self._kept[words] = self._kept.pop(words) if words in self._kept else DeviceOffsets(words, self._streams)
        if len(self._kept) > KEPT_OFFSETS:
            del self._kept[next(iter(self._kept))]
        return self._kept[words]
