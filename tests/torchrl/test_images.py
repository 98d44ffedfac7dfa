"""Entries that are images: shifted, scaled and cast when read, and kept in host memory."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from gpureplay import Frames, Image, Keys

PIXELS = ["pixels", ("next", "pixels")]


def sides(count):
    """[1, count] episodes of one step. An image's left or right half is lit, and the action that says which pays."""
    side, action = torch.arange(count) % 2, torch.arange(count) // 2 % 2
    pixels = ((torch.arange(8) // 4 == side[:, None]) * 255).byte()[:, None, None].repeat(1, 1, 8, 1)
    ended = torch.ones(count, 1, dtype=torch.bool)
    following = {"pixels": pixels, "reward": (side == action).float()[:, None], "done": ended, "terminated": ended}
    return TensorDict({"pixels": pixels, "action": action, "next": following}, [count]).unsqueeze(0)


@pytest.mark.parametrize("options", [{}, {"frames": Frames(1, spare=1), "keys": Keys(obs="pixels")}], ids=str)
def test_every_read_gives_ready_images(make, options):
    image = Image(shift=1, dtype=torch.float32, scale=1 / 255, offset=-0.5)
    buffer = make(10, images=dict.fromkeys(PIXELS, image), offload=PIXELS, batch_size=100, **options)
    buffer.extend(sides(1))
    buffer = pickle.loads(pickle.dumps(buffer))
    assert "offload=['pixels', ('next', 'pixels')]" in repr(buffer)
    for rows in (buffer.sample(), next(iter(buffer)), buffer[[0] * 100]):
        assert rows["pixels"].unique().tolist() == [-0.5, 0.5]
        lit = [(rows[key][:, 0, 0] > 0).sum(1).tolist() for key in PIXELS]
        assert set(lit[0]) == set(lit[1]) == {3, 4, 5} and lit[0] != lit[1]


def test_dqn_learns_from_them(make, target):
    torch.manual_seed(0)
    images = dict.fromkeys(PIXELS, Image(shift=2, dtype=torch.float32, scale=1 / 255))
    buffer = make(10, num_envs=1, n_step=2, gamma=0.9, alpha=0.6, images=images, offload=PIXELS)
    buffer.extend(sides(8))
    network = nn.Sequential(nn.Flatten(-3), nn.Linear(64, 2)).to(target.device)
    loss = DQNLoss(QValueActor(network, in_keys=["pixels"], spec=Categorical(2)), action_space="categorical")
    SoftUpdate(loss, tau=0.01)
    optimizer = torch.optim.Adam(loss.parameters(), 0.01)
    for _ in range(80):
        sample = buffer.sample(32)
        optimizer.zero_grad()
        loss(sample)["loss"].backward()
        optimizer.step()
        buffer.update_tensordict_priority(sample)
    values = network(sides(2)["pixels"][0].to(target.device) / 255)
    torch.testing.assert_close(values.cpu(), torch.eye(2), rtol=0, atol=0.2)


def test_bad_options_name_the_cause(make):
    with pytest.raises(TypeError, match=r"images\['pixels'\] must be Image"):
        make(10, images={"pixels": 4})
    with pytest.raises(ValueError, match="offload names field 'camera'"):
        make(10, offload=["camera"]).extend(sides(2))
    buffer = make(10, images={"camera": Image(shift=1)})
    buffer.extend(sides(2))
    with pytest.raises(ValueError, match="images names field 'camera'"):
        buffer.sample(1)
