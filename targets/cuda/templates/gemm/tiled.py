"""What the tiled GEMMs share: the grid, the rounding of weights, and the epilogue's registers and cost."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.fallbacks import without_fallbacks
from mlcc.ir.index import Dim
from mlcc.ir.ops import Moments
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.problems import Codes, Format, Gemm, Store, Weights, extent_of
from mlcc.targets.common.emitter import split_into_lanes
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.cuda.codegen.epilogue import EpilogueCode
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import VECTOR_BYTES, Coverage
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

FEW_ROWS = 16  # Up to here, a GEMM is a GEMV: it takes as long as reading its weights does.
STEM_CHANNELS = 16  # The most that a convolution may have for its input to be staged as it is converted.
STEP_BYTES = 128  # Of depth, in each line of a stage: one row of the 128-byte swizzle.
REGISTER_MARGIN = 16
MOMENT_WIDTH = Moments.STRIP // 4  # The adjacent columns that a thread must have, to leave its row's moments.
MOMENT_INSTRUCTIONS = 5  # For each element.
_MOST_LATE_REGISTERS = 32  # For the inputs that an epilogue loads after the main loop.

epilogue_of = lru_cache(maxsize=256)(EpilogueCode)


def extents(problem: Gemm) -> tuple[Dim, Dim, Dim, Dim]:
    """Batches, rows, columns and depth."""
    return extent_of(problem.batch), extent_of(problem.row), extent_of(problem.column), extent_of(problem.depth)


def extents_at(problem: Gemm, sizes: Sizes) -> list[int]:
    return [max(ix.concrete(extent, sizes), 1) for extent in extents(problem)]


def step_depth(problem: Gemm) -> int:
    return STEP_BYTES // problem.format.dtype.bytes


def vector_elements(problem: Gemm) -> int:
    """Of an operand, in the widest load."""
    return VECTOR_BYTES // problem.format.dtype.bytes


def is_gemv(problem: Gemm) -> bool:
    """Whether a few rows meet one constant matrix, so that each weight is needed only once."""
    has_few_rows = ix.upper(extent_of(problem.row)) <= FEW_ROWS
    return has_few_rows and problem.batch == problem.matrix == 0 and isinstance(problem.right.layout, Weights | Codes)


def count_tiles(problem: Gemm, tile_m: int, tile_n: int) -> Dim:
    batches, rows, columns, _ = extents(problem)
    return batches * ix.ceil_divide(rows, tile_m) * ix.ceil_divide(columns, tile_n)


def _rows_go_first(problem: Gemm) -> bool:
    return ix.concrete(extent_of(problem.row)) < ix.concrete(extent_of(problem.column))


def coverage(problem: Gemm, knobs: Knobs, tiles: Array) -> Coverage:
    """As `locate_tile` places them."""
    tile_m, tile_n = int(knobs["tile_m"]), int(knobs["tile_n"])
    _, rows, columns, _ = extents_at(problem, {})
    down, across = math.ceil(rows / tile_m), math.ceil(columns / tile_n)

    batch, tile = np.divmod(tiles, down * across)
    row, column = np.divmod(tile, down)[::-1] if _rows_go_first(problem) else np.divmod(tile, across)
    return Coverage.of_pieces((problem.batch, batch, 1), (problem.row, row, tile_m), (problem.column, column, tile_n))


@lru_cache(maxsize=256)
def store_width(problem: Gemm) -> int:
    """How many adjacent columns a thread should hold: as many as one instruction can store, and at least 2."""
    for width in (8, 4):
        chunk, lane, _ = split_into_lanes(problem.column, width)
        in_lanes = ix.bind([problem.column], [chunk * width + lane])
        for store in problem.stores:
            along = stride_along(ix.substitute(store.offset, in_lanes), lane)
            fits = width * problem.slots[store.buffer].dtype.bytes <= VECTOR_BYTES
            if fits and along and along[1] == 1 and ix.divides(width, along[0]):
                return width
    return 2


def round_weights(weights: Array, to: Format) -> Array:
    """To nearest, and for TFloat32 with ties away from zero, as the kernels round their other operands."""
    if to is not Format.TFLOAT32:
        return weights.astype(to.right_dtype.numpy, copy=False)
    values = np.ascontiguousarray(weights, np.float32)
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), np.float32(np.nan), rounded.view(np.float32))


@dataclass(frozen=True)
class EpiloguePlan:
    """When a thread loads what the epilogue reads; see `ThreadEpilogue` in gemm/tiled.cuh."""

    early_constants: bool
    early_inputs: bool
    rows_at_once: int
    held_registers: int  # Throughout the main loop.
    working_registers: int  # Afterwards, beside the sums.

    @staticmethod
    def within(epilogue: EpilogueCode, rows: int, chunks: int, spare: int) -> EpiloguePlan:
        """For a thread's `rows` by `chunks`, with `spare` registers that the main loop can do without."""
        constants, inputs = epilogue.registers(epilogue.constants), epilogue.registers(epilogue.inputs)
        early_constants = constants * chunks <= spare
        held = constants * chunks if early_constants else 0
        early_inputs = held + inputs * rows * chunks <= spare
        held += inputs * rows * chunks if early_inputs else 0

        divisors = [count for count in range(1, rows + 1) if rows % count == 0]
        rows_at_once = max((count for count in divisors if count * inputs <= _MOST_LATE_REGISTERS), default=1)
        late_inputs = 0 if early_inputs else inputs * rows_at_once
        working = held + 2 * constants + late_inputs + 2 * epilogue.width
        return EpiloguePlan(early_constants, early_inputs, rows_at_once, held, working)

    def constants(self) -> dict[str, int | bool]:
        return {
            "EARLY_CONSTANTS": self.early_constants,
            "EARLY_INPUTS": self.early_inputs,
            "ROWS_AT_ONCE": self.rows_at_once,
        }


def kernel_definition(problem: Gemm, kernel: str) -> str:
    return f"using Kernel = WaitingFirst<{kernel}>;" if problem.is_grouped else f"using Kernel = {kernel};"


def format_member(problem: Gemm) -> str:
    return f"static constexpr ptx::Format FORMAT = ptx::Format::{problem.format.value};"


def config_members(problem: Gemm, tile_m: int, tile_n: int, more: Mapping[str, int | bool]) -> list[str]:
    """The members of the generated `Config`."""
    batches, rows, columns, depth = extents(problem)
    values = {
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        **more,
        "BATCHED": batches != 1,
        "ROWS_FIRST": _rows_go_first(problem),
        "RAGGED_ROWS": not ix.divides(tile_m, rows),
        "RAGGED_COLUMNS": not ix.divides(tile_n, columns),
    }
    named = {"rows": rows, "columns": columns, "depth": depth}
    return [*source.constants(values), *(index_method(problem, name, extent) for name, extent in named.items())]


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """With a margin, since the result caps the registers and their count is an estimate."""
    return occupancy.resident_blocks(target, threads, registers + REGISTER_MARGIN, shared_bytes)


# ---- Time ----------------------------------------------------------------------------------------------------


@lru_cache(maxsize=256)
def epilogue_cost(problem: Gemm) -> tuple[int, int]:
    """Instructions and bytes for each element of the result."""
    nodes = list(sc.walk(*(without_fallbacks(store.value) for store in problem.stores)))
    calls = sum(isinstance(node, sc.Call) for node in nodes) + (MOMENT_INSTRUCTIONS if problem.moments else 0)
    loads = [node for node in nodes if isinstance(node, sc.Load) and node.depends_on(problem.row)]
    accesses: list[sc.Load | Store] = [*loads, *problem.stores]
    return 2 + calls, sum(problem.slots[access.buffer].dtype.bytes for access in accesses)


def weight_bytes(problem: Gemm) -> float:
    """Of one element of the right operand."""
    layout = problem.right.layout
    return layout.op.bits / 8 if isinstance(layout, Codes) else problem.format.dtype.bytes


def picking_us(problem: Gemm, target: Target) -> float:
    """A grouped GEMM loads its pick, and only then starts on the weights that any other would have by now."""
    return 2 * costs.MEMORY_LATENCY_CYCLES / target.cycles_per_us if problem.is_grouped else 0


def memory_us(problem: Gemm, target: Target, sizes: Sizes, left_elements: float | None = None) -> float:
    """The time to move each operand and the result once. A convolution reads less than its rows times its depth."""
    batches, rows, columns, depth = extents_at(problem, sizes)
    left = batches * rows * min(depth, columns) if left_elements is None else left_elements
    operands = left * problem.format.dtype.bytes + problem.count_matrices(sizes) * columns * depth * weight_bytes(
        problem
    )
    return (operands + batches * rows * columns * epilogue_cost(problem)[1]) / target.bytes_per_us
