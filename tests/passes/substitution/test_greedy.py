from mlcc.ir import DType, ops
from mlcc.passes.manager import PassManager
from mlcc.passes.pipeline import canonicalise
from tests.support.passes import SEQUENCE, counts, formula, nodes_of, only


def consumed(b, *parts):
    return [b.matmul(part, b.fed(part.shape[-1], 2)) for part in parts]


def widths(graph):
    return [node.shape[-1] for node in nodes_of(graph, ops.MatMul) if node.inputs[1].array is not None]


def test_biases_and_scales_are_folded_before_the_split(b):
    x = b.fed(3, 5)
    parts = b.linear(x, 8), b.linear(x, 16, bias=False), b.map(lambda value: value * 0.5, b.linear(x, 8))
    graph = b.check(*consumed(b, *parts))
    assert widths(graph) == [32]
    assert formula(only(graph, ops.Elementwise)) == "(x0 + x1)"


def test_only_equal_activations_merge(b):
    x = b.fed(3, 5)
    parts = b.relu(b.linear(x, 8)), b.call("tanh", b.linear(x, 24)), b.relu(b.linear(x, 8, bias=False))
    assert sorted(widths(b.check(*consumed(b, *parts)))) == [16, 24]


def test_a_gated_mlp_keeps_its_epilogue(b):
    x = b.fed(3, 5)
    gated = b.call("multiply", b.call("sigmoid", b.linear(x, 8)), b.linear(x, 8))
    assert widths(b.check(*consumed(b, gated))) == [8, 8]


def test_outputs_and_misaligned_widths_stay_apart(b):
    x = b.fed(3, 5)
    output = b.reshape(b.linear(x, 16), [3, 2, 8])
    assert sorted(widths(b.check(output, *consumed(b, b.linear(x, 8), b.linear(x, 3))))) == [3, 8, 16]


def test_convolutions_with_equal_windows_merge(b):
    x = b.fed(1, 3, 5, 5)
    branches = [b.conv(b.relu(b.conv(x, 8, taps)), 2) for taps in (1, 1, 3)]
    graph = b.check(*branches)
    assert counts(graph)["Conv"] == 5
    assert 16 in [node.shape[-1] for node in nodes_of(graph, ops.Conv)]


def test_each_application_is_reported_with_its_rule_and_nodes(b):
    x, parts = b.fed(2, SEQUENCE, 5), []
    for name in ("query", "key", "value"):
        b.origins = (name,)
        parts.append(b.linear(x, 8))
    b.origins = ()
    passes = PassManager(graph := b.graph(*consumed(b, *parts)))
    assert widths(canonicalise(graph, passes)) == [24]
    rules = "matmul-matmul-to-concat-matmul-split", "split-bias-bias-to-concat-bias-split"
    expected = [(rule, nodes) for nodes in (("query", "key"), ("query", "key", "value")) for rule in rules]
    assert [(rewrite.name, rewrite.nodes) for rewrite in passes.rewrites] == expected


def test_the_first_layers_of_an_inception_block_become_one(b):
    x = b.fed(1, 4, 5, 5)
    first, second, third = (b.relu(b.conv(x, filters, 1)) for filters in (8, 16, 8))
    graph = b.check(b.concat([first, b.relu(b.conv(second, 8, 3)), b.relu(b.conv(third, 8, 5))], 1))
    wide, *others = nodes_of(graph, ops.Conv)
    assert (wide.shape[-1], len(wide.inputs), len(others)) == (32, 3, 2)
    assert formula(graph.only_user(wide)) == "maximum(x0, 0)"


def test_many_half_precision_layers_merge_in_their_order(b):
    x = b.fed(3, 5, dtype=DType.FLOAT16)
    parts = [b.call("tanh", b.linear(x, 8, bias=number % 3 > 0)) for number in range(11)]
    assert widths(b.check(b.concat(parts[::-1], 0), tolerance=1e-2)) == [88]


def test_an_activation_may_change_the_type(b):
    x = b.fed(3, 5)
    signs = [b.map(lambda value: value > 0, b.linear(x, 8)) for _ in range(2)]
    assert widths(b.check(b.concat(signs, 0))) == [16]
