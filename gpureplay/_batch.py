"""What a read returns."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpureplay_kernels.compat.pytree import register_pytree
from gpureplay_kernels.contract import Output
from gpureplay_kernels.contract.offsets import split_valid
from gpureplay_kernels.layout import NO_WINDOWS

from ._inputs import cupy_arrays
from ._inputs.arrays import as_array, from_tensor, on_host
from ._options import Path, as_path
from ._schema import nesting
from ._schema.schema import Schema
from ._schema.settings import Settings

TRANSITION = ("ids", "weights", "mask", "steps")
DISCOUNTED = (*TRANSITION, "discounts")
WINDOW = ("ids", "weights", "mask", "lengths", "first")
_OWN_IDS = ("goal_ids",)  # attributes like `ids` that the output does not have: the batch holds them
_DELETED = object()


class BatchOwner(NamedTuple):
    """Stands for the buffer that made a batch, without keeping it alive."""

    settings: Settings
    buffer: "weakref.ref[Any]"
    kind: str = "buffer"  # Errors call it this.


def attribute_names(settings: Settings, discounted: bool, has_offsets: bool) -> tuple[str, ...]:
    """Those of the batches of a buffer with these settings."""
    names = WINDOW if settings.boundary != NO_WINDOWS else DISCOUNTED if discounted else TRANSITION
    return (*names, "valid") if has_offsets else names


def _hint(batch: "Batch", name: str) -> str:
    """How to get an attribute that the batch lacks. Only the reads of a `ReplayBuffer` take gamma and hindsight."""
    settings = batch._owner and batch._owner.settings
    if "lengths" not in batch._names and (not settings or settings.boundary == NO_WINDOWS):
        hints = {"discounts": "pass gamma= to sample or get", "goal_ids": "pass hindsight= to sample"}
    else:
        flag = (settings and settings.keys.terminated) or "terminated"
        hints = {
            "discounts": f"each step has its own, so compute them, as in gamma * (batch[{flag!r}] == 0)",
            "goal_ids": "call the buffer's goal_ids(batch.ids)",
        }
    return f": {hints[name]}" if name in hints else ""


class _Attribute:
    """An attribute that a batch fetches from its output on first use, and then holds itself."""

    def __init__(self, source: str) -> None:
        self._source = source  # the output's name for it

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type) -> Tensor:
        name = self._name
        if batch is None or name not in batch._names or batch._output is None:
            raise AttributeError(f"this batch has no attribute {name!r}{'' if batch is None else _hint(batch, name)}")
        if torch.compiler.is_dynamo_compiling():
            return batch._output.traced_attribute(self._source)
        tensor = batch.__dict__[name] = batch._output.attribute(self._source)
        return tensor


class _Valid:
    """The same for `valid`, which is a dict of tensors."""

    def __get__(self, batch: "Batch | None", owner: type) -> dict[Any, Tensor]:
        if batch is None or "valid" not in batch._names or (output := batch._output) is None:
            raise AttributeError("this batch has no attribute 'valid': pass offsets= to sample or get")
        if torch.compiler.is_dynamo_compiling():
            return split_valid(output.traced_attribute("valid"), output.form.valid, output.form.time_major)
        views = output.valid()
        batch.__dict__.update(valid=views, _valid=dict(views))  # A refill restores the dict from the copy.
        return views


# Not a MutableMapping: torch's collate functions would fill a copy of one, and so keep the first batch's attributes.
class Batch(Mapping[Any, Any]):
    """A mapping of the stored fields as tensors, nested as they were written. Buffers make batches.

    A tuple is a path: `batch["next", "reward"]`. Fields can be set and deleted, which never touches the buffer.
    A batch is a torch pytree of its fields and attributes.

    Attributes:
        ids: int64 [B], each row's id, or the id of each window's first row.
        weights: float32 [B] importance weights: 1 without priorities, 0 for a row that is not real.
        mask: bool [B], or [B, L] for windows, true for real rows.
        steps: int64 [B], how many steps each transition covers.
        discounts: float32, shaped to multiply like the reward: the factor on the value of next_obs.
        lengths: int64 [B], the real steps of each window or trajectory.
        first: bool, shaped like `mask`: the steps of a window that begin an episode.
        valid: With `offsets`, a dict with its keys. Each is bool [B, K], and false at the places that are padding.
        goal_ids: int64 [B], with `hindsight`: the row of each row's new goal, or -1 if it was left alone.
        source: int64 [B], from a `Mix`: the place of each row's buffer.
    """

    ids = _Attribute("ids")
    weights = _Attribute("weights")
    mask = _Attribute("mask")
    steps = _Attribute("steps")
    discounts = _Attribute("discounts")
    lengths = _Attribute("steps")
    first = _Attribute("first")
    valid = _Valid()
    goal_ids = _Attribute("goal_ids")
    source = _Attribute("source")

    _fields: dict[Any, Any]
    _names: tuple[str, ...]  # the attributes that this batch has
    _output: Output | None  # holds their values, until each is first read
    _owner: BatchOwner | None
    _edited = False  # whether the user has set or deleted a field

    def __init__(
        self,
        fields: Mapping[Any, Any],
        names: tuple[str, ...],
        output: Output | None = None,
        owner: BatchOwner | None = None,
    ) -> None:
        state = self.__dict__  # past __setattr__, which is slow
        state["_fields"], state["_names"], state["_output"], state["_owner"] = fields, names, output, owner

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names and self._output is not None:
            self.__dict__.setdefault("_replaced", {}).setdefault(name, getattr(self, name))
        self.__dict__[name] = value

    def _refilled(self, names: tuple[str, ...], schema: Schema) -> None:
        """Show the output's tensors again, wherever the user has put others in their place."""
        state = self.__dict__
        if self._edited or not schema.flat_names:  # nested containers can be changed behind the batch's back
            state["_fields"], state["_edited"] = schema.fields(state["_output"].tensors), False
        if "_replaced" in state:
            state.update(state.pop("_replaced"))
        if "_valid" in state:
            state["valid"] = dict(state["_valid"])
        if names is not self._names:
            before, state["_names"] = self._names, names
            state.pop("discounts", None)
            for name in _OWN_IDS:
                if name in before:
                    state[f"_spare_{name}"] = state.pop(name)

    def _own_ids(self, name: str, values: Tensor | None = None) -> Tensor:
        """One of `_OWN_IDS`, which the batch has from now on. A refill keeps the tensor that it had."""
        state = self.__dict__
        if name not in self._names:
            spare = state.get(f"_spare_{name}")
            if spare is None or spare.shape != self.ids.shape:
                spare = torch.empty_like(self.ids) if values is None else values
            elif values is not None:
                with torch.inference_mode():  # it may have been made in that mode
                    spare.copy_(values)
            state[name], state["_names"] = spare, (*self._names, name)
        tensor: Tensor = state[name]
        return tensor

    def __getitem__(self, name: Any) -> Any:
        if type(name) is not tuple:
            return self._fields[name]
        node: Any = self._fields
        for key in name or [name]:
            items = nesting.children(node)
            if items is None or key not in items:
                raise KeyError(name)
            node = items[key]
        return node

    def __setitem__(self, name: Any, value: Any) -> None:
        self._edit(name, value)

    def __delitem__(self, name: Any) -> None:
        self[name]  # which raises KeyError
        self._edit(name, _DELETED)

    def pop(self, name: Any, *default: Any) -> Any:
        """Delete a field and return it, as a dict does. Without a default, a missing one raises `KeyError`."""
        if default and name not in self:
            return default[0]
        value = self[name]
        self._edit(name, _DELETED)
        return value

    def _edit(self, name: Any, value: Any) -> None:
        self._fields, self._edited = _edited(self._fields, as_path("a batch's key", name), 0, value), True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Move the fields and the attributes to a device. It synchronizes as `Tensor.to` does.

        Args:
            device, non_blocking: As for `Tensor.to`.

        Returns:
            A new batch of the same shapes, or this one if it is on that device already.
        """
        device, stayed = torch.device(device), []

        def move(tensor: Tensor) -> Tensor:
            result = tensor.to(device, non_blocking=non_blocking)
            stayed.append(result is tensor)
            return result

        moved = self._map(move)
        return self if all(stayed) else moved

    def to_cupy(self) -> "Batch":
        """View the fields and the attributes as CuPy arrays, ready on CuPy's current stream. It does not synchronize.

        Returns:
            A batch that shares this one's memory, so a refill with `out=` changes it too.

        Raises:
            ValueError: The batch is not on a GPU.
            ModuleNotFoundError: CuPy is not installed.
        """
        return self._map(cupy_arrays.viewer(self.mask.device))

    def to_numpy(self, attributes: bool = False) -> dict[Any, Any]:
        """Give the fields as NumPy arrays, for NumPy and JAX learners. On a GPU it copies them, and synchronizes.

        Args:
            attributes: Add the batch's attributes, such as "ids" and "weights", under their names.

        Returns:
            A dict, nested as the fields are, tuples included. On a CPU its arrays are views, so a refill with `out=`
            changes them too. A dtype that NumPy lacks, such as bfloat16, is copied exactly to float32 or complex64.

        Raises:
            ValueError: With `attributes`, a field has the name of one.
        """
        names = self._names if attributes else ()
        if taken := [name for name in names if name in self._fields]:
            raise ValueError(
                f"field {taken[0]!r} has the name of an attribute, which would replace it: rename it first, as in "
                f"batch['own_{taken[0]}'] = batch.pop({taken[0]!r})"
            )
        arrays: dict[Any, Any] = _mapped(_as_numpy, {**self._fields, **{name: getattr(self, name) for name in names}})
        return arrays

    def _map(self, function: Callable[[Tensor], Any]) -> "Batch":
        attributes = {name: _mapped(function, getattr(self, name)) for name in self._names}
        mapped = assemble(_mapped(function, self._fields), attributes)
        mapped.__dict__["_owner"] = self._owner
        return mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self._fields, {name: getattr(self, name) for name in self._names})

    def __repr__(self) -> str:
        leaves: list[Any] = []
        nesting.outline(self._fields, leaves)
        parts = [
            nesting.describe(path, leaf.dtype, leaf.shape)
            if _is_array(leaf) and hasattr(leaf, "dtype") and hasattr(leaf, "shape")
            else f"{'.'.join(map(str, path))}: {leaf!r}"
            for path, leaf in leaves
        ]
        parts += [f"device='{self.mask.device}'"] if hasattr(self.mask, "device") else []
        return f"Batch({', '.join(parts)})"


def assemble(fields: Mapping[Any, Any], attributes: dict[str, Any]) -> Batch:
    """A batch of finished tensors. It cannot be refilled."""
    batch = Batch(fields, tuple(attributes))
    for name, tensor in attributes.items():  # torch 2.11 cannot trace the dict's `update`
        batch.__dict__[name] = tensor
    return batch


def _is_array(leaf: Any) -> bool:
    """Users may keep anything else in a batch, and it is passed on as it is."""
    return hasattr(leaf, "to") or cupy_arrays.is_array(leaf)


def _mapped(function: Callable[[Any], Any], node: Any) -> Any:
    if (items := nesting.children(node)) is None:
        return function(node) if _is_array(node) else node
    return nesting.like(node, {key: _mapped(function, item) for key, item in items.items()})


def _as_numpy(leaf: Any) -> Any:
    if not (isinstance(leaf, Tensor) or cupy_arrays.is_array(leaf)):
        return leaf
    array = as_array("a field", leaf)
    return on_host(from_tensor(array.cpu()) if isinstance(array, Tensor) else array)


def _edited(node: Any, path: Path, depth: int, value: Any) -> Any:
    """A copy of `node` with `value` at `path`. Containers are not changed in place, since copies share them."""
    items, key = nesting.children(node), path[depth]
    if items is None:
        raise KeyError(f"{nesting.label(path[:depth])} is one array, so nothing can be put below it")
    items = dict(items)
    if depth + 1 < len(path):
        value = _edited(items.get(key, {}), path, depth + 1, value)
    keeps_its_keys = key in items and value is not _DELETED
    if value is _DELETED:
        del items[key]
    else:
        items[key] = value
    return nesting.like(node, items) if keeps_its_keys else items


def _flatten(batch: Batch) -> tuple[list[Any], Any]:
    attributes = [getattr(batch, name) for name in batch._names]
    return [*batch._fields.values(), *attributes], (tuple(batch._fields), batch._names)


def _unflatten(children: Iterable[Any], context: Any) -> Batch:
    (keys, names), values = context, list(children)
    return assemble(dict(zip(keys, values, strict=False)), dict(zip(names, values[len(keys) :], strict=True)))


register_pytree(Batch, _flatten, _unflatten, names=lambda context: context)
