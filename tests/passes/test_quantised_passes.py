"""Moving conversions, multiplying codes, packing weights and shortening epilogues, against the interpreter."""

import random

import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from mlcc.ir.ops import Window
from mlcc.ir.quantisation import Dequantised, Quantised
from mlcc.options import Precision
from mlcc.passes.common.algebra import calls_in
from mlcc.passes.manager import PassManager
from mlcc.passes.pipeline import canonicalise, keep_quantised
from mlcc.plan.kernels import Home
from tests.support.passes import nodes_of, only
from tests.support.plans import plan_of

F32, U8, S8 = DType.FLOAT32, DType.UINT8, DType.INT8


def optimised(graph):
    passes = PassManager(graph)
    return canonicalise(keep_quantised(graph, passes, float8=True), passes)


def through_codes(b, x, scale, zero, dtype=U8):
    """Scales are powers of two, so that no rounding depends on how they are multiplied together."""
    parameters = b.constant(scale, F32), b.constant(zero, dtype)
    return Dequantised(Quantised(x, *parameters).build(b), *parameters, F32).build(b)


def dequantised(b, codes, scales, zero=0):
    return Dequantised(b.constant(codes, S8), b.constant(scales, F32), b.constant(zero, S8), F32).build(b)


def random_step(b, x, choose):
    channels, window = x.shape[-1], Window(choose((2, 3)), choose((1, 2)), 1, choose((0, 1)), 1)
    match choose(("conv", "conv", "pool", "pad", "flip", "concat", "relu", "residual")):
        case "conv":
            filters, numbers = choose((4, 8)), np.random.default_rng(len(b.nodes))
            codes = numbers.integers(-9, 9, (filters, window.taps, 1, channels))
            weights = dequantised(b, codes, 2.0 ** numbers.integers(-6, -3, (filters, 1, 1, 1)), choose((0, 3, -125)))
            return b.add(ops.Conv((window, Window(1, 1, 1, 1, 0))), x, weights)
        case "pool":
            return b.add(ops.Pool("maximum", (window, window)), x)
        case "pad":
            return b.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], choose((0, 0, 1)))
        case "flip":
            return b.transpose(b.slice(x, 1, x.shape[1] - 1, x.shape[1], -1), (0, 2, 1, 3))
        case "concat":
            return b.concat([x, b.relu(x)], -1)
        case "relu":
            return b.relu(x)
    return b.call("add", x, through_codes(b, b.relu(x), 0.5, 3))


@pytest.mark.parametrize("seed", range(40))
def test_random_quantised_networks_keep_their_values(b, seed):
    choose, x = random.Random(seed).choice, b.fed(1, 9, 8, 3)
    for _ in range(6):
        if choose((True, True, True, False)):
            x = through_codes(b, x, choose((0.125, 0.25)), *choose([(0, U8), (7, U8), (-128, S8), (0, S8), (5, S8)]))
        x = random_step(b, x, choose)
    b.check(x, run=optimised, tolerance=0)


def test_a_requantising_epilogue_has_one_scale_and_one_clamp(b):
    weights = dequantised(b, np.arange(-64, 64).reshape(16, 8), np.full((1, 8), 1 / 64) * 2.0 ** np.arange(-4, 4))
    y = b.relu(b.matmul(through_codes(b, b.fed(4, 16), 0.125, 0), weights))
    graph = b.check(Quantised(y, b.constant(0.25, F32), b.constant(0, U8)).build(b), run=optimised, tolerance=0)
    (result,) = graph.outputs.values()
    names = [call.name for call in calls_in(result.op.expression)]
    assert names == ["cast", "multiply", "maximum", "minimum", "nearest_integer", "cast"]


def test_a_model_input_is_divided_by_its_scale(b):
    codes = Quantised(b.fed(value=[0.35, 0.45, 0.65, 1.15]), b.constant(0.1, F32), b.constant(0, U8)).build(b)
    graph = b.check(codes, through_codes(b, b.fed(3), 0.1, 0), run=optimised, tolerance=0)
    assert all("divide" in {call.name for call in calls_in(node.op.expression)} for node in graph.outputs.values())


@pytest.mark.parametrize(("group", "is_packed"), [(32, True), (8, True), (4, False)])
def test_weights_stay_packed_if_a_kernel_can_unpack_them(b, group, is_packed):
    numbers = np.random.default_rng(0)
    scales = np.repeat(numbers.uniform(1, 2, (64 // group, 24)), group, 0)
    graph = b.check(b.matmul(b.fed(2, 64), dequantised(b, numbers.integers(-8, 8, (64, 24)), scales)), run=optimised)
    assert [(node.op.bits, node.op.group) for node in nodes_of(graph, ops.Unpack)] == [(4, group)] * is_packed


def test_a_scale_that_changes_along_the_sum_keeps_the_product_in_floats(b):
    x = through_codes(b, b.fed(4, 16), 2.0 ** np.arange(-8, 8).reshape(1, 16), 9)
    graph = b.check(b.matmul(x, dequantised(b, np.arange(-64, 64).reshape(16, 8), 0.5)), run=optimised)
    assert only(graph, ops.MatMul).dtype is F32


def test_padding_that_is_not_zero_is_not_moved(b):
    padded = b.pad(through_codes(b, b.fed(5), 0.25, 7), [(1, 1)], 0.1)
    assert only(b.check(padded, run=optimised), ops.View).op.fill is sc.literal(0.1, F32)


def test_a_shortcut_is_not_stored_as_its_sums(b):
    def layer(x):
        return b.matmul(through_codes(b, x, 0.125, 128), dequantised(b, np.arange(-128, 128).reshape(16, 16), 1 / 256))

    x = b.fed(40, 16)
    shortcut = b.call("add", layer(b.relu(x)), b.weight(16))
    graph = b.graph(b.call("add", shortcut, layer(layer(x))))
    buffers = {buffer for kernel in plan_of(graph, Precision.FP16).kernels for buffer in kernel.buffers}
    assert {buffer.dtype for buffer in buffers if buffer.home is Home.ARENA} == {U8, DType.FLOAT16}
