"""Triton's undocumented names. Without any of them, kernels are launched as `kernel[grid](...)`, which is slower."""

from typing import Any, NamedTuple

try:
    from triton.knobs import runtime
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.language.target_info import cuda_capability_geq

    CAN_WAIT = not runtime.interpret  # for the kernel ahead, as one that is started early must
except (AttributeError, ImportError):
    CAN_WAIT, cuda_capability_geq, gdc_launch_dependents, gdc_wait = False, None, None, None

__all__ = ["CAN_WAIT", "Cubin", "compile_ahead", "cubin_of", "cuda_capability_geq", "gdc_launch_dependents", "gdc_wait"]


class Cubin(NamedTuple):
    name: str
    image: bytes
    ptx: str
    warps: int
    shared_bytes: int
    scratch_bytes: int


def compile_ahead(kernel: Any, *arguments: Any, **options: Any) -> Any:
    """The kernel compiled for the current GPU, or None if only a launch can compile it."""
    warmup = getattr(kernel, "warmup", None)
    return warmup(*arguments, grid=(1,), **options) if warmup else None


def cubin_of(compiled: Any) -> Cubin | None:
    """What the CUDA driver needs to launch a compiled kernel, or None if only Triton can launch it."""
    try:
        needs = compiled.metadata
        scratch = needs.global_scratch_size + needs.profile_scratch_size
        cubin = Cubin(compiled.name, compiled.kernel, compiled.asm["ptx"], needs.num_warps, needs.shared, scratch)
    except (AttributeError, KeyError):  # ROCm's kernels have no PTX
        return None
    return cubin if CAN_WAIT else None
