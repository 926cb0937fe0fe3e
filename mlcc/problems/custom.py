"""The launch of a plugin's kernel. Only that code can solve it, so there is nothing to tune."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.custom import Geometry, SourceFile
from mlcc.problems.base import Problem
from mlcc.problems.keys import Part


@dataclass(frozen=True)
class CustomProblem(Problem):
    """Its one store says only which elements are written."""

    element: Index
    name: str
    operands: tuple[tuple[int, Dim], ...]  # The slot and the elements of each input.
    geometry: Geometry
    cuda: SourceFile | None
    cpp: SourceFile | None

    tag = "Custom"

    @property
    def title(self) -> str:
        return self.name

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return ((self.element,),)

    def layout_dims(self) -> Sequence[Dim]:
        sizes = (x for x in self.geometry.arguments if not isinstance(x, float))
        return self.geometry.blocks, *sizes, *(elements for _, elements in self.operands)

    def _bytes_moved(self, sizes: Sizes | None) -> int:
        read = (ix.concrete(elements, sizes) * self.slots[slot].dtype.bytes for slot, elements in self.operands)
        return sum(read) + super()._bytes_moved(sizes)

    def _key_parts(self) -> Sequence[Part]:
        return self.name, self.element, self.operands, repr(self.geometry), self.cuda, self.cpp
