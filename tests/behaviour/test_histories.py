"""Histories of public calls, compared with the model."""

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from gpureplay import Prioritized
from tests.behaviour import actor
from tests.behaviour.helpers import PROPORTIONAL
from tests.behaviour.history import History, Setup
from tests.behaviour.horizon_model import HorizonHistory, HorizonSetup

pytestmark = pytest.mark.filterwarnings("ignore:.*spare:RuntimeWarning")

OVER_BUFFER = Prioritized(alpha=0.5, normalize="buffer")
PRIORITIES = [None, None, PROPORTIONAL, OVER_BUFFER, Prioritized(alpha=0, eps=0)]

EVERY_CALL = [
    *("extend", "sample_by_episode", "end_episodes", "overflow", "update_priorities", "update", "add", "sample"),
    *("read_chosen", "read_offsets", "audit", "sample_by_episode", "update", "resume", "add", "sample_by_episode"),
    *("look_up_episodes", "sample_uniformly", "write_some_envs", "keep_newest", "sample", "look_up_episodes"),
    *("sample_by_episode", "clear", "extend", "sample_among", "sample_uniformly"),
    *("take_episodes", "read_episodes", "sample", "sample_by_episode", "read_offsets"),
]
CALLS = st.lists(
    st.tuples(st.sampled_from([*EVERY_CALL, "add", "add", "get", "sample"]), st.integers(0, 2**16)),
    min_size=6,
    max_size=20,
)


def windows(length, boundary, stride=1):
    return {"length": length, "boundary": boundary, "stride": stride}


@st.composite
def setups(draw, schemas, boundaries=None):
    rows = draw(st.sampled_from([5, 1, 2, 3, 8, 13]))
    options = None
    if boundaries:
        boundary = draw(st.sampled_from(boundaries))
        pads = boundary == "pad"
        length = draw(st.sampled_from([n for n in (3, 1, 2, 5) if pads or n <= rows]))
        options = windows(length, boundary, draw(st.sampled_from([1, 2, 3, 7] + [None] * pads)))
    return Setup(
        schema=draw(st.sampled_from(schemas)),
        rows=rows,
        num_envs=draw(st.sampled_from([2, None, 1, 3, 5])),
        priority=draw(st.sampled_from(PRIORITIES)),
        unrest=draw(st.sampled_from([0.1, 0, 0.03, 0.4])),
        windows=options,
        offload=draw(st.sampled_from([False, False, False, True])),
    )


@st.composite
def horizon_setups(draw):
    setup, short = draw(setups(actor.REPLAY_SCHEMAS)), draw(st.sampled_from(["terminated", "ended", "never"]))
    assume(short != "terminated" or "terminated" in setup.schema.rest)
    horizon = draw(st.sampled_from([n for n in (3, 1, 2, 5, 9) if short != "never" or n <= setup.rows]))
    return HorizonSetup(**vars(setup), horizon=horizon, short=short)


def history_of(target, setup):
    return (HorizonHistory if isinstance(setup, HorizonSetup) else History)(target, setup)


SHARES = 15  # of the random histories. Each new setup compiles, so a GPU's are spread over xdist's workers.


def follow_random_histories(target, share, setups):
    if target.is_slow and share:
        pytest.skip("too slow for this target")

    @seed(share)
    @settings(max_examples=target.scaled(150) // SHARES + 1 + target.is_slow)  # the first is always the simplest
    @given(setup=setups, calls=CALLS)
    def follow(setup, calls):
        history_of(target, setup).play(calls[:3] if target.is_slow else calls)

    follow()


@pytest.mark.parametrize("share", range(SHARES))
def test_replay_buffer_follows_the_model(target, share):
    follow_random_histories(target, share, setups(actor.REPLAY_SCHEMAS))


@pytest.mark.parametrize("share", range(SHARES))
def test_sequence_buffer_follows_the_model(target, share):
    follow_random_histories(target, share, setups(actor.SEQUENCE_SCHEMAS, ["pad", "inside", "cross"]))


@pytest.mark.parametrize("share", range(SHARES))
def test_a_buffer_with_a_horizon_follows_the_model(target, share):
    follow_random_histories(target, share, horizon_setups())


# Every schema and every call, however few random histories the target can afford.
TOURS = [
    Setup(actor.PLAIN, 1, None, PROPORTIONAL),
    Setup(actor.BARE, 3, 2),
    Setup(actor.NESTED, 5, 2, OVER_BUFFER),
    Setup(actor.SHARED, 4, 3, unrest=0.4),
    Setup(actor.STACKED, 6, 2, PROPORTIONAL, unrest=0.2),
    Setup(actor.CHANNELS, 5, None, unrest=0.3),
    Setup(actor.REPEATED, 5, 2),
    Setup(actor.ONE_LEAF, 4, 2, OVER_BUFFER),
    Setup(actor.PLAIN, 8, 2, PROPORTIONAL, 0.05, windows(3, "inside", 2)),
    Setup(actor.NESTED, 6, None, None, 0.2, windows(4, "pad", None)),
    Setup(actor.STACKED, 7, 2, None, 0.1, windows(2, "cross")),
    Setup(actor.STACKED.without_next_obs(), 7, 2, OVER_BUFFER, 0.15, windows(3, "pad", 2)),
    Setup(actor.ONE_LEAF.without_next_obs(), 8, 2, PROPORTIONAL, 0.1, windows(3, "cross", 2)),
    Setup(actor.TAGGED, 9, 2, unrest=0.15),
    Setup(actor.TAGGED, 8, 2, None, 0.1, windows(2, "cross")),
    Setup(actor.TAGGED_FRAMES, 6, 2, None, 0.1, windows(3, "pad")),
    Setup(actor.ONLY_IDS, 6, 2),
    HorizonSetup(actor.TAGGED, 9, 3, OVER_BUFFER, 0.1, horizon=4, short="terminated"),
    HorizonSetup(actor.REPEATED, 7, 2, None, 0.1, horizon=3, short="ended"),
    HorizonSetup(actor.PLAIN, 8, None, PROPORTIONAL, 0.05, horizon=2, short="never"),
    Setup(actor.STACKED, 6, 2, PROPORTIONAL, unrest=0.2, offload=True),
    Setup(actor.ONE_LEAF, 7, 2, None, 0.1, windows(3, "pad"), offload=True),
]


def describe(setup):
    if isinstance(setup, HorizonSetup):
        return f"horizon-{setup.short}-{setup.schema}"
    return f"{setup.windows['boundary'] if setup.windows else 'replay'}-{setup.schema}{'-offloaded' * setup.offload}"


@pytest.mark.parametrize(
    "setup",
    [pytest.param(each, marks=[pytest.mark.tour] * (at in (4, 8, 17))) for at, each in enumerate(TOURS)],
    ids=describe,
)
def test_a_tour_of_every_call_follows_the_model(target, setup):
    calls = EVERY_CALL * 3
    if target.is_slow:  # the tours take turns at the last calls
        is_whole = TOURS.index(setup) % 4 == 0 or isinstance(setup, HorizonSetup)
        calls = EVERY_CALL[: len(EVERY_CALL) if is_whole else EVERY_CALL.index("audit")]
    history_of(target, setup).play([(name, 100 * TOURS.index(setup) + at) for at, name in enumerate(calls)])


@pytest.mark.parametrize(
    "setup",
    [
        Setup(actor.SHARED, 2, 300, PROPORTIONAL),
        Setup(actor.PLAIN, 700, None, OVER_BUFFER, 0.02, windows(5, "pad", 2)),
        HorizonSetup(actor.PLAIN, 300, 2, PROPORTIONAL, 0.02, horizon=20, short="terminated"),
    ],
    ids=["many-envs", "many-rows", "long-horizon"],
)
@pytest.mark.slow
def test_writes_of_hundreds_of_rows_follow_the_model(target, setup):
    if target.is_slow:
        pytest.skip("too large for this target")
    calls = [
        "overflow",
        "update_priorities",
        "extend",
        "sample",
        "look_up_episodes",
        "sample_by_episode",
        "keep_newest",
        *["write_some_envs"] * 3,
    ]
    calls += ["sample_uniformly", "look_up_episodes", "sample", "sample_by_episode", "sample_among"]
    history_of(target, setup).play([*zip(calls, range(1, 20), strict=False)])
