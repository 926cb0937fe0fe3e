"""An ONNX graph as a list of steps that can be lowered in order."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from mlcc.errors import ModelError
from mlcc.importer.limits import check_nesting, check_node_count
from mlcc.importer.registry import ML

Stored = onnx.TensorProto | onnx.SparseTensorProto


@dataclass(frozen=True, eq=False)
class ParsedNode:
    """One ONNX node. An operand or result that is left out has the empty name."""

    name: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    bodies: Mapping[str, Body]  # By the attribute's name.
    proto: onnx.NodeProto

    @property
    def reads(self) -> Iterator[str]:
        """Its operands, and what its subgraphs take from around them."""
        yield from filter(None, self.inputs)
        for body in self.bodies.values():
            yield from body.captures

    @property
    def title(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, subgraph or function. It has only the steps that its outputs need, in topological order."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: Mapping[str, Stored]
    steps: tuple[ParsedNode, ...]
    captures: tuple[str, ...]  # The names that it reads and does not define.


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The version of each imported domain."""
    return {canonical_domain(opset.domain): opset.version for opset in owner.opset_import}


def parse_graph(graph: onnx.GraphProto, depth: int = 0) -> Body:
    """Sorts and prunes the graph and its subgraphs."""
    initializers: dict[str, Stored] = {tensor.name: tensor for tensor in graph.initializer}
    initializers.update((sparse.values.name, sparse) for sparse in graph.sparse_initializer)
    inputs, outputs = ([info.name for info in side] for side in (graph.input, graph.output))
    return _parse(graph.node, inputs, outputs, initializers, depth)


def parse_function(function: onnx.FunctionProto) -> Body:
    """Sorts and prunes the function's nodes."""
    return _parse(function.node, function.input, function.output, {}, 0)


def check_closed(body: Body) -> None:
    """Refuses a whole graph or function that reads a name which it does not define."""
    if body.captures:
        name = body.captures[0]
        reader = next((f"{step.title} {step.name!r}" for step in body.steps if name in step.reads), "an output")
        raise ModelError(f"nothing defines the tensor {name!r}", found=f"it is needed by {reader}")


def _parse(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[str],
    outputs: Sequence[str],
    initializers: Mapping[str, Stored],
    depth: int,
) -> Body:
    check_nesting(depth)
    check_node_count(len(nodes))
    steps = [_step(node, position, depth) for position, node in enumerate(nodes)]
    given = {*inputs, *initializers}
    producers: dict[str, int] = {}
    for position, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if name in producers or name in given:
                raise ModelError(f"the tensor {name!r} is defined twice", found=f"again by {step.title} {step.name!r}")
            producers[name] = position
    needed = dict.fromkeys(filter(None, outputs))
    pending = list(needed)
    live: set[int] = set()
    while pending:
        if (position := producers.get(pending.pop(), -1)) >= 0 and position not in live:
            live.add(position)
            pending += steps[position].reads
            needed.update(dict.fromkeys(steps[position].reads))
    captures = tuple(name for name in needed if name not in producers and name not in given)
    steps = [_without_unread_outputs(step, needed) if step.domain == ML else step for step in steps]
    kept = {*needed, *inputs}
    used = {name: tensor for name, tensor in initializers.items() if name in kept}
    return Body(tuple(inputs), tuple(outputs), used, _in_order(steps, live, producers), captures)


def _without_unread_outputs(step: ParsedNode, needed: Container[str]) -> ParsedNode:
    """A classifier must name both its labels and its scores, and the one that is not read may not be supported."""
    return replace(step, outputs=tuple(name if name in needed else "" for name in step.outputs))


def _step(node: onnx.NodeProto, position: int, depth: int) -> ParsedNode:
    subgraphs = (attribute for attribute in node.attribute if attribute.HasField("g"))
    bodies = {attribute.name: parse_graph(attribute.g, depth + 1) for attribute in subgraphs}
    op_type = str(node.op_type)  # Protobuf gives bytes for text that is not UTF-8.
    name = str(node.name) if node.name else f"{op_type}_{position}"
    domain = canonical_domain(str(node.domain))
    return ParsedNode(name, domain, op_type, tuple(node.input), tuple(node.output), bodies, node)


def _in_order(steps: Sequence[ParsedNode], live: set[int], producers: Mapping[str, int]) -> tuple[ParsedNode, ...]:
    """The file's own order if that is topological, and otherwise the nearest that is."""
    reads = {position: steps[position].reads for position in sorted(live)}
    waits_for = {position: {producers[name] for name in reads[position] if name in producers} for position in reads}
    readers: dict[int, list[int]] = {position: [] for position in waits_for}
    for position, earlier in waits_for.items():
        for producer in earlier:
            readers[producer].append(position)
    ready = [position for position, earlier in waits_for.items() if not earlier]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            waits_for[reader].remove(done)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(live):
        path: dict[int, None] = {}
        stuck = next(position for position, earlier in waits_for.items() if earlier)
        while stuck not in path:
            path[stuck] = None
            stuck = min(waits_for[stuck])
        cycle = list(path)[list(path).index(stuck) :]
        found = " needs ".join(repr(steps[position].name) for position in [*cycle[:8], stuck])
        raise ModelError("the graph has a cycle", found=found)
    return tuple(steps[position] for position in order)
