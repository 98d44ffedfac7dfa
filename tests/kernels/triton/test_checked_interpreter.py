"""Plants each fault that the checked interpreter is there to catch. Needs `--target interpreter`."""

import pytest
import torch
import triton
import triton.language as tl

from gpureplay_kernels.triton.turns import is_last_to_arrive


@pytest.fixture(scope="module", autouse=True)
def interpreted_only(target):
    if target.name != "interpreter":
        pytest.skip("needs --target interpreter")


def zeros(count=8):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def _fill(values, limit):
    index = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(values + index, index, mask=index < limit)


def test_a_store_past_the_end():
    _fill[(2,)](zeros()[:7], 7)
    with pytest.raises(Exception, match="out of bounds"):
        _fill[(2,)](zeros()[:7], 8)


@triton.jit
def _read_far(values, out, row, WIDE: tl.constexpr):
    tl.store(out, tl.load(values + (row.to(tl.int64) if WIDE else row) * 1024))


def test_an_offset_that_overflows_int32():
    untouched = torch.empty(2**31 + 1, dtype=torch.uint8)
    _read_far[(1,)](untouched, zeros(), 2**21, 1)
    with pytest.raises(Exception, match="out of bounds"):
        _read_far[(1,)](untouched, zeros(), 2**21, 0)


@triton.jit
def _read_askew(values, out):
    tl.store(out, tl.load((values + 1).to(tl.pointer_type(tl.int64))))


def test_a_misaligned_load():
    with pytest.raises(Exception, match="misaligned"):
        _read_askew[(1,)](zeros(), zeros())


@triton.jit
def _sign(values, scale):
    tl.store(values, tl.program_id(0) * scale)


def test_two_programs_that_store_different_values_to_one_address():
    _sign[(2,)](zeros(), 0)
    with pytest.raises(Exception, match="race between programs"):
        _sign[(2,)](zeros(), 1)


@triton.jit
def _collide(values):
    tl.store(values + tl.arange(0, 4) // 2, tl.arange(0, 4))


def test_two_lanes_that_store_different_values_to_one_address():
    with pytest.raises(Exception, match="race within a program"):
        _collide[(1,)](zeros())


@triton.jit
def _bump(counter, seen):
    tl.store(seen + tl.program_id(0), tl.load(counter))
    tl.debug_barrier()
    if tl.program_id(0) == 0:
        tl.atomic_add(counter, 1)


def test_a_counter_that_one_program_bumps_while_others_read_it():
    _bump[(1,)](zeros(), zeros())
    with pytest.raises(Exception, match="race between programs"):
        _bump[(3,)](zeros(), zeros())


@triton.jit
def _bump_last(counter, arrivals, seen, READS_LATE: tl.constexpr):
    value = tl.load(counter)
    is_last = is_last_to_arrive(arrivals)
    tl.store(seen + tl.program_id(0), tl.load(counter) if READS_LATE else value)
    tl.debug_barrier()
    if is_last:
        tl.store(counter, value + 1)


def test_only_what_programs_read_before_they_arrive_may_be_changed_by_the_last():
    counter, arrivals = zeros(1), zeros(1)
    _bump_last[(3,)](counter, arrivals, zeros(), 0)
    assert (counter.item(), arrivals.item()) == (1, 0)
    with pytest.raises(Exception, match="race between programs"):
        _bump_last[(3,)](counter, arrivals, zeros(), 1)


@triton.jit
def _reverse(values, out, BARRIER: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(values + index, index)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + index, tl.load(values + 7 - index))


def test_a_load_after_a_store_with_no_barrier():
    _reverse[(1,)](zeros(), zeros(), 1)
    with pytest.raises(Exception, match="for want of a barrier"):
        _reverse[(1,)](zeros(), zeros(), 0)


@triton.jit
def _trust_masked_lanes(values, out):
    index = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(values + index, mask=index < 4)))


def test_masked_lanes_without_other_are_garbage():
    out = zeros(1)
    _trust_masked_lanes[(1,)](zeros(), out)
    assert out.item() != 0


@triton.jit
def _queue_up(counter, places):
    tl.store(places + tl.program_id(0), tl.atomic_add(counter, 1))


def test_programs_run_in_a_shuffled_order():
    places = zeros(16)
    _queue_up[(16,)](zeros(), places)
    assert places.tolist() != sorted(places.tolist()) == list(range(16))
