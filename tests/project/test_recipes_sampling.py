"""Runs the manual's recipes for epochs, goals and chosen rows, and checks what each leaves behind."""

import pytest
import torch

from tests.manual import BLOCKS, run_block

PPO = "PPO: advantages, then minibatch epochs"


def check_ppo(buffer, rollout, rows, last_value, minibatches, **_):
    assert set(rows) == {"reward", "value"}
    terminated = buffer.get(range(128, 256))["terminated"].view(16, 8).cpu()
    assert terminated.any()
    values, expected = torch.cat([rollout["value"], last_value[None].cpu()]), torch.zeros(16, 8)
    for start in range(16):
        for env in range(8):
            for t in range(start, 16):
                error = rollout["reward"][t, env] + 0.99 * values[t + 1, env] * ~terminated[t, env] - values[t, env]
                expected[start, env] += (0.99 * 0.95) ** (t - start) * error
                if terminated[t, env]:
                    break
    assert [len(batch.ids) for batch in minibatches] == [32] * 16
    passes = torch.cat([batch.ids for batch in minibatches]).view(4, 128).cpu() - 128
    assert passes.sort().values.tolist() == [list(range(128))] * 4 and len(passes.unique(dim=0)) == 4
    for name, stored in [("advantage", expected), ("obs", rollout["obs"])]:
        given = torch.cat([batch[name] for batch in minibatches]).cpu()
        torch.testing.assert_close(given, stored.flatten(0, 1)[passes.flatten()])


def check_latents(buffer, batch, obs, terminated, **_):
    assert batch.first[:, 1:].any()
    expected = torch.ones(60, 2, 4)
    for window in batch.ids.tolist():  # in order, since the last write wins
        (start, env), latent = divmod(window, 2), torch.ones(4)
        for t in range(start + 1, start + 9):
            expected[t, env] = latent = obs[t, env] + (0 if terminated[t - 1, env] else 0.5 * latent)
    stored = buffer.get(torch.arange(52 * 2).view(52, 2))["latent"].cpu()  # every window
    torch.testing.assert_close(stored, expected.unfold(0, 9, 1).transpose(2, 3))


def check_geometric_goals(batch, goals, loss, **_):
    after, goals = batch["next_obs"][:, 0].long().cpu(), goals[:, 0].long().cpu()
    left, ahead = torch.tensor([30, 104, 260])[after // 100] - after, goals - after
    assert ((ahead >= 0) & (ahead <= left)).all() and loss.isfinite()
    for k in (1, 2, 4, 8, 16):  # a goal is at least k rows on with probability 0.8**k, where there are so many
        far, chance = ahead[left >= k] >= k, 0.8**k
        assert abs(far.float().mean() - chance) < 4 * (chance * (1 - chance) / len(far)) ** 0.5


def check_chosen_rows(buffer, batch, rows, **_):
    assert list(rows) == ["greedy"] and batch.mask.all() and batch["greedy"].all()
    greedy = [row for row in range(600, 800) if buffer.get([row])["greedy"]]
    assert 30 < len(greedy) < 90 and batch.ids.unique().tolist() == greedy


def check_throttling(buffer, batch, updates, **_):
    assert buffer.added == 400 and updates == 36
    assert buffer.ids().tolist() == list(range(55 * 4, 400))  # 25 of each env's 50 rows, and 20 since
    assert batch["t"].unique().tolist() == list(range(55, 100))


CHECKS = {
    ("sampling", PPO): check_ppo,
    ("sequences", "Dreamer: windows across episodes, with latents written back"): check_latents,
    ("goals", "Contrastive and offline goal-conditioned RL: geometric future goals"): check_geometric_goals,
    ("sampling", "Sampling the rows whose field has some value"): check_chosen_rows,
    ("sampling", "Learning throttled by `added`, and dropping the oldest half"): check_throttling,
}


@pytest.mark.parametrize(("page", "heading"), CHECKS)
def test_recipe(target, page, heading, tmp_path):
    CHECKS[page, heading](**run_block(target, page, heading, tmp_path))


def test_the_ppo_recipe_runs_with_one_env(target):
    if target.is_slow:
        pytest.skip("recipes take the default backend")
    names = {}
    exec(BLOCKS["sampling"][PPO].replace("= 16, 8, ", "= 16, 1, "), names)
    assert names["advantages"].shape == (16, 1) and len(names["minibatches"]) == 4
    for batch in names["minibatches"]:
        assert torch.equal(batch["advantage"], names["advantages"][batch.ids - 16, 0])
