"""Checks a graph's invariants, so that a faulty pass is named before it can give a wrong answer."""

from __future__ import annotations

from weakref import WeakSet

from mlcc.errors import InternalError, ShapeError
from mlcc.ir.graph import Graph, Node
from mlcc.ir.ops import Input

_well_typed: WeakSet[Node] = WeakSet()  # Nodes are immutable, and most survive a pass.


def verify(graph: Graph, after: str = "import") -> None:
    """Raises `InternalError` unless nodes are unique, ordered and well typed, and the interface is in the graph."""

    def fail(problem: str, node: Node) -> InternalError:
        return InternalError(f"invalid graph after {after}: {problem}", found=f"{node} from {list(node.origins)}")

    seen: set[Node] = set()
    for node in graph.nodes:
        if node in seen or not seen.issuperset(node.inputs):
            raise fail("a node is repeated, or comes before its input", node)
        seen.add(node)
        if isinstance(node.op, Input) and graph.inputs.get(node.op.label) is not node:
            raise fail("an input is not declared", node)
        if node not in _well_typed:
            if problem := _type_problem(node):
                raise fail(problem, node)
            _well_typed.add(node)
    for node in (*graph.inputs.values(), *graph.outputs.values()):
        if node not in seen:
            raise fail("an input or output is missing from the nodes", node)


def _type_problem(node: Node) -> str | None:
    try:
        inferred = node.op.infer([operand.type for operand in node.inputs])
    except ShapeError as error:
        return str(error)
    exact = node.op.only_moves_data
    same_dtype = inferred.dtype is node.dtype if exact else inferred.dtype.arithmetic is node.dtype.arithmetic
    return None if same_dtype and inferred.shape == node.shape else f"the type should be {inferred}"
