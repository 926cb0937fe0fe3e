"""Covers the regions that differ with a few patches, each of which one product can recompute."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from mlcc.ir import Array
from mlcc.ir.index import Index
from mlcc.passes.mutation.regions import RegionComparison


@dataclass(frozen=True)
class Stripes:
    """`count` runs of `width` positions along an axis, `period` apart. All the seams between tiles are one such."""

    start: int
    width: int
    count: int = 1
    period: int = 0

    @property
    def size(self) -> int:
        return self.count * self.width

    @property
    def runs(self) -> list[tuple[int, int]]:
        starts = (self.start + number * self.period for number in range(self.count))
        return [(start, start + self.width) for start in starts]

    def position(self, run: Index, offset: Index) -> Index:
        return self.start + run * self.period + offset

    def locate(self, position: Index) -> tuple[Index, Index]:
        """The run and the offset. The position is in the stripes if they are within `count` and `width`."""
        shifted = position - self.start
        return (shifted // self.period, shifted % self.period) if self.count > 1 else (0, shifted)


Patch: TypeAlias = tuple[Stripes, ...]  # Their cross product.


def volume(patch: Patch) -> int:
    """The number of elements."""
    return math.prod(stripes.size for stripes in patch)


def boxes(patch: Patch) -> Iterator[tuple[tuple[int, int], ...]]:
    """Each has a start and a stop for every axis."""
    return itertools.product(*(stripes.runs for stripes in patch))


def cover(comparison: RegionComparison) -> tuple[Patch, ...]:
    """Patches whose union is exactly the regions that differ. They may overlap, as two seams do where they cross."""
    differs, volumes = comparison.differs, comparison.volumes
    remaining = differs.copy()
    patches: list[Patch] = []
    while remaining.any():
        seed = np.argwhere(remaining)[0].tolist()
        options = [_grown(differs, seed, first) for first in range(differs.ndim)]
        block = max(options, key=lambda option: int((volumes * remaining)[np.ix_(*option)].sum()))
        remaining[np.ix_(*block)] = False

        positions = [
            sorted(position for cell in cells for position in intervals[cell])
            for intervals, cells in zip(comparison.intervals, block, strict=True)
        ]
        patches += itertools.product(*map(_stripes, positions))
    return tuple(patches)


def _grown(differs: Array, seed: Sequence[int], first: int) -> list[list[int]]:
    """The seed, widened as far as all regions differ, along each axis in turn. Intervals need not be adjacent."""
    block = [[cell] for cell in seed]
    for axis in (*range(first, differs.ndim), *range(first)):
        block[axis] = list(range(differs.shape[axis]))
        others = tuple(other for other in range(differs.ndim) if other != axis)
        block[axis] = np.flatnonzero(differs[np.ix_(*block)].all(axis=others)).tolist()
    return block


def _stripes(positions: Sequence[int]) -> list[Stripes]:
    found: list[Stripes] = []
    for run in _runs(positions):
        for number, stripes in enumerate(found):
            distance = run.start - stripes.position(stripes.count - 1, 0)
            is_in_step = stripes.count == 1 or distance == stripes.period
            if stripes.width == run.width and is_in_step and isinstance(distance, int):
                found[number] = replace(stripes, count=stripes.count + 1, period=distance)
                break
        else:
            found.append(run)
    return found


def _runs(positions: Sequence[int]) -> Iterator[Stripes]:
    for _, group in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        yield Stripes(run[0], len(run))
