"""The format-1 files in tests/fixtures must open in every release. Never write them again."""

from pathlib import Path

import torch

from gpureplay import ReplayBuffer, SequenceBuffer
from tests.behaviour.helpers import assert_same, everything
from tests.checkpoint.helpers import PLACE, replay_example, sequence_example, stacked_steps, window_steps

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_the_replay_fixture_holds_its_rows():
    buffer = ReplayBuffer.load(FIXTURES / "replay-format-1.safetensors", **PLACE)
    assert (buffer.capacity, buffer.num_envs) == (8, 2)
    assert buffer.ids().tolist() == [5, 6, 7, 8, 9, 10, 11, 12]
    t = torch.tensor([102, 3, 103, 4, 104, 5, 105, 6])
    expected = {
        "obs": torch.stack([t, t + 1], 1).byte(),
        "next_obs": torch.stack([t + 1, t + 2], 1).byte(),
        "reward": t.float(),
        "terminated": t == 4,
        "extra": {"value": (t % 2).float(), 7: (t.short(), t.double() / 4)},
        "discount": torch.where(t == 5, 0.5, 1.0).double(),
    }
    assert_same(everything(buffer), expected)
    assert buffer.priorities(buffer.ids()).tolist() == (t + 1).tolist()
    windows = buffer.get([6, 10], n_step=3, gamma=0.5)
    assert windows["reward"].tolist() == [3 + 4 / 2, 5 + 6 / 4]
    assert windows.discounts.tolist() == [0, 1 / 8]
    assert buffer.priorities(buffer.extend(stacked_steps(7, 8), return_ids=True)[0]).tolist() == [106, 106]


def test_the_sequence_fixture_holds_its_windows():
    buffer = SequenceBuffer.load(FIXTURES / "sequence-format-1.safetensors", **PLACE)
    assert (len(buffer), buffer.ids().tolist()) == (7, [2, 4, 6])
    batch = everything(buffer)
    assert batch["obs"].tolist() == [[[1, 2], [2, 3], [3, 4]], [[3, 4], [4, 5], [0, 0]], [[6, 6], [6, 7], [7, 8]]]
    assert batch.lengths.tolist() == [3, 2, 3]
    assert batch.first.nonzero().tolist() == [[2, 0]]


def test_the_fixtures_continue_as_the_runs_that_wrote_them():
    replay = ReplayBuffer.load(FIXTURES / "replay-format-1.safetensors", **PLACE)
    sequence = SequenceBuffer.load(FIXTURES / "sequence-format-1.safetensors", **PLACE)
    for loaded, rerun, steps, start, options in [
        (replay, replay_example(), stacked_steps, 7, {"n_step": 3, "gamma": 0.9}),
        (sequence, sequence_example(), window_steps, 9, {}),
    ]:
        for t in range(start, start + 10):
            loaded.extend(steps(t, t + 1))
            rerun.extend(steps(t, t + 1))
            actual, expected = loaded.sample(8, **options), rerun.sample(8, **options)
            assert_same(
                {**actual, "notes": (actual.ids, actual.weights)},
                {**expected, "notes": (expected.ids, expected.weights)},
            )
