"""Generates the code with which each block of a streamed product evaluates the whole left operand, norm included.

A team of threads shares a row. It makes one pass over the row for each phase of reductions, and a last one that puts
the values into shared memory:

    static void prefetch(p, row, thread);        // Weights only: allowed before the wait.
    static void evaluate(p, row, thread, team);
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import DType
from mlcc.plan.problems import Product, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter
from mlcc.targets.cuda.templates.prefetch import write_prefetches

_LOADS_IN_FLIGHT = 4  # For each thread.


@dataclass(frozen=True)
class _Statistic:
    """A reduction over a row. `term` is in terms of the product's depth, and `total` stands for the result."""

    total: sc.Scalar
    combine: str
    term: sc.Scalar
    phase: int


@lru_cache(maxsize=256)
def take_apart(problem: Product) -> tuple[tuple[_Statistic, ...], sc.Scalar]:
    """The left operand's statistics, and its element in terms of them."""
    found: dict[sc.Scalar, _Statistic] = {}

    def extract(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction) or ix.product(node.extents) != extent_of(problem.depth):
            return node
        if any(isinstance(leaf, ix.Variable) and leaf.expression != problem.row for leaf in node.leaves):
            return node
        if node not in found:
            needed = set(sc.walk(node.body))
            phase = max((one.phase + 1 for one in found.values() if one.total in needed), default=0)
            term = sc.substitute(node.body, ix.bind(node.variables, ix.unflatten(problem.depth, node.extents)))
            found[node] = _Statistic(sc.argument(len(found), node.dtype), node.combine, term, phase)
        return found[node].total

    element = sc.cast(sc.transform(problem.left.element, extract), DType.FLOAT32)
    return tuple(found.values()), element


class LeftRows:
    """For teams of `team` threads, and rows that are padded with zeros to `words` words of 16 bytes."""

    def __init__(self, problem: Product, team: int, words: int) -> None:
        self.problem, self.team, self.words = problem, team, words
        self.statistics, self.element = take_apart(problem)
        self.width, self.passes = 16 // problem.format.dtype.bytes, -(-words // team)
        self.lane, self.word = ix.variable("lane", self.width), ix.variable("word", self.passes * team)
        self.phases = 1 + max((one.phase for one in self.statistics), default=-1)
        nodes = list(sc.walk(self.element, *(one.term for one in self.statistics)))
        self.loads = sum(isinstance(one, sc.Load) and one.depends_on(problem.depth) for one in nodes)
        self.operations = 1 + sum(isinstance(one, sc.Call) for one in nodes)

    def definition(self) -> str:
        hints, emitter = Emitter(self.problem, self.lane), Emitter(self.problem, self.lane)
        with self._each_word(hints):
            for value in (self.element, *(one.term for one in self.statistics)):
                write_prefetches(hints, self._padded(value, 0), (self.problem.row, self.word), weights_only=True)
        for phase in range(self.phases):
            self._write_phase(emitter, [one for one in self.statistics if one.phase == phase])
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
        totals = [emitter.accumulator(one.combine, one.term.dtype, vector=False) for one in statistics]
        with self._each_word(emitter):
            terms = emitter.values(
                [self._padded(one.term, identity_of(one.combine, one.term.dtype)) for one in statistics]
            )
            for one, total, term in zip(statistics, totals, terms, strict=True):
                emitter.each_lane(f"{total} = {emitter.spell_call(one.combine, one.term.dtype, [total, term])};")
        for one, total in zip(statistics, totals, strict=True):
            number = self.statistics.index(one)
            emitter.write(f"{total} = team.template combine<{one.combine.capitalize()}>({number}, {total});")
            emitter.bind(one.total, total)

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
