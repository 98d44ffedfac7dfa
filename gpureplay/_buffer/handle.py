"""What a wrapper may do with a buffer beyond its public calls."""

import itertools
import json
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Read, Ring, Source
from gpureplay_kernels.layout import DRAW, FAULTS, HEAD, NOTHING_TO_DRAW, SMALLEST

from .._batch import Batch, Maker
from .._checkpoint.description import Description
from .._errors import EmptyBufferError
from .._inputs.arguments import as_seed
from .._options import Path
from .._schema.as_json import decode_nest, encode_nest
from .._schema.leaf import Leaf
from .._schema.schema import Schema
from .._schema.settings import Settings
from .assembly import Assembly, Section
from .faults import record_misfit
from .reading import Reading
from .writing import Writing

_GATHERED_BYTES = 1 << 18  # from this size, a read of its own is quicker than a second copy


class Handle:
    """Wrappers touch no private member of a buffer: what they need is added here. Each call is one step."""

    def __init__(self, buffer: Reading) -> None:
        self._buffer = buffer

    @property
    def lock(self) -> Any:
        """Hold it to make several calls one step."""
        return self._buffer._lock

    def role(self, role: str) -> Path | None:
        """The path of the field that has a role of `Keys`, whether or not it exists."""
        return self._buffer._settings.role(role)

    @property
    def seed(self) -> int:
        return self._buffer._seed

    def set_seed(self, seed: int) -> None:
        """The count of draws goes on."""
        with self._buffer._lock:
            self._buffer._set_seed(as_seed(seed))

    @property
    def has_schema(self) -> bool:
        return self._buffer._ring is not None

    def describe_schema(self) -> str:
        """As JSON, for `adopt_schema`; empty before the first write."""
        schema = self._buffer._schema
        return "" if schema is None else json.dumps(encode_nest(schema.nest, schema.leaves))

    def adopt_schema(self, description: str) -> None:
        """Allocate as the first write of such a step would. A buffer that has a schema keeps it."""
        buffer = self._buffer
        leaves: list[Leaf] = []

        def add_leaf(path: Path, shape: list[Any], dtype: torch.dtype) -> int:
            leaves.append(buffer._settings.leaf(path, tuple(shape), dtype))
            return len(leaves) - 1

        with buffer._lock:
            if buffer._ring is None:
                schema = Schema(decode_nest(json.loads(description), add_leaf), leaves, buffer.device)
                buffer._attach_ring(schema, buffer._allocate(schema))

    @property
    def draws_without_waiting(self) -> bool:
        """Whether the buffer is on a GPU, and has been found to have something to draw since it was last emptied."""
        ring = self._buffer._ring
        return ring is not None and ring.defers_faults and self._buffer._known_drawable > 0

    def stop_asking_the_device(self) -> None:
        """Until the buffer is next emptied, a GPU that has nothing to draw records a fault instead of raising."""
        self._buffer._known_drawable = math.inf

    def sample_with_mass(
        self, batch_size: Any, options: dict[str, Any], mass: Tensor, smallest: Tensor
    ) -> Batch | None:
        """A batch, or None if there is known to be nothing to draw, which is no fault here.

        The 0-d `mass` receives the total that this very draw was from, and `smallest` the mass that its weights
        are normalized by.
        """
        buffer = self._buffer
        with buffer._lock:
            ring = buffer._ring
            try:
                if ring is not None and ring.defers_faults:
                    batch = self._sample_without_fault(ring, batch_size, options)
                else:
                    batch = buffer.sample(batch_size, **options)
            except EmptyBufferError:
                return None
            assert ring is not None
            ring = ring.drawn_from(Read(DRAW, (), uniform=bool(options.get("uniform"))))
            mass.copy_(ring.total_mass())
            if not options.get("replace", True):  # too few rows on a GPU, which has not said so
                mass.mul_(mass >= batch.ids.numel())
            if ring.layout.prioritized:
                smallest.copy_(ring.float_state[SMALLEST])
            else:
                smallest.fill_(1)
            return batch

    def _sample_without_fault(self, ring: Ring, batch_size: Any, options: dict[str, Any]) -> Batch:
        ring.enter()
        faults = ring.header[FAULTS]
        kept = faults | ~NOTHING_TO_DRAW
        batch = self._buffer.sample(batch_size, **options)
        faults.bitwise_and_(kept)
        return batch

    @property
    def is_prioritized(self) -> bool:
        return self._buffer._settings.priority is not None

    def kind(self) -> dict[str, Any]:
        """What buffers must share, beside their fields, for their batches to be alike."""
        buffer = self._buffer
        options: dict[str, Any] = {"class": "SequenceBuffer" if "length" in buffer._options() else "ReplayBuffer"}
        options |= {"length": buffer._settings.length, "device": buffer.device, "reward": self.role("reward")}
        return options | {"sums": sorted({*buffer._settings.sums} - {self.role("reward")}, key=repr)}

    def batch_fields(self) -> dict[Path, str]:
        """How batches hold each leaf, in words; empty before the first write."""
        ring, schema = self._buffer._ring, self._buffer._schema
        if ring is None or schema is None:
            return {}
        return {
            leaf.path: f"{column.dtype}{list(column.batch_shape((-1,)))}".replace("-1", "B")
            for leaf, column in zip(schema.leaves, ring.layout.columns, strict=False)
        }

    def batch_axes(self, batch_size: Any) -> tuple[int, ...]:
        return self._buffer._batch_axes(batch_size)

    def maker_for(self, wrapper: object) -> Maker:
        """For the batches that a wrapper puts together."""
        return Maker(self._buffer._settings, weakref.ref(wrapper))

    def sample_into(self, assembly: Assembly, span: slice, source: int, options: dict[str, Any]) -> None:
        """One draw, for a span of the last batch axis."""
        buffer: Any = self._buffer
        outer, count = assembly.axes[:-1], span.stop - span.start
        index = (*[slice(None)] * len(outer), span)
        if not outer or options.get("hindsight") or options.get("time_major") or self._bytes(count) < _GATHERED_BYTES:
            section = Section(assembly, index)
            drawn = buffer.sample((*outer, count) if outer else count, out=section, **options)
            section.finish()
        else:  # only a slice at a time is one run of memory
            of_get = {name: options[name] for name in ("fields", "images", "n_step", "gamma") if name in options}
            with buffer._lock:
                drawn = buffer.sample((*outer, count), **options | {"fields": [], "images": None})
                for place in itertools.product(*map(range, outer)):
                    section = Section(assembly, (*place, span))
                    buffer.get(drawn.ids[place], out=section, **of_get)
                    section.finish()
        assembly.take_attributes(drawn, index, source)

    def _bytes(self, entries: int) -> int:
        ring = self._buffer._ring
        return 0 if ring is None else entries * ring.layout.length * ring.layout.row_bytes

    def record_nothing_to_draw(self, happened: Tensor) -> None:
        """Record that fault if the 0-d `happened` is true, without waiting to know."""
        with self._buffer._lock:
            ring = self._buffer._ring
            assert ring is not None
            ring.enter()
            ring.record_fault(NOTHING_TO_DRAW, happened)

    def next_ids(self, envs: range) -> list[int]:
        """Of each env's next row. Waits for the device."""
        with self._buffer._lock:
            ring = self._buffer._ring
            assert ring is not None
            ring.enter()
            heads = ring.cursors[HEAD, envs.start : envs.stop].tolist()
            return [head * ring.layout.envs + env for env, head in zip(envs, heads, strict=True)]


class WritingHandle(Handle):
    """For a wrapper whose rows were checked and encoded elsewhere."""

    def __init__(self, buffer: Reading) -> None:
        super().__init__(buffer)
        assert isinstance(buffer, Writing)
        self._writing: Writing = buffer
        self._tally: Tensor | None = None  # This is a 0-d int64 on the device.

    @property
    def settings(self) -> Settings:
        return self._buffer._settings

    def description(self) -> Description:
        """The options and the schema, with none of the state."""
        schema = self._buffer._schema
        return Description(self.settings, 0, *(() if schema is None else (schema.nest, tuple(schema.leaves))))

    def chosen_envs(self, env: Any) -> tuple[range, tuple[int, ...]]:
        """The envs that `env=` stands for, and the axis that their inputs have, if any."""
        return self._writing._chosen_envs(env)

    def count_entries(self, batch_size: Any) -> int:
        usual = type(batch_size) is int and 0 < batch_size < 2**16
        return batch_size if usual else math.prod(self._buffer._batch_axes(batch_size))

    def refuse_nesting(self) -> None:
        """Call before waiting for a thread that needs the lock."""
        self._buffer._refuse_nesting()

    def write(
        self, envs: range, sources: Sequence[Source], steps: int, mask: Tensor | None, priorities: Tensor | None
    ) -> bool:
        """The rest of `extend(env=envs)`, after its checks. Gives whether there is something for `report_faults`."""
        buffer = self._writing
        with buffer._lock, buffer._changing():
            assert buffer._ring is not None
            buffer._ring.enter()
            return bool(buffer._write_chunks(buffer._ring, steps, envs, sources, mask, priorities, None))

    def record_misfit(self, leaf: Leaf, happened: Tensor) -> None:
        buffer = self._buffer
        with buffer._lock, buffer._alone():
            assert buffer._ring is not None and buffer._schema is not None
            record_misfit(buffer._ring, buffer._schema.leaves, leaf, happened)

    def tally(self, mask: Tensor) -> None:
        """Count the rows that a write has just kept, on the device. The lock must have been held since that write."""
        assert self._buffer._ring is not None
        if self._tally is None:
            self._tally = self._buffer._ring.allocate_late("write with a mask", 1, torch.int64)[0]
        self._tally.add_(mask.sum())

    def tallied(self) -> int:
        """The rows that `tally` has counted so far. Waits for the device."""
        with self._buffer._lock:
            assert self._buffer._ring is not None and self._tally is not None
            self._buffer._ring.table.streams.follow()
            return int(self._tally)

    def report_faults(self) -> None:
        with self._buffer._lock:
            self._buffer._waited_ring()

    def end_episodes(self, envs: range, mask: Any = None) -> None:
        self._writing.end_episodes(None if mask is None else mask.reshape(-1), env=envs)
