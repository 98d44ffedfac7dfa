"""`epochs` and `episodes` give only the rows that are live at their turn."""

import tracemalloc

import numpy as np
import pytest
import torch

from tests.behaviour.helpers import PROPORTIONAL, filled, not_interpreted, numbered
from tests.gpu.helpers import no_waits

EVICTIONS = {  # Each takes rows 0 to 4 out of a full buffer of 12.
    "add": lambda buffer: [buffer.add({"x": x}) for x in range(12, 17)],
    "extend": lambda buffer: buffer.extend(numbered(5, start=12)),
    "extend_episodes": lambda buffer: buffer.extend_episodes([numbered(5, start=12)]),
    "keep_newest": lambda buffer: buffer.keep_newest(7),
    "load_state_dict": lambda buffer: buffer.load_state_dict(
        filled(type(buffer)(12, device="cpu"), numbered(17)).state_dict()
    ),
}


def ids_of(batches):
    assert all(batch.mask.all() for batch in batches)
    return [row for batch in batches for row in batch.ids.view(-1).tolist()]


@pytest.mark.parametrize("evict", EVICTIONS.values(), ids=EVICTIONS)
@pytest.mark.parametrize("asks_len", [False, True])
def test_later_ids_fill_the_places_of_evicted_ones(target, evict, asks_len):
    buffer, twin = (filled(target.replay(12), numbered(12)) for _ in range(2))
    passes, order = buffer.epochs(3, 2), ids_of(list(twin.epochs(3, 2)))
    assert ids_of([next(passes)]) == order[:3]
    evict(buffer)
    expected = [[row for row in part if row >= 5] for part in (order[3:12], order[12:])]
    expected = [part[at : at + 3] for part in expected for at in range(0, len(part), 3)]
    assert not asks_len or len(passes) == 1 + len(expected)
    assert [next(passes)["x"].tolist() for _ in expected] == expected
    assert list(passes) == [] and len(passes) == 1 + len(expected)


@pytest.mark.parametrize(
    ("size", "drop_last", "shapes"),
    [
        (3, False, [(3,), (3,), (1,)]),
        (3, True, [(3,)] * 2),
        ((2, 2), False, [(2, 2), (1, 3)]),
        ((2, 2), True, [(2, 2)]),
    ],
)
def test_the_last_batch_of_a_pass_that_has_lost_rows(target, size, drop_last, shapes):
    buffer = filled(target.replay(12), numbered(12))
    out = buffer.sample(size)
    passes = buffer.epochs(size, 2, drop_last=drop_last, out=out)
    buffer.keep_newest(7)
    assert len(passes) == 2 * len(shapes)
    for _ in range(2):
        seen = []
        for shape in shapes:
            batch = next(passes)
            assert batch.ids.shape == shape and (batch is out) == (shape == shapes[0])
            seen += ids_of([batch])
        assert len(set(seen)) == len(seen) and min(seen) >= 5
    assert next(passes, None) is None


@not_interpreted
@pytest.mark.parametrize("windows", [False, True])
def test_a_write_before_every_batch(target, windows):
    buffer = target.sequences(60, 2, boundary="inside", num_envs=2) if windows else target.replay(60, num_envs=2)
    buffer.extend(numbered(30, 2))
    at_first, seen = set(buffer.ids().tolist()), []
    for batch in buffer.epochs(2, among=range(-5, 70)):
        assert set(ids_of([batch])) <= at_first & set(buffer.ids().tolist())
        seen += ids_of([batch])
        buffer.extend(numbered(3), env=0)
    assert len(set(seen)) == len(seen) and set(seen) >= at_first & set(buffer.ids().tolist())


def test_passes_end_once_all_their_rows_are_gone(target):
    assert list(target.replay(4).epochs(2, among=[0])) == []
    buffer = filled(target.replay(4), numbered(4))
    passes = buffer.epochs(2, 1000)
    next(passes)
    buffer.clear()
    assert next(passes, None) is None and len(passes) == 1


@pytest.mark.needs("gpu")
@pytest.mark.tour
def test_epochs_wait_only_after_rows_were_written(target):
    buffer = filled(target.replay(12, priority=PROPORTIONAL), numbered(12))
    passes = buffer.epochs(4, 5)

    def learn():
        batch = next(passes)
        buffer.update_priorities(batch.ids, 2.0)
        buffer.update(batch.ids, {"x": batch["x"]})
        return len(passes)

    learn()
    with no_waits():
        assert [learn() for _ in range(4)] == [15] * 4
    buffer.keep_newest(8)
    learn()
    with no_waits():
        learn()


@pytest.mark.needs("gpu")
@pytest.mark.tour
def test_rows_that_a_replayed_graph_evicts_are_left_out(target):
    buffer, steps = target.replay(6), {"x": target.tensor([0, 1]), "terminated": target.tensor([False, True])}
    for _ in range(3):
        buffer.extend(steps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffer.extend(steps)
    passes, episodes = buffer.epochs(2), buffer.episodes()
    assert next(episodes).ids.tolist() == [0, 1] and next(episodes).ids.tolist() == [2, 3]
    graph.replay()
    assert sorted(ids_of([next(passes), next(passes)])) == [2, 3, 4, 5]
    graph.replay()
    graph.replay()
    assert list(passes) == list(episodes) == []


@pytest.mark.parametrize("windows", [False, True])
def test_episodes_that_were_read_ahead_are_not_given_stale(target, windows):
    buffer = target.sequences(40, 1, boundary="inside") if windows else target.replay(40)
    buffer.extend(numbered(40) | {"terminated": np.arange(40) % 2 == 1})
    episodes = buffer.episodes()
    assert [next(episodes)["x"].tolist() for _ in range(4)][-1] == [6, 7]
    buffer.update([8], {"x": [[-8]] if windows else [-8]})
    assert [next(episodes)["x"][0].item() for _ in range(4)] == [-8, 10, 12, 14]
    buffer.keep_newest(21)
    assert [episode["x"].tolist() for episode in episodes] == [[19]] + [[x, x + 1] for x in range(20, 40, 2)]


@pytest.mark.needs("cpu")
def test_episodes_of_one_row_take_bounded_memory(target):
    buffer = filled(target.replay(100_000), numbered(100_000) | {"terminated": True})
    next(buffer.episodes())
    tracemalloc.start()
    try:
        assert all(episode["x"] == x for x, episode in zip(range(1000), buffer.episodes(), strict=False))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_episodes_longer_than_a_search_for_their_end(target):
    lengths = [1, 272, 273, 1, 1, 900, 2]
    buffer = target.replay(1450)
    buffer.extend_episodes(numbered(1450), ends=np.cumsum(lengths))
    assert [len(episode.ids) for episode in buffer.episodes()] == lengths
