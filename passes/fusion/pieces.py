"""Finds what can be written in place: the parts of a concatenation, and the updates of a state."""

from __future__ import annotations

from collections.abc import Container

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir.ops.base import replaced
from mlcc.passes.fusion.prologues import only_moves
from mlcc.plan.groups import Piece


def pieces_of(whole: Node, computed: Container[Node]) -> list[Piece]:
    """The parts that have elements. A nested concatenation is taken apart too, unless it is `computed` anyway."""

    def split(node: Node, corner: ix.Shape) -> list[Piece]:
        if not isinstance(node.op, ops.Concat) or node in computed:
            return [] if 0 in node.shape else [Piece(node, whole, corner)]
        pieces, axis = [], node.op.axis
        for part in node.inputs:
            pieces += split(part, corner)
            corner = replaced(corner, axis, corner[axis] + part.shape[axis])
        return pieces

    return split(whole, (0,) * whole.rank)


def updates_behind(reader: Node) -> list[Node]:
    """Those that the node reads, through whatever only moves data."""
    found, pending = [], list(reversed(reader.inputs))
    while pending:
        if isinstance((node := pending.pop()).op, ops.Update):
            found.append(node)
        elif only_moves(node) and not isinstance(node.op, ops.Concat):
            pending += node.inputs
    return found
