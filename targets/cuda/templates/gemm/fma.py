"""The strict float32 GEMM: register-tiled, on the ordinary arithmetic units. See gemm/fma.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array, DType
from mlcc.plan.absorption import Absorption
from mlcc.problems import Format, Gemm, Weights
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.prologue import is_depth_adjacent, matrix_prologue
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.cuda.templates.gemm.absorption import gemm_absorption
from mlcc.targets.cuda.templates.gemm.shared_weights import SharedLayout
from mlcc.targets.gpus import Target
from mlcc.targets.template import ElementPacking, Knobs

_KNOBS = ("tile_m", "tile_n", "thread_m", "thread_n", "depth_groups")
# The first four knobs.
_TILES = (
    (128, 128, 8, 8),
    (128, 64, 8, 8),
    (64, 128, 8, 8),
    (128, 32, 8, 4),
    (64, 64, 8, 4),
    (64, 64, 4, 4),
    (64, 32, 4, 4),
    (32, 64, 4, 4),
    (64, 16, 4, 4),
    (16, 64, 4, 4),
    (16, 32, 4, 4),
)
_LEAN_TILE = (32, 32, 4, 4)
_DEPTH_GROUPS = (1, 2, 4, 8)
_STEP_DEPTH = 16
_WIDTH = 4  # Floats in the widest access.
_MOST_THREADS = 512
_BOOKKEEPING_REGISTERS = 36


@dataclass(frozen=True)
class _ColumnsLast(ElementPacking):
    """`[batch, column, depth]` to `[batch, depth, column]`, with whole vectors of columns: a stage's own order."""

    columns: int
    depth: int

    def __call__(self, weights: Array) -> Array:
        turned = weights.reshape(-1, self.columns, self.depth).swapaxes(1, 2)
        return np.ascontiguousarray(np.pad(turned, [(0, 0), (0, 0), (0, -self.columns % _WIDTH)]))

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        return depth * ix.round_up(self.columns, _WIDTH) + column


class _FmaLoader:
    """Brings in one operand, for depth groups of `threads` threads and tiles that span `outer` of `axis`."""

    def __init__(self, problem: Gemm, element: sc.Scalar, axis: Index, outer: int, threads: int, groups: int) -> None:
        self.along_depth = is_depth_adjacent(problem, element, axis)
        widths = (1, _WIDTH) if self.along_depth else (_WIDTH, 1)
        self.prologue = matrix_prologue(problem, element, axis, (outer, _STEP_DEPTH * groups), widths)

        passes = math.ceil(outer * _STEP_DEPTH / _WIDTH / threads)
        self.registers = passes * (self.prologue.registers + 4) + (0 if self.prologue.is_vectorised else 20)
        self.instructions = passes * (10 * self.prologue.load_instructions + (4 if self.along_depth else 1))
        self.shared_bytes = 2 * _STEP_DEPTH * (outer + _WIDTH) * 4

    def definition(self, name: str) -> str:
        flags = {"CONSTANT": self.prologue.constant, "DEPTH_ADJACENT": self.along_depth}
        return source.struct(name, [*source.constants(flags), *self.prologue.members()])


def _right_element(problem: Gemm) -> sc.Scalar:
    """The right operand as it lies after packing."""
    layout = problem.right.layout
    if not isinstance(layout, Weights):
        return problem.right.element
    batches, _, columns, depth = tiled.extents(problem)
    if shared := SharedLayout.of(problem):
        place = shared.locate((ix.upper(columns), shared.depth), problem.column, problem.depth)
        return sc.load(DType.FLOAT32, layout.buffer, place)
    index = (problem.matrix, problem.depth, problem.column)
    return sc.load(DType.FLOAT32, layout.buffer, ix.flatten(index, (batches, depth, ix.round_up(columns, _WIDTH))))


class _FmaConfig:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Gemm, knobs: Knobs, target: Target) -> None:
        self.tile_m, self.tile_n, self.thread_m, self.thread_n, groups = (int(knobs[name]) for name in _KNOBS)
        self.depth_groups = groups
        self.sums = self.thread_m * self.thread_n
        group_threads = self.tile_m * self.tile_n // self.sums
        self.threads = group_threads * groups

        self.left = _FmaLoader(problem, problem.left.element, problem.row, self.tile_m, group_threads, groups)
        self.right = _FmaLoader(problem, _right_element(problem), problem.column, self.tile_n, group_threads, groups)
        self.epilogue = tiled.epilogue_of(problem, _WIDTH)

        # Registers: those that live throughout, and all that live in the main loop.
        kept = self.sums + _BOOKKEEPING_REGISTERS
        loop = kept + 2 * (self.thread_m + self.thread_n) + self.left.registers + self.right.registers
        spare = min(24, 120 - loop)
        self.plan = tiled.EpiloguePlan.within(self.epilogue, self.thread_m, self.thread_n // _WIDTH, spare)
        self.registers = max(loop + self.plan.held_registers, kept + self.plan.working_registers)

        stage_bytes = groups * (self.left.shared_bytes + self.right.shared_bytes)
        partial_sum_bytes = (groups - 1) * self.tile_m * self.tile_n * 4
        self.shared_bytes = max(stage_bytes, partial_sum_bytes)
        self.resident = tiled.resident_blocks(target, self.threads, self.registers, self.shared_bytes)

    def fits(self, target: Target) -> bool:
        return (
            self.threads <= _MOST_THREADS
            and self.registers <= occupancy.register_limit(self.threads)
            and self.shared_bytes <= target.shared_bytes_per_block
        )

    def step_cycles(self, target: Target) -> float:
        """How long one step of all the depth groups keeps a multiprocessor busy."""
        warps = max(self.threads // 32, 4 / self.resident)
        reads = _STEP_DEPTH * (self.thread_m + self.thread_n) // _WIDTH
        multiplies = _STEP_DEPTH * self.sums * (128 // target.float32_lanes)
        issued = warps / 4 * (multiplies + reads + self.left.instructions + self.right.instructions)
        return costs.overlapped(issued, warps * 2 * reads)


class FmaGemm(CudaTemplate[Gemm]):
    """Knobs: `tile_m` by `tile_n`, of which a thread has `thread_m` by `thread_n`; and `depth_groups`, the number
    of groups of threads that share the depth."""

    name = "fma"
    solves = Gemm
    former_knobs = MappingProxyType({
        "rows": "tile_m", "columns": "tile_n", "thread_rows": "thread_m", "thread_columns": "thread_n",
        "split": "depth_groups",
    })  # fmt: skip

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        return gemm_absorption(node, format) if format is Format.FLOAT32 else None

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if problem.format is not Format.FLOAT32 or not problem.is_plain:
            return
        yield dict(zip(_KNOBS, (*_LEAN_TILE, 1), strict=True))

        _, rows, columns, depth = tiled.extents_at(problem, sizes)
        tiles = [tile for tile in _TILES if tile[0] < 2 * max(rows, 16) and tile[1] < 2 * max(columns, 17)]
        for tile in [*tiles, _LEAN_TILE]:
            idle = ix.concrete(tiled.count_tiles(problem, *tile[:2]), sizes) < 2 * self.target.multiprocessors
            for groups in _DEPTH_GROUPS:
                knobs = dict(zip(_KNOBS, (*tile, groups), strict=True))
                useful = tile != _LEAN_TILE if groups == 1 else idle and depth >= 2 * groups * _STEP_DEPTH
                if useful and _FmaConfig(problem, knobs, self.target).fits(self.target):
                    yield knobs

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        config = _FmaConfig(problem, knobs, self.target)
        *_, depth = tiled.extents_at(problem, sizes)
        steps = math.ceil(depth / (_STEP_DEPTH * config.depth_groups))
        step = config.step_cycles(self.target)

        instructions, moved = tiled.epilogue_cost(problem)
        epilogue = config.tile_m * config.tile_n * max(instructions / 128, moved / costs.L2_BYTES_PER_CYCLE)
        waiting = 2 * costs.MEMORY_LATENCY_CYCLES + steps * max(100, costs.MEMORY_LATENCY_CYCLES - step)

        tiles = ix.concrete(tiled.count_tiles(problem, config.tile_m, config.tile_n), sizes)
        computing = costs.grid_us(self.target, tiles, config.resident, steps * step + epilogue, waiting)
        moving = tiled.memory_us(problem, self.target, sizes)
        return costs.LAUNCH_US + tiled.picking_us(problem, self.target) + costs.with_memory(computing, moving)

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        config = _FmaConfig(problem, knobs, self.target)
        settings = {
            "THREAD_M": config.thread_m,
            "THREAD_N": config.thread_n,
            "STEP_DEPTH": _STEP_DEPTH,
            "DEPTH_GROUPS": config.depth_groups,
            "SHARED_BYTES": config.shared_bytes,
            **config.plan.constants(),
        }
        definitions = [
            source.struct("Config", tiled.config_members(problem, config.tile_m, config.tile_n, settings)),
            config.left.definition("Left"),
            config.right.definition("Right"),
            config.epilogue.definition(),
            tiled.kernel_definition(problem, "FmaGemm<Config, Left, Right, Epilogue>"),
        ]
        _, _, columns, depth = tiled.extents_at(problem, {})
        right, packing = problem.right.layout, SharedLayout.of(problem)
        return CudaKernel(
            problem=problem,
            header="gemm/fma.cuh",
            definitions=definitions,
            resident=config.resident,
            blocks=tiled.count_tiles(problem, config.tile_m, config.tile_n),
            threads=config.threads,
            shared_bytes=config.shared_bytes,
            packing={right.buffer: packing or _ColumnsLast(columns, depth)} if isinstance(right, Weights) else {},
            registers=config.registers,
        )

    def coverage(self, problem: Gemm, knobs: Knobs, tiles: Array) -> Coverage:
        return tiled.coverage(problem, knobs, tiles)


TEMPLATES = (FmaGemm,)
