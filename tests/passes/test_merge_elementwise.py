from mlcc.ir import DType, ops
from mlcc.passes.merge_elementwise import merge_elementwise
from tests.support.passes import counts, formula, nodes_of, only


def test_a_diamond_is_one_node(b):
    b.origins = ("bias",)
    x = b.call("add", b.fed(3, 4), b.fed(4))
    b.origins = ("gelu",)
    gate = b.map(lambda value: value + 1, b.call("erf", b.map(lambda value: value / 2**0.5, x)))
    graph = b.check(b.map(lambda value: value * 0.5, b.call("multiply", x, gate)), run=merge_elementwise)
    assert only(graph, ops.Elementwise).origins == ("bias", "gelu")


def test_a_value_that_others_need_is_kept(b):
    x = b.call("exp", b.fed(3, 4))
    y = b.call("sin", x)
    graph = b.check(b.call("multiply", x, y), b.reduce("add", x, [0]), y, run=merge_elementwise)
    assert counts(graph) == {"Elementwise": 3, "Reduce": 1}


def test_only_a_trivial_small_operand_is_computed_again(b):
    costly, trivial = b.call("exp", b.fed(1, 4)), b.map(lambda value: value + 1, b.fed(3, 1))
    graph = b.check(b.map(lambda x, y, z: x * y * z, b.fed(3, 4), costly, trivial))
    assert [formula(node) for node in nodes_of(graph, ops.Elementwise)] == ["exp(x0)", "((x1 * x2) * (x0 + 1))"]


def test_a_long_chain_is_cut_into_formulas_of_bounded_size(b):
    x = b.fed(2)
    for _ in range(640):
        x = b.call("sin", x)
    assert counts(b.check(x)) == {"Elementwise": 10}


def test_casts_keep_their_effect(b):
    graph = b.check(b.cast(b.cast(b.map(lambda value: value * 9, b.fed(8)), DType.INT32), DType.FLOAT16))
    assert only(graph, ops.Elementwise).dtype is DType.FLOAT16
