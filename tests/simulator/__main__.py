"""Runs Python with two simulated GPUs, as in `python -m tests.simulator examples/td3_graph.py`."""

import os
import sys

from . import build

if reason := build.obstacle():
    sys.exit(f"The simulator cannot start: {reason}.")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], build.environment([90, 80]))
