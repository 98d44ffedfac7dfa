"""What a read returns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.contract import Output

from ._inputs import cupy_arrays
from ._schema import nesting

TRANSITION = ("ids", "weights", "mask", "steps")
DISCOUNTED = (*TRANSITION, "discounts")
WINDOW = ("ids", "weights", "mask", "lengths", "first")


class _Attribute:
    """An attribute that a batch fetches from its output on first use, and then holds itself."""

    def __init__(self, source: str) -> None:
        self._source = source  # the output's name for it

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type) -> Tensor:
        name = self._name
        if batch is None or name not in batch._names or batch._output is None:
            hint = ": pass gamma= to the call that reads it" if name == "discounts" else ""
            raise AttributeError(f"this batch has no attribute {name!r}{hint}")
        tensor = batch.__dict__[name] = batch._output.attribute(self._source)
        return tensor


class Batch(Mapping[Any, Any]):
    """A mapping of the stored fields as tensors, nested as they were written. Buffers make batches.

    Attributes:
        ids: int64 [B], each row's id, or the id of each window's first row.
        weights: float32 [B] importance weights: 1 without priorities, 0 for a row that is not real.
        mask: bool [B], or [B, L] for windows, true for real rows.
        steps: int64 [B], how many steps each transition covers.
        discounts: float32, shaped to multiply like the reward: the factor on the value of next_obs.
        lengths: int64 [B], the real steps of each window or trajectory.
        first: bool, shaped like `mask`: the steps of a window that begin an episode.
    """

    ids = _Attribute("ids")
    weights = _Attribute("weights")
    mask = _Attribute("mask")
    steps = _Attribute("steps")
    discounts = _Attribute("discounts")
    lengths = _Attribute("steps")
    first = _Attribute("first")

    _fields: Mapping[Any, Any]
    _names: tuple[str, ...]  # the attributes that this batch has
    _output: Output | None  # holds their values, until each is first read
    _owner: object

    def __init__(
        self, fields: Mapping[Any, Any], names: tuple[str, ...], output: Output | None = None, owner: object = None
    ) -> None:
        state = self.__dict__  # past __setattr__, which is slow
        state["_fields"], state["_names"], state["_output"], state["_owner"] = fields, names, output, owner

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names and self._output is not None:
            self.__dict__.setdefault("_replaced", {}).setdefault(name, getattr(self, name))
        self.__dict__[name] = value

    def _refilled(self, names: tuple[str, ...], nested_fields: Mapping[Any, Any] | None) -> None:
        """Show the output's tensors again, wherever the user has put others in their place."""
        state = self.__dict__
        if nested_fields is not None:
            state["_fields"] = nested_fields
        if "_replaced" in state:
            state.update(state.pop("_replaced"))
        if names is not self._names:
            state["_names"] = names
            state.pop("discounts", None)

    def __getitem__(self, name: Any) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch on `device`, attributes included; itself if it is there already."""
        device = torch.device(device)
        moved = self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return self if moved.mask is self.mask else moved

    def to_cupy(self) -> "Batch":
        """The batch as CuPy arrays that share its memory, attributes included, ready on CuPy's current stream.

        Refilling this batch with `out=` changes them too.
        """
        return self._map(cupy_arrays.viewer(self.mask.device))

    def _map(self, function: Callable[[Tensor], Any]) -> "Batch":
        leaves: list[Any] = []
        nest = nesting.outline(self._fields, leaves)
        fields = nesting.fill(nest, [function(tensor) for _, tensor in leaves])
        return assemble(fields, {name: function(getattr(self, name)) for name in self._names})

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self._fields, {name: getattr(self, name) for name in self._names})

    def __repr__(self) -> str:
        leaves: list[Any] = []
        nesting.outline(self._fields, leaves)
        fields = ", ".join(nesting.describe(path, tensor.dtype, tensor.shape) for path, tensor in leaves)
        return f"Batch({fields}, device='{self.mask.device}')"


def assemble(fields: Mapping[Any, Any], attributes: dict[str, Tensor]) -> Batch:
    """A batch of finished tensors. It cannot be refilled."""
    batch = Batch(fields, tuple(attributes))
    batch.__dict__.update(attributes)
    return batch
