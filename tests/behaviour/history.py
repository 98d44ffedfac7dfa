"""Makes the same calls on a buffer and on the model, and compares all that comes back."""

import contextlib
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, Prioritized
from tests.behaviour.actor import Actor, Schema, random_like
from tests.behaviour.helpers import assert_close, assert_nothing_to_draw, assert_same, records_a_fault
from tests.behaviour.image_model import assert_same_numbers, expected_images
from tests.behaviour.model import ReplayModel, SequenceModel, leaves, paths, pick, random_units, stack, tree_map

SUMMED = {"reward", "cost"}


@dataclass(frozen=True)
class Setup:
    schema: Schema
    rows: int  # that each env keeps
    num_envs: int | None = None
    priority: Prioritized | None = None
    unrest: float = 0.1
    windows: dict | None = None  # length, boundary and stride, for a SequenceBuffer
    offload: bool = False  # whether the observations are in host memory


def saved_leaves(state, name):
    """The tensors of a top-level field in a state dict."""
    counts = {key: json.dumps(node).count('"dtype"') for key, node in json.loads(state["description"])["step"]["dict"]}
    start = sum([*counts.values()][: [*counts].index(name)])
    return tuple(state[f"leaves.{index}"].numpy() for index in range(start, start + counts[name]))


def saved_episodes(state):
    """For each episode of a state dict: its first id, its rows' places, and whether it is its env's oldest."""
    envs, start = len(state["envs.rows"]), 0
    for env, (count, added) in enumerate(zip(state["envs.rows"].tolist(), state["envs.added"].tolist(), strict=True)):
        begins = [at for at in range(count) if not at or state["rows.first"][start + at]]
        for begin, end in itertools.pairwise([*begins, count]):
            yield (added - count + begin) * envs + env, range(start + begin, start + end), not begin
        start += count


class History:
    """Each method that takes `rng` is one call of a history, and picks its arguments with it."""

    def __init__(self, target, setup):
        self.target, self.setup = target, setup
        self.actor = Actor(setup.schema, setup.num_envs, setup.unrest)
        self.env_shape = () if setup.num_envs is None else (setup.num_envs,)
        self.envs = setup.num_envs or 1
        self.ids_given = 0
        self.has_drawn = False
        self.random_reads = 0

        capacity = (setup.rows + 1) * self.envs - 1  # the largest remainder, which goes unused
        options = {
            "num_envs": setup.num_envs,
            "priority": setup.priority,
            "frames": setup.schema.frames,
            "keys": setup.schema.keys,
            **(setup.windows or {}),
        }
        offload = ["obs"] if setup.offload else None
        self.buffer = (target.sequences if setup.windows else target.replay)(capacity, offload=offload, **options)
        self.model = (SequenceModel if setup.windows else ReplayModel)(capacity, **options)

    def play(self, calls):
        """Runs (method name, seed) pairs, after an `add` that fixes the schema."""
        for name, seed in [("add", 0), *calls, ("audit", 0)]:
            getattr(self, name)(np.random.default_rng(seed))
            assert_same(self.buffer.ids(), np.array(self.model.ids(), np.int64), f"ids after {name}")
            assert len(self.buffer) == len(self.model)
        assert self.buffer.added == self.model.added
        self.buffer.check()

    # Writing

    def add(self, rng):
        mask = self._mask(rng, self.env_shape)
        self._write(rng, "add", self.actor.step(rng, mask), mask, self.env_shape)

    def extend(self, rng):
        self._extend(rng, rng.integers(self.setup.rows + 2))

    def overflow(self, rng):
        laps = 2 if self.target.is_slow else 3
        self._extend(rng, rng.integers(self.setup.rows, laps * self.setup.rows) + 1)

    def end_episodes(self, rng):
        mask = self._mask(rng, self.env_shape)
        self.buffer.end_episodes(self._held(rng, mask))
        self.model.end_episodes(mask)

    def write_some_envs(self, rng):
        """An `extend`, an `add` and now and then `end_episodes`, for one env or for a range."""
        first = int(rng.integers(self.envs))
        env = first if rng.random() < 0.5 else range(first, int(rng.integers(first, self.envs)) + 1)
        index, axis = (slice(env.start, env.stop), (len(env),)) if isinstance(env, range) else (env, ())

        def step(mask):
            moving = np.zeros(self.envs, bool)
            moving[index] = True if mask is None else mask
            whole = self.actor.step(rng, moving)
            return pick(whole if self.env_shape else stack([whole]), index)

        shape = (int(rng.choice([1, 2, self.envs, self.setup.rows + 1])), *axis)
        mask = None if rng.random() < 0.6 else np.array(rng.random(shape) < 0.7)
        self._write(
            rng,
            "extend",
            stack([step(None if mask is None else mask[t]) for t in range(shape[0])]),
            mask,
            shape,
            env=env,
        )
        if rng.random() < 0.4:
            mask = None if rng.random() < 0.5 else np.array(rng.random(axis) < 0.5)
            self.buffer.end_episodes(self._held(rng, mask), env=env)
            self.model.end_episodes(mask, env=env)
        self._write(rng, "add", step(None), None, axis, env=env)

    def take_episodes(self, rng):
        """Those of a short history of another buffer, for which there may be too little room."""
        sizes = {"rows": int(rng.choice([5, 6])), "num_envs": int(rng.choice([1, 3]))}
        other = History(self.target, replace(self.setup, **sizes, unrest=0.2))
        other.extend(rng)
        other.add(rng)
        by_episodes = rng.random() < 0.5 and other.model.is_stream()
        self.move_in(other, other.buffer.episodes() if by_episodes else other.buffer)

    @property
    def crosses(self):
        return bool(self.setup.windows) and self.setup.windows["boundary"] == "cross"

    def runs_over_a_flag(self, before, row):
        """Whether only a flag lies between these rows. Only "cross" windows remember a break after a flag."""
        is_next = before is not None and before.id + self.envs == row.id
        return is_next and bool(before.flagged) and not (self.crosses and before.broken)

    def move_in(self, other, source, overflow="newest"):
        """The model learns from the buffer where each row went, by its random action. Returns the rows that stay."""

        def tag(action):
            return b"".join(np.asarray(leaf).tobytes() for leaf in leaves(action))

        model, episodes = self.model, other.model.episodes()
        rows = {tag(row.values["action"]): row for stream in other.model.streams for row in stream.rows}
        is_saved = not isinstance(source, Iterator | list)
        # Of a saved source, only as many of each env's newest rows are read as the buffer has room for.
        by_age = itertools.chain(*itertools.zip_longest(*(stream.rows[::-1] for stream in other.model.streams)))
        moved = [row.id for row in by_age if row is not None][: self.setup.rows * self.envs]
        has_priorities = other.setup.priority and is_saved
        added, default = [stream.rows_added for stream in model.streams], model.largest_priority
        len(self.buffer), len(other.buffer)  # A GPU warns here of what earlier writes have recorded.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.buffer.extend_episodes(source, overflow=overflow)
        state, kept = self.buffer.state_dict(), []  # which also checks what kernels take on trust
        for first_id, places, is_oldest in saved_episodes(state) if rows else ():
            if first_id // self.envs >= added[first_id % self.envs]:
                actions, jumped = saved_leaves(state, "action"), "rows.jump" in state and state["rows.jump"][places[0]]
                piece, place = [rows[tag(pick(actions, place))] for place in places], places[0]
                whole = [row.id for row in episodes[piece[0].id]]
                assert [row.id for row in piece] == whole[whole.index(piece[0].id) :][: len(places)]
                begun = int(state["rows.step"][place] if self.setup.windows else not state["rows.first"][place])
                assert not begun or first_id // self.envs > added[first_id % self.envs]
                assert overflow == "newest" or len(piece) == len(whole)
                before = (
                    kept[-1] if kept and not is_oldest and first_id // self.envs > added[first_id % self.envs] else None
                )
                joined = is_saved and self.crosses and other.runs_over_a_flag(before, piece[0])
                assert is_oldest or bool(begun) == joined
                # Whether a row jumps counts only while the row before it is live.
                if not is_oldest and piece[0].id - other.envs in episodes:
                    assert jumped == (is_saved and piece[0].jumped and piece[0].id - other.envs in moved)
                priorities = [row.priority if has_priorities else default for row in piece]
                model.adopt(first_id, piece, priorities, begun, bool(state["rows.first"][place]), bool(jumped), joined)
                kept += piece
        assert len({row.id for row in kept}) == len(kept)
        lost = len(rows) - len(kept)
        counted = f"so {lost} of the source's {len(rows)} "
        assert [counted in str(each.message) for each in caught] == [True] * (lost > 0), [*map(str, caught)]
        if self.setup.priority and has_priorities:
            model.largest_priority = json.loads(state["description"])["largest_priority"]
            least, most = (max([default, *(row.priority for row in some)]) for some in (kept, rows.values()))
            assert least <= model.largest_priority <= most
        self.ids_given = max([self.ids_given, *(stream.rows[-1].id + 1 for stream in model.streams if stream.rows)])
        return kept

    def read_episodes(self, rng):
        if self._is_refused(lambda: self.buffer.episodes()):
            return
        by_id = self.model.episodes()
        expected = [by_id[row.id] for stream in self.model.streams for row in stream.rows if by_id[row.id][0] is row]
        for episode, rows in zip(self.buffer.episodes(), expected, strict=True):
            assert episode.ids.tolist() == [row.id for row in rows]
            assert_same(episode, stack([row.values for row in rows]))

    def keep_newest(self, rng):
        count = int(rng.integers(self.setup.rows + 2))
        assert_same(self.buffer.ids(newest=count), np.array(self.model.ids(count), np.int64), "the newest ids")
        self.buffer.keep_newest(count)
        self.model.keep_newest(count)
        self.has_drawn &= count >= (self.setup.windows or {}).get("length", 1)
        if self.setup.priority:
            self.buffer.reset_max_priority()
            self.model.reset_max_priority()

    def clear(self, rng):
        self.buffer.clear()
        self.model.clear()
        self.has_drawn = False

    def resume(self, rng):
        self.buffer.load_state_dict(self.buffer.state_dict())
        self.has_drawn = False

    def update(self, rng):
        ids = self._some_ids(rng)
        schema = self.setup.schema
        observations = [] if schema.frames else ["obs", "next_obs"][: 1 + (schema.has_next_obs and rng.random() < 0.7)]
        if observations and self.model.ids():  # The row to come is compared with the newest as that was first stored.
            ids[0] = self.model.ids()[-1]

        def row():
            values = {name: v for name, v in self.actor.rest(rng).items() if name in ("action", "reward")}
            return values | {name: random_like(rng, schema.obs) for name in observations}

        options = {"start": int(rng.integers(self.model.length))} if self.setup.windows and rng.random() < 0.5 else {}
        steps = rng.integers(self.model.length - options["start"]) + 1 if options else getattr(self.model, "length", 1)

        def window():
            return stack([row() for _ in range(steps)])

        values = stack([window() if self.setup.windows else row() for _ in ids])
        self.buffer.update(self._held(rng, ids), self._held(rng, values), **options)
        self.model.update(ids.tolist(), values, **options)

    def update_priorities(self, rng):
        if not self.setup.priority:
            return
        ids = self._some_ids(rng)
        priorities = self._priorities(rng, np.isin(ids, self.model.ids()))
        with self._faults_for(priorities):
            self.buffer.update_priorities(self._held(rng, ids), self._held(rng, priorities))
        self.model.update_priorities(ids.tolist(), priorities)

    def _extend(self, rng, count):
        shape = (count, *self.env_shape)
        mask = self._mask(rng, shape)
        steps = [self.actor.step(rng, None if mask is None else mask[t]) for t in range(count)]
        if not steps:
            steps = [self.actor.step(rng, np.zeros(self.env_shape, bool))]
        self._write(rng, "extend", pick(stack(steps), slice(count)), mask, shape)

    def _write(self, rng, method, steps, mask, shape, env=None):
        priorities = None
        if self.setup.priority and rng.random() < 0.7:
            priorities = self._priorities(rng, np.ones(shape, bool) if mask is None else mask)
        # A bare add has a path of its own.
        return_ids = mask is not None or priorities is not None or rng.random() < 0.3
        with self._faults_for(priorities):
            ids = getattr(self.buffer, method)(
                self._held(rng, steps),
                mask=self._held(rng, mask),
                priorities=self._held(rng, priorities),
                return_ids=return_ids,
                env=env,
            )
        expected = getattr(self.model, method)(steps, mask=mask, priorities=priorities, env=env)
        expected = np.array(expected, np.int64).reshape(shape)
        if return_ids:
            assert_same(ids, expected, "returned ids")
        self.ids_given = max(self.ids_given, expected.max(initial=0) + 1)

    # Reading

    def get(self, rng):
        self._get(rng, self._some_ids(rng))

    def audit(self, rng):
        """Reads every live row, and the ids on both sides of them."""
        oldest = max(self.ids_given - (self.setup.rows + 2) * self.envs, 0)
        ids = np.union1d(np.arange(oldest - 1, self.ids_given + self.envs), np.array(self.model.ids(), int))
        self._get(rng, ids)
        if self.setup.priority:
            assert_same(self.buffer.priorities(ids), self.model.priorities(ids.tolist()), "priorities")

    def sample(self, rng):
        probabilities = self.model.probabilities()
        if not probabilities:
            if not self._refuses({}):
                assert_nothing_to_draw(self.target, self.buffer, has_drawn=self.has_drawn)
            return
        size, beta, options = int(rng.choice([1, 2, 7, 19])), rng.choice([0, 0.4, 1]), self._options(rng)
        if self._refuses(options):
            return
        batch = self.buffer.sample(size, beta=float(beta), **options)
        self.has_drawn = True
        self.random_reads += 1

        ids = batch.ids.tolist()
        assert len(ids) == size
        assert set(ids) <= set(probabilities)
        self._compare(batch, ids, options)
        assert_close(batch.weights, self.model.weights(ids, beta))
        if self.setup.priority:  # one draw a segment keeps each count near its expectation
            counts = Counter(ids)
            assert all(abs(counts[i] - size * p) < 2 for i, p in probabilities.items())

    def sample_uniformly(self, rng):
        """With replacement, and then every row or window once."""
        live, options = self.model.ids(), self._options(rng)
        for size, replaces in [(4, True), (len(live), False)] if live and not self._refuses(options) else []:
            batch = self.buffer.sample(size, uniform=True, replace=replaces, **options)
            self.has_drawn = True
            self.random_reads += 1
            ids = batch.ids.tolist()
            assert set(ids) <= set(live) if replaces else sorted(ids) == live
            self._compare(batch, ids, options)
            assert batch.weights.tolist() == [1] * size

    def look_up_episodes(self, rng):
        if self._is_refused(lambda: self.buffer.episode_bounds([0])):
            return
        episodes = self.model.episodes()
        ids = np.concatenate([self._some_ids(rng), np.array(list(episodes), int)])
        rows = [episodes.get(i) for i in ids.tolist()]
        first, last, ended = (x.tolist() for x in self.buffer.episode_bounds(self._held(rng, ids)))
        assert first == [each[0].id if each else -1 for each in rows]
        assert last == [each[-1].id if each else -1 for each in rows]
        assert ended == [bool(each) and each[-1].ends_episode for each in rows]
        strategy = str(rng.choice(["future", "final", "episode", "geometric"]))
        goals = self.buffer.goal_ids(ids, strategy, gamma=0.7 if strategy == "geometric" else None).tolist()
        self.random_reads += 1
        for i, goal, each in zip(ids, goals, rows, strict=True):
            least = {"episode": 0, "final": each[-1].id if each else 0}.get(strategy, i)
            assert goal in ([row.id for row in each if row.id >= least] if each else [-1])

    def sample_among(self, rng):
        among, options = self._some_ids(rng), self._options(rng)
        if self._refuses(options):
            return
        live = sorted(among[np.isin(among, self.model.ids())].tolist())
        given = {"among": self._held(rng, among), "uniform": True, **options}
        if len(live) < len(among):
            assert_nothing_to_draw(self.target, self.buffer, has_drawn=True, size=len(live) + 1, replace=False, **given)
        if not live:
            assert_nothing_to_draw(self.target, self.buffer, has_drawn=True, **given)
        for size, replaces in [(5, True), (len(live), False)] if live else []:
            batch = self.buffer.sample(size, replace=replaces, **given)
            self.random_reads += 1
            ids = batch.ids.tolist()
            assert set(ids) <= set(live) if replaces else sorted(ids) == live
            self._compare(batch, ids, options)
            assert batch.weights.tolist() == [1] * size

    def sample_by_episode(self, rng):
        """The very rows are known, so an index that has drifted from the episodes cannot go unseen."""
        options, given = self._options(rng), {"by": "episode", "uniform": True}
        if self._is_refused(lambda: self.buffer.episode_bounds([0])):
            return
        episodes = self.model.drawable_by_episode()
        if not episodes:
            return assert_nothing_to_draw(self.target, self.buffer, has_drawn=self.has_drawn, **given)
        batch = self.buffer.sample(size := 24, **given, **options)
        units = random_units(0, self.random_reads, 2 * size)
        self.has_drawn = True
        self.random_reads += 1
        chosen = [episodes[int(unit * len(episodes))] for unit in units[:size]]
        self._compare(batch, [ids[int(u * len(ids))] for ids, u in zip(chosen, units[size:], strict=True)], options)
        assert batch.weights.tolist() == [1] * size

    def read_chosen(self, rng):
        """A batch of (2, 3) with some of the fields, and images if the schema has one; and then a refill of it."""
        schema, options, batch = self.setup.schema, self._options(rng), None
        observations = ["obs", "next_obs"][: 1 + schema.has_next_obs]
        names = ["action", *observations] if rng.random() < 0.5 else list(self.model.zeros)
        images = {(name, *schema.image[0]): schema.image[1] for name in observations if schema.image}
        chosen = {"fields": names, "images": images, **options}
        for draws in [] if self._refuses(options) else rng.permutation([True, False]):
            if draws and self.model.probabilities():
                batch = self.buffer.sample((2, 3), out=batch, **chosen)
                self.has_drawn = True
                self.random_reads += 1
                assert set(batch.ids.view(-1).tolist()) <= set(self.model.probabilities())
            else:
                ids = rng.choice(self._some_ids(rng), (2, 3))
                batch = self.buffer.get(self._held(rng, ids), out=batch, **chosen)
                self.random_reads += bool(images)
                assert_same(batch.ids, ids)
            self._compare_chosen(batch, names, images, options)

    def read_offsets(self, rng):
        """Some fields at offsets of their own, with images if the schema has one: a draw, and a get of any ids."""
        schema, options, names = self.setup.schema, self._options(rng), list(self.model.zeros)
        if self._is_refused(lambda: self.buffer.get([0], offsets={"action": 0})):
            return
        reach = range(self.model.length) if self.setup.windows else range(-self.setup.rows - 1, self.setup.rows + 2)
        sizes = [None, 1, 3, 18]
        offsets = {name: rng.choice(reach, sizes[rng.integers(4)]).tolist() for name in names if rng.random() < 0.6}
        offsets = offsets or {"obs": reach}
        images = {("obs", *schema.image[0]): schema.image[1]} if schema.image and rng.random() < 0.7 else {}
        chosen, batch = {"offsets": offsets, "pad": str(rng.choice(["edge", "zero"])), "images": images}, None
        if self.model.probabilities():
            batch = self.buffer.sample((2, 3), **chosen, **options)
            self.has_drawn = True
            self.random_reads += 1
            assert set(batch.ids.view(-1).tolist()) <= set(self.model.probabilities())
            self._compare_offsets(batch, options, **chosen)
        batch = self.buffer.get(rng.choice(self._some_ids(rng), (2, 3)), out=batch, **chosen, **options)
        self.random_reads += bool(images)
        self._compare_offsets(batch, options, **chosen)

    def _compare_offsets(self, batch, options, offsets, pad, images):
        ids, streams = batch.ids.view(-1).tolist(), sorted(paths(self.model.zeros), key=repr)
        self._compare_chosen(batch, batch.keys() - offsets.keys(), images, options, others=offsets)
        assert batch.valid.keys() == offsets.keys()
        for name, steps in offsets.items():

            def as_read(leaf, steps=steps):  # from [6, K, ...]
                leaf = torch.as_tensor(leaf).unflatten(0, (2, 3))
                return (
                    leaf[:, :, 0] if isinstance(steps, int) else leaf.movedim(2, 0 if options.get("time_major") else 2)
                )

            rows, valid = self.model.at_offsets(ids, np.atleast_1d(steps), pad)
            assert_same(batch.valid[name], as_read(valid), f"valid[{name!r}] of {ids} at {steps}")
            filled = valid | (np.isin(ids, [*self.model.spans()])[:, None] & (pad == "edge"))
            for path, leaf in zip(paths({name: rows[name]}), leaves(rows[name]), strict=True):
                if path in images:
                    random = {"reads": self.random_reads, "stream": 1 + streams.index(path), "length": valid.shape[1]}
                    expected = expected_images(torch.as_tensor(leaf), filled, images[path], **random)
                    assert_same_numbers(batch[path], as_read(expected))
                else:
                    assert_same(batch[path], as_read(leaf), f"{path} of {ids} at {steps}")

    def _compare_chosen(self, batch, names, images, options, others=()):
        def as_read(leaf):  # from [6, ...] or [6, L, ...]
            leaf = torch.as_tensor(leaf).unflatten(0, (2, 3))
            return leaf.movedim(2, 0) if options.get("time_major") else leaf

        of_rows = {name: value for name, value in options.items() if name != "time_major"}
        fields, attributes = self.model.get(batch.ids.view(-1).tolist(), **of_rows)
        streams, length = sorted(paths(fields), key=repr), getattr(self.model, "length", 1)
        assert set(batch) == {*names, *others}
        assert_same(batch.mask, as_read(attributes["mask"]))
        for path, leaf in zip(paths(fields), leaves(fields), strict=True):
            if path in images and path[0] in names:
                random = {"reads": self.random_reads, "stream": 1 + streams.index(path), "length": length}
                expected = expected_images(torch.as_tensor(leaf), attributes["mask"], images[path], **random)
                assert_same_numbers(batch[path], as_read(expected))
            elif path[0] in names:
                (assert_same_numbers if path[0] in SUMMED else assert_same)(batch[path], as_read(leaf))

    def _get(self, rng, ids):
        options = self._options(rng)
        if self._refuses(options):
            return
        batch = self.buffer.get(self._held(rng, ids), **options)
        self._compare(batch, ids.tolist(), options)
        assert_close(batch.weights, np.isin(ids, self.model.ids()))

    def _compare(self, batch, ids, options):
        # Rewards and discounts are short binary fractions, so even n-step sums are exact.
        fields, attributes = self.model.get(ids, **options)
        for name, expected in {"ids": np.array(ids, np.int64), **attributes}.items():
            assert_same(getattr(batch, name), expected, f"batch.{name} of {ids} with {options}")
        actual = dict(batch)
        for name in SUMMED & fields.keys():  # a sum may lose the sign of a zero
            assert_close(actual.pop(name), fields.pop(name), rtol=0)
        assert_same(actual, fields, f"get({ids}, {options})")

    def _refuses(self, options):
        """Whether a read with these options depends on episodes, and is refused."""
        depends = self.setup.windows or self.model.builds_stacks or options.get("n_step", 1) > 1
        return bool(depends) and self._is_refused(lambda: self.buffer.get([0], **options))

    def _is_refused(self, read):
        """If the rows are no stream, this makes the read, which must raise. A GPU may first record a fault."""
        if self.model.is_stream():
            return False
        with pytest.raises(ValueError, match="no stream"):
            read()
            assert self.target.defers_faults
            with pytest.raises(BufferFault, match="no stream"):
                len(self.buffer)
            read()
        return True

    # Arguments

    def _options(self, rng):
        if self.setup.windows:
            return {"time_major": bool(rng.integers(2))}
        if "terminated" not in self.setup.schema.rest or rng.random() < 0.2:
            return {}
        return {"n_step": int(rng.choice([1, 2, 3, 7])), "gamma": float(rng.choice([0.5, 0.5, 1]))}

    def _mask(self, rng, shape):
        if rng.random() < 0.5:
            return None
        return np.array(rng.random(shape) < rng.choice([0.2, 0.7, 1], self.env_shape))

    def _some_ids(self, rng):
        """Live, evicted, future and negative ids, with duplicates."""
        others = rng.integers(-2, self.ids_given + 2 * self.envs, 3)
        live = rng.choice(self.model.ids() or [0], 4)
        return rng.choice(np.concatenate([live, others]), rng.integers(1, 10))

    def _priorities(self, rng, counted):
        """Priorities shaped like `counted`. Now and then some, where it is true, are not finite."""
        values = rng.choice([0, 1e-3, 0.5, -1, 2, 30], counted.shape) * rng.uniform(1, 2, counted.shape)
        spoiled = counted & (rng.random(counted.shape) < rng.choice([0, 0, 0, 0.4]))
        return np.where(spoiled, rng.choice([np.nan, np.inf, -np.inf]), values).astype(np.float32)

    def _faults_for(self, priorities):
        if priorities is None or np.isfinite(priorities).all():
            return contextlib.nullcontext()
        return records_a_fault(self.buffer)

    def _held(self, rng, tree):
        """`tree` as it is, or as tensors on the buffer's device."""
        return tree if rng.random() < 0.5 or tree is None else tree_map(self.target.tensor, tree)
