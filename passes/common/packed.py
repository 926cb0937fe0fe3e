"""Recognises packed weights, and joins them without unpacking, so that sibling products can become one."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from mlcc.ir import Builder, Node, ops
from mlcc.passes.common import views


def is_packed(weights: Node) -> bool:
    return isinstance((weights.inputs[0] if isinstance(weights.op, ops.View) else weights).op, ops.Unpack)


def encoding_of(weights: Node) -> Hashable | None:
    """What is equal for packed matrices whose columns can be joined. None for any other node."""
    if weights.op == ops.Concat(1):
        encodings = set(map(encoding_of, weights.inputs))
        return encodings.pop() if len(encodings) == 1 else None
    if not is_packed(weights) or weights.op != views.transposition(weights.inputs[0].shape, (1, 0)):
        return None

    (unpacking,) = weights.inputs
    codes, parameters, *codebook = (np.asarray(operand.array) for operand in unpacking.inputs)
    if len(parameters) != len(codes):
        return None
    return unpacking.op, codes.dtype, parameters.dtype, parameters.shape[-1], *(x.tobytes() for x in codebook)


def joined_columns(builder: Builder, concat: Node) -> Node | None:
    """A concatenation of packed matrices as one packed matrix."""
    if not all(map(is_packed, concat.inputs)) or encoding_of(concat) is None:
        return None
    first, *_ = parts = [operand.inputs[0] for operand in concat.inputs]
    arrays = (np.concatenate([np.asarray(part.inputs[position].array) for part in parts]) for position in (0, 1))
    whole = builder.add(first.op, *map(builder.constant, arrays), *first.inputs[2:], dtype=first.dtype)
    return builder.move_axis(whole, 0, 1)
