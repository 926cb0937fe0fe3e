"""Hand-written moves and costs, to test the search apart from the generators and the estimates."""

from dataclasses import dataclass

import numpy as np

from mlcc.ir import ops, rewrite
from mlcc.passes.search.moves import Move
from mlcc.passes.search.rounds import Budget
from tests.support.passes import Case

BUDGET = Budget(steps=200, window_steps=range(1, 40), steps_per_us=100, depth=3, rounds=4, contenders=4)


class Named(Case):
    """Each product is a node of its own in the imagined file."""

    def product(self, x, width):
        self.origins = (f"product{len(self.nodes)}",)
        return self.add(ops.MatMul(), x, self.weight(x.shape[-1], width))

    def layer(self, x, width):
        return self.call("tanh", self.product(x, width))

    def convolution(self, x, filters, taps):
        self.origins = (f"conv{len(self.nodes)}",)
        op = ops.Conv((ops.Window(taps, before=taps // 2, after=taps // 2),) * 2)
        return self.add(op, x, self.weight(filters, taps, taps, x.shape[-1], scale=0.1))


@dataclass(frozen=True)
class FakeKernel:
    key: object
    time_us: float
    measured: bool = False
    overlaps: bool = False
    measurement_error: float = 0.01
    least_us: float = 0.0
    estimate: float | None = None

    @property
    def family(self):
        return self.key

    @property
    def estimate_us(self):
        return self.time_us if self.estimate is None else self.estimate


def priced(price):
    """A cost function with one kernel for each product, which `price` makes from the shape of its weights."""
    return lambda graph: [price(node.inputs[1].shape) for node in products(graph)]


def products(graph):
    return [node for node in graph.nodes if isinstance(node.op, ops.MatMul | ops.Conv)]


def replacing(graph, build):
    """`build` maps nodes to functions of the rewriter and the node's copy."""
    return lambda: rewrite(graph, lambda b, node: build[b.original](b, node) if b.original in build else None)


def widen(graph):
    """Gives a matrix product one more column, of zeros, and slices it off again."""

    def build(b, node):
        x, weights = node.inputs
        wider = b.add(ops.MatMul(), x, b.constant(np.pad(weights.array, ((0, 0), (0, 1)))))
        return b.slice(wider, 1, 0, node.shape[1])

    for node in products(graph):
        name, signature = f"widen@{node.origins[-1]}", f"widen{node.inputs[1].shape}"
        yield Move("mutation", name, node.origins, signature, replacing(graph, {node: build}))
