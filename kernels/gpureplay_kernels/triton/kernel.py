"""Declares a kernel that `Launcher` can run."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(*, fixed: tuple[str, ...] = ()) -> Callable[[Any], Any]:
    """`triton.jit`, for a kernel that is compiled for no number's value, and no single tensor's alignment.

    Tensors that are `fixed` for as long as a launcher lives are the exception. The result's `parameters` holds
    each one's annotation by its name, in order.
    """

    def declare(function: Any) -> Any:
        parameters = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
        moving = [name for name, kind in parameters.items() if kind is tl.tensor or kind is tl.int64]
        declared = triton.jit(function, do_not_specialize=[name for name in moving if name not in fixed])
        declared.parameters = parameters
        return declared

    return declare
