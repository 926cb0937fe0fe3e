"""The mma.sync GEMM, which takes every problem in a tensor-core format on every GPU. See gemm/mma.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from types import MappingProxyType

from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array
from mlcc.plan.absorption import Absorption
from mlcc.problems import Format, Gemm, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.cuda.templates.gemm.absorption import gemm_absorption
from mlcc.targets.cuda.templates.gemm.codes import CodeLayout
from mlcc.targets.cuda.templates.gemm.mma_operands import Addressing, CodeLoader, MmaLoader, Resident, ResidentLoader
from mlcc.targets.cuda.templates.gemm.tiled import step_depth
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_KNOBS = ("tile_m", "tile_n", "warps_m", "warps_n", "stages", "depth_groups")
# The first four knobs.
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
_LEAN_STRIP = (32, 32, 2, 1)  # The same, for a warp that must have whole strips of its rows.
_DEPTH_GROUPS = (1, 2, 3, 4, 6, 8)
_TILE_DEPTH = 64
_MOST_THREADS = 512
_MOST_STAGES = 8
_MOST_CANDIDATES = 40
_BOOKKEEPING_REGISTERS = 36
_MOST_IDLE_US = 3.0
_STRETCH = 1.06  # Measured over modelled time, for large GEMMs on an H100.
_REFILL_CYCLES = 40  # For late arrivals, which a deeper ring absorbs.
_BUBBLE_CYCLES = 130  # At each step's barrier. Only another block can fill it.


class MmaConfig:
    """Everything that follows from a setting of the knobs. A link of a chain brings its own `left` route."""

    def __init__(self, problem: Gemm, knobs: Knobs, target: Target, left: Addressing | Resident | None = None) -> None:
        self.problem = problem
        self.tile_m, self.tile_n, self.warps_m, self.warps_n, self.stages, groups = (
            int(knobs[name]) for name in _KNOBS
        )
        self.depth_groups = groups
        self.group_threads = 32 * self.warps_m * self.warps_n
        self.threads = self.group_threads * groups

        # A warp's fragments of 16, and a step's slices of one mma. A lone step skips those that hold only zeros.
        self.fragments_m = self.tile_m // self.warps_m // 16
        self.fragments_n = self.tile_n // self.warps_n // 16
        self.slices = max(1, min(4, math.ceil(4 * ix.upper(extent_of(problem.depth)) / step_depth(problem))))

        self.left: MmaLoader | ResidentLoader
        if isinstance(left, Resident):
            self.left = ResidentLoader(problem, left)
        else:
            self.left = MmaLoader(problem, problem.left, problem.row, self.tile_m, self.group_threads, groups, left)
        self.right: MmaLoader | CodeLoader
        if layout := CodeLayout.of(problem):
            self.right = CodeLoader(problem, layout, self.tile_n, self.group_threads, groups)
        else:
            self.right = MmaLoader(problem, problem.right, problem.column, self.tile_n, self.group_threads, groups)
        self.loaders = (self.left, self.right)
        self.width = 2 if self.right.transposed else math.gcd(tiled.store_width(problem), 4 * self.fragments_n)
        self.epilogue = tiled.epilogue_of(problem, self.width)
        self.plan, self.registers = self._allot_registers()

        ring_bytes = groups * sum(loader.shared_bytes(self.stages) for loader in self.loaders)
        partial_sum_bytes = (groups - 1) * self.tile_m * self.tile_n * 4
        self.shared_bytes = max(ring_bytes, partial_sum_bytes)
        self._target = target
        self._mma_instructions = 5 if problem.format is Format.FLOAT8 else 1  # With the promotion of its sums.

    def _allot_registers(self) -> tuple[tiled.EpiloguePlan, int]:
        """The epilogue loads early into those that are free at the start and in the main loop."""
        kept = 8 * self.fragments_m * self.fragments_n + _BOOKKEEPING_REGISTERS
        loop = kept + 8 * (self.fragments_m + self.fragments_n) + self.left.registers + self.right.registers
        start = _BOOKKEEPING_REGISTERS + sum(loader.starting_registers for loader in self.loaders)
        busiest = max(loop, start)

        spare = min(40, min(occupancy.register_limit(self.threads), 208) - busiest - 8)
        plan = tiled.EpiloguePlan.within(self.epilogue, 2 * self.fragments_m, 4 * self.fragments_n // self.width, spare)
        return plan, max(busiest + plan.held_registers, kept + plan.working_registers)

    @property
    def fits(self) -> bool:
        return (
            all(loader.is_legal for loader in self.loaders)
            and (self.width == tiled.MOMENT_WIDTH or not self.problem.moments)
            and self.registers <= occupancy.register_limit(self.threads)
            and self.shared_bytes <= self._target.shared_bytes_per_block
        )

    @cached_property
    def resident(self) -> int:
        return tiled.resident_blocks(self._target, self.threads, self.registers, self.shared_bytes)

    def step_cycles(self) -> float:
        """How long one step of all the depth groups keeps a multiprocessor busy."""
        warps = self.threads // 32
        fragments = self.slices * (self.fragments_m + self.fragments_n)
        mmas = self.slices * self.fragments_m * 2 * self.fragments_n

        # With fewer than four warps, some tensor cores idle unless other blocks come.
        tensor = costs.mma_cycles(self._target, max(warps, 4 / self.resident) * mmas)

        loads = sum(loader.gathered_loads or 0 for loader in self.loaders)
        shared = warps * 4 * (fragments + loads) + self.depth_groups * (self.tile_m + self.tile_n)

        sides = (self.fragments_m, self.left), (self.fragments_n, self.right)
        rounded = self.slices * sum(count for count, loader in sides if loader.needs_rounding)
        instructions = (
            mmas * self._mma_instructions
            + fragments
            + 8 * rounded
            + sum(loader.instructions for loader in self.loaders)
        )

        fetched = self.depth_groups * sum(loader.step_bytes for loader in self.loaders) / costs.L2_BYTES_PER_CYCLE
        return max(costs.overlapped(tensor, shared, instructions * max(warps / 4, 1)), fetched)

    def waiting_cycles(self, steps: int, step_cycles: float) -> float:
        """How long a tile leaves its multiprocessor idle."""
        epilogue_loads_early = self.plan.early_inputs and self.plan.early_constants
        ends = costs.MEMORY_LATENCY_CYCLES * (1.5 if epilogue_loads_early else 2)

        ahead = 1 if any(loader.gathered_loads is not None for loader in self.loaders) else self.stages - 1
        uncovered = max(0, costs.MEMORY_LATENCY_CYCLES / ahead - step_cycles - _BUBBLE_CYCLES)
        starved = max(0, steps - max(ahead, 2)) * uncovered
        refills = max(0, steps - self.stages + 1) * _REFILL_CYCLES / self.stages

        partial_sums = self.depth_groups * self.fragments_m * self.fragments_n
        adding_up = 100 + 16 * partial_sums if self.depth_groups > 1 else 0
        return ends + steps * _BUBBLE_CYCLES + starved + refills + adding_up

    def tile_cycles(self, sizes: Sizes) -> tuple[float, float]:
        """How long a tile keeps its multiprocessor busy, and how long it waits."""
        steps, step = _count_steps(self.problem, self.depth_groups, sizes), self.step_cycles()
        instructions, moved = tiled.epilogue_cost(self.problem)
        results = self.tile_m * self.tile_n
        epilogue = results * (instructions / min(self.group_threads, 128) + moved / costs.L2_BYTES_PER_CYCLE)
        return steps * step * _STRETCH + epilogue, self.waiting_cycles(steps, step)

    def definitions(self) -> list[str]:
        """Those of `Kernel`."""
        settings = {
            "WARPS_M": self.warps_m,
            "WARPS_N": self.warps_n,
            "STAGES": self.stages,
            "DEPTH_GROUPS": self.depth_groups,
            "SLICES": self.slices,
            "WIDTH": self.width,
            "SHARED_BYTES": self.shared_bytes,
            **self.plan.constants(),
        }
        members = tiled.config_members(self.problem, self.tile_m, self.tile_n, settings)
        return [
            source.struct("Config", [tiled.format_member(self.problem), *members]),
            self.left.definition("Left", self.stages),
            self.right.definition("Right", self.stages),
            self.epilogue.definition(),
            tiled.kernel_definition(self.problem, "MmaGemm<Config, Left, Right, Epilogue>"),
        ]


class MmaGemm(CudaTemplate[Gemm]):
    """Knobs: `tile_m` by `tile_n`, which `warps_m` by `warps_n` warps cover; the `stages` of the ring; and
    `depth_groups`, the number of such groups of warps that share the depth."""

    name = "mma"
    solves = Gemm
    former_knobs = MappingProxyType({
        "rows": "tile_m", "columns": "tile_n", "warps_down": "warps_m", "warps_across": "warps_n",
        "split": "depth_groups",
    })  # fmt: skip

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        return None if format is Format.FLOAT32 else gemm_absorption(node, format, _TILE_DEPTH)

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if problem.format is Format.FLOAT32 or not problem.is_plain:
            return

        _, rows, columns, _ = tiled.extents_at(problem, sizes)
        tiles = [tile for tile in _TILES if tile[0] < 2 * max(rows, 16) and tile[1] < 2 * max(columns, 16)]
        found = [knobs for tile in [*tiles, _LEAN_TILE] for knobs in self._settings(problem, tile, sizes)]
        found.sort(key=lambda knobs: self.estimate(problem, knobs, sizes))
        yield from found[:_MOST_CANDIDATES] or [mma_knobs(_LEAN_STRIP if problem.moments else _LEAN_TILE, 3, 1)]

    def _settings(self, problem: Gemm, tile: tuple[int, ...], sizes: Sizes) -> Iterator[Knobs]:
        """Divides the depth among groups while there are idle multiprocessors."""
        tile_m, tile_n, warps_m, warps_n = tile
        tiles = ix.concrete(tiled.count_tiles(problem, tile_m, tile_n), sizes)
        steps = _count_steps(problem, 1, sizes)
        for groups in _DEPTH_GROUPS:
            crowded = tiles > 2 * self.target.multiprocessors or 32 * warps_m * warps_n * groups > _MOST_THREADS
            uneven = groups > steps or -steps % groups > steps / 4
            if groups == 1 or not (crowded or uneven):
                choices = self._stage_counts(problem, tile, groups, math.ceil(steps / groups))
                yield from (mma_knobs(tile, stages, groups) for stages in choices)

    def _stage_counts(self, problem: Gemm, tile: tuple[int, ...], groups: int, steps: int) -> list[int]:
        """Of a shallow ring, and of one that fills half of a multiprocessor's shared memory."""
        useful = range(2, max(2, min(_MOST_STAGES, steps + 1)) + 1)
        configs = (MmaConfig(problem, mma_knobs(tile, stages, groups), self.target) for stages in useful)
        legal = [config for config in configs if config.fits]

        half = occupancy.shared_limit(self.target, 2)
        shallow = [config.stages for config in legal if config.stages <= 3]
        deep = [config.stages for config in legal if config.stages <= 4 or config.shared_bytes <= half]
        return sorted({*shallow[-1:], *deep[-1:]})

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        config = MmaConfig(problem, knobs, self.target)
        tiles = ix.concrete(tiled.count_tiles(problem, config.tile_m, config.tile_n), sizes)
        computing = costs.grid_us(self.target, tiles, config.resident, *config.tile_cycles(sizes))
        moving = tiled.memory_us(problem, self.target, sizes)

        # GEMVs keep memory busy, and this kernel lets it idle while it starts and ends.
        idling = min(moving, _MOST_IDLE_US) if tiled.is_gemv(problem) else tiled.picking_us(problem, self.target)
        return costs.LAUNCH_US + idling + costs.with_memory(computing, moving)

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        config = MmaConfig(problem, knobs, self.target)
        return CudaKernel(
            problem=problem,
            header="gemm/mma.cuh",
            definitions=config.definitions(),
            resident=config.resident,
            blocks=tiled.count_tiles(problem, config.tile_m, config.tile_n),
            threads=config.threads,
            shared_bytes=config.shared_bytes,
            packing=config.right.packings,
            registers=config.registers,
        )

    def coverage(self, problem: Gemm, knobs: Knobs, tiles: Array) -> Coverage:
        return tiled.coverage(problem, knobs, tiles)


def mma_knobs(tile: tuple[int, ...], stages: int, depth_groups: int) -> Knobs:
    return dict(zip(_KNOBS, (*tile, stages, depth_groups), strict=True))


def _count_steps(problem: Gemm, depth_groups: int, sizes: Sizes) -> int:
    *_, depth = tiled.extents_at(problem, sizes)
    return math.ceil(depth / (step_depth(problem) * depth_groups))


TEMPLATES = (MmaGemm,)
