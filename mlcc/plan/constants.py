"""Tells which products have weights that are known when compiling, so that a template may lay them out as it likes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from mlcc.ir import Builder, Node, ops
from mlcc.ir import index as ix


@dataclass(frozen=True)
class Picked:
    """Weights that data chooses: for each of a product's batches, one matrix of a constant table."""

    table: Node  # [matrices, depth, columns]
    picks: Node  # [batches, 1, 1]

    @property
    def matrices(self) -> int:
        return ix.upper(self.table.shape[0])

    def build(self, builder: Builder) -> Node:
        return builder.add(
            ops.Gather((self.picks.shape[0], *self.table.shape[1:]), (None, 1, 2)), self.table, self.picks
        )


def picked_weights(product: Node) -> Picked | None:
    if not isinstance(product.op, ops.MatMul) or not isinstance((weights := product.inputs[1]).op, ops.Gather):
        return None
    table, picks, *_ = weights.inputs
    source = table.inputs[0] if isinstance(table.op, ops.View) else table
    is_constant = table.array is not None or isinstance(source.op, ops.Unpack)
    is_whole = weights.op.axes == (None, 1, 2) and weights.shape[1:] == table.shape[1:]
    return Picked(table, picks) if is_constant and is_whole and picks.shape == (product.shape[0], 1, 1) else None


def table_of(product: Node) -> Node:
    """A product's weights, or all those that it picks from."""
    picked = picked_weights(product)
    return picked.table if picked else product.inputs[1]


def unpacking_of(product: Node) -> Node | None:
    """The `Unpack` behind a product's weights, if each of its rows is all that one column of the product sums."""
    weights = table_of(product)
    source = weights.inputs[0] if isinstance(weights.op, ops.View) and not weights.op.conditions else weights
    if not isinstance(source.op, ops.Unpack) or source.inputs[1].shape[0] != source.shape[0]:
        return None

    axes, shape = list(ix.axes_of(weights.shape)), list(weights.shape)
    place = weights.op.indices if isinstance(weights.op, ops.View) else tuple(axes)
    if isinstance(product.op, ops.MatMul):
        if not picked_weights(product) and weights.shape[:-2] not in (product.shape[:-2], (1,) * (product.rank - 2)):
            return None
        axes[-2:], shape[-2:] = axes[:-3:-1], shape[:-3:-1]

    depth = shape[-1] if isinstance(product.op, ops.MatMul) else ix.product(shape[1:])
    is_whole = source.shape == (weights.type.elements // depth, depth)
    return source if is_whole and ix.flatten(place, source.shape) == ix.flatten(axes, shape) else None


def weights_form(product: Node) -> Hashable | None:
    """What is equal for products whose weights one kernel can read alike. None if they are not constant."""
    weights = product.inputs[1]
    if picked_weights(product):
        return weights
    if weights.array is not None:
        return weights.type
    unpacking = unpacking_of(product) if isinstance(product.op, ops.MatMul | ops.Conv) else None
    return unpacking and (weights.type, unpacking.op, *(operand.type for operand in unpacking.inputs))
