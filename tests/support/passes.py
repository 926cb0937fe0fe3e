"""Runs graph passes in a test, and checks that they keep a graph's meaning."""

from collections import Counter

import numpy as np

from mlcc.ir import Builder, DType, interpret, ops, verify
from mlcc.ir import index as ix
from mlcc.ir.printer import format_scalar
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.pipeline import canonicalise

SEQUENCE = ix.size("seq", 1, 5, 12)


class Case(Builder):
    """A builder that also draws seeded weights and feeds."""

    def __init__(self):
        super().__init__()
        self.rng, self.feeds = np.random.default_rng(0), {}

    def normal(self, *shape, dtype=DType.FLOAT32):
        return np.asarray(self.rng.standard_normal([ix.concrete(extent) for extent in shape])).astype(dtype.numpy)

    def fed(self, *shape, value=None, dtype=DType.FLOAT32):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.normal(*shape, dtype=dtype) if value is None else np.asarray(value, dtype.numpy)
        return self.input(name, dtype, shape or self.feeds[name].shape)

    def weight(self, *shape, scale=0.3, dtype=DType.FLOAT32):
        return self.constant(self.normal(*shape) * scale, dtype)

    def relu(self, x):
        return self.call("maximum", x, self.constant(0, x.dtype))

    def linear(self, x, width, bias=True):
        product = self.matmul(x, self.weight(x.shape[-1], width, dtype=x.dtype))
        return self.call("add", product, self.weight(width, dtype=x.dtype)) if bias else product

    def channels_last(self, op, x, *others):
        """Applies a windowed operator to a channels-first tensor, as the importer does."""
        return self.move_axis(self.add(op, self.move_axis(x, 1, -1), *others), -1, 1)

    def conv(self, x, filters, taps=3, bias=True):
        op = ops.Conv((ops.Window(taps, before=taps // 2, after=taps // 2),) * 2)
        weights = self.move_axis(self.weight(filters, x.shape[1], taps, taps, scale=0.1), 1, -1)
        return self.channels_last(op, x, weights, *([self.weight(filters)] if bias else []))

    def mean(self, x, axes):
        return self.map(lambda total: total / ix.product(x.shape[axis] for axis in axes), self.reduce("add", x, axes))

    def norm(self, x, axes=(-1,)):
        centred = self.call("subtract", x, self.mean(x, axes))
        variance = self.mean(self.call("power", centred, self.constant(2, x.dtype)), axes)
        return self.call("divide", centred, self.call("sqrt", self.map(lambda value: value + 1e-5, variance)))

    def graph(self, *outputs):
        return drop_dead_nodes(self.finish({f"y{number}": node for number, node in enumerate(outputs)}))

    def check(self, *outputs, run=canonicalise, tolerance=1e-5):
        """The graph after `run`, which must be valid and give the same outputs, with NaN in the same places."""
        before = self.graph(*outputs)
        expected = interpret(before, self.feeds)
        after = run(before)
        verify(after)
        assert_same_outputs(interpret(after, self.feeds), expected, tolerance)
        return after


def assert_same_outputs(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape)
        if DType.of(wanted.dtype).is_float:
            np.testing.assert_allclose(actual[name].astype(float), wanted.astype(float), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(actual[name], wanted)


def counts(graph):
    """How many nodes of each operator there are, inputs and constants aside."""
    return dict(Counter(node.op.name for node in graph.nodes if not isinstance(node.op, ops.Stored)))


def nodes_of(graph, kind):
    return [node for node in graph.nodes if isinstance(node.op, kind)]


def only(graph, kind):
    (node,) = nodes_of(graph, kind)
    return node


def formula(node):
    return format_scalar(node.op.score if isinstance(node.op, ops.Attention) else node.op.expression)
