"""Runs each block of docs/offline-data.md as a script, and checks what it leaves behind."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "offline-data.md").read_text()
RECIPES = dict(re.findall(r"^### ([^\n]+).*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


def check_minari(dataset, buffer, **_):
    theirs = {episode.observations[0].tobytes(): episode for episode in dataset.iterate_episodes()}
    ours = [episode.to("cpu") for episode in buffer.episodes()]
    assert len(ours) == len(theirs) == 12 and len(buffer) == dataset.total_steps
    for episode in ours:
        given = theirs[episode["obs"][0].numpy().tobytes()]
        assert np.array_equal(episode["next_obs"], given.observations[1:])
        assert np.array_equal(episode["action"], given.actions)
        targets = buffer.get(episode.ids, n_step=3, gamma=1.0)
        assert targets["reward"].tolist() == [min(3, left) for left in range(len(given), 0, -1)]
        assert targets.discounts[-1] == (not given.terminations[-1])
    assert {bool(episode["terminated"][-1]) for episode in ours} == {False, True}


def check_flat_arrays(buffer, data, **_):
    batch, ended = buffer.get(buffer.ids(), n_step=3, gamma=1.0).to("cpu"), data["terminals"] | data["timeouts"]
    starts = batch["observations"][:, 0].int().tolist()
    assert sorted(starts) == list(range(1000))
    for row, start in enumerate(starts):
        stop = next(t for t in range(start, start + 3) if ended[t] or t == start + 2) + 1
        assert batch["rewards"][row] == sum(range(start, stop)) and batch["next_observations"][row] == stop


def check_resizing(old, buffer, **_):
    rows = buffer.get(buffer.ids(), n_step=5, gamma=1.0)
    old_ids = rows["obs"].long()
    assert sorted(old_ids.tolist()) == list(range(400))
    assert torch.equal(buffer.priorities(rows.ids), old.priorities(old_ids))
    assert torch.equal(rows["reward"], old.get(old_ids, n_step=5, gamma=1.0)["reward"])


def check_mix(batch, demonstrations, online, errors, **_):
    assert batch["reward"].sum(1).tolist() == [128] * 20 and torch.equal(batch["reward"], batch.source.float())
    assert len(demonstrations) == 500 and online.added > len(online)
    torch.testing.assert_close(online.priorities(batch.ids[:, :128]), torch.stack(errors)[:, :128].abs())


CHECKS = {
    "A Minari data set": check_minari,
    "D4RL-style flat arrays": check_flat_arrays,
    "Resuming with another size": check_resizing,
    "Half demonstrations, at 20 updates a draw": check_mix,
}


def run_and_check(title):
    Path("recipe.py").write_text(RECIPES[title])
    torch.manual_seed(0)
    CHECKS[title](**runpy.run_path("recipe.py"))


def test_every_recipe_has_a_check():
    assert list(RECIPES) == list(CHECKS)


@pytest.mark.parametrize("title", list(CHECKS)[1:])
def test_recipe(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_and_check(title)


@pytest.mark.slow
def test_the_minari_recipe(tmp_path):
    """In a process of its own: the collector imports JAX, whose fork hook would warn in later tests."""
    code = f"from {__name__} import run_and_check; run_and_check('A Minari data set')"
    env = {"MINARI_DATASETS_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    command = [sys.executable, "-W", "error:gpureplay", "-c", code]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
