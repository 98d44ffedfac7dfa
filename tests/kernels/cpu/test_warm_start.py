"""A process that finds the CPU kernels in Numba's cache runs them all without readying its compiler."""

import ast
import importlib
from pathlib import Path

import pytest

from gpureplay_kernels.cpu import native
from tests.concurrency import python

pytestmark = pytest.mark.slow

EVERY_KERNEL = """
import numpy as np, torch
from numba.core.base import BaseContext
from gpureplay import Frames, Prioritized, SequenceBuffer, SlotPool

readied, refresh = [], BaseContext.refresh
BaseContext.refresh = lambda context: (readied.append(True), refresh(context))
torch.set_num_threads(2)
buffer = SequenceBuffer(64, 2, boundary="pad", priority=Prioritized(), frames=Frames(1), device="cpu")
buffer.extend({"obs": np.ones((8, 2**16)), "x": np.arange(8)}, priorities=np.arange(8.0))
buffer.end_episodes()
buffer.update(buffer.ids(), {"x": np.full((8, 2), 5)})
buffer.update_priorities(buffer.sample(16).ids, 2.0)
pool = SlotPool(1, 1, {"x": 0}, device="cpu")
pool.write(pool.acquire(1), {"x": [7]})
print(buffer.get([0])["x"].tolist(), pool.gather([[0]])["x"].tolist(), any(readied))

import numba

numba.njit(lambda: 0)()  # whereas compiling anything is seen
print(any(readied))
"""


def test_cached_kernels_need_no_compiler():
    python("-c", EVERY_KERNEL)
    assert python("-c", EVERY_KERNEL).splitlines() == ["[[5, 5]] [[7]] False", "True"]


def test_the_caches_digest_covers_every_module_that_gives_kernels_a_constant():
    here, origins = Path(native.__file__).parent, set()
    for path in here.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                module = importlib.import_module(f"gpureplay_kernels.{node.module}")
                if any(isinstance(getattr(module, each.name), int | float | tuple) for each in node.names):
                    origins.add(Path(module.__file__))
    assert origins and origins <= set(native._SOURCES)
