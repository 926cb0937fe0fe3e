"""The template for anything that is a formula for each element: elementwise work, copies, gathers and windows.

Knobs:
    flat     1 to treat all axes as one, which vectorises a ragged last axis but may cost divisions
    width    lanes of a vector along the last axis
    axis     the axis of a thread's tile, counted from the last, which is 0
    items    vectors in a thread's tile
    threads  in a block

Along an outer axis, a tile is neighbours: windows share their inputs and weights, and a transposing copy loads
vectors along one axis and stores them along the other. Along the last axis it only keeps more loads in flight.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from types import MappingProxyType

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.problems import LoopNest, Store, extent_of
from mlcc.targets.common import loops
from mlcc.targets.common.emitter import VectorAccess, vector_along
from mlcc.targets.common.loops import Axes, Stores
from mlcc.targets.common.widths import index_type
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import occupancy
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.nests import per_thread, warp_costs
from mlcc.targets.template import Knobs

_EARLY_REGISTERS = 112  # For loads that are issued ahead of all arithmetic.
_TILE_REGISTERS = 96
_MOST_LOADED_REGISTERS = 200  # Past this, ptxas spills.
_NARROW = 2  # Lanes for which even a 7 x 7 window fits in registers.


@dataclass(frozen=True)
class ThreadTiling:
    """The knobs that decide what one thread does."""

    flat: int = 0
    width: int = 1
    axis: int = 0
    items: int = 1


@lru_cache(maxsize=64)
def _simplified(problem: LoopNest, flat: int, narrow: bool) -> tuple[Stores, Axes]:
    stores, axes = loops.coalesce(problem.stores, problem.axes, "axis")
    if flat:
        stores, merged = loops.merge_axes(stores, axes, "element")
        axes = (merged,)
    return loops.expand_windows(stores, 49 if narrow else 27), axes


class ThreadTile:
    """One thread's share of a problem. `digits` are the variables that number the tasks, outermost first."""

    def __init__(self, problem: LoopNest, tiling: ThreadTiling) -> None:
        self.problem = problem
        stores, axes = _simplified(problem, tiling.flat, tiling.width <= _NARROW)
        stores, chunk, self.lane = loops.vectorise(stores, axes[-1], tiling.width)
        self.step = ix.variable("step", tiling.items)

        digits, position = [*axes[:-1], chunk], -1 - tiling.axis
        if tiling.items > 1:
            stores, digits[position] = self._tile(stores, digits[position], tiling)
        self.vectors = self._vectors_along_tile(stores, (*digits, self.lane, self.step))

        if any(load.depends_on(self.lane) for load in self.vectors):
            # A warp covers a patch of both axes, so that it uses whole sectors on either side of the transposition.
            inner = ix.variable("near", next(count for count in (4, 2, 1) if ix.divides(count, extent_of(chunk))))
            outer = ix.variable("far", extent_of(chunk) // extent_of(inner))
            stores = loops.substitute(stores, ix.bind([chunk], [outer * extent_of(inner) + inner]))
            tile = digits.pop(position)
            digits[-1:] = [outer, tile, inner]
            self.vectors = self._vectors_along_tile(stores, (*digits, self.lane, self.step))

        self.digits: Axes = tuple(digits)
        self.stores = loops.unroll(stores, self.step)
        self._work: dict[tuple[tuple[str, int], ...], warp_costs.WarpWork] = {}

    def _tile(self, stores: Stores, axis: Index, tiling: ThreadTiling) -> tuple[Stores, Index]:
        """Splits the axis into tiles and their steps. Along the last axis the steps are strided, so warps coalesce."""
        extent = extent_of(axis)
        tile = ix.variable("tile", ix.ceil_divide(extent, tiling.items))
        index = tile * tiling.items + self.step if tiling.axis else tile + self.step * extent_of(tile)
        mask = () if ix.divides(tiling.items, extent) else (extent - 1 - index,)
        return loops.substitute(stores, ix.bind([axis], [index]), mask, (self.step,)), tile

    def _vectors_along_tile(self, stores: Stores, known: Axes) -> dict[sc.Load, VectorAccess]:
        """The loads that are adjacent along the tile and not along the lanes."""
        vectors = {}
        for load in per_thread.independent_loads(stores, known):
            dtype = self.problem.slots[load.buffer].dtype
            vector = vector_along(self.step, load.offset, load.mask, dtype)
            if vector and vector.aligned > 1 and not vector_along(self.lane, load.offset, load.mask, dtype):
                vectors[load] = vector
        return vectors

    def _elements_of(self, load: sc.Load) -> Iterator[tuple[int, sc.Scalar]]:
        """The loads that a vector along the tile stands for."""
        for step in range(self.vectors[load].width):
            element = sc.substitute(load, ix.bind([self.step], [step]))
            if isinstance(element, sc.Load) and element.depends_on(self.lane) == load.depends_on(self.lane):
                yield step, element

    @cached_property
    def _vector_elements(self) -> dict[sc.Scalar, int]:
        """Each such load, with the number that share its instruction."""
        vectors = self.vectors.items()
        return {element: vector.aligned for load, vector in vectors for _, element in self._elements_of(load)}

    @cached_property
    def count(self) -> Dim:
        return ix.product(map(extent_of, self.digits))

    def work(self, sizes: Sizes) -> warp_costs.WarpWork:
        key = tuple(sorted(sizes.items()))
        if key not in self._work:
            threads = warp_costs.digits_of(np.arange(occupancy.WARP), self.digits, sizes)
            indexing = warp_costs.WarpWork(instructions=10 + 5 * len(self.digits))
            warp = warp_costs.FirstWarp(self.problem, sizes, threads, self.lane)
            self._work[key] = indexing.then(warp.work(self.stores, vectors=self._vector_elements))
        return self._work[key]

    def lines(self) -> list[str]:
        emitter = Emitter(self.problem, self.lane)
        # Not `ix.variable`, for which a lone task would be the constant 0: its digits may still range over sizes.
        per_thread.declare_digits(emitter, ix.Variable("task", self.count).expression, self.digits)

        known = (*self.digits, self.lane)
        loads = [load for load in per_thread.independent_loads(self.stores, known) if load not in self._vector_elements]
        offsets = [(load.buffer, vector.start) for load, vector in self.vectors.items()]
        offsets += per_thread.independent_offsets(self.stores, known)
        per_thread.load_around_wait(
            emitter, per_thread.early_loads(self.problem, loads, self.lane, _EARLY_REGISTERS), offsets
        )

        for load, vector in self.vectors.items():
            packed = emitter.load_vector(load.buffer, vector)
            for step, element in self._elements_of(load):
                emitter.bind(element, f"{packed}[{step}]")
        emitter.stores(self.stores)
        return emitter.lines


@lru_cache(maxsize=64)
def _thread_tile(problem: LoopNest, tiling: ThreadTiling) -> ThreadTile:
    return ThreadTile(problem, tiling)


def _tiling_of(knobs: Knobs) -> ThreadTiling:
    return ThreadTiling(**{name: int(value) for name, value in knobs.items() if name != "threads"})


def _tilings(problem: LoopNest) -> Iterator[ThreadTiling]:
    stores, axes = _simplified(problem, 0, False)
    extents = [extent_of(axis) for axis in axes]
    has_windows = _has_reduction(problem.expressions())

    # One vector for each thread.
    full = per_thread.widest_vector(problem, axes[-1], stores)
    widest = min(full, per_thread.power_of_two_above(ix.upper(extents[-1])))
    widths = [width for width in (widest, widest // 2, widest // 4) if width]
    yield from (ThreadTiling(width=width) for width in (*widths, 1))
    if len(axes) > 1 and not ix.divides(full, extents[-1]) and not has_windows:
        yield ThreadTiling(flat=1, width=full)

    # Several: to transpose, to share windows, or else to keep more loads in flight.
    tiled = list(_transposing(problem, stores, axes, widths[:2]))
    if has_windows and len(axes) > 1:
        counts = [2, next((items for items in (4, 3, 7) if ix.divides(items, extents[-2])), 4)]
        window_widths = widths if _has_reduction(loops.values_of(stores)) else widths[:2]
        tiled += [ThreadTiling(width=width, axis=1, items=items) for width in window_widths for items in counts]
    elif not tiled:
        tiled += [ThreadTiling(width=width, items=items) for width, items in ((widest, 2), (widest, 4), (1, 4))]

    operations = loops.operation_count(stores)
    accesses: list[sc.Load | Store] = [*stores, *(() if has_windows else loops.loads_of(stores))]
    for tiling in tiled:
        vectors = ix.upper(extents[-1 - tiling.axis]) // (1 if tiling.axis else tiling.width)
        registers = max(per_thread.vector_registers(problem, accesses, axes[-1], tiling.width), tiling.width)
        if tiling.items <= min(vectors, _TILE_REGISTERS // registers, per_thread.LARGEST_BODY // operations):
            yield tiling


def _has_reduction(values: Iterable[sc.Scalar]) -> bool:
    return any(isinstance(node, sc.Reduction) for node in sc.walk(*values))


def _transposing(problem: LoopNest, stores: Stores, axes: Axes, widths: list[int]) -> Iterator[ThreadTiling]:
    """Tiles along the axes in which some load is adjacent, although it also moves with the last one."""
    for load in loops.loads_of(stores):
        for position, axis in enumerate(reversed(axes)):
            if position and ix.depends_on(load.offset, axes[-1]) and _is_adjacent(load.offset, axis):
                longest = 16 // problem.slots[load.buffer].dtype.bytes
                counts = [items for items in (longest, longest // 2) if items > 1]
                for width, items in itertools.product(widths, counts):
                    yield ThreadTiling(width=width, axis=position, items=items)


def _is_adjacent(offset: Index, axis: Index) -> bool:
    along = stride_along(offset, axis)
    return along is not None and along[1] == 1


class LoopNestTemplate(CudaTemplate[LoopNest]):
    name = "loop_nest"
    solves = LoopNest
    former_knobs = MappingProxyType({"tile": "items"})

    def candidates(self, problem: LoopNest, sizes: Sizes) -> Iterator[Knobs]:
        for tiling in dict.fromkeys(_tilings(problem)):
            is_scalar = tiling == ThreadTiling()
            if is_scalar or _thread_tile(problem, tiling).work(sizes).registers <= _MOST_LOADED_REGISTERS:
                yield from ({**asdict(tiling), "threads": threads} for threads in (64, 128, 256))

    def estimate(self, problem: LoopNest, knobs: Knobs, sizes: Sizes) -> float:
        tile, threads = _thread_tile(problem, _tiling_of(knobs)), int(knobs["threads"])
        blocks = -(-ix.concrete(tile.count, sizes) // threads)
        return warp_costs.time_us(tile.work(sizes), blocks, threads, warp_costs.footprint(problem, sizes), self.target)

    def generate(self, problem: LoopNest, knobs: Knobs) -> CudaKernel:
        tile, threads = _thread_tile(problem, _tiling_of(knobs)), int(knobs["threads"])
        task_type = index_type(tile.count)
        members = [
            *source.constants({"THREADS": threads}),
            index_method(problem, "tasks", tile.count, result_type=task_type),
            "template <class Hooks>",
            source.method(f"void run(const Parameters& p, {task_type} task, Hooks& hooks)", tile.lines()),
        ]
        return CudaKernel(
            problem=problem,
            header="nests/loop_nest.cuh",
            definitions=[source.struct("Body", members), "using Kernel = LoopNest<Body>;"],
            blocks=ix.ceil_divide(tile.count, threads),
            threads=threads,
            registers=per_thread.WORKING_REGISTERS + tile.work({}).registers,
        )

    def coverage(self, problem: LoopNest, knobs: Knobs, tiles: Array) -> Coverage:
        tile = _thread_tile(problem, _tiling_of(knobs))
        return Coverage(per_thread.digit_ranges(tile.digits, tiles, int(knobs["threads"])), tile.stores)


TEMPLATES = (LoopNestTemplate,)
