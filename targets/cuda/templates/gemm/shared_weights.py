"""The layout of dense weights that several problems share, which the GEMV and every tiled GEMM can read.

It is `[strip][step][column][128 bytes]`, with 8 columns to a strip. So a strip lies whole, for the GEMV to stream, and
a step of it is what TMA swizzles into one atom of a tile.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Format, Gemm, Weights
from mlcc.problems.base import count_points
from mlcc.targets.cuda.templates.gemm.codes import STRIP
from mlcc.targets.cuda.templates.gemm.tiled import STEP_BYTES, round_weights
from mlcc.targets.template import ElementPacking

_SPARE_STEPS = 3  # After the last, since a GEMV copies up to four at a time.


@dataclass(frozen=True)
class SharedLayout(ElementPacking):
    format: Format
    depth: int

    @staticmethod
    def of(problem: Gemm) -> SharedLayout | None:
        is_shared = isinstance(weights := problem.right.layout, Weights) and weights.shared
        return SharedLayout(problem.format, count_points([problem.depth])) if is_shared else None

    @property
    def step_depth(self) -> int:
        return STEP_BYTES // self.format.dtype.bytes

    @property
    def steps(self) -> int:
        return -(-self.depth // self.step_depth)

    def __call__(self, weights: Array) -> Array:
        matrix = round_weights(weights.reshape(-1, self.depth), self.format)
        padded = np.pad(matrix, [(0, -len(matrix) % STRIP), (0, -self.depth % self.step_depth)])
        atoms = padded.reshape(-1, STRIP, self.steps, self.step_depth).swapaxes(1, 2)
        return np.pad(atoms.reshape(-1, STRIP * self.step_depth), [(0, _SPARE_STEPS), (0, 0)])

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        index = column // STRIP, depth // self.step_depth, column % STRIP, depth % self.step_depth
        return ix.flatten(index, (shape[0], self.steps, STRIP, self.step_depth))
