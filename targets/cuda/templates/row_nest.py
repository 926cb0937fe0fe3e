"""The template for reductions along rows and the work around them: softmax, norms, global pooling, argmax.

Knobs:
    width    lanes of a vector, along the columns or along the rows, whichever are adjacent
    members  threads of one block that share a row
    cluster  blocks that share a row
    steps    vectors that each member holds at a time
    across   vectors of adjacent rows that a warp reads together
    threads  in a block

If one round of steps covers the row, it is read once and stays in registers. Otherwise every phase loops over it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import Array
from mlcc.plan.problems import RowNest, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, index_method, spell_literal
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import nest_costs, nests
from mlcc.targets.cuda.templates.nest_costs import WARP, Work
from mlcc.targets.cuda.templates.nests import Stores
from mlcc.targets.cuda.templates.row_phases import RowStore, Term, split_into_phases
from mlcc.targets.cuda.widths import index_type
from mlcc.targets.gpus import Target

_SHUFFLE_CYCLES, _BARRIER_CYCLES, _CLUSTER_CYCLES = 28, 70, 700
_LARGEST_BODY = 1200  # Operations, after unrolling.
_ROW_REGISTERS = 64
_MOST_SHARED_BYTES = 48 * 1024
_CLUSTER = 8  # The largest that every GPU with clusters can schedule.


@dataclass(frozen=True)
class Layout:
    """The knobs."""

    width: int = 1
    members: int = 1
    cluster: int = 1
    steps: int = 1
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
        return self.members // self.in_warp * self.cluster

    @property
    def spare_registers(self) -> int:
        """What a thread may fill with loads, leaving room for the same values widened."""
        return min(65536 // self.threads, 255) * 3 // 8


def _layout_of(knobs: Knobs) -> Layout:
    return Layout(**{name: int(value) for name, value in knobs.items()})


class Share:
    """One member's share of a row. `digits` number the tasks, and `round` counts the passes of a phase's loop."""

    def __init__(self, problem: RowNest, width: int, members: int, steps: int) -> None:
        self.problem = problem
        stores, rows, columns = split_into_phases(problem)
        if problem.rows_are_adjacent:
            stores, chunk, self.lane = nests.vectorise(stores, rows[-1], width)
            rows = (*rows[:-1], chunk)
        self.row_stores: Stores = tuple(one for one in stores if isinstance(one, RowStore))
        stores = tuple(one for one in stores if not isinstance(one, RowStore))
        stores = nests.substitute(
            stores, {}, tuple(extent_of(one) - 1 for one in columns), columns
        )  # If a row is empty.
        if not problem.rows_are_adjacent:
            stores, chunk, self.lane = nests.vectorise(stores, columns[-1], width)
            columns = (*columns[:-1], chunk)
        stores, place = nests.merge_axes(stores, columns, "place")
        places, at_once = extent_of(place), members * steps
        self.digits, self.member, step = rows, ix.variable("member", members), ix.variable("step", steps)
        self.round = ix.variable("pass", 1 if ix.upper(places) <= at_once else ix.ceil_divide(places, at_once))
        index = (self.round * steps + step) * members + self.member
        mask = () if ix.divides(at_once, places) and self.round != 0 else (places - 1 - index,)
        stores = nests.substitute(stores, ix.bind([place], [index]), mask, (step, self.member))
        unrolled = nests.unroll(stores, step)
        self.stores: Stores = tuple(one for one in unrolled if not isinstance(one, Term))
        self.terms = tuple(one for one in unrolled if isinstance(one, Term))
        totals = [one for one in stores if isinstance(one, Term)]
        self.phases = [[one for one in totals if one.phase == phase] for phase in sorted({one.phase for one in totals})]
        self.total_lanes = width if problem.rows_are_adjacent else 1
        self.tasks = ix.product(map(extent_of, rows))

    def area_bytes(self, total: Term, layout: Layout) -> int:
        """Of shared memory, for the parts of one reduction."""
        cell = 8 if layout.cluster > 1 else total.value.dtype.bytes
        return layout.parts * layout.teams * self.total_lanes * cell if layout.parts > 1 else 0

    def areas(self, layout: Layout) -> tuple[dict[int, int], int]:
        """Where each total's parts lie in shared memory, after the barriers, and where they all end."""
        starts, end = {}, 8 * len(self.phases) if layout.cluster > 1 else 0
        for total in (one for phase in self.phases for one in phase):
            starts[total.buffer] = start = -(-end // 16) * 16
            end = start + self.area_bytes(total, layout)
        return starts, end

    def blocks(self, layout: Layout) -> Dim:
        return ix.ceil_divide(self.tasks, layout.teams) * layout.cluster

    def work(self, layout: Layout, sizes: Sizes) -> Work:
        thread = np.arange(WARP)
        task = thread // (layout.across * layout.members) * layout.across + thread % layout.across
        values = nest_costs.digits_of(task, self.digits, sizes)
        values |= {self.member: thread // layout.across % layout.members, self.round: 0 * thread}
        warp = nest_costs.Warp(self.problem, sizes, values, self.lane)
        work = Work(instructions=15 + 5 * len(self.digits))
        if self.round == 0:
            work = work.then(warp.work(self.stores + self.row_stores, self.terms))
        else:
            rounds = ix.concrete(extent_of(self.round), sizes)
            for phase in range(len(self.phases)):
                work = work.then(warp.work((), tuple(one for one in self.terms if one.phase == phase)), rounds)
            work = work.then(warp.work(self.stores), rounds if self.stores else 0)
        shuffles = (layout.in_warp.bit_length() - 1) * (1 + (layout.parts > 8))
        meeting = _CLUSTER_CYCLES if layout.cluster > 1 else _BARRIER_CYCLES if layout.parts > 1 else 0
        reads = layout.parts if layout.parts <= 8 else -(-layout.parts // layout.in_warp)
        for totals in self.phases:
            moves = len(totals) * self.total_lanes * (shuffles + reads)
            work = work.then(Work(2 * moves, moves, stall_cycles=shuffles * _SHUFFLE_CYCLES + meeting))
        return work


@lru_cache(maxsize=128)
def _cached_share(problem: RowNest, width: int, members: int, steps: int) -> Share:
    return Share(problem, width, members, steps)


def _share(problem: RowNest, layout: Layout) -> Share:
    return _cached_share(problem, layout.width, layout.members * layout.cluster, layout.steps)


class _Writer:
    """Writes the body of `run`."""

    def __init__(self, share: Share, layout: Layout) -> None:
        self.share, self.layout = share, layout
        self.emitter = Emitter(share.problem, share.lane)

    def lines(self) -> list[str]:
        share, emitter = self.share, self.emitter
        nests.declare_digits(emitter, ix.Variable("task", share.tasks).expression, share.digits)
        if share.member != 0:
            emitter.write("const int member = team.member;")
        stores, known = (*share.stores, *share.row_stores), (*share.digits, share.member, share.lane)
        loads = list(nests.independent_loads((*share.terms, *stores), known))
        loads.sort(key=lambda load: nests.is_weight(share.problem, load))  # The row itself has the first claim.
        early = nests.early_loads(share.problem, loads, share.lane, self.layout.spare_registers)
        nests.load_around_wait(emitter, early, nests.independent_offsets(stores, known))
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

    def _reduce(self, phase: int, totals: list[Term]) -> None:
        emitter, areas = self.emitter, self.share.areas(self.layout)[0]
        partials = {one.buffer: emitter.accumulator(one.combine, one.value.dtype, vector=True) for one in totals}
        terms = [one for one in self.share.terms if one.phase == phase]
        with self._rounds():
            for term, text in zip(terms, emitter.values([one.value for one in terms]), strict=True):
                partial = partials[term.buffer]
                update = f"{partial} = {emitter.spell_call(term.combine, term.value.dtype, [partial, text])};"
                emitter.each_lane(f"if ({emitter.conditions(term.mask)}) {update}" if term.mask else update)
        for total in totals:
            combine, partial = total.combine.capitalize(), partials[total.buffer].removesuffix("[lane]")
            own = partial if self.share.problem.rows_are_adjacent else f"fold<{combine}>({partial})"
            emitter.write(
                f"const auto part{total.buffer} = team.offer<{combine}>({phase}, {areas[total.buffer]}, {own});"
            )
        emitter.write(f"team.meet({phase}, {sum(self.share.area_bytes(one, self.layout) for one in totals)});")
        for total in totals:
            name, dtype = f"total{total.buffer}", total.value.dtype
            nothing = spell_literal(identity_of(total.combine, dtype), dtype)
            arguments = f"{areas[total.buffer]}, part{total.buffer}, {nothing}"
            emitter.write(f"const auto {name} = team.total<{total.combine.capitalize()}>({arguments});")
            is_vector = self.share.total_lanes > 1
            emitter.bind(total.total, name if is_vector else f"{name}[0]", vector=is_vector)


def _layouts(problem: RowNest, target: Target, sizes: Sizes) -> Iterator[Layout]:
    """Teams of several sizes, from those that hold a row with one vector for each member to those that must loop."""
    stores, rows, columns = split_into_phases(problem)
    axis = (rows if problem.rows_are_adjacent else columns)[-1]
    extent = extent_of(axis)
    widest = min(nests.widest_vector(problem, axis, stores), nests.power_of_two_above(ix.upper(extent)))
    aligned = next(width for width in (16, 8, 4, 2, 1) if width <= widest and ix.divides(width, extent))
    operations = sum(1 for _ in sc.walk(*nests.values_of(stores)))
    for width in dict.fromkeys((widest, aligned if aligned < widest else max(widest // 4, 1))):
        chunks = ix.ceil_divide(extent, width)
        if problem.rows_are_adjacent:
            places = ix.product(map(extent_of, columns))
            whole = min(nests.power_of_two_above(ix.upper(chunks)), WARP)
            spreads = list(dict.fromkeys(min(max(count // width, 1), whole) for count in (16, 64)))
        else:
            places, spreads = ix.product([*map(extent_of, columns[:-1]), chunks]), [1]
        registers = max(nests.vector_registers(problem, nests.loads_of(stores), axis, width), 2 * width)
        most_steps = max(min(8, _ROW_REGISTERS // registers, _LARGEST_BODY // max(operations, 1)), 1)
        for across in spreads:
            base = Layout(width=width, across=across)
            yield from _teams(base, ix.concrete(places, sizes), ix.upper(places), most_steps, target)


def _teams(base: Layout, places: int, most_places: int, most_steps: int, target: Target) -> Iterator[Layout]:
    in_warp, largest = WARP // base.across, 512 // base.across
    clusters = (1, _CLUSTER) if target.has_clusters and places >= 2 * largest else (1,)
    for cluster in clusters:
        for steps in dict.fromkeys(min(steps, most_steps) for steps in (1, 2, 3, 4, 8)):
            wanted = max(-(-places // (steps * cluster)), 1)
            members = nests.power_of_two_above(wanted) if wanted <= in_warp else -(-wanted // in_warp) * in_warp
            if members > largest and steps < most_steps:
                continue
            for team in (members,) if members <= largest else (largest, largest // 2, largest // 4):
                needed = max(-(-most_places // (team * cluster)), 1)
                fitted = needed if needed <= most_steps else steps
                layout = replace(base, members=team, cluster=cluster, steps=fitted)
                for threads in (WARP, 128) if cluster == 1 else (WARP,):
                    yield replace(layout, threads=max(threads // (team * base.across), 1) * team * base.across)


class RowNestTemplate(Template[RowNest]):
    name = "row_nest"
    solves = RowNest

    def candidates(self, problem: RowNest, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        layouts = dict.fromkeys(_layouts(problem, target, sizes))
        fitting = [one for one in layouts if _share(problem, one).areas(one)[1] <= _MOST_SHARED_BYTES]
        return map(asdict, fitting or [Layout()])

    def estimate(self, problem: RowNest, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        layout = _layout_of(knobs)
        share = _share(problem, layout)
        blocks, footprint = ix.concrete(share.blocks(layout), sizes), nest_costs.footprint(problem, sizes)
        return nest_costs.time_us(share.work(layout, sizes), blocks, layout.threads, footprint, target)

    def generate(self, problem: RowNest, knobs: Knobs, target: Target) -> KernelCode:
        layout = _layout_of(knobs)
        share = _share(problem, layout)
        shape = {name.upper(): getattr(layout, name) for name in ("threads", "members", "across", "cluster")}
        task_type = index_type(share.tasks, layout.teams)  # The last block may have teams to spare.
        signature = f"void run(const Parameters& p, {task_type} task, const Team<Body>& team, Hooks& hooks)"
        members = [
            *source.constants({**shape, "PHASES": len(share.phases)}),
            index_method(problem, "tasks", share.tasks, result_type=task_type),
            "template <class Hooks>",
            source.method(signature, _Writer(share, layout).lines()),
        ]
        definitions = [source.struct("Body", members), "using Kernel = RowNest<Body>;"]
        text = source.kernel_source(problem, "row_nest.cuh", definitions, layout.threads)
        shared_bytes = share.areas(layout)[1]
        return KernelCode(text, share.blocks(layout), layout.threads, problem.sizes, shared_bytes, layout.cluster)

    def coverage(self, problem: RowNest, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        layout = _layout_of(knobs)
        share = _share(problem, layout)
        ranges = nests.digit_ranges(share.digits, tiles, layout.teams)
        return Coverage(ranges, (*share.stores, *share.row_stores), tuple(nests.values_of(share.terms)))


TEMPLATES = (RowNestTemplate(),)
