"""A buffer with storage= gives what TensorDictReplayBuffer gives, for random settings, streams and calls."""

import functools

import pytest
from hypothesis import given, settings
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from gpureplay.torchrl import ReplayBuffer
from tests.torchrl.scenarios import DONE, SAMPLERS, Replay, Scenario, Stream, assert_same_distribution, scenarios


@pytest.mark.parametrize(("examples", "draws"), [(12, 600), pytest.param(150, 3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_it_gives_what_torchrls_buffer_gives(target, sampler, examples, draws):
    make = functools.partial(ReplayBuffer, backend=target.backend)

    @settings(max_examples=target.scaled(examples, at_least=4))
    @given(scenarios(sampler, one_schema=target.backend != "cpu"))
    def check(scenario):
        Replay(scenario, make, target.scaled(draws, at_least=200), target.device).run()

    check()


RARE = {
    "the largest priority is forgotten with the rows": Scenario(
        "PrioritizedSampler",
        {"max_capacity": 8, "alpha": 1, "beta": 1},
        [("extend", 4), ("reprioritize", 4), ("empty", 1), ("extend", 4), ("reprioritize", 1), ("sample", 1)],
    ),
    "what is left of the oldest trajectory is a slice": Scenario(
        "PrioritizedSliceSampler",
        {"max_capacity": 9, "alpha": 1, "beta": 1, "slice_len": 5, "traj_key": "trajectory", "strict_length": False},
        [("extend", 9), ("sample", 1), ("extend", 2), ("sample", 1)],
        capacity=9,
        lengths=(3, 20),
    ),
}


@pytest.mark.parametrize("name", RARE)
def test_calls_that_chance_seldom_makes(target, name):
    Replay(RARE[name], functools.partial(ReplayBuffer, backend=target.backend), 300, target.device).run()


def test_shuffled_epochs_begin_with_any_row(target):
    data, firsts = Stream(Scenario("", {}, [])).take(4), []
    ours = functools.partial(ReplayBuffer, **target.place, seed=0)
    for make in (ours, TensorDictReplayBuffer):
        buffer = make(storage=LazyTensorStorage(4), sampler=SamplerWithoutReplacement(), batch_size=4)
        buffer.extend(data)
        firsts.append([buffer.sample()["serial"][0].item() for _ in range(target.scaled(200, at_least=40))])
    assert_same_distribution(*firsts)


def line_of_0_2(storage, sampler, **_):
    """What the error of release 0.2.0 told users to write in place of these arguments."""
    return ReplayBuffer(storage.max_size, device="cpu", slice_len=sampler.slice_len)


@pytest.mark.needs("cpu")
@pytest.mark.parametrize(
    ("sampler", "data", "message"),
    [
        ({"traj_key": "trajectory"}, {"lengths": (8,)}, "distributions differ"),
        ({"end_key": "over"}, {"entries": ("over",), "lengths": (8,)}, "distributions differ"),
        ({}, {"entries": (DONE,), "lengths": (8, 200)}, "distributions differ"),
        ({}, {"entries": (DONE,), "env_axes": (2,), "lengths": (208,)}, "keys, shapes or dtypes differ"),
    ],
    ids=["traj_key", "end_key", "an episode first", "ndim"],
)
def test_the_comparison_rejects_the_line_that_0_2_recommended(sampler, data, message):
    scenario = Scenario("SliceSampler", {"slice_len": 4} | sampler, [], capacity=416, **data)

    def compare(make):
        replay = Replay(scenario, make, 2000)
        steps = replay.stream.take(200)
        for buffer in (replay.ours, replay.theirs):
            buffer.extend(steps.clone())
        replay.sample(0)

    compare(ReplayBuffer)
    with pytest.raises(AssertionError, match=message):
        compare(line_of_0_2)
