import pytest

from tests.support.cpus import use_cpu


@pytest.fixture
def cpu(request, monkeypatch):
    """See `on_cpus`."""
    use_cpu(request.param, monkeypatch)
