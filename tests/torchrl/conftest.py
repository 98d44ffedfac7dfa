import warnings

import pytest

from gpureplay.torchrl import ReplayBuffer

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # TorchRL's, about its own classes, when first imported
    import torchrl.collectors
    import torchrl.objectives
    import torchrl.trainers  # noqa: F401


@pytest.fixture
def make(target):
    return lambda capacity, **options: ReplayBuffer(
        capacity, device=target.device, backend=target.backend, seed=0, **options
    )
