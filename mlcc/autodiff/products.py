"""The gradients of matrix products and convolutions, as more of those."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.autodiff.views import summed, summed_to, view_gradient
from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.ops import Window
from mlcc.ir.strided import stride_along
from mlcc.ir.transposed import transposed_conv

_MOST_MATCHES = 2048  # Multiply-adds for each element of an embedding's gradient.


def turned(b: Builder, x: Node) -> Node:
    return b.move_axis(x, -1, -2)


def matmul_gradient(b: Builder, node: Node, g: Node, position: int) -> Node:
    left, right = (b.cast(operand, g.dtype) for operand in node.inputs)
    if position == 0:
        return summed_to(b, b.add(ops.MatMul(), g, turned(b, right)), left.shape)
    # A linear layer's weights are stored turned. Their gradient is best made that way round too.
    found = turned(b, _over_rows(b, g, left)) if _is_turned(node.inputs[1]) else _over_rows(b, left, g)
    return summed_to(b, found, right.shape)


def _is_turned(matrices: Node) -> bool:
    """Whether its columns, and not its rows, are adjacent in what it is a view of."""
    x, index = matrices, ix.axes_of(matrices.shape)
    depth = index[-2]
    while isinstance(x.op, ops.View):
        index, _ = x.op.locate(index)
        x = x.inputs[0]
    return depth != 0 and (stride_along(ix.flatten(index, x.shape), depth) or (0, 0))[1] == 1


def _over_rows(b: Builder, left: Node, right: Node) -> Node:
    """`leftᵀ right`."""
    return b.add(ops.MatMul(deep=True), turned(b, left), right)


def embedding_gradient(b: Builder, table: ix.Shape, indices: Node, g: Node) -> Node | None:
    """Without a scatter of whole rows, which would search all the tokens again for each column.

    A product sums the tokens that took the same row. Each row of the table then gathers its sum from one of those.
    """
    (rows, width), tokens = table, indices.type.elements
    if not isinstance(rows, int) or not rows or ix.upper(tokens) * min(ix.upper(tokens), rows) > _MOST_MATCHES * rows:
        return None

    def numbers(count: ix.Dim) -> Node:
        return b.generate([count], lambda at: sc.index_value(at, DType.INT32))

    taken, g = b.take(numbers(rows), b.reshape(indices, [tokens]), 0), b.reshape(g, (tokens, width))

    def sums_of(wanted: Node) -> Node:
        matches = b.map(lambda x, y: sc.cast(sc.call("equal", x, y), g.dtype), b.unsqueeze(wanted, [1]), taken)
        return b.matmul(matches, g)

    if rows <= ix.upper(tokens):
        return sums_of(numbers(rows))
    takers = b.add(ops.Scatter((None,)), b.full([rows], -1, DType.INT32), numbers(tokens), taken)
    sums = b.take(sums_of(taken), takers, 0)
    return b.map(lambda taker, total: sc.where(taker < 0, 0, total), b.unsqueeze(takers, [1]), sums)


def patches(b: Builder, x: Node, windows: Sequence[Window], pixels: ix.Shape, fill: sc.Number = 0) -> Node:
    """`[images, *pixels, *taps, channels]`: what each window covers."""
    rank = len(windows)

    def spatial(index: Sequence[Index]) -> list[Index]:
        return [x.source(*pair) for x, *pair in zip(windows, index[1:], index[1 + rank :], strict=False)]

    def inside(*index: Index) -> list[Index]:
        return [side for pair in zip(spatial(index), x.shape[1:], strict=False) for side in sc.in_range(*pair)]

    shape = x.shape[0], *pixels, *(window.taps for window in windows), x.shape[-1]
    return b.view(x, shape, lambda *index: (index[0], *spatial(index), index[-1]), inside, fill)


def conv_gradient(b: Builder, node: Node, g: Node, position: int) -> Node:
    assert isinstance(node.op, ops.Conv)
    x, weights = (b.cast(operand, g.dtype) for operand in node.inputs[:2])
    if position == 0:
        return _of_input(b, node.op, x.shape, weights, g)
    if position == 1:
        return _of_weights(b, node.op, x, weights.shape, g)
    return b.reshape(summed(b, g, range(g.rank - 1)), g.shape[-1:])


def _of_input(b: Builder, op: ops.Conv, shape: ix.Shape, weights: Node, g: Node) -> Node:
    weights = b.move_axis(weights, -1, 1)
    if any(window.taps > 1 or window.before != 0 or window.after != 0 for window in op.windows):
        crops = [(window.before, extent) for window, extent in zip(op.windows, shape[1:], strict=False)]
        return transposed_conv(b, g, weights, op.windows, crops, op.groups)

    # A window of one tap only skips pixels, whose gradient is 0.
    dense = transposed_conv(b, g, weights, [Window(1)] * len(op.windows), [(0, x) for x in g.shape[1:-1]], op.groups)
    steps = 1, *(window.stride for window in op.windows), 1
    skipping = tuple(index * step for index, step in zip(ix.axes_of(dense.shape), steps, strict=True))
    return view_gradient(b, ops.View(dense.shape, skipping), shape, dense)


def _of_weights(b: Builder, op: ops.Conv, x: Node, shape: ix.Shape, g: Node) -> Node:
    """For each group, the filters' gradients at all pixels times the patches under those."""
    pixels, taps, filters = ix.product(g.shape[:-1]), ix.product(shape[1:-1]), shape[0] // op.groups
    met = b.reshape(patches(b, x, op.windows, g.shape[1:-1]), (pixels, taps, op.groups, shape[-1]))
    if op.groups > 1 and shape[-1] == 1:  # Depthwise: there is nothing for a product to reuse.
        terms = b.call(
            "multiply", b.move_axis(met, -1, -2), b.move_axis(b.reshape(g, (pixels, 1, op.groups, filters)), -1, -2)
        )
        return b.reshape(b.transpose(summed(b, terms, [0]), (0, 3, 2, 1)), shape)

    met = b.reshape(b.move_axis(met, 2, 0), (op.groups, pixels, taps * shape[-1]))
    return b.reshape(_over_rows(b, b.move_axis(b.reshape(g, (pixels, op.groups, filters)), 1, 0), met), shape)


def pool_gradient(b: Builder, node: Node, g: Node, _: int) -> Node:
    """Each input sums the windows that it is in or, for a maximum, that it was the first to win."""
    assert isinstance(node.op, ops.Pool)
    windows, (x,), rank = node.op.windows, node.inputs, len(node.op.windows)
    shape = *x.shape[:-1], *(window.reach // window.stride + 1 for window in windows), x.shape[-1]
    image, *index, channel = ix.axes_of(shape)

    outputs, taps, conditions = [], [], []
    for window, at, back, extent in zip(windows, index, index[rank:], g.shape[1:], strict=False):
        outputs.append((at + window.before) // window.stride - back)
        offset = (at + window.before) % window.stride + back * window.stride
        taps.append(offset // window.dilation)
        conditions += [*sc.in_range(outputs[-1], extent), window.reach - offset, -(offset % window.dilation)]

    def around(result: Node) -> Node:
        return b.view(result, shape, lambda *_: (image, *outputs, channel), lambda *_: conditions)

    terms, window_axes = around(g), range(1 + rank, 1 + 2 * rank)
    if node.op.combine == "maximum":
        number = ix.flatten(taps, [window.taps for window in windows])
        own = b.generate([1, *shape[1:-1], 1], lambda *_: sc.index_value(number, g.dtype))
        winners = around(_winners(b, node, windows))
        terms = b.map(lambda term, winner, tap: sc.where(sc.call("equal", winner, tap), term, 0), terms, winners, own)
    return b.reshape(summed(b, terms, window_axes), x.shape)


def _winners(b: Builder, pool: Node, windows: Sequence[Window]) -> Node:
    """The number of the first tap in each window that has its maximum."""
    rank, counts = len(windows), [window.taps for window in windows]
    met, window_axes = (
        patches(b, pool.inputs[0], windows, pool.shape[1:-1], float("-inf")),
        range(1 + rank, 1 + 2 * rank),
    )
    numbers = b.generate([*counts, 1], lambda *at: sc.index_value(ix.flatten(at[:-1], counts), pool.dtype))

    def candidate(value: sc.Scalar, most: sc.Scalar, number: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("equal", value, most), number, float("inf"))

    candidates = b.map(candidate, met, b.unsqueeze(pool, window_axes), numbers, dtype=pool.dtype.arithmetic)
    return b.reshape(b.reduce("minimum", candidates, window_axes), pool.shape)
