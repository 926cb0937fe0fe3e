"""The order in which nodes are given to kernels, and so that of the launches."""

from __future__ import annotations

from collections.abc import Container, Mapping

from mlcc.ir import Graph, Node
from mlcc.passes.common.products import expands

_LONG_WAIT = 8  # In products, one after another.


def breadth_first(graph: Graph, products: Container[Node]) -> list[Node]:
    """Sibling products become neighbours, which can overlap, and a sum of branches joins the longest branch.

    A product that expands its operands is put off if its result would only wait, as a backward pass's scores would.
    """
    depths = _depths(graph, products, {})
    if any(map(expands, graph.nodes)):
        needed = _when_needed(graph, depths)
        late = {x: needed[x] for x in graph.nodes if expands(x) and needed[x] - depths[x] >= _LONG_WAIT}
        depths = _depths(graph, products, late)
    return sorted(graph.nodes, key=depths.__getitem__)


def _depths(graph: Graph, products: Container[Node], least: Mapping[Node, int]) -> dict[Node, int]:
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        deepest = max((depths[operand] for operand in node.inputs), default=0)
        depths[node] = max(deepest + (node in products), least.get(node, 0))
    return depths


def _when_needed(graph: Graph, depths: Mapping[Node, int]) -> dict[Node, int]:
    """The depth just before each node, or what follows from it at once, meets something that comes later."""
    needed: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        own = depths[node]
        uses = [needed[user] if depths[user] == own else depths[user] - 1 for user in graph.users[node]]
        needed[node] = own if node in graph.results else min(uses, default=own)
    return needed
