"""The template for reductions along rows and the work around them: softmax, norms, global pooling, argmax.

Knobs:
    width    lanes of a vector, along the columns or along the rows, whichever are adjacent
    members  threads of one block that share a row
    split_k  blocks of a cluster that share a row
    items    vectors that each member holds at a time
    across   vectors of adjacent rows that a warp reads together
    threads  in a block

If one round of items covers the row, it is read once and stays in registers. Otherwise every phase loops over it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from types import MappingProxyType

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import Array
from mlcc.problems import RowNest, extent_of
from mlcc.targets.common import loops
from mlcc.targets.common.emitter import spell_literal
from mlcc.targets.common.loops import Stores
from mlcc.targets.common.row_phases import ReductionTerm, RowStore, split_into_phases
from mlcc.targets.common.widths import index_type
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.nests import per_thread, warp_costs
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_ROW_REGISTERS = 64
_MOST_SHARED_BYTES = 48 * 1024
_CLUSTER = 8  # The largest that every GPU with clusters can schedule.


@dataclass(frozen=True)
class RowTiling:
    """The knobs."""

    width: int = 1
    members: int = 1
    split_k: int = 1
    items: int = 1
    across: int = 1
    threads: int = WARP

    @property
    def teams(self) -> int:
        """In a block."""
        return self.threads // self.members

    @property
    def in_warp(self) -> int:
        """The members of a team that share a warp."""
        return min(self.members, WARP // self.across)

    @property
    def parts(self) -> int:
        """The warps that a team spans."""
        return self.members // self.in_warp * self.split_k

    @property
    def spare_registers(self) -> int:
        """What a thread may fill with loads, leaving room for the same values widened."""
        return min(occupancy.REGISTER_FILE // self.threads, occupancy.MOST_REGISTERS) * 3 // 8


def _tiling_of(knobs: Knobs) -> RowTiling:
    return RowTiling(**{name: int(value) for name, value in knobs.items()})


class ThreadShare:
    """One member's share of a row. `digits` number the tasks, and `round` counts the passes of a phase's loop."""

    def __init__(self, problem: RowNest, width: int, members: int, items: int) -> None:
        self.problem = problem
        self.total_lanes = width if problem.rows_are_adjacent else 1
        stores, rows, columns = split_into_phases(problem)

        if problem.rows_are_adjacent:
            stores, chunk, self.lane = loops.vectorise(stores, rows[-1], width)
            rows = (*rows[:-1], chunk)
        self.digits = rows
        self.tasks = ix.product(map(extent_of, rows))
        self.row_stores: Stores = tuple(store for store in stores if isinstance(store, RowStore))

        stores = tuple(store for store in stores if not isinstance(store, RowStore))
        row_is_not_empty = tuple(extent_of(column) - 1 for column in columns)
        stores = loops.substitute(stores, {}, row_is_not_empty, columns)
        if not problem.rows_are_adjacent:
            stores, chunk, self.lane = loops.vectorise(stores, columns[-1], width)
            columns = (*columns[:-1], chunk)

        # Deal the row's vectors out to the members.
        stores, place = loops.merge_axes(stores, columns, "place")
        places, at_once = extent_of(place), members * items
        self.member, step = ix.variable("member", members), ix.variable("step", items)
        self.round = ix.variable("pass", 1 if ix.upper(places) <= at_once else ix.ceil_divide(places, at_once))
        index = (self.round * items + step) * members + self.member
        mask = () if ix.divides(at_once, places) and self.round != 0 else (places - 1 - index,)
        stores = loops.substitute(stores, ix.bind([place], [index]), mask, (step, self.member))

        totals = [store for store in stores if isinstance(store, ReductionTerm)]
        phases = sorted({total.phase for total in totals})
        self.phases = [[total for total in totals if total.phase == phase] for phase in phases]

        unrolled = loops.unroll(stores, step)
        self.stores: Stores = tuple(store for store in unrolled if not isinstance(store, ReductionTerm))
        self.terms = tuple(store for store in unrolled if isinstance(store, ReductionTerm))

    def terms_of(self, phase: int) -> tuple[ReductionTerm, ...]:
        return tuple(term for term in self.terms if term.phase == phase)

    def area_bytes(self, total: ReductionTerm, tiling: RowTiling) -> int:
        """Of shared memory, for the parts of one reduction."""
        cell = 8 if tiling.split_k > 1 else total.value.dtype.bytes
        return tiling.parts * tiling.teams * self.total_lanes * cell if tiling.parts > 1 else 0

    def areas(self, tiling: RowTiling) -> tuple[dict[int, int], int]:
        """Where each total's parts lie in shared memory, after the barriers, and where they all end."""
        starts = {}
        end = 8 * len(self.phases) if tiling.split_k > 1 else 0
        for total in itertools.chain(*self.phases):
            starts[total.buffer] = end + -end % 16
            end = starts[total.buffer] + self.area_bytes(total, tiling)
        return starts, end

    def blocks(self, tiling: RowTiling) -> Dim:
        return ix.ceil_divide(self.tasks, tiling.teams) * tiling.split_k

    def work(self, tiling: RowTiling, sizes: Sizes) -> WarpWork:
        thread = np.arange(WARP)
        task = thread // (tiling.across * tiling.members) * tiling.across + thread % tiling.across
        values = warp_costs.digits_of(task, self.digits, sizes)
        values |= {self.member: thread // tiling.across % tiling.members, self.round: 0 * thread}
        warp = warp_costs.FirstWarp(self.problem, sizes, values, self.lane)

        work = WarpWork(instructions=15 + 5 * len(self.digits))
        if self.round == 0:
            work = work.then(warp.work(self.stores + self.row_stores, self.terms))
        else:
            rounds = ix.concrete(extent_of(self.round), sizes)
            for phase in range(len(self.phases)):
                work = work.then(warp.work((), self.terms_of(phase)), rounds)
            work = work.then(warp.work(self.stores), rounds if self.stores else 0)

        for totals in self.phases:
            work = work.then(_combining_work(tiling, len(totals) * self.total_lanes))
        return work


def _combining_work(tiling: RowTiling, values: int) -> WarpWork:
    """To reduce so many values across a team: shuffles in each warp, and then the warps' parts in shared memory."""
    shuffles, reads = tiling.in_warp.bit_length() - 1, tiling.parts
    if tiling.parts > 8:  # The lanes share out the parts, and shuffle again.
        shuffles, reads = 2 * shuffles, -(-tiling.parts // tiling.in_warp)

    if tiling.split_k > 1:
        barrier_cycles = costs.CLUSTER_BARRIER_CYCLES
    else:
        barrier_cycles = costs.BARRIER_CYCLES if tiling.parts > 1 else 0

    moves = values * (shuffles + reads)
    return WarpWork(2 * moves, moves, stall_cycles=shuffles * costs.SHUFFLE_CYCLES + barrier_cycles)


@lru_cache(maxsize=128)
def _cached_share(problem: RowNest, width: int, members: int, items: int) -> ThreadShare:
    return ThreadShare(problem, width, members, items)


def _share(problem: RowNest, tiling: RowTiling) -> ThreadShare:
    return _cached_share(problem, tiling.width, tiling.members * tiling.split_k, tiling.items)


class _BodyWriter:
    """Writes the body of `run`."""

    def __init__(self, share: ThreadShare, tiling: RowTiling) -> None:
        self.share, self.tiling = share, tiling
        self.emitter = Emitter(share.problem, share.lane)

    def lines(self) -> list[str]:
        share, emitter = self.share, self.emitter
        per_thread.declare_digits(emitter, ix.Variable("task", share.tasks).expression, share.digits)
        if share.member != 0:
            emitter.write("const int member = team.member;")

        stores = (*share.stores, *share.row_stores)
        known = (*share.digits, share.member, share.lane)
        loads = list(per_thread.independent_loads((*share.terms, *stores), known))
        loads.sort(key=lambda load: per_thread.is_weight(share.problem, load))  # The row itself has the first claim.
        early = per_thread.early_loads(share.problem, loads, share.lane, self.tiling.spare_registers)
        per_thread.load_around_wait(emitter, early, per_thread.independent_offsets(stores, known))

        for phase, totals in enumerate(share.phases):
            self._reduce(phase, totals)

        if share.stores:
            with emitter.scope("if (team.has_task)"), self._rounds():
                emitter.stores(share.stores)
        if share.row_stores:
            with emitter.scope("if (team.has_task && team.member == 0)"):
                emitter.stores(share.row_stores)
        return emitter.lines

    def _rounds(self) -> AbstractContextManager[None]:
        return nullcontext() if self.share.round == 0 else self.emitter.loop(self.share.round, 1)

    def _reduce(self, phase: int, totals: list[ReductionTerm]) -> None:
        emitter, areas = self.emitter, self.share.areas(self.tiling)[0]
        partials = {
            total.buffer: emitter.accumulator(total.combine, total.value.dtype, vector=True) for total in totals
        }
        terms = self.share.terms_of(phase)
        with self._rounds():
            for term, text in zip(terms, emitter.values([term.value for term in terms]), strict=True):
                partial = partials[term.buffer]
                update = f"{partial} = {emitter.spell_call(term.combine, term.value.dtype, [partial, text])};"
                emitter.each_lane(f"if ({emitter.conditions(term.mask)}) {update}" if term.mask else update)

        for total in totals:
            combine, partial = total.combine.capitalize(), partials[total.buffer].removesuffix("[lane]")
            own = partial if self.share.problem.rows_are_adjacent else f"fold<{combine}>({partial})"
            offer = f"team.offer<{combine}>({phase}, {areas[total.buffer]}, {own})"
            emitter.write(f"const auto part{total.buffer} = {offer};")

        phase_bytes = sum(self.share.area_bytes(total, self.tiling) for total in totals)
        emitter.write(f"team.meet({phase}, {phase_bytes});")

        for total in totals:
            name, dtype = f"total{total.buffer}", total.value.dtype
            identity = spell_literal(identity_of(total.combine, dtype), dtype)
            arguments = f"{areas[total.buffer]}, part{total.buffer}, {identity}"
            emitter.write(f"const auto {name} = team.total<{total.combine.capitalize()}>({arguments});")
            is_vector = self.share.total_lanes > 1
            emitter.bind(total.total, name if is_vector else f"{name}[0]", vector=is_vector)


def _tilings(problem: RowNest, target: Target, sizes: Sizes) -> Iterator[RowTiling]:
    """Teams of several sizes, from those that hold a row with one vector for each member to those that must loop."""
    stores, rows, columns = split_into_phases(problem)
    axis = (rows if problem.rows_are_adjacent else columns)[-1]
    extent = extent_of(axis)
    widest = min(per_thread.widest_vector(problem, axis, stores), per_thread.power_of_two_above(ix.upper(extent)))
    aligned = next(width for width in (16, 8, 4, 2, 1) if width <= widest and ix.divides(width, extent))
    operations = loops.operation_count(stores)

    for width in dict.fromkeys((widest, aligned if aligned < widest else max(widest // 4, 1))):
        chunks = ix.ceil_divide(extent, width)
        if problem.rows_are_adjacent:
            places = ix.product(map(extent_of, columns))
            whole = min(per_thread.power_of_two_above(ix.upper(chunks)), WARP)
            spreads = list(dict.fromkeys(min(max(count // width, 1), whole) for count in (16, 64)))
        else:
            places, spreads = ix.product([*map(extent_of, columns[:-1]), chunks]), [1]

        registers = max(per_thread.vector_registers(problem, loops.loads_of(stores), axis, width), 2 * width)
        most_items = max(min(8, _ROW_REGISTERS // registers, per_thread.LARGEST_BODY // max(operations, 1)), 1)
        for across in spreads:
            base = RowTiling(width=width, across=across)
            yield from _teams(base, ix.concrete(places, sizes), ix.upper(places), most_items, target)


def _teams(base: RowTiling, places: int, most_places: int, most_items: int, target: Target) -> Iterator[RowTiling]:
    """For a row that usually has `places` vectors."""
    in_warp, largest = WARP // base.across, 512 // base.across
    splits = (1, _CLUSTER) if target.has_clusters and places >= 2 * largest else (1,)
    item_counts = dict.fromkeys(min(items, most_items) for items in (1, 2, 3, 4, 8))

    for split_k, items in itertools.product(splits, item_counts):
        wanted = max(-(-places // (items * split_k)), 1)
        covering = per_thread.power_of_two_above(wanted) if wanted <= in_warp else wanted + -wanted % in_warp
        if covering > largest and items < most_items:
            continue

        for members in (covering,) if covering <= largest else (largest, largest // 2, largest // 4):
            needed = max(-(-most_places // (members * split_k)), 1)  # To hold the longest row.
            tiling = replace(base, members=members, split_k=split_k, items=needed if needed <= most_items else items)
            span = members * base.across
            for threads in (WARP, 128) if split_k == 1 else (WARP,):
                yield replace(tiling, threads=max(threads // span, 1) * span)


class RowNestTemplate(CudaTemplate[RowNest]):
    name = "row_nest"
    solves = RowNest
    former_knobs = MappingProxyType({"cluster": "split_k", "steps": "items"})

    def candidates(self, problem: RowNest, sizes: Sizes) -> Iterator[Knobs]:
        tilings = dict.fromkeys(_tilings(problem, self.target, sizes))
        fitting = [tiling for tiling in tilings if _share(problem, tiling).areas(tiling)[1] <= _MOST_SHARED_BYTES]
        return map(asdict, fitting or [RowTiling()])

    def estimate(self, problem: RowNest, knobs: Knobs, sizes: Sizes) -> float:
        tiling = _tiling_of(knobs)
        share = _share(problem, tiling)
        blocks, footprint = ix.concrete(share.blocks(tiling), sizes), warp_costs.footprint(problem, sizes)
        return warp_costs.time_us(share.work(tiling, sizes), blocks, tiling.threads, footprint, self.target)

    def generate(self, problem: RowNest, knobs: Knobs) -> CudaKernel:
        tiling = _tiling_of(knobs)
        share = _share(problem, tiling)
        shape = {name.upper(): getattr(tiling, name) for name in ("threads", "members", "across", "split_k")}
        task_type = index_type(share.tasks, tiling.teams)  # The last block may have teams to spare.
        signature = f"void run(const Parameters& p, {task_type} task, const Team<Body>& team, Hooks& hooks)"
        members = [
            *source.constants({**shape, "PHASES": len(share.phases)}),
            index_method(problem, "tasks", share.tasks, result_type=task_type),
            "template <class Hooks>",
            source.method(signature, _BodyWriter(share, tiling).lines()),
        ]
        return CudaKernel(
            problem=problem,
            header="nests/row_nest.cuh",
            definitions=[source.struct("Body", members), "using Kernel = RowNest<Body>;"],
            blocks=share.blocks(tiling),
            threads=tiling.threads,
            shared_bytes=share.areas(tiling)[1],
            cluster=tiling.split_k,
        )

    def coverage(self, problem: RowNest, knobs: Knobs, tiles: Array) -> Coverage:
        tiling = _tiling_of(knobs)
        share = _share(problem, tiling)
        ranges = per_thread.digit_ranges(share.digits, tiles, tiling.teams)
        return Coverage(ranges, (*share.stores, *share.row_stores), tuple(loops.values_of(share.terms)))


TEMPLATES = (RowNestTemplate,)
