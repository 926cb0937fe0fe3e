"""Branches, loops and sequences that become straight-line code, and the model's own functions."""

import numpy as np
import pytest

from mlcc.errors import ModelError
from mlcc.ir import Procedure, ops
from tests.importer.models import agrees, imported, normal, one_node, parse, ranges

X = {"x": normal(3)}


def loop(trips, again, outputs="float[3] y", results="y", collected=("", "")):
    """A loop that doubles `x`, for as long as `again` of the doubled value and the step holds."""
    return parse(f"""main (float[3] x) => ({outputs}) {{
        trips = Constant<value = int64 {{{trips}}}>()
        start = Constant<value = bool {{1}}>()
        {results} = Loop(trips, start, x) <body = body (int64 step, bool going, float[3] old)
                => (bool again, float[3] new {collected[0]}) {{
            new = Add(old, old)
            size = ReduceL1<keepdims = 0>(new)
            most = Constant<value = float {{20}}>()
            last = Constant<value = int64 {{2}}>()
            again = {again}
            {collected[1]}
        }}>
    }}""")


COLLECTING = {
    "outputs": "float[3] y, float[n, 3] all",
    "results": "y, all",
    "collected": (", float[3] row", "row = Neg(new)"),
}


def test_a_condition_on_data_selects_between_both_branches():
    model = parse("""main (float[3] x, bool flag) => (float[3] y) {
        y = If(flag) <then_branch = a () => (float[3] t) { t = Relu(x) },
                      else_branch = b () => (float[3] e) { e = Neg(x) }>
    }""")
    graph = agrees(model, *({**X, "flag": np.array(flag)} for flag in (True, False)))
    assert not isinstance(graph, Procedure)


def test_a_known_condition_takes_one_branch_even_if_the_other_is_invalid():
    model = parse("""main (float[n, 3] x) => (float[n, 3] y) {
        rows = Shape<end = 1>(x)
        one = Constant<value = int64[1] {1}>()
        single = Equal(rows, one)
        y = If(single) <then_branch = a () => (t) { t = MatMul(x, x) }, else_branch = b () => (e) { e = Neg(x) }>
    }""")
    graph = imported(model, ranges(n=(2, 9)))
    assert [type(node.op) for node in graph.nodes] == [ops.Input, ops.Elementwise]


def test_an_exit_that_depends_on_data_masks_later_steps():
    graph = agrees(loop(8, "Less(size, most)"), *({"x": scale * normal(3)} for scale in (0.001, 1, 100)))
    assert not isinstance(graph, Procedure)


@pytest.mark.parametrize("trips", [0, 2, 2**63 - 1])
def test_a_known_exit_ends_the_unrolling(trips):
    assert not isinstance(agrees(loop(trips, "Less(step, last)", **COLLECTING), X), Procedure)


def test_loops_and_scans_over_a_variable_length():
    model = parse("""main (float[n, 3] x, float[3] s) => (float[3] a, float[3, n] b, float[3] c, float[n, 3] d) {
        a, b = Scan(s, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = f (float[3] old, float[3] row) => (float[3] new, float[3] out) {
                new = Sub(row, old) out = Neg(new) }>
        rows = Shape<end = 1>(x)
        trips = Squeeze(rows)
        c, d = Loop(trips, "", s) <body = g (int64 i, bool go, float[3] old) => (bool on, float[3] new, float[3] out) {
            on = Identity(go) row = Gather(x, i) new = Mul(row, old) out = Neg(new) }>
    }""")
    agrees(model, *({"x": normal(n, 3), "s": normal(3)} for n in (1, 3, 5)), options=ranges(n=(1, 5)))


def test_a_recurrent_layer_over_a_variable_length():
    model, _ = one_node(
        "GRU", normal(4, 2, 3), normal(2, 6, 3), normal(2, 6, 2), outputs=2, hidden_size=2, direction="bidirectional"
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    agrees(model, *({"in0": normal(n, 2, 3)} for n in (1, 2, 4)), options=ranges(n=(1, 4)))


def test_sequences_of_known_length():
    model = parse("""main (float[3, 4] x) => (float[4, 3] y, int64 count) {
        rows = SplitToSequence<keepdims = 0>(x)
        at = Constant<value = int64 {-2}>()
        row = SequenceAt(rows, at)
        more = SequenceInsert(rows, row)
        count = SequenceLength(more)
        fewer = SequenceErase(more, at)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(fewer)
    }""")
    agrees(model, {"x": normal(3, 4)})


def test_functions_are_inlined_with_their_attributes():
    model = parse("""main (float[3] x) => (float[3] y) { t = local.Twice<slope = 0.5>(x) y = local.Twice(t) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice <slope: float = 0.25> (a) => (c) {
            b = local.Once<s: float = @slope>(a) c = local.Once<s: float = @slope>(b) }
        <domain: "local", opset_import: ["": 17]>
        Once <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }""")
    graph = agrees(model, {"x": np.float32([-1, 2, -3])})
    assert graph.outputs["y"].origins == ("Twice_1/Once_1/LeakyRelu_0",)


def calls(depth, last):
    """Functions that each call the next twice, and a last one with the given body."""
    bodies = [f"t = local.F{level + 1}(a) b = local.F{level + 1}(t)" for level in range(depth)] + [last]
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = (f"{header} F{level} (a) => (b) {{ {body} }}" for level, body in enumerate(bodies))
    return parse("main (float[3] x) => (float[3] y) { y = local.F0(x) }" + " ".join(functions))


def test_functions_that_expand_without_bound_are_refused():
    with pytest.raises(ModelError, match="the model is too large"):
        imported(calls(30, "b = Neg(a)"))
    with pytest.raises(ModelError, match="nested too deeply"):
        imported(calls(2, "b = local.F0(a)"))
