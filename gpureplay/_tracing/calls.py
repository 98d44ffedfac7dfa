"""Turns a buffer's call into an operator's. The compiler traces all of this, but for the functions marked constant."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gpureplay_kernels.compat.dynamo import recomputes_freely
from gpureplay_kernels.contract.offsets import split_valid

from .._batch import Batch, assemble, attribute_names
from .._errors import EmptyBufferError
from .._schema import nesting
from .._schema.leaf import NUMBERS
from .._schema.selection import as_choice
from .._store import Store, store_of
from .._store.identity import kind_named, kind_of, store_with
from . import operators, results
from .arguments import Template, constant, filler, from_operand, split

_SHAPING_OPTIONS = ("fields", "images", "offsets", "pad", "time_major")  # these decide what a batch looks like

# The compiler runs such a function once, as it traces, and keeps the result.
_constant: Callable[[Any], Any] = torch.compiler.assume_constant_result


class _Nests:
    """What a read's batch looks like, by `call`. The compiler takes no constant container, and copies a dict early."""


_nests = _Nests()


def in_graph(method: Callable[..., Any], buffer: Any, /, **arguments: Any) -> Any:
    for option in ("out", "hindsight"):
        if arguments.get(option) is not None:
            _refuse_option(option)
    _refuse_recomputation()
    store = store_of(buffer)
    tensors: list[Tensor] = []
    integers: list[int] = []
    parts = [split(value, tensors, integers, name in _SHAPING_OPTIONS) for name, value in arguments.items()]
    template, name = ("dict", tuple(arguments), tuple(parts)), method.__name__

    if name in ("sample", "get"):
        axes = _axes_of_ids(arguments["ids"]) if name == "get" else _axes_of_draw(arguments["batch_size"])
        names = attribute_names(store.settings, arguments.get("gamma") is not None, _has_keys(arguments["offsets"]))
        kind = None if store.kind is None else store.kind.name
        operator, call = _declare_read(method, template, kind, names)
        made = getattr(torch.ops.gpureplay, operator)(store.token, call, tensors, integers, axes)
        return _batch(call, made, names)

    if name in ("add", "extend") and _lacks_kind(store.token):
        lead = tuple([guard_scalar(size) for size in _axes_of_write(store, arguments)])
        operands = tuple([(tuple([guard_scalar(size) for size in x.shape]), x.dtype) for x in tensors])
        _foresee_fields(store.token, parts[0], operands, len(integers), lead)

    axes, returns = [], ""
    if name == "priorities":
        axes, returns = _axes_of_ids(arguments["ids"]), "priorities"
    elif arguments.get("return_ids"):
        axes, returns = _axes_of_write(store, arguments), "ids"
    operator, call = _declare(method, template, returns, store.device)
    return getattr(torch.ops.gpureplay, operator)(store.token, call, tensors, integers, axes)


def _has_keys(offsets: Any) -> bool:
    return isinstance(offsets, Mapping) and len(offsets) > 0


def _batch(call: str, operands: list[Tensor], names: tuple[str, ...]) -> Batch:
    nest, dtypes, valid, time_major = getattr(_nests, call)
    made = [from_operand(operand, dtype) for operand, dtype in zip(operands, dtypes, strict=True)]
    attributes: dict[str, Any] = dict(zip(names, made[-len(names) :], strict=True))
    if "valid" in names:
        attributes["valid"] = split_valid(attributes["valid"], valid, time_major)
    return assemble(nesting.fill(nest, made), attributes)


def _axes_of_draw(batch_size: Any) -> list[int]:
    return [int(size) for size in (batch_size if isinstance(batch_size, (tuple, list)) else [batch_size])]


def _axes_of_ids(ids: Any) -> list[int]:
    """As `shaped_ids` has them: one id stands for [1]."""
    return _shape(ids) or [1]


def _axes_of_write(store: Store, arguments: dict[str, Any]) -> list[int]:
    """[T], for `extend`, and then the env axis if there is one."""
    env, count = arguments["env"], store.settings.num_envs
    envs = (
        ([] if count is None else [count]) if env is None else [env.stop - env.start] if isinstance(env, range) else []
    )
    if "steps" not in arguments:
        return envs
    leaves: list[Any] = []
    nesting.outline(arguments["steps"], leaves)
    for path, value in [*leaves, (None, arguments["mask"]), (None, arguments["priorities"])]:
        if value is not None and not isinstance(value, NUMBERS) and (shape := _shape(value)):
            return [shape[0 if envs or path is None else store.settings.field(path).batch_dim], *envs]
    return [0, *envs]  # the call itself refuses such steps


def _shape(value: Any) -> list[int]:
    if isinstance(value, (list, tuple, range)):
        return [len(value), *(_shape(value[0]) if len(value) else [])]
    return [] if isinstance(value, (int, float, complex)) else list(value.shape)


@_constant
def _refuse_option(option: str) -> None:
    raise ValueError(
        f"{option}= cannot be part of a graph: make this call outside the function, or drop fullgraph=True"
    )


@_constant
def _refuse_recomputation() -> None:
    if recomputes_freely():
        raise ValueError(
            "with an activation_memory_budget below 1 the backward pass could call the buffer again: "
            "make the call outside the function, or drop fullgraph=True"
        )


@_constant
def _lacks_kind(token: Tensor) -> bool:
    """The graph must not be guarded on this, or it would be compiled again after its first run."""
    return store_with(token).kind is None


@_constant
def _foresee_fields(
    token: Tensor, step: Template, operands: tuple[Any, ...], integer_count: int, lead: tuple[int, ...]
) -> None:
    """Sets the kind that the first write will give the buffer, for the reads that follow it in the graph."""
    store = store_with(token)
    tensors = [torch.zeros((), dtype=dtype, device="cpu").expand(shape) for shape, dtype in operands]
    with contextlib.suppress(TypeError, ValueError):  # which the write itself raises, when the graph runs
        schema = store.settings.first_schema(filler(step)(tensors, [0] * integer_count), lead, store.device)
        store.kind = kind_of(schema, store.settings.layout(schema.leaves))


@_constant
def _declare(method: Callable[..., Any], template: Template, returns: str, device: torch.device) -> tuple[str, str]:
    made = {"": [], "ids": [results.IDS], "priorities": [results.FLOATS]}[returns]
    return operators.declare(method, template, made, device)


@_constant
def _declare_read(
    method: Callable[..., Any], template: Template, kind_name: str | None, names: tuple[str, ...]
) -> tuple[str, str]:
    if kind_name is None:
        raise EmptyBufferError(
            "with fullgraph=True a read needs the buffer's fields, and no row has been added yet: "
            "add one first, in the compiled function or before its first call"
        )
    kind, given = kind_named(kind_name), dict(zip(template[1], template[2], strict=True))
    *chosen, time_major = (constant(name, given[name]) if name in given else None for name in _SHAPING_OPTIONS)
    nest, valid, made = results.of_read(kind, as_choice(*chosen), bool(time_major), names)
    operator, call = operators.declare(method, template, made, kind.schema.device, kind.name)
    setattr(_nests, call, (nest, [result.dtype for result in made], valid, bool(time_major)))
    return operator, call
