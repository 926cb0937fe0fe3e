"""Matrix products and convolutions, with a prologue in their operands and an epilogue in their stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Moments, Window
from mlcc.ir.types import Array
from mlcc.problems.base import Problem, Store, Written, count_points, extent_of
from mlcc.problems.formats import Format
from mlcc.problems.keys import Part
from mlcc.problems.operands import Codes, Image, Operand, Strided, Weights


@dataclass(frozen=True)
class Gemm(Problem):
    """`accumulator(i)` is the sum over `depth` of `left * rights[i]`. A convolution is an implicit GEMM.

    `left` is in terms of batch, row and depth, the rights of batch, column and depth, and the stores of batch, row,
    column and the accumulators. Only a right operand is ever `Weights` or `Codes`, and only `left` an `Image`.
    """

    format: Format
    batch: Index
    row: Index
    column: Index
    depth: Index
    left: Operand
    rights: tuple[Operand, ...]
    # It also leaves `ops.Moments` of a value: the first at this offset, and the second `moments_apart` further on.
    moments: Store | None = None

    title = "GEMM"

    @property
    def right(self) -> Operand:
        return self.rights[0]

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one product, with no norm or other reduction in its prologue. Most templates need that."""
        return len(self.rights) == 1 and not any(isinstance(node, sc.Reduction) for node in sc.walk(self.left.element))

    @property
    def matrix(self) -> Index:
        """Which of the constant matrices a batch multiplies by."""
        weights = self.right.layout
        if not isinstance(weights, Weights | Codes) or not weights.batched:
            return 0
        return self.batch if weights.pick is None else weights.pick

    @property
    def is_grouped(self) -> bool:
        """Whether data picks that matrix. Nothing can then be read until the kernel before has ended."""
        return any(isinstance(leaf, sc.Lookup) for leaf in ix.leaves(self.matrix))

    def count_matrices(self, sizes: Sizes | None = None) -> int:
        """The most distinct right operands that a launch reads."""
        batches = count_points([self.batch], sizes)
        return min(batches, ix.upper(self.matrix) + 1) if self.is_grouped else batches

    @property
    def rounds_to_bytes(self) -> bool:
        """Whether the left operand is first rounded to blocks of bytes, which `reference` leaves out."""
        weights = self.right.layout
        return isinstance(weights, Codes) and weights.op.byte_inputs and not self.windows

    @property
    def windows(self) -> tuple[Window, ...]:
        """Those of a convolution that is not simply a matrix product."""
        source = self.left.layout if isinstance(self.left.layout, Image) else self.left.patches
        return source.windows if source else ()

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.batch,), (self.row,), (self.column,)

    def inner_variables(self) -> tuple[Index, ...]:
        return (self.depth,)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (operand.element for operand in (self.left, *self.rights))
        yield from super().expressions()

    @property
    def moments_apart(self) -> Dim:
        return extent_of(self.row) * (extent_of(self.column) // Moments.STRIP)

    def reference(self, sizes: Sizes, buffers: Sequence[Array], points: Mapping[Index, Array]) -> list[Written]:
        written = super().reference(sizes, buffers, points)
        if not self.moments:
            return written
        columns = np.arange(count_points([self.column], sizes)).reshape(1, 1, -1)
        whole_rows = replace(self, stores=(self.moments,), moments=None)
        (values,) = whole_rows.reference(sizes, buffers, {**points, self.column: columns})
        offsets, strips = values.offsets[:: Moments.STRIP], values.values.reshape(-1, Moments.STRIP)
        both = np.concatenate([offsets, offsets + ix.concrete(self.moments_apart, sizes)])
        return [*written, Written(both, Moments().reference([strips], sizes).ravel())]

    def all_stores(self) -> Sequence[Store]:
        return (*self.stores, self.moments) if self.moments else self.stores

    def layout_dims(self) -> Sequence[Dim]:
        image = self.left.layout
        if isinstance(image, Image):
            return *image.shape, *image.strides
        return self.left.patches.shape if self.left.patches else ()

    @property
    def operand_format(self) -> Format:
        return self.format

    @property
    def weight_slots(self) -> tuple[int, ...]:
        return tuple(right.layout.buffer for right in self.rights if isinstance(right.layout, Weights | Codes))

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        left = self.left.matrices(evaluator, self.row, self.depth)
        return [left @ right.matrices(evaluator, self.column, self.depth).mT for right in self.rights]

    def typical_magnitudes(self, sizes: Sizes) -> Mapping[int, float]:
        typical = 1 / math.sqrt(max(count_points([self.depth], sizes), 1))
        codes = [right.layout for right in self.rights if isinstance(right.layout, Codes)]
        return dict.fromkeys(self.weight_slots, typical) | {x.parameters: typical / x.op.middle for x in codes}

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        return count_points((*self.variables(), self.depth), sizes) * len(self.rights)

    def outline(self, sizes: Sizes) -> str:
        windows = "x".join(f"{window.taps}/{window.stride}" for window in self.windows)
        return f"{self.format} {super().outline(sizes)}" + (f" by {windows}" if windows else "")

    @property
    def tag(self) -> str:
        return "Product" if self.is_plain else "FusedProduct"

    def _key_parts(self) -> Sequence[Part]:
        # The key of a GEMM that is not plain always has a place for a sibling.
        siblings = () if self.is_plain else (self.rights[1:] or (None,))
        moments = [self.moments] if self.moments else []
        return self.format, self.batch, self.row, self.column, self.depth, self.left, self.right, *siblings, *moments

    def access_pattern(self, sizes: Sizes) -> Part:
        layouts = (operand.layout for operand in (self.left, *self.rights))
        return [
            (layout.tag if layout else "NoneType", isinstance(layout, Strided) and not layout.is_transposed)
            for layout in layouts
        ]
