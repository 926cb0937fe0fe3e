"""The tree ensembles of `ai.onnx.ml`, against onnxruntime."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import helper, numpy_helper

from mlcc.errors import ModelError
from mlcc.ir import ops
from mlcc.options import Precision
from tests.importer.models import agrees, imported, node_agrees, normal, one_node, ranges
from tests.support.execution import run_graph
from tests.support.tricky_models import run_onnxruntime

REGRESSOR, CLASSIFIER = "ai.onnx.ml.TreeEnsembleRegressor", "ai.onnx.ml.TreeEnsembleClassifier"
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Features and thresholds come from the same few values, so that they are often equal or adjacent.
VALUES = np.float32([-np.inf, -2, -1e-42, -0.0, 0, 0.1, np.nextafter(np.float32(0.1), 1), 3e38, np.inf, np.nan])
X = np.random.default_rng(0).choice(VALUES, (200, 3))


def forest(depths, targets, prefix="target", *, modes=MODES, chains=False, lowest=-1.0):
    """Random trees. `targets` gives, for a tree's number, the targets that its leaves have weights for."""
    random, columns = np.random.default_rng(1), defaultdict(list)

    def grow(tree, depth, ids):
        own, row = next(ids), len(columns["nodes_modes"])
        mode = "LEAF" if depth == 0 else "BRANCH_LT" if chains else str(random.choice(modes))
        threshold = float(depth) if chains else float(random.choice(VALUES))
        node = {"treeids": tree, "nodeids": own, "modes": mode, "featureids": int(random.integers(3))}
        node |= {"values": threshold, "missing_value_tracks_true": int(random.integers(2))}
        for name, value in {**node, "truenodeids": 0, "falsenodeids": 0}.items():
            columns[f"nodes_{name}"].append(value)

        if depth:
            columns["nodes_truenodeids"][row] = grow(tree, depth - 1, ids)
            columns["nodes_falsenodeids"][row] = grow(tree, 0 if chains else int(random.integers(depth)), ids)
        for target in () if depth else targets(tree):
            vote = {"treeids": tree, "nodeids": own, "ids": target, "weights": random.uniform(lowest, 0.6)}
            for name, value in vote.items():
                columns[f"{prefix}_{name}"].append(value)
        return own

    for tree, depth in enumerate(depths):
        grow(tree, depth, iter(range(10**6)))
    return dict(columns)


@pytest.mark.parametrize("modes", [MODES, *([mode] for mode in MODES)], ids=["mixed", *MODES])
def test_every_mode_with_missing_values(modes):
    node_agrees(REGRESSOR, X, n_targets=1, **forest([5, 0, 3, 6], lambda _: [0], modes=modes))


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [lambda _: range(3), lambda tree: [tree % 3], lambda tree: [tree % 2, 2]])
def test_aggregations(function, targets):
    trees = forest([3, 4, 2, 1], targets)
    node_agrees(REGRESSOR, X, n_targets=3, aggregate_function=function, base_values=[1.0, 2.0, 3.0], **trees)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.2, 0.3]}])
@pytest.mark.parametrize("targets", [lambda _: range(3), lambda tree: [1 + tree % 2]])
def test_several_classes(targets, base, transform):
    trees = forest([3, 4, 2, 1], targets, "class")
    node_agrees(CLASSIFIER, X, outputs=2, classlabels_int64s=[7, 3, 5], post_transform=transform, **base, **trees)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("lowest", [0.0, -0.6])
@pytest.mark.parametrize(
    ("voted", "bases"), [([0], 0), ([0], 1), ([0], 2), ([1], 0), ([1], 1), ([0, 1], 0), ([0, 1], 1), ([0, 1], 2)]
)
def test_the_conventions_for_two_classes(voted, bases, lowest, transform):
    trees = forest([3, 4], lambda _: voted, "class", lowest=lowest)
    base = {"base_values": [0.05, -0.1][:bases]} if bases else {}
    node_agrees(CLASSIFIER, X, outputs=2, classlabels_int64s=[7, 3], post_transform=transform, **base, **trees)


def test_doubles_and_integers():
    trees = forest([4, 4], lambda _: range(3), "class")
    node_agrees(CLASSIFIER, np.int64(normal(20, 3) * 2), outputs=2, classlabels_int64s=[0, 1, 2], **trees)

    for name in ("nodes_values", "class_weights"):
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.nextafter(np.float64(trees.pop(name)), 0))
    node_agrees(CLASSIFIER, X.astype(np.float64), outputs=2, classlabels_int64s=[0, 1, 2], **trees)


def test_a_deep_thin_tree_takes_few_steps():
    x = np.linspace(0, 320, 150, dtype=np.float32).reshape(50, 3)
    graph = node_agrees(REGRESSOR, x, n_targets=1, **forest([300, 2, 100], lambda _: [0], chains=True))
    assert sum(isinstance(node.op, ops.Gather) for node in graph.nodes) < 40


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", range(4))
def test_the_newer_operator_with_sets(function, dtype):
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6, 4, 3]),
        "nodes_splits": dtype([0, 0.1, 0, -2, 0]),
        "leaf_weights": dtype([1, 2, 4, 8, 16]),
        "membership_values": dtype([5, 2, 0, 70, 3, np.nan, 1, np.nan]),
    }
    node_agrees(
        "ai.onnx.ml.TreeEnsemble",
        np.random.default_rng(0).choice(dtype([-2, 0, 1, 2, 3, 4, 5, 70, np.nan]), (200, 3)),
        n_targets=2,
        aggregate_function=function,
        post_transform=3 if (function, dtype) == (0, np.float32) else 0,
        tree_roots=[0, 3],
        nodes_featureids=[0, 1, 2, 1, 0],
        nodes_truenodeids=[1, 0, 1, 3, 3],
        nodes_trueleafs=[0, 1, 1, 1, 1],
        nodes_falsenodeids=[2, 2, 2, 4, 4],
        nodes_falseleafs=[0, 1, 1, 0, 1],
        nodes_missing_value_tracks_true=[0, 0, 1, 1, 0],
        leaf_targetids=[0, 1, 0, 1, 0],
        **{name: numpy_helper.from_array(array) for name, array in tensors.items()},
    )


def test_branches_may_share_a_subtree():
    trees = forest([2], lambda _: [0], modes=["BRANCH_EQ"], chains=True)
    trees |= {"nodes_modes": ["BRANCH_EQ"] * 2 + ["LEAF"] * 3, "nodes_values": [0.0, -2.0, 0.0, 0.0, 0.0]}
    trees |= {"nodes_truenodeids": [2, 2, 0, 0, 0], "nodes_falsenodeids": [1, 3, 0, 0, 0]}
    node_agrees(REGRESSOR, X, n_targets=1, **trees)


def test_a_variable_number_of_samples():
    model, _ = one_node(CLASSIFIER, X, outputs=2, classlabels_int64s=[0, 1], **forest([3, 3], lambda _: [0], "class"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "samples"
    agrees(model, {"in0": X}, {"in0": X[:1]}, options=ranges(samples=(1, 200)))


def test_thresholds_after_a_layer_are_exact_in_half_precision():
    """The layer copies its input, so any rounding would be mlcc's own."""
    x = np.random.default_rng(0).choice(VALUES[1:7], (16, 8))
    model, feeds = one_node(REGRESSOR, x, n_targets=1, **forest([4, 3], lambda _: [0]))
    model.graph.node[0].input[0] = "copied"
    model.graph.node.insert(0, helper.make_node("MatMul", ["in0", "shuffle"], ["copied"]))
    model.graph.initializer.append(numpy_helper.from_array(np.eye(8, dtype=np.float32)[::-1], "shuffle"))

    found = run_graph(imported(model), feeds, precision=Precision.FP16)["out0"]
    np.testing.assert_allclose(found, run_onnxruntime(model, feeds)["out0"], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("nodes_truenodeids", 1, 0, "form a cycle"),
        ("nodes_falsenodeids", 0, 99, "nodes_falsenodeids names a node that its tree does not have"),
        ("nodes_featureids", 0, 3, r"nodes_featureids has \[3\], which is not from 0 to 2"),
        ("nodes_nodeids", 1, 0, "the same id"),
        ("nodes_modes", 0, "BRANCH", "nodes_modes='BRANCH' is not supported"),
        ("nodes_values", slice(1), [], "different lengths"),
        ("target_ids", 0, 1, r"target_ids has \[1\]"),
    ],
)
def test_a_malformed_tree_is_refused(name, place, value, message):
    trees = forest([3], lambda _: [0])
    trees[name][place] = value
    with pytest.raises(ModelError, match=f"TreeEnsembleRegressor.*{message}"):
        imported(one_node(REGRESSOR, X, n_targets=1, **trees)[0])
