from mlcc.ir import ops
from tests.support.passes import counts, formula, nodes_of, only


def consumed(b, *parts):
    return [b.matmul(part, b.fed(part.shape[-1], 2)) for part in parts]


def widths(graph):
    return [node.shape[-1] for node in nodes_of(graph, ops.MatMul) if node.inputs[1].array is not None]


def test_biases_and_scales_are_folded_before_the_split(b):
    x = b.fed(3, 5)
    parts = b.linear(x, 8), b.linear(x, 16, bias=False), b.map(lambda one: one * 0.5, b.linear(x, 8))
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
