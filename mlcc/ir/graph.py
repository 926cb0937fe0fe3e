"""The graph: immutable nodes in topological order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from mlcc.ir import index as ix
from mlcc.ir.ops import Constant, Op, Pool, Reduce, Stored
from mlcc.ir.types import Array, DType, TensorType


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator applied to other nodes. Each has one result, so a node also stands for its tensor."""

    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    origins: tuple[str, ...] = ()  # The names of the ONNX nodes that it came from.

    @property
    def shape(self) -> ix.Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def array(self) -> Array | None:
        """The values, if the node is a constant."""
        return self.op.array if isinstance(self.op, Constant) else None

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` has every node after its inputs, and includes the graph's own inputs, used or not."""

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    nodes: tuple[Node, ...]

    @cached_property
    def users(self) -> Mapping[Node, tuple[Node, ...]]:
        """The distinct nodes that read each node, in order. Being an output does not count."""
        users: dict[Node, dict[Node, None]] = {node: {} for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand][node] = None
        return {node: tuple(found) for node, found in users.items()}

    @cached_property
    def results(self) -> frozenset[Node]:
        """The nodes that are outputs."""
        return frozenset(self.outputs.values())

    @property
    def declared(self) -> Mapping[str, TensorType]:
        """The inputs as callers see them."""
        return {name: node.type for name, node in self.inputs.items()}

    @cached_property
    def sizes(self) -> tuple[ix.Size, ...]:
        """The run-time dimensions, in the order in which the inputs first have them."""
        found = (leaf for tensor in self.declared.values() for dim in tensor.shape for leaf in ix.leaves(dim))
        return tuple(leaf for leaf in dict.fromkeys(found) if isinstance(leaf, ix.Size))

    @property
    def operation_count(self) -> int:
        """The number of nodes other than inputs and constants."""
        return sum(not isinstance(node.op, Stored) for node in self.nodes)

    def only_user(self, node: Node) -> Node | None:
        """The one node that reads `node`, if nothing else needs it."""
        users = self.users[node]
        return users[0] if len(users) == 1 and node not in self.results else None

    def is_only_pooled(self, node: Node) -> bool:
        """Whether nothing but reductions and pools needs it."""
        return node not in self.results and all(isinstance(user.op, Pool | Reduce) for user in self.users[node])


def merged_origins(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
