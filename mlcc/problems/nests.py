"""Problems that are only their stores: a formula for each element, with any reductions written out in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.problems.base import Problem
from mlcc.problems.keys import Part
from mlcc.problems.stencils import Stencil


@dataclass(frozen=True)
class LoopNest(Problem):
    """Makes the stores once for each value of `axes`. The last axis is the one along which memory is adjacent.

    The values may contain short reductions, such as a pooling window.
    """

    axes: tuple[Index, ...]
    stencil: Stencil | None = field(default=None, compare=False)  # The same, if it is a depthwise convolution.

    title = "Loop nest"
    tag = "LoopNest"

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.axes,)

    def _key_parts(self) -> Sequence[Part]:
        return (self.axes,)


@dataclass(frozen=True)
class RowNest(Problem):
    """Reductions over `columns` and the work around them, for each value of `rows`: a softmax, a norm, a global pool.

    A `Reduction` whose extents are those of `columns` and which does not depend on them is one value for the whole
    row, and its variables run as `columns` do. A store whose offset does not depend on `columns` is made once for
    each row. Memory is adjacent along the last of `columns` or else, if `rows_are_adjacent`, along the last of `rows`.
    """

    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    rows_are_adjacent: bool

    title = "Row reduction"
    tag = "RowNest"

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return self.rows, self.columns

    def _key_parts(self) -> Sequence[Part]:
        return self.rows, self.columns, self.rows_are_adjacent

    def access_pattern(self, sizes: Sizes) -> Part:
        return *self._reading_pattern(sizes), self.rows_are_adjacent
