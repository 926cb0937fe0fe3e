"""Convolutions. The IR's are channels-last, so each is wrapped in views that later passes cancel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mlcc.importer.limits import MAX_EXTENT
from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.registry import operator
from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir.index import Dim
from mlcc.ir.ops import Window
from mlcc.ir.transposed import transposed_conv


def windows_of(
    taps: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> list[Window]:
    """One window for each spatial axis. Attributes that are empty take their defaults."""
    rank = len(taps)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    require(len(strides) == len(dilations) == rank and len(pads) == 2 * rank, f"the attributes are not {rank}-D")
    sizes = [fixed(size, "the size of a window") for size in taps]
    require(rank and min(*sizes, *strides, *dilations) > 0, "window sizes, strides and dilations must be positive")
    require(min(pads) >= 0, "the padding is negative")
    windows = [Window(*fields) for fields in zip(sizes, strides, dilations, pads[:rank], pads[rank:], strict=True)]
    area = math.prod(window.reach + 1 for window in windows)
    require(max(area, *strides, *pads) <= MAX_EXTENT, "the window, a stride or the padding is too large")
    return windows


def auto_padded(windows: Sequence[Window], x: Node, auto_pad: str) -> tuple[Window, ...]:
    """The windows with the padding that `auto_pad` asks for on the channels-first `x`."""
    one_of(auto_pad, "auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(len(windows) == x.rank - 2, f"a window of {len(windows)} dimensions does not fit the input")

    def padded(window: Window, extent: Dim) -> Window:
        beyond_last_start = (extent - 1) % window.stride  # SAME starts a window at every stride.
        total = 0 if auto_pad == "VALID" else ix.maximum(window.reach - beyond_last_start, 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        return replace(window, before=before, after=total - before)

    return tuple(windows if auto_pad in ("NOTSET", "") else map(padded, windows, x.shape[2:]))


def _check_weights(x: Node, weights: Node, kernel_shape: Sequence[int]) -> None:
    require(x.rank == weights.rank >= 3, "the input and the weights need the same number of dimensions, at least 3")
    require(tuple(kernel_shape) in ((), weights.shape[2:]), "kernel_shape is not the shape of the weights")


@operator("Conv")
def conv(
    b: Lowering,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    _check_weights(x, weights, kernel_shape)
    windows = auto_padded(windows_of(weights.shape[2:], strides, dilations, pads), x, auto_pad)
    operands = [b.move_axis(x, 1, -1), b.move_axis(weights, 1, -1), *([bias] if bias else [])]
    return b.move_axis(b.add(ops.Conv(windows, group), *operands), -1, 1)


@operator("ConvTranspose")
def conv_transpose(
    b: Lowering,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    _check_weights(x, weights, kernel_shape)
    one_of(auto_pad, "auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(group > 0 and weights.shape[0] == x.shape[1], "the weights do not match the input's channels")
    given = windows_of(weights.shape[2:], strides, dilations, pads)
    rank = len(given)
    targets: Sequence[int | None] = output_shape[-rank:] or [None] * rank
    per_axis = zip(given, x.shape[2:], output_padding or [0] * rank, targets, strict=True)
    crops = [_crop(*arguments, auto_pad) for arguments in per_axis]
    require(all(ix.upper(length) > 0 for _, length in crops), "the padding leaves no output")
    return b.move_axis(transposed_conv(b, b.move_axis(x, 1, -1), weights, given, crops, group, bias), -1, 1)


def _crop(window: Window, extent: Dim, extra: int, target: Dim | None, auto_pad: str) -> tuple[Dim, Dim]:
    """The start and length of the part of a full transposed convolution that is kept."""
    full = (extent - 1) * window.stride + window.reach + 1 + extra
    if target is None and auto_pad.startswith("SAME"):
        target = ix.minimum(extent * window.stride, full)
    if target is None:
        return (0, full) if auto_pad == "VALID" else (window.before, full - window.before - window.after)
    return (ix.maximum(full - target, 0) + (auto_pad != "SAME_UPPER")) // 2, target
