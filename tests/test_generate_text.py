"""samples/generate_text.py, on a tiny decoder with random weights."""

import itertools
import runpy
from functools import partial

import numpy as np
import onnxruntime
import pytest

from mlcc import building
from mlcc.runtime import has_gpu
from tests.support.commands import ROOT, normal, save_model

pytestmark = pytest.mark.numerical

DECODER = """g (
    int64[1, sequence_length] input_ids, int64[1, sequence_length] position_ids,
    int64[1, total_sequence_length] attention_mask,
    float[1, 2, past_sequence_length, 8] "past_key_values.0.key",
    float[1, 2, past_sequence_length, 8] "past_key_values.0.value"
) => (float[1, s, 50] logits, float[1, 2, t, 8] "present.0.key", float[1, 2, t, 8] "present.0.value")
<int64[4] heads = {1, -1, 2, 8}, int64[3] joined = {1, -1, 16}, int64[2] column = {-1, 1},
 int64 one = {1}, float lowest = {-1e30}> {
    words = Gather(table, input_ids)  places = Gather(positions, position_ids)  x = Add(words, places)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 1, 3]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
    keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")  dots = MatMul(q, keys)
    key_places = CumSum<exclusive = 1>(attention_mask, one)  query_places = Reshape(position_ids, column)
    is_seen = LessOrEqual(key_places, query_places)  scores = Where(is_seen, dots, lowest)
    weights = Softmax(scores)  mixed = MatMul(weights, "present.0.value")
    m0 = Transpose<perm = [0, 2, 1, 3]>(mixed)  m1 = Reshape(m0, joined)  y = Add(x, m1)
    logits = MatMul(y, head)
}"""


class Recording:
    """A session that keeps its outputs."""

    def __init__(self, session):
        self.session, self.get_inputs, self.outputs = session, session.get_inputs, []

    def run(self, names, feeds):
        self.outputs += (outputs := self.session.run(names, feeds))
        return outputs


def test_a_cache_that_grows_from_nothing_gives_onnxruntime_s_tokens(tmp_path, monkeypatch):
    shapes = {
        "table": (50, 16),
        "positions": (20, 16),
        "wq": (16, 16),
        "wk": (16, 16),
        "wv": (16, 16),
        "head": (16, 50),
    }
    weights = {name: normal(*shape, seed=seed, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    model = save_model(tmp_path / "model.onnx", DECODER, **weights)
    monkeypatch.setattr(building, "write_build", partial(building.write_build, link=has_gpu()))
    sample = runpy.run_path(str(ROOT / "samples" / "generate_text.py"))

    with sample["compile_decoder"](model, tmp_path / "build", longest=20) as decoder:
        sessions = Recording(decoder), Recording(onnxruntime.InferenceSession(model))
        found, expected = (
            list(itertools.islice(sample["generate"](session, [3, 1, 4, 1, 5]), 15)) for session in sessions
        )
    assert found == expected
    assert len(set(found)) > 5
    for ours, theirs in zip(*(session.outputs for session in sessions), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
