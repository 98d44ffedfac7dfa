"""torch's private names, each behind the public call that is slower."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

Function = TypeVar("Function", bound=Callable[..., Any])

TAKES_OPERATORS = bool(torch.__version__ >= "2.11")  # whether a buffer's calls can be part of a compiled graph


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


def tensor_maker(shape: tuple[int, ...], dtype: torch.dtype, device_type: str) -> partial[Tensor]:
    """The function that makes an empty tensor on the "cpu", or on the current GPU for "cuda".

    torch.compile's programs allocate this way. It skips the dispatcher, which is half of torch.empty's time.
    """
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    empty = _private(
        f"_C._dynamo.guards._empty_strided_{device_type}",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device_type),
    )
    return partial(empty, shape, tuple(strides), dtype)


def tensors_maker(forms: Iterable[tuple[tuple[int, ...], torch.dtype]]) -> Callable[[], Iterable[Tensor]]:
    """The same for a tensor of each shape and dtype on the current GPU, with no Python between them."""
    makers = [tensor_maker(shape, dtype, "cuda") for shape, dtype in forms]
    return partial(map, makers[0].func, *zip(*(maker.args for maker in makers), strict=True))


def keep_with_graph(owner: object, device: torch.device) -> None:
    """Keeps `owner` alive for as long as the CUDA graph that the device's current stream is capturing.

    A graph holds only addresses, so its replays would write to memory that torch has given to other tensors.
    """
    kind: Any = torch.cuda.CUDAGraph
    if hasattr(kind, "retain_object"):
        with torch.cuda.device(device):
            kind.get_currently_capturing_graph().retain_object(owner)
        return
    # An older torch does not say which graph is being captured, but only a finished one has a pool.
    for graph in gc.get_referrers(kind, *kind.__subclasses__()):
        if issubclass(type(graph), kind):
            try:
                graph.pool()
            except RuntimeError:
                vars(graph).setdefault("_gpureplay_owners", {})[id(owner)] = owner


def keep_gpu_busy() -> None:
    """Queues about a tenth of a second of work on the current stream, if torch has a way."""
    _private("cuda._sleep", lambda cycles: None)(2 * 10**8)


def between_graphs(function: Function) -> Function:
    """Keeps a call out of torch.compile's graphs, since it changes state that the compiler cannot see.

    It marks `function` itself as `torch.compiler.disable` marks its wrapper. That decorator imports the compiler,
    which takes seconds, and adds a microsecond to every call.
    """
    if not _skip_frames(function):
        return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call, unused-ignore]
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def traced_only_inline(function: Function) -> Function:
    """As `between_graphs`, but the trace of a caller does look inside, where the call may become an operator."""
    return function if TAKES_OPERATORS and _skip_frames(function) else between_graphs(function)


def _skip_frames(function: Callable[..., Any]) -> bool:
    """Has the compiler leave it alone when it is really called, and all that it calls. False if torch cannot."""
    try:
        frames = attrgetter("_C._dynamo.eval_frame")(torch)
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return False
    return True


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have a shape and no memory."""
    return _private("Tensor._is_zerotensor", _gains_memory_as_a_clone)(tensor)


def _gains_memory_as_a_clone(tensor: Tensor) -> bool:
    try:
        at_null = tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
        return at_null and tensor.untyped_storage().nbytes() > 0 and tensor.clone().data_ptr() != 0
    except RuntimeError:  # a wrapper, as under vmap
        return False


def _increment_each_version(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():  # which has no version
            increment_version(tensor)


# Tells autograd that a kernel has written to tensors. Before 2.5, torch takes one at a time.
increment_versions = increment_version if torch.__version__ >= "2.5" else _increment_each_version
