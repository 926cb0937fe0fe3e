"""Real models, from the file to verified outputs. `make test-models` exports them and runs this.

Any other folder that holds a model.onnx and an inputs.npz is checked too.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest

import mlcc as package
from mlcc.files import read_arrays, write_arrays
from mlcc.verify.reference import Reference
from tests.support.commands import mlcc, mlcc_json

pytestmark = pytest.mark.models

REQUIRED = ["resnet50_bn", "resnet50_dy", "minilm", "distilbert_ts", "distilgpt2_dy"]
OTHER_EXPORTS = [
    "resnet50_ts", "distilbert_dy", "distilgpt2_ts", "dinov2_ts", "dinov2_dy", "smollm2_ts", "smollm2_dy", "t5_ts",
    "t5_dy", "whisper_ts", "whisper_dy",
]  # fmt: skip
FAMILIES = ["unet", "recurrent", "video", "experts", "dit", "llama_tiny_decode"]
FLOAT = onnx.TensorProto.FLOAT
PRECISIONS = ["fp32", "tf32", "fp16"]


def models_folder(config):
    return Path(config.getoption("--models") or config.rootpath / "build" / "models").resolve()


def pytest_generate_tests(metafunc):
    if "further" in metafunc.fixturenames:
        found = sorted(path.parent.name for path in models_folder(metafunc.config).glob("*/inputs.npz"))
        metafunc.parametrize(
            "further", [name for name in found if name not in [*REQUIRED, *OTHER_EXPORTS, *FAMILIES, "minilm_int8"]]
        )


class Case:
    """A model, and the folder that it is compiled into."""

    def __init__(self, folder, build):
        self.model, self.inputs, self.build = folder / "model.onnx", folder / "inputs.npz", build
        if not self.model.exists():
            pytest.fail(f"{self.model} is missing: `make test-models` exports it")

    def compile(self, precision, *sizes):
        """At the given sizes, or else at those of its inputs."""
        shapes = (
            f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in read_arrays(self.inputs).items()
        )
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
    assert [
        record["nodes_before"] - record["nodes_after"] for record in manifest["passes"] if record["name"] == "conv-bn"
    ] == [53]
    assert {kernel["spill_bytes"] for kernel in manifest["kernels"]} == {0}

    on_wgmma = sum(kernel["flops"] for kernel in manifest["kernels"] if kernel["template"] == "wgmma")
    assert on_wgmma >= 0.9 * manifest["flops"]
    with package.load(model.build, emulate=True) as loaded:
        loaded.run(None, read_arrays(model.inputs))
        assert 2 * loaded.counters()["wgmma_macs"] >= on_wgmma  # More, where tiles overhang their matrix.

    linked = subprocess.run(["readelf", "-d", model.build / "libmodel.so"], capture_output=True, text=True, check=True)
    assert "libc.so" in linked.stdout
    assert not any(name in linked.stdout for name in ("cudart", "cublas", "cudnn"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [*OTHER_EXPORTS, *FAMILIES])
def test_other_exporters_and_families(name, precision, case):
    model = case(name)
    model.compile(precision)
    model.verify()


def test_quantised_minilm_is_within_onnxruntime_s_own_spread(case):
    model = case("minilm_int8")
    model.compile("fp32")
    model.verify()


@pytest.mark.parametrize(
    ("name", "format", "most_bytes"),
    [("resnet50_ts", "int8", 30e6), ("smollm2_dy", "w4", 110e6), ("minilm", "fp8", 25e6)],
)
def test_a_quantised_copy_is_small_and_right(case, tmp_path, name, format, most_bytes):
    model = case(name)
    write_arrays(tmp_path / "data.npz", {key: array[None] for key, array in read_arrays(model.inputs).items()})
    package.quantize(model.model, tmp_path / "small.onnx", format, calibration=tmp_path / "data.npz", method="minmax")
    model.model = tmp_path / "small.onnx"
    assert model.compile("fp16")["memory"]["weights_bytes"] < most_bytes
    model.verify()


def test_quantised_minilm_is_right_between_its_quantisers(case, tmp_path):
    """Each quantiser is fed what onnxruntime gave it, so no rounding can cascade and the plain bound applies."""
    model = case("minilm_int8")
    proto, feeds = onnx.load(model.model), read_arrays(model.inputs)
    quantisers = [node for node in proto.graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = list(dict.fromkeys(node.input[0] for node in quantisers))
    proto.graph.output.extend(onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in names)
    values = Reference(model.model, proto.SerializeToString()).run(feeds)
    for node in quantisers:
        node.input[0] += ".given"
    given = {f"{name}.given": values[name] for name in names}
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, FLOAT, array.shape) for name, array in given.items()
    )
    model.model, model.inputs = tmp_path / "cut.onnx", tmp_path / "cut.npz"
    onnx.save(proto, model.model)
    write_arrays(model.inputs, feeds | given)
    model.compile("fp32")
    model.verify()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_further_model(further, precision, case):
    model = case(further)
    model.compile(precision)
    model.verify()
