"""Offers the mutants of a graph's products as moves for the search."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from functools import partial

from mlcc.ir import Graph, Node, Rewriter, rewrite
from mlcc.passes.mutation.patches import boxes
from mlcc.passes.mutation.products import Product, cut
from mlcc.passes.mutation.selection import Finding, find_mutants
from mlcc.passes.search.moves import Move


def moves(graph: Graph, *, effort: int = 1) -> Iterator[Move]:
    """The corrected mutants of each product, named `what@where`. Effort 2 adds to those of effort 1."""
    places: set[str] = set()
    for node, product in cut(graph):
        place = _place(node, places)
        places.add(place)
        layer = repr((product, node.dtype, [(operand.dtype, operand.array is None) for operand in node.inputs]))
        digest = hashlib.sha256(layer.encode()).hexdigest()[:16]
        for finding in find_mutants(product, effort):
            yield Move(
                kind="mutation",
                name=f"{finding.name}@{place}",
                origins=node.origins,
                signature=f"{finding.name}@{digest}",
                apply=partial(mutate, graph, node, product, finding),
                corrected_fraction=finding.corrected_fraction,
                regions=tuple(box for patch in finding.patches for box in boxes(patch)),
            )


def mutate(graph: Graph, target: Node, product: Product, finding: Finding) -> Graph:
    """The graph with the node `target`, which computes `product`, replaced by a corrected mutant."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        return finding.build(rewriter, product, node.inputs, node.dtype) if rewriter.original is target else None

    return rewrite(graph, rule)


def _place(node: Node, taken: set[str]) -> str:
    """The node's first ONNX name in characters that no shell minds, numbered if another product has it too."""
    words = re.findall(r"[A-Za-z0-9_]+", node.origins[0] if node.origins else "")
    name = ".".join(words) or node.op.name.lower()
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(place for place in itertools.chain([name], numbered) if place not in taken)
