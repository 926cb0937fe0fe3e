"""All the steps of a recurrent layer in one kernel. See recurrence.h."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import DType
from mlcc.problems import RecurrenceProblem, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.emitter import split_into_lanes
from mlcc.targets.common.source import C_TYPES, braced, constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method, value_method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs, staging
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import register_tiles
from mlcc.targets.cpu.templates.operands import stage_panels
from mlcc.targets.template import Knobs

_CELL_CYCLES = 30  # For a vector of one gate.
_PLACE = "row", "direction", "chunk"
_STEP = "time", *_PLACE


class Recurrence(CpuTemplate[RecurrenceProblem]):
    """Knobs: the `tile_m` rows by `tile_n` hidden units that are summed in registers."""

    name = "recurrence"
    solves = RecurrenceProblem

    def candidates(self, problem: RecurrenceProblem, sizes: Sizes) -> Iterator[Knobs]:
        tiles = register_tiles(self.level, max(count_points([problem.row], sizes), 1), count_points([problem.unit]))
        return ({"tile_m": rows, "tile_n": vectors * self.lanes} for rows, vectors in tiles)

    def estimate(self, problem: RecurrenceProblem, knobs: Knobs, sizes: Sizes) -> float:
        rows, width, cell = int(knobs["tile_m"]), int(knobs["tile_n"]), problem.op.cell
        units, directions, vectors = count_points([problem.unit]), len(problem.op.backward), width // self.lanes
        items = directions * math.ceil(units / width) * math.ceil(count_points([problem.row], sizes) / rows)
        item_cycles = cell.gates * (
            units * costs.multiply_cycles(rows, vectors, self.lanes) + rows * vectors * _CELL_CYCLES
        )
        step_us = len(cell.stages) * costs.time_us(items * item_cycles / len(cell.stages), items)
        weights = directions * cell.gates * units * units / self.lanes
        return costs.time_us(weights * staging.CYCLES_PER_VECTOR, units) + count_points([problem.time], sizes) * step_us

    def generate(self, problem: RecurrenceProblem, knobs: Knobs) -> CpuKernel:
        writer, cell, width = KernelWriter(problem), problem.op.cell, int(knobs["tile_n"])
        units, directions, dtype = (
            count_points([problem.unit]),
            len(problem.op.backward),
            problem.weight_dtype.arithmetic,
        )

        def weight(*index: Index) -> sc.Scalar:
            return sc.substitute(
                problem.weight, ix.bind([problem.direction, problem.unit, problem.gate, problem.depth], index)
            )

        stage_panels(writer, self.lanes, width, (directions,), units, (cell.gates, units), weight)
        layer_bytes = ix.concrete(ix.round_up(units, self.lanes)) * dtype.bytes * (2 + cell.states + cell.gates)
        layers = writer.scratch(DType.UINT8, count_of(problem.row) * directions * layer_bytes)

        config = {
            "ROWS": int(knobs["tile_m"]),
            "VECTORS": width // self.lanes,
            "UNITS": units,
            "GATES": cell.gates,
            "STAGES": len(cell.stages),
            "STATES": cell.states,
            "DIRECTIONS": directions,
            "BACKWARD": sum(backward << direction for direction, backward in enumerate(problem.op.backward)),
            "LAYER_BYTES": layer_bytes,
        }
        stage_gates = braced([*(stage.first_gate for stage in cell.stages), cell.gates])
        settings = [
            f"using Value = {C_TYPES[dtype]};",
            *constants(config),
            f"static constexpr int STAGE_GATES[] = {stage_gates};",
        ]
        members = [
            "using Values = Vector<Config::Value>;",
            index_method(problem, "rows", count_of(problem.row)),
            index_method(problem, "steps", count_of(problem.time)),
            value_method(Emitter(problem), "length", problem.length, "row"),
            method("const auto*", "weights", [], [f"return p.b{layers - 1};"]),
            method("void*", "scratch", [], [f"return p.b{layers};"]),
            *_CellSource(problem, self.lanes).methods(),
        ]
        writer.add_phase("Recurrence<Config, Cell>", struct("Config", settings), struct("Cell", members))
        return writer.finish("recurrence.h", directions * ix.ceil_divide(units, width) * extent_of(problem.row))


class _CellSource:
    """The layer's expressions, for a chunk of units."""

    def __init__(self, problem: RecurrenceProblem, lanes: int) -> None:
        self._problem, self._cell = problem, problem.op.cell
        chunk, self._lane, self._in_bounds = split_into_lanes(problem.unit, lanes)
        self._bindings = ix.bind([problem.unit], [chunk * lanes + self._lane])
        self._own = [sc.argument(n, problem.weight_dtype) for n in range(self._cell.gates + self._cell.states)]

    def methods(self) -> Iterator[str]:
        problem, cell = self._problem, self._cell
        yield method("void", "initial", [*_PLACE, "Values* states"], self._assigning_states(problem.initial))
        yield method(
            "void", "update", [*_STEP, "Values* states", "const Values* sums"], self._assigning_states(cell.updates)
        )

        choosing = self._emitter()
        for number, stage in enumerate(cell.stages):
            with choosing.scope(f"if constexpr (STAGE == {number})"):
                choosing.write(f"return {choosing.vector(self._in_chunks(stage.operand))};")
        yield "template <int STAGE>"
        yield method("Values", "operand", [*_STEP, "const Values* states", "const Values* sums"], choosing.lines)

        storing = Emitter(problem, self._lane)
        storing.bind(problem.result, "result", vector=True)
        storing.stores([store.substitute(self._bindings, self._in_bounds) for store in problem.stores])
        yield method("void", "store", ["position", *_PLACE, "Values result"], storing.lines)

    def _in_chunks(self, expression: sc.Scalar) -> sc.Scalar:
        with_terms = sc.apply(expression, [*self._own, *self._problem.terms])
        return sc.masked(sc.substitute(with_terms, self._bindings), self._in_bounds)

    def _emitter(self) -> Emitter:
        emitter, cell = Emitter(self._problem, self._lane), self._cell
        names = [
            *(f"sums[{gate}]" for gate in range(cell.gates)),
            *(f"states[{state}]" for state in range(cell.states)),
        ]
        for argument, name in zip(self._own, names, strict=True):
            emitter.bind(argument, name, vector=True)
        return emitter

    def _assigning_states(self, expressions: Sequence[sc.Scalar]) -> list[str]:
        emitter = self._emitter()
        values = [emitter.vector(self._in_chunks(expression)) for expression in expressions]
        following = f"const Values following[] = {braced(values)};"
        return [*emitter.lines, following, *(f"states[{n}] = following[{n}];" for n in range(len(values)))]
