import pytest

from .host import on_host


@pytest.fixture(scope="package", autouse=True)
def once_only(target):
    if target.name != "cpu":
        pytest.skip("does not depend on the target")


@pytest.fixture
def host():
    with on_host():
        yield
