"""The operators of `ai.onnx.ml` other than trees, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from mlcc.errors import ModelError
from mlcc.importer import import_model
from mlcc.ir import interpret
from mlcc.options import Options
from tests.importer.models import imported, ints, node_agrees, normal, one_node
from tests.support.execution import run_graph
from tests.support.tricky_models import run_onnxruntime

ML = "ai.onnx.ml."
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
X = normal(6, 4)
WITH_NAN = np.float32([[0, np.nan, 2], [np.nan, -0.0, 1.5]])


def floats(*shape):
    return normal(*shape).reshape(-1).tolist()


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Scaler", [X], {"offset": floats(4), "scale": floats(1, 4)}),
        ("Scaler", [ints(1, 2, 3)], {"offset": [0.5], "scale": [3.0]}),
        ("Scaler", [normal(2, 3, 2, dtype=np.float64)], {"offset": floats(3), "scale": floats(1, 3)}),
        *[("Normalizer", [np.vstack([X, 0 * X[:1], -abs(X[:1])])], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
        ("Normalizer", [ints(3, -4)], {"norm": "L2"}),
        ("Binarizer", [X], {"threshold": float(X[0, 0])}),
        ("Imputer", [WITH_NAN], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [WITH_NAN], {"imputed_value_floats": [7.0]}),
        ("Imputer", [ints(1, -1, 3)], {"imputed_value_int64s": [5], "replaced_value_int64": -1}),
        ("ArrayFeatureExtractor", [X, ints(3, 0)], {}),
        ("ArrayFeatureExtractor", [X[0], ints(3, 0, 3).reshape(3, 1)], {"fed": 2}),
        ("FeatureVectorizer", [X, ints(*range(6)).reshape(6, 1).astype(np.float32)], {"inputdimensions": [3, 2]}),
        ("OneHotEncoder", [WITH_NAN], {"cats_int64s": [1, 0, 2, 1]}),
        ("OneHotEncoder", [ints(5, -3, 4)], {"cats_int64s": [-3, 5]}),
        ("LabelEncoder", [WITH_NAN], {"keys_floats": [2.0, np.nan, 0.0, 2.0], "values_int64s": [1, 2, 3, 4]}),
        ("LabelEncoder", [ints(5, 9, 2**40)], {"keys_int64s": [2**40, 5], "values_floats": [0.5, 1.5]}),
        ("LinearRegressor", [X[0]], {"coefficients": floats(4)}),
        ("SVMRegressor", [X], {"coefficients": floats(4), "rho": [0.1], "kernel_params": [0.0] * 3, "one_class": 1}),
    ],
)
def test_an_operator(op_type, operands, attributes):
    node_agrees(ML + op_type, *operands, **attributes)


def test_a_long_table_of_labels_on_the_emulator():
    keys = np.random.default_rng(0).permutation(20_000)[:5000]
    tables = {"keys_tensor": keys, "values_tensor": keys.astype(np.float32) / 3, "default_tensor": np.float32([-7])}
    tensors = {name: numpy_helper.from_array(table) for name, table in tables.items()}
    model, feeds = one_node(ML + "LabelEncoder", ints(-1, keys.min(), keys.max(), *range(0, 20_500, 97)), **tensors)
    np.testing.assert_array_equal(run_graph(imported(model), feeds)["out0"], run_onnxruntime(model, feeds)["out0"])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 3])
def test_linear_models(scores, transform):
    fitted = {"coefficients": floats(scores, 4), "intercepts": floats(scores), "post_transform": transform}
    node_agrees(ML + "LinearRegressor", X, targets=scores, **fitted)
    node_agrees(ML + "LinearClassifier", X, outputs=2, classlabels_ints=[9, 4, 7][: max(scores, 2)], **fitted)


def test_probit_and_the_softmax_that_skips_zeros():
    x = np.float32([[0.001, 0.3], [0.9, 0], [1, 0.6]])
    for transform in ("PROBIT", "SOFTMAX_ZERO"):
        node_agrees(ML + "LinearRegressor", x, targets=2, coefficients=[1.0, 0, 0, 1], post_transform=transform)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    fitted = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": floats(7, 4)}
    node_agrees(ML + "SVMRegressor", X, n_supports=7, coefficients=floats(7), rho=[0.2], **fitted)
    for counts, pairs, transform in (([3, 4], 1, "NONE"), ([3, 4], 1, "LOGISTIC"), ([2, 1, 3, 1], 6, "NONE")):
        classes = {"vectors_per_class": counts, "classlabels_ints": [9, 4, 7, 1][: len(counts)]}
        weights = {"coefficients": floats(len(counts) - 1, 7), "rho": floats(pairs), "post_transform": transform}
        node_agrees(ML + "SVMClassifier", X, outputs=2, **classes, **weights, **fitted)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Scaler", {"scale": [1.0, 2.0]}, "scale needs one value, or one for each feature"),
        ("Scaler", {"scale": [1, 2]}, "'scale' has the wrong type"),
        ("LinearRegressor", {"coefficients": floats(5)}, "coefficients has 5 values, for 1 by 4"),
        ("LinearRegressor", {"coefficients": floats(4), "post_transform": "TANH"}, "post_transform='TANH'"),
        (
            "SVMClassifier",
            {"classlabels_ints": [0, 1], "vectors_per_class": [1, 1], "prob_a": [1.0], "outputs": 2},
            "--to",
        ),
    ],
)
def test_bad_attributes_are_refused(op_type, attributes, message):
    with pytest.raises(ModelError, match=f"(?s){op_type}.*{message}"):
        imported(one_node(ML + op_type, X, **attributes)[0])


def pipeline(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]> {text}')


ZIPPED = """g (float[2, 1] x) => (%s[2] label, seq(map(%s, float)) table) {
    raw, scores = ai.onnx.ml.LinearClassifier<coefficients = [1.0, -1.0], intercepts = [0.0, 0.0], %s>(x)
    label = Identity(raw)
    table = ai.onnx.ml.ZipMap<%s>(scores)
}"""
NUMBERED = ZIPPED % ("int64", "int64", "classlabels_ints = [3, 4]", "classlabels_int64s = [3, 4]")
NAMED = ZIPPED % ("string", "string", *['classlabels_strings = ["a", "b"]'] * 2)


@pytest.mark.parametrize(("text", "ends"), [(NUMBERED, ("label", "scores")), (NAMED, ("scores",))])
def test_maps_and_string_labels_name_the_cut_that_works(text, ends):
    with pytest.raises(ModelError, match="strings or maps") as refusal:
        imported(pipeline(text))
    assert refusal.value.hint.endswith("with " + " ".join(f"--to {name}" for name in ends))

    graph = imported(pipeline(text), Options(to_tensors=ends))
    assert interpret(graph, {"x": np.float32([[1], [-2]])})["scores"].tolist() == [[1, -1], [-2, 2]]


def test_string_features_name_the_cut_that_works():
    model = pipeline("""g (string[3] words) => (float[3, 2] y) {
        same = Identity(words)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"]>(same)
        y = Neg(hot)
    }""")
    with pytest.raises(ModelError, match=r"(?s)input 'words'.* with --from hot$"):
        imported(model)
    assert str(import_model(model, Options(from_tensors=("hot",))).graph.inputs["hot"].type) == "float32[3, 2]"
