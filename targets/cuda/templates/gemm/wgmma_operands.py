"""Which layouts wgmma can take, how their depth is cut into steps, and how the right operand is fetched."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.ir.index import Dim, Index
from mlcc.problems import Format, Gemm, Image, Strided, Weights, extent_of
from mlcc.targets.common.widths import summands
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.coordinates import fits_coordinate
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import TensorMap
from mlcc.targets.cuda.templates.base import VECTOR_BYTES
from mlcc.targets.cuda.templates.gemm.codes import STRIP
from mlcc.targets.cuda.templates.gemm.shared_weights import SharedLayout
from mlcc.targets.cuda.templates.gemm.tiled import round_weights, step_depth, vector_elements
from mlcc.targets.template import ElementPacking

PACKED_COLUMNS = 32  # Packed weights are padded to a multiple of this.
_MOST_PACKED_WIDTH = PACKED_COLUMNS // 4


def packed_width(problem: Gemm) -> int:
    """How many adjacent columns of the result a thread ends up with."""
    is_own = isinstance(problem.right.layout, Weights) and not problem.right.layout.shared
    return min(vector_elements(problem), _MOST_PACKED_WIDTH) if is_own else 2


def tap_count(problem: Gemm) -> int:
    left = problem.left.layout
    return math.prod(window.taps for window in left.windows) if isinstance(left, Image) else 1


def steps_per_tap(problem: Gemm) -> Dim:
    """A tap's channels are padded to whole steps. TMA reads zeros there, or meets zeros in the weights."""
    return ix.ceil_divide(extent_of(problem.depth) // tap_count(problem), step_depth(problem))


def step_count(problem: Gemm) -> Dim:
    return tap_count(problem) * steps_per_tap(problem)


def can_fetch(problem: Gemm) -> bool:
    """Whether TMA can fetch both operands in a layout that wgmma reads."""
    left, right = problem.left.layout, problem.right.layout
    if problem.format is Format.FLOAT32 or ix.bounds(extent_of(problem.depth))[0] < 1:
        return False
    if not all(fits_coordinate(layout.start) for layout in (left, right) if isinstance(layout, Strided)):
        return False
    if isinstance(left, Image):
        return isinstance(right, Weights) and _fits_im2col(left)
    transposable = isinstance(right, Strided) and (not right.is_transposed or problem.format.dtype.is_half)
    return isinstance(left, Strided) and not left.is_transposed and (isinstance(right, Weights) or transposable)


def is_transposed(problem: Gemm) -> bool:
    return isinstance(problem.right.layout, Strided) and problem.right.layout.is_transposed


def _fits_im2col(image: Image) -> bool:
    """The corners and the tap offsets are small signed fields, narrower in three dimensions."""
    limit = 127 if len(image.windows) <= 2 else 15
    reaches = [ix.upper(value) for window in image.windows for value in (window.before, window.after, window.reach)]
    return len(image.windows) <= 3 and max(reaches) <= limit and all(window.stride <= 8 for window in image.windows)


@dataclass(frozen=True)
class WeightPacking(ElementPacking):
    """`[batch, column, tap * channel]` to `[batch, step, column, 128 bytes]`, as `PackedWeights` reads it."""

    format: Format
    taps: int

    def __call__(self, weights: Array) -> Array:
        batches, columns, depth = weights.shape
        vector = VECTOR_BYTES // weights.itemsize
        channels = depth // self.taps
        bits = round_weights(weights, self.format).view(f"u{weights.itemsize}")

        rows = columns + -columns % PACKED_COLUMNS
        padded_channels = channels + -channels % (8 * vector)
        padded = np.zeros((batches, rows, self.taps, padded_channels), bits.dtype)
        padded[:, :columns, :, :channels] = bits.reshape(batches, columns, self.taps, channels)

        # Stored row 8j + 2q + e of a group is column width * q + 2j + e, and chunk c of row r goes to c ^ r % 8.
        chunks = padded.reshape(batches, rows, -1, 8 * vector).view("V16")
        stored = np.arange(rows)
        width = min(vector, _MOST_PACKED_WIDTH)
        within = stored % (4 * width)
        column = stored - within + within % 8 // 2 * width + within // 8 * 2 + within % 2
        swizzled = np.arange(8) ^ stored[:, None] % 8
        packed = np.ascontiguousarray(chunks.transpose(0, 2, 1, 3)[:, :, column[:, None], swizzled])
        return packed.view(weights.dtype)

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        vector = VECTOR_BYTES // self.format.dtype.bytes
        width = min(vector, _MOST_PACKED_WIDTH)
        in_eight = column // width % 4 * 2 + column % 2
        row = column // (4 * width) * (4 * width) + column % width // 2 * 8 + in_eight
        chunk = ix.total((depth // (vector * bit) + in_eight // bit) % 2 * bit for bit in (1, 2, 4))  # An exclusive or.
        line = depth // (8 * vector) * ix.round_up(shape[0], PACKED_COLUMNS) + row
        return (line * 8 + chunk) * vector + depth % vector


def matrix_map(
    layout: Strided, format: Format, shape: tuple[Dim, Dim], box: tuple[int, int]
) -> tuple[TensorMap, Index]:
    """A map of (adjacent axis, other axis, plane), and the plane of the current batch.

    Planes are as far apart as the common factor of all the batches' starts, so any strided batch has a plane.
    """
    fixed = ix.total(term for term in summands(layout.start) if ix.is_dim(term))
    if not ix.never_negative(layout.start - fixed):
        fixed = 0
    spacing = ix.common_factor(layout.start - fixed) or 16
    plane = (layout.start - fixed) // spacing

    planes = ix.span(plane)[1] + 1
    return TensorMap(layout.buffer, fixed, format, (*shape, planes), (layout.pitch, spacing), (*box, 1)), plane


def right_method(problem: Gemm, tile_n: int, taps: int) -> tuple[str, list[TensorMap]]:
    """The member of `Operands` that gives a tile's right operand, and the tensor map that it needs, if any."""
    layout = problem.right.layout
    emitter = Emitter(problem)
    maps = []
    if isinstance(layout, Weights) and (shared := SharedLayout.of(problem)):
        step, rows = shared.step_depth, STRIP * shared.steps
        strips = ix.ceil_divide(extent_of(problem.column), STRIP)
        atoms = step, STRIP, tile_n // STRIP
        maps.append(TensorMap(layout.buffer, 0, problem.format, (step, rows, strips), (step, step * rows), atoms))
        emitter.write(f"return SharedWeights<{tile_n}>{{&p.maps[1], origin.column / {STRIP}}};")
    elif isinstance(layout, Weights):
        columns = ix.round_up(extent_of(problem.column), PACKED_COLUMNS)
        kind = f"PackedWeights<{step_count(problem)}, {columns}, {tile_n}, {str(layout.batched).lower()}, {taps}>"
        if problem.is_grouped:
            emitter.write("[[maybe_unused]] const int batch = origin.batch;")
            emitter.write(f"origin.batch = {emitter.index(problem.matrix)};")
        emitter.write(f"return {kind}(p.b{layout.buffer}, origin);")
    elif isinstance(layout, Strided):
        depth, columns, step = extent_of(problem.depth), extent_of(problem.column), step_depth(problem)
        transposed = is_transposed(problem)
        shape, box = ((columns, depth), (64, step)) if transposed else ((depth, columns), (step, tile_n))
        tensor_map, plane = matrix_map(layout, problem.format, shape, box)
        maps.append(tensor_map)
        emitter.write("[[maybe_unused]] const int batch = origin.batch;")
        kind = f"MappedOperand<{tile_n}, {step}, {str(transposed).lower()}>"
        emitter.write(f"return {kind}{{&p.maps[1], origin.column, {emitter.index(plane)}}};")
    return source.method("auto right(const Parameters& p, TileOrigin origin)", emitter.lines), maps
