"""A procedure's data flow as sharding sees it: through its nodes, and through the locals that hand tensors on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from mlcc.ir import Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir.control import Assign, Read, walk
from mlcc.ir.ops import Local

LAZY = ops.Elementwise | ops.BatchNorm | ops.View | ops.Gather | ops.Concat | ops.Generate  # They join other kernels.


def operands_of(node: Node) -> tuple[Node, ...]:
    return () if isinstance(node.op, ops.Fetch) else node.inputs


def ancestors(roots: Iterable[Node]) -> set[Node]:
    reached: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += operands_of(node)
    return reached


class Flow:
    def __init__(self, procedure: Procedure) -> None:
        self.procedure = procedure
        self.assigns = [step for step in walk(procedure.steps) if isinstance(step, Assign)]
        self.state = {tensor.local: tensor for tensor in procedure.state.tensors} if procedure.state else {}
        live = ancestors([*procedure.inputs.values(), *procedure.results, *(x.value for x in self.assigns)])
        self.nodes = [node for node in procedure.nodes if node in live]

        self.users: dict[Node, list[tuple[Node, int]]] = {node: [] for node in self.nodes}  # With the position.
        self.constants: set[Node] = set()  # Those that will be folded.
        for node in self.nodes:
            for position, operand in enumerate(operands_of(node)):
                self.users[operand].append((node, position))
            if not isinstance(node.op, ops.Input | ops.Fetch) and self.constants.issuperset(node.inputs):
                self.constants.add(node)

    @cached_property
    def divisible(self) -> dict[Local, Node]:
        """The locals that hold one tensor, which no host and no caller reads, each with its only `Fetch`."""
        fetches: defaultdict[Local, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node.op, ops.Fetch):
                fetches[node.op.local] += [node] if node.op.offset == 0 else [node, node]
        found = {local: nodes[0] for local, nodes in fetches.items() if len(nodes) == 1}

        whole = {step.local for step in walk(self.procedure.steps) if isinstance(step, Read)}
        whole |= {
            x.local for x in self.assigns if x.local in found and (x.offset, x.value.shape) != (0, found[x.local].shape)
        }
        whole |= {
            local
            for local in found
            if local not in self.state and (local.is_state or found[local] in self.procedure.results)
        }
        return {
            local: node
            for local, node in found.items()
            if local not in whole and local is not self.procedure.random_state
        }

    def divisible_axes(self, fetch: Node) -> list[int]:
        """A state's rows and the axes that grow stay whole, since the context itself moves entries along those."""
        assert isinstance(fetch.op, ops.Fetch)
        if fetch.op.local not in self.divisible:
            return []
        if not (tensor := self.state.get(fetch.op.local)):
            return list(range(fetch.rank))
        return [axis for axis, dim in enumerate(tensor.type.shape) if isinstance(dim, int) and axis != tensor.row_axis]

    def is_held(self, node: Node) -> bool:
        """Whether it takes a device's memory between runs."""
        return isinstance(node.op, ops.Constant) or (isinstance(node.op, ops.Fetch) and node.op.local in self.state)

    def source_of(self, node: Node) -> Node | None:
        """The held tensor that the node is a form of: turned, converted, or picked from."""
        while isinstance(node.op, LAZY) and node.inputs:
            is_gather = isinstance(node.op, ops.Gather)
            node = node.inputs[0] if is_gather else max(node.inputs, key=lambda x: ix.upper(x.type.elements))
        return node if self.is_held(node) else None

    @cached_property
    def weights(self) -> dict[Node, None]:
        """The matrices and filters of the products, and the embeddings: tables as wide as some product is deep."""
        products = [x for x in self.nodes if isinstance(x.op, ops.MatMul | ops.Conv) and x not in self.constants]
        sources = {x: self.source_of(x.inputs[0 if x.inputs[0] in self.constants else 1]) for x in products}
        depths = {product.inputs[0].shape[-1] for product, source in sources.items() if source}
        tables = (
            self.source_of(x)
            for x in self.nodes
            if isinstance(x.op, ops.Gather) and x.shape[-1:] and x.shape[-1] in depths
        )
        return dict.fromkeys(filter(None, (*sources.values(), *tables)))
