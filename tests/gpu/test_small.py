"""Every kernel on a few rows of awkward widths: small enough to run under compute-sanitizer."""

import pytest
import torch

from gpureplay import Field, Hindsight, Image, Mix
from tests.behaviour.helpers import assert_same
from tests.behaviour.image_model import assert_same_numbers, expected_images
from tests.gpu.helpers import CAPACITY, ENVS, Loop, every_kind, rows


@every_kind
def test_a_lap_of_the_ring_gives_right_rows(target, kind):
    loop = Loop(target, kind)
    for _ in range(CAPACITY // ENVS):
        loop.advance()
        loop.assert_right(loop.turn())
    loop.buffer.check()


@every_kind
def test_long_writes_and_wild_ids_stay_in_bounds(target, kind):
    loop = Loop(target, kind)
    steps = 2 * CAPACITY // ENVS + 1
    loop.buffer.extend(rows(torch.arange(loop.t * ENVS, (loop.t + steps) * ENVS).view(steps, ENVS)))
    loop.t += steps
    loop.assert_right(loop.buffer.get(loop.buffer.ids(), **loop.read))

    wild = target.tensor([-1, 0, loop.t * ENVS, 2**40, -(2**62)])
    assert not loop.buffer.get(wild, **loop.read).mask.any()
    if kind != "plain":
        loop.buffer.update_priorities(wild, torch.full((5,), 1e9, device=target.device))
    loop.buffer.end_episodes()
    loop.assert_right(loop.buffer.sample(33, **loop.read))


@pytest.mark.parametrize("offload", [None, ["bytes", "odd"]], ids=["on the card", "offloaded"])
def test_images_stay_in_bounds(target, offload):
    steps = {
        "bytes": torch.randint(256, (3, 13, 4, 12), dtype=torch.uint8),
        "floats": torch.rand(3, 3, 5),
        "odd": torch.randint(256, (3, 5, 7, 3), dtype=torch.uint8),
    }
    images = {
        "bytes": Image(shift=2, dtype=torch.bfloat16, scale=1 / 255, channels_last=False),
        "floats": Image(shift=2, scale=3),
        "odd": Image(shift=1, channels_last=True),
    }
    buffer, ids = target.replay(3, offload=offload), [2, -1, 0, 2**40, 1]
    buffer.extend(steps)
    plain, batch = buffer.get(ids).to("cpu"), buffer.get(ids, images=images)
    for stream, (name, image) in enumerate(images.items(), start=1):
        assert_same_numbers(batch[name], expected_images(plain[name], plain.mask, image, reads=1, stream=stream))


@every_kind
def test_episodes_distinct_draws_and_writes_to_one_env_stay_in_bounds(target, kind):
    loop = Loop(target, kind)
    steps = rows(torch.arange(loop.t * ENVS, (loop.t + 17) * ENVS).view(17, ENVS))
    for env in range(ENVS):
        loop.buffer.extend({name: value[:, env] for name, value in steps.items()}, env=env)
    loop.t += 17
    loop.buffer.keep_newest(12)
    loop.assert_right(loop.buffer.sample(7, uniform=True, replace=False, **loop.read))
    ids = target.tensor([-1, 0, 2**40, 18 * ENVS])
    assert [part.tolist() for part in loop.buffer.episode_bounds(ids)[:2]] == [[-1, -1, -1, t * ENVS] for t in (18, 22)]
    assert (loop.buffer.goal_ids(ids, "episode") >= 0).tolist() == [False, False, False, True]


def test_offloaded_stacks_and_the_sections_of_a_mix_stay_in_bounds(target):
    loops = [Loop(target, "frames", offload=offload) for offload in (None, ["obs"])]
    loops[1].assert_right(loops[1].buffer.get(loops[1].buffer.ids(), **loops[1].read))
    batch = Mix([loop.buffer for loop in loops], [3, 4]).sample(7)
    assert_same(dict(batch), rows(batch.ids.cpu()))


def test_compact_fields_and_copied_goals_stay_in_bounds(target):
    t = torch.arange(6.0)[:, None]
    seen = {"achieved_goal": t.expand(6, 3), "desired_goal": -t.expand(6, 3), "depth": (t / 5).expand(6, 37)}
    fields = {"achieved_goal": Field(store=torch.float16), "depth": Field(quantize=(0, 1))}
    buffer = target.replay(4, fields={(root, name): x for root in ("obs", "next_obs") for name, x in fields.items()})
    for at in range(5):
        obs, next_obs = ({name: x[row].to(target.device) for name, x in seen.items()} for row in (at, at + 1))
        buffer.add({"obs": obs, "next_obs": next_obs, "reward": 0.0})
    batch = buffer.sample(5, hindsight=Hindsight(lambda achieved, goal: goal[:, 0], strategy="final", share=1))
    assert batch["obs"]["desired_goal"].eq(5).all() and batch["reward"].eq(5).all()
    torch.testing.assert_close(batch["obs"]["depth"][:, 36], batch.ids / 5)
    buffer.check()
