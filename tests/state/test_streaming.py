"""State that is not a decoder's cache, and the flag itself."""

import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.ir.state import find_pairs, usual_patterns
from tests.support.commands import mlcc, mlcc_json, normal, parse_model, save_model
from tests.support.execution import load_executable, relative_error
from tests.support.language_models import Oracle, lowered

STREAM = """g (float[batch, 8, time] x, float[batch, 8, 2] tail, float[1, batch, 8] h, float[1, batch, 8] c)
    => (float[time, 1, batch, 8] y, float[batch, 8, 2] tail_out, float[1, batch, 8] h_out, float[1, batch, 8] c_out)
    <int64[1] back = {-2}, int64[1] end = {1000}, int64[1] along = {2}> {
    whole = Concat<axis = 2>(tail, x)  tail_out = Slice(whole, back, end, along)  filtered = Conv(whole, taps)
    steps = Transpose<perm = [2, 0, 1]>(filtered)  y, h_out, c_out = LSTM<hidden_size = 8>(steps, w, r, , , h, c)
}"""
STREAM_WEIGHTS = {"taps": normal(8, 8, 3, scale=0.3), "w": normal(1, 32, 8, seed=1), "r": normal(1, 32, 8, seed=2)}

# Each has a state `s`, with how it is written.
SPELLINGS = {
    "keys last": ("appended", "float[1, 4, n] s", """
        new = Transpose<perm = [0, 2, 1]>(x)  s_out = Concat<axis = 2>(s, new)  y = ReduceSum(s_out)"""),
    "stacked": ("appended", "float[2, 1, n, 4] s", """
        k = Gather(s, zero)  v = Gather(s, one)  twice = Add(x, x)  ks = Concat<axis = 1>(k, x)
        vs = Concat<axis = 1>(v, twice)  k1 = Unsqueeze(ks, front)  v1 = Unsqueeze(vs, front)
        s_out = Concat<axis = 0>(k1, v1)  both = Mul(ks, vs)  y = ReduceSum(both)"""),
    "from its old entries": ("appended", "float[1, n, 4] s", """
        sum = ReduceSum(s, second)  new = Add(x, sum)  s_out = Concat<axis = 1>(s, new)  y = ReduceMax(s_out)"""),
    "never read": ("appended", "float[1, n, 4] s", "s_out = Concat<axis = 1>(s, x)  y = ReduceSum(x)"),
    "in front": ("replaced", "float[1, n, 4] s", "s_out = Concat<axis = 1>(x, s)  y = CumSum(s_out, one)"),
    "a window": ("replaced", "float[1, n, 4] s", """
        all = Concat<axis = 1>(s, x)  s_out = Slice(all, back, end, second)  y = CumSum(all, one)"""),
    "scattered": ("indexed", "float[1, 9, 4] s", """
        rows = Transpose<perm = [1, 0, 2]>(s)  new = Transpose<perm = [1, 0, 2]>(x)  put = ScatterND(rows, at, new)
        s_out = Transpose<perm = [1, 0, 2]>(put)  y = CumSum(s_out, one)"""),
    "scattered, and read before": ("replaced", "float[9, 1, 4] s", """
        new = Transpose<perm = [1, 0, 2]>(x)  s_out = ScatterND(s, at, new)  y = Sub(s_out, s)"""),
    "handed through": ("kept", "float[1, 1, 4] s", "s_out = Identity(s)  y = Add(x, s)"),
    "the input itself": ("replaced", "float[1, 2, 4] s", "s_out = Identity(x)  y = Sub(x, s)"),
}  # fmt: skip


def spelled(name):
    _, state, body = SPELLINGS[name]
    constants = "int64 zero = {0}, int64 one = {1}, int64[1] front = {0}, int64[1] second = {1}"
    constants += ", int64[1] back = {-3}, int64[1] end = {99}"
    return parse_model(f"g (float[1, 2, 4] x, int64[2, 1] at, {state}) => (y, s_out) <{constants}> {{ {body} }}")


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_an_update_follows_onnxruntime(name, target):
    dims = {"n": (0, 4, 10)} if " n" in SPELLINGS[name][1] else {}
    program, backend = lowered(spelled(name), target, state=["s=s_out"], dims=dims)
    assert program.plan.state.tensors[0].writing.value == SPELLINGS[name][0]

    oracle = Oracle(spelled(name), {"s": "s_out"})
    with load_executable(program, backend) as model:
        for step in range(4):
            feeds = {"x": normal(1, 2, 4, seed=step), "at": np.array([[step], [-1 - step]])}
            assert relative_error(model.run(None, feeds), oracle.run(feeds)) < 1e-6
        assert relative_error(model.state.read()["s"], oracle.state["s"]) < 1e-6


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_stream_in_pieces_is_the_whole_stream(target):
    model, pairs = parse_model(STREAM, **STREAM_WEIGHTS), {name: f"{name}_out" for name in ("tail", "h", "c")}
    signal = normal(2, 8, 9)
    (expected,) = Oracle(model, pairs).run({"x": signal})

    dims = {"batch": (1, 2, 2), "time": (1, 3, 4)}
    with load_executable(*lowered(model, target, state=pairs, dims=dims, level=1)) as stream:
        for _ in range(2):
            pieces = [stream.run(None, {"x": x.copy()})[0] for x in np.split(signal, [1, 5, 6], axis=2)]
            assert relative_error(np.concatenate(pieces), expected) < 1e-4
            with pytest.raises(InputError, match="'tail' does not grow with each run"):
                stream.state.truncate(0)
            stream.reset()

        stream.run(None, {"x": signal[..., :3].copy()})
        stream.state.reset_row(1)
        (y,) = stream.run(None, {"x": np.stack([signal[0, :, 3:6], signal[1, :, :3]])})
        assert relative_error(y[:, :, 0], expected[3:6, :, 0]) < 1e-4
        assert relative_error(y[:, :, 1], expected[:3, :, 1]) < 1e-4


def test_the_commands_take_a_build_with_state(tmp_path):
    text = "g (float[1, t, 4] x, float[1, n, 4] past) => (float[1, 1, 4] y, float[1, m, 4] present) <int64[1] a = {1}>"
    model = save_model(tmp_path / "m.onnx", text + "{ present = Concat<axis = 1>(past, x)  y = ReduceSum(present, a) }")
    sizes = "--dim", "t=1:2:3", "--dim", "n=1:4:9", "-t", "cpu", "-O1"
    assert "--state '*past*=*present*' would keep it" in mlcc("inspect", model, *sizes).stderr

    mlcc("compile", model, *sizes, "--state", "past=present", "-o", tmp_path / "b")
    assert "state (appended)" in mlcc("inspect", tmp_path / "b").stdout
    assert "ok at t=1, n=0" in mlcc("verify", model, tmp_path / "b", "--per-kernel").stdout
    np.savez(tmp_path / "in.npz", x=normal(1, 3, 4))
    assert "float32[1, 3, 4]" in mlcc("verify", model, tmp_path / "b", "--inputs", tmp_path / "in.npz").stdout
    assert [output["shape"] for output in mlcc_json("run", tmp_path / "b")["outputs"]] == [[1, 1, 4], [1, 6, 4]]
    assert mlcc_json("bench", tmp_path / "b", "--iterations", 20)["on_device"]["runs_per_second"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"state": ["s"]}, "is not a pair"),
        ({"state": ["s*=s_out"]}, "is not a pair"),
        ({"state": ["t=s_out"]}, "matches no input"),
        ({"state": ["s*=t*"]}, "'t', which is not an output"),
        ({"state": ["s=s_out", "s=y"]}, "with both 's_out' and 'y'"),
        ({"state": ["at=s_out"], "dims": {"n": 4}}, "cannot take the place of input 'at'"),
        ({"state": ["s=s_out"], "dims": {"n": 4}}, "cannot take the place of input 's'"),
    ],
)
def test_a_pair_that_cannot_be_state_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        lowered(spelled("never read"), **{"dims": {}, **flags})


def test_wildcards_stand_for_the_same_text_on_both_sides():
    inputs, outputs = ["a[0].k", "a[1].k", "b"], ["k/0", "k/1"]
    assert find_pairs(["a[?].k=k/?"], inputs, outputs) == {"a[0].k": "k/0", "a[1].k": "k/1"}
    assert usual_patterns(["past_key_values.0.key"], ["present.0.key"]) == ["past_key_values*=present*"]
    assert usual_patterns(["pasta"], ["logits"]) == []
