"""Layers that run back to back in one kernel, whose results in between never reach memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array
from mlcc.problems.base import Problem, Store, Written, count_points
from mlcc.problems.formats import Format
from mlcc.problems.gemm import Gemm
from mlcc.problems.keys import Part
from mlcc.problems.stencils import Stencil


@dataclass(frozen=True)
class Chain(Problem):
    """Two or three of: any GEMM, a stencil, and a GEMM of plain rows. Its stores are those of the last.

    Each other link has one store, of a matrix that only the next reads. The first such matrix has the slot -1, and
    the second -2: a link's slots are the chain's, and then those.
    """

    first: Gemm | None
    stencil: Stencil | None
    second: Gemm | None

    title = tag = "Chain"

    @property
    def links(self) -> tuple[Gemm | Stencil, ...]:
        return tuple(link for link in (self.first, self.stencil, self.second) if link)

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return self.links[-1].axis_groups()

    def expressions(self) -> Iterator[sc.Scalar]:
        return (expression for link in self.links for expression in link.expressions())

    def layout_dims(self) -> Sequence[Dim]:
        return [size.expression for link in self.links for size in link.sizes]

    def loads(self) -> list[sc.Load]:
        return [load for load in super().loads() if load.buffer >= 0]

    @property
    def operand_format(self) -> Format:
        return next(link.format for link in self.links if isinstance(link, Gemm))

    @property
    def weight_slots(self) -> tuple[int, ...]:
        return tuple(slot for link in self.links for slot in link.weight_slots)

    def reference(self, sizes: Sizes, buffers: Sequence[Array], points: Mapping[Index, Array]) -> list[Written]:
        """The earlier links compute only the rows that are needed."""
        *earlier, last = self.links
        rows = np.asarray(points.get(last.row, 0))
        rows = self.stencil.points_under(rows, sizes) if self.stencil is last else rows
        needed = [rows]
        if self.stencil and len(earlier) == 2:
            needed.insert(0, self.stencil.points_under(rows, sizes))

        inner = [
            np.zeros(_reach(link.stores[0], sizes), link.slots[-1 - at].dtype.numpy) for at, link in enumerate(earlier)
        ]
        buffers = [*buffers, *reversed(inner)]
        for link, own_rows, matrix in zip(earlier, needed, inner, strict=True):
            columns = np.arange(count_points([link.column], sizes))
            own = {link.row: own_rows.reshape(1, -1, 1), link.column: columns.reshape(1, 1, -1)}
            (written,) = link.reference(sizes, buffers, own)
            matrix[written.offsets] = written.values
        return last.reference(sizes, buffers, points)

    def typical_magnitudes(self, sizes: Sizes) -> Mapping[int, float]:
        return {slot: size for link in self.links for slot, size in link.typical_magnitudes(sizes).items()}

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        return sum(link.multiply_adds(sizes) for link in self.links)

    def outline(self, sizes: Sizes) -> str:
        return ", ".join(link.outline(sizes) for link in self.links)

    def access_pattern(self, sizes: Sizes) -> Part:
        return self.first.access_pattern(sizes) if self.first else None

    def _key_parts(self) -> Sequence[Part]:
        return [link.key_text for link in self.links]


def _reach(store: Store, sizes: Sizes) -> int:
    return ix.concrete(ix.span(store.offset)[1], sizes) + 1
