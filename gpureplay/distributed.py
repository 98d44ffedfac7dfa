"""One buffer across the ranks of a `torch.distributed` group, and the writer by which a rank feeds another's."""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Read, Scalar
from gpureplay_kernels.layout import BY_EPISODE, DRAW, FAULTS, NO_WINDOWS, NOTHING_TO_DRAW, SMALLEST

from ._batch import Batch
from ._errors import CheckpointError, EmptyBufferError
from ._feed.ranks import RankTransport
from ._feed.waiting import with_time_to_answer
from ._feed.wire import Wire
from ._feed.writer import FeedWriter
from ._inputs.arguments import as_seed, scalar, whole_number
from ._reads import ONLY_ZEROS
from ._replay import ReplayBuffer
from ._saving import opened_checkpoint
from ._saving.turns import turn_at
from ._schema import nesting
from ._schema.as_json import decode_schema, encode_schema
from ._schema.names import with_reusable_fields
from ._schema.settings import Settings
from ._sequence import SequenceBuffer
from ._store import Store, locked, store_of
from ._store.identity import digest
from ._tracing import read_in_full
from ._types import BatchSize

__all__ = ["Sharded", "Writer"]

# The ranks' stats are float64 [ranks, 4]. Each rank fills in its own row, and a sum shares them.
_MASS, _SMALLEST, _LAW, _SIGNATURE = range(4)
_BY_PRIORITY, _BY_EPISODE = 1, 2  # The law of a rank that draws its rows evenly is 0.
_SEED_BITS = 44  # of the buffer's own; the rank takes the 20 above them
# What acts on the local shard alone. Not `batches` or `epochs`, which would give weights that ignore the other ranks.
_LOCAL = frozenset(
    {"add", "extend", "end_episodes", "update", "update_priorities", "priorities", "get", "ids", "clear", "check"}
    | {"episode_bounds", "goal_ids", "added", "keep_newest", "reset_max_priority", "reseed"}
    | {"state_dict", "load_state_dict", "device", "backend", "capacity", "num_envs", "nbytes"}
)


class _Outline(NamedTuple):
    """What the shards must have in common, in words. The last two are empty before a shard's first write."""

    options: str
    fields: str
    schema: str  # An unwritten shard can adopt this, which may differ in the order of the fields.

    @classmethod
    def of(cls, store: Store) -> _Outline:
        with store.lock:
            settings, ring, schema = store.settings, store.ring, store.schema
        entries = "rows" if settings.boundary == NO_WINDOWS else f"windows of {settings.length}"
        options = f"{entries} with priority={settings.priority!r}"
        if ring is None or schema is None:
            return cls(options, "", "")
        columns = zip(schema.leaves, ring.layout.columns, strict=False)
        fields = sorted(nesting.describe(leaf.path, leaf.dtype, column.out_shape) for leaf, column in columns)
        return cls(options, f"the fields {{{', '.join(fields)}}}", encode_schema(schema))

    @property
    def signature(self) -> int:
        """A digest that float64 holds exactly."""
        return int(digest(self.options, self.fields)[:13], 16)


class Sharded:
    """Makes each rank's buffer a shard of one buffer. Rows stay on the rank that wrote them.

    `sample` is collective. Other calls, such as `add`, `update_priorities` and `save`, go to the local buffer, so give
    each rank its own checkpoint path. Wrapping mixes the rank into the buffer's seed, and a buffer that is loaded and
    wrapped again on the same rank continues exactly.

    Args:
        buffer: This rank's `ReplayBuffer` or `SequenceBuffer`. All ranks need the same class, window length, options
            for priorities and fields. Their capacities and `num_envs` may differ.
        group: The process group, or None for the default one.

    Raises:
        TypeError, ValueError: `buffer` is neither of those, or this rank is not in the group.
    """

    def __init__(self, buffer: ReplayBuffer | SequenceBuffer, group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(buffer, ReplayBuffer | SequenceBuffer):
            raise TypeError(f"buffer must be a ReplayBuffer or a SequenceBuffer, got {type(buffer).__name__}")
        self._buffer, self._store, self._group = buffer, store_of(buffer), group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        if self._rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self._reduce_on = _reducing_device(buffer.device, group)
        self._global_rank = dist.get_rank()
        # Until every rank has a schema and one has sampled, all read the stats on the host. They agree on when.
        self._warm = False
        self._separate_seed()

    @property
    def buffer(self) -> ReplayBuffer | SequenceBuffer:
        """This rank's shard."""
        return self._buffer

    def __getattr__(self, name: str) -> Any:
        if name not in _LOCAL:
            raise AttributeError(f"Sharded has no attribute {name!r}; this rank's own buffer is .buffer")
        return getattr(self._buffer, name)

    def __len__(self) -> int:
        """Return the number of live rows in this rank's shard. It synchronizes."""
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"Sharded({self._buffer!r}, rank={self._rank}, ranks={self._ranks})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Sharded belongs to its process group: copy or pickle its .buffer, and wrap that again")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this rank's shard to one file, as the buffer's `save` does. It is not collective.

        Raises:
            ValueError: `path` holds the shard of another rank, which is left as it was.
        """
        with turn_at(path):
            with contextlib.suppress(OSError, CheckpointError), opened_checkpoint(path) as state:
                rank = _rank_in(state.description.seed)
                if rank != self._global_rank and rank < dist.get_world_size():
                    raise ValueError(
                        f"{os.fspath(path)!r} holds the shard of rank {rank}, which rank {self._global_rank} would "
                        'overwrite. Give each rank its own path, as in save(f"replay-{torch.distributed.get_rank()}'
                        '.safetensors"); to replace the file on purpose, call .buffer.save(path)'
                    )
            if _rank_in(self._store.seed) != self._global_rank:  # A signal handler may save, but not reseed.
                self._separate_seed()
            self._buffer.save(path)

    def sample(self, batch_size: BatchSize, *, beta: float | Tensor = 0.4, **options: Any) -> Batch:
        """Sample from the local shard, with weights that make the mean over ranks that of one big buffer.

        Every rank must call it. It synchronizes until every shard has its fields and one has rows, and again after a
        `clear`. A rank whose call fails counts as empty for the others, and then raises.

        Args:
            batch_size, beta, options: As for the buffer's `sample`, on each rank. `among` is not supported.

        Returns:
            The buffer's `Batch`, whose `weights` are `ranks * (local sum of p / total of p) * (p / least) ** -beta`.
            Here `p` is `(|priority| + eps) ** alpha`, or 1 without priorities, and `least` is taken across ranks. An
            empty shard returns zeros with `mask` false and weight 0, and takes another's fields if it has none. With
            `by="episode"`, each episode has a `p` of 1.

        Raises:
            EmptyBufferError: No rank has anything to sample. A call that does not synchronize records a fault instead.
            ValueError: On every rank, if their options or fields differ, or only some sample with `uniform=True` or
                `by="episode"`.
        """
        if torch.compiler.is_dynamo_compiling():
            return read_in_full(self._sample, batch_size, beta, options)
        return self._sample(batch_size, beta, options)

    @between_graphs
    def _sample(self, batch_size: BatchSize, beta: float | Tensor, options: dict[str, Any]) -> Batch:
        buffer, store = self._buffer, self._store
        # After a `clear`, this rank synchronizes again until it has seen that some shard has rows.
        may_sync = not (self._warm and store.ring is not None and store.ring.defers_faults and store.known_drawable > 0)
        if not may_sync:
            store.known_drawable = math.inf  # From now on a GPU with nothing to sample records a fault.
        rank_stats = torch.zeros(self._ranks, 4, dtype=torch.float64, device=buffer.device)
        try:
            exponent = scalar("beta", beta, math.inf, buffer.device)
            if options.pop("among", None) is not None:
                raise ValueError("among draws from one shard's ids, so it belongs to .buffer.sample")
            options = with_reusable_fields(options) | {"beta": exponent}  # An empty shard reads twice.
            batch = self._sample_locally(batch_size, options, rank_stats[self._rank])
        except Exception:
            self._all_reduce_stats(rank_stats.zero_(), may_sync)
            raise
        rank_stats, anything = self._all_reduce_stats(rank_stats, may_sync)
        if not anything:
            raise EmptyBufferError(f"there is nothing to draw on any of the {self._ranks} ranks")
        if batch is None:
            batch = buffer.sample(batch_size, among=ONLY_ZEROS, **options)
        self._scale_weights(batch, rank_stats, exponent)
        return batch

    def _separate_seed(self) -> None:
        """Doing it twice changes nothing, so a checkpoint need not say whether it was wrapped."""
        with self._store.lock:
            self._store.reseed(as_seed(self._store.seed % 2**_SEED_BITS + (self._global_rank << _SEED_BITS)), False)

    def _sample_locally(self, batch_size: BatchSize, options: dict[str, Any], own_stats: Tensor) -> Batch | None:
        """The local batch, or None if the shard is known to be empty, which is no fault here.

        `own_stats` receives the total mass that this very sample was from, and the mass that normalizes its weights.
        """
        with self._store.lock:
            self._separate_seed()  # This is done again, since load_state_dict brings a seed.
            kept_faults = _other_faults(self._store)
            try:
                batch = self._buffer.sample(batch_size, **options)
            except EmptyBufferError:
                return None
            ring = self._store.ring
            assert ring is not None
            if kept_faults is not None:
                ring.header[FAULTS].bitwise_and_(kept_faults)
            read = Read(BY_EPISODE if options.get("by") else DRAW, (), uniform=bool(options.get("uniform")))
            mass = own_stats[_MASS].copy_(ring.mass_for(read))
            if not options.get("replace", True):  # A GPU may have had too few rows, and has not said so.
                mass.mul_(mass >= batch.ids.numel())
            if ring.layout.prioritized and not read.uniform:
                own_stats[_SMALLEST].copy_(ring.float_state[SMALLEST])
                own_stats[_LAW].fill_(_BY_PRIORITY)
            else:
                own_stats[_SMALLEST].fill_(1)
                if read.mode == BY_EPISODE:
                    own_stats[_LAW].fill_(_BY_EPISODE)
            return batch

    def _all_reduce_stats(self, rank_stats: Tensor, may_sync: bool) -> tuple[Tensor, bool]:
        """The collective. Returns every rank's stats, and False if every shard is known to be empty."""
        outline = None if self._warm else _Outline.of(self._store)  # Once a shard has fields, none of it can change.
        if outline is not None:
            rank_stats[self._rank, _SIGNATURE].fill_(outline.signature)
        rank_stats = rank_stats.to(self._reduce_on)
        dist.all_reduce(rank_stats, group=self._group)
        rank_stats = rank_stats.to(self._buffer.device)
        if not may_sync:
            _record_nothing_to_draw(self._store, rank_stats[:, _MASS].sum() == 0)
            return rank_stats, True
        masses, _, laws, signatures = rank_stats.T.tolist()
        if outline is not None and len(set(signatures)) > 1:
            self._reconcile(outline, any(masses))
        elif any(masses):
            self._warm = True
            self._store.known_drawable = math.inf  # An empty shard must not synchronize at every sample.
        if len(used := {law for law, mass in zip(laws, masses, strict=True) if mass}) > 1:
            unit, option = ("episode", "by") if _BY_EPISODE in used else ("priority", "uniform")
            raise ValueError(f"only some ranks sample by {unit}, so no weights fit: give all the same {option}=")
        return rank_stats, any(masses)

    def _reconcile(self, own: _Outline, adopts: bool) -> None:
        """Raise on every rank, unless the shards differ only in that some were never written.

        With `adopts`, those allocate as if for another's first write, so that they can return zeros.
        """
        outlines = [own] * self._ranks
        with torch.cuda.device(self._reduce_on if self._reduce_on.type == "cuda" else -1):
            dist.all_gather_object(outlines, own, self._group)
        for texts in ([outline.options for outline in outlines], [outline.fields for outline in outlines]):
            ranks = {text: rank for rank, text in enumerate(texts) if text}
            if len(ranks) > 1:
                found = ", and ".join(f"rank {rank} has {text}" for text, rank in list(ranks.items())[:2])
                raise ValueError(
                    f"the shards are not parts of one buffer: {found}. Make the buffer with the same class and "
                    "priority= on every rank, and write the same fields"
                )
        if adopts:
            schema = next(outline.schema for outline in outlines if outline.schema)
            self._store.adopt_schema(decode_schema(schema, self._store.settings, self._store.device))

    def _scale_weights(self, batch: Batch, rank_stats: Tensor, beta: Scalar) -> None:
        """Local weights are (mass / local smallest) ** -beta, so one factor turns them into global ones."""
        masses, smallest, _, _ = rank_stats.unbind(1)
        has_rows = masses > 0  # the others' `smallest` means nothing
        least = smallest.where(has_rows, math.inf).min()
        exponent = beta.reshape(()) if isinstance(beta, Tensor) else beta
        factor = self._ranks * masses[self._rank] / masses.sum() * (least / smallest[self._rank]) ** exponent
        batch.weights.mul_(factor.where(has_rows[self._rank], 0))


def _rank_in(seed: int) -> int:
    """Whose shard has this seed. That of a buffer which was never wrapped gives any number."""
    return seed % 2**64 >> _SEED_BITS


@locked()
def _other_faults(store: Store) -> Tensor | None:
    """On a GPU, a 0-d mask of the fault word that takes away a NOTHING_TO_DRAW which is recorded after this."""
    ring = store.ring
    return ring.header[FAULTS] | ~NOTHING_TO_DRAW if ring is not None and ring.defers_faults else None


@locked()
def _record_nothing_to_draw(store: Store, happened: Tensor) -> None:
    assert store.ring is not None
    store.ring.record_fault(NOTHING_TO_DRAW, happened)


def _reducing_device(device: torch.device, group: dist.ProcessGroup | None) -> torch.device:
    """Where the group can reduce a tensor: the buffer's device if possible. NCCL takes only GPU tensors."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in served else torch.empty(0, device=served[0]).device


class Writer(FeedWriter):
    """This rank's `FeedWriter` to the `Feed` of another rank, which calls `feed.accept` for it before or after.

    Its first call blocks until then, and so do `num_envs` and `buffer_keys`. Close it before the group is destroyed.

    Args:
        learner: The global rank that has the feed.
        group: A process group of both ranks that can send from host memory, or None for the default one.

    Raises:
        ValueError: `learner` is not another member of the group, the group lacks Gloo, or this rank has an open
            `Writer` to that learner.
    """

    def __init__(self, learner: int = 0, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._rank_transport = RankTransport(Wire("learner", whole_number("learner", learner, 0), group))

    def _connect(self, deadline: float) -> RankTransport:
        self._rank_transport.await_handshake(with_time_to_answer(deadline))
        return self._rank_transport

    def _describe(self) -> tuple[Settings, tuple[int, ...]]:
        transport = self._connect(math.inf)
        return transport.settings, transport.env_axis

    def _close_unused(self, deadline: float) -> None:
        self._rank_transport.close(deadline)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Writer belongs to its rank's process, and cannot be copied or pickled")
