"""The release of offloaded memory, on a stand-in for the driver."""

import contextlib
import os
from unittest.mock import Mock

import pytest
import torch

from gpureplay import ReplayBuffer, _memory
from gpureplay._buffer.handle import Handle
from gpureplay_kernels.gpu import host_memory


def test_a_block_dropped_during_a_capture_is_freed_before_free_memory_is_checked(monkeypatch):
    pytest.importorskip("triton")
    buffer, library, freed = ReplayBuffer(4, device="meta", backend="triton", offload="x"), Mock(), []
    monkeypatch.setattr(host_memory, "driver", Mock(library=lambda: library, selected=contextlib.nullcontext))
    monkeypatch.setattr(host_memory, "capturing", lambda device: True)
    monkeypatch.setattr(_memory, "require_memory", lambda *_: freed.append(library.cuMemFreeHost.call_count))
    host_memory._release(4096, torch.device("cuda", 0), os.getpid())
    assert not library.cuMemFreeHost.called
    Handle(buffer).adopt_schema('{"dict": [["x", {"dtype": "int64", "shape": []}]]}')
    assert set(freed) == {1}
