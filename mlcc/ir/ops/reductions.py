"""Operators that combine or order elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.base import Op, Tensor, check_axis, common_dtype, replaced
from mlcc.ir.primitives import identity_of
from mlcc.ir.types import Array, DType, TensorType, widen

UFUNCS: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


@dataclass(frozen=True)
class Reduce(Op):
    """Combines over `axes` (ascending), which stay with size 1. `combine` is add, multiply, maximum or minimum.

    One that is `in_line` is so short that its readers evaluate it, and it gets no kernel.
    """

    combine: str
    axes: tuple[int, ...]
    in_line: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        for axis in self.axes:
            check_axis(axis, x)
        shape = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape))
        return TensorType(x.dtype.arithmetic, shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x = widen(inputs[0])
        initial = identity_of(self.combine, DType.of(x.dtype))
        return np.asarray(UFUNCS[self.combine].reduce(x, self.axes, x.dtype, keepdims=True, initial=initial))

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        (x,) = inputs

        def term(inner: tuple[Index, ...]) -> sc.Scalar:
            reduced = dict(zip(self.axes, inner, strict=True))
            return x[[reduced.get(axis, position) for axis, position in enumerate(index)]]

        return sc.reduction(self.combine, [x.shape[axis] for axis in self.axes], term)


@dataclass(frozen=True)
class Moments(Op):
    """Of each strip of a matrix's rows, the mean and the sum of squared distances from it, as `[2, strip, row]`."""

    STRIP: ClassVar[int] = 32  # Columns.

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if x.rank != 2 or not ix.divides(self.STRIP, x.shape[1]):
            raise ShapeError(f"{x} has no rows of whole strips")
        return TensorType(x.dtype.arithmetic, (2, x.shape[1] // self.STRIP, x.shape[0]))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        rows, columns = inputs[0].shape
        strips = widen(inputs[0]).reshape(rows, columns // self.STRIP, self.STRIP)
        return np.stack([strips.mean(-1).T, strips.var(-1).T * self.STRIP])

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        (x,), (which, strip, row) = inputs, index

        def total(term: Callable[[sc.Scalar], sc.Scalar]) -> sc.Scalar:
            return sc.reduction("add", [self.STRIP], lambda at: term(x[row, strip * self.STRIP + at[0]]))

        mean = total(lambda value: value) * (1 / self.STRIP)
        return sc.where(sc.holds([-which]), mean, total(lambda value: (value - mean) * (value - mean)))


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all those before it along `axis`."""

    combine: str
    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        check_axis(self.axis, inputs[0])
        return inputs[0]

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x = widen(inputs[0])
        return np.asarray(UFUNCS[self.combine].accumulate(x, self.axis, x.dtype))

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        (x,) = inputs

        def term(inner: tuple[Index, ...]) -> sc.Scalar:
            earlier = sc.holds([index[self.axis] - inner[0]])
            return sc.where(earlier, x[replaced(index, self.axis, inner[0])], identity_of(self.combine, x.type.dtype))

        return sc.reduction(self.combine, [x.shape[self.axis]], term)


@dataclass(frozen=True)
class Sort(Op):
    """The positions along `axis` of the first `count` elements in order. Ties keep their order; NaN is largest."""

    axis: int
    count: ix.Dim
    descending: bool

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        check_axis(self.axis, inputs[0])
        return TensorType(DType.INT64, replaced(inputs[0].shape, self.axis, self.count))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x = widen(inputs[0])
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        return np.take(order, np.arange(ix.concrete(self.count, sizes)), self.axis)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        """The position of the element that has exactly `index[axis]` others ahead of it."""
        (x,) = inputs
        extent = x.shape[self.axis]

        def is_ahead(other: Index, own: Index) -> sc.Scalar:
            first, second = (x[replaced(index, self.axis, position)] for position in (other, own))
            if self.descending:
                first, second = second, first
            ahead = sc.where(sc.holds([own - 1 - other]), ~precedes(second, first), precedes(first, second))
            return sc.cast(ahead, DType.INT64)

        def candidate(own: tuple[Index, ...]) -> sc.Scalar:
            rank = sc.reduction("add", [extent], lambda other: is_ahead(other[0], own[0]))
            return sc.where(sc.call("equal", rank, sc.index_value(index[self.axis])), sc.index_value(own[0]), 0)

        return sc.reduction("add", [extent], candidate)


@dataclass(frozen=True)
class Merge(Sort):
    """One step of a merge sort: the rows consist of sorted runs, and each pair of those becomes one.

    Positions are along the whole row.
    """

    run: int

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        (x,), pair = inputs, 2 * self.run
        parts = np.split(x, range(pair, x.shape[self.axis], pair), self.axis)
        orders = (Sort(self.axis, part.shape[self.axis], self.descending).reference([part], sizes) for part in parts)
        merged = np.concatenate([order + number * pair for number, order in enumerate(orders)], self.axis)
        return np.take(merged, np.arange(ix.concrete(self.count, sizes)), self.axis)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        """Searches the merge path for how many of the earlier results come from the first run, a bit at a time."""
        (x,) = inputs
        extent, place = x.shape[self.axis], index[self.axis]
        first = place - place % (2 * self.run)
        ends = first, ix.minimum(first + self.run, extent), ix.minimum(first + 2 * self.run, extent)
        start, middle, end, here = (sc.index_value(at, DType.INT32) for at in (*ends, place))

        def is_ahead(one: sc.Scalar, other: sc.Scalar) -> sc.Scalar:
            values = [x[replaced(index, self.axis, sc.lookup(at, extent))] for at in (one, other)]
            return precedes(*reversed(values)) if self.descending else precedes(*values)

        diagonal = here + middle  # The next positions in the two runs add up to this.
        left, last = sc.call("maximum", start, diagonal - end), sc.call("minimum", here, middle)
        for bit in reversed(range(min(self.run, ix.upper(self.count)).bit_length())):
            trial = left + (1 << bit)
            left = sc.where((trial <= last) & ~is_ahead(diagonal - trial, trial - 1), trial, left)

        right = diagonal - left
        takes_right = (left >= middle) | ((right < end) & is_ahead(right, left))
        return sc.cast(sc.where(takes_right, right, left), DType.INT64)


@dataclass(frozen=True)
class Search(Op):
    """How many elements of a row come before each query. Inputs: rows in `Sort`'s ascending order, and their queries.

    Both lie along the last axis, and the other axes match. Each step of the search settles one bit of the count, which
    also defines it for the unsorted rows that the tuner tests kernels with.
    """

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        rows, queries = inputs
        common_dtype(inputs)
        if not rows.rank == queries.rank > 0 or rows.shape[:-1] != queries.shape[:-1]:
            raise ShapeError(f"{rows} cannot be searched for {queries}")
        return TensorType(DType.INT32, queries.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        rows, queries = map(widen, inputs)
        extent, dtype = rows.shape[-1], DType.of(rows.dtype)
        is_ahead = precedes(sc.argument(0, dtype), sc.argument(1, dtype))

        counts = np.zeros(queries.shape, np.int64)
        for bit in reversed(range(extent.bit_length())):
            trial = counts + (1 << bit)
            last = np.take_along_axis(rows, np.minimum(trial, extent) - 1, -1)
            counts = np.where((trial <= extent) & Evaluator(arguments=(last, queries)).scalar(is_ahead), trial, counts)
        return counts

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        rows, queries = inputs
        extent = rows.shape[-1]
        none = sc.literal(0, DType.INT32)

        def search() -> sc.Scalar:
            count = none
            for bit in reversed(range(ix.upper(extent).bit_length())):
                trial = count + (1 << bit)
                last = rows[*index[:-1], sc.lookup(trial - 1, extent)]
                exists = trial <= sc.index_value(extent, DType.INT32)
                count = sc.where(exists & precedes(last, queries[index]), trial, count)
            return count

        return sc.guard([extent - 1], search, none)


def precedes(left: sc.Scalar, right: sc.Scalar) -> sc.Scalar:
    """Whether `left` is strictly ahead in `Sort`'s ascending order."""
    if not left.dtype.is_float:
        return left < right
    return (left < right) | (sc.call("is_nan", right) & ~sc.call("is_nan", left))
