"""Dtypes are kept bit for bit, and later writes are cast only where that is safe."""

import copy

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, Field, Frames, SlotPool
from tests.behaviour.helpers import assert_same, everything, filled, transitions

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]


def awkward(dtype, rows, width):
    """Random bits. In a float, the first elements are -0.0 and a NaN with a payload."""
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (rows, width, dtype.itemsize), dtype=torch.uint8, generator=generator)
    if dtype == torch.bool:
        return raw[..., 0] > 127
    raw[0, 0], raw[0, 0, -1], raw[1, 0] = 0, 0x80, 0xFF
    return raw.flatten(1).view(dtype)


@pytest.mark.parametrize(
    "dtypes", [[torch.bool, *INTEGERS], UNSIGNED, FLOATS, COMPLEX], ids=["integers", "unsigned", "floats", "complex"]
)
def test_every_dtype_comes_back_bit_for_bit(target, dtypes):
    steps = {f"{dtype} x {width}": awkward(dtype, 3, width) for dtype in dtypes for width in (1, 19)}
    assert_same(everything(filled(target.replay(3), steps)), steps)


def test_frames_of_any_dtype_come_back_bit_for_bit(target):
    frames = {str(dtype): awkward(dtype, 5, 3) for dtype in [torch.bool, *FLOATS, torch.complex64]}
    stacks = {name: torch.stack([x[:-1], x[1:]], dim=1) for name, x in frames.items()}
    steps = {
        "obs": {name: x[:-1] for name, x in stacks.items()},
        "next_obs": {name: x[1:] for name, x in stacks.items()},
    }
    assert_same(everything(filled(target.replay(3, frames=Frames(2, spare=0)), steps)), steps)


def test_rows_of_any_width_come_back_whole(target):
    widths = [1, 2, 3, 15, 16, 17, 48, 4095, 4097, 20_000]
    steps = {f"w{width}": awkward(torch.uint8, 3, width) for width in widths}
    assert_same(everything(filled(target.replay(3), steps)), steps)


def test_a_field_may_have_no_elements(target):
    steps = {"x": np.arange(2), "none": np.zeros((2, 0, 3), np.float32)}
    assert_same(everything(filled(target.replay(3), steps)), steps)


def test_python_values_start_fields_as_float32_int64_and_bool(target):
    buffer = target.replay(2)
    buffer.add({"f": 0.1, "i": 2**40 + 1, "b": True, "mixed": [1, 0.5], "double": np.float64(0.1)})
    expected = {
        "f": np.float32([0.1]),
        "i": np.int64([2**40 + 1]),
        "b": np.array([True]),
        "mixed": np.float32([[1, 0.5]]),
        "double": np.float64([0.1]),
    }
    assert_same(everything(buffer), expected)


@pytest.mark.parametrize("first", [0, False, np.float64(0), torch.tensor(0, dtype=torch.int8)], ids=repr)
def test_the_reward_is_float32_however_it_first_comes(target, first):
    buffer = target.replay(2)
    buffer.add({"reward": first})
    buffer.add({"reward": 0.25})
    assert_same(everything(buffer)["reward"], np.float32([0, 0.25]))


def test_later_writes_are_cast_to_the_first_dtype(target):
    buffer = target.replay(4)
    buffer.add({"f": np.float32(1), "i": np.uint8(1)})
    buffer.add({"f": np.float64(0.1), "i": np.int64(255)})
    buffer.add({"f": 3, "i": True})
    buffer.add({"f": target.tensor(0.5, torch.bfloat16), "i": torch.tensor(7)})
    assert_same(everything(buffer), {"f": np.float32([1, 0.1, 3, 0.5]), "i": np.uint8([1, 255, 1, 7])})


def test_casts_that_lose_information_are_refused(target):
    step = {"small": np.uint8([1]), "whole": np.int64([1]), "truth": np.bool_([1]), "real": np.float32([1])}
    buffer = filled(target.replay(4), step)
    refused = {
        "small": [256, -1, [256], np.int64([-1]), np.int8([-1]), torch.tensor([300]), np.float32([1])],
        "whole": [0.5, [1.0], 2**63, np.uint64([2**63]), target.tensor([1.0])],
        "truth": [2, np.uint8([1]), [0.5]],
        "real": [1j, np.complex64([1])],
    }
    for name, values in refused.items():
        for value in values:
            with pytest.raises((ValueError, TypeError), match=name):
                buffer.extend(step | {name: value})
    assert_same(everything(buffer), step)


NARROWINGS = {
    "by the first write": (Field(), np.int16, torch.int64, 2**15),
    "unsigned": (Field(), np.uint8, torch.int8, -1),
    "by store": (Field(store=torch.int16), np.int64, torch.int64, -(2**40)),
    "of floats": (Field(dtype=torch.int16), np.int16, torch.float32, 0.5),
    "to bool": (Field(dtype=torch.bool), np.bool_, torch.int64, 2),
}
WRITES = {
    "add": lambda buffer, values: buffer.add({"action": values[0], "other": 0}),
    "extend": lambda buffer, values: buffer.extend({"action": values, "other": 0}),
    "update": lambda buffer, values: buffer.update([0], {"action": values}),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("narrowing", NARROWINGS)
def test_a_wider_tensor_is_taken_and_a_value_that_does_not_fit_is_reported(target, narrowing, write):
    field, first, given, misfit = NARROWINGS[narrowing]
    buffer = filled(target.replay(1, fields={"action": field}), {"other": [0], "action": np.zeros(1, first)})
    WRITES[write](buffer, target.tensor([1], given))
    assert everything(buffer)["action"].tolist() == [1]
    buffer.check()
    if not target.defers_faults:
        with pytest.raises((TypeError, ValueError), match="action"):
            WRITES[write](buffer, target.tensor([misfit], given))
        return
    WRITES[write](buffer, target.tensor([misfit], given))
    with pytest.warns(RuntimeWarning, match=r"cannot hold.*\([^;]*action[^;]*\)"):
        saved = copy.deepcopy(buffer)
    for faulty in (buffer, saved):
        with pytest.raises(BufferFault, match="cannot hold"):
            faulty.check()


def test_a_first_write_and_a_pool_refuse_a_tensor_with_a_value_that_does_not_fit(target):
    buffer = target.replay(4, fields={"action": Field(dtype=torch.int16)})
    pool = SlotPool(1, 2, {"action": np.int16(0)}, **target.place)
    slots = pool.acquire(1)
    for write in (buffer.extend, lambda step: pool.write(slots, step)):
        with pytest.raises(ValueError, match=r"action.*got 32768"):
            write({"action": target.tensor([2**15])})
        write({"action": target.tensor([-(2**15)])})
    assert everything(buffer)["action"].tolist() == pool.gather([slots])["action"][0].tolist() == [-(2**15)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32], ids=str)
def test_any_nonzero_flag_is_true_and_comes_back_in_the_first_dtype(target, dtype):
    buffer = target.replay(8)
    buffer.add(transitions(0) | {"terminated": torch.tensor(0, dtype=dtype)})
    buffer.extend(transitions([1, 2, 3]) | {"terminated": target.tensor([0.25, -0.0, -3])})
    buffer.extend(transitions([4, 5]) | {"terminated": np.int64([256, 0])})
    batch = everything(buffer, gamma=0.5)
    assert batch["terminated"].dtype == dtype
    assert batch["terminated"].bool().tolist() == [False, True, False, True, True, False]
    assert batch.discounts.tolist() == [0.5, 0, 0.5, 0, 0, 0.5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64], ids=str)
def test_a_flag_of_minus_zero_is_false(target, dtype):
    steps = transitions([0, 1]) | {"terminated": torch.tensor([-0.0, 256]).to(dtype)}
    assert everything(filled(target.replay(2), steps), gamma=0.5).discounts.tolist() == [0.5, 0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_python_integers_are_stored_up_to_the_limits_of_the_field(target, dtype):
    buffer, limits = target.replay(8), torch.iinfo(dtype)
    buffer.add({"x": np.ones(2), "action": torch.zeros((), dtype=dtype)})
    for action in (limits.min, limits.max):
        buffer.add({"x": np.ones(2), "action": action})
    for action in (limits.min - 1, limits.max + 1):
        with pytest.raises(ValueError, match="action"):
            buffer.add({"x": np.zeros(2), "action": action})
    batch = buffer.get(buffer.ids())
    assert batch["action"].tolist() == [0, limits.min, limits.max]
    assert batch["x"].all()
