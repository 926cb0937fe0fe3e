"""The Hopper GEMM: warp-specialised, through TMA and wgmma. See gemm/wgmma.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array
from mlcc.problems import Gemm, Image, Weights, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.cuda.kernel import CudaKernel, PersistentGrid
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.gemm import wgmma_operands as operands
from mlcc.targets.cuda.templates.gemm.shared_weights import SharedLayout
from mlcc.targets.cuda.templates.gemm.tiled import FEW_ROWS, REGISTER_MARGIN, STEP_BYTES, kernel_definition, picking_us
from mlcc.targets.cuda.templates.gemm.wgmma_costs import LaunchProfile, estimate_us, features_of
from mlcc.targets.cuda.templates.gemm.wgmma_left import LeftOperand, left_operand, left_operands
from mlcc.targets.cuda.templates.gemm.wgmma_tiles import WarpgroupTiling
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_MOST_STAGES = 18
_BAND = 16  # Tiles, as in `banded_tile`.
_SPLIT_K = (1, 2, 3, 4, 6, 8)

# (tile_m, tile_n, consumers). Ping-pong always has two consumers.
_ONE_TILE = [(64, 32, 1), (64, 64, 1), (64, 96, 1), (64, 128, 1), (64, 192, 1), (64, 256, 1)]
_ONE_TILE += [(128, 32, 2), (128, 64, 2), (128, 96, 2), (128, 128, 2), (128, 192, 2), (256, 64, 2)]
_PERSISTENT = [(128, 128, 2), (128, 192, 2), (128, 256, 2), (256, 128, 2), (192, 128, 3), (192, 192, 3)]
_PING_PONG = [(64, 64), (64, 96), (64, 128), (64, 192), (64, 256), (128, 32), (128, 64), (128, 96), (128, 128)]
_PING_PONG += [(128, 160), (128, 192), (256, 32), (256, 64)]


@dataclass(frozen=True)
class _WgmmaConfig:
    """Everything that follows from a setting of the knobs."""

    tiling: WarpgroupTiling
    left: LeftOperand
    persistent: bool
    stages: int
    target: Target

    @staticmethod
    def of(problem: Gemm, knobs: Knobs, target: Target) -> _WgmmaConfig:
        tile_m, tile_n, consumers, depth_groups, split_k, stages, patch_width = (
            int(knobs[name])
            for name in ("tile_m", "tile_n", "consumers", "depth_groups", "split_k", "stages", "patch_width")
        )
        turns = 2 if knobs["order"] == "ping_pong" else 1
        tiling = WarpgroupTiling(problem, tile_m, tile_n, consumers, turns, depth_groups, split_k)
        return _WgmmaConfig(tiling, left_operand(problem, patch_width), knobs["order"] != "one_tile", stages, target)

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
            "split_k": tiling.split_k,
            "patch_width": self.left.patch_width,
        }

    @property
    def tiles(self) -> ix.Dim:
        return _tile_count(self.tiling, self.left)

    @cached_property
    def steps(self) -> ix.Dim:
        """For one tile, in the block of its cluster that has the most."""
        return ix.ceil_divide(self.left.loads, self.tiling.split_k) * self.left.taps

    @property
    def reuses_stages(self) -> bool:
        return self.persistent or ix.upper(self.steps) > self.stages

    @property
    def left_buffers(self) -> int:
        enough = math.ceil((self.stages - 1) / self.left.taps) + 1
        return enough if self.persistent else min(enough, ix.upper(self.steps) // self.left.taps)

    @property
    def shared_bytes(self) -> int:
        left_bytes = self.left_buffers * self.tiling.tile_m // 64 * self.left.slab_bytes
        return left_bytes + self.stages * (self.tiling.tile_n * STEP_BYTES + 16) + self.tiling.store_bytes + 16

    @cached_property
    def resident(self) -> int:
        if self.persistent:
            return 1
        fitting = occupancy.blocks_by_shared_memory(self.target, self.shared_bytes)
        registers = self.tiling.least_registers + REGISTER_MARGIN
        roomy = [count for count in (2, 3) if registers <= self.tiling.register_limit(count)]
        return min(fitting, max(roomy, default=1))

    def with_most_stages(self, budget: int) -> _WgmmaConfig | None:
        """With as many stages as are useful and fit, unless that is too few to hide a load."""
        needed = _MOST_STAGES if self.persistent else ix.upper(self.steps)
        groups = self.tiling.depth_groups
        for stages in range(min(needed, _MOST_STAGES), min(needed, 3 * groups) - 1, -1):
            config = replace(self, stages=stages)
            # In a ring that wraps, each depth group must keep to stages of its own.
            if config.shared_bytes <= budget and (stages == needed or stages % groups == 0):
                return config
        return None

    def members(self) -> list[str]:
        """Of the generated `Config`."""
        problem = self.tiling.problem
        tap_bytes = ix.upper(extent_of(problem.depth)) // operands.tap_count(problem) * problem.format.dtype.bytes
        values: dict[str, int | bool | str] = {
            "STAGES": self.stages,
            "LEFT_BUFFERS": self.left_buffers,
            "TILE_STRIDE": "GRID_STRIDE" if self.persistent else 0,
            "REUSES_STAGES": self.reuses_stages,
            "INSTRUCTIONS": min(4, math.ceil(tap_bytes / 32)),
            "HAS_WEIGHTS": isinstance(problem.right.layout, Weights),
            "TRANSPOSED_RIGHT": operands.is_transposed(problem),
            "SHARED_BYTES": self.shared_bytes,
            **self.left.constants(self.tiling.tile_m),
        }
        return [*self.tiling.members(self.resident), *source.constants(values)]


def _tile_count(tiling: WarpgroupTiling, left: LeftOperand) -> ix.Dim:
    batches, _, columns = map(extent_of, tiling.problem.variables())
    return batches * ix.ceil_divide(left.rows, tiling.tile_m) * ix.ceil_divide(columns, tiling.tile_n)


def _wastes_little(extent: int, tile: int, least: int) -> bool:
    """Whether tiles of this size are worth trying on this extent."""
    if tile <= least:
        return True
    covered = math.ceil(extent / tile) * tile
    return tile - least < extent and covered <= 1.35 * max(extent, least) + least / 2


@lru_cache(maxsize=256)
def _traffic(problem: Gemm, sizes: tuple[tuple[str, int], ...]) -> tuple[int, int]:
    """The bytes of weights and of activations."""
    layout, weights = problem.right.layout, 0
    if isinstance(layout, Weights):
        matrices = problem.count_matrices(dict(sizes)) if layout.batched else 1
        weights = matrices * count_points((problem.column, problem.depth), dict(sizes)) * problem.format.dtype.bytes
    return weights, problem.work(dict(sizes)).bytes - weights


class WgmmaGemm(CudaTemplate[Gemm]):
    """Knobs: `tile_m` by `tile_n`; the `stages` of the ring; the `consumers`, warpgroups of which `depth_groups` share
    the depth; `split_k`, the blocks of a cluster that share it too; the `order` in which a block takes tiles
    (`one_tile`, `persistent` or `ping_pong`); and a convolution's `patch_width`, which is 0 for im2col."""

    name = "wgmma"
    solves = Gemm

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not self.target.has_wgmma or not problem.is_plain or not operands.can_fetch(problem):
            return

        columns = ix.concrete(extent_of(problem.column), sizes)
        least_n = 64 if operands.is_transposed(problem) else 32
        for left in left_operands(problem, sizes):
            rows = ix.concrete(left.rows, sizes)
            for tiling, persistent in self._tilings(problem, left, sizes):
                fits = _wastes_little(rows, tiling.tile_m, 64) and _wastes_little(columns, tiling.tile_n, least_n)
                if fits and tiling.tile_n % least_n == 0 and tiling.is_legal:
                    yield from self._with_stages(_WgmmaConfig(tiling, left, persistent, 0, self.target))

    def _with_stages(self, config: _WgmmaConfig) -> Iterable[Knobs]:
        """For all of the shared memory, and for the half that leaves room for the next kernel's block."""
        budgets = [self.target.shared_bytes_per_block]
        if not config.persistent:
            budgets.append(occupancy.shared_limit(self.target, 2))
        sized = filter(None, map(config.with_most_stages, budgets))
        return {option.stages: option.knobs for option in sized}.values()

    def _tilings(self, problem: Gemm, left: LeftOperand, sizes: Sizes) -> Iterator[tuple[WarpgroupTiling, bool]]:
        """Each with whether it is persistent."""
        for shape in _ONE_TILE:
            whole = WarpgroupTiling(problem, *shape)
            yield whole, False
            yield from ((tiling, False) for tiling in self._splits(whole, left, sizes))

        cooperative = [WarpgroupTiling(problem, *shape) for shape in _PERSISTENT]
        ping_pong = [WarpgroupTiling(problem, *shape, consumers=2, turns=2) for shape in _PING_PONG]
        for tiling in cooperative + ping_pong:
            if ix.concrete(_tile_count(tiling, left), sizes) * 2 > self.target.multiprocessors * tiling.turns:
                yield tiling, True

    def _splits(self, whole: WarpgroupTiling, left: LeftOperand, sizes: Sizes) -> Iterator[WarpgroupTiling]:
        """With the depth divided among warpgroups, blocks or both, while multiprocessors would idle."""
        loads = ix.bounds(left.loads)[0]
        tiles = ix.concrete(_tile_count(whole, left), sizes)
        is_narrow = whole.consumers == 1 and whole.tile_n <= 96 and left.taps == 1

        for groups, split_k in itertools.product((1, 2) if is_narrow else (1,), _SPLIT_K):
            parts = split_k * groups
            has_work = parts <= loads and 2 * parts <= loads * left.taps
            if parts > 1 and has_work and tiles * split_k <= 1.25 * self.target.multiprocessors:
                yield replace(whole, consumers=whole.consumers * groups, depth_groups=groups, split_k=split_k)

    def profile(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> LaunchProfile:
        config = _WgmmaConfig.of(problem, knobs, self.target)
        tiling, left = config.tiling, config.left
        slabs = min(tiling.tile_m, ix.concrete(left.rows, sizes)) / 64
        weight_bytes, activation_bytes = _traffic(problem, tuple(sizes.items()))
        return LaunchProfile(
            tiles=ix.concrete(config.tiles, sizes),
            steps=ix.concrete(config.steps, sizes),
            tile_m=tiling.tile_m,
            tile_n=tiling.tile_n,
            consumers=tiling.consumers,
            turns=tiling.turns,
            depth_groups=tiling.depth_groups,
            cluster=tiling.split_k,
            stages=config.stages,
            persistent=config.persistent,
            resident=config.resident,
            left_bytes=slabs * left.loaded_bytes / left.taps,
            right_bytes=tiling.tile_n * STEP_BYTES,
            epilogue_instructions=tiling.needs.instructions,
            epilogue_bytes=tiling.needs.bytes,
            weight_bytes=weight_bytes,
            activation_bytes=activation_bytes,
        )

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        launch = self.profile(problem, knobs, sizes)
        time_us = estimate_us(launch, self.target)
        if ix.concrete(extent_of(problem.row), sizes) > FEW_ROWS and not problem.is_grouped:
            return time_us
        # No weights load early: GEMVs keep memory busy, so that would only slow the kernel before.
        moving_us = costs.LAUNCH_US + launch.weight_bytes / self.target.bytes_per_us
        return picking_us(problem, self.target) + costs.with_memory(time_us, moving_us)

    def features(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> dict[str, float]:
        return features_of(self.profile(problem, knobs, sizes), self.target)

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        config = _WgmmaConfig.of(problem, knobs, self.target)
        tiling, left = config.tiling, config.left
        left_members, left_map = left.members(tiling.tile_m)
        right_member, right_maps = operands.right_method(problem, tiling.tile_n, left.taps)

        steps = index_method(problem, "steps", operands.step_count(problem))
        definitions = [
            source.struct("Configuration", config.members()),
            source.struct("Operands", [steps, *left_members, right_member]),
            tiling.needs.epilogue.definition(),
            kernel_definition(
                problem, f"WgmmaGemm<Configuration, Parameters, Operands, Epilogue, {tiling.store_kind}>"
            ),
        ]

        packing = SharedLayout.of(problem) or operands.WeightPacking(problem.format, operands.tap_count(problem))
        grid = PersistentGrid(config.tiles, self.target.multiprocessors) if config.persistent else None
        return CudaKernel(
            problem=problem,
            header="gemm/wgmma.cuh",
            definitions=definitions,
            blocks=grid.blocks(self.target.multiprocessors) if grid else config.tiles * tiling.split_k,
            threads=tiling.threads,
            resident=config.resident,
            shared_bytes=config.shared_bytes,
            cluster=tiling.split_k,
            maps=(left_map, *right_maps),
            packing=dict.fromkeys(problem.weight_slots, packing),
            registers=tiling.registers(config.resident),
            grid=grid,
        )

    def coverage(self, problem: Gemm, knobs: Knobs, tiles: Array) -> Coverage:
        """As `banded_tile` places them. The rows of a tile of patches are not consecutive."""
        config = _WgmmaConfig.of(problem, knobs, self.target)
        if config.persistent:
            return Coverage()

        tile_m, tile_n = config.tiling.tile_m, config.tiling.tile_n
        down = math.ceil(ix.concrete(config.left.rows) / tile_m)
        across = math.ceil(ix.concrete(extent_of(problem.column)) / tile_n)
        batch, within = np.divmod(tiles, down * across)
        band, index = np.divmod(within, _BAND * across)
        column, row = np.divmod(index, np.minimum(_BAND, down - band * _BAND))

        rows = [] if config.left.patch_width else [(problem.row, band * _BAND + row, tile_m)]
        pieces = Coverage.of_pieces((problem.batch, batch, 1), *rows, (problem.column, column, tile_n))
        return replace(pieces, values=_read_beyond_group(problem))


def _read_beyond_group(problem: Gemm) -> tuple[sc.Scalar, ...]:
    """A group's last step runs on into the next group's channels. They meet zeros, but must not be NaN."""
    if not isinstance(problem.left.layout, Image) or problem.batch == 0:
        return ()
    any_group = ix.variable("any_group", extent_of(problem.batch))
    return (sc.substitute(problem.left.element, ix.bind([problem.batch], [any_group])),)


TEMPLATES = (WgmmaGemm,)
