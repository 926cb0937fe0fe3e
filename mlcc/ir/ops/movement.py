"""Operators that move elements without changing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes, concrete_shape, grid
from mlcc.ir.index import Index, Shape
from mlcc.ir.ops.base import Op, Tensor, check_axis, replaced
from mlcc.ir.strided import split_into_digits
from mlcc.ir.types import Array, TensorType


@dataclass(frozen=True)
class View(Op):
    """Any index map: reshape, transpose, slice, broadcast, tile, pad, or a chain of them.

    The element at `axes_of(shape)` is the input's at `indices` where `conditions` hold, and `fill` elsewhere.
    """

    only_moves_data = True

    shape: Shape
    indices: tuple[Index, ...]
    conditions: sc.Conditions = ()
    fill: sc.Scalar | None = None

    @staticmethod
    def create(
        shape: Sequence[ix.Dim],
        indices: Iterable[Index],
        conditions: Iterable[Index] = (),
        fill: sc.Scalar | None = None,
    ) -> View:
        """The view in normal form, with no condition that always holds."""
        remaining = sc.open_conditions(conditions)
        remaining = (-1,) if remaining is None else remaining
        return View(tuple(shape), tuple(indices), remaining, fill if remaining else None)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if len(self.indices) != x.rank or any(ix.upper(dim) < 0 for dim in self.shape):
            raise ShapeError(f"{x} cannot be viewed with shape {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        (x,) = inputs
        shape = concrete_shape(self.shape, sizes)
        if (strided := self._as_strided(x, shape)) is not None:
            return strided
        evaluator = Evaluator(sizes, grid(ix.axes_of(self.shape), shape))
        fill = np.zeros((), x.dtype) if self.fill is None else evaluator.scalar(self.fill).astype(x.dtype)
        if x.size == 0 or 0 in shape:
            return np.broadcast_to(fill, shape)
        indices = [evaluator.index(index) for index in self.indices]
        if not self.conditions:
            return np.broadcast_to(x[tuple(indices)], shape)
        clipped = tuple(np.clip(index, 0, extent - 1) for index, extent in zip(indices, x.shape, strict=True))
        return np.broadcast_to(np.where(evaluator.holds(self.conditions), x[clipped], fill), shape)

    def _as_strided(self, x: Array, shape: tuple[int, ...]) -> Array | None:
        """Most views of weights are a change of strides, which needs no index arrays and often no copy."""
        if self.conditions or shape != self.shape or x.size == 0 or 0 in shape:
            return None
        address = ix.total(index * stride for index, stride in zip(self.indices, x.strides, strict=True))
        if (split := split_into_digits(address, self.shape)) is None or not ix.is_dim(split.offset):
            return None
        zeros = ix.bind(ix.axes_of(shape), [0] * len(shape))
        corner = [ix.substitute(index, zeros) for index in self.indices]
        if any(ix.leaves(index) for index in (*corner, *(digit.stride for digit in split.digits))):
            return None
        first = np.asarray(x[tuple(slice(ix.concrete(start), None) for start in corner)])
        extents = [ix.concrete(digit.extent) for digit in split.digits]
        strides = [ix.concrete(digit.stride) for digit in split.digits]
        raw = np.lib.stride_tricks.as_strided(first.view(f"u{x.itemsize}"), extents, strides, writeable=False)
        return raw.reshape(shape).view(x.dtype)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        (x,) = inputs
        source, conditions = self.locate(index)
        return sc.guard(conditions, lambda: x[source], self.fill or sc.literal(0, x.type.dtype))

    def locate(self, index: Sequence[Index]) -> tuple[tuple[Index, ...], sc.Conditions]:
        """Where the element at `index` comes from, and on what conditions."""
        place = partial(ix.substitute, bindings=ix.bind(ix.axes_of(self.shape), index))
        return tuple(map(place, self.indices)), tuple(map(place, self.conditions))

    def after(self, earlier: View) -> View | None:
        """This view of `earlier`'s result as one view, unless both pad, with different values."""
        if self.conditions and earlier.conditions and self.fill is not earlier.fill:
            return None
        indices, conditions = earlier.locate(self.indices)
        fill = self.fill if self.conditions else earlier.fill
        return View.create(self.shape, indices, self.conditions + conditions, fill)

    def is_reshape_of(self, source: Shape) -> bool:
        """Whether every element keeps its row-major position."""
        return (
            not self.conditions
            and ix.product(source) == ix.product(self.shape)
            and ix.flatten(self.indices, source) == ix.flatten(ix.axes_of(self.shape), self.shape)
        )

    def inverse(self, source: Shape) -> View | None:
        """The view that undoes this one, if this one only reorders the elements of a tensor of shape `source`."""
        if self.conditions or ix.product(source) != ix.product(self.shape) or 0 in source:
            return None
        split = split_into_digits(ix.flatten(self.indices, source), self.shape)
        if split is None or split.offset != 0:
            return None
        position = ix.flatten(ix.axes_of(source), source)
        indices: list[Index] = [0] * len(self.shape)
        digits, covered = list(split.digits), ix.product(())
        while digits:  # Each digit's stride must be the number of elements that the finer ones cover.
            if (digit := next((other for other in digits if other.stride == covered), None)) is None:
                return None
            digits.remove(digit)
            indices[digit.axis] += position // covered % digit.extent * digit.weight
            covered *= digit.extent
        return View(source, tuple(indices))


@dataclass(frozen=True)
class Concat(Op):
    only_moves_data = True

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        first = inputs[0]
        check_axis(self.axis, first)
        if len({(part.dtype, part.rank, replaced(part.shape, self.axis, 0)) for part in inputs}) > 1:
            raise ShapeError(f"shapes and types must match except on axis {self.axis}", found=str(list(inputs)))
        length = ix.total(part.shape[self.axis] for part in inputs)
        return TensorType(first.dtype, replaced(first.shape, self.axis, length))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.concatenate(inputs, self.axis)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        result = sc.literal(0, inputs[0].type.dtype)
        position = index[self.axis]
        for part in inputs:
            extent = part.shape[self.axis]
            if extent != 0:
                read: Callable[[], sc.Scalar] = partial(part.__getitem__, replaced(index, self.axis, position))
                result = sc.guard(sc.in_range(position, extent), read, result)
            position -= extent
        return result
