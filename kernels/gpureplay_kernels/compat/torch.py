"""Keeps buffer calls out of torch.compile's graphs, since they change state that the compiler cannot see."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])


def between_graphs(function: Function) -> Function:
    """Marks `function` itself as `torch.compiler.disable` marks its wrapper.

    That decorator would import the compiler, which takes seconds, and add a microsecond to every call.
    """
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function
