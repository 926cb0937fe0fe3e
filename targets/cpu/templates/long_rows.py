"""The template for rows that are too few, too long or too interleaved for a thread to take one each.

A group norm of a channels-last image is all three. So every pass runs over the whole tensor in the order of memory, as
a loop nest: one for the partial totals of each reduction, and one for the stores. Small nests in between finish the
totals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.primitives import identity_of
from mlcc.ir.strided import stride_along
from mlcc.problems import RowNest, Store, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common import loops
from mlcc.targets.common.loops import Axes, Stores
from mlcc.targets.common.row_phases import ReductionTerm, RowStore, split_into_phases
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.loop_nest import LoopTiling, best_tiling
from mlcc.targets.cpu.templates.row_nest import RowTiling, row_candidates
from mlcc.targets.template import Knobs

_TREE = 8  # Terms that are combined pairwise.
_SHORTEST_AXIS = 128
_SHORTEST_DENSE_ROW = 8192  # A shorter one stays in L1 from each pass to the next.


def _in_memory_order(axes: Axes, offsets: Sequence[Index]) -> Axes:
    """By their strides in the offset that depends on most of them."""
    offset = max(offsets, key=lambda offset: sum(ix.depends_on(offset, axis) for axis in axes), default=0)

    def stride(axis: Index) -> float:
        _, step = stride_along(offset, axis) or (0, 0)
        return abs(ix.upper(step)) or float("inf")

    return tuple(sorted((axis for axis in axes if axis != 0), key=stride, reverse=True))


def _longest(columns: Axes) -> Index:
    return max(columns, key=lambda column: ix.upper(extent_of(column)))


class Passes:
    """The nests that compute a problem, in order."""

    def __init__(self, problem: RowNest, steps: int, lanes: int) -> None:
        self.writer, self.steps, self.lanes = KernelWriter(problem), steps, lanes
        self.nests: list[LoopTiling | RowTiling] = []
        self._totals: dict[sc.Scalar, sc.Scalar] = {}

        stores, self.rows, self.columns = split_into_phases(problem)
        self.long = _longest(self.columns)
        terms = [store for store in stores if isinstance(store, ReductionTerm)]
        self.order = _in_memory_order((*self.rows, *self.columns), [x.offset for x in loops.loads_of(tuple(terms))])
        self.inner = self.order[self.order.index(self.long) + 1 :]

        for phase in sorted({term.phase for term in terms}):
            self._reduce([term for term in terms if term.phase == phase])
        if row_stores := tuple(store for store in stores if isinstance(store, RowStore)):
            self._add_loops(tuple(replace(x, value=self._with_totals(x.value)) for x in row_stores), self.rows)
        if plain := tuple(store for store in stores if type(store) is Store):
            self._add_loops(self._hoist(plain), _in_memory_order(self.order, [store.offset for store in plain]))

    def _add_loops(self, stores: Stores, axes: Axes) -> None:
        self.nests.append(best_tiling(stores, axes, self.lanes))

    def _keep(self, value: sc.Scalar, axes: Axes) -> tuple[Store, sc.Scalar]:
        """The store of a value to scratch memory, and the load of it."""
        shape = [extent_of(axis) for axis in axes]
        slot, offset = self.writer.scratch(value.dtype, ix.product(shape)), ix.flatten(axes, shape)
        return Store(slot, offset, value), sc.load(value.dtype, slot, offset)

    def _with_totals(self, value: sc.Scalar) -> sc.Scalar:
        return sc.transform(value, lambda node: self._totals.get(node, node))

    def _hoist(self, stores: Stores) -> Stores:
        """Computes what follows from the totals alone, such as a norm's scale, in a nest of its own.

        It is repeated along the inner columns, so that one vector may span several groups of channels.
        """
        stores = tuple(replace(store, value=self._with_totals(store.value)) for store in stores)
        axes = tuple(axis for axis in self.order if axis in self.rows or axis in self.inner)
        totals = set(self._totals.values())

        def is_invariant(node: sc.Scalar) -> bool:
            return all(isinstance(leaf, ix.Size) or leaf.expression in axes for leaf in node.leaves)

        operands = (x for node in sc.walk(*loops.values_of(stores)) if not is_invariant(node) for x in node.operands)
        kept = {x: self._keep(x, axes) for x in dict.fromkeys(operands) if is_invariant(x) and totals & {*sc.walk(x)}}
        if kept:
            self._add_loops(tuple(store for store, _ in kept.values()), axes)
        return tuple(
            replace(store, value=sc.transform(store.value, lambda node: kept[node][1] if node in kept else node))
            for store in stores
        )

    def _reduce(self, terms: Sequence[ReductionTerm]) -> None:
        """Each partial total takes `steps` positions along the long axis. They lie `width` apart, to fill a vector."""
        width = self.lanes if count_points(self.inner) < self.lanes else 1
        extent = extent_of(self.long)
        block, within = ix.variable("block", ix.ceil_divide(extent, self.steps * width)), ix.variable("within", width)

        def pairwise(term: ReductionTerm, value: sc.Scalar, count: int, step: Sequence[Index]) -> sc.Scalar:
            """A tree rounds less than a chain, and waits less."""
            if count > 1:
                halves = (pairwise(term, value, count // 2, [2 * step[0] + half]) for half in range(2))
                return sc.call(term.combine, *halves)
            position = (block * self.steps + step[0]) * width + within
            nothing = sc.literal(identity_of(term.combine, value.dtype), value.dtype)
            moved = sc.substitute(value, ix.bind([self.long], [position]))
            return sc.guard([extent - 1 - position], lambda: moved, nothing)

        def with_blocks(axes: Axes) -> Axes:
            return tuple(x for axis in axes for x in ((block, within) if axis == self.long else (axis,)) if x != 0)

        def total_of(term: ReductionTerm, load: sc.Scalar) -> sc.Scalar:
            extents = [extent_of(column) for column in columns]
            return sc.reduction(term.combine, extents, lambda index: sc.substitute(load, ix.bind(columns, index)))

        axes = with_blocks(self.order)
        columns = tuple(axis for axis in axes if axis not in self.rows)
        partials, totals = [], []
        for term, hoisted in zip(terms, self._hoist(tuple(terms)), strict=True):
            part = sc.reduction(term.combine, [self.steps // _TREE], partial(pairwise, term, hoisted.value, _TREE))
            store, load = self._keep(part, axes)
            total, self._totals[term.total] = self._keep(total_of(term, load), self.rows)
            partials.append(store)
            totals.append(total)
        self._add_loops(tuple(partials), axes)

        rest = RowNest(self.writer.problem.slots, tuple(totals), False, self.rows, columns, rows_are_adjacent=False)
        tilings = (RowTiling(rest, knobs) for knobs in row_candidates(rest, self.lanes))
        self.nests.append(min(tilings, key=lambda tiling: tiling.cycles({})))


_passes = lru_cache(maxsize=16)(Passes)


class LongRowsTemplate(CpuTemplate[RowNest]):
    """Knob: the `items` that a partial total takes."""

    name = "long_rows"
    solves = RowNest

    def candidates(self, problem: RowNest, sizes: Sizes) -> Iterator[Knobs]:
        _, _, columns = split_into_phases(problem)
        is_dense = len(columns) == 1 and not problem.rows_are_adjacent
        if count_points([_longest(columns)]) >= (_SHORTEST_DENSE_ROW if is_dense else _SHORTEST_AXIS):
            yield {"items": 32}

    def estimate(self, problem: RowNest, knobs: Knobs, sizes: Sizes) -> float:
        stores, _, _ = split_into_phases(problem)
        readings = len({store.phase for store in stores if isinstance(store, ReductionTerm)})
        nests = _passes(problem, int(knobs["items"]), self.lanes).nests
        computing = sum(costs.time_us(nest.cycles(sizes), ix.concrete(nest.items, sizes)) for nest in nests)
        traffic = costs.traffic_cycles(problem.work(sizes).bytes) * (1 + readings) / 2
        return costs.overlapped(computing, costs.time_us(traffic, costs.CORES))

    def generate(self, problem: RowNest, knobs: Knobs) -> CpuKernel:
        passes = Passes(problem, int(knobs["items"]), self.lanes)
        for number, nest in enumerate(passes.nests):
            passes.writer.add_phase(f"Nest<Pass{number}>", nest.definition(passes.writer.problem, f"Pass{number}"))
        return passes.writer.finish("nest.h", passes.nests[0].items)
