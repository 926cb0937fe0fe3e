"""What the templates built on tiled_product.cuh share: the grid, the epilogue's registers and the model of time."""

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
from mlcc.ir.strided import stride_along
from mlcc.ir.types import Array
from mlcc.plan.problems import Format, Product, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import index_method, split_into_lanes
from mlcc.targets.cuda.epilogue import Epilogue
from mlcc.targets.cuda.template import Coverage
from mlcc.targets.gpus import KIB, Target

LAUNCH_US = 0.45  # What a dependent launch adds to the latencies that are counted apart.
MEMORY_LATENCY_CYCLES = 400  # Of a load under way with many others, some of which miss L2.
L2_BYTES_PER_CYCLE = 40  # What one multiprocessor can draw.
_MMA_SHARE_OF_PEAK = {90: 0.74, 100: 0.3, 103: 0.3}  # These reach their peak only with instructions after mma.sync.
_REGISTER_FILE = 65536
_MOST_REGISTERS = 248  # Of the 255 there are, since our counts are estimates and a spill is a fault.

epilogue_of = lru_cache(maxsize=256)(Epilogue)


def extents(problem: Product) -> tuple[Dim, Dim, Dim, Dim]:
    """Batches, rows, columns and depth."""
    return extent_of(problem.batch), extent_of(problem.row), extent_of(problem.column), extent_of(problem.depth)


def extents_at(problem: Product, sizes: Sizes) -> list[int]:
    return [max(ix.concrete(one, sizes), 1) for one in extents(problem)]


def count_tiles(problem: Product, rows: int, columns: int) -> Dim:
    batches, all_rows, all_columns, _ = extents(problem)
    return batches * ix.ceil_divide(all_rows, rows) * ix.ceil_divide(all_columns, columns)


def _rows_go_first(problem: Product) -> bool:
    return ix.concrete(extent_of(problem.row)) < ix.concrete(extent_of(problem.column))


def coverage(problem: Product, rows: int, columns: int, tiles: Array) -> Coverage:
    """As `locate_tile` places tiles of `rows` by `columns`."""
    _, all_rows, all_columns, _ = extents_at(problem, {})
    down, across = -(-all_rows // rows), -(-all_columns // columns)
    batch, tile = np.divmod(tiles, down * across)
    row, column = np.divmod(tile, down)[::-1] if _rows_go_first(problem) else np.divmod(tile, across)
    return Coverage.of_pieces((problem.batch, batch, 1), (problem.row, row, rows), (problem.column, column, columns))


@lru_cache(maxsize=256)
def store_width(problem: Product) -> int:
    """How many adjacent columns a thread should hold: as many as one instruction can store, and at least 2."""
    for width in (8, 4):
        chunk, lane, _ = split_into_lanes(problem.column, width)
        for store in problem.stores:
            along = stride_along(ix.substitute(store.offset, ix.bind([problem.column], [chunk * width + lane])), lane)
            fits = width * problem.slots[store.buffer].dtype.bytes <= 16
            if fits and along and along[1] == 1 and ix.divides(width, along[0]):
                return width
    return 2


def round_weights(weights: Array, to: Format) -> Array:
    """To nearest, and for TFloat32 with ties away from zero, as the kernels round their other operands."""
    if to is not Format.TFLOAT32:
        return weights.astype(to.dtype.numpy, copy=False)
    values = np.ascontiguousarray(weights, np.float32)
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), np.float32(np.nan), rounded.view(np.float32))


def register_limit(threads: int, resident: int = 1) -> int:
    """What each thread may use. A multiprocessor has four register files, which warps are dealt out to."""
    warps_per_file = math.ceil(threads // 32 * resident / 4)
    return min(_MOST_REGISTERS, _REGISTER_FILE // 4 // 32 // warps_per_file // 8 * 8)


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor runs at once, up to the number beyond which more do not help."""
    most = min(
        target.shared_bytes_per_multiprocessor // (shared_bytes + KIB), target.threads_per_multiprocessor // threads, 4
    )
    return max((count for count in range(1, most + 1) if registers <= register_limit(threads, count)), default=1)


@dataclass(frozen=True)
class EpiloguePlan:
    """When a thread loads what the epilogue reads; see `Results`."""

    early_constants: bool
    early_inputs: bool
    rows_at_once: int
    held_registers: int  # Throughout the main loop.
    working_registers: int  # Afterwards, beside the sums.

    @staticmethod
    def within(epilogue: Epilogue, rows: int, chunks: int, spare: int) -> EpiloguePlan:
        """For a share of `rows` by `chunks`, with `spare` registers that the main loop can do without."""
        constants, inputs = epilogue.registers(epilogue.constants), epilogue.registers(epilogue.inputs)
        early_constants = constants * chunks <= spare
        held = constants * chunks * early_constants
        early_inputs = held + inputs * rows * chunks <= spare
        held += inputs * rows * chunks * early_inputs
        at_once = max(
            count for count in range(1, rows + 1) if rows % count == 0 and (count == 1 or count * inputs <= 32)
        )
        working = held + 2 * constants + inputs * at_once * (not early_inputs) + 2 * epilogue.width
        return EpiloguePlan(early_constants, early_inputs, at_once, held, working)

    def constants(self) -> dict[str, int | bool]:
        return {
            "EARLY_CONSTANTS": self.early_constants,
            "EARLY_INPUTS": self.early_inputs,
            "ROWS_AT_ONCE": self.rows_at_once,
        }


def format_member(problem: Product) -> str:
    return f"static constexpr ptx::Format FORMAT = ptx::Format::{problem.format.value};"


def config_members(problem: Product, rows: int, columns: int, more: Mapping[str, int | bool]) -> list[str]:
    """The members of `Config` for tiles of `rows` by `columns`."""
    batches, all_rows, all_columns, depth = extents(problem)
    values = {
        "TILE_ROWS": rows,
        "TILE_COLUMNS": columns,
        **more,
        "BATCHED": batches != 1,
        "ROWS_FIRST": _rows_go_first(problem),
        "RAGGED_ROWS": not ix.divides(rows, all_rows),
        "RAGGED_COLUMNS": not ix.divides(columns, all_columns),
    }
    named = {"rows": all_rows, "columns": all_columns, "depth": depth}
    return [*source.constants(values), *(index_method(problem, name, extent) for name, extent in named.items())]


# ---- Time ----------------------------------------------------------------------------------------------------


def mma_cycles(target: Target, instructions: float) -> float:
    """What a multiprocessor's tensor cores take. One mma.sync costs the same in every format."""
    flops_per_cycle = target.tensor_tflops * 1e3 / target.multiprocessors / target.clock_ghz
    return instructions * 2 * 16 * 8 * 16 / (flops_per_cycle * _MMA_SHARE_OF_PEAK.get(target.capability, 1.0))


def overlapped(*cycles: float) -> float:
    """Units that work side by side, though never perfectly: the slowest, and a part of the next."""
    slowest, second, *_ = sorted(cycles, reverse=True)
    return slowest + 0.35 * second


@lru_cache(maxsize=256)
def epilogue_cost(problem: Product) -> tuple[int, int]:
    """Instructions and bytes for each element of the result."""
    nodes = list(sc.walk(*(without_fallbacks(store.value) for store in problem.stores)))
    read = [one for one in nodes if isinstance(one, sc.Load) and one.depends_on(problem.row)]
    buffers = [*(one.buffer for one in read), *(store.buffer for store in problem.stores)]
    return 2 + sum(isinstance(one, sc.Call) for one in nodes), sum(problem.slots[one].dtype.bytes for one in buffers)


def memory_us(problem: Product, target: Target, sizes: Sizes, left_elements: float | None = None) -> float:
    """The time to move each operand and the result once. A convolution reads less than its rows times its depth."""
    batches, rows, columns, depth = extents_at(problem, sizes)
    left = batches * rows * min(depth, columns) if left_elements is None else left_elements
    operands = (left + batches * columns * depth) * problem.format.dtype.bytes
    return (operands + batches * rows * columns * epilogue_cost(problem)[1]) / (target.memory_gb_per_s * 1e3)


def grid_us(target: Target, tiles: int, resident: int, busy_cycles: float, waiting_cycles: float) -> float:
    """Each tile keeps its multiprocessor busy, and also waits, which other resident blocks can make use of."""
    each = math.ceil(tiles / target.multiprocessors)
    alone = math.ceil(each / resident) * (busy_cycles + waiting_cycles)
    return max(alone, each * busy_cycles + waiting_cycles) / (target.clock_ghz * 1e3)


def with_memory(computing_us: float, moving_us: float) -> float:
    """The longer of the two, and a little of the other, so that a kernel bound by memory still prefers less work."""
    return max(computing_us, moving_us) + 0.1 * min(computing_us, moving_us)
