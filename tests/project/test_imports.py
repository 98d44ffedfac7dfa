"""The libraries are optional."""

import importlib
import os
import subprocess
import sys

import pytest

LIBRARIES = {"sb3": "stable_baselines3", "torchrl": "tensordict", "gymnasium": "gymnasium"}


def test_importing_gpureplay_imports_none_of_them():
    code = "import sys, gpureplay; print(*sys.modules)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = set(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split())
    assert "gpureplay" in loaded
    assert not loaded & {*LIBRARIES.values(), "torchrl", "ale_py"}


@pytest.mark.parametrize(("extra", "library"), LIBRARIES.items())
def test_a_missing_extra_says_what_to_install(monkeypatch, extra, library):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gpureplay.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"gpureplay.{extra}")
