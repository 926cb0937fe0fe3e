"""Products and convolutions by quantised weights. See unpacking.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array, DType
from mlcc.problems import Codes, Gemm, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.source import C_TYPES, constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, method
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import GemmTiling, tile_definitions, tilings
from mlcc.targets.cpu.templates.operands import Panels, into_panels, left_definition, plan_lines
from mlcc.targets.template import Knobs, ReadablePacking

_MOST_ROWS_SCALING_SUMS = 2


@dataclass(frozen=True)
class StripPacking(ReadablePacking):
    """`[batch, column, ...]` to `[batch, strip, ..., lane]`."""

    lanes: int
    is_signed: bool = False

    def __call__(self, array: Array) -> Array:
        strips = into_panels(array.reshape(*array.shape[:2], -1), self.lanes)
        return strips ^ np.uint8(0x80) if self.is_signed else strips

    def read(
        self, load: Callable[[Index], sc.Scalar], shape: tuple[int, int], column: Index, depth: Index
    ) -> sc.Scalar:
        element = Panels(self.lanes).read(load, shape, column, depth)
        return element + 0x80 if self.is_signed else element


class UnpackingGemm(CpuTemplate[Gemm]):
    """Knobs: those of `gemm`, and whether the weights `unpack` in `registers`, or into a `panel` for a whole block."""

    name = "unpacking"
    solves = Gemm

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not isinstance(codes := problem.right.layout, Codes) or problem.rounds_to_bytes:
            return
        yield from ({**knobs, "unpack": "panel"} for knobs in tilings(problem, self.level, sizes))

        if ix.product(plan_lines(problem).segments) == 1:
            rows, strips = max(count_points([problem.row], sizes), 1), -(-count_points([problem.column]) // self.lanes)
            for vectors in range(1, min(strips, 4) + 1):
                # Beside its sums, a vector holds its scales, its zero points and its levels.
                spare = (self.level.registers - 4) // vectors - 2 - codes.has_zero
                tile_m = -(-rows // -(-rows // max(min(spare, 12), 1)))
                if tile_m * (2 if tile_m <= _MOST_ROWS_SCALING_SUMS else 1) <= max(spare, 2 * (vectors == 1)):
                    block = min(-(-rows // tile_m), 4) * tile_m
                    yield {"tile_m": tile_m, "tile_n": vectors * self.lanes, "block_m": block, "unpack": "registers"}

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        tiling, codes = GemmTiling(problem, knobs, self.lanes, sizes), codes_of(problem)
        block_tiles = min(tiling.block // tiling.rows, tiling.passes)
        items = tiling.items / tiling.passes * math.ceil(tiling.passes / block_tiles)
        vector_cycles = (2.5 + codes.has_zero + (self.lanes < 16)) / costs.MULTIPLY_ADDS_PER_CYCLE

        if knobs["unpack"] == "registers":
            step = tiling.vectors * (tiling.rows / costs.MULTIPLY_ADDS_PER_CYCLE + vector_cycles)
            extra = tiling.items * tiling.depth * (max(step, costs.MULTIPLY_ADD_LATENCY) - tiling.step_cycles)
        else:
            extra = items * tiling.depth * tiling.vectors * (vector_cycles + 2)
        return costs.time_us(costs.overlapped(tiling.arithmetic + extra, tiling.memory) + tiling.staging, items)

    def generate(self, problem: Gemm, knobs: Knobs) -> CpuKernel:
        writer, codes, in_registers = KernelWriter(problem), codes_of(problem), knobs["unpack"] == "registers"
        tile = "UnpackingTile" if in_registers else "Tile"
        definitions = tile_definitions(problem, knobs, self.lanes, f"{tile}<ROWS, VECTORS>", IN_REGISTERS=in_registers)
        operands = left_definition(writer, problem, self.lanes), codes_definition(problem, self.lanes)
        writer.add_phase("UnpackingGemm<Config, Left, Right, Epilogue>", *definitions, *operands)

        is_signed = codes.op.bits == 8 and problem.slots[codes.buffer].dtype is DType.UINT8
        packing = {codes.buffer: StripPacking(self.lanes, is_signed), codes.parameters: StripPacking(self.lanes)}
        batches, rows, columns = map(extent_of, problem.variables())
        items = batches * ix.ceil_divide(rows, int(knobs["block_m"])) * ix.ceil_divide(columns, int(knobs["tile_n"]))
        panel_bytes = 0 if in_registers else 4 * codes.op.depth * int(knobs["tile_n"])
        return writer.finish("unpacking.h", items, packing=packing, thread_bytes=panel_bytes)


def codes_definition(problem: Gemm, lanes: int) -> str:
    codes = codes_of(problem)
    op, strips = codes.op, -(-count_points([problem.column]) // lanes)
    settings = {"BITS": op.bits, "DEPTH": op.depth, "GROUP": op.group, "STRIPS": strips}
    flags = {"HAS_ZERO": codes.has_zero, "HAS_CODEBOOK": codes.codebook is not None}

    def pointer(name: str, slot: int, per_column: int) -> str:
        emitter = Emitter(problem)
        address = emitter.address(slot, problem.matrix * (strips * lanes * per_column))
        return method("const auto*", name, ["batch"], [*emitter.lines, f"return {address};"])

    codebook = "nullptr" if codes.codebook is None else f"p.b{codes.codebook}"
    members = [
        *constants(settings | flags),
        f"using Code = {C_TYPES[problem.slots[codes.buffer].dtype]};",
        f"using Parameter = {C_TYPES[problem.slots[codes.parameters].dtype]};",
        pointer("codes", codes.buffer, -(-op.depth * op.bits // 8)),
        pointer("parameters", codes.parameters, -(-op.depth // op.group) * (1 + codes.has_zero)),
        method("const float*", "codebook", [], [f"return {codebook};"]),
    ]
    return struct("Right", members)


def codes_of(problem: Gemm) -> Codes:
    assert isinstance(problem.right.layout, Codes)
    return problem.right.layout
