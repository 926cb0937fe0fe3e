"""Seeded inputs, and the bound that each output is held to."""

import numpy as np

from mlcc.files import write_arrays
from mlcc.ir import DType
from mlcc.verify.inputs import feeds_for, seeded_feeds
from mlcc.verify.outputs import bound_of
from tests.support.commands import mlcc_json, normal, save_model


def test_each_kind_of_input_gets_its_kind_of_value(tmp_path):
    text = """g (int32[n] ids, int64[n] mask, int64[n] shifted, bool[n] flag, float[n] x, float[1] gain)
        => (float[n, 1] a, float[n] b, int64[n] c, float[n] d, float[n] e) <int64[1] last = {1}> {
        column = Unsqueeze(ids, last)
        wide = Cast<to = 7>(column)
        a = Gather(long, wide)
        b = Gather(short, ids)
        c = Gather(mask, ids)
        moved = Add(shifted, last)
        d = Gather(short, moved)
        e = Where(flag, x, gain)
    }"""
    path = save_model(tmp_path / "m.onnx", text, long=normal(90), short=normal(7), gain=normal(1))
    manifest = mlcc_json("inspect", path, "--dim", "n=1:500:900")
    feeds = seeded_feeds(manifest)
    assert {name: (array.dtype.name, array.shape) for name, array in feeds.items()} == {
        "ids": ("int32", (500,)), "mask": ("int64", (500,)), "shifted": ("int64", (500,)), "flag": ("bool", (500,)),
        "x": ("float32", (500,)),
    }  # fmt: skip
    assert set(feeds["ids"]) == set(range(7))
    assert set(feeds["shifted"]) == set(range(6))
    assert all(feeds[name][0] == 1 and feeds[name][-1] == 0 for name in ("mask", "flag"))
    assert abs(feeds["x"].mean()) < 0.2 and 0.8 < feeds["x"].std() < 1.2
    np.testing.assert_equal(seeded_feeds(manifest), feeds)


def test_only_outputs_that_the_file_computes_in_half_get_its_bound(tmp_path):
    text = """g (float[8] x, float16[8] h) => (float[8] exact, float[8] widened, float16[8] half, float[8] through) {
        exact = Exp(x)
        widened = Cast<to = 1>(h)
        half = Exp(h)
        through = Cast<to = 1>(half)
    }"""
    manifest = mlcc_json("inspect", save_model(tmp_path / "m.onnx", text), "--precision", "fp32")
    assert [bound_of(port, manifest) for port in manifest["outputs"]] == [1e-4, 1e-4, 1e-2, 1e-2]


def test_bfloat16_survives_an_archive(tmp_path):
    values = normal(5).astype(DType.BFLOAT16.numpy)
    write_arrays(tmp_path / "in.npz", {"x": values})
    found = feeds_for(tmp_path, tmp_path / "in.npz")["x"]
    assert found.dtype == values.dtype
    assert found.tobytes() == values.tobytes()
