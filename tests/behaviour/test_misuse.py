"""Bad input raises an error that names the cause, and changes nothing."""

import numpy as np
import pytest
import torch

from gpureplay import Field, Frames, Keys, Prioritized, ReplayBuffer
from tests.behaviour.helpers import PROPORTIONAL, assert_same, everything, filled, numbered, transitions

REFUSED = (ValueError, TypeError)

STEP = {
    "obs": {"pixels": np.ones((2, 3), np.uint8), "body": (np.ones(2, np.float32), np.ones(2, np.float32))},
    "action": np.arange(2),
    "reward": np.ones(2, np.float32),
    "terminated": np.zeros(2, bool),
    "next_action": np.arange(2),
}
STEPS = {"obs": {"pixels": np.ones((3, 2, 3), np.uint8), "body": (1.0, 1.0)}}
STEPS |= {"action": np.zeros((3, 2), int), "reward": 1, "terminated": False, "next_action": 0}


def adding(step=None, **changes):
    return lambda buffer: buffer.add((step or STEP) | changes)


def adding_obs(**changes):
    return adding(obs=STEP["obs"] | changes)


# Each is the pattern that the message must match, and the call.
BAD_CALLS = {
    "missing field": ("action", lambda b: b.add({k: v for k, v in STEP.items() if k != "action"})),
    "extra field": ("bonus", adding(bonus=[1, 2])),
    "extra nested field": ("bonus", adding_obs(bonus=[1, 2])),
    "leaf for a mapping": ("obs", adding(obs=np.ones(2))),
    "mapping for a leaf": ("action", adding(action={"arm": [1, 2]})),
    "short tuple": ("body", adding_obs(body=STEP["obs"]["body"][:1])),
    "long tuple": ("body", adding_obs(body=STEP["obs"]["body"] * 2)),
    "wrong width": (r"pixels.*(3.*5|5.*3)", adding_obs(pixels=np.ones((2, 5), np.uint8))),
    "transposed": ("pixels", adding_obs(pixels=np.ones((3, 2), np.uint8))),
    "no env axis": ("pixels", adding_obs(pixels=np.ones(3, np.uint8))),
    "one env of two": ("action", adding(action=np.ones(1, int))),
    "number for a vector": ("pixels", adding_obs(pixels=1)),
    "0-d array": ("reward", adding(reward=np.array(1.0))),
    "0-d tensor": ("reward", adding(reward=torch.tensor(1.0))),
    "float for an int": (r"action.*(int64.*float|float.*int64)", adding(action=np.float32([1, 2]))),
    "out of range": ("pixels", adding_obs(pixels=np.full((2, 3), 256))),
    "none": ("action", adding(action=None)),
    "string": ("action", adding(action="up")),
    "strings": ("action", adding(action=["up", "down"])),
    "objects": ("action", adding(action=np.array([None, None]))),
    "ragged": ("pixels", adding_obs(pixels=[[1, 2, 3], [1]])),
    "sparse": ("reward", adding(reward=torch.ones(2).to_sparse())),
    "not a mapping": ("mapping", lambda b: b.add([1, 2])),
    "mask too long": ("mask", lambda b: b.add(STEP, mask=[True] * 3)),
    "indices for a mask": ("mask", lambda b: b.add(STEP, mask=np.array([0, 1]))),
    "priorities too long": ("priorities", lambda b: b.add(STEP, priorities=[9, 9, 9])),
    "priorities as text": ("priorities", lambda b: b.add(STEP, priorities="high")),
    "steps to add": ("pixels|action", lambda b: b.add(STEPS)),
    "a step to extend": ("pixels|action", lambda b: b.extend(STEP)),
    "unequal lengths": ("action", lambda b: b.extend(STEPS | {"action": np.zeros((4, 2), int)})),
    "mask without time": ("mask", lambda b: b.extend(STEPS, mask=[True, False])),
    "priorities by env": ("priorities", lambda b: b.extend(STEPS, priorities=np.full((2, 3), 9))),
    "end_episodes mask": ("mask", lambda b: b.end_episodes([True] * 3)),
    "no rows": ("batch_size", lambda b: b.sample(0)),
    "negative rows": ("batch_size", lambda b: b.sample(-1)),
    "fractional rows": ("batch_size", lambda b: b.sample(2.5)),
    "no steps": ("n_step", lambda b: b.sample(2, n_step=0, gamma=0.5)),
    "fractional steps": ("n_step", lambda b: b.get([0], n_step=1.5, gamma=0.5)),
    "n_step without gamma": ("gamma", lambda b: b.sample(2, n_step=2)),
    "negative gamma": ("gamma", lambda b: b.sample(2, gamma=-0.1)),
    "nan gamma": ("gamma", lambda b: b.get([0], gamma=np.nan)),
    "several gammas": ("gamma", lambda b: b.sample(2, gamma=torch.ones(2))),
    "negative beta": ("beta", lambda b: b.sample(2, beta=-1)),
    "nan beta": ("beta", lambda b: b.sample(2, beta=np.nan)),
    "out of another kind": ("out", lambda b: b.sample(2, out={})),
    "fractional among": ("among", lambda b: b.sample(2, among=[0.5])),
    "fractional ids": ("ids", lambda b: b.get(np.float32([0, 1]))),
    "a mask for ids": ("ids", lambda b: b.get(np.array([True, False]))),
    "ragged ids": ("ids", lambda b: b.get([[0, 1], [2]])),
    "too few priorities": ("priorities", lambda b: b.update_priorities([0, 1, 2], [9, 9])),
    "a table of priorities": ("priorities", lambda b: b.update_priorities([0, 1], np.full((2, 2), 9))),
    "swapped arguments": ("ids", lambda b: b.update_priorities(np.float32([9, 9]), [0, 1])),
    "update of no such field": ("bonus", lambda b: b.update([0], {"action": [9], "bonus": [9]})),
    "update of too few rows": ("reward", lambda b: b.update([0, 1], {"action": [9, 9], "reward": [9.0]})),
    "update with a float": ("action", lambda b: b.update([0], {"reward": [9], "action": [0.5]})),
}


def started(target):
    return filled(target.replay(8, num_envs=2, priority=PROPORTIONAL), STEPS)


@pytest.fixture(scope="module")
def buffer(target):
    return started(target)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_names_its_cause(buffer, name):
    pattern, call = BAD_CALLS[name]
    with pytest.raises(REFUSED, match=f"(?s){pattern}"):
        call(buffer)


def test_bad_calls_change_no_row_no_priority_and_no_draw(target):
    abused, spared = started(target), started(target)
    for _, call in BAD_CALLS.values():
        with pytest.raises(REFUSED):
            call(abused)

    def future(buffer):
        ids = buffer.add(STEP, return_ids=True)
        batch = buffer.sample(16, n_step=4, gamma=0.5)
        return ids, batch, batch.ids, batch.steps, everything(buffer), buffer.priorities(buffer.ids())

    assert_same(future(abused), future(spared))


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("action", adding(action=[1, 2, 3])),
        ("action", adding(action=["up", "down"])),
        ("terminated", adding(terminated=np.zeros((2, 3), bool))),
        ("mask", lambda b: b.add(STEP, mask=[True])),
        ("priorities", lambda b: b.add(STEP, priorities=[1, 2])),
        ("field|empty", lambda b: b.add({})),
    ],
)
def test_a_refused_first_write_fixes_no_schema(target, pattern, call):
    buffer = target.replay(4, num_envs=2)
    with pytest.raises(REFUSED, match=pattern):
        call(buffer)
    assert buffer.add(numbered(2), return_ids=True).tolist() == [0, 1]


BAD_OPTIONS = [
    ("capacity", lambda t: t.replay(0)),
    ("capacity", lambda t: t.replay(4.5)),
    ("capacity", lambda t: t.replay(3, num_envs=4)),
    ("num_envs", lambda t: t.replay(4, num_envs=0)),
    ("backend", lambda t: t.replay(4, backend="abacus")),
    ("seed", lambda t: t.replay(4, seed="lucky")),
    ("priority", lambda t: t.replay(4, priority=0.6)),
    ("frames", lambda t: t.replay(4, frames=4)),
    ("keys", lambda t: t.replay(4, keys={"reward": "r"})),
    ("[Ff]ield", lambda t: t.replay(4, fields={"x": torch.float16})),
    ("alpha", lambda t: t.replay(4, priority=Prioritized(alpha=-1))),
    ("alpha", lambda t: t.replay(4, priority=Prioritized(alpha=np.nan))),
    ("eps", lambda t: t.replay(4, priority=Prioritized(eps=-1))),
    ("normalize", lambda t: t.replay(4, priority=Prioritized(normalize="max"))),
    ("stack", lambda t: t.replay(4, frames=Frames(0))),
    ("padding", lambda t: t.replay(4, frames=Frames(2, padding="mirror"))),
    ("spare", lambda t: t.replay(4, frames=Frames(2, spare=-0.1))),
    ("quantize", lambda t: t.replay(4, fields={"x": Field(quantize=(1, 1))})),
    ("quantize", lambda t: t.replay(4, fields={"x": Field(quantize=(0, np.inf))})),
    ("quantize", lambda t: t.replay(4, fields={"x": Field(quantize=(0, 1), store=torch.float16)})),
    ("length", lambda t: t.sequences(4, 0, boundary="pad")),
    ("length", lambda t: t.sequences(8, 5, num_envs=2, boundary="inside")),
    ("length", lambda t: t.sequences(8, 5, num_envs=2, boundary="cross")),
    ("boundary", lambda t: t.sequences(4, 2)),
    ("boundary", lambda t: t.sequences(4, 2, boundary="wrap")),
    ("stride", lambda t: t.sequences(4, 2, boundary="pad", stride=0)),
    ("stride", lambda t: t.sequences(4, 2, boundary="inside", stride=None)),
    ("stride", lambda t: t.sequences(4, 2, boundary="cross", stride=None)),
]


@pytest.mark.parametrize(("pattern", "build"), BAD_OPTIONS, ids=[pattern for pattern, _ in BAD_OPTIONS])
def test_a_bad_option_is_refused_by_name(target, pattern, build):
    with pytest.raises(REFUSED, match=pattern):
        build(target)


def test_a_device_that_cannot_serve_is_an_error():
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)cuda"):
        ReplayBuffer(4, device=f"cuda:{torch.cuda.device_count()}")


PAIR = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("pattern", "options", "step"),
    [
        ("score", {"keys": Keys(reward="score")}, {"reward": 1}),
        ("life", {"keys": Keys(discount="life")}, {"reward": 1}),
        ("latent", {"fields": {"latent": Field(store=torch.float16)}}, {"x": 1.0}),
        ("latent", {"fields": {"latent": Field(batch_dim=3)}}, {"latent": PAIR}),
        ("next_goal", {}, {"x": 1, "next_goal": None}),
        ("obs", {"frames": Frames(2)}, {"x": PAIR}),
        ("after", {"frames": Frames(2), "keys": Keys(next_obs="after")}, {"obs": PAIR}),
        ("obs", {"frames": Frames(4)}, {"obs": PAIR, "next_obs": PAIR}),
        ("obs", {"frames": Frames(2)}, {"obs": 1.0, "next_obs": 2.0}),
        ("next_obs", {"frames": Frames(2)}, {"obs": PAIR, "next_obs": PAIR[:, :2]}),
        ("depth", {"frames": Frames(2, leaves=["depth"])}, {"obs": {"a": PAIR}, "next_obs": {"a": PAIR}}),
    ],
)
def test_options_must_fit_the_first_step(target, pattern, options, step):
    buffer = target.replay(4, **options)
    with pytest.raises(REFUSED, match=pattern):
        buffer.add(step)
    assert len(buffer) == 0


def test_gamma_never_bootstraps_through_a_flag_of_another_name(target):
    buffer = filled(target.replay(4), {"reward": [1.0], "done": [True]})
    with pytest.raises(ValueError, match="terminated"):
        buffer.sample(1, gamma=0.9)


def test_n_step_needs_the_reward(target):
    buffer = filled(target.replay(4), {"score": [1.0], "terminated": [False]})
    with pytest.raises(ValueError, match="reward"):
        buffer.sample(1, n_step=2, gamma=0.9)


def test_priorities_need_a_prioritized_buffer(target):
    buffer = filled(target.replay(4), transitions([0]))
    for refused in [
        lambda: buffer.add(transitions(1), priorities=1),
        lambda: buffer.update_priorities([0], [1]),
        lambda: buffer.priorities([0]),
    ]:
        with pytest.raises(ValueError, match="Prioritized"):
            refused()
    assert len(buffer) == 1


def test_update_of_windows_needs_steps_for_each_window_that_fit_it(target):
    buffer = filled(target.sequences(4, 3, boundary="inside"), numbered(4))
    for shape in [(3,), (3, 2), (2, 4)]:
        with pytest.raises(ValueError, match="x"):
            buffer.update([0, 1], {"x": np.full(shape, 9)})
    assert everything(buffer)["x"].tolist() == [[0, 1, 2], [1, 2, 3]]
