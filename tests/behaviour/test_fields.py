"""Field options, and None for a missing next state."""

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Keys
from tests.behaviour.helpers import assert_close, assert_same, everything, filled, on_host, transitions


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_dtype_converts_on_the_way_in(target):
    fields = {"obs": Field(dtype=torch.float32), "action": Field(dtype=torch.uint8)}
    obs = noise(2, 3).double() / 3
    buffer = filled(target.replay(4, fields=fields), {"obs": obs.numpy(), "action": [3, 255]})
    assert_same(everything(buffer), {"obs": obs.float(), "action": np.uint8([3, 255])})


def test_a_field_option_covers_all_the_leaves_below_its_path(target):
    fields = {("state", "body"): Field(dtype=torch.float16)}
    x = noise(2)
    buffer = filled(target.replay(4, fields=fields), {"state": {"body": (x, x), "goal": x}})
    assert_same(everything(buffer), {"state": {"body": (x.half(), x.half()), "goal": x}})


@pytest.mark.parametrize(
    ("dtype", "store"),
    [(torch.float32, torch.float16), (torch.float32, torch.bfloat16), (torch.float64, torch.float32)],
    ids=str,
)
def test_store_rounds_to_the_narrow_dtype_and_returns_the_wide_one(target, dtype, store):
    x = noise(3, 37).to(dtype) / 3
    x[0, :4] = torch.tensor([-0.0, torch.inf, -torch.inf, 1e-6])
    buffer = filled(target.replay(4, fields={"x": Field(store=store)}), {"x": x})
    assert_same(everything(buffer)["x"], x.to(store).to(dtype))


def test_integers_may_be_stored_narrow(target):
    buffer = filled(target.replay(4, fields={"x": Field(store=torch.int8)}), {"x": [-128, 5, 127]})
    with pytest.raises(ValueError, match="x"):
        buffer.add({"x": 128})
    assert_same(everything(buffer)["x"], np.int64([-128, 5, 127]))


def test_quantize_clamps_and_rounds_to_the_nearest_level(target):
    x = torch.cat([torch.linspace(-1.5, 3.5, 997), torch.tensor([-torch.inf, torch.inf, 1e30])])[None]
    buffer = filled(target.replay(2, fields={"x": Field(quantize=(-1, 3))}), {"x": x})
    decoded, spacing = on_host(everything(buffer)["x"]), 4 / 255
    assert_close(decoded, x.clamp(-1, 3), rtol=0, atol=spacing / 2 + 1e-5)
    assert_close(decoded.unique(), torch.linspace(-1, 3, 256), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_quantized_values_come_back_in_their_own_dtype(target, dtype):
    x = torch.tensor([[-128, -3, 0, 127]], dtype=dtype)
    buffer = filled(target.replay(2, fields={"x": Field(quantize=(-128, 127))}), {"x": x})
    assert_same(everything(buffer)["x"], x)


@pytest.mark.parametrize("option", [{"store": torch.float16}, {"quantize": (0, 255)}], ids=str)
def test_frames_may_be_compact(target, option):
    fields = dict.fromkeys(["obs", "next_obs"], Field(**option))
    buffer = target.replay(4, fields=fields, frames=Frames(2, stacked=False, padding="zero"))
    batch = everything(filled(buffer, transitions([1, 2, 7])))
    assert_close(batch["obs"], [[0, 1], [1, 2], [0, 7]], rtol=1e-6)
    assert_close(batch["next_obs"], [[1, 2], [2, 3], [7, 8]], rtol=1e-6)


def test_quantized_padding_and_dead_rows_are_zeros_not_the_lowest_level(target):
    buffer = target.sequences(4, 2, boundary="pad", fields={"x": Field(quantize=(1, 256))})
    buffer.add({"x": 7.0, "terminated": True})
    assert_close(buffer.get([0, 1])["x"], [[7, 0], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize(("option", "width"), [({"store": torch.float16}, 2), ({"quantize": (0, 1)}, 1)])
def test_compact_fields_take_less_memory(target, option, width):
    buffer = filled(target.replay(1000, fields={"x": Field(**option)}), {"x": noise(1, 500)})
    assert width * 500_000 <= buffer.nbytes < width * 600_000


def test_update_encodes_as_add_does(target):
    fields = {"q": Field(quantize=(0, 255)), "h": Field(store=torch.float16), "s": Field(batch_dim=1)}
    zeros = {"q": torch.zeros(2), "h": torch.zeros(2), "s": torch.zeros(3, 2, 4)}
    buffer = filled(target.replay(4, fields=fields), zeros)
    state = noise(3, 2, 4)
    buffer.update([1, 0], {"q": [300.0, 6.7], "h": [0.1, 0.2], "s": state})
    batch = buffer.get([1, 0])
    assert_close(batch["q"], [255, 7], rtol=1e-6)
    assert_same((batch["h"], batch["s"]), (torch.tensor([0.1, 0.2]).half().float(), state))


LSTM = {"state": Field(batch_dim=1)}


def test_batch_dim_puts_the_env_axis_and_the_batch_axis_second(target):
    h = noise(3, 2, 4, 5)  # steps, layers, envs, hidden
    buffer = target.replay(16, num_envs=4, fields=LSTM)
    buffer.add({"state": (h[0], -h[0])})
    buffer.extend({"state": (h[1:], -h[1:])})
    expected = h.transpose(0, 1).reshape(2, 12, 5)
    batch = everything(buffer)
    assert_same(batch["state"], (expected, -expected))
    assert batch["state"][0].is_contiguous()  # as cuDNN requires


def test_batch_dim_without_an_env_axis_holds_the_steps(target):
    h = noise(2, 4, 5)
    buffer = filled(target.replay(8, fields=LSTM), {"state": h[:, :3], "x": [0, 1, 2]})
    buffer.add({"state": h[:, 3], "x": 3})
    assert_same(everything(buffer), {"state": h, "x": [0, 1, 2, 3]})


def test_batch_dim_puts_windows_after_the_layers(target):
    h = noise(2, 4, 5)
    buffer = filled(target.sequences(8, 3, boundary="inside", fields=LSTM), {"state": h})
    windows = torch.stack([h[:, :3], h[:, 1:]], dim=1)
    assert_same(everything(buffer)["state"], windows)
    assert_same(everything(buffer, time_major=True)["state"], windows.transpose(1, 2))
    buffer.update([1], {"state": -windows[:, 1:]})
    assert_same(buffer.get([1])["state"], -windows[:, 1:])


@pytest.mark.parametrize("missing_first", [False, True])
def test_a_next_field_of_none_is_stored_as_zeros(target, missing_first):
    state = (np.float32([1, 2]), np.int16([3]))
    steps = [{"state": state, "next_state": state}, {"state": state, "next_state": None}]
    buffer = target.replay(4)
    for step in reversed(steps) if missing_first else steps:
        buffer.add(step)
    batch = buffer.get([1, 0] if missing_first else [0, 1])
    assert_same(batch["next_state"], (np.float32([[1, 2], [0, 0]]), np.int16([[3], [0]])))


def test_a_terminated_row_may_have_a_next_obs_of_none(target):
    buffer = target.replay(4)
    buffer.add(transitions(5, terminated=True) | {"next_obs": None})
    buffer.extend(transitions([6, 7]))
    assert_same(everything(buffer), transitions([5, 6, 7], [0, 7, 8], terminated=[True, False, False]))


def test_a_next_obs_of_none_is_a_whole_stack_of_zeros(target):
    buffer = target.replay(4, frames=Frames(2))
    buffer.add({"obs": [1, 2], "next_obs": [2, 3]})
    buffer.add({"obs": [2, 3], "next_obs": None})
    assert_same(everything(buffer), {"obs": [[1, 2], [2, 3]], "next_obs": [[2, 3], [0, 0]]})


@pytest.mark.parametrize("name", ["reward", "terminated", "truncated", "life"])
@pytest.mark.parametrize("option", [{"store": torch.float16}, {"quantize": (0, 1)}], ids=str)
def test_fields_with_a_role_cannot_be_made_compact(target, name, option):
    step = dict.fromkeys(["reward", "terminated", "truncated", "life"], 0.0)
    with pytest.raises(ValueError, match=name):
        target.replay(4, keys=Keys(discount="life"), fields={name: Field(**option)}).add(step)


def test_nested_fields_add_to_the_options_above_them(target):
    state = torch.arange(8.0).view(2, 2, 2) + 0.0001  # as many layers as envs, so a lost batch_dim would pass
    buffer = target.replay(8, num_envs=2, fields={"s": Field(batch_dim=1), ("s", 0): Field(store=torch.float16)})
    buffer.add({"s": (state, state)})
    narrow, exact = buffer.get([0])["s"]
    assert torch.equal(exact.cpu(), state[:, :1]) and torch.equal(narrow.cpu(), state[:, :1].half().float())


def test_a_given_dtype_takes_host_values_that_fit_exactly(target):
    buffer = target.replay(8, fields={"x": Field(dtype=torch.uint8)})
    buffer.add({"x": torch.tensor([0.0, 255.0])})
    for unfit in (0.5, 256.0, -1.0, float("nan")):
        with pytest.raises(TypeError, match="'x'"):
            buffer.add({"x": [1.0, unfit]})
    assert buffer.get(buffer.ids())["x"].tolist() == [[0, 255]]


def test_zero_padding_needs_zero_as_the_lowest_level(target):
    frames, step = Frames(3, stacked=False, padding="zero"), {"obs": 1.0, "next_obs": 1.0}
    buffer = target.replay(8, frames=frames, fields={"obs": Field(quantize=(0, 1))})
    buffer.add(step)
    assert buffer.get([0])["obs"].tolist() == [[0, 0, 1]]
    with pytest.raises(ValueError, match="padding='zero'"):
        target.replay(8, frames=frames, fields={"obs": Field(quantize=(-1, 1))}).add(step)


def test_a_one_byte_float_cannot_be_quantized(target):
    with pytest.raises(TypeError, match="16 bits"):
        target.replay(8, fields={"x": Field(quantize=(0, 1))}).add({"x": torch.zeros(3, dtype=torch.float8_e4m3fn)})
