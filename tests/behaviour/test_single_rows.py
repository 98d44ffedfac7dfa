"""The rows of a buffer of windows, one by one, as adapters read and change them."""

import torch

from gpureplay import Frames, Prioritized
from gpureplay._single_rows import SingleRows


def test_every_live_row_is_reached_and_windows_stay_as_they_were(target):
    buffer = target.sequences(8, 3, boundary="inside", num_envs=2, priority=Prioritized(), frames=Frames(1))
    numbers = torch.arange(10).view(5, 2)  # each row's id
    buffer.extend({"obs": numbers, "value": numbers})
    rows = SingleRows(buffer._store)
    assert rows.ids().tolist() == list(range(2, 10))
    rows.update(target.tensor([9, 0, 4]), {"value": target.tensor([90, -1, 40])})
    batch = rows.get(target.tensor([9, 8, 1, 4]))
    assert (batch["obs"].tolist(), batch["value"].tolist()) == ([9, 8, 0, 4], [90, 8, 0, 40])
    assert batch.mask.tolist() == [True, True, False, True]
    windows = buffer.sample(8)["value"].unique(dim=0).tolist()
    assert windows == [[2, 40, 6], [3, 5, 7], [5, 7, 90], [40, 6, 8]]
