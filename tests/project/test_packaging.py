"""The package works when installed, away from the checkout, and imports only what it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator import build

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGED = ("pyproject.toml", "README.md", "gpureplay", "kernels")

USE = """
import sys, gpureplay, gpureplay_kernels
assert not {"triton", "cupy", "numba", "gymnasium", "stable_baselines3", "torchrl", "torch._dynamo"} & set(sys.modules)
assert gpureplay.__file__.startswith(sys.argv[1]) and gpureplay_kernels.__file__.startswith(sys.argv[1])
buffer = gpureplay.ReplayBuffer(4, device="cpu", backend="triton")
buffer.add({"obs": 7})
assert buffer.sample(2)["obs"].tolist() == [7, 7]
gpureplay.ReplayBuffer(4, device="cpu")  # loads the CPU backend; running it would only compile it again
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")


def sources(folder, *packages):
    files = (path for package in packages for path in (folder / package).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if "__pycache__" not in path.parts}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    if route == "wheel":
        pip("wheel", project, "--wheel-dir", tmp_path)
        [requirement] = tmp_path.glob("gpureplay-*.whl")
    else:
        shutil.copy(ROOT / ".gitignore", project)
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init",), ("add", "."), (*author, "commit", "-m", "Snapshot")):
            run("git", *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    pip("install", requirement, "--target", site)

    expected = sources(ROOT, "gpureplay") | sources(ROOT / "kernels", "gpureplay_kernels")
    assert sources(site, "gpureplay", "gpureplay_kernels") == expected >= {"gpureplay/py.typed"}
    environment = os.environ | {"PYTHONPATH": str(site), "TRITON_INTERPRET": "1"}
    run(sys.executable, "-c", USE, site, cwd=tmp_path, env=environment)
    if route == "wheel" and build.obstacle() is None:
        simulated = build.environment([90])
        simulated["PYTHONPATH"] = os.pathsep.join([str(site), simulated["PYTHONPATH"]])
        printed = run(sys.executable, "-m", "gpureplay", cwd=tmp_path, env=simulated)
        assert printed.count("self-check passed") == 3
    else:
        printed = run(sys.executable, "-m", "gpureplay", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
        assert "self-check passed" in printed
