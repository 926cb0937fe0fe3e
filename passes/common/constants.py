"""Finds structure in constant arrays. A large array that has none is turned down after a glance."""

from __future__ import annotations

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, grid
from mlcc.ir.index import Index
from mlcc.ir.replaceable import may_change
from mlcc.ir.types import Array, DType, widen


def bits(array: Array) -> Array:
    """The same memory as unsigned integers, among which NaN equals itself and 0.0 differs from -0.0."""
    return array.view(f"u{array.itemsize}")


def sample(array: Array) -> Array:
    """A few evenly spread elements, as a strided view."""
    return np.asarray(array[tuple(slice(None, None, extent // 3 + 1) for extent in array.shape)])


def same_bits(left: Array, right: Array) -> bool:
    """Whether two arrays of one shape and type are identical."""
    return all(np.array_equal(bits(part(left)), bits(part(right))) for part in (sample, np.asarray))


def without_repeats(array: Array) -> Array:
    """The array with extent 1 on each axis along which it does not change."""
    if may_change(array):
        return array
    for axis in range(array.ndim):
        if array.shape[axis] > 1:
            first = array[(*[slice(None)] * axis, slice(1))]
            if array.strides[axis] == 0 or same_bits(array, np.broadcast_to(first, array.shape)):
                array = first
    return array


def uniform_value(array: Array) -> Array | None:
    """The one value that all the elements have, if that may be relied on."""
    least = without_repeats(array)
    return least if least.size == 1 and not may_change(array) else None


def as_literal(array: Array) -> sc.Scalar:
    """The one element of an array."""
    return sc.literal(widen(array).item(), DType.of(array.dtype))


def index_formula(array: Array) -> Index | None:
    """An integer array in terms of `axes_of(shape)`, if along each axis it rises in even steps of even length."""
    if array.size == 0 or max(-int(array.min()), int(array.max())) >= 2**31:
        return None
    axes = ix.axes_of(array.shape)
    corner = int(array.flat[0])
    formula: Index = corner
    for axis, variable in enumerate(axes):
        edge = array[tuple(slice(None) if other == axis else 0 for other in range(array.ndim))]
        if (changes := np.flatnonzero(edge != corner)).size:
            run = int(changes[0])
            formula += variable // run * (int(edge[run]) - corner)
    values = Evaluator(variables=grid(axes, array.shape)).index(formula)
    return formula if (values == array).all() else None


def band_formula(array: Array) -> sc.Scalar | None:
    """A matrix that has one value on a band of diagonals and another off it, as causal and sliding masks do."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2 or array.size != array.shape[-2] * array.shape[-1]:
        return None
    matrix = array.reshape(array.shape[-2:])
    if not same_bits(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])  # From the bottom left to the top right.
    changes = np.flatnonzero(np.diff(bits(diagonals))) + 1
    if len(changes) not in (1, 2) or len(np.unique(bits(diagonals))) != 2:
        return None
    row, column = ix.axes_of(array.shape)[-2:]
    diagonal = column - row + len(matrix) - 1
    start, stop = (0, *map(int, changes))[-2:]
    inside = sc.holds([diagonal - start, stop - 1 - diagonal])
    return sc.where(inside, as_literal(diagonals[start : start + 1]), as_literal(diagonals[-1:]))
