"""Which pixels a block of a chain computes, and each link's problem as that block sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.problems import Gemm, Operand, Stencil, Store, extent_of
from mlcc.targets.common import loops

Link = TypeVar("Link", Gemm, Stencil)


class Rows(NamedTuple):
    """For a tile, which is the variable `batch`, and a `row` of its own: the link's row, and when there is one."""

    batch: Index
    row: Index
    whole: Index
    exists: sc.Conditions


@dataclass(frozen=True)
class Tiles:
    """Rectangles of results. With no stencil, all the rows are one line."""

    pixels: ix.Shape  # [images, height, width]
    height: int
    width: int
    stencil: Stencil | None

    @property
    def grid(self) -> ix.Shape:
        return self.pixels[0], ix.ceil_divide(self.pixels[1], self.height), ix.ceil_divide(self.pixels[2], self.width)

    @property
    def count(self) -> Dim:
        return ix.product(self.grid)

    @property
    def patch(self) -> tuple[int, ...]:
        """The input's points under a tile, with their halo."""
        if not self.stencil:
            return self.height, self.width
        sides = zip((self.height, self.width), self.stencil.image.windows, strict=True)
        return tuple((side - 1) * window.stride + window.reach + 1 for side, window in sides)

    @property
    def _corner(self) -> tuple[Index, Index, Index]:
        image, down, across = ix.unflatten(ix.variable("batch", self.count), self.grid)
        return image, down * self.height, across * self.width

    def results(self) -> Rows:
        row, (image, top, left) = ix.variable("row", self.height * self.width), self._corner
        pixel = top + row // self.width, left + row % self.width
        edges = zip(pixel, self.pixels[1:], (self.height, self.width), strict=True)
        exists = tuple(extent - 1 - at for at, extent, side in edges if not ix.divides(side, extent))
        return Rows(ix.variable("batch", self.count), row, ix.flatten((image, *pixel), self.pixels), exists)

    def under(self, point: Index) -> tuple[tuple[Index, ...], sc.Conditions]:
        """The input's pixel at a point of the patch, and when that is no padding."""
        image, *corner = self._corner
        shape, windows = (self.stencil.image.shape, self.stencil.image.windows) if self.stencil else ((), ())
        steps = zip(windows, corner, ix.unflatten(point, self.patch), strict=True)
        pixel = [window.source(start, 0) + step for window, start, step in steps]
        return (image, *pixel), tuple(x for pair in zip(pixel, shape[1:3], strict=True) for x in sc.in_range(*pair))

    def inputs(self) -> Rows:
        """Those of the first GEMM. Where there is none, it repeats the nearest."""
        if not self.stencil:
            rows = self.results()
            return rows._replace(whole=ix.minimum(rows.whole, self.pixels[2] - 1))
        row, shape = ix.variable("row", math.prod(self.patch)), self.stencil.image.shape[:-1]
        pixel, exists = self.under(row)
        nearest = [ix.maximum(ix.minimum(at, extent - 1), 0) for at, extent in zip(pixel[1:], shape[1:], strict=True)]
        return Rows(ix.variable("batch", self.count), row, ix.flatten((pixel[0], *nearest), shape), exists)


def localised(link: Link, rows: Rows, *, masks: bool = True) -> Link:
    """The link with a batch for each tile. With `masks`, it touches no memory for a row that does not exist."""
    bindings = ix.bind([link.row], [rows.whole])
    stores = loops.substitute(link.stores, bindings, rows.exists if masks else (), (rows.row, rows.batch))
    link = replace(link, batch=rows.batch, row=rows.row, stores=stores)
    changes: dict[str, Any] = {}
    if isinstance(link, Gemm):
        changes["left"] = Operand(sc.substitute(link.left.element, bindings))
    return replace(link, **changes)


def storing_on_chip(link: Link, buffer: int, pitch: int, columns: Dim | None = None) -> Link:
    """Its one result goes to a matrix in shared memory, which may hold only so many `columns` at a time."""
    column = link.column % (columns or extent_of(link.column))
    return replace(link, stores=(Store(buffer, link.row * pitch + column, link.stores[0].value),))
