"""Random settings, streams and calls, and their replay on TorchRL's own buffer and on another."""

import collections
import dataclasses
import itertools
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
import torchrl.data
from hypothesis import strategies as st
from tensordict import TensorDict

DONE, TRUNCATED, TERMINATED = (("next", name) for name in ("done", "truncated", "terminated"))
MASK, WEIGHT = ("collector", "mask"), "priority_weight"
UNLIKELY = 1e-7  # A test of two equal distributions fails this often.


@dataclasses.dataclass
class Scenario:
    sampler: str
    settings: dict
    calls: list  # (the name of a method of Replay, a small number)
    capacity: int = 40
    storage: str = "LazyTensorStorage"
    env_axes: tuple = ()  # in the data, ahead of time
    row_axes: tuple = ()  # in the data, after the first axis of a storage with ndim=1
    lengths: tuple = (8, 2, 5)  # of the trajectories, in turn
    entries: tuple = ("trajectory",)  # those of `Stream` that the data has, besides "serial" and "observation"
    include_info: bool | None = None
    transformed: bool = False
    seed: int = 0


SAMPLERS = ["RandomSampler", "PrioritizedSampler", "SamplerWithoutReplacement"]
SAMPLERS += ["SliceSampler", "PrioritizedSliceSampler"]
OPTIONAL = ["trajectory", "episode", ("collector", "traj_ids"), DONE, TRUNCATED, TERMINATED, "is_init", "over"]
OPTIONAL += ["agents", "td_error"]


@st.composite
def scenarios(draw, sampler, one_schema=False):
    """With `one_schema` the data always has the same entries, since Triton compiles a copy for each set of them."""

    def one_of(*values):
        return draw(st.sampled_from(values))

    settings, capacity = {}, draw(st.integers(6, 40))
    entries = OPTIONAL if one_schema else [name for name in OPTIONAL if draw(st.booleans())]
    env_axes = one_of((), (2,)) if one_schema else one_of((), (), (1,), (2,), (3,), (2, 2))
    row_axes = () if env_axes or one_schema or "Slice" in sampler else one_of((), (), (3,))
    if sampler == "SamplerWithoutReplacement":
        settings = {"drop_last": one_of(False, True), "shuffle": one_of(True, False)}
    if "Prioritized" in sampler:
        settings = {"max_capacity": 64, "alpha": one_of(0.7, 1.0, 0.0), "beta": one_of(0.5, 1.0, 0.0)}
        settings |= {"eps": one_of(1e-8, 0.5), "reduction": one_of("max", "min", "mean", "median", "sum")}
    if sampler == "PrioritizedSliceSampler":
        env_axes = env_axes[:1]  # With ndim=3, TorchRL's mixes up the envs.
    if "Slice" in sampler:
        settings |= one_of({"slice_len": 3}, {"slice_len": 1}, {"slice_len": 5}, {"num_slices": None})
        ends = [{"end_key": "over"}, {"end_key": DONE}, {"end_keys": [TERMINATED, "over"]}]
        settings |= one_of({}, {"traj_key": "trajectory"}, {"traj_key": "episode"}, *ends)
        settings |= {"strict_length": one_of(True, False), "cache_values": one_of(False, True)}
        settings |= {"truncated_key": one_of(TRUNCATED, None, "cut"), "init_key": one_of("is_init", None)}
        if settings["strict_length"] and settings.get("slice_len", 3) > 1:
            settings["span"] = (
                one_of(False, False, True, 1) if sampler == "SliceSampler" else 0,
                one_of(0, 0, True, 1),
            )
        elif sampler == "SliceSampler":
            settings["span"] = one_of(False, False, True, (True, False))
        if sampler == "SliceSampler":
            settings |= one_of({}, {}, {"output_layout": "batch_time"})
            settings["pad_output"] = not settings["strict_length"] and not settings["span"] and draw(st.booleans())
        entries = entries if DONE in entries or draw(st.booleans()) else [*entries, DONE]
    names = ["extend"] * 4 + ["add", "sample", "sample", "assign", "reprioritize", "learn", "empty", "restore"]
    names += [] if one_schema else ["widen"]
    calls = draw(st.lists(st.tuples(st.sampled_from(names), st.integers(1, 12)), min_size=1, max_size=10))
    return Scenario(
        sampler,
        settings,
        [("extend", draw(st.integers(1, 12))), *calls, ("sample", 4)],
        capacity,
        one_of("LazyTensorStorage", "LazyTensorStorage", "LazyMemmapStorage"),
        env_axes,
        row_axes,
        tuple(draw(st.lists(st.integers(1, 12), min_size=1, max_size=4))),
        tuple(entries),
        one_of(None, None, True, False),
        draw(st.booleans()),
        draw(st.integers(0, 2**16)),
    )


class Stream:
    """Each kind of entry marks trajectories of its own, so a buffer that goes by the wrong one is found out."""

    def __init__(self, scenario):
        self.scenario, self.time, self.is_wide = scenario, 0, False

    def take(self, steps):
        """[*env_axes, steps], or [steps, *row_axes]. A row's "serial" is 1 more than that of the row before it."""
        scenario = self.scenario
        axes = scenario.env_axes or scenario.row_axes
        env, time = torch.arange(math.prod(axes))[:, None], torch.arange(self.time, self.time + steps)
        self.time += steps
        numbers = torch.arange(2000).repeat_interleave(torch.tensor(scenario.lengths).repeat(2000)[:2000])

        def ids(shift):
            return numbers[time + 3 * env + shift]

        def ends(shift):
            return (ids(shift) != ids(shift + 1))[..., None]

        serial = 1000 * env + time
        entries = {"trajectory": ids(0), "episode": ids(1).float() / 2, ("collector", "traj_ids"): ids(2).int() % 2}
        entries |= {DONE: ends(3), TRUNCATED: ends(4), TERMINATED: ends(5), "over": ends(6)[..., 0]}
        entries |= {"is_init": ends(7), "td_error": 0.25 + serial * 7 % 5}
        entries["agents"] = TensorDict(
            x=serial[..., None].repeat(1, 1, 2).to(torch.uint8), batch_size=[*serial.shape, 2]
        )
        data = TensorDict({name: entries[name] for name in OPTIONAL if name in scenario.entries}, serial.shape)
        data.update({"serial": serial, "observation": torch.randn(*serial.shape, 3, dtype=torch.float64)})
        if self.is_wide:
            data["policy"] = TensorDict(loc=torch.randn(*serial.shape, 2, 1), batch_size=[*serial.shape, 2])
        return data.transpose(0, 1).clone() if scenario.row_axes else data.reshape(*axes, steps)


def doubled(data):
    """It copies the data, since TorchRL hands a transform its storage itself."""
    return data.copy().set("twice", 2 * data["observation"])


def arguments(scenario, draws, device="cpu"):
    """New objects for one buffer. A sample has `draws` slices."""
    settings = scenario.settings | ({"num_slices": draws} if "num_slices" in scenario.settings else {})
    kind = scenario.storage if device == "cpu" else "LazyTensorStorage"  # A memmap storage is on the CPU.
    return {
        "storage": getattr(torchrl.data, kind)(scenario.capacity, ndim=len(scenario.env_axes) + 1, device=device),
        "sampler": getattr(torchrl.data, scenario.sampler)(**settings),
        "batch_size": 3 if scenario.sampler == "SamplerWithoutReplacement" else None,
        "transform": doubled if scenario.transformed else None,
    }


def described(value):
    """The keys, shapes and dtypes of a TensorDict, a tensor, or a dict or tuple of those."""
    if isinstance(value, tuple):
        return tuple(map(described, value))
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    parts = {key: described(part) for key, part in value.items()}
    return parts if isinstance(value, dict) else (tuple(value.batch_size), value.names, parts)


def assert_same(ours, theirs):
    forms = described(ours), described(theirs)
    assert forms[0] == forms[1], f"keys, shapes or dtypes differ: {forms}"
    ours, theirs = (dict(data.cpu().items(True, True)) for data in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0, msg=lambda text: f"rows differ: {text}")


def assert_same_distribution(ours, theirs):
    """Of two lists of outcomes. It looks at each outcome by itself, and at all of them together."""
    left, right = collections.Counter(ours), collections.Counter(theirs)
    outcomes = list(left | right)
    table = torch.tensor([[counts[outcome] for outcome in outcomes] for counts in (left, right)]).double()
    expected = table.sum(0) * table.sum(1, keepdim=True) / table.sum()
    surprise = torch.xlogy(table, table / expected).sum(0)  # Chernoff: a split as uneven has a chance below exp(-this).
    worst = surprise.argmax()
    assert surprise[worst] < -math.log(UNLIKELY), f"the distributions differ at {outcomes[worst]}: {table[:, worst]}"
    if (common := table.sum(0) >= 10).any():
        chi_square = ((table - expected) ** 2 / expected)[:, common].sum()
        assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > UNLIKELY, "the distributions differ overall"


def pieces(sample, info, width, storage):
    """Each row or slice of a flat sample, as its serials and its place. Without a `width`, their lengths differ."""
    serial = sample["serial"].reshape(len(sample), -1)[:, 0].numpy()
    starts = np.arange(len(serial)) % (width or len(serial)) == 0
    if width is None:  # Slices that happen to join, with nothing to mark it, count as one in both buffers.
        starts[1:] |= np.diff(serial) != 1
        for key, value in info.items():
            if key in (TRUNCATED, "cut"):
                starts[1:] |= value.cpu().numpy()[:-1, 0]
            elif key == "is_init":
                starts |= (value.cpu() & ~storage[tuple(part.cpu() for part in info["index"])][key]).numpy()[:, 0]
            elif key == WEIGHT:
                starts[1:] |= np.abs(np.diff(value.cpu().log().numpy())) > 1e-4
    bounds = [*np.flatnonzero(starts).tolist(), len(serial)]
    return [(tuple(serial[start:stop].tolist()), range(start, stop)) for start, stop in itertools.pairwise(bounds)]


def as_entries(info, size):
    """The info of a sample, as a TensorDict. A tuple of indices stays apart from a tensor of them."""
    index = info["index"]
    parts = {f"index {axis}": part for axis, part in enumerate(index)} if isinstance(index, tuple) else {"index": index}
    return TensorDict({key: value for key, value in info.items() if key != "index"} | parts, size).cpu()


class Replay:
    """Makes each call on both buffers. `make(**arguments)` gives ours."""

    def __init__(self, scenario, make, draws, device="cpu"):
        torch.manual_seed(scenario.seed)
        np.random.seed(scenario.seed)
        self.scenario, self.draws, self.stream = scenario, draws, Stream(scenario)
        self.make = lambda: make(**arguments(scenario, draws, device))
        self.ours, self.theirs = self.make(), torchrl.data.TensorDictReplayBuffer(**arguments(scenario, draws))

    def run(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torchrl")
            for name, number in self.scenario.calls:
                if len(self.theirs) or name in ("extend", "add"):
                    getattr(self, name)(number)
                    self.compare_storages()

    def compare_storages(self):
        ours, theirs = self.ours, self.theirs
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        assert (ours.storage.shape, ours.storage.max_size) == (theirs.storage.shape, theirs.storage.max_size)
        if len(theirs):
            assert_same(ours[:], theirs[:])

    def write(self, method, data, **options):
        """TensorDictReplayBuffer fails on one step of all envs, which its base class takes."""
        ours = getattr(self.ours, method)(data.clone(), **options)
        if self.scenario.env_axes and data.numel() == math.prod(self.scenario.env_axes):
            theirs = getattr(torchrl.data.ReplayBuffer, method)(self.theirs, data.clone())
        else:
            theirs = getattr(self.theirs, method)(data.clone(), **options)
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs)

    def extend(self, steps):
        """TorchRL reduces no priorities in a write."""
        self.write("extend", self.stream.take(steps), update_priority=steps % 3 != 1 and not self.scenario.row_axes)

    def add(self, _):
        """TorchRL's add takes only a priority that has no axes."""
        scenario = self.scenario
        if "Prioritized" in scenario.sampler and (scenario.env_axes or scenario.row_axes):
            return self.extend(1)
        data = self.stream.take(1)
        self.write("add", data[0] if scenario.row_axes else data.transpose(0, -1)[0])

    def widen(self, steps):
        """From here on the data has a further entry, as when a policy takes over from random actions."""
        self.stream.is_wide = True
        self.extend(steps)

    def some_positions(self, count):
        """A tensor for each axis of the storage."""
        shape = self.theirs.storage.shape
        return torch.unravel_index(torch.randperm(shape.numel())[:count], shape)

    def assign(self, count):
        """The rows swap all but their serials, so trajectories change. TorchRL's pairs get lost behind a transform."""
        index = self.some_positions(count)[::-1]
        index = index if len(index) > 1 else index[0]
        assert_same(self.ours[index], self.theirs[index])
        if not self.scenario.transformed:
            rows = self.theirs[index].exclude("serial", "index")
            rows = rows[torch.randperm(len(rows))]
            self.ours[index], self.theirs[index] = rows.clone(), rows.clone()
            self.theirs.storage._bump_mutation_revision()  # A pair of indices leaves its cached trajectories.

    def reprioritize(self, count):
        index = self.some_positions(count)
        priority = torch.rand(len(index[0])) * 6 + 0.1 if count % 4 else 3.0
        index = index[0] if len(index) == 1 else index if count % 2 else torch.stack(index, -1)
        for buffer in (self.ours, self.theirs):
            buffer.update_priority(index, priority)

    def learn(self, count):
        """As a loss does, it gives a sample's rows one or more errors each, or none."""
        if "Prioritized" in self.scenario.sampler:
            index = torch.stack(self.some_positions(count), -1).squeeze(-1)
            data = TensorDict(index=index, batch_size=[len(index)])
            if count % 4:
                data["td_error"] = torch.rand(len(index), 1 if self.scenario.env_axes else count % 4) * 6 + 0.1
            for buffer in (self.ours, self.theirs):
                buffer.update_tensordict_priority(data)

    def empty(self, number):
        for buffer in (self.ours, self.theirs):
            buffer.empty(number % 2 == 0)

    def restore(self, number):
        if number % 2:
            self.ours = pickle.loads(pickle.dumps(self.ours))
        else:
            state, self.ours = self.ours.state_dict(), self.make()
            self.ours.load_state_dict(state)

    def sample(self, number):
        if self.scenario.sampler == "SamplerWithoutReplacement":
            return self.go_through_epochs(number)
        settings = self.scenario.settings
        length = settings.get("slice_len", 2 + number % 3 if "num_slices" in settings else 1)
        options = {"batch_size": self.draws * length, "return_info": True}
        options |= {} if self.scenario.include_info is None else {"include_info": self.scenario.include_info}
        if self.scenario.sampler == "PrioritizedSliceSampler":
            self.theirs.sampler._cache.clear()  # It would outlast an assignment, or a change of length.
        priorities = self.theirs.sampler.state_dict()
        try:
            theirs = self.theirs.sample(**options)
        except (RuntimeError, KeyError):  # No trajectory is long enough, or nothing marks them.
            self.theirs.sampler.load_state_dict(priorities)  # TorchRL's failure leaves them at 0.
            with pytest.raises((RuntimeError, ValueError), match=r"sufficient length|trajectories are unknown"):
                self.ours.sample(**options)
        else:
            self.compare_samples(self.ours.sample(**options), theirs, length)

    def compare_samples(self, ours, theirs, length):
        settings = self.scenario.settings
        is_in_time = settings.get("output_layout") == "batch_time"
        is_even = settings.get("strict_length", True) and settings.get("span", False) in (False, (0, 0))
        width = length if is_even or is_in_time or settings.get("pad_output") else None
        if width:
            assert (ours[0].batch_size, ours[0].names) == (theirs[0].batch_size, theirs[0].names)
        if MASK in ours[1] and MASK not in theirs[1]:  # TorchRL leaves it out of some batches that have no padding.
            assert ours[1].pop(MASK).all()
            ours[0].pop(MASK, None)
            ours[0].filter_empty_()
        found = []
        for sample, info in (ours, theirs):
            both = TensorDict(sample=sample.cpu(), info=as_entries(info, sample.shape[: 1 + is_in_time]))
            both.batch_size = sample.shape[: 1 + is_in_time]
            both = both.reshape(-1)
            found.append((both, pieces(both["sample"], info, width, self.theirs.storage)))
        assert_same_distribution(*([serials for serials, _ in some] for _, some in found))
        places = [dict(some) for _, some in found]
        common = [serials for serials in places[0] if serials in places[1]]
        rows = ([row for serials in common for row in place[serials]] for place in places)
        assert_same(*(both[torch.tensor(some)] for (both, _), some in zip(found, rows, strict=True)))

    def go_through_epochs(self, batches):
        """Epochs go on from call to call. Both have the same batch sizes, and neither repeats a position."""
        if self.scenario.settings["drop_last"] and len(self.theirs) < 3:
            for buffer in (self.ours, self.theirs):
                with pytest.raises(ValueError, match="drop_last"):
                    buffer.sample()
            return
        samples = [[*buffer, *(buffer.sample() for _ in range(batches))] for buffer in (self.ours, self.theirs)]
        assert described(tuple(samples[0])) == described(tuple(samples[1]))
        assert self.ours.sampler.ran_out == self.theirs.sampler.ran_out
        epoch = torch.cat(samples[0][:-batches]).cpu()
        assert len(epoch["serial"].unique()) == epoch.numel()
        index = epoch["index"]
        index = index.unbind(-1) if self.scenario.env_axes else index.reshape(len(epoch), -1)[:, 0]
        assert_same(epoch.exclude("index", "twice"), self.theirs.storage[index].exclude("index"))
        if not self.scenario.settings["shuffle"]:
            assert_same(*map(torch.cat, samples))
