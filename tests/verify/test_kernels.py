"""`mlcc verify --per-kernel`."""

import re
import shlex

import numpy as np
import pytest

from mlcc.building import analyse, write_build
from mlcc.flags import parse_options
from mlcc.runtime import has_gpu
from mlcc.targets.backend import find_backend
from mlcc.verify import kernels
from tests.support.commands import mlcc, normal, save_model

pytestmark = pytest.mark.numerical

LAYERS = """g (float[16, 32] x) => (float[16, 32] y) {
    calm = MatMul(x, first)
    squashed = Tanh(calm)
    loud = MatMul(squashed, second)
    positive = Relu(loud)
    y = MatMul(positive, third)
}"""


def layers(path, gain):
    """The second layer's values are about `gain` times the others'."""
    weights = {"first": 0.2, "second": 0.2 * gain, "third": 0.2}
    return save_model(path, LAYERS, **{name: normal(32, 32, scale=scale) for name, scale in weights.items()})


def build(model, precision="fp16", **flags):
    """As `mlcc compile` does, but with nvcc only where there is a GPU to run on."""
    backend = find_backend("native" if has_gpu() else "sm_90")
    analysis = analyse(model, "layers", parse_options(precision, flags), backend)
    write_build(analysis, model.parent / "out", link=has_gpu())
    return model.parent / "out"


@pytest.mark.slow
def test_an_overflow_is_located_and_its_hint_cures_it(tmp_path):
    model = layers(tmp_path / "m.onnx", gain=6e4)
    result = mlcc("verify", model, build(model), "--per-kernel", status=1)
    assert re.search(r"first kernel that overflows is #\d+, matmul\w*\.\n  nodes:  loud, positive\n", result.stdout)
    assert "float16 ends at 65504" in result.stdout
    patterns = shlex.split(result.stdout.rpartition("try:")[2])[1::2]
    assert "passed" in mlcc("verify", model, build(model, keep_fp32=patterns)).stdout


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_rounding_that_a_later_layer_amplifies_is_cured_by_its_hint(precision, tmp_path):
    text = """g (float[16, 32] x) => (float[16, 32] y) {
        front_calm = MatMul(x, first)
        front_squashed = Tanh(front_calm)
        front_shifted = Add(front_squashed, offset)
        front_cancelled = MatMul(front_shifted, second)
        front_positive = Relu(front_cancelled)
        y = MatMul(front_positive, third)
    }"""
    first, second, third = (normal(32, 32, scale=0.2, seed=seed) for seed in range(3))
    weights = {"first": first, "offset": np.float32([200]), "second": second - second.mean(0), "third": third}
    model = save_model(tmp_path / "m.onnx", text, **weights)

    result = mlcc("verify", model, build(model, precision), "--per-kernel", status=1)
    patterns = shlex.split(result.stdout.rpartition("try:")[2])[1::2]
    assert patterns == ["front_*"]
    assert "passed" in mlcc("verify", model, build(model, precision, keep_fp32=patterns)).stdout


def test_a_wrong_kernel_is_located(tmp_path, monkeypatch):
    model = layers(tmp_path / "m.onnx", gain=1)
    folder = build(model)
    assert "Every kernel agrees" in mlcc("verify", model, folder, "--per-kernel").stdout

    def write_with_a_fault(analysis, folder, link):
        write_build(analysis, folder, link=False)
        (source,) = folder.glob("src/kernels/*tanh*.cu")
        source.write_text(re.sub(r"\btanh\(", "erf(", source.read_text()))

    monkeypatch.setattr(kernels, "write_build", write_with_a_fault)
    result = mlcc("verify", model, folder, "--per-kernel", "--emulate")
    assert re.search(r"first kernel that diverges is #\d+, \w+\.\n  nodes:  calm, squashed\n", result.stdout)
