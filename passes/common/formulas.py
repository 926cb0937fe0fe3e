"""Expressions over nodes, which is what an `Elementwise` is, and an `Attention`'s score."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import Builder, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar
from mlcc.passes.common import views
from mlcc.passes.common.algebra import arguments_in
from mlcc.passes.common.constants import as_literal, uniform_value, without_repeats


class OperandTable:
    """Numbers nodes as arguments, from `first` on, while an expression over them is put together."""

    def __init__(self, first: int = 0) -> None:
        self._first = first
        self._arguments: dict[Node, Scalar] = {}

    def __getitem__(self, node: Node) -> Scalar:
        if node not in self._arguments:
            self._arguments[node] = sc.argument(self._first + len(self._arguments), node.dtype)
        return self._arguments[node]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._arguments)


def compact(expression: Scalar, inputs: Sequence[Node], first: int = 0) -> tuple[Scalar, tuple[Node, ...]]:
    """Leaves out the inputs that are not read or that repeat. The inputs are the arguments from `first` on."""
    operands = OperandTable(first)
    renamed = {place: operands[inputs[place - first]] for place in arguments_in(expression) if place >= first}
    if operands.nodes == tuple(inputs):
        return expression, operands.nodes

    def rename(node: Scalar) -> Scalar:
        return renamed.get(node.position, node) if isinstance(node, sc.Argument) else node

    return sc.transform(expression, rename), operands.nodes


def elementwise(builder: Builder, expression: Scalar, inputs: Sequence[Node], result: TensorType) -> Node:
    """A node of type `result` that computes the expression, at the smallest shape that its inputs allow."""
    expression, inputs = compact(expression, inputs)
    if not inputs:
        return builder.add(ops.Generate(result.shape, expression), dtype=result.dtype)
    if isinstance(expression, sc.Argument) and inputs[0].dtype is result.dtype:
        return views.stretched(builder, inputs[0], result.shape)
    return views.stretched(builder, builder.add(ops.Elementwise(expression), *inputs, dtype=result.dtype), result.shape)


def least_operand(builder: Builder, x: Node) -> Node | Scalar:
    """What a reader that broadcasts needs of `x`: extent 1 where it repeats, or just a scalar if it is uniform."""
    match x.op:
        case ops.Constant(array=array) if array.size:
            least = without_repeats(array)
            if uniform_value(least) is not None:
                return as_literal(least)
            return x if least.shape == array.shape else builder.constant(least)
        case ops.Generate(expression=expression):
            if all(isinstance(leaf, ix.Size) for leaf in expression.leaves):
                return expression
            shape = views.used_extents(x.shape, set(expression.leaves))
            return x if shape == x.shape else builder.add(ops.Generate(shape, expression), dtype=x.dtype)
        case ops.View() as view:
            least_view = views.unbroadcast(view)
            if least_view.shape != x.shape and not _could_read_nothing(least_view, x.inputs[0]):
                return views.viewed(builder, least_view, x.inputs[0])
    return before_widening(x)


def before_widening(x: Node) -> Node:
    """The half tensor that `x` is a float32 copy of, or else `x`. Arithmetic widens as it reads."""
    is_copy = isinstance(x.op, ops.Elementwise) and x.op.is_copy and len(x.inputs) == 1
    return x.inputs[0] if is_copy and x.inputs[0].dtype.is_half and not x.dtype.is_half else x


def _could_read_nothing(view: ops.View, source: Node) -> bool:
    """Whether the source can be empty while the view is not."""
    return any(views.may_be_empty((extent,)) and extent not in view.shape for extent in source.shape)


def with_least_operands(
    builder: Builder, expression: Scalar, inputs: Sequence[Node], kept: Sequence[Scalar] = ()
) -> tuple[Scalar, tuple[Node, ...]]:
    """The formula over `least_operand` of each input. The inputs are the arguments that follow those `kept`."""
    least = [least_operand(builder, node) for node in inputs]
    if least == list(inputs):
        return expression, tuple(inputs)
    operands = OperandTable(len(kept))
    arguments = [operands[operand] if isinstance(operand, Node) else operand for operand in least]
    return sc.apply(expression, [*kept, *arguments]), operands.nodes
