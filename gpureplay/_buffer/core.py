"""What a buffer holds, and the calls that only look at it or reset it."""

import contextlib
import functools
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpureplay_kernels.backends import choose
from gpureplay_kernels.compat.torch import between_graphs
from gpureplay_kernels.contract import Ring
from gpureplay_kernels.layout import FAULTS, FRAMES_SHORT, NO_STREAM, NO_WINDOWS, SEED
from gpureplay_kernels.streams import capturing

from .. import _memory
from .._batch import Maker
from .._errors import BufferFault
from .._inputs.arguments import as_seed, whole_number
from .._inputs.arrays import CPU
from .._schema import nesting
from .._schema.names import as_paths, offloaded_columns, with_offloaded
from .._schema.schema import Schema
from .._schema.settings import Settings
from .._schema.unsettled import require_known_boundaries
from .._schema.writer import Writer
from .._tracing.identity import Kind, kind_of, new_token
from .boundaries import StreamCheck
from .faults import describe_faults, record_misfit, warn_of_faults
from .guard import Guarded


def nearest_place(device: str, backend: str) -> tuple[str | None, str | None]:
    """Where a pickle was made, or as near as this machine has."""
    for place in ((device, backend), (device, None)):
        with contextlib.suppress(RuntimeError, ValueError):
            choose(*place)
            return place
    return None, None


class Core(Guarded):
    """Every public call holds `_lock` and a guard while it touches `_ring`, and first calls its `enter`."""

    # A buffer's own state is in slots, so that `vars(buffer)` is exactly what a user or a subclass has added.
    __slots__ = (
        *("_settings", "_device", "_backend", "_ring_type", "_seed", "_env_axis", "_offloaded_paths"),
        *("_ring", "_schema", "_step_writer", "_prepared", "_known_drawable", "_fitting_bytes", "_unchecked"),
        *("_stream_check", "_maker", "_graph_token", "_batch_kind", "__weakref__"),
    )
    _checkpoint_kind: ClassVar[str]  # as checkpoints name it

    def __init__(
        self,
        settings: Settings,
        device: torch.device | str | int | None,
        backend: str | None,
        seed: int | None,
        offload: Any = None,
    ) -> None:
        self._settings, self._maker = settings, Maker(settings, weakref.ref(self))
        self._offloaded_paths = () if offload is None else as_paths("offload", offload)
        self._device, self._backend, self._ring_type = choose(device, backend)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        self._seed = as_seed(seed)
        Guarded.__init__(self)
        # All four are None until the first write, but that a trace of it foresees the kind.
        self._ring: Ring | None = None
        self._schema: Schema | None = None
        self._step_writer: Writer | None = None
        self._batch_kind: Kind | None = None
        self._graph_token = new_token(self)
        self._prepared: dict[Any, Any] = {}  # It has what has been checked and worked out for each kind of read.
        self._env_axis = () if settings.num_envs is None else (settings.num_envs,)
        # The host knows of this many entries to draw. A draw that needs more asks the device first.
        self._known_drawable: float = 0
        self._fitting_bytes = 0  # of the largest batch that has been found to fit
        self._unchecked = 0  # faults that were warned of, and that check() has yet to raise
        self._stream_check = StreamCheck()

    @property
    def device(self) -> torch.device:
        """Where the rows are stored, and batches are returned."""
        return self._device

    @property
    def backend(self) -> str:
        """Whose kernels run."""
        return self._backend

    @property
    def capacity(self) -> int:
        """As given. Each env keeps its newest `capacity // num_envs` rows."""
        return self._settings.capacity

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    @property
    def nbytes(self) -> int:
        """Bytes of storage and bookkeeping, offloaded ones included; 0 before the first write."""
        return 0 if self._ring is None else self._ring.nbytes

    def _allocate(self, schema: Schema) -> Ring:
        layout = self._settings.layout(schema.leaves)
        if (
            offloaded := offloaded_columns(self._offloaded_paths, schema.leaves, layout)
        ) and self._ring_type.can_offload:
            layout = with_offloaded(layout, offloaded)
        if capturing(self._device):
            raise RuntimeError("the first write allocates the buffer, so it must come before a graph is captured")
        self._ring_type.table_type.release_offloaded()  # so that it counts as free
        needed = self._ring_type.bytes_needed(layout)
        repeats = {self._settings.role("obs"), self._settings.role("next_obs")} <= {
            leaf.path[:depth] for leaf in schema.leaves for depth in range(1, len(leaf.path) + 1)
        }
        advice = _memory.ways_to_shrink(layout, needed, self._device, repeats_observations=repeats)
        on_host = self._ring_type.bytes_offloaded(layout) if self._device.type != "cpu" else 0
        _memory.require_memory("the buffer", needed - on_host, self._device, advice)
        _memory.require_memory(
            "the offloaded part of the buffer", on_host, CPU, "offload fewer fields, or lower capacity"
        )
        with torch.inference_mode(False):  # or the state could not be changed outside that mode
            return self._ring_type(layout, self._device, self._seed)

    def _attach_ring(self, schema: Schema, ring: Ring) -> None:
        """From here on the buffer has fields. The ring comes last, since calls go by it."""
        copied = self._settings.role("discount") if ring.layout.discount == len(schema.leaves) else None
        record = functools.partial(record_misfit, ring, schema.leaves) if ring.defers_faults else None
        self._step_writer = Writer(schema, ring, copied, record)
        self._batch_kind = kind_of(schema, ring.layout)
        self._schema, self._ring = schema, ring

    def _reading(self) -> contextlib.AbstractContextManager[object]:
        """The guard of a call that draws or gathers."""
        running = self._alone()
        if self._copy_origin.lineage is not None:
            with running:
                self._set_seed(self._copy_origin.own_seed(self._seed))
        return running

    def _set_seed(self, seed: int) -> None:
        """Needs the lock. The count of draws goes on, and the draws are from now on the buffer's own."""
        if seed != self._seed and self._ring is not None:
            self._ring.enter()
            self._ring.header[SEED].fill_(seed)
        self._seed, self._copy_origin.lineage = seed, None

    def _look_up_episodes(self, ring: Ring) -> None:
        """Call after `enter`, before a look-up of episodes. It raises unless their boundaries are known."""
        if "episodes" not in self._prepared:
            assert self._schema is not None
            require_known_boundaries(self._settings, self._schema.leaves)
            self._prepared["episodes"] = True
        if not ring.is_linked:
            self._stream_check.before_read(ring, self._settings)

    def _waited_ring(self, outermost: bool = True) -> Ring | None:
        """The ring for a call that may wait, and which therefore reports faults. Needs the lock."""
        ring = self._ring
        if ring is not None:
            self._enter_ring(ring, outermost)
            self._report_faults(ring)
        return ring

    @staticmethod
    def _enter_ring(ring: Ring, outermost: bool) -> None:
        """Inside another call, what `enter` would repair is that call's work in progress."""
        if outermost:
            ring.enter()
        else:
            ring.table.streams.follow()

    def _take_faults(self, ring: Ring) -> int:
        faults = int(ring.header[FAULTS]) | NO_STREAM * self._stream_check.finds_fault(ring)
        if faults:
            self._unchecked |= faults  # first, so that Ctrl-C cannot lose them
            ring.header[FAULTS].zero_()
        return faults

    def _report_faults(self, ring: Ring) -> None:
        warn_of_faults(self._take_faults(ring), self._schema.leaves if self._schema else ())

    @between_graphs
    def check(self) -> None:
        """Raise the faults recorded since the last check as `BufferFault`, and clear them. Waits."""
        with self._lock, self._looking() as outermost:
            if self._ring is not None:
                self._enter_ring(self._ring, outermost)
                warn_of_faults(self._take_faults(self._ring) & FRAMES_SHORT, ())
            leaves = self._schema.leaves if self._schema else ()
            message, self._unchecked = describe_faults(self._unchecked, leaves), 0
        if message:
            raise BufferFault(message)

    @between_graphs
    def __len__(self) -> int:
        """The number of live rows. Waits for the device."""
        with self._lock, self._looking() as outermost:
            ring = self._waited_ring(outermost)
            return 0 if ring is None else int(ring.live_rows())

    @between_graphs
    def ids(self, *, newest: int | None = None) -> Tensor:
        """The ids of the live rows, or of the drawable windows, ascending. Waits for the device.

        With `newest`, only those among each env's newest so many rows.
        """
        newest = None if newest is None else whole_number("newest", newest, 0)
        with self._lock, self._alone():
            ring = self._waited_ring()
            if ring is None:
                return torch.empty(0, dtype=torch.int64, device=self._device)
            ids = ring.live_ids(newest)
            return ids[ring.find(ids) >= 0] if ring.layout.boundary != NO_WINDOWS and len(ids) else ids

    @between_graphs
    def clear(self) -> None:
        """Drop every row. The schema and the memory stay, and ids are not reused."""
        with self._lock, self._changing():
            if self._ring is not None:
                self._known_drawable = 0
                self._ring.enter()
                self._ring.clear()

    def _options(self) -> dict[str, Any]:
        """What `repr` shows of the constructor's arguments."""
        return {name: getattr(self._settings, name) for name in ("capacity", "num_envs", "priority", "frames")}

    def __repr__(self) -> str:
        parts = [f"{name}={value!r}" for name, value in self._options().items() if value is not None]
        if self._offloaded_paths:
            parts.append(f"offload={[path[0] if len(path) == 1 else path for path in self._offloaded_paths]}")
        parts += [f"device='{self._device}'", f"backend={self._backend!r}"]
        if self._schema is not None:
            fields = ", ".join(nesting.describe(leaf.path, leaf.dtype, leaf.shape) for leaf in self._schema.leaves)
            parts += [f"len={len(self)}", f"nbytes={self.nbytes:_}", f"fields={{{fields}}}"]
        return f"{type(self).__name__}({', '.join(parts)})"
