import pytest

from mlcc.ir import DType, ops
from mlcc.passes.layout import sink_views
from tests.support.passes import SEQUENCE, counts, nodes_of


def residual(b, x):
    return b.relu(b.call("add", b.conv(b.relu(b.conv(x, 8)), 8), x))


def squeeze_excite(b, x):
    return b.call("multiply", x, b.call("sigmoid", b.conv(b.mean(x, [2, 3]), 8, 1)))


def concatenated(b, x):
    pooled = b.channels_last(ops.Pool("maximum", (ops.Window(3, before=1, after=1),) * 2), x)
    return b.call("multiply", b.concat([b.conv(x, 3, 1), pooled, x], 1), b.weight(19, 1, 1))


def resized(b, x):
    low, high = (b.take(x, b.constant(indices), 3) for indices in ([0, 0, 1, 3, 4], [0, 1, 3, 4, 5]))
    return b.map(lambda low, high, part: low + (high - low) * part, low, high, b.weight(5))


def channel_norm(b, x):
    return b.softmax(b.norm(x, [1]), [1])


@pytest.mark.parametrize("block", [residual, squeeze_excite, concatenated, resized, channel_norm])
@pytest.mark.parametrize("batch", [1, SEQUENCE])
def test_a_cnn_has_views_only_at_its_ends(b, block, batch):
    x = b.fed(batch, 3, 5, 6)
    graph = b.check(b.conv(block(b, b.relu(b.conv(x, 8))), 4))
    first, last = nodes_of(graph, ops.View)
    assert first.inputs == (x,)
    assert last is graph.outputs["y0"]


def test_work_on_slices_and_upsampled_images_is_channels_last(b):
    x = b.conv(b.fed(1, 3, 5, 6), 8)
    gated = b.call("multiply", b.slice(x, 1, 0, 4), b.call("sigmoid", b.slice(x, 1, 4, 4)))
    larger = b.view(gated, [1, 4, 10, 12], lambda n, c, row, column: (n, c, row // 2, column // 2))
    graph = b.check(b.conv(b.concat([larger, b.fed(1, 3, 10, 12)], 1), 2))
    assert [node.shape for node in nodes_of(graph, ops.Elementwise | ops.Concat)] == [(1, 5, 6, 4), (1, 10, 12, 7)]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_group_norm_has_one_shape_and_moves_no_data(b, batch):
    x = b.conv(b.fed(batch, 3, 5, 6), 8)
    normed = b.reshape(b.norm(b.reshape(x, [batch, 2, 120]), [2]), x.shape)
    graph = b.check(b.conv(b.relu(b.call("multiply", normed, b.weight(8, 1, 1))), 4))
    between = nodes_of(graph, ops.View)[1:-1]
    assert [node.op.is_reshape_of(node.inputs[0].shape) for node in between] == [True, True]


def test_a_global_pool_reaches_the_classifier_by_a_reshape(b):
    pooled = b.mean(b.relu(b.conv(b.fed(2, 3, 5, 6), 8)), [2, 3])
    graph = b.check(b.linear(b.reshape(pooled, [2, 8]), 3))
    assert nodes_of(graph, ops.Reduce)[0].op.axes == (1, 2)
    assert counts(graph)["View"] == 2


@pytest.mark.parametrize("length", [5, SEQUENCE])
def test_a_residual_stream_stays_one_matrix(b, length):
    x = b.fed(2, length, 8)
    for _ in range(3):
        x = b.norm(b.call("add", x, b.linear(b.relu(b.linear(x, 16)), 8)))
    graph = b.check(x, tolerance=1e-4)
    assert counts(graph)["View"] == 2
    assert {node.rank for node in nodes_of(graph, ops.Elementwise | ops.Reduce)} == {2}


def test_a_sum_of_unlike_layouts_is_left_alone(b):
    graph = b.graph(b.call("add", b.transpose(b.fed(3, 4), [1, 0]), b.fed(4, 3)))
    assert sink_views(graph) is graph


def test_padding_is_not_sunk_below_what_would_change_it(b):
    padded = b.pad(b.transpose(b.fed(3, 4), [1, 0]), [(1, 0), (0, 2)])
    b.check(b.call("exp", padded), b.reduce("maximum", padded, [1]), b.cast(padded, DType.INT32))


def test_one_sweep_takes_views_all_the_way_down(b):
    x = b.fed(3, 4)
    for _ in range(21):
        x = b.call("sin", b.transpose(x, [1, 0]))
    assert counts(b.check(x, run=sink_views)) == {"Elementwise": 21, "View": 1}
