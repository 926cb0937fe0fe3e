"""Bits, packed blocks and n-grams, on more than ONNX's own cases cover."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from mlcc.errors import ModelError
from mlcc.importer.operators.packed import _FORMATS
from mlcc.importer.tensors import code_of
from mlcc.ir import DType, interpret
from tests.importer.models import imported, node_agrees, one_node
from tests.support.execution import run_graph

NEWEST = onnx.defs.onnx_opset_version()


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_the_bits_of_every_half(dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    halves = bits.view(dtype.numpy)
    is_nan = np.isnan(halves.astype(np.float32))
    for source, target, run in ((bits, dtype, interpret), (halves, DType.INT16, run_graph)):
        model, feeds = one_node("BitCast", source, to=code_of(target), opset=NEWEST)
        found = run(imported(model), feeds)["out0"]
        assert found.dtype == target.numpy
        np.testing.assert_array_equal(found.view(np.uint16)[~is_nan], bits[~is_nan])
        assert np.isnan(found.view(dtype.numpy)[is_nan].astype(np.float32)).all()


@pytest.mark.parametrize("name", _FORMATS)
def test_a_packed_format(name):
    elements, size, _ = _FORMATS[name]
    payload = np.random.default_rng(0).integers(0, 256, 120 * size, np.uint8)
    payload[:4] = 127, 255, 0, 1
    model, feeds = one_node("DequantizePacked", payload, format=name, shape=[60, 2 * elements], opset=NEWEST)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(interpret(imported(model), feeds)["out0"], expected)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("gguf:iq2_s", [256], "format='gguf:iq2_s'"), ("gguf:q4_0", [64], "needs 36 bytes"), ("gguf:q4_0", [2, 16], "32")],
)
def test_a_payload_that_cannot_be_decoded_is_refused(name, shape, message):
    with pytest.raises(ModelError, match=message):
        imported(one_node("DequantizePacked", np.zeros(18, np.uint8), format=name, shape=shape, opset=NEWEST)[0])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 4, 0), (2, 3, 2), (1, 2, 50)])
def test_ngrams(shortest, longest, skips, mode):
    random = np.random.default_rng(0)
    pools = [np.unique(random.integers(-1, 4, (3**length, length)), axis=0) for length in (1, 2, 3, 4)]
    count = sum(map(len, pools))
    node_agrees(
        "TfIdfVectorizer",
        random.integers(-1, 5, (4, 40)),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=skips,
        ngram_counts=np.cumsum([0, *(pool.size for pool in pools[:-1])]).tolist(),
        ngram_indexes=random.permutation(count).tolist(),
        pool_int64s=np.concatenate(pools, axis=None).tolist(),
        weights=random.random(count).tolist(),
    )
