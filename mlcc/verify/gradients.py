"""The answers for a build with `--gradient-of`, of which onnxruntime knows only the forward half."""

from __future__ import annotations

from collections.abc import Mapping

from mlcc.ir import Array, Graph, interpret
from mlcc.verify.reference import Reference


class GradientReference(Reference):
    """NumPy computes the gradients from the graph as it was differentiated, before any pass or kernel."""

    source = "onnxruntime and NumPy"

    def __init__(self, forward: Reference, graph: Graph) -> None:
        self._forward, self._graph = forward, graph
        self.inputs, self.outputs = forward.inputs, list(graph.outputs)

    def optimised(self) -> Reference:
        return GradientReference(self._forward.optimised(), self._graph)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        own = {name: array for name, array in feeds.items() if name.removesuffix(".grad") not in self._forward.outputs}
        return interpret(self._graph, feeds) | self._forward.run(own)
