"""What the matrix templates can take: which nodes they compute, and which operands they can copy in bulk."""

from __future__ import annotations

from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.groups import VECTOR_BYTES
from mlcc.ir.strided import stride_along


def is_matrix_work(node: Node) -> bool:
    """Whether a matrix template computes the node. Any other is a loop nest over its element formula."""
    if not isinstance(node.op, ops.MatMul | ops.Conv | ops.Attention):
        return False
    is_depthwise = isinstance(node.op, ops.Conv) and node.op.groups > 1 and node.inputs[1].shape[-1] == 1
    is_empty = any(0 in one.shape for one in (node, *node.inputs))
    return node.dtype.arithmetic is DType.FLOAT32 and not is_depthwise and not is_empty


def is_pointwise(conv: ops.Conv) -> bool:
    return conv.groups == 1 and all(window == ops.Window(1, dilation=window.dilation) for window in conv.windows)


def has_aligned_channels(node: Node) -> bool:
    """Whether a convolution reads whole vectors from each pixel. Three-channel images do not."""
    x, weights = node.inputs[:2]
    return ix.divides(VECTOR_BYTES, weights.shape[-1] * x.dtype.bytes)


def is_addressable(operand: Node, source: Node, anchor: Node) -> bool:
    """Whether `operand`, which is `source` or a view of it, is a strided matrix or image if `source` is dense."""
    axes = ix.axes_of(operand.shape)
    if operand is source:
        address = ix.flatten(axes, source.shape)
    elif isinstance(operand.op, ops.View) and not operand.op.conditions:
        address = ix.flatten(operand.op.indices, source.shape)
    else:
        return False
    strides = []
    for axis in axes if isinstance(anchor.op, ops.Conv) else axes[-2:]:
        if (linear := stride_along(address, axis)) is None:
            return False
        address, stride = linear
        if axis != 0:
            strides.append(stride)
    # Attention and images need adjacent depth. A product can take a transposed operand.
    adjacent = [-1, 0] if isinstance(anchor.op, ops.MatMul) else [-1]
    unit = next((place for place in adjacent if strides and strides[place] == 1), None)
    if unit is not None and (axes[-1] != 0 or isinstance(anchor.op, ops.MatMul)):
        del strides[unit]
    elif axes[-1] != 0:
        return False
    vector = VECTOR_BYTES // operand.dtype.bytes
    forwards = all(ix.never_negative(stride) and stride != 0 for stride in strides)
    return forwards and ix.never_negative(address) and all(ix.divides(vector, one) for one in (address, *strides))
