"""The episodes of random histories, moved to random destinations."""

import dataclasses
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gpureplay import Frames
from gpureplay._moving import destination, states
from tests.behaviour import actor
from tests.behaviour.history import History
from tests.behaviour.test_histories import setups

pytestmark = pytest.mark.filterwarnings("ignore:.*spare:RuntimeWarning")

WRITES = ["add", "extend", "overflow", "end_episodes", "write_some_envs", "update_priorities"]
READS = ["audit", "read_episodes", "look_up_episodes", "sample", "sample_uniformly"]
SHARES = 5


@st.composite
def moves(draw):
    schema = draw(st.sampled_from([*actor.REPLAY_SCHEMAS, *actor.SEQUENCE_SCHEMAS[-2:]]))

    def buffer_for(schema):
        windows = draw(st.sampled_from([["pad", "inside", "cross"], None]))
        return draw(setups([schema], windows))

    frames = schema.frames
    others = [Frames(1)] if schema is actor.PLAIN else [None]
    if frames:
        others += [dataclasses.replace(frames, stacked=True, padding="repeat"), dataclasses.replace(frames, spare=3)]
    changed = dataclasses.replace(schema, frames=draw(st.sampled_from([frames, frames, *others])))
    return buffer_for(schema), buffer_for(changed)


def as_source(buffer, route, folder):
    if route == "path":
        buffer.save(path := Path(folder, "saved"))
        return path
    if route == "list":  # of plain dicts, unless only a Batch can tell that it holds stacks
        return [each if "stacked=False" in repr(buffer) else dict(each) for each in buffer.episodes()]
    return buffer if route == "buffer" else getattr(buffer, route)()


def with_room(setup, rows):
    """Exactly the rows that are needed, unless a window is longer; and frames for a stack or two in each."""
    envs, frames = setup.num_envs or 1, setup.schema.frames
    frames = frames and dataclasses.replace(frames, spare=2 * frames.stack)
    rows = max(-(-rows // envs), setup.windows["length"] if setup.windows else 1)
    return dataclasses.replace(setup, rows=rows, schema=dataclasses.replace(setup.schema, frames=frames))


@pytest.mark.parametrize("has_room", [True, False], ids=["with-room", "any-size"])
@pytest.mark.parametrize("share", range(SHARES))
def test_moved_rows_keep_their_fields_stacks_priorities_and_episodes(target, share, has_room):
    if target.is_slow and share:
        pytest.skip("too slow for this target")

    @seed(share)
    @settings(max_examples=target.scaled(150) // SHARES + 2)
    @given(
        pair=moves(),
        calls=st.lists(st.tuples(st.sampled_from(WRITES), st.integers(0, 2**16)), min_size=1, max_size=4),
        route=st.sampled_from(["buffer", "path", "episodes", "state_dict", "list"]),
        block_rows=st.sampled_from([3, 1, 1 << 16]),
        is_used=st.booleans(),
        overflow=st.sampled_from(["newest", "error"]),
    )
    def move(pair, calls, route, block_rows, is_used, overflow):
        rng = np.random.default_rng(calls[0][1])
        source = History(target, pair[0])
        source.add(rng)
        for at, (name, number) in enumerate(calls):
            getattr(source, name)(np.random.default_rng([number, 1 + at]))
        rows, setup = len(source.model), pair[1]
        route = "buffer" if route in ("episodes", "list") and not source.model.is_stream() else route
        takes_steps = (setup.schema.frames or Frames(1)).stacked == (pair[0].schema.frames or Frames(1)).stacked
        is_used &= takes_steps
        into = History(target, with_room(setup, rows) if has_room else setup)
        if is_used:
            into.extend(rng)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(destination, "CHUNK_ITEMS", block_rows),
            mock.patch.object(states, "CHUNK_ITEMS", block_rows),
            mock.patch.object(states, "_MOST_BUNDLES", 3 if block_rows == 3 else 1 << 18),
        ):
            try:
                kept = into.move_in(source, as_source(source.buffer, route, folder), overflow)
            except ValueError as error:
                [capacity] = re.findall(r"do not fit whole.* capacity=(\d+)", str(error))
                assert overflow == "error"
                if route == "episodes":  # An iterator keeps its earlier episodes, and cannot tell its size.
                    return
                assert into.buffer.ids().tolist() == into.model.ids()
                into = History(target, dataclasses.replace(into.setup, rows=int(capacity) // into.envs))
                kept = into.move_in(source, as_source(source.buffer, route, folder), overflow)
        if has_room or overflow == "error":
            assert len(kept) == rows
        elif not setup.schema.frames and route != "episodes":
            assert len(kept) == min(rows, setup.rows * into.envs)
            for stream in source.model.streams:
                stay = [any(row is other for other in kept) for row in stream.rows]
                assert stay == sorted(stay)
        for name in READS + ["extend", *READS] * takes_steps if rows else []:
            getattr(into, name)(rng)
            assert into.buffer.ids().tolist() == into.model.ids()

    move()
