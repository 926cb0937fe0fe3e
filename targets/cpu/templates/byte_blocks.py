"""Products by quantised weights, of rows that are first rounded to blocks of bytes. See byte_blocks.h."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array, DType
from mlcc.problems import Gemm, Store, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.source import constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method, value_method
from mlcc.targets.cpu.codegen.epilogue import in_chunks
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import epilogue_cycles, tile_definitions
from mlcc.targets.cpu.templates.operands import WORD, into_panels
from mlcc.targets.cpu.templates.unpacking import StripPacking, codes_definition, codes_of
from mlcc.targets.template import ElementPacking, Knobs

_BLOCK_HEADER_BYTES = 8
_ROUNDING_CYCLES = 20  # For a block, beside its formula.
_MOST_BLOCK_ROWS = 256


@dataclass(frozen=True)
class WordStrips(ElementPacking):
    """`[batch, column, byte]` to `[batch, strip, word, lane, byte]`."""

    lanes: int

    def __call__(self, codes: Array) -> Array:
        words = np.ascontiguousarray(codes).view(np.int32)
        return np.ascontiguousarray(into_panels(words, self.lanes)).view(np.uint8)

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        word = (column // self.lanes * (shape[1] // WORD) + depth // WORD) * self.lanes + column % self.lanes
        return word * WORD + depth % WORD


class ByteBlockGemm(CpuTemplate[Gemm]):
    """Knobs: those of `gemm`."""

    name = "byte_blocks"
    solves = Gemm

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not problem.rounds_to_bytes:
            return
        rows, strips = max(count_points([problem.row], sizes), 1), -(-count_points([problem.column]) // self.lanes)
        for vectors in range(1, min(strips, 4) + 1):
            # Each sum takes two registers: an exact one for the group, and a float.
            most = min((self.level.registers - 3 - vectors) // (2 * vectors), 8)
            tile_m = -(-rows // -(-rows // most))
            block = min(ix.upper(extent_of(problem.row)), _MOST_BLOCK_ROWS)
            yield {"tile_m": tile_m, "tile_n": vectors * self.lanes, "block_m": max(-(-block // tile_m), 1) * tile_m}

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        op, tile_m, vectors = codes_of(problem).op, int(knobs["tile_m"]), int(knobs["tile_n"]) // self.lanes
        batches, rows, columns = (max(count_points([x], sizes), 1) for x in problem.variables())
        groups, panels = op.depth // op.group, math.ceil(columns / (vectors * self.lanes))

        step = costs.multiply_cycles(tile_m, vectors, self.lanes, 1)
        group = op.group / WORD * step + 3 * tile_m * vectors / costs.MULTIPLY_ADDS_PER_CYCLE
        tile = groups * group + 20 + tile_m * vectors * epilogue_cycles(problem, self.lanes)
        arithmetic = math.ceil(rows / tile_m) * panels * tile + rows * groups * _ROUNDING_CYCLES

        blocks = math.ceil(rows / int(knobs["block_m"]))
        memory = costs.weight_cycles(columns * (op.depth * op.bits / 8 + 4 * groups), blocks)
        return costs.time_us(batches * costs.overlapped(arithmetic, memory), batches * blocks * panels)

    def generate(self, problem: Gemm, knobs: Knobs) -> CpuKernel:
        writer, codes = KernelWriter(problem), codes_of(problem)
        writer.add_phase(
            "RoundToBytes<Left, Right>", self._left(writer, problem), codes_definition(problem, self.lanes)
        )
        definitions = tile_definitions(problem, knobs, self.lanes, "BlockTile<Right, ROWS, VECTORS>", IN_REGISTERS=True)
        writer.add_phase("UnpackingGemm<Config, RoundedRows<Left, Right>, Right, Epilogue>", *definitions)

        packing = {codes.buffer: WordStrips(self.lanes), codes.parameters: StripPacking(self.lanes)}
        batches, rows, columns = map(extent_of, problem.variables())
        items = batches * ix.ceil_divide(rows, int(knobs["block_m"])) * ix.ceil_divide(columns, int(knobs["tile_n"]))
        return writer.finish("byte_blocks.h", items, packing=packing)

    def _left(self, writer: KernelWriter, problem: Gemm) -> str:
        op, rows = codes_of(problem).op, count_of(problem.row)
        batches = count_of(problem.batch) if problem.left.element.depends_on(problem.batch) else 1
        groups = op.depth // op.group
        slot = writer.scratch(DType.UINT8, batches * rows * groups * (op.group + _BLOCK_HEADER_BYTES))

        value, lane = in_chunks(problem.left.element, problem.depth, self.lanes)
        formula = op.depth / self.lanes * costs.step_cycles([Store(slot, lane, value)], lane, {})
        members = [
            *constants({"CYCLES": round(formula + groups * _ROUNDING_CYCLES)}),
            index_method(problem, "batches", batches),
            index_method(problem, "rows", rows),
            method("uint8_t*", "rounded", [], [f"return p.b{slot};"]),
            value_method(Emitter(problem, lane), "value", value, "batch", "row", "chunk"),
        ]
        return struct("Left", members)
