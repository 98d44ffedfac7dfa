"""A value that its field cannot hold is refused on the host, and is a fault on a GPU."""

import contextlib

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, Feed, Field, Image, Keys, SlotPool
from tests.behaviour.helpers import (
    PROPORTIONAL,
    assert_close,
    assert_same,
    everything,
    filled,
    not_interpreted,
    numbered,
    transitions,
)

pytestmark = not_interpreted

NAN = float("nan")
UNIT = Field(dtype=torch.float32, quantize=(0, 1))
# The field's name and options, a row that it holds, one that it cannot, and words of the refusal.
MISFITS = {
    "NaN in a float flag": ("terminated", Field(), np.float32(0), np.float32(NAN), "NaN.*write 0"),
    "NaN in a bool flag": ("truncated", Field(), np.bool_(0), np.float32(NAN), "NaN.*write 0"),
    "stored as float16": ("x", Field(store=torch.float16), np.float32([6e4, 1]), np.float32([1, -1e6]), "-1000000"),
    "rounded by store": ("x", Field(dtype=torch.float32, store=torch.float16), np.int64(2048), np.int64(2049), "2049"),
    "stored as bfloat16": ("x", Field(store=torch.bfloat16), np.float64(1e30), np.float64(1e300), r"1e\+300"),
    "float32": ("x", Field(), np.float32([1, 2]), np.float64([NAN, 1e300]), r"1e\+300"),
    "the reward": ("reward", Field(), np.float32(1), np.float64(-1e300), r"-1e\+300"),
    "complex64": ("x", Field(), np.complex64(1), np.complex128(1e300j), r"1e\+300j"),
    "an integer in float16": ("x", Field(), np.float16(1), np.int64(10**6), "ends at 65504"),
    "an integer in float32": ("x", Field(), np.float32(1), np.int64(2**24 + 1), "16777217 exactly"),
    "an integer in float64": ("x", Field(), np.float64(1), np.int64(2**63 - 1), "9223372036854775807 exactly"),
    "int16": ("x", Field(), np.int16([1, 2]), np.int64([1, 2**15]), "got 32768"),
    "a fraction": ("x", Field(dtype=torch.uint8), np.float32(3), np.float32(0.5), "got 0.5"),
    "NaN in an integer": ("x", Field(dtype=torch.int64), np.float32(3), np.float32(NAN), "got nan"),
    "bytes in levels": ("x", UNIT, np.uint8([0, 1, 1]), np.uint8([0, 1, 2]), "integer 2.*Image"),
    "float pixels in levels": ("x", UNIT, np.float32([0, 1, 0.5]), np.float32([0, 7, 255]), "far outside.*Image"),
    "NaN in levels": ("x", UNIT, np.float32(0.5), np.float32(NAN), "no level"),
}
every_misfit = pytest.mark.parametrize(("name", "field", "good", "bad", "words"), MISFITS.values(), ids=MISFITS)
REFUSALS = (TypeError, ValueError)


def holding(target, name, field, good):
    return filled(target.replay(8, fields={name: field}), {name: good[None]})


@contextlib.contextmanager
def refused_or_a_fault(target, buffer, name):
    """For a block that writes tensors on the buffer's device."""
    if not target.defers_faults:
        with pytest.raises(REFUSALS, match=name):
            yield
        return
    yield
    with pytest.raises(BufferFault, match=f"cannot hold.*\\(field '{name}' got [^;]*$"):
        len(buffer)


@every_misfit
def test_every_write_from_the_host_is_refused_every_time(target, name, field, good, bad, words):
    buffer = holding(target, name, field, good)
    before = everything(buffer)
    with Feed(buffer) as feed, feed.writer() as writer:
        for held in (lambda x: x, np.array, torch.tensor, lambda x: x.tolist()):
            writes = [
                (buffer.add, {name: held(bad)}),
                (buffer.extend, {name: held(np.stack([bad, bad]))}),
                (buffer.extend_episodes, [{name: held(bad[None])}]),
                (writer.add, {name: held(bad)}),
            ]
            if name == "x":
                writes.append((lambda values: buffer.update([0], values), {name: held(bad[None])}))
            for write, step in writes:
                with pytest.raises(REFUSALS, match=f"'{name}'.*{words}"):
                    write(step)
    assert_same(everything(buffer), dict(before))


@every_misfit
def test_a_tensor_on_the_device(target, name, field, good, bad, words):
    buffer = holding(target, name, field, good)
    buffer.add({name: target.tensor(good.astype(bad.dtype))})
    buffer.check()
    with refused_or_a_fault(target, buffer, name):
        buffer.add({name: target.tensor(bad)})
    with Feed(buffer) as feed, feed.writer() as writer, refused_or_a_fault(target, buffer, name):
        writer.add({name: target.tensor(bad)})
        writer.flush()
    assert len(buffer) == (4 if target.defers_faults else 2)
    buffer.check()


@every_misfit
def test_rows_that_are_masked_out_may_hold_anything(target, name, field, good, bad, words):
    buffer, rows = holding(target, name, field, good), np.stack([good.astype(bad.dtype), bad])
    for held in (np.array, target.tensor):
        for mask in ([True, False], target.tensor([[True], [False]]), False):
            buffer.extend({name: held(rows)}, mask=mask)
    stored = everything(buffer)[name]
    assert_same(stored, stored[:1].expand(5, *good.shape))
    buffer.check()
    with refused_or_a_fault(target, buffer, name):
        buffer.extend({name: rows}, mask=target.tensor([False, True]))


@pytest.mark.parametrize("misfit", ["float32", "an integer in float32", "int16", "NaN in a bool flag"])
def test_a_pool_refuses_on_every_device(target, misfit):
    name, _, good, bad, words = MISFITS[misfit]
    pool = SlotPool(1, 2, {name: good}, **target.place)
    slots = pool.acquire(1)
    for held in (np.array, target.tensor):
        with pytest.raises(ValueError, match=words):
            pool.write(slots, {name: held(bad[None])})
    assert pool.gather([slots]).lengths.tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_only_nan_is_refused_in_flags_of_each_float_dtype(target, dtype):
    buffer, flags = target.replay(8, num_envs=3), target.tensor([-0.0, -torch.inf, 2.5], dtype)
    buffer.add({"terminated": flags, "truncated": flags})
    assert len(buffer) == 3
    with refused_or_a_fault(target, buffer, "truncated"):
        buffer.add({"terminated": flags, "truncated": -target.tensor([0, 0, NAN], dtype)})


def test_a_refused_first_write_fixes_no_schema(target):
    buffer = target.replay(8)
    for step in ({"terminated": NAN}, {"x": [0.5, 2**24 + 1]}, {"obs": 1, "next_obs": None, "terminated": False}):
        with pytest.raises(ValueError):
            buffer.add(step)
    assert buffer.nbytes == 0


def test_the_placeholder_row_of_an_episode_has_two_remedies(target):
    terminated = np.float32([NAN, 0, 0])

    def windows(terminated, **options):
        buffer = target.sequences(3, 2, boundary="inside")
        return filled(buffer, {"x": np.arange(3), "terminated": terminated}, **options).get([0])["x"].tolist()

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


@pytest.mark.parametrize("held", ["array", "tensor"])
def test_floats_are_rounded_and_exact_integers_are_taken(target, held):
    held = np.array if held == "array" else target.tensor
    buffer = target.replay(4, fields={"half": Field(store=torch.float16)})
    buffer.add({"x": np.zeros(4, np.float32), "half": np.zeros(4, np.float32)})
    floats = {"x": [3.4028235e38, -np.inf, 1e-300, 2.0**24 + 1], "half": [65519, np.inf, 1e-9, 2049]}
    buffer.add({name: held(np.float64(row)) for name, row in floats.items()})
    buffer.add({"x": held([2**24, -(2**63), 2**40, 3]), "half": held([2050, 0, 0, 0])})
    rows = everything(buffer)
    assert_same(rows["x"][1:], np.float32([floats["x"], [2**24, -(2**63), 2**40, 3]]))
    assert rows["half"][1:].tolist() == [[65504, np.inf, 0, 2048], [2050, 0, 0, 0]]


def test_one_byte_floats_have_no_room_for_infinity(target):
    buffer = target.replay(1, fields={"x": Field(store=torch.float8_e4m3fn)})
    for value in (500.0, np.float32(np.inf)):
        with pytest.raises(ValueError, match="ends at 448"):
            buffer.add({"x": value})


def test_an_image_scales_the_pixels_that_quantize_refuses(target):
    pixels = np.uint8([[[0, 7], [128, 255]]])
    scaled = filled(target.replay(2), {"x": pixels}).get([0], images={"x": Image(dtype=torch.float32, scale=1 / 255)})
    assert_close(scaled["x"], pixels / 255)


def test_quantize_clamps_outliers_however_the_rows_are_grouped(target):
    fields = {"x": Field(quantize=(-1, 1)), "alone": UNIT, "y": Field(dtype=torch.float32, quantize=(0, 255))}
    step = {"x": np.float32([0.5, -0.5, 1.5, 40, -40]), "alone": np.float32(9), "y": np.uint8([0, 255])}
    buffer = target.replay(4, fields=fields)
    buffer.add(step)
    buffer.extend({name: target.tensor(np.stack([row] * 3)) for name, row in step.items()})
    rows = everything(buffer)
    assert (rows["x"][:, 2:].tolist(), rows["alone"].tolist()) == ([[1, 1, -1]] * 4, [1] * 4)
    assert rows["y"].tolist() == [[0, 255]] * 4


MASKED = np.ma.masked_array([1, 0], [False, True])


@pytest.mark.parametrize("value", [MASKED[None], [MASKED], [np.array([1, 0]), MASKED]], ids=["array", "list", "mixed"])
def test_a_masked_array_is_refused(target, value):
    buffer = filled(target.replay(8), {"x": np.ma.masked_array([[1, 0]], False)})  # nothing is masked
    for write in (buffer.extend, lambda step: buffer.extend_episodes([step]), target.replay(8).extend):
        with pytest.raises(ValueError, match=r"'x' is a masked array.*filled"):
            write({"x": value})
    buffer.add({"x": MASKED.filled(-1)})
    assert everything(buffer)["x"].tolist() == [[1, 0], [1, -1]]


def test_masked_elements_may_lie_in_rows_that_the_write_leaves_out(target):
    assert everything(filled(target.replay(8), {"x": MASKED}, mask=~MASKED.mask))["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("priorities", lambda buffer: buffer.update_priorities([0, 1], MASKED)),
        ("priorities", lambda buffer: buffer.extend(numbered(2), priorities=MASKED)),
        ("mask", lambda buffer: buffer.extend(numbered(2), mask=MASKED > 0)),
        ("ids", lambda buffer: buffer.get(MASKED)),
        ("ids", lambda buffer: buffer.get([MASKED])),
    ],
)
def test_a_masked_array_as_an_argument(target, name, call):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), numbered(2))
    with pytest.raises(ValueError, match=f"{name} is a masked array"):
        call(buffer)


@pytest.mark.parametrize("name", ["next_obs", "next_action"])
def test_none_is_refused_in_a_row_that_bootstraps(target, name):
    def steps(**flags):
        return transitions([0, 1], **flags) | {"action": [1, 2], "next_action": [2, 3], name: None}

    buffer = filled(target.replay(16), steps(terminated=True))
    buffer.extend(steps(terminated=[False, True]), mask=[False, True])
    with Feed(buffer) as feed, feed.writer() as writer:
        flat = buffer.extend_episodes
        for write in (buffer.extend, writer.extend, flat, lambda episode: flat([episode])):
            for flags in ({"terminated": [False, True]}, {"truncated": True}):
                with pytest.raises(ValueError, match=f"'{name}' is None in a row that is not terminated"):
                    write(steps(**flags))
    with pytest.raises(ValueError, match="write zeros"):
        buffer.update([0], {name: None})
    assert everything(buffer)[name].tolist() == [0] * 3
    buffer.extend(steps() | {"terminated": target.tensor([True, True])})
    buffer.check()
    with refused_or_a_fault(target, buffer, name):
        buffer.extend(steps() | {"terminated": target.tensor([True, False])})


def test_the_discount_and_the_keys_say_which_rows_bootstrap(target):
    buffer = target.replay(4, keys=Keys(discount="life"))
    buffer.add({"obs": 1, "next_obs": None, "life": 0.0})
    assert buffer.get([0], gamma=1).discounts.tolist() == [0]
    for refusing, more in ((buffer, {"life": 1.0}), (target.replay(4, keys=Keys(terminated=None)), {})):
        with pytest.raises(ValueError, match="would bootstrap"):
            refusing.add({"obs": 1, "next_obs": None} | more)


@pytest.mark.parametrize(
    ("name", "going_on", "ended"), [("done", False, True), ("terminals", 0, 1), ("not_done", 1.0, 0.0)]
)
def test_a_flag_without_a_role_also_says_which_rows_bootstrap(target, name, going_on, ended):
    buffer = target.replay(4)
    buffer.add({"obs": 1, "next_obs": None, name: ended})
    for refusing in (buffer, target.replay(4)):
        with pytest.raises(ValueError, match="would bootstrap"):
            refusing.add({"obs": 1, "next_obs": None, name: going_on})
    assert len(buffer) == 1


def test_an_achieved_goal_is_never_none(target):
    obs, buffer = {"achieved_goal": 5.0, "desired_goal": 9.0}, target.replay(4)
    for _ in range(2):
        with pytest.raises(ValueError, match="hindsight would take the zeros"):
            buffer.add({"obs": obs, "next_obs": None, "terminated": True})
        buffer.add({"obs": obs, "next_obs": obs, "terminated": True})
    with pytest.raises(ValueError, match="hindsight would take the zeros"):
        buffer.update([0], {"next_obs": None})
    assert everything(buffer)["next_obs", "achieved_goal"].tolist() == [5, 5]


@pytest.mark.parametrize("on_device", [False, True])
def test_update_takes_any_value_where_it_skips(target, on_device):
    def held(values):
        return target.tensor(np.float32(values)) if on_device else np.float32(values)

    fields, steps = {"x": Field(store=torch.float16)}, {"x": np.ones(2, np.float32), "terminated": [False, True]}
    rows = filled(target.replay(9, fields=fields), steps)
    rows.update([-1, 1, 7], {"x": held([-1e9, 2, 1e9])})
    windows = filled(target.sequences(9, 4, boundary="pad", fields=fields), steps)
    windows.update([0, -1], {"x": held([[2, -1e9, -1e9], [1e9] * 3])}, start=1)
    rows.check()
    windows.check()
    assert (everything(rows)["x"].tolist(), windows.get([0])["x"].tolist()) == ([1, 2], [[1, 2, 0, 0]])
    with refused_or_a_fault(target, windows, "x") if on_device else pytest.raises(ValueError, match="'x'"):
        windows.update([0], {"x": held([[-1e9, 2, 2]])}, start=1)


def test_quantize_judges_a_one_number_field_across_the_rows_of_a_write(target):
    far, fields = np.arange(3, 67, dtype=np.float32), {"x": UNIT}
    buffer, envs = (target.replay(256, fields=fields, num_envs=count) for count in (None, 64))
    buffer.extend({"x": np.where(far < 20, far, 0.5)})  # These are outliers.
    buffer.extend({"x": far}, mask=far < 5)
    envs.add({"x": far / 100})
    for write in (buffer.extend, envs.add, lambda step: buffer.extend_episodes([step])):
        with pytest.raises(ValueError, match="mostly far outside"):
            write({"x": far})
    assert (len(buffer), len(envs)) == (66, 64)
    with refused_or_a_fault(target, buffer, "x"):
        buffer.extend({"x": target.tensor(far)})


@pytest.mark.parametrize(
    ("keys", "value"), [(Keys(sums=["x"]), 1e300), (Keys(sums=["x"]), 2**24 + 1), (Keys(terminated="x"), NAN)]
)
def test_a_new_role_does_not_change_saved_values(target, tmp_path, keys, value):
    buffer = filled(target.replay(4), {"x": np.array([0, value])})
    buffer.save(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"with these keys, field 'x'.*cannot hold"):
        type(buffer).load(tmp_path / "saved", target.device, keys=keys)
