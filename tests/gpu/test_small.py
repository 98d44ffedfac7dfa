"""Every kernel on a few rows of awkward widths: small enough to run under compute-sanitizer."""

import torch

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
