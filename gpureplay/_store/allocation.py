"""Allocates a ring, once it is known to fit."""

import torch

from gpureplay_kernels.contract import Ring
from gpureplay_kernels.streams import capturing

from .. import _memory
from .._inputs.arrays import CPU
from .._options import Path
from .._schema.names import offloaded_columns, with_offloaded
from .._schema.schema import Schema
from .._schema.settings import Settings, below


def allocate(ring_type: type[Ring], settings: Settings, schema: Schema, offload: tuple[Path, ...], seed: int) -> Ring:
    layout, device = settings.layout(schema.leaves), schema.device
    if (offloaded := offloaded_columns(offload, schema.leaves, layout)) and ring_type.can_offload:
        layout = with_offloaded(layout, offloaded)
    if capturing(device):
        raise RuntimeError("the first write allocates the buffer, so it must come before a graph is captured")
    ring_type.table_type.release_offloaded()  # It then counts as free.
    needed = ring_type.bytes_needed(layout)
    repeats = all(any(below(leaf.path, settings.role(role)) for leaf in schema.leaves) for role in ("obs", "next_obs"))
    advice = _memory.ways_to_shrink(layout, needed, device, repeats_observations=repeats)
    on_host = ring_type.bytes_offloaded(layout) if device.type != "cpu" else 0
    _memory.require_memory("the buffer", needed - on_host, device, advice)
    _memory.require_memory("the offloaded part of the buffer", on_host, CPU, "offload fewer fields, or lower capacity")
    with torch.inference_mode(False):  # Otherwise the state could not be changed outside that mode.
        return ring_type(layout, device, seed)
