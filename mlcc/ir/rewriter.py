"""The one engine that passes rewrite graphs with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mlcc.ir.builder import Builder
from mlcc.ir.graph import Graph, Node, merged_origins


class Rewriter(Builder):
    """A builder that is copying `graph`, node by node."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.copies: dict[Node, Node] = {}
        self._readers: dict[Node, int] = {}

    def is_shared(self, node: Node) -> bool:
        """Whether several nodes read this copy, or it is an output, so that absorbing it would not remove it."""
        return self._readers.get(node, 1) > 1

    def absorb(self, *nodes: Node) -> None:
        """Credits what is built next to the ONNX nodes behind `nodes` as well."""
        self.origins = tuple(dict.fromkeys((*merged_origins(nodes), *self.origins)))

    def run(self, rule: Rule) -> Graph:
        changed = False
        for old in self.graph.nodes:
            inputs = tuple(self.copies[one] for one in old.inputs)
            node = old if inputs == old.inputs else replace(old, inputs=inputs)
            self.origins = old.origins
            first_new = len(self.nodes)
            self.nodes.append(node)
            replacement = rule(self, node)
            if replacement is None or replacement is node:
                del self.nodes[first_new + 1 :]
            else:
                changed = True
                built = self.nodes[first_new + 1 :]
                if not any(node in one.inputs for one in built):
                    del self.nodes[first_new]
                self._count_new_readers(built, inputs)
                node = replacement
            self.copies[old] = node
            readers = len(self.graph.users[old]) + 2 * (old in self.graph.results)
            self._readers[node] = self._readers.get(node, 0) + readers - (node in inputs)
        if not changed:
            return self.graph
        inputs_by_name = {name: self.copies[node] for name, node in self.graph.inputs.items()}
        outputs = {name: self.copies[node] for name, node in self.graph.outputs.items()}
        return Graph(inputs_by_name, outputs, tuple(self.nodes))

    def _count_new_readers(self, built: list[Node], inputs: tuple[Node, ...]) -> None:
        """Errs on the side of sharing. The counts are exact again in the next rewrite."""
        for reader in built:
            for operand in dict.fromkeys(reader.inputs):
                if operand not in inputs and (operand in built or any(map(self.is_shared, inputs))):
                    self._readers[operand] = self._readers.get(operand, 0) + 1


Rule = Callable[[Rewriter, Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offers each node to `rule`, inputs first and already rewritten.

    The rule returns a replacement, made with the rewriter, or None to decline; whatever it built is then
    discarded. If it always declines, the result is `graph` itself. Nodes that lose their last reader stay.
    """
    return Rewriter(graph).run(rule)
