"""Winograd's F(2 x 2, 3 x 3) for strict float32, which has no tensor cores. See gemm/winograd.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.types import Array, DType
from mlcc.problems import Format, Gemm, Image, Weights, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.template import Knobs

_THREADS, _SIDE, _POINTS, _DEPTH = 256, 32, 16, 8  # As in the header.
_SHARED_BYTES = _POINTS * _SIDE * (_SIDE + 4) * 4
_REGISTERS = 168
_FILTER_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


@dataclass(frozen=True)
class _Transformed:
    def __call__(self, weights: Array) -> Array:
        filters = weights.reshape(weights.shape[1], 3, 3, -1).astype(np.float64)
        points = np.einsum("ya,fabc,xb->fyxc", _FILTER_TRANSFORM, filters, _FILTER_TRANSFORM, optimize=True)
        padded = np.pad(points, [(0, -len(points) % _SIDE), (0, 0), (0, 0), (0, -points.shape[-1] % _DEPTH)])
        tiles = padded.reshape(len(padded) // _SIDE, _SIDE, _POINTS, -1, _DEPTH)
        return np.ascontiguousarray(tiles.transpose(0, 3, 2, 4, 1), np.float32)


class _Squares:
    """The results in squares of 2 x 2."""

    def __init__(self, problem: Gemm) -> None:
        if not isinstance(image := problem.left.layout, Image):
            raise TypeError(image)
        self.problem, self.image = problem, image
        self.pixels = (
            image.shape[0],
            *(window.outputs(x) for window, x in zip(image.windows, image.shape[1:], strict=False)),
        )
        grid = self.pixels[0], *(ix.ceil_divide(extent, 2) for extent in self.pixels[1:])
        self.count, self.steps = ix.product(grid), math.ceil(ix.upper(image.shape[-1]) / _DEPTH)
        self.filter_tiles = math.ceil(ix.upper(extent_of(problem.column)) / _SIDE)
        self.blocks = ix.ceil_divide(self.count, _SIDE) * self.filter_tiles

        square = ix.variable("square", ix.round_up(self.count, _SIDE))
        self._exists = self.count - 1 - square
        self._corner = square // ix.product(grid[1:]), square // grid[2] % grid[1] * 2, square % grid[2] * 2

    def definition(self) -> str:
        (number, *corner), image = self._corner, self.image
        channel = ix.variable("channel", self.steps * _DEPTH)
        steps = zip(image.windows, corner, (ix.variable(name, 4) for name in "yx"), strict=True)
        place = number, *(window.source(start, step) for window, start, step in steps), channel
        inside = [side for pair in zip(place[1:], image.shape[1:], strict=True) for side in sc.in_range(*pair)]
        offset = image.start + ix.total(at * stride for at, stride in zip(place, image.strides, strict=True))
        reading = Emitter(self.problem)
        reading.write(f"return {reading.value(sc.load(DType.FLOAT32, image.buffer, offset, [self._exists, *inside]))};")

        pixel = [start + ix.variable(name, 2) for start, name in zip(corner, "yx", strict=True)]
        exists = self._exists, *(extent - 1 - at for at, extent in zip(pixel, self.pixels[1:], strict=True))
        placing = Emitter(self.problem)
        row = placing.index(ix.flatten((number, *pixel), self.pixels))
        placing.write(f"return {placing.conditions(exists)} ? {row} : -1;")

        parameters = "const Parameters& p, int square, int y, int x"
        methods = {f"float input({parameters}, int channel)": reading, f"int row({parameters})": placing}
        return source.struct("Image", [source.method(head, emitter.lines) for head, emitter in methods.items()])


class WinogradConvolution(CudaTemplate[Gemm]):
    """It has no knobs."""

    name = "winograd"
    solves = Gemm
    handicap = math.inf

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        image, is_dense = problem.left.layout, isinstance(problem.right.layout, Weights) and problem.batch == 0
        if problem.format is Format.FLOAT32 and is_dense and isinstance(image, Image):
            is_three_by_three = [(x.taps, x.stride, x.dilation) for x in image.windows] == [(3, 1, 1)] * 2
            is_sparse = any(isinstance(node, sc.Reduction) for node in sc.walk(*problem.expressions()))
            if is_three_by_three and not is_sparse and self.target.shared_bytes_per_block >= _SHARED_BYTES:
                yield {}

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        """By the rates of the direct template, whose inner loop it has."""
        squares, warps = _Squares(problem), _THREADS // occupancy.WARP
        reads, multiplies = _DEPTH * 4, _DEPTH * 64 * (128 // self.target.float32_lanes)
        transforming = _POINTS * (10 + 2 + 1) + 4 * 4  # A masked load, two sums and a store; and the weights' copies.
        step = costs.overlapped(warps / 4 * (multiplies + reads + transforming), warps * 2 * (reads + 3 * _POINTS))

        instructions, moved = tiled.epilogue_cost(problem)
        epilogue = 4 * _SIDE * _SIDE * max((instructions + 16) / 128, moved / costs.L2_BYTES_PER_CYCLE)
        waiting = 2 * costs.MEMORY_LATENCY_CYCLES + squares.steps * 100
        blocks = ix.concrete(squares.blocks, sizes)
        computing = costs.grid_us(self.target, blocks, 1, squares.steps * step + epilogue, waiting)
        return costs.LAUNCH_US + costs.with_memory(
            computing, _POINTS / 9 * tiled.memory_us(problem, self.target, sizes)
        )

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        squares, (weights,) = _Squares(problem), problem.weight_slots
        values = {"STEPS": squares.steps, "FILTER_TILES": squares.filter_tiles, "SHARED_BYTES": _SHARED_BYTES}
        pointer = f"static DEVICE auto weights(const Parameters& p) {{ return p.b{weights}; }}"
        definitions = [
            source.struct("Config", [*source.constants(values), pointer]),
            squares.definition(),
            tiled.epilogue_of(problem, 4).definition(),
            "using Kernel = Winograd<Config, Image, Epilogue>;",
        ]
        return CudaKernel(
            problem=problem,
            header="gemm/winograd.cuh",
            definitions=definitions,
            blocks=squares.blocks,
            threads=_THREADS,
            shared_bytes=_SHARED_BYTES,
            packing={weights: _Transformed()},
            registers=_REGISTERS,
        )


TEMPLATES = (WinogradConvolution,)
