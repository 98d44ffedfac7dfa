"""torch's private names, each behind the public call that is slower."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _private(path: str, fallback: Function) -> Function:
    try:
        return cast(Function, attrgetter(path)(torch))
    except AttributeError:
        return fallback


def stream_getter() -> Callable[[int], int]:
    """The function from a GPU's index to the handle of its current stream. A Stream costs as much as a launch."""
    return _private("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


def gpu_getter() -> Callable[[], int]:
    """The function that gives the current GPU's index, once CUDA has started."""
    return _private("_C._cuda_getDevice", torch.cuda.current_device)


def gpu_allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """The function from a shape, strides and a dtype to an empty tensor on the current GPU.

    torch.compile's programs allocate with it. It skips the dispatcher, which is most of torch.empty's time.
    """
    return _private(
        "_C._dynamo.guards._empty_strided_cuda",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
    )


def between_graphs(function: Function) -> Function:
    """Keeps a call out of torch.compile's graphs, since it changes state that the compiler cannot see.

    It marks `function` itself as `torch.compiler.disable` marks its wrapper. That decorator imports the compiler,
    which takes seconds, and adds a microsecond to every call.
    """
    try:
        frames = attrgetter("_C._dynamo.eval_frame")(torch)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(Function, torch.compiler.disable(function))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
