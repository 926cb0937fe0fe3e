"""Builds graphs with NumPy-like calls. Axes may be negative."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.graph import Graph, Node
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import broadcast_shapes, replaced
from mlcc.ir.residency import keep
from mlcc.ir.types import Array, DType, TensorType


def normalise_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a shape of rank {rank}")
    return axis % rank


class Builder:
    """Collects nodes. Each new one is credited to `origins`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[str, Node] = {}
        self.origins: tuple[str, ...] = ()

    def add(self, op: ops.Op, *inputs: Node, dtype: DType | None = None) -> Node:
        """Applies an operator. `dtype` stores a float result in another type than the inferred one."""
        inferred = op.infer([operand.type for operand in inputs])
        node = Node(op, inputs, TensorType(dtype or inferred.dtype, inferred.shape), self.origins)
        self.nodes.append(node)
        return node

    def finish(self, outputs: Mapping[str, Node]) -> Graph:
        return Graph(dict(self.inputs), dict(outputs), tuple(self.nodes))

    # ---- Sources ----

    def input(self, name: str, dtype: DType, shape: Sequence[Dim], default: Array | None = None) -> Node:
        self.inputs[name] = self.add(ops.Input(name, TensorType(dtype, tuple(shape)), default))
        return self.inputs[name]

    def constant(self, value: ArrayLike, dtype: DType | None = None) -> Node:
        return self.add(ops.Constant(keep(np.asarray(value, dtype.numpy if dtype else None))))

    def generate(self, shape: Sequence[Dim], formula: Callable[..., sc.Scalar], dtype: DType | None = None) -> Node:
        """`formula` takes one index for each axis."""
        return self.add(ops.Generate(tuple(shape), formula(*ix.axes_of(shape))), dtype=dtype)

    def full(self, shape: Sequence[Dim], value: sc.Number, dtype: DType) -> Node:
        return self.generate(shape, lambda *_: sc.literal(value, dtype), dtype)

    # ---- Arithmetic ----

    def map(self, formula: Callable[..., sc.Scalar], *inputs: Node, dtype: DType | None = None) -> Node:
        """Applies a formula of scalars elementwise, broadcasting as NumPy does."""
        rank = max(operand.rank for operand in inputs)
        expression = formula(*(sc.argument(position, operand.dtype) for position, operand in enumerate(inputs)))
        return self.add(
            ops.Elementwise(expression), *(self.with_rank(operand, rank) for operand in inputs), dtype=dtype
        )

    def call(self, primitive: str, *inputs: Node) -> Node:
        return self.map(lambda *arguments: sc.call(primitive, *arguments), *inputs)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.map(lambda value: sc.cast(value, dtype), x, dtype=dtype)

    def reduce(self, combine: str, x: Node, axes: Iterable[int]) -> Node:
        """The axes stay, with size 1, and the result has the arithmetic type."""
        return self.add(ops.Reduce(combine, tuple(sorted({normalise_axis(axis, x.rank) for axis in axes}))), x)

    def softmax(self, x: Node, axes: Sequence[int] = (-1,)) -> Node:
        top = self.reduce("maximum", x, axes)
        powers = self.map(lambda value, most: sc.call("exp", value - most), x, top, dtype=x.dtype.arithmetic)
        return self.map(lambda power, total: power / total, powers, self.reduce("add", powers, axes), dtype=x.dtype)

    def unfused_attention(self, op: ops.Attention, operands: Sequence[Node], dtype: DType) -> Node:
        """Two products, with the scores in memory between them."""
        queries, keys, values, *extras = operands
        dots = self.add(ops.MatMul(), queries, self.move_axis(keys, -1, -2), dtype=dtype.arithmetic)
        weights = self.softmax(self.add(ops.Elementwise(op.score), dots, *extras, dtype=dots.dtype))
        if op.zero_nan_weights:
            weights = self.map(lambda weight: sc.where(sc.call("is_nan", weight), 0, weight), weights)
        return self.add(ops.MatMul(), self.cast(weights, values.dtype), values, dtype=dtype)

    def matmul(self, left: Node, right: Node, *, byte_block: int = 0) -> Node:
        """NumPy's `matmul`. A stack of matrices times one matrix becomes one tall product."""
        if left.rank == 0 or right.rank == 0:
            raise ShapeError("a matrix product needs at least one dimension", found=f"{left.type} times {right.type}")
        if right.rank == 1:
            return self.squeeze(self.matmul(left, self.unsqueeze(right, [1])), [-1])
        if left.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(left, [0]), right), [-2])
        rank = max(left.rank, right.rank)
        left, right = self.with_rank(left, rank), self.with_rank(right, rank)
        if ix.product(right.shape[:-2]) != 1:
            return self.add(ops.MatMul(), left, right)
        rows = self.reshape(left, (ix.product(left.shape[:-1]), left.shape[-1]))
        tall = self.add(ops.MatMul(byte_block), rows, self.reshape(right, right.shape[-2:]))
        return self.reshape(tall, (*left.shape[:-1], right.shape[-1]))

    # ---- Index maps ----

    def view(
        self,
        x: Node,
        shape: Sequence[Dim],
        source: Callable[..., Iterable[Index]],
        inside: Callable[..., Iterable[Index]] = lambda *_: (),
        fill: sc.Number = 0,
    ) -> Node:
        """`source` maps a result index to one of `x`. Where an index from `inside` is negative, `fill` is used."""
        axes = ix.axes_of(shape)
        indices = [0 if extent == 1 else position for position, extent in zip(source(*axes), x.shape, strict=True)]
        return self.apply_view(ops.View.create(shape, indices, inside(*axes), sc.literal(fill, x.dtype)), x)

    def apply_view(self, view: ops.View, x: Node) -> Node:
        """Adds the view, unless it changes nothing."""
        return x if view.shape == x.shape and view.is_reshape_of(x.shape) else self.add(view, x)

    def reshape(self, x: Node, shape: Sequence[Dim]) -> Node:
        if tuple(shape) == x.shape:
            return x
        if ix.product(shape) != x.type.elements:
            raise ShapeError(f"{x.type} cannot take the shape {list(shape)}: the numbers of elements differ")
        return self.view(x, shape, lambda *index: ix.unflatten(ix.flatten(index, shape), x.shape))

    def with_rank(self, x: Node, rank: int) -> Node:
        """Adds leading axes of size 1."""
        return self.unsqueeze(x, range(rank - x.rank)) if rank > x.rank else x

    def unsqueeze(self, x: Node, axes: Sequence[int]) -> Node:
        """`axes` are the places of the new axes in the result."""
        rank = x.rank + len(axes)
        added, old = {normalise_axis(axis, rank) for axis in axes}, iter(x.shape)
        if len(added) != len(axes):
            raise ShapeError(f"the axes {list(axes)} repeat")
        shape = [1 if axis in added else next(old) for axis in range(rank)]
        return self.view(x, shape, lambda *index: (at for axis, at in enumerate(index) if axis not in added))

    def squeeze(self, x: Node, axes: Iterable[int]) -> Node:
        dropped = {normalise_axis(axis, x.rank) for axis in axes}
        return self.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        axes = [normalise_axis(axis, x.rank) for axis in order]
        if sorted(axes) != list(range(x.rank)):
            raise ShapeError(f"{list(order)} is not an order of the dimensions of {x.type}")
        shape = [x.shape[axis] for axis in axes]
        return self.view(x, shape, lambda *index: (index[axes.index(axis)] for axis in range(x.rank)))

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = [axis for axis in range(x.rank) if axis != normalise_axis(source, x.rank)]
        order.insert(normalise_axis(destination, x.rank), source)
        return self.transpose(x, order)

    def broadcast(self, x: Node, shape: Sequence[Dim]) -> Node:
        """Stretches `x` to its common shape with `shape`."""
        x = self.with_rank(x, len(shape))
        common = broadcast_shapes(x.shape, (1,) * (x.rank - len(shape)) + tuple(shape))
        return self.view(x, common, lambda *index: index)

    def slice(self, x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
        """`length` elements from `start` on, all of which must exist."""
        axis = normalise_axis(axis, x.rank)
        shape = replaced(x.shape, axis, length)
        return self.view(x, shape, lambda *index: replaced(index, axis, start + index[axis] * step))

    def pad(self, x: Node, pads: Sequence[tuple[Dim, Dim]], fill: sc.Number = 0) -> Node:
        """Adds `(before, after)` elements to each axis; a negative number crops."""

        def source(*index: Index) -> list[Index]:
            return [position - before for position, (before, _) in zip(index, pads, strict=True)]

        def inside(*index: Index) -> list[Index]:
            return [side for pair in zip(source(*index), x.shape, strict=True) for side in sc.in_range(*pair)]

        shape = [before + extent + after for extent, (before, after) in zip(x.shape, pads, strict=True)]
        return self.view(x, shape, source, inside, fill)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.add(ops.Concat(normalise_axis(axis, parts[0].rank)), *parts)

    def take(self, x: Node, indices: Node, axis: int) -> Node:
        """NumPy's `take`: the indices' axes replace `axis`."""
        axis = normalise_axis(axis, x.rank)
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        after = range(axis + indices.rank, len(shape))
        spread = self.unsqueeze(indices, [*range(axis), *after])
        return self.add(ops.Gather(shape, (*range(axis), None, *after)), x, spread)

    def take_along(self, x: Node, indices: Node, axis: int) -> Node:
        """NumPy's `take_along_axis`, without broadcasting."""
        axis = normalise_axis(axis, x.rank)
        followed = tuple(None if other == axis else other for other in range(x.rank))
        return self.add(ops.Gather(indices.shape, followed), x, indices)
