import importlib
import warnings

import pytest


def pytest_pycollect_makemodule():
    """Not at the top: TorchRL imports Triton, which must see the target's settings first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # TorchRL's, about its own classes, when first imported
        for part in ("collectors", "objectives", "trainers"):
            importlib.import_module(f"torchrl.{part}")


@pytest.fixture
def make(target):
    from gpureplay.torchrl import ReplayBuffer

    return lambda capacity, **options: ReplayBuffer(
        capacity, device=target.device, backend=target.backend, seed=0, **options
    )


@pytest.fixture
def drop_in(target):
    """It takes TorchRL's arguments."""
    from gpureplay.torchrl import ReplayBuffer

    return lambda **arguments: ReplayBuffer(**target.place | {"seed": 0} | arguments)
