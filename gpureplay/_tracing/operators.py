"""The torch.library operators. When a graph runs, each makes the very call that was traced, with all its checks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch import Batch
from .._store.identity import digest, store_with
from .arguments import Filler, Template, as_operand, filler
from .results import Result

_OPERANDS = "Tensor(a!) token, str call, Tensor[] tensors, SymInt[] integers, SymInt[] axes"
# A replay of Inductor's own CUDA graph would skip the token, and so use the buffer that it was recorded with.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

_library: Any = torch.library.Library("gpureplay", "FRAGMENT")  # type: ignore[no-untyped-call, unused-ignore]
_defined: set[str] = set()


class Call(NamedTuple):
    method: Callable[..., Any]
    arguments: Filler
    results: Sequence[Result]
    device: torch.device
    kind: str | None  # of the buffer, for a read


_calls: dict[str, Call] = {}


def declare(
    method: Callable[..., Any],
    template: Template,
    results: Sequence[Result],
    device: torch.device,
    kind: str | None = None,
) -> tuple[str, str]:
    """The name of the call's operator, and its `call` operand.

    Compiled graphs are cached on disk under their operands, so that one is a digest of all that shapes the graph.
    """
    call = digest(method.__qualname__, template, results, device, kind)
    _calls[call] = Call(method, filler(template), results, device, kind)
    # The compiler takes no list of results from an operator that writes, so each number of them has its own.
    name = f"{method.__name__}_{len(results)}"
    if name not in _defined:
        _library.define(f"{name}({_OPERANDS}) -> ({', '.join(['Tensor'] * len(results))})", tags=_TAGS)
        _library.impl(name, _run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"gpureplay::{name}", _pretend, lib=_library)
        _defined.add(name)
    return name, call


def _run(token: Tensor, call: str, tensors: list[Tensor], integers: list[int], axes: list[int]) -> Any:
    method, arguments, results, _, kind = _calls[call]
    store = store_with(token)
    if kind is not None and store.kind.name != kind:  # compiled code would read the batch out of bounds
        raise RuntimeError("this graph was compiled for other fields than the buffer now has: call it again")
    result = method(store.owner.buffer(), **arguments(tensors, integers))
    if not isinstance(result, Batch):
        return result
    output, names = result._output, result._names
    assert output is not None
    # Results must not share memory, so the graph itself splits `valid`.
    attributes = [output.attribute(name) if name == "valid" else getattr(result, name) for name in names]
    return (*map(as_operand, output.tensors[: len(results) - len(names)]), *attributes)


def _pretend(token: Tensor, call: str, tensors: list[Tensor], integers: list[int], axes: list[int]) -> Any:
    _, _, results, device, _ = _calls[call]
    made = tuple(as_operand(result.empty(axes, device)) for result in results)
    return made if len(made) > 1 else made[0] if made else None
