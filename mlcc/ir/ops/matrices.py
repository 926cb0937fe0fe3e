"""Matrix products. Operands have equal rank, at least 2, and their leading axes broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.base import Op, Tensor, broadcast_shapes, common_dtype, factors, product_dtype, times
from mlcc.ir.ops.elementwise import check_arguments
from mlcc.ir.types import Array, TensorType, widen


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., m, k]` times `[..., k, n]`.

    A `byte_block` is a file's leave to round the left operand to bytes, with a scale for each so many along k. Packing
    the weights takes it up, or drops it. One that is `deep` sums over a whole batch, until a pass splits that depth.
    """

    byte_block: int = 0
    deep: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        left, right = inputs
        if left.rank < 2 or left.rank != right.rank or left.shape[-1] != right.shape[-2]:
            raise ShapeError("the inner dimensions of a matrix product do not match", found=f"{left} times {right}")
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return TensorType(product_dtype(inputs), (*batch, left.shape[-2], right.shape[-1]))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.asarray(np.matmul(*factors(*inputs)))

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        left, right = inputs
        *batch, row, column = index

        def term(depth: tuple[Index, ...]) -> sc.Scalar:
            return times(left[(*batch, row, *depth)], right[(*batch, *depth, column)])

        return sc.reduction("add", left.shape[-1:], term)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(score(Q Kᵀ, *extras)) V`.

    Inputs: Q `[..., queries, head]`, K `[..., keys, head]`, V `[..., keys, value head]`, then extras that
    broadcast to `[..., queries, keys]`. In `score`, `Argument(0)` is the dot product and `Argument(1 + i)` is
    extra i, so it covers any scale, bias, mask or cap. A row whose scores are all -inf, or include NaN or +inf,
    has NaN weights; `zero_nan_weights` makes them 0.
    """

    score: sc.Scalar
    zero_nan_weights: bool = False

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        q, k, v, *extras = inputs
        if min(q.rank, k.rank, v.rank) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise ShapeError("the shapes of queries, keys and values do not match", found=f"{q}, {k} and {v}")
        check_arguments(self.score, [q.dtype, *(extra.dtype for extra in extras)])
        batch = broadcast_shapes(*(operand.shape[:-2] for operand in inputs))
        scores = (*batch, q.shape[-2], k.shape[-2])
        if broadcast_shapes(scores, *(extra.shape for extra in extras)) != scores:
            raise ShapeError(f"the shapes {extras} do not broadcast to the scores, {list(scores)}")
        return TensorType(common_dtype(inputs[:3]), (*batch, q.shape[-2], v.shape[-1]))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        q, k, v = map(widen, inputs[:3])
        scores = Evaluator(sizes, arguments=[q @ k.swapaxes(-1, -2), *inputs[3:]]).scalar(self.score)
        return np.asarray(attention_weights(scores, self.zero_nan_weights) @ v)

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        q, k, v, *extras = inputs
        *batch, query, column = index
        keys = k.shape[-2:-1]

        def score(key: tuple[Index, ...]) -> sc.Scalar:
            dot = sc.reduction("add", q.shape[-1:], lambda d: q[(*batch, query, *d)] * k[(*batch, *key, *d)])
            return sc.apply(self.score, [dot, *(extra[(*batch, query, *key)] for extra in extras)])

        top = sc.reduction("maximum", keys, score)
        total = sc.reduction("add", keys, lambda key: sc.call("exp", score(key) - top))

        def term(key: tuple[Index, ...]) -> sc.Scalar:
            weight = sc.call("exp", score(key) - top) / total
            if self.zero_nan_weights:
                weight = sc.where(sc.call("is_nan", weight), 0, weight)
            return weight * v[(*batch, *key, column)]

        return sc.reduction("add", keys, term)


def attention_weights(scores: Array, zero_nan_weights: bool) -> Array:
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = powers / powers.sum(-1, keepdims=True)
    return np.asarray(np.where(np.isnan(weights), 0, weights) if zero_nan_weights else weights)
