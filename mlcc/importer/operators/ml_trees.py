"""The tree ensembles of `ai.onnx.ml`: reads their attributes, and combines the weights of the leaves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.operators.bits import exceeds
from mlcc.importer.operators.forests import Branches, Mode, reach_leaves
from mlcc.importer.operators.ml_features import as_rows, ml
from mlcc.importer.operators.ml_scores import (
    TRANSFORMS,
    best_class,
    both_classes,
    class_count,
    label_of,
    transformed,
)
from mlcc.ir import Array, DType, Node
from mlcc.ir import scalar as sc
from mlcc.ir.ops.reductions import UFUNCS
from mlcc.ir.primitives import identity_of

_COMBINES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}  # In the order of their numbers.
_LEAF = -1
_MODES = {"LEAF": _LEAF, **{mode.name: int(mode) for mode in Mode if mode is not Mode.BRANCH_MEMBER}}


@dataclass(frozen=True)
class _Votes:
    """What leaves add to targets: one weight for each entry."""

    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int
    target_count: int


@dataclass(frozen=True)
class _Nodes:
    """The trees of the two older operators, which list branches and leaves together, by tree and id."""

    branches: Branches
    roots: Array
    names: Array  # For each node, one number made of its tree and its id.
    places: Array  # For each node, its number as a branch, or `~leaf`.


# ---- Attributes ----


def _reals(b: Lowering, listed: Sequence[float], tensor: Node | None) -> Array:
    return b.array(tensor).reshape(-1) if tensor else np.array(listed, np.float32)


def _integers(values: Sequence[int]) -> Array:
    return np.array(values, np.int64)


def _check_lengths(prefix: str, *columns: Sequence[Any] | Array) -> None:
    lengths = sorted(set(map(len, columns)))
    require(len(lengths) == 1, f"the attributes {prefix}_* have different lengths, {lengths}")


def _check_range(values: Array, count: int, name: str) -> None:
    outside = values[(values < 0) | (values >= count)]
    require(not outside.size, f"{name} has {outside[:1].tolist()}, which is not from 0 to {count - 1}")


def _computing_type(x: Node, values: Array) -> DType:
    return DType.FLOAT64 if x.dtype is DType.FLOAT64 or values.dtype == np.float64 else DType.FLOAT32


def _names(trees: Array, ids: Array) -> Array:
    return np.asarray((trees << 32) + ids)


def _find(names: Array, wanted: Array, attribute: str) -> Array:
    """The position of each wanted name."""
    order = np.argsort(names)
    found = order[np.searchsorted(names, wanted, sorter=order).clip(max=len(names) - 1)]
    require((names[found] == wanted).all(), f"{attribute} names a node that its tree does not have")
    return np.asarray(found)


def _read_nodes(
    b: Lowering,
    x: Node,
    *,
    nodes_falsenodeids: Sequence[int] = (),
    nodes_featureids: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Node | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_modes: Sequence[str] = (),
    nodes_nodeids: Sequence[int] = (),
    nodes_treeids: Sequence[int] = (),
    nodes_truenodeids: Sequence[int] = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Node | None = None,
) -> _Nodes:
    """The first node of each tree is its root. Hit rates are only a hint."""
    for mode in dict.fromkeys(nodes_modes):
        one_of(mode, "nodes_modes", *_MODES)
    modes = _integers([_MODES[mode] for mode in nodes_modes])
    thresholds = _reals(b, nodes_values, nodes_values_as_tensor)
    missing = _integers(nodes_missing_value_tracks_true or [0] * len(modes))
    trees, ids, features = map(_integers, (nodes_treeids, nodes_nodeids, nodes_featureids))
    _check_lengths("nodes", modes, thresholds, missing, trees, ids, features, nodes_truenodeids, nodes_falsenodeids)
    require(len(modes), "there are no trees")

    names, is_branch = _names(trees, ids), modes != _LEAF
    require(np.diff(np.sort(names)).all(), "two nodes of a tree have the same id")
    places = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))

    def children(child_ids: Sequence[int], attribute: str) -> Array:
        return np.asarray(places[_find(names, _names(trees, _integers(child_ids))[is_branch], attribute)])

    branches = Branches(
        features[is_branch],
        modes[is_branch],
        thresholds[is_branch].astype(_computing_type(x, thresholds).numpy),
        children(nodes_truenodeids, "nodes_truenodeids"),
        children(nodes_falsenodeids, "nodes_falsenodeids"),
        missing[is_branch] != 0,
    )
    return _Nodes(branches, places[np.unique(trees, return_index=True)[1]], names, places)


def _read_votes(
    nodes: _Nodes, prefix: str, count: int, trees: Sequence[int], ids: Sequence[int], targets: Array, weights: Array
) -> _Votes:
    """Weights on a branch are never reached, and are dropped."""
    _check_lengths(prefix, trees, ids, targets, weights)
    _check_range(targets, count, f"{prefix}_ids")
    places = nodes.places[_find(nodes.names, _names(_integers(trees), _integers(ids)), f"{prefix}_nodeids")]
    on_leaf = places < 0
    return _Votes(~places[on_leaf], targets[on_leaf], weights[on_leaf], int((nodes.places < 0).sum()), count)


# ---- Scores ----


def _leaves(b: Lowering, x: Node, branches: Branches, roots: Array) -> Node:
    x = as_rows(b, x)
    _check_range(branches.features, fixed(x.shape[1], "the number of features"), "nodes_featureids")
    return reach_leaves(b, x, branches, roots)


def _combined(b: Lowering, leaves: Node, votes: _Votes, combine: str, dtype: DType) -> Node:
    """For each sample and target, the weights of the leaves that were reached, combined in `dtype`."""
    nothing = identity_of(combine, dtype)
    has_one_target = votes.target_count > 1 and np.bincount(votes.leaves).max(initial=0) <= 1
    columns = np.zeros_like(votes.targets) if has_one_target else votes.targets
    table = np.full((votes.leaf_count, 1 if has_one_target else votes.target_count), nothing, votes.weights.dtype)
    UFUNCS[combine].at(table, (votes.leaves, columns), votes.weights)
    terms = b.cast(b.take(b.constant(table), leaves, 0), dtype)

    if has_one_target:  # As in boosting, where a column for each target would be nearly all empty.
        targets = np.zeros((votes.leaf_count, 1), np.int32)
        targets[votes.leaves, 0] = votes.targets
        is_own = b.call(
            "equal", b.take(b.constant(targets), leaves, 0), b.arange(votes.target_count, 2, 3, DType.INT32)
        )
        terms = b.map(lambda own, weight: sc.where(own, weight, nothing), is_own, terms)
    return b.squeeze(b.reduce(combine, terms, [1]), [1])


def _where_voted(b: Lowering, leaves: Node, votes: _Votes, scores: Node, otherwise: float) -> Node:
    """The scores, with `otherwise` for a target that none of a sample's leaves has a weight for."""
    is_listed = np.zeros((votes.leaf_count, votes.target_count), bool)
    is_listed[votes.leaves, votes.targets] = True
    if is_listed.all():
        return scores
    counts = _combined(b, leaves, replace(votes, weights=np.ones(len(votes.leaves), np.int32)), "add", DType.INT32)
    return b.map(lambda count, score: sc.where(count > 0, score, otherwise), counts, scores)


def _plus_base(b: Lowering, scores: Node, base: Array) -> Node:
    require(len(base) in (0, 1, scores.shape[1]), f"there are {len(base)} base values for {scores.shape[1]} targets")
    return b.call("add", scores, b.constant(base, scores.dtype)) if len(base) else scores


def _aggregated(b: Lowering, x: Node, leaves: Node, votes: _Votes, function: str) -> Node:
    one_of(function, "aggregate_function", *_COMBINES)
    require(votes.target_count > 0, "n_targets must be positive")
    scores = _combined(b, leaves, votes, _COMBINES[function], _computing_type(x, votes.weights))
    if function == "AVERAGE":
        return b.map(lambda total: total / sc.index_value(leaves.shape[1], total.dtype), scores)
    return scores if function == "SUM" else _where_voted(b, leaves, votes, scores, 0)


# ---- Operators ----


@ml("TreeEnsembleRegressor", like=_read_nodes)
def tree_regressor(
    b: Lowering,
    x: Node,
    *,
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Node | None = None,
    n_targets: int = 1,
    post_transform: str = "NONE",
    target_ids: Sequence[int] = (),
    target_nodeids: Sequence[int] = (),
    target_treeids: Sequence[int] = (),
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Node | None = None,
    **trees: Any,
) -> Node:
    nodes, weights = _read_nodes(b, x, **trees), _reals(b, target_weights, target_weights_as_tensor)
    votes = _read_votes(nodes, "target", n_targets, target_treeids, target_nodeids, _integers(target_ids), weights)
    scores = _aggregated(b, x, _leaves(b, x, nodes.branches, nodes.roots), votes, aggregate_function)
    scores = _plus_base(b, scores, _reals(b, base_values, base_values_as_tensor))
    return transformed(b, b.cast(scores, DType.FLOAT32), post_transform)


@ml("TreeEnsembleClassifier", like=_read_nodes)
def tree_classifier(
    b: Lowering,
    x: Node,
    *,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Node | None = None,
    class_ids: Sequence[int] = (),
    class_nodeids: Sequence[int] = (),
    class_treeids: Sequence[int] = (),
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Node | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **trees: Any,
) -> list[Node | None]:
    nodes, weights = _read_nodes(b, x, **trees), _reals(b, class_weights, class_weights_as_tensor)
    classes, base = class_count(classlabels_int64s, classlabels_strings), _reals(b, base_values, base_values_as_tensor)
    votes = _read_votes(nodes, "class", classes, class_treeids, class_nodeids, _integers(class_ids), weights)
    leaves = _leaves(b, x, nodes.branches, nodes.roots)

    # Summed in float64, equal numbers of votes tie in whatever order they are added.
    sums = b.cast(_combined(b, leaves, votes, "add", DType.FLOAT64), _computing_type(x, weights))
    if classes > 2:
        sums = _plus_base(b, sums, base)
        chosen = best_class(b, sums if len(base) else _where_voted(b, leaves, votes, sums, -math.inf))
        scores = transformed(b, b.cast(sums, DType.FLOAT32), post_transform)
    else:
        chosen, scores = _binary_outputs(b, sums, votes, base, post_transform)
        if classes == 1 or len(np.unique(votes.targets)) == 2:
            classlabels_int64s = (0, 1)  # onnxruntime ignores the labels of these.
    return [label_of(b, chosen, classlabels_int64s, classlabels_strings), scores]


def _binary_outputs(b: Lowering, sums: Node, votes: _Votes, base: Array, transform: str) -> tuple[Node, Node]:
    """Whether the second class wins, and the scores, by onnxruntime's conventions.

    Exporters give the second class's score as that of class 0. It is a probability if no weight is negative.
    """
    require(len(base) <= 2, f"there are {len(base)} base values for two classes")
    voted = np.unique(votes.targets).tolist()
    is_probability = votes.target_count == 2 and len(voted) == 1 and bool((votes.weights >= 0).all())

    def column(target: int, base_place: int) -> Node:
        return b.cast(_plus_base(b, b.slice(sums, 1, target, 1), base[base_place : base_place + 1]), DType.FLOAT32)

    if 1 not in voted:
        decisive = column(0, 0)
        if votes.target_count == 1:
            scores = transformed(b, decisive, transform)
        elif len(base) == 2:
            scores = transformed(b, b.pad(decisive, [(0, 0), (0, 1)]), transform)
        else:
            scores = both_classes(b, decisive, transform, is_probability=is_probability)
    elif 0 in voted and len(base) == 2:
        decisive = column(0, 1)
        scores = transformed(b, b.concat([b.call("negate", decisive), decisive], 1), transform)
    else:
        decisive = column(1, 1)
        first = column(0, 0) if 0 in voted else b.full(decisive.shape, 0, DType.FLOAT32)
        scores = transformed(b, b.concat([first, decisive], 1), transform)
    return exceeds(b, decisive, 0.5 if is_probability else 0), scores


@ml("TreeEnsemble")
def tree_ensemble(
    b: Lowering,
    x: Node,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Node,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Node,
    nodes_splits: Node,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: Node | None = None,
    n_targets: int = 1,
    nodes_hitrates: Node | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Node:
    one_of(aggregate_function, "aggregate_function", *range(len(_COMBINES)))
    one_of(post_transform, "post_transform", *range(len(TRANSFORMS)))
    modes, splits, weights = (b.array(tensor).reshape(-1) for tensor in (nodes_modes, nodes_splits, leaf_weights))
    missing = _integers(nodes_missing_value_tracks_true or [0] * len(modes))
    sides = nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs
    _check_lengths("nodes", modes, splits, missing, nodes_featureids, *sides)
    _check_lengths("leaf", weights, leaf_targetids)
    _check_range(modes, len(Mode), "nodes_modes")
    _check_range(roots := _integers(tree_roots), len(modes), "tree_roots")
    _check_range(targets := _integers(leaf_targetids), n_targets, "leaf_targetids")
    require(len(roots), "there are no trees")

    def children(child_ids: Sequence[int], leaf_flags: Sequence[int], attribute: str) -> Array:
        ids, is_leaf = _integers(child_ids), _integers(leaf_flags) != 0
        _check_range(ids[is_leaf], len(weights), attribute)
        _check_range(ids[~is_leaf], len(modes), attribute)
        return np.where(is_leaf, ~ids, ids)

    branches = Branches(
        _integers(nodes_featureids),
        modes,
        splits.astype(_computing_type(x, splits).numpy),
        children(nodes_truenodeids, nodes_trueleafs, "nodes_truenodeids"),
        children(nodes_falsenodeids, nodes_falseleafs, "nodes_falsenodeids"),
        missing != 0,
        _member_sets(_reals(b, (), membership_values), int((modes == Mode.BRANCH_MEMBER).sum())),
    )
    votes = _Votes(np.arange(len(weights)), targets, weights, len(weights), n_targets)
    scores = _aggregated(b, x, _leaves(b, x, branches, roots), votes, list(_COMBINES)[aggregate_function])
    return b.cast(transformed(b, scores, TRANSFORMS[post_transform]), x.dtype)


def _member_sets(values: Array, count: int) -> list[Array]:
    """A NaN ends each set, though the last may lack it."""
    parts = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = [part[~np.isnan(part)] for part in parts if part.size]
    require(len(sets) == count, f"membership_values has {len(sets)} sets for {count} branches of BRANCH_MEMBER")
    return sets
