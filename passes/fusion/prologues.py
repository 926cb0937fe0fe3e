"""Finds, in the graph, what templates have offered to evaluate on the way into their kernels."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping

from mlcc.ir import Builder, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.passes.common.packed import is_packed
from mlcc.passes.common.views import composed, inverse
from mlcc.plan.absorption import Absorption, Prologue
from mlcc.plan.groups import Group, Kind

_MANY_READERS = 8


def reduces_rows_of(group: Group, operand: Node) -> bool:
    """Whether the group that computes `operand` reduces over just the rows of it, as a norm or a softmax does."""
    if group.kind is not Kind.ROWS or operand.type.elements != ix.product(group.shape):
        return False
    reduced = [ix.axes_of(group.shape)[axis] for axis in group.reduced]
    stays_in_row = not any(ix.depends_on(index, *reduced) for index in group.places[operand][:-1])
    return stays_in_row and ix.product(group.shape[axis] for axis in group.reduced) == operand.shape[-1]


def widely_shared(graph: Graph, operands: Iterable[Node], lazy: Container[Node]) -> list[Node]:
    """The formulas behind the operands that many kernels would each evaluate, such as the angles of a rotation."""
    found: dict[Node, None] = {}
    pending = list(operands)
    while pending:
        if (node := pending.pop()) not in lazy or is_packed(node):
            continue
        if len(graph.users.get(node, ())) >= _MANY_READERS:
            found[node] = None
        else:
            pending += node.inputs
    return list(found)


def read_in_place(offers: Mapping[Node, Absorption]) -> set[Node]:
    """The nodes that only move data on the way into an operand that is read once, as when a cache is appended to."""
    pending = [
        (operand, intake)
        for node, offer in offers.items()
        for operand, intake in zip(node.inputs, offer.operands, strict=True)
        if isinstance(intake, Prologue) and intake.reads_once
    ]
    found: set[Node] = set()
    while pending:
        node, intake = pending.pop()
        is_appended = isinstance(node.op, ops.Update) and not node.op.is_indexed and intake.reads_appended
        if node not in found and (only_moves(node) or is_appended):
            found.add(node)
            pending += [(operand, intake) for operand in node.inputs]
    return found


def through_siblings(graph: Graph, operand: Node) -> Iterator[Node]:
    """A view that breaks up the lines of its source, again as a view of each reordering that does not.

    Those are quicker to store. A weight's gradient, say, turns the merged heads that the input's gradient reads.
    """
    if not isinstance(operand.op, ops.View) or _keeps_lines(operand):
        return
    (source,) = operand.inputs
    builder = Builder()
    builder.origins = operand.origins
    for sibling in graph.users.get(source, ()):
        back = inverse(sibling.op, source.shape) if isinstance(sibling.op, ops.View) and _keeps_lines(sibling) else None
        if back and (view := composed(operand.op, back)):
            yield builder.add(view, sibling)


def _keeps_lines(view: Node) -> bool:
    """Whether the last axis of its source runs along its own last axis."""
    assert isinstance(view.op, ops.View)
    return bool(view.rank and view.op.indices) and ix.depends_on(view.op.indices[-1], ix.axes_of(view.shape)[-1])


def only_moves(node: Node) -> bool:
    return isinstance(node.op, ops.View | ops.Concat) or (isinstance(node.op, ops.Elementwise) and node.op.is_copy)
