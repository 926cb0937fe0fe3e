"""Each operator states its maths twice, for NumPy and as an expression. The two must agree."""

import numpy as np
import pytest

from mlcc.errors import InternalError, ShapeError
from mlcc.ir import Builder, DType, Graph, interpret, ops, verify
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, grid
from mlcc.ir.interpreter import evaluate_node
from mlcc.ir.printer import format_graph

RNG = np.random.default_rng(0)
WINDOWS = (ops.Window(3, 2, 1, 1, 2), ops.Window(2, 1, 2, 0, 1))


def normal(b, *shape):
    return b.constant(RNG.standard_normal(shape), DType.FLOAT32)


def integers(b, limit, *shape):
    return b.constant(RNG.integers(-limit, limit, shape))


def attention(b):
    score = sc.where(sc.argument(1, DType.BOOL), sc.argument(0, DType.FLOAT32) * 0.5, -np.inf)
    mask = b.constant(np.tril(np.ones((1, 4, 5), bool), -1))
    return b.add(ops.Attention(score, True), normal(b, 2, 4, 3), normal(b, 1, 5, 3), normal(b, 2, 5, 2), mask)


CASES = {
    "elementwise": lambda b: b.map(lambda x, y: sc.call("erf", x) * y - 1, normal(b, 3, 1), normal(b, 2, 1, 4)),
    "generate": lambda b: b.generate((3, 4), lambda row, column: sc.holds([row - column])),
    "reshape": lambda b: b.reshape(normal(b, 4, 6), (3, 8)),
    "transpose": lambda b: b.transpose(normal(b, 2, 3, 4), (2, 0, 1)),
    "slice": lambda b: b.slice(normal(b, 3, 9), 1, 7, 3, -2),
    "broadcast": lambda b: b.broadcast(normal(b, 3, 1), (2, 3, 4)),
    "pad": lambda b: b.pad(normal(b, 1, 4), [(1, 2), (-1, 1)], 7),
    "concat": lambda b: b.concat([normal(b, 2, 1), normal(b, 2, 0), normal(b, 2, 3)], 1),
    "take": lambda b: b.take(normal(b, 2, 5, 3), integers(b, 9, 2, 4), 1),
    "scatter": lambda b: b.add(ops.Scatter((0, None)), normal(b, 3, 4), normal(b, 2, 6), integers(b, 4, 2, 6)),
    "scatter_add": lambda b: b.add(
        ops.Scatter((None, 1), "add"), normal(b, 3, 4), normal(b, 5, 4), integers(b, 3, 5, 1)
    ),
    "reduce": lambda b: b.reduce("maximum", normal(b, 2, 3, 4), (0, 2)),
    "scan": lambda b: b.add(ops.Scan("add", 1), normal(b, 2, 5)),
    "search": lambda b: b.add(
        ops.Search(),
        b.constant([[-1, 2, 2, 3, np.nan], [0, 0, 0, 1, 5]], DType.FLOAT32),
        b.constant([[-2, 2, 4, np.nan], [0, 0.5, 5, np.nan]], DType.FLOAT32),
    ),
    "sort": lambda b: b.add(ops.Sort(1, 4, True), b.constant([[1, np.nan, 3, 1, 3, -2]], DType.FLOAT32)),
    "merge": lambda b: b.add(ops.Merge(0, 8, False, 3), b.constant([1, 3, np.nan, 1, 2, 3, -2, 0], DType.FLOAT32)),
    "moments": lambda b: b.add(ops.Moments(), normal(b, 3, 64)),
    "matmul": lambda b: b.matmul(normal(b, 2, 1, 3, 4), normal(b, 5, 4, 2)),
    "conv": lambda b: b.add(ops.Conv(WINDOWS, 2), normal(b, 2, 5, 6, 4), normal(b, 6, 3, 2, 2), normal(b, 6)),
    "pool": lambda b: b.add(ops.Pool("maximum", WINDOWS), normal(b, 1, 5, 6, 2)),
    "batch_norm": lambda b: b.add(ops.BatchNorm(9.0), normal(b, 2, 3), *(normal(b, 3) for _ in range(4))),
    "attention": attention,
}


@pytest.mark.parametrize("name", CASES)
def test_expression_agrees_with_reference(name):
    node = CASES[name](Builder())
    arrays = [
        operand.array if operand.array is not None else evaluate_node(operand, [operand.inputs[0].array])
        for operand in node.inputs
    ]
    tensors = [
        ops.Tensor(
            operand.type,
            lambda index, operand=operand, buffer=buffer: sc.load(
                operand.dtype, buffer, ix.flatten(index, operand.shape)
            ),
        )
        for buffer, operand in enumerate(node.inputs)
    ]
    axes = ix.axes_of(node.shape)
    evaluator = Evaluator({}, grid(axes, node.shape), buffers=[array.ravel() for array in arrays])
    expected = evaluate_node(node, arrays)
    assert expected.shape == node.shape
    actual = np.broadcast_to(evaluator.scalar(node.op.element(tensors, axes)), node.shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("batch, length", [(2, 5), (ix.size("batch", 1, 2, 8), ix.size("seq", 1, 5, 64))])
def test_head_split_composes_inverts_and_cancels(batch, length):
    b = Builder()
    x = b.input("x", DType.FLOAT32, (batch * length, 12))
    split = b.reshape(x, (batch, length, 3, 4))
    heads = b.transpose(split, (0, 2, 1, 3))
    view = heads.op.after(split.op)
    inverse = view.inverse(x.shape)
    assert inverse.after(view).is_reshape_of(x.shape)
    assert view.after(inverse).is_reshape_of(heads.shape)
    values = RNG.standard_normal((10, 12), np.float32)
    np.testing.assert_array_equal(view.reference([values], {}), values.reshape(2, 5, 3, 4).transpose(0, 2, 1, 3))


def test_views_that_drop_or_repeat_elements_have_no_inverse():
    b = Builder()
    x = normal(b, 4, 2)
    assert b.view(x, (4, 2), lambda row, column: (row // 2, column)).op.inverse(x.shape) is None
    assert b.slice(x, 0, 1, 2).op.inverse(x.shape) is None


def test_transposed_weights_are_not_copied():
    b = Builder()
    weights = normal(b, 4, 6)
    assert np.shares_memory(b.transpose(weights, (1, 0)).op.reference([weights.array], {}), weights.array)


def test_mismatched_shapes_are_refused():
    b = Builder()
    with pytest.raises(ShapeError, match="inner dimensions"):
        b.matmul(normal(b, 2, 3), normal(b, 4, 2))


def test_a_graph_runs_prints_and_verifies():
    b = Builder()
    graph = b.finish({"y": b.softmax(b.input("x", DType.FLOAT16, (ix.size("n", 1, 2, 4), 2)))})
    verify(graph)
    np.testing.assert_array_equal(interpret(graph, {"x": np.zeros((3, 2), np.float16)})["y"], np.full((3, 2), 0.5))
    assert "%2: float32[n, 2] = Elementwise {expression: exp((x0 - x1))} (%0, %1)" in format_graph(graph)
    with pytest.raises(InternalError, match="before its input"):
        verify(Graph(graph.inputs, graph.outputs, graph.nodes[::-1]))
