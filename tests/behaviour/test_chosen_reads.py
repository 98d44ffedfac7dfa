"""`fields=`, batches and ids of any shape, and `get(out=)`."""

from collections import namedtuple

import numpy as np
import pytest
import torch

from gpureplay import Field, Keys
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled, numbered, transitions

State = namedtuple("State", ["h", "c"])
X = np.arange(6)
NESTED = {"obs": {"goal": X, "arm": (X + 10, X + 20)}, "state": State(X + 30, X + 40), "action": X + 50}
STEPS = transitions(range(8), reward=range(8), terminated=np.arange(8) == 4)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["action"], {"action": [52]}),
        ("action", {"action": [52]}),
        (("state", "action", "state"), {"state": ([32], [42]), "action": [52]}),
        ([("obs", "goal")], {"obs": {"goal": [2]}}),
        ([("obs", "arm"), ("obs", "arm", 0)], {"obs": {"arm": ([12], [22])}}),
        ([("obs", "arm", 1), ("state", "c")], {"obs": {"arm": {1: [22]}}, "state": {"c": [42]}}),
        ([], {}),
    ],
    ids=str,
)
def test_fields_copies_the_leaves_below_its_names(target, fields, expected):
    batch = filled(target.replay(6), NESTED).get([2], fields=fields)
    assert_same(batch, expected)
    assert (batch.ids.tolist(), batch.mask.tolist()) == ([2], [True])


@pytest.mark.parametrize("fields", [[], ["reward"], ["next_obs"]], ids=str)
def test_the_attributes_and_returns_need_no_other_field(target, fields):
    steps, options = (
        STEPS | {"discount": np.full(8, 0.5)},
        {"priority": PROPORTIONAL, "keys": Keys(discount="discount")},
    )
    buffer, twin = (filled(target.replay(8, **options), steps, priorities=np.arange(8) + 1) for _ in range(2))
    for _ in range(2):
        batch, whole = buffer.sample(6, n_step=3, gamma=0.5, fields=fields), twin.sample(6, n_step=3, gamma=0.5)
        assert_same(batch, {name: whole[name] for name in fields})
        for name in ("ids", "weights", "steps", "discounts"):
            assert_same(getattr(batch, name), getattr(whole, name))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (["actions"], ValueError, "fields names field 'actions', but the buffer has only"),
        (("obs", "goal"), ValueError, "fields names field 'goal'"),
        ([("action", 0)], ValueError, r"fields names field \('action', 0\)"),
        ([None], TypeError, "an item of fields"),
        (7, TypeError, "fields must be a list"),
        ({"action": Field()}, TypeError, "fields must be a list"),
    ],
    ids=str,
)
def test_bad_fields_are_refused(target, fields, error, message):
    with pytest.raises(error, match=message):
        filled(target.replay(6), NESTED).sample(1, fields=fields)


def test_a_refill_needs_the_same_fields(target):
    buffer = filled(target.replay(6), NESTED)
    out = buffer.get([1], fields=["action"])
    with pytest.raises(ValueError, match=r"out holds \['action: int64\[\]'\], but .* \['obs.goal"):
        buffer.get([2], fields=[("obs", "goal")], out=out)
    assert_same(out, {"action": [51]})
    assert_same(buffer.get([3], fields=("action",), out=out), {"action": [53]})


@pytest.mark.parametrize("axes", [(2, 3), [3, 1, 2], (6, 1), torch.Size([6])], ids=str)
def test_a_shaped_batch_is_one_draw(target, axes):
    steps = STEPS | {"reward": STEPS["reward"][:, None], "h": np.arange(48).reshape(2, 8, 3)}
    options = {"priority": PROPORTIONAL, "fields": {"h": Field(batch_dim=1)}}
    buffer, twin = (filled(target.replay(8, **options), steps, priorities=np.arange(8) + 1) for _ in range(2))
    batch, flat = buffer.sample(axes, n_step=2, gamma=0.5), twin.sample(6, n_step=2, gamma=0.5)
    assert_same(batch, {name: leaf.unflatten(int(name == "h"), tuple(axes)) for name, leaf in flat.items()})
    for name in ("ids", "weights", "mask", "steps", "discounts"):
        assert_same(getattr(batch, name), getattr(flat, name).unflatten(0, tuple(axes)))


@pytest.mark.parametrize("time_major", [False, True])
def test_shaped_windows(target, time_major):
    buffer = filled(target.sequences(8, 4, boundary="pad"), STEPS)
    ids = np.array([[0, 3, 9], [2, 4, 1]])
    batch, flat = buffer.get(ids, time_major=time_major), buffer.get(ids.ravel(), time_major=time_major)
    assert_same(batch, {name: leaf.unflatten(int(time_major), (2, 3)) for name, leaf in flat.items()})
    assert_same(batch.first, flat.first.unflatten(int(time_major), (2, 3)))
    assert_same(batch.lengths, np.array([[4, 2, 0], [3, 1, 4]]))


def test_ids_come_in_any_shape_and_form(target):
    buffer, ids = filled(target.replay(6), numbered(6)), np.array([[0, 1, 2], [3, 4, 5]])
    for given in (ids, ids.tolist(), target.tensor(ids.T.copy()).T, target.tensor(ids, torch.int32)):
        assert_same(buffer.get(given), numbered(2, 3))
    assert_same(buffer.get(ids[..., None]), numbered(2, 3, 1))
    assert_same(buffer.get(ids.reshape(6, 1)), numbered(6, 1))
    assert buffer.get(np.zeros((2, 0), int))["x"].shape == (2, 0)
    assert set(buffer.sample(20, among=ids[:, :2]).ids.tolist()) == {0, 1, 3, 4}


@pytest.mark.parametrize("ids_shape", [(3,), (3, 1)], ids=str)
@pytest.mark.parametrize("shape", [(3,), (3, 1)], ids=str)
def test_a_column_and_a_vector_go_together_in_update_priorities(target, ids_shape, shape):
    buffer, ids = filled(target.replay(6, priority=PROPORTIONAL), numbered(6)), np.arange(3).reshape(ids_shape)
    buffer.update_priorities(ids, np.reshape([5.0, 6, 7], shape))
    assert buffer.priorities(ids).tolist() == (ids + 5).tolist()


@pytest.mark.parametrize("axes", [(2, 3), (3, 1)], ids=str)
def test_a_shaped_batch_goes_back_as_it_came(target, axes):
    buffer = filled(target.replay(6, priority=PROPORTIONAL), {"x": np.zeros((6, 2), int)})
    batch = buffer.sample(axes)
    buffer.update(batch.ids, {"x": batch["x"] + batch.ids[..., None]})
    buffer.update_priorities(batch.ids, batch.ids + 2.0)
    assert buffer.priorities(batch.ids).view(axes).tolist() == (batch.ids + 2).tolist()
    assert buffer.get(batch.ids, out=batch)["x"].tolist() == batch.ids[..., None].expand(*axes, 2).tolist()


@pytest.mark.parametrize("size", [(), (2, 0), (2, -1), (2, 1.5), (2**16, 2**16), (1,) * 9, ((2, 2),)], ids=str)
def test_bad_shapes_are_refused(target, size):
    with pytest.raises((ValueError, TypeError), match="batch_size"):
        filled(target.replay(6), numbered(6)).sample(size)


def test_get_refills_even_from_the_batchs_own_tensors(target):
    buffer = filled(target.replay(6), {"following": (X + 1) % 6})
    batch = buffer.get([0, 1, 2, 3])
    assert buffer.get(batch["following"], out=batch) is batch
    assert (batch.ids.tolist(), batch["following"].tolist()) == ([1, 2, 3, 4], [2, 3, 4, 5])
    buffer.get(batch.steps, out=batch)
    assert batch["following"].tolist() == [2] * 4
    with pytest.raises(ValueError, match=r"out holds a batch of 4 .* needs 2 x 2"):
        buffer.get([[0, 1], [2, 3]], out=batch)


def test_refills_with_and_without_gamma_keep_nothing(target):
    buffer = filled(target.replay(8), STEPS)
    batch = buffer.sample(2, gamma=0.5)
    discounts = batch.discounts
    for _ in range(2):
        assert not hasattr(buffer.sample(2, out=batch), "discounts")
        assert buffer.sample(2, gamma=0.5, out=batch).discounts is discounts
