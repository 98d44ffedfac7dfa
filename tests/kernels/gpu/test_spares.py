"""A fresh batch takes over only those attributes that nobody can still be using."""

from types import SimpleNamespace

import pytest
import torch

from bench.stubs import scenarios
from gpureplay import Batch, ReplayBuffer
from gpureplay_kernels.contract import Read
from gpureplay_kernels.gpu import spares
from gpureplay_kernels.gpu.read import GpuRead
from gpureplay_kernels.layout import DRAW

NAMES = ("ids", "steps", "weights", "mask", "discounts")


@pytest.fixture
def prepare(monkeypatch):
    """Reads that only allocate, for which a ring on the CPU will do."""
    monkeypatch.setattr(spares.Spares, "any_traced", False)
    buffer = ReplayBuffer(8, device="cpu")
    buffer.add({name: torch.zeros_like(value, device="cpu") for name, value in scenarios.transition((), (3,)).items()})
    ring = SimpleNamespace(
        layout=buffer._ring.layout, device=buffer.device, program_entries=32, table=SimpleNamespace(scratch=None)
    )
    return lambda rows=4: GpuRead(ring, Read(DRAW, (rows,)))


def inherited(read, use=lambda output: None):
    """The names of what an output takes from the one before, which is dropped after `use`."""
    output = read.allocate()
    before = output.tensors  # so that no address is free
    use(output)
    del output
    same = [old.data_ptr() == new.data_ptr() for old, new in zip(before, read.allocate().tensors, strict=True)]
    assert not any(same[: -len(NAMES)])
    return [name for name, taken in zip(NAMES, same[-len(NAMES) :], strict=True) if taken]


def test_attributes_that_were_read_are_not_passed_on(prepare):
    assert inherited(prepare()) == [*NAMES]
    assert inherited(prepare(), lambda output: output.attribute("ids")) == [*NAMES[1:]]


def test_live_outputs_share_nothing(prepare):
    read, live = prepare(), []
    for index in range(40):
        live.append(read.allocate())
        addresses = [address for output in live for address in output.addresses]
        assert len(set(addresses)) == len(addresses)
        if index % 3:
            del live[-1 - index % 2]


def test_large_batches_and_inference_mode_pass_nothing_on(prepare):
    assert inherited(prepare(spares.MOST_ROWS + 1)) == []
    read = prepare()
    with torch.inference_mode():
        read.allocate()
    assert not any(tensor.is_inference() for tensor in read.allocate().tensors)


def test_other_streams_neither_give_nor_take(prepare, monkeypatch):
    streams, read = [], prepare()
    monkeypatch.setattr(spares, "stream_getter", lambda: lambda gpu: streams.pop(0))
    for first, second, expected in [(7, 0, []), (0, 7, []), (7, 7, []), (0, 0, [*NAMES])]:
        streams[:], read._spares = [first, second], spares.Spares(0, 4)
        assert inherited(read) == expected


@pytest.mark.skipif(torch.__version__ < "2.7", reason="an older compiler cannot trace a batch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the compiler's own
def test_nothing_is_passed_on_once_compiled_code_has_taken_an_attribute(prepare):
    weight, read = torch.ones(4, requires_grad=True), prepare()
    weigh = torch.compile(lambda batch: batch.weights * weight, fullgraph=True, backend="aot_eager")
    assert inherited(read, lambda output: weigh(Batch({}, NAMES, output))) == []
