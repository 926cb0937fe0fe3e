"""Evaluates formulas of sizes at every value of those sizes. It settles what the algebra cannot prove."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mlcc.ir import Array
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import sizes_in
from mlcc.ir.evaluate import Evaluator

_MOST_POINTS = 1 << 21
_SAMPLES = 1 << 16


class SizeGrid:
    """All combinations of the sizes in some formulas or, if there are too many to be `complete`, a sample of them."""

    def __init__(self, *formulas: ix.Dim | sc.Scalar) -> None:
        sizes = list(sizes_in(formulas))
        counts = [size.high - size.low + 1 for size in sizes]
        self.complete = math.prod(counts) <= _MOST_POINTS

        random = np.random.default_rng(0)
        steps: Sequence[Array]
        steps = (
            np.indices(counts, sparse=True) if self.complete else [random.integers(n, size=_SAMPLES) for n in counts]
        )
        self._atoms: dict[ix.Atom, Array] = {size: size.low + step for size, step in zip(sizes, steps, strict=True)}

    def dim(self, dim: ix.Dim) -> Array:
        for operation in ix.operations(dim, self._atoms):
            left, right = self._polynomial(operation.left), self._polynomial(operation.right)
            if isinstance(operation, ix.Minimum):
                self._atoms[operation] = np.minimum(left, right)
            else:
                with np.errstate(divide="ignore"):  # NumPy divides by 0 as the algebra does.
                    self._atoms[operation] = left // right if isinstance(operation, ix.Quotient) else left % right
        return self._polynomial(dim)

    def scalar(self, value: sc.Scalar) -> Array:
        known: dict[sc.Scalar, Array] = {}
        for node in sc.walk(value):
            if isinstance(node, sc.IndexValue):
                known[node] = self.dim(node.index).astype(node.dtype.numpy)
            elif isinstance(node, sc.Holds):
                known[node] = np.all(np.broadcast_arrays(*(self.dim(side) >= 0 for side in node.conditions)), axis=0)
        return Evaluator(known=known).scalar(value)

    def _polynomial(self, dim: ix.Dim) -> Array:
        terms = ix.terms_of(dim).items()
        return np.asarray(sum(factor * math.prod(self._atoms[atom] for atom in atoms) for atoms, factor in terms))
