import itertools

import pytest

from mlcc.ir import interpret, ops
from mlcc.ir.printer import format_graph
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import apply_precision, canonicalise
from tests.support.passes import Case, assert_same_outputs
from tests.support.plans import optimise
from tests.support.random_graphs import random_graph


def network(b, depth):
    x = b.fed(1, 4, 3, 3)
    for _ in range(depth):
        statistics = [b.constant(b.rng.uniform(0.5, 1, 4), x.dtype) for _ in range(4)]
        x = b.relu(b.call("add", x, b.channels_last(ops.BatchNorm(1e-5), b.conv(x, 4), *statistics)))
    return b.graph(x)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_graphs_keep_their_meaning_and_settle(first):
    for seed in range(first, first + 50):
        print("seed", seed)
        graph, feeds = random_graph(seed)
        expected, result = interpret(graph, feeds), canonicalise(graph)
        assert_same_outputs(interpret(result, feeds), expected, 1e-4)
        assert canonicalise(result) is result
        assert_same_outputs(interpret(apply_precision(result, Options(Precision.FP16)), feeds), expected, 3e-2)


def test_random_graphs_cover_every_operator():
    seen = {type(node.op) for seed in range(100) for node in random_graph(seed)[0].nodes}
    others = {"Op", "Stored", "Tensor", "Window", "Update", "Local", "Fetch"}  # These three come after the passes,
    others |= {"Merge", "Moments"}  # and only passes make these.
    others |= {"Custom"}  # It takes a plugin.
    assert {kind.__name__ for kind in seen} == set(ops.__all__) - others


def test_the_records_add_up(b):
    graph = network(b, 3)
    result, records = optimise(graph, Options(Precision.FP16))
    assert [record.name for record in records] == [
        "dce",
        "constant-folding",
        "simplify",
        "cse",
        "conv-bn",
        "merge-elementwise",
        "layout",
        "rows",
        "attention",
        "pick-weights",
        "fold-scales",
        "substitution",
        "requantising",
        "mixed-precision",
    ]
    assert (records[0].nodes_before, records[-1].nodes_after) == (graph.operation_count, result.operation_count)
    assert all(first.nodes_after == second.nodes_before for first, second in itertools.pairwise(records))
    assert [record.nodes_before - record.nodes_after for record in records if record.name == "conv-bn"] == [3]


def test_level_0_only_drops_dead_nodes(b):
    graph = network(b, 1)
    result, records = optimise(graph, Options(level=0))
    assert result is graph
    assert [record.name for record in records] == ["dce"]


def test_the_number_of_runs_does_not_grow_with_depth():
    def runs(depth):
        names = []
        optimise(network(Case(), depth), Options(), lambda name, graph: names.append(name))
        return names

    assert runs(3) == runs(150)


def test_the_same_graph_gives_the_same_text():
    for seed in range(10):
        assert len({format_graph(canonicalise(random_graph(seed)[0])) for _ in range(2)}) == 1
