"""`horizon=` and `short=`: which rows are drawn, and what still goes by live rows."""

import copy
import pickle

import numpy as np
import pytest
import torch

from gpureplay import CheckpointError, EmptyBufferError, Feed, Frames, Hindsight, Keys, Mix, ReplayBuffer
from gpureplay._moving import destination
from gpureplay_kernels.compat.torch import TAKES_OPERATORS
from tests.behaviour.helpers import PROPORTIONAL, advised_keys, filled, transitions

# Rows 0 to 3 terminate, 4 and 5 are truncated, 6 to 9 end with a jump, 10 terminates, and 11 to 14 go on.
T = np.arange(15)
STEPS = transitions(T + 100 * (T > 9), terminated=np.isin(T, [3, 10]), truncated=T == 5)
DRAWABLE = {"never": [0, 1, 6, 7, 11, 12], "terminated": [0, 1, 2, 3, 6, 7, 10, 11, 12], "ended": [*range(13)]}
every_short = pytest.mark.parametrize("short", DRAWABLE)


def example(target, short, **options):
    return filled(target.replay(16, horizon=3, short=short, **options), STEPS)


def drawn(batch):
    return sorted(set(batch.ids.view(-1).tolist()))


@every_short
@pytest.mark.parametrize("priority", [None, PROPORTIONAL], ids=["uniform", "prioritized"])
def test_every_draw_covers_exactly_the_drawable_rows(target, short, priority):
    buffer, expected = example(target, short, priority=priority), DRAWABLE[short]
    assert buffer.ids().tolist() == expected
    assert buffer.ids(newest=4).tolist() == [11, 12]
    for options in [{}, {"uniform": True}, {"among": T}, {"by": "episode", "uniform": True}]:
        assert drawn(buffer.sample(300, **options)) == expected
    for among in (None, T):
        assert drawn(buffer.sample(len(expected), uniform=True, replace=False, among=among)) == expected
        assert sorted(torch.cat([batch.ids for batch in buffer.epochs(4, among=among)]).tolist()) == expected
    assert len(buffer) == 15 and buffer.get(T).mask.all()
    assert [len(episode.ids) for episode in buffer.episodes()] == [4, 2, 4, 1, 4]


@every_short
def test_a_seed_gives_the_same_rows_on_every_backend(target, short):
    steps = {name: np.stack([value, value[::-1]], 1) for name, value in STEPS.items() if name != "next_obs"}
    options = {"num_envs": 2, "horizon": 3, "short": short, "seed": 0}
    buffers = filled(target.replay(24, **options), steps), filled(ReplayBuffer(24, device="cpu", **options), steps)
    for options in [{}, {"replace": False}, {"by": "episode"}, {"among": range(30)}]:
        ours, expected = (buffer.sample(6, **options).ids.tolist() for buffer in buffers)
        assert ours == expected


def test_an_n_step_row_is_cut_short_only_by_a_termination(target):
    batch = example(target, "terminated").sample(200, n_step=3, gamma=0.5)
    assert batch.discounts[batch.steps < 3].tolist() == [0] * int((batch.steps < 3).sum()) != []


def test_a_priority_counts_from_the_moment_that_its_row_can_be_drawn(target):
    buffer = example(target, "ended", priority=PROPORTIONAL)
    buffer.update_priorities(T, np.isin(T, [0, 13, 14]) * np.where(T == 13, 2, 1))
    buffer.update([14], {"reward": [7]})
    assert buffer.priorities([13, 14]).tolist() == [2, 1] and buffer.get([14])["reward"].tolist() == [7]
    assert drawn(buffer.sample(12)) == [0]
    buffer.add(transitions(115), priorities=0)
    assert sorted(buffer.sample(12).ids.tolist()) == [0] * 4 + [13] * 8
    buffer.end_episodes()
    assert sorted(buffer.sample(12).ids.tolist()) == [0] * 3 + [13] * 6 + [14] * 3


@every_short
def test_episodes_that_are_written_in_several_blocks_stay_whole(target, short, monkeypatch):
    monkeypatch.setattr(destination, "CHUNK_ITEMS", 2)
    buffer = target.replay(16, horizon=3, short=short)
    write = type(buffer._store).write

    def write_after_a_draw(store, *arguments):
        write(store, *arguments)
        store.ring.list_episodes()  # Another thread's draw by episode would do this between two blocks.

    monkeypatch.setattr(type(buffer._store), "write", write_after_a_draw)
    buffer.extend_episodes(STEPS)
    expected = DRAWABLE[short] + [13, 14] * (short == "ended")
    assert drawn(buffer.sample(300)) == drawn(buffer.sample(300, by="episode")) == expected


def test_a_horizon_beyond_every_episode_draws_only_those_that_are_over(target):
    buffer = filled(target.replay(16, horizon=2**31 - 1), STEPS)
    assert drawn(buffer.sample(200)) == [*range(11)]


@pytest.mark.filterwarnings("ignore:.*spare:RuntimeWarning")
def test_rows_that_lose_their_frames_are_not_drawn(target):
    buffer = target.replay(24, horizon=2, short="never", frames=Frames(2, stacked=False, spare=0))
    for t in range(30):
        buffer.add(transitions(t, terminated=t % 3 == 2))
    assert len(buffer) < 24
    assert drawn(buffer.sample(300)) == [t for t in range(30 - len(buffer), 30) if t % 3 != 2]


def test_goals_may_be_rows_that_cannot_be_drawn(target):
    place = torch.arange(6.0)
    seen = [{"achieved_goal": at, "desired_goal": -1.0} for at in (place[:-1], place[1:])]
    buffer = filled(target.replay(8, horizon=3), {"obs": seen[0], "next_obs": seen[1], "reward": 0.0})
    batch = buffer.sample(64, hindsight=Hindsight(torch.sub, share=1, strategy="final"))
    assert drawn(batch) == [0, 1, 2] and batch["obs", "desired_goal"].tolist() == [5] * 64


def test_each_buffer_of_a_mix_keeps_its_own_horizon(target):
    batch = Mix([example(target, "never"), example(target, "terminated")], [1, 1]).sample(400)
    assert [sorted(set(ids.tolist())) for ids in batch.ids.view(2, -1)] == [DRAWABLE["never"], DRAWABLE["terminated"]]


def test_a_feed_waits_for_a_row_that_can_be_drawn(target):
    with Feed(target.replay(8, horizon=3), min_size=2) as feed, feed.writer() as writer:
        writer.extend(transitions([0, 1]))
        with pytest.raises(TimeoutError, match="horizon=3"):
            feed.sample(8, timeout=0.05)
        writer.end_episodes()
        assert drawn(feed.sample(64, timeout=60)) == [0, 1]


@pytest.mark.needs("cpu")
@pytest.mark.skipif(not TAKES_OPERATORS, reason="operators need torch 2.11")
def test_a_compiled_sample_keeps_to_the_horizon(target):
    sample = torch.compile(lambda buffer: buffer.sample(200).ids, backend="eager", fullgraph=True)
    assert len(set(sample(filled(target.replay(16), STEPS)).tolist())) == 15
    assert sorted(set(sample(example(target, "never")).tolist())) == DRAWABLE["never"]


@pytest.mark.parametrize(
    ("short", "reason"), [("ended", ", and none is over"), ("terminated", ", and none has terminated"), ("never", "")]
)
def test_the_error_for_nothing_to_draw_names_the_horizon(target, short, reason):
    buffer = filled(target.replay(8, horizon=3, short=short), transitions([0, 1]))
    assert f"horizon=3, short='{short}'" in repr(buffer)
    for options in [{}, {"by": "episode"}, {"replace": False}]:
        with pytest.raises(EmptyBufferError, match=f"no episode has the 3 live rows that horizon=3 needs{reason}$"):
            buffer.sample(2, **options)
    buffer.add(transitions(2))
    with pytest.raises(EmptyBufferError, match="needs 2 rows that can be drawn with horizon=3, and the buffer has 1"):
        buffer.sample(2, replace=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"horizon": 2.5}, "horizon"),
        ({"horizon": 2, "short": "pad"}, "short must be one of"),
        ({"horizon": 2, "short": ["ended"]}, "short must be one of"),
        ({"short": "never"}, "needs horizon=n"),
        ({"horizon": 5, "short": "never", "num_envs": 2}, "capacity=10"),
    ],
)
def test_bad_options_are_refused(target, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        target.replay(8, **options)


READS = {
    "sample": lambda buffer: buffer.sample(2),
    "among": lambda buffer: buffer.sample(2, among=[0]),
    "ids": lambda buffer: buffer.ids(),
    "epochs": lambda buffer: buffer.epochs(2),
    "epochs among": lambda buffer: buffer.epochs(2, among=[0]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reads_of_the_drawable_rows_are_refused_while_episodes_are_in_doubt(target, read):
    for steps, short, message in [
        ({"obs": T, "done": T == 3}, "ended", "'done' may end episodes"),
        (transitions(2 * T), "ended", "no stream"),
        ({"obs": T, "truncated": T == 3}, "terminated", "no field 'terminated'"),
    ]:
        buffer = filled(target.replay(16, horizon=3, short=short), steps)
        with pytest.raises(ValueError, match=message):
            read(buffer)
        assert len(buffer) == 15 and buffer.get(T).mask.all()


def test_loading_with_other_keys_changes_the_drawable_rows(target, tmp_path):
    path, buffer = tmp_path / "buffer", target.replay(6, horizon=3, short="terminated")
    filled(buffer, {"obs": T[:8], "done": T[:8] == 3}).save(path)
    keys = advised_keys(buffer.ids, "only at true endings")
    assert drawn(ReplayBuffer.load(path, **target.place, keys=keys).sample(99)) == [2, 3, 4, 5]
    example(target, "never").save(path)
    loaded = ReplayBuffer.load(path, **target.place, keys=Keys(next_obs=None))
    assert drawn(loaded.sample(200)) == [0, 1, 6, 7, 8, 11, 12]


@every_short
def test_every_copy_goes_on_as_the_original_does(target, short, tmp_path):
    buffer, restored = example(target, short, priority=PROPORTIONAL), example(target, short, priority=PROPORTIONAL)
    buffer.update_priorities([13], [9])
    buffer.save(tmp_path / "buffer")
    restored.load_state_dict(buffer.state_dict())
    copies = [ReplayBuffer.load(tmp_path / "buffer", **target.place), pickle.loads(pickle.dumps(buffer)), restored]
    found = []
    for each in [buffer, copy.deepcopy(buffer), *copies]:
        each.extend(transitions([115, 116]))
        found.append((repr(each), each.ids().tolist(), each.sample(32).ids.tolist()))
    assert found == found[:1] * 5 and found[0][2].count(13) > 8


def test_a_state_with_another_horizon_or_with_wrong_steps_is_refused(target):
    buffer, plain = example(target, "ended"), filled(target.replay(16), STEPS)
    for source, into, message in [
        (plain, buffer, "horizon=None, and this buffer has 3"),
        (buffer, plain, "horizon=3, and this buffer has None"),
        (example(target, "never"), buffer, "short='never'"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            into.load_state_dict(source.state_dict())
    for name, at in [("rows.step", 2), ("rows.step", 4), ("envs.next_step", 0)]:
        state = buffer.state_dict()
        state[name][at] += 1
        with pytest.raises(CheckpointError, match="inconsistent"):
            buffer.load_state_dict(state)
    for old, new in [('"horizon":3', '"horizon":1'), ('"horizon":3', '"horizon":-1'), ('"ended"', '"pad"')]:
        state = buffer.state_dict()
        with pytest.raises(CheckpointError, match="description is invalid"):
            buffer.load_state_dict(state | {"description": state["description"].replace(old, new)})
    assert buffer.ids().tolist() == DRAWABLE["ended"]


def test_a_horizon_of_one_is_none_at_all(target):
    plain = filled(target.replay(16), STEPS).state_dict()
    assert "horizon" not in plain["description"] and "rows.step" not in plain
    assert (
        filled(target.replay(16, horizon=1, short="never"), STEPS).state_dict()["description"] == plain["description"]
    )
