"""A host value that its field cannot hold gets one warning that names the field."""

import numpy as np
import pytest
import torch

from gpureplay import Field, Image, Keys, SlotPool
from tests.behaviour.helpers import (
    PROPORTIONAL,
    assert_close,
    everything,
    filled,
    not_interpreted,
    numbered,
    warns_once,
)

pytestmark = not_interpreted

NAN = float("nan")
HOLDERS = {
    "number": float,
    "numpy number": np.float32,
    "list": lambda value: [value],
    "float16": lambda value: np.float16([value]),
    "float32": lambda value: np.float32([value]),
    "negated float64": lambda value: -np.float64([value]),
    "tensor": lambda value: torch.tensor([value]),
    "bfloat16": lambda value: torch.tensor([value], dtype=torch.bfloat16),
}


@pytest.mark.parametrize("first", ["nan", "zero", "bool"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_nan_flag(target, holder, first):
    held, buffer = HOLDERS[holder], target.replay(8, num_envs=1, keys=Keys(truncated="cut"))
    if first != "nan":
        buffer.add({"cut": False if first == "bool" else held(0)})
        buffer.add({"cut": held(1)})
    with warns_once("'cut' holds NaN.*write 0"):
        for _ in range(2):
            buffer.add({"cut": held(NAN)})
    assert everything(buffer)["cut"][-2:].ne(0).all()


@pytest.mark.parametrize("rows", [3, 5000])
def test_the_placeholder_row_of_an_episode_and_both_remedies(target, rows):
    terminated = np.zeros(rows, np.float32)
    terminated[0] = NAN

    def windows(terminated, **options):
        buffer = target.sequences(rows, 2, boundary="inside")
        buffer.extend({"x": np.arange(rows), "terminated": terminated}, **options)
        return buffer.get([0])["x"].tolist()

    with warns_once("'terminated' holds NaN"):
        assert windows(terminated) == [[0, 0]]
    assert windows(np.nan_to_num(terminated)) == [[0, 1]]
    assert windows(terminated, mask=~np.isnan(terminated)) == [[1, 2]]


def test_nan_is_ordinary_data_elsewhere(target):
    buffer = filled(target.replay(2), {"obs": [NAN], "reward": [NAN], "terminated": [2.5]})
    buffer.add({"obs": NAN, "reward": np.float64(NAN), "terminated": np.float32(np.inf)})
    assert everything(buffer)["obs"].isnan().all()
    pool = SlotPool(1, 1, {"terminated": 0.0}, target.device, target.backend)  # where it ends nothing
    slots = pool.acquire(1)
    pool.write(slots, {"terminated": np.float32([NAN])})
    assert pool.gather([slots])["terminated"].isnan().all()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (Field(store=torch.float16), 1e6),
        (Field(store=torch.float16), np.float32([-1e6])),
        (Field(store=torch.float16), torch.tensor([1e6])),
        (Field(store=torch.float16), torch.tensor([1e6], dtype=torch.bfloat16)),
        (Field(dtype=torch.float16), [10**6]),
        (Field(store=torch.bfloat16), np.float64([1e300])),
        (Field(), 1e300),
        (Field(), np.float64(-1e300)),
        (Field(), [1e300]),
        (Field(), np.float64([1e300])),
        (Field(), torch.tensor([1e300], dtype=torch.float64)),
    ],
    ids=str,
)
@pytest.mark.parametrize("call", ["add", "update"])
def test_a_value_beyond_the_range_of_its_dtype(target, field, value, call):
    buffer = target.replay(4, num_envs=1, fields={"x": field})
    for fitting in (6e4, np.float64([np.inf]), [NAN], 1e-30):
        buffer.add({"x": fitting})
    with warns_once(r"'x' is stored as torch.b?float\d+.*cannot hold"):
        for _ in range(2):
            buffer.add({"x": value}) if call == "add" else buffer.update([3], {"x": value})
    assert everything(buffer)["x"][-1].isinf()


def test_an_overflow_in_a_pool_and_in_one_byte(target):
    pool = SlotPool(1, 2, {"x": np.float16(0)}, target.device, target.backend)
    slots = pool.acquire(1)
    with warns_once("'x'.*float16"):
        pool.write(slots, {"x": [1e6]})
        pool.write(slots, {"x": [1e6]})
    with warns_once("ends at 448"):
        target.replay(1, fields={"x": Field(store=torch.float8_e4m3fn)}).add({"x": 500.0})


def test_rows_that_are_masked_out_may_hold_anything(target):
    buffer = target.replay(8, num_envs=2, fields={"x": Field(store=torch.float16), "y": Field(quantize=(0, 1))})
    step = {
        "x": np.float32([[1, 2], [1e9, 1e9]]),
        "y": np.float32([[0, 1], [255, 255]]),
        "z": np.ma.masked_array([1, 2], [False, True]),
        "terminated": [0, NAN],
    }
    for mask in ([True, False], torch.tensor([[True], [False]]), False):
        buffer.add(step, mask=mask)
    assert everything(buffer)["x"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("held", [np.uint8, np.int64, np.float32, lambda x: torch.tensor(x, dtype=torch.uint8)])
def test_pixels_are_clamped_and_not_scaled_by_quantize_and_an_image_scales_them(target, held):
    pixels = held([[0, 7], [128, 255]])
    buffer = target.replay(2, fields={"x": Field(dtype=torch.float32, quantize=(0, 1))})
    with warns_once("'x'.*clamped.*Image"):
        buffer.add({"x": pixels})
        buffer.add({"x": pixels})
    assert buffer.get([0])["x"].tolist() == [[[0, 1], [1, 1]]]

    buffer = filled(target.replay(2), {"x": np.uint8(pixels)[None]})
    scaled = buffer.get([0], images={"x": Image(dtype=torch.float32, scale=1 / 255)})
    assert_close(scaled["x"], np.uint8(pixels)[None] / 255)


def test_outliers_and_bytes_in_range_are_quantized_in_silence(target):
    fields = {"x": Field(quantize=(-1, 1)), "y": Field(dtype=torch.float32, quantize=(0, 255))}
    buffer = target.replay(2, fields=fields)
    buffer.add({"x": [0.5, -0.5, 1.5, 40, -40], "y": np.uint8([0, 255])})
    assert everything(buffer)["y"].tolist() == [[0, 255]]


MASKED = np.ma.masked_array([1, 0], [False, True])


@pytest.mark.parametrize("value", [MASKED[None], [MASKED], [np.array([1, 0]), MASKED]], ids=["array", "list", "mixed"])
def test_a_masked_array_loses_its_mask(target, value):
    buffer = filled(target.replay(8), {"x": np.ma.masked_array([[1, 0]], False)})  # nothing is masked
    with warns_once(r"'x' is a masked array.*filled"):
        buffer.extend({"x": value})
        buffer.extend({"x": value})
    buffer.add({"x": MASKED.filled(-1)})
    assert everything(buffer)["x"][-2:].tolist() == [[1, 0], [1, -1]]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("priorities", lambda buffer: [buffer.update_priorities([0, 1], MASKED) for _ in range(2)]),
        ("priorities", lambda buffer: [buffer.extend(numbered(2), priorities=MASKED) for _ in range(2)]),
        ("mask", lambda buffer: [buffer.extend(numbered(2), mask=MASKED > 0) for _ in range(2)]),
        ("ids", lambda buffer: buffer.get(MASKED)),
    ],
)
def test_a_masked_array_as_an_argument(target, name, call):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(2))
    with warns_once(f"{name} is a masked array"):
        call(buffer)
