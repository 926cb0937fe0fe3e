"""Operators that read an image at places which come from data, and the one that folds columns back into an image."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from operator import add, and_, mul
from typing import NamedTuple

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.activations import clamp
from mlcc.importer.operators.adaptive_regions import pool_regions
from mlcc.importer.operators.convolution import windows_of
from mlcc.importer.operators.resize import cubic_weight
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.scalar import Scalar

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class _Tap(NamedTuple):
    """One neighbour along one axis."""

    position: Node
    weight: Node
    inside: Node


def _tap(b: Lowering, coordinate: Node, extent: Dim, offset: int, mode: str, padding: str) -> _Tap:
    """`padding` is zeros, border, or a reflection about the edge pixels' `centres` or `edges`."""
    last = sc.index_value(extent - 1, coordinate.dtype)

    def place(x: Scalar) -> Scalar:
        return sc.call("round", x) if mode == "nearest" else sc.call("floor", x) + offset

    def index(x: Scalar) -> Scalar:
        at = place(x)
        if padding in ("centres", "edges"):
            margin = 0.5 if padding == "edges" else 0
            period = sc.call("maximum", (last + 2 * margin) * 2, 1)
            turned = sc.call("remainder", sc.call("abs", at + margin), period)
            at = sc.call("minimum", turned, period - turned) - margin
        return sc.cast(clamp(at, 0, last), DType.INT32)

    def weight(x: Scalar) -> Scalar:
        distance = sc.call("abs", place(x) - x)
        return {"linear": 1 - distance, "cubic": cubic_weight(distance, -0.75)}.get(mode, sc.literal(1, x.dtype))

    inside = b.map(lambda x: (place(x) >= 0) & (place(x) <= last), coordinate)
    return _Tap(b.map(index, coordinate), b.wide(weight, coordinate), inside)


def _neighbours(
    b: Lowering, x: Node, gather: ops.Gather, leading: Sequence[Node], taps: Sequence[Sequence[_Tap]], zeros: bool
) -> list[Node]:
    """The weighted value of each neighbour. `leading` are the index tensors that come before the spatial ones."""
    dtype, rank = x.dtype.arithmetic if x.dtype.is_float else DType.FLOAT32, len(taps)

    def weighted(value: Scalar, *rest: Scalar) -> Scalar:
        product = sc.cast(value, dtype) * sc.cast(reduce(mul, rest[:rank]), dtype)
        return sc.where(reduce(and_, rest[rank:]), product, 0) if zeros else product

    terms = []
    for corner in itertools.product(*taps):
        indices, weights, insides = zip(*corner, strict=True)
        terms.append(b.wide(weighted, b.add(gather, x, *leading, *indices), *weights, *(insides if zeros else ())))
    return terms


def _total(b: Lowering, terms: Sequence[Node], dtype: DType) -> Node:
    return b.map(lambda *values: sc.cast(reduce(add, values), dtype), *terms, dtype=dtype)


@operator("GridSample")
def grid_sample(
    b: Lowering, x: Node, grid: Node, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Node:
    mode, rank = mode.removeprefix("bi"), x.rank - 2
    one_of(mode, "mode", *_OFFSETS)
    one_of(padding_mode, "padding_mode", "zeros", "border", "reflection")
    require(1 <= rank <= 3 and grid.rank == x.rank and grid.shape[-1] == rank, "the grid does not fit the input")
    padding = ("centres" if align_corners else "edges") if padding_mode == "reflection" else padding_mode

    def in_pixels(extent: Dim, place: Scalar) -> Scalar:
        size = sc.index_value(extent, place.dtype)
        return (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2

    taps = []
    for axis, extent in enumerate(x.shape[2:]):  # The grid lists the innermost axis first.
        coordinate = b.wide(partial(in_pixels, extent), b.slice(grid, -1, rank - 1 - axis, 1))
        taps.append([_tap(b, coordinate, extent, offset, mode, padding) for offset in _OFFSETS[mode]])
    gather = ops.Gather((*grid.shape[:-1], x.shape[1]), (0, *[None] * rank, rank + 1))
    terms = _neighbours(b, b.move_axis(x, 1, -1), gather, (), taps, padding == "zeros")
    return b.move_axis(_total(b, terms, x.dtype), -1, 1)


@operator("DeformConv")
def deformable_conv(
    b: Lowering,
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    """Samples every tap of every window, and then convolves those columns with a window of one."""
    windows = windows_of(weights.shape[2:], strides, dilations, pads)
    rank, batch, sizes = len(windows), x.shape[0], [window.taps for window in windows]
    outputs = [window.outputs(extent) for window, extent in zip(windows, x.shape[2:], strict=True)]
    shape = (batch, *outputs, offset_group, ix.product(sizes), 1)
    moves = b.reshape(b.move_axis(offsets, 1, -1), (*shape[:-1], rank))

    def regular(axis: int, *index: Index) -> Scalar:
        return sc.index_value(windows[axis].source(index[1 + axis], ix.unflatten(index[-2], sizes)[axis]), x.dtype)

    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        coordinate = b.call("add", b.generate(shape, partial(regular, axis)), b.slice(moves, -1, axis, 1))
        taps.append([_tap(b, coordinate, extent, offset, "linear", "zeros") for offset in _OFFSETS["linear"]])
    depth = x.shape[1] // offset_group
    image = b.reshape(b.move_axis(x, 1, -1), (batch, *x.shape[2:], offset_group, depth))
    gather = ops.Gather((*shape[:-1], depth), (0, *[None] * rank, rank + 1, rank + 3))
    columns = _total(b, _neighbours(b, image, gather, (), taps, zeros=True), x.dtype)
    if mask:
        columns = b.call("multiply", columns, b.reshape(b.move_axis(mask, 1, -1), shape))
    columns = b.reshape(b.swap_last(columns), (batch, *outputs, x.shape[1] * shape[-2]))
    flat = b.reshape(weights, (weights.shape[0], *[1] * rank, ix.product(weights.shape[1:])))
    return b.move_axis(b.add(ops.Conv((ops.Window(1),) * rank, group), columns, flat, *([bias] if bias else [])), -1, 1)


@operator("RoiAlign")
def roi_align(
    b: Lowering,
    x: Node,
    regions: Node,
    images: Node,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    """Works on `[region, row, column, sample row, sample column, channel]`."""
    rule = coordinate_transformation_mode or ("half_pixel" if b.opset >= 16 else "output_half_pixel")
    one_of(rule, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    one_of(mode, "mode", "avg", "max")
    require(x.rank == 4 and regions.shape[1:] == (4,), "the input must be 2-D images, and a region four numbers")
    bins = output_height, output_width
    require(min(bins) > 0 and images.shape == regions.shape[:1], "each region needs bins, and the number of its image")
    if sampling_ratio <= 0:
        return pool_regions(b, x, regions, images, bins, spatial_scale, centred=rule == "half_pixel", mode=mode)

    def place(count: int, start: Scalar, end: Scalar, own_bin: Scalar, sample: Scalar) -> Scalar:
        size = (end - start) * spatial_scale
        first = start * spatial_scale - (0.5 if rule == "half_pixel" else 0)
        step = (size if rule == "half_pixel" else sc.call("maximum", size, 1)) / count
        return first + own_bin * step + (sample + 0.5) * step / sampling_ratio

    def near_image(extent: Dim, at: Scalar) -> Scalar:
        return (at >= -1) & (at <= sc.index_value(extent, at.dtype))

    def onto_image(extent: Dim, at: Scalar) -> Scalar:
        return clamp(at, 0, sc.index_value(extent - 1, at.dtype))

    taps = []
    for axis, (count, extent) in enumerate(zip(bins, x.shape[2:], strict=True)):
        edges = (b.along(b.pick(regions, 1, side - axis), 0, 6) for side in (1, 3))
        steps = (
            b.arange(count, 1 + axis, 6, x.dtype.arithmetic),
            b.arange(sampling_ratio, 3 + axis, 6, x.dtype.arithmetic),
        )
        raw = b.wide(partial(place, count), *edges, *steps)
        inside, coordinate = b.map(partial(near_image, extent), raw), b.map(partial(onto_image, extent), raw)
        neighbours = [_tap(b, coordinate, extent, tap, "linear", "border") for tap in (0, 1)]
        taps.append([neighbour._replace(inside=inside) for neighbour in neighbours])
    gather = ops.Gather((regions.shape[0], *bins, sampling_ratio, sampling_ratio, x.shape[1]), (None, None, None, 5))
    terms = _neighbours(b, b.move_axis(x, 1, -1), gather, [b.along(images, 0, 6)], taps, zeros=True)
    if mode == "avg":
        pooled = b.mean(_total(b, terms, x.dtype.arithmetic), (3, 4))
    else:
        pooled = b.reduce("maximum", reduce(partial(b.call, "maximum"), terms), (3, 4))
    return b.move_axis(b.squeeze(b.cast(pooled, x.dtype), (3, 4)), -1, 1)


@operator("Col2Im")
def columns_to_image(
    b: Lowering,
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    """Each pixel sums, over the taps, the window that has that tap on it, if there is one."""
    image, sizes = b.shape(image_shape), b.ints(block_shape)
    windows = windows_of(sizes, strides, dilations, pads)
    counts = [window.outputs(extent) for window, extent in zip(windows, image, strict=True)]
    taps = ix.product(sizes)
    require(x.rank == 3 and x.shape[2] == ix.product(counts) and ix.divides(taps, x.shape[1]), "the blocks do not fit")

    def starts(index: Sequence[Index]) -> list[tuple[Index, int]]:
        pairs = zip(windows, index[2:-1], ix.unflatten(index[-1], sizes), strict=True)
        return [(pixel - window.source(0, tap), window.stride) for window, pixel, tap in pairs]

    def source(*index: Index) -> tuple[Index, ...]:
        return index[0], index[1] * taps + index[-1], ix.flatten([at // step for at, step in starts(index)], counts)

    def inside(*index: Index) -> list[Index]:
        pairs = zip(starts(index), counts, strict=True)
        return [side for (at, step), count in pairs for side in (*sc.in_range(at, count * step), -(at % step))]

    met = b.view(x, (x.shape[0], x.shape[1] // taps, *image, taps), source, inside)
    return b.squeeze(b.cast(b.reduce("add", met, [-1]), x.dtype), [-1])
