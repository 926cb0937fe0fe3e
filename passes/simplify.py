"""Algebraic simplification: rules that look at one node and its inputs."""

from __future__ import annotations

from dataclasses import replace

from mlcc.ir import Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import replaced
from mlcc.ir.primitives import identity_of
from mlcc.ir.scalar import Call, Scalar
from mlcc.passes.common import views
from mlcc.passes.common.algebra import calls_in, simplify_scalar, with_replaced
from mlcc.passes.common.formulas import before_widening, compact, elementwise, with_least_operands
from mlcc.passes.common.sensitivity import find_sensitivity

_MOST_PARTS = 64


def simplify(graph: Graph) -> Graph:
    """Afterwards, no view follows a view, no node does nothing, and elementwise nodes read no broadcast copies.

    Uniform operands are literals, and zero padding belongs to the window that reads it.
    """
    as_written = find_sensitivity(graph).as_written

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        match node.op:
            case ops.Elementwise() as op:
                return _simplify_elementwise(rewriter, node, op, may_round=rewriter.original not in as_written)
            case ops.Generate(shape=shape, expression=expression):
                simpler = simplify_scalar(expression)
                return None if simpler is expression else rewriter.add(ops.Generate(shape, simpler), dtype=node.dtype)
            case ops.View() as view:
                return _simplify_view(rewriter, node, view)
            case ops.Concat(axis=axis):
                return _flatten_concat(rewriter, node, axis)
            case ops.Reduce() as op:
                return _simplify_reduce(rewriter, node, op)
            case ops.Conv() | ops.Pool(combine="add") as op:
                return _absorb_padding(rewriter, node, op)
        return None

    return rewrite(graph, rule)


# ---- Arithmetic ----------------------------------------------------------------------------------------------


def _simplify_elementwise(rewriter: Rewriter, node: Node, op: ops.Elementwise, may_round: bool) -> Node | None:
    expression, inputs = with_least_operands(rewriter, op.expression, node.inputs)
    expression, inputs = compact(simplify_scalar(expression, may_round), inputs)
    if may_round:
        expression, inputs = _multiply_by_inverse_roots(rewriter, expression, inputs)
    does_nothing = op.is_copy and node.inputs[0].type == node.type
    if expression is op.expression and inputs == node.inputs and not does_nothing:
        return None
    return elementwise(rewriter, expression, inputs, node.type)


def _multiply_by_inverse_roots(
    rewriter: Rewriter, expression: Scalar, inputs: tuple[Node, ...]
) -> tuple[Scalar, tuple[Node, ...]]:
    """`x / sqrt(y)` is `x * rsqrt(y)` also where the root is a node of its own, as it is in a norm."""
    for position, root in enumerate(inputs):
        match root.op:
            case ops.Elementwise(expression=Call(name="sqrt", arguments=(square,))) if not rewriter.is_shared(root):
                divisor = sc.argument(position, root.dtype)
                uses = [call for call in calls_in(expression) if divisor in call.arguments]
                if len(uses) == 1 and uses[0].name == "divide" and uses[0].arguments[0] is not divisor:
                    origins, rewriter.origins = rewriter.origins, root.origins
                    inverse = rewriter.add(ops.Elementwise(sc.call("rsqrt", square)), *root.inputs, dtype=square.dtype)
                    rewriter.origins = origins
                    product = with_replaced(expression, uses[0], uses[0].arguments[0] * divisor)
                    return product, (*inputs[:position], inverse, *inputs[position + 1 :])
    return expression, inputs


def _simplify_reduce(rewriter: Rewriter, node: Node, op: ops.Reduce) -> Node | None:
    x = before_widening(node.inputs[0])
    if any(x.shape[axis] == 0 for axis in op.axes):
        return rewriter.full(node.shape, identity_of(op.combine, node.dtype.arithmetic), node.dtype)
    axes = tuple(axis for axis in op.axes if x.shape[axis] != 1)
    if not axes:
        return elementwise(rewriter, sc.argument(0, x.dtype), [x], node.type)
    if axes == op.axes and x is node.inputs[0]:
        return None
    return rewriter.add(ops.Reduce(op.combine, axes), x, dtype=node.dtype)


# ---- Data movement -------------------------------------------------------------------------------------------


def _simplify_view(rewriter: Rewriter, node: Node, view: ops.View) -> Node | None:
    (x,) = node.inputs
    if view.fill is not None and view.conditions == (-1,):
        return rewriter.add(ops.Generate(view.shape, view.fill), dtype=node.dtype)
    if views.is_identity(view, x.shape) or (isinstance(x.op, ops.View) and views.composed(view, x.op)):
        return views.viewed(rewriter, view, x)
    return _view_of_part(rewriter, view, x, x.op.axis) if isinstance(x.op, ops.Concat) else None


def _view_of_part(rewriter: Rewriter, view: ops.View, concat: Node, axis: int) -> Node | None:
    """A view that stays within one part of a concatenation reads that part."""
    position = view.indices[axis]
    for part in concat.inputs:
        if all(map(ix.never_negative, sc.in_range(position, part.shape[axis]))):
            return views.viewed(rewriter, replace(view, indices=replaced(view.indices, axis, position)), part)
        position -= part.shape[axis]
    return None


def _flatten_concat(rewriter: Rewriter, node: Node, axis: int) -> Node | None:
    parts: list[Node] = []
    for part in node.inputs:
        if part.op == node.op and not rewriter.is_shared(part) and len(part.inputs) < _MOST_PARTS:
            rewriter.absorb(part)
            parts += part.inputs
        elif part.shape[axis] != 0:
            parts.append(part)
    if len(parts) > 1 and tuple(parts) == node.inputs:
        return None
    return rewriter.concat(parts or node.inputs[:1], axis)


def _absorb_padding(rewriter: Rewriter, node: Node, op: ops.Conv | ops.Pool) -> Node | None:
    """Zeros around the image become the window's own padding. Not so for a maximum, whose padding never wins."""
    x = node.inputs[0]
    if not isinstance(x.op, ops.View) or x.op.fill is not sc.literal(0, x.dtype):
        return None

    spatial = zip(ix.axes_of(x.shape)[1:-1], x.shape[1:-1], strict=True)
    margins = [(0, 0), *(_margins(x.op.conditions, variable, extent) for variable, extent in spatial), (0, 0)]
    shape = tuple(extent - before - after for extent, (before, after) in zip(x.shape, margins, strict=True))
    if shape == x.shape or views.may_be_empty(shape[1:-1]):
        return None

    crop = ops.View(shape, tuple(axis + before for axis, (before, _) in zip(ix.axes_of(shape), margins, strict=True)))
    windows = tuple(
        replace(window, before=window.before + before, after=window.after + after)
        for window, (before, after) in zip(op.windows, margins[1:-1], strict=True)
    )
    image = views.viewed(rewriter, crop, x)
    rewriter.absorb(x)
    return rewriter.add(replace(op, windows=windows), image, *node.inputs[1:], dtype=node.dtype)


def _margins(conditions: sc.Conditions, variable: Index, extent: Dim) -> tuple[Dim, Dim]:
    """How many positions at each end of an axis the conditions rule out."""
    before: Dim = 0
    after: Dim = 0
    for condition in conditions if variable != 0 else ():
        first, last = variable - condition, variable + condition
        if ix.is_dim(first) and ix.never_negative(first):
            before = first
        elif ix.is_dim(last) and ix.never_negative(extent - 1 - last):
            after = extent - 1 - last
    return before, after
