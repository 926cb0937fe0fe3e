"""From the raw scores of an `ai.onnx.ml` model to its outputs. Where ONNX leaves it open, onnxruntime decides."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.ml_features import refuse_strings
from mlcc.importer.operators.reductions import position_of_extreme
from mlcc.ir import DType, Node
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # In the order of their numbers.

_NEGLIGIBLE = 1e-7  # SOFTMAX_ZERO takes a smaller score for 0.
_WINITZKI = 0.147  # The constant of his approximation to the inverse error function.


def transformed(b: Lowering, scores: Node, transform: str) -> Node:
    """Applies `post_transform` to each row. Only PROBIT acts on a row of one score."""
    one_of(transform, "post_transform", *TRANSFORMS)
    if transform == "PROBIT":
        return b.map(_probit, scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return b.call("sigmoid", scores)
    if transform == "SOFTMAX_ZERO":
        scores = b.map(lambda score: sc.where(sc.call("abs", score) <= _NEGLIGIBLE, -math.inf, score), scores)
    return b.softmax(scores)


def both_classes(b: Lowering, score: Node, transform: str, *, is_probability: bool) -> Node:
    """The two columns of a binary classifier that scores only its second class."""
    one_of(transform, "post_transform", *TRANSFORMS)
    complements = is_probability and transform != "LOGISTIC"
    pair = b.concat([b.map(lambda second: 1 - second if complements else -second, score), score], 1)
    return pair if transform.startswith("SOFTMAX") else transformed(b, pair, transform)


def class_count(labels: Sequence[int], strings: Sequence[str]) -> int:
    require(labels or strings, "the classes have no labels")
    return len(strings or labels)


def best_class(b: Lowering, scores: Node) -> Node:
    """The first column with each row's highest score."""
    return position_of_extreme(b, "maximum", scores, 1)


def label_of(b: Lowering, classes: Node, labels: Sequence[int], strings: Sequence[str]) -> Node | None:
    """The label for a column of class numbers, or None if nothing reads it."""
    if not b.wants(0):
        return None
    refuse_strings(classlabels_strings=strings)
    return b.take(b.constant(labels, DType.INT64), b.squeeze(b.cast(classes, DType.INT64), [1]), 0)


def _probit(probability: Scalar) -> Scalar:
    """Winitzki's closed form, which is good to about 2e-3. onnxruntime uses it too, so the two agree closely."""
    centred = probability * 2 - 1
    logarithm = sc.call("log", (1 - centred) * (1 + centred))
    middle = logarithm * 0.5 + 2 / (math.pi * _WINITZKI)
    square = sc.call("sqrt", middle * middle - logarithm / _WINITZKI) - middle
    magnitude = sc.call("sqrt", sc.call("maximum", square, 0) * 2)
    return sc.where(centred < 0, -magnitude, magnitude)
