"""Moves dequantising down and quantising up, across the operators that work on codes just as well."""

from __future__ import annotations

from dataclasses import replace

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.quantisation import Dequantised, Quantised
from mlcc.passes.common import views
from mlcc.passes.common.known import known_number, known_value

SIGN_OFFSET = 128  # Between a signed byte and the unsigned one that stands for it.


def move_conversions(graph: Graph) -> Graph:
    """Afterwards, views, max pools and concatenations work on codes, and conversions that cancel are gone.

    An activation's bytes are unsigned. So a signed zero point of -128, as after a ReLU, becomes 0.
    """

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if conversion := Quantised.of(node):
            return _move_up(rewriter, conversion)
        if (outer := Dequantised.of(node)) and (inner := _centring(outer.codes)):
            return _joined(rewriter, inner, outer)
        moved = _move_down(rewriter, node)
        return moved.build(rewriter) if moved else None

    return rewrite(graph, rule)


def of_codes(node: Node) -> Dequantised | None:
    """The node as a conversion, unless what it converts is as wide as itself."""
    conversion = Dequantised.of(node)
    return conversion if conversion and is_code(conversion.codes) else None


def is_code(node: Node) -> bool:
    return node.dtype.bytes == 1 or (node.dtype.is_float and node.array is not None)


def _per_tensor(conversion: Dequantised | Quantised) -> tuple[sc.Number, sc.Number] | None:
    """The scale and the zero point, if they are one known pair that keeps the order of values."""
    if conversion.scale.type.elements != 1 or conversion.zero.type.elements != 1:
        return None
    scale, zero = known_number(conversion.scale), known_number(conversion.zero)
    return None if scale is None or zero is None or not scale > 0 else (scale, zero)


def _is_max_pool(node: Node) -> bool:
    """With dilation, a window could lie wholly in the padding, whose value no code has."""
    op = node.op
    return isinstance(op, ops.Pool) and op.combine == "maximum" and all(window.dilation == 1 for window in op.windows)


# ---- Dequantising ----


def _centring(node: Node) -> Dequantised | None:
    """The node as a conversion that only subtracts."""
    conversion = of_codes(node) if node.dtype.is_integer else None
    return conversion if conversion and known_number(conversion.scale) == 1 else None


def _joined(rewriter: Rewriter, inner: Dequantised, outer: Dequantised) -> Node | None:
    if not outer.zero.dtype.is_integer:
        return None
    zero = rewriter.call("add", *(rewriter.cast(conversion.zero, DType.INT32) for conversion in (inner, outer)))
    return replace(outer, codes=inner.codes, zero=zero).build(rewriter)


def _move_down(rewriter: Rewriter, node: Node) -> Dequantised | None:
    if not isinstance(node.op, ops.View | ops.Pool | ops.Concat) or not (first := of_codes(node.inputs[0])):
        return None
    if isinstance(node.op, ops.View):
        rewriter.absorb(node.inputs[0])
        return _viewed(rewriter, node.op, first)

    parts = [of_codes(operand) for operand in node.inputs]
    forms = {part and (part.codes.dtype, _per_tensor(part)) for part in parts}
    if len(forms) > 1 or not _per_tensor(first) or (isinstance(node.op, ops.Pool) and not _is_max_pool(node)):
        return None
    codes = rewriter.add(node.op, *(part.codes for part in parts if part))
    rewriter.absorb(*node.inputs)
    return replace(first, codes=codes)


def _viewed(rewriter: Rewriter, view: ops.View, conversion: Dequantised) -> Dequantised | None:
    """Padding of zeros becomes padding of the zero point."""
    parameters = conversion.scale, conversion.zero
    lookups = [views.for_operand(view, parameter.shape) for parameter in parameters]
    if view.fill is not None:
        zero = known_number(conversion.zero)
        pairs = (
            pair for x, to in zip(parameters, lookups, strict=True) for pair in zip(to.indices, x.shape, strict=True)
        )
        stays_inside = all(ix.never_negative(side) for pair in pairs for side in sc.in_range(*pair))
        if view.fill is not sc.literal(0, conversion.dtype) or zero is None or zero % 1 or not stays_inside:
            return None
        view = replace(view, fill=sc.literal(zero, conversion.codes.dtype))

    scale, origin = (views.viewed(rewriter, lookup, x) for lookup, x in zip(lookups, parameters, strict=True))
    return Dequantised(views.viewed(rewriter, view, conversion.codes), scale, origin, conversion.dtype)


# ---- Quantising ----


def _move_up(rewriter: Rewriter, conversion: Quantised) -> Node | None:
    if conversion.zero.dtype is not DType.INT8 or known_value(conversion.values) is not None:
        return _quantise_earlier(rewriter, conversion)

    zero = rewriter.map(lambda x: sc.cast(sc.cast(x, DType.INT32) + SIGN_OFFSET, DType.UINT8), conversion.zero)
    unsigned = replace(conversion, zero=zero)
    codes = _quantise_earlier(rewriter, unsigned) or unsigned.build(rewriter)
    one, offset = (rewriter.constant(number, DType.INT32) for number in (1, SIGN_OFFSET))
    return Dequantised(codes, one, offset, DType.INT8).build(rewriter)


def _quantise_earlier(rewriter: Rewriter, conversion: Quantised) -> Node | None:
    """The codes, if they exist already, or can be had in front of a max pool or a concatenation."""
    x, parameters = conversion.values, _per_tensor(conversion)
    if parameters is None:
        return None
    if (source := of_codes(x)) and source.codes.dtype is conversion.zero.dtype and _per_tensor(source) == parameters:
        return source.codes
    if rewriter.is_shared(x):
        return None

    def of_operand(operand: Node) -> Quantised:
        scale, zero = (rewriter.reshape(parameter, ()) for parameter in (conversion.scale, conversion.zero))
        return Quantised(operand, scale, zero)

    if isinstance(x.op, ops.View) and not x.op.conditions:
        codes = _quantise_earlier(rewriter, of_operand(x.inputs[0]))
        return codes and views.viewed(rewriter, x.op, codes)
    if isinstance(x.op, ops.Concat) or _is_max_pool(x):
        parts = [_quantise_earlier(rewriter, part) or part.build(rewriter) for part in map(of_operand, x.inputs)]
        rewriter.absorb(x)
        return rewriter.add(x.op, *parts)
    return None
