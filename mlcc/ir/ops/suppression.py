"""Greedy non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import InternalError, ShapeError
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.types import Array, DType, TensorType, widen

EDGES = 4  # Of a box: the low ones along both axes, and then the high ones.


def _overlaps(first: Sequence[sc.Scalar], second: Sequence[sc.Scalar], threshold: sc.Scalar) -> sc.Scalar:
    """Whether two boxes meet, with an intersection over union above the threshold. An empty box meets nothing."""

    def area(box: Sequence[sc.Scalar]) -> sc.Scalar:
        return sc.call("unfused_multiply", box[2] - box[0], box[3] - box[1])

    shared = [sc.call("maximum" if edge < 2 else "minimum", first[edge], second[edge]) for edge in range(EDGES)]
    meet = (shared[0] < shared[2]) & (shared[1] < shared[3])
    union = area(first) + area(second) - area(shared)
    return meet & (area(shared) / union > threshold)


# The arguments are one box's edges, the other's, and the threshold.
OVERLAP_ARGUMENTS = tuple(sc.argument(position, DType.FLOAT32) for position in range(2 * EDGES + 1))
OVERLAPS = _overlaps(OVERLAP_ARGUMENTS[:EDGES], OVERLAP_ARGUMENTS[EDGES:-1], OVERLAP_ARGUMENTS[-1])


@dataclass(frozen=True)
class Suppress(Op):
    """For each batch and class, the numbers of the boxes that are kept, best first, and then -1 up to `count`.

    Inputs: boxes `[batch, box, EDGES]`, scores `[batch, class, box]`, and the scalars threshold and limit.
    Boxes are visited by falling score, and ties by number. One is kept unless its score is NaN, it `OVERLAPS` one that
    was kept, or the limit has been reached.
    """

    count: Dim

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        boxes, scores, threshold, limit = inputs
        shapes_fit = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], EDGES)
        are_single = all(operand.dtype.arithmetic is DType.FLOAT32 for operand in (boxes, scores, threshold))
        if not (shapes_fit and are_single and limit.dtype is DType.INT64 and threshold.rank == limit.rank == 0):
            needed = "float32 boxes [batch, boxes, 4] and scores [batch, classes, boxes]"
            raise ShapeError("the boxes and the scores do not fit", found=f"{boxes}, {scores}", needed=needed)
        return TensorType(DType.INT32, (*scores.shape[:2], self.count))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        boxes, scores, threshold, limit = map(widen, inputs)
        kept = np.full((*scores.shape[:2], ix.concrete(self.count, sizes)), -1)
        for batch, label in np.ndindex(scores.shape[:2]):
            own = scores[batch, label]
            waiting = np.argsort(-own, kind="stable")[: np.count_nonzero(~np.isnan(own))]
            for place in range(min(kept.shape[2], int(limit))):
                if not waiting.size:
                    break
                kept[batch, label, place], waiting = waiting[0], waiting[1:]
                arguments = *boxes[batch, kept[batch, label, place]], *boxes[batch, waiting].T, threshold
                waiting = waiting[~Evaluator(arguments=arguments).scalar(OVERLAPS)]
        return kept

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        raise InternalError("suppression has no formula, since each choice depends on those before it")
