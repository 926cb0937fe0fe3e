"""Evaluates indices and scalar expressions with NumPy, at many positions at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Atom, Index
from mlcc.ir.primitives import REFERENCES, identity_of
from mlcc.ir.types import Array, widen

Sizes = Mapping[str, int]


def concrete_shape(shape: Sequence[ix.Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple(ix.concrete(dim, sizes) for dim in shape)


def grid(variables: Sequence[Index], shape: Sequence[int]) -> dict[Index, Array]:
    """Values for the variables that broadcast against each other to cover `shape`."""
    return dict(zip(variables, np.indices(shape, np.int64, sparse=True), strict=True))


@dataclass(frozen=True)
class Evaluator:
    """Holds what expressions refer to. `buffers` are flat, and everything else broadcasts."""

    sizes: Sizes = field(default_factory=dict)
    variables: Mapping[Index, Array] = field(default_factory=dict)
    arguments: Sequence[Array] = ()
    buffers: Sequence[Array] = ()
    known: dict[sc.Scalar, Array] = field(default_factory=dict)

    def over(self, variables: Mapping[Index, Array]) -> Evaluator:
        """An evaluator in which these variables take these values."""
        unaffected = {node: value for node, value in self.known.items() if not node.depends_on(*variables)}
        return replace(self, variables={**self.variables, **variables}, known=unaffected)

    def index(self, index: Index) -> Array:
        result: Any = np.int64(0)
        for atoms, factor in ix.terms_of(index).items():
            term: Any = np.int64(factor)
            for atom in atoms:
                term = term * self._atom(atom)
            result = result + term
        return np.asarray(result)

    def holds(self, conditions: sc.Conditions) -> Array:
        result = np.asarray(True)
        for condition in conditions:
            result = result & (self.index(condition) >= 0)
        return result

    def scalar(self, node: sc.Scalar) -> Array:
        if node not in self.known:
            with np.errstate(all="ignore"):
                self.known[node] = np.asarray(self._compute(node)).astype(node.dtype.numpy, copy=False)
        return self.known[node]

    def _atom(self, atom: Atom) -> Any:
        match atom:
            case ix.Size():
                return self.sizes.get(atom.name, atom.usual)
            case ix.Binary() if ix.is_dim(atom.expression):
                return ix.concrete(atom.expression, self.sizes)
            case ix.Quotient():
                return self.index(atom.left) // np.maximum(self.index(atom.right), 1)
            case ix.Remainder():
                return self.index(atom.left) % np.maximum(self.index(atom.right), 1)
            case ix.Minimum():
                return np.minimum(self.index(atom.left), self.index(atom.right))
            case sc.Lookup():
                return wrap_and_clamp(self.scalar(atom.value), int(self.index(atom.extent)))
        return self.variables[atom.expression]

    def _compute(self, node: sc.Scalar) -> Any:
        match node:
            case sc.Literal():
                return np.asarray(node.value, node.dtype.numpy)
            case sc.Argument():
                return widen(self.arguments[node.position])
            case sc.IndexValue():
                return self.index(node.index)
            case sc.Holds():
                return self.holds(node.conditions)
            case sc.Load():
                offset, inside = np.broadcast_arrays(self.index(node.offset), self.holds(node.mask))
                if (offset[inside] < 0).any():
                    raise IndexError(f"a load from buffer {node.buffer} has a negative offset")
                values = np.zeros(offset.shape, node.dtype.numpy)
                values[inside] = self.buffers[node.buffer][offset[inside]]
                return values
            case sc.Call():
                return REFERENCES[node.name](*map(self.scalar, node.arguments))
            case sc.Reduction():
                return self._reduce(node)
        raise TypeError(node)

    def _reduce(self, node: sc.Reduction) -> Array:
        """All the terms at once, along a new first axis."""
        extents = concrete_shape(node.extents, self.sizes)
        rank = max((np.ndim(values) for values in (*self.variables.values(), *self.arguments)), default=0)
        shape = (math.prod(extents), *(1,) * rank)
        positions = (axis.reshape(shape) for axis in np.indices(extents))

        terms = self.over(dict(zip(node.variables, positions, strict=True))).scalar(node.body)
        terms = np.broadcast_to(terms, np.broadcast_shapes(terms.shape, shape))
        combine = cast(np.ufunc, REFERENCES[node.combine])
        wide = np.float64 if node.dtype.is_float else terms.dtype
        return np.asarray(combine.reduce(terms, 0, wide, initial=identity_of(node.combine, node.dtype)))


def wrap_and_clamp(indices: Array, extent: int) -> Array:
    """What `Lookup` does to an index that comes from data."""
    wide = indices.astype(np.int64)
    return np.asarray(np.clip(np.where(wide < 0, wide + extent, wide), 0, max(extent - 1, 0)))
