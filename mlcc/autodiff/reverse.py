"""Visits a graph from its result back to its sources, and adds up the gradients that meet at each node."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from mlcc.autodiff.expansions import expansion
from mlcc.autodiff.rules import RULES, softmax_gradient, softmax_of
from mlcc.errors import ModelError
from mlcc.ir import Builder, Node, ops
from mlcc.ir.graph import merged_origins

_LONGEST_PATH = 8  # That a message shows.
_OBSTACLES = {
    ops.Fetch: "it is in a branch or a loop that cannot be made straight-line code",
    ops.Custom: "it is a plugin's kernel",
}


def gradients(b: Builder, result: Node, seed: Node, sources: Collection[Node]) -> dict[Node, Node]:
    """Adds to the builder, which has made all the nodes so far, the gradient of `sum(result * seed)` for each source.

    Each is in its source's arithmetic type. One that nothing flows back to is left out. Nodes that lie between no
    source and the result get no work.
    """
    return _backwards(b, list(b.nodes), result, seed, sources)


def _backwards(
    b: Builder, nodes: Sequence[Node], result: Node, seed: Node, sources: Collection[Node]
) -> dict[Node, Node]:
    varies = set(sources)
    for node in nodes:
        if node.dtype.is_float and not varies.isdisjoint(node.inputs):
            varies.add(node)

    totals = {result: seed}
    readers: dict[Node, Node] = {}  # One for each node, on its way to the result.
    for node in reversed(nodes):
        if node in totals and node in varies and node not in sources:
            b.origins = node.origins
            try:
                for operand, part in _of_inputs(b, node, totals.pop(node), varies):
                    wide = b.cast(part, operand.dtype.arithmetic)
                    totals[operand] = b.call("add", totals[operand], wide) if operand in totals else wide
                    readers[operand] = node
            except ModelError as error:
                raise _no_gradient(node, error, readers) from error
    return {source: totals[source] for source in sources if source in totals}


def _of_inputs(b: Builder, node: Node, g: Node, varies: Collection[Node]) -> Iterator[tuple[Node, Node]]:
    first_new = len(b.nodes)
    if softmax := softmax_of(node):
        yield softmax[0], softmax_gradient(b, node, softmax[1], g)
    elif spelled_out := expansion(b, node):
        wanted = dict.fromkeys(operand for operand in node.inputs if operand in varies)
        yield from _backwards(b, b.nodes[first_new:], spelled_out, g, wanted).items()
    elif rule := RULES.get(type(node.op)):
        for position, operand in enumerate(node.inputs):
            if operand in varies and (part := rule(b, node, g, position)):
                yield operand, part
    else:
        raise ModelError(_OBSTACLES.get(type(node.op), f"{node.op.name} has none"))


def _no_gradient(node: Node, cause: ModelError, readers: Mapping[Node, Node]) -> ModelError:
    path = [node]
    while path[-1] in readers:
        path.append(readers[path[-1]])
    names = [*map(repr, merged_origins(path))] or [node.op.name]
    shown = names if len(names) <= _LONGEST_PATH else [*names[: _LONGEST_PATH - 2], "...", names[-1]]
    return ModelError(
        f"there is no gradient through {names[0]}: {cause.message}",
        found=f"the path {' -> '.join(shown)}",
        hint=cause.hint or "leave what comes before it out of --wrt",
    )
