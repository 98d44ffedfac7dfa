"""Says what to write in place of TorchRL's options and attributes that have no counterpart."""

import inspect
from collections.abc import Mapping
from typing import Any

_INSTEAD = {
    name: advice
    for names, advice in {
        "storage set_storage": "pass capacity and device",
        "sampler set_sampler": (
            "pass alpha and beta for priorities, replace=False for epochs, or slice_len for slices; "
            "gpureplay.SequenceBuffer has other kinds of window"
        ),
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


def _drawing_as(sampler: Any, batch_size: Any) -> dict[str, Any] | None:
    """The options that stand for one of TorchRL's samplers, or None if there are none."""
    kind = "RandomSampler" if sampler is None else type(sampler).__name__
    options: dict[str, Any] = {}
    if kind == "SamplerWithoutReplacement":
        return {"replace": False} if sampler.shuffle and not sampler.drop_last else None
    if kind not in ("RandomSampler", "PrioritizedSampler", "SliceSampler", "PrioritizedSliceSampler"):
        return None
    if "Prioritized" in kind:
        options |= {name: getattr(sampler, name) for name in ("alpha", "beta", "eps") if hasattr(sampler, name)}
    if "Slice" in kind:
        options["slice_len"] = sampler.slice_len or (batch_size and batch_size // sampler.num_slices)
        is_plain = (
            sampler.strict_length and not any(sampler.span) and getattr(sampler, "output_layout", "flat") == "flat"
        )
        if not (is_plain and options["slice_len"]) or getattr(sampler, "fragmented", False):
            return None
    return options


def for_torchrls_arguments(buffer_type: type, arguments: Mapping[str, Any]) -> str:
    """For a constructor's call that has TorchRL's `arguments` or no capacity: the line to write, if there is one."""
    capacity, unknown = arguments["capacity"], arguments["unsupported"]
    if hasattr(capacity, "max_size"):
        capacity, unknown = None, {"storage": capacity, **unknown}
    sentences = [unsupported(name) for name in unknown] or ["gpureplay.torchrl.ReplayBuffer needs a capacity"]
    storage, sampler = unknown.get("storage"), unknown.get("sampler")
    drawing = _drawing_as(sampler, arguments["batch_size"])
    if drawing is None:
        sentences.append(f"Nothing here draws as this {type(sampler).__name__} does")
    elif capacity is None or unknown.keys() & {"storage", "sampler"}:
        options = {
            name: arguments[name]
            for name, parameter in inspect.signature(buffer_type).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and arguments[name] is not parameter.default
        }
        options |= drawing
        if (device := options.get("device", getattr(storage, "device", None))) not in (None, "auto"):
            options["device"] = device if isinstance(device, int) else str(device)
        parts = [str(getattr(storage, "max_size", capacity or "capacity"))]
        parts += [f"{name}={value!r}" for name, value in options.items()]
        sentences.append(f"Write: gpureplay.torchrl.ReplayBuffer({', '.join(parts)})")
    return ". ".join(sentences)
