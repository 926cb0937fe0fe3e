"""The result of fusion: which nodes each kernel computes, and which tensors reach memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from mlcc.ir import index as ix
from mlcc.ir.graph import Graph, Node
from mlcc.ir.index import Index
from mlcc.ir.ops import Stored

VECTOR_BYTES = 16  # The widest load, and the alignment that bulk copies need.
FEW_ROWS = 16  # Up to here, a product takes as long as reading its weights does.


class Kind(Enum):
    LOOP = "loop"  # Each element on its own.
    ROWS = "rows"  # Reductions over the same axes, and what lies between them.
    MATRIX = "matrix"  # A product or attention, and its epilogue.


@dataclass(frozen=True)
class Piece:
    """`node` is written straight into its part of a concatenation, which starts at `corner`."""

    node: Node
    whole: Node
    corner: ix.Shape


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
    operands: tuple[Node, ...] = ()  # What a matrix anchor reads in place of its own inputs.
    sibling: Node | None = None  # A second product of the anchor's left operand.
    recomputes: Group | None = None  # A norm in front of the product, whose results need not be in memory for it.
    decodes: bool = False  # The anchor has a few rows or queries, and takes its operands as formulas.
    places: dict[Node, tuple[Index, ...]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class Fusion:
    graph: Graph
    groups: tuple[Group, ...]
    stored: Mapping[Node, Group]  # Each tensor in memory, and the last group that writes to it.
    padded: frozenset[Node]  # Those whose rows start at multiples of 16 bytes; all others are dense.
    strict: frozenset[Node] = frozenset()  # Products that multiply float32 operands in full, at any precision.
    exact: frozenset[Node] = frozenset()  # Nodes whose kernels approximate no function, at any precision.

    def is_loaded(self, node: Node, reader: Group) -> bool:
        return isinstance(node.op, Stored) or (node in self.stored and self.stored[node].order < reader.order)


def storage_shape(node: Node, padded: bool) -> ix.Shape:
    """The dense shape that holds the node in memory."""
    if not padded:
        return node.shape
    return (*node.shape[:-1], ix.round_up(node.shape[-1], VECTOR_BYTES // node.dtype.bytes))
