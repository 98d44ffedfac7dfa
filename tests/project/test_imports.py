"""The libraries are optional, and their private names are used only behind fallbacks."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

ROOT = Path(__file__).parents[2]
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


PRIVATE_PATH = re.compile(
    r"(torch|triton|tl|numba|llvmlite|cupy|tensordict|torchrl)(\.\w+)*\._[^_]"
    r"|numba\.core|triton\.(knobs|runtime|compiler|backends|language\.(extra|target_info))"
)
PRIVATE_MEMBERS = {name for kind in (torch.Tensor, TensorDict) for name in dir(kind) if re.match("_[^_]", name)}


class WithoutGuarded(ast.NodeTransformer):
    def visit_Try(self, node):
        if any("AttributeError" in ast.unparse(handler.type) for handler in node.handlers if handler.type):
            node.body = []
        return self.generic_visit(node)


def private_uses(source, ours=()):
    for node in ast.walk(WithoutGuarded().visit(ast.parse(source))):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_PATH.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            if PRIVATE_PATH.match(path) or (node.attr in PRIVATE_MEMBERS and node.attr not in ours):
                yield path


def test_private_names_are_in_compat_or_beside_their_fallback():
    paths = [path for folder in ("gpureplay", "kernels") for path in (ROOT / folder).rglob("*.py")]
    sources = [path.read_text() for path in paths if path.parent.name != "compat"]
    ours = set(re.findall(r"(?:def |self\.)(_\w+)", "".join(sources)))
    assert len(sources) > 50
    assert {use for source in sources for use in private_uses(source, ours)} == set()


@pytest.mark.parametrize(
    "planted", ["import torch._C", "from numba.core import cgutils", "torch._C.f()", "x._version", "x._new_unsafe()"]
)
def test_a_planted_private_name_is_seen(planted):
    assert [*private_uses(planted)]
