import pytest


@pytest.fixture(autouse=True)
def only_on_the_cpu_target(target):
    if target.name != "cpu":
        pytest.skip("no backend differs here; tests/behaviour/test_saving.py covers each")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.safetensors"
