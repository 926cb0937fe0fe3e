"""Tells which products have weights that are known when compiling, so that a template may lay them out as it likes."""

from __future__ import annotations

from collections.abc import Hashable

from mlcc.ir import Node, ops
from mlcc.ir import index as ix


def unpacking_of(product: Node) -> Node | None:
    """The `Unpack` behind a product's weights, if each of its rows is all that one column of the product sums."""
    weights = product.inputs[1]
    source = weights.inputs[0] if isinstance(weights.op, ops.View) and not weights.op.conditions else weights
    if not isinstance(source.op, ops.Unpack) or source.inputs[1].shape[0] != source.shape[0]:
        return None

    axes, shape = list(ix.axes_of(weights.shape)), list(weights.shape)
    place = weights.op.indices if isinstance(weights.op, ops.View) else tuple(axes)
    if isinstance(product.op, ops.MatMul):
        if weights.shape[:-2] not in (product.shape[:-2], (1,) * (product.rank - 2)):
            return None
        axes[-2:], shape[-2:] = axes[:-3:-1], shape[:-3:-1]

    depth = shape[-1] if isinstance(product.op, ops.MatMul) else ix.product(shape[1:])
    is_whole = source.shape == (weights.type.elements // depth, depth)
    return source if is_whole and ix.flatten(place, source.shape) == ix.flatten(axes, shape) else None


def weights_form(product: Node) -> Hashable | None:
    """What is equal for products whose weights one kernel can read alike. None if they are not constant."""
    weights = product.inputs[1]
    if weights.array is not None:
        return weights.type
    unpacking = unpacking_of(product) if isinstance(product.op, ops.MatMul | ops.Conv) else None
    return unpacking and (weights.type, unpacking.op, *(operand.type for operand in unpacking.inputs))
