"""The machine code of the writes that narrow and quantize."""

import pytest
import torch

from gpureplay import Field, Frames
from tests.gpu.scenarios import compact, kernels_without_running, unasked, zeros
from tests.kernels.machine_code import assemble

pytestmark = [
    pytest.mark.needs("simulator", "triton"),
    pytest.mark.filterwarnings("ignore:.*(stack|stream):RuntimeWarning"),
]


def test_encoding_spills_nothing_and_loads_128_bit_words(target):
    fields = dict.fromkeys(["obs", "next_obs", "one"], Field(quantize=(0, 1))) | {"half": Field(store=torch.float16)}
    with kernels_without_running() as kernels:
        step = {"obs": zeros(4, 84, 84), "next_obs": zeros(4, 84, 84), "one": zeros(), "half": zeros(4096)}
        unasked(target.replay(1000, frames=Frames(4), fields=fields)).add(step)
        buffer, narrow_step = compact(target)
        buffer.add(narrow_step(32))
    code = [(each.name, assemble(each)) for each in kernels]
    assert [name for name, each in code if each.spills] == []
    assert all(each.count("LDG", ".128") >= 2 for name, each in code if name in ("compare", "scatter"))
