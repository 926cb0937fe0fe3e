"""Recognises the work of generating a token: products of a few rows, and attention for a few queries.

Their kernels are short, so a launch costs more than having every block evaluate a small operand for itself.
"""

from __future__ import annotations

from collections.abc import Container

from mlcc.ir import Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.groups import FEW_ROWS, Group, Kind
from mlcc.passes.fusion.operands import is_matrix_work

_FEW_QUERIES = 4
_MANY_READERS = 8
_MOST_LEFT_BYTES = 64 << 10  # It must fit in shared memory on every target, beside some of the weights.
_MOST_LEFT_OPERATIONS = 1 << 17  # For one block: about a microsecond.


def has_few_rows(node: Node) -> bool:
    """Whether the node multiplies one constant matrix by rows so few that each block can hold them all."""
    if not isinstance(node.op, ops.MatMul) or not is_matrix_work(node):
        return False
    left, right = node.inputs
    element_bytes = left.dtype.bytes if left.dtype is right.dtype else 4
    is_small = ix.upper(node.shape[-2]) <= FEW_ROWS and ix.upper(left.type.elements) * element_bytes <= _MOST_LEFT_BYTES
    return right.array is not None and ix.product(node.shape[:-2]) == 1 and is_small


def has_few_queries(node: Node) -> bool:
    return isinstance(node.op, ops.Attention) and is_matrix_work(node) and ix.upper(node.shape[-2]) <= _FEW_QUERIES


def affordable_cost(left: Node) -> int:
    """The scalar operations that each element of a few-row product's left operand may take."""
    return _MOST_LEFT_OPERATIONS // max(ix.upper(left.type.elements), 1)


def normalises_rows(group: Group, left: Node) -> bool:
    """Whether the group that computes `left` reduces over just the rows of it, as a norm or a softmax does."""
    if group.kind is not Kind.ROWS or left.type.elements != ix.product(group.shape):
        return False
    axes = [ix.axes_of(group.shape)[axis] for axis in group.reduced]
    stays_in_row = not any(ix.depends_on(one, *axes) for one in group.places[left][:-1])
    return stays_in_row and ix.product(group.shape[axis] for axis in group.reduced) == left.shape[-1]


def shared_by_layers(graph: Graph, queries: Node, lazy: Container[Node]) -> list[Node]:
    """The formulas behind the queries that many layers would each evaluate, such as the angles of a rotation."""
    found: dict[Node, None] = {}
    stack = [queries]
    while stack:
        if (node := stack.pop()) in lazy and len(graph.users.get(node, ())) >= _MANY_READERS:
            found[node] = None
        elif node in lazy:
            stack += node.inputs
    return list(found)


def read_in_place(graph: Graph) -> set[Node]:
    """The nodes that only append to a cache or repeat its heads, on the way into attention for a few queries.

    They are larger than their inputs, but the kernel evaluates those just once.
    """
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if has_few_queries(node) or node in found:
            operands = node.inputs[1:3] if has_few_queries(node) else node.inputs
            found.update(one for one in operands if _only_moves(one))
    return found


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, ops.View | ops.Concat) or (isinstance(node.op, ops.Elementwise) and node.op.is_copy)
