"""Standard operators against onnxruntime, in corners that ONNX's own cases leave out."""

import itertools

import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops
from tests.importer.models import agrees, imported, ints, node_agrees, normal, one_node, parse


def kinds(graph):
    """The operators that compute."""
    return [type(node.op) for node in graph.nodes if not isinstance(node.op, ops.Stored | ops.View)]


@pytest.mark.parametrize("seed", range(40))
def test_conv_transpose_is_one_convolution_of_stride_1(seed):
    rng = np.random.default_rng(seed)
    rank, group = rng.integers(1, 4), int(rng.integers(1, 3))
    taps, strides, dilations = (rng.integers(1, high, rank).tolist() for high in (5, 4, 3))
    attributes = {"strides": strides, "dilations": dilations, "group": group}
    if seed % 4:
        attributes |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "output_padding": rng.integers(strides).tolist()}
    else:
        attributes["auto_pad"] = ("SAME_UPPER", "SAME_LOWER", "VALID")[seed % 3]
    x = normal(2, 2 * group, *rng.integers(5, 8, rank))
    graph = node_agrees("ConvTranspose", x, normal(2 * group, 3, *taps), normal(3 * group), **attributes)
    (conv,) = (node for node in graph.nodes if isinstance(node.op, ops.Conv))
    assert kinds(graph) == [ops.Conv]
    assert {window.stride for window in conv.op.windows} == {1}


def test_a_doubling_conv_transpose_multiplies_no_zeros():
    graph = imported(one_node("ConvTranspose", normal(1, 8, 5, 5), normal(8, 3, 2, 2), strides=[2, 2])[0])
    (conv,) = (node for node in graph.nodes if isinstance(node.op, ops.Conv))
    assert (conv.inputs[1].shape, conv.shape) == ((12, 1, 1, 8), (1, 5, 5, 12))


@pytest.mark.parametrize("seed", range(30))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    taps, strides, dilations = (rng.integers(low, high, 2).tolist() for low, high in ((2, 5), (1, 4), (1, 3)))
    window = {"kernel_shape": taps, "strides": strides, "dilations": dilations, "ceil_mode": seed % 2, "opset": 19}
    window["pads"] = rng.integers(0, 2, 4).tolist()
    x = normal(2, 3, 9, 10)
    node_agrees("AveragePool", x, count_include_pad=seed // 2 % 2, **window)
    node_agrees("MaxPool", x, outputs=2, storage_order=seed // 2 % 2, **window)


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
def test_a_window_far_larger_than_its_image_costs_only_the_image(op_type):
    window = {"kernel_shape": [1280, 1280], "strides": [1280, 1280], "pads": [0, 1, 0, 0], "ceil_mode": 1}
    graph = node_agrees(op_type, normal(1, 3, 7, 5), **window)
    (pool,) = (node.op for node in graph.nodes if isinstance(node.op, ops.Pool))
    assert [window.taps for window in pool.windows] == [7, 6]


def test_a_uniform_average_needs_no_table():
    assert kinds(node_agrees("AveragePool", normal(1, 2, 6, 6), kernel_shape=[2, 2], strides=[2, 2])) == [
        ops.Pool,
        ops.Elementwise,
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("rule", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, rule):
    x, attributes = normal(1, 2, 6, 7), {"mode": mode, "coordinate_transformation_mode": rule}
    node_agrees("Resize", x, None, np.float32([1, 1, 1.7, 0.6]), **attributes)
    node_agrees("Resize", x, None, np.float32([1, 1, 2, 3]), **attributes)
    node_agrees("Resize", x, None, None, ints(1, 2, 1, 12), **attributes)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_resizes(op_type, opset):
    node_agrees(op_type, normal(1, 2, 4, 5), np.float32([1, 1, 1.5, 2]), mode="linear", opset=opset)
    assert kinds(node_agrees(op_type, normal(1, 2, 4, 5), np.float32([1, 1, 2, 3]), opset=opset)) == []


@pytest.mark.parametrize(("op_type", "gates", "extra"), [
    ("RNN", 1, {"activations": ["LeakyRelu", "HardSigmoid"], "activation_alpha": [0.3, 0.4],
                "activation_beta": [0.1, 0.1]}),
    ("GRU", 3, {}),
    ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
    ("LSTM", 4, {"clip": 0.8}),
    ("LSTM", 4, {"input_forget": 1}),
])  # fmt: skip
def test_bidirectional_layers_with_lengths(op_type, gates, extra):
    weights = normal(2, 3 * gates, 4), normal(2, 3 * gates, 3), normal(2, 6 * gates)
    states = [normal(2, 2, 3), -normal(2, 2, 3), normal(2, 9)][: 3 if op_type == "LSTM" else 1]
    operands = normal(5, 2, 4), *weights, ints(5, 2, dtype=np.int32), *states
    node_agrees(op_type, *operands, outputs=2 + (op_type == "LSTM"), direction="bidirectional", hidden_size=3, **extra)


@pytest.mark.parametrize(("equation", "shapes"), [
    ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
    ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
    ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
    ("iij,jkl->ki", [(3, 3, 4), (4, 2, 5)]),
    ("i,j", [(3,), (4,)]),
])  # fmt: skip
def test_einsum(equation, shapes):
    graph = node_agrees("Einsum", *(normal(*shape) for shape in shapes), equation=equation)
    assert kinds(graph).count(ops.MatMul) == (len(shapes) - 1) * (equation != "i,j")


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [*itertools.product(["linear", "nearest"], ["zeros", "border", "reflection"], [0, 1])],
)
def test_grid_sample_far_outside_the_image(mode, padding, corners):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners, "opset": 20}
    node_agrees("GridSample", normal(2, 3, 4, 5), 2 * normal(2, 6, 3, 2), fed=2, **attributes)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_that_also_crops(mode):
    node_agrees("Pad", normal(5, 6), ints(2, -1, 1, 3), mode=mode, opset=19)


def test_operands_that_were_attributes():
    x = normal(2, 1, 6)
    node_agrees("Slice", x, starts=[1], ends=[-1], axes=[2], opset=9)
    node_agrees("Pad", x, pads=[0, 0, 1, 0, 0, 2], value=1.5, opset=9)
    node_agrees("Clip", x, min=-0.5, opset=9)
    node_agrees("Split", x, split=[2, 4], axis=2, outputs=2, opset=9)
    node_agrees("TopK", x, k=2, outputs=2, opset=9)
    node_agrees("Squeeze", x, axes=[1], opset=9)
    node_agrees("ReduceL2", x, axes=[0, 2], keepdims=0, opset=9)


def test_an_explicit_cast_to_half_rounds_inside_one_expression():
    text = "main (float[3] x) => (float[3] y) { half = Cast<to=10>(x) y = Cast<to=1>(half) }"
    graph = agrees(parse(text), {"x": np.float32([1.0001, 1e-9, 3])})
    assert graph.outputs["y"].inputs[0].op.expression.name == "round_to_float16"


def test_half_inputs_keep_their_statistics_in_float32():
    graph = imported(one_node("LayerNormalization", normal(2, 8, dtype=np.float16), np.ones(8, np.float16))[0])
    computed = [node.dtype for node in graph.nodes if isinstance(node.op, ops.Elementwise | ops.Reduce)]
    assert computed == [DType.FLOAT32] * (len(computed) - 1) + [DType.FLOAT16]


def test_quantised_operators_with_a_scale_for_each_channel():
    x, weights = (40 * normal(1, 4, 5, 5) + 128).astype(np.uint8), (30 * normal(6, 2, 3, 3)).astype(np.int8)
    scale, zero, scales = np.float32(0.031), np.uint8(120), np.linspace(0.001, 0.002, 6, dtype=np.float32)
    operands = x, scale, zero, weights, scales, np.zeros(6, np.int8), scale, zero, ints(*range(6), dtype=np.int32)
    node_agrees("QLinearConv", *map(np.asarray, operands), group=2, pads=[1, 0, 1, 2])
    node_agrees("MatMulInteger", x, x[0, 0], np.asarray(zero), ints(1, 2, 3, 4, 5, dtype=np.uint8))
    node_agrees("DynamicQuantizeLinear", np.zeros(4, np.float32), outputs=3)


@pytest.mark.parametrize(("op_type", "attributes", "mean", "deviation"), [
    ("RandomUniformLike", {"low": 2.0, "high": 5.0}, 3.5, 0.75**0.5),
    ("RandomNormalLike", {"mean": -1.0, "scale": 2.0}, -1, 2),
    ("Bernoulli", {}, 0.25, 0.1875**0.5),
    ("Multinomial", {"sample_size": 100}, 49.5, 28.87),
])  # fmt: skip
def test_random_draws_have_their_distribution(op_type, attributes, mean, deviation):
    model, feeds = one_node(op_type, np.full((100, 100), 0.25, np.float32), **attributes)
    draws = interpret(imported(model), feeds)["out0"]
    assert (draws.mean(), draws.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)


def test_a_seed_alone_decides_the_draws():
    def draws(*seeds):
        nodes = (
            f"y{at} = RandomNormal<shape=[8]{f', seed={seed}' * (seed is not None)}>()" for at, seed in enumerate(seeds)
        )
        model = parse(f"g () => ({', '.join(f'float[8] y{at}' for at in range(len(seeds)))}) {{ {' '.join(nodes)} }}")
        return [tuple(output) for output in interpret(imported(model), {}).values()]

    unseeded, another, zero, seven = draws(None, None, 0.0, 7.0)
    assert len({unseeded, another, zero, seven}) == 4
    assert draws(7.0, 0.0) == [seven, zero]
