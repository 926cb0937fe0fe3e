"""Windows stand for their part of a graph: in meaning, and in the kernels that they compile to."""

from collections import Counter

import pytest

from mlcc.costing import Costing
from mlcc.ir import DType, Graph, Node, ops
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import canonicalise
from mlcc.passes.search.costs import total_us
from mlcc.passes.search.rounds import tidy
from mlcc.passes.search.structure import structure
from mlcc.passes.search.windows import cut_windows, splice
from mlcc.schedules.database import Database
from mlcc.schedules.tasks import Task
from tests.support.backends import BACKEND, lower_for
from tests.support.passes import SEQUENCE
from tests.support.search import Named, products


def blocks(b, count, rows=16, x=None):
    x = x or b.fed(rows, 32)
    for _ in range(count):
        x = b.norm(b.call("add", x, b.product(b.layer(x, 64), 32)))
    return x


def branches(b):
    x = b.relu(b.convolution(b.fed(1, 8, 8, 8), 16, 3))
    left = b.relu(b.convolution(b.relu(b.convolution(x, 8, 1)), 8, 3))
    return b.convolution(b.concat([left, b.relu(b.convolution(x, 24, 3)), x], -1), 8, 1)


def embedded(b, vocabulary, tokens=24, normed=False):
    """Mixed precision narrows a large table, and leaves a small one wide."""
    x = b.take(b.weight(vocabulary, 32), b.fed(value=range(tokens), dtype=DType.INT64), 0)
    return blocks(b, 3, x=b.norm(x) if normed else x)


GRAPHS = {
    "blocks": lambda b: blocks(b, 3),
    "variable": lambda b: blocks(b, 2, SEQUENCE),
    "branches": branches,
    "large embedding": lambda b: embedded(b, 1 << 15),
    "large embedding, normed": lambda b: embedded(b, 1 << 15, normed=True),
    "large embedding, one token": lambda b: embedded(b, 1 << 15, tokens=1),
    "small embedding": lambda b: embedded(b, 50),
    "small embedding, normed": lambda b: embedded(b, 50, normed=True),
}


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.TF32])
@pytest.mark.parametrize("name", GRAPHS)
def test_costs_are_those_of_the_real_kernels(name, precision):
    b, options = Named(), Options(precision, level=1)
    graph = canonicalise(b.graph(GRAPHS[name](b)))
    cost, program = Costing(options, Database.load(BACKEND)), lower_for(graph, options)
    problems = [kernel.problem for kernel in program.plan.kernels]
    assert [kernel.problem for kernel in cost.plan(graph).kernels] == problems
    assert total_us(cost(graph)) == pytest.approx(sum(launch.usual.time_us for launch in program.launches))


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.TF32])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_window_is_costed_as_the_kernels_of_its_part_of_the_graph(name, precision):
    b, options = Named(), Options(precision, level=1)
    graph = canonicalise(b.graph(GRAPHS[name](b)))
    cost = Costing(options, Database.load(BACKEND))
    real = Counter(Task.of(kernel.problem).key for kernel in lower_for(graph, options).plan.kernels)

    costed = [Counter(kernel.key for kernel in cost(window.graph)) for window in cut_windows(graph, BACKEND)]
    assert all(keys <= real for keys in costed)
    assert set().union(*costed) == set(real)


@pytest.mark.parametrize("name", GRAPHS)
def test_splicing_a_window_back_changes_nothing(name):
    b = Named()
    output = GRAPHS[name](b)
    graph = canonicalise(b.graph(output))
    for window in cut_windows(graph, BACKEND):
        spliced = b.check(output, run=lambda _, window=window: splice(graph, [(window, window.graph)]))
        assert structure(tidy(spliced)) == structure(graph)


def test_equal_layers_have_equal_small_windows():
    def windows(count):
        b = Named()
        return cut_windows(canonicalise(b.graph(blocks(b, count))), BACKEND)

    assert len({window.key for window in windows(4)}) == len({window.key for window in windows(12)}) < 8
    assert max(len(products(window.graph)) for window in windows(12)) <= 3


def test_costing_takes_no_memory_for_weights():
    b = Named()
    graph = b.graph(b.product(b.fed(8, 512), 512))
    (kernel,) = Costing(Options(Precision.FP16), Database.load(BACKEND)).plan(graph).kernels[-1:]
    assert [buffer.array.strides[-1] for buffer in kernel.buffers if buffer.array is not None] == [0]


def test_a_cycle_through_the_rest_of_the_graph_is_refused():
    b = Named()
    first = b.layer(b.fed(4, 8), 8)
    around = b.layer(b.layer(b.layer(first, 8), 8), 8)
    second = b.call("tanh", b.product(b.call("sin", first), 8))
    graph = tidy(b.graph(b.call("add", b.product(b.call("add", second, around), 8), first)))
    window = cut_windows(graph, BACKEND)[0]
    later = products(graph)[-1]
    early = next(iter(window.results))
    source = Node(ops.Input("later", later.type), (), later.type)
    copy = Node(ops.Elementwise(sc.argument(0, later.dtype)), (source,), later.type)
    looped = Graph({**window.graph.inputs, "later": source}, {**window.graph.outputs, early: copy}, ())
    window.sources["later"] = later
    assert splice(graph, [(window, looped)]) is None


def test_structure_ignores_order_names_and_weights_but_not_wiring():
    def graph(swapped, crossed=False):
        b = Named()
        x = b.fed(4, 8)
        if swapped:
            right, left = b.layer(x, 8), b.product(x, 8)
        else:
            left, right = b.product(x, 8), b.layer(x, 8)
        return b.graph(b.call("subtract", *((right, left) if crossed else (left, right))))

    assert structure(graph(False)) == structure(graph(True)) != structure(graph(False, crossed=True))
