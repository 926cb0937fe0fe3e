"""`mlcc tune`, and compiling with its records."""

import json
import subprocess
import sys

import pytest

from mlcc.errors import DeviceError
from mlcc.targets.cuda.backend import CudaBackend
from mlcc.targets.measuring import Status
from mlcc.tuning import command
from tests.support.commands import ROOT, mlcc, normal, save_model
from tests.support.tuning import ImaginaryGpu, NoCompiler, records_in


@pytest.fixture
def model(tmp_path):
    text = "layer (float[70, 136] x) => (float[70, 72] y) { product = MatMul(x, w) y = Relu(product) }"
    return save_model(tmp_path / "layer.onnx", text, w=normal(136, 72))


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    def find_gpu():
        raise DeviceError("no NVIDIA driver was found")

    monkeypatch.setattr("mlcc.runtime.gpu.find_gpu", find_gpu)


def test_without_a_gpu_it_says_that_it_predicts(model):
    result = mlcc("tune", model, "--budget", 20)
    assert "cost model" in result.stderr and "(predicted)" in result.stdout
    assert [record.status for record in records_in(model.with_suffix(".tuning.jsonl"))] == [Status.PREDICTED]


@pytest.mark.slow
def test_records_make_the_same_library_twice_and_it_verifies(model, tmp_path, monkeypatch):
    class Gpu(ImaginaryGpu):
        def close(self):
            pass

    monkeypatch.setattr(command, "_choose_runner", lambda *_: Gpu())
    monkeypatch.setattr(CudaBackend, "builder", lambda backend: NoCompiler())
    path = tmp_path / "my records.jsonl"
    assert "(measured)" in mlcc("tune", model, "--records", path).stdout
    (choice,) = [record for record in records_in(path) if record.choice]
    mlcc("compile", model, "-o", tmp_path / "a", "--records", path, "--depfile", tmp_path / "d")
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    arguments = ["-X", "importtime", "-m", "mlcc", "compile", model, "-o", tmp_path / "b", "--records", path]
    again = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "sklearn" not in again.stderr
    assert (tmp_path / "a/liblayer.so").read_bytes() == (tmp_path / "b/liblayer.so").read_bytes()
    (kernel,) = json.loads((tmp_path / "a/manifest.json").read_text())["kernels"]
    assert (kernel["schedule"], kernel["time_source"]) == (choice.schedule.knobs, "measured")
    assert "my\\ records.jsonl" in (tmp_path / "d").read_text()
    mlcc("verify", model, tmp_path / "a", "--emulate")


def test_it_writes_into_no_other_kind_of_file(model, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("some notes\n")
    for path in (model, notes):
        before = path.read_bytes()
        mlcc("tune", model, "--records", path, status=2)
        assert path.read_bytes() == before
    assert "cannot read" in mlcc("compile", model, "--records", tmp_path / "absent", status=2).stderr
