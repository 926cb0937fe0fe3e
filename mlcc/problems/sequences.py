"""Scans, sorts, searches, scatters and suppression: each result depends on a whole row of terms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.reductions import UFUNCS
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import Array, DType
from mlcc.problems.base import Problem, count_points, extent_of
from mlcc.problems.keys import Part


@dataclass(frozen=True)
class SequenceProblem(Problem):
    """For each `row`, turns `term` at every `source` into a `result` at every `column`.

    `term` is in terms of row and source, and the stores of row, column and `result`. The variables have those names.
    """

    row: Index
    column: Index
    source: Index
    term: sc.Scalar

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, self.term.dtype)

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.row,), (self.column,)

    def inner_variables(self) -> tuple[Index, ...]:
        return (self.source,)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.term, *super().expressions())

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        columns = evaluator.index(self.column).reshape(-1)
        return [self._whole_rows(evaluator)[:, columns]]

    @abstractmethod
    def _whole_rows(self, evaluator: Evaluator) -> Array:
        """The results `[row, column]`, at the evaluator's rows and at every column."""

    def _along_sources(self, evaluator: Evaluator, value: sc.Scalar) -> Array:
        return self._along(self.source, evaluator, value)

    def _along(self, variable: Index, evaluator: Evaluator, value: sc.Scalar) -> Array:
        places = np.arange(count_points([variable], evaluator.sizes))
        values = evaluator.over({variable: places}).scalar(value)
        return np.broadcast_to(values, (evaluator.index(self.row).size, len(places)))

    def _key_parts(self) -> Sequence[Part]:
        return self.row, self.column, self.source, self.term


@dataclass(frozen=True)
class ScanProblem(SequenceProblem):
    """The result combines the terms up to and including the column's own."""

    combine: str

    title = "Scan"
    tag = "ScanProblem"

    def _whole_rows(self, evaluator: Evaluator) -> Array:
        return ops.Scan(self.combine, 1).reference([self._along_sources(evaluator, self.term)], evaluator.sizes)

    def _key_parts(self) -> Sequence[Part]:
        return *super()._key_parts(), self.combine


@dataclass(frozen=True)
class SortProblem(SequenceProblem):
    """The result is the source whose term has `column` others ahead of it, in the order of `ops.Sort`."""

    descending: bool

    title = "Sort"
    tag = "SortProblem"

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, DType.INT32)

    def _whole_rows(self, evaluator: Evaluator) -> Array:
        sort = ops.Sort(1, extent_of(self.column), self.descending)
        return sort.reference([self._along_sources(evaluator, self.term)], evaluator.sizes)

    def _key_parts(self) -> Sequence[Part]:
        return *super()._key_parts(), self.descending


@dataclass(frozen=True)
class SearchProblem(SequenceProblem):
    """The result is the number of terms, which are sorted, that `ops.Search` finds ahead of the column's query."""

    query: sc.Scalar  # In terms of row and column.

    title = "Search"
    tag = "SearchProblem"

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, DType.INT32)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.query, *super().expressions())

    def _whole_rows(self, evaluator: Evaluator) -> Array:
        operands = self._along_sources(evaluator, self.term), self._along(self.column, evaluator, self.query)
        return ops.Search().reference(operands, evaluator.sizes)

    def _key_parts(self) -> Sequence[Part]:
        return *super()._key_parts(), self.query


@dataclass(frozen=True)
class ScatterProblem(SequenceProblem):
    """The result combines the terms whose `target` is the column. A term is evaluated only if its target is one."""

    combine: str
    target: sc.Scalar  # An int32, in terms of row and source.

    title = "Scatter"
    tag = "ScatterProblem"

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.target, *super().expressions())

    def _whole_rows(self, evaluator: Evaluator) -> Array:
        terms, targets = self._along_sources(evaluator, self.term), self._along_sources(evaluator, self.target)
        shape = len(terms), count_points([self.column], evaluator.sizes)
        results = np.full(shape, identity_of(self.combine, self.term.dtype), terms.dtype)

        lands = targets >= 0
        UFUNCS[self.combine].at(results, (np.nonzero(lands)[0], targets[lands]), terms[lands])
        return results

    def _looked_up(self) -> list[tuple[sc.Scalar, Dim]]:
        return [*super()._looked_up(), (self.target, extent_of(self.column))]

    def _key_parts(self) -> Sequence[Part]:
        return *super()._key_parts(), self.combine, self.target


@dataclass(frozen=True)
class SuppressionProblem(SequenceProblem):
    """The result is the source whose box `ops.Suppress` keeps in the column's place, or -1. The terms are scores."""

    edges: tuple[sc.Scalar, ...]  # Of a box, in terms of row and source.
    threshold: sc.Scalar
    limit: sc.Scalar  # An int32.

    title = "Suppression"
    tag = "SuppressionProblem"

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, DType.INT32)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (*self.edges, self.threshold, self.limit, *super().expressions())

    def _whole_rows(self, evaluator: Evaluator) -> Array:
        boxes = np.stack([self._along_sources(evaluator, edge) for edge in self.edges], -1)
        scores = self._along_sources(evaluator, self.term)[:, None]
        operands = boxes, scores, evaluator.scalar(self.threshold), evaluator.scalar(self.limit)
        return ops.Suppress(extent_of(self.column)).reference(operands, evaluator.sizes)[:, 0]

    def _key_parts(self) -> Sequence[Part]:
        return *super()._key_parts(), self.edges, self.threshold, self.limit
