"""Small, valid ONNX models that compilers and graph optimisers tend to get wrong.

`build(name)` gives the model of a case in `CASES`, its inputs and its expected outputs.
All shapes are static and all inputs are seeded.

Expected values come from onnxruntime with graph optimisations disabled and are
checked against onnx.reference.ReferenceEvaluator. Where the evaluator departs
from the operator specification, the builder spells the specification out in
NumPy (`by_spec`) and onnxruntime is checked against that instead.

An input that has an initializer and is not fed takes its default value.

To compare: shape and dtype must match, integers and booleans exactly, floats
within TOLERANCE (relative and absolute), with NaN and infinity in the same places.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Array = NDArray[Any]

IR_VERSION = 10
TOLERANCE = {"float16": 1e-2, "float32": 1e-4}
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
FLOAT32_LOWEST = float(np.finfo(np.float32).min)


class Graph:
    """An ONNX graph under construction, with the values to feed it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.opset = 17
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[TensorProto] = []
        self.outputs: list[str] = []
        self.feeds: dict[str, Array] = {}
        self.by_spec: dict[str, Array] = {}

    def normal(self, *shape: int, scale: float = 1.0, dtype: DTypeLike = np.float32) -> Array:
        """Draw seeded, normally distributed values."""
        return np.asarray(scale * self.rng.standard_normal(shape), dtype)

    def input(self, name: str, value: Array) -> str:
        """Declare a graph input and the value it is fed."""
        self.inputs.append(value_info(name, value))
        self.feeds[name] = value
        return name

    def optional_input(self, name: str, default: Array, fed: Array | None = None) -> str:
        """Declare a graph input that has an initializer; `fed` overrides it."""
        self.inputs.append(value_info(name, default))
        if fed is not None:
            self.feeds[name] = fed
        return self.const(default, default.dtype, name)

    def const(self, value: ArrayLike, dtype: DTypeLike = np.float32, name: str = "") -> str:
        """Add an initializer."""
        name = name or f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values: int) -> str:
        """Add a one-dimensional int64 initializer."""
        return self.const(values, np.int64)

    def weight(self, *shape: int, dtype: DTypeLike = np.float32) -> str:
        """Add a random initializer."""
        return self.const(self.normal(*shape, scale=0.3), dtype)

    def statistics(self, channels: int) -> list[Array]:
        """Draw BatchNormalization's scale, bias, mean and variance, far from the identity."""
        scale = self.rng.uniform(0.5, 2.0, channels) * (-1.0) ** np.arange(channels)
        variance = self.rng.uniform(0.3, 3.0, channels)
        values = (scale, self.normal(channels), self.normal(channels), variance)
        return [np.asarray(value, np.float32) for value in values]

    def batch_norm(self, channels: int) -> list[str]:
        """Add the four parameters of a BatchNormalization as initializers."""
        return [self.const(value) for value in self.statistics(channels)]

    def node(self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attrs: Any) -> None:
        """Add a node whose results are named by the caller."""
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attrs))

    def op(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        """Add a node with one intermediate result."""
        name = f"t{len(self.nodes)}"
        self.node(op_type, inputs, [name], **attrs)
        return name

    def output(self, name: str, op_type: str, *inputs: str, **attrs: Any) -> str:
        """Add a node whose one result is a graph output."""
        self.node(op_type, inputs, [name], **attrs)
        self.outputs.append(name)
        return name

    def model(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """Assemble the model with the given output declarations."""
        graph = helper.make_graph(self.nodes, self.name, self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


Builder = Callable[[Graph], None]
CASES: dict[str, Builder] = {}


def case(builder: Builder) -> Builder:
    """Register a builder under its own name."""
    CASES[builder.__name__] = builder
    return builder


def flattened_softmax(x: Array, axis: int) -> Array:
    """Compute Softmax as specified before opset 13: over all the axes from `axis` on."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    powers = np.exp(x - x.max(axis=axes, keepdims=True))
    return np.asarray(powers / powers.sum(axis=axes, keepdims=True))


def value_info(name: str, value: Array) -> onnx.ValueInfoProto:
    """Declare a tensor with the type and shape of `value`."""
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


@case
def conv_bn_shared_weights(g: Graph) -> None:
    """Catches batch-norm folding that rescales, in place, weights that other convolutions share."""
    weights, bias = g.weight(4, 3, 3, 3), g.weight(4)
    for branch in ("left", "right"):
        conv = g.op("Conv", g.input(branch, g.normal(1, 3, 6, 7)), weights, bias, pads=[1, 1, 1, 1])
        g.output(f"{branch}_normalised", "BatchNormalization", conv, *g.batch_norm(4), epsilon=0.1)
    g.output("plain", "Conv", "left", weights, bias)


@case
def conv_bn_output_reused(g: Graph) -> None:
    """Catches fusion across a convolution result that is also a graph output or has a second reader."""
    x = g.input("x", g.normal(2, 3, 6, 5))
    features = g.output("features", "Conv", x, g.weight(4, 3, 3, 3), pads=[1, 1, 1, 1])
    hidden = g.op("Relu", g.op("BatchNormalization", features, *g.batch_norm(4)))
    conv = g.op("Conv", hidden, g.weight(4, 4, 1, 1), g.weight(4))
    g.output("residual", "Add", g.op("BatchNormalization", conv, *g.batch_norm(4)), conv)


@case
def grouped_conv_transpose_bn(g: Graph) -> None:
    """Catches batch-norm folding along the wrong weight axis of a grouped ConvTranspose."""
    x, weights, bias = g.normal(1, 4, 3, 4), g.normal(4, 3, 3, 2, scale=0.3), g.normal(6)
    statistics = g.statistics(6)
    up = g.op("ConvTranspose", g.input("x", x), g.const(weights), g.const(bias), group=2, strides=[2, 2])
    g.output("y", "BatchNormalization", up, *map(g.const, statistics))

    # Input channel c feeds the three output channels of group c // 2.
    y = np.zeros((1, 6, 7, 8), np.float32) + bias[:, None, None]
    for c, row, column in np.ndindex(4, 3, 4):
        first = 3 * (c // 2)
        y[0, first : first + 3, 2 * row : 2 * row + 3, 2 * column : 2 * column + 2] += x[0, c, row, column] * weights[c]
    scale, shift, mean, variance = (value[:, None, None] for value in statistics)
    g.by_spec["y"] = (y - mean) / np.sqrt(variance + 1e-5) * scale + shift


@case
def gemm_scaled_and_transposed(g: Graph) -> None:
    """Catches alpha, beta, transA, transB or a broadcast C lost when Gemm is lowered or fused."""
    a, b = g.input("a", g.normal(5, 5)), g.weight(5, 5)
    scaled = g.op("Gemm", a, b, g.weight(5), alpha=0.5, beta=-2.0, transA=1)
    g.output("normalised", "BatchNormalization", scaled, *g.batch_norm(5))
    g.output("column_bias", "Gemm", a, b, g.weight(5, 1), beta=0.25, transB=1)
    no_bias = g.op("Gemm", g.input("tall", g.normal(7, 3)), g.weight(2, 7), alpha=3.0, transA=1, transB=1)
    g.output("added_bias", "Add", no_bias, g.weight(2))
    g.output("kept_order", "Gemm", g.op("Transpose", a, perm=[0, 1]), b)
    g.output("transposed_twice", "Gemm", g.op("Transpose", a), b, transA=1)


@case
def cse_different_attributes(g: Graph) -> None:
    """Catches CSE that merges nodes with equal inputs but different attributes."""
    x = g.input("x", g.normal(4, 4, 4))
    shape = g.op("Shape", x)
    two, five = (numpy_helper.from_array(np.full(1, value, np.float32)) for value in (2, 5))
    variants: list[tuple[str, str, str, Any, Any]] = [
        ("LeakyRelu", x, "alpha", 0.1, 0.6),
        ("Softmax", x, "axis", -1, -2),  # In Python, hash(-1) == hash(-2).
        ("Transpose", x, "perm", [1, 0, 2], [0, 2, 1]),
        ("ConstantOfShape", shape, "value", two, five),
    ]
    for op_type, source, attribute, first, second in variants:
        pair = [g.op(op_type, source, **{attribute: value}) for value in (first, second)]
        g.output(f"{op_type.lower()}_difference", "Sub", *pair)
    g.node("Split", [x], ["top", "bottom"], axis=0)
    g.node("Split", [x], ["left", "right"], axis=-1)
    g.outputs += ["bottom", "left"]


@case
def cse_random_draws(g: Graph) -> None:
    """Catches CSE that merges two independent random draws; only a statistic of them is returned."""
    x = g.input("x", g.normal(64, 64))
    gap = g.op("Abs", g.op("Sub", g.op("RandomUniformLike", x), g.op("RandomUniformLike", x)))
    # The mean gap is 1/3 for independent draws and 0 for merged ones.
    g.output("draws_differ", "Greater", g.op("ReduceMean", gap), g.const(0.2))


@case
def initializer_is_also_input(g: Graph) -> None:
    """Catches folding of an initializer that is a graph input: one is overridden, one left at its default."""
    x = g.input("x", g.normal(2, 3))
    gain = g.optional_input("gain", np.ones(3, np.float32), fed=g.normal(3))
    offset = g.optional_input("offset", g.normal(3))
    g.output("y", "Add", g.op("Mul", x, g.op("Mul", gain, g.const(2.0))), g.op("Neg", offset))


@case
def conv_auto_pad(g: Graph) -> None:
    """Catches SAME padding put on the wrong side, or computed without the stride."""
    x, weights = g.input("x", g.normal(1, 2, 8, 7)), g.weight(3, 2, 3, 4)
    for mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        g.output(mode.lower(), "Conv", x, weights, auto_pad=mode, strides=[2, 2])
    g.output("uneven_pads", "Conv", x, weights, pads=[0, 2, 1, 3], dilations=[2, 1])


@case
def pool_ceil_mode(g: Graph) -> None:
    """Catches wrong sizes and divisors in pooling with ceil_mode or count_include_pad."""
    g.opset = 19
    x = g.input("x", g.normal(1, 2, 6, 8) - 3)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    # The two attributes are not combined: the specification leaves the divisor of an overhanging window open.
    g.output("pads_counted", "AveragePool", x, count_include_pad=1, **window)
    g.output("pads_not_counted", "AveragePool", x, ceil_mode=1, **window)
    g.output("largest", "MaxPool", x, ceil_mode=1, **window)


@case
def pad_before_max_pool(g: Graph) -> None:
    """Catches a zero Pad folded into MaxPool, whose own padding never wins over negative values."""
    x = g.input("x", -np.abs(g.normal(1, 2, 6, 6)) - 1)
    padded = g.op("Pad", x, g.ints(0, 0, 1, 1, 0, 0, 1, 1))
    g.output("y", "MaxPool", padded, kernel_shape=[3, 3], strides=[2, 2])
    mirrored = g.op("Pad", x, g.ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect")
    g.output("reflected", "Conv", mirrored, g.weight(2, 2, 3, 3))


@case
def softmax_opset_11(g: Graph) -> None:
    """Catches opset 13 rules applied to an older Softmax, which spans every axis from `axis` (default 1) on."""
    g.opset = 11
    x = g.input("x", g.normal(2, 3, 4, 5))
    g.output("default_axis", "Softmax", x)
    g.output("log_from_axis_2", "LogSoftmax", x, axis=2)
    g.by_spec["default_axis"] = flattened_softmax(g.feeds[x], 1)
    g.by_spec["log_from_axis_2"] = np.log(flattened_softmax(g.feeds[x], 2))


@case
def slice_negative_steps(g: Graph) -> None:
    """Catches wrong clamping of Slice bounds with negative steps, negative axes and 64-bit sentinels."""
    x = g.input("x", g.normal(5, 7, 9))
    bounds = {  # starts, ends, axes, steps
        "flipped": ([-1], [INT64_MIN], [-1], [-1]),
        "stops_before_first": ([6], [0], [1], [-2]),
        "start_past_end": ([100], [-100], [0], [-3]),
        "to_the_end": ([-4], [INT64_MAX], [-2], [1]),
        "axes_out_of_order": ([-2, 1], [1, 4], [2, 0], [-3, 2]),
    }
    for name, operands in bounds.items():
        g.output(name, "Slice", x, *(g.ints(*operand) for operand in operands))


@case
def gather_negative_indices(g: Graph) -> None:
    """Catches negative indices or axes that are not wrapped, at run time or when folded."""
    x = g.input("x", g.normal(3, 5, 4))
    indices = g.input("indices", np.array([[-1, 0, -5], [4, -2, 2]], np.int64))
    g.output("fed_indices", "Gather", x, indices, axis=-2)
    g.output("constant_indices", "Gather", x, g.const([-4, -1], np.int32), axis=2)
    g.output("embedding", "Gather", g.weight(6, 4), indices)
    g.output("folded_row", "Add", x, g.op("Gather", g.weight(6, 4), g.ints(-2)))


@case
def resize_modes(g: Graph) -> None:
    """Catches one Resize coordinate or rounding rule being used in place of another."""
    x = g.input("x", g.normal(1, 2, 4, 5))
    for rule in ("half_pixel", "align_corners", "asymmetric"):
        sizes = g.ints(1, 2, 7, 3)
        g.output(f"linear_{rule}", "Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=rule)
    for rounding in ("floor", "round_prefer_floor", "round_prefer_ceil"):
        rules = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
        g.output(f"nearest_{rounding}", "Resize", x, "", g.const([1, 1, 2, 4]), **rules)


@case
def int64_beyond_32_bits(g: Graph) -> None:
    """Catches int64 values and literals narrowed to int32 or passed through floating point."""
    ids = g.input("ids", np.array([2**31, -(2**31) - 1, 2**32 + 7, 2**53 + 1, -(2**60) - 3, 7], np.int64))
    g.output("shifted", "Add", ids, g.const(2**40 + 1, np.int64))
    g.output("tripled", "Mul", ids, g.const(3, np.int64))
    g.output("quotient", "Div", ids, g.const(3, np.int64))
    g.output("is_seven", "Equal", ids, g.const(7, np.int64))
    g.output("above_2_53", "Greater", ids, g.const(2**53, np.int64))
    g.output("as_float", "Cast", ids, to=TensorProto.FLOAT)


@case
def integer_div_mod_signs(g: Graph) -> None:
    """Catches mixed-up signs: Div truncates, Mod follows the divisor, and fmod=1 follows the dividend."""
    a = g.input("a", np.array([11, -11, 11, -11, 12, -12, 0, -1], np.int32))
    b = g.input("b", np.array([4, 4, -4, -4, -4, 4, -3, 5], np.int32))
    g.output("quotient", "Div", a, b)
    g.output("modulo", "Mod", a, b)
    g.output("remainder", "Mod", a, b, fmod=1)
    g.output("by_power_of_two", "Div", a, g.const(8, np.int32))


@case
def zero_size_tensors(g: Graph) -> None:
    """Catches crashes and empty kernel launches on tensors with no elements, such as an empty key cache."""
    past, new = g.input("past", g.normal(1, 2, 0, 4)), g.input("new", g.normal(1, 2, 3, 4))
    present = g.output("present", "Concat", g.op("Mul", past, g.const(2.0)), new, axis=2)
    nothing = g.op("Slice", present, g.ints(3), g.ints(3), g.ints(2))
    g.output("still_empty", "Relu", nothing)
    g.output("sum_of_nothing", "ReduceSum", past, g.ints(2))


@case
def rank_0_tensors(g: Graph) -> None:
    """Catches scalars that turn into one-element vectors, and the reverse."""
    x, gain = g.input("x", g.normal(3, 1, 4)), g.input("gain", g.normal())
    total = g.output("total", "Mul", g.op("ReduceSum", x, keepdims=0), gain)
    g.output("raised_by_times_one", "Mul", total, g.const([1.0]))
    g.output("axis_dropped", "Gather", x, g.const(1, np.int64))
    width = g.op("Gather", g.op("Shape", x), g.const(-1, np.int64))
    shape = g.op("Concat", g.op("Unsqueeze", width, g.ints(0)), g.ints(-1), axis=0)
    g.output("reshaped", "Reshape", x, shape)
    g.output("dot", "MatMul", g.input("vector", g.normal(4)), g.weight(4))


@case
def nan_and_infinity(g: Graph) -> None:
    """Catches rewrites, literals and min/max instructions that are right only for finite values."""
    x = g.input("x", np.array([np.nan, np.inf, -np.inf, 0.0, -2.5, 3.0, 200.0, -200.0], np.float32))
    g.output("times_zero", "Mul", x, g.const(0.0))
    g.output("minus_itself", "Sub", x, x)
    g.output("over_itself", "Div", x, x)
    g.output("equals_itself", "Equal", x, x)
    g.output("relu", "Relu", x)
    g.output("clipped", "Clip", x, g.const(-1.0), g.const(1.0))
    g.output("maximum", "Max", x, g.const(1.0))
    g.output("sigmoid", "Sigmoid", x)
    g.output("tanh", "Tanh", x)
    g.output("selected", "Where", g.op("Greater", x, g.const(0.0)), x, g.const(-np.inf))


@case
def float16_overflow(g: Graph) -> None:
    """Catches float16 accumulators: every result fits in float16, but the squares and sums on the way do not."""
    values = g.normal(3, 520, scale=300, dtype=np.float16) + np.float16(400)
    x = g.input("x", values)
    g.output("normalised", "LayerNormalization", x, g.const(np.ones(520), np.float16))
    g.output("mean", "ReduceMean", x, axes=[-1])
    g.output("softmax", "Softmax", x)
    # Some releases of onnx's evaluator overflow here themselves.
    wide = values.astype(np.float64)
    centred = wide - wide.mean(-1, keepdims=True)
    g.by_spec["normalised"] = (centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)).astype(np.float16)
    g.by_spec["mean"] = wide.mean(-1, keepdims=True).astype(np.float16)


@case
def attention_fully_masked_row(g: Graph) -> None:
    """Catches fused attention that mishandles a query whose keys are all masked."""
    q, k, v = (g.input(name, g.normal(1, 2, 6, 8)) for name in "qkv")
    allowed = np.tril(np.ones((6, 6), bool))
    allowed[2] = False
    mask = g.input("mask", allowed)
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2])), g.const(8**-0.5))
    # Masked with -inf and guarded against NaN, the row is zero.
    weights = g.op("Softmax", g.op("Where", mask, scores, g.const(-np.inf)))
    g.output("guarded", "MatMul", g.op("Where", g.op("IsNaN", weights), g.const(0.0), weights), v)
    # Masked with the lowest finite value, the row is the plain mean of v.
    bias = g.op("Where", mask, g.const(0.0), g.const(FLOAT32_LOWEST))
    g.output("additive", "MatMul", g.op("Softmax", g.op("Add", scores, bias)), v)


@case
def odd_channel_counts(g: Graph) -> None:
    """Catches float16 kernels that assume channel counts or rows divide by the vector or tile width."""
    half = np.float16
    x = g.input("x", g.normal(1, 3, 11, 13, dtype=half))
    stem = g.op("Conv", x, g.weight(7, 3, 3, 3, dtype=half), g.weight(7, dtype=half), strides=[2, 2])
    head = g.output("head", "Conv", g.op("Relu", stem), g.weight(5, 7, 1, 1, dtype=half))
    g.output("logits", "MatMul", g.op("Reshape", head, g.ints(10, 15)), g.weight(15, 33, dtype=half))


@case
def awkward_tensor_names(g: Graph) -> None:
    """Catches ONNX names pasted into generated code or file names, or colliding once they are cleaned up."""
    dotted, scored = g.input("input.1", g.normal(2, 3)), g.input("input_1", g.normal(2, 3))
    keyword = g.input("float", g.normal(3))
    g.node("Sub", [dotted, scored], ["/encoder/layer.0/Sub_output_0"], name='sub */ "first"\nline\\')
    g.node("Mul", ["/encoder/layer.0/Sub_output_0", g.const([1, 2, 3], name="onnx::Mul_7")], ["42"])
    g.output("/head/logits:0", "Add", "42", keyword)
    g.output('the "best" guess, isn\'t it', "Neg", "42")
    g.output("größe_输出 %s {0}", "Abs", "42")


@case
def outputs_without_computation(g: Graph) -> None:
    """Catches outputs left unwritten because they are an input, a constant or a copy of another output."""
    x = g.input("x", g.normal(2, 3))
    g.input("unused", g.normal(4))
    g.outputs += [x, g.const(g.normal(4), name="anchors")]
    g.output("x_copy", "Identity", x)
    g.output("x_shape", "Shape", x)
    g.output("literal", "Constant", value_floats=[1.5, -2.0])
    g.output("y", "Relu", x)
    g.output("y_recomputed", "Relu", x)
    g.output("y_flat", "Reshape", "y", g.ints(-1))


def run_onnxruntime(model: onnx.ModelProto, feeds: dict[str, Array]) -> dict[str, Array]:
    """Run the model on the CPU with graph optimisations disabled."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    runtime = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = list(dict.fromkeys(output.name for output in model.graph.output))
    return dict(zip(names, runtime.run(names, feeds), strict=True))


def assert_same(actual: Array, expected: Array, label: str) -> None:
    """Raise AssertionError unless the two arrays agree, as the module docstring defines it."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(f"{label}: {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    tolerance = TOLERANCE.get(expected.dtype.name)
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
    else:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def build(name: str) -> tuple[onnx.ModelProto, dict[str, Array], dict[str, Array]]:
    """Return the checked model of a case, its inputs and its cross-checked outputs."""
    g = Graph(name)
    CASES[name](g)
    draft = g.model([helper.make_empty_tensor_value_info(output) for output in g.outputs])
    results = run_onnxruntime(draft, g.feeds)
    model = g.model([value_info(output, results[output]) for output in g.outputs])
    onnx.checker.check_model(model, full_check=True)

    expected = run_onnxruntime(model, g.feeds)
    second_opinion = dict(g.by_spec)
    if remaining := [output for output in expected if output not in second_opinion]:
        with np.errstate(all="ignore"):
            values: Any = ReferenceEvaluator(model).run(remaining, g.feeds)
        second_opinion.update(zip(remaining, values, strict=True))
    for output, value in expected.items():
        assert_same(value, np.asarray(second_opinion[output]), f"{name}: {output}")
    return model, g.feeds, expected
