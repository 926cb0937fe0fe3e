"""Reads a canonical graph as the operators of the rules.

One node is often several of them: a convolution holds its bias, an elementwise node is a whole formula, and a
concatenation has many parts. Such a node is taken apart into pieces. They are ordinary nodes on the graph's own
inputs, but join the graph only if a rule replaces one of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from mlcc.ir import Builder, Graph, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.base import broadcast_shapes
from mlcc.ir.scalar import Call, Literal, Scalar
from mlcc.passes.common import views
from mlcc.passes.common.algebra import arguments_in, with_replaced
from mlcc.passes.common.formulas import compact
from mlcc.passes.substitution.operators import Activation, SeamedType, Sliding, axis_name, lower


class Reading(NamedTuple):
    """A node as one operator of the rules."""

    operator: str
    attribute: Hashable
    operands: tuple[Node, ...]


class Bridge:
    """The readings of a graph's nodes and of their pieces, made when first asked for."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.owners: dict[Node, Node] = {}  # The node that each piece is a part of.
        self.in_pieces: dict[Node, Node] = {}  # For a node that was taken apart, the last piece, which equals it.
        self._readings: dict[Node, Reading | None] = {}

    def read(self, node: Node) -> Reading | None:
        """None for a node that no rule can look into. Only floats are read: rules hold up to rounding."""
        if node not in self._readings:
            self._readings[node] = self._read(node) if node.dtype.is_float and node.inputs else None
        return self._readings[node]

    def _read(self, node: Node) -> Reading | None:
        last: Node | None = None
        match node.op:
            case ops.MatMul() if not isinstance(node.inputs[1].op, ops.Gather):  # Experts must stay whole, to group.
                last = self.piece(node, "matmul", None, *node.inputs)
            case ops.Conv(windows=windows, groups=1):
                last = self.piece(node, "conv", tuple(map(Sliding.of, windows)), *node.inputs[:2])
                if last and node.inputs[2:]:
                    last = self.piece(node, "bias", None, last, self._as_vector(node, node.inputs[2]))
            case ops.Pool(combine=combine, windows=windows) if combine in ("maximum", "add"):
                last = self.piece(node, "sumpool" if combine == "add" else "maxpool", windows, *node.inputs)
            case ops.Concat(axis=axis) if len(node.inputs) > 1:
                last = self._joined(node, axis_name(axis, node.rank), node.inputs)
            case ops.Elementwise(expression=expression):
                last = _FormulaReader(self, node).operation(expression)
            case ops.View() as view if found := _view_operator(view, node.inputs[0].type):
                return Reading(*found, node.inputs)

        if last is None or last.type != node.type:
            return None
        self.in_pieces[node] = last
        return self._readings[last]

    def piece(self, owner: Node, operator: str, attribute: Hashable, *operands: Node) -> Node | None:
        """A piece of `owner` that is one operator, if the operands suit it and have the owner's element type."""
        lowered = lower(operator, attribute, *(SeamedType.of(operand.type) for operand in operands))
        if lowered is None or operands[0].dtype is not owner.dtype:
            return None
        op = owner.op if operator == "conv" else lowered[0]  # The rules do not say whether it is sparse.
        node = Node(op, operands, lowered[1].type, owner.origins)
        self.owners[node], self._readings[node] = owner, Reading(operator, attribute, operands)
        return node

    def opaque(self, op: ops.Op, operands: tuple[Node, ...], result: TensorType, origins: tuple[str, ...]) -> Node:
        """A piece that rules can only treat as a whole."""
        node = Node(op, operands, result, origins)
        self._readings[node] = None
        return node

    def _as_vector(self, owner: Node, bias: Node) -> Node:
        shape = (*[1] * (owner.rank - 1), *bias.shape)
        if bias.array is not None:
            return Builder().constant(bias.array.reshape(*[1] * (owner.rank - 1), -1))
        return self.opaque(views.reshaping(bias.shape, shape), (bias,), TensorType(bias.dtype, shape), owner.origins)

    def _joined(self, owner: Node, axis: int, parts: Sequence[Node]) -> Node | None:
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        left, right = self._joined(owner, axis, parts[:middle]), self._joined(owner, axis, parts[middle:])
        return left and right and self.piece(owner, "concat", axis, left, right)


@lru_cache(maxsize=1 << 12)
def _view_operator(view: ops.View, source: TensorType) -> tuple[str, int | None] | None:
    """The operator that lowers to this very view."""
    if view.conditions or len(view.shape) != source.rank:
        return None
    guesses: list[tuple[str, int | None, SeamedType]] = [("transpose", None, SeamedType.of(source))]
    for axis, (part, whole) in enumerate(zip(view.shape, source.shape, strict=True)):
        if part != whole and ix.never_negative(whole - part):
            name = axis_name(axis, source.rank)
            guesses += [
                ("head", name, SeamedType.of(source, axis, part)),
                ("tail", name, SeamedType.of(source, axis, whole - part)),
            ]
    for operator, attribute, seamed in guesses:
        if (lowered := lower(operator, attribute, seamed)) and lowered[0] == view:
            return operator, attribute
    return None


class _FormulaReader:
    """Takes an elementwise node apart. A sum is reordered: products first, then other tensors, then all the biases.

    So `(xA + a) + (yB + b)` shows the `xA + yB` that rules look for, however the model spelled it.
    """

    def __init__(self, bridge: Bridge, node: Node) -> None:
        self._bridge, self._node = bridge, node
        self._pieces: dict[Scalar, Node] = {}

    def operation(self, expression: Scalar) -> Node | None:
        """The expression as an operator on pieces, if it is one."""
        node, piece = self._node, self._bridge.piece
        if not isinstance(expression, Call) or not arguments_in(expression):
            return None
        inner = _bottleneck(expression)
        match expression.name, expression.arguments:
            case "multiply", (first, Literal(value=factor)) if first is inner:
                return piece(node, "scale", factor, self._piece(inner))
            case _ if inner is not expression:
                return piece(node, "activate", Activation(_around(expression, inner), node.dtype), self._piece(inner))
            case "multiply", (first, second):
                return piece(node, "mul", None, self._piece(first), self._piece(second))
            case "add", _:
                return self._sum([self._piece(addend) for addend in _addends(expression)])
        return None

    def _piece(self, expression: Scalar) -> Node:
        if isinstance(expression, sc.Argument):
            return self._node.inputs[expression.position]
        if expression not in self._pieces:
            self._pieces[expression] = self.operation(expression) or self._opaque(expression)
        return self._pieces[expression]

    def _opaque(self, expression: Scalar) -> Node:
        node = self._node
        expression, inputs = compact(expression, node.inputs)
        shape = ops.Elementwise(expression).infer([operand.type for operand in inputs]).shape
        dtype = node.dtype if shape == node.shape else node.dtype.arithmetic
        return self._bridge.opaque(ops.Elementwise(expression), inputs, TensorType(dtype, shape), node.origins)

    def _sum(self, addends: list[Node]) -> Node | None:
        if sum(map(_is_product, addends)) > 1:
            addends = [part for addend in addends for part in self._without_bias(addend)]
        whole = broadcast_shapes(*(addend.shape for addend in addends))

        def is_bias(addend: Node) -> bool:
            return addend.shape != whole or (addend.array is not None and addend.type.elements == whole[-1])

        first, *others = sorted(addends, key=lambda addend: (is_bias(addend), not _is_product(addend)))
        total = None if is_bias(first) else first
        for addend in others:
            total = total and self._bridge.piece(self._node, "bias" if is_bias(addend) else "add", None, total, addend)
        return total

    def _without_bias(self, addend: Node) -> tuple[Node, ...]:
        """A convolution that only this node reads gives up its bias to the sum."""
        is_private = isinstance(addend.op, ops.Conv) and self._bridge.graph.only_user(addend) is self._node
        reading = self._bridge.read(addend) if is_private else None
        return reading.operands if reading and reading.operator == "bias" else (addend,)


def _is_product(node: Node) -> bool:
    return isinstance(node.op, ops.MatMul | ops.Conv)


def _addends(expression: Scalar) -> list[Scalar]:
    """The terms of a sum of tensors. `x + 1` is a function of one tensor, and stays whole, as does `x + x`."""
    if isinstance(expression, Call) and expression.name == "add" and _bottleneck(expression) is expression:
        return [addend for operand in expression.arguments for addend in _addends(operand)]
    return [expression]


@lru_cache(maxsize=1 << 12)
def _bottleneck(expression: Scalar) -> Scalar:
    """The smallest subexpression that every use of an argument goes through, as `x + b` is in `gelu(x + b)`."""
    arguments = arguments_in(expression)
    marker = sc.argument(max(arguments) + 1, expression.dtype)
    for inner in sc.walk(expression):
        is_possible = inner.dtype is expression.dtype and arguments_in(inner) == arguments
        if is_possible and arguments_in(with_replaced(expression, inner, marker)) == arguments_in(marker):
            return inner
    return expression


@lru_cache(maxsize=1 << 12)
def _around(expression: Scalar, inner: Scalar) -> Scalar:
    """The expression as a function of its bottleneck."""
    marker = sc.argument(max(arguments_in(expression)) + 1, inner.dtype)
    return with_replaced(with_replaced(expression, inner, marker), marker, sc.argument(0, inner.dtype))
