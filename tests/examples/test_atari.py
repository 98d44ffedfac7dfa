"""A short run of examples/atari_dqn.py, stopped and resumed."""

import runpy
from pathlib import Path

import pytest
import torch

from gpureplay import ReplayBuffer

EXAMPLE = Path(__file__).parents[2] / "examples" / "atari_dqn.py"


def test_it_learns_from_the_buffer_and_resumes(target, tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    options = "--envs 2 --capacity 200 --batch-size 4 --learning-starts 20 --exploration 30 --target-every 16"
    arguments = [*options.split(), "--checkpoint-every", "30", "--checkpoint", str(tmp_path), "--device", target.device]
    main([*arguments, "--steps", "40"])
    main([*arguments, "--steps", "56", "--shift", "4"])

    assert "resumed at step 40 with 40 transitions" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"learner.pt", "buffer-56.safetensors"}
    learner = torch.load(tmp_path / "learner.pt")
    assert learner["optimizer"]["state"][0]["step"] == (56 - 20) // 4
    assert all(weights.isfinite().all() for weights in learner["online"].values())
    buffer = ReplayBuffer.load(tmp_path / "buffer-56.safetensors", device="cpu")
    assert len(buffer) == 56
    assert len(buffer.priorities(buffer.ids()).unique()) > 5
    assert buffer.get(range(34, 42, 2), n_step=3, gamma=0.99).steps.tolist() == [3, 2, 1, 3]  # cut at the resume

    with pytest.raises(SystemExit, match="a run of pong, not breakout"):
        main([*arguments, "--game", "breakout"])
