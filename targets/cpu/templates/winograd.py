"""3x3 convolutions with fewer multiplications, and weights that are transformed when compiling. See winograd.h."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.ir.ops import Window
from mlcc.ir.ops.windows import read_window
from mlcc.ir.types import Array, DType
from mlcc.problems import Format, Gemm, Patches, Weights, extent_of
from mlcc.problems.base import count_points
from mlcc.targets.common.source import constants, struct
from mlcc.targets.cpu.codegen.emitter import Emitter, index_method, method, value_method
from mlcc.targets.cpu.codegen.epilogue import Epilogue, in_chunks
from mlcc.targets.cpu.codegen.writer import LINE_BYTES, KernelWriter
from mlcc.targets.cpu.kernel import CpuKernel
from mlcc.targets.cpu.templates import costs
from mlcc.targets.cpu.templates.base import CpuTemplate
from mlcc.targets.cpu.templates.gemm import epilogue_cycles, register_tiles
from mlcc.targets.cpu.templates.operands import as_tensor, convolved, into_panels, output_pixels
from mlcc.targets.template import Knobs

# Where the transforms of winograd.h interpolate, besides infinity.
_POINTS = {2: (0, 1, -1), 4: (0, math.sqrt(2), -math.sqrt(2), math.sqrt(0.5), -math.sqrt(0.5))}
_FEWEST_CHANNELS = 16
_TRANSFORM_CYCLES = {2: 2.0, 4: 3.0}  # For a vector at one position, on the way in or out.


@dataclass(frozen=True)
class TransformedWeights:
    """The panels of each position, and then the weights as they were, for the tiles that hold a NaN."""

    outputs: int
    width: int

    def __call__(self, weights: Array) -> Array:
        points = _POINTS[self.outputs]
        rows = [np.array([1, x, x * x]) / math.prod(x - other for other in points if other != x) for x in points]
        transform = np.array([*rows, [0, 0, 1]])

        _, filters, depth = weights.shape
        by_tap = into_panels(weights.reshape(filters, 9, depth // 9).swapaxes(0, 1), self.width)
        transformed = np.kron(transform, transform) @ by_tap.reshape(9, -1).astype(np.float64)
        return np.concatenate([transformed.astype(weights.dtype).ravel(), by_tap.swapaxes(1, 2).ravel()])


def _source_of(problem: Gemm) -> Patches | None:
    source = convolved(problem)
    if (
        not source
        or problem.format is Format.INT8
        or source.channels_first
        or problem.batch != 0
        or not isinstance(problem.right.layout, Weights)
    ):
        return None
    is_3x3 = [(window.taps, window.stride) for window in source.windows] == [(3, 1), (3, 1)]
    return source if is_3x3 and ix.concrete(source.shape[-1]) >= _FEWEST_CHANNELS else None


def _count_tiles(source: Patches, outputs: int, sizes: Sizes) -> int:
    images, *spatial = (max(ix.concrete(extent, sizes), 1) for extent in output_pixels(source))
    dilations = (window.dilation for window in source.windows)
    return images * math.prod(
        n // (outputs * d) * d + min(n % (outputs * d), d) for n, d in zip(spatial, dilations, strict=True)
    )


class WinogradTiling:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: Gemm, knobs: Knobs, lanes: int) -> None:
        source = _source_of(problem)
        assert source is not None
        self.problem, self.source, self.lanes = problem, source, lanes
        self.outputs, self.rows, self.width, self.block = (
            int(knobs[x]) for x in ("outputs", "tile_m", "tile_n", "block_m")
        )
        self.shares_blocks = knobs["blocks"] == "shared"
        self.positions, self.channels = (self.outputs + 2) ** 2, ix.concrete(source.shape[-1])
        self.chunks, self.panels = (
            math.ceil(self.channels / lanes),
            math.ceil(count_points([problem.column]) / self.width),
        )
        self.weight_elements = self.positions * self.panels * self.width * self.channels

        sums = self.panels * self.width if self.shares_blocks else self.width
        self.scratch_bytes = self.positions * (4 * self.block * (self.chunks * lanes + sums) + 2 * LINE_BYTES)

    def cycles(self, sizes: Sizes) -> tuple[float, float, int]:
        """Of arithmetic and of memory, and the items that they are divided into."""
        tiles, vectors = _count_tiles(self.source, self.outputs, sizes), self.width // self.lanes
        blocks, weight_bytes = math.ceil(tiles / self.block), self.problem.format.dtype.bytes
        tile_cycles = (
            self.channels * costs.multiply_cycles(self.rows, vectors, self.lanes, weight_bytes)
            + 20
            + self.rows * vectors
        )
        products = math.ceil(tiles / self.rows) * self.positions * self.panels * tile_cycles
        transforms = tiles * self.positions * (self.chunks + self.panels * vectors) * _TRANSFORM_CYCLES[self.outputs]
        epilogues = tiles * self.outputs**2 * self.panels * vectors * (2 + epilogue_cycles(self.problem, self.lanes))

        weights, scratch = self.weight_elements * weight_bytes, self.scratch_bytes * min(tiles / self.block, 1)
        if self.shares_blocks:  # Each step finds most of its input in another core's cache, if in any.
            readings, items, exposed = blocks, self.positions * self.panels, 1.8
        else:
            readings, items = min(blocks, costs.CORES) if weights + scratch <= costs.L2_BYTES else blocks, blocks
            exposed = 1.8 * min(max(scratch / costs.L2_BYTES - 0.5, 0), 1)
        activations = costs.traffic_cycles(4 * tiles * self.outputs**2 * (self.channels + self.panels * self.width))
        apart = (
            transforms + epilogues + activations + exposed * 2 * scratch * blocks / (4 * costs.MEMORY_BYTES_PER_CYCLE)
        )
        memory = costs.weight_cycles(weights, readings)
        return costs.overlapped(products, memory) + apart, memory / products, items


class WinogradTemplate(CpuTemplate[Gemm]):
    """Knobs: the `outputs` along each side of a tile; the `tile_m` tiles by `tile_n` filters in registers; the
    `block_m` tiles that are transformed together; and whether `blocks` are each thread's own, or shared.
    """

    name = "winograd"
    solves = Gemm

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if not (source := _source_of(problem)):
            return
        for outputs in _POINTS:
            tiles = _count_tiles(source, outputs, sizes)
            shapes = register_tiles(self.level, tiles, count_points([problem.column]))
            for (rows, vectors), (blocks, counts) in itertools.product(
                shapes, (("own", (4, 12, 24, 48)), ("shared", (64, 128, 256)))
            ):
                for block in sorted({-(-min(count, tiles) // rows) * rows for count in counts}):
                    yield {
                        "outputs": outputs,
                        "tile_m": rows,
                        "tile_n": vectors * self.lanes,
                        "block_m": block,
                        "blocks": blocks,
                    }

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        cycles, _, items = WinogradTiling(problem, knobs, self.lanes).cycles(sizes)
        return costs.time_us(cycles, items)

    def features(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> Mapping[str, float]:
        tiling = WinogradTiling(problem, knobs, self.lanes)
        _, memory_share, items = tiling.cycles(sizes)
        return {
            "outputs": tiling.outputs,
            "rows": tiling.rows,
            "vectors": tiling.width // self.lanes,
            "shares_blocks": tiling.shares_blocks,
            "scratch_bytes": tiling.scratch_bytes,
            "memory_share": memory_share,
            "items": items,
        }

    def generate(self, problem: Gemm, knobs: Knobs) -> CpuKernel:
        writer, tiling = KernelWriter(problem), WinogradTiling(problem, knobs, self.lanes)
        down, across = (window.dilation for window in tiling.source.windows)
        config = {
            "OUTPUTS": tiling.outputs,
            "ROWS": tiling.rows,
            "VECTORS": tiling.width // self.lanes,
            "BLOCK": tiling.block,
            "SHARES_BLOCKS": tiling.shares_blocks,
            "CHANNELS": tiling.channels,
            "PANELS": tiling.panels,
            "DILATION_Y": down,
            "DILATION_X": across,
            "SCRATCH_BYTES": tiling.scratch_bytes,
        }
        if tiling.shares_blocks:
            writer.scratch(DType.UINT8, tiling.scratch_bytes)

        (slot,) = problem.weight_slots
        weights = [
            method("const auto*", "transformed", [], [f"return p.b{slot};"]),
            method("const auto*", "direct", [], [f"return p.b{slot} + {tiling.weight_elements};"]),
        ]
        definitions = struct("Config", constants(config)), _input(tiling), struct("Weights", weights)
        writer.add_phase(
            "Winograd<Config, Input, Weights, Epilogue>", *definitions, Epilogue(problem, self.lanes).definition()
        )
        return writer.finish(
            "winograd.h",
            ix.ceil_divide(extent_of(problem.row), tiling.outputs**2),
            thread_bytes=0 if tiling.shares_blocks else tiling.scratch_bytes,
            packing={slot: TransformedWeights(tiling.outputs, tiling.width)},
        )


def _input(tiling: WinogradTiling) -> str:
    """Its y and x count from the start of the padding, and a last tile may hang over the end of that."""
    problem, source = tiling.problem, tiling.source
    images, *spatial = output_pixels(source)
    beyond = (
        count + (tiling.outputs + 2) * window.dilation for count, window in zip(spatial, source.windows, strict=True)
    )
    pixel = [ix.variable(name, extent) for name, extent in zip(("image", "y", "x"), (images, *beyond), strict=True)]
    channel, shifts = ix.variable("channel", tiling.channels), [Window(1, before=x.before) for x in source.windows]
    element, lane = in_chunks(read_window(as_tensor(source), shifts, pixel, (0, 0), channel, 0), channel, tiling.lanes)

    extents = zip(("images", "height", "width"), (images, *spatial), strict=True)
    members = [
        *(index_method(problem, name, ix.maximum(extent, 0)) for name, extent in extents),
        value_method(Emitter(problem, lane), "load", element, "image", "y", "x", "chunk"),
    ]
    return struct("Input", members)
