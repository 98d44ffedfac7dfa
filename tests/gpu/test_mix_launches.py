"""What a sample of a `Mix` asks of the GPU."""

from functools import partial

import pytest
import torch

from gpureplay import Mix
from tests.behaviour.helpers import assert_same
from tests.gpu.helpers import Loop, launches, replayed, rows


@pytest.mark.parametrize("kind", ["plain", "prioritized", "windows"])
def test_a_mix_of_two_takes_at_most_four_launches_and_no_torch_kernel(target, kind):
    """A row of obs has 15 bytes, so the second buffer's rows are not aligned."""
    mix = Mix([Loop(target, kind).buffer for _ in range(2)], [5, 6])
    out = mix.sample(11)
    for call in (partial(mix.sample, 11), partial(mix.sample, 11, out=out)):
        names = launches(call)
        assert 2 <= len(names) <= 4
        assert not {"torch", "copy"} & set(names)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batches = mix.sample(11), mix.sample(11, out=out)
    names = replayed(graph.replay)
    assert 4 <= len(names) <= 8
    assert not {"torch", "copy"} & set(names)
    mix.shares = [0, 1]
    mix.sample(11, out=out)
    graph.replay()
    for batch in batches:
        assert batch.source.tolist() == [0] * 5 + [1] * 6
        assert torch.equal(batch["action"].view(11, -1)[:, 0], batch.ids)
        assert_same(dict(batch), rows(batch["action"].cpu()))
