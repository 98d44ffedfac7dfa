"""Record around real Gymnasium and ALE envs."""

import contextlib
import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from gpureplay import Feed, Frames, Keys
from gpureplay.gymnasium import Record
from tests.envs import NESTED, NUMBER, Counter, nested, transitions
from tests.gpu.helpers import no_waits

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
every_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
forks = pytest.mark.filterwarnings("ignore:.*fork")


def counters(mode, count=2, kind=SyncVectorEnv, lengths=(3, 1, 4, 2), space=NUMBER, **options):
    return kind([partial(Counter, index, lengths, space) for index in range(count)], autoreset_mode=mode, **options)


def run(envs, steps):
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(np.zeros((envs.num_envs, 1), np.float32))
        done = np.array((terminated | truncated).tolist(), bool)
        if envs.metadata["autoreset_mode"] is DISABLED and done.any():
            envs.reset(options={"reset_mask": done})


def rows_of(buffer, env=0, **options):
    ids = buffer.ids()
    batch = buffer.get(ids[ids % (buffer.num_envs or 1) == env], **options)
    obs = [batch[name]["at"] if isinstance(batch[name], dict) else batch[name] for name in ("obs", "next_obs")]
    return list(
        zip(*(part.flatten().tolist() for part in (*obs, batch["terminated"], batch["truncated"])), strict=True)
    )


def assert_holds_the_episodes(buffer, at_least):
    for env in range(buffer.num_envs or 1):
        rows = rows_of(buffer, env)
        assert rows == transitions(env, max(len(rows), at_least))


@every_mode
@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("space", [NUMBER, NESTED], ids=["box", "nested"])
def test_every_mode_stores_the_same_rows(target, mode, space, copies):
    buffer = target.replay(300, num_envs=3)
    envs = Record(counters(mode, 3, space=space, copy=copies), buffer)
    envs.reset()
    run(envs, 20)
    assert_holds_the_episodes(buffer, at_least=14)
    batch = buffer.get(buffer.ids()).to("cpu")
    if space is NESTED:
        for name in ("obs", "next_obs"):
            expected = [nested(int(number))["more"] for number in batch[name]["at"]]
            parts = tuple(torch.as_tensor(np.array(part)) for part in zip(*expected, strict=True))
            torch.testing.assert_close(batch[name]["more"], parts)
    assert batch["reward"].equal((batch["next_obs"]["at"] if space is NESTED else batch["next_obs"])[:, 0])


@every_mode
def test_every_mode_gives_the_same_windows_across_episodes(target, mode):
    buffer = target.sequences(100, 5, boundary="cross", num_envs=2)
    envs = Record(counters(mode), buffer)
    envs.reset()
    run(envs, 9)
    assert buffer.get([0])["obs"].flatten().tolist() == [0, 1, 2, 10, 20]


@forks
@every_mode
def test_async_envs(target, mode):
    buffer = target.replay(100, num_envs=2)
    envs = Record(counters(mode, kind=AsyncVectorEnv), buffer)
    envs.reset()
    run(envs, 12)
    envs.close()
    assert_holds_the_episodes(buffer, at_least=8)


@forks
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_just_after_an_ending_stores_no_filler_step(target, shared_memory):
    buffer = target.replay(100, num_envs=1)
    envs = Record(counters(NEXT_STEP, 1, AsyncVectorEnv, lengths=(3,), shared_memory=shared_memory), buffer)
    for _ in range(2):
        envs.reset()
        run(envs, 3)
    envs.close()
    assert [next_obs - obs for obs, next_obs, *_ in rows_of(buffer)] == [1] * (6 if shared_memory else 5)


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("space", [NUMBER, NESTED], ids=["box", "nested"])
def test_single_env(target, space, autoreset):
    buffer, env = target.replay(100), Counter(space=space)
    env = Record(gymnasium.wrappers.Autoreset(env) if autoreset else env, buffer)
    env.reset()
    for _ in range(16):
        _, _, terminated, truncated, _ = env.step([0.5])
        if (terminated or truncated) and not autoreset:
            env.reset()
    assert_holds_the_episodes(buffer, at_least=11)
    torch.testing.assert_close(buffer.get([0])["action"], target.tensor([[0.5]]))


def test_discrete_and_tuple_observations_of_a_registered_env(target):
    buffer = target.replay(10)
    env = Record(gymnasium.make("Blackjack-v1"), buffer)
    obs, _ = env.reset(seed=0)
    next_obs, reward, *_ = env.step(0)
    row = buffer.get([0])
    assert [tuple(part.item() for part in row[name]) for name in ("obs", "next_obs")] == [obs, next_obs]
    assert (row["reward"].item(), row["action"].dtype) == (reward, torch.int64)
    assert env.spec.id == "Blackjack-v1"


def test_the_action_is_stored_as_it_was_given(target):
    class Clipping(Counter):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    buffer = target.replay(10)
    env = Record(Clipping(), buffer)
    env.reset()
    env.step(np.array([3.0]))
    assert buffer.get([0])["action"].item() == 3


@every_mode
def test_a_partial_reset_cuts_only_its_envs(target, mode):
    buffer = target.replay(100, num_envs=2)
    envs = Record(counters(mode, lengths=(9,)), buffer)
    envs.reset()
    run(envs, 2)
    envs.reset(options={"reset_mask": np.array([True, False])})
    run(envs, 1)
    windows = [[row[:2] for row in rows_of(buffer, env, n_step=3, gamma=0.5)] for env in range(2)]
    assert windows == [[(0, 2), (1, 2), (10, 11)], [(1000, 1003), (1001, 1003), (1002, 1003)]]


def test_a_partial_reset_replaces_only_its_envs_filler_steps(target):
    buffer = target.replay(100, num_envs=2)
    envs = Record(counters(NEXT_STEP, lengths=(1,)), buffer)
    envs.reset()
    run(envs, 1)
    envs.reset(options={"reset_mask": np.array([True, False])})
    run(envs, 1)
    assert [rows_of(buffer, 0), rows_of(buffer, 1)] == [transitions(0, 2, (1,)), transitions(1, 1, (1,))]


def test_resets_and_new_wrappers_cut_open_episodes(target):
    buffer, base = target.replay(100), Counter(lengths=(9,))
    first = Record(base, buffer)
    for env in (first, first, Record(base, buffer)):
        env.reset()
        env.step([0.0])
    assert buffer.get(buffer.ids(), n_step=3, gamma=0.5).steps.tolist() == [1, 1, 1]


def test_keys_name_the_fields(target):
    keys = Keys(obs="s", next_obs=("next", "s"), reward=("next", "r"), terminated=None, truncated=None, discount="d")
    buffer = target.replay(100, num_envs=1, keys=keys)
    envs = Record(counters(SAME_STEP, 1), buffer)
    envs.reset()
    run(envs, 5)
    batch = buffer.get(buffer.ids(), n_step=2, gamma=0.5)
    assert (set(batch), set(batch["next"])) == ({"s", "action", "next", "d"}, {"s", "r"})
    assert batch["next"]["s"].flatten().tolist() == [2, 3, 3, 11, 21]
    assert batch.discounts.tolist() == [0.25, 0, 0, 0.5, 0.5]


class Simulator(VectorEnv):
    """Counters behind tensors that it reuses, with integer flags and a dense final_obs."""

    def __init__(self, mode, device, drops_final=False):
        self.inner, self.drops_final = counters(mode), drops_final
        self.metadata, self.num_envs = self.inner.metadata, 2
        self.single_observation_space, self.single_action_space = NUMBER, Counter.action_space
        self.observation_space, self.action_space = batch_space(NUMBER, 2), self.inner.action_space
        self.obs, self.flags = torch.zeros(2, 1, device=device), torch.zeros(2, 2, dtype=torch.int64, device=device)

    def sent(self, array):
        return torch.from_numpy(array).to(self.obs.device, non_blocking=True)

    def reset(self, *, seed=None, options=None):
        return self.obs.copy_(self.sent(self.inner.reset(options=options)[0])), {}

    def step(self, actions):
        obs, reward, *flags, info = self.inner.step(np.zeros((2, 1), np.float32))
        final = np.array([[-1] if row is None else row for row in info.get("final_obs", [None] * 2)], np.float32)
        self.flags.copy_(self.sent(np.array(flags)))
        reward, final = self.sent(reward), self.sent(final)
        info = {} if self.drops_final else {"final_obs": final}
        return self.obs.copy_(self.sent(obs)), reward, *self.flags, info


@every_mode
def test_tensor_envs(target, mode):
    buffer = target.replay(100, num_envs=2)
    envs = Record(Simulator(mode, target.device), buffer)
    envs.reset()
    run(envs, 12)
    assert_holds_the_episodes(buffer, at_least=8)


@every_mode
@pytest.mark.needs("gpu")
@pytest.mark.parametrize("fed", [False, True], ids=["buffer", "feed"])
def test_tensors_on_a_gpu_are_recorded_without_a_wait(target, mode, fed):
    buffer, action = target.replay(100, num_envs=2), torch.zeros(2, 1, device="cuda")
    with Feed(buffer) as feed:
        envs = Record(Simulator(mode, "cuda"), feed.writer() if fed else buffer)
        for surrounding in (contextlib.nullcontext, no_waits):
            with surrounding():
                envs.reset()
                envs.step(action)
        assert (len(buffer), feed.inserted) == (4, 4 * fed)


def test_a_missing_final_observation_is_an_error_that_gives_the_recipe(target):
    buffer = target.replay(100, num_envs=2)
    envs = Record(Simulator(SAME_STEP, target.device, drops_final=True), buffer)
    envs.reset()
    with pytest.raises(ValueError, match=r"mask=~truncated"):
        run(envs, 1)
    with pytest.raises(ResetNeeded):
        run(envs, 1)
    assert len(buffer) == 0


def test_ales_vector_env_gives_the_same_rows_in_both_modes(target):
    options = {"max_num_frames_per_episode": 24, "noop_max": 0, "use_fire_reset": False, "num_threads": 1}
    # Both exist before either is wrapped: ALE's envs share one metadata dict.
    games = [
        pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)
        for mode in (SAME_STEP, NEXT_STEP)
    ]
    batches = []
    for game in games:
        buffer = target.replay(100, num_envs=2, frames=Frames(4))
        envs = Record(game, buffer)
        envs.reset(seed=0)
        for step in range(16):
            if step == 2:  # from here on, the envs end their episodes at different steps
                envs.reset(options={"reset_mask": np.array([False, True])})
            envs.step(np.array([2, 3]))
        batches.append(dict(buffer.get(range(28))))
    torch.testing.assert_close(*batches)
    assert batches[0]["truncated"].nonzero().flatten().tolist() == [10, 15, 22, 27]
    assert batches[0]["obs"][:, 1:].equal(batches[0]["next_obs"][:, :-1])


def test_ales_partial_batches_are_refused(target):
    with pytest.raises(ValueError, match="without batch_size"):
        Record(
            pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 2, batch_size=1, num_threads=1),
            target.replay(10, num_envs=2),
        )


def test_a_copy_records_into_its_own_buffer(target):
    buffer = target.replay(10)
    env = Record(Counter(), buffer)
    env.reset()
    twin, twins_buffer = copy.deepcopy((env, buffer))
    twin.step([0.0])
    assert (len(buffer), len(twins_buffer)) == (0, 1)


def test_mismatches_say_what_to_do(target):
    undeclared = Simulator(NEXT_STEP, "cpu")
    del undeclared.metadata
    for env, buffer, message in [
        (counters(NEXT_STEP), target.replay(10), "num_envs=2, got num_envs=None"),
        (counters(NEXT_STEP), target.replay(10, num_envs=3), "num_envs=2, got num_envs=3"),
        (Counter(), target.replay(10, num_envs=1), "num_envs=None, got num_envs=1"),
        (Counter(space=spaces.Dict({"say": spaces.Text(4)})), target.replay(10), r"\['say'\] has the space Text"),
        (Counter(), target.replay(10, keys=Keys(reward="action")), "Keys.reward cannot be"),
        (undeclared, target.replay(10, num_envs=2), "set env.metadata"),
        (Counter(), [], "buffer must be"),
        ("CartPole-v1", target.replay(10), "env must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Record(env, buffer)


def test_a_full_reset_comes_first(target):
    envs = Record(counters(NEXT_STEP), target.replay(10, num_envs=2))
    with pytest.raises(ResetNeeded, match="before the first step"):
        run(envs, 1)
    with pytest.raises(ResetNeeded, match="without a reset_mask"):
        envs.reset(options={"reset_mask": np.array([True, False])})
