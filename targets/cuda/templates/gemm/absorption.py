"""What the tiled GEMMs tell fusion: which operands they copy in bulk, and which they evaluate element by element."""

from __future__ import annotations

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.absorption import Absorption, InMemory, Prologue
from mlcc.plan.constants import weights_form
from mlcc.problems import Format, Image, Strided
from mlcc.targets.cuda.templates.base import VECTOR_BYTES
from mlcc.targets.cuda.templates.gemm.tiled import FEW_ROWS, STEM_CHANNELS

PER_TILE = Prologue(most_cost=12)  # Every tile that needs an element evaluates it again.
PER_RESULT = Prologue(most_cost=24)  # A bias or a mask.

_MOST_EXACT_DEPTH = 2**24 // (255 * 128)  # Float32 holds every sum of so many products of bytes.


def gemm_absorption(node: Node, format: Format, tile_depth: int = 1) -> Absorption | None:
    if isinstance(node.op, ops.MatMul):
        left, right = node.inputs
        transposes = format.dtype.bytes > 1  # Neither ldmatrix nor wgmma transposes bytes.
        is_copied = weights_form(node) is None and transposes
        operands = [in_memory(left, may_be_transposed=transposes), in_memory(right) if is_copied else PER_TILE]
    elif isinstance(node.op, ops.Conv) and not _is_depthwise(node, node.op):
        operands = [_convolved(node, node.op), PER_TILE, *(PER_RESULT for _ in node.inputs[2:])]
        is_shallow = ix.upper(ix.product(node.inputs[1].shape[1:])) <= _MOST_EXACT_DEPTH
        if format.dtype.bytes == 1 and operands[0] is PER_TILE and is_shallow:
            format = Format.FLOAT16  # Which holds every code, and which the stem template multiplies.
    else:
        return None
    has_many_rows = isinstance(node.op, ops.MatMul) and ix.upper(node.shape[-2]) > FEW_ROWS
    leaves_moments = has_many_rows and format.dtype.is_half and weights_form(node) is not None
    return Absorption(format, tuple(operands), VECTOR_BYTES, tile_depth=tile_depth, leaves_moments=leaves_moments)


def in_memory(matrices: Node, *, may_be_transposed: bool = True) -> InMemory:
    """For an operand whose last two axes are those of matrices."""
    *_, outer, depth = ix.axes_of(matrices.shape)

    def is_addressable(element: sc.Scalar) -> bool:
        layout = Strided.of(element, outer, depth, VECTOR_BYTES // matrices.dtype.bytes)
        return layout is not None and (may_be_transposed or not layout.is_transposed)

    return InMemory(is_addressable)


def _is_depthwise(node: Node, conv: ops.Conv) -> bool:
    return conv.groups > 1 and node.inputs[1].shape[-1] == 1


def _is_transposed_input(x: Node) -> bool:
    is_transposed = False
    while isinstance(x.op, ops.View) or (isinstance(x.op, ops.Elementwise) and x.op.is_copy):
        is_transposed |= isinstance(x.op, ops.View) and not x.op.is_reshape_of(x.inputs[0].shape)
        x = x.inputs[0]
    return is_transposed and isinstance(x.op, ops.Input)


def _convolved(node: Node, conv: ops.Conv) -> InMemory | Prologue:
    x, weights = node.inputs[:2]
    vector, channels = VECTOR_BYTES // x.dtype.bytes, weights.shape[-1]
    is_pointwise = conv.groups == 1 and all(window == ops.Window(1, 1, window.dilation) for window in conv.windows)
    is_narrow = ix.upper(channels) <= STEM_CHANNELS and ix.upper(node.shape[-1]) <= 2 * ix.upper(channels)
    if is_pointwise and is_narrow and _is_transposed_input(x):
        return PER_TILE  # A copy would take as long as the product does.
    if ix.divides(vector, channels):
        return InMemory(lambda element: Image.of(element, x.shape, conv, vector) is not None)

    if not is_pointwise or ix.concrete(channels) < vector:
        return PER_TILE  # As a three-channel image is, which is converted and laid out on the way.

    # The pixels are the rows of a matrix, which can be padded.
    *pixel, channel = ix.axes_of(x.shape)
    row = ix.variable("row", ix.product(x.shape[:-1]))
    by_row = ix.bind(pixel, ix.unflatten(row, x.shape[:-1]))

    def is_addressable(element: sc.Scalar) -> bool:
        layout = Strided.of(sc.substitute(element, by_row), row, channel, vector)
        return layout is not None and not layout.is_transposed

    return InMemory(is_addressable)
