"""Data goes in as users hold it."""

from collections import OrderedDict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch

from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled, numbered, transitions

ROWS = np.arange(1, 33, dtype=np.float32).reshape(2, 4, 4)


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, *arguments, **options):
        return self.array.__dlpack__(*arguments, **options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned_array(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def unaligned_tensor(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def record_field(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


ARRAYS = {
    "list": np.ndarray.tolist,
    "cpu tensor": torch.tensor,
    "dlpack": Foreign,
    "negative strides": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "fortran order": np.asfortranarray,
    "read-only": read_only,
    "unaligned array": unaligned_array,
    "record field": record_field,
    "big-endian": lambda array: array.astype(">f4"),
}
TENSORS = {
    "device tensor": torch.clone,
    "device dlpack": Foreign,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "every other row": lambda tensor: tensor.repeat_interleave(2, dim=0)[::2],
    "every other element": lambda tensor: tensor.repeat_interleave(2, dim=2)[..., ::2],
    "unaligned tensor": unaligned_tensor,
    "requires grad": lambda tensor: tensor.requires_grad_() * 1,
    "parameter": torch.nn.Parameter,
    "lazily negated": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
}


@pytest.mark.parametrize("form", [*ARRAYS, *TENSORS])
def test_a_leaf_may_come_in_any_form_first_or_later(target, form):
    def held(array):
        return ARRAYS[form](array) if form in ARRAYS else TENSORS[form](target.tensor(array))

    buffer = target.replay(4, num_envs=2)
    buffer.add({"a": held(ROWS), "b": target.tensor(ROWS)})
    buffer.add({"a": target.tensor(-ROWS), "b": held(-ROWS)})
    batch, expected = everything(buffer), np.concatenate([ROWS, -ROWS])
    assert_same(batch, {"a": expected, "b": expected})
    assert not any(leaf.requires_grad for leaf in batch.values())


def test_broadcast_leaves_are_stored_in_full(target):
    steps = {"a": np.broadcast_to(ROWS[0, 0], (2, 4, 4)), "b": target.tensor(ROWS[:, :, :1]).expand(2, 4, 4)}
    assert_same(everything(filled(target.replay(2), steps)), steps)


def test_a_lazily_conjugated_tensor_is_stored_by_value(target):
    buffer = filled(target.replay(2), {"z": target.tensor([1 + 2j]).conj()})
    assert everything(buffer)["z"].tolist() == [1 - 2j]


def test_inputs_are_copied_and_left_alone(target):
    array, tensor = ROWS.copy(), target.tensor(ROWS.copy())
    buffer = target.replay(4, num_envs=2)
    step = {"a": array, "b": tensor}
    buffer.add(step)
    assert step["a"] is array and step["b"] is tensor
    array *= -1
    tensor *= -1
    buffer.add(step)
    expected = np.concatenate([ROWS, -ROWS])
    assert_same(everything(buffer), {"a": expected, "b": expected})


def test_key_order_and_the_kind_of_mapping_do_not_matter(target):
    buffer = target.replay(4)
    buffer.add({"a": 1, "b": {"c": 2, "d": 3}})
    buffer.add(MappingProxyType({"b": OrderedDict(d=6, c=5), "a": 4}))
    assert_same(everything(buffer), {"a": [1, 4], "b": {"c": [2, 5], "d": [3, 6]}})


def test_namedtuples_are_mappings_at_the_top_and_tuples_below(target):
    Step, Pair = namedtuple("Step", "a b"), namedtuple("Pair", "h c")
    buffer = target.replay(4)
    buffer.add(Step(1, Pair(2, 3)))
    buffer.add({"b": Pair(5, 6), "a": 4})
    assert_same(everything(buffer), {"a": [1, 4], "b": ([2, 5], [3, 6])})


def test_one_number_stands_for_every_row_of_the_call(target):
    buffer = target.replay(8, num_envs=2, priority=PROPORTIONAL)
    buffer.add(transitions([0, 1]) | {"reward": 2, "truncated": False}, priorities=3)
    buffer.extend(transitions([[2, 3], [4, 5]]) | {"reward": np.float32(4), "truncated": True}, priorities=5)
    expected = transitions(range(6), reward=[2, 2, 4, 4, 4, 4], truncated=[0, 0, 1, 1, 1, 1])
    assert_same(everything(buffer), expected)
    assert buffer.priorities(buffer.ids()).tolist() == [3, 3, 5, 5, 5, 5]


def test_flags_and_rewards_may_be_columns(target):
    step = {"reward": np.float32([[1], [2]]), "terminated": np.array([[False], [True]])}
    buffer = target.replay(4, num_envs=2, priority=PROPORTIONAL)
    buffer.add(step, priorities=[[3], [4]])
    batch = everything(buffer, gamma=0.5)
    assert_same(batch, step)
    assert batch.discounts.tolist() == [[0.5], [0]]
    assert buffer.priorities([0, 1]).tolist() == [3, 4]


def test_ids_may_come_in_any_form(target):
    buffer = filled(target.replay(8), numbered(8))
    forms = [
        [5, 3, 1],
        range(5, 0, -2),
        np.arange(6)[::-2],
        read_only(np.uint8([5, 3, 1])),
        torch.tensor([5, 3, 1], dtype=torch.int32),
        target.tensor([0, 5, 0, 3, 0, 1])[1::2],
        unaligned_tensor(target.tensor([5, 3, 1])),
    ]
    for ids in forms:
        batch = buffer.get(ids)
        assert_same((batch["x"], batch.ids), ([5, 3, 1], [5, 3, 1]))


def test_masks_may_come_in_any_form(target):
    buffer = target.replay(16, num_envs=2)
    forms = [
        [False, True],
        np.array([True, False])[::-1],
        torch.tensor([False, True]),
        target.tensor([[False, True], [True, False]])[:, 0],
    ]
    for t, mask in enumerate(forms):
        assert buffer.add(numbered(2), mask=mask, return_ids=True).tolist() == [-1, 2 * t + 1]


def test_numpy_integers_serve_as_sizes(target):
    buffer = filled(target.replay(np.int64(4), num_envs=np.int32(2)), transitions([[0, 1]]))
    batch = buffer.sample(np.int64(3), n_step=np.int64(2), gamma=np.float32(0.5))
    assert batch.discounts.tolist() == [0.5] * 3


def test_an_actor_in_inference_mode_can_feed_a_learner(target):
    with torch.inference_mode():
        buffer = target.replay(4, priority=PROPORTIONAL)
        buffer.add({"x": target.tensor([1.0, 1.0])})
        buffer.sample(2)
    buffer.add({"x": target.tensor([1.0, 1.0])})
    buffer.update_priorities([0], [2])
    batch = buffer.sample(2, beta=0)

    weight = target.tensor([0.0, 0.0]).requires_grad_()
    ((batch["x"] * weight).sum(1) * batch.weights).sum().backward()
    assert weight.grad.tolist() == [2, 2]
    buffer.clear()
    assert len(buffer) == 0


def test_torchs_default_dtype_changes_nothing(target):
    torch.set_default_dtype(torch.float64)
    try:
        buffer = target.replay(4, priority=PROPORTIONAL)
        buffer.add({"x": 0.5, "reward": 1, "terminated": False})
        batch = buffer.sample(1, gamma=0.5)
    finally:
        torch.set_default_dtype(torch.float32)
    floats = (batch["x"], batch["reward"], batch.weights, batch.discounts)
    assert_same(floats, tuple(np.float32([[0.5], [1], [1], [0.5]])))


def test_a_first_tuple_of_one_number_a_row_is_refused_as_ambiguous(target):
    with pytest.raises(TypeError, match=r"'action'.*as a list"):
        target.replay(8).extend({"obs": torch.arange(3.0), "action": (4, 5, 6)})


def test_empty_lists_extend_by_nothing(target):
    buffer = target.replay(8, num_envs=2)
    buffer.add({"obs": torch.ones(2, 3), "action": [1, 2]})
    buffer.extend({"obs": [], "action": []})
    assert len(buffer) == 2


def test_an_object_with_dlpack_alone(target):
    class Bare:
        def __dlpack__(self, **options):
            return np.arange(3).__dlpack__(**options)

    buffer = target.replay(8)
    buffer.add({"obs": Bare()})
    assert buffer.get([0])["obs"].tolist() == [[0, 1, 2]]
