"""Each form of a step that has a short way into the buffer stores what its plain form does."""

import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch

from gpureplay import Field, Prioritized

State = namedtuple("State", "h c")


def everything(buffer):
    return buffer.get(buffer.ids())


@pytest.mark.parametrize("given", [np.float32, np.float64])
@pytest.mark.parametrize("own", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1.0, 1.0), (0.1, 0.7)])
def test_quantized_values_take_the_nearest_level(target, given, own, low, high):
    halves = low + np.arange(-9, 520) / 2 * (high - low) / 255  # every level and every tie, and some beyond
    values = np.stack([halves, np.nextafter(halves, 999), np.nextafter(halves.astype(np.float32), -999)]).astype(given)
    buffer = target.replay(6, num_envs=3, fields={"x": Field(quantize=(low, high))})
    buffer.add({"x": values.astype(own)})
    buffer.add({"x": values})
    levels = np.rint((values.astype(own).astype(np.float64) - low) * (255 / (high - low))).clip(0, 255)
    stored = everything(buffer)["x"].cpu().double().numpy().reshape(2, 3, -1)
    assert np.array_equal(np.rint((stored - low) * 255 / (high - low)), [levels, levels])


def test_a_later_step_is_checked_as_the_first_is(target):
    buffer = target.replay(9, fields={"q": Field(quantize=(0, 1))})
    good = {"q": np.ones(2, np.float32), "x": np.ones(2, np.float32)}
    buffer.add(good)
    with pytest.raises(ValueError, match="NaN"):
        buffer.add(good | {"q": np.array([0, np.nan])})
    with pytest.raises(ValueError, match="clamped"):
        buffer.add(good | {"q": np.array([-9.0, 200])})
    with pytest.raises(ValueError, match="cannot hold -1e"):
        buffer.add(good | {"x": np.array([0.1, -1e300])})
    buffer.add(good | {"x": np.array([np.inf, 1e-300])})
    rows = everything(buffer)
    assert rows["q"].tolist() == [[1, 1], [1, 1]]
    assert rows["x"].tolist() == [[1, 1], [np.inf, 0]]


@pytest.mark.parametrize("method", ["add", "extend"])
def test_unpickled_and_boolean_arrays(target, method):
    step = {"x": np.arange(4, dtype=np.float32).reshape(2, 2), "n": np.array([5, 6]), "terminated": np.zeros(2)}
    buffer = target.replay(9, num_envs=2 if method == "add" else None)
    for form in (step, pickle.loads(pickle.dumps(step)), {name: leaf == 0 for name, leaf in step.items()}):
        getattr(buffer, method)(form)
    rows = everything(buffer)
    assert rows["x"].flatten().tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 1, 0, 0, 0]
    assert (rows["n"].tolist(), rows["terminated"].tolist()) == ([5, 6, 5, 6, 0, 0], [0, 0, 0, 0, 1, 1])


def test_nested_fields_go_by_name_in_any_container(target):
    buffer = target.replay(9)
    buffer.add({"a": {"x": 0, "y": {"z": 1}}, "none": {}, "s": State(2, 3), "t": (4,)})
    buffer.add({"t": (4,), "s": State(2, 3), "none": {}, "a": OrderedDict(y={"z": 1}, x=0)})
    buffer.add({"a": {"x": 0, "y": {"z": 1}}, "none": {}, "s": namedtuple("Other", "c h")(3, 2), "t": (4,)})
    with pytest.raises(ValueError, match="unknown"):
        buffer.add({"a": {"x": 0, "y": {"w": 1}}, "none": {}, "s": State(2, 3), "t": (4,)})
    with pytest.raises(TypeError, match=r"'a', 'x'.*got (a )?dict"):
        buffer.add({"a": {"x": {"y": 0}, "y": {"z": 1}}, "none": {}, "s": State(2, 3), "t": (4,)})
    rows = everything(buffer)
    leaves = rows["a"]["x"], rows["a"]["y"]["z"], *rows["s"], *rows["t"]
    assert [leaf.tolist() for leaf in leaves] == [[value] * 3 for value in range(5)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masks_and_priorities_of_any_strides(target, dtype):
    buffer = target.replay(12, num_envs=3, priority=Prioritized())
    mask, priorities = np.array([True, True, False]), np.array([1, 2, 3], dtype)
    for order in (1, 1, -1):
        buffer.add({"x": np.arange(3)}, mask=mask[::order], priorities=priorities[::order])
    priorities[:] = 9
    pairs = zip(everything(buffer)["x"].tolist(), buffer.priorities(buffer.ids()).tolist(), strict=True)
    assert sorted(pairs) == [(0, 1), (0, 1), (1, 2), (1, 2), (1, 2), (2, 1)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_axis_of_one_row_may_have_any_stride(target, dtype):
    buffer = target.replay(9, num_envs=1, priority=Prioritized())
    in_a_record = np.array([(3, 0)], [("priority", dtype), ("other", np.uint8)])["priority"]
    for priorities in (np.array([2], dtype)[::-1], in_a_record):
        buffer.add({"x": priorities}, mask=np.array([True])[::-1], priorities=priorities)
    buffer.extend({"x": in_a_record[None]}, priorities=in_a_record[None][::-1])
    buffer.update_priorities([1], np.array([5], dtype)[::-1])
    assert everything(buffer)["x"].tolist() == [2, 3, 3]
    assert buffer.priorities(buffer.ids()).tolist() == [2, 5, 3]


@pytest.mark.parametrize("as_given", [torch.clone, torch.Tensor.numpy], ids=["tensor", "array"])
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(("envs", "steps"), [(None, 1), (None, 3), (None, 11), (3, 1), (3, 3), (2, 11)])
def test_layers_stay_with_their_rows(target, as_given, layers, envs, steps):
    """11 steps are more than an env holds, so they go in chunks."""
    lead = (steps,) if envs is None else (steps, envs)
    rows = torch.arange(np.prod(lead) * layers * 2.0, dtype=torch.float32).view(*lead, layers, 2)
    buffer = target.replay(4 * (envs or 1), num_envs=envs, fields={"h": Field(batch_dim=1)})
    for _ in range(2):
        buffer.extend({"h": as_given(rows.transpose(-3, -2).contiguous())})
    buffer.add({"h": as_given(rows[0].movedim(-2, 0).contiguous())})
    expected = torch.cat([rows, rows, rows[:1]])[-4:].reshape(-1, layers, 2)
    assert torch.equal(everything(buffer)["h"].cpu(), expected.transpose(0, 1))
    buffer.update(buffer.ids(), {"h": -expected.transpose(0, 1).contiguous()})
    assert torch.equal(everything(buffer)["h"].cpu(), -expected.transpose(0, 1))


@pytest.mark.parametrize("width", [1024, 1031])
def test_long_rows_of_a_large_write(target, width):
    rows = torch.randint(256, (2, target.scaled(300, at_least=3), width), dtype=torch.uint8)
    buffer = target.replay(rows.shape[1], fields={"h": Field(batch_dim=1)})
    buffer.extend({"x": rows[0], "h": rows})
    stored = everything(buffer)
    assert torch.equal(stored["x"].cpu(), rows[0]) and torch.equal(stored["h"].cpu(), rows)
