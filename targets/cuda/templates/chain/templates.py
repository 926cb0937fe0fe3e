"""The templates that run chain/chain.cuh. `Block` describes their knobs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import Chain, Format, Gemm, LoopNest, Problem, Stencil, Weights, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.chain.block import KNOBS, Block, Unfit
from mlcc.targets.cuda.templates.chain.stencil import Staging
from mlcc.targets.cuda.templates.gemm.tiled import FEW_ROWS
from mlcc.targets.cuda.templates.nests import warp_costs
from mlcc.targets.cuda.templates.nests.warp_costs import NestRates, WarpWork
from mlcc.targets.gpus import Target
from mlcc.targets.template import CLIFF, Knobs

_FORMATS = Format.FLOAT16, Format.BFLOAT16, Format.TFLOAT32
_CHAINED_PATCHES = ((1, 1), (2, 7), (4, 4), (4, 7), (7, 7), (4, 8), (8, 8), (7, 14), (8, 16))
_DEPTHWISE_PATCHES = ((7, 7), (8, 8), (7, 14), (8, 16), (14, 14), (16, 16), (7, 28), (14, 28))
_MOST_POINTS = 320  # Of a patch that a GEMM fills.
_MOST_WEIGHTS = 1 << 20  # Of a chain that ends in a GEMM, each of whose blocks reads them all.
_FEWEST_TAPS = 10  # A loop nest holds a smaller window in registers just as well.


@lru_cache(maxsize=512)
def _block(problem: Problem, knobs: tuple[int, ...], target: Target) -> Block | None:
    stencil = problem.stencil if isinstance(problem, LoopNest) else None
    chain = problem if isinstance(problem, Chain) else Chain(problem.slots, (), problem.exact, None, stencil, None)
    try:
        block = Block(problem, chain, dict(zip(KNOBS, knobs, strict=True)), target)
    except Unfit:
        return None
    return block if block.shared_bytes <= target.shared_bytes_per_block else None


def _block_of(problem: Problem, knobs: Knobs, target: Target) -> Block:
    if block := _block(problem, tuple(int(knobs[name]) for name in KNOBS), target):
        return block
    raise ValueError(f"no block fits {knobs}")


def _fitting(problem: Problem, settings: Iterable[tuple[int, ...]], target: Target) -> Iterator[Knobs]:
    return (dict(zip(KNOBS, knobs, strict=True)) for knobs in settings if _block(problem, knobs, target))


def _patches(stencil: Stencil, wishes: Iterable[tuple[int, int]], sizes: Sizes) -> list[tuple[int, int]]:
    """Those that cover the image with little to spare. A line gets as many pixels, side by side."""
    height, width = (max(ix.concrete(extent, sizes), 1) for extent in stencil.pixels[1:])
    shapes = [(1, min(y * x, width)) if height == 1 else (min(y, height), min(x, width)) for y, x in wishes]
    covered = {
        (y, x): math.ceil(height / y) * y * math.ceil(width / x) * x for y, x in shapes if y * x > 1 or width == 1
    }
    return [shape for shape, pixels in covered.items() if pixels <= 1.2 * min(covered.values())]


def _slices(channels: int, widths: Iterable[int]) -> list[int]:
    padded = {width: math.ceil(channels / width) * width for width in widths}
    return [width for width, total in padded.items() if total <= 1.35 * min(padded.values())]


class ChainTemplate(CudaTemplate[Chain]):
    name = "chain"
    solves = Chain

    def candidates(self, problem: Chain, sizes: Sizes) -> Iterator[Knobs]:
        stencil, hidden = problem.stencil, ix.upper(extent_of(problem.links[0].column))
        gemms = [link for link in problem.links if isinstance(link, Gemm)]
        weights = sum(count_points((gemm.column, gemm.depth)) for gemm in gemms)
        if not all(map(_can_chain, gemms)) or (problem.second and weights > _MOST_WEIGHTS):
            return
        if stencil:
            shapes = _patches(stencil, _CHAINED_PATCHES, sizes)
            down, across = stencil.image.windows
            points = {
                (y, x): ((y - 1) * down.stride + down.reach + 1) * ((x - 1) * across.stride + across.reach + 1)
                for y, x in shapes
            }
            shapes = [shape for shape in shapes if points[shape] <= _MOST_POINTS]
        else:
            shapes = [(1, rows) for rows in (16, 32, 64, 128)]

        settings = itertools.product(shapes, _slices(hidden, (32, 64, 96, 128, 192)), (4, 8))
        yield from _fitting(problem, ((*shape, channels, warps) for shape, channels, warps in settings), self.target)

    def estimate(self, problem: Chain, knobs: Knobs, sizes: Sizes) -> float:
        block, rates = _block_of(problem, knobs, self.target), NestRates()
        work = WarpWork().then(_stencil_work(block), block.slices if block.second else 1)
        issuing = work.instructions * max(block.warps / occupancy.SCHEDULERS * rates.issue_cycles, rates.cycles_alone)
        windows = costs.overlapped(issuing, block.warps * work.cache_cycles * rates.line_cycles)

        busy, waiting = windows, work.round_trips * costs.MEMORY_LATENCY_CYCLES + work.stall_cycles
        for gemm_busy, gemm_waiting in block.gemm_cycles(sizes):
            busy, waiting = busy + gemm_busy, waiting + gemm_waiting
        computing = costs.grid_us(self.target, ix.concrete(block.blocks, sizes), block.resident, busy, waiting)
        return costs.LAUNCH_US + costs.with_memory(computing, problem.work(sizes).bytes / self.target.bytes_per_us)

    def generate(self, problem: Chain, knobs: Knobs) -> CudaKernel:
        return _block_of(problem, knobs, self.target).kernel()


def _can_chain(gemm: Gemm) -> bool:
    has_weights = isinstance(gemm.right.layout, Weights) and gemm.batch == gemm.matrix == 0
    has_many_rows = ix.upper(extent_of(gemm.row)) > FEW_ROWS
    return gemm.format in _FORMATS and gemm.is_plain and has_weights and has_many_rows and not gemm.moments


def _stencil_work(block: Block) -> WarpWork:
    staging = block.source.work() if isinstance(block.source, Staging) else WarpWork()
    return staging.then(block.windowing.work()) if block.windowing else staging


class DepthwiseTemplate(CudaTemplate[LoopNest]):
    name = "depthwise"
    solves = LoopNest
    handicap = CLIFF

    def candidates(self, problem: LoopNest, sizes: Sizes) -> Iterator[Knobs]:
        stencil = problem.stencil
        if stencil and math.prod(window.taps for window in stencil.image.windows) >= _FEWEST_TAPS:
            channels = _slices(ix.upper(extent_of(stencil.column)), (16, 32, 64))
            settings = itertools.product(_patches(stencil, _DEPTHWISE_PATCHES, sizes), channels, (2, 4, 8))
            yield from _fitting(problem, ((*shape, width, warps) for shape, width, warps in settings), self.target)

    def estimate(self, problem: LoopNest, knobs: Knobs, sizes: Sizes) -> float:
        block = _block_of(problem, knobs, self.target)
        blocks, footprint = ix.concrete(block.blocks, sizes), warp_costs.footprint(problem, sizes)
        by_memory = occupancy.blocks_by_shared_memory(self.target, block.shared_bytes)
        resident = min(by_memory, occupancy.blocks_by_registers(block.threads, block.registers))
        return warp_costs.time_us(
            _stencil_work(block), blocks, block.threads, footprint, self.target, resident=resident
        )

    def generate(self, problem: LoopNest, knobs: Knobs) -> CudaKernel:
        return _block_of(problem, knobs, self.target).kernel()


TEMPLATES = (ChainTemplate, DepthwiseTemplate)
