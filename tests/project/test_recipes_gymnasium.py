"""Runs each block of docs/gymnasium.md as a script, and checks what it leaves behind."""

import pytest

from tests import manual

BLOCKS = manual.BLOCKS["gymnasium"].values()


def record(buffer, batch, **_):
    assert 350 < len(buffer) < 400  # less the steps that only reset
    assert set(batch) == {"obs", "action", "reward", "next_obs", "terminated", "truncated"}


def dropped_final_observation(buffer, **_):
    rows = buffer.get(buffer.ids(), n_step=3, gamma=0.5)
    assert [rows[name].tolist() for name in ("obs", "next_obs", "reward")] == [[10, 20], [11, 21], [1, 1]]
    assert rows.discounts.tolist() == [0.5, 0.5]


def cleanrl(td_target, old_val, **_):
    assert td_target.shape == old_val.shape == (32,)


CHECKS = [record, cleanrl, dropped_final_observation]


@pytest.mark.parametrize(("code", "check"), list(zip(BLOCKS, CHECKS, strict=True)), ids=[c.__name__ for c in CHECKS])
def test_block(code, check):
    variables = {"__name__": "__main__"}
    exec(code, variables)
    check(**variables)
