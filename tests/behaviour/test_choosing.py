"""`uniform=True`, `replace=False` and `epochs`."""

import itertools
import random

import numpy as np
import pytest
import torch

from gpureplay import EmptyBufferError, Image, Prioritized
from tests.behaviour.frequencies import assert_frequencies
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled, numbered


def rows(target, **options):
    """Ids 0, 1, 2, 3 and 5, in two envs of unequal length."""
    buffer = target.replay(8, num_envs=2, **options)
    priorities = np.array([[0, 1], [2, 50], [0, 9]]) if options else None
    return filled(buffer, numbered(3, 2), mask=np.arange(6).reshape(3, 2) != 4, priorities=priorities)


def windows(target, **options):
    """Windows 0, 1, 2, 3 and 5."""
    buffer, steps = (
        target.sequences(8, 2, boundary="inside", **options),
        numbered(7) | {"terminated": np.arange(7) == 4},
    )
    return filled(buffer, steps, priorities=[0, 1, 2, 50, 7, 9, 7] if options else None)


IDS = [0, 1, 2, 3, 5]
both_kinds = pytest.mark.parametrize("make", [rows, windows])


@both_kinds
def test_uniform_ignores_priorities_and_draws_as_a_buffer_without_them(target, make):
    buffer, plain = make(target, priority=PROPORTIONAL), make(target)
    size = target.scaled(3000, at_least=20)
    batch = buffer.sample(size, uniform=True, beta=1.0)
    assert_same(batch, plain.sample(size))
    assert batch.weights.tolist() == [1] * size
    assert_frequencies(batch.ids.tolist(), IDS)
    assert 0 not in buffer.sample(20).ids.tolist()  # and priorities go on as before


def assert_fair(draw, count, size=3):
    """Each place is uniform, and so is each ordered pair of places."""
    draws = [draw() for _ in range(count)]
    for place in range(size):
        assert_frequencies([each[place] for each in draws], IDS)
    for left, right in itertools.combinations(range(size), 2):
        assert_frequencies([(each[left], each[right]) for each in draws], list(itertools.permutations(IDS, 2)))


@pytest.mark.parametrize("way", ["rows", "windows", "among", "epochs"])
def test_draws_without_replacement_are_fair_to_rows_and_to_pairs(target, way):
    if target.is_slow:
        pytest.skip("too many draws for this target")
    buffer, count = (
        (windows if way == "windows" else rows)(target, priority=PROPORTIONAL),
        target.scaled(3000, at_least=500),
    )
    options = {"among": target.tensor(IDS)} if way == "among" else {}
    if way == "epochs":
        passes = buffer.epochs(3, count, drop_last=True, fields=[])
        assert_fair(lambda: next(passes).ids.tolist(), count)
    else:
        assert_fair(lambda: buffer.sample(3, uniform=True, replace=False, fields=[], **options).ids.tolist(), count)


def test_those_tests_reject_biased_samplers():
    rng = random.Random(0)

    def rotated():  # each place is uniform, but neighbours stay neighbours
        return np.roll(IDS, rng.randrange(5)).tolist()

    def affine():  # no pair is left out either, but some come twice as often
        step, start = rng.choice([1, 1, 2, 3, 4]), rng.randrange(5)
        return [IDS[(start + step * place) % 5] for place in range(3)]

    def naive_shuffle():
        order = IDS.copy()
        for place in range(5):
            other = rng.randrange(5)
            order[place], order[other] = order[other], order[place]
        return order

    assert_fair(lambda: rng.sample(IDS, 3), 3000)
    for biased in (rotated, affine, naive_shuffle, lambda: rng.choices(IDS, k=3), lambda: sorted(rng.sample(IDS, 3))):
        with pytest.raises(AssertionError):
            assert_fair(biased, 3000)


def test_gaps_between_distinct_rows_are_uniform_in_a_larger_buffer(target):
    if target.is_slow:
        pytest.skip("too many draws for this target")
    buffer = filled(target.replay(9973), numbered(9973))
    ids = np.array(buffer.sample(9973, replace=False).ids.tolist())
    assert sorted(ids) == list(range(9973))
    for distance in (1, 2, 256):
        assert_frequencies(((ids[distance:] - ids[:-distance]) % 9973 * 50 // 9973).tolist(), range(50))


def test_one_seed_gives_the_same_distinct_rows_on_every_backend(target):
    buffer = filled(target.replay(100), numbered(100))
    assert buffer.sample(6, replace=False).ids.tolist() == [2, 90, 94, 83, 7, 19]
    assert next(buffer.epochs(6)).ids.tolist() == [63, 31, 68, 27, 37, 33]


@both_kinds
def test_too_few_rows_are_nothing_to_draw(target, make):
    buffer, twin = make(target), make(target)
    with pytest.raises(EmptyBufferError, match=r"replace=False needs 6 .*has 5"):
        buffer.sample((2, 3), replace=False)
    with pytest.raises(EmptyBufferError, match="among has 2 ids"):
        buffer.sample(3, replace=False, among=[0, 1])
    assert_same(buffer.sample(5, replace=False), twin.sample(5, replace=False))
    with pytest.raises(EmptyBufferError, match="replace=False needs 6"):
        buffer.sample(6, replace=False)
    assert_same(buffer.sample(2), twin.sample(2))


def test_with_priorities_it_needs_uniform(target):
    buffer = rows(target, priority=Prioritized())
    for read in (buffer.sample, buffer.batches):
        with pytest.raises(ValueError, match="needs uniform=True"):
            read(2, replace=False)


@both_kinds
def test_each_pass_gives_every_id_once(target, make):
    buffer = make(target, priority=PROPORTIONAL)
    passes = buffer.epochs(2, 3)
    assert len(passes) == 9 and iter(passes) is passes
    batches = list(passes)
    assert [len(batch.ids) for batch in batches] == [2, 2, 1] * 3
    orders = [torch.cat([batch.ids for batch in batches[at : at + 3]]).tolist() for at in (0, 3, 6)]
    assert [sorted(order) for order in orders] == [IDS] * 3 and len(set(map(tuple, orders))) > 1
    assert_same(batches[0], buffer.get(batches[0].ids))
    assert [len(batch.ids) for batch in buffer.epochs(2, 2, drop_last=True)] == [2] * 4


def test_a_pass_keeps_to_the_ids_of_its_call(target):
    buffer = filled(target.replay(4), numbered(4))
    passes, some = buffer.epochs(4), buffer.epochs(9, among=[[3, 1], [3, 99]])
    buffer.add({"x": 4})
    assert [sorted(next(each).ids.tolist()) for each in (passes, some)] == [[1, 2, 3], [1, 3]]


def test_epochs_take_shapes_and_the_options_of_get(target):
    buffer = filled(target.replay(5), {"x": np.ones((5, 2, 2), np.uint8), "reward": 1, "terminated": False})
    options = {"images": {"x": Image(dtype=torch.float32, scale=2)}, "gamma": 0.5}
    for batch in buffer.epochs((2, 1), drop_last=True, fields=iter(["x"]), **options):
        assert_same(batch, {"x": torch.full((2, 1, 2, 2), 2.0)})
        assert batch.discounts.tolist() == [[0.5]] * 2
    out = buffer.get([0, 1])
    assert [batch is out for batch in buffer.epochs(2, out=out)] == [True, True, False]


def test_epochs_of_nothing_and_of_bad_arguments(target):
    assert list(target.replay(2).epochs(2, 3)) == []
    buffer, twin = rows(target), rows(target)
    for arguments, options, message in [
        ([(2, 2)], {}, "need drop_last=True"),
        ([0], {}, "batch_size"),
        ([2, -1], {}, "count"),
        ([2], {"fields": ["y"]}, "field 'y'"),
        ([2], {"beta": 1}, "beta"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.epochs(*arguments, **options)
    assert_same(buffer.sample(4), twin.sample(4))
    assert len(buffer.epochs(2, among=[])) == len(buffer.epochs(2, 0)) == len(buffer.epochs(6, drop_last=True)) == 0
