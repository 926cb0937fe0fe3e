"""Matrix products and direct convolutions on the micro-kernel. See gemm.h."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.strided import stride_along
from mlcc.plan.absorption import Absorption, InMemory, Prologue
from mlcc.problems import Codes, Format, Gemm, Image, Weights, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.source import constants, struct
from mlcc.targets.cpu.codegen.epilogue import Epilogue
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.levels import Level
from mlcc.targets.cpu.templates import costs, staging
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.operands import (
    FEW_CHANNELS,
    left_definition,
    plan_lines,
    right_definition,
    terms_in_step,
    weight_packing,
)
from mlcc.targets.template import Knobs

ALIGNMENT = 4  # Bytes. Vectors may lie anywhere.
STAGED = Prologue(most_cost=24)  # It is evaluated once, but other readers would each do the same.

_MOST_ROWS = 12
_MOST_STREAMED_ROWS = 4
_LONGEST_IN_REGISTERS = 7  # Cycles of an epilogue.
_BLOCK_BYTES = (64 << 10, 256 << 10, 512 << 10, 1 << 20)
_BLOCK_COUNTS = (costs.CORES, 8 * costs.CORES)
_LARGEST_CACHED_PANEL = 24 << 10  # Bytes. It stays in L1, and if many rows pass it, fetching it first costs little.
_LEAST_PREFETCHED_BYTES = 512 << 10


def own_format(format: Format) -> Format:
    return Format.FLOAT32 if format is Format.TFLOAT32 else format


def register_tiles(level: Level, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Rows and vectors of sums, which leave registers for a row of the panel and one element."""
    for vectors in range(1, min(-(-columns // level.lanes), 4 if rows > 3 else 6) + 1):
        most = min((level.registers - 1) // vectors - 1, _MOST_ROWS, rows)
        yield from ((count, vectors) for count in range(most, max(most * 2 // 3, 1) - 1, -1) if count)


def shared_vectors(level: Level) -> int:
    """The width of a panel that several problems read. It leaves a tile six rows, and one row enough sums in flight."""
    return level.registers // 8


@lru_cache(maxsize=512)
def epilogue_cycles(problem: Gemm, lanes: int) -> float:
    epilogue = Epilogue(problem, lanes)
    return costs.step_cycles(epilogue.stores, epilogue.lane, {})


class GemmTiling:
    """What a setting of the knobs comes to at some sizes."""

    def __init__(self, problem: Gemm, knobs: Knobs, lanes: int, sizes: Sizes) -> None:
        self.rows, self.vectors, self.block = int(knobs["tile_m"]), int(knobs["tile_n"]) // lanes, int(knobs["block_m"])
        batches, rows, columns = (max(count_points([x], sizes), 1) for x in problem.variables())
        lines = plan_lines(problem)
        self.depth = max(ix.concrete(lines.steps, sizes), 1)
        self.passes, panels = math.ceil(rows / self.rows), math.ceil(columns / (self.vectors * lanes))
        self.items = batches * self.passes * panels

        is_packed = isinstance(problem.right.layout, Weights | Codes)
        weight_bytes = 2 if isinstance(problem.right.layout, Weights) and problem.format.dtype.is_half else 4
        self.step_cycles = costs.multiply_cycles(self.rows, self.vectors, lanes, weight_bytes)
        finding = ix.concrete(ix.product(lines.segments), sizes) * (8 + 1.5 * self.rows)
        finishing = 20 + self.rows * self.vectors * epilogue_cycles(problem, lanes)
        self.arithmetic = self.items * (self.depth * self.step_cycles + finding + finishing)

        # What does not stay in L2 comes again for each block, or for each panel.
        self.panel_bytes = self.depth * self.vectors * lanes * weight_bytes
        self.block_bytes = min(self.block, rows) * row_bytes(problem, sizes)
        stored_share = problem.right.layout.op.bits / 32 if isinstance(problem.right.layout, Codes) else 1
        blocks, weights = math.ceil(rows / self.block), panels * self.panel_bytes * stored_share
        readings = min(blocks, costs.CORES) if weights + self.block_bytes <= costs.L2_BYTES else blocks
        spilled = min(max((self.block_bytes + 2 * self.panel_bytes) / costs.L2_BYTES - 1.5, 0), 1)
        again = spilled * panels * blocks * self.block_bytes / (2 * costs.MEMORY_BYTES_PER_CYCLE)
        results = costs.traffic_cycles(batches * rows * columns * _element_bytes(problem))
        self.memory = batches * (costs.weight_cycles(weights, readings) + again) + results

        # The kernels before and after give each core its own rows. Cores that share a block trade those between them.
        sharers = costs.CORES / (batches * blocks)
        traded = min(sharers, 1) * _element_bytes(problem) * columns + sharers * row_bytes(problem, sizes)
        self.memory += batches * rows * traded / costs.TRADED_BYTES_PER_CYCLE

        staged = ix.concrete(ix.product(lines.staged or (0,)), sizes) + (
            0 if is_packed else batches * columns * self.depth
        )
        self.staging = staged / lanes * staging.CYCLES_PER_VECTOR


def row_bytes(problem: Gemm, sizes: Sizes) -> int:
    """What each further row adds to the left operand. A convolution's windows overlap."""
    shared = math.prod(max(window.taps // window.stride, 1) for window in problem.windows)
    return _element_bytes(problem) * max(count_points([problem.depth], sizes) // shared, 1)


def _element_bytes(problem: Gemm) -> int:
    return 4 // terms_in_step(problem)


def tilings(problem: Gemm, level: Level, sizes: Sizes) -> Iterator[Knobs]:
    rows, columns = max(count_points([problem.row], sizes), 1), max(ix.upper(extent_of(problem.column)), 1)
    most_rows = max(ix.upper(extent_of(problem.row)), 1)
    counts = [min(max(budget // row_bytes(problem, sizes), 1), most_rows) for budget in _BLOCK_BYTES]
    counts += [min(-(-rows // blocks), counts[-1]) for blocks in _BLOCK_COUNTS]

    spare = 1 if problem.format is Format.INT8 else 0  # For a product that cannot be added as it is made.
    is_shared = isinstance(problem.right.layout, Weights) and problem.right.layout.shared
    for tile_m, vectors in sorted({*register_tiles(replace(level, registers=level.registers - spare), rows, columns)}):
        if is_shared and vectors != min(shared_vectors(level), -(-columns // level.lanes)):
            continue
        for block in sorted({-(-count // tile_m) * tile_m for count in counts}):
            yield {"tile_m": tile_m, "tile_n": vectors * level.lanes, "block_m": block}


def tile_definitions(problem: Gemm, knobs: Knobs, lanes: int, tile: str, **more: bool) -> tuple[str, str]:
    """The Config and Epilogue of a `TileProduct`, whose sums are a `tile`."""
    rows, width = int(knobs["tile_m"]), int(knobs["tile_n"])
    epilogue, cycles = Epilogue(problem, lanes), epilogue_cycles(problem, lanes)
    has_loop = any(isinstance(node, sc.Reduction) for node in sc.walk(*(store.value for store in problem.stores)))
    panel_bytes = ix.upper(plan_lines(problem).steps) * width * 4
    config = {
        "ROWS": rows,
        "VECTORS": width // lanes,
        "BLOCK_TILES": int(knobs["block_m"]) // rows,
        "WHOLE_ROWS": ix.divides(rows, extent_of(problem.row)),
        "HAS_WHOLE_TILE": ix.never_negative(extent_of(problem.row) - rows),
        "WHOLE_PANELS": ix.divides(width // lanes, extent_of(epilogue.chunk)),
        "LOOKS_AHEAD": panel_bytes > _LARGEST_CACHED_PANEL or count_points([problem.row]) < 32 * rows,
        "STREAMS": False,
        "EPILOGUE_CYCLES": round(cycles),
        "SHORT_EPILOGUE": cycles <= _LONGEST_IN_REGISTERS and not has_loop,
        **more,
    }
    is_large = _element_bytes(problem) * count_points(problem.variables()) >= _LEAST_PREFETCHED_BYTES
    members = [*constants(config), f"using Sums = {tile};"]
    return struct("Config", members), epilogue.definition(prefetches=is_large)


class GemmTemplate(CpuTemplate[Gemm]):
    """Knobs: the `tile_m` by `tile_n` sums in registers, and the `block_m` rows that stay in L2."""

    name = "gemm"
    solves = Gemm

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        if isinstance(node.op, ops.MatMul):
            return Absorption(own_format(format), (_in_lines(node.inputs[0]), STAGED), ALIGNMENT)
        if not isinstance(node.op, ops.Conv):
            return None

        conv, (x, weights, *bias) = node.op, node.inputs
        if conv.groups > 1 and weights.shape[-1] == 1:
            return None  # A depthwise convolution has nothing to sum across lanes, and is a loop nest.
        vector = ALIGNMENT // x.dtype.bytes
        is_wide = ix.upper(weights.shape[-1]) >= FEW_CHANNELS and ix.divides(vector, weights.shape[-1])
        image = InMemory(lambda element: Image.of(element, x.shape, conv, vector) is not None) if is_wide else STAGED
        return Absorption(own_format(format), (image, STAGED, *[STAGED] * len(bias)), ALIGNMENT, tile_depth=self.lanes)

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not isinstance(problem.right.layout, Codes):
            yield from tilings(problem, self.level, sizes)

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        tiling = GemmTiling(problem, knobs, self.lanes, sizes)
        return costs.time_us(costs.overlapped(tiling.arithmetic, tiling.memory) + tiling.staging, tiling.items)

    def features(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> Mapping[str, float]:
        tiling = GemmTiling(problem, knobs, self.lanes, sizes)
        return {
            "rows": tiling.rows,
            "vectors": tiling.vectors,
            "depth": tiling.depth,
            "passes": tiling.passes,
            "panel_bytes": tiling.panel_bytes,
            "block_bytes": tiling.block_bytes,
            "memory_share": tiling.memory / tiling.arithmetic,
        }

    def generate(self, problem: Gemm, knobs: Knobs) -> CpuKernel:
        writer, rows, width = KernelWriter(problem), int(knobs["tile_m"]), int(knobs["tile_n"])
        tile = "ByteTile" if problem.format is Format.INT8 else "Tile"
        definitions = tile_definitions(
            problem, knobs, self.lanes, f"{tile}<ROWS, VECTORS>", STREAMS=_streams(problem, rows)
        )
        left = left_definition(writer, problem, self.lanes)
        right = right_definition(writer, problem, self.lanes, width)
        writer.add_phase("Gemm<Config, Left, Right, Epilogue>", *definitions, left, right)

        tiles = ix.ceil_divide(extent_of(problem.row), rows) * ix.ceil_divide(extent_of(problem.column), width)
        packing = dict.fromkeys(problem.weight_slots, weight_packing(problem, width))
        return writer.finish("gemm.h", extent_of(problem.batch) * tiles, packing=packing)


def _streams(problem: Gemm, tile_m: int) -> bool:
    """Whether one tile of few rows is all that meets each panel, of weights that are too many to stay cached."""
    is_dense = isinstance(problem.right.layout, Weights) and problem.format is not Format.INT8 and not problem.windows
    is_large = 4 * count_points((problem.column, problem.depth)) >= _LEAST_PREFETCHED_BYTES
    return is_dense and is_large and ix.upper(extent_of(problem.row)) <= min(tile_m, _MOST_STREAMED_ROWS)


def _in_lines(matrices: Node) -> InMemory:
    """Or in columns, which are staged: that is quicker than for their producer to store them turned."""
    *_, row, depth = ix.axes_of(matrices.shape)

    def is_addressable(element: sc.Scalar) -> bool:
        if not isinstance(element, sc.Load) or element.mask:
            return False
        return depth == 0 or any(x != 0 and (stride_along(element.offset, x) or (0, 0))[1] == 1 for x in (depth, row))

    return InMemory(is_addressable)
