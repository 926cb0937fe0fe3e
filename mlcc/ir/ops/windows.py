"""Sliding-window operators. Their tensors are channels-last: `[batch, *spatial, channels]`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import Op, Tensor, common_dtype, factors, product_dtype, times
from mlcc.ir.primitives import REFERENCES, identity_of
from mlcc.ir.types import Array, DType, TensorType, widen


@dataclass(frozen=True)
class Window:
    """How a window slides along one spatial axis. Padding is never negative."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    def outputs(self, extent: Dim) -> Dim:
        return (extent + self.before + self.after - self.reach - 1) // self.stride + 1

    def source(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.before


def _output_shape(x: TensorType, windows: Sequence[Window], channels: Dim) -> ix.Shape:
    if x.rank != len(windows) + 2 or any(min(window.taps, window.stride, window.dilation) < 1 for window in windows):
        raise ShapeError(f"a window of {len(windows)} dimensions does not fit the shape {x}", found=str(list(windows)))
    spatial = [window.outputs(extent) for window, extent in zip(windows, x.shape[1:-1], strict=True)]
    if any(ix.upper(extent) < 0 for extent in spatial):
        raise ShapeError(f"the window is larger than the padded shape of {x}")
    return (x.shape[0], *spatial, channels)


def _slide(
    x: Array, windows: Sequence[Window], fill: sc.Number, sizes: Sizes
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap, the input element that it meets at every output position."""
    pads = [(ix.concrete(window.before, sizes), ix.concrete(window.after, sizes)) for window in windows]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=np.asarray(fill, x.dtype))
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        spans = (
            slice(tap * window.dilation, max(extent - window.reach + tap * window.dilation, 0), window.stride)
            for tap, window, extent in zip(taps, windows, padded.shape[1:-1], strict=True)
        )
        yield taps, padded[(slice(None), *spans)]


def read_window(
    x: Tensor, windows: Sequence[Window], pixel: Sequence[Index], taps: Sequence[Index], channel: Index, fill: sc.Number
) -> sc.Scalar:
    """The input element under `taps` for the output at `pixel` (batch, then spatial), or `fill` in the padding."""
    spatial = [window.source(output, tap) for window, output, tap in zip(windows, pixel[1:], taps, strict=True)]
    inside = [side for at, extent in zip(spatial, x.shape[1:-1], strict=True) for side in sc.in_range(at, extent)]
    return sc.guard(inside, lambda: x[(pixel[0], *spatial, channel)], sc.literal(fill, x.type.dtype))


def _sparse_product(left: Array, right: Array) -> Array:
    """`left @ right` for two stacks of matrices, without the terms in which `right` is 0."""
    is_finite = np.isfinite(left)
    product = np.where(is_finite, left, 0) @ right
    for stack, row, depth in np.argwhere(~is_finite):
        weights = right[stack, depth]
        product[stack, row, weights != 0] += left[stack, row, depth] * weights[weights != 0]
    return np.asarray(product)


@dataclass(frozen=True)
class Conv(Op):
    """Inputs: x, weights `[filters, *taps, channels / groups]`, and optionally a bias `[filters]`.

    If it is `sparse`, a weight of 0 stands for a tap that does not exist, and so ignores even a NaN or an infinity.
    Whatever fills a filter up with zeros must say so.
    """

    windows: tuple[Window, ...]
    groups: int = 1
    sparse: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        x, weights, *bias = inputs
        shape = _output_shape(x, self.windows, weights.shape[0] if weights.rank else 0)
        if (
            self.groups < 1
            or weights.shape[1:-1] != tuple(window.taps for window in self.windows)
            or weights.shape[-1] * self.groups != x.shape[-1]
            or not ix.divides(self.groups, weights.shape[0])
            or any(vector.shape != weights.shape[:1] for vector in bias)
        ):
            found = f"{list(inputs)}, channels last, in {self.groups} group(s)"
            raise ShapeError("the shapes of a convolution's input, weights and bias do not match", found=found)
        result = TensorType(product_dtype(inputs[:2]), shape)
        common_dtype([result, *bias])
        return result

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        (x, weights), bias = factors(*inputs[:2]), [*map(widen, inputs[2:])]
        filters, channels = weights.shape[0], weights.shape[-1]
        result = bias[0] if bias else np.zeros((), x.dtype)
        for taps, met in _slide(x, self.windows, 0, sizes):
            pixels = met.shape[:-1]
            left = met.reshape(int(np.prod(pixels)), self.groups, channels).swapaxes(0, 1)
            right = (
                np.moveaxis(weights, 0, -2)[taps].reshape(self.groups, filters // self.groups, channels).swapaxes(1, 2)
            )
            product = _sparse_product(left, right) if self.sparse else left @ right
            result = result + product.swapaxes(0, 1).reshape(*pixels, filters)
        return result

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        x, weights, *bias = inputs
        first_channel = index[-1] // (weights.shape[0] // self.groups) * weights.shape[-1]

        def term(inner: tuple[Index, ...]) -> sc.Scalar:
            met = read_window(x, self.windows, index[:-1], inner[:-1], first_channel + inner[-1], 0)
            weight = weights[(index[-1], *inner)]
            return times(sc.where(sc.call("equal", weight, 0), 0, met) if self.sparse else met, weight)

        total = sc.reduction("add", weights.shape[1:], term)
        return total + bias[0][index[-1:]] if bias else total


@dataclass(frozen=True)
class Pool(Op):
    """The `maximum` or the sum (`add`) of each window, without its padding."""

    combine: str
    windows: tuple[Window, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        dtype = x.dtype.arithmetic if self.combine == "add" else x.dtype
        return TensorType(dtype, _output_shape(x, self.windows, x.shape[-1] if x.rank else 0))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x = widen(inputs[0])
        nothing = identity_of(self.combine, DType.of(x.dtype))
        result = np.asarray(nothing, x.dtype)
        for _, met in _slide(x, self.windows, nothing, sizes):
            result = REFERENCES[self.combine](result, met)
        return result

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        (x,) = inputs
        nothing = identity_of(self.combine, x.type.dtype.arithmetic)
        return sc.reduction(
            self.combine,
            [window.taps for window in self.windows],
            lambda taps: read_window(x, self.windows, index[:-1], taps, index[-1], nothing),
        )
