"""Image observations: random shifts, and rows in host memory."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from gpureplay import Frames
from gpureplay.sb3 import ReplayBuffer
from tests.sb3.test_buffers import ACTION, VECTOR, stream

FIRST, LAST = spaces.Box(0, 255, (2, 6, 7), np.uint8), spaces.Box(0, 255, (6, 7, 2), np.uint8)
SCALED = spaces.Box(0, 1, (2, 6, 7), np.float32)
NINE_SHIFTS = {(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)}


@pytest.fixture
def make(target):
    def make(space, **options):
        return ReplayBuffer(10, space, ACTION, target.device, backend=target.backend, **options)

    return make


def shifts_of(samples, image):
    """The (dy, dx) that turns `image` into each sample. The one axis of size 2 holds the channels."""
    samples = samples.cpu().numpy()
    if image.shape[-1] == 2:
        samples, image = np.moveaxis(samples, -1, 1), np.moveaxis(image, -1, 0)
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")
    crops = {padded[:, 1 + dy : 7 + dy, 1 + dx : 8 + dx].tobytes(): (dy, dx) for dy, dx in NINE_SHIFTS}
    return [crops[sample.tobytes()] for sample in samples]


@pytest.mark.parametrize("options", [{}, {"optimize_memory_usage": True, "n_steps": 2, "gamma": 0.5}], ids=str)
@pytest.mark.parametrize("space", [FIRST, LAST, SCALED], ids=["channels first", "channels last", "scaled"])
def test_images_are_shifted_apart_and_keep_their_dtype(make, space, options):
    buffer, step = make(space, shift=1, **options), next(stream(space, 1, 1))
    buffer.add(*step)
    samples = pickle.loads(pickle.dumps(buffer)).sample(200)
    before, after = shifts_of(samples.observations, step[0][0]), shifts_of(samples.next_observations, step[1][0])
    assert set(before) == set(after) == NINE_SHIFTS
    assert before != after


def test_only_the_images_of_a_dict_are_shifted(make):
    space = spaces.Dict({"front": FIRST, "wrist": LAST, "table": SCALED, "state": VECTOR})
    buffer, step = make(space, shift=1), next(stream(space, 1, 1))
    buffer.add(*step)
    samples = buffer.sample(200)
    for got, given in ((samples.observations, step[0]), (samples.next_observations, step[1])):
        assert all(set(shifts_of(got[key], given[key][0])) == NINE_SHIFTS for key in ("front", "wrist"))
        assert all((got[key].cpu().numpy() == given[key]).all() for key in ("table", "state"))


@pytest.mark.parametrize(
    ("offload", "fields"),
    [
        (True, "['obs', 'next_obs']"),
        (["obs", "next_obs"], "['obs', 'next_obs']"),
        (["observations", "actions"], "['obs', 'action']"),
        ("front", "[('obs', 'front'), ('next_obs', 'front')]"),
        ([("next_obs", "front")], "[('next_obs', 'front')]"),
    ],
)
def test_offloaded_fields_stay_so_through_a_pickle_and_a_move(make, offload, fields):
    space = spaces.Dict({"front": FIRST, "state": VECTOR})
    buffer, step = make(space, offload=offload), next(stream(space, 1, 1))
    buffer.add(*step)
    buffer = pickle.loads(pickle.dumps(buffer))
    inner, buffer._backend = buffer._buffer, None
    if inner.device.type == "cpu":
        inner._store.device = torch.device("cpu", 0)  # passes for another device
    buffer.device = "cpu"
    assert buffer._buffer is not inner and f"offload={fields}" in repr(buffer._buffer)
    assert (buffer.sample(1).next_observations["front"].numpy() == step[1]["front"]).all()


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (VECTOR, {"shift": 4}, "shift moves images"),
        (FIRST, {"shift": -1}, "shift must be at least 0"),
        (FIRST, {"shift": True}, "shift must be an integer"),
        (FIRST, {"offload": ["pixels"]}, r"\['obs', 'next_obs', 'action'\], got \['pixels'\]"),
        (FIRST, {"offload": 1}, "offload must be a list"),
    ],
)
def test_bad_options_name_the_cause(make, space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(space, **options)


class Sides(gymnasium.Env):
    """Lights the left or the right half of an image, channels last, and rewards the action that says which."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def __init__(self, action_space):
        self.action_space = action_space

    def show(self, side):
        self.side, image = side, np.zeros((36, 36, 1), np.uint8)
        image[:, 18 * side : 18 * side + 18] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(self.np_random.integers(2)), {}

    def step(self, action):
        return self.show(self.side), float((np.sum(action) > 0) == self.side), True, False, {}


def learner(target, algorithm, policy, env, buffer=(), **options):
    return algorithm(
        policy,
        env,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"backend": target.backend, "shift": 4, "offload": True} | dict(buffer),
        policy_kwargs={"net_arch": []},
        **{"buffer_size": 400, "batch_size": 16, "seed": 0, "device": target.device} | options,
    )


def test_dqn_learns_from_shifted_images(target):
    env, always_exploring = Sides(spaces.Discrete(2)), {"learning_starts": 40, "exploration_final_eps": 1.0}
    model = learner(target, DQN, "MlpPolicy", env, train_freq=1, learning_rate=2e-4, **always_exploring).learn(300)
    images = torch.as_tensor(np.stack([env.show(0), env.show(1)]), device=target.device).movedim(-1, 1)
    torch.testing.assert_close(model.q_net(images).cpu(), torch.eye(2), rtol=0, atol=0.25)


def test_sac_trains_on_shifted_stacks(target):
    env = VecFrameStack(DummyVecEnv([lambda: Sides(spaces.Box(-1, 1, (1,)))]), 2)
    model = learner(target, SAC, "CnnPolicy", env, {"frames": Frames(2, spare=2)}, learning_starts=8)
    before = torch.nn.utils.parameters_to_vector(model.critic.parameters()).detach()
    after = torch.nn.utils.parameters_to_vector(model.learn(11).critic.parameters())
    assert after.isfinite().all() and not after.equal(before)
    edges = (model.replay_buffer.sample(200).observations[:, -1, 0] == 255).sum(1)
    assert set(edges.tolist()) == set(range(14, 23))
