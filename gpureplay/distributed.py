"""One buffer across the ranks of a `torch.distributed` group."""

import json
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpureplay_kernels import layout as words
from gpureplay_kernels.contract import Ring, Scalar

from ._arguments import scalar
from ._batch import Batch
from ._checkpoint_nest import decode_nest, encode_nest
from ._eager import between_graphs
from ._errors import EmptyBufferError
from ._leaf import Leaf
from ._options import Path
from ._reading import read_in_full
from ._replay import ReplayBuffer
from ._schema import Schema
from ._sequence import SequenceBuffer

__all__ = ["Sharded"]

# The census is float64 [ranks, 3]. Each rank fills in its own row, and a sum shares them.
_MASS, _SMALLEST, _HAS_SCHEMA = range(3)
_SEED_BITS = 44  # of the buffer's own; the rank takes the 20 above them
# What acts on the local shard alone. Not `batches`, which would give weights that ignore the other ranks.
_LOCAL = frozenset(
    {"add", "extend", "end_episodes", "update", "update_priorities", "priorities", "get", "ids", "clear", "check"}
    | {"save", "state_dict", "load_state_dict", "device", "backend", "capacity", "num_envs", "nbytes"}
)


class Sharded:
    """Makes each rank's buffer a shard of one. Rows stay where they were written.

    `sample` is collective. Every other call, such as `add`, `update_priorities` or `save`, goes to the local
    buffer, so give each rank its own checkpoint path. Wrapping mixes the rank into the buffer's seed; a
    buffer that is loaded and wrapped again on the same rank continues exactly.

    Args:
        buffer: This rank's `ReplayBuffer` or `SequenceBuffer`. All ranks need the same options for priorities.
        group: The process group, or None for the default one.
    """

    def __init__(self, buffer: ReplayBuffer | SequenceBuffer, group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(buffer, ReplayBuffer | SequenceBuffer):
            raise TypeError(f"buffer must be a ReplayBuffer or a SequenceBuffer, got {type(buffer).__name__}")
        self._buffer, self._group = buffer, group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        if self._rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self._wire = _wire_device(buffer.device, group)
        self._global_rank = dist.get_rank()
        # Until every rank has a schema and one has drawn, all read the census on the host. They agree on when.
        self._warm = False
        with buffer._lock:
            self._separate_draws()

    @property
    def buffer(self) -> ReplayBuffer | SequenceBuffer:
        """This rank's shard."""
        return self._buffer

    def __getattr__(self, name: str) -> Any:
        if name not in _LOCAL:
            raise AttributeError(f"Sharded has no attribute {name!r}; this rank's own buffer is .buffer")
        return getattr(self._buffer, name)

    def __len__(self) -> int:
        """The live rows of this rank's shard."""
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"Sharded({self._buffer!r}, rank={self._rank}, ranks={self._ranks})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Sharded belongs to its process group: copy or pickle its .buffer, and wrap that again")

    def sample(self, batch_size: int, *, beta: float | Tensor = 0.4, **options: Any) -> Batch:
        """Draw `batch_size` local rows, weighted so that the mean over ranks is that of one big buffer.

        Every rank must call it. `weights = (ranks * local mass / total mass) * (mass / smallest) ** -beta`,
        with `smallest` taken across ranks. An empty shard returns zeros with `mask` false and weight 0; if
        it was never written, it takes its fields from another rank. A rank whose call fails counts as empty
        for the others, and then raises. The options are those of the buffer's `sample`, except `among`.

        Raises:
            EmptyBufferError: On every rank, if none has anything to draw. GPUs that have drawn before
                record a fault instead.
        """
        if torch.compiler.is_dynamo_compiling():
            return read_in_full(self._sample, batch_size, beta, options)
        return self._sample(batch_size, beta, options)

    @between_graphs
    def _sample(self, batch_size: int, beta: float | Tensor, options: dict[str, Any]) -> Batch:
        buffer = self._buffer
        census = torch.zeros(self._ranks, 3, dtype=torch.float64, device=buffer.device)
        try:
            exponent = scalar("beta", beta, math.inf, buffer.device)
            if options.pop("among", None) is not None:
                raise ValueError("among draws from one shard's ids, so it belongs to .buffer.sample")
            options["beta"] = exponent
            batch = self._draw(batch_size, options, census[self._rank])
        except Exception:
            self._confer(census.zero_())
            raise
        census, anything = self._confer(census)
        if not anything:
            raise EmptyBufferError(f"there is nothing to draw on any of the {self._ranks} ranks")
        if batch is None:
            batch = buffer.sample(batch_size, among=[-1], **options)
        self._reweigh(batch, census, exponent)
        return batch

    def _separate_draws(self) -> None:
        """Doing it twice changes nothing, so a checkpoint need not say whether it was wrapped. Needs the lock."""
        buffer = self._buffer
        seed = (buffer._seed % 2**_SEED_BITS + (self._global_rank << _SEED_BITS) + 2**63) % 2**64 - 2**63
        if seed != buffer._seed:
            if buffer._ring is not None:
                buffer._ring.enter()
                buffer._ring.header[words.SEED].fill_(seed)
            buffer._seed = seed

    def _draw(self, batch_size: int, options: dict[str, Any], row: Tensor) -> Batch | None:
        """The local batch, or None if the shard is known to be empty. Its masses go into `row`."""
        buffer = self._buffer
        with buffer._lock:  # so that they are the masses of this very draw
            self._separate_draws()  # again, since load_state_dict brings a seed
            ring = buffer._ring
            try:
                if ring is None or not buffer._asynchronous:
                    batch = buffer.sample(batch_size, **options)
                else:
                    batch = self._draw_without_fault(ring, batch_size, options)
            except EmptyBufferError:
                return None
            assert ring is not None
            row[_MASS].copy_(ring.total_mass())
            if ring.layout.prioritized:
                row[_SMALLEST].copy_(ring.reals[words.SMALLEST])
            else:
                row[_SMALLEST].fill_(1)
            return batch

    def _draw_without_fault(self, ring: Ring, batch_size: int, options: dict[str, Any]) -> Batch:
        """A GPU records a draw from an empty buffer as a fault, which one from an empty shard is not."""
        ring.enter()
        faults = ring.header[words.FAULTS]
        kept = faults | ~words.NOTHING_TO_DRAW
        self._buffer._has_drawn |= self._warm  # or an empty shard would wait at every draw, to see if it still is
        batch = self._buffer.sample(batch_size, **options)
        faults.bitwise_and_(kept)
        return batch

    def _confer(self, census: Tensor) -> tuple[Tensor, bool]:
        """The collective. Returns the whole census, and False if every shard is known to be empty."""
        buffer = self._buffer
        has_schema = buffer._schema is not None
        census[self._rank, _HAS_SCHEMA].fill_(has_schema)
        census = census.to(self._wire)
        dist.all_reduce(census, group=self._group)
        census = census.to(buffer.device)
        if self._warm and buffer._asynchronous:
            self._record_if_all_empty(census)
            return census, True
        masses, _, schemas = census.T.tolist()
        if any(masses) and not all(schemas):
            self._share_schema(donor=schemas.index(1))
        self._warm |= any(masses) and all(schemas)
        return census, any(masses)

    def _record_if_all_empty(self, census: Tensor) -> None:
        with self._buffer._lock:
            ring = self._buffer._ring
            assert ring is not None
            ring.enter()
            ring.header[words.FAULTS].bitwise_or_((census[:, _MASS].sum() == 0) * words.NOTHING_TO_DRAW)

    def _share_schema(self, donor: int) -> None:
        """A shard that was never written allocates as if for the donor's first write, so it can return zeros."""
        buffer, schema = self._buffer, self._buffer._schema
        message = ["" if schema is None else json.dumps(encode_nest(schema.nest, schema.leaves))]
        dist.broadcast_object_list(message, group=self._group, device=self._wire, group_src=donor)
        leaves: list[Leaf] = []

        def add_leaf(path: Path, shape: list[Any], dtype: torch.dtype) -> int:
            leaves.append(buffer._settings.leaf(path, tuple(shape), dtype))
            return len(leaves) - 1

        with buffer._lock:
            if buffer._schema is None:
                schema = Schema(decode_nest(json.loads(message[0]), add_leaf), leaves, buffer.device)
                buffer._schema, buffer._ring = schema, buffer._allocate(schema)

    def _reweigh(self, batch: Batch, census: Tensor, beta: Scalar) -> None:
        """Local weights are (mass / local smallest) ** -beta, so one factor turns them into global ones."""
        masses, smallest, _ = census.unbind(1)
        drew = masses > 0  # the others' `smallest` means nothing
        least = smallest.where(drew, math.inf).min()
        exponent = beta.reshape(()) if isinstance(beta, Tensor) else beta
        factor = self._ranks * masses[self._rank] / masses.sum() * (least / smallest[self._rank]) ** exponent
        batch.weights.mul_(factor.where(drew[self._rank], 0))


def _wire_device(device: torch.device, group: dist.ProcessGroup | None) -> torch.device:
    """Where the group can reduce a tensor: the buffer's device if possible. NCCL takes only GPU tensors."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in served else torch.empty(0, device=served[0]).device
