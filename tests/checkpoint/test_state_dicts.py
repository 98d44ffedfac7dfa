"""`load_state_dict` takes a state that fits, and otherwise changes nothing."""

import pytest
import torch

from gpureplay import CheckpointError, EmptyBufferError, Keys, Prioritized, ReplayBuffer
from gpureplay import _saving as saving
from gpureplay._checkpoint import checks
from tests.behaviour.helpers import assert_same, everything, filled, numbered, transitions
from tests.behaviour.test_saving import assert_same_state
from tests.checkpoint.helpers import ON_TARGET, counting, replay_example, sequence_example, stacked_steps


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: counting(4), "capacity=4"),
        (lambda: ReplayBuffer(3, num_envs=1, **ON_TARGET), "num_envs=1"),
        (lambda: ReplayBuffer(3, priority=Prioritized(), **ON_TARGET), "priority="),
        (lambda: ReplayBuffer(3, keys=Keys(terminated=None), **ON_TARGET), "keys="),
        (lambda: filled(ReplayBuffer(3, **ON_TARGET), {"x": [0.5]}), r"x: float32.*x: int64"),
        (lambda: filled(ReplayBuffer(3, **ON_TARGET), {"x": [0], "y": [0]}), "y: int64"),
        (sequence_example, "holds a SequenceBuffer"),
    ],
)
def test_the_state_of_a_different_buffer_is_refused_with_the_difference(other, cause):
    buffer = counting(3)
    with pytest.raises(CheckpointError, match=cause):
        buffer.load_state_dict(other().state_dict())
    assert_same_state(buffer, counting(3))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: None,
        lambda state: {"weight": torch.zeros(1)},
        lambda state: state | {"description": state["description"][:-1]},
        lambda state: state | {3: torch.zeros(1)},
        lambda state: {name: value for name, value in state.items() if name != "leaves.2"},
        lambda state: state | {"leaves.2": state["leaves.2"].double()},
        lambda state: state | {"leaves.2": state["leaves.2"][1:]},
        lambda state: state | {"leaves.2": state["leaves.2"].numpy()},
        lambda state: state | {"leaves.2": state["leaves.2"].to("meta")},
        lambda state: state | {"leaves.2": state["leaves.2"].to_sparse()},
        lambda state: state | {"rows.priority": state["rows.priority"].index_fill(0, torch.tensor(7), -1)},
    ],
)
def test_a_spoiled_state_changes_nothing_even_if_only_its_last_row_is_bad(spoil, monkeypatch):
    monkeypatch.setattr(checks, "CHUNK_ITEMS", 2)
    buffer, untouched = (filled(replay_example(), stacked_steps(7, 9)) for _ in range(2))
    with pytest.raises(CheckpointError):
        buffer.load_state_dict(spoil(replay_example().state_dict()))
    assert_same_state(buffer, untouched)


def test_strided_tensors_are_taken_and_the_state_is_left_alone():
    state = replay_example().state_dict()
    strided = {name: t if name == "description" else torch.stack([t, t], -1)[..., 0] for name, t in state.items()}
    buffer = filled(replay_example(), stacked_steps(7, 9))
    buffer.load_state_dict(strided)
    assert_same_state(buffer, replay_example())
    buffer.load_state_dict(state)
    buffer.extend(stacked_steps(7, 9))
    assert state["envs.added"].tolist() == [7, 6]


def test_fields_first_written_in_another_order_fit():
    steps = transitions([1, 2, 3], terminated=[False, True, False]) | {"d": torch.tensor([0.5, 1, 1]).double()}
    options = {"keys": Keys(discount="d"), **ON_TARGET}
    saved = filled(ReplayBuffer(3, **options), steps)
    buffer = filled(ReplayBuffer(3, **options), {name: steps[name][2:] for name in reversed(steps)})
    buffer.load_state_dict(saved.state_dict())
    actual, expected = (everything(each, n_step=2, gamma=0.5) for each in (buffer, saved))
    assert_same(actual, expected)
    assert actual.discounts.tolist() == [0, 0, 0.5]


def test_a_state_from_before_the_first_write_starts_a_used_buffer_afresh():
    buffer = filled(ReplayBuffer(3, device="cpu", seed=99), numbered(5))
    buffer.sample(1)
    buffer.load_state_dict(ReplayBuffer(3, **ON_TARGET).state_dict())
    assert_same_state(filled(buffer, numbered(3)), counting(3))


def test_ctrl_c_while_rows_are_copied_in_leaves_an_empty_usable_buffer(monkeypatch):
    def interrupted(chunks):
        yield from (next(chunks), next(chunks))
        raise KeyboardInterrupt

    fill, buffer = saving.fill, replay_example()
    monkeypatch.setattr(saving, "fill", lambda *arguments: fill(*arguments[:-1], interrupted(arguments[-1])))
    with pytest.raises(KeyboardInterrupt):
        buffer.load_state_dict(buffer.state_dict())
    with pytest.raises(EmptyBufferError):
        buffer.sample(1)
    steps = stacked_steps(7, 8)
    assert_same(buffer.get(buffer.extend(steps, return_ids=True)[0])["obs"], steps["obs"][0])


def test_a_copy_that_the_host_cannot_hold_is_refused_and_save_still_works(path, monkeypatch):
    buffer = counting(1000)
    monkeypatch.setattr("gpureplay._memory.UNCHECKED_BYTES", 0)
    monkeypatch.setattr("gpureplay._memory._free_on_host", lambda: 5000)
    with pytest.raises(MemoryError, match="save"):
        buffer.state_dict()
    buffer.save(path)
    assert path.stat().st_size > 5000
