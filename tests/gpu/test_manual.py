"""The manual's programs that capture a CUDA graph."""

import pytest
import torch

from tests.manual import BLOCKS

pytestmark = [pytest.mark.slow, pytest.mark.needs("triton")]  # They take the default backend.


def steps_of(optimizer):
    return {int(state["step"]) for state in optimizer.state.values()}


def test_the_first_program_of_the_gpu_page_replays_its_update():
    exec(BLOCKS["gpu"]["Training on a GPU"], names := {})
    assert len(names["buffer"]) == 21 and steps_of(names["optimizer"]) == {3 + 20}


def test_the_tutorials_captured_agent_updates_the_priorities_of_later_transitions():
    pytest.importorskip("gymnasium")
    names, threads = {}, torch.get_num_threads()
    program = "\n".join(code for heading, code in BLOCKS["tutorial"].items() if heading != "Pixels")
    exec(program.replace("steps=10_000", "steps=8").replace("step >= 100", "step >= 2"), names)
    torch.set_num_threads(threads)
    buffer = names["buffer"]
    assert buffer.device.type == "cuda" and len(buffer) == 8 * 8
    assert len(buffer.priorities(buffer.ids(newest=2)).unique()) > 8
