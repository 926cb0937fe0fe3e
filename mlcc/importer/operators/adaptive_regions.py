"""RoiAlign where a box's size decides its number of samples.

No number of gathers would be enough for every box. But sampling is separable, and however many samples there are, few
lie near any one pixel. So each axis gets a dense matrix of weights, from its pixels to each box's bins.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from mlcc.importer.lowering import Lowering
from mlcc.importer.operators.activations import clamp
from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.ir.scalar import Scalar

# Samples are over half a pixel apart, so at most five lie within one pixel of a pixel, after one that is too early.
_NEARBY_SAMPLES = 6


@dataclass(frozen=True)
class _Axis:
    """The bins along one axis of the image, as `[region, bin, pixel, nearby sample]`."""

    extent: Dim
    starts: Node
    sizes: Node
    counts: Node  # Of the samples in a bin.


def pool_regions(
    b: Lowering, x: Node, regions: Node, images: Node, bins: tuple[int, int], scale: float, *, centred: bool, mode: str
) -> Node:
    """`centred` is the rule `half_pixel`."""
    rows, columns = (_axis(b, regions, 1 - axis, bins[axis], x.shape[2 + axis], scale, centred) for axis in (0, 1))
    pool = _average if mode == "avg" else _maximum
    if ix.upper(rows.extent) >= ix.upper(columns.extent):  # The axis that is pooled second is stored for every box.
        return pool(b, x, images, rows, columns)
    return b.swap_last(pool(b, b.swap_last(x), images, columns, rows))


def _axis(b: Lowering, regions: Node, side: int, bins: int, extent: Dim, scale: float, centred: bool) -> _Axis:
    def in_pixels(edge: Scalar) -> Scalar:
        return edge * scale - 0.5 if centred else edge * scale

    def bin_size(first: Scalar, last: Scalar) -> Scalar:
        return (last - first if centred else sc.call("maximum", last - first, 1)) / bins

    firsts, lasts = (b.wide(in_pixels, b.along(b.pick(regions, 1, edge), 0, 4)) for edge in (side, side + 2))
    sizes = b.map(bin_size, firsts, lasts)
    starts = b.map(lambda first, own, size: first + own * size, firsts, b.arange(bins, 1, 4, sizes.dtype), sizes)
    return _Axis(extent, starts, sizes, b.call("ceil", sizes))


def _place(sample: sc.Operand, start: Scalar, size: Scalar, count: Scalar) -> Scalar:
    return start + size * sc.call("add", sample, sc.literal(0.5, size.dtype)) / count


def _is_on_image(extent: Dim, place: Scalar) -> Scalar:
    return (place >= -1) & (place <= sc.index_value(extent, place.dtype))


def _weights(b: Lowering, axis: _Axis, unread: float) -> Node:
    """The weight with which each nearby sample reads each pixel, or `unread` if it is not one of its two."""

    def weight(start: Scalar, size: Scalar, count: Scalar, pixel: Scalar, nearby: Scalar) -> Scalar:
        too_early = sc.call("floor", (pixel - 1 - start) * count / size - 0.5)
        sample = sc.call("maximum", sc.call("minimum", too_early, count - 1), 0) + nearby
        place = _place(sample, start, size, count)
        clamped = clamp(place, 0, sc.index_value(axis.extent - 1, place.dtype))
        offset = pixel - sc.call("floor", clamped)
        is_read = (sample < count) & _is_on_image(axis.extent, place) & (offset >= 0) & (offset <= 1)
        # The limit changes no weight. It shows that they are small, unlike positions, so tensor cores may read them.
        return sc.where(is_read, sc.call("minimum", 1 - sc.call("abs", clamped - pixel), 1), unread)

    dtype = axis.sizes.dtype
    pixels, nearby = b.arange(axis.extent, 2, 4, dtype), b.arange(_NEARBY_SAMPLES, 3, 4, dtype)
    return b.map(weight, axis.starts, axis.sizes, axis.counts, pixels, nearby)


def _average(b: Lowering, x: Node, images: Node, rows: _Axis, columns: _Axis) -> Node:
    def matrix(axis: _Axis) -> Node:
        totals = b.reduce("add", _weights(b, axis, 0), [3])
        shares = b.map(lambda total, count: total / sc.call("maximum", count, 1), totals, axis.counts, dtype=x.dtype)
        return b.squeeze(shares, [3])

    batch, channels, height, width = x.shape
    count, bins = rows.starts.shape[:2]
    by_row = matrix(rows)
    if batch != 1:  # A region has no weight on the rows of other images.
        is_own = b.call("equal", b.along(images, 0, 4), b.arange(batch, 2, 4, images.dtype))
        by_row = b.map(lambda own, share: sc.where(own, share, 0), is_own, b.unsqueeze(by_row, [2]), dtype=x.dtype)

    lines = b.reshape(b.transpose(x, (0, 2, 3, 1)), (batch * height, width * channels))
    strips = b.matmul(b.reshape(by_row, (count * bins, batch * height)), lines)
    pooled = b.matmul(b.unsqueeze(matrix(columns), [1]), b.reshape(strips, (count, bins, width, channels)))
    return b.move_axis(pooled, -1, 1)


def _maximum(b: Lowering, x: Node, images: Node, rows: _Axis, columns: _Axis) -> Node:
    """The largest weighted pixel, as in onnxruntime. Weights are not negative, so this is separable too."""
    strips = _maximum_along_last(b, b.swap_last(b.take(x, images, 0)), rows)
    return b.cast(_maximum_along_last(b, b.swap_last(strips), columns), x.dtype)


def _maximum_along_last(b: Lowering, x: Node, axis: _Axis) -> Node:
    """From `[region, channel, line, pixel]` to `[region, channel, line, bin]`."""

    def spread(per_bin: Node) -> Node:
        return b.unsqueeze(b.squeeze(per_bin, [3]), [1, 2])

    def largest(value: Scalar, least: Scalar, most: Scalar, pixel: Scalar) -> Scalar:
        is_last = sc.call("equal", pixel, sc.index_value(axis.extent - 1, pixel.dtype))
        least = sc.where(is_last & sc.call("equal", most, 1), 0, least)  # There it is also its own next pixel.
        return sc.where(most >= 0, value * sc.where(value < 0, least, most), -math.inf)

    least = b.reduce("minimum", _weights(b, axis, math.inf), [3])
    most = b.reduce("maximum", _weights(b, axis, -math.inf), [3])
    terms = b.wide(largest, b.unsqueeze(x, [3]), spread(least), spread(most), b.arange(axis.extent, 4, 5))

    floors = b.map(partial(_floor_of_bin, axis.extent), axis.starts, axis.sizes, axis.counts)
    return b.squeeze(b.call("maximum", b.reduce("maximum", terms, [4]), spread(floors)), [4])


def _floor_of_bin(extent: Dim, start: Scalar, size: Scalar, count: Scalar) -> Scalar:
    """A sample off the image counts as 0, and so does a bin with none."""
    first, last = (_is_on_image(extent, _place(sample, start, size, count)) for sample in (0, count - 1))
    return sc.where(first & last & (count > 0), sc.literal(-math.inf, size.dtype), 0)
