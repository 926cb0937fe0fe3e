"""Folding into weights: batch norms, and other scales and shifts by channel."""

import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.passes.conv_bn import fold_batch_norms
from tests.support.passes import SEQUENCE, counts, formula, nodes_of, only

WINDOWS = (ops.Window(3, before=1, after=1),) * 2


def batch_norm(b, x, gain=1.0):
    channels = x.shape[-1]
    variance = b.constant(b.rng.uniform(0.3, 3, channels), DType.FLOAT32)
    return b.add(
        ops.BatchNorm(1e-3), x, b.weight(channels, scale=gain), b.weight(channels), b.weight(channels), variance
    )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_batch_norm_joins_its_convolution(b, has_bias, groups):
    b.origins = ("conv",)
    parameters = [b.weight(6, 3, 3, 4 // groups), b.weight(6)][: 1 + has_bias]
    conv = b.add(ops.Conv(WINDOWS, groups), b.fed(1, 5, 5, 4), *parameters)
    b.origins = ("norm",)
    graph = b.check(batch_norm(b, conv), run=fold_batch_norms)
    assert counts(graph) == {"Conv": 1}
    assert only(graph, ops.Conv).origins == ("conv", "norm")


def test_shared_weights_are_not_changed(b):
    weights = b.weight(4, 3, 3, 2)
    before = weights.array.copy()
    convs = [b.add(ops.Conv(WINDOWS), b.fed(1, 4, 4, 2), weights) for _ in range(3)]
    graph = b.check(batch_norm(b, convs[0]), batch_norm(b, convs[1]), convs[2], run=fold_batch_norms)
    assert counts(graph) == {"Conv": 3}
    np.testing.assert_array_equal(weights.array, before)


def test_a_result_with_another_reader_is_not_folded(b):
    conv = b.add(ops.Conv(WINDOWS), b.fed(1, 4, 4, 2), b.weight(4, 3, 3, 2))
    graph = b.check(conv, batch_norm(b, conv))
    assert counts(graph) == {"Conv": 1, "Elementwise": 1}


@pytest.mark.parametrize("length", [4, SEQUENCE])
def test_it_folds_through_the_view_of_a_transposed_convolution(b, length):
    phases = b.add(ops.Conv((ops.Window(1),), 2), b.fed(1, length, 4), b.weight(12, 1, 2))
    wider = b.view(phases, [1, 2 * length, 6], lambda n, at, c: (n, at // 2, c // 3 * 6 + at % 2 * 3 + c % 3))
    assert counts(b.check(batch_norm(b, wider), run=fold_batch_norms)) == {"Conv": 1, "View": 1}


def test_it_does_not_fold_through_a_view_that_mixes_channels_or_pads(b):
    convs = [b.add(ops.Conv((ops.Window(1),)), b.fed(1, 4, 3), b.weight(4, 1, 3)) for _ in range(2)]
    views = [b.transpose(convs[0], [0, 2, 1]), b.pad(convs[1], [(0, 0), (1, 0), (0, 0)])]
    graph = b.check(*(batch_norm(b, view) for view in views), run=fold_batch_norms)
    assert [len(node.inputs) for node in nodes_of(graph, ops.Conv)] == [2, 2]


def test_it_folds_into_a_scaled_gemm(b):
    gemm = b.map(lambda x, bias: x * 0.5 + bias * -2, b.matmul(b.fed(3, 5), b.weight(5, 4)), b.weight(1, 4))
    graph = b.check(batch_norm(b, gemm), run=fold_batch_norms)
    assert formula(only(graph, ops.Elementwise)) == "(x0 + x1)"


def test_a_bias_by_row_is_not_a_bias_by_channel(b):
    gemm = b.call("add", b.matmul(b.fed(4, 5), b.weight(5, 4)), b.weight(4, 1))
    assert counts(b.check(batch_norm(b, gemm))) == {"MatMul": 1, "Elementwise": 1}


def test_half_weights_are_not_scaled_out_of_range(b):
    x, weights = b.fed(value=np.full((1, 2), 1e-3), dtype=DType.FLOAT16), b.constant([[300], [200]], DType.FLOAT16)
    graph = b.check(batch_norm(b, b.matmul(x, weights), gain=1e4), tolerance=1e-2)
    assert only(graph, ops.MatMul).inputs[1] is weights


def test_statistics_may_be_inputs(b):
    statistics = [b.fed(value=b.rng.uniform(0.5, 2, 3)) for _ in range(4)]
    assert "BatchNorm" not in counts(b.check(b.add(ops.BatchNorm(1e-3), b.fed(2, 3), *statistics)))


def test_a_scale_and_shift_join_a_convolution(b):
    gain = b.constant(b.rng.uniform(0.5, 2, (4, 1, 1)), DType.FLOAT32)
    scaled = b.call("multiply", b.conv(b.fed(1, 2, 5, 5), 4, bias=False), gain)
    graph = b.check(b.relu(b.call("subtract", b.weight(4, 1, 1), scaled)))
    assert formula(only(graph, ops.Elementwise)) == "maximum(x0, 0)"


def test_a_scale_and_two_shifts_after_a_product_are_one_bias(b):
    graph = b.check(b.map(lambda x, shift: x * 3 + shift, b.linear(b.fed(2, 3, 5), 4), b.weight(4)))
    assert formula(only(graph, ops.Elementwise)) == "(x0 + x1)"


def test_shared_weights_and_tiny_scales_stay_in_the_epilogue(b):
    shared, own = b.weight(5, 4), b.weight(5, 4)
    products = [b.matmul(b.fed(2, 5), weights) for weights in (shared, shared, own)]
    graph = b.check(b.map(lambda x: x * 2, products[0]), products[1], b.map(lambda x: x * 1e-5, products[2]))
    assert nodes_of(graph, ops.Constant) == [shared, own]
