"""The model and the histories of a buffer with a horizon."""

import math
from dataclasses import dataclass

import numpy as np

from tests.behaviour.helpers import assert_close, assert_same
from tests.behaviour.history import History, Setup
from tests.behaviour.model import ReplayModel, within_episode


@dataclass(frozen=True)
class HorizonSetup(Setup):
    horizon: int = 1
    short: str = "ended"


class HorizonModel(ReplayModel):
    """`drawable` still has every live row, since `get` and updates go by those. Draws are only from `ids`."""

    def __init__(self, capacity, *, horizon, short, **options):
        super().__init__(capacity, **options)
        self.horizon, self.short = horizon, short

    def _can_be_drawn(self, rows):
        rows = within_episode(rows[: self.horizon])
        ends = {"ended": rows[-1].ends_episode, "terminated": rows[-1].values.get(self.keys.terminated), "never": False}
        return len(rows) == self.horizon or bool(ends[self.short])

    def ids(self, newest=math.inf):
        live = self.drawable()
        return [i for i in super().ids(newest) if self._can_be_drawn(live[i])]

    def masses(self):
        ids = set(self.ids())
        return {i: mass for i, mass in super().masses().items() if i in ids}

    def drawable_by_episode(self):
        ids = set(self.ids())
        return [kept for episode in super().drawable_by_episode() if (kept := [i for i in episode if i in ids])]

    def probabilities_among(self, ids):
        drawable = set(self.ids())
        return super().probabilities_among([i for i in ids if i in drawable])


def _unless_refused(call):
    def guarded(self, rng):
        if not self._refuses_ids():
            call(self, rng)

    return guarded


class HorizonHistory(History):
    def __init__(self, target, setup):
        super().__init__(target, setup)
        options = {"num_envs": setup.num_envs, "priority": setup.priority, "horizon": setup.horizon}
        options |= {"short": setup.short, "frames": setup.schema.frames, "keys": setup.schema.keys}
        capacity = (setup.rows + 1) * self.envs - 1
        self.buffer, self.model = target.replay(capacity, **options), HorizonModel(capacity, **options)

    def play(self, calls):
        for name, seed in [("add", 0), *calls, ("audit", 0)]:
            getattr(self, name)(np.random.default_rng(seed))
            if not self._refuses_ids():
                assert_same(self.buffer.ids(), np.array(self.model.ids(), np.int64), f"ids after {name}")
            assert len(self.buffer) == len(self.model)
        assert self.buffer.added == self.model.added
        self.buffer.check()

    def _refuses_ids(self):
        return self.setup.horizon > 1 and self._is_refused(self.buffer.ids)

    sample, sample_uniformly = _unless_refused(History.sample), _unless_refused(History.sample_uniformly)
    sample_among, read_chosen = _unless_refused(History.sample_among), _unless_refused(History.read_chosen)

    @_unless_refused
    def keep_newest(self, rng):
        count = int(rng.integers(self.setup.rows + 2))
        assert_same(self.buffer.ids(newest=count), np.array(self.model.ids(count), np.int64), "the newest ids")
        self.buffer.keep_newest(count)
        self.model.keep_newest(count)
        self.has_drawn &= count >= self.setup.horizon

    def _some_ids(self, rng):
        """Among them is a live row that cannot be drawn, if there is one."""
        waiting = sorted(self.model.drawable().keys() - set(self.model.ids()))
        return np.append(super()._some_ids(rng), rng.choice(waiting or [0]))

    def _get(self, rng, ids):
        options = self._options(rng)
        if not self._refuses(options):
            batch = self.buffer.get(self._held(rng, ids), **options)
            self._compare(batch, ids.tolist(), options)
            assert_close(batch.weights, np.isin(ids, list(self.model.drawable())))
