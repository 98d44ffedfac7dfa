"""Where n-step returns and stacks stop, when no flag says so."""

import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors.utils import split_trajectories

from gpureplay import Frames, Keys
from gpureplay.torchrl import _breaks
from tests.torchrl.streams import steps_of, stream

TWO_TRAJECTORIES = [0, 0, 0, 0, 1, 1, 1, 1]
NO_FLAGS = Keys(terminated=None, truncated=None)


@pytest.fixture
def three_steps(make):
    return lambda num_envs=1, **options: make(100, num_envs=num_envs, n_step=3, gamma=1, **options)


def write(buffer, data, chunk):
    for part in data.split(chunk, 1):
        buffer.add(part[:, 0]) if chunk == 1 else buffer.extend(part)
    return buffer


@pytest.mark.parametrize("chunk", [1, 2, 6])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_a_nan_equals_its_copy(three_steps, dtype, chunk):
    sensor = torch.tensor([[float("nan"), 1]] * 6).to(dtype)
    data = stream(range(6), {"sensor": sensor, ("next", "sensor"): sensor})
    assert steps_of(write(three_steps(), data, chunk)) == [3, 3, 3, 3, 2, 1]


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_rounded_copy_and_an_empty_entry_are_no_break(three_steps, chunk):
    exact, nothing = torch.arange(5, dtype=torch.float64) / 3, torch.zeros(4, 0)
    entries = {"x": exact[:-1].float(), ("next", "x"): exact[1:], "none": nothing, ("next", "none"): nothing}
    assert steps_of(write(three_steps(), stream(range(4), entries), chunk)) == [3, 3, 2, 1]


def test_observations_of_two_dtypes_still_show_a_reset(three_steps):
    data = stream([0, 1, 50, 51])
    data["next", "observation"] = data["next", "observation"].double()
    assert steps_of(write(three_steps(), data, 4)) == [2, 1, 2, 1]


@pytest.mark.parametrize("chunk", [1, 4])
def test_rewards_and_flags_at_the_root_are_no_break(three_steps, chunk):
    entries = {"reward": torch.zeros(4, 1), ("agents", "done"): [[0]] * 4, ("next", "agents", "done"): [[1]] * 4}
    assert steps_of(write(three_steps(), stream(range(4), entries), chunk)) == [3, 3, 2, 1]


@pytest.mark.parametrize("chunk", [1, 4])
def test_autograds_zeros_without_memory_equal_zeros(three_steps, chunk):
    x = torch.ones(4, 2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    data = stream(range(4), {"force": zeros, ("next", "force"): zeros})
    assert steps_of(write(three_steps(), data, chunk)) == [3, 3, 2, 1]


EVIDENCE = {
    "collector": lambda: stream(range(8), {("collector", "traj_ids"): TWO_TRAJECTORIES}),
    "traj_ids": lambda: stream(range(8), {"traj_ids": TWO_TRAJECTORIES}),
    "episode": lambda: stream(range(8), {"episode": [[number] for number in TWO_TRAJECTORIES]}),
    "float ids": lambda: stream(range(8), {"episode": [number / 2 for number in TWO_TRAJECTORIES]}),
    "further float ids": lambda: stream(range(8), {"traj_ids": [0] * 8, "episode": [0.0] * 4 + [0.5] * 4}),
    "is_init": lambda: stream(range(8), {"is_init": [[t % 4 == 0] for t in range(8)]}),
    "memory": lambda: stream(range(8), {"memory": [0, 1, 2, 3] * 2, ("next", "memory"): [1, 2, 3, 4] * 2}),
    "two ids": lambda: stream(range(8), {("collector", "traj_ids"): [0] * 8, "episode": TWO_TRAJECTORIES}),
    "observation": lambda: stream([0, 1, 2, 3, 10, 11, 12, 13]),
}


@pytest.mark.parametrize("chunk", [1, 3, 8])
@pytest.mark.parametrize("keys", [Keys(), NO_FLAGS], ids=["flags", "no flags"])
@pytest.mark.parametrize("evidence", EVIDENCE)
def test_a_break_counts_wherever_the_writes_are_cut(three_steps, evidence, keys, chunk):
    data = EVIDENCE[evidence]()
    rows = write(three_steps(keys=keys), data, chunk)[:]
    assert rows["steps_to_next_obs"].tolist() == rows["next", "reward"][:, 0].tolist() == [3, 3, 2, 1] * 2
    assert not rows["next", "done"].any() and not data["next", "done"].any()


@pytest.mark.parametrize("keys", [Keys(), NO_FLAGS], ids=["flags", "no flags"])
@pytest.mark.parametrize("frames", [None, Frames(1), Frames(2, stacked=False)], ids=["plain", "stacks", "frames"])
def test_one_write_equals_many_and_survives_a_pickle(three_steps, frames, keys):
    torch.manual_seed(0)
    data = torch.cat([stream(range(20))] * 3)
    data["collector", "traj_ids"] = (torch.rand(3, 20) < 0.3).cumsum(1)
    data["next", "done"] = torch.rand(3, 20, 1) < 0.15
    data["td_error"] = torch.rand(3, 20)
    one, many = (write(three_steps(3, frames=frames, keys=keys, alpha=1), data, chunk) for chunk in (20, 1))
    assert len(set(steps_of(one))) == 3
    torch.testing.assert_close(pickle.loads(pickle.dumps(one)).sample(200).to_dict(), many.sample(200).to_dict())


def test_no_stack_reaches_into_another_trajectory(make):
    buffer = make(100, num_envs=1, frames=Frames(2, stacked=False))
    buffer.extend(EVIDENCE["collector"]())
    assert buffer[:]["observation"][:, 0, 0].tolist() == [0, 0, 1, 2, 4, 4, 5, 6]


@pytest.mark.parametrize("present", [[1, 1, 0, 1, 1], [0, 1, 1, 0, 0]])
def test_the_steps_on_two_sides_of_padding_stay_apart(three_steps, present):
    buffer = three_steps()
    buffer.extend(stream([0], {("collector", "mask"): [True]}))
    buffer.extend(stream(range(1, 6), {("collector", "mask"): torch.tensor(present).bool()}))
    assert steps_of(buffer) == [1] + [2, 1] * (sum(present) // 2)


def test_padding_beside_trajectory_ids_at_the_root_is_left_out(make):
    padded = split_trajectories(stream(range(1, 5), {"traj_ids": [0, 0, 0, 1]}))
    buffer, other = make(10), make(10)
    buffer.extend(padded)
    assert buffer[:]["observation"].flatten().tolist() == [1, 2, 3, 4]
    other.extend(padded.exclude("traj_ids"))  # a mask of some other meaning
    assert len(other) == 6


@pytest.mark.parametrize("keys", [Keys(), NO_FLAGS], ids=["flags", "no flags"])
def test_a_refused_write_leaves_no_break(three_steps, keys):
    buffer = three_steps(keys=keys)
    buffer.extend(stream([0, 1]))
    wide = stream([7, 9], {"observation": torch.zeros(2, 3), ("next", "observation"): torch.zeros(2, 3)})
    for bad in (wide, stream([7], {"extra": [0]}), stream([7, 9], {"extra": [0, 0]})):
        with pytest.raises(ValueError, match=r"observation|extra"):
            buffer.extend(bad)
    buffer.extend(stream([2]))
    assert steps_of(buffer) == [3, 2, 1]


@pytest.mark.parametrize("chunk", [1, 24])
@pytest.mark.parametrize("name", ["state", "observation"])
@pytest.mark.parametrize("options", [{"n_step": 3, "gamma": 1}, {"slice_len": 2}], ids=["n_step", "slices"])
def test_an_entry_that_is_never_carried_refuses_the_draw_and_the_advice_mends_it(make, options, name, chunk):
    data = stream(range(24), {name: torch.zeros(24, 1), ("next", name): torch.ones(24, 1)})
    with pytest.raises(ValueError, match=rf"most steps do not follow.*\('{name}',\).*exclude\(\('next', key\)\)"):
        write(make(100, num_envs=1, **options), data, chunk).sample(2)
    mended = write(make(100, num_envs=1, **options), data.exclude(("next", name)), chunk)
    assert len(mended.sample(2)) == 2 and ("n_step" not in options or steps_of(mended)[0] == 3)


@pytest.mark.parametrize("chunk", [1, 3, 8])
def test_an_assignment_moves_no_break(three_steps, chunk):
    buffer = write(three_steps(), stream([0, 1, 2, 3]), chunk)
    buffer[:] = TensorDict({"observation": torch.zeros(4, 1), "next": {"observation": torch.zeros(4, 1)}}, [4])
    assert steps_of(write(buffer, stream([4, 0]), chunk)) == [3, 3, 3, 2, 1, 1]


@pytest.mark.parametrize("chunk", [1, 24])
@pytest.mark.parametrize("entries", [{("next", "done"): [[True]] * 24}, {"traj_ids": range(24)}], ids=["flag", "ids"])
def test_episodes_of_one_step_are_not_refused(three_steps, entries, chunk):
    assert set(steps_of(write(three_steps(), stream([0] * 24, entries), chunk))) == {1}


def test_a_call_inside_a_write_saves_or_is_refused(three_steps, monkeypatch):
    """As a signal handler's would be, between finding the breaks and writing them."""
    buffer, breaks_of, saved = three_steps(), _breaks.breaks_of, []
    buffer.extend(stream([0]))

    def interrupted(*arguments):
        saved.append(buffer.state_dict())
        with pytest.raises(RuntimeError, match="signal handler"):
            buffer.extend(stream([50]))
        return breaks_of(*arguments)

    monkeypatch.setattr(_breaks, "breaks_of", interrupted)
    buffer.extend(stream([1]))
    assert (steps_of(buffer), saved[0]["write_count"]) == ([2, 1], 1)


def test_data_without_next_or_ids_is_one_stream(three_steps):
    buffer = three_steps(keys=Keys(reward="reward", terminated=None, truncated=None))
    write(buffer, TensorDict({"reward": torch.ones(1, 4)}, [1, 4]), 2)
    assert steps_of(buffer) == [3, 3, 2, 1]
