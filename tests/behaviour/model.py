"""The buffers in plain Python: a list of whole rows for each env, with no rings and no sharing.

Steps are dicts and tuples of NumPy arrays, already in their stored dtypes. The models take the buffers'
arguments and do not check them. They draw nothing: `probabilities` and `weights` say what a draw may be.
"""

import itertools
import math
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from fractions import Fraction

import numpy as np

from gpureplay import Keys

ENDING_NAMES = ("done", "masks")  # These are the names without a role that the schemas use.
GOLDEN, ALL_BITS = 0x9E3779B97F4A7C15, 2**64 - 1


def _mix(word):
    word &= ALL_BITS
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & ALL_BITS
    word = (word ^ word >> 27) * 0x94D049BB133111EB & ALL_BITS
    return word ^ word >> 31


def random_key(seed, reads):
    """Of a buffer's `reads`th random read."""
    return _mix(_mix(seed) + reads * GOLDEN)


def random_word(key, index):
    return _mix(key + (index + 2) * GOLDEN)


def random_units(seed, reads, count):
    """That read's first words, as numbers in [0, 1)."""
    return [(random_word(random_key(seed, reads), index) >> 11) / 2**53 for index in range(count)]


def tree_map(function, tree, *others):
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *branches) for branches in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree):
    found = []
    tree_map(found.append, tree)
    return found


def paths(tree):
    """The path of each of `leaves(tree)`."""
    if not isinstance(tree, dict | tuple):
        return [()]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [(key, *path) for key, branch in items for path in paths(branch)]


def pick(tree, index):
    return tree_map(lambda leaf: np.array(leaf[index]), tree)


def stack(trees, axis=0):
    return tree_map(lambda *arrays: np.stack(arrays, axis), *trees)


def overwritten(tree, values):
    """`tree`, with the parts that `values` names replaced."""
    if not isinstance(tree, dict):
        return values
    return {key: overwritten(tree[key], values[key]) if key in values else tree[key] for key in tree}


@dataclass
class Row:
    id: int
    values: dict
    priority: float
    flagged: bool  # terminated or truncated
    broken: bool = False  # the stream breaks after this row
    since_start: int = 0  # rows before it in its episode
    since_break: int = 0  # rows before it since the stream last broke
    first_frame: int = 0  # frames that its env had stored before this row's obs stack
    jumped: bool = False  # only the observations show that it begins an episode

    def __post_init__(self):
        self.first_stored = self.values

    @property
    def ends_episode(self):
        return self.flagged or self.broken


@dataclass
class Stream:
    rows: list = field(default_factory=list)
    rows_added: int = 0
    frames_added: int = 0


class Model:
    """What the two buffers share. A subclass says which rows can be drawn, and what they read."""

    def __init__(self, capacity, *, num_envs=None, priority=None, frames=None, keys=None):
        self.num_envs, self.priority, self.frames, self.keys = num_envs, priority, frames, keys or Keys()
        self.streams = [Stream() for _ in range(num_envs or 1)]
        self.rows_per_env = capacity // len(self.streams)
        self.largest_priority = 1.0
        self.zeros = None

    def drawable(self):
        """Maps each drawable id to the rows that a read starting there may cover."""
        raise NotImplementedError

    def __len__(self):
        return sum(len(stream.rows) for stream in self.streams)

    @property
    def added(self):
        return sum(stream.rows_added for stream in self.streams)

    def ids(self, newest=math.inf):
        envs = len(self.streams)
        return sorted(i for i in self.drawable() if i // envs >= self.streams[i % envs].rows_added - newest)

    def at_offsets(self, ids, steps, pad):
        """Whole rows [len(ids), len(steps), ...] at these steps from each id, and which of those are valid."""
        spans, rows, valid = self.spans(), [], []
        for i in ids:
            span = spans.get(i, [])
            wanted = [[row.id for row in span].index(i) + step if span else -1 for step in steps]
            valid.append([0 <= at < len(span) for at in wanted])
            nearest = [span[min(max(at, 0), len(span) - 1)].values if span else self.zeros for at in wanted]
            pairs = zip(nearest, valid[-1], strict=True)
            rows.append(stack([row if inside or pad == "edge" else self.zeros for row, inside in pairs]))
        return stack(rows), np.array(valid)

    # Writing

    def _places(self, env):
        """Each env that a call is for, and its index in the call's arguments."""
        if env is None:
            return [(0, ())] if self.num_envs is None else [(each, each) for each in range(self.num_envs)]
        return [(each, each - env.start) for each in env] if isinstance(env, range) else [(env, ())]

    def add(self, step, *, mask=None, priorities=None, env=None):
        ids, places = [], self._places(env)
        for env, index in places:
            values = pick(step, index)
            if self.zeros is None:
                self.zeros = tree_map(np.zeros_like, self._with_stacks(values, None))
            if mask is None or mask[index]:
                ids.append(self._append(env, values, math.nan if priorities is None else priorities[index]))
            else:
                ids.append(-1)
        return ids[0] if places[0][1] == () else ids

    def extend(self, steps, *, mask=None, priorities=None, env=None):
        return [
            self.add(
                pick(steps, t),
                mask=None if mask is None else mask[t],
                priorities=None if priorities is None else priorities[t],
                env=env,
            )
            for t in range(len(leaves(steps)[0]))
        ]

    def end_episodes(self, mask=None, env=None):
        for each, index in self._places(env):
            if self.streams[each].rows and (mask is None or mask[index]):
                self.streams[each].rows[-1].broken = True

    def adopt(self, first_id, rows, priorities, begun, is_first, jumped, joined):
        """Appends another model's rows from this id on, with a break after them, and one before unless `joined`.

        `begun` rows since the last break come before them, which are of their episode unless `is_first`.
        """
        envs = len(self.streams)
        stream, start, before = self.streams[first_id % envs], first_id // envs, None
        self.zeros = self.zeros or tree_map(np.zeros_like, rows[0].values)
        if stream.rows:
            stream.rows[-1].broken = not joined
        if start > stream.rows_added:
            stream.rows, stream.rows_added = [], start
        for at, (given, priority) in enumerate(zip(rows, priorities, strict=True)):
            since_start = at if is_first else begun + at
            row = Row(first_id + at * envs, given.values, priority, given.flagged, False, since_start, begun + at)
            row.jumped = jumped and not at
            stream.rows = [*stream.rows, row][-self.rows_per_env :]
            stream.rows_added += 1
            if self.frames:
                self._spend_frames(stream, row, before)
            before = row.values
        self.end_episodes(env=first_id % envs)

    def keep_newest(self, count):
        for stream in self.streams:
            stream.rows = stream.rows[max(len(stream.rows) - count, 0) :]

    def reset_max_priority(self):
        self.largest_priority = max([1.0, *(row.priority for stream in self.streams for row in stream.rows)])

    def episodes(self):
        """Maps each live row's id to the live rows of its episode."""
        found = {}
        for stream in self.streams:
            rest = stream.rows
            while rest:
                episode = within_episode(rest)
                found |= {row.id: episode for row in episode}
                rest = rest[len(episode) :]
        return found

    def is_stream(self):
        """Whether the live rows that follow the live row before them are at least as many as those that jump."""
        pairs = [pair for stream in self.streams for pair in itertools.pairwise(stream.rows)]
        return sum(row.jumped for _, row in pairs) <= sum(not before.ends_episode for before, _ in pairs)

    @property
    def builds_stacks(self):
        return bool(self.frames) and not self.frames.stacked and self.frames.stack > 1

    def clear(self):
        for stream in self.streams:
            stream.rows.clear()

    def _append(self, env, values, priority):
        stream = self.streams[env]
        previous = stream.rows[-1] if stream.rows else None
        jumped = False
        if previous and not previous.ends_episode:
            episode = self.keys.episode
            has_new_id = episode in values and values[episode].tobytes() != previous.values[episode].tobytes()
            jumped = not has_new_id and self._jumps(previous.first_stored, values)
            previous.broken = has_new_id or jumped
        continued = previous.values if previous and not previous.ends_episode else None

        row = Row(
            id=stream.rows_added * len(self.streams) + env,
            values=self._with_stacks(values, continued),
            priority=self._apply(priority) if math.isfinite(priority) else self.largest_priority,
            flagged=any(bool(values.get(flag)) for flag in (self.keys.terminated, self.keys.truncated)),
            since_start=previous.since_start + 1 if continued else 0,
            since_break=previous.since_break + 1 if previous and not previous.broken else 0,
            jumped=jumped,
        )
        stream.rows = [*stream.rows, row][-self.rows_per_env :]
        stream.rows_added += 1
        if self.frames:
            self._spend_frames(stream, row, continued)
        return row.id

    # Frames

    def _framed(self, obs):
        """The part of an observation that `Frames` applies to."""
        return obs if self.frames.leaves is None else {key: obs[key] for key in self.frames.leaves}

    def _frame_bytes(self, obs):
        return [leaf.tobytes() for leaf in leaves(self._framed(obs))]

    def _jumps(self, before, values):
        """Whether the incoming obs differs from the next_obs before it."""
        if self.keys.next_obs not in values:
            return False
        expected = before[self.keys.next_obs]
        if not self.frames:
            return any(
                leaves(tree_map(lambda left, right: left.tobytes() != right.tobytes(), expected, values[self.keys.obs]))
            )
        if not self.frames.stacked:
            expected = pick(self._framed(expected), -1)
        return self._frame_bytes(expected) != self._frame_bytes(values[self.keys.obs])

    def _with_stacks(self, values, before):
        """Turns single frames into whole stacks. `before` is the episode's previous row, if any."""
        if not self.frames or self.frames.stacked:
            return values
        obs, next_obs = self.keys.obs, self.keys.next_obs

        def padded(frame):
            padding = frame if self.frames.padding == "repeat" else np.zeros_like(frame)
            return np.stack([padding] * (self.frames.stack - 1) + [frame])

        def pushed(frames, frame):
            return np.stack([*frames[1:], frame])

        if before is None:
            stacks = {obs: tree_map(padded, self._framed(values[obs]))}
        else:
            stacks = {obs: tree_map(pushed, self._framed(before[obs]), self._framed(values[obs]))}
        if next_obs in values:
            stacks[next_obs] = tree_map(pushed, stacks[obs], self._framed(values[next_obs]))
        return overwritten(values, stacks)

    def _cost(self, old, new):
        """Frames needed for the stack `new`, stored right after `old`."""
        for older, newer in zip(self._frame_bytes(old), self._frame_bytes(new), strict=True):
            if not newer.startswith(older[len(older) // self.frames.stack :]):
                return self.frames.stack
        return 1

    def _spend_frames(self, stream, row, before):
        obs, next_obs = row.values[self.keys.obs], row.values.get(self.keys.next_obs)
        if before is None:
            stream.frames_added += self.frames.stack
        elif next_obs is None:
            stream.frames_added += self._cost(before[self.keys.obs], obs)
        row.first_frame = stream.frames_added - self.frames.stack
        if next_obs is not None:
            stream.frames_added += self._cost(obs, next_obs)

        if self.frames.spare is None:
            return
        spare = Fraction(str(self.frames.spare))
        room = math.ceil((1 + spare) * self.rows_per_env) + 2 * self.frames.stack
        stream.rows = [kept for kept in stream.rows if stream.frames_added - kept.first_frame <= room]

    # Priorities

    def _apply(self, priority):
        priority = abs(float(np.float32(priority)))
        self.largest_priority = max(self.largest_priority, priority)
        return priority

    def update_priorities(self, ids, priorities):
        drawable = self.drawable()
        winners = {i: p for i, p in zip(ids, priorities, strict=True) if i in drawable and math.isfinite(p)}
        for i, priority in winners.items():
            drawable[i][0].priority = self._apply(priority)

    def priorities(self, ids):
        drawable = self.drawable()
        return np.array([drawable[i][0].priority if i in drawable else 0 for i in ids], np.float32)

    def masses(self):
        """The mass of every id that has any."""
        if not self.priority:
            return dict.fromkeys(self.drawable(), 1.0)
        bases = {i: rows[0].priority + self.priority.eps for i, rows in self.drawable().items()}
        return {i: base**self.priority.alpha for i, base in bases.items() if base > 0}

    def probabilities(self):
        masses = self.masses()
        total = sum(masses.values())
        return {i: mass / total for i, mass in masses.items()}

    def drawable_by_episode(self):
        """The drawable ids of each episode that has any, env by env and oldest first."""
        episodes, drawable = self.episodes(), {}
        for i in self.drawable():
            drawable.setdefault(episodes[i][0].id, []).append(i)
        return list(drawable.values())

    def probabilities_by_episode(self):
        episodes = self.drawable_by_episode()
        return {i: 1 / len(episodes) / len(ids) for ids in episodes for i in ids}

    def probabilities_among(self, ids):
        drawable = self.drawable()
        live = [i for i in ids if i in drawable]
        return {i: live.count(i) / len(live) for i in live}

    def weights(self, ids, beta):
        masses = self.masses()
        over_buffer = self.priority and self.priority.normalize == "buffer"
        smallest = min(masses.values() if over_buffer else (masses[i] for i in ids))
        return np.array([(masses[i] / smallest) ** -beta for i in ids], np.float32)


def within_episode(rows):
    """`rows`, up to the first that ends an episode."""
    for count, row in enumerate(rows, start=1):
        if row.ends_episode:
            return rows[:count]
    return rows


class ReplayModel(Model):
    def spans(self):
        """Maps each id to the rows that its offsets can reach."""
        return self.episodes()

    def drawable(self):
        return {row.id: s.rows[at:] for s in self.streams for at, row in enumerate(s.rows)}

    def get(self, ids, *, n_step=1, gamma=None):
        """Returns the batch's fields, and its attributes other than ids and weights."""
        drawable = self.drawable()
        windows = [within_episode(drawable.get(i, [])[:n_step]) for i in ids]
        attributes = {
            "mask": np.array([bool(window) for window in windows]),
            "steps": np.array([len(window) for window in windows], np.int64),
        }
        if gamma is not None:
            discounts = [self._bootstrap(window, gamma) if window else 0 for window in windows]
            shape = (len(ids),) + (1,) * np.ndim(self.zeros.get(self.keys.reward))
            attributes["discounts"] = np.array(discounts, np.float32).reshape(shape)
        return stack([self._transition(w, gamma) if w else self.zeros for w in windows]), attributes

    def _decay(self, rows, gamma):
        return math.prod(gamma * np.asarray(row.values.get(self.keys.discount, 1)).item() for row in rows)

    def _bootstrap(self, window, gamma):
        return 0 if window[-1].values.get(self.keys.terminated) else self._decay(window, gamma)

    def _transition(self, window, gamma):
        keys, values = self.keys, dict(window[0].values)
        for name in values:
            has_role = name in (keys.terminated, keys.truncated, keys.next_obs, *ENDING_NAMES)
            if has_role or any(fnmatchcase(name, pattern) for pattern in keys.last):
                values[name] = window[-1].values[name]
        for name in {keys.reward, *(keys.sums or ())} & values.keys() if len(window) > 1 else ():
            scales = [self._decay(window[:i], gamma) for i in range(len(window))]
            terms = [scale * row.values[name] for scale, row in zip(scales, window, strict=True) if scale]
            values[name] = np.array(sum(terms), np.float32)
        return values

    def update(self, ids, values):
        drawable = self.drawable()
        for b, i in enumerate(ids):
            if i in drawable:
                row = drawable[i][0]
                row.values = overwritten(row.values, pick(values, b))


class SequenceModel(Model):
    def __init__(self, capacity, length, *, boundary, stride=1, **options):
        super().__init__(capacity, **options)
        self.length, self.boundary, self.stride = length, boundary, stride

    def drawable(self):
        candidates = (s.rows[at : at + self.length] for s in self.streams for at in range(len(s.rows)))
        return {window[0].id: window for window in map(self._window, candidates) if window}

    spans = drawable

    def _window(self, rows):
        """The window that starts at `rows[0]`, or None if there is none to draw."""
        offset = rows[0].since_break if self.boundary == "cross" else rows[0].since_start
        if (offset if self.stride is None else offset % self.stride) != 0:
            return None
        if self.boundary == "cross":
            return rows if len(rows) == self.length and not any(row.broken for row in rows[:-1]) else None
        rows = within_episode(rows)
        may_pad = self.boundary == "pad" and rows[-1].ends_episode
        return rows if len(rows) == self.length or may_pad else None

    def get(self, ids, *, time_major=False):
        """Returns the batch's fields, and its attributes other than ids and weights."""
        drawable = self.drawable()
        windows = [drawable.get(i, []) for i in ids]

        def table(read, padding):
            lines = [[read(row) for row in w] + [padding] * (self.length - len(w)) for w in windows]
            return stack([stack(line) for line in lines], axis=1 if time_major else 0)

        return table(lambda row: row.values, self.zeros), {
            "mask": table(lambda row: True, False),
            "first": table(lambda row: row.since_start == 0, False),
            "lengths": np.array([len(window) for window in windows], np.int64),
        }

    def update(self, ids, values, start=0):
        drawable, steps = self.drawable(), leaves(values)[0].shape[1]
        for b, i in enumerate(ids):
            for t, row in enumerate(drawable.get(i, [])[start : start + steps]):
                row.values = overwritten(row.values, pick(values, (b, t)))
