"""Lowers matrix products, convolutions and attention to the problems that the matrix templates solve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields

from mlcc.errors import InternalError
from mlcc.ir import Array, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.groups import VECTOR_BYTES
from mlcc.ir.index import Index
from mlcc.ir.ops.windows import read_window
from mlcc.ir.strided import stride_along
from mlcc.plan.inlining import Inliner
from mlcc.plan.problems import (
    ACCUMULATOR,
    AttentionProblem,
    DecodeAttention,
    Format,
    FusedProduct,
    Image,
    Operand,
    Patches,
    Problem,
    Product,
    Strided,
    Weights,
    extent_of,
)
from mlcc.plan.storage import weight_storage


class MatrixLowering:
    def __init__(self, inliner: Inliner, exact: bool) -> None:
        self.inliner, self.exact = inliner, exact
        self.anchor, self.operands = inliner.group.anchor, inliner.group.operands
        halves = {DType.FLOAT16: Format.FLOAT16, DType.BFLOAT16: Format.BFLOAT16}
        left, right = (one.dtype for one in self.operands[:2])
        self.format = halves[left] if left is right and left.is_half else Format.FLOAT32 if exact else Format.TFLOAT32
        self.vector = VECTOR_BYTES // self.format.dtype.bytes

    def problem(self) -> Problem:
        if isinstance(self.anchor.op, ops.Attention):
            return self._attention(self.anchor.op)
        return self._convolution(self.anchor.op) if isinstance(self.anchor.op, ops.Conv) else self._matmul()

    def _matmul(self) -> Product:
        left, right = self.operands
        *batches, rows, columns = self.anchor.shape
        batch, row, column, depth = _variables(
            batch=ix.product(batches), row=rows, column=columns, depth=left.shape[-1]
        )
        leading = ix.unflatten(batch, batches)
        first = self._operand(self.inliner.tensor(left)[(*leading, row, depth)], row, depth)

        def matrix(node: Node) -> Operand:
            if node.array is None or node.shape[:-2] not in (tuple(batches), (1,) * len(batches)):
                return self._operand(self.inliner.tensor(node)[(*leading, depth, column)], column, depth)
            return self._weights(node.array.reshape(-1, *node.array.shape[-2:]).swapaxes(1, 2), batch, column, depth)

        group, second = self.inliner.group, matrix(right)
        sibling = matrix(group.sibling.inputs[1]) if group.sibling else None
        product = self._product((*leading, row, column), batch, row, column, depth, first, second)
        if not sibling and not any(isinstance(one, sc.Reduction) for one in sc.walk(first.element)):
            return product
        return FusedProduct(**{one.name: getattr(product, one.name) for one in fields(product)}, sibling=sibling)

    def _convolution(self, op: ops.Conv) -> Product:
        x, weights = self.operands[:2]
        pixels, filters, inner = self.anchor.shape[:-1], weights.shape[0] // op.groups, weights.shape[1:]
        batch, row, column, depth = _variables(
            batch=op.groups, row=ix.product(pixels), column=filters, depth=ix.product(inner)
        )
        pixel, image = ix.unflatten(row, pixels), self._image(x, op)
        # A gather's depth follows the input's memory, which for an image from outside is channels first.
        order = list(range(len(inner)))
        if image is None and not self._has_adjacent_channels(x):
            order = order[-1:] + order[:-1]
        digits = ix.unflatten(depth, [inner[axis] for axis in order])
        *taps, channel = (digits[order.index(axis)] for axis in range(len(inner)))
        element = read_window(self.inliner.tensor(x), op.windows, pixel, taps, batch * inner[-1] + channel, 0)
        first = self._operand(element, row, depth)
        if first.layout is None:
            patches = Patches(self.inliner.element(x, ix.axes_of(x.shape)), x.shape, op.windows, order[0] != 0)
            first = Operand(element, image, None if image else patches)
        if weights.array is not None:
            ordered = weights.array.transpose(0, *(1 + axis for axis in order))
            second = self._weights(ordered.reshape(op.groups, ix.concrete(filters), -1), batch, column, depth)
        else:
            second = self._operand(
                self.inliner.tensor(weights)[(batch * filters + column, *taps, channel)], column, depth
            )
        return self._product((*pixel, batch * filters + column), batch, row, column, depth, first, second)

    def _attention(self, op: ops.Attention) -> AttentionProblem | DecodeAttention:
        queries, keys, values, *extras = map(self.inliner.tensor, self.operands)
        *batches, rows, columns = self.anchor.shape
        batch, query, key, depth, column = _variables(
            batch=ix.product(batches), query=rows, key=keys.shape[-2], depth=keys.shape[-1], column=columns
        )
        leading = ix.unflatten(batch, batches)

        def matrix(element: sc.Scalar, outer: Index, inner: Index) -> Strided:
            layout = self._strided(element, outer, inner)
            if layout is None or layout.depth_stride != 1:
                raise InternalError(f"fusion left an operand of {list(self.anchor.origins)} unaddressable")
            return layout

        q, k, v = queries[(*leading, query, depth)], keys[(*leading, key, depth)], values[(*leading, key, column)]
        score = sc.apply(op.score, [ACCUMULATOR, *(extra[(*leading, query, key)] for extra in extras)])
        stores = self.inliner.stores((*leading, query, column))
        common, variables = (
            (tuple(self.inliner.buffers.values()), stores, self.exact),
            (batch, query, key, depth, column),
        )
        if self.inliner.group.decodes:
            return DecodeAttention(*common, *variables, q, k, v, score, op.zero_nan_weights)
        matrices = matrix(q, query, depth), matrix(k, key, depth), matrix(v, key, column)
        return AttentionProblem(*common, self.format, *variables, *matrices, score, op.zero_nan_weights)

    def _product(
        self, position: tuple[Index, ...], batch: Index, row: Index, column: Index, depth: Index, *operands: Operand
    ) -> Product:
        stores = self.inliner.stores(position)
        slots = tuple(self.inliner.buffers.values())
        return Product(slots, stores, self.exact, self.format, batch, row, column, depth, operands[0], operands[1])

    # ---- Operands ----

    def _weights(self, array: Array, batch: Index, column: Index, depth: Index) -> Operand:
        storage, batched = weight_storage(array.astype(self.format.dtype.numpy, copy=False)), len(array) > 1
        element = self.inliner.load(storage, (batch if batched else 0, column, depth))
        return Operand(element, Weights(self.inliner.slot(storage.buffer), batched))

    def _operand(self, element: sc.Scalar, outer: Index, depth: Index) -> Operand:
        return Operand(element, self._strided(element, outer, depth))

    def _plain_load(self, element: sc.Scalar) -> sc.Load | None:
        if not isinstance(element, sc.Load) or element.mask or sc.lookups_in(element):
            return None
        return element if list(self.inliner.buffers)[element.buffer].dtype is self.format.dtype else None

    def _is_aligned(self, start: Index, *strides: Index) -> bool:
        forwards = ix.never_negative(start) and all(ix.never_negative(one) and one != 0 for one in strides)
        return forwards and all(ix.divides(self.vector, one) for one in (start, *strides))

    def _strided(self, element: sc.Scalar, outer: Index, depth: Index) -> Strided | None:
        load = self._plain_load(element)
        linear = load and _linear(load.offset, (outer, depth))
        if not load or not linear:
            return None
        start, (outer_stride, depth_stride) = linear
        # An axis of extent 1 has no stride of its own, so it gets the one that suits.
        spare: Callable[[Index], Index] = lambda other: ix.round_up(ix.upper(extent_of(other)), self.vector)  # noqa: E731
        if depth == 0:
            depth_stride = spare(outer) if outer_stride == 1 else 1
        if outer == 0:
            outer_stride = spare(depth) if depth_stride == 1 else 1
        pitch = outer_stride if depth_stride == 1 else depth_stride if outer_stride == 1 else 0
        return Strided(load.buffer, start, outer_stride, depth_stride) if self._is_aligned(start, pitch) else None

    def _image(self, x: Node, op: ops.Conv) -> Image | None:
        axes = ix.axes_of(x.shape)
        load = self._plain_load(self.inliner.element(x, axes))
        linear = load and _linear(load.offset, axes)
        if not load or not linear or linear[1][-1] != 1:
            return None
        start, strides = linear
        for axis in reversed(range(x.rank - 1)):
            if x.shape[axis] == 1:
                strides[axis] = strides[axis + 1] * x.shape[axis + 1]
        aligned = self._is_aligned(start, x.shape[-1] // op.groups, *strides[:-1])
        return Image(load.buffer, start, x.shape, tuple(strides), op.windows) if aligned else None

    def _has_adjacent_channels(self, x: Node) -> bool:
        axes = ix.axes_of(x.shape)
        loads = [one for one in sc.walk(self.inliner.element(x, axes)) if isinstance(one, sc.Load)]
        along = [stride_along(load.offset, axes[-1]) for load in loads if load.depends_on(*axes[:-1])]
        return all(linear is not None and linear[1] in (0, 1) for linear in along)


def _variables(**extents: ix.Dim) -> list[Index]:
    return [ix.variable(name, extent) for name, extent in extents.items()]


def _linear(address: Index, variables: tuple[Index, ...]) -> tuple[Index, list[ix.Dim]] | None:
    """The address as a start plus a stride for each variable."""
    strides = []
    for variable in variables:
        if (linear := stride_along(address, variable)) is None:
            return None
        address = linear[0]
        strides.append(linear[1])
    return address, strides
