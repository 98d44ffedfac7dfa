"""`env=` writes as a mask over all envs would. The random histories compare it with the model."""

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Prioritized
from tests.behaviour.helpers import assert_same, everything, filled, numbered


def test_envs_that_are_laps_apart_give_their_own_rows(target):
    buffer, counts = target.replay(5 * 4, num_envs=5), [9, 2, 7, 14, 31]
    for env, count in enumerate(counts):
        buffer.extend({"id": np.arange(count) * 5 + env}, env=env)
    live = sorted(t * 5 + env for env, count in enumerate(counts) for t in range(count)[-4:])
    assert buffer.get(live)["id"].tolist() == live
    batch = buffer.sample(len(live), replace=False)
    assert batch["id"].tolist() == batch.ids.tolist() and sorted(batch.ids.tolist()) == live


def test_one_env_has_no_env_axis_and_a_range_has(target):
    buffer = target.replay(12, num_envs=4, fields={"h": Field(batch_dim=1)})
    assert buffer.extend({"x": [10, 11], "h": np.zeros((3, 2, 5))}, env=np.int64(2), return_ids=True).tolist() == [2, 6]
    assert buffer.add({"x": [12, 13], "h": np.ones((3, 2, 5))}, env=range(1, 3), return_ids=True).tolist() == [1, 10]
    assert buffer.add({"x": 14, "h": np.ones((3, 5))}, env=0, return_ids=True).tolist() == 0
    buffer.end_episodes([False, True], env=range(1, 3))
    batch = everything(buffer)
    assert batch["x"].tolist() == [14, 12, 10, 11, 13] and batch["h"][2, :, 4].tolist() == [1, 1, 0, 0, 1]
    assert buffer.episode_bounds(batch.ids)[2].tolist() == [False, False, True, True, True]


@pytest.mark.filterwarnings("ignore:.*frames are running out")
@pytest.mark.parametrize("kind", ["plain", "frames", "windows"])
def test_ranges_of_hundreds_of_envs_write_as_masks_do(target, kind):
    if target.is_slow and kind != "plain":
        pytest.skip("too large for this target")
    envs, rng = 900, np.random.default_rng(0)
    options = {"num_envs": envs, "priority": None if kind == "plain" else Prioritized()}
    buffer, twin = (
        target.sequences(4 * envs, 2, boundary="pad", **options)
        if kind == "windows"
        else target.replay(4 * envs, frames=Frames(2, spare=0) if kind == "frames" else None, **options)
        for _ in range(2)
    )
    writes = [(1, range(5, 600)), (2, range(300, 900)), (3, range(257)), (5, range(299, 302)), (1, range(899, 900))]
    for count, env in writes[: 1 if target.is_slow else None]:
        frames = (rng.random((count, envs, 3)) < 0.1).astype(np.uint8)  # Most rows follow the row before.
        steps = {"obs": frames[..., :2], "next_obs": frames[..., 1:], "terminated": rng.random((count, envs)) < 0.3}
        buffer.extend({name: value[:, env.start : env.stop] for name, value in steps.items()}, env=env)
        twin.extend(steps, mask=np.broadcast_to(np.isin(range(envs), env), (count, envs)))
        assert len(buffer) == len(twin)
        assert_same(buffer.sample(64).ids, twin.sample(64).ids)
    assert_same(everything(buffer), everything(twin))


@pytest.mark.parametrize(
    ("env", "x", "message"),
    [
        (4, [1], "env must be at most 3"),
        (-1, [1], "env must be at least 0"),
        (True, [1], "env must be an integer"),
        ([0, 2], [[1, 1]], "pass a mask"),
        (torch.tensor([1]), [[1]], "pass a mask"),
        (range(0, 4, 2), [[1, 1]], "consecutive"),
        (range(3, 5), [[1, 1]], r"within range\(4\)"),
        (range(2, 2), [[]], "not empty"),
        (range(2), [[1, 1, 1, 1]], r"'x' must have shape \(1, 2\)"),
        (1, [[1, 1, 1, 1]], r"'x' must have shape \(1,\)"),
    ],
    ids=str,
)
def test_bad_envs_are_refused_and_change_nothing(target, env, x, message):
    buffer = filled(target.replay(8, num_envs=4), numbered(1, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend({"x": x}, env=env)
    assert_same(everything(buffer), numbered(4))
