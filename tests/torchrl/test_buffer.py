"""The adapter with TorchRL's collectors, losses and own buffers."""

import io
import pickle

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.postprocs import MultiStep
from torchrl.envs import GymEnv, GymWrapper, SerialEnv
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer

from gpureplay import Field, Frames, Keys, Prioritized
from tests.envs import Counter


def counters(lengths=(3, 1, 4, 2)):
    return SerialEnv(2, [lambda index=index: GymWrapper(Counter(index, lengths)) for index in range(2)])


def collector(env, steps, batches=1, **options):
    frames = steps * env.batch_size.numel()
    policy = env.rand_action
    return Collector(env, policy, frames_per_batch=frames, total_frames=frames * batches, **options)


@pytest.fixture(scope="module")
def collected():
    return next(iter(collector(counters(), 12)))


@pytest.fixture
def data(collected):
    """[2, 12]"""
    return collected.clone()


def assert_same(left, right):
    assert left.batch_size == right.batch_size
    torch.testing.assert_close(left.cpu().to_dict(), right.cpu().to_dict())


def test_flat_data_comes_back_as_from_torchrls_buffer(make, data):
    ours, theirs = make(30, batch_size=50), TensorDictReplayBuffer(storage=LazyTensorStorage(30), batch_size=50)
    flat = data.reshape(-1)
    assert ours.extend(flat.clone()).tolist() == theirs.extend(flat.clone()).tolist()
    assert ours.add(flat[3].clone()) == theirs.add(flat[3].clone())
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
    sample, info = ours.sample(return_info=True)
    assert set(sample.keys(True, True)) == set(theirs.sample().keys(True, True))
    assert_same(sample, theirs[info["index"].cpu()].set("index", info["index"].cpu()))
    assert_same(ours[:].exclude("index"), theirs[:].exclude("index"))
    assert_same(ours[3].exclude("index"), flat[3])
    assert next(iter(ours)).batch_size == (50,)


@pytest.mark.parametrize("options", [{}, {"num_envs": 2}, {"frames": Frames(1)}, {"num_envs": 2, "frames": Frames(1)}])
def test_collector_batches_are_stored_at_the_index_they_are_given(make, data, options):
    buffer = make(100, **options)
    index = buffer.extend(data)
    assert data["index"].tolist() == index.tolist()
    assert_same(buffer[index.flatten()], data.reshape(-1))


def test_nested_batch_sizes_survive_and_no_role_is_needed(make):
    agents = TensorDict(
        {"obs": torch.rand(2, 5, 3, 4), "arms": TensorDict(x=torch.rand(2, 5, 3, 6), batch_size=[2, 5, 3, 6])},
        [2, 5, 3],
    )
    data = TensorDict({"agents": agents, "reward": torch.rand(2, 5, 3).double(), "empty": {}}, [2, 5])
    buffer = make(10, num_envs=2)
    rows = buffer[buffer.extend(data).flatten()]
    assert (rows["agents"].batch_size, rows["agents", "arms"].batch_size) == ((10, 3), (10, 3, 6))
    assert_same(rows, data.reshape(-1))


def test_n_step_matches_multistep_across_writes(make, data):
    buffer = make(100, num_envs=2, n_step=3, gamma=0.9)
    index = [buffer.extend(data[:, :5]), buffer.add(data[:, 5])[:, None], buffer.extend(data[:, 6:])]
    rows, expected = buffer[torch.cat(index, 1).flatten()], MultiStep(0.9, 3)(data).reshape(-1)
    names = ["observation", "action", "steps_to_next_obs", ("next", "observation"), ("next", "reward")]
    assert_same(rows.select(*names), expected.select(*names))
    # MultiStep leaves the first step's flags. Here they belong to the next observation.
    flags = {row["next", "observation"].item(): row["next", "terminated"].item() for row in data.reshape(-1)}
    assert [flags[obs.item()] for obs in rows["next", "observation"]] == rows["next", "terminated"].flatten().tolist()


def test_a_reward_for_each_agent_is_summed(make, data):
    rewards = data["next"].pop("reward")[:, :, None] * torch.tensor([[1], [-1]])  # [E, T, agents, 1]
    data["next", "agents"] = TensorDict(reward=rewards, batch_size=[2, 12, 2])
    buffer = make(100, num_envs=2, n_step=2, gamma=0.5, keys=Keys(reward=("next", "agents", "reward")))
    start = data["observation"][0, 0].item()
    total = (start + 1) + 0.5 * (start + 2)
    assert buffer[buffer.extend(data)[0, 0]]["next", "agents", "reward"].tolist() == [[total], [-total]]


@pytest.mark.parametrize("evidence", ["observation", ("collector", "traj_ids")])
def test_no_window_joins_batches_that_a_reset_divides(make, evidence):
    buffer = make(100, num_envs=2, n_step=3, gamma=0.5)
    for batch in collector(counters((9,)), 2, batches=2, reset_at_each_iter=True):
        buffer.extend(batch.exclude("collector" if evidence == "observation" else "observation"))
    assert buffer[:]["steps_to_next_obs"].tolist() == [2, 2, 1, 1] * 2


@pytest.mark.filterwarnings("ignore:split_trajs=True produces")
def test_padding_of_split_trajectories_is_left_out(make):
    batch, buffer = next(iter(collector(counters(), 8, split_trajs=True))), make(100)
    buffer.extend(batch)
    assert batch.numel() > len(buffer) == 16
    assert (buffer[:]["next", "observation"] - buffer[:]["observation"] == 1).all()


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_can_write_by_itself(make, extend_buffer):
    buffer = make(100, num_envs=2, n_step=2, gamma=0.5)
    list(collector(counters((9,)), 2, batches=2, replay_buffer=buffer, extend_buffer=extend_buffer))
    assert buffer[:]["steps_to_next_obs"].tolist() == [2] * 6 + [1] * 2


def test_single_frames_are_stacked_under_the_given_name(make, data):
    data.rename_key_("observation", "pixels").rename_key_(("next", "observation"), ("next", "pixels"))
    buffer = make(100, num_envs=2, frames=Frames(2, stacked=False), keys=Keys(obs="pixels"))
    rows = buffer[buffer.extend(data)[0, :4]]
    assert (rows["pixels"].squeeze(-1) % 10).tolist() == [[0, 0], [0, 1], [1, 2], [0, 0]]
    assert rows["next", "pixels"][:, 1].cpu().equal(data["next", "pixels"][0, :4])


def weights_by_row(buffer):
    sample = buffer.sample(400).cpu()
    return torch.zeros(len(buffer)).index_put_([sample["index"]], sample["priority_weight"])


def test_weights_match_torchrls(make, data):
    pair = (
        make(30, alpha=0.7, beta=0.5),
        TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(30)),
    )
    for buffer in pair:
        buffer.extend(data[0].clone().set("td_error", torch.linspace(1, 3, 12)))
    torch.testing.assert_close(*map(weights_by_row, pair))
    errors = torch.tensor([[1e-4, 1e-5], [2.0, 5.0]])  # the least is too small to be drawn, yet sets the scale
    for buffer in pair:
        buffer.update_tensordict_priority(TensorDict({"index": torch.tensor([4, 7]), "td_error": errors}, [2]))
        buffer.update_priority(torch.tensor([0, 1]), 4.0)
    drawn = torch.arange(12) != 4
    torch.testing.assert_close(*(weights_by_row(buffer)[drawn] for buffer in pair))
    pair[0].beta = 0
    assert (pair[0].sample(9)["priority_weight"] == 1).all()


def test_priorities_in_a_collector_batch_go_to_their_rows(make, data):
    buffer = make(100, num_envs=2, priority=Prioritized(eps=0), priority_key=("loss", "error"))
    errors = torch.zeros(2, 12, 1).index_put_([torch.tensor(1), torch.tensor(4)], torch.tensor(1.0))
    buffer.extend(data.set(("loss", "error"), errors))
    assert (buffer.sample(20)["observation"] == data["observation"][1, 4].item()).all()
    buffer.empty()
    buffer.extend(data, update_priority=False)
    assert len(buffer.sample(24)["index"].unique()) == 24


def dqn(env):
    actor = QValueActor(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)), spec=env.action_spec_unbatched)
    return DQNLoss(actor, action_space=env.action_spec_unbatched), "loss"


def sac(env):
    class Critic(nn.Linear):
        def forward(self, obs, action):
            return super().forward(torch.cat([obs, action], -1))

    head = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], spec=env.action_spec_unbatched, distribution_class=TanhNormal)
    return SACLoss(actor, ValueOperator(Critic(4, 1), ["observation", "action"])), "loss_qvalue"


@pytest.mark.parametrize(("build", "name"), [(dqn, "CartPole-v1"), (sac, "Pendulum-v1")])
def test_losses_train_and_set_priorities(make, target, build, name):
    torch.manual_seed(0)
    env = SerialEnv(2, lambda: GymEnv(name))
    env.set_seed(0)
    loss, main = build(env)
    loss.to(target.device).make_value_estimator(gamma=0.9)
    SoftUpdate(loss, tau=0.01)
    hook = ReplayBufferTrainer(make(100, batch_size=32, num_envs=2, n_step=3, gamma=0.9, alpha=0.6))
    hook.extend(next(iter(collector(env, 20))))
    optimizer, rows = torch.optim.Adam(loss.parameters(), 0.1), hook.replay_buffer[:]
    before = loss(rows.clone())[main]
    for _ in range(25):
        sample = hook.sample(None)
        optimizer.zero_grad()
        loss(sample)[main].backward()
        optimizer.step()
        hook.update_priority(sample)
    assert loss(rows.clone())[main] < 0.7 * before
    assert sample["priority_weight"].std() > 0


def test_a_loss_discounts_by_the_steps_taken(make):
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    loss, buffer = dqn(env)[0], make(100, num_envs=2, n_step=3, gamma=0.5)
    loss.make_value_estimator(gamma=0.5)
    SoftUpdate(loss, tau=0.01)
    buffer.extend(next(iter(collector(env, 4))))
    rows = buffer[:].cpu()
    loss(rows)
    values = [loss.value_network(part.select("observation"))["action_value"] for part in (rows, rows["next"])]
    steps = torch.tensor([3, 3, 3, 3, 2, 2, 1, 1])
    goal = 2 * (1 - 0.5**steps) + 0.5**steps * values[1].amax(1)
    torch.testing.assert_close(rows["td_error"].flatten(), ((values[0] * rows["action"]).sum(1) - goal).square())


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_a_restored_buffer_continues(make, data, way):
    first, second = (make(20, num_envs=2, n_step=3, gamma=0.5, alpha=0.6, beta=beta) for beta in (0.9, 0.1))
    data["agents"] = TensorDict(x=torch.rand(2, 12, 3), batch_size=[2, 12, 3])
    first.extend(data[:, :6].set("td_error", torch.rand(2, 6)))
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert second[0]["agents"].batch_size == (3,)
    for buffer in (first, second):
        buffer.extend(data[:, 6:])
    assert_same(first.sample(64), second.sample(64))
    assert second.write_count == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 3, "gamma": 0.9}, "flat data"),
        ({"frames": Frames(4, stacked=False)}, "flat data"),
        ({"n_step": 3, "num_envs": 2}, "needs gamma"),
        ({"alpha": 0.5, "priority": Prioritized()}, "either alpha"),
        ({"transform": lambda data: data}, r"takes no transform=: pass storage=LazyTensorStorage\(10\)"),
        ({"sampler": SliceSampler(slice_len=2)}, "takes no sampler="),
        ({"fields": {"state": Field(batch_dim=1)}}, "no batch_dim"),
        ({"keys": Keys(discount="discount")}, "gamma alone"),
    ],
)
def test_unsupported_options_say_so(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(10, **options)


def test_misuse_says_what_to_do(make, data):
    buffer = make(8, num_envs=2, n_step=2, gamma=0.9)
    buffer.extend(data)
    for call, error, message in [
        (lambda: buffer.extend(data.reshape(-1)), ValueError, "do not flatten"),
        (lambda: buffer.extend(data[:1]), ValueError, r"takes \[2, time\], got batch size \[1, 12\]"),
        (lambda: buffer.add(data), ValueError, "extend takes many"),
        (lambda: buffer.extend(MultiStep(0.9, 2)(data)), ValueError, "n-step returns already"),
        (lambda: buffer.extend(data.to_dict()), TypeError, "must be a TensorDict"),
        (lambda: buffer.extend(data.clone().set_non_tensor("task", "lift")), TypeError, r"exclude\(\('task',\)\)"),
        (buffer.sample, ValueError, "pass batch_size"),
        (lambda: buffer[0], IndexError, "not a position"),
        (lambda: buffer.append_transform(abs), AttributeError, "'transform'.*pass storage="),
        (lambda: buffer.load_state_dict({"_storage": {}}), ValueError, "not the state of"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert buffer.write_count == 24


@pytest.mark.filterwarnings("ignore:Replay buffer is not shared")
def test_a_multi_process_collector_cannot_fill_a_copy(make):
    with pytest.raises(NotImplementedError, match="call extend"):
        make(10).share()
    with pytest.raises(AttributeError, match="call extend"):
        MultiSyncCollector([counters], frames_per_batch=2, replay_buffer=make(10))


@pytest.mark.parametrize("constructor", [None, staticmethod(lambda source: None)], ids=["gone", "changed"])
def test_samples_do_not_need_tensordicts_private_constructor(make, data, monkeypatch, constructor):
    class Public:
        def __new__(cls, *arguments, **options):
            return TensorDict(*arguments, **options)

    if constructor:
        Public._new_unsafe = constructor
    buffer = make(100)
    buffer.extend(data.set("agents", TensorDict(x=torch.rand(2, 12, 3), batch_size=[2, 12, 3])))
    monkeypatch.setattr("gpureplay.torchrl._data.TensorDict", Public)  # TensorDict itself needs the name
    assert_same(buffer[:], data.reshape(-1))
    assert buffer[:]["agents"].batch_size == (24, 3)
