"""Decides which members of each group are written to memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlcc.ir import Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.groups import Group

_MOST_RECOMPUTED_COST = 4


def formula_cost(node: Node) -> int:
    """Roughly the scalar operations in one element of a node that can be lazy."""
    if isinstance(node.op, ops.Elementwise | ops.Generate):
        return max(1, sum(isinstance(one, sc.Call) for one in sc.walk(node.op.expression)))
    return len(node.inputs)


def choose_stored(
    groups: Sequence[Group], owner: Mapping[Node, Group], required: Mapping[Node, Group]
) -> dict[Node, Group]:
    """The required nodes, and those that later groups read. A view is read through, and not stored for that."""
    stored = dict(required)
    roots: dict[Group, list[Node]] = {group: [piece.node for piece in group.pieces] for group in groups}
    for node in required:
        if node in owner:
            roots[owner[node]].append(node)
    for group in reversed(groups):  # By the time a group is reached, all that is wanted of it is known.
        seen, stack = set(), list(roots[group])
        while stack:
            node = stack.pop()
            if node in seen:
                continue
            seen.add(node)
            writer = stored.get(node) or (None if isinstance(node.op, ops.View) else owner.get(node))
            if writer is None or writer.order >= group.order:
                stack += group.operands if node is group.anchor and group.operands else node.inputs
            elif node not in stored:
                stored[node] = writer
                roots[writer].append(node)
    for node in [node for node in stored if node not in required]:
        if _is_cheaper_to_recompute(node, stored):
            del stored[node]
    return stored


def _is_cheaper_to_recompute(node: Node, stored: Mapping[Node, Group]) -> bool:
    """A norm's square, say, when the value that it squares is stored anyway."""
    if not isinstance(node.op, ops.Elementwise) or len(node.inputs) > 1 or formula_cost(node) > _MOST_RECOMPUTED_COST:
        return False
    source = node.inputs[0]
    while isinstance(source.op, ops.View) and source not in stored:
        source = source.inputs[0]
    # The source must stay stored itself, so only one that could not be recomputed in turn will do.
    could_go = isinstance(source.op, ops.Elementwise) and len(source.inputs) == 1
    return stored.get(source) is stored[node] and not (could_go and source.inputs[0] in stored)
