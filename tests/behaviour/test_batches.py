"""What a batch holds, who owns its memory, and `out=`."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch

from gpureplay import Batch
from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled, on_host, transitions

STEPS = transitions(range(8), reward=range(8), terminated=np.arange(8) == 4)
N_STEP = {"n_step": 2, "gamma": 0.5}


def rows(target):
    buffer = filled(target.replay(8, priority=PROPORTIONAL), STEPS, priorities=np.arange(8) + 1)
    return buffer, N_STEP, ("ids", "weights", "mask", "steps", "discounts")


def windows(target):
    buffer = filled(target.sequences(8, 3, boundary="pad"), STEPS)
    return buffer, {"time_major": True}, ("ids", "weights", "mask", "first", "lengths")


both_kinds = pytest.mark.parametrize("make", [rows, windows])


def tensors(batch, attributes):
    return {**batch, **{f".{name}": getattr(batch, name) for name in attributes}}


def snapshot(batch, attributes):
    return {name: on_host(tensor).clone() for name, tensor in tensors(batch, attributes).items()}


def test_a_batch_is_a_mapping_of_the_stored_fields(target):
    batch = filled(target.replay(8), STEPS).sample(3, gamma=0.5)
    assert isinstance(batch, Batch) and isinstance(batch, Mapping)
    assert list(batch) == list(STEPS)
    assert len(batch) == len(STEPS)
    assert "ids" not in batch
    with pytest.raises(KeyError):
        batch["ids"]
    assert_same(batch.weights, np.ones(3, np.float32))
    assert_same(batch.mask, np.ones(3, bool))
    assert_same(batch.steps, np.ones(3, np.int64))


def test_fields_may_share_names_with_attributes(target):
    steps = {"mask": [5], "ids": [6], "weights": [7], "keys": [8]}
    batch = filled(target.replay(2), steps).sample(1)
    assert_same(batch, steps)
    assert (batch.mask.item(), batch.ids.item(), batch.weights.item()) == (True, 0, 1)


@both_kinds
def test_everything_is_on_the_buffers_device_and_moves_with_to(target, make):
    buffer, options, attributes = make(target)
    batch = buffer.sample(3, **options)
    assert {tensor.device.type for tensor in tensors(batch, attributes).values()} == {target.device}
    assert {tensor.device.type for tensor in tensors(batch.to("meta"), attributes).values()} == {"meta"}
    assert_same(tensors(batch.to("cpu"), attributes), snapshot(batch, attributes))


@both_kinds
def test_scribbling_on_a_batch_changes_nothing_else(target, make):
    buffer, options, attributes = make(target)
    ids = target.tensor([1, 2, 3])
    first, second = buffer.get(ids, **options), buffer.get(ids, **options)
    expected = snapshot(second, attributes)
    remaining = tensors(first, attributes)
    while remaining:
        remaining.popitem()[1].fill_(0)
        assert_same(remaining, {name: expected[name] for name in remaining})
    buffer.ids().fill_(0)
    assert ids.tolist() == [1, 2, 3]
    assert_same(tensors(second, attributes), expected)
    assert_same(tensors(buffer.get(ids, **options), attributes), expected)


@both_kinds
def test_later_calls_do_not_change_a_batch_not_yet_read(target, make):
    (buffer, options, attributes), (twin, *_) = make(target), make(target)
    batch, expected = buffer.sample(5, **options), snapshot(twin.sample(5, **options), attributes)
    buffer.extend(transitions(range(50, 58)))
    buffer.sample(5, **options)
    assert_same(tensors(batch, attributes), expected)


def test_a_tensor_outlives_its_batch(target):
    buffer = filled(target.replay(8), STEPS)
    kept = buffer.get([1, 2])["obs"][1:]
    assert buffer.get([3, 4])["obs"].tolist() == [3, 4]
    assert kept.tolist() == [2]


def test_returned_ids_are_not_overwritten_by_the_next_write(target):
    buffer = target.replay(8, num_envs=2)
    returned = [buffer.add(transitions([0, 1]), return_ids=True) for _ in range(2)]
    assert torch.stack(returned).tolist() == [[0, 1], [2, 3]]


@both_kinds
def test_out_refills_the_same_tensors_with_the_next_draw(target, make):
    (buffer, options, attributes), (twin, *_) = make(target), make(target)
    batch = buffer.sample(9, **options)
    held = tensors(batch, attributes)
    for tensor in held.values():
        tensor.fill_(77)
    twin.sample(9, **options)

    assert buffer.sample(9, out=batch, **options) is batch
    expected = snapshot(twin.sample(9, **options), attributes)
    assert_same(held, expected)
    assert_same(tensors(batch, attributes), expected)


def test_out_takes_a_batch_from_get_and_works_with_among(target):
    buffer = filled(target.replay(8), STEPS)
    batch = everything(buffer)
    buffer.sample(8, among=[3], out=batch)
    assert batch["obs"].tolist() == batch.ids.tolist() == [3] * 8


def test_among_may_be_the_ids_of_the_batch_that_it_refills(target):
    buffer, twin = filled(target.replay(8), STEPS), filled(target.replay(8), STEPS)
    batch = everything(buffer)
    buffer.sample(8, among=batch.ids, out=batch)
    assert_same(batch, twin.sample(8, among=range(8)))


def test_an_out_that_does_not_fit_is_refused_and_left_alone(target):
    buffer = filled(target.sequences(8, 3, boundary="pad"), STEPS)
    batch = buffer.sample(2)
    before = snapshot(batch, ["ids"])
    longer = filled(target.sequences(8, 4, boundary="pad"), STEPS)
    for refused in [
        lambda: buffer.sample(3, out=batch),
        lambda: buffer.sample(2, time_major=True, out=batch),
        lambda: buffer.sample(2, out=dict(batch)),
        lambda: buffer.sample(2, out=batch.to("meta")),
        lambda: longer.sample(2, out=batch),
    ]:
        with pytest.raises((ValueError, TypeError), match="out"):
            refused()
    assert_same(tensors(batch, ["ids"]), before)


def test_a_refill_undoes_assignments_to_the_batch(target):
    buffer = target.replay(64)
    buffer.extend({"obs": {"x": torch.arange(64.0)}})
    batch = buffer.sample(16)
    batch["obs"]["x"] = batch["obs"]["x"] / 255
    batch.ids, batch.weights = batch.ids + 1, batch.weights * 7
    assert batch.weights.tolist() == [7] * 16
    buffer.sample(16, out=batch)
    assert batch["obs"]["x"].tolist() == batch.ids.tolist() and batch.weights.tolist() == [1] * 16


@both_kinds
def test_the_same_call_fills_whichever_batch_it_is_given(target, make):
    (buffer, options, attributes), twin = make(target), make(target)[0]
    held, expected = {}, {}
    for place in (0, 1, 2, 3, 0, 0, 1, 0, 4, 4, 3):
        held[place] = buffer.sample(6, beta=1.0, out=held.get(place), **options)
        expected[place] = snapshot(twin.sample(6, beta=target.tensor(1.0), **options), attributes)
        for each, batch in held.items():
            assert_same(snapshot(batch, attributes), expected[each])


def test_refills_match_fresh_batches_however_the_options_change(target):
    buffer, twin = (target.replay(16, priority=PROPORTIONAL) for _ in range(2))
    rate, exponent = target.tensor(0.75), target.tensor(1.0)
    two_steps = {"n_step": 2, "gamma": 0.5}
    options = [{}, {}, {"beta": 1.0}, {"beta": exponent}, {"beta": exponent}, {"beta": 1.0}, {"among": [0, 1]}, {}]
    options += [{}, {}, {"beta": 0.5}, {"beta": 0.5}, {"beta": 0.5}, {"gamma": 0.5}, {"gamma": 0.5}, {"gamma": 0.5}]
    options += [two_steps, two_steps, {"n_step": 3, "gamma": 0.5}, {"n_step": 3, "gamma": 0.25}, {"gamma": 0.25}]
    options += [{"n_step": 2, "gamma": rate}, {"n_step": 2, "gamma": rate}, {"gamma": 0.25}, {}]
    out = None
    for t, option in enumerate(options):
        for each in (buffer, twin):
            each.add({"x": t, "reward": t + 1, "terminated": False}, priorities=t + 1)
        rate *= 0.9
        exponent *= 0.9
        if t in (9, 17):  # the scratch moves on to a larger one
            buffer.get([0] * 100 * t)
        out, fresh = buffer.sample(6, out=out, **option), twin.sample(6, **option)
        assert_same(dict(out), dict(fresh))
        for name in ("ids", "weights", "steps", *["discounts"] * ("gamma" in option)):
            assert_same(getattr(out, name), getattr(fresh, name), name)
