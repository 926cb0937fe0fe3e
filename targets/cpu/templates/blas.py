"""OpenBLAS's float32 product, as one more candidate under `--library blas`. See blas.h."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import Format, Gemm, extent_of
from mlcc.problems.base import count_points
from mlcc.problems.operands import Strided
from mlcc.targets.common.source import constants, struct
from mlcc.targets.common.vendors import plain_matrices
from mlcc.targets.cpu import openblas
from mlcc.targets.cpu.codegen.emitter import Emitter, count_of, index_method, method
from mlcc.targets.cpu.codegen.epilogue import Epilogue
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import epilogue_cycles
from mlcc.targets.template import Knobs

_PARTS = (1, 2, 8)  # Of the rows, and of the columns.
_MOST_SUMS = 1 << 20
_PACKING_CYCLES = 4  # For each vector of an operand, in every call.


class BlasGemm(CpuTemplate[Gemm]):
    """Knobs: the `block_m` by `block_n` results of one call."""

    name = "blas"
    solves = Gemm
    handicap = math.inf  # A dependency has to be earned by a measurement.

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if problem.format is not Format.FLOAT32 or not plain_matrices(problem):
            return
        rows, columns = (max(count_points([x], sizes), 1) for x in (problem.row, problem.column))
        heights = {-(-rows // parts) for parts in _PARTS} | {min(rows, 256)}
        widths = {-(-columns // (parts * self.lanes)) * self.lanes for parts in _PARTS}
        blocks = ((height, width) for height in sorted(heights) for width in sorted(widths))
        yield from ({"block_m": height, "block_n": width} for height, width in blocks if height * width <= _MOST_SUMS)

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        height, width = int(knobs["block_m"]), int(knobs["block_n"])
        batches, rows, columns, depth = (count_points([x], sizes) for x in (*problem.variables(), problem.depth))
        items = max(batches * math.ceil(rows / height) * math.ceil(columns / width), 1)
        per_sum = depth / costs.MULTIPLY_ADDS_PER_CYCLE + epilogue_cycles(problem, self.lanes)
        cycles = (height * width * per_sum + (height + width) * depth * _PACKING_CYCLES) / self.lanes
        return costs.time_us(items * cycles, items)

    def generate(self, problem: Gemm, knobs: Knobs) -> CpuKernel:
        height, width = int(knobs["block_m"]), int(knobs["block_n"])
        config = [
            *constants({"BLOCK_M": height, "BLOCK_N": width}),
            index_method(problem, "columns", count_of(problem.column)),
            index_method(problem, "depth", count_of(problem.depth)),
        ]
        matrices = (
            _matrix(problem, name, x) for name, x in zip(("Left", "Right"), plain_matrices(problem), strict=True)
        )
        writer, epilogue = KernelWriter(problem), Epilogue(problem, self.lanes).definition()
        writer.add_phase("BlasGemm<Config, Left, Right, Epilogue>", struct("Config", config), *matrices, epilogue)

        blocks = ix.ceil_divide(extent_of(problem.row), height) * ix.ceil_divide(extent_of(problem.column), width)
        kernel = writer.finish("blas.h", extent_of(problem.batch) * blocks, thread_bytes=4 * height * width)
        preamble = f'#define MLCC_BLAS_PREFIX "{openblas.find_openblas().prefix}"\n'
        return replace(kernel, preamble=preamble, libraries=(openblas.NAME,))


def _matrix(problem: Gemm, name: str, layout: Strided) -> str:
    emitter = Emitter(problem)
    address = emitter.address(layout.buffer, layout.start)
    members = [
        *constants({"TRANSPOSED": layout.is_transposed}),
        method("const float*", "start", ["batch"], [*emitter.lines, f"return {address};"]),
        index_method(problem, "pitch", ix.maximum(layout.pitch, 1)),
    ]
    return struct(name, members)
