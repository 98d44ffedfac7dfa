"""The model's `n_steps` and `gamma` are used, or their mismatch is refused."""

import copy
import gc
import weakref

import pytest
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.envs import BitFlippingEnv

from gpureplay.sb3 import HerReplayBuffer, ReplayBuffer
from tests.envs import NUMBER, Counter
from tests.sb3.test_models import as_dict

# SB3 says this of any class that it is given, before it makes the buffer.
pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=.` is ignored because a custom")


class Watched(ReplayBuffer):
    """Keeps what the model was given."""

    def sample(self, batch_size, env=None):
        self.last = super().sample(batch_size, env)
        return self.last


@pytest.fixture
def model(target):
    def model(buffer=(), env=None, kind=Watched, **options):
        return TD3(
            "MlpPolicy" if env is None else "MultiInputPolicy",
            env or Counter(lengths=(9,)),
            replay_buffer_class=kind,
            replay_buffer_kwargs={"backend": target.backend} | dict(buffer),
            policy_kwargs={"net_arch": []},
            **{"buffer_size": 20, "learning_starts": 99, "seed": 0, "device": target.device} | options,
        )

    return model


def trained_on(learner):
    """The largest return and the smallest discount in a step of training. Counter's first rewards are 1, 2, 3, 4."""
    learner.learn(0, reset_num_timesteps=False).train(1, 64)
    samples = learner.replay_buffer.last
    return samples.rewards.max().item(), None if samples.discounts is None else samples.discounts.min().item()


THREE_STEPS, TWO_STEPS, ONE_STEP = (5, 0.125), (5, 0.25), (4, None)  # for gamma=0.5


@pytest.mark.parametrize("is_dict", [False, True])
@pytest.mark.parametrize(
    ("options", "buffer", "expected"),
    [
        ({}, {}, ONE_STEP),
        ({"n_steps": 3}, {}, THREE_STEPS),
        ({}, {"n_steps": 2}, TWO_STEPS),
        ({"n_steps": 2}, {"n_steps": 2, "gamma": 0.5}, TWO_STEPS),
    ],
    ids=str,
)
def test_the_models_settings_are_used(model, options, buffer, expected, is_dict):
    env = as_dict(Counter(lengths=(9,))) if is_dict else None
    assert trained_on(model(buffer, env, gamma=0.5, **options).learn(4)) == expected


@pytest.mark.parametrize(
    ("options", "buffer", "message"),
    [
        ({"n_steps": 3}, {"n_steps": 2}, "the buffer has n_steps=2 and the model has n_steps=3"),
        ({"n_steps": 3}, {"n_steps": 1}, "the buffer has n_steps=1 and the model has n_steps=3"),
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.5}, "the buffer has gamma=0.5 and the model has gamma=0.9"),
        ({}, {"gamma": 0.5}, "the buffer has gamma=0.5 and the model has gamma=0.99"),
    ],
)
def test_a_mismatch_is_refused_when_the_model_is_made(model, options, buffer, message):
    with pytest.raises(ValueError, match=message):
        model(buffer, **options)


def test_hindsight_refuses_the_models_n_steps(target):
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"backend": target.backend}}
    with pytest.raises(ValueError, match="n_steps must be 1, in the model"):
        DQN("MultiInputPolicy", BitFlippingEnv(4), n_steps=3, device=target.device, **options)
    learner = DQN("MultiInputPolicy", BitFlippingEnv(4), device=target.device, buffer_size=9, **options).learn(4)
    learner.n_steps = 3
    with pytest.raises(ValueError, match="n_steps must be 1, in the model"):
        learner.train(1)
    learner.n_steps = 1
    learner.train(1)


def test_later_changes_of_the_model_are_followed(model):
    learner = model({"gamma": 0.99}, n_steps=3).learn(4)
    learner.gamma, learner.n_steps = 0.5, 2
    assert trained_on(learner) == TWO_STEPS


def test_a_loaded_model_gives_its_new_settings(model, target, tmp_path):
    model(n_steps=3).save(tmp_path / "model")
    loaded = TD3.load(tmp_path / "model", Counter(lengths=(9,)), target.device, n_steps=2, gamma=0.5)
    assert trained_on(loaded.learn(4)) == TWO_STEPS


def test_a_model_that_was_saved_with_a_mismatch_opens_and_is_refused_when_it_trains(model, target, tmp_path):
    model({"n_steps": 2, "gamma": 0.99}).save(tmp_path / "model")
    loaded = TD3.load(tmp_path / "model", Counter(lengths=(9,)), target.device, gamma=0.5).learn(4)
    with pytest.raises(ValueError, match=r"set model\.replay_buffer\.gamma = 0\.5"):
        trained_on(loaded)
    loaded.replay_buffer.gamma = 0.5
    assert trained_on(loaded) == TWO_STEPS


@pytest.mark.parametrize("route", ["file", "assignment"])
@pytest.mark.parametrize(("options", "buffer"), [({}, {}), ({"n_steps": 3}, {}), ({}, {"n_steps": 3, "gamma": 0.99})])
def test_another_models_buffer_takes_this_ones_settings(model, tmp_path, options, buffer, route):
    first, second, third = model(buffer, **options).learn(4), model(n_steps=2, gamma=0.5), model(gamma=0.5)
    first.save_replay_buffer(tmp_path / "buffer")
    for learner in (second, third):
        if route == "file":
            learner.load_replay_buffer(tmp_path / "buffer")
            assert learner.replay_buffer.n_steps == learner.n_steps
        else:
            learner.replay_buffer = first.replay_buffer
    assert trained_on(second) == TWO_STEPS
    assert trained_on(third) in [ONE_STEP, (4, 0.5)]


def test_a_buffer_made_by_hand_keeps_its_n_steps_unless_the_model_asks_for_others(model, target):
    learner = model(gamma=0.5)
    arguments = 20, NUMBER, Counter.action_space, target.device
    learner.replay_buffer = Watched(*arguments, n_steps=2, gamma=0.5, backend=target.backend)
    assert trained_on(learner.learn(4)) == TWO_STEPS
    learner.n_steps = 3
    with pytest.raises(ValueError, match=r"set model\.replay_buffer\.n_steps = 3, or model\.n_steps = 2"):
        trained_on(learner)
    learner.replay_buffer.n_steps = 3
    assert trained_on(learner) == THREE_STEPS


def test_an_assigned_buffer_meets_the_model_at_its_first_step(model, target):
    learner = model(n_steps=2, gamma=0.5)
    learner.replay_buffer = ReplayBuffer(20, NUMBER, Counter.action_space, target.device, backend=target.backend)
    assert learner.learn(4).replay_buffer.sample(64).discounts.min() == 0.25


def test_a_second_buffer_that_a_model_makes_keeps_its_own_settings(target):
    class WithDemonstrations(TD3):
        def _setup_model(self):
            super()._setup_model()
            self.demonstrations = ReplayBuffer(9, NUMBER, self.action_space, self.device, backend=target.backend)

    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"backend": target.backend}}
    learner = WithDemonstrations("MlpPolicy", Counter(), n_steps=3, device=target.device, **options)
    assert (learner.replay_buffer.n_steps, learner.demonstrations.n_steps) == (3, 1)


def test_a_buffer_outlives_its_model_and_does_not_keep_it(model):
    learner = model(n_steps=2, gamma=0.5).learn(4)
    buffer, reference = learner.replay_buffer, weakref.ref(learner)
    del learner
    gc.collect()
    assert reference() is None
    assert buffer.sample(64).rewards.max() == copy.deepcopy(buffer).sample(64).rewards.max() == 5
