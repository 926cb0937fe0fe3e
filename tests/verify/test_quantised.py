"""The bound for models that quantise their activations."""

import numpy as np
import onnx
import pytest

from mlcc.verify import outputs
from mlcc.verify.quantised import quantisation_spread
from mlcc.verify.reference import Reference
from mlcc.verify.running import RunResult
from mlcc.verify.trials import Trial
from tests.support.commands import normal, parse_model

# Every element is halfway between two steps, so that rounding error decides it.
TIES = """g (float[64] x) => (float[64] y) <float scale = {1}> {
    shifted = Add(x, offsets)  steps = QuantizeLinear(shifted, scale)  y = DequantizeLinear(steps, scale)
}"""
FEEDS = {"x": np.full(64, 10, np.float32)}


def save(folder, text=TIES, offset=0.5):
    model = parse_model(text, offsets=np.full(64, offset, np.float32))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=64)
    return folder / "m.onnx"


def spread_of(path):
    return quantisation_spread(path, FEEDS, Reference(path).run(FEEDS), 1e-5)


def test_the_spread_is_what_rounding_can_change(tmp_path):
    assert 0.06 < spread_of(save(tmp_path))["y"] < 0.1  # About half of the elements go from 10 to 11.
    assert spread_of(save(tmp_path, offset=0.25)) == {"y": 0}
    assert spread_of(save(tmp_path, TIES.replace("QuantizeLinear(shifted", "QuantizeLinear(x"))) == {}


@pytest.mark.parametrize(("offset", "answer", "passes"), [(0.5, 11, True), (0.5, 13, False), (0.25, 11, False)])
def test_only_a_difference_that_rounding_explains_is_allowed(offset, answer, passes, tmp_path):
    port = {"optional": False, "half_types": []}
    manifest = {"precision": "fp32", "inputs": [{"name": "x", **port}], "outputs": [{"name": "y", **port}]}
    path, run = save(tmp_path, offset=offset), RunResult({"y": np.full(64, answer, np.float32)}, {})
    assert (
        outputs.judge(path, manifest, Trial(FEEDS, Reference(path).run(FEEDS)), run).comparisons["y"].passed == passes
    )


def test_a_model_with_no_quantiser_has_no_allowance(tmp_path):
    model = parse_model("g (float[64] x) => (float[64] y) { y = Add(x, offsets) }", offsets=normal(64))
    onnx.save(model, tmp_path / "m.onnx")
    assert spread_of(tmp_path / "m.onnx") == {}


def test_a_file_that_only_permits_quantising_allows_the_exact_answer_too(tmp_path):
    text = """g (float[1, 64] x) => (float[1, 4] y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 4, block_size = 32, accuracy_level = 4>(x, codes, scales)
    }"""
    model = parse_model(text, codes=np.arange(128, dtype=np.uint8).reshape(4, 2, 16), scales=normal(8))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path := tmp_path / "m.onnx")
    feeds = {"x": normal(1, 64)}
    assert 1e-4 < quantisation_spread(path, feeds, Reference(path).run(feeds), 1e-5)["y"] < 0.03
