"""The row-nest template: a thread takes a whole row through each reduction in turn, and then makes its stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import DType
from mlcc.problems import Problem, RowNest, Store, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common import loops
from mlcc.targets.common.row_phases import ReductionTerm, RowStore, split_into_phases
from mlcc.targets.common.source import C_TYPES, struct
from mlcc.targets.common.widths import index_type
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method, vector_function
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.template import Knobs

_LONGEST_SINGLE_SUM = 1024  # Terms in one lane. A longer sum is made in double precision.
_SHORTEST_STREAM = 32  # Adjacent elements.


def row_candidates(problem: RowNest, lanes: int) -> Iterator[Knobs]:
    _, rows, columns = split_into_phases(problem)
    yield {"along": "columns", "width": 1}
    for along, axes in (("columns", columns), ("rows", rows)):
        if axes[-1] != 0:
            yield {"along": along, "width": lanes}


class RowTiling:
    """The loops that a setting of the knobs gives."""

    def __init__(self, problem: RowNest, knobs: Knobs) -> None:
        stores, rows, columns = split_into_phases(problem)
        self.along_rows = knobs["along"] == "rows"
        stores, chunk, self.lane = loops.vectorise(
            stores, (rows if self.along_rows else columns)[-1], int(knobs["width"])
        )
        self.rows = (*rows[:-1], chunk) if self.along_rows else rows
        self.columns = columns if self.along_rows else (*columns[:-1], chunk)

        terms = [store for store in stores if isinstance(store, ReductionTerm)]
        self.phases = [[term for term in terms if term.phase == phase] for phase in sorted({x.phase for x in terms})]
        self.row_stores = [store for store in stores if isinstance(store, RowStore)]
        self.stores = [store for store in stores if type(store) is Store]
        if not self.along_rows:  # No lane is past the end of a row's own store.
            self.row_stores = [replace(store, mask=self._for_row(store.mask)) for store in self.row_stores]

    def _for_row(self, mask: sc.Conditions) -> sc.Conditions:
        return tuple(condition for condition in mask if not ix.depends_on(condition, self.lane, *self.columns))

    @property
    def items(self) -> ix.Dim:
        return ix.product(map(count_of, self.rows))

    def step_cycles(self, sizes: Sizes) -> float:
        """Of all the passes over a row, for each step along it. A reduction waits for its own last result."""
        passes = (costs.step_cycles(phase, self.lane, sizes) for phase in self.phases)
        return sum(max(cycles, 3) for cycles in passes) + costs.step_cycles(self.stores, self.lane, sizes)

    def cycles(self, sizes: Sizes) -> float:
        across_lanes = 0 if self.along_rows or self.lane == 0 else 25 * len(self.phases)
        each = 10 + across_lanes + count_points(self.columns, sizes) * self.step_cycles(sizes)
        return count_points(self.rows, sizes) * each

    def definition(self, problem: Problem, name: str) -> str:
        """The Body of a Nest."""
        emitter = Emitter(problem, self.lane)
        emitter.declare_digits(ix.variable("item", self.items), self.rows)
        for terms in self.phases:
            self._reduce(emitter, terms)
        emitter.stores(self.row_stores)
        if self.stores:
            with self._each_column(emitter, [store.value for store in self.stores]):
                emitter.stores(self.stores)

        cycles = ix.product(map(count_of, self.columns)) * round(self.step_cycles({})) + 40
        members = [
            index_method(problem, "items", self.items, result="int64_t"),
            index_method(problem, "cycles", cycles, result="float"),
            method("void", "run", [f"{index_type(self.items)} item", "char* scratch"], emitter.lines),
        ]
        return struct(name, members)

    @contextmanager
    def _each_column(self, emitter: Emitter, values: Sequence[sc.Scalar]) -> Iterator[None]:
        """What is the same for the whole row, such as a norm's scale, is computed first."""
        moving = [node for node in sc.walk(*values) if node.depends_on(*self.columns)]
        known = *self.rows, self.lane
        operands = (operand for node in moving for operand in node.operands)
        emitter.values(
            [x for x in operands if all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in x.leaves)]
        )
        with ExitStack() as nest:
            for column in self.columns:
                nest.enter_context(emitter.between(column, 0, extent_of(column)))
            yield

    def _reduce(self, emitter: Emitter, terms: Sequence[ReductionTerm]) -> None:
        values = [self._summand(term) for term in terms]
        is_vector = self.lane != 0
        totals = [
            emitter.accumulator(term.combine, x.dtype, vector=is_vector) for term, x in zip(terms, values, strict=True)
        ]
        with self._each_column(emitter, values):
            emitter.values(values)
            for term, total, value in zip(terms, totals, values, strict=True):
                emitter.combine_into(total, term.combine, value)

        for term, total, value in zip(terms, totals, values, strict=True):
            name, kind = f"total{term.buffer}", C_TYPES[term.value.dtype]
            if is_vector and self.along_rows:
                emitter.write(f"const Vector<{kind}> {name} = convert<{kind}>({emitter.name_of(total)});")
            elif is_vector:
                combine = f"{vector_function(term.combine, value.dtype)}<Vector<{C_TYPES[value.dtype]}>>"
                emitter.write(f"const {kind} {name} = across_lanes({emitter.name_of(total)}, {combine})[0];")
            else:
                emitter.write(f"const {kind} {name} = {total};")
            emitter.bind(term.total, name, vector=is_vector and self.along_rows)

    def _summand(self, term: ReductionTerm) -> sc.Scalar:
        value = term.value
        if term.mask and not self.along_rows:
            value = sc.where(sc.holds(term.mask), value, identity_of(term.combine, value.dtype))
        is_long = ix.upper(ix.product(map(extent_of, self.columns))) > _LONGEST_SINGLE_SUM
        return sc.cast(value, DType.FLOAT64) if is_long and term.combine == "add" and value.dtype.is_float else value


class RowNestTemplate(CpuTemplate[RowNest]):
    """Knobs: whether vectors run `along` the columns or the rows, and their `width`."""

    name = "row_nest"
    solves = RowNest

    def candidates(self, problem: RowNest, sizes: Sizes) -> Iterator[Knobs]:
        return row_candidates(problem, self.lanes)

    def estimate(self, problem: RowNest, knobs: Knobs, sizes: Sizes) -> float:
        tiling = RowTiling(problem, knobs)
        traffic = costs.traffic_cycles(problem.work(sizes).bytes)
        if problem.rows_are_adjacent or len(tiling.columns) > 1:  # Prefetchers miss a row that comes in short runs.
            run = tiling.lane if tiling.along_rows else problem.columns[-1]
            traffic *= (1 + len(tiling.phases)) / 2 * max(_SHORTEST_STREAM / max(count_points([run], sizes), 1), 1)
        return costs.time_us(costs.overlapped(tiling.cycles(sizes), traffic), ix.concrete(tiling.items, sizes))

    def generate(self, problem: RowNest, knobs: Knobs) -> CpuKernel:
        writer, tiling = KernelWriter(problem), RowTiling(problem, knobs)
        writer.add_phase("Nest<Body>", tiling.definition(problem, "Body"))
        return writer.finish("nest.h", tiling.items)
