"""Scales are folded and moved only where that keeps tensors in the range of float16."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops
from mlcc.options import Options, Precision
from mlcc.passes import substitution
from mlcc.passes.pipeline import apply_precision, canonicalise
from mlcc.passes.search.rounds import tidy
from tests.importer.models import imported, normal, parse
from tests.support.execution import relative_error
from tests.support.passes import counts
from tests.support.plans import optimise

FP16 = Options(precision=Precision.FP16)
LAYERS = {
    "Conv": ((2, 16, 4, 4), (16, 16, 3, 3)),
    "ConvTranspose<strides = [2, 2]>": ((2, 16, 4, 4), (16, 16, 3, 3)),
    "MatMul": ((4, 16), (16, 16)),
}


def normalised_layer(layer, gain, variance, size, dtype=np.float32):
    """A graph and its feeds. `size` is that of the input's elements."""
    x_shape, weight_shape = LAYERS[layer]
    element = "float16" if dtype is np.float16 else "float"
    model = parse(
        f"""main ({element}{list(x_shape)} x) => ({element} y) {{
            product = {layer}(x, weights)
            y = BatchNormalization<epsilon = 0.0>(product, gain, zeros, zeros, variance)
        }}""",
        weights=(0.05 * normal(*weight_shape)).astype(dtype),
        gain=np.full(16, gain, np.float32),
        zeros=np.zeros(16, np.float32),
        variance=np.full(16, variance, np.float32),
    )
    return imported(model), {"x": (size * normal(*x_shape)).astype(dtype)}


def assert_accurate(result, original, feeds):
    actual = interpret(result, feeds)
    for name, expected in interpret(original, feeds).items():
        assert np.isfinite(expected).all()
        assert relative_error(actual[name], expected) < 5e-3


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("gain", "variance", "size"), [(2e-3, 9e6, 5000), (10, 1e-12, 1e-3)])
def test_a_batch_norm_does_not_take_weights_out_of_range(layer, dtype, gain, variance, size):
    graph, feeds = normalised_layer(layer, gain, variance, size, dtype)
    assert_accurate(optimise(graph, FP16)[0], graph, feeds)


@pytest.mark.parametrize(
    ("gain", "variance", "folds"),
    [
        ([0, 1e-9, 1e-5, *[1] * 13], 1, True),
        ([1e-5] * 6 + [1] * 10, 1, False),
        (1, [1e10] + [1] * 15, False),
    ],
)
def test_only_a_few_dead_channels_may_underflow(gain, variance, folds):
    graph, _ = normalised_layer("Conv", gain, variance, 1)
    assert ("Elementwise" not in counts(canonicalise(graph))) == folds


def test_a_mild_scale_does_not_take_small_weights_out_of_range(b):
    product = b.matmul(b.fed(value=1e4 * b.normal(4, 16)), b.weight(16, 8, scale=3e-5))
    graph = b.graph(b.map(lambda value: value / 60, product))
    assert_accurate(optimise(graph, FP16)[0], graph, b.feeds)


@pytest.mark.parametrize("scaled", ["q", "k", "qk"])
@pytest.mark.parametrize("primitive", ["multiply", "divide"])
@pytest.mark.parametrize("size", [1e5, 1e-7])
def test_a_scale_that_keeps_queries_or_keys_in_range_stays(b, scaled, primitive, size):
    def operand(name):
        if name not in scaled:
            return b.fed(2, 8, 16)
        factor = b.constant(1 / size if primitive == "multiply" else size, DType.FLOAT32)
        return b.call(primitive, b.fed(value=size * b.normal(2, 8, 16)), factor)

    scores = b.matmul(operand("q"), b.move_axis(operand("k"), -1, -2))
    graph = b.graph(b.matmul(b.softmax(scores), b.fed(2, 8, 16)))

    result = optimise(graph, FP16)[0]

    assert any(isinstance(node.op, ops.Attention) for node in result.nodes)
    assert_accurate(result, graph, b.feeds)


def assert_every_substitution_is_accurate(graph, feeds):
    for move in substitution.moves(canonicalise(graph)):
        assert_accurate(apply_precision(tidy(move.apply()), FP16), graph, feeds)


def test_no_rule_moves_a_scale_that_keeps_a_product_in_range(b):
    large = b.matmul(b.fed(value=1e3 * b.normal(4, 8)), b.fed(value=1e3 * b.normal(8, 8)))
    graph = b.graph(b.matmul(b.map(lambda value: value * 1e-6, large), b.fed(value=1e3 * b.normal(8, 8))))
    assert_every_substitution_is_accurate(graph, b.feeds)


@pytest.mark.parametrize(("size", "scale"), [(1e4, 2e-4), (1e-3, 500)])
def test_no_rule_multiplies_weights_out_of_range(b, size, scale):
    first = b.matmul(b.fed(value=size * b.normal(4, 8)), b.weight(8, 8, scale=scale))
    graph = b.graph(b.matmul(first, b.weight(8, 8, scale=scale)))

    assert list(substitution.moves(graph))
    assert_every_substitution_is_accurate(graph, b.feeds)
