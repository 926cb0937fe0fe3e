"""Lowers a matrix group to a GEMM or an attention problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mlcc.errors import InternalError
from mlcc.ir import Array, DType, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.ops.windows import read_window
from mlcc.ir.strided import stride_along
from mlcc.ir.types import widen
from mlcc.plan.absorption import Absorption, InMemory
from mlcc.plan.constants import Picked, picked_weights, unpacking_of
from mlcc.plan.inlining import Inliner
from mlcc.plan.storage import Storage, weight_storage
from mlcc.problems import (
    ACCUMULATOR,
    Access,
    AttentionProblem,
    Codes,
    Gemm,
    Image,
    Operand,
    Patches,
    Problem,
    Store,
    Strided,
    Weights,
    extent_of,
)


class MatrixLowering:
    def __init__(self, inliner: Inliner, absorption: Absorption) -> None:
        self.inliner, self.absorption = inliner, absorption
        self.anchor, self.operands = inliner.group.anchor, inliner.group.operands
        self.format = absorption.format
        self.vector = absorption.alignment // self.format.dtype.bytes

    def problem(self) -> Problem:
        if isinstance(self.anchor.op, ops.Attention):
            return self._attention(self.anchor.op)
        return self._convolution(self.anchor.op) if isinstance(self.anchor.op, ops.Conv) else self._matmul()

    def _matmul(self) -> Gemm:
        x, first_right = self.operands
        *batches, rows, columns = self.anchor.shape
        axes = _variables(batch=ix.product(batches), row=rows, column=columns, depth=x.shape[-1])
        batch, row, column, depth = axes
        leading = ix.unflatten(batch, batches)

        def right_operand(product: Node) -> Operand:
            node = first_right if product is self.anchor else product.inputs[1]
            if picked := picked_weights(product):
                return self._picked(product, picked, batch, column, depth)
            if unpacking := unpacking_of(product):
                return self._codes(node, unpacking, batch, column, depth)
            if node.array is None or node.shape[:-2] not in (tuple(batches), (1,) * len(batches)):
                return self._operand(self.inliner.tensor(node)[(*leading, depth, column)], column, depth, is_right=True)
            return self._weights(node.array.reshape(-1, *node.array.shape[-2:]).swapaxes(1, 2), batch, column, depth)

        left = self._operand(self.inliner.tensor(x)[(*leading, row, depth)], row, depth)
        return self._gemm(axes, left, tuple(map(right_operand, self.inliner.group.products)), (*leading, row, column))

    def _convolution(self, op: ops.Conv) -> Gemm:
        x, weights = self.operands[:2]
        pixels = self.anchor.shape[:-1]
        filters = weights.shape[0] // op.groups
        window = weights.shape[1:]  # The taps, then a group's channels.
        axes = _variables(batch=op.groups, row=ix.product(pixels), column=filters, depth=ix.product(window))
        group, row, column, depth = axes
        pixel = ix.unflatten(row, pixels)

        source = self.inliner.element(x, ix.axes_of(x.shape))
        image = Image.of(source, x.shape, op, self.vector) if self._is_in(source, self.format.dtype) else None
        # The depth follows the input's memory, which for an image from outside is channels first.
        unpacking = unpacking_of(self.anchor)
        channels_first = image is None and not unpacking and not _has_adjacent_channels(source, x.shape)
        order = [len(window) - 1, *range(len(window) - 1)] if channels_first else list(range(len(window)))
        digits = ix.unflatten(depth, [window[axis] for axis in order])
        *taps, channel = (digits[order.index(axis)] for axis in range(len(window)))

        element = read_window(self.inliner.tensor(x), op.windows, pixel, taps, group * window[-1] + channel, 0)
        left = self._operand(element, row, depth)
        if left.layout is None:
            patches = None if image else Patches(source, x.shape, op.windows, channels_first=order[0] != 0)
            left = Operand(element, image, patches)

        channel_out = group * filters + column
        if unpacking:
            right = self._codes(weights, unpacking, group, column, depth)
        elif weights.array is None:
            right = self._operand(
                self.inliner.tensor(weights)[(channel_out, *taps, channel)], column, depth, is_right=True
            )
        else:
            ordered = weights.array.transpose(0, *(1 + axis for axis in order))
            right = self._weights(ordered.reshape(op.groups, ix.concrete(filters), -1), group, column, depth)
        return self._gemm(axes, left, (right,), (*pixel, channel_out))

    def _gemm(
        self, axes: Sequence[Index], left: Operand, rights: tuple[Operand, ...], position: Sequence[Index]
    ) -> Gemm:
        batch, row, column, depth = axes
        stores, inliner = self.inliner.stores(position), self.inliner
        moments = self._moments(row, column)
        return Gemm(
            inliner.slots, stores, inliner.is_exact, self.format, batch, row, column, depth, left, rights, moments
        )

    def _moments(self, row: Index, column: Index) -> Store | None:
        inliner = self.inliner
        if (moments := inliner.group.moments) is None:
            return None
        inliner.computed[moments] = None
        storage, value = inliner.memory.source(moments), inliner.element(moments.inputs[0], (row, column))
        offset = storage.offset((0, column // ops.Moments.STRIP, row))
        return Store(inliner.slot(storage.buffer, Access.WRITE), offset, value)

    def _attention(self, op: ops.Attention) -> AttentionProblem:
        inliner = self.inliner
        q, k, v, *extras = map(inliner.tensor, self.operands)
        *batches, rows, columns = self.anchor.shape
        batch, query, key, depth, column = _variables(
            batch=ix.product(batches), query=rows, key=k.shape[-2], depth=k.shape[-1], column=columns
        )
        leading = ix.unflatten(batch, batches)

        def operand(position: int, tensor: ops.Tensor, outer: Index, inner: Index) -> Operand:
            element = tensor[(*leading, outer, inner)]
            if not isinstance(self.absorption.operands[position], InMemory):
                return Operand(element)
            matrix = self._operand(element, outer, inner)
            if matrix.layout is None:
                raise InternalError(f"fusion left an operand of {list(self.anchor.origins)} unaddressable")
            return matrix

        queries, keys, values = operand(0, q, query, depth), operand(1, k, key, depth), operand(2, v, key, column)
        score = sc.apply(op.score, [ACCUMULATOR, *(extra[(*leading, query, key)] for extra in extras)])
        stores = inliner.stores((*leading, query, column))
        return AttentionProblem(
            inliner.slots, stores, inliner.is_exact, self.format,
            batch, query, key, depth, column,
            queries, keys, values, score, op.zero_nan_weights,
        )  # fmt: skip

    # ---- Operands ----

    def _picked(self, product: Node, picked: Picked, batch: Index, column: Index, depth: Index) -> Operand:
        pick = sc.lookup(self.inliner.tensor(picked.picks)[batch, 0, 0], picked.matrices)
        self.inliner.computed[product.inputs[1]] = None
        if unpacking := unpacking_of(product):
            operand = self._codes(picked.table, unpacking, pick, column, depth)
        elif picked.table.array is not None:
            operand = self._weights(picked.table.array.swapaxes(1, 2), pick, column, depth)
        else:
            return Operand(self.inliner.tensor(picked.table)[pick, depth, column])
        return replace(operand, layout=replace(cast(Weights | Codes, operand.layout), pick=pick))

    def _weights(self, array: Array, batch: Index, column: Index, depth: Index) -> Operand:
        storage = weight_storage(array.astype(self.format.right_dtype.numpy, copy=False))
        is_batched = len(array) > 1
        element = self.inliner.load(storage, (batch if is_batched else 0, column, depth))
        return Operand(element, Weights(self.inliner.slot(storage.buffer), is_batched))

    def _codes(self, weights: Node, unpacking: Node, batch: Index, column: Index, depth: Index) -> Operand:
        inliner, op, columns = self.inliner, cast(ops.Unpack, unpacking.op), ix.upper(extent_of(column))
        codes, parameters, *codebook = (np.asarray(operand.array) for operand in unpacking.inputs)
        arrays = [x.reshape(-1, columns, *x.shape[1:]) for x in (codes, _narrowed(parameters, self.format.dtype))]
        storages = [weight_storage(array) for array in (*arrays, *codebook)]
        is_batched = len(codes) > columns

        def tensor(storage: Storage, *leading: Index) -> ops.Tensor:
            stored = TensorType(storage.buffer.dtype, storage.shape[len(leading) :])
            return ops.Tensor(stored, lambda at: inliner.load(storage, (*leading, *at)))

        matrices = [tensor(storage, batch if is_batched else 0) for storage in storages[:2]]
        element = op.element([*matrices, *map(tensor, storages[2:])], (column, depth))
        inliner.computed.update(dict.fromkeys((unpacking, weights)))
        slots = [inliner.slot(storage.buffer) for storage in storages]
        has_zero = parameters.shape[-1] == 2
        return Operand(element, Codes(slots[0], is_batched, op, slots[1], has_zero, slots[2] if codebook else None))

    def _operand(self, element: sc.Scalar, outer: Index, depth: Index, *, is_right: bool = False) -> Operand:
        is_in_format = self._is_in(element, self.format.right_dtype if is_right else self.format.dtype)
        return Operand(element, Strided.of(element, outer, depth, self.vector) if is_in_format else None)

    def _is_in(self, element: sc.Scalar, dtype: DType) -> bool:
        """Whether it is a load that needs no converting."""
        return isinstance(element, sc.Load) and self.inliner.slots[element.buffer].dtype is dtype


def _narrowed(parameters: Array, dtype: DType) -> Array:
    """Scales and zero points in the type of their weights, if that leaves the error of a rounded weight."""
    with np.errstate(over="ignore"):
        narrow = parameters.astype(dtype.numpy)
    scales, zeros = widen(parameters[..., 0]), widen(parameters[..., 1:])
    allowed = 2.0 ** (-8 if dtype is DType.BFLOAT16 else -11) * np.maximum(np.abs(scales), np.abs(scales).mean())
    is_close = (np.abs(widen(narrow[..., 0]) - scales) <= allowed).all() and (narrow[..., 1:] == zeros).all()
    return narrow if is_close else widen(parameters)


def _has_adjacent_channels(element: sc.Scalar, shape: ix.Shape) -> bool:
    *pixel, channel = ix.axes_of(shape)
    loads = [node for node in sc.walk(element) if isinstance(node, sc.Load) and node.depends_on(*pixel)]
    along = [stride_along(load.offset, channel) for load in loads]
    return all(linear is not None and linear[1] in (0, 1) for linear in along)


def _variables(**extents: ix.Dim) -> list[Index]:
    return [ix.variable(name, extent) for name, extent in extents.items()]
