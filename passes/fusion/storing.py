"""Decides which members of each group are written to memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.groups import Group

_MOST_RECOMPUTED_COST = 4


def formula_cost(node: Node) -> int:
    """Roughly the scalar operations in one element of a node that can be lazy."""
    if isinstance(node.op, ops.Elementwise | ops.Generate):
        return max(1, sum(isinstance(value, sc.Call) for value in sc.walk(node.op.expression)))
    return len(node.inputs)


def index_growth(node: Node) -> int:
    """The most times that a view spells out one of its indices, as a reshape does in each quotient and remainder."""
    if not isinstance(node.op, ops.View):
        return 2 if isinstance(node.op, ops.Gather) else 1  # A gather nests the index in a lookup.
    spelled = " ".join(map(ix.key_of, node.op.indices))
    return max([1, *(spelled.count(atom.key) for atom in map(ix.as_atom, ix.axes_of(node.shape)) if atom)])


def choose_stored(
    groups: Sequence[Group], owner: Mapping[Node, Group], required: Mapping[Node, Group]
) -> dict[Node, Group]:
    """The required nodes, and those that later groups read. A view is read through, and not stored for that."""
    stored = dict(required)
    roots: dict[Group, list[Node]] = {group: [x for piece in group.pieces for x in piece.reads] for group in groups}
    for node in required:
        if node in owner:
            roots[owner[node]].append(node)

    for group in reversed(groups):  # By the time a group is reached, all that is wanted of it is known.
        for node in _loaded_by(group, roots[group], owner, stored):
            if node not in stored:
                stored[node] = owner[node]
                roots[owner[node]].append(node)

    for node in [node for node in stored if node not in required]:
        if _is_cheaper_to_recompute(node, stored):
            del stored[node]
    return stored


def _loaded_by(
    group: Group, roots: Sequence[Node], owner: Mapping[Node, Group], stored: Mapping[Node, Group]
) -> Iterator[Node]:
    """What the group needs from earlier ones. Only its prologue, and not its epilogue, recomputes a norm."""
    seen = set()
    stack = [(node, False) for node in roots]
    while stack:
        node, in_prologue = step = stack.pop()
        if step in seen:
            continue
        seen.add(step)

        writer = stored.get(node) or (None if isinstance(node.op, ops.View) else owner.get(node))
        is_recomputed = in_prologue and writer in group.prologues and node not in stored
        if writer and writer.order < group.order and not is_recomputed:
            yield node
        elif node in group.products:
            stack += [(operand, True) for operand in group.operands]
        else:
            stack += [(operand, in_prologue) for operand in node.inputs]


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
