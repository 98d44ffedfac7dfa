"""Says what to write in place of TorchRL's options and attributes that have no counterpart."""

import inspect
from collections.abc import Mapping
from typing import Any

_INSTEAD = {
    name: advice
    for names, advice in {
        "storage set_storage": "pass capacity and device",
        "sampler set_sampler": "pass alpha and beta for priorities, or use gpureplay.SequenceBuffer for slices",
        "_storage share": "it lives in one process; iterate over a multi-process collector, and call extend() yourself",
        "writer set_writer": "the oldest rows are always the ones replaced",
        "transform append_transform insert_transform collate_fn": (
            "apply it before extend(), or after sample() unless it changes rewards that n_step sums; "
            "for MultiStepTransform, pass n_step and gamma"
        ),
        "prefetch pin_memory": "keep the buffer on the learner's device",
        "dim_extend": "pass num_envs, and extend with [num_envs, time]",
        "generator set_rng": "pass seed",
        "reduction": "priorities are reduced by their maximum; reduce yours first",
        "dumps loads save load": "use torch.save(buffer.state_dict(), path) and load_state_dict()",
    }.items()
    for name in names.split()
}


def unsupported(name: str) -> str:
    advice = f": {_INSTEAD[name]}" if name in _INSTEAD else ""
    return f"gpureplay.torchrl.ReplayBuffer does not support {name!r}{advice}"


def for_torchrls_arguments(buffer_type: type, arguments: Mapping[str, Any]) -> str:
    """For a constructor's call that has TorchRL's `arguments` or no capacity: the line to write, if there is one."""
    capacity, unknown = arguments["capacity"], arguments["unsupported"]
    if hasattr(capacity, "max_size"):
        capacity, unknown = None, {"storage": capacity, **unknown}
    sentences = [unsupported(name) for name in unknown] or ["gpureplay.torchrl.ReplayBuffer needs a capacity"]
    storage, sampler = unknown.get("storage"), unknown.get("sampler")
    kind = type(sampler).__name__
    if sampler is not None and kind not in ("RandomSampler", "PrioritizedSampler"):
        sentences.append(f"Nothing here draws as a {kind} does: rows are drawn one by one, with replacement")
    elif capacity is None or unknown.keys() & {"storage", "sampler"}:
        options = {
            name: arguments[name]
            for name, parameter in inspect.signature(buffer_type).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and arguments[name] is not parameter.default
        }
        if kind == "PrioritizedSampler":
            options |= {name: getattr(sampler, name) for name in ("alpha", "beta", "eps") if hasattr(sampler, name)}
        if (device := options.get("device", getattr(storage, "device", None))) not in (None, "auto"):
            options["device"] = device if isinstance(device, int) else str(device)
        parts = [str(getattr(storage, "max_size", capacity or "capacity"))]
        parts += [f"{name}={value!r}" for name, value in options.items()]
        sentences.append(f"Write: gpureplay.torchrl.ReplayBuffer({', '.join(parts)})")
    return ". ".join(sentences)
