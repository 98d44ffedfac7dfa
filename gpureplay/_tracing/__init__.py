"""What a buffer's call becomes while torch.compile traces it.

Under `fullgraph=True` it is an operator. Otherwise it runs between graphs, where a `try` around it catches its errors
and its batch can be refilled, neither of which holds for an operator.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from gpureplay_kernels.compat.torch import TAKES_OPERATORS, between_graphs

from .._batch import Batch

Result = TypeVar("Result")


class Route(Protocol):
    def __call__(self, method: Callable[..., Result], buffer: Any, /, **arguments: Any) -> Result: ...


def route() -> Route:
    """The function that makes a traced call, from the method, the buffer and the arguments by name.

    Callers name their own class's method, since a subclass's override has already run. A method that is not marked
    spells out `torch.compiler.is_dynamo_compiling()`: a function that never names torch is not traced.
    """
    if TAKES_OPERATORS:
        # Both import the compiler, which takes seconds. It runs an import for real as it traces.
        from gpureplay_kernels.compat.dynamo import forbids_graph_breaks

        if forbids_graph_breaks():
            from .calls import in_graph

            return in_graph
    return read_in_full


@between_graphs
def read_in_full(call: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """Makes a call between graphs. The compiler cannot trace the making of a batch's attribute on first use."""
    result = call(*arguments, **options)
    if isinstance(result, Batch):
        for name in result._names:
            getattr(result, name)
    return result
