"""Operators whose addresses come from data.

Both describe one element of `data` for each position of a `shape`. For each axis of `data`, `axes` names the axis
of `shape` that it follows, or is None to take the next index tensor. Index tensors broadcast to `shape`. A negative
index counts from the end, and one that is out of range is clamped, so that memory outside `data` is never touched.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes, concrete_shape, wrap_and_clamp
from mlcc.ir.index import Index, Shape
from mlcc.ir.ops.base import Op, Tensor, broadcast_shapes
from mlcc.ir.primitives import REFERENCES, identity_of
from mlcc.ir.types import Array, TensorType, widen

Axes = tuple[int | None, ...]


def _check(axes: Axes, shape: Shape, data: TensorType, indices: Sequence[TensorType]) -> None:
    if (
        len(axes) != data.rank
        or axes.count(None) != len(indices)
        or not all(index.dtype.is_integer for index in indices)
    ):
        raise ShapeError(f"{data} cannot be indexed by {list(indices)}")
    too_long = any(
        ix.upper(extent - shape[axis]) < 0 for axis, extent in zip(axes, data.shape, strict=True) if axis is not None
    )
    if too_long or broadcast_shapes(shape, *(index.shape for index in indices)) != shape:
        raise ShapeError(f"the shape of the indices {list(indices)} does not fit {data}")


def _positions(axes: Axes, shape: tuple[int, ...], data: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
    given, ranges = iter(indices), np.indices(shape, sparse=True)
    return tuple(
        np.broadcast_to(wrap_and_clamp(next(given), extent) if axis is None else ranges[axis], shape)
        for axis, extent in zip(axes, data.shape, strict=True)
    )


def addressed(axes: Axes, data: Shape, indices: Sequence[Tensor], position: Sequence[Index]) -> tuple[Index, ...]:
    """The index into `data` that belongs to `position`."""
    given = iter(indices)
    return tuple(
        sc.lookup(next(given)[position], extent) if axis is None else position[axis]
        for axis, extent in zip(axes, data, strict=True)
    )


@dataclass(frozen=True)
class Gather(Op):
    """Inputs: data, then the index tensors."""

    only_moves_data = True

    shape: Shape
    axes: Axes

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        _check(self.axes, self.shape, inputs[0], inputs[1:])
        return TensorType(inputs[0].dtype, self.shape)

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        data, shape = inputs[0], concrete_shape(self.shape, sizes)
        if data.size == 0:
            return np.zeros(shape, data.dtype)
        return np.broadcast_to(data[_positions(self.axes, shape, data, inputs[1:])], shape)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        data = inputs[0]
        exists = [extent - 1 for axis, extent in zip(self.axes, data.shape, strict=True) if axis is None]
        source = addressed(self.axes, data.shape, inputs[1:], index)
        return sc.guard(exists, lambda: data[source], sc.literal(0, data.type.dtype))


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of data with updates combined into it. Inputs: data, updates (whose shape is `shape`), the indices.

    With no `combine` an update replaces the element, and the last of several wins.
    """

    axes: Axes
    combine: str | None = None

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        data, updates, *indices = inputs
        _check(self.axes, updates.shape, data, indices)
        if data.dtype.arithmetic is not updates.dtype.arithmetic:
            raise ShapeError(f"{data} cannot be updated with {updates}")
        return data

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        result, updates = widen(inputs[0]).copy(), widen(inputs[1])
        if result.size and updates.size:
            positions = _positions(self.axes, updates.shape, result, inputs[2:])
            if self.combine is None:
                result[positions] = updates
            else:
                REFERENCES[self.combine].at(result, positions, updates)  # type: ignore[attr-defined]
        return result

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        """Searches the updates that could land here, which is cheap when they are few."""
        data, updates, *indices = inputs
        followed = {axis: at for axis, at in zip(self.axes, index, strict=True) if axis is not None}
        searched = [1 if axis in followed else extent for axis, extent in enumerate(updates.shape)]
        covered = [updates.shape[axis] - 1 - at for axis, at in followed.items()]

        def position(candidate: Sequence[Index]) -> list[Index]:
            return [followed.get(axis, at) for axis, at in enumerate(candidate)]

        def lands_here(candidate: Sequence[Index]) -> sc.Scalar:
            target = addressed(self.axes, data.shape, indices, position(candidate))
            return sc.holds(side for to, here in zip(target, index, strict=True) for side in (to - here, here - to))

        def combined(combine: str) -> sc.Scalar:
            nothing = identity_of(combine, data.type.dtype)
            found = sc.reduction(combine, searched, lambda at: sc.where(lands_here(at), updates[position(at)], nothing))
            return sc.call(combine, data[index], found)

        def last_update() -> sc.Scalar:
            last = sc.reduction(
                "maximum", searched, lambda at: sc.where(lands_here(at), sc.index_value(ix.flatten(at, searched)), -1)
            )
            chosen = ix.unflatten(sc.lookup(last, ix.product(searched)), searched)
            return sc.where(last < 0, data[index], updates[position(chosen)])

        exists = [*covered, ix.product(searched) - 1]
        return sc.guard(exists, lambda: combined(self.combine) if self.combine else last_update(), data[index])
