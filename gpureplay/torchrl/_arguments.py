"""Checks TorchRL's arguments and objects. Whatever cannot be honoured is refused by name."""

import importlib
from collections.abc import Mapping
from typing import Any

from .._options import Keys

# With these values, or None, an argument of TorchRL's asks for nothing.
_DEFAULTS = {
    **dict.fromkeys(["sampler", "writer", "sample_unit", "checkpointer", "consume_after_n_samples", "collate_fn"]),
    **dict.fromkeys(["transform", "transform_factory", "dim_extend", "generator", "sampler_device"]),
    **dict.fromkeys(["pin_memory", "prefetch", "shared", "compilable", "delayed_init"], False),
    **{"reduction": "max", "sync": True, "service_backend": "direct", "transport": "auto"},
    **{"service_backend_options": {}, "transport_options": {}},
}
# These say when and where TorchRL does its work, and not what it gives.
_HINTS = ("prefetch", "compilable", "delayed_init", "sampler_device")
_HONOURED = ["sampler", "reduction", "transform", "transform_factory", "collate_fn", "pin_memory"]
_HONOURED += ["dim_extend", "generator"]
_CAPACITY_OPTIONS = {
    "capacity": (None, "the storage has the size"),
    "num_envs": (None, "give the storage ndim=2"),
    "n_step": (1, "pass transform=MultiStepTransform(n_steps, gamma)"),
    "gamma": (None, "pass transform=MultiStepTransform(n_steps, gamma)"),
    "priority": (None, "pass alpha and beta"),
    "frames": (None, "leave it out"),
    "keys": (Keys(), "give the sampler traj_key or end_key"),
    "replace": (True, "pass sampler=SamplerWithoutReplacement()"),
    "slice_len": (None, "pass sampler=SliceSampler(slice_len=...)"),
}
_INSTEAD = {
    name: advice
    for names, advice in {
        "storage sampler transform append_transform insert_transform": (
            "with a capacity it has none; pass storage=LazyTensorStorage(capacity) instead"
        ),
        "share shared sync _storage service_backend service_backend_options transport transport_options": (
            "it lives in one process; iterate over a multi-process collector, and call extend() yourself"
        ),
        "writer set_writer": "the oldest rows are always the ones replaced, and generations are not tracked",
        "set_storage set_sampler set_rng": "pass it to the constructor",
        "sample_unit consume_after_n_samples": "leave it out, or keep TorchRL's buffer",
        "set_ set_at_ update_": "assign a TensorDict of the entries to buffer[index]",
        "checkpointer dumps loads dump save load": "use torch.save(buffer.state_dict(), path) and load_state_dict()",
    }.items()
    for name in names.split()
}
_STORAGES = ("LazyTensorStorage", "LazyMemmapStorage", "TensorStorage")
_SAMPLERS = ("RandomSampler", "SamplerWithoutReplacement", "PrioritizedSampler")
_SLICE_SAMPLERS = ("SliceSampler", "PrioritizedSliceSampler")
_WRITERS = ("TensorDictRoundRobinWriter", "RoundRobinWriter")
_REDUCTIONS = ("max", "min", "mean", "median", "sum")


def unsupported(name: str, advice: str | None = None) -> str:
    advice = advice or _INSTEAD.get(name)
    return f"gpureplay.torchrl.ReplayBuffer does not support {name!r}" + (f": {advice}" if advice else "")


def _torchrl() -> Any:
    """It is imported late, since a buffer with a capacity needs only TensorDict."""
    return importlib.import_module("torchrl.data")


def _one_of(kinds: tuple[str, ...], name: str, given: Any) -> Any:
    """The object, or what its factory makes. A subclass could change anything, so it is refused."""
    made = given() if callable(given) else given
    if type(made) not in [getattr(_torchrl(), kind) for kind in kinds]:
        raise TypeError(unsupported(f"{name}={type(made).__name__}", f"pass one of {', '.join(kinds)}"))
    return made


def private_setting(sampler: Any, name: str) -> Any:
    """For the few settings that TorchRL does not show. They are never guessed."""
    if not hasattr(sampler, name):
        raise TypeError(
            f"this release of TorchRL keeps no {name!r} in its {type(sampler).__name__}, so the sampler's settings "
            "cannot be read: install a release that docs/torchrl.md lists, or pass a capacity in place of storage="
        )
    return getattr(sampler, name)


def asked_for(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of TorchRL's arguments that change what the buffer gives."""
    asked = {}
    for name, value in options.items():
        if name in _DEFAULTS and (name in _HINTS or value is None or value == _DEFAULTS[name]):
            continue
        if name == "writer" and not getattr(_one_of(_WRITERS, name, value), "tracks_generations", False):
            continue
        if name == "transport" and value == "direct":
            continue
        if name not in _HONOURED:
            raise TypeError(unsupported(name))
        asked[name] = value
    return asked


def require_capacity(capacity: Any, asked: Mapping[str, Any]) -> None:
    """For a call without a storage."""
    if capacity is None or hasattr(capacity, "max_size"):
        raise TypeError("gpureplay.torchrl.ReplayBuffer needs storage=LazyTensorStorage(...), by name, or a capacity")
    if asked:
        names = " and ".join(f"{name}=" for name in asked)
        raise TypeError(f"a buffer with a capacity takes no {names}: pass storage=LazyTensorStorage({capacity}) for it")


def refuse_capacity_options(options: Mapping[str, Any]) -> None:
    """For a call with a storage."""
    for name, (default, instead) in _CAPACITY_OPTIONS.items():
        if options[name] != default:
            raise TypeError(f"{name} does not go with storage=: {instead}, or pass a capacity in place of the storage")


def storage_of(given: Any) -> Any:
    storage = _one_of(_STORAGES, "storage", given)
    if len(storage) and (type(storage) is not _torchrl().TensorStorage or storage.ndim > 1):
        raise ValueError(
            f"the {type(storage).__name__} holds rows already, which would not be shared with this buffer: pass an "
            "empty LazyTensorStorage, and extend the buffer with them"
        )
    return storage


def sampler_of(given: Any, alpha: Any, beta: Any, eps: Any, reduction: Any) -> Any:
    """The last four are TensorDictPrioritizedReplayBuffer's arguments, or None."""
    if alpha is not None and given is None:
        settings = 0.4 if beta is None else beta, 1e-8 if eps is None else eps
        given = _torchrl().PrioritizedSampler(1, alpha, *settings, reduction=reduction or "max")  # Its tree is unused.
    else:
        for name, value in {"alpha": alpha, "beta": beta, "eps": eps, "reduction": reduction}.items():
            if value is not None:
                raise ValueError(f"{name} goes either in the sampler, or with alpha= and no sampler")
    sampler = _one_of(_SAMPLERS + _SLICE_SAMPLERS, "sampler", _torchrl().RandomSampler if given is None else given)
    if is_prioritized(sampler):
        if sampler.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {sampler.reduction!r}")
        if private_setting(sampler, "_max_priority_within_buffer"):
            advice = "leave it out, and new rows get the largest priority so far"
            raise ValueError(unsupported("max_priority_within_buffer", advice))
    if gives_slices(sampler):
        if getattr(sampler, "fragmented", False):
            raise ValueError(unsupported("fragmented", "write each env's steps in order, to a storage with ndim=2"))
        if not any(getattr(sampler, name, None) for name in ("traj_key", "end_key", "end_keys")):
            advice = "store them as an entry of the data, and name it with end_key or traj_key"
            raise ValueError(unsupported("ends= or trajectories=", advice))
    return sampler


def is_on_disk(storage: Any) -> bool:
    """Whether TorchRL would keep it in files, whose entries the first write fixes."""
    return isinstance(storage, _torchrl().LazyMemmapStorage) or getattr(storage, "shared_init", False)


def is_prioritized(sampler: Any) -> bool:
    return isinstance(sampler, _torchrl().PrioritizedSampler)


def gives_slices(sampler: Any) -> bool:
    return isinstance(sampler, _torchrl().SliceSampler)


def gives_epochs(sampler: Any) -> bool:
    return isinstance(sampler, _torchrl().SamplerWithoutReplacement)


def holding(transform: Any, transform_factory: Any = None) -> Any:
    """An empty buffer of TorchRL's own, which makes a `Compose` of the transform, and changes that one in place."""
    return _torchrl().ReplayBuffer(transform=transform, transform_factory=transform_factory)
