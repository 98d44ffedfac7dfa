"""Where the simulator cannot start, its tests are skipped with the reason, unless it is required."""

import os
import subprocess
import sys

import pytest

from tests.concurrency import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("cpu"),
    pytest.mark.skipif(sys.platform != "linux", reason="that is another reason"),
]


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--require-simulator"], pytest.ExitCode.USAGE_ERROR)])
def test_a_machine_without_a_compiler(tmp_path, options, status):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rs", "--target=simulated-triton", *options]
    done = subprocess.run(
        [*command, "tests/gpu/test_large.py"],
        cwd=ROOT,
        env=os.environ | {"PATH": str(tmp_path), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "the simulator cannot start: " in done.stdout + done.stderr and " passed" not in done.stdout
