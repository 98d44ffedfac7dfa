"""Damaged, foreign and lying files give CheckpointError, and no kernel runs on what they hold."""

import contextlib
import json
import os
import pickle
import random

import pytest
import safetensors.torch
import torch

from gpureplay import BufferFault, CheckpointError, EmptyBufferError, ReplayBuffer, SequenceBuffer
from gpureplay._checkpoint import checks
from tests.behaviour.helpers import everything
from tests.checkpoint.helpers import counting, replay_example, sequence_example, split, write_checkpoint

pytestmark = pytest.mark.needs("cpu")


def cross_example():
    return sequence_example("cross")


def test_a_file_cut_anywhere_or_lengthened_is_refused(path):
    replay_example().save(path)
    size = path.stat().st_size
    for length in [size + 1, *range(size - 1, 40, -23), *range(40, -1, -1)]:
        os.truncate(path, length)
        with pytest.raises(CheckpointError, match=path.name):
            ReplayBuffer.load(path, "cpu")


def test_a_flipped_bit_in_any_byte_is_refused(path):
    sequence_example().save(path)
    rng = random.Random(0)
    with open(path, "r+b", buffering=0) as file:
        for at, byte in enumerate(file.read()):
            file.seek(at)
            file.write(bytes([byte ^ 1 << rng.randrange(8)]))
            with pytest.raises(CheckpointError):
                SequenceBuffer.load(path, "cpu")
            file.seek(at)
            file.write(bytes([byte]))
    assert len(SequenceBuffer.load(path, "cpu")) == 7


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def with_length(header):
    return len(header).to_bytes(8, "little") + header


def test_foreign_files_are_refused_and_not_run(path):
    sprung = path.with_name("sprung")
    for contents in [
        b"",
        b"step,reward\n1,2\n",
        pickle.dumps(Trap(sprung)),
        safetensors.torch.save({"weight": torch.zeros(2)}, {"format": "pt"}),
        *map(with_length, [b"[]", b"null", b'{"__metadata__":1}', b"\xff\xfe", b"[" * 100_000]),
    ]:
        path.write_bytes(contents)
        with pytest.raises(CheckpointError, match="not a gpureplay checkpoint"):
            ReplayBuffer.load(path)
    assert not sprung.exists()
    with pytest.raises(CheckpointError, match="not a file"):
        ReplayBuffer.load(path.parent)
    with pytest.raises(FileNotFoundError):
        ReplayBuffer.load(sprung)


def test_a_newer_format_and_the_other_class_are_named(path):
    write_checkpoint(path, {"format": 2, "whatever": "comes"}, {"new": torch.zeros(1)})
    with pytest.raises(CheckpointError, match=r"format 2 .* upgrade"):
        ReplayBuffer.load(path)
    counting(1).save(path)
    with pytest.raises(CheckpointError, match="holds a ReplayBuffer, not a SequenceBuffer"):
        SequenceBuffer.load(path)


def set_at(node, place, value):
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value


def nested(levels):
    return {"dict": [["x", nested(levels - 1)]]} if levels else {"dtype": "int8", "shape": []}


REWARD = ("step", "dict", 2, 1)
LIES = [
    (replay_example, ("envs.added", 0), 2**62, "envs.added"),
    (replay_example, ("envs.added", 0), 3, "envs.rows"),
    (replay_example, ("envs.rows", slice(2)), torch.tensor([5, 3]), "envs.rows"),
    (replay_example, ("envs.rows", 0), 3, "does not sum"),
    (replay_example, ("envs.cleared", 0), 4, "envs.cleared"),
    (replay_example, ("envs.frames", slice(2)), torch.tensor([13, 1]), "envs.frames"),
    (replay_example, ("envs.frames", 0), 7, "does not sum"),
    (replay_example, ("envs.frames", slice(2)), torch.tensor([9, 5]), "obs is not placed|outlast"),
    *[(replay_example, ("rows.priority", 7), value, "rows.priority") for value in (-1, torch.nan, torch.inf)],
    (replay_example, ("rows.obs_at", 3), -1, "rows.obs_at"),
    (replay_example, ("rows.next_obs_at", 3), 2**62, "rows.next_obs_at"),
    (replay_example, ("rows.next_obs_at", 3), 5, "next_obs is not placed"),
    (replay_example, ("rows.next_obs_at", 7), 13, "outlast"),
    (replay_example, ("rows.first", 1), True, "an obs is not placed"),
    (replay_example, ("rows.first", 2), False, "does not follow"),
    (replay_example, ("leaves.3", 3), True, "next row does not follow"),
    (sequence_example, ("rows.obs_at", 0), 1, "an obs is not placed"),
    (sequence_example, ("rows.step", 0), 3, "rows.step"),
    (sequence_example, ("rows.step", 2), 3, "does not follow"),
    (sequence_example, ("rows.first", 0), True, "disagrees"),
    (sequence_example, ("envs.next_step", 0), 4, "next row does not follow"),
    (cross_example, ("rows.step", 0), 0, "disagrees|does not follow"),
    (lambda: counting(0), ("envs.next_first", 0), False, "without rows"),
    (replay_example, ("rows",), 7, "description makes"),
    (replay_example, ("draws",), -1, "draws"),
    (replay_example, ("seed",), 2**63, "seed"),
    (replay_example, ("largest_priority",), 1e39, "largest_priority"),
    (replay_example, ("kind",), "SequenceBuffer", "kind"),
    (replay_example, ("surprise",), 1, "surprise"),
    (replay_example, ("options", "capacity"), 2**61, "no machine"),
    (replay_example, ("options", "num_envs"), 0, "num_envs"),
    (replay_example, ("options", "frames", "spare"), 1e300, "no machine"),
    (replay_example, ("options", "priority", "alpha"), -1, "alpha"),
    (replay_example, ("options", "fields", 0, "batch_dim"), 1, "disagrees"),
    (replay_example, (*REWARD, "dtype"), "int8", "reward"),
    (replay_example, (*REWARD, "dtype"), "load", "unknown"),
    (replay_example, (*REWARD, "shape"), [2], "description makes"),
    (replay_example, (*REWARD, "shape"), [0, 2**61, 2**61], "no machine"),
    (replay_example, (*REWARD, "shape"), [1] * 100, "axes"),
    (replay_example, ("step",), nested(100), "levels"),
    (replay_example, REWARD, {"tuple": [nested(0)] * 2000}, "leaves"),
    (replay_example, ("step", "dict", 2, 0), "obs", "distinct"),
    (sequence_example, ("options", "stride"), 0, "stride"),
    (cross_example, ("options", "length"), 8, "length"),
]


@pytest.mark.parametrize(("example", "place", "value", "cause"), LIES, ids=[lie[3] for lie in LIES])
def test_a_lie_with_right_checksums_is_refused_before_the_ring_adopts_it(
    example, place, value, cause, path, monkeypatch
):
    buffer = example()
    description, tensors = split(buffer)
    set_at(tensors if place[0] in tensors else description, place, value)
    write_checkpoint(path, description, tensors)
    monkeypatch.setattr(type(buffer._store.ring), "rebuild", lambda ring: pytest.fail("a kernel ran"))
    for items in (1, 100):
        monkeypatch.setattr(checks, "CHUNK_ITEMS", items)
        with pytest.raises(CheckpointError, match=cause):
            type(buffer).load(path, "cpu")


def places(node, place=()):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*place, key)
        yield from places(child, (*place, key))


ODD = [None, True, -1, 0, 1, 2, 3, 9, 2**62, 2**64, 0.5, float("nan"), "", "obs", "cross", "uint8", [], [[]], [0], {}]


def tell_a_lie(rng, description, tensors):
    if rng.random() < 0.6:
        set_at(description, rng.choice(list(places(description))), json.loads(json.dumps(rng.choice(ODD))))
        return
    tensor = tensors[rng.choice([name for name in tensors if not name.startswith("leaves")])]
    numbers = tensor.view({1: torch.int8, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
    at = rng.randrange(len(numbers))
    span = slice(at, None if rng.random() < 0.3 else at + 1)
    numbers[span] += rng.choice([-2, -1, 1, 2, torch.iinfo(numbers.dtype).min, torch.iinfo(numbers.dtype).max])


def exercise(buffer):
    """Whatever was accepted is a sound buffer: it draws live rows, and its state passes every check again."""
    with contextlib.suppress(EmptyBufferError):
        batch = buffer.sample(16)
        assert set(batch.ids.tolist()) <= set(buffer.ids().tolist())
        assert batch.weights.isfinite().all()
        assert everything(buffer).mask.any()
    with contextlib.suppress(BufferFault):
        buffer.check()
    buffer.load_state_dict(buffer.state_dict())


@pytest.mark.parametrize("example", [replay_example, sequence_example, cross_example])
def test_random_lies_are_refused_or_harmless(example, path):
    buffer, accepted, rounds = example(), 0, 120
    for seed in range(rounds):
        rng, (description, tensors) = random.Random(seed), split(buffer)
        for _ in range(rng.choice([1, 1, 2])):
            tell_a_lie(rng, description, tensors)
        write_checkpoint(path, description, tensors)
        try:
            loaded = type(buffer).load(path, "cpu")
        except CheckpointError:
            continue
        exercise(loaded)
        accepted += 1
    assert 0 < accepted < rounds / 3


def test_random_lies_in_the_table_of_tensors_are_refused(path):
    replay_example().save(path)
    contents = path.read_bytes()
    data_at = 8 + int.from_bytes(contents[:8], "little")
    for seed in range(120):
        rng, header = random.Random(seed), json.loads(contents[8:data_at])
        set_at(header, rng.choice(list(places(header))), rng.choice(ODD))
        if header != json.loads(contents[8:data_at]):
            path.write_bytes(with_length(json.dumps(header).encode()) + contents[data_at:])
            with pytest.raises(CheckpointError):
                ReplayBuffer.load(path, "cpu")
