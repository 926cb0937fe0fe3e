"""The strict float32 template: a register-tiled product on the ordinary arithmetic units. See fma_product.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Index
from mlcc.ir.types import Array, DType
from mlcc.plan.problems import Format, Product, Weights
from mlcc.targets.cuda import source
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import tiled_product as tiled
from mlcc.targets.cuda.templates.gather import gather_matrix, is_depth_adjacent
from mlcc.targets.gpus import Target

_KNOBS = ("rows", "columns", "thread_rows", "thread_columns", "split")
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
_SPLITS = (1, 2, 4, 8)
_STEP_DEPTH = 16
_WIDTH = 4  # Floats in the widest access.
_MOST_THREADS = 512
_BOOKKEEPING_REGISTERS = 36


@dataclass(frozen=True)
class _ColumnsLast:
    """`[batch, column, depth]` to `[batch, depth, column]`, with whole vectors of columns: a stage's own order."""

    columns: int
    depth: int

    def __call__(self, weights: Array) -> Array:
        turned = weights.reshape(-1, self.columns, self.depth).swapaxes(1, 2)
        return np.ascontiguousarray(np.pad(turned, [(0, 0), (0, 0), (0, -self.columns % _WIDTH)]))


class _Feed:
    """One operand, for teams of `threads` threads and tiles that span `outer` of `axis`."""

    def __init__(self, problem: Product, element: sc.Scalar, axis: Index, outer: int, threads: int, split: int) -> None:
        self.along_depth = is_depth_adjacent(problem, element, axis)
        widths = (1, _WIDTH) if self.along_depth else (_WIDTH, 1)
        self.gather = gather_matrix(problem, element, axis, (outer, _STEP_DEPTH * split), widths)
        self.passes = math.ceil(outer * _STEP_DEPTH / _WIDTH / threads)
        self.registers = self.passes * (self.gather.registers + 4) + (0 if self.gather.is_vectorised else 20)
        self.instructions = self.passes * (10 * self.gather.load_instructions + (4 if self.along_depth else 1))
        self.shared_bytes = 2 * _STEP_DEPTH * (outer + _WIDTH) * 4

    def definition(self, name: str) -> str:
        flags = {"CONSTANT": self.gather.constant, "DEPTH_ADJACENT": self.along_depth}
        return source.struct(name, [*source.constants(flags), *self.gather.members()])


def _right_element(problem: Product) -> sc.Scalar:
    """The right operand as it lies after packing."""
    layout = problem.right.layout
    if not isinstance(layout, Weights):
        return problem.right.element
    batches, _, columns, depth = tiled.extents(problem)
    index = (problem.batch if layout.batched else 0, problem.depth, problem.column)
    return sc.load(DType.FLOAT32, layout.buffer, ix.flatten(index, (batches, depth, ix.round_up(columns, _WIDTH))))


class _Kernel:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Product, knobs: Knobs) -> None:
        self.rows, self.columns, self.thread_rows, self.thread_columns, self.split = (int(knobs[k]) for k in _KNOBS)
        self.sums = self.thread_rows * self.thread_columns
        self.team_threads = self.rows * self.columns // self.sums
        self.threads = self.team_threads * self.split
        self.left = _Feed(problem, problem.left.element, problem.row, self.rows, self.team_threads, self.split)
        self.right = _Feed(
            problem, _right_element(problem), problem.column, self.columns, self.team_threads, self.split
        )
        self.epilogue = tiled.epilogue_of(problem, _WIDTH)
        kept = self.sums + _BOOKKEEPING_REGISTERS
        loop = kept + 2 * (self.thread_rows + self.thread_columns) + self.left.registers + self.right.registers
        spare = min(24, 120 - loop)
        self.plan = tiled.EpiloguePlan.within(self.epilogue, self.thread_rows, self.thread_columns // _WIDTH, spare)
        self.registers = max(loop + self.plan.held_registers, kept + self.plan.working_registers)
        stages = self.split * (self.left.shared_bytes + self.right.shared_bytes)
        self.shared_bytes = max(stages, (self.split - 1) * self.rows * self.columns * 4)

    def fits(self, target: Target) -> bool:
        return (
            self.threads <= _MOST_THREADS
            and self.registers <= tiled.register_limit(self.threads)
            and self.shared_bytes <= target.shared_bytes_per_block
        )

    def resident(self, target: Target) -> int:
        """With a margin, since this caps the registers and their count is an estimate."""
        return tiled.resident_blocks(target, self.threads, self.registers + 16, self.shared_bytes)


class FmaProduct(Template[Product]):
    """Knobs: the tile's `rows` and `columns`, the `thread_rows` and `thread_columns` of one thread, and `split`, the
    number of teams of threads that share the depth."""

    name = "fma"
    solves = Product

    def candidates(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if problem.format is not Format.FLOAT32:
            return
        _, rows, columns, depth = tiled.extents_at(problem, sizes)
        yield dict(zip(_KNOBS, (*_LEAN_TILE, 1), strict=True))
        for tile in [
            *(one for one in _TILES if one[0] < 2 * max(rows, 16) and one[1] < 2 * max(columns, 17)),
            _LEAN_TILE,
        ]:
            idle = ix.concrete(tiled.count_tiles(problem, *tile[:2]), sizes) < 2 * target.multiprocessors
            for split in _SPLITS:
                knobs = dict(zip(_KNOBS, (*tile, split), strict=True))
                useful = tile != _LEAN_TILE if split == 1 else idle and depth >= 2 * split * _STEP_DEPTH
                if useful and _Kernel(problem, knobs).fits(target):
                    yield knobs

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        kernel = _Kernel(problem, knobs)
        steps = math.ceil(tiled.extents_at(problem, sizes)[3] / (_STEP_DEPTH * kernel.split))
        warps = max(kernel.threads // 32, 4 / kernel.resident(target))
        reads = _STEP_DEPTH * (kernel.thread_rows + kernel.thread_columns) // _WIDTH
        multiplies = _STEP_DEPTH * kernel.sums * (2 if target.capability == 80 else 1)  # It has half the lanes.
        issued = warps / 4 * (multiplies + reads + kernel.left.instructions + kernel.right.instructions)
        step = tiled.overlapped(issued, warps * 2 * reads)
        instructions, moved = tiled.epilogue_cost(problem)
        epilogue = kernel.rows * kernel.columns * max(instructions / 128, moved / tiled.L2_BYTES_PER_CYCLE)
        waiting = 2 * tiled.MEMORY_LATENCY_CYCLES + steps * max(100, tiled.MEMORY_LATENCY_CYCLES - step)
        tiles = ix.concrete(tiled.count_tiles(problem, kernel.rows, kernel.columns), sizes)
        computing = tiled.grid_us(target, tiles, kernel.resident(target), steps * step + epilogue, waiting)
        return tiled.LAUNCH_US + tiled.with_memory(computing, tiled.memory_us(problem, target, sizes))

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        kernel = _Kernel(problem, knobs)
        settings = {
            "THREAD_ROWS": kernel.thread_rows,
            "THREAD_COLUMNS": kernel.thread_columns,
            "STEP_DEPTH": _STEP_DEPTH,
            "SPLIT": kernel.split,
            "SHARED_BYTES": kernel.shared_bytes,
            **kernel.plan.constants(),
        }
        definitions = [
            source.struct("Config", tiled.config_members(problem, kernel.rows, kernel.columns, settings)),
            kernel.left.definition("Left"),
            kernel.right.definition("Right"),
            kernel.epilogue.definition(),
            "using Kernel = FmaProduct<Config, Left, Right, Epilogue>;",
        ]
        layout = problem.right.layout
        return KernelCode(
            source.kernel_source(
                problem, "fma_product.cuh", definitions, kernel.threads, resident=kernel.resident(target)
            ),
            blocks=tiled.count_tiles(problem, kernel.rows, kernel.columns),
            threads=kernel.threads,
            sizes=problem.sizes,
            shared_bytes=kernel.shared_bytes,
            packing={layout.buffer: _ColumnsLast(*tiled.extents_at(problem, {})[2:])}
            if isinstance(layout, Weights)
            else {},
            registers=kernel.registers,
        )

    def coverage(self, problem: Product, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        return tiled.coverage(problem, int(knobs["rows"]), int(knobs["columns"]), tiles)


TEMPLATES = (FmaProduct(),)
