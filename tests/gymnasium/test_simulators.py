"""Record around simulators that keep to Gymnasium's interface only in part."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import OrderEnforcing, TransformObservation

from gpureplay.gymnasium import Record
from tests.gymnasium.simulators import IsaacEnv, ManiSkillVectorEnv, Scene

SIX_STEPS = [
    [(0, 1), (1, 2), (10, 11), (11, 12), (20, 21), (21, 22)],
    [(100, 101), (101, 102), (102, 103), (110, 111), (111, 112), (112, 113)],
]


@pytest.fixture
def buffer(target):
    return target.replay(100, num_envs=2)


def run(envs, steps):
    for _ in range(steps):
        result = envs.step(torch.zeros(2, 1))
    return result


def pairs(buffer, **options):
    rows = buffer.get(buffer.ids(), **options)
    both = torch.cat([rows["obs"]["state"], rows["next_obs"]["state"]], 1)
    return [list(map(tuple, both[rows.ids % 2 == env].tolist())) for env in range(2)]


SIMULATORS = {
    "ManiSkill": lambda device: ManiSkillVectorEnv(Scene(device)),
    "ManiSkill, wrapped": lambda device: VectorWrapper(ManiSkillVectorEnv(Scene(device))),
    "Isaac Lab": IsaacEnv,
    "Isaac Lab, as gymnasium.make wraps it": lambda device: OrderEnforcing(IsaacEnv(device)),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_final_observations_are_stored(target, buffer, name):
    envs = Record(SIMULATORS[name](target.device), buffer)
    envs.reset(seed=0)
    run(envs, 6)
    assert (pairs(buffer), envs.num_envs) == (SIX_STEPS, 2)
    rows = buffer.get([2, 5])
    assert (rows["terminated"].tolist(), rows["truncated"].tolist()) == ([True, False], [False, True])


def test_maniskill_without_auto_reset_is_reset_by_index(target, buffer):
    envs = Record(ManiSkillVectorEnv(Scene(target.device), auto_reset=False), buffer)
    envs.reset()
    for _ in range(6):
        _, _, terminated, truncated, _ = run(envs, 1)
        envs.reset(options={"env_idx": (terminated | truncated).nonzero()[:, 0]})
    assert pairs(buffer) == SIX_STEPS
    assert pairs(buffer, n_step=3, gamma=1)[1][0] == (100, 103)


@pytest.mark.parametrize("chosen", [[0], np.array([0]), torch.tensor([0]), torch.tensor([True, False])], ids=repr)
@pytest.mark.parametrize("name", ["ManiSkill", "Isaac Lab"])
def test_a_reset_by_index_cuts_only_its_envs(target, buffer, name, chosen):
    envs = Record(SIMULATORS[name](target.device), buffer)
    envs.reset()
    run(envs, 1)
    envs.reset(**{"options": {"env_idx": chosen}} if name == "ManiSkill" else {"env_ids": chosen})
    run(envs, 1)
    assert pairs(buffer, n_step=2, gamma=1) == [[(0, 1), (10, 11)], [(100, 102), (101, 102)]]


@pytest.mark.parametrize("name", ["ManiSkill", "Isaac Lab"])
def test_a_reset_mask_that_is_ignored_cuts_every_env(target, buffer, name):
    envs = Record(SIMULATORS[name](target.device), buffer)
    envs.reset()
    run(envs, 1)
    envs.reset(options={"reset_mask": np.array([True, False])})
    run(envs, 1)
    assert pairs(buffer, n_step=2, gamma=1) == [[(0, 1), (10, 11)], [(100, 101), (110, 111)]]


def test_isaac_labs_groups_are_stored_even_if_its_space_lacks_them(buffer):
    envs = Record(IsaacEnv(), buffer)
    envs.reset()
    run(envs, 2)
    envs, buffer = pickle.loads(pickle.dumps((envs, buffer)))
    run(envs, 1)
    assert buffer.get(buffer.ids())["next_obs"]["critic"].flatten().tolist() == [-1, -101, -2, -102, -11, -103]


@pytest.mark.parametrize("declares_its_mode", [True, False])
def test_isaac_lab_without_final_observations_is_pointed_to_the_recipe(buffer, declares_its_mode):
    simulator = IsaacEnv(compute_final_obs=False)
    if not declares_its_mode:
        simulator.metadata = {}
    envs = Record(simulator, buffer)
    envs.reset()
    with pytest.raises(ValueError, match=r"compute_final_obs = True.*mask=~truncated"):
        run(envs, 2)
    assert pairs(buffer) == [[(0, 1)], [(100, 101)]]


def test_a_wrapper_that_leaves_the_final_observation_unchanged_is_named(buffer):
    with pytest.raises(ValueError, match="TransformObservation changes observations but not the final one"):
        Record(TransformObservation(IsaacEnv(), lambda obs: obs["state"], None), buffer)

    class Flat(gymnasium.Wrapper):  # It has a step of its own, so only its values can show it.
        def reset(self, **options):
            return self.env.reset(**options)[0]["state"], {}

        def step(self, action):
            obs, *rest = self.env.step(action)
            return obs["state"], *rest

    envs = Record(Flat(IsaacEnv()), buffer)
    envs.reset()
    with pytest.raises(ValueError, match="put Record inside it"):
        run(envs, 2)


def test_batched_envs_are_not_called_single(target, buffer):
    with pytest.raises(ValueError, match="a vector env of 2 needs a buffer made with num_envs=2"):
        Record(IsaacEnv(), target.replay(10))
    with pytest.raises(ValueError, match="such as ManiSkillVectorEnv"):
        Record(Scene(), buffer)
    alone = IsaacEnv()
    alone.num_envs = 1
    with pytest.raises(ValueError, match="a vector env of 1 needs a buffer made with num_envs=1, got num_envs=None"):
        Record(alone, target.replay(10))
