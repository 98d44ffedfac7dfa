"""Plants each fault that the simulator is there to catch, beside the same program without it."""

import contextlib
import ctypes
import re

import numpy as np
import pytest
import torch

from gpureplay_kernels.gpu import driver
from gpureplay_kernels.streams import StreamOrder
from tests import simulator
from tests.gpu.helpers import Loop, keep_busy, new_stream

pytestmark = [pytest.mark.needs("simulator"), pytest.mark.tour]

# In the body, %base is the kernel's one argument, and %own the address of this thread's 4 bytes from there on.
KERNEL = """
.version 8.0
.target sm_80
.address_size 64
.entry planted(.param .u64 base) {
    .reg .b64 %base, %own, %other;
    .reg .b32 %thread, %block, %value;
    .reg .pred %chosen;
    griddepcontrol.wait;
    ld.param.u64 %base, [base];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %own, %thread, 4, %base;
    BODY
    ret;
}
"""
STORE = "st.global.u32 [%own], %thread;"
THREADS = 64


def run(body, address, blocks=1, device=0):
    device = torch.device("cuda", device)
    function = driver.load(KERNEL.replace("BODY", body).encode(), "planted", device)
    driver.Kernel(function, device, THREADS, 0, "q", b"", [0]).launch(blocks, [address])


def words(count=THREADS, device=0):
    return torch.zeros(count, dtype=torch.int32, device=device)


@contextlib.contextmanager
def caught(pattern):
    """The block raises the fault, and it is recorded too, in case a caller swallows the error."""
    with pytest.raises(RuntimeError, match=pattern):
        yield
    assert len(simulator.take_faults()) == 1


def test_there_are_two_devices_whose_tensors_do_not_mix():
    assert sorted(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) == [(8, 0), (9, 0)]
    first, second = words(), words(device=1)
    for other in (second, torch.zeros(THREADS)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    run(STORE, second.data_ptr(), device=1)
    assert (first + second.to(0) + torch.tensor(1)).tolist() == [*range(1, THREADS + 1)]
    with caught("another device's memory"):
        run(STORE, second.data_ptr())


def test_host_memory_can_be_reached_only_if_it_is_pinned():
    pinned, pageable = torch.zeros(THREADS, dtype=torch.int32).pin_memory(), np.zeros(THREADS, np.int32)
    run(STORE, pinned.data_ptr())
    torch.cuda.synchronize()
    assert pinned.tolist() == [*range(THREADS)]
    with caught("access to host memory"):
        run(STORE, pageable.ctypes.data)


def test_an_access_to_a_freed_tensor_or_past_the_end_of_one():
    freed, short = words().data_ptr(), words(THREADS - 1, device=1)
    with caught("freed memory"):
        run(STORE, freed)
    with caught("past the end of a tensor"):
        run(STORE, short.data_ptr(), device=1)


def test_a_replay_that_writes_to_memory_which_another_tensor_has_taken():
    graph, x = torch.cuda.CUDAGraph(), words()
    with torch.cuda.graph(graph):
        run(STORE, address := x.data_ptr())
    graph.replay()
    del x
    others = [words()]
    while others[-1].data_ptr() != address:
        others.append(words())
    with caught("another tensor has taken"):
        graph.replay()


def test_a_fault_in_queued_work_comes_at_the_next_wait():
    keep_busy()
    run(STORE, words().data_ptr())
    with caught("freed memory"):
        torch.cuda.synchronize()


def test_a_misaligned_access():
    x = words(THREADS + 1)
    with caught("misaligned"):
        run(STORE, x.data_ptr() + 2)


def test_a_missing_barrier():
    swap = STORE + "BARRIER xor.b32 %value, %thread, 32; mad.wide.u32 %other, %value, 4, %base;"
    swap += "ld.global.u32 %value, [%other]; st.global.u32 [%own + 256], %value;"
    x = words(2 * THREADS)
    run(swap.replace("BARRIER", "bar.sync 0;"), x.data_ptr())
    assert x[THREADS:].tolist() == [thread ^ 32 for thread in range(THREADS)]
    with caught("missing barrier"):
        run(swap.replace("BARRIER", ""), x.zero_().data_ptr())


def test_a_barrier_that_is_taken_out_of_one_of_our_kernels(target):
    loop = Loop(target, "prioritized")
    ids, priorities = loop.buffer.ids().repeat(4), torch.arange(4.0 * len(loop.buffer), device="cuda")
    with simulator.launches() as seen:
        loop.buffer.update_priorities(ids, priorities)
    planted = re.sub(r"\bbar(rier)?\.sync\s+0;", "", seen[-1].ptx)
    # A thread that reads an address too early may also follow it, before the thread that writes it has run.
    with simulator.replaced(seen[-1], planted), caught("set_priorities: (missing barrier|misaligned|access to)"):
        loop.buffer.update_priorities(ids, priorities + 1)


def test_a_race_between_blocks():
    x = words()
    run(STORE, x.data_ptr(), blocks=2)  # Both store the same values.
    with caught("race between blocks"):
        run("add.u32 %value, %block, 99; st.global.u32 [%own], %value;", x.data_ptr(), blocks=2)


# Every thread reads word 1, and the last block to arrive at word 0 changes it.
ARRIVAL = """
    ld.global.u32 %value, [%base + 4];
    bar.sync 0;
    setp.eq.u32 %chosen, %thread, 0;
    mov.u32 %value, 0;
    @%chosen atom.acq_rel.gpu.add.u32 %value, [%base], 1;
    bar.sync 0; // arrived
    setp.eq.u32 %chosen, %value, 3;
    @%chosen st.global.u32 [%base + 4], %value;
"""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("acq_rel", "relaxed"),
        ("gpu", "cta"),
        ("bar.sync 0;\n", ""),
        ("// arrived", "ld.global.u32 %block, [%base + 4]; bar.sync 0;"),
    ],
)
def test_a_commit_that_the_arrivals_of_the_blocks_do_not_order(right, wrong):
    x = words()
    run(ARRIVAL, x.data_ptr(), blocks=4)
    assert x[:2].tolist() == [4, 3]
    with caught("race between blocks"):
        run(ARRIVAL.replace(right, wrong), x.zero_().data_ptr(), blocks=4)


@pytest.mark.parametrize(("leaving", "who"), [(5, "a warp's lanes"), (32, "a block's warps")])
def test_a_barrier_that_some_threads_skip(leaving, who):
    with caught(f"{who} diverge"):
        run(f"setp.lt.u32 %chosen, %thread, {leaving}; @%chosen ret; bar.sync 0;", 0)


@pytest.mark.parametrize(
    "text", ["tanh.approx.f32 %value, %value;", "add.cc.u32 %value, %value, 1;", "mov.u32 %value, %clock;"]
)
def test_an_unknown_instruction_modifier_or_operand_is_an_error_even_if_it_never_runs(text):
    with pytest.raises(RuntimeError, match="does not know this instruction"):
        run("ret;" + text, 0)


@pytest.mark.parametrize("first", ["write", "read"])
def test_a_use_on_another_stream_without_a_wait(first):
    x, default = words(), torch.cuda.current_stream()
    torch.cuda.synchronize()
    calls = [lambda: run(STORE, x.data_ptr()), x.clone][:: 1 if first == "write" else -1]
    calls[0]()
    with new_stream():
        torch.cuda.current_stream().wait_stream(default)
        calls[1]()
    torch.cuda.synchronize()
    calls[0]()
    with new_stream(), caught("no wait orders it after"):
        calls[1]()


def test_a_buffer_that_no_longer_orders_its_streams(target, monkeypatch):
    loop = Loop(target, "plain")
    monkeypatch.setattr(StreamOrder, "follow", lambda order: None)
    with new_stream(), caught("read_rows: no wait orders it after"):
        loop.buffer.sample(2)


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, lambda x: torch.cuda.synchronize()])
def test_a_wait_in_a_capture(wait):
    """Torch's own capture would leave its allocator in disorder after the error, so this one is the runtime's."""
    x, graph = words(1), ctypes.c_void_p()
    runtime = driver.library()
    with new_stream():
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert runtime.cudaStreamBeginCapture(stream, 0) == 0
        try:
            with pytest.raises(RuntimeError, match="capturing"):
                wait(x)
        finally:
            assert runtime.cudaStreamEndCapture(stream, ctypes.byref(graph)) == 901  # The capture is invalid.
            runtime.cudaGetLastError()


def test_a_busy_gpu_runs_nothing_until_the_host_waits():
    pinned = torch.zeros(THREADS, dtype=torch.int32).pin_memory()
    keep_busy()
    run(STORE, pinned.data_ptr())
    assert not pinned.any()
    torch.cuda.current_stream().synchronize()
    assert pinned.any()
