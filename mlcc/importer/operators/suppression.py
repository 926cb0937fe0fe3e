"""NonMaxSuppression."""

from __future__ import annotations

import math

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.compaction import measured_total, owners, running_total
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.suppression import EDGES


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Lowering,
    boxes: Node,
    scores: Node,
    limit: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    one_of(center_point_box, "center_point_box", 0, 1)
    require(boxes.rank == 3 and boxes.shape[2] == EDGES, "the boxes must have the shape [batch, boxes, 4]")
    require(scores.rank == 3, "the scores must have the shape [batch, classes, boxes]")
    scores = b.with_shape(scores, (boxes.shape[0], scores.shape[1], boxes.shape[1]))

    limit = _scalar(b, limit, DType.INT64, "max_output_boxes_per_class")
    count = boxes.shape[1] if b.is_data(limit) or b.is_computed(limit) else _clamped(b.dim(limit), boxes.shape[1])
    threshold = _scalar(b, iou_threshold, DType.FLOAT32, "iou_threshold")
    require(0 <= (b.number(threshold) or 0) <= 1, "iou_threshold must be from 0 to 1")

    if score_threshold is not None:
        least = _scalar(b, score_threshold, DType.FLOAT32, "score_threshold")
        scores = b.wide(lambda score, bar: sc.where(score > bar, score, math.nan), scores, least)
    edges = _edges_from_centres(b, boxes) if center_point_box else _edges_from_corners(b, boxes)
    return _listed(b, b.add(ops.Suppress(count), edges, scores, threshold, limit))


def _scalar(b: Lowering, operand: Node | None, dtype: DType, name: str) -> Node:
    """One that is left out is 0."""
    if operand is None:
        return b.constant(0, dtype)
    require(operand.type.elements == 1, f"{name} must have one element")
    return b.cast(b.reshape(operand, ()), dtype)


def _clamped(limit: ix.Dim, boxes: ix.Dim) -> ix.Dim:
    return ix.minimum(ix.maximum(limit, 0), boxes)


def _halves(b: Lowering, boxes: Node) -> tuple[Node, Node]:
    return b.slice(boxes, 2, 0, 2), b.slice(boxes, 2, 2, 2)


def _edges_from_corners(b: Lowering, boxes: Node) -> Node:
    """Either pair of opposite corners may be given, in either order."""
    return b.concat([b.call(side, *_halves(b, boxes)) for side in ("minimum", "maximum")], 2)


def _edges_from_centres(b: Lowering, boxes: Node) -> Node:
    """As in onnxruntime, a negative width or height makes a box empty."""
    low = b.wide(lambda centre, size: centre - size * 0.5, *_halves(b, boxes))
    high = b.wide(lambda centre, size: centre + size * 0.5, *_halves(b, boxes))
    return b.concat([low, high], 2)


def _listed(b: Lowering, kept: Node) -> Node:
    """The batch, class and number of each box that was kept."""
    batches, classes, count = kept.shape
    rows = b.reshape(kept, (batches * classes, count))
    counts = b.squeeze(b.reduce("add", b.map(lambda box: sc.cast(box >= 0, DType.INT32), rows), [1]), [1])

    if rows.shape[0] == 1:
        total = measured_total(b, counts, count)
        row, place = b.full([total], 0, DType.INT32), b.arange(total)
    else:
        ends = running_total(b, counts)
        total = measured_total(b, ends, kept.type.elements)
        row = owners(b, ends, total)
        starts = b.take(b.call("subtract", ends, counts), row, 0)
        place = b.call("subtract", b.arange(total, dtype=DType.INT32), starts)

    per_batch = sc.index_value(classes, DType.INT32)
    batch = b.map(lambda number: number / per_batch, row)
    label = b.map(lambda number: sc.call("remainder", number, per_batch), row)
    box = b.add(ops.Gather((total,), (None, None)), rows, row, place)
    return b.stack([b.cast(column, DType.INT64) for column in (batch, label, box)], 1)
