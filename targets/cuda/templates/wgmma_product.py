"""The knobs of wgmma_product.cuh: matrix products and convolutions through TMA and wgmma."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.plan.problems import Product, Weights, extent_of
from mlcc.plan.work import work_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.template import KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import wgmma_operands as operands
from mlcc.targets.cuda.templates.wgmma_costs import Load, estimate_us
from mlcc.targets.cuda.templates.wgmma_operands import STEP_BYTES
from mlcc.targets.cuda.templates.wgmma_tiles import Tiling
from mlcc.targets.gpus import Target

_MOST_STAGES = 16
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
    persistent: bool
    stages: int
    target: Target

    @staticmethod
    def of(problem: Product, knobs: Knobs, target: Target) -> _Block:
        tile_m, tile_n, consumers, depth_groups, split_k, stages = (
            int(knobs[name]) for name in ("tile_m", "tile_n", "consumers", "depth_groups", "split_k", "stages")
        )
        turns = 2 if knobs["order"] == "ping_pong" else 1
        tiling = Tiling(problem, tile_m, tile_n, consumers, turns, depth_groups, split_k)
        return _Block(tiling, knobs["order"] != "one_tile", stages, target)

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
        }

    @property
    def shared_bytes(self) -> int:
        return self.stages * _stage_bytes(self.tiling) + self.tiling.store_bytes + 16

    @cached_property
    def resident(self) -> int:
        fitting = self.target.shared_bytes_per_multiprocessor // (self.shared_bytes + 1024)
        roomy = [count for count in (2, 3) if self.tiling.least_registers + 16 <= self.tiling.register_limit(count)]
        return 1 if self.persistent else min(fitting, max(roomy, default=1))


def _stage_bytes(tiling: Tiling) -> int:
    return (tiling.tile_m + tiling.tile_n) * STEP_BYTES + 16


def _tile_count(tiling: Tiling) -> ix.Dim:
    batches, rows, columns = map(extent_of, tiling.problem.variables())
    return batches * ix.ceil_divide(rows, tiling.tile_m) * ix.ceil_divide(columns, tiling.tile_n)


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
        rows, columns = (ix.concrete(extent_of(one), sizes) for one in (problem.row, problem.column))
        least_n = 64 if operands.is_transposed(problem) else 32
        for tiling, persistent in self._tilings(problem, target, sizes):
            fits = wastes_little(rows, tiling.tile_m, 64) and wastes_little(columns, tiling.tile_n, least_n)
            if fits and tiling.tile_n % least_n == 0 and tiling.is_legal:
                for stages in self._stage_counts(tiling, persistent, target):
                    yield _Block(tiling, persistent, stages, target).knobs

    def _tilings(self, problem: Product, target: Target, sizes: Sizes) -> Iterator[tuple[Tiling, bool]]:
        fewest_steps = ix.bounds(operands.step_count(problem))[0]
        for tile_m, tile_n, consumers in _ONE_TILE:
            whole = Tiling(problem, tile_m, tile_n, consumers)
            yield whole, False
            tiles = ix.concrete(_tile_count(whole), sizes)
            for depth_groups in (1, 2) if consumers == 1 and tile_n <= 96 else (1,):
                for cluster in (1, 2, 3, 4, 6, 8):
                    parts = cluster * depth_groups
                    if parts > 1 and 2 * parts <= fewest_steps and tiles * cluster <= 1.25 * target.multiprocessors:
                        yield Tiling(problem, tile_m, tile_n, consumers * depth_groups, 1, depth_groups, cluster), False
        for tiling in (
            *(Tiling(problem, *one) for one in _PERSISTENT),
            *(Tiling(problem, *one, 2, 2) for one in _PING_PONG),
        ):
            if ix.concrete(_tile_count(tiling), sizes) > target.multiprocessors // (1 if tiling.turns > 1 else 2):
                yield tiling, True

    def _stage_counts(self, tiling: Tiling, persistent: bool, target: Target) -> list[int]:
        """As many as fit in all of the shared memory, or in the half that leaves room for another block."""
        needed = ix.upper(ix.ceil_divide(operands.step_count(tiling.problem), tiling.cluster))
        counts = []
        for budget in (target.shared_bytes_per_block, target.shared_bytes_per_multiprocessor // 2 - 1024):
            fitting = min((budget - tiling.store_bytes - 16) // _stage_bytes(tiling), _MOST_STAGES)
            if persistent:
                return [fitting] if fitting >= 3 else []
            # In a ring that wraps, each depth group must keep to stages of its own.
            count = needed if needed <= fitting else fitting - fitting % tiling.depth_groups
            if count >= min(needed, 3 * tiling.depth_groups):
                counts.append(count)
        return list(dict.fromkeys(counts))

    def load(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> Load:
        block = _Block.of(problem, knobs, target)
        tiling = block.tiling
        weight_bytes, activation_bytes = traffic(problem, tuple(sizes.items()))
        return Load(
            tiles=ix.concrete(_tile_count(tiling), sizes),
            steps=ix.concrete(ix.ceil_divide(operands.step_count(problem), tiling.cluster), sizes),
            tile_m=tiling.tile_m,
            tile_n=tiling.tile_n,
            consumers=tiling.consumers,
            turns=tiling.turns,
            depth_groups=tiling.depth_groups,
            cluster=tiling.cluster,
            stages=block.stages,
            persistent=block.persistent,
            resident=block.resident,
            left_bytes=min(tiling.tile_m, ix.concrete(extent_of(problem.row), sizes)) * STEP_BYTES,
            right_bytes=tiling.tile_n * STEP_BYTES,
            epilogue_instructions=tiling.needs.instructions,
            epilogue_bytes=tiling.needs.bytes,
            weight_bytes=weight_bytes,
            activation_bytes=activation_bytes,
        )

    def estimate(self, problem: Product, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        return estimate_us(self.load(problem, knobs, target, sizes), target)

    def generate(self, problem: Product, knobs: Knobs, target: Target) -> KernelCode:
        block = _Block.of(problem, knobs, target)
        tiling, right = block.tiling, problem.right.layout
        loads = operands.Operands(problem, tiling.tile_m, tiling.tile_n)
        most_steps = ix.upper(ix.ceil_divide(operands.step_count(problem), tiling.cluster))
        tap_bytes = ix.upper(extent_of(problem.depth)) // operands.tap_count(problem) * problem.format.dtype.bytes
        configuration = source.constants(
            {
                "STAGES": block.stages,
                "BLOCKS": target.multiprocessors if block.persistent else 0,
                "REUSES_STAGES": block.persistent or most_steps > block.stages,
                "INSTRUCTIONS": min(4, -(-tap_bytes // 32)),
                "HAS_WEIGHTS": isinstance(right, Weights),
                "TRANSPOSED_RIGHT": operands.is_transposed(problem),
                "RAGGED_ROWS": not ix.divides(tiling.tile_m, extent_of(problem.row)),
                "SHARED_BYTES": block.shared_bytes,
            }
        )
        definitions = [
            source.struct("Configuration", [*tiling.members(block.resident), *configuration]),
            loads.definition,
            tiling.needs.epilogue.definition(),
            f"using Kernel = WgmmaProduct<Configuration, Parameters, Operands, Epilogue, {tiling.store_kind}>;",
        ]
        text = source.kernel_source(
            problem, "wgmma_product.cuh", definitions, tiling.threads, resident=block.resident, maps=len(loads.maps)
        )
        tiles = _tile_count(tiling)
        blocks = ix.minimum(tiles, target.multiprocessors) if block.persistent else tiles * tiling.cluster
        packing = operands.WeightPacking(problem.format, operands.tap_count(problem))
        packed = {right.buffer: packing} if isinstance(right, Weights) else {}
        return KernelCode(
            text, blocks, tiling.threads, problem.sizes, block.shared_bytes, tiling.cluster, tuple(loads.maps), packed
        )


TEMPLATES = (WgmmaProduct(),)
