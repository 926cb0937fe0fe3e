"""Treats a convolution and a matrix product by constant weights alike: each is one filter per output channel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlcc.ir import Array, Builder, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.replaceable import may_change
from mlcc.ir.scalar import Call, Scalar
from mlcc.ir.types import widen
from mlcc.passes.common.algebra import arguments_in, calls_in
from mlcc.passes.common.scaling import may_fold

PRODUCTS = (ops.MatMul, ops.Conv, ops.Attention, ops.Recurrence)


def multiplies_codes(node: Node) -> bool:
    """Whether it is a product of bytes or of float8, whose sums are far larger than the values that they stand for."""
    return isinstance(node.op, ops.MatMul | ops.Conv) and node.dtype.bytes > 1 == node.inputs[0].dtype.bytes


def matrix_operands(node: Node) -> tuple[Node, ...]:
    """The inputs that are multiplied in the precision's format. A node that is not a product has none."""
    if isinstance(node.op, ops.Recurrence):
        return node.inputs[:1]  # The states that its weights multiply never leave the kernel.
    if isinstance(node.op, ops.Attention):
        return node.inputs[:3]
    return node.inputs[:2] if isinstance(node.op, PRODUCTS) else ()


@dataclass(frozen=True)
class Layer:
    """A product by constant weights, plus a bias for each channel of its last axis."""

    product: Node
    weights: Array
    bias: Array | None

    @staticmethod
    def of(node: Node) -> Layer | None:
        if not isinstance(node.op, ops.MatMul | ops.Conv) or not node.dtype.is_float or multiplies_codes(node):
            return None
        arrays = [operand.array for operand in node.inputs[1:] if operand.array is not None and operand.array.size]
        if len(arrays) != len(node.inputs) - 1:
            return None
        return Layer(node, arrays[0], widen(arrays[1]) if arrays[1:] else None)

    @property
    def filter_axis(self) -> int:
        """The axis of the weights that runs over output channels."""
        return 0 if isinstance(self.product.op, ops.Conv) else self.weights.ndim - 1

    @property
    def filters(self) -> int:
        return int(self.weights.shape[self.filter_axis])

    def followed_by(self, affine: Affine, dead: Array | None = None) -> Layer | None:
        """The layer that also scales and shifts, unless its weights or bias would leave their range.

        The weights of `dead` filters may underflow. It changes no array.
        """
        weights = self.weights
        wide = self.product.dtype.arithmetic.numpy
        scale, shift = np.broadcast_to(affine.scale, self.filters), np.broadcast_to(affine.shift, self.filters)
        with np.errstate(all="ignore"):
            bias = (shift if self.bias is None else self.bias * scale + shift).astype(wide)
            if not affine.is_shift:
                if not may_fold(weights, self.filter_axis, scale, dead):
                    return None
                shape = [self.filters if axis == self.filter_axis else 1 for axis in range(weights.ndim)]
                weights = (widen(weights) * scale.astype(wide).reshape(shape)).astype(weights.dtype, copy=False)
                if not np.isfinite(weights).all():
                    return None

        if not np.isfinite(bias).all():
            return None
        return Layer(self.product, weights, bias if bias.any() or may_change(bias) else None)

    def build(self, builder: Builder, x: Node) -> Node:
        """Applies the layer to `x`. A convolution takes its bias as an input, and a matrix product adds it after."""
        op, weights, dtype = self.product.op, self.product.inputs[1], self.product.dtype
        if weights.array is not self.weights:
            weights = builder.constant(self.weights)
        if self.bias is None:
            return builder.add(op, x, weights, dtype=dtype)
        if isinstance(op, ops.Conv):
            return builder.add(op, x, weights, builder.constant(self.bias), dtype=dtype)
        bias = builder.constant(self.bias.reshape(*[1] * (x.rank - 1), -1))
        product = builder.add(op, x, weights, dtype=dtype)
        return builder.map(lambda value, shift: value + shift, product, bias, dtype=dtype)


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, with one value for each channel or one for all."""

    scale: Array
    shift: Array
    may_scale: bool = False  # Its scale comes from weights that may be replaced.

    @staticmethod
    def identity() -> Affine:
        return Affine(np.ones(1), np.zeros(1))

    @property
    def is_shift(self) -> bool:
        return not self.may_scale and bool((self.scale == 1).all())

    def then(self, later: Affine) -> Affine:
        with np.errstate(all="ignore"):
            shift = self.shift * later.scale + later.shift
            return Affine(self.scale * later.scale, shift, self.may_scale or later.may_scale)


def affine_steps(node: Node, position: int) -> Iterator[tuple[Scalar, Affine]]:
    """The scales and shifts by channel that an elementwise node applies to an input before all else, one at a time.

    Each comes as the subexpression that every use of the input goes through, and the whole map up to it.
    """
    if not isinstance(node.op, ops.Elementwise) or node.inputs.count(node.inputs[position]) != 1:
        return
    readers: defaultdict[Scalar, list[Call]] = defaultdict(list)
    for call in calls_in(node.op.expression):
        for operand in call.arguments:
            readers[operand].append(call)
    reached, affine = sc.argument(position, node.inputs[position].dtype), Affine.identity()
    while len(readers[reached]) == 1 and (step := _affine_step(node, readers[reached][0], reached)):
        reached, affine = readers[reached][0], affine.then(step)
        yield reached, affine


def _affine_step(node: Node, call: Call, x: Scalar) -> Affine | None:
    if call.name not in ("add", "subtract", "multiply", "divide"):
        return None
    comes_first = call.arguments[0] is x
    other = _by_channel(node, call.arguments[1 if comes_first else 0])
    if other is None:
        return None

    ones, zeros = np.ones(1), np.zeros(1)
    match call.name:
        case "add":
            return Affine(ones, other)
        case "subtract":
            return Affine(ones, -other) if comes_first else Affine(-ones, other)
        case "multiply":
            return Affine(other, zeros, may_change(other))
    return Affine(1 / other, zeros, may_change(other)) if comes_first and other.all() else None


def _by_channel(node: Node, value: Scalar) -> Array | None:
    """The values of a subexpression, if it is constant and changes along the last axis at most."""
    arguments: list[Array] = [np.zeros(())] * len(node.inputs)
    for position in arguments_in(value):
        array = node.inputs[position].array
        if array is None or array.size != array.shape[-1]:
            return None
        arguments[position] = array.reshape(-1)
    return None if value.leaves else Evaluator(arguments=arguments).scalar(value).astype(np.float64).reshape(-1)


def expands(node: Node) -> bool:
    """Whether it is a matrix product with more results than operands, as long attention's scores are."""
    sizes = [ix.concrete(x.type.elements) for x in (node, *node.inputs)]
    return isinstance(node.op, ops.MatMul) and sizes[0] > sum(sizes[1:])
