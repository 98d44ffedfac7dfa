"""What saving, loading and moving a buffer cost beyond its rows."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import re, sys
import numpy as np, torch
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from gpureplay.sb3 import ReplayBuffer

def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

def growth(call):
    open("/proc/self/clear_refs", "w").write("5")  # the peak starts again from here
    before, result = status("VmRSS"), call()
    return status("VmHWM") - before, result

def filled(rows):
    buffer = ReplayBuffer(rows, spaces.Box(0, 255, (4, 128, 128), np.uint8), spaces.Discrete(2), "cpu")
    obs = np.ones((1, 4, 128, 128), np.uint8)
    for _ in range(rows):
        buffer.add(obs, obs, [0], [0.0], [False], [{}])
    return buffer

def load():
    buffer = load_from_pkl(sys.argv[1])
    buffer.device = "cpu"  # as load_replay_buffer does
    return buffer

save_to_pkl(sys.argv[1], filled(2)), load()  # compiles and imports what it needs
buffer = filled(2000)
size, (saving, _) = buffer._buffer.nbytes, growth(lambda: save_to_pkl(sys.argv[1], buffer))
del buffer
loading, buffer = growth(load)
buffer._buffer._store.device = torch.device("cpu", 0)  # passes for another device
moving, _ = growth(lambda: setattr(buffer, "device", "cpu"))
print(1 + saving / size, loading / size, moving / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_saving_loading_and_moving_make_no_second_copy(tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(tmp_path / "buffer.pkl")]
    peaks = [float(word) for word in subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()]
    assert len(peaks) == 3 and all(0.95 < peak <= 1.3 for peak in peaks), peaks
