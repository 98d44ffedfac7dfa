"""`offload` changes where rows live, and nothing else. tests/gpu checks the memory itself."""

import copy
import pickle

import numpy as np
import pytest
import torch

from gpureplay import Frames, Image, ReplayBuffer
from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled

FRAMES = torch.arange(11 * 2 * 16).view(11, 2, 4, 4).byte()
STEPS = {
    "obs": FRAMES[:-1],
    "next_obs": FRAMES[1:],
    "extra": {"big": torch.arange(60.0).view(10, 2, 3), "small": torch.arange(20).view(10, 2)},
    "reward": torch.arange(20.0).view(10, 2),
    "terminated": torch.zeros(10, 2, dtype=torch.bool),
}
READ = {"n_step": 2, "gamma": 0.5, "images": {"obs": Image(shift=1, dtype=torch.float32)}}


def make(target, offload):
    options = {"num_envs": 2, "priority": PROPORTIONAL, "frames": Frames(2, stacked=False), "offload": offload}
    return filled(target.replay(12, **options), STEPS, priorities=STEPS["reward"])


def offloaded(buffer):
    leaves, columns = buffer._store.schema.leaves, buffer._store.ring.layout.columns
    return [leaf.path[-1] for leaf, column in zip(leaves, columns, strict=False) if column.offloaded]


@pytest.mark.parametrize(
    ("offload", "expected"),
    [
        (["next_obs", ("extra", "big")], ["obs", "next_obs", "big"]),
        ("obs", ["obs", "next_obs"]),
        (("extra", "reward", "terminated"), ["big", "small"]),
    ],
    ids=str,
)
def test_an_offloaded_buffer_gives_the_same_batches(target, offload, expected):
    buffer, twin = make(target, offload), make(target, None)
    assert offloaded(buffer) == ([] if target.backend == "cpu" else expected)
    assert abs(buffer.nbytes - twin.nbytes) < 512  # of padding
    for each in (buffer, twin):
        each.update([19], {"extra": {"big": np.ones((1, 3), np.float32)}})
    assert_same(buffer.sample(5, **READ), twin.sample(5, **READ))
    assert_same(everything(buffer), everything(twin))


def test_it_is_no_part_of_a_checkpoint_but_copies_keep_it(target, tmp_path):
    buffer, plain, place = (
        make(target, ["obs"]),
        make(target, None),
        {"device": target.device, "backend": target.backend},
    )
    buffer.save(tmp_path / "offloaded")
    plain.save(tmp_path / "plain")
    assert (tmp_path / "offloaded").read_bytes() == (tmp_path / "plain").read_bytes()
    assert offloaded(ReplayBuffer.load(tmp_path / "offloaded", **place)) == []
    loaded = ReplayBuffer.load(tmp_path / "plain", offload=["obs"], **place)
    for each in (loaded, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert offloaded(each) == offloaded(buffer) and "offload=['obs']" in repr(each)
        assert_same(everything(each), everything(plain))
    with pytest.raises(ValueError, match="offload names field 'pixels'"):
        ReplayBuffer.load(tmp_path / "plain", offload=["pixels"], **place)


def test_bad_names_are_refused_and_fix_nothing(target):
    with pytest.raises(TypeError, match="offload must be a list"):
        target.sequences(4, 2, boundary="pad", offload=True)
    buffer = target.replay(4, offload=["pixels"])
    with pytest.raises(ValueError, match=r"offload names field 'pixels', but the buffer has only \['obs'\]"):
        buffer.add({"obs": 1})
    buffer.add({"pixels": 2})
    assert everything(buffer)["pixels"].tolist() == [2]


def test_no_stream_is_recorded_on_the_offloaded_block(target):
    table = make(target, ["obs"])._store.ring.table
    held = {tensor.untyped_storage()._cdata for tensor in table.streams.held}
    for store, column in zip(table.stores, table.columns, strict=True):
        assert (store.untyped_storage()._cdata in held) != column.offloaded
