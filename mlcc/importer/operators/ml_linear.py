"""The linear models and support vector machines of `ai.onnx.ml`. They compute in float32, whatever they are fed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.operators.bits import exceeds
from mlcc.importer.operators.ml_features import as_rows, ml
from mlcc.importer.operators.ml_scores import best_class, both_classes, class_count, label_of, transformed
from mlcc.ir import Array, DType, Node
from mlcc.ir import scalar as sc


def _features(b: Lowering, x: Node) -> Node:
    return b.cast(as_rows(b, x), DType.FLOAT32)


def _vectors(values: Sequence[float], count: int, x: Node, name: str) -> Array:
    """`count` rows, each as long as a sample of `x`."""
    features = fixed(x.shape[1], "the number of features")
    require(len(values) == count * features, f"{name} has {len(values)} values, for {count} by {features}")
    return np.array(values, np.float32).reshape(count, features)


def _affine(b: Lowering, x: Node, vectors: Array, intercepts: Sequence[float]) -> Node:
    require(
        len(intercepts) in (0, 1, len(vectors)), f"there are {len(intercepts)} intercepts for {len(vectors)} scores"
    )
    products = b.matmul(x, b.constant(vectors.T))
    return b.call("add", products, b.constant(intercepts, DType.FLOAT32)) if intercepts else products


@ml("LinearRegressor")
def linear_regressor(
    b: Lowering,
    x: Node,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Node:
    x = _features(b, x)
    return transformed(b, _affine(b, x, _vectors(coefficients, targets, x, "coefficients"), intercepts), post_transform)


@ml("LinearClassifier")
def linear_classifier(
    b: Lowering,
    x: Node,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Node | None]:
    """`multi_class` only tells how the model was trained."""
    x, classes = _features(b, x), class_count(classlabels_ints, classlabels_strings)
    has_one_score = classes == 2 and len(coefficients) == x.shape[1]
    scores = _affine(b, x, _vectors(coefficients, 1 if has_one_score else classes, x, "coefficients"), intercepts)
    if has_one_score:
        chosen, scores = exceeds(b, scores, 0), both_classes(b, scores, post_transform, is_probability=True)
    else:
        chosen, scores = best_class(b, scores), transformed(b, scores, post_transform)
    return [label_of(b, chosen, classlabels_ints, classlabels_strings), scores]


def _kernel_sums(
    b: Lowering, x: Node, vectors: Array, weights: Array, rho: Sequence[float], kind: str, parameters: Sequence[float]
) -> Node:
    """For each row of `weights`, its sum of the kernels between a sample and the support vectors, plus `rho`."""
    one_of(kind, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    require(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":  # Expanded into a product, the distance would cancel for nearby points.
        squares = b.map(lambda own, other: (own - other) * (own - other), b.unsqueeze(x, [1]), b.constant(vectors))
        distances = b.squeeze(b.reduce("add", squares, [2]), [2])
        kernels = b.map(lambda distance: sc.call("exp", distance * -gamma), distances)
    else:
        kernels = _affine(b, x, vectors, ())
    if kind == "POLY":
        kernels = b.map(lambda dot: sc.call("power", dot * gamma + offset, degree), kernels)
    elif kind == "SIGMOID":
        kernels = b.map(lambda dot: sc.call("tanh", dot * gamma + offset), kernels)
    return _affine(b, kernels, weights, rho)


@ml("SVMRegressor")
def support_vector_regressor(
    b: Lowering,
    x: Node,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Node:
    """As in onnxruntime, `post_transform` has no effect."""
    x = _features(b, x)
    if n_supports:
        require(len(coefficients) == n_supports, "each support vector needs one coefficient")
        vectors = _vectors(support_vectors, n_supports, x, "support_vectors")
        scores = _kernel_sums(b, x, vectors, np.array([coefficients], np.float32), rho[:1], kernel_type, kernel_params)
    else:
        scores = _affine(b, x, _vectors(coefficients, 1, x, "coefficients"), rho[:1])
    if one_class:
        return b.map(lambda inside: sc.where(inside, sc.literal(1, DType.FLOAT32), -1), exceeds(b, scores, 0))
    return scores


@ml("SVMClassifier")
def support_vector_classifier(
    b: Lowering,
    x: Node,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Node | None]:
    """Each pair of classes has a score, whose sign is its vote."""
    x, classes = _features(b, x), class_count(classlabels_ints, classlabels_strings)
    require(classes >= 2 and len(vectors_per_class) == classes, "vectors_per_class needs a count for each class")
    if prob_a and b.wants(1):
        hint = "keep only its labels with --to, or train it without probabilities"
        raise ModelError("the probabilities of a support vector classifier are not supported", hint=hint)

    pairs = list(itertools.combinations(range(classes), 2))
    vectors = _vectors(support_vectors, sum(vectors_per_class), x, "support_vectors")
    weights = _weights_of_pairs(coefficients, vectors_per_class, pairs)
    scores = _kernel_sums(b, x, vectors, weights, rho, kernel_type, kernel_params)

    firsts, seconds = (b.constant(side, DType.INT32) for side in zip(*pairs, strict=True))
    winners = b.unsqueeze(b.call("where", exceeds(b, scores, 0), firsts, seconds), [1])
    ballots = b.cast(b.call("equal", winners, b.arange(classes, 1, 3, DType.INT32)), DType.INT32)
    chosen = best_class(b, b.squeeze(b.reduce("add", ballots, [2]), [2]))

    if classes == 2:
        scores = both_classes(b, scores, post_transform, is_probability=post_transform != "NONE")
    else:
        scores = transformed(b, scores, post_transform)
    return [label_of(b, chosen, classlabels_ints, classlabels_strings), scores]


def _weights_of_pairs(coefficients: Sequence[float], counts: Sequence[int], pairs: Sequence[tuple[int, int]]) -> Array:
    """A dense row for each pair. The file gives each support vector a coefficient for each class but its own."""
    owners = np.repeat(np.arange(len(counts)), counts)
    needed = (len(counts) - 1) * len(owners)
    require(len(coefficients) == needed, f"coefficients has {len(coefficients)} values where {needed} are needed")
    against = np.array(coefficients, np.float32).reshape(len(counts) - 1, len(owners))

    weights = np.zeros((len(pairs), len(owners)), np.float32)
    for row, (first, second) in zip(weights, pairs, strict=True):
        row[owners == first] = against[second - 1, owners == first]
        row[owners == second] = against[first, owners == second]
    return weights
