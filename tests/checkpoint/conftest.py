from unittest import mock

import pytest

from tests.checkpoint.helpers import ON_TARGET, PLACE


@pytest.fixture(autouse=True)
def on_the_target(target):
    with mock.patch.dict(PLACE, target.place), mock.patch.dict(ON_TARGET, target.place):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.safetensors"
