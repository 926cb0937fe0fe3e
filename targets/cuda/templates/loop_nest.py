"""The template for anything that is a formula for each element: elementwise work, copies, gathers and windows.

Knobs:
    flat     1 to treat all axes as one, which vectorises a ragged last axis but may cost divisions
    width    lanes of a vector along the last axis
    axis     the axis of a thread's tile, counted from the last, which is 0
    tile     vectors in a thread's tile
    threads  in a block

Along an outer axis, a tile is neighbours: windows share their inputs and weights, and a transposing copy loads
vectors along one axis and stores them along the other. Along the last axis it only keeps more loads in flight.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.plan.problems import LoopNest, Store, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, Run, index_method, run_along
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import nest_costs, nests
from mlcc.targets.cuda.templates.nests import Axes, Stores
from mlcc.targets.cuda.widths import index_type
from mlcc.targets.gpus import Target

_EARLY_REGISTERS = 112  # For loads that are issued ahead of all arithmetic.
_TILE_REGISTERS = 96
_MOST_LOADED_REGISTERS = 200  # Past this, ptxas spills.
_NARROW = 2  # Lanes for which even a 7 x 7 window fits in registers.
_LARGEST_BODY = 1200  # Operations, after unrolling.


@dataclass(frozen=True)
class Tiling:
    """The knobs that decide what one thread does."""

    flat: int = 0
    width: int = 1
    axis: int = 0
    tile: int = 1


@lru_cache(maxsize=64)
def _simplified(problem: LoopNest, flat: int, narrow: bool) -> tuple[Stores, Axes]:
    stores, axes = nests.coalesce(problem.stores, problem.axes, "axis")
    if flat:
        stores, merged = nests.merge_axes(stores, axes, "element")
        axes = (merged,)
    return nests.expand_windows(stores, 49 if narrow else 27), axes


class Task:
    """One thread's share of a problem. `digits` are the variables that number the tasks, outermost first."""

    def __init__(self, problem: LoopNest, tiling: Tiling) -> None:
        self.problem = problem
        stores, axes = _simplified(problem, tiling.flat, tiling.width <= _NARROW)
        stores, chunk, self.lane = nests.vectorise(stores, axes[-1], tiling.width)
        digits, position = [*axes[:-1], chunk], -1 - tiling.axis
        tiled, extent = digits[position], extent_of(digits[position])
        self.step = ix.variable("step", tiling.tile)
        if tiling.tile > 1:
            digits[position] = first = ix.variable("tile", ix.ceil_divide(extent, tiling.tile))
            index = first * tiling.tile + self.step if tiling.axis else first + self.step * extent_of(first)
            mask = () if ix.divides(tiling.tile, extent) else (extent - 1 - index,)
            stores = nests.substitute(stores, ix.bind([tiled], [index]), mask, (self.step,))
        self.runs = self._runs_along_tile(stores, (*digits, self.lane, self.step))
        if any(load.depends_on(self.lane) for load in self.runs):
            # A warp covers a patch of both axes, so that it uses whole sectors on either side of the transposition.
            inner = ix.variable("near", next(count for count in (4, 2, 1) if ix.divides(count, extent_of(chunk))))
            outer = ix.variable("far", extent_of(chunk) // extent_of(inner))
            stores = nests.substitute(stores, ix.bind([chunk], [outer * extent_of(inner) + inner]))
            first = digits.pop(position)
            digits[-1:] = [outer, first, inner]
            self.runs = self._runs_along_tile(stores, (*digits, self.lane, self.step))
        self.digits: Axes = tuple(digits)
        self.stores = nests.unroll(stores, self.step)
        self._work: dict[tuple[tuple[str, int], ...], nest_costs.Work] = {}

    def _runs_along_tile(self, stores: Stores, known: Axes) -> dict[sc.Load, Run]:
        """The loads that are adjacent along the tile and not along the lanes."""
        runs = {}
        for load in nests.independent_loads(stores, known):
            dtype = self.problem.slots[load.buffer].dtype
            run = run_along(self.step, load.offset, load.mask, dtype)
            if run and run.aligned > 1 and not run_along(self.lane, load.offset, load.mask, dtype):
                runs[load] = run
        return runs

    def _elements_of(self, load: sc.Load) -> Iterator[tuple[int, sc.Scalar]]:
        """The loads that a run along the tile stands for."""
        for step in range(self.runs[load].width):
            element = sc.substitute(load, ix.bind([self.step], [step]))
            if isinstance(element, sc.Load) and element.depends_on(self.lane) == load.depends_on(self.lane):
                yield step, element

    @cached_property
    def count(self) -> Dim:
        return ix.product(map(extent_of, self.digits))

    def work(self, sizes: Sizes) -> nest_costs.Work:
        key = tuple(sorted(sizes.items()))
        if key not in self._work:
            threads = nest_costs.digits_of(np.arange(nest_costs.WARP), self.digits, sizes)
            vectors = {one: run.aligned for load, run in self.runs.items() for _, one in self._elements_of(load)}
            indexing = nest_costs.Work(instructions=10 + 5 * len(self.digits))
            warp = nest_costs.Warp(self.problem, sizes, threads, self.lane)
            self._work[key] = indexing.then(warp.work(self.stores, vectors=vectors))
        return self._work[key]

    def lines(self) -> list[str]:
        emitter = Emitter(self.problem, self.lane)
        # Not `ix.variable`, for which a lone task would be the constant 0: its digits may still range over sizes.
        nests.declare_digits(emitter, ix.Variable("task", self.count).expression, self.digits)
        in_runs = {element for load in self.runs for _, element in self._elements_of(load)}
        known = (*self.digits, self.lane)
        loads = [one for one in nests.independent_loads(self.stores, known) if one not in in_runs]
        offsets = [(load.buffer, run.start) for load, run in self.runs.items()]
        offsets += nests.independent_offsets(self.stores, known)
        nests.load_around_wait(emitter, nests.early_loads(self.problem, loads, self.lane, _EARLY_REGISTERS), offsets)
        for load, run in self.runs.items():
            packed = emitter.load_run(load.buffer, run)
            for step, element in self._elements_of(load):
                emitter.bind(element, f"{packed}[{step}]")
        emitter.stores(self.stores)
        return emitter.lines


@lru_cache(maxsize=64)
def _task(problem: LoopNest, tiling: Tiling) -> Task:
    return Task(problem, tiling)


def _tiling_of(knobs: Knobs) -> Tiling:
    return Tiling(**{name: int(value) for name, value in knobs.items() if name != "threads"})


def _tilings(problem: LoopNest) -> Iterator[Tiling]:
    stores, axes = _simplified(problem, 0, False)
    extents = [extent_of(axis) for axis in axes]
    full = nests.widest_vector(problem, axes[-1], stores)
    widest = min(full, nests.power_of_two_above(ix.upper(extents[-1])))
    widths = [width for width in (widest, widest // 2, widest // 4) if width]
    yield from (Tiling(width=width) for width in (*widths, 1))
    has_windows = any(isinstance(node, sc.Reduction) for node in sc.walk(*problem.expressions()))
    if len(axes) > 1 and not ix.divides(full, extents[-1]) and not has_windows:
        yield Tiling(flat=1, width=full)

    tiled = list(_transposing(problem, stores, axes, widths[:2]))
    if has_windows and len(axes) > 1:
        tiles = [2, next((tile for tile in (4, 3, 7) if ix.divides(tile, extents[-2])), 4)]
        loops = any(isinstance(node, sc.Reduction) for node in sc.walk(*nests.values_of(stores)))
        tiled += [Tiling(width=width, axis=1, tile=tile) for width in widths[: 2 + loops] for tile in tiles]
    elif not tiled:
        tiled += [Tiling(width=widest, tile=2), Tiling(width=widest, tile=4), Tiling(width=1, tile=4)]
    operations = sum(1 for _ in sc.walk(*nests.values_of(stores)))
    accesses: list[sc.Load | Store] = [*stores, *(() if has_windows else nests.loads_of(stores))]
    for tiling in tiled:
        room = ix.upper(extents[-1 - tiling.axis]) // (1 if tiling.axis else tiling.width)
        registers = max(nests.vector_registers(problem, accesses, axes[-1], tiling.width), tiling.width)
        if tiling.tile <= min(room, _TILE_REGISTERS // registers, _LARGEST_BODY // operations):
            yield tiling


def _transposing(problem: LoopNest, stores: Stores, axes: Axes, widths: list[int]) -> Iterator[Tiling]:
    """Tiles along the axes in which some load is adjacent, although it also moves with the last one."""
    for load in nests.loads_of(stores):
        for position, axis in enumerate(reversed(axes)):
            if position and ix.depends_on(load.offset, axes[-1]) and _is_adjacent(load.offset, axis):
                longest = 16 // problem.slots[load.buffer].dtype.bytes
                tiles = [tile for tile in (longest, longest // 2) if tile > 1]
                yield from (Tiling(width=width, axis=position, tile=tile) for width in widths for tile in tiles)


def _is_adjacent(offset: Index, axis: Index) -> bool:
    along = stride_along(offset, axis)
    return along is not None and along[1] == 1


class LoopNestTemplate(Template[LoopNest]):
    name = "loop_nest"
    solves = LoopNest

    def candidates(self, problem: LoopNest, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        for tiling in dict.fromkeys(_tilings(problem)):
            if tiling == Tiling() or _task(problem, tiling).work(sizes).registers <= _MOST_LOADED_REGISTERS:
                yield from ({**asdict(tiling), "threads": threads} for threads in (64, 128, 256))

    def estimate(self, problem: LoopNest, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        task, threads = _task(problem, _tiling_of(knobs)), int(knobs["threads"])
        blocks = -(-ix.concrete(task.count, sizes) // threads)
        return nest_costs.time_us(task.work(sizes), blocks, threads, nest_costs.footprint(problem, sizes), target)

    def generate(self, problem: LoopNest, knobs: Knobs, target: Target) -> KernelCode:
        task, threads = _task(problem, _tiling_of(knobs)), int(knobs["threads"])
        task_type = index_type(task.count)
        members = [
            *source.constants({"THREADS": threads}),
            index_method(problem, "tasks", task.count, result_type=task_type),
            "template <class Hooks>",
            source.method(f"void run(const Parameters& p, {task_type} task, Hooks& hooks)", task.lines()),
        ]
        definitions = [source.struct("Body", members), "using Kernel = LoopNest<Body>;"]
        text = source.kernel_source(problem, "loop_nest.cuh", definitions, threads)
        registers = nests.WORKING_REGISTERS + task.work({}).registers
        return KernelCode(text, ix.ceil_divide(task.count, threads), threads, problem.sizes, registers=registers)

    def coverage(self, problem: LoopNest, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        task = _task(problem, _tiling_of(knobs))
        return Coverage(nests.digit_ranges(task.digits, tiles, int(knobs["threads"])), task.stores)


TEMPLATES = (LoopNestTemplate(),)
