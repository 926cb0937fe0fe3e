"""Fourier transforms, as products with the matrix of the transform."""

from __future__ import annotations

import math

import numpy as np

from mlcc.importer.limits import MAX_BUILT_ELEMENTS, check_size
from mlcc.importer.lowering import Lowering, require
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import DType, Node, TensorType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim, Index


def _transform(b: Lowering, x: Node, length: Dim, inverse: bool, onesided: bool) -> Node:
    """Along the second-last axis; the last holds the real part, and perhaps the imaginary one."""
    require(x.rank >= 2 and x.shape[-1] in (1, 2), "the last dimension must be 1 for real values or 2 for complex ones")
    to_real, half = inverse and onesided, length // 2 + 1
    points = ix.minimum(x.shape[-2], half if to_real else length)  # Padding with zeros would add nothing.
    results = (half if onesided and not inverse else length, 1 if to_real else 2)

    def entry(point: Index, part: Index, result: Index, result_part: Index) -> sc.Scalar:
        own, other, size = (sc.index_value(dim) for dim in (point, result, length))
        turns = sc.cast(sc.call("remainder", own * other, size), DType.FLOAT64) / sc.cast(size, DType.FLOAT64)
        quarters = sc.index_value(part - result_part, DType.FLOAT64)  # A factor of i is a quarter turn.
        value = sc.call("cos", ((turns if inverse else -turns) + quarters / 4) * math.tau)
        value = sc.where(sc.call("abs", value) < 1e-15, 0, value)
        if to_real:  # Each frequency but the first and the middle one also stands for its mirror image.
            value = sc.where(sc.holds([point - 1, length - 1 - 2 * point]), value * 2, value)
        return sc.cast(value / sc.cast(size, DType.FLOAT64) if inverse else value, x.dtype)

    depth = points * x.shape[-1]
    basis = b.reshape(b.generate((points, x.shape[-1], *results), entry, x.dtype), (depth, ix.product(results)))
    rows = b.reshape(b.slice(x, -2, 0, points), (*x.shape[:-2], depth))
    return b.reshape(b.matmul(rows, basis), (*x.shape[:-2], *results))


@operator("DFT")
def fourier_transform(
    b: Lowering,
    x: Node,
    length: Node | None = None,
    axis: Node | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    along = normalise_axis((1 if b.opset < 20 else -2) if axis is None else b.integer(axis), x.rank)
    require(along < x.rank - 1, "the last axis holds the parts of complex numbers")
    size = b.dim(length) if length else 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    require(ix.upper(size) > 0, "the length must be positive")
    return b.move_axis(_transform(b, b.move_axis(x, along, -2), size, bool(inverse), bool(onesided)), -2, along)


@operator("STFT")
def short_time_transform(
    b: Lowering, signal: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1
) -> Node:
    signal = b.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    batch, samples, parts = signal.shape
    hop, size = b.integer(step), b.dim(length) if length else window.shape[0] if window else samples
    require(hop > 0 and ix.never_negative(samples - size), "the frames do not fit the signal")
    shape = (batch, (samples - size) // hop + 1, size, parts)
    frames = b.view(signal, shape, lambda row, frame, sample, part: (row, frame * hop + sample, part))
    if window:
        frames = b.call("multiply", frames, b.along(window, 2, 4))
    return _transform(b, frames, size, inverse=False, onesided=bool(onesided))


@operator("MelWeightMatrix")
def mel_weights(
    b: Lowering, bands: Node, length: Node, rate: Node, lowest: Node, highest: Node, *, output_datatype: int = 1
) -> Node:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    count, size, dtype = b.integer(bands), b.integer(length), dtype_of(output_datatype)
    require(count > 0 and size > 0, "the number of bands and the length must be positive")
    check_size(TensorType(dtype, (size // 2 + 1, count)), MAX_BUILT_ELEMENTS)
    low, high = (math.log1p(b.array(edge).item() / 700) for edge in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False))
    corners = b.constant((size + 1) * hertz // b.integer(rate), DType.FLOAT32)

    def height(own: sc.Scalar, left: sc.Scalar, top: sc.Scalar, right: sc.Scalar) -> sc.Scalar:
        slope = sc.where(own < top, (own - left) / (top - left), (right - own) / (right - top))
        return sc.cast(sc.where(sc.call("equal", own, top), 1, sc.call("maximum", slope, 0)), dtype)

    bins = b.arange(size // 2 + 1, 0, 2, DType.FLOAT32)
    return b.map(height, bins, *(b.slice(corners, 0, start, count) for start in range(3)), dtype=dtype)
