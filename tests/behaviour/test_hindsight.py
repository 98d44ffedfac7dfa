"""`Hindsight`: which rows change, how, and what it composes with."""

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Hindsight, Image, Keys, Mix
from gpureplay._reads import ONLY_ZEROS
from tests.behaviour.frequencies import assert_frequencies
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled
from tests.behaviour.image_model import assert_same_numbers, expected_images

T = np.arange(8)


def steps(position=lambda t: np.stack([t, -t], -1).astype(np.float32)):
    """Two episodes of four. Row t leads from position t to t + 1, and wants to reach 50."""

    def observation(t):
        return {"achieved_goal": position(t), "desired_goal": position(t * 0 + 50), "speed": t}

    return {
        "obs": observation(T),
        "next_obs": observation(T + 1),
        "reward": -7,
        "terminated": T == 3,
        "truncated": T == 7,
    }


def distance(achieved, goal):
    return (achieved - goal)[..., 0]


def reached(achieved, goal):
    return (achieved == goal).all(-1)


def by_hand(buffer, batch, **options):
    """The batch that these rows and goals should give."""
    expected, goals = buffer.get(batch.ids, **options), buffer.get(batch.goal_ids)
    goal = goals["next_obs", "achieved_goal"].where(goals.mask[..., None], expected["obs", "desired_goal"])
    expected["obs", "desired_goal"] = expected["next_obs", "desired_goal"] = goal
    expected["reward"] = distance(expected["next_obs", "achieved_goal"], goal).where(goals.mask, -7)
    return expected


@pytest.mark.parametrize("size", [16, (4, 4)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"priority": PROPORTIONAL, "frames": Frames(1, spare=1)}], ids=["plain", "frames"]
)
def test_rows_get_a_goal_of_their_future_and_its_reward(target, size, options):
    buffer, twin = (
        filled(target.replay(8, **options), steps(), priorities=T + 1 if options else None) for _ in range(2)
    )
    calls = []
    hindsight = Hindsight(lambda *pair: calls.append(pair) or distance(*pair), share=0.5)
    for _ in range(2):  # the draws are those without hindsight
        batch, plain = buffer.sample(size, hindsight=hindsight, gamma=0.5), twin.sample(size, gamma=0.5)
        assert_same((batch.ids, batch.weights, batch.discounts), (plain.ids, plain.weights, plain.discounts))
    assert_same(batch, by_hand(buffer, batch))
    pairs = list(zip(batch.ids.flatten().tolist(), batch.goal_ids.flatten().tolist(), strict=True))
    assert all(goal == -1 or (row <= goal and row // 4 == goal // 4) for row, goal in pairs)
    assert 0 < (batch.goal_ids < 0).sum() < 16
    assert len(calls) == 2 and calls[1][0].shape == (*batch.ids.shape, 2)
    assert_same(buffer.get(T), twin.get(T))
    assert_same(batch.to("cpu").goal_ids, batch.goal_ids)


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, {-1: 0.2, 1: 0.8 / 3, 2: 0.8 / 3, 3: 0.8 / 3}),
        ({"share": 1, "strategy": "episode"}, [0, 1, 2, 3]),
        ({"share": 1, "strategy": "geometric", "gamma": 0.5}, {1: 0.5, 2: 0.25, 3: 0.25}),
        ({"share": 0}, [-1]),
    ],
    ids=str,
)
def test_share_and_strategy_are_independent_of_the_rows_drawn(target, options, chances):
    batch = filled(target.replay(8), steps()).sample(
        target.scaled(40_000, 100), hindsight=Hindsight(distance, **options), fields=[]
    )
    assert_frequencies(batch.goal_ids[batch.ids == 1].tolist(), chances)


@pytest.mark.parametrize("discount", [None, "discount"])
def test_a_terminated_function_sets_the_flag_and_the_discounts(target, discount):
    data = steps() | {"terminated": (T == 3).astype(np.float32)[:, None], "reward": -np.ones((8, 1)), "discount": T / 8}
    buffer = filled(target.replay(8, keys=Keys(discount=discount)), data)
    hindsight = Hindsight(distance, terminated=reached, share=0.7)
    for gamma in (0.5, target.tensor(0.25)):
        batch = buffer.sample((3, 8), hindsight=hindsight, gamma=gamma)
        ended = (batch.goal_ids == batch.ids).where(batch.goal_ids >= 0, batch.ids == 3)[..., None]
        assert_same(batch["terminated"], ended.float())
        multipliers = (batch.ids / 8).where(batch.ids != 3, 1)[..., None] if discount else 1
        assert_same(batch.discounts, float(gamma) * ~ended * multipliers)
        assert_same(batch["truncated"], batch.ids == 7)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("flagged", [True, False])
def test_a_discount_of_zero_at_an_ending_follows_the_terminated_function(target, flagged, dtype):
    data = steps() | {"discount": np.where(T == 3, 0, 0.5).astype(dtype), "truncated": T % 4 == 3}
    buffer = filled(
        target.replay(8, keys=Keys(discount="discount", terminated="terminated" if flagged else None)), data
    )
    hindsight = Hindsight(distance, terminated=reached, strategy="episode")
    for options in ({}, {"gamma": 0.5}, {"gamma": 0.5, "fields": ["reward"]}):
        batch = buffer.sample(64, among=[2, 3], hindsight=hindsight, **options).to("cpu")
        ended = (batch.goal_ids == batch.ids).where(batch.goal_ids >= 0, batch.ids == 3)
        expected = ~ended * torch.where(batch.ids == 3, 1, 0.5)
        assert set(expected.tolist()) == {0, 0.5, 1}
        if "fields" not in options:
            assert batch["discount"].tolist() == expected.tolist()
        if "gamma" in options:
            assert_same(batch.discounts, expected / 2)


@pytest.mark.parametrize("inference", [True, False], ids=["inference_mode", "requires_grad"])
def test_it_refills_whatever_a_plain_read_does(target, inference):
    buffer, twin = (filled(target.replay(8), steps()) for _ in range(2))
    options = {"gamma": 0.5}
    options["hindsight"] = Hindsight(lambda a, b: distance(a.cpu().numpy(), b.cpu().numpy()), terminated=reached)
    with torch.inference_mode(inference):
        batch, _ = buffer.sample(6, **options), twin.sample(6, **options)
    batch["next_obs", "desired_goal"].requires_grad_(not inference)
    buffer.sample(6, out=batch, **options)
    batch["next_obs", "desired_goal"].requires_grad_(False)
    expected = twin.sample(6, **options)
    assert_same((batch, batch.goal_ids, batch.discounts), (expected, expected.goal_ids, expected.discounts))


@pytest.mark.parametrize("fields", [["reward"], ["obs"], ["reward", ("next_obs", "desired_goal")]], ids=str)
def test_chosen_fields_are_those_of_the_whole_batch(target, fields):
    buffer, twin = (filled(target.replay(8), steps()) for _ in range(2))
    batch, whole = (
        buffer.sample(8, hindsight=Hindsight(distance), fields=fields),
        twin.sample(8, hindsight=Hindsight(distance)),
    )
    assert_same({name: batch[name] for name in fields}, {name: whole[name] for name in fields})


def test_a_refill_keeps_its_tensors_and_drops_what_it_no_longer_has(target):
    buffer, hindsight = filled(target.replay(8), steps()), Hindsight(distance)
    batch = buffer.sample(6, hindsight=hindsight)
    held = batch.goal_ids, batch["reward"], batch["obs", "desired_goal"]
    with pytest.raises(AttributeError, match="pass hindsight="):
        buffer.sample(6, out=batch).goal_ids  # noqa: B018
    buffer.sample(6, hindsight=hindsight, out=batch)
    assert all(
        a is b for a, b in zip(held, (batch.goal_ids, batch["reward"], batch["obs", "desired_goal"]), strict=True)
    )
    assert_same(batch, by_hand(buffer, batch))


@pytest.mark.parametrize("shared", [False, True])
def test_goals_that_are_images_get_their_leafs_own_shift(target, shared):
    pictures = np.random.default_rng(0).integers(256, size=(51, 4, 4), dtype=np.uint8)
    buffer, seen = filled(target.replay(8), steps(pictures.__getitem__)), []
    image = Image(shift=1, dtype=torch.float32, scale=0.5, shared=shared)
    paths = [(root, name) for root in ("next_obs", "obs") for name in ("achieved_goal", "desired_goal")]
    hindsight = Hindsight(lambda *pair: seen.extend(pair) or pair[0][:, 0, 0], share=0.6)
    batch = buffer.sample(6, hindsight=hindsight, images=dict.fromkeys(paths, image)).to("cpu")
    goals = torch.from_numpy(pictures)[(batch.goal_ids + 1).where(batch.goal_ids >= 0, 50)]
    for stream, root in ((2, "next_obs"), (5, "obs")):
        assert_same_numbers(
            batch[root, "desired_goal"], expected_images(goals, batch.mask, image, reads=1, stream=stream)
        )
    assert_same((seen[0], seen[1].cpu()[batch.goal_ids >= 0]), (pictures[batch.ids + 1], goals[batch.goal_ids >= 0]))


def test_other_names_nested_goals_and_results_in_numpy(target):
    def observation(t):
        return {"at": {"x": t, "h": np.stack([t, t]) / 2}, "task": {"to": {"x": t * 0.0, "h": np.zeros((2, 8))}}}

    fields = {(root, *path, "h"): Field(batch_dim=1) for root in ("s", "s2") for path in (("at",), ("task", "to"))}
    buffer = target.replay(8, keys=Keys(obs="s", next_obs="s2", reward="r"), fields=fields)
    buffer.extend({"s": observation(T), "s2": observation(T + 1), "r": 0})
    hindsight = Hindsight(
        lambda at, to: (to["x"] - at["x"]).cpu().numpy()[:, None],
        share=1,
        strategy="final",
        achieved="at",
        desired=("task", "to"),
    )
    batch = buffer.sample(3, hindsight=hindsight, among=[2])
    assert_same(batch["s", "task", "to"], {"x": np.full(3, 8.0), "h": np.full((2, 3), 4.0)})
    assert batch["r"].tolist() == [5] * 3


def assert_goals_are_those_of_get(buffer, batch, batch_dim=0):
    """For a goal that is a dict of leaves."""
    relabelled = batch.goal_ids >= 0
    assert 0 < relabelled.sum() < relabelled.numel()
    rows, goals = buffer.get(batch.ids), buffer.get(batch.goal_ids)["next_obs", "achieved_goal"]
    for root in ("obs", "next_obs"):
        for name, goal in goals.items():
            chosen = relabelled.view(-1, *[1] * (goal.ndim - 1 - batch_dim))
            rows[root, "desired_goal", name] = goal.where(chosen, rows[root, "desired_goal", name])
    assert_same((batch["obs"], batch["next_obs"]), (rows["obs"], rows["next_obs"]))


def goal_steps(places, wanted):
    """From dicts of leaves with T + 1 steps."""
    obs, next_obs = (
        {
            "achieved_goal": {k: x[part] for k, x in places.items()},
            "desired_goal": {k: x[part] for k, x in wanted.items()},
        }
        for part in (slice(-1), slice(1, None))
    )
    return {"obs": obs, "next_obs": next_obs}


@pytest.mark.parametrize("form", ["decoded", "layers", "frames", pytest.param("many", marks=pytest.mark.slow)])
def test_goals_of_every_stored_form_are_copied_round_the_ring(target, form):
    shapes = {"decoded": {"wide": (4100,), "level": (3,)}, "layers": {"h": (2, 5)}, "frames": {"seen": (3,)}}
    shapes = shapes.get(form) or dict.fromkeys(range(17), ())
    forms = {"wide": Field(store=torch.float16), "level": Field(quantize=(0, 1)), "h": Field(batch_dim=1)}
    paths = [(root, "achieved_goal", name) for root in ("obs", "next_obs") for name in shapes if name in forms]
    paths += [(root, "desired_goal", "h") for root in ("obs", "next_obs") if form == "layers"]
    frames = Frames(2, stacked=False, spare=1) if form == "frames" else None
    fields, keys = {path: forms[path[-1]] for path in paths}, Keys(reward=None)
    buffer, generator = target.replay(21, num_envs=3, frames=frames, fields=fields, keys=keys), torch.manual_seed(0)
    places, wanted = (
        {
            name: torch.rand(13, 3, *shape, generator=generator).transpose(1, 1 + (name == "h"))
            for name, shape in shapes.items()
        }
        for _ in range(2)
    )
    buffer.extend(goal_steps(places, wanted))
    batch = buffer.sample(5 if form == "decoded" else 70, hindsight=Hindsight(distance, share=0.6))
    assert_goals_are_those_of_get(buffer, batch, batch_dim=form == "layers")


def test_goals_are_written_at_any_alignment(target):
    buffers, hindsight = [filled(target.replay(8), steps()) for _ in range(2)], Hindsight(distance, share=0.6)
    batch = Mix(buffers, [1, 2]).sample(9, hindsight=hindsight)
    assert_same(batch, by_hand(buffers[0], batch))


def test_one_seed_gives_the_same_relabelling_on_every_backend(target):
    batch = filled(target.replay(8), steps()).sample(8, hindsight=Hindsight(distance, share=0.6))
    assert (batch.ids.tolist(), batch.goal_ids.tolist()) == ([3, 0, 7, 0, 2, 1, 6, 1], [3, 2, 7, 1, -1, -1, -1, 3])


@pytest.mark.parametrize("change", ["transposed", "resized", "freed"])
def test_a_refill_replaces_goal_ids_that_were_changed_in_place(target, change):
    (buffer, twin), hindsight = (filled(target.replay(8), steps()) for _ in range(2)), Hindsight(distance)
    batch, _ = (each.sample((4, 4), hindsight=hindsight) for each in (buffer, twin))
    held = batch.goal_ids
    {"transposed": held.t_, "resized": lambda: held.resize_(2), "freed": lambda: held.untyped_storage().resize_(0)}[
        change
    ]()
    buffer.sample((4, 4), hindsight=hindsight, out=batch)
    expected = twin.sample((4, 4), hindsight=hindsight)
    assert_same((batch, batch.goal_ids), (expected, expected.goal_ids))


def test_what_the_functions_do_to_their_arguments_never_reaches_storage(target):
    buffer, twin = (filled(target.replay(8), steps()) for _ in range(2))
    for fields in (None, ["reward"]):
        buffer.sample(8, fields=fields, hindsight=Hindsight(lambda a, b: distance(a.fill_(77), b.fill_(88))))
    assert_same(buffer.get(T), twin.get(T))


def test_rows_that_are_not_real_stay_zeros(target):
    batch = filled(target.replay(8), steps()).sample(
        2, among=ONLY_ZEROS, hindsight=Hindsight(lambda a, _: a[:, 0] + 1, share=1)
    )
    assert batch.goal_ids.tolist() == [-1, -1] and not batch["reward"].any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hindsight": Hindsight(distance), "n_step": 2, "gamma": 0.5}, ValueError, "needs n_step=1"),
        ({"hindsight": distance}, TypeError, "must be Hindsight"),
        (
            {"hindsight": Hindsight(distance, achieved="got")},
            ValueError,
            r"Hindsight.achieved names field \('next_obs', 'got'\)",
        ),
        ({"hindsight": Hindsight(distance, desired="want")}, ValueError, "Hindsight.desired names"),
        ({"hindsight": Hindsight(distance, achieved="speed")}, ValueError, "same nesting, shapes"),
    ],
    ids=["n_step", "type", "achieved", "desired", "shape"],
)
def test_misuse_is_refused_and_draws_nothing(target, options, error, message):
    buffer, twin = (filled(target.replay(8), steps()) for _ in range(2))
    for read in (buffer.sample, buffer.batches):
        with pytest.raises(error, match=message):
            read(2, **options)
    assert_same(buffer.sample(4), twin.sample(4))


def test_a_reward_of_the_wrong_shape_or_with_no_field_is_refused(target):
    for wrong in (lambda a, b: a - b, lambda a, b: (a - b).sum()):
        with pytest.raises(ValueError, match=r"Hindsight.reward must return shape \(2,\)"):
            filled(target.replay(8), steps()).sample(2, hindsight=Hindsight(wrong))
    data = steps()
    data["r"] = data.pop("reward")
    with pytest.raises(ValueError, match=r"name yours with Keys\(reward=...\)"):
        filled(target.replay(8), data).sample(2, hindsight=Hindsight(distance))


@pytest.mark.parametrize(
    "options",
    [
        {"reward": 1},
        {"terminated": True},
        {"terminated": False},
        {"share": 1.5},
        {"strategy": "last"},
        {"gamma": 0.5},
        {"desired": "achieved_goal"},
        {"achieved": None},
    ],
    ids=str,
)
def test_hindsight_checks_itself(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Hindsight(**{"reward": distance} | options)
