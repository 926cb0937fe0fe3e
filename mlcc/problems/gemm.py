"""Matrix products and convolutions, with a prologue in their operands and an epilogue in their stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window
from mlcc.ir.types import Array
from mlcc.problems.base import Problem, count_points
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

    title = "GEMM"

    @property
    def right(self) -> Operand:
        return self.rights[0]

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one product, with no norm or other reduction in its prologue. Most templates need that."""
        return len(self.rights) == 1 and not any(isinstance(node, sc.Reduction) for node in sc.walk(self.left.element))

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
        return self.format, self.batch, self.row, self.column, self.depth, self.left, self.right, *siblings

    def access_pattern(self, sizes: Sizes) -> Part:
        layouts = (operand.layout for operand in (self.left, *self.rights))
        return [
            (layout.tag if layout else "NoneType", isinstance(layout, Strided) and not layout.is_transposed)
            for layout in layouts
        ]
