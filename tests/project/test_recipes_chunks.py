"""Runs the recipes of docs/chunks.md, and compares what each leaves behind with a plain loop."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from tests.manual import run_block


def same(actual, expected):
    return torch.equal(actual.cpu(), expected)


def episode_of(t, ended):
    """The first and last step of the episode that has step `t`."""
    first = last = t
    while first > 0 and not ended[first - 1]:
        first -= 1
    while last + 1 < len(ended) and not ended[last]:
        last += 1
    return first, last


def stack_at(frames, t, first, depth, zeros=False):
    padding = frames[first] * (not zeros)
    return torch.stack([frames[step] if step >= first else padding for step in range(t - depth + 1, t + 1)])


def locate(episodes, name, value):
    """The episode and the step whose field has this value."""
    wanted = value.tolist()
    (place,) = [(e, t) for e, rows in enumerate(episodes) for t, row in enumerate(rows[name].tolist()) if row == wanted]
    return place


def check_diffusion_policy(data, batches, pixels, **_):
    sequences = {}  # These are the rows of each sequence, by its current one.
    for start, end in pairwise([0, 30, 35, 80]):
        for first in range(start - 1, end - 16 + 7 + 1):  # pad_before is 1, and pad_after is 7.
            sequences[first + 1] = [min(max(row, start), end - 1) for row in range(first, first + 16)]
    assert len(batches) == 4 and pixels.shape == (32, 2, 3, 96, 96)
    for epoch in (batches[:2], batches[2:]):
        currents = []
        for batch in epoch:
            for img, state, action in zip(batch["img"], batch["state"], batch["action"], strict=True):
                currents.append(locate([data], "state", state[1])[1])
                rows = sequences[currents[-1]]
                assert same(action, data["action"][rows]) and same(state, data["state"][rows[:2]])
                assert_close(img.cpu(), data["img"][rows[:2]] / 255)
        assert sorted(currents) == sorted(sequences)


def check_lerobot(data, item, **_):
    assert set(item) == {*data, "observation.state_is_pad", "action_is_pad"}
    for i, episode in enumerate(item["episode_index"].tolist()):
        (start, end), (_, t) = [(0, 70), (70, 80), (80, 200)][episode], locate([data], "action", item["action"][i, 0])
        for key, deltas in [("observation.state", [-15, -3, 0]), ("action", range(50))]:
            assert same(item[key][i], data[key][[max(start, min(end - 1, t + delta)) for delta in deltas]])
            assert item[f"{key}_is_pad"][i].tolist() == [not start <= t + delta < end for delta in deltas]
    assert item["observation.state_is_pad"].any() and item["action_is_pad"].any()


def check_q_chunking(batch, obs, action, reward, terminated, truncated, valid, returns, target, loss, **_):
    errors, kinds = [], set()
    for i, t in enumerate(batch.ids.tolist()):
        last, total = min(episode_of(t, terminated | truncated)[1], t + 4), 0.0
        for k in range(5):
            real = t + k <= last
            total += 0.99**k * reward[t + k].item() if real else 0
            assert valid[i, k] == real and returns[i, k].item() == pytest.approx(total, rel=1e-5)
            assert same(batch["action"][i, k], action[t + k] if real else torch.zeros(3))
        total += 0 if terminated[last] else 0.99 ** (last - t + 1) * obs[last + 1].sum().item()
        assert same(batch["obs"][i], obs[t]) and target[i].item() == pytest.approx(total, abs=1e-4)
        errors.append((action[t : t + 5].sum().item() - total) ** 2 if last == t + 4 else 0)
        kinds.add((last == t + 4, bool(terminated[last])))
    assert len(kinds) == 4 and loss.item() == pytest.approx(sum(errors) / 256, rel=1e-4)


def check_muzero(games, batch, values, rewards, policies, actions, **_):
    counts, absorbed = Counter(), set()
    for i in range(256):
        number, position = locate(games, "obs", batch["obs"][i])
        game = {name: column.tolist() for name, column in games[number].items()}
        counts[number] += 1
        for k, t in enumerate(range(position, position + 6)):
            value = sum(0.997**j * reward for j, reward in enumerate(game["reward"][t : t + 10]))
            value += 0.997**10 * game["root_value"][t + 10] if t + 10 < len(game["reward"]) else 0
            assert values[i, k].item() == pytest.approx(value, abs=1e-4)
            playing = t < len(game["reward"])
            assert policies[i, k].tolist() == (game["visits"][t] if playing else [0.25] * 4)
            if k < 5 and playing:
                assert (actions[i, k].item(), rewards[i, k].item()) == (game["action"][t], game["reward"][t])
            elif k < 5:
                assert rewards[i, k] == 0
                absorbed.add(actions[i, k].item())
    assert absorbed == {0, 1, 2, 3}
    assert all(55 < counts[number] < 115 for number in range(3))  # Uniform rows would give the short game 13.


def shift_of(shifted, stack):
    """The corner at which `shifted` was cropped from the padded stack."""
    near, middle = torch.arange(-4, 88).clamp(0, 83), shifted[0, 42].tolist()
    padded = stack[:, near][:, :, near]
    lines = padded[0, 42:51].tolist()
    ((top, left),) = [(y, x) for y in range(9) for x in range(9) if lines[y][x : x + 84] == middle]
    assert same(shifted, padded[:, top : top + 84, left : left + 84])
    return top, left


def check_drq(episodes, buffer, batch, obs, next_obs, reward, discount, **_):
    assert len(buffer.ids()) == (20 - 2) + (5 - 2)
    counts, shifts = Counter(), []
    for i in range(64):
        number, t = locate(episodes, "action", batch["action"][i])
        episode, total, factor = episodes[number], 0.0, 1.0
        counts[number] += 1
        assert 1 <= t <= len(episode["action"]) - 3
        for step in range(t, t + 3):
            total += factor * episode["reward"][step].item()
            factor *= 0.99 * episode["discount"][step].item()
        assert (reward[i].item(), discount[i].item()) == pytest.approx((total, factor), rel=1e-5)
        stacks = (stack_at(episode["obs"], step, 0, 3).flatten(0, 1) for step in (t - 1, t + 2))
        shifts.append(tuple(map(shift_of, (obs[i], next_obs[i]), stacks)))
    assert set(counts) == {0, 2} and counts[2] > 18 and (discount == 0).any()  # Uniform rows would give it 9.
    assert sum(first != second for first, second in shifts) > 56


def check_mrq(buffer, unroll, mask, batch, frames, action, reward, terminated, truncated, **_):
    bounds = [episode_of(t, terminated | truncated) for t in range(300)]
    assert buffer.ids().tolist() == [t for t, (_, last) in enumerate(bounds) if t + 5 <= last or terminated[last]]
    for i, t in enumerate(unroll.ids.tolist()):
        first, last = bounds[t]
        steps = [min(t + k, last) for k in range(5)]
        assert mask[i].tolist() == [t + k <= last for k in range(5)]
        assert same(unroll["obs"][i], stack_at(frames, t, first, 4))
        assert same(unroll["next_obs"][i], torch.stack([stack_at(frames, step + 1, first, 4) for step in steps]))
        for name, column in [("action", action), ("reward", reward), ("terminated", terminated)]:
            assert same(unroll[name][i], column[steps])
    assert not mask.all() and same(mask[:, 1:], ~unroll["terminated"][:, :-1].cpu())
    for i, t in enumerate(batch.ids.tolist()):
        rewards = reward[t : min(t + 2, bounds[t][1]) + 1].tolist()
        assert batch["reward"][i].item() == pytest.approx(sum(0.99**k * r for k, r in enumerate(rewards)), rel=1e-5)
    assert_close(buffer.priorities(batch.ids), batch["reward"].clamp(min=1))


def check_bbf(buffer, batch, obs, future, same_trajectory, frames, action, reward, terminated, **_):
    assert_close(buffer.priorities(batch.ids), batch["reward"])
    for i, row in enumerate(batch.ids.tolist()):
        t, env = divmod(row, 4)
        first, last = episode_of(t, terminated[:, env])
        assert t >= 30 and (t + 9 <= last or terminated[last, env])
        steps, end = [min(t + k, last) for k in range(6)], min(t + 9, last)
        stacks = torch.stack([stack_at(frames[:, env], step, first, 4, zeros=True) for step in [*steps, end + 1]])
        assert same(obs[i], stacks[0]) and same(future[i], stacks[1:6]) and same(batch["next_obs"][i], stacks[6])
        assert same(batch["action"][i], action[steps[:5], env])
        assert same_trajectory[i].tolist() == [t + k <= last for k in range(1, 6)]
        total = sum(0.97**k * r for k, r in enumerate(reward[t : end + 1, env].tolist()))
        discount = 0 if terminated[end, env] else 0.97**10
        assert (batch["reward"][i].item(), batch.discounts[i].item()) == pytest.approx((total, discount), rel=1e-5)
    assert same_trajectory.any() and not same_trajectory.all()


CHECKS = {
    ("chunks", "Diffusion Policy: two observations and 16 actions"): check_diffusion_policy,
    ("chunks", "LeRobot: delta_timestamps and padding masks"): check_lerobot,
    ("chunks", "Q-chunking: a chunk of actions and its return"): check_q_chunking,
    ("chunks", "MuZero: an unroll with n-step value targets"): check_muzero,
    ("chunks", "DrQ-v2: one observation a step, and episodes first"): check_drq,
    ("chunks", "MR.Q: whole horizons, with priorities"): check_mrq,
    ("chunks", "BBF and SPR: an n-step row and its next K steps"): check_bbf,
}


@pytest.mark.parametrize(("page", "heading"), CHECKS)
def test_recipe(target, page, heading, tmp_path):
    CHECKS[page, heading](**run_block(target, page, heading, tmp_path))
