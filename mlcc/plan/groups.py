"""The result of fusion: which nodes each kernel computes, and which tensors reach memory."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from mlcc.ir import index as ix
from mlcc.ir.graph import Graph, Node
from mlcc.ir.index import Index
from mlcc.ir.ops import Stored, Update
from mlcc.plan.absorption import Absorption

Crossing: TypeAlias = Callable[[Node], bool]  # Whether a node may be fused with the layer before it.


class Kind(Enum):
    LOOP = "loop"  # Each element on its own.
    ROWS = "rows"  # Reductions over the same axes, and what lies between them.
    MATRIX = "matrix"  # A GEMM or attention, and its epilogue.


@dataclass(frozen=True)
class Piece:
    """`node` is written straight into its part of a concatenation, from `corner` on, or where an update puts it."""

    node: Node
    whole: Node
    corner: ix.Shape

    @property
    def reads(self) -> tuple[Node, ...]:
        return self.whole.inputs[1:] if isinstance(self.whole.op, Update) else (self.node,)


@dataclass(eq=False)
class Group:
    """One kernel. It iterates over `axes_of(shape)`, and at each step computes one element of each member.

    `places` says which element. Whatever else a member reads is loaded if it is in memory by then, and
    otherwise recomputed in line.
    """

    kind: Kind
    order: int
    anchor: Node
    shape: ix.Shape
    reduced: tuple[int, ...] = ()
    places: dict[Node, tuple[Index, ...]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)

    # Only of a matrix group:
    absorption: Absorption | None = None
    products: list[Node] = field(default_factory=list)  # One for each accumulator: the anchor, then its siblings.
    operands: tuple[Node, ...] = ()  # What the anchor reads in place of its own inputs.
    prologues: list[Group] = field(default_factory=list)  # Row reductions that the operands evaluate again.
    moments: Node | None = None  # Those of a member's rows, which the epilogue leaves too.


@dataclass(frozen=True)
class Fusion:
    graph: Graph
    groups: tuple[Group, ...]
    stored: Mapping[Node, Group]  # Each tensor in memory, and the last group that writes to it.
    padded: Mapping[Node, int]  # Those whose rows start at multiples of some bytes. All others are dense.
    exact: Container[Node]  # Those whose kernels must not approximate.
    crosses: Crossing | None = None

    def is_loaded(self, node: Node, reader: Group) -> bool:
        return isinstance(node.op, Stored) or (node in self.stored and self.stored[node].order < reader.order)

    def storage_shape(self, node: Node) -> ix.Shape:
        """The dense shape that holds the node in memory."""
        if node not in self.padded:
            return node.shape
        return (*node.shape[:-1], ix.round_up(node.shape[-1], self.padded[node] // node.dtype.bytes))
