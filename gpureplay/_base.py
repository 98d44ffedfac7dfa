"""The public calls that both kinds of buffer share."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from gpureplay_kernels.compat.torch import between_graphs, traced_only_inline

from . import _episodes, _moving, _saving
from ._batch import Batch
from ._checkpoint.replace import replacing
from ._checkpoint.state import DictState, State
from ._epochs import Epochs, iter_epochs, live_among
from ._errors import BufferFault, EmptyBufferError, refusing
from ._inputs.arguments import as_seed, whole_number
from ._inputs.ids import ids_and_priorities, shaped_ids
from ._options import Keys
from ._prefetch import MOST_PREFETCH, Batches
from ._read_options import check_strategy
from ._reads import ONLY_CHECK, batch_axes
from ._saving import pickling
from ._schema import nesting
from ._schema.names import with_reusable_fields
from ._schema.nesting import Step
from ._schema.selection import as_choice
from ._store import Store, store_of
from ._tracing import route
from ._types import BatchSize, Device, Envs, Ids, Names, Values
from ._update import update

if TYPE_CHECKING:
    _only_on_the_class = classmethod
else:

    class _only_on_the_class(classmethod):
        """For `load`, whose call on a buffer would seem to fill that buffer."""

        def __get__(self, buffer: Any, owner: type | None = None) -> Any:
            def refuse(*arguments: Any, **options: Any) -> None:
                raise TypeError(
                    "load makes a new buffer, and would leave this one as it is: write "
                    f"buffer = {type(buffer).__name__}.load(path), or buffer.extend_episodes(path) to add the rows"
                )

            return super().__get__(None, owner) if buffer is None else refuse


class Buffer:
    """Each call is atomic among threads.

    One that is said to synchronize makes the host wait for the GPU, and raises any `BufferFault` that is due.
    """

    # The state is in a slot, so that `vars(buffer)` is exactly what a user or a subclass has added.
    __slots__ = ("__weakref__", "_store")
    _store: Store
    _kind: ClassVar[str]  # Checkpoints name the class by this.
    sample: Callable[..., Batch]  # Each kind of buffer has options of its own for these two.
    get: Callable[..., Batch]

    def __init_subclass__(cls, **options: Any) -> None:
        """An override of `load` reaches ours through its class, so it must refuse a buffer itself."""
        super().__init_subclass__(**options)
        if type(load := vars(cls).get("load")) is classmethod:
            cls.load = _only_on_the_class(load.__func__)  # type: ignore[assignment, method-assign]

    def _hold(self, store: Store) -> None:
        store.owner, self._store = store.owner._replace(buffer=weakref.ref(self)), store

    @classmethod
    def _holding(cls, store: Store) -> Self:
        """A new buffer. It skips `__init__`, whose arguments a subclass may have changed."""
        buffer = cls.__new__(cls)
        cls._hold(buffer, store)
        return buffer

    @property
    def device(self) -> torch.device:
        """The device that stores the rows, and on which batches are returned."""
        return self._store.device

    @property
    def backend(self) -> str:
        """The name of the backend whose kernels run."""
        return self._store.backend

    @property
    def capacity(self) -> int:
        """The capacity as it was given. Each env keeps its newest `capacity // num_envs` rows."""
        return self._store.settings.capacity

    @property
    def num_envs(self) -> int | None:
        """The size of the env axis of a write, or None if writes have no such axis."""
        return self._store.settings.num_envs

    @property
    def nbytes(self) -> int:
        """The bytes of storage and bookkeeping, offloaded ones included. It is 0 before the first write."""
        return 0 if self._store.ring is None else self._store.ring.nbytes

    @property
    def added(self) -> int:
        """The number of rows ever added, evicted ones included. Reading it synchronizes."""
        return self._store.count_added()

    @between_graphs
    def __len__(self) -> int:
        """Return the number of live rows. It synchronizes."""
        return self._store.count_live()

    @between_graphs
    def ids(self, *, newest: int | None = None) -> Tensor:
        """Return the ids of the rows or windows that can be sampled. It synchronizes.

        Without windows or a horizon, these are all the live rows.

        Args:
            newest: Give only the ids among each env's newest so many rows.

        Returns:
            int64 [N], in ascending order.
        """
        return self._store.live_ids(None if newest is None else whole_number("newest", newest, 0), True)

    @between_graphs
    def check(self) -> None:
        """Raise the faults that kernels have recorded since the last check, and clear them. It synchronizes.

        Raises:
            BufferFault: A priority was not finite, a sample on a GPU found nothing or rows that are no stream, or a
                tensor on a GPU held a value that its field cannot.
        """
        if message := self._store.check():
            raise BufferFault(message)

    # Writing.

    @overload
    def add(
        self,
        step: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: Literal[False] = False,
    ) -> None: ...
    @overload
    def add(
        self,
        step: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: Literal[True],
    ) -> Tensor: ...
    @overload
    def add(
        self,
        step: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: bool,
    ) -> Tensor | None: ...
    @traced_only_inline
    def add(
        self,
        step: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: bool = False,
    ) -> Tensor | None:
        """Append one row for each env, evicting its oldest if it is full. It does not synchronize.

        The first write fixes the fields' names, shapes and dtypes, and allocates the buffer. With `Frames` and no
        `spare`, a write may synchronize when the frames could run out. Host values wait for a GPU that is dozens or
        hundreds of such adds behind.

        Args:
            step: A mapping, which may be nested, of tensors, arrays, lists or numbers. With E envs its leaves are
                [E, ...]. They have no env axis if `num_envs` is None, or `env` is one number.
            mask: bool [E]. An env where it is false did not step, and gets no row.
            priorities: [E]. By default a row gets the largest priority so far.
            env: Write only to this env, or to this range of envs.
            return_ids: Return the new rows' ids.

        Returns:
            With `return_ids`, int64 [E], which is -1 where the mask is false. Otherwise None.

        Raises:
            ValueError, TypeError: The step does not fit the fields, or another argument is bad. Nothing is changed.
            MemoryError: This is the first write, and the buffer would not fit.
        """
        if is_dynamo_compiling():
            return route()(
                Buffer.add, self, step=step, mask=mask, priorities=priorities, env=env, return_ids=return_ids
            )
        return self._store.append(step, False, env, mask, priorities, return_ids, None)

    @overload
    def extend(
        self,
        steps: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: Literal[False] = False,
    ) -> None: ...
    @overload
    def extend(
        self,
        steps: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: Literal[True],
    ) -> Tensor: ...
    @overload
    def extend(
        self,
        steps: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: bool,
    ) -> Tensor | None: ...
    @traced_only_inline
    def extend(
        self,
        steps: Step,
        *,
        mask: Values | None = None,
        priorities: Values | None = None,
        env: Envs = None,
        return_ids: bool = False,
    ) -> Tensor | None:
        """Append T consecutive steps, as T calls of `add` would. It does not synchronize.

        Args:
            steps: As for `add`, with a leading time axis: leaves are [T, E, ...], or [T, ...] without an env axis.
            mask: bool [T, E]. An env did not step where it is false.
            priorities: [T, E]. By default a row gets the largest priority so far.
            env: Write only to this env, or to this range of envs.
            return_ids: Return the new rows' ids.

        Returns:
            With `return_ids`, int64 [T, E], which is -1 where the mask is false. Otherwise None.

        Raises:
            ValueError, TypeError: The steps do not fit the fields, or another argument is bad. Nothing is changed.
            MemoryError: This is the first write, and the buffer would not fit.
        """
        if is_dynamo_compiling():
            return route()(
                Buffer.extend, self, steps=steps, mask=mask, priorities=priorities, env=env, return_ids=return_ids
            )
        return self._store.append(steps, True, env, mask, priorities, return_ids, None)

    @between_graphs
    def extend_episodes(
        self,
        source: Iterable[Step] | Step | Buffer | str | os.PathLike[str],
        *,
        ends: Ids | None = None,
        overflow: Literal["error", "newest"] = "error",
    ) -> None:
        """Add whole episodes, whatever the `num_envs` of either side. It synchronizes.

        Each episode goes to the env with the most room, between two breaks, and evicts that env's oldest rows if it
        must. Rows go in as blocks of a few megabytes, and other threads' calls run between blocks.

        Args:
            source: One of three kinds.
                An iterable of episodes, each a mapping of [T, ...] leaves. An episode without `next_obs` whose `obs`
                is [T + 1, ...] gets both from that. HDF5 and zarr groups are mappings, and are read block by block.
                One mapping of [N, ...] leaves, which is cut at `ends`, at its flags, at its episode ids, and wherever
                `obs` is not the previous `next_obs`.
                A buffer, its `state_dict()` or its checkpoint's path. Its priorities and its breaks carry over, and
                "cross" windows run over its flags.
            ends: Integers [K], for one mapping: the exclusive end of each episode, ascending up to N.
            overflow: With "error", a source that would lose one of its own rows or have an episode cut is refused.
                With "newest", what does not fit in one env goes on in another after a break, the newest rows stay,
                and a warning counts the others.

        Raises:
            ValueError: The source does not fit, and the message names the `capacity` or `num_envs` that would hold
                it. Nothing is added then, except that an iterable which cannot be indexed keeps its earlier episodes.
                It is also raised for one mapping with no flag, no `obs` and `next_obs`, no episode id and no `ends`,
                for one of [episodes, T, ...] leaves, and for items that are single transitions.
            ValueError, TypeError, OSError: An episode does not fit the schema, or cannot be read. Those before it
                stay, and no part of it does.
            CheckpointError: The checkpoint is damaged. Nothing is added.
            RuntimeError: A sequence gave other episodes when it was written than when it was measured.
        """
        self._store.fork.require_original()
        _moving.extend_episodes(self._store, store_of(source) if isinstance(source, Buffer) else source, ends, overflow)

    @traced_only_inline
    def end_episodes(self, mask: Values | None = None, *, env: Envs = None) -> None:
        """Put a break after each env's newest row, which no return, stack or window crosses. It does not synchronize.

        Args:
            mask: bool [E]. Only the envs where it is true get a break.
            env: Act only on this env or range of envs, for which `mask` is then shaped.

        Raises:
            ValueError, TypeError: The mask has the wrong shape, or there is no such env.
        """
        if is_dynamo_compiling():
            return route()(Buffer.end_episodes, self, mask=mask, env=env)
        self._store.end_episodes(mask, env)

    @traced_only_inline
    def update(self, ids: Ids, values: Step) -> None:
        """Overwrite some fields of the live rows among `ids`. It does not synchronize.

        Episode boundaries stay where the observations first showed them.

        Args:
            ids: Integers of any shape. Evicted ids are skipped, and of duplicates the last wins.
            values: Some of the fields, with leaves [*ids.shape, ...].

        Raises:
            ValueError, TypeError: A value does not fit its field, or the field is a flag, the episode id or frames.
        """
        if is_dynamo_compiling():
            return route()(Buffer.update, self, ids=ids, values=values)
        update(self._store, *shaped_ids("ids", ids, self._store.device), values, 0)

    @between_graphs
    def keep_newest(self, k: int) -> None:
        """Evict all but each env's newest rows. It does not synchronize.

        Args:
            k: How many rows each env keeps. With 0 this is `clear()`.
        """
        self._store.keep_newest(whole_number("k", k, 0))

    @between_graphs
    def clear(self) -> None:
        """Evict every row. The fields and the memory stay, and ids are not reused. It does not synchronize."""
        self._store.keep_newest(0)

    # Priorities and the seed.

    @traced_only_inline
    def update_priorities(self, ids: Ids, priorities: Values) -> None:
        """Set the priorities of the live rows or windows among `ids`. It does not synchronize.

        Args:
            ids: Integers of any shape. Evicted ids are skipped, and of duplicates the last wins.
            priorities: One for each id, or a plain number for all; [N] and [N, 1] go together. Their absolute
                values are stored. One that is NaN or infinite is ignored, and recorded as a fault.

        Raises:
            ValueError, TypeError: The buffer has no priorities, or the shapes differ.
        """
        if is_dynamo_compiling():
            return route()(Buffer.update_priorities, self, ids=ids, priorities=priorities)
        store = self._store
        if store.settings.priority is None:
            store.settings.require_priorities("update_priorities")
        ids, priorities = ids_and_priorities(ids, priorities, store.device)
        store.set_priorities(ids, priorities)

    @traced_only_inline
    def priorities(self, ids: Ids) -> Tensor:
        """Look up priorities. It does not synchronize.

        Args:
            ids: Integers of any shape.

        Returns:
            float32, shaped like `ids`: each id's priority, or 0 if it is not live.

        Raises:
            ValueError: The buffer has no priorities.
        """
        if is_dynamo_compiling():
            return route()(Buffer.priorities, self, ids=ids)
        self._store.settings.require_priorities("priorities")
        vector, axes = shaped_ids("ids", ids, self._store.device)
        return self._store.priorities(vector).view(axes)

    @between_graphs
    def reset_max_priority(self) -> None:
        """Lower the default priority of new rows to the largest that is live, but not below 1.

        It does not synchronize.

        Raises:
            ValueError: The buffer has no priorities.
        """
        self._store.settings.require_priorities("reset_max_priority")
        self._store.reset_max_priority()

    @between_graphs
    def reseed(self, seed: int) -> None:
        """Restart the sampler. It does not synchronize.

        Args:
            seed: Samples go on as those of a new buffer with this seed would.
        """
        self._store.reseed(as_seed(seed), True)

    # Iterators.

    def batches(
        self, batch_size: BatchSize, *, prefetch: int = 2, device: Device = None, **sample_options: Any
    ) -> Batches:
        """Sample ahead on a thread. `next` waits for that thread, and does not synchronize.

        Args:
            batch_size: As for `sample`.
            prefetch: How many batches to keep ready. They do not see later writes or priorities. None is kept once a
                CUDA graph has captured a call of the buffer.
            device: Where batches arrive, if not on the buffer's device. From the CPU to a GPU they go through pinned
                memory, on a side stream.
            **sample_options: Those of `sample`, except `out`.

        Returns:
            An endless iterator of batches. Use it in a `with` block or call its `close`; dropping it ends the thread
            too. An error in sampling is raised by `next`, and the `next` after that tries again.

        Raises:
            ValueError, TypeError: `sample` would refuse the options.
        """
        store, options = self._store, with_reusable_fields(sample_options)
        prefetch = whole_number("prefetch", prefetch, 1, MOST_PREFETCH)
        if options.pop("out", None) is not None:
            raise ValueError("batches takes no out=, since several batches are alive at once")
        if options.get("among") is not None:
            options["among"] = shaped_ids("among", options["among"], store.device)[0]
        sample = functools.partial(self.sample, batch_size, **options)
        destination = store.device if device is None else torch.empty(0, device=device).device
        batches = Batches(sample, store, destination, prefetch)
        with contextlib.suppress(EmptyBufferError):  # This checks every other option, and samples nothing.
            sample(among=ONLY_CHECK if options.get("among") is None else options["among"][:0])
        return batches

    @between_graphs
    def epochs(
        self,
        batch_size: BatchSize,
        count: int = 1,
        *,
        drop_last: bool = False,
        among: Ids | None = None,
        **options: Any,
    ) -> Epochs:
        """Pass over the ids that `ids` gives now, in a new order each time. It synchronizes.

        Ids that have been evicted by their turn are left out, and later ones fill the batch. So `next` and `len`
        synchronize too, but only if rows were added or evicted meanwhile, or a graph has captured a call of the buffer.

        Args:
            batch_size: As for `sample`.
            count: The number of passes.
            drop_last: Leave out the smaller batch with which a pass would end. Where evictions leave one of N rows
                among batches of several axes, it is [1, ..., N].
            among: Pass over only those of them that are among these ids, each once.
            **options: Those of `get`. `out` is refilled by every batch of the full size.

        Returns:
            An iterator of batches, whose `len` is their number in all, if no more rows are evicted.

        Raises:
            ValueError, TypeError: `get` would refuse the options, or a batch of several axes would be cut short.
        """
        axes, count = batch_axes(self._store.settings, batch_size), whole_number("count", count, 0, 2**31)
        chosen = None if among is None else torch.unique(shaped_ids("among", among, self.device)[0])
        with self._store.lock:
            ids = self.ids() if chosen is None else live_among(self._store, chosen)
            return iter_epochs(self._store, self.get, ids, axes, count, bool(drop_last), with_reusable_fields(options))

    # Episodes.

    @between_graphs
    def episodes(self, fields: Names | None = None) -> Iterator[Batch]:
        """Read the live rows episode by episode: env by env, and oldest first. It synchronizes as it goes.

        Rows that are added after this call are left out, as are those that are evicted before their turn.

        Args:
            fields: Copy only the leaves below these names or tuple paths.

        Returns:
            An iterator of batches, each with the leaves [T, ...] of one episode.

        Raises:
            ValueError: There is no such field, or the episode boundaries are in doubt.
        """
        return _episodes.episodes(self._store, as_choice(fields, None))

    @between_graphs
    def episode_bounds(self, ids: Ids) -> tuple[Tensor, Tensor, Tensor]:
        """Find each row's episode. Only a buffer's first read that depends on episodes may synchronize.

        Args:
            ids: Integers of any shape.

        Returns:
            `first, last, ended`, each shaped like `ids`: the int64 ids of the episode's oldest and newest live rows,
            and whether it is over. They are -1, -1 and false for an id that is not a live row's.

        Raises:
            ValueError: The episode boundaries are in doubt. The message gives the line to write.
        """
        return _episodes.episode_bounds(self._store, *shaped_ids("ids", ids, self.device))

    @between_graphs
    def goal_ids(
        self,
        ids: Ids,
        strategy: Literal["future", "final", "episode", "geometric"] = "future",
        *,
        gamma: float | Tensor | None = None,
    ) -> Tensor:
        """Sample a live row of each row's episode. Only a buffer's first read that depends on episodes may synchronize.

        Args:
            ids: Integers of any shape.
            strategy: "future" is uniform from the row itself to the episode's last, "final" is that last row, and
                "episode" is uniform over all. "geometric" is `k >= 0` rows on with probability
                `(1 - gamma) * gamma**k`, and at most the last.
            gamma: The rate of "geometric".

        Returns:
            int64, shaped like `ids`. It is -1 for an id that is not a live row's.

        Raises:
            ValueError: The strategy is unknown or does not go with `gamma`, or the episode boundaries are in doubt.
        """
        check_strategy(strategy, gamma)
        vector, axes = shaped_ids("ids", ids, self.device)
        return _episodes.choose_goals(self._store, vector, axes, strategy, _episodes.goal_rate(self._store, gamma))

    # Saving.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole buffer to one file. It synchronizes.

        Other threads' calls wait while the rows are copied out, but not for the disk to sync.

        Args:
            path: It always holds either the old checkpoint or the new one, even if the process is killed.

        Raises:
            FileExistsError: `path` holds something other than a checkpoint or an empty file.
            BufferFault: A fault was due. The checkpoint has been saved all the same.
        """
        with refusing(f"cannot save {os.fspath(path)!r}"), replacing(path) as file:
            _saving.write_file(self._store, file)
        self._store.raise_faults("The checkpoint was saved all the same")

    @_only_on_the_class
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Device = None,
        *,
        backend: str | None = None,
        offload: Names | None = None,
        keys: Keys | None = None,
    ) -> Self:
        """Make a new buffer from a file that `save` wrote. It synchronizes.

        Args:
            path: The checkpoint.
            device, backend, offload: As in the constructor. The file does not say where it was saved from.
            keys: These replace the saved keys. The rows keep their episode boundaries, and gain those that the new
                roles show. `Keys(next_obs=None)` removes those that only the observations showed.

        Returns:
            A buffer that continues exactly as the saved one would have, on any device. `__init__` is not called.

        Raises:
            CheckpointError: The file is damaged, is not a checkpoint of this class, or is from a newer release.
            ValueError, TypeError: The keys do not fit the saved fields.
            TypeError: It is called on a buffer, which it would leave as it was, rather than on the class.
        """
        if not isinstance(keys, Keys | None):
            raise TypeError(f"keys must be Keys(...) or None, got {keys!r}")
        with refusing(f"cannot load {os.fspath(path)!r}"):
            return cls._holding(_saving.read_file(path, cls._kind, keys, device, backend, offload))

    def state_dict(self) -> dict[str, Any]:
        """Copy the whole state to the host. It synchronizes.

        Returns:
            A string and CPU tensors, which `torch.load(weights_only=True)` takes.

        Raises:
            MemoryError: The copy would not fit. `save` needs no such copy.
        """
        with refusing("cannot copy the buffer's state"):
            return _saving.state_dict(self._store)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on the state of another buffer, its seed included. It synchronizes.

        Captured graphs and batches for `out=` remain valid.

        Args:
            state_dict: That of a buffer with the same options and fields. One that 0.2.0 or an earlier release saved
                takes this buffer's keys, as in `load(path, keys=...)`.

        Raises:
            CheckpointError: The state is damaged or does not fit this buffer, which is left unchanged.
        """
        with refusing("cannot load the state"):
            state: State = DictState(state_dict)
            if state.description.is_earlier and _saving.differing_roles(self._store, state.description):
                state = _saving.with_roles_of(self._store, state, compares=True)
            _saving.load_state(self._store, state)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pickled_state(self._store) | {"attributes": dict(vars(self))}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        store = pickling.unpickled_store(pickled, self._kind)
        if hasattr(self, "_store"):
            pickling.take_over(self._store, store)
        else:
            self._hold(store)
        vars(self).update(pickled["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy_to(self, self.device, self.backend)
        store_of(twin).fork.inherited_from = None
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _arguments(self) -> dict[str, Any]:
        """Those of the constructor that `repr` shows."""
        return {name: getattr(self._store.settings, name) for name in ("capacity", "num_envs", "priority", "frames")}

    def __repr__(self) -> str:
        store = self._store
        parts = [f"{name}={value!r}" for name, value in self._arguments().items() if value is not None]
        if store.offload:
            parts.append(f"offload={[path[0] if len(path) == 1 else path for path in store.offload]}")
        parts += [f"device='{store.device}'", f"backend={store.backend!r}"]
        if store.leaves:
            fields = ", ".join(nesting.describe(leaf.path, leaf.dtype, leaf.shape) for leaf in store.leaves)
            parts += [f"len={store.count_live(False)}", f"nbytes={self.nbytes:_}", f"fields={{{fields}}}"]
        return f"{type(self).__name__}({', '.join(parts)})"


AnyBuffer = TypeVar("AnyBuffer", bound=Buffer)


def copy_to(buffer: AnyBuffer, device: Device, backend: str | None) -> AnyBuffer:
    """The copy has none of the attributes that a user has set."""
    with refusing("cannot copy the buffer"):
        store = _saving.copied(store_of(buffer), device, backend)
    return buffer._holding(store)  # noqa: SLF001
