"""Gives each tensor that reaches memory a buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlcc.ir import Array, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.index import Index
from mlcc.ir.residency import keep
from mlcc.plan.groups import Fusion
from mlcc.plan.kernels import Buffer, Home, Port


@dataclass(frozen=True)
class Storage:
    """A buffer that holds a tensor as a corner of the dense array `shape`."""

    buffer: Buffer
    shape: ix.Shape

    def offset(self, index: Sequence[Index]) -> Index:
        return ix.flatten(index, self.shape)


def weight_storage(array: Array) -> Storage:
    return Storage(Buffer(Home.WEIGHT, DType.of(array.dtype), array.size, keep(array)), array.shape)


class Memory:
    """Where tensors live. An output is computed in the caller's own buffer, and read from there."""

    def __init__(self, fusion: Fusion, outputs: Mapping[str, Node]) -> None:
        self._fusion = fusion
        self._storage: dict[Node, list[Storage]] = {}
        self.inputs = tuple(self._port(name, node, Home.INPUT) for name, node in fusion.graph.inputs.items())
        for node in fusion.padded:
            self.source(node)
        self.outputs = tuple(self._port(name, node, Home.OUTPUT) for name, node in outputs.items())

    def _port(self, name: str, node: Node, home: Home) -> Port:
        if isinstance(node.op, ops.Update):
            return Port(name, node.type, self.source(node).buffer)
        if home is Home.OUTPUT and isinstance(node.op, ops.Constant):
            self.source(node)
        buffer = Buffer(home, node.dtype, node.type.elements)
        self._storage.setdefault(node, []).append(Storage(buffer, node.shape))
        default = node.op.default if home is Home.INPUT and isinstance(node.op, ops.Input) else None
        return Port(name, node.type, buffer, default)

    def source(self, node: Node) -> Storage:
        """Where the node is read from."""
        if isinstance(node.op, ops.Update):
            return self.source(node.inputs[0])
        if node not in self._storage:
            shape = self._fusion.storage_shape(node)
            arena = Storage(Buffer(Home.ARENA, node.dtype, ix.product(shape)), shape)
            self._storage[node] = [arena if node.array is None else weight_storage(node.array)]
        return self._storage[node][0]

    def destinations(self, node: Node) -> list[Storage]:
        """Where the node is written: several places, if it is several outputs."""
        if isinstance(node.op, ops.Update):
            return [self.source(node)]
        self.source(node)
        return [storage for storage in self._storage[node] if storage.buffer.home in (Home.ARENA, Home.OUTPUT)]
