"""Runs Python with two simulated GPUs, as in `python -m tests.simulator examples/td3_graph.py`.

With `--untracked` first, the simulator keeps no record of each tensor. It takes a third of an allocation's time,
so timings are truer without it. But an access to a freed tensor, or past a tensor's end, then goes unnoticed.
"""

import os
import sys

from . import build

if reason := build.obstacle():
    sys.exit(f"The simulator cannot start: {reason}.")
arguments, environment = sys.argv[1:], build.environment([90, 80])
if arguments[:1] == ["--untracked"]:
    arguments, environment = arguments[1:], environment | {"SIMULATOR_UNTRACKED": "1"}
os.execve(sys.executable, [sys.executable, *arguments], environment)
