"""A step compiled whole draws afresh at each run, under torch's own CUDA graphs too."""

import pytest
import torch

from gpureplay_kernels.compat.torch import TAKES_OPERATORS
from tests.gpu.helpers import Loop

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TAKES_OPERATORS, reason="operators need torch 2.11"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch"),  # the compiler's own
]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_two_buffers_share_a_compiled_step(target, mode):
    """A CUDA graph that held the operators would serve both from the buffer that it was recorded with."""
    torch.compiler.reset()
    step = torch.compile(Loop.turn, fullgraph=True, mode=mode)
    loops, twins = ([Loop(target, "frames", seed=seed) for seed in range(2)] for _ in range(2))
    for _ in range(20):  # the rings wrap
        for loop, twin in zip(loops, twins, strict=True):
            loop.advance()
            twin.advance()
            batch, expected = step(loop), twin.turn()
            loop.assert_right(batch)
            assert batch.ids.equal(expected.ids) and batch.weights.equal(expected.weights)
