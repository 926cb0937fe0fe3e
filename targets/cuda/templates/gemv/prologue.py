"""Generates a GEMV's prologue, with which each block evaluates the whole left operand, norm included.

A team of threads shares a row. It makes one pass over the row for each phase of reductions, and a last one that puts
the values into shared memory:

    static void prefetch(p, row, thread);        // Weights only: allowed before the wait.
    static void evaluate(p, row, thread, team);
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.primitives import identity_of
from mlcc.problems import Gemm, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.codegen.hints import write_prefetches
from mlcc.targets.cuda.templates.gemm.tiled import vector_elements

_LOADS_IN_FLIGHT = 4  # For each thread.


@dataclass(frozen=True)
class _Statistic:
    """A reduction over a row. `term` is in terms of the GEMV's depth, and `total` stands for the result."""

    total: sc.Scalar
    combine: str
    term: sc.Scalar
    phase: int

    @property
    def identity(self) -> sc.Number:
        return identity_of(self.combine, self.term.dtype)


@lru_cache(maxsize=256)
def _extract_statistics(problem: Gemm) -> tuple[tuple[_Statistic, ...], sc.Scalar]:
    """The left operand's statistics, and its element in terms of them."""
    found: dict[sc.Scalar, _Statistic] = {}

    def extract(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction) or ix.product(node.extents) != extent_of(problem.depth):
            return node
        if any(isinstance(leaf, ix.Variable) and leaf.expression != problem.row for leaf in node.leaves):
            return node
        if node not in found:
            needed = set(sc.walk(node.body))
            phase = max((earlier.phase + 1 for earlier in found.values() if earlier.total in needed), default=0)
            term = sc.substitute(node.body, ix.bind(node.variables, ix.unflatten(problem.depth, node.extents)))
            found[node] = _Statistic(sc.argument(len(found), node.dtype), node.combine, term, phase)
        return found[node].total

    element = sc.cast(sc.transform(problem.left.element, extract), problem.format.dtype)
    return tuple(found.values()), element


class GemvPrologue:
    """For teams of `team` threads, and rows that are padded with zeros to `words` words of 16 bytes."""

    def __init__(self, problem: Gemm, team: int, words: int) -> None:
        self.problem, self.team, self.words = problem, team, words
        self.width = vector_elements(problem)
        self.passes = math.ceil(words / team)
        self.lane, self.word = ix.variable("lane", self.width), ix.variable("word", self.passes * team)

        self.statistics, self.element = _extract_statistics(problem)
        self.phases = 1 + max((statistic.phase for statistic in self.statistics), default=-1)
        self._values = [self.element, *(statistic.term for statistic in self.statistics)]

        nodes = list(sc.walk(*self._values))
        self.loads = sum(isinstance(node, sc.Load) and node.depends_on(problem.depth) for node in nodes)
        self.operations = 1 + sum(isinstance(node, sc.Call) for node in nodes)

    def definition(self) -> str:
        hints = Emitter(self.problem, self.lane)
        with self._each_word(hints):
            for value in self._values:
                write_prefetches(hints, self._padded(value, 0), (self.problem.row, self.word), weights_only=True)

        emitter = Emitter(self.problem, self.lane)
        for phase in range(self.phases):
            self._write_phase(emitter, [statistic for statistic in self.statistics if statistic.phase == phase])
        with self._each_word(emitter):
            values = emitter.as_vector(self._padded(self.element, 0))
            ragged = f"if (word < {self.words}) " if self.words % self.team else ""
            emitter.write(f"{ragged}team.put(word, {values});")

        parameters = "const Parameters& p, int row, int thread"
        methods = [
            source.method(f"void prefetch({parameters})", hints.lines),
            "template <class Team>",
            source.method(f"void evaluate({parameters}, const Team& team)", emitter.lines),
        ]
        return source.struct("Left", methods)

    def _write_phase(self, emitter: Emitter, statistics: list[_Statistic]) -> None:
        totals = [
            emitter.accumulator(statistic.combine, statistic.term.dtype, vector=False) for statistic in statistics
        ]
        with self._each_word(emitter):
            terms = emitter.values([self._padded(statistic.term, statistic.identity) for statistic in statistics])
            for statistic, total, term in zip(statistics, totals, terms, strict=True):
                combined = emitter.spell_call(statistic.combine, statistic.term.dtype, [total, term])
                emitter.each_lane(f"{total} = {combined};")

        for statistic, total in zip(statistics, totals, strict=True):
            number = self.statistics.index(statistic)
            emitter.write(f"{total} = team.template combine<{statistic.combine.capitalize()}>({number}, {total});")
            emitter.bind(statistic.total, total)

    @contextmanager
    def _each_word(self, emitter: Emitter) -> Iterator[None]:
        emitter.write(f"UNROLL({min(self.passes, max(1, _LOADS_IN_FLIGHT // max(self.loads, 1)))})")
        with emitter.scope(f"for (int pass = 0; pass < {self.passes}; ++pass)"):
            emitter.write(f"const int word = pass * {self.team} + thread;")
            yield

    def _padded(self, value: sc.Scalar, padding: sc.Number) -> sc.Scalar:
        depth: Index = self.word * self.width + self.lane
        moved = sc.substitute(value, ix.bind([self.problem.depth], [depth]))
        return sc.guard([extent_of(self.problem.depth) - 1 - depth], lambda: moved, sc.literal(padding, value.dtype))
