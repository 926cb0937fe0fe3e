"""Real models, from the file to verified outputs. `make test-models` exports the required ones and runs this.

Any other folder that holds a model.onnx and an inputs.npz is checked too.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import mlcc as package
from mlcc.files import read_arrays, write_arrays
from tests.support.commands import mlcc, mlcc_json

pytestmark = pytest.mark.models

REQUIRED = ["resnet50_bn", "resnet50_dy", "minilm", "distilbert_ts", "distilgpt2_dy"]
PRECISIONS = ["fp32", "tf32", "fp16"]


def models_folder(config):
    return Path(config.getoption("--models") or config.rootpath / "build" / "models").resolve()


def pytest_generate_tests(metafunc):
    if "further" in metafunc.fixturenames:
        found = sorted(path.parent.name for path in models_folder(metafunc.config).glob("*/inputs.npz"))
        metafunc.parametrize("further", [name for name in found if name not in REQUIRED])


class Case:
    """A model, and the folder that it is compiled into."""

    def __init__(self, folder, build):
        self.model, self.inputs, self.build = folder / "model.onnx", folder / "inputs.npz", build
        if not self.model.exists():
            pytest.fail(f"{self.model} is missing: python tests/models/export.py {folder.parent} {folder.name}")

    def compile(self, precision, *sizes):
        """At the given sizes, or else at those of its inputs."""
        shapes = (f"--shape={name}={'x'.join(map(str, one.shape))}" for name, one in read_arrays(self.inputs).items())
        result = mlcc(
            "compile", self.model, "-t", "sm_90", "-o", self.build, "--precision", precision, *sizes or shapes
        )
        assert "may be slow" not in result.stderr
        return mlcc_json("inspect", self.build)

    def verify(self, inputs=None):
        print(mlcc("verify", self.model, self.build, "--inputs", inputs or self.inputs).stdout)


@pytest.fixture
def case(request, tmp_path):
    """Makes a `Case`. Builds are large, so each is deleted after its test."""
    with TemporaryDirectory(dir=tmp_path) as scratch:
        yield lambda name: Case(models_folder(request.config) / name, Path(scratch) / "build")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", REQUIRED)
def test_required_model(name, precision, case):
    model = case(name)
    model.compile(precision)
    model.verify()


def test_one_minilm_library_serves_every_size(case, tmp_path):
    model = case("minilm")
    model.compile("fp16", "--dim", "batch_size=1:2:8", "--dim", "sequence_length=1:32:128")
    for shape in [(1, 1), (3, 17), (8, 128)]:
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        mask = np.ones_like(ids)
        mask[-1, shape[1] // 2 + 1 :] = 0
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        write_arrays(tmp_path / "inputs.npz", feeds)
        model.verify(tmp_path / "inputs.npz")


def test_resnet_folds_its_batch_norms_and_runs_on_wgmma(case):
    model = case("resnet50_bn")
    manifest = model.compile("fp16")
    assert [one["nodes_before"] - one["nodes_after"] for one in manifest["passes"] if one["name"] == "conv-bn"] == [53]
    assert {kernel["spill_bytes"] for kernel in manifest["kernels"]} == {0}

    on_wgmma = sum(kernel["flops"] for kernel in manifest["kernels"] if kernel["template"] == "wgmma")
    assert on_wgmma >= 0.9 * manifest["flops"]
    with package.load(model.build, emulate=True) as loaded:
        loaded.run(None, read_arrays(model.inputs))
        assert 2 * loaded.counters()["wgmma_macs"] >= on_wgmma  # More, where tiles overhang their matrix.

    linked = subprocess.run(["readelf", "-d", model.build / "libmodel.so"], capture_output=True, text=True, check=True)
    assert "libc.so" in linked.stdout
    assert not any(name in linked.stdout for name in ("cudart", "cublas", "cudnn"))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_further_model(further, precision, case):
    model = case(further)
    model.compile(precision)
    model.verify()
