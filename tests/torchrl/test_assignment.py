"""buffer[index] = data, beside TorchRL's."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from gpureplay import Frames, Image
from tests.torchrl.streams import stream

REWARD = ("next", "reward")


def rewards(buffer):
    return buffer[:][REWARD].flatten().tolist()


@pytest.mark.parametrize("index", [2, slice(1, 5, 2), [4, 0], torch.tensor([3]), np.array([1, 2])], ids=repr)
def test_rows_change_as_in_torchrl(make, index):
    pair, new = (make(10), TensorDictReplayBuffer(storage=LazyTensorStorage(10))), stream(range(50, 56))[0]
    new["next", "done"] = ~new["next", "done"]
    for buffer in pair:
        buffer.extend(stream(range(6))[0])
        buffer[index] = new[index].clone()
    torch.testing.assert_close(*(buffer[:].cpu().exclude("index").to_dict() for buffer in pair))
    assert pair[0][index]["next", "done"].all()


@pytest.mark.parametrize("options", [{}, {"frames": Frames(1)}, {"slice_len": 3}, {"num_envs": 1}], ids=str)
def test_rows_that_were_read_can_be_changed_and_put_back(make, options):
    buffer = make(10, **options)
    index = buffer.extend(stream(range(4), {"episode": [0] * 4}))[:, 2:]
    rows = buffer[index]
    buffer[index] = rows.set(REWARD, rows[REWARD] + 1)
    assert rewards(buffer) == [1, 1, 2, 2]
    buffer[[0, 3]] = TensorDict({REWARD: [7.0]}, [])
    assert rewards(buffer) == [7, 1, 2, 7]


def test_n_step_returns_follow_a_changed_reward(make):
    buffer = make(10, num_envs=1, n_step=2, gamma=1)
    buffer.extend(stream(range(3), {"state": [0] * 3}))
    buffer[1] = TensorDict({REWARD: [5.0]}, [])
    buffer[:] = buffer[:].exclude("next").set("state", torch.tensor([4, 5, 6]))
    assert (rewards(buffer), buffer[:]["state"].tolist()) == ([6, 6, 1], [4, 5, 6])
    with pytest.raises(ValueError, match=r"n-step returns.*data\.select"):
        buffer[:] = buffer[:]


def test_priorities_come_along(make):
    buffer = make(10, alpha=1)
    buffer.extend(stream(range(3))[0])
    buffer[:2] = buffer[:2].set("td_error", torch.zeros(2, 1))
    assert buffer.sample(20)["index"].tolist() == [2] * 20


def test_images_that_a_read_has_shifted_are_not_stored(make):
    buffer = make(10, images={"pixels": Image(shift=1)})
    buffer.extend(TensorDict(pixels=torch.rand(2, 4, 4), batch_size=[2]))
    with pytest.raises(ValueError, match="read through an Image"):
        buffer[:] = buffer[:]
    buffer[:] = TensorDict(pixels=torch.ones(2, 4, 4), batch_size=[2])
    assert (buffer[:]["pixels"] == 1).all()


@pytest.mark.parametrize(
    ("options", "index", "changes", "error", "message"),
    [
        ({}, 0, {}, IndexError, "no live row has the index 0"),
        ({}, [4, -1], {}, IndexError, "not a position"),
        ({}, [2, 3, 4], {}, ValueError, r"batch size \[3\], but the data has \[2\]"),
        ({}, "observation", {}, TypeError, "an index is ids or a slice"),
        ({}, [4, 5], {"extra": [0, 0]}, ValueError, "extra"),
        ({"frames": Frames(1)}, [4, 5], {"observation": [[9.0], [9.0]]}, ValueError, "rows share its frames"),
        ({"frames": Frames(1)}, [4, 5], {("next", "done"): [[True]] * 2}, ValueError, "episodes were cut by it"),
        ({"slice_len": 2}, [4, 5], {("next", "done"): [[True]] * 2}, ValueError, "episodes were cut by it"),
        ({"slice_len": 2}, [4, 5], {"episode": [0, 1]}, ValueError, "episodes were cut by it"),
    ],
)
def test_a_refused_assignment_changes_nothing(make, options, index, changes, error, message):
    buffer = make(4, **options)
    buffer.extend(stream(range(6), {"episode": [0] * 6})[0])
    with pytest.raises(error, match=message):
        buffer[index] = stream([4, 5], {REWARD: [[9.0]] * 2} | changes)[0]
    assert rewards(buffer) == [1] * 4
