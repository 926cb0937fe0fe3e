"""Scans, scatters, searches, sorts and suppression, a row at a time. See sequences.h. None has a knob."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, TypeVar

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim
from mlcc.ir.ops.suppression import EDGES, OVERLAP_ARGUMENTS, OVERLAPS
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import DType
from mlcc.problems import ScanProblem, ScatterProblem, SearchProblem, SortProblem, SuppressionProblem
from mlcc.problems.sequences import SequenceProblem
from mlcc.targets.common.emitter import spell_literal
from mlcc.targets.common.source import C_TYPES, block, braced, constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method, value_method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.template import Knobs

Sequence = TypeVar("Sequence", bound=SequenceProblem)


class SequenceTemplate(CpuTemplate[Sequence]):
    header: ClassVar[str] = "sequences.h"
    cycles_per_source: ClassVar[int]
    cycles_per_column: ClassVar[int]

    def candidates(self, problem: Sequence, sizes: Sizes) -> Iterator[Knobs]:
        yield {}

    def estimate(self, problem: Sequence, knobs: Knobs, sizes: Sizes) -> float:
        rows = ix.concrete(count_of(problem.row), sizes)
        return costs.time_us(rows * ix.concrete(self._row_cycles(problem), sizes), rows)

    def _row_cycles(self, problem: Sequence) -> Dim:
        return self.cycles_per_source * count_of(problem.source) + self.cycles_per_column * count_of(problem.column)

    def _members(self, problem: Sequence) -> list[str]:
        """What its Row has beside those of all."""
        return []

    def _scratch_bytes(self, problem: Sequence) -> Dim:
        return 0

    def generate(self, problem: Sequence, knobs: Knobs) -> CpuKernel:
        storing = Emitter(problem)
        storing.bind(problem.result, "result")
        storing.stores(problem.stores)

        extents = {"items": problem.row, "sources": problem.source, "columns": problem.column}
        members = [
            f"using Value = {C_TYPES[problem.term.dtype]};",
            *(index_method(problem, name, count_of(variable)) for name, variable in extents.items()),
            index_method(problem, "cycles", self._row_cycles(problem), result="float"),
            value_method(Emitter(problem), "term", problem.term, "row", "source"),
            method("void", "store", ["row", "column", f"{C_TYPES[problem.result.dtype]} result"], storing.lines),
            *self._members(problem),
        ]
        writer = KernelWriter(problem)
        writer.add_phase(f"Nest<{self.name.capitalize()}<Row>>", struct("Row", members))
        return writer.finish(self.header, count_of(problem.row), thread_bytes=ix.upper(self._scratch_bytes(problem)))


def _combining(combine: str, dtype: DType) -> list[str]:
    return [
        f"static INLINE Value identity() {{ return {spell_literal(identity_of(combine, dtype), dtype)}; }}",
        f"static INLINE Value combine(Value a, Value b) {{ return math::{combine}(a, b); }}",
    ]


def _entry_bytes(problem: SequenceProblem) -> int:
    return 2 * max(problem.term.dtype.bytes, 4)


class Scan(SequenceTemplate[ScanProblem]):
    name, solves = "scan", ScanProblem
    cycles_per_source, cycles_per_column = 2, 2

    def _members(self, problem: ScanProblem) -> list[str]:
        return _combining(problem.combine, problem.term.dtype)


class Scatter(SequenceTemplate[ScatterProblem]):
    name, solves = "scatter", ScatterProblem
    cycles_per_source, cycles_per_column = 6, 4

    def _members(self, problem: ScatterProblem) -> list[str]:
        target = value_method(Emitter(problem), "target", problem.target, "row", "source")
        return [*_combining(problem.combine, problem.term.dtype), target]

    def _scratch_bytes(self, problem: ScatterProblem) -> Dim:
        return count_of(problem.column) * problem.term.dtype.bytes


class Search(SequenceTemplate[SearchProblem]):
    name, solves = "search", SearchProblem
    cycles_per_source, cycles_per_column = 0, 80

    def _members(self, problem: SearchProblem) -> list[str]:
        return [value_method(Emitter(problem), "query", problem.query, "row", "column")]


class Sort(SequenceTemplate[SortProblem]):
    name, solves, header = "sort", SortProblem, "sorting.h"
    cycles_per_source, cycles_per_column = 8, 150

    def _members(self, problem: SortProblem) -> list[str]:
        return constants({"DESCENDING": problem.descending})

    def _scratch_bytes(self, problem: SortProblem) -> Dim:
        return count_of(problem.source) * _entry_bytes(problem)


class Suppress(SequenceTemplate[SuppressionProblem]):
    name, solves, header = "suppress", SuppressionProblem, "sorting.h"
    cycles_per_source, cycles_per_column = 20, 500

    def _members(self, problem: SuppressionProblem) -> list[str]:
        loading, testing = Emitter(problem), Emitter(problem)
        edges = loading.values(problem.edges)
        names = (f"{box}.edges[{edge}]" for box in ("first", "second") for edge in range(EDGES))
        for argument, name in zip(OVERLAP_ARGUMENTS, (*names, "threshold"), strict=True):
            testing.bind(argument, name)
        verdict = testing.value(OVERLAPS)
        head = "static INLINE bool overlaps(const Box& first, const Box& second, float threshold)"
        return [
            *constants({"DESCENDING": True}),
            value_method(Emitter(problem), "limit", problem.limit),
            value_method(Emitter(problem), "threshold", problem.threshold),
            method("Box", "box", ["row", "source"], [*loading.lines, f"return {braced(edges)};"]),
            block(head, [*testing.lines, f"return {verdict};"]),
        ]

    def _scratch_bytes(self, problem: SuppressionProblem) -> Dim:
        return count_of(problem.column) * 4 * EDGES + count_of(problem.source) * _entry_bytes(problem)
