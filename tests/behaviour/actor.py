"""A few fixed schemas, and an actor that fills them with random steps and unreliable flags."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from gpureplay import Frames, Image, Keys
from tests.behaviour.model import leaves, stack, tree_map


def spec(dtype, *shape):
    return np.zeros(shape, dtype)


SCALARS = {"reward": spec("f4"), "terminated": spec("?"), "truncated": spec("?")}
COLUMNS = {"reward": spec("f4", 1), "terminated": spec("f4", 1), "truncated": spec("u1", 1)}


@dataclass(frozen=True, repr=False)
class Schema:
    name: str
    obs: object  # one observation, as it is written
    rest: dict = field(default_factory=lambda: {"action": spec("i8"), **SCALARS})
    frames: Frames | None = None
    keys: Keys = field(default_factory=Keys)
    has_next_obs: bool = True
    image: tuple | None = None  # the path below obs of a leaf that can be one, and the Image

    def __repr__(self):
        return self.name

    def without_next_obs(self):
        keys = replace(self.keys, next_obs=None)
        return replace(self, name=f"{self.name}-without-next-obs", keys=keys, has_next_obs=False)


PLAIN = Schema("plain", spec("f4", 3))
BARE = Schema("bare", spec("u1", 1031), {"action": spec("i4", 17)}, has_next_obs=False)
NESTED = Schema(
    "nested",
    {"pixels": spec("u1", 5, 7), "body": (spec("f2", 1), spec("i2", 3))},
    {"action": {"arm": spec("f8", 2)}, "next_legal": spec("?", 5), "discount": spec("f4", 1), **COLUMNS},
    keys=Keys(discount="discount"),
    image=(("pixels",), Image(shift=4)),
)
SHARED = Schema("shared", spec("f4", 3), frames=Frames(1, spare=0))
STACKED = Schema(
    "stacked",
    spec("u1", 4, 3, 5),
    frames=Frames(4),
    image=((), Image(shift=2, dtype=torch.float32, scale=1 / 255, offset=-0.5)),
)
CHANNELS = Schema(
    "channels",
    (spec("f4", 6, 2, 2), spec("u1", 2)),
    frames=Frames(2, spare=0.5),
    image=((0,), Image(shift=1, dtype=torch.float16, scale=3, channels_last=False, shared=True)),
)
REPEATED = Schema("repeated", spec("i2", 7), frames=Frames(3, stacked=False, spare=1))
ONE_LEAF = Schema(
    "one-leaf",
    {"pixels": spec("u1", 4, 8), "speed": spec("f4", 2)},
    frames=Frames(3, stacked=False, padding="zero", leaves=("pixels",), spare=0.25),
    image=(("pixels",), Image(shift=1, dtype=torch.bfloat16, offset=1, shared=True)),
)

WITH_IDS = {"action": spec("i8"), "episode": spec("i2"), "cost": spec("f4", 9), "done": spec("?"), **SCALARS}
TAGGED = Schema("tagged", spec("u1", 5), WITH_IDS, keys=Keys(episode="episode", sums=["cost"]))
TAGGED_FRAMES = replace(TAGGED, name="tagged-frames", frames=Frames(2, stacked=False, spare=1))
ONLY_IDS = TAGGED_FRAMES.without_next_obs()

REPLAY_SCHEMAS = [PLAIN, BARE, NESTED, SHARED, STACKED, CHANNELS, REPEATED, ONE_LEAF, TAGGED, TAGGED_FRAMES, ONLY_IDS]
SEQUENCE_SCHEMAS = [PLAIN, BARE, NESTED, STACKED, REPEATED, TAGGED, TAGGED_FRAMES]
SEQUENCE_SCHEMAS += [STACKED.without_next_obs(), ONE_LEAF.without_next_obs()]


def random_like(rng, example):
    """Random bits, so floats include NaNs and subnormals."""

    def fill(leaf):
        if leaf.dtype == bool:
            return np.array(rng.random(leaf.shape) < 0.5)
        return np.frombuffer(rng.bytes(leaf.nbytes), leaf.dtype).reshape(leaf.shape).copy()

    return tree_map(fill, example)


class Actor:
    """Plays `num_envs` envs. `unrest` is the chance, at each step, of each kind of interruption."""

    def __init__(self, schema, num_envs, unrest):
        self.schema, self.num_envs, self.unrest = schema, num_envs, unrest
        self.observations, self.episodes = {}, {}

    def step(self, rng, mask=None):
        """A step for `add`. Envs that are masked out hold noise and stay where they are."""
        moving = np.ones(self.num_envs or 1, bool) if mask is None else np.reshape(mask, -1)
        rows = [self._row(rng, env if moves else "noise") for env, moves in enumerate(moving)]
        return rows[0] if self.num_envs is None else stack(rows)

    def rest(self, rng):
        """The fields of one row other than its observations."""
        values = random_like(rng, self.schema.rest)
        meaningful = {
            "reward": rng.integers(-8, 9) / 4,
            "cost": rng.integers(-8, 9, 9) / 4,
            "discount": rng.choice([1, 1, 0.5, 0]),
            "terminated": 3 * (rng.random() < self.unrest),
            "truncated": 3 * (rng.random() < self.unrest),
        }
        for name in values.keys() & meaningful.keys():
            values[name][...] = meaningful[name]
        return values

    def _row(self, rng, env):
        obs = self.observations.get(env) if env in self.observations else random_like(rng, self.schema.obs)
        if rng.random() < self.unrest:  # a reset that no flag announced
            obs = self._disturbed(rng, obs)
        next_obs = tree_map(lambda leaf: self._moved_on(rng, leaf), obs)
        if rng.random() < self.unrest:  # not the stack moved on by one
            next_obs = self._disturbed(rng, next_obs)

        row = {"obs": obs, **self.rest(rng)}
        if "episode" in row:  # Its value changes whatever the flags and the observations say.
            self.episodes[env] = (self.episodes.get(env, 0) + 256 * (rng.random() < self.unrest)) % 2**15
            row["episode"][...] = self.episodes[env]
        if self.schema.has_next_obs:
            row["next_obs"] = next_obs
        resets = (row.get("terminated") or row.get("truncated")) and rng.random() < 0.8
        self.observations[env] = random_like(rng, obs) if resets else next_obs
        return row

    def _moved_on(self, rng, leaf):
        frames = self.schema.frames
        depth = len(leaf) // frames.stack if frames and frames.stacked else len(leaf)
        newest = leaf[-depth:] if rng.random() < 0.2 else random_like(rng, leaf[-depth:])
        return np.concatenate([leaf[depth:], newest])

    def _disturbed(self, rng, obs):
        """`obs` with one bit flipped, in a leaf that `Frames` applies to."""
        obs = tree_map(np.copy, obs)
        named = self.schema.frames and self.schema.frames.leaves
        arrays = leaves(obs[named[0]] if named else obs)
        raw = arrays[rng.integers(len(arrays))].reshape(-1).view(np.uint8)
        raw[rng.choice([0, -1, rng.integers(len(raw))])] ^= 1 << int(rng.integers(8))
        return obs
