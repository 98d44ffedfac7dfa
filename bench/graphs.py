"""CUDA graph capture that can be rehearsed on a CPU."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def capture(function: Callable[[], T], device: torch.device | str) -> Callable[[], T]:
    """Records a warm `function` without running it, and returns a call that replays it.

    Every replay refills and returns the same result. On a CPU a replay calls `function` again.
    """
    if torch.device(device).type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay(inputs: object = function) -> T:  # The graph reads tensors that `function` keeps alive.
        graph.replay()
        return result

    return replay
