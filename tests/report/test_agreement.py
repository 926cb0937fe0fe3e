"""`inspect` of a file says what its build will say."""

import pytest

from mlcc.errors import ToolchainError
from mlcc.targets.cuda.backend import CudaBackend
from mlcc.targets.cuda.kernel import CudaKernel
from tests.support.commands import mlcc, mlcc_json, normal, save_model

ONLY_FROM_LINKING = {"registers", "spill_bytes", "remarks"}


@pytest.fixture
def model(tmp_path):
    """Two equal layers with one matrix, whose 36 columns its packing pads."""
    text = """twice (float[24, 36] x) => (float[24, 36] y) {
        hidden = MatMul(x, w)
        squashed = Tanh(hidden)
        y = MatMul(squashed, w)
    }"""
    return save_model(tmp_path / "twice.onnx", text, w=normal(36, 36))


def both_descriptions(model):
    mlcc("compile", model, "-o", model.parent / "out")
    return mlcc_json("inspect", model), mlcc_json("inspect", model.parent / "out")


def kernels_of(description):
    return [{key: kernel[key] for key in kernel.keys() - ONLY_FROM_LINKING} for kernel in description["kernels"]]


def test_a_file_and_its_build_agree(model):
    of_file, of_build = both_descriptions(model)
    assert kernels_of(of_file) == kernels_of(of_build)
    assert of_file["memory"] == of_build["memory"]
    assert 36 * 36 * 4 < of_file["memory"]["weights_bytes"] < 2 * 36 * 36 * 4 * 2


def test_they_agree_when_a_schedule_spills(model, monkeypatch):
    first_choices = {kernel["symbol"] for kernel in mlcc_json("inspect", model)["kernels"]}
    monkeypatch.setattr(CudaKernel, "may_spill", True)
    monkeypatch.setattr(CudaBackend, "find_slow", lambda _, kernels, progress=None: first_choices & set(kernels))

    of_file, of_build = both_descriptions(model)
    assert kernels_of(of_file) == kernels_of(of_build)
    assert first_choices.isdisjoint(kernel["symbol"] for kernel in of_file["kernels"])


def test_a_file_is_inspected_without_nvcc(model, monkeypatch):
    def find_toolchain():
        raise ToolchainError("nvcc was not found")

    monkeypatch.setattr("mlcc.targets.cuda.backend.find_toolchain", find_toolchain)
    monkeypatch.setattr(CudaBackend, "find_slow", None)
    result = mlcc("inspect", model)
    assert "matmul" in result.stdout and "nvcc was not found" in result.stderr
