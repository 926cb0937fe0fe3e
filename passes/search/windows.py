"""Cuts a graph into small overlapping graphs that can be searched on their own, and puts them back.

A window's core is a product, or all the products that share an input. Around it are the kernels that write what the
core reads and read what it writes, since a rewrite's index maps fuse into those. The cuts go through tensors that are
in memory anyway, so a window compiles to the kernels of its part of the graph. The exception is a path that leaves the
window and comes back, as a residual block's may: the window cannot see it, and may fuse its two ends in another order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Builder, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir.graph import merged_origins
from mlcc.passes.common.aliases import with_aliases
from mlcc.passes.common.products import PRODUCTS
from mlcc.passes.common.sensitivity import Sensitivity
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.fusion import fuse
from mlcc.passes.mixed_precision import Excerpt
from mlcc.passes.search.moves import Move
from mlcc.passes.search.structure import numbering, structure
from mlcc.plan.groups import Group
from mlcc.targets.backend import Backend

# The names of a window's ports start with one of these. Mixed precision may narrow only an activation.
ACTIVATION = "mlcc.activation."
_OTHER = "mlcc.port."
_RECOMPUTABLE = (ops.View, ops.Elementwise, ops.Concat, ops.Gather, ops.Generate)


@dataclass(frozen=True, eq=False)
class SearchWindow:
    graph: Graph
    key: Hashable  # Equal for repeated layers.
    core: frozenset[str]  # The ONNX nodes of its products.
    sources: Mapping[str, Node]  # What each input and output stands for in the whole graph.
    results: Mapping[str, Node]
    covered: frozenset[Node]  # The nodes of the whole graph that it computes.
    multiply_adds: int  # Of its core, at the usual sizes.

    def admits(self, move: Move) -> bool:
        """Whether the move touches the core. Any other belongs to a neighbour's window, which has its context."""
        return not self.core or not self.core.isdisjoint(move.origins)


def cut_windows(graph: Graph, backend: Backend) -> list[SearchWindow]:
    """A window for each core, in the graph's order."""
    cores: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul | ops.Conv):
            x = node.inputs[0]
            cores[x.inputs[0] if isinstance(x.op, ops.View) else x].append(node)
    if not cores:
        return []
    cutter = _Cutter(graph, backend)
    return [cutter.around(products) for products in cores.values()]


def cut_kernels(graph: Graph, backend: Backend, is_wanted: Callable[[Node], bool]) -> dict[Node, SearchWindow]:
    """A window of one kernel alone, for each wanted node that starts one."""
    cutter = _Cutter(graph, backend)
    return {node: cutter.alone(group) for node, group in cutter.group_of.items() if is_wanted(node)}


class _Cutter:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph = graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._activations = _activations(graph)
        fusion = fuse(graph, backend, Sensitivity())
        self.group_of = {group.anchor: group for group in fusion.groups}

        self._writer: dict[Node, Group] = {}
        for node, group in fusion.stored.items():
            original = node.inputs[0] if node in fusion.padded else node  # Fusion's own copies are not in the graph.
            if not isinstance(original.op, ops.Stored):
                self._writer.setdefault(original, group)

        self._written: defaultdict[Group, list[Node]] = defaultdict(list)
        for node, group in self._writer.items():
            self._written[group].append(node)
        self._piece_writers: defaultdict[Node, list[Group]] = defaultdict(list)
        for group in fusion.groups:
            for piece in (piece for piece in group.pieces if piece.whole in self._writer):
                self._written[group].append(piece.whole)
                self._piece_writers[piece.whole].append(group)

        self._producers = {group: self._producers_of(group) for group in fusion.groups}
        self._consumers: defaultdict[Group, list[Group]] = defaultdict(list)
        for group, producers in self._producers.items():
            for producer in producers:
                self._consumers[producer].append(group)

    def around(self, products: Sequence[Node]) -> SearchWindow:
        core = [self.group_of[node] for node in products if node in self.group_of]
        producers = [producer for group in core for producer in self._producers[group]]
        consumers = [consumer for node in self._written_by(core) for consumer in self._consumers[self._writer[node]]]
        groups = [*core, *producers, *consumers]

        # A concatenation that is written in place needs all its writers.
        groups += [writer for node in self._written_by(groups) for writer in self._piece_writers[node]]
        computed, read = self._closure([*products, *self._written_by(groups)])
        return self._extract(products, computed, read)

    def alone(self, group: Group) -> SearchWindow:
        return self._extract([], *self._closure([piece.node for piece in group.pieces] or self._written[group]))

    def _written_by(self, groups: Iterable[Group]) -> list[Node]:
        return [node for group in groups for node in self._written[group]]

    def _producers_of(self, group: Group) -> list[Group]:
        return [self._writer[node] for node in self._closure(self._written[group])[1] if node in self._writer]

    def _closure(self, roots: Collection[Node]) -> tuple[set[Node], list[Node]]:
        """What it takes to compute the roots from other tensors in memory, and those tensors."""
        computed: set[Node] = set()
        read: dict[Node, None] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if isinstance(node.op, ops.Stored) or (node in self._writer and node not in roots):
                read[node] = None
            elif node not in computed:
                computed.add(node)
                pending += node.inputs
        return computed, self._in_order(read)

    def _needed_outside(self, computed: set[Node]) -> list[Node]:
        """An outside reader of a formula keeps its own copy, and needs only the tensors behind that."""
        graph = self._graph
        pending = [node for node in computed if node in graph.results or not computed.issuperset(graph.users[node])]
        reached: set[Node] = set()
        needed = []
        while pending:
            if (node := pending.pop()) in computed and node not in reached:
                reached.add(node)
                if node in self._writer or not isinstance(node.op, _RECOMPUTABLE):
                    needed.append(node)
                else:
                    pending += node.inputs
        return self._in_order(needed)

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._positions.__getitem__)

    def _named(self, nodes: Iterable[Node], side: str) -> dict[str, Node]:
        def prefix(node: Node) -> str:
            return ACTIVATION if node in self._activations and node not in self._graph.results else _OTHER

        return {f"{prefix(node)}{side}{number}": node for number, node in enumerate(nodes)}

    def _extract(self, products: Sequence[Node], computed: set[Node], read: Sequence[Node]) -> SearchWindow:
        sources = self._named((node for node in read if node.array is None), "in")
        results = self._named(self._needed_outside(computed), "out")

        builder = Builder()
        copies = {node: builder.input(name, node.dtype, node.shape) for name, node in sources.items()}
        copies |= {node: node for node in read if node.array is not None}
        for node in self._in_order(computed):
            copies[node] = Node(node.op, tuple(copies[operand] for operand in node.inputs), node.type, node.origins)
        outputs = {name: copies[node] for name, node in results.items()}
        graph = drop_dead_nodes(Graph(builder.inputs, outputs, tuple(copies.values())))

        numbers = numbering(graph)
        key = structure(graph), tuple(numbers.get(copies[node]) for node in products)
        work = sum(map(_multiply_adds, products))
        core = frozenset(merged_origins(products))
        return SearchWindow(graph, key, core, sources, results, frozenset(computed), work)


def _multiply_adds(product: Node) -> int:
    x, weights = product.inputs[:2]
    terms = ix.product(weights.shape[1:]) if isinstance(product.op, ops.Conv) else x.shape[-1]
    return ix.concrete(product.type.elements) * ix.concrete(terms)


def _activations(graph: Graph) -> set[Node]:
    """What descends from a product or an embedding, other than through statistics alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_embedding = isinstance(node.op, ops.Gather) and node.inputs[0].array is not None
        follows = not found.isdisjoint(node.inputs) and not isinstance(node.op, ops.Reduce)
        if follows or is_embedding or isinstance(node.op, PRODUCTS):
            found.add(node)
    return found


def excerpt_of(window: Graph) -> Excerpt:
    """Which of its ports are activations of the whole graph."""
    inputs = (node for name, node in window.inputs.items() if name.startswith(ACTIVATION))
    outputs = (node for name, node in window.outputs.items() if name.startswith(ACTIVATION))
    return Excerpt(frozenset(inputs), frozenset(outputs))


def without_weights(graph: Graph) -> Graph:
    """The graph with zeros that take no memory as its products' weights. It has the same kernels, planned sooner."""

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.array is None or node.rank < 2 or rewriter.original in graph.results:
            return None
        is_weight = all(isinstance(user.op, ops.MatMul | ops.Conv) for user in graph.users[rewriter.original])
        if not is_weight:
            return None
        return rewriter.constant(np.broadcast_to(np.zeros((), node.array.dtype), node.array.shape))

    return rewrite(graph, rule)


def splice(graph: Graph, edits: Iterable[tuple[SearchWindow, Graph]]) -> Graph | None:
    """The graph with windows that share no node replaced, or None if that would make a cycle.

    It can, since a path may leave a window and come back, which a rewrite inside the window cannot see.
    """
    aliases: dict[Node, Node] = {}
    for window, rewritten in edits:
        aliases |= {rewritten.inputs[name]: node for name, node in window.sources.items()}
        aliases |= {node: rewritten.outputs[name] for name, node in window.results.items()}
    return with_aliases(graph, aliases.get)
