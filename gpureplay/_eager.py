"""Keeps buffer calls out of torch.compile's graphs.

A call changes state that the compiler cannot see, so it runs between graphs, exactly as it does eagerly.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._batch import Batch

Result = TypeVar("Result")

tracing = torch.compiler.is_dynamo_compiling


# torch.compiler.disable, but without importing the compiler, which takes seconds, until it is in use.
@torch._disable_dynamo
def outside_graph(method: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    result = method(*arguments, **options)
    if isinstance(result, Batch):
        for name in result._names:  # so that the compiler sees plain attributes
            getattr(result, name)
    return result
