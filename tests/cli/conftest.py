"""One small build, shared by the tests that only read it."""

import shutil

import pytest

from tests.support.commands import mlcc, save_embedder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder") / "2-embed.v1.onnx")


@pytest.fixture(scope="session")
def build(model, request):
    target = "native" if request.config.getoption("--gpu") else "sm_90"
    mlcc("compile", model, "-t", target, "-o", model.parent / "out", "--precision", "fp32", "--dim", "seq=1:6:40")
    return model.parent / "out"


@pytest.fixture
def own_build(build, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(build, tmp_path / "copy")


@pytest.fixture
def no_gpu(monkeypatch):
    """The commands find no GPU, whatever this machine has."""
    from mlcc.errors import DeviceError

    def find_gpu():
        raise DeviceError("no NVIDIA driver was found")

    for module in ("mlcc.verify.running", "mlcc.report.benchmark", "mlcc.runtime.gpu"):
        monkeypatch.setattr(f"{module}.find_gpu", find_gpu)
