"""The one engine that passes rewrite graphs with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from mlcc.ir.builder import Builder
from mlcc.ir.graph import Graph, Node, merged_origins


class Rewriter(Builder):
    """A builder that is copying `graph`, node by node.

    It counts the readers of every copy, those still to be copied included. So a rule knows what is shared at this
    very moment, and a node goes with its last reader.
    """

    original: Node  # The node of `graph` whose copy the rule has been offered.

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.copies: dict[Node, Node] = {}
        self._readers: Counter[Node] = Counter()

    def is_shared(self, node: Node) -> bool:
        """Whether this copy has several readers, so that absorbing it would not remove it. An output counts as one."""
        return self._readers[node] > 1

    def absorb(self, *nodes: Node) -> None:
        """Credits what is built next to the ONNX nodes behind `nodes` as well."""
        self.origins = tuple(dict.fromkeys((*merged_origins(nodes), *self.origins)))

    def run(self, rule: Rule) -> Graph:
        changed = False
        for old in self.graph.nodes:
            inputs = tuple(self.copies[operand] for operand in old.inputs)
            node = old if inputs == old.inputs else Node(old.op, inputs, old.type, old.origins)
            self.nodes.append(node)
            readers = len(self.graph.users[old]) + (old in self.graph.results)
            self._count(node, readers)
            for operand in dict.fromkeys(old.inputs):  # The copy now reads them in the original's place.
                self._count(self.copies[operand], -1)
            self.original, self.origins = old, old.origins
            if readers and (replacement := rule(self, node)) is not None and replacement is not node:
                self._count(replacement, readers)
                self._count(node, -readers)
                node, changed = replacement, True
            self.copies[old] = node
        return self._finish() if changed else self.graph

    def _count(self, node: Node, change: int) -> None:
        """A node reads its inputs for just as long as something reads it."""
        pending = [(node, change)]
        while pending:
            node, change = pending.pop()
            before = self._readers[node]
            self._readers[node] = before + change
            if step := (before + change > 0) - (before > 0):
                pending.extend((operand, step) for operand in dict.fromkeys(node.inputs))

    def _finish(self) -> Graph:
        inputs = {name: self.copies[node] for name, node in self.graph.inputs.items()}
        outputs = {name: self.copies[node] for name, node in self.graph.outputs.items()}
        declared = set(inputs.values())
        live = tuple(node for node in self.nodes if self._readers[node] or node in declared)
        return Graph(inputs, outputs, live)


Rule = Callable[[Rewriter, Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offers each node that has a reader to `rule`, inputs first and already rewritten.

    The rule returns a replacement, made with the rewriter, or None to decline. If it always declines, the result
    is `graph` itself. Otherwise nodes that nothing reads are left out, whether old or built in vain.
    """
    return Rewriter(graph).run(rule)
