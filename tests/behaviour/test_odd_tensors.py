"""Tensors whose values are not at their address, and lists of arrays."""

from collections import deque

import numpy as np
import pytest
import torch

from gpureplay import CheckpointError, Field, SlotPool
from tests.behaviour.helpers import (
    PROPORTIONAL,
    assert_same,
    everything,
    filled,
    not_interpreted,
    numbered,
    transitions,
)

pytestmark = not_interpreted

REFUSED = (TypeError, ValueError)


def zeros_without_memory(target, *shape):
    x = torch.ones(shape, device=target.device, requires_grad=True)
    [gradient] = torch.autograd.grad(x.sgn().sum(), x)
    assert gradient.data_ptr() == 0
    return gradient


def freed(tensor):
    """As FSDP leaves a parameter between its uses."""
    tensor.untyped_storage().resize_(0)
    return tensor


def leaked_from_vmap(tensor):
    leaked = []
    torch.vmap(lambda row: leaked.append(row) or row)(tensor[None])
    return leaked[0]


# Each takes a dense tensor, and comes with the pattern of its refusal.
UNREADABLE = {
    "freed": (freed, "no values"),
    "view of freed": (lambda tensor: freed(torch.stack([tensor, tensor])[1]), "no values"),
    "meta": (lambda tensor: tensor.to("meta"), "no values"),
    "vmap": (leaked_from_vmap, "no memory"),
    "masked": (lambda tensor: torch.masked.masked_tensor(tensor, tensor == tensor), "MaskedTensor"),
    "sparse": (torch.Tensor.to_sparse, "sparse.*to_dense"),
    "csr": (lambda tensor: tensor.reshape(1, -1).to_sparse_csr(), "sparse.*to_dense"),
    "nested": (lambda tensor: torch.nested.nested_tensor([tensor, tensor]), "nested.*pad"),
    "jagged": (lambda tensor: torch.nested.nested_tensor([tensor], layout=torch.jagged), "nested.*pad"),
}


@pytest.mark.parametrize("offset", [0, 1], ids=["whole", "view"])
def test_a_gradient_without_memory_is_zeros_in_every_write(target, offset):
    def zeros(*shape):
        return zeros_without_memory(target, 1 + offset, *shape)[offset]

    buffer, sevens = target.replay(2, priority=PROPORTIONAL), target.tensor([7.0, 7, 7])
    for write in [
        lambda: [buffer.add({"x": zeros(3)}) for _ in range(2)],
        lambda: buffer.extend({"x": zeros(2, 3)}),
        lambda: buffer.extend({"x": [zeros(3), zeros(3)]}),
        lambda: buffer.update(buffer.ids(), {"x": zeros(2, 3)}),
    ]:
        buffer.extend({"x": sevens.expand(2, 3)})
        write()
        assert everything(buffer)["x"].tolist() == [[0, 0, 0]] * 2

    first = filled(target.replay(2), {"x": zeros(1, 3), "terminated": zeros(1)})
    first.extend({"x": zeros(1, 3)[:0], "terminated": zeros(1)[:0]})
    assert_same(everything(first), {"x": torch.zeros(1, 3), "terminated": torch.zeros(1)})

    pool = SlotPool(1, 2, {"x": zeros(3)}, target.device, target.backend)
    slots = pool.acquire(1)
    pool.write(slots, {"x": sevens[None]})
    pool.write(slots, {"x": zeros(1, 3)})
    assert pool.gather([slots])["x"].tolist() == [[[7, 7, 7], [0, 0, 0]]]


def test_a_gradient_without_memory_is_zeros_as_an_argument(target):
    buffer = filled(target.replay(4, priority=PROPORTIONAL), transitions([1, 2]), priorities=[3, 4])
    buffer.extend(transitions([3]), priorities=zeros_without_memory(target, 1))
    assert buffer.sample(8, beta=zeros_without_memory(target)).weights.tolist() == [1] * 8
    assert buffer.get([0], n_step=2, gamma=zeros_without_memory(target)).discounts.tolist() == [0]
    buffer.update_priorities(target.tensor([0]), zeros_without_memory(target, 1))
    assert buffer.priorities([0, 1, 2]).tolist() == [0, 4, 0]

    state = buffer.state_dict()
    buffer.load_state_dict(state | {"leaves.0": zeros_without_memory(target, 3)})
    assert everything(buffer)["obs"].tolist() == [0, 0, 0]
    with pytest.raises(CheckpointError, match=r"leaves\.0.*no values"):
        buffer.load_state_dict(state | {"leaves.0": freed(torch.ones(3))})


@pytest.mark.filterwarnings("ignore:.*(prototype sta|beta sta|MaskedTensor)")
@pytest.mark.parametrize("form", UNREADABLE)
def test_a_tensor_that_cannot_be_read_is_refused_by_name_wherever_it_comes(target, form):
    spoil, cause = UNREADABLE[form]

    def bad(data):
        return spoil(target.tensor(data).clone())

    step = {"x": [1.0, 2.0], "terminated": False}
    buffer = target.replay(4, num_envs=2, priority=PROPORTIONAL)
    pool = SlotPool(2, 1, {"x": 0.0}, target.device, target.backend)
    slots = pool.acquire(2)
    for name, call in [
        ("'x'", lambda: buffer.add(step | {"x": bad([3.0, 4.0])})),
        ("'x'", lambda: (buffer.add(step), buffer.add(step | {"x": bad([3.0, 4.0])}))),
        ("'x'", lambda: buffer.extend(step | {"x": bad([[3.0, 4.0]])})),
        ("'x'", lambda: buffer.extend(step | {"x": [bad([3.0, 4.0])]})),
        ("'x'", lambda: buffer.update([0, 1], {"x": bad([3.0, 4.0])})),
        ("'x'", lambda: pool.write(slots, {"x": bad([3.0, 4.0])})),
        ("slots", lambda: pool.release(bad([0, 1]))),
        ("mask", lambda: buffer.add(step, mask=bad([True, True]))),
        ("mask", lambda: buffer.end_episodes(bad([True, True]))),
        ("priorities", lambda: buffer.add(step, priorities=bad([3.0, 4.0]))),
        ("priorities", lambda: buffer.update_priorities([0, 1], bad([3.0, 4.0]))),
        ("ids", lambda: buffer.update_priorities(bad([0, 1]), [3, 4])),
        ("ids", lambda: buffer.get(bad([0, 1]))),
        ("ids", lambda: buffer.get(bad([[0, 1], [0, 1]]))),
        ("among", lambda: buffer.sample(2, among=bad([0, 1]))),
        ("gamma", lambda: buffer.sample(2, gamma=bad([0.5]))),
        ("beta", lambda: buffer.sample(2, beta=bad([0.5]))),
        ("n_step", lambda: buffer.sample(2, n_step=bad([2]), gamma=0.5)),
        ("batch_size", lambda: buffer.sample(bad([2]))),
    ]:
        with pytest.raises(REFUSED, match=f"{name}.*{cause}"):
            call()
    assert everything(buffer)["x"].tolist() == [1, 2]
    assert buffer.priorities([0, 1]).tolist() == [1, 1] and pool.lengths(slots) == [0, 0]


@pytest.mark.parametrize("value", [[1, 2], 2.0, [[2.5]]], ids=str)
def test_a_tensor_that_is_not_one_integer_is_refused_by_name(target, value):
    buffer, tensor = filled(target.replay(4), transitions([0, 1])), torch.tensor(value)
    for name, call in [
        ("n_step", lambda: buffer.sample(2, n_step=tensor, gamma=0.5)),
        ("n_step", lambda: buffer.get([0], n_step=tensor.numpy(), gamma=0.5)),
        ("batch_size", lambda: buffer.sample(tensor)),
        ("capacity", lambda: target.replay(tensor)),
        ("length", lambda: target.sequences(4, tensor, boundary="pad")),
        ("seed", lambda: target.replay(4, seed=tensor)),
    ]:
        with pytest.raises(TypeError, match=f"{name} must be one integer"):
            call()
    assert buffer.get([0], n_step=torch.tensor(2), gamma=0.5).steps.tolist() == [2]


FRAMES = np.arange(12, dtype=np.float64).reshape(2, 3, 2)
LISTS = {
    "list": lambda target, rows: list(rows),
    "deque": lambda target, rows: deque(rows, maxlen=len(rows)),
    "list of deques": lambda target, rows: [deque(row) for row in rows],
    "tensors": lambda target, rows: list(target.tensor(rows)),
    "with grad": lambda target, rows: deque(target.tensor(rows).requires_grad_()),
    "lists of tensors": lambda target, rows: [list(row) for row in target.tensor(rows)],
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_of_equal_arrays_is_their_stack_in_their_dtype(target, form):
    def held(rows):
        return LISTS[form](target, rows)

    buffer = target.replay(8)
    buffer.add({"x": held(FRAMES)})
    buffer.add({"x": held(-FRAMES)})
    buffer.extend({"x": held(np.stack([FRAMES, FRAMES]))})
    buffer.update([3], {"x": held(2 * FRAMES[None])})
    assert_same(everything(buffer)["x"], np.stack([FRAMES, -FRAMES, FRAMES, 2 * FRAMES]))

    pool = SlotPool(2, 1, {"x": held(FRAMES[0][None])}, target.device, target.backend)
    slots = pool.acquire(2)
    pool.write(slots, {"x": held(FRAMES[:, None])})
    assert_same(pool.gather([[slot] for slot in slots])["x"], FRAMES[:, None, None])


def test_deques_of_numbers_and_lists_of_what_numpy_lacks(target):
    halves = [torch.ones(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)]
    steps = {"a": deque([0.5, 1.5]), "b": range(2), "c": halves, "d": [target.tensor(1.0), target.tensor(2.0)]}
    buffer = filled(target.replay(2, fields={"d": Field(dtype=torch.float32)}), steps, mask=deque([True, True]))
    expected = {"a": np.float32([0.5, 1.5]), "b": [0, 1], "c": torch.stack(halves), "d": np.float32([1, 2])}
    assert_same(buffer.get(deque([0, 1])), expected)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_list_of_unequal_arrays_is_refused_by_name(target, make):
    buffer = filled(target.replay(2), numbered(1))
    with pytest.raises(ValueError, match=r"'x'.*one shape"):
        buffer.extend({"x": [make(2), make(3)]})
