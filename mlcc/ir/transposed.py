"""A transposed convolution, which is also a convolution's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir.builder import Builder
from mlcc.ir.graph import Node
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window


def transposed_conv(
    b: Builder,
    x: Node,
    weights: Node,
    given: Sequence[Window],
    crops: Sequence[tuple[Dim, Dim]],
    group: int,
    bias: Node | None = None,
) -> Node:
    """One convolution of stride 1 computes every phase of the result, and a view interleaves them.

    Along an axis, uncropped position `q * stride + phase` is the sum over `t` of `x[q - t] * w[t * stride + phase]`.
    So each phase is a filter of its own, and no multiply is spent on the zeros between input elements.
    `x` and the result are channels-last, and the weights `[channels, filters, *taps]`. A crop is a start and a length.
    """
    filters = weights.shape[1]
    windows = tuple(
        _phase_window(window, extent, *crop) for window, extent, crop in zip(given, x.shape[1:-1], crops, strict=True)
    )
    steps = [window.stride for window in given]
    phases = ix.product(steps)
    operands = [x, _phase_weights(b, weights, given, windows, group)]
    if bias:
        tiled = b.broadcast(b.reshape(bias, (group, 1, filters)), (group, phases, filters))
        operands.append(b.reshape(tiled, [tiled.type.elements]))
    has_gaps = any(axis.stride > 1 and (axis.dilation > 1 or axis.taps % axis.stride != 0) for axis in given)
    stacked = b.add(ops.Conv(windows, group, sparse=has_gaps), *operands)

    def source(image: Index, *rest: Index) -> list[Index]:
        *pixel, channel = rest
        places = [position + start for position, (start, _) in zip(pixel, crops, strict=True)]
        phase = ix.flatten([place % step for place, step in zip(places, steps, strict=True)], steps)
        margins = [window.reach - window.before for window in windows]
        coarse = [place // step - margin for place, step, margin in zip(places, steps, margins, strict=True)]
        return [image, *coarse, (channel // filters * phases + phase) * filters + channel % filters]

    return b.view(stacked, (x.shape[0], *(length for _, length in crops), filters * group), source)


def _phase_window(window: Window, extent: Dim, start: Dim, length: Dim) -> Window:
    """The window of stride 1 that yields the coarse positions which the crop touches."""
    dense = Window(window.taps, 1, window.dilation) if window.stride == 1 else Window(window.reach // window.stride + 1)
    first, last = start // window.stride, (start + length - 1) // window.stride
    return replace(dense, before=ix.maximum(dense.reach - first, 0), after=ix.maximum(last + 1 - extent, 0))


def _phase_weights(b: Builder, weights: Node, given: Sequence[Window], windows: Sequence[Window], groups: int) -> Node:
    """`[channels, filters, *taps]` as `[groups * phases * filters, *flipped taps, channels / groups]`."""
    rank, channels, filters = len(given), weights.shape[0] // groups, weights.shape[1]
    taps = [window.taps for window in windows]

    def offsets(index: Sequence[Index]) -> list[tuple[Index, Window]]:
        """How far each tap is from the first of the original, dilated window."""
        phases, flipped = index[1 : rank + 1], index[rank + 2 : -1]
        return [
            ((new.reach - tap * new.dilation) * old.stride + phase, old)
            for phase, tap, old, new in zip(phases, flipped, given, windows, strict=True)
        ]

    def source(*index: Index) -> list[Index]:
        return [index[0] * channels + index[-1], index[rank + 1], *(at // old.dilation for at, old in offsets(index))]

    def inside(*index: Index) -> list[Index]:
        return [side for at, old in offsets(index) for side in (old.reach - at, -(at % old.dilation))]

    spread = b.view(weights, (groups, *(window.stride for window in given), filters, *taps, channels), source, inside)
    return b.reshape(spread, (ix.product(spread.shape[: rank + 2]), *taps, channels))
