"""The lock, the ring and the schema of one buffer, with the one write and the one read."""

import functools
import math
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpureplay_kernels.backends import choose
from gpureplay_kernels.compat.torch import keep_with_graph
from gpureplay_kernels.contract import Read, Ring, Scalar
from gpureplay_kernels.layout import (
    DRAWS,
    FAULTS,
    FRAMES_SHORT,
    GET,
    HEAD,
    NO_STREAM,
    NOTHING_TO_DRAW,
    SEED,
)
from gpureplay_kernels.streams import capturing

from .. import _memory
from .._batch import Batch, BatchOwner, attribute_names
from .._encode import Chunk, Encoder
from .._errors import BufferFault, EmptyBufferError
from .._inputs.arguments import as_seed, one_a_row, whole_number
from .._options import Name
from .._schema.leaf import Leaf
from .._schema.names import as_paths
from .._schema.nesting import Step
from .._schema.schema import Schema
from .._schema.selection import Choice, select
from .._schema.settings import Settings
from .._schema.unsettled import require_known_boundaries
from .._types import Device
from .allocation import allocate
from .boundaries import StreamCheck, require_terminals
from .faults import HARMLESS, describe_faults, record_misfit, warn_of_faults
from .forks import ForkState
from .growth import FrameGrowth
from .guard import inspecting, locked, refusal
from .identity import Kind, kind_of, new_token
from .locks import fork_safe_lock
from .plans import ReadInto, ReadPlan, bytes_needed, check_roles, nothing_to_draw, output_to_refill, overlaps
from .snapshot import Snapshot

KEPT_PLANS = 32


class Store:
    """Arguments are already checked, except those of a write. Those of a decorated method are positional.

    A method without a decorator that touches the ring is for functions that have one.
    """

    __slots__ = (
        *("settings", "device", "backend", "seed", "offload", "lock", "in_call", "restoring", "snapshots", "fork"),
        *("ring", "schema", "encoder", "kind", "owner", "token", "plans", "known_drawable", "unchecked_faults"),
        *("checks_roles", "stream_check", "growth", "writes", "updates", "prefetchers"),
        *("_ring_type", "_every_env", "_fitting_bytes", "__weakref__"),
    )

    def __init__(
        self,
        settings: Settings,
        device: Device,
        backend: str | None,
        seed: int | None,
        offload: Iterable[Name] | None = None,
    ) -> None:
        self.settings, self._every_env = settings, settings.chosen_envs(None)
        self.offload = () if offload is None else as_paths("offload", offload)
        self.device, self.backend, self._ring_type = choose(device, backend)
        self.seed = as_seed(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)
        self.lock, self.in_call = fork_safe_lock(), threading.Lock()
        self.restoring = threading.Lock()  # It is held while a state is copied in, when there is none to save.
        self.snapshots: set[weakref.ref[Snapshot]] = set()  # These still read the ring itself.
        self.fork, self.stream_check = ForkState(), StreamCheck()
        self.encoder = Encoder(settings, self.device)
        # These are None until the first write, but torch.compile may set `kind` earlier.
        self.ring: Ring | None = None
        self.schema: Schema | None = None
        self.kind: Kind | None = None
        self.growth: FrameGrowth | None = None  # There is one for frames without a fixed `spare`.
        self.owner, self.token = BatchOwner(settings, weakref.ref(self)), new_token(self)
        self.plans: dict[Any, Any] = {}  # It has what has been checked and worked out, under all the arguments.
        self.known_drawable: float = 0  # A sample that needs more entries than this asks the device first.
        self.unchecked_faults = 0  # These were taken from the ring, and have yet to be raised.
        self.checks_roles = True
        self.prefetchers: set[int] = set()  # While there are any, each call marks its end on its stream.
        self.writes = self.updates = 0  # Iterators watch these counts of the calls that may evict, or overwrite, rows.
        self._fitting_bytes = 0  # This is the size of the largest batch that has been found to fit.

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """There are none before the first write."""
        return () if self.schema is None else tuple(self.schema.leaves)

    def refuse_nesting(self) -> None:
        """Call before waiting for a thread that needs the lock. From inside another call, that would never end."""
        if self.lock._is_owned() and self.in_call.locked():  # type: ignore[attr-defined]  # noqa: SLF001
            raise refusal()

    # The schema.

    @locked()
    def adopt_schema(self, schema: Schema) -> None:
        """Allocate as a first write with this schema would. A store that has one keeps it."""
        if self.ring is None:
            self.attach(schema, self.allocate(schema))

    def allocate(self, schema: Schema) -> Ring:
        ring = allocate(self._ring_type, self.settings, schema, self.offload, self.seed)
        ring.enter()
        return ring

    def attach(self, schema: Schema, ring: Ring) -> None:
        """From here on the buffer has fields. The ring comes last, since calls go by it."""
        record = functools.partial(record_misfit, ring, schema.leaves) if ring.defers_faults else None
        self.encoder.adopt(schema, ring, record)
        self.kind = kind_of(schema, ring.layout)
        self.growth = FrameGrowth(ring, self.plans.clear) if ring.layout.frames and ring.layout.frames.grows else None
        self.schema, self.ring = schema, ring

    def forget_rows(self) -> None:
        """Call before a state is copied in."""
        self.known_drawable = 0
        if self.growth is not None:
            self.growth.restart()
            self.plans.clear()

    def change_settings(self, settings: Settings) -> None:
        """Once there are rows, they may differ only in keys that settle roles which no field has."""
        with self.lock:
            self.settings, self.owner = settings, self.owner._replace(settings=settings)
            if self.ring is None:
                self.encoder = Encoder(settings, self.device)

    # Writing.

    def before_change(self) -> None:
        self.fork.require_original()
        self.detach_snapshots()

    def detach_snapshots(self) -> None:
        for reference in self.snapshots.copy():
            if (snapshot := reference()) is not None:
                snapshot.detach()
            self.snapshots.discard(reference)

    @locked(write=True)
    def append(
        self, step: Step, timed: bool, env: Any, mask: Any, priorities: Any, return_ids: bool, breaks: Tensor | None
    ) -> Tensor | None:
        """Encode and write the arguments of `add`, or of `extend` if `timed`. `breaks` are as for `write`."""
        envs, env_axis = self._every_env if env is None else self.settings.chosen_envs(env)
        if (ring := self.ring) is None:
            schema = self.encoder.first_schema(step, timed, env_axis, mask, priorities)
            self.attach(schema, self.allocate(schema))
        elif (
            not (timed or return_ids)
            and priorities is breaks is None
            and (not self.growth or self.growth.passes(1, envs))
        ):
            # One step has nothing to split, and a chunk would be a sixth of its time.
            self.writes += 1
            kept = None if mask is None else one_a_row("mask", mask, env_axis, torch.bool, self.device)
            if ring.write(self.encoder.leaves.sources(step, env_axis, mask), 1, kept, None, None, envs):
                self.report_faults()
            return None
        chunk, ids = self.encoder.encode(step, timed, env_axis, mask, priorities), None
        if return_ids:
            ids = torch.empty((chunk.steps, *env_axis) if timed else env_axis, dtype=torch.int64, device=self.device)
        if self._write(chunk, envs, breaks, ids):
            self.report_faults()
        return ids

    def _write(
        self, chunk: Chunk, envs: range, breaks: Tensor | None = None, ids: Tensor | None = None, stacks: bool = False
    ) -> bool:
        """Append a chunk to these envs. Returns whether there are faults for `report_faults`.

        `breaks` and the result `ids` are as for `Ring.write`, and like the chunk's tensors are on the device. With
        `stacks`, the chunk is for `Ring.write_stacks`.
        """
        sources, steps, _, mask, priorities = chunk
        self.writes += 1
        ring = self.ring
        assert ring is not None
        if breaks is not None:
            ring.may_jump = True
        write, growth = ring.write_stacks if stacks else ring.write, self.growth
        fits = steps == 1 or 0 < steps <= ring.layout.most_steps(len(envs))
        if fits and (growth is None or growth.passes(steps, envs)):
            return write(sources, steps, mask, priorities, ids, envs, breaks) != 0
        size, faults = ring.layout.most_steps(len(envs)), 0
        pieces = growth.pieces(steps, envs) if growth else ((at, min(at + size, steps)) for at in range(0, steps, size))
        for start, stop in pieces:
            parts: list[Any] = [*sources, mask, priorities, ids, breaks]
            if steps > 1:  # One step may have no time axis to slice.
                parts = [x[start:stop] if isinstance(x, Tensor | np.ndarray) else x for x in parts]
            *columns, some_mask, some_priorities, some_ids, some_breaks = parts
            faults |= write(columns, stop - start, some_mask, some_priorities, some_ids, envs, some_breaks)
        return faults != 0 or (growth is not None and growth.is_short)

    write = locked(write=True)(_write)

    @locked(write=True)
    def end_episodes(self, mask: Any, env: Any) -> None:
        envs, env_axis = self._every_env if env is None else self.settings.chosen_envs(env)
        mask = None if mask is None else self.encoder.mask(mask, env_axis)
        if self.ring is not None:
            self.ring.end_episodes(mask, None if env is None else envs)

    @locked(write=True)
    def keep_newest(self, count: int) -> None:
        if (ring := self.ring) is not None and count < ring.layout.rows:
            self.writes += 1
            self.known_drawable = min(self.known_drawable, count if count >= ring.layout.span else 0)
            if count:
                ring.keep_newest(count)
            else:
                ring.clear()

    @locked(write=True)
    def set_priorities(self, ids: Tensor, priorities: Tensor) -> None:
        if self.ring is not None and self.ring.set_priorities(ids, priorities):
            self.report_faults()

    @locked(write=True)
    def reset_max_priority(self) -> None:
        if self.ring is not None:
            self.ring.reset_largest_priority()

    # Reading.

    @locked(random=True)
    def read(
        self, read: Read, choice: Choice | None, ids: Tensor | None, gamma: Scalar, beta: Scalar, out: Any
    ) -> Batch:
        """Sample, sample among `ids`, or gather them, as `read` says. `out` is None, a batch or a `ReadInto`."""
        if not self.known_drawable and ids is None and self.growth and not self.snapshots:
            self.growth.before_waiting_sample()
        plan = self.plans.get((read, choice)) or self.plan(read, choice)
        _, _, ring, prepared, schema, attributes, depends_on_episodes = plan
        needed = prepared.entries if read.distinct else 1
        if ids is not None and read.mode != GET and (count := ids.numel()) < needed:
            reason = f"among has {count:,} ids, too few for replace=False" if count else "among is empty"
            raise EmptyBufferError(f"there is nothing to draw: {reason}")
        if out is None:
            output = prepared.allocate()
        elif type(out) is not Batch and isinstance(out, ReadInto):
            prepared, output = out.output_for(plan)
        else:
            output = output_to_refill(out, prepared.form, self.owner, self.schema or schema)
        if depends_on_episodes and not ring.is_linked:
            self.stream_check.before_read(ring, self.settings)
        if out is not None and ring.table.streams.is_captured:
            keep_with_graph(out, self.device)
        if ids is None:
            if self.known_drawable < needed:
                self._require_something_to_draw(ring, read)
        elif out is not None and overlaps(ids, output):
            ids = ids.clone()
        if prepared.entries and prepared.run(output, ids, gamma, beta) & NOTHING_TO_DRAW:
            ring.header[FAULTS].bitwise_and_(~NOTHING_TO_DRAW)
            raise nothing_to_draw(ring, read)
        if type(out) is not Batch:
            return Batch(schema.fields(output.tensors) if out is None else out.fields, attributes, output, self.owner)
        out._refilled(attributes, schema)
        return out

    def plan(self, read: Read, choice: Choice | None) -> ReadPlan:
        """Check and work out all that these arguments decide, and keep the result in `plans`."""
        settings, ring, schema = self.settings, self.ring, self.schema
        name, most = "the number of ids" if read.mode == GET else "batch_size", _memory.MOST_BATCH_ROWS
        entries = whole_number(name, math.prod(read.axes), int(read.mode != GET), most // settings.length)
        if read.distinct and not read.uniform and settings.priority is not None:
            raise ValueError("replace=False draws every row equally often, so with priorities it needs uniform=True")
        if ring is None or schema is None:
            raise EmptyBufferError("there is nothing to read: no row has been added yet")
        chosen, held = (read, schema) if choice is None else select(read, choice, schema, ring.layout)
        depends_on_episodes = self.checks_roles and check_roles(chosen, settings, schema, ring.layout)
        if read.mode != GET:
            require_terminals(settings, ring.layout)
        needed = bytes_needed(chosen, ring.layout)
        if needed > self._fitting_bytes and not capturing(self.device):
            _memory.require_memory(f"a batch of {entries:,}", needed, self.device, f"lower {name}")
            self._fitting_bytes = needed
        if len(self.plans) >= KEPT_PLANS:
            self.plans.clear()
        attributes = attribute_names(settings, read.discounted, bool(chosen.offsets))
        plan = ReadPlan(read, choice, ring, ring.prepare(chosen), held, attributes, depends_on_episodes)
        self.plans[read, choice] = plan
        return plan

    def _require_something_to_draw(self, ring: Ring, read: Read) -> None:
        """It synchronizes, unless the sample is being captured."""
        if ring.table.streams.is_captured:
            return
        total = ring.mass_for(read).item()  # Without priorities, this is the count of entries.
        if total <= (math.prod(read.axes) - 1 if read.distinct else 0):
            raise nothing_to_draw(ring, read)
        self.known_drawable = total if read.distinct else 1
        self.raise_faults()

    def link_episodes(self, ring: Ring) -> None:
        """Call before a look-up of episodes. It raises unless their boundaries are known."""
        if "episodes" not in self.plans:
            require_known_boundaries(self.settings, self.leaves)
            self.plans["episodes"] = True
        if not ring.is_linked:
            self.stream_check.before_read(ring, self.settings)

    def drawable(self, ring: Ring, ids: Tensor) -> Tensor:
        """For each of at least one id, whether it can be drawn. With a horizon, that depends on episodes."""
        if ring.layout.has_horizon:
            self.link_episodes(ring)
            require_terminals(self.settings, ring.layout)
        return ring.find(ids, True) >= 0

    @locked()
    def priorities(self, ids: Tensor) -> Tensor:
        if self.ring is None or not len(ids):
            return torch.zeros(len(ids), dtype=torch.float32, device=self.device)
        slots = self.ring.find(ids, False)
        return self.ring.priorities[slots].where(slots >= 0, 0)

    # These synchronize, and so they also report faults.

    @inspecting
    def count_live(self, raises: bool = True) -> int:
        if raises:
            self.raise_faults()
        return 0 if self.ring is None else int(self.ring.live_rows())

    @inspecting
    def count_added(self) -> int:
        self.raise_faults()
        return 0 if self.ring is None else int(self.ring.cursors[HEAD].sum())

    @locked()
    def live_ids(self, newest: int | None, only_drawable: bool) -> Tensor:
        self.raise_faults()
        if (ring := self.ring) is None:
            return torch.empty(0, dtype=torch.int64, device=self.device)
        ids = ring.live_ids(newest)
        return ids[self.drawable(ring, ids)] if only_drawable and ring.layout.counts_steps and len(ids) else ids

    @inspecting
    def next_ids(self, envs: range) -> list[int]:
        """The id that each of these envs' next row will have. There must be a schema."""
        assert self.ring is not None
        heads = self.ring.cursors[HEAD, envs.start : envs.stop].tolist()
        return [head * self.settings.envs + env for env, head in zip(envs, heads, strict=True)]

    # Faults.

    def _take_faults(self) -> int:
        if (ring := self.ring) is None:
            return 0
        faults = int(ring.header[FAULTS]) | NO_STREAM * self.stream_check.finds_fault(ring)
        if faults:
            self.unchecked_faults |= faults  # This comes first, so that Ctrl-C cannot lose them.
            ring.header[FAULTS].zero_()
        if self.growth is None:
            return faults
        self.growth.warn_of_lost_rows(bool(faults & FRAMES_SHORT))
        return faults & ~FRAMES_SHORT

    def report_faults(self) -> None:
        """Warn of the harmless faults, and keep the others for `raise_faults`. It synchronizes."""
        warn_of_faults(self._take_faults() & HARMLESS, self.leaves)

    @inspecting
    def raise_faults(self, outcome: str = "This call did nothing, and can be repeated") -> None:
        """For a call that synchronizes, at a point where it has nothing to lose."""
        self.report_faults()
        if faults := self.unchecked_faults & ~HARMLESS:
            error = BufferFault(f"{describe_faults(faults, self.leaves)}. {outcome}")
            self.unchecked_faults &= HARMLESS
            raise error

    @inspecting
    def check(self) -> str:
        """Describe the faults since the last check, if there are any, and clear them."""
        warn_of_faults(self._take_faults() & FRAMES_SHORT, ())
        message, self.unchecked_faults = describe_faults(self.unchecked_faults, self.leaves), 0
        return message

    @locked()
    def record_misfit(self, leaf: Leaf, happened: Tensor) -> None:
        """This is the `MisfitRecorder` of an encoder outside the store."""
        assert self.ring is not None
        record_misfit(self.ring, self.leaves, leaf, happened)

    # The seed.

    @locked()
    def reseed(self, seed: int, restarts: bool) -> None:
        """Unless it `restarts`, the count of samples goes on."""
        self._set_seed(seed)
        if restarts and self.ring is not None:
            self.ring.header[SEED].fill_(seed)  # A graph needs this also where the seed is the same.
            self.ring.header[DRAWS].zero_()

    def take_own_seed(self) -> None:
        self._set_seed(self.fork.own_seed(self.seed))

    def _set_seed(self, seed: int) -> None:
        if seed != self.seed and self.ring is not None:
            self.ring.header[SEED].fill_(seed)
        self.seed, self.fork.lineage = seed, None
