"""Every rank's procedure gives the whole model's results, on the interpreter, whatever the plan."""

import random
from contextlib import suppress

import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.importer import import_model
from mlcc.ir import Graph, Node, interpret
from mlcc.ir.mesh import Mesh
from mlcc.options import Options
from mlcc.passes.sharding.choosing import Planner
from mlcc.passes.sharding.costs import Costs
from mlcc.passes.sharding.flow import Flow
from mlcc.targets.backend import find_backend
from tests.support import procedures
from tests.support.random_graphs import random_graph
from tests.support.ranks import interpret_ranks
from tests.support.suites import first_quick

MESHES = [
    Mesh(replicas=2), Mesh(shards=2), Mesh(replicas=3), Mesh(shards=3), Mesh(2, micro_batches=2), Mesh(shards=4),
    Mesh(3, 2, 1, 3), Mesh(2, 2, 2, 2),
]  # fmt: skip


@pytest.fixture
def whims(monkeypatch):
    """Any tensor is a weight and any strategy may be the cheapest, so that every collective gets its turn."""
    draw = random.Random(0).random
    monkeypatch.setattr(Flow, "weights", property(lambda flow: dict.fromkeys(flow.nodes)))
    monkeypatch.setattr("mlcc.passes.sharding.tensors._SMALL_WEIGHT", float("inf"))
    monkeypatch.setattr(Costs, "node_us", lambda *_: 100 * draw())


def with_names(graph):
    copies = {}
    for number, node in enumerate(graph.nodes):
        copies[node] = Node(node.op, tuple(map(copies.get, node.inputs)), node.type, (f"node {number}",))
    inputs, outputs = ({name: copies[x] for name, x in ports.items()} for ports in (graph.inputs, graph.outputs))
    return Graph(inputs, outputs, tuple(copies.values()))


def check(graph, mesh, feeds):
    expected = interpret(graph, feeds)
    plan = Planner(graph, Options(), find_backend("sm_90")).plan(mesh)
    for outputs in interpret_ranks(graph, plan, feeds):
        for name, array in expected.items():
            assert (outputs[name].dtype, outputs[name].shape) == (array.dtype, array.shape)
            np.testing.assert_allclose(outputs[name], array, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", first_quick(range(600), 24))
def test_random_graphs(seed, whims):
    graph, feeds = random_graph(seed)
    check(with_names(graph), MESHES[seed % len(MESHES)], feeds)


@pytest.mark.slow
@pytest.mark.parametrize("name", procedures.CASES)
def test_branches_loops_and_sizes_from_data(name, whims):
    case = procedures.CASES[name]
    graph = import_model(case.model, case.options).graph
    for feeds in case.all_feeds:
        with suppress(InputError):  # The model refuses those itself.
            check(graph, MESHES[-1], feeds)
