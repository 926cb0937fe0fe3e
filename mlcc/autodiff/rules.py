"""For each operator: given the gradient of its result, that of one input. None stands for 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from mlcc.autodiff.products import conv_gradient, embedding_gradient, matmul_gradient, pool_gradient
from mlcc.autodiff.scalars import pull_back
from mlcc.autodiff.views import summed_to, view_gradient
from mlcc.errors import ModelError
from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc

Rule: TypeAlias = Callable[[Builder, Node, Node, int], Node | None]  # The node, its gradient, and the input's position.


def _elementwise(b: Builder, node: Node, g: Node, position: int) -> Node | None:
    assert isinstance(node.op, ops.Elementwise)
    operands = *node.inputs, g, node
    *_, gradient, result = (sc.argument(number, x.dtype) for number, x in enumerate(operands))
    if (expression := pull_back(node.op.expression, gradient, result).get(position)) is None:
        return None
    if expression is not gradient:
        g = _of_used(b, expression, operands)
    return summed_to(b, b.broadcast(g, node.shape), node.inputs[position].shape)


def _of_used(b: Builder, expression: sc.Scalar, operands: tuple[Node, ...]) -> Node:
    """What a derivative does not read need not be kept for it."""
    used = sorted(x.position for x in sc.walk(expression) if isinstance(x, sc.Argument))
    arguments = [sc.argument(used.index(n) if n in used else 0, x.dtype) for n, x in enumerate(operands)]
    if not used:
        return b.add(ops.Generate(operands[-1].shape, expression))
    return b.add(ops.Elementwise(sc.apply(expression, arguments)), *(operands[n] for n in used), dtype=expression.dtype)


def _view(b: Builder, node: Node, g: Node, _: int) -> Node:
    assert isinstance(node.op, ops.View)
    return view_gradient(b, node.op, node.inputs[0].shape, g)


def _concat(b: Builder, node: Node, g: Node, position: int) -> Node:
    assert isinstance(node.op, ops.Concat)
    lengths = [part.shape[node.op.axis] for part in node.inputs]
    return b.slice(g, node.op.axis, ix.total(lengths[:position]), lengths[position])


def _gather(b: Builder, node: Node, g: Node, _: int) -> Node:
    assert isinstance(node.op, ops.Gather)
    data, *indices = node.inputs
    takes_rows = node.op.axes == (None, node.rank - 1) and indices[0].shape == (*node.shape[:-1], 1)
    if takes_rows and data.shape[1] == node.shape[-1] and (found := embedding_gradient(b, data.shape, indices[0], g)):
        return found
    return b.add(ops.Scatter(node.op.axes, "add"), b.full(data.shape, 0, g.dtype), g, *indices)


def _scatter(b: Builder, node: Node, g: Node, position: int) -> Node:
    op, (data, updates, *indices) = node.op, node.inputs
    assert isinstance(op, ops.Scatter)

    def at_updates(x: Node) -> Node:
        return b.add(ops.Gather(updates.shape, op.axes), x, *indices)

    if op.combine == "add":
        return at_updates(g) if position else g
    if op.combine == "multiply":
        raise ModelError("a scatter that multiplies has none")

    if op.combine is None:  # Of several updates to one place, the last counts.
        numbers = b.generate(updates.shape, lambda *index: sc.index_value(ix.flatten(index, updates.shape)))
        last = b.add(ops.Scatter(op.axes), b.full(data.shape, -1, DType.INT64), numbers, *indices)
        if position:
            return b.map(
                lambda g, x, y: sc.where(sc.call("equal", x, y), g, 0), at_updates(g), at_updates(last), numbers
            )
        return b.map(lambda g, last: sc.where(last < 0, g, 0), g, last)

    wins = _equal(b, data, node), _equal(b, updates, at_updates(node))
    share = b.call("divide", g, b.add(ops.Scatter(op.axes, "add"), *wins, *indices))
    return b.call("multiply", at_updates(share) if position else share, wins[position])


def _equal(b: Builder, x: Node, y: Node) -> Node:
    """As 1 or 0."""
    return b.map(lambda x, y: sc.cast(sc.call("equal", x, y), x.dtype), x, y, dtype=x.dtype.arithmetic)


def _reduce(b: Builder, node: Node, g: Node, _: int) -> Node:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Reduce)
    if op.combine == "add":
        return b.broadcast(g, x.shape)
    if op.combine != "multiply":  # Ties share it.
        wins = _equal(b, x, node)
        return b.map(lambda g, won, count: g * won / count, g, wins, b.reduce("add", wins, op.axes))

    # The product of all the others, without dividing by 0.
    is_zero = _equal(b, x, b.full((), 0, x.dtype))
    factors, zeros = b.call("add", b.cast(x, g.dtype), is_zero), b.reduce("add", is_zero, op.axes)

    def others(g: sc.Scalar, own: sc.Scalar, product: sc.Scalar, is_zero: sc.Scalar, zeros: sc.Scalar) -> sc.Scalar:
        return sc.where(zeros > is_zero, 0, g * product / own)

    return b.map(others, g, factors, b.reduce("multiply", factors, op.axes), is_zero, zeros)


def _scan(b: Builder, node: Node, g: Node, _: int) -> Node:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, ops.Scan)

    def flipped(x: Node) -> Node:
        return b.slice(x, op.axis, x.shape[op.axis] - 1, x.shape[op.axis], -1)

    def sums_from_here(x: Node) -> Node:
        return flipped(b.add(ops.Scan("add", op.axis), flipped(x)))

    if op.combine == "add":
        return sums_from_here(g)
    if op.combine != "multiply":  # Each result is that of the last element to have equalled it.
        places = b.generate(x.shape, lambda *index: sc.index_value(index[op.axis], DType.INT32))
        records = b.map(lambda x, most, place: sc.where(sc.call("equal", x, most), place, 0), x, node, places)
        axes = tuple(None if axis == op.axis else axis for axis in range(x.rank))
        winners = b.add(ops.Scan("maximum", op.axis), records)
        return b.add(ops.Scatter(axes, "add"), b.full(x.shape, 0, g.dtype), g, winners)

    # Past the first 0, only that 0 has an effect, and past the second nothing has.
    is_zero = _equal(b, x, b.full((), 0, x.dtype))
    factors, zeros = b.call("add", b.cast(x, g.dtype), is_zero), b.add(ops.Scan("add", op.axis), is_zero)
    terms = b.call("multiply", g, b.add(op, factors))
    none, one = (sums_from_here(b.call("multiply", terms, _equal(b, zeros, b.full((), n, g.dtype)))) for n in (0, 1))
    return b.map(lambda is_zero, one, none, own: sc.where(is_zero > 0, one, none / own), is_zero, one, none, factors)


RULES: dict[type[ops.Op], Rule] = {
    ops.Elementwise: _elementwise,
    ops.View: _view,
    ops.Concat: _concat,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.Reduce: _reduce,
    ops.Scan: _scan,
    ops.MatMul: matmul_gradient,
    ops.Conv: conv_gradient,
    ops.Pool: pool_gradient,
}


def softmax_of(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The input and the axes, if `Builder.softmax` made the node. Its maximum then cancels out of the gradient."""
    if len(node.inputs) != 2 or not isinstance(total := node.inputs[1].op, ops.Reduce) or not node.inputs[0].inputs:
        return None
    x = node.inputs[0].inputs[0]

    def is_same(own: Node, other: Node) -> bool:
        if other is x or own is x:
            return own is other
        return (
            own.op == other.op and len(own.inputs) == len(other.inputs) and all(map(is_same, own.inputs, other.inputs))
        )

    fits = x.dtype.is_float and x.shape == node.shape
    return (x, total.axes) if fits and is_same(node, Builder().softmax(x, total.axes)) else None


def softmax_gradient(b: Builder, node: Node, axes: tuple[int, ...], g: Node) -> Node:
    weighted = b.map(lambda g, share: g * share, g, node, dtype=g.dtype)
    total = b.reduce("add", weighted, axes)
    return b.map(lambda g, share, total: share * (g - total), g, node, total, dtype=g.dtype)
