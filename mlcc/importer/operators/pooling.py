"""Pooling, done channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlcc.importer.lowering import Lowering, require
from mlcc.importer.operators.convolution import auto_padded, windows_of
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window


def _with_overhang(windows: Sequence[Window], x: Node, ceil_mode: int) -> tuple[Window, ...]:
    """`ceil_mode` adds a window that hangs over the end, unless it would start in the padding."""

    def extended(window: Window, extent: Dim) -> Window:
        rounded_up = replace(window, after=window.after + window.stride - 1)
        if not isinstance(extent, int):  # With no more padding than its reach, a window starts inside the input.
            return replace(window, after=ix.minimum(rounded_up.after, window.reach))
        count = ix.minimum(rounded_up.outputs(extent), ix.ceil_divide(extent + window.before, window.stride))
        covered = (count - 1) * window.stride + window.reach + 1
        return replace(window, after=ix.maximum(covered - extent - window.before, 0))

    return tuple(map(extended, windows, x.shape[2:]) if ceil_mode else windows)


def _pool(b: Lowering, combine: str, windows: Sequence[Window], x: Node) -> Node:
    """Of a channels-last tensor. Some global pools are spelled as a window far larger than the image."""

    def trimmed(window: Window, extent: Dim) -> Window:
        taps = min(window.taps, max(-(-ix.upper(extent + window.before) // window.dilation), 1))
        after = window.after - (window.taps - taps) * window.dilation
        return replace(window, taps=taps, after=after) if ix.never_negative(after) else window

    return b.add(ops.Pool(combine, tuple(map(trimmed, windows, x.shape[1:-1]))), x)


@operator("MaxPool")
def max_pool(
    b: Lowering,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> list[Node]:
    windows = _with_overhang(auto_padded(windows_of(kernel_shape, strides, dilations, pads), x, auto_pad), x, ceil_mode)
    largest = b.move_axis(_pool(b, "maximum", windows, b.move_axis(x, 1, -1)), -1, 1)
    return [largest, _positions_of(b, largest, x, windows, bool(storage_order))] if b.wants(1) else [largest]


def _positions_of(b: Lowering, largest: Node, x: Node, windows: Sequence[Window], column_major: bool) -> Node:
    """The flat position in `x` of the first element of each window that equals its maximum."""
    taps = [window.taps for window in windows]
    shape = (*largest.shape, ix.product(taps))

    def source(*index: Index) -> list[Index]:
        pairs = zip(windows, index[2:-1], ix.unflatten(index[-1], taps), strict=True)
        return [*index[:2], *(window.source(output, tap) for window, output, tap in pairs)]

    def inside(*index: Index) -> list[Index]:
        return [side for pair in zip(source(*index), x.shape, strict=True) for side in sc.in_range(*pair)]

    def candidate(value: sc.Scalar, best: sc.Scalar, place: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("equal", value, best), place, nowhere)

    nowhere = sc.index_value(x.type.elements)
    places = b.generate(
        shape,
        lambda *index: sc.where(sc.holds(inside(*index)), sc.index_value(ix.flatten(source(*index), x.shape)), nowhere),
    )
    candidates = b.map(candidate, b.view(x, shape, source, inside), b.unsqueeze(largest, [-1]), places)
    first = b.squeeze(b.reduce("minimum", candidates, [-1]), [-1])
    if not column_major:
        return first
    reversed_shape = (*x.shape[:2], *x.shape[:1:-1])
    renumbered = b.generate(x.shape, lambda *at: sc.index_value(ix.flatten((*at[:2], *at[:1:-1]), reversed_shape)))
    return b.take(b.reshape(renumbered, [x.type.elements]), first, 0)


@operator("MaxUnpool")
def max_unpool(
    b: Lowering,
    x: Node,
    positions: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    windows = zip(windows_of(kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    extents = [(extent - 1) * window.stride + window.taps - window.before - window.after for window, extent in windows]
    shape = [*x.shape[:2], *extents]
    if output_shape is not None:
        shape = b.shape(output_shape)
    updates, places = (b.reshape(operand, [x.type.elements]) for operand in (x, positions))
    return b.reshape(b.add(ops.Scatter((None,)), b.full([ix.product(shape)], 0, x.dtype), updates, places), shape)


@operator("AveragePool")
def average_pool(
    b: Lowering,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    windows = auto_padded(windows_of(kernel_shape, strides, dilations, pads), x, auto_pad)
    total = _pool(b, "add", _with_overhang(windows, x, ceil_mode), b.move_axis(x, 1, -1))

    def taps_counted(window: Window, extent: Dim, output: Index) -> Index:
        low, high = (-window.before, extent + window.after) if count_include_pad else (0, extent)
        first, last = (ix.ceil_divide(edge - window.source(output, 0), window.dilation) for edge in (low, high))
        return ix.minimum(last, window.taps) - ix.maximum(first, 0)

    def share(*index: Index) -> sc.Scalar:
        return 1 / sc.index_value(ix.product(map(taps_counted, windows, x.shape[2:], index[1:-1])), x.dtype)

    shape = (1, *total.shape[1:-1], 1)
    if isinstance(uniform := share(*ix.axes_of(shape)), sc.Literal):
        return b.move_axis(b.map(lambda value: value * uniform, total, dtype=x.dtype), -1, 1)
    return b.move_axis(b.map(lambda value, part: value * part, total, b.generate(shape, share), dtype=x.dtype), -1, 1)


def _magnitude(b: Lowering, x: Node, p: int) -> Node:
    require(p > 0, "p must be positive")
    return b.wide(lambda value: value * value if p == 2 else sc.call("power", sc.call("abs", value), p), x)


def _root(b: Lowering, x: Node, p: int, dtype: DType) -> Node:
    return b.map(lambda value: sc.call("sqrt", value) if p == 2 else sc.call("power", value, 1 / p), x, dtype=dtype)


@operator("LpPool")
def lp_pool(
    b: Lowering,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    windows = _with_overhang(auto_padded(windows_of(kernel_shape, strides, dilations, pads), x, auto_pad), x, ceil_mode)
    total = _pool(b, "add", windows, _magnitude(b, b.move_axis(x, 1, -1), p))
    return b.move_axis(_root(b, total, p, x.dtype), -1, 1)


@operator("GlobalAveragePool")
def global_average_pool(b: Lowering, x: Node) -> Node:
    return b.move_axis(b.cast(b.mean(b.move_axis(x, 1, -1), range(1, x.rank - 1)), x.dtype), -1, 1)


@operator("GlobalMaxPool")
def global_max_pool(b: Lowering, x: Node) -> Node:
    return b.move_axis(b.cast(b.reduce("maximum", b.move_axis(x, 1, -1), range(1, x.rank - 1)), x.dtype), -1, 1)


@operator("GlobalLpPool")
def global_lp_pool(b: Lowering, x: Node, *, p: int = 2) -> Node:
    total = b.reduce("add", _magnitude(b, b.move_axis(x, 1, -1), p), range(1, x.rank - 1))
    return b.move_axis(_root(b, total, p, x.dtype), -1, 1)
