"""Variable sizes through long chains of layers, each of which uses its input's size more than once."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from mlcc.building import analyse
from mlcc.importer import import_model
from mlcc.ir import index as ix
from mlcc.ir import interpret
from mlcc.ir.printer import format_graph
from mlcc.options import DimensionRange, Options, Precision
from tests.support.execution import backend_for, load_executable, relative_error, run_model
from tests.support.tricky_models import Graph, run_onnxruntime

INT64_MAX = 2**63 - 1


def sliced(g, x, start, end, step=1):
    return g.op("Slice", x, g.ints(start), g.ints(end), g.ints(2), g.ints(step))


def doubled(g, x):
    return g.op("Resize", x, "", g.const([1, 1, 2]))


def pooled(g, x, **attributes):
    return g.op("MaxPool", x, **attributes)


def first_half(g, x):
    g.node("Split", [x], halves := [f"{x}_first", f"{x}_second"], axis=2, num_outputs=2)
    return halves[0]


def padded_by_shape(g, x):
    """SAME padding as PyTorch ports of TensorFlow models export it: arithmetic on the shape, and then a Pad."""
    length = g.op("Slice", g.op("Shape", x), g.ints(2), g.ints(3))
    steps = g.op("Div", g.op("Sub", length, g.ints(1)), g.ints(2))
    total = g.op("Max", g.op("Sub", g.op("Add", g.op("Mul", steps, g.ints(2)), g.ints(3)), length), g.ints(0))
    before = g.op("Div", total, g.ints(2))
    pads = g.op("Concat", g.ints(0, 0), before, g.ints(0, 0), g.op("Sub", total, before), axis=0)
    return g.op("Conv", g.op("Pad", x, pads), g.weight(2, 2, 3), strides=[2])


LAYERS = {
    "pad_by_shape": lambda g, x: g.op("Pad", doubled(g, padded_by_shape(g, x)), g.ints(0, 0, 1, 0, 0, 0)),
    "shrinking_pad_by_shape": padded_by_shape,
    "reflect": lambda g, x: sliced(g, g.op("Pad", x, g.ints(0, 0, 1, 0, 0, 1), mode="reflect"), 0, 200),
    "split": lambda g, x: doubled(g, first_half(g, x)),
    "same_conv": lambda g, x: g.op("Conv", doubled(g, x), g.weight(2, 2, 3), strides=[2], auto_pad="SAME_UPPER"),
    "shrinking_conv": lambda g, x: g.op("Conv", x, g.weight(2, 2, 5), strides=[2], auto_pad="SAME_LOWER"),
    "sparse_conv": lambda g, x: g.op("Conv", doubled(g, x), g.weight(2, 2, 2), strides=[3], auto_pad="SAME_UPPER"),
    "ceil_pool": lambda g, x: doubled(g, pooled(g, x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)),
    "average_pool": lambda g, x: g.op(
        "AveragePool", doubled(g, x), kernel_shape=[3], strides=[2], pads=[1, 2], ceil_mode=1
    ),
    "trim": lambda g, x: sliced(g, x, 1, -1),
    "tail": lambda g, x: g.op("Pad", sliced(g, x, -90, INT64_MAX), g.ints(0, 0, 1, 0, 0, 2)),
    "strided_slice": lambda g, x: doubled(g, sliced(g, x, 1, 150, 2)),
    "backward_slice": lambda g, x: sliced(g, x, -2, 0, -1),
    "crop": lambda g, x: g.op("Pad", sliced(g, x, 2, 120), g.ints(0, 0, 1, 0, 0, 0)),
    "resize": lambda g, x: g.op("Resize", g.op("Resize", x, "", g.const([1, 1, 1.5])), "", g.const([1, 1, 0.75])),
    "rejoin": lambda g, x: g.op("Add", x, g.op("Concat", sliced(g, x, 4, INT64_MAX), sliced(g, x, 0, 4), axis=2)),
}
OPTIONS = Options(Precision.FP32, dims={"length": DimensionRange(2, 64, 256)})


def chain(name, depth, folder):
    g = Graph(name)
    g.opset = 19
    g.inputs.append(helper.make_tensor_value_info(x := "x", TensorProto.FLOAT, [1, 2, "length"]))
    for _ in range(depth):
        x = g.op("Tanh", LAYERS[name](g, x))
    model = g.model([helper.make_tensor_value_info(x, TensorProto.FLOAT, None)])
    onnx.save(model, path := folder / f"{name}_{depth}.onnx")
    return model, path


def feeds_of(length):
    return {"x": np.random.default_rng(length).standard_normal((1, 2, length), np.float32)}


@pytest.mark.parametrize("name", LAYERS)
def test_a_short_chain_matches_onnxruntime_at_every_kind_of_size(name, tmp_path):
    model, path = chain(name, 3, tmp_path)
    graph = import_model(path, OPTIONS).graph
    for length in (*range(2, 12), 90, 91, 121, 150, 151, 256):
        for output, expected in run_onnxruntime(model, feeds_of(length)).items():
            assert relative_error(interpret(graph, feeds_of(length))[output], expected) < 1e-5, length


@pytest.mark.parametrize("name", LAYERS)
def test_a_size_grows_no_faster_than_the_depth(name, tmp_path):
    def length_of_text(depth):
        (result,) = import_model(chain(name, depth, tmp_path)[1], OPTIONS).graph.outputs.values()
        return len(str(result.type))

    assert length_of_text(32) < 3 * length_of_text(16) + 100


@pytest.mark.parametrize("name", ["shrinking_conv", "shrinking_pad_by_shape"])
def test_memory_is_planned_for_the_size_that_same_padding_gives(name, tmp_path):
    (result,) = import_model(chain(name, 4, tmp_path)[1], OPTIONS).graph.outputs.values()
    assert ix.upper(result.shape[2]) == 256 // 2**4


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("name", "depth"),
    [("backward_slice", 10), *(pytest.param(name, 32, marks=pytest.mark.slow) for name in LAYERS)],
)
def test_a_long_chain_compiles_and_matches(name, depth, tmp_path):
    model, path = chain(name, depth, tmp_path)
    analysis = analyse(path, name, OPTIONS, backend_for())
    assert len(format_graph(analysis.program.graph)) < 2**22

    with load_executable(analysis.program, analysis.backend) as loaded:
        for length in (2, 101, 256):
            found = run_model(loaded, feeds_of(length))
            for output, expected in run_onnxruntime(model, feeds_of(length)).items():
                assert relative_error(found[output], expected) < 1e-4, length


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_variable_axis_agree_with_numpy(step):
    bounds = (-INT64_MAX, -4, -1, 0, 2, 5, INT64_MAX)
    g = Graph("slices")
    g.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 2, "length"]))
    # Going backwards from before the start, ONNX takes the first element and NumPy takes none.
    pairs = [(start, end) for start in bounds for end in bounds if step > 0 or start >= 0]
    names = [sliced(g, "x", start, end, step) for start, end in pairs]
    model = g.model([helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names])
    graph = import_model(model, Options(dims={"length": DimensionRange(0, 4, 8)})).graph

    for length in range(9):
        found = interpret(graph, feeds := feeds_of(length))
        for name, (start, end) in zip(names, pairs, strict=True):
            np.testing.assert_array_equal(found[name], feeds["x"][..., start:end:step], f"{length} {start} {end}")
