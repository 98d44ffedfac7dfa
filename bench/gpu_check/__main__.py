"""`python -m bench.gpu_check` is `python -m bench gpu-check`."""

import sys

from bench.cli import main

sys.exit(main(["gpu-check", *sys.argv[1:]]))
