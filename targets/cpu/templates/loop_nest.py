"""The loop-nest template: vectors along one axis, and tiles of that and one more for the threads to divide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import LoopNest, Problem, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common import loops
from mlcc.targets.common.emitter import vector_along
from mlcc.targets.common.loops import Axes, Stores
from mlcc.targets.common.source import struct
from mlcc.targets.common.widths import index_type
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.template import Knobs

_TILE_CYCLES, _MOST_STEPS = 1500, 128  # A tile is about so long that finding its place costs little.
_MOST_TRANSPOSED = 4
_LARGEST_COPIED = 400  # Operations in a body that is worth having twice, or unrolling.


@lru_cache(maxsize=256)
def _coalesced(stores: Stores, axes: Axes) -> tuple[Stores, Axes]:
    stores, axes = loops.coalesce(stores, axes, "axis")
    return loops.expand_windows(stores), axes


def loop_candidates(stores: Stores, axes: Axes, lanes: int, sizes: Sizes) -> Iterator[Knobs]:
    stores, axes = _coalesced(stores, axes)
    last = len(axes) - 1
    yield {"axis": last, "width": 1, "items": 1}
    longest = max(range(len(axes)), key=lambda position: count_points([axes[position]], sizes))
    for position in {last, longest if count_points([axes[last]], sizes) < lanes else last}:
        if axes[position] != 0:
            yield {"axis": position, "width": lanes, "items": 1}

    has_window = any(ix.depends_on(load.offset, *axes[-2:-1]) and load.mask for load in loops.loads_of(stores))
    for items in (2, 4) if has_window else ():
        if items * loops.operation_count(stores) <= _LARGEST_COPIED:
            yield {"axis": last, "width": lanes, "items": items}


class LoopTiling:
    """The loops that a setting of the knobs gives. A tile is a range of `across`, by a range of chunks."""

    def __init__(self, stores: Stores, axes: Axes, knobs: Knobs) -> None:
        stores, axes = _coalesced(stores, axes)
        along, width, items = axes[int(knobs["axis"])], int(knobs["width"]), int(knobs["items"])
        others = [axis for axis in axes if axis != along]
        self.stores, self.chunk, self.lane = loops.vectorise(stores, along, width)

        turned = {axis: self._adjacent_along(axis, axes) for axis in others} if width > 1 and items == 1 else {}
        self.across: Index = max(reversed(others), key=lambda axis: len(turned.get(axis, ())), default=0)
        self.transposed = turned.get(self.across, [])[:_MOST_TRANSPOSED]
        self.outer = [axis for axis in others if axis != self.across]
        if items > 1:
            self._unroll(items)

    def _adjacent_along(self, axis: Index, axes: Axes) -> list[sc.Load]:
        """The loads that would gather their lanes, but that are adjacent along this axis."""
        known = *axes, self.chunk, self.lane

        def is_transposed(load: sc.Load) -> bool:
            is_plain = all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in load.leaves)
            gathers = load.depends_on(self.lane) and not vector_along(self.lane, load.offset, (), load.dtype)
            _, stride = stride_along(load.offset, axis) or (0, 0)
            return is_plain and gathers and stride == 1 and load.dtype is DType.FLOAT32

        is_long = 2 * ix.upper(extent_of(axis)) >= ix.upper(extent_of(self.lane))
        return list(filter(is_transposed, loops.loads_of(self.stores))) if is_long else []

    def _unroll(self, items: int) -> None:
        """Neighbouring windows then share their loads."""
        extent = extent_of(self.across)
        group, step = ix.variable("group", ix.ceil_divide(extent, items)), ix.variable("step", items)
        in_bounds = () if ix.divides(items, extent) else (extent - 1 - group * items - step,)
        moved = loops.substitute(self.stores, ix.bind([self.across], [group * items + step]), in_bounds, (step,))
        self.stores, self.across = loops.unroll(moved, step), group

    @cached_property
    def interior(self) -> tuple[sc.Conditions, Stores]:
        """The tests of padding that no chunk changes, and the stores where they all hold."""
        known = *self.outer, self.across
        nodes = list(sc.walk(*loops.values_of(self.stores)))
        masks = [
            node.mask if isinstance(node, sc.Load) else node.indices
            for node in nodes
            if isinstance(node, sc.Load | sc.Holds)
        ]
        tests = {
            condition: None
            for mask in (*masks, *(store.mask for store in self.stores))
            for condition in mask
            if all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in ix.leaves(condition))
        }
        if len(tests) < 3 or len(nodes) > _LARGEST_COPIED or self.transposed:
            return (), self.stores

        def remaining(mask: sc.Conditions) -> sc.Conditions:
            return tuple(condition for condition in mask if condition not in tests)

        def assume(node: sc.Scalar) -> sc.Scalar:
            if isinstance(node, sc.Load):
                return sc.load(node.dtype, node.buffer, node.offset, remaining(node.mask))
            return sc.holds(remaining(node.conditions)) if isinstance(node, sc.Holds) else node

        stores = (replace(x, value=sc.transform(x.value, assume), mask=remaining(x.mask)) for x in self.stores)
        return tuple(tests), tuple(stores)

    def step_cycles(self, sizes: Sizes) -> float:
        own = costs.step_cycles(self.interior[1], self.lane, sizes, self.transposed)
        return 1 + own + 6 * len(self.transposed)

    def cycles(self, sizes: Sizes) -> float:
        rows = count_points([*self.outer, self.across], sizes)
        return rows * (2 + count_points([self.chunk], sizes) * self.step_cycles(sizes))

    @cached_property
    def tile(self) -> tuple[int, int]:
        steps = int(min(max(_TILE_CYCLES / self.step_cycles({}), 1), _MOST_STEPS))
        if self.transposed:
            return ix.concrete(extent_of(self.lane)), 8
        chunks = max(min(ix.upper(extent_of(self.chunk)), steps), 1)
        return steps // chunks, chunks

    @cached_property
    def tiles(self) -> Axes:
        """The digits of a tile's number."""
        across, chunks = (
            ix.ceil_divide(count_of(axis), step)
            for axis, step in zip((self.across, self.chunk), self.tile, strict=True)
        )
        return *self.outer, ix.variable("tile_across", across), ix.variable("tile_along", chunks)

    @property
    def items(self) -> ix.Dim:
        return ix.product(map(count_of, self.tiles))

    def definition(self, problem: Problem, name: str) -> str:
        """The Body of a Nest."""
        emitter, item = Emitter(problem, self.lane), ix.variable("item", self.items)
        emitter.declare_digits(item, self.tiles)
        across, chunks = (
            (axis, tile * step, ix.minimum(tile * step + step, extent_of(axis)))
            for axis, tile, step in zip((self.across, self.chunk), self.tiles[-2:], self.tile, strict=True)
        )
        if self.transposed:
            with emitter.between(*chunks):
                self._load_squares(emitter, across[1])
                with emitter.between(*across):
                    emitter.stores(self.stores)
        else:
            with emitter.between(*across):
                self._write_chunks(emitter, chunks)

        steps = ix.minimum(count_of(self.across), self.tile[0]) * ix.minimum(count_of(self.chunk), self.tile[1])
        members = [
            index_method(problem, "items", self.items, result="int64_t"),
            index_method(problem, "cycles", steps * round(self.step_cycles({})), result="float"),
            method("void", "run", [f"{index_type(self.items)} item", "char* scratch"], emitter.lines),
        ]
        return struct(name, members)

    def _write_chunks(self, emitter: Emitter, chunks: tuple[Index, Index, Index]) -> None:
        tests, interior = self.interior
        if not tests:
            with emitter.between(*chunks):
                emitter.stores(self.stores)
            return
        for head, stores in ((f"if ({emitter.conditions(tests)})", interior), ("else", self.stores)):
            with emitter.scope(head), emitter.between(*chunks):
                emitter.stores(stores)

    def _load_squares(self, emitter: Emitter, first: Index) -> None:
        """Reads each transposed load along `across`, for the whole tile, and turns it around in registers."""
        line = ix.variable("line", extent_of(self.lane))
        bindings = ix.bind([self.lane, self.across], [line, first + self.lane])
        for load in self.transposed:
            square = emitter.fresh_name("square")
            emitter.write(f"Floats {square}[LANES];")
            with emitter.loop(line, ix.concrete(extent_of(line))):
                turned = sc.masked(sc.substitute(load, bindings), (extent_of(self.across) - 1 - first - self.lane,))
                emitter.write(f"{square}[line] = {emitter.vector(turned)};")
            emitter.write(f"transpose({square});")
            emitter.bind(load, f"{square}[{emitter.offset(self.across - first)}]", vector=True)


def best_tiling(stores: Stores, axes: Axes, lanes: int) -> LoopTiling:
    tilings = (LoopTiling(stores, axes, knobs) for knobs in loop_candidates(stores, axes, lanes, {}))
    return min(tilings, key=lambda tiling: tiling.cycles({}))


class LoopNestTemplate(CpuTemplate[LoopNest]):
    """Knobs: the `axis` that vectors run along, their `width`, and the neighbouring `items` that share loads."""

    name = "loop_nest"
    solves = LoopNest

    def candidates(self, problem: LoopNest, sizes: Sizes) -> Iterator[Knobs]:
        return loop_candidates(problem.stores, problem.axes, self.lanes, sizes)

    def estimate(self, problem: LoopNest, knobs: Knobs, sizes: Sizes) -> float:
        tiling = LoopTiling(problem.stores, problem.axes, knobs)
        cycles = costs.overlapped(tiling.cycles(sizes), costs.traffic_cycles(problem.work(sizes).bytes))
        return costs.time_us(cycles, ix.concrete(tiling.items, sizes))

    def generate(self, problem: LoopNest, knobs: Knobs) -> CpuKernel:
        writer, tiling = KernelWriter(problem), LoopTiling(problem.stores, problem.axes, knobs)
        writer.add_phase("Nest<Body>", tiling.definition(problem, "Body"))
        return writer.finish("nest.h", tiling.items)
