"""What torch says of a GPU that is not there."""

from types import SimpleNamespace
from unittest import mock

import torch


def one_gpu(capability=(9, 0), built_for="sm_50 sm_70 sm_80 sm_90"):
    card = SimpleNamespace(name="A card", major=capability[0], minor=capability[1], total_memory=16e9)
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_capability=lambda device: capability,
        get_arch_list=built_for.split,
        get_device_properties=lambda device: card,
    )
