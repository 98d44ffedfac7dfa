"""Runs each block of docs/offline-data.md as a script, on a small file in its layout, and checks the buffer."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.manual import BLOCKS

ROOT = Path(__file__).parents[2]
RECIPES = BLOCKS["offline-data"]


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


CHECKS = {"Resuming with another size": check_resizing, "Half demonstrations, at 20 updates a sample": check_mix}
DATA_SETS = [
    *("D4RL", "D4RL without timeouts", "D4RL without next observations", "Minari", "DrQ-v2's episode files"),
    *("robomimic's demonstrations", "Zarr with episode ends", "LeRobot's columns"),
]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(title):
    Path("recipe.py").write_text(RECIPES[title])
    torch.manual_seed(0)
    return runpy.run_path("recipe.py")


def test_every_recipe_has_a_check():
    assert list(RECIPES) == ["Offline data", *DATA_SETS, *CHECKS]


@pytest.mark.parametrize("title", CHECKS)
def test_recipe(title):
    CHECKS[title](**run(title))


def assert_episodes(buffer, expected):
    """`expected` has a nested dict of arrays for each episode."""
    actual = [episode.to_numpy() for episode in buffer.episodes()]
    assert len(actual) == len(expected)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_equal(*pair)


def assert_returns(buffer, episodes, reward, next_obs, going_on):
    """The 3-step rows are those of a plain loop. `going_on` gives an episode's multiplier of gamma at each step."""
    rows, row = buffer.get(buffer.ids(), n_step=3, gamma=0.5).to_numpy(attributes=True), 0
    for episode in episodes:
        length, multipliers = len(episode[reward]), going_on(episode)
        for start in range(length):
            total, discount = 0, 1
            for t in range(start, min(start + 3, length)):
                total, discount = total + discount * episode[reward][t], discount * 0.5 * multipliers[t]
            np.testing.assert_allclose([rows[reward][row], rows["discounts"][row]], [total, discount], rtol=1e-5)
            np.testing.assert_equal(rows[next_obs][row], episode[next_obs][t])
            row += 1
    assert row == len(buffer)


def joined(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def d4rl_episodes():
    """The time limit is 1,000 steps, and the file stops in the middle of an episode."""
    rng, episodes = np.random.default_rng(0), []
    for length, ending in [(7, "terminals"), (1000, "timeouts"), (1000, "timeouts"), (1, "terminals"), (5, None)]:
        obs = rng.random((length + 1, 11), np.float32)
        flags = {name: (np.arange(length) == length - 1) & (name == ending) for name in ("terminals", "timeouts")}
        steps = {"actions": rng.random((length, 3), np.float32), "rewards": rng.random(length, np.float32)}
        episodes.append({"observations": obs[:-1], "next_observations": obs[1:], **steps, **flags})
    return episodes


def write_d4rl(path, episodes, without=()):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in joined(episodes).items():
            if name not in without:
                file.create_dataset(name, data=array, compression="gzip")
        file["infos/qpos"], file["metadata/algorithm"] = file["actions"][:], "SAC"


def as_q_learning_has_them(episodes, after_terminal):
    """Without `timeouts`, nor the last step of an episode that was cut short."""
    kept = []
    for index, episode in enumerate(episodes):
        terminal = episode["terminals"][-1]
        kept.append({name: x[: len(x) - (not terminal)].copy() for name, x in episode.items() if name != "timeouts"})
        if terminal:
            kept[-1]["next_observations"][-1] = after_terminal(index)
    return kept


def test_d4rl():
    write_d4rl("hopper_medium-v2.hdf5", episodes := d4rl_episodes())
    buffer = run("D4RL")["buffer"]
    assert_episodes(buffer, episodes)
    assert_returns(buffer, episodes, "rewards", "next_observations", lambda episode: ~episode["terminals"])


def test_d4rl_without_timeouts(monkeypatch):
    """D4RL needs MuJoCo 2.1, so its result is made here. A terminal step leads to the next episode's first row."""
    whole = d4rl_episodes()
    episodes = as_q_learning_has_them(whole, lambda index: whole[index + 1]["observations"][0])
    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(make=str))
    monkeypatch.setitem(sys.modules, "d4rl", SimpleNamespace(qlearning_dataset=lambda env: joined(episodes)))
    buffer = run("D4RL without timeouts")["buffer"]
    assert_episodes(buffer, episodes)
    assert_returns(buffer, episodes, "rewards", "next_observations", lambda episode: ~episode["terminals"])


@pytest.mark.parametrize("also", [[], ["timeouts"]], ids=["with timeouts", "without"])
def test_d4rl_without_next_observations(also):
    write_d4rl("hopper_medium.hdf5", whole := d4rl_episodes(), ["next_observations", *also])
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action", "rewards": "reward"}
    episodes = [
        {names.get(name, "terminated"): array for name, array in episode.items()}
        for episode in as_q_learning_has_them(whole, lambda index: whole[index]["observations"][-1])
    ]
    buffer = run("D4RL without next observations")["buffer"]
    assert_episodes(buffer, episodes)
    assert_returns(buffer, episodes, "reward", "next_obs", lambda episode: ~episode["terminated"])


def check_minari():
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    rng, given, expected = np.random.default_rng(0), [], []
    sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
    for length, terminates in [(6, True), (1, False), (4, False)]:
        obs, last = (
            {name: rng.random((length + 1, size)) for name, size in sizes.items()},
            np.arange(length) == length - 1,
        )
        steps = {"action": rng.random((length, 2), np.float32), "reward": np.arange(length) / 2}
        steps |= {"terminated": last & terminates, "truncated": last & (not terminates)}
        names = ("actions", "rewards", "terminations", "truncations")
        given.append(EpisodeBuffer(observations=obs, **dict(zip(names, steps.values(), strict=True))))
        pair = {"obs": slice(-1), "next_obs": slice(1, None)}
        expected.append(steps | {role: {name: x[part] for name, x in obs.items()} for role, part in pair.items()})
    space = spaces.Dict({name: spaces.Box(0, 1, (size,), np.float64) for name, size in sizes.items()})
    minari.create_dataset_from_buffers(
        "D4RL/pointmaze/umaze-v2", given, observation_space=space, action_space=spaces.Box(0, 1, (2,))
    )
    buffer = run("Minari")["buffer"]
    assert_episodes(buffer, expected)
    assert buffer.get([4, 6, 7], n_step=3, gamma=0.5).discounts.tolist() == [0, 0.5, 0.125]


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("minari") and find_spec("h5py")), reason="needs Minari and h5py")
def test_minari(tmp_path):
    """In a process of its own: Minari imports JAX, whose fork hook would warn in later tests."""
    code = f"from {__name__} import check_minari; check_minari()"
    env = {"MINARI_DATASETS_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    command = [sys.executable, "-W", "error:gpureplay", "-c", code]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_drq():
    rng, episodes = np.random.default_rng(0), []
    Path("buffer").mkdir()
    for index, (length, last_discount) in enumerate([(6, 1), (4, 0), (1, 1)]):
        frames = rng.integers(256, size=(length + 1, 3, 12, 12), dtype=np.uint8)
        obs = np.stack([np.concatenate([frames[max(t - k, 0)] for k in (2, 1, 0)]) for t in range(length + 1)])
        steps = {"action": rng.random((length, 6), np.float32), "reward": rng.random((length, 1), np.float32)}
        steps["discount"] = np.float32([[1]] * (length - 1) + [[last_discount]])
        padded = {name: np.insert(array, 0, name == "discount", 0) for name, array in steps.items()}
        np.savez_compressed(f"buffer/20220101T000000_{index}_{length}.npz", observation=obs, **padded)
        episodes.append({"obs": obs[:-1], "next_obs": obs[1:], **steps})
    buffer = run("DrQ-v2's episode files")["buffer"]
    assert_episodes(buffer, episodes)
    assert_returns(buffer, episodes, "reward", "next_obs", lambda episode: episode["discount"])


def test_robomimic():
    rng, episodes = np.random.default_rng(0), []
    with pytest.importorskip("h5py").File("low_dim.hdf5", "w") as file:
        for index, length in enumerate([12, 30, 15]):
            seen = {"robot0_eef_pos": rng.random((length + 1, 3))}
            seen["agentview_image"] = rng.integers(256, size=(length + 1, 8, 8, 3), dtype=np.uint8)
            success = np.arange(length) >= length - 5
            steps = {"actions": rng.random((length, 7)), "rewards": success * 1.0, "dones": success * 1}
            demo = file.create_group(f"data/demo_{index}")
            demo.update(steps | {"states": rng.random((length, 32))})
            demo.attrs["num_samples"] = length
            for role, part in (("obs", slice(-1)), ("next_obs", slice(1, None))):
                steps[role] = {name: array[part] for name, array in seen.items()}
                demo.create_group(role).update(steps[role])
            episodes.append(steps)
        file["data"].attrs["total"] = 57
        file["mask/train"] = np.array(["demo_0", "demo_2"], "S")
    buffer = run("robomimic's demonstrations")["buffer"]
    assert_episodes(buffer, episodes[::2])
    assert_windows(buffer, episodes[::2], "actions", 10, pads=False)


def assert_windows(buffer, episodes, name, length, pads):
    expected = []
    for episode in episodes:
        for start in range(len(episode[name]) - (0 if pads else length - 1)):
            window = episode[name][start : start + length]
            expected.append(np.pad(window, [(0, length - len(window)), (0, 0)]))
    np.testing.assert_equal(buffer.get(buffer.ids()).to_numpy()[name], np.array(expected))


def test_zarr():
    zarr, rng = pytest.importorskip("zarr"), np.random.default_rng(0)
    shapes = {"img": (8, 8, 3), "state": (5,), "action": (2,)}
    episodes = [{name: rng.random((n, *shape), np.float32) for name, shape in shapes.items()} for n in (20, 3, 17)]
    for name, array in joined(episodes).items():
        zarr.open_group("pusht.zarr", mode="a").require_group("data")[name] = array
    zarr.open_group("pusht.zarr", mode="a").require_group("meta")["episode_ends"] = np.array([20, 23, 40])
    buffer = run("Zarr with episode ends")["buffer"]
    assert_episodes(buffer, episodes)
    assert_windows(buffer, episodes, "action", 16, pads=True)


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot(version):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rng, episodes, tables, start = np.random.default_rng(0), [], [], 0
    for index, length in enumerate([20, 3, 17]):
        vectors = {name: rng.random((length, 2), np.float32) for name in ("observation.state", "action")}
        t = np.arange(length)
        episodes.append(vectors | {"episode_index": np.full(length, index), "index": start + t})
        kind = arrow.list_(arrow.float32(), 2 if version == 2 else -1)
        others = {"frame_index": t, "timestamp": np.float32(t / 10), "next.done": t == length - 1, "task_index": t * 0}
        lists = {name: arrow.array(list(array), kind) for name, array in vectors.items()}
        tables.append(arrow.table(episodes[-1] | others | lists))
        start += length
    (folder := Path("pusht/data/chunk-000")).mkdir(parents=True)
    for index, table in enumerate(tables if version == 2 else [arrow.concat_tables(tables[:2]), tables[2]]):
        parquet.write_table(
            table, folder / (f"episode_{index:06}.parquet" if version == 2 else f"file-{index:03}.parquet")
        )
    buffer = run("LeRobot's columns")["buffer"]
    assert_episodes(buffer, episodes)
    assert_windows(buffer, episodes, "action", 16, pads=True)
