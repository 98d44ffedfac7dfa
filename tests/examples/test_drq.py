"""examples/drq_pixels.py learns from pixels, its two augmentations agree, and its benchmark runs."""

from dataclasses import replace

import pytest
import torch

from bench import results
from bench.cli import main
from bench.drq import WithGridSample
from examples import drq_pixels
from examples.drq_pixels import GAMMA, N_STEP, DrQ, Size

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def one_thread(target):
    if target.is_slow:
        pytest.skip("the example takes the default backend")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.needs("speed")
@pytest.mark.slow
def test_the_puck_learns_to_reach_its_target():
    before, after = drq_pixels.train(steps=900)
    assert before > 0.65 and after < 0.45  # a puck that stays put ends 0.78 away, and one in the middle 0.57


@pytest.mark.parametrize(("agent_type", "augment"), [(DrQ, "image"), (DrQ, "torch"), (WithGridSample, "")])
def test_every_augmentation_shifts_and_scales_the_stored_stacks(agent_type, augment):
    torch.manual_seed(0)
    agent = agent_type(replace(Size(), shift=4), augment, DEVICE, capacity=1000)
    agent.explore(40)
    batch = agent.sample()
    stored = agent.buffer.get(batch.ids, n_step=N_STEP, gamma=GAMMA)
    moves = []
    for name in ("obs", "next_obs"):
        padded = torch.nn.functional.pad(stored[name] / 255 - 0.5, (4,) * 4, "replicate")
        windows = [padded[..., y : y + 24, x : x + 24] for y in range(9) for x in range(9)]
        error, move = torch.stack([(window - batch[name]).abs().amax((1, 2, 3)) for window in windows]).min(0)
        assert error.max() < 1e-5
        moves.append(move)
    assert len(torch.cat(moves).unique()) > 50 and (moves[0] == moves[1]).sum() < 8


def test_short_episodes_cost_no_rows():
    agent = DrQ(Size(), "image", DEVICE, capacity=3200)
    agent.explore(450)
    assert len(agent.buffer) == 3200


@pytest.mark.needs("speed")
def test_the_benchmark_times_each_way_at_both_sizes(tmp_path, capsys):
    main(["drq", "--tiny", "--rounds=2", f"--out={tmp_path / 'run.json'}"])
    cases = results.read(tmp_path / "run.json")[0].comparisons("drq")
    ways = {step.case.split(", ")[0]: [*step.results] for step in cases if step.case.endswith("eager, step")}
    assert ways == {"example": ["image", "torch"], "DrQ-v2": ["image", "torch", "grid_sample"]}
    assert "| DrQ-v2 | eager | `Image` |" in capsys.readouterr().out
