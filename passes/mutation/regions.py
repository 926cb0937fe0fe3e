"""Finds where two programs differ, from a few positions in each region.

A region is a box, strided along an interleaved axis, in which both programs sum the same terms at addresses that are
affine in the position. One step along an axis then shifts each sum by a fixed amount. So programs that agree at a
corner and at its neighbour along each of the m axes agree in the whole region.

Split points start where an operator tests or divides an index. Substituting each operator's formula into the next
carries them to the axes of the result, through any operator and with no rule for each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, grid
from mlcc.ir.index import Index
from mlcc.passes.mutation.formulas import agree
from mlcc.passes.mutation.products import Extents, extents_of

# For some axes, a number for each position. A region never spans two numbers: a change of number is a split point.
Classes: TypeAlias = dict[Index, list[int]]
Intervals: TypeAlias = tuple[tuple[range, ...], ...]  # A partition of each axis.

_LARGEST_TABLE = 1 << 22  # Values of one index expression.
_MOST_TERMS = 1 << 21  # Products evaluated for all regions together.


@dataclass(frozen=True, eq=False)
class RegionComparison:
    """The regions are the cross product of `intervals`, and `differs` has an element for each."""

    intervals: Intervals
    differs: Array

    @property
    def volumes(self) -> Array:
        return np.asarray(math.prod(np.ix_(*([len(interval) for interval in axis] for axis in self.intervals))))

    @property
    def fraction(self) -> float:
        """Of the result's elements, those in regions that differ."""
        return float(self.volumes[self.differs].sum() / self.volumes.sum())


def compare(first: sc.Scalar, second: sc.Scalar, shape: Extents) -> RegionComparison | None:
    """Tests every region. None if there are too many to be worth it."""
    if (intervals := _intervals((first, second), shape)) is None:
        return None
    sums = [node for node in sc.walk(first, second) if isinstance(node, sc.Reduction)]
    terms = sum(math.prod(extents_of(node.extents)) for node in sums)
    if math.prod(map(len, intervals)) * terms > _MOST_TERMS:
        return None

    regions, positions = probes(intervals)
    wrong = ~agree(first, second, shape, positions)
    # Programs that agree at a corner and then drift apart still agree on that face, which needs no correction.
    drifts = wrong & ~wrong[regions]
    if drifts.any():
        intervals = _with_faces_apart(intervals, positions[regions[drifts]], positions[drifts])
        regions, positions = probes(intervals)
        wrong = ~agree(first, second, shape, positions)

    differs = np.zeros([len(axis) for axis in intervals], bool)
    differs.flat[regions[wrong]] = True
    return RegionComparison(intervals, differs)


def _with_faces_apart(intervals: Intervals, corners: Array, neighbours: Array) -> Intervals:
    """Adds a split point between each corner and its neighbour."""
    result = []
    for axis, along in enumerate(intervals):
        starts = set(corners[corners[:, axis] != neighbours[:, axis], axis].tolist())
        parts = ((run[:1], run[1:]) if run.start in starts else (run,) for run in along)
        result.append(tuple(itertools.chain(*parts)))
    return tuple(result)


def probes(intervals: Sequence[Sequence[range]]) -> tuple[Array, Array]:
    """Every region's corner in order, then their neighbours within the regions: the regions' numbers, and positions."""
    cells = np.indices([len(axis) for axis in intervals]).reshape(len(intervals), -1)
    starts = [np.array([interval.start for interval in along]) for along in intervals]
    corners = np.stack([along[cell] for along, cell in zip(starts, cells, strict=True)], 1)

    regions, positions = [np.arange(len(corners))], [corners]
    for axis, along in enumerate(intervals):
        seconds = np.array([interval[1] if len(interval) > 1 else interval[0] for interval in along])
        moved = corners.copy()
        moved[:, axis] = seconds[cells[axis]]
        regions.append(np.flatnonzero(moved[:, axis] != corners[:, axis]))
        positions.append(moved[regions[-1]])
    return np.concatenate(regions), np.concatenate(positions)


def _intervals(formulas: Sequence[sc.Scalar], shape: Extents) -> Intervals | None:
    """Unites the split points of all the formulas' conditions and divisions."""
    axes, nodes = ix.axes_of(shape), list(sc.walk(*formulas))
    loads = [node for node in nodes if isinstance(node, sc.Load)]
    tests = [*(load.mask for load in loads), *(node.conditions for node in nodes if isinstance(node, sc.Holds))]
    conditions = dict.fromkeys(itertools.chain(*tests))
    divisions = dict.fromkeys(division for load in loads for division in _divisions(load.offset))

    found: list[Classes] = []
    for index, divisor in (*((condition, None) for condition in conditions), *divisions):
        if not ix.depends_on(index, *axes):
            continue
        variables = [leaf for leaf in ix.leaves(index) if isinstance(leaf, ix.Variable)]
        names = [variable.expression for variable in variables]
        extents = extents_of(tuple(variable.extent for variable in variables))
        if math.prod(extents) > _LARGEST_TABLE:
            return None

        values = Evaluator(variables=grid(names, extents)).index(index)
        # A division is affine where its quotient is fixed, in blocks, or else where its remainder is, interleaved.
        tables = (values >= 0,) if divisor is None else divmod(values, divisor)
        options = [_classes(table, names, axes) for table in tables]
        found.append(min(options, key=lambda classes: math.prod(max(numbers) + 1 for numbers in classes.values())))

    return tuple(
        _progressions([classes[axis] for classes in found if axis in classes], extent)
        for axis, extent in zip(axes, shape, strict=True)
    )


def _divisions(index: Index) -> Iterator[tuple[Index, int]]:
    for atom in itertools.chain(*ix.terms_of(index)):
        if isinstance(atom, ix.Quotient | ix.Remainder):
            yield atom.left, ix.concrete(atom.right)
            yield from _divisions(atom.left)


def _classes(table: Array, variables: Sequence[Index], axes: Sequence[Index]) -> Classes:
    """Two positions along an axis are alike if the table has the same values at both, whatever the other variables."""
    classes: Classes = {}
    for place, variable in enumerate(variables):
        if variable in axes:
            numbers: dict[bytes, int] = {}
            rows = np.ascontiguousarray(np.moveaxis(table, place, 0)).reshape(table.shape[place], -1)
            keys = rows.view(f"V{rows[0].nbytes}").ravel().tolist()
            classes[variable] = [numbers.setdefault(key, len(numbers)) for key in keys]
    return classes


def _progressions(classes: Sequence[list[int]], extent: int) -> tuple[range, ...]:
    """The axis as evenly spaced runs of positions that are alike in every respect."""
    if not classes:
        return (range(extent),)
    runs: dict[tuple[int, ...], list[range]] = {}
    for position, key in enumerate(zip(*classes, strict=True)):
        alike = runs.setdefault(key, [])
        if alike and (len(alike[-1]) == 1 or position - alike[-1][-1] == alike[-1].step):
            alike[-1] = range(alike[-1].start, position + 1, position - alike[-1][-1])
        else:
            alike.append(range(position, position + 1))
    return tuple(sorted(itertools.chain(*runs.values()), key=lambda run: run.start))
