"""The buffers of well-known programs, made and used as they do, with ours in place of TorchRL's."""

import functools

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import Compose, DeviceCastTransform, ExcludeTransform, GrayScale, GymEnv, SerialEnv, ToTensorImage
from torchrl.objectives import SoftUpdate

from tests.torchrl.scenarios import assert_same, assert_same_distribution, described
from tests.torchrl.test_buffer import collector, counters, sac

# These runs choose their storages' devices, and what a GPU changes is in test_on_a_gpu.py.
pytestmark = pytest.mark.needs("cpu")


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("prioritized", [False, True])
def test_torchrls_sac(drop_in, tmp_path, prioritized, on_disk):
    """Its first steps are random, it flattens the collector's batches, and the loss writes the priorities."""
    torch.manual_seed(0)
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
    loss, _ = sac(env)
    SoftUpdate(loss, tau=0.01)

    def made(kind):
        scratch = tmp_path / kind.__class__.__name__
        storage = LazyMemmapStorage(20, device="cpu", scratch_dir=scratch) if on_disk else LazyTensorStorage(20)
        options = {"alpha": 0.7, "beta": 0.5} if prioritized else {}
        buffer = kind(pin_memory=False, prefetch=3, storage=storage, batch_size=8, shared=False, **options)
        return buffer.append_transform(lambda data: data.to("cpu")) if on_disk else buffer

    buffer, theirs = made(drop_in), made(TensorDictPrioritizedReplayBuffer if prioritized else TensorDictReplayBuffer)
    steps = {"frames_per_batch": 8, "total_frames": 24, "init_random_frames": 8}
    for data in Collector(env, loss.actor_network, **steps, auto_register_policy_transforms=False):
        for each in (buffer, theirs):
            each.extend(data.reshape(-1))
        sample = buffer.sample()
        assert described(sample) == described(theirs.sample())
        assert_same(sample.exclude("priority_weight"), theirs[sample["index"]])
        assert loss(sample)["loss_qvalue"].isfinite()
        buffer.update_tensordict_priority(sample)
    if prioritized:
        assert buffer.sample(64)["priority_weight"].std() > 0


@pytest.mark.parametrize("storage", [LazyMemmapStorage, functools.partial(LazyTensorStorage, compilable=True)])
def test_torchrls_ppo(drop_in, storage):
    """Each epoch overwrites the whole buffer with new advantages, and goes through it once."""
    buffer = drop_in(storage=storage(12), sampler=SamplerWithoutReplacement(), batch_size=4, compilable=True)
    for data in collector(counters(), 6, batches=2):
        for epoch in range(3):
            buffer.extend(data.set("advantage", 100 * epoch + torch.arange(12.0).view(2, 6, 1)).reshape(-1))
            batches = list(buffer)
            assert [len(batch) for batch in batches] == [4, 4, 4]
            rows = torch.cat(batches)
            assert_same(rows[rows["index"].argsort()].exclude("index"), data.reshape(-1))


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short flat batch")
def test_torchrls_dreamer(drop_in, tmp_path):
    """It stores bytes, makes float images of each sample, and keeps short trajectories. Its policy rewrites "state"."""
    pixels, as_bytes = ["pixels", ("next", "pixels")], ["pixels_int", ("next", "pixels_int")]

    def has_no_pixels(data):
        assert "pixels" not in data
        return data

    def made(kind, compiles):
        images = ToTensorImage(in_keys=as_bytes, out_keys=pixels), GrayScale(in_keys=pixels)
        transform = Compose(ExcludeTransform(*pixels, inverse=True), has_no_pixels, *images)
        transform.append(DeviceCastTransform(device="cpu"))
        ids = ("collector", "traj_ids")
        return kind(
            pin_memory=False,
            prefetch=None if kind is TensorDictReplayBuffer else 3,
            storage=LazyMemmapStorage(40, scratch_dir=tmp_path / str(compiles), device="cpu", ndim=2),
            sampler=SliceSampler(slice_len=3, strict_length=False, traj_key=ids, cache_values=True, compile=compiles),
            transform=transform,
            batch_size=1500,
        )

    pair = made(drop_in, True), made(TensorDictReplayBuffer, False)
    for data in collector(counters(), 12, batches=2):
        for name, raw in zip(pixels, as_bytes, strict=True):
            data[name], data[raw] = torch.rand(2, 12, 1, 4, 4), torch.randint(256, (2, 12, 4, 4, 3), dtype=torch.uint8)
        data["state"], data["next", "state"] = torch.rand(2, 2, 12, 5)
        for buffer in pair:
            buffer.extend(data)
    samples = [buffer.sample() for buffer in pair]
    assert described(samples[0][:9]) == described(samples[1][:9])
    time, env = samples[0]["index"].unbind(-1)
    assert samples[0]["pixels"].equal(pair[1][env, time]["pixels"])
    ends = [sample["index"][sample["next", "truncated"][:, 0]].tolist() for sample in samples]
    assert_same_distribution(*([*map(tuple, some)] for some in ends))


@pytest.mark.parametrize("storage", [functools.partial(LazyMemmapStorage, shared_init=True), LazyTensorStorage])
def test_torchrls_newer_dreamer(drop_in, storage):
    """It counts writes until the policy takes over, whose steps have more entries than the random ones."""
    pair = []
    for kind in (drop_in, TensorDictReplayBuffer):
        ids = ("collector", "traj_ids")
        sampler = SliceSampler(slice_len=2, strict_length=False, traj_key=ids, cache_values=False, use_gpu=False)
        transform = Compose(functools.partial(TensorDict.to, device="cpu"))
        pair.append(kind(prefetch=8, storage=storage(40, ndim=2), sampler=sampler, transform=transform, batch_size=8))
    for data in collector(counters((9,)), 3, batches=2):
        if pair[0].write_count >= 3:
            data["encoded_latents"] = torch.rand(2, 3, 4)
        for buffer in pair:
            buffer.extend(data)
    assert_same(pair[0][:], pair[1][:])
    assert described(pair[0].sample().reshape(-1, 2)) == described(pair[1].sample().reshape(-1, 2))


def test_torchrls_diffusion(drop_in):
    """The storage is as large as the demonstrations, and no batch is short."""
    env = GymEnv("Pendulum-v1")
    data = torch.cat([env.rollout(max_steps=5) for _ in range(2)])
    buffer = drop_in(
        storage=LazyTensorStorage(len(data)), batch_size=4, sampler=SamplerWithoutReplacement(drop_last=True)
    )
    buffer.extend(data)
    buffer.append_transform(lambda rows: rows.to("cpu"))
    for _ in range(3):
        epoch = torch.cat([buffer.sample(), buffer.sample()])
        assert len(epoch["index"].unique()) == 8
        assert epoch["action"].equal(data["action"][epoch["index"]])


def test_td_mpc2(drop_in):
    """It writes whole episodes, whose first action and reward are NaN. A short one is drawn as often as a long one."""
    sampler = SliceSampler(num_slices=1000, end_key=None, traj_key="episode", truncated_key=None, strict_length=True)
    buffer = drop_in(storage=LazyTensorStorage(300), sampler=sampler, pin_memory=False, prefetch=0, batch_size=4000)
    for number, length in enumerate([8, 3, 200]):
        episode = TensorDict(obs=torch.arange(length)[:, None], reward=torch.ones(length), batch_size=[length])
        episode["reward"][0] = torch.nan
        buffer.extend(episode.set("episode", torch.full((length,), number)))
    batch = buffer.sample().view(-1, 4).permute(1, 0).select("obs", "reward", "episode", "task", strict=False)
    assert (batch["obs"].diff(dim=0) == 1).all() and batch["reward"][1:].isfinite().all()
    short, too_short, _ = batch["episode"][0].bincount().tolist()
    assert 420 < short < 580 and too_short == 0  # 5 standard deviations


def test_r2dreamer(drop_in):
    """It writes a step of all envs at a time, waits for TorchRL's error to stop, and puts new latents back."""
    sampler = SliceSampler(num_slices=4, end_key=None, traj_key="episode", truncated_key=None, strict_length=True)
    buffer = drop_in(storage=LazyTensorStorage(max_size=2e1, ndim=2), sampler=sampler, prefetch=0, batch_size=4 * 3)
    assert buffer.storage.shape is None
    for time in range(14):
        step = {"serial": 100 * torch.arange(2) + time, "episode": torch.arange(2).int(), "deter": torch.zeros(2, 5)}
        buffer.extend(TensorDict(step | {"is_first": torch.tensor([time % 5 == 0] * 2)}, [2]).unsqueeze(1))
        assert buffer.storage.shape.numel() == min(2 * time + 2, 20)
        if time < 2:
            with pytest.raises(RuntimeError, match="sufficient length"):
                buffer.sample(return_info=True)
    sample, info = buffer.sample(return_info=True)
    sample = sample.view(-1, 3)
    assert (sample["serial"].diff() == 1).all()
    times, envs = (part.view(-1, 3)[:, 1:].reshape(-1) for part in info["index"])
    serials = sample["serial"][:, 1:].reshape(-1)
    assert buffer[envs, times]["serial"].equal(serials)
    buffer[envs, times] = TensorDict(deter=serials[:, None].expand(-1, 5).float(), batch_size=[8])
    rows = buffer[:]
    assert rows["deter"][..., 0].equal((rows["serial"] * torch.isin(rows["serial"], serials)).float())
