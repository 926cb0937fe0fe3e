"""Finds the products that can be mutated: the multilinear subprograms of PET."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from mlcc.ir import Builder, DType, Graph, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.passes.common.packed import is_packed
from mlcc.passes.common.products import multiplies_codes
from mlcc.plan.constants import picked_weights

Extents: TypeAlias = tuple[int, ...]

# The fewest channels that fill a 16-byte load in every float type.
VECTOR = 8
_THIN = 2
_LONGEST_AXIS = 1 << 22  # Corrections are found position by position along each axis.


@dataclass(frozen=True)
class Product:
    """A product and the shapes of its operands, of which a third is a bias. It is equal for equal layers.

    The views on either side of it need no place here: they compose with those of whichever mutant replaces it.
    """

    op: ops.Conv | ops.MatMul
    shapes: tuple[Extents, ...]

    @cached_property
    def shape(self) -> Extents:
        """Of the result."""
        return extents_of(self.op.infer([TensorType(DType.FLOAT32, shape) for shape in self.shapes[:2]]).shape)

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return math.prod(self.shapes[1][1:]) if isinstance(self.op, ops.Conv) else self.shapes[0][-1]

    @property
    def multiplications(self) -> int:
        return math.prod(self.shape) * self.depth

    @property
    def is_narrow(self) -> bool:
        """Whether it convolves too few channels to load them as vectors. Only then do mutants change the channels."""
        return isinstance(self.op, ops.Conv) and self.op.groups == 1 and self.shapes[0][-1] < VECTOR

    def thinned(self) -> Product:
        """The product with two of everything that its mutants carry along whole. It has the same mutants and seams."""
        left, right, *bias = self.shapes
        if isinstance(self.op, ops.MatMul):
            depth = min(self.depth, _THIN)
            return Product(self.op, ((*left[:-1], depth), (*right[:-2], depth, right[-1]), *bias))

        groups = min(self.op.groups, _THIN)
        channels = right[-1] if self.is_narrow else min(right[-1], _THIN)
        shapes = ((*left[:-1], groups * channels), (_THIN, *right[1:-1], channels), *((_THIN,) for _ in bias))
        return Product(replace(self.op, groups=groups), shapes)

    def build(self, builder: Builder, operands: Sequence[Node], dtype: DType) -> Node:
        """The product on operands of any shapes that it accepts."""
        if isinstance(self.op, ops.Conv) or len(operands) == 2:
            return builder.add(self.op, *operands, dtype=dtype)
        unbiased = builder.add(self.op, *operands[:2], dtype=dtype.arithmetic)
        return builder.map(lambda total, bias: total + bias, unbiased, operands[2], dtype=dtype)


def cut(graph: Graph) -> Iterator[tuple[Node, Product]]:
    """Each product that has mutants: its sizes are static, neither 0 nor huge, and it multiplies plain floats."""
    for node in graph.nodes:
        if not isinstance(node.op, ops.Conv | ops.MatMul) or node.dtype.arithmetic is not DType.FLOAT32:
            continue
        if multiplies_codes(node) or is_packed(node.inputs[1]) or picked_weights(node):
            continue

        windows = node.op.windows if isinstance(node.op, ops.Conv) else ()
        has_static_padding = all(isinstance(pad, int) for window in windows for pad in (window.before, window.after))
        has_static_shapes = all(tensor.type.is_static and 0 not in tensor.shape for tensor in (node, *node.inputs))
        if has_static_padding and has_static_shapes and max(extents_of(node.shape)) <= _LONGEST_AXIS:
            yield node, Product(node.op, tuple(extents_of(operand.shape) for operand in node.inputs))


def extents_of(shape: ix.Shape) -> Extents:
    """A static shape as plain integers."""
    return tuple(dim if isinstance(dim, int) else ix.concrete(dim) for dim in shape)
