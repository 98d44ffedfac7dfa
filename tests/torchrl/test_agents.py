"""Data of several agents or teams: their rewards, and entries that only some of them have."""

import pickle
import re

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torchrl.objectives.value import TD0Estimator

from gpureplay import Field, Keys
from tests.behaviour.helpers import advised_keys
from tests.torchrl.streams import stream

RED, BLUE = ("next", "red", "reward"), ("next", "blue", "reward")
REWARDS = torch.tensor([[1.0], [2.0], [4.0]])


@pytest.fixture
def rows(make):
    def rows(entries, gamma=1, n_step=3, **options):
        buffer = make(10, num_envs=1, n_step=n_step, gamma=gamma, **options)
        buffer.extend(stream(range(3), entries))
        return buffer[:].cpu()

    return rows


@pytest.mark.parametrize("keys", [Keys(), Keys(reward=RED), Keys(reward=BLUE)], ids=["default", "red", "blue"])
def test_every_teams_reward_is_summed(rows, keys):
    batch = rows({RED: REWARDS, BLUE: REWARDS}, keys=keys)
    assert batch[RED].flatten().tolist() == batch[BLUE].flatten().tolist() == [7, 6, 4]
    assert batch["next", "reward"].flatten().tolist() == [3, 2, 1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float64])
def test_other_rewards_are_discounted_and_stop_at_an_ending(rows, dtype):
    rewards = (REWARDS * torch.tensor([1, -3])).to(dtype)
    batch = rows({BLUE: rewards, ("next", "done"): [[False], [True], [False]]}, gamma=0.25, n_step=10**9)
    assert batch[BLUE].tolist() == [[1.5, -4.5], [2, -6], [4, -12]]


def test_a_nan_reward_stays_in_its_episode(rows):
    batch = rows({BLUE: [[1], [2], [float("nan")]], ("next", "done"): [[False], [True], [False]]})
    assert batch[BLUE][:2, 0].tolist() == [3, 2]


def test_rewards_named_like_the_role_or_in_a_group_of_rewards_are_summed(rows):
    red, blue, part = ("next", "red", "score"), ("next", "blue", "score"), ("next", "blue", "reward", "speed")
    batch = rows({red: REWARDS, blue: REWARDS, part: REWARDS}, keys=Keys(reward=red))
    assert [batch[key][0].item() for key in (red, blue, part)] == [7, 7, 7]


def test_samples_of_many_envs_sum_them_too_also_after_a_pickle(make):
    data = torch.cat([stream(range(9))] * 3)
    data["next", "done"] = torch.rand(3, 9, 1, generator=torch.Generator().manual_seed(0)) < 0.3
    data["next", "reward"] = data[BLUE] = torch.arange(27.0).view(3, 9, 1)
    buffer = make(18, num_envs=3, n_step=3, gamma=0.9)
    buffer.extend(data)
    for sample in (buffer.sample(99), pickle.loads(pickle.dumps(buffer)).sample(99)):
        torch.testing.assert_close(sample[BLUE], sample["next", "reward"])


def test_totals_and_observed_rewards_come_from_the_last_step(rows):
    observed = {"reward_ctrl": [[0.0], [1], [2]], ("next", "reward_ctrl"): REWARDS}
    batch = rows({("next", "episode_reward"): REWARDS, **observed})
    assert batch["next", "episode_reward"][0] == batch["next", "reward_ctrl"][0] == 4


@pytest.mark.parametrize("name", [("next", "intrinsic_reward"), ("next", "cost"), "predicted_reward"], ids=str)
def test_a_doubtful_reward_is_refused_with_lines_that_settle_it(make, rows, name):
    old = make(10, num_envs=1, n_step=3, gamma=1)
    old.extend(stream(range(3), {name: REWARDS, BLUE: REWARDS}))
    for advice, expected in [("To sum", 7), ("To keep", 4 if name[0] == "next" else 1)]:
        keys = advised_keys(lambda: old.sample(2), advice)
        resumed = make(10, num_envs=1, n_step=3, gamma=1, keys=keys)
        resumed.load_state_dict(old.state_dict())
        for batch in (rows({name: REWARDS, BLUE: REWARDS}, keys=keys), resumed[:]):
            assert (batch[name][0], batch[BLUE][0]) == (expected, 7)
    assert rows({name: REWARDS}, n_step=1)[name][0] == 1


def test_the_root_stays_the_first_steps_whatever_its_names(rows):
    batch = rows({"reward": REWARDS, "done": [[1], [0], [0]], "mask": [1, 2, 3], "discount": [0.5, 0, 0]})
    assert [batch[name][0].item() for name in ("reward", "done", "mask", "discount")] == [1, 1, 1, 0.5]
    assert batch["next", "reward"][0] == 3


@pytest.mark.parametrize(
    ("keys", "line"), [(Keys(reward=None), Keys(reward=("next", "reward"))), (Keys(last=()), Keys(last=["next"]))]
)
def test_keys_that_spoil_n_step_rows_are_refused(rows, keys, line):
    with pytest.raises(ValueError, match=re.escape(f"keys={line!r}")):
        rows({}, keys=keys)
    assert rows({}, keys=line)["next"][0].select("observation", "reward").to_dict() == {"observation": 3, "reward": 3}


def test_a_reward_in_a_compact_form_is_summed_too(rows):
    assert rows({BLUE: REWARDS}, fields={BLUE: Field(store=torch.float16)})[BLUE][:, 0].tolist() == [7, 6, 4]


def team(name, agents):
    """Each agent's observation is the step's number, and its rewards are 1, 2 and 4."""
    obs, no = torch.arange(4.0).view(4, 1, 1).repeat(1, agents, 1), torch.zeros(3, agents, 1, dtype=torch.bool)
    following = {"obs": obs[1:], "reward": REWARDS[:, None].repeat(1, agents, 1), "done": no, "terminated": no}
    return {(name, "obs"): obs[:-1]} | {("next", name, key): value for key, value in following.items()}


def targets(batch, name, **keys):
    critic = TensorDictModule(torch.nn.Identity(), [(name, "obs")], [(name, "value")])
    estimator = TD0Estimator(gamma=0.5, value_network=critic)
    estimator.set_keys(**{key: (name, key) for key in ("reward", "done", "terminated", "value")}, **keys)
    return estimator.value_estimate(batch).squeeze(-1).tolist()


def test_torchrls_estimator_takes_a_reward_for_each_agent(make):
    buffer = make(10, num_envs=1, n_step=3, gamma=0.5, keys=Keys(reward=RED))
    buffer.extend(stream(range(3), team("red", 2)).exclude(("next", "reward")))
    assert targets(buffer[:].cpu(), "red") == [[3 + 3 / 8] * 2, [4 + 3 / 4] * 2, [4 + 3 / 2] * 2]


def test_teams_of_different_sizes_each_get_their_steps(rows):
    batch = rows(team("red", 2) | team("blue", 3), gamma=0.5)
    assert batch["steps_to_next_obs"].tolist() == [3, 2, 1]
    for name, agents in (("red", 2), ("blue", 3)):
        assert targets(batch, name, steps_to_next_obs=("next", name, "steps_to_next_obs"))[0] == [3 + 3 / 8] * agents


def agent(**sizes):
    return TensorDict({"position": torch.rand(4, 2)} | {name: torch.rand(4, size) for name, size in sizes.items()}, [4])


RAGGED = {
    "agents": lambda: TensorDict(agents=lazy_stack([agent(lidar=3), agent(camera=5)], 1), batch_size=[4]),
    "shapes": lambda: TensorDict(agents=lazy_stack([agent(lidar=3), agent(lidar=5)], 1), batch_size=[4]),
    "rows": lambda: lazy_stack([agent(lidar=3), agent()]),
    "groups": lambda: lazy_stack([agent().set("arm", agent(lidar=1)), agent()]),
    "deep": lambda: lazy_stack([RAGGED["agents"]()] * 2),
    "nested tensor": lambda: TensorDict(
        lidar=torch.nested.nested_tensor([torch.rand(2), torch.rand(3)], layout=torch.jagged), batch_size=[2]
    ),
    "sparse tensor": lambda: TensorDict(lidar=torch.eye(2).to_sparse(), batch_size=[2]),
}


@pytest.mark.parametrize("kind", RAGGED)
def test_ragged_entries_are_refused_by_name(make, kind):
    buffer = make(10)
    with pytest.raises((TypeError, ValueError), match="'lidar'"):
        buffer.extend(RAGGED[kind]())
    assert len(buffer) == 0


def test_agents_that_differ_are_kept_in_a_tensordict_each(make):
    data = RAGGED["agents"]()
    apart = TensorDict({f"agent_{i}": one for i, one in enumerate(data["agents"].unbind(-1))}, [4])
    buffer = make(10)
    buffer.extend(apart)
    torch.testing.assert_close(buffer[:].cpu().to_dict(), apart.cpu().to_dict())


def test_an_even_lazy_stack_is_stored(make):
    data, buffer = TensorDict(agents=lazy_stack([agent(lidar=3), agent(lidar=3)], 1), batch_size=[4]), make(10)
    buffer.extend(data)
    assert buffer[:]["agents", "lidar"].cpu().equal(data["agents", "lidar"])


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2)])
def test_teams_can_have_an_axis_of_one_agent(make, sizes):
    data, buffer = stream(range(3)), make(10, num_envs=1, n_step=3, gamma=1)
    for name, agents in zip(("red", "blue"), sizes, strict=True):
        data["next", name] = TensorDict(
            reward=REWARDS[None, :, None].repeat(1, 1, agents, 1), batch_size=[1, 3, agents]
        )
    buffer.extend(data)
    row = buffer[0]["next"]
    for name, agents in zip(("red", "blue"), sizes, strict=True):
        assert row[name, "reward"].tolist() == [[7]] * agents
        assert row[name, "steps_to_next_obs"].flatten().tolist() == [3] * agents
