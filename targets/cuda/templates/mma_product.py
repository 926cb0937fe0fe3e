"""The mma.sync template, which takes every product in a tensor-core format on every GPU. See mma_product.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array
from mlcc.plan.problems import Format, Product, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import tiled_product as tiled
from mlcc.targets.cuda.templates.mma_operands import Addressing, Feed, step_depth
from mlcc.targets.gpus import KIB, Target

# Rows, columns, and a team's warps down and across.
_TILES = (
    (128, 256, 2, 4),
    (256, 128, 4, 2),
    (128, 192, 2, 4),
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (128, 96, 4, 1),
    (128, 64, 2, 2),
    (64, 128, 1, 4),
    (128, 32, 4, 1),
    (64, 64, 2, 2),
    (64, 32, 2, 1),
    (64, 16, 4, 1),
    (32, 64, 2, 2),
    (32, 48, 2, 1),
    (32, 32, 2, 1),
    (16, 64, 1, 2),
    (16, 32, 1, 2),
    (16, 16, 1, 1),
)
_LEAN_TILE = (32, 32, 2, 2)  # Needs the fewest registers, and suits every route.
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_THREADS = 512
_MOST_STAGES = 8
_MOST_CANDIDATES = 40
_BOOKKEEPING_REGISTERS = 36
_MOST_IDLE_US = 3.0
_STRETCH = 1.06  # Measured over modelled time, for large products on an H100.
_REFILL_CYCLES = 40  # For late arrivals, which a deeper ring absorbs.
_BARRIER_CYCLES = 130  # The bubble in each step, which only another block can fill.


class _Kernel:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Product, knobs: Knobs) -> None:
        self.problem = problem
        self.rows, self.columns, self.stages, self.split, self.warps_down, self.warps_across = (
            int(knobs[name]) for name in ("rows", "columns", "stages", "split", "warps_down", "warps_across")
        )
        self.team_threads = 32 * self.warps_down * self.warps_across
        self.threads = self.team_threads * self.split
        self.down, self.across = self.rows // self.warps_down // 16, self.columns // self.warps_across // 16
        self.left = Feed(problem, problem.left, problem.row, self.rows, self.team_threads, self.split)
        self.right = Feed(problem, problem.right, problem.column, self.columns, self.team_threads, self.split)
        self.feeds = (self.left, self.right)
        self.width = 2 if self.right.transposed else math.gcd(tiled.store_width(problem), 4 * self.across)
        self.epilogue = tiled.epilogue_of(problem, self.width)
        # A product of a single step skips the slices that would hold only zeros.
        self.slices = max(1, min(4, math.ceil(4 * ix.upper(extent_of(problem.depth)) / step_depth(problem))))

        kept = 8 * self.down * self.across + _BOOKKEEPING_REGISTERS
        loop = kept + 8 * (self.down + self.across) + self.left.registers + self.right.registers
        start = _BOOKKEEPING_REGISTERS + sum(one.registers * (2 if one.gather else 1) for one in self.feeds)
        spare = min(40, min(tiled.register_limit(self.threads), 208) - max(loop, start) - 8)
        self.plan = tiled.EpiloguePlan.within(self.epilogue, 2 * self.down, 4 * self.across // self.width, spare)
        self.registers = max(max(loop, start) + self.plan.held_registers, kept + self.plan.working_registers)
        rings = self.split * sum(one.shared_bytes(self.stages) for one in self.feeds)
        self.shared_bytes = max(rings, (self.split - 1) * self.rows * self.columns * 4)

    def fits(self, target: Target) -> bool:
        return (
            all(one.is_legal for one in self.feeds)
            and self.registers <= tiled.register_limit(self.threads)
            and self.shared_bytes <= target.shared_bytes_per_block
        )

    def resident(self, target: Target) -> int:
        """With a margin, since this caps the registers and their count is an estimate."""
        return tiled.resident_blocks(target, self.threads, self.registers + 16, self.shared_bytes)

    def step_cycles(self, target: Target) -> float:
        """How long one step of all the teams keeps a multiprocessor busy."""
        warps, fragments = self.threads // 32, self.slices * (self.down + self.across)
        mmas = self.slices * self.down * 2 * self.across
        # With fewer than four warps, some tensor cores idle unless other blocks come.
        tensor = tiled.mma_cycles(target, max(warps, 4 / self.resident(target)) * mmas)
        gathers = sum(one.passes * one.gather.load_instructions for one in self.feeds if one.gather)
        shared = warps * 4 * (fragments + gathers) + self.split * (self.rows + self.columns)
        rounded = self.down * self.left.needs_rounding + self.across * self.right.needs_rounding
        instructions = mmas + fragments + 8 * self.slices * rounded + sum(one.instructions for one in self.feeds)
        fetched = self.split * sum(one.step_bytes for one in self.feeds) / tiled.L2_BYTES_PER_CYCLE
        return max(tiled.overlapped(tensor, shared, instructions * max(warps / 4, 1)), fetched)


class MmaProduct(Template[Product]):
    """Knobs: the tile's `rows` and `columns`, the `warps_down` and `warps_across` it, the `stages` of the ring, and
    `split`, the number of such teams of warps that share the depth."""

    name = "mma"
    solves = Product

    def candidates(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if problem.format is Format.FLOAT32:
            return
        _, rows, columns, _ = tiled.extents_at(problem, sizes)
        tiles = [tile for tile in _TILES if tile[0] < 2 * max(rows, 16) and tile[1] < 2 * max(columns, 16)]
        found = [knobs for tile in [*tiles, _LEAN_TILE] for knobs in self._settings(problem, tile, target, sizes)]
        found.sort(key=lambda knobs: self.estimate(problem, knobs, target, sizes))
        yield from found[:_MOST_CANDIDATES] or [_knobs(_LEAN_TILE, 3, 1)]

    def _settings(self, problem: Product, tile: tuple[int, ...], target: Target, sizes: Sizes) -> Iterator[Knobs]:
        """Splits while there are idle multiprocessors, each with a shallow ring and one that fills half of one."""
        tiles = ix.concrete(tiled.count_tiles(problem, *tile[:2]), sizes)
        steps = math.ceil(tiled.extents_at(problem, sizes)[3] / step_depth(problem))
        for split in _SPLITS:
            crowded = tiles > 2 * target.multiprocessors or 32 * tile[2] * tile[3] * split > _MOST_THREADS
            if split > 1 and (crowded or split > steps or -steps % split > steps / 4):
                continue
            useful = max(2, min(_MOST_STAGES, math.ceil(steps / split) + 1))
            kernels = {stages: _Kernel(problem, _knobs(tile, stages, split)) for stages in range(2, useful + 1)}
            legal = [stages for stages, kernel in kernels.items() if kernel.fits(target)]
            shallow = max((stages for stages in legal if stages <= 3), default=None)
            half = target.shared_bytes_per_multiprocessor // 2 - KIB
            deep = max(
                (stages for stages in legal if stages <= 4 or kernels[stages].shared_bytes <= half), default=None
            )
            yield from (_knobs(tile, stages, split) for stages in dict.fromkeys((shallow, deep)) if stages)

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        kernel = _Kernel(problem, knobs)
        steps = math.ceil(tiled.extents_at(problem, sizes)[3] / (step_depth(problem) * kernel.split))
        step = kernel.step_cycles(target)
        ahead = 1 if any(one.gather for one in kernel.feeds) else kernel.stages - 1
        starved = max(0, tiled.MEMORY_LATENCY_CYCLES / ahead - step - _BARRIER_CYCLES)
        instructions, moved = tiled.epilogue_cost(problem)
        results = kernel.rows * kernel.columns
        epilogue = results * (instructions / min(kernel.team_threads, 128) + moved / tiled.L2_BYTES_PER_CYCLE)
        waiting = (
            tiled.MEMORY_LATENCY_CYCLES * (1.5 if kernel.plan.early_inputs and kernel.plan.early_constants else 2)
            + steps * _BARRIER_CYCLES
            + max(0, steps - max(ahead, 2)) * starved
            + max(0, steps - kernel.stages + 1) * _REFILL_CYCLES / kernel.stages
            + (kernel.split > 1) * (100 + 16 * kernel.split * kernel.down * kernel.across)
        )
        tiles = ix.concrete(tiled.count_tiles(problem, kernel.rows, kernel.columns), sizes)
        computing = tiled.grid_us(target, tiles, kernel.resident(target), steps * step * _STRETCH + epilogue, waiting)
        moving = tiled.memory_us(problem, target, sizes)
        # Layers of a few rows keep memory busy, and this kernel lets it idle while it starts and ends.
        idling = min(moving, _MOST_IDLE_US) if problem.streams_weights else 0
        return tiled.LAUNCH_US + idling + tiled.with_memory(computing, moving)

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        kernel = _Kernel(problem, knobs)
        settings = {
            "WARPS_DOWN": kernel.warps_down,
            "WARPS_ACROSS": kernel.warps_across,
            "STAGES": kernel.stages,
            "SPLIT": kernel.split,
            "SLICES": kernel.slices,
            "WIDTH": kernel.width,
            "SHARED_BYTES": kernel.shared_bytes,
            **kernel.plan.constants(),
        }
        config = [tiled.format_member(problem), *tiled.config_members(problem, kernel.rows, kernel.columns, settings)]
        definitions = [
            source.struct("Config", config),
            kernel.left.definition("Left", kernel.stages),
            kernel.right.definition("Right", kernel.stages),
            kernel.epilogue.definition(),
            "using Kernel = MmaProduct<Config, Left, Right, Epilogue>;",
        ]
        right = kernel.right.route
        return KernelCode(
            source.kernel_source(
                problem, "mma_product.cuh", definitions, kernel.threads, resident=kernel.resident(target)
            ),
            blocks=tiled.count_tiles(problem, kernel.rows, kernel.columns),
            threads=kernel.threads,
            sizes=problem.sizes,
            shared_bytes=kernel.shared_bytes,
            packing={right.buffer: right.packing} if isinstance(right, Addressing) and right.packing else {},
            registers=kernel.registers,
        )

    def coverage(self, problem: Product, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        return tiled.coverage(problem, int(knobs["rows"]), int(knobs["columns"]), tiles)


def _knobs(tile: tuple[int, ...], stages: int, split: int) -> Knobs:
    names = ("rows", "columns", "warps_down", "warps_across")
    return {**dict(zip(names, tile, strict=True)), "stages": stages, "split": split}


TEMPLATES = (MmaProduct(),)
