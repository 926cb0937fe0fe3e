import pytest

from tests.support.passes import Case


@pytest.fixture
def b():
    return Case()
