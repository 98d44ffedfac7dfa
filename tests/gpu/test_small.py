"""Every kernel on a few rows of awkward widths: small enough to run under compute-sanitizer."""

import pytest
import torch

from gpureplay import Image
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
