"""The knobs of wgmma_product.cuh: matrix products and convolutions through TMA and wgmma."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.groups import FEW_ROWS
from mlcc.ir.types import Array
from mlcc.plan.problems import Product, Weights, extent_of
from mlcc.plan.work import work_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import index_method
from mlcc.targets.cuda.persistence import with_any_grid
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, PersistentGrid, Template
from mlcc.targets.cuda.templates import wgmma_operands as operands
from mlcc.targets.cuda.templates.tiled_product import LAUNCH_US, with_memory
from mlcc.targets.cuda.templates.wgmma_costs import Load, estimate_us, features_of
from mlcc.targets.cuda.templates.wgmma_left import LeftOperand, left_operand, left_operands
from mlcc.targets.cuda.templates.wgmma_operands import STEP_BYTES
from mlcc.targets.cuda.templates.wgmma_tiles import Tiling
from mlcc.targets.gpus import Target

_MOST_STAGES = 18
_BAND = 16  # Tiles, as in `banded_tile`.
# (tile_m, tile_n, consumers)
_ONE_TILE = [(64, 32, 1), (64, 64, 1), (64, 96, 1), (64, 128, 1), (64, 192, 1), (64, 256, 1)]
_ONE_TILE += [(128, 32, 2), (128, 64, 2), (128, 96, 2), (128, 128, 2), (128, 192, 2), (256, 64, 2)]
_PERSISTENT = [(128, 128, 2), (128, 192, 2), (128, 256, 2), (256, 128, 2), (192, 128, 3), (192, 192, 3)]
_PING_PONG = [(64, 64), (64, 96), (64, 128), (64, 192), (64, 256), (128, 32), (128, 64), (128, 96), (128, 128)]
_PING_PONG += [(128, 160), (128, 192), (256, 32), (256, 64)]


@dataclass(frozen=True)
class _Block:
    """A setting of the knobs, and what follows from it."""

    tiling: Tiling
    left: LeftOperand
    persistent: bool
    stages: int
    target: Target

    @staticmethod
    def of(problem: Product, knobs: Knobs, target: Target) -> _Block:
        tile_m, tile_n, consumers, depth_groups, split_k, stages, patch_width = (
            int(knobs[name])
            for name in ("tile_m", "tile_n", "consumers", "depth_groups", "split_k", "stages", "patch_width")
        )
        turns = 2 if knobs["order"] == "ping_pong" else 1
        tiling = Tiling(problem, tile_m, tile_n, consumers, turns, depth_groups, split_k)
        return _Block(tiling, left_operand(problem, patch_width), knobs["order"] != "one_tile", stages, target)

    @property
    def knobs(self) -> Knobs:
        tiling = self.tiling
        return {
            "tile_m": tiling.tile_m,
            "tile_n": tiling.tile_n,
            "stages": self.stages,
            "consumers": tiling.consumers,
            "order": "ping_pong" if tiling.turns > 1 else "persistent" if self.persistent else "one_tile",
            "depth_groups": tiling.depth_groups,
            "split_k": tiling.cluster,
            "patch_width": self.left.patch_width,
        }

    @property
    def tiles(self) -> ix.Dim:
        return _tile_count(self.tiling, self.left)

    @cached_property
    def steps(self) -> ix.Dim:
        """For one tile, in the block of its cluster that has the most."""
        return ix.ceil_divide(self.left.loads, self.tiling.cluster) * self.left.taps

    @property
    def reuses_stages(self) -> bool:
        return self.persistent or ix.upper(self.steps) > self.stages

    @property
    def left_buffers(self) -> int:
        enough = -(-(self.stages - 1) // self.left.taps) + 1
        return enough if self.persistent else min(enough, ix.upper(self.steps) // self.left.taps)

    @property
    def shared_bytes(self) -> int:
        left_bytes = self.left_buffers * self.tiling.tile_m // 64 * self.left.slab_bytes
        return left_bytes + self.stages * (self.tiling.tile_n * STEP_BYTES + 16) + self.tiling.store_bytes + 16

    @cached_property
    def resident(self) -> int:
        fitting = self.target.shared_bytes_per_multiprocessor // (self.shared_bytes + 1024)
        roomy = [count for count in (2, 3) if self.tiling.least_registers + 16 <= self.tiling.register_limit(count)]
        return 1 if self.persistent else min(fitting, max(roomy, default=1))

    def with_most_stages(self, budget: int) -> _Block | None:
        """With as many stages as are useful and fit, unless that is too few to hide a load."""
        needed, groups = _MOST_STAGES if self.persistent else ix.upper(self.steps), self.tiling.depth_groups
        for stages in range(min(needed, _MOST_STAGES), min(needed, 3 * groups) - 1, -1):
            block = replace(self, stages=stages)
            # In a ring that wraps, each depth group must keep to stages of its own.
            if block.shared_bytes <= budget and (stages == needed or stages % groups == 0):
                return block
        return None


def _tile_count(tiling: Tiling, left: LeftOperand) -> ix.Dim:
    batches, _, columns = map(extent_of, tiling.problem.variables())
    return batches * ix.ceil_divide(left.rows, tiling.tile_m) * ix.ceil_divide(columns, tiling.tile_n)


def wastes_little(extent: int, tile: int, least: int) -> bool:
    """Whether tiles of this size are worth trying on this extent."""
    return tile <= least or (
        tile - least < extent and -(-extent // tile) * tile <= 1.35 * max(extent, least) + least / 2
    )


@lru_cache(maxsize=256)
def traffic(problem: Product, sizes: tuple[tuple[str, int], ...]) -> tuple[int, int]:
    """The bytes of weights and of activations."""
    weights = 0
    if isinstance(layout := problem.right.layout, Weights):
        counted = (problem.column, problem.depth, problem.batch if layout.batched else 0)
        weights = ix.concrete(ix.product(map(extent_of, counted)), dict(sizes)) * problem.format.dtype.bytes
    return weights, work_of(problem, dict(sizes)).bytes - weights


class WgmmaProduct(Template[Product]):
    name = "wgmma"
    solves = Product

    def candidates(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        if not target.has_wgmma or not operands.is_addressable(problem):
            return
        columns, least_n = ix.concrete(extent_of(problem.column), sizes), 64 if operands.is_transposed(problem) else 32
        # All of the shared memory, or the half that leaves room for the next kernel's block.
        budgets = target.shared_bytes_per_block, target.shared_bytes_per_multiprocessor // 2 - 1024
        for left in left_operands(problem, sizes):
            rows = ix.concrete(left.rows, sizes)
            for tiling, persistent in self._tilings(problem, left, target, sizes):
                fits = wastes_little(rows, tiling.tile_m, 64) and wastes_little(columns, tiling.tile_n, least_n)
                if fits and tiling.tile_n % least_n == 0 and tiling.is_legal:
                    block = _Block(tiling, left, persistent, 0, target)
                    sized = filter(None, map(block.with_most_stages, budgets[: 1 if persistent else 2]))
                    yield from {one.stages: one.knobs for one in sized}.values()

    def _tilings(
        self, problem: Product, left: LeftOperand, target: Target, sizes: Sizes
    ) -> Iterator[tuple[Tiling, bool]]:
        loads = ix.bounds(left.loads)[0]
        for tile_m, tile_n, consumers in _ONE_TILE:
            whole = Tiling(problem, tile_m, tile_n, consumers)
            yield whole, False
            tiles = ix.concrete(_tile_count(whole, left), sizes)
            for depth_groups in (1, 2) if consumers == 1 and tile_n <= 96 and left.taps == 1 else (1,):
                for cluster in (1, 2, 3, 4, 6, 8):
                    parts = cluster * depth_groups
                    has_work = parts <= loads and 2 * parts <= loads * left.taps
                    if parts > 1 and has_work and tiles * cluster <= 1.25 * target.multiprocessors:
                        yield Tiling(problem, tile_m, tile_n, consumers * depth_groups, 1, depth_groups, cluster), False
        together = [Tiling(problem, *one) for one in _PERSISTENT]
        for tiling in (*together, *(Tiling(problem, *one, consumers=2, turns=2) for one in _PING_PONG)):
            if ix.concrete(_tile_count(tiling, left), sizes) * 2 > target.multiprocessors * tiling.turns:
                yield tiling, True

    def load(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> Load:
        block = _Block.of(problem, knobs, target)
        tiling = block.tiling
        weight_bytes, activation_bytes = traffic(problem, tuple(sizes.items()))
        return Load(
            tiles=ix.concrete(block.tiles, sizes),
            steps=ix.concrete(block.steps, sizes),
            tile_m=tiling.tile_m,
            tile_n=tiling.tile_n,
            consumers=tiling.consumers,
            turns=tiling.turns,
            depth_groups=tiling.depth_groups,
            cluster=tiling.cluster,
            stages=block.stages,
            persistent=block.persistent,
            resident=block.resident,
            left_bytes=min(tiling.tile_m, ix.concrete(block.left.rows, sizes))
            / 64
            * block.left.loaded_bytes
            / block.left.taps,
            right_bytes=tiling.tile_n * STEP_BYTES,
            epilogue_instructions=tiling.needs.instructions,
            epilogue_bytes=tiling.needs.bytes,
            weight_bytes=weight_bytes,
            activation_bytes=activation_bytes,
        )

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        load = self.load(problem, knobs, target, sizes)
        time_us = estimate_us(load, target)
        if ix.concrete(extent_of(problem.row), sizes) > FEW_ROWS:
            return time_us
        # Layers of a few rows keep memory busy, so weights that load early only slow the kernel before.
        return with_memory(time_us, LAUNCH_US + load.weight_bytes / (target.memory_gb_per_s * 1e3))

    def features(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> dict[str, float]:
        return features_of(self.load(problem, knobs, target, sizes), target)

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        block = _Block.of(problem, knobs, target)
        tiling, left, right = block.tiling, block.left, problem.right.layout
        left_members, left_map = left.members(tiling.tile_m)
        right_member, right_maps = operands.right_method(problem, tiling.tile_n, left.taps)
        maps = (left_map, *right_maps)
        tap_bytes = ix.upper(extent_of(problem.depth)) // operands.tap_count(problem) * problem.format.dtype.bytes
        configuration = source.constants(
            {
                "STAGES": block.stages,
                "LEFT_BUFFERS": block.left_buffers,
                "BLOCKS": target.multiprocessors if block.persistent else 0,
                "REUSES_STAGES": block.reuses_stages,
                "INSTRUCTIONS": min(4, -(-tap_bytes // 32)),
                "HAS_WEIGHTS": isinstance(right, Weights),
                "TRANSPOSED_RIGHT": operands.is_transposed(problem),
                "SHARED_BYTES": block.shared_bytes,
                **left.constants(tiling.tile_m),
            }
        )
        steps = index_method(problem, "steps", operands.step_count(problem))
        definitions = [
            source.struct("Configuration", [*tiling.members(block.resident), *configuration]),
            source.struct("Operands", [steps, *left_members, right_member]),
            tiling.needs.epilogue.definition(),
            f"using Kernel = WgmmaProduct<Configuration, Parameters, Operands, Epilogue, {tiling.store_kind}>;",
        ]
        text = source.kernel_source(
            problem, "wgmma_product.cuh", definitions, tiling.threads, resident=block.resident, maps=len(maps)
        )
        blocks = ix.minimum(block.tiles, target.multiprocessors) if block.persistent else block.tiles * tiling.cluster
        packing = operands.WeightPacking(problem.format, operands.tap_count(problem))
        packed = {right.buffer: packing} if isinstance(right, Weights) else {}
        shape = tiling.threads, problem.sizes, block.shared_bytes, tiling.cluster
        code = KernelCode(text, blocks, *shape, maps, packed, tiling.registers(block.resident))
        grid = PersistentGrid(block.tiles, target.multiprocessors)
        return with_any_grid(code, "BLOCKS", grid) if block.persistent else code

    def coverage(self, problem: Product, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        """As `banded_tile` places them. The rows of a tile of patches are not consecutive."""
        block = _Block.of(problem, knobs, target)
        if block.persistent:
            return Coverage()
        height, width = block.tiling.tile_m, block.tiling.tile_n
        down, across = -(-ix.concrete(block.left.rows) // height), -(-ix.concrete(extent_of(problem.column)) // width)
        batch, within = np.divmod(tiles, down * across)
        band, index = np.divmod(within, _BAND * across)
        column, row = np.divmod(index, np.minimum(_BAND, down - band * _BAND))
        rows = [] if block.left.patch_width else [(problem.row, band * _BAND + row, height)]
        return Coverage.of_pieces((problem.batch, batch, 1), *rows, (problem.column, column, width))


TEMPLATES = (WgmmaProduct(),)
