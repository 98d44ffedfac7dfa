"""What a checkpoint carries, and that it is the file that docs/checkpoints.md describes."""

import collections
import copy
import io
import json
import pickle
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import safetensors
import torch

from gpureplay import Field, Frames, Keys, ReplayBuffer, SequenceBuffer
from gpureplay import _progress as progress
from gpureplay._checkpoint import checks, ring
from tests.behaviour.helpers import assert_same, everything, filled, numbered, transitions
from tests.behaviour.test_saving import ROUTES, assert_same_state
from tests.checkpoint.helpers import (
    DESCRIPTION,
    ON_TARGET,
    PLACE,
    counting,
    replay_example,
    sequence_example,
    split,
    write_checkpoint,
)

EXAMPLES = [replay_example, sequence_example]


def reloaded(buffer, path):
    buffer.save(path)
    return type(buffer).load(path, **PLACE)


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_safetensors_library_reads_our_files_and_we_read_its(example, path):
    buffer = example()
    description, tensors = split(buffer)
    buffer.save(path)
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()[DESCRIPTION]) == description
        assert_same({name: file.get_tensor(name) for name in list(file.keys())}, tensors)
    theirs = path.with_name("theirs")
    write_checkpoint(theirs, description, tensors)
    assert_same_state(type(buffer).load(theirs, **PLACE), buffer)


def test_tensors_hold_live_rows_and_frames_env_by_env():
    tensors = split(replay_example())[1]
    assert tensors["envs.added"].tolist() == [7, 6]
    assert tensors["leaves.2"].tolist() == [3, 4, 5, 6, 102, 103, 104, 105]
    assert tensors["rows.first"].nonzero().tolist() == [[2]]
    assert tensors["leaves.0"].flatten().tolist() == [3, 4, 5, 6, 5, 6, 7, 8, 102, 103, 104, 105, 106, 107]
    assert tensors["rows.obs_at"].tolist() == [0, 1, 4, 5, 8, 9, 10, 11]
    assert "leaves.1" not in tensors  # next_obs


def test_a_file_holds_nothing_of_rows_that_are_gone_or_yet_to_come(path):
    buffer = filled(ReplayBuffer(1_000_000, **ON_TARGET), numbered(10_000))
    buffer.clear()
    filled(buffer, numbered(3)).save(path)
    assert path.stat().st_size < 2000


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("items", [1, 3])
def test_chunks_and_the_copies_that_gpus_use_give_the_same_file(example, items, path, monkeypatch):
    buffer = example()
    buffer.save(path)
    expected = path.read_bytes()
    monkeypatch.setattr(checks, "CHUNK_ITEMS", items)
    if items == 3:
        monkeypatch.setattr(ring, "_records", lambda store: None)
    reloaded(buffer, path).save(path)
    assert path.read_bytes() == expected


@pytest.mark.needs("cpu")
def test_saving_and_loading_stream(path, monkeypatch):
    monkeypatch.setattr(checks, "CHUNK_BYTES", 1 << 18)
    buffer = filled(ReplayBuffer(2000, **ON_TARGET), {"x": np.ones((2000, 8192), np.uint8)})
    tracemalloc.start()  # it sees NumPy's arrays, and so a CPU buffer's storage
    try:
        buffer.save(path)
        saving = tracemalloc.get_traced_memory()[1]
        ReplayBuffer.load(path, **PLACE)
        loading = tracemalloc.get_traced_memory()[1] - buffer.nbytes
    finally:
        tracemalloc.stop()
    assert 1 << 18 <= saving < buffer.nbytes / 8
    assert loading < buffer.nbytes / 8


@pytest.mark.parametrize("route", ROUTES)
def test_every_dtype_shape_and_field_option_survives(route, path):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.uint64, torch.bfloat16, torch.float8_e5m2, torch.complex128]
    step = {str(dtype): torch.arange(6).reshape(3, 2).to(dtype) for dtype in dtypes}
    step |= {"empty": torch.zeros(3, 0, 2), "half": torch.rand(3), "level": torch.rand(3), "h": torch.rand(2, 3, 4)}
    fields = {"half": Field(store=torch.float16), "level": Field(quantize=(-0.1, 1.3)), "h": Field(batch_dim=1)}
    buffer = filled(ReplayBuffer(2, fields=fields, **ON_TARGET), step)
    assert_same(everything(route(buffer, ReplayBuffer(2, fields=fields, **ON_TARGET), path)), everything(buffer))


class Memory(NamedTuple):
    h: object
    c: object


class Eager(Memory):
    built = 0

    def __new__(cls, h, c):
        Eager.built += 1
        return super().__new__(cls, h, c)


def test_nesting_and_odd_names_survive(path):
    step = {"b": {1: 1, "1": 2, "": (3, (), {"a.b": 4})}, 0: Memory(5, (6,)), "é\n\ud800": 7, "description": {}}
    buffer = ReplayBuffer(2, **ON_TARGET)
    buffer.add(step)
    batch = everything(reloaded(buffer, path))
    assert_same(batch, everything(buffer))
    assert list(batch) == list(step)
    assert type(batch[0]) is Memory


def test_a_namedtuple_that_is_not_imported_gets_a_stand_in_and_imports_nothing(path):
    kind = collections.namedtuple("Pair", ["x", "not valid"], rename=True, module="this")
    buffer = ReplayBuffer(2, **ON_TARGET)
    buffer.add({"pair": kind(1, 2)})
    loaded = pickle.loads(pickle.dumps(reloaded(buffer, path)))
    loaded.add({"pair": kind(3, 4)})
    pair = everything(loaded)["pair"]
    assert (type(pair).__name__, pair.x.tolist(), pair[1].tolist()) == ("Pair", [1, 3], [2, 4])
    assert "this" not in sys.modules
    assert type(everything(copy.deepcopy(buffer))["pair"]) is kind


def test_a_file_cannot_call_a_constructor(path):
    buffer = ReplayBuffer(2, **ON_TARGET)
    buffer.add({"state": Eager(1, 2)})
    built = Eager.built
    assert everything(reloaded(buffer, path))["state"].c.tolist() == [2]
    assert Eager.built == built


def test_default_keys_stay_optional_and_given_ones_required(path):
    reloaded(ReplayBuffer(2, **ON_TARGET), path).add({"x": 1})
    with pytest.raises(ValueError, match=r"Keys\.reward"):
        reloaded(ReplayBuffer(2, keys=Keys(reward="reward"), **ON_TARGET), path).add({"x": 1})
    keys = Keys(reward=("next", "r"), terminated=None, last="late*")
    buffer = reloaded(ReplayBuffer(2, keys=keys, **ON_TARGET), path)
    buffer.extend({"next": {"r": [1, 2]}, "later": [3, 4]})
    batch = buffer.get([0], n_step=2, gamma=0.5)
    assert (batch["next"]["r"].item(), batch["later"].item()) == (2, 4)


def test_the_warning_about_spare_is_not_given_again(path):
    buffer = ReplayBuffer(20, frames=Frames(1, spare=0), **ON_TARGET)
    with pytest.warns(RuntimeWarning, match="spare"):
        len(filled(buffer, transitions(range(20), terminated=True)))
    assert len(filled(reloaded(buffer, path), transitions(range(20), terminated=True))) == len(buffer)


def test_rows_dropped_by_clear_are_not_taken_for_a_lack_of_frames(path):
    buffer = filled(ReplayBuffer(20, frames=Frames(1), **ON_TARGET), transitions(range(10)))
    buffer.clear()
    assert filled(reloaded(buffer, path), transitions([0])).ids().tolist() == [10]  # a warning would be an error


def test_ids_beyond_32_bits_survive(path):
    description, tensors = split(counting(3))
    tensors["envs.added"] += 2**40
    write_checkpoint(path, description, tensors)
    buffer = reloaded(ReplayBuffer.load(path, **PLACE), path)
    assert buffer.get([2**40, 2**40 + 2])["x"].tolist() == [0, 2]


def test_loading_ignores_torchs_modes_and_leaves_its_generator_alone(path):
    replay_example().save(path)
    generator = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        buffer = pickle.loads(pickle.dumps(copy.deepcopy(ReplayBuffer.load(path, **PLACE))))
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_state(buffer, replay_example())
    buffer.clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_pickle_from_a_gpu_opens_on_the_cpu(path):
    original = replay_example()
    make, arguments, pickled = original.__reduce_ex__(4)[:3]
    pickled["state"] = pickle.loads(pickle.dumps(pickled["state"], 2))
    assert all(tensor.is_cpu for name, tensor in pickled["state"].items() if name != "description")
    buffer = make(*arguments)
    buffer.__setstate__(pickled | {"device": "cuda:3", "backend": "triton"})
    assert (buffer.device.type, buffer.backend) == ("cpu", "cpu")
    assert_same_state(buffer, original)
    original.save(path)
    with pytest.raises(RuntimeError, match="no CUDA device"):
        ReplayBuffer.load(path, "cuda")


class Tagged(SequenceBuffer):
    def __init__(self, tag):
        super().__init__(4, 2, boundary="cross", **ON_TARGET)
        self.tags = [tag, self]


def test_a_subclass_keeps_its_type_and_its_attributes(path):
    buffer = filled(Tagged("mine"), numbered(3))
    for twin in (pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer)):
        assert type(twin) is Tagged
        assert twin.tags[0] == "mine"
        assert twin.tags[1] is twin
    assert type(reloaded(buffer, path)) is Tagged


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_save_or_load_shows_progress_only_on_a_terminal(terminal, path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # or its thread would outlive the test
    reloaded(counting(3), path)
    assert not screen.getvalue()
    monkeypatch.setattr(progress, "_PROGRESS_BYTES", 1)
    assert len(reloaded(counting(3), path)) == 3
    assert [word in screen.getvalue() for word in ("saving", "loading")] == [terminal] * 2
