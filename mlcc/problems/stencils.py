"""Depthwise convolution and pooling, for kernels that keep a patch of their input on chip."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Tensor
from mlcc.ir.ops.windows import read_window
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import Array, DType, TensorType
from mlcc.problems.base import Problem, count_points
from mlcc.problems.keys import Part
from mlcc.problems.operands import Patches


@dataclass(frozen=True)
class Stencil(Problem):
    """The accumulator combines what lies under a window, in one channel. Rows are output pixels, and columns channels.

    The image has two spatial axes. The stores are in terms of batch, row, column and the accumulator, as a GEMM's are.
    """

    batch: Index
    row: Index
    column: Index
    image: Patches
    combine: str
    weight: sc.Scalar | None  # In terms of `taps` and the column.

    title = tag = "Stencil"

    @property
    def taps(self) -> tuple[Index, ...]:
        return ix.axes_of([window.taps for window in self.image.windows], "tap")

    @property
    def pixels(self) -> ix.Shape:
        images, *spatial, _ = self.image.shape
        return images, *(window.outputs(extent) for window, extent in zip(self.image.windows, spatial, strict=True))

    @property
    def padding(self) -> sc.Number:
        return identity_of(self.combine, DType.FLOAT32)

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.batch,), (self.row,), (self.column,)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.image.element, *filter(None, [self.weight]), *super().expressions())

    def layout_dims(self) -> Sequence[Dim]:
        return self.image.shape

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        axes, pixel = ix.axes_of(self.image.shape), ix.unflatten(self.row, self.pixels)
        tensor_type = TensorType(DType.FLOAT32, self.image.shape)
        x = Tensor(tensor_type, lambda at: sc.substitute(self.image.element, ix.bind(axes, at)))

        def term(taps: tuple[Index, ...]) -> sc.Scalar:
            met = read_window(x, self.image.windows, pixel, taps, self.column, self.padding)
            return met * sc.substitute(self.weight, ix.bind(self.taps, taps)) if self.weight else met

        return [evaluator.scalar(sc.reduction(self.combine, [window.taps for window in self.image.windows], term))]

    def points_under(self, rows: Array, sizes: Sizes) -> Array:
        """The input's pixels that these rows read."""
        shape, (down, across) = [ix.concrete(dim, sizes) for dim in self.image.shape[:-1]], self.image.windows
        image, *pixel = np.unravel_index(rows.reshape(-1, 1, 1), [ix.concrete(dim, sizes) for dim in self.pixels])
        met = (
            at * window.stride + tap * window.dilation - ix.concrete(window.before, sizes)
            for window, at, tap in zip((down, across), pixel, np.ogrid[: down.taps, : across.taps], strict=True)
        )
        return np.unique(np.ravel_multi_index(np.broadcast_arrays(image, *met), shape, mode="clip"))

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        return count_points((*self.variables(), *self.taps), sizes) if self.weight else 0

    def outline(self, sizes: Sizes) -> str:
        return "x".join(f"{window.taps}/{window.stride}" for window in self.image.windows)

    def _key_parts(self) -> Sequence[Part]:
        return self.row, self.column, self.image, self.combine, self.weight
