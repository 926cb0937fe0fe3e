"""The `onnx.backend` interface."""

import numpy as np
import pytest
from onnx import helper

from mlcc import backend
from mlcc.errors import InputError, ModelError
from tests.support.commands import normal, parse_model

pytestmark = pytest.mark.numerical

RESHAPE = """g (float[n] x, int64[2] shape, float[1] gain) => (float[a, b] y) <float[1] gain = {2}> {
    scaled = Mul(x, gain)
    y = Reshape(scaled, shape)
}"""


@pytest.fixture
def compiled(monkeypatch):
    """The names of the inputs of each graph that is compiled."""
    seen, lower = [], backend.lower
    monkeypatch.setattr(backend, "lower", lambda graph, *rest: seen.append(list(graph.inputs)) or lower(graph, *rest))
    return seen


def test_it_compiles_once_for_each_shape_and_reads_a_bounded_shape_at_run_time(compiled):
    prepared = backend.prepare(parse_model(RESHAPE))
    for seed, shape in enumerate([(2, 3), (2, 3), (3, 2), (2, 3), (2, 4)]):
        x = normal(shape[0] * shape[1], seed=seed)
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], 2 * x.reshape(shape))
    assert compiled == [["x", "shape", "gain"]] * 2
    (y,) = prepared.run({"gain": np.float32([3]), "x": x, "shape": np.array(shape)})
    np.testing.assert_array_equal(y, 3 * x.reshape(shape))


def test_a_shape_that_nothing_bounds_is_compiled_in(compiled):
    prepared = backend.prepare(parse_model("g (float[1] x, int64[1] shape) => (float[a] y) { y = Expand(x, shape) }"))
    for length in (2, 2, 3, 2):
        np.testing.assert_array_equal(prepared.run([np.float32([5]), np.array([length])])["y"], [5] * length)
    assert compiled == [["x"]] * 2


def test_an_optional_input_that_a_shape_needs_can_still_be_fed():
    prepared = backend.prepare(
        parse_model(
            "g (float[6] x, int64[2] shape) => (float[a, b] y) <int64[2] shape = {2, 3}> { y = Reshape(x, shape) }"
        )
    )
    assert prepared.run(normal(6))[0].shape == (2, 3)
    assert prepared.run([normal(6), np.array([3, 2])])[0].shape == (3, 2)


def test_products_are_strict_float32_and_need_no_nvcc(monkeypatch):
    monkeypatch.setattr("mlcc.targets.cuda.toolchain.nvcc.find_toolchain", None)
    left, right = normal(40, 64), normal(64, 48)
    (product,) = backend.run_node(helper.make_node("MatMul", ["a", "b"], ["c"]), [left, right], "CPU")
    np.testing.assert_allclose(product, left.astype(np.float64) @ right, atol=2e-5)


def test_a_node_runs_at_the_opset_asked_for():
    x = normal(2, 3, 4)
    (y,) = backend.run_node(helper.make_node("Softmax", ["x"], ["y"]), [x], opset_version=11)
    np.testing.assert_allclose(y.sum((1, 2)), 1, rtol=1e-5)


def test_a_size_that_depends_on_data_and_has_no_bound_is_refused_and_never_precomputed(compiled):
    body = "top = ReduceMax<keepdims = 0>(table) count = Cast<to = 7>(top) y = Tile(x, count)"
    model = parse_model(f"g (float[3] x, float[2, 2] table) => (float[n] y) {{ {body} }}")
    with pytest.raises(ModelError, match="'y'"):
        backend.run_model(model, [normal(3), np.ones((2, 2), np.float32)])
    assert compiled == []


@pytest.mark.parametrize(("inputs", "words"), [
    ([normal(6)], "not the model's"),
    ([normal(6)] * 4, "4 inputs"),
    ({"x": normal(6), "shape": np.array([2, 3]), "other": normal(1)}, "other"),
    ([normal(6), np.float32([2, 3])], "wrong type"),
    ([normal(6), [2, 3]], "not a dense tensor"),
    ([normal(2, 3), np.array([2, 3])], "does not fit"),
])  # fmt: skip
def test_wrong_inputs_are_explained(inputs, words):
    with pytest.raises(InputError, match=words):
        backend.run_model(parse_model(RESHAPE), inputs)


def test_devices_and_compatibility(monkeypatch):
    monkeypatch.setattr(backend, "has_gpu", lambda: False)
    assert [backend.supports_device(device) for device in ("CPU", "CUDA", "TPU")] == [True, False, False]
    assert backend.is_compatible(parse_model(RESHAPE))
    assert not backend.is_compatible(parse_model("g (float[1] x) => (float[1] y) { y = vendor.Secret(x) }"))
    with pytest.raises(InputError, match="CUDA"):
        backend.prepare(parse_model(RESHAPE), "CUDA")
