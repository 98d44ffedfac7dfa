"""An episode also ends where obs is not the previous next_obs, and where the episode id changes."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch

from gpureplay import Feed, Field, Frames, Hindsight, Keys, Mix, ReplayBuffer
from tests.behaviour.helpers import everything, filled, not_interpreted, transitions

OBS, REWARDS = [0, 1, 50, 51], [1, 1, 100, 100]


def reset_without_a_flag():
    steps = transitions(OBS, reward=REWARDS)
    del steps["truncated"]
    return steps


def part(steps, index):
    return {name: part(value, index) if type(value) is dict else value[index] for name, value in steps.items()}


def steps_covered(buffer):
    return everything(buffer, n_step=3, gamma=1).steps.tolist()


def episodes_of(buffer):
    return [episode.ids.tolist() for episode in buffer.episodes()]


def one_by_one(buffer, steps):
    for t in range(4):
        buffer.add(part(steps, t))


def with_reads_between(buffer, steps):
    for t in range(4):
        buffer.add(part(steps, t))
        buffer.episode_bounds([0])


def through_a_feed(buffer, steps):
    with Feed(buffer) as feed, feed.writer() as writer:
        one_by_one(writer, steps)


WRITES = {
    "add": one_by_one,
    "add and read": with_reads_between,
    "extend": lambda buffer, steps: buffer.extend(steps),
    "two extends": lambda buffer, steps: [buffer.extend(part(steps, half)) for half in (slice(2), slice(2, 4))],
    "flat data set": lambda buffer, steps: buffer.extend_episodes(steps),
    "one item": lambda buffer, steps: buffer.extend_episodes([steps]),
    "feed": through_a_feed,
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@every_write
@pytest.mark.parametrize("frames", [None, Frames(1)], ids=["plain", "frames"])
def test_a_time_limit_without_a_flag(target, write, frames):
    write(buffer := target.replay(9, frames=frames), reset_without_a_flag())
    batch = everything(buffer, n_step=3, gamma=1)
    assert (batch["reward"].tolist(), batch["next_obs"].tolist()) == ([2, 1, 200, 100], [2, 2, 52, 52])
    assert batch.discounts.tolist() == [1] * 4  # Both episodes still bootstrap.
    assert buffer.goal_ids([0, 2], "final").tolist() == [1, 3]
    assert [each.tolist() for each in buffer.episode_bounds([0, 1])] == [[0, 0], [1, 1], [True, True]]
    assert episodes_of(buffer) == [[0, 1], [2, 3]]


@pytest.mark.tour
@pytest.mark.parametrize(
    "first_read",
    [
        lambda buffer: buffer.sample(1, among=[0], n_step=3, gamma=1).steps - 1,
        lambda buffer: next(buffer.epochs(1, among=[0], n_step=3, gamma=1)).steps - 1,
        lambda buffer: Mix([buffer], [1]).sample(64, n_step=3, gamma=1).steps.max() - 1,
        lambda buffer: buffer.episode_bounds([0])[1],
        lambda buffer: buffer.goal_ids([0], "final"),
        lambda buffer: buffer.sample(1, among=[0], hindsight=Hindsight(torch.eq, share=1, strategy="final")).goal_ids,
        lambda buffer: next(buffer.episodes()).ids[-1],
        lambda buffer: copy.deepcopy(buffer).episode_bounds([0])[1],
    ],
    ids=["sample", "epochs", "mix", "bounds", "goals", "hindsight", "episodes", "copy"],
)
def test_whichever_read_comes_first_sees_the_break(target, first_read):
    steps = reset_without_a_flag()
    steps |= {name: {"achieved_goal": steps[name], "desired_goal": np.zeros(4, "f4")} for name in ("obs", "next_obs")}
    assert first_read(filled(target.replay(9), steps)).item() == 1


@every_write
@pytest.mark.parametrize(
    ("boundary", "expected"),
    [("inside", [[0, 1], [50, 51]]), ("cross", [[0, 1], [50, 51]]), ("pad", [[0, 1], [1, 0], [50, 51]])],
)
def test_no_window_crosses_it(target, write, boundary, expected):
    write(buffer := target.sequences(9, 2, boundary=boundary), reset_without_a_flag())
    windows = everything(buffer)["obs"].tolist()
    assert windows[: len(expected)] == expected and [1, 50] not in windows


def test_cross_windows_run_over_a_reset_that_has_a_flag(target):
    steps = transitions(OBS, truncated=[0, 1, 0, 0]) | {"episode": [0, 0, 1, 1]}
    buffer = filled(target.sequences(9, 2, boundary="cross", keys=Keys(episode="episode")), steps)
    assert everything(buffer)["obs"].tolist() == [[0, 1], [1, 50], [50, 51]]


@pytest.mark.parametrize("goes_on", [True, False])
@pytest.mark.parametrize("route", ["file", "state_dict", "pickle"])
def test_a_resumed_run_is_cut_only_if_the_env_was_reset(target, tmp_path, route, goes_on):
    saved, buffer = filled(target.replay(9), transitions([0, 1])), target.replay(9)
    if route == "file":
        saved.save(tmp_path / "saved")
        buffer = ReplayBuffer.load(tmp_path / "saved", **target.place)
    elif route == "pickle":
        buffer = pickle.loads(pickle.dumps(saved))
    else:
        buffer.load_state_dict(saved.state_dict())
    buffer.extend(transitions([2, 3] if goes_on else [50, 51]))
    assert steps_covered(buffer) == ([3, 3, 2, 1] if goes_on else [2, 1, 2, 1])


@pytest.mark.parametrize("kind", ["replay", "windows"])
def test_a_masked_step_is_a_break_only_if_the_env_has_moved(target, kind):
    def episodes(obs):
        buffer = target.replay(9) if kind == "replay" else target.sequences(9, 2, boundary="inside")
        return episodes_of(filled(buffer, transitions(obs), mask=[True, False, True, True, True]))

    assert episodes([0, 1, 2, 3, 4]) == [[0], [1, 2, 3]]
    assert episodes([0, 99, 1, 2, 3]) == [[0, 1, 2, 3]]


def test_each_env_is_compared_with_itself_across_wraps_and_writes_to_some(target):
    buffer = target.replay(12, num_envs=3)
    buffer.extend(transitions(np.arange(6)[:, None] + [0, 100, 200]))
    buffer.episode_bounds([0])
    buffer.extend(transitions([6, 70, 71]), env=0)
    buffer.add(transitions([150, 206]), env=range(1, 3))
    observed = [episode["obs"].tolist() for episode in buffer.episodes()]
    assert observed == [[5, 6], [70, 71], [103, 104, 105], [150], [203, 204, 205, 206]]


@pytest.mark.parametrize("kind", ["replay", "windows"])
@pytest.mark.parametrize("width", [1, 3, 64, 1031, 9000])
def test_one_bit_at_either_end_of_any_leaf_is_a_break(target, kind, width):
    path = {"wide": np.random.default_rng(0).integers(0, 256, (13, width), np.uint8), "small": np.arange(13)}
    steps = {"obs": part(copy.deepcopy(path), slice(-1)), "next_obs": part(path, slice(1, None))}
    steps["obs"]["wide"][3, 0] ^= 1
    steps["obs"]["wide"][6, -1] ^= 128
    steps["obs"]["small"][9] ^= 1 << 40
    buffer = target.replay(12) if kind == "replay" else target.sequences(12, 2, boundary="pad")
    for piece in (slice(6), slice(6, 12)):
        buffer.extend(part(steps, piece))
    assert episodes_of(buffer) == np.arange(12).reshape(4, 3).tolist()


@not_interpreted
@every_write
def test_values_are_compared_as_stored_and_bit_by_bit(target, write):
    def episodes(obs, next_obs, **options):
        write(buffer := target.replay(9, **options), {"obs": np.array(obs), "next_obs": np.array(next_obs)})
        return [len(ids) for ids in episodes_of(buffer)]

    assert episodes([0, np.nan, 0.0, 1], [np.nan, -0.0, 1, 2]) == [2, 2]
    assert episodes([0.0, 1, 50, 51], [[1.0], [2], [51], [52]]) == [2, 2]
    for field in (Field(store=torch.float16), Field(quantize=(0, 255))):
        assert episodes([0, 1.0001, 50, 51], [1.0, 2, 51, 52], fields={"obs": field, "next_obs": field}) == [2, 2]


@not_interpreted
@pytest.mark.parametrize("kind", ["replay", "windows"])
@pytest.mark.parametrize("dims", [(1, 1), (1, 0), (0, 2)], ids=str)
@pytest.mark.parametrize(
    "holder", [np.ascontiguousarray, lambda array: torch.tensor(array.copy())], ids=["np", "torch"]
)
def test_leaves_with_a_batch_dim_are_compared_row_by_row(target, kind, dims, holder):
    path = np.random.default_rng(0).random((7, 2, 3, 4), np.float32)  # This is [T, E, layers, H].
    rows = {"obs": path[:-1].copy(), "next_obs": path[1:]}
    rows["obs"][2, 0, -1, -1] = rows["obs"][3, 1, 1, 0] = -1
    options = {"num_envs": 2, "fields": {name: Field(batch_dim=dim) for name, dim in zip(rows, dims, strict=True)}}
    buffer = target.replay(12, **options) if kind == "replay" else target.sequences(12, 2, boundary="pad", **options)
    for piece in (slice(3), slice(3, 6)):
        given = zip(rows.items(), dims, strict=True)
        buffer.extend({name: holder(np.moveaxis(value[piece], 1, 1 + dim)) for (name, value), dim in given})
    assert [len(ids) for ids in episodes_of(buffer)] == [2, 4, 3, 3]


def test_leaves_that_the_two_do_not_share_in_one_form_are_left_out(target):
    t = np.arange(4)
    obs = {"x": np.float32(OBS), "only_here": t * 7, "wide": t * 7, "rounded": np.float32(t * 7)}
    next_obs = {"x": obs["x"] + 1, "only_there": t, "wide": np.stack([t, t], 1), "rounded": np.float64(t)}
    assert episodes_of(filled(target.replay(9), {"obs": obs, "next_obs": next_obs})) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (np.float64, {}),
        (np.float32, {"obs": Field(store=torch.float16)}),
        ("f4", {"next_obs": Field(quantize=(0, 255))}),
    ],
    ids=["dtype", "store", "quantize"],
)
def test_observations_that_only_their_stored_forms_keep_from_being_compared_are_refused(
    target, tmp_path, dtype, fields
):
    steps = transitions(OBS, reward=REWARDS) | {"next_obs": np.add(OBS, 1).astype(dtype)}
    buffer = filled(target.replay(9, fields=fields), steps)
    windows = filled(target.sequences(9, 2, boundary="cross", fields=fields), steps)
    assert len(buffer.sample(2, gamma=1).ids) == 2
    for read in (lambda: buffer.get([0], n_step=3, gamma=1), buffer.episodes, lambda: windows.sample(1)):
        with pytest.raises(ValueError, match=r"(?s)cannot be compared.*keys=Keys\(next_obs=None\)") as refusal:
            read()
    buffer.save(tmp_path / "saved")
    mended = target.replay(9, fields=eval(re.search("fields=(.*)", str(refusal.value))[1]))
    mended.extend_episodes(tmp_path / "saved")
    assert episodes_of(mended) == [[0, 1], [2, 3]]
    uncompared = type(buffer).load(tmp_path / "saved", **target.place, keys=Keys(next_obs=None))
    assert episodes_of(uncompared) == [[0, 1, 2, 3]]


def test_frames_keep_their_own_choice_of_leaves(target):
    steps = {"obs": {"pixels": OBS, "noisy": [7] * 4}, "next_obs": {"pixels": np.add(OBS, 1), "noisy": [8] * 4}}
    assert episodes_of(filled(target.replay(9, frames=Frames(1, leaves=["pixels"])), steps)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("kind", ["replay", "windows"])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("goes_on", [True, False])
def test_an_update_moves_no_boundary_not_even_the_one_after_the_newest_row(target, kind, resumes, goes_on):
    buffer = target.replay(9) if kind == "replay" else target.sequences(9, 1, boundary="inside")
    buffer.extend(transitions(OBS))
    shape = (4,) if kind == "replay" else (4, 1)
    for next_obs in ([9, 9, 9, 9], [7, 50, 7, 80]):
        buffer.update(range(4), {"obs": np.reshape([0.0, 5, 50, 5], shape), "next_obs": np.reshape(next_obs, shape)})
    buffer = pickle.loads(pickle.dumps(buffer)) if resumes else buffer
    buffer.extend(transitions([52, 53] if goes_on else [80, 81]))
    assert episodes_of(buffer) == ([[0, 1], [2, 3, 4, 5]] if goes_on else [[0, 1], [2, 3], [4, 5]])
    assert everything(buffer)["next_obs"].flatten().tolist()[:4] == [7, 50, 7, 80]
    moved = target.replay(9)
    moved.extend_episodes(buffer)
    assert episodes_of(moved) == episodes_of(buffer)


# Episode ids


@every_write
@pytest.mark.parametrize("kind", ["replay", "windows", "stacks"])
def test_an_episode_id_cuts_rows_without_flags_or_next_obs(target, write, kind):
    steps, keys = {"obs": np.array(OBS), "episode_index": np.array([0, 0, 1, 1])}, Keys(episode="episode_index")
    options = {"keys": keys, "frames": Frames(2, stacked=False) if kind == "stacks" else None}
    buffer = target.replay(9, **options) if kind == "replay" else target.sequences(9, 2, boundary="cross", **options)
    write(buffer, steps)
    assert episodes_of(buffer) == [[0, 1], [2, 3]]
    if kind != "replay":
        expected = [[0, 1], [50, 51]] if kind == "windows" else [[[0, 0], [0, 1]], [[50, 50], [50, 51]]]
        assert everything(buffer)["obs"].tolist() == expected


@not_interpreted
@pytest.mark.parametrize(
    "ids",
    [
        np.array([False, False, True, True]),
        np.uint8([[255], [255], [0], [0]]),
        np.array([0, 0, 2**40, 2**40]),
        np.array([0.25, 0.25, np.nan, np.nan]),
        np.array([1j, 1j, 2j, 2j]),
        torch.tensor([3, 3, 1, 1], dtype=torch.bfloat16),
    ],
    ids=lambda ids: str(ids.dtype),
)
@pytest.mark.parametrize("write", [WRITES[name] for name in ("add", "flat data set")], ids=["add", "flat data set"])
def test_an_episode_id_may_have_any_dtype_and_be_nested(target, write, ids):
    write(buffer := target.replay(9, keys=Keys(episode=("info", "run"))), {"info": {"run": ids}})
    assert episodes_of(buffer) == [[0, 1], [2, 3]]


def test_an_episode_id_must_exist_be_one_plain_number_and_stay(target):
    keys = Keys(episode="run")
    for step, options, message in [
        ({"x": 0}, {}, "Keys.episode needs field 'run'"),
        ({"run": [0, 1]}, {}, "'run' must have one value a row"),
        ({"run": 0}, {"fields": {"run": Field(store=torch.int8)}}, "'run' is the episode"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.replay(9, keys=keys, **options).add(step)
    with pytest.raises(ValueError, match="'run' cannot be updated"):
        filled(target.replay(9, keys=keys), {"run": [0]}).update([0], {"run": [1]})


# Sums


@pytest.mark.tour
def test_further_fields_are_summed_as_the_reward_is(target):
    steps = transitions(OBS, reward=REWARDS) | {"cost": np.ones(4, np.int64), "plain": np.ones(4, "f4")}
    steps |= {"parts": {"speed": np.float64(REWARDS), "joints": np.arange(44).reshape(4, 11), "none": np.zeros((4, 0))}}
    buffer = filled(target.replay(9, keys=Keys(sums=["cost", "parts", "reward"]), offload=["parts"]), steps)
    batch = buffer.get([0, 1, 2, 99], n_step=3, gamma=0.5)
    assert batch["cost"].dtype == batch["parts"]["speed"].dtype == torch.float32
    assert (batch["cost"].tolist(), batch["plain"].tolist()) == ([1.5, 1, 1.5, 0], [1, 1, 1, 0])
    assert batch["parts"]["speed"].tolist() == batch["reward"].tolist() == [1.5, 1, 150, 0]
    assert batch["parts"]["joints"][0].tolist() == (np.arange(11) + np.arange(11, 22) / 2).tolist()
    only = buffer.get([0], n_step=3, gamma=0.5, fields=[("parts", "speed")])
    assert (only["parts"]["speed"].tolist(), only.discounts.tolist()) == ([1.5], [0.25])
    assert buffer.get([0], gamma=0.5)["cost"].tolist() == [1]


@not_interpreted
def test_dozens_of_fields_can_be_summed(target):
    costs = {str(index): np.full(3, index) for index in range(40)}
    buffer = filled(target.replay(9, keys=Keys(sums=["costs"], reward=None)), {"costs": costs, "terminated": [0] * 3})
    batch = buffer.get([0], n_step=3, gamma=1)
    assert [batch["costs"][name].item() for name in costs] == [*range(0, 120, 3)]


def test_sums_that_cannot_be_are_refused_by_name(target):
    step = {"obs": 0.0, "terminated": False, "cost": 1.0, "wave": 1j}
    for options, message in [
        ({"keys": Keys(sums=["costs"])}, "Keys.sums needs field 'costs'"),
        ({"keys": Keys(sums=["obs"])}, "'obs' belongs to Keys.obs"),
        ({"keys": Keys(sums=["terminated"])}, "'terminated' belongs to Keys.terminated"),
        ({"keys": Keys(sums=["wave"])}, "'wave' is in Keys.sums"),
        ({"keys": Keys(sums="cost"), "fields": {"cost": Field(store=torch.float16)}}, "'cost' is in Keys.sums"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            target.replay(9, **options).add(step)
    for sums in (3, {"cost": 1}, [None]):
        with pytest.raises(TypeError, match=r"Keys\.sums"):
            Keys(sums=sums)
    with pytest.raises(ValueError, match="one sums"):
        Mix([target.replay(9, keys=Keys(sums=["cost"])), target.replay(9, keys=Keys(sums=[]))], [1, 1])


@pytest.mark.parametrize("later", [np.nan, np.inf])
@pytest.mark.parametrize(("gamma", "discount"), [(1, 0), (0, 1)])
def test_steps_that_a_discount_of_zero_leaves_out_may_hold_anything(target, gamma, discount, later):
    steps = transitions([0, 1, 2], reward=[1, later, 1]) | {"discount": [discount, later, 1], "cost": [2, later, 1]}
    buffer = filled(target.replay(9, keys=Keys(discount="discount", sums=["cost"])), steps)
    batch = buffer.get([0], n_step=3, gamma=gamma)
    assert (batch["reward"].item(), batch["cost"].item(), batch.discounts.item()) == (1, 2, 0)
    assert not buffer.get([1], n_step=3, gamma=gamma)["reward"].isfinite().item()


@pytest.mark.parametrize("layered", ["obs", "next_obs"])
def test_observations_are_compared_when_only_one_of_the_two_has_a_batch_dim(target, layered):
    buffer = target.sequences(8, 3, boundary="inside", fields={layered: Field(batch_dim=1)})
    seen = torch.arange(9 * 2 * 4.0).view(9, 2, 4)
    steps = {"obs": seen[:-1].clone(), "next_obs": seen[1:]}
    steps["obs"][5, 1, 3] = -1
    buffer.extend(steps | {layered: steps[layered].transpose(0, 1)})
    assert buffer.episode_bounds(range(8))[0].tolist() == [0] * 5 + [5] * 3
