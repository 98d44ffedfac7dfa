"""A buffer gives the same rows through torch's public calls alone."""

from types import SimpleNamespace

import torch

from gpureplay_kernels.compat import torch as compat


def test_without_torchs_private_names(target, monkeypatch):
    def rows():
        buffer = target.replay(8)
        buffer.extend({"x": torch.arange(24.0).view(8, 3)})
        return buffer.sample(4, out=buffer.sample(4))["x"].tolist()

    expected = rows()
    monkeypatch.setattr(compat, "torch", SimpleNamespace(cuda=torch.cuda, empty_strided=torch.empty_strided))
    assert rows() == expected
