"""Computes at compile time what does not depend on the inputs' values.

Such a value ends as a `Constant`, or as a `Generate` if it is a cheap formula of its index or has a variable size.
Kernels evaluate a formula for less than a load costs, and can reason about it, as attention does about a causal mask.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mlcc.ir import Array, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.interpreter import evaluate_node
from mlcc.passes.common import views
from mlcc.passes.common.algebra import as_index, calls_in, is_cheap, simplify_scalar
from mlcc.passes.common.constants import as_literal, index_formula, uniform_value
from mlcc.passes.common.packed import joined_columns

# A result may be this many times larger than the constants that it replaces, or else have so many elements.
_GROWTH = 2
_CHEAP_ELEMENTS = 1 << 14
_COSTLY_ELEMENTS = 1 << 22
_PASSING_ELEMENTS = 1 << 26  # The same for a value that is only needed on the way.
_LONGEST_FORMULA = 96
_LONGEST_DEFERRAL = 16


def fold_constants(graph: Graph, spared: Callable[[Node], object] = lambda _: False) -> Graph:
    """Afterwards, a node computes from known values only if its result would be far larger than they are.

    Packed weights stay packed, and the `spared` nodes stay too.
    """
    return rewrite(graph, _Folder(spared).fold)


class _Folder:
    def __init__(self, spared: Callable[[Node], object]) -> None:
        self._spared = spared
        # Nodes that could be folded but were left, with the length of the chain of them. A reader may yet fold.
        self._deferred: dict[Node, int] = {}

    def fold(self, rewriter: Rewriter, node: Node) -> Node | None:
        if isinstance(node.op, ops.Stored | ops.Unpack) or self._spared(node):
            return None
        if 0 in node.shape and node.type.is_static:
            return rewriter.constant(np.zeros([ix.concrete(extent) for extent in node.shape], node.dtype.numpy))

        if isinstance(node.op, ops.View):
            node = views.fold_view(rewriter, node.op, node.inputs[0]) or node
        else:
            node = _as_formula(rewriter, node) or _gather_as_view(rewriter, node) or node
        if isinstance(node.op, ops.Concat) and (packed := joined_columns(rewriter, node)):
            return packed

        if node.array is not None or not self._is_known(node):
            return _with_stored_weights(rewriter, node)
        if self._is_worth_storing(node):
            return rewriter.constant(self._value(node))

        depth = 1 + max((self._deferred.get(operand, 0) for operand in node.inputs), default=0)
        if depth <= _LONGEST_DEFERRAL:
            self._deferred[node] = depth
        return node

    def _is_known(self, node: Node) -> bool:
        known = all(operand.array is not None or operand in self._deferred for operand in node.inputs)
        return known and not isinstance(node.op, ops.Input) and _is_static(node)

    def _is_worth_storing(self, node: Node) -> bool:
        match node.op:
            case ops.View():
                return False
            case ops.Generate(expression=expression):
                allowance = -1 if is_cheap(expression) else _COSTLY_ELEMENTS
            case ops.Elementwise(expression=expression) if is_cheap(expression):
                allowance = _CHEAP_ELEMENTS
            case _:
                allowance = _COSTLY_ELEMENTS

        sources = self._sources(node)
        stored = _GROWTH * sum(source.array.size for source in sources if source.array is not None)
        fits_in_memory = all(ix.concrete(source.type.elements) <= max(stored, _PASSING_ELEMENTS) for source in sources)
        return fits_in_memory and ix.concrete(node.type.elements) <= max(stored, allowance)

    def _sources(self, node: Node) -> list[Node]:
        """The node and all that it is computed from, inputs first."""
        found: dict[Node, None] = {}

        def visit(source: Node) -> None:
            if source not in found:
                for operand in source.inputs:
                    visit(operand)
                found[source] = None

        visit(node)
        return list(found)

    def _value(self, node: Node) -> Array:
        values: dict[Node, Array] = {}
        for source in self._sources(node):
            values[source] = evaluate_node(source, [values[operand] for operand in source.inputs])
        return values[node]


def _is_static(node: Node) -> bool:
    """Whether neither the node's shape nor its operator mentions a run-time size."""
    match node.op:
        case ops.View() as view:
            return views.is_static(view)
        case ops.Generate(expression=formula) | ops.Elementwise(expression=formula) | ops.Attention(score=formula):
            return node.type.is_static and not any(isinstance(leaf, ix.Size) for leaf in formula.leaves)
        case ops.Conv(windows=windows) | ops.Pool(windows=windows):
            return all(isinstance(pad, int) for window in windows for pad in (window.before, window.after))
    return node.type.is_static


def _reads_only_constants(node: Node) -> bool:
    return all(operand.array is not None for operand in node.inputs)


def _formula_of(node: Node) -> ops.Generate | None:
    if isinstance(node.op, ops.Generate):
        return node.op
    if node.array is not None and node.array.size and (least := uniform_value(node.array)) is not None:
        return ops.Generate(node.shape, as_literal(least))
    return None


def _as_formula(rewriter: Rewriter, node: Node) -> Node | None:
    """Arithmetic on formulas, or a concatenation of them, is a formula."""
    if not isinstance(node.op, ops.Elementwise | ops.Concat) or _reads_only_constants(node):
        return None
    if not all(isinstance(operand.op, ops.Generate | ops.Constant) for operand in node.inputs):
        return None
    tensors = []
    for operand in node.inputs:
        if (formula := _formula_of(operand)) is None:
            return None
        tensors.append(ops.Tensor(operand.type, partial(formula.element, ())))
    expression = simplify_scalar(node.op.element(tensors, ix.axes_of(node.shape)))
    if len(calls_in(expression)) > _LONGEST_FORMULA:
        return None
    return rewriter.add(ops.Generate(node.shape, expression), dtype=node.dtype)


def _gather_as_view(rewriter: Rewriter, node: Node) -> Node | None:
    """A gather whose indices are a formula of the position needs no index tensor."""
    if not isinstance(node.op, ops.Gather) or _reads_only_constants(node):
        return None

    data, given = node.inputs[0], iter(node.inputs[1:])
    axes = ix.axes_of(node.shape)
    indices: list[Index] = []
    for axis, extent in zip(node.op.axes, data.shape, strict=True):
        index = _wrapped_index(next(given), extent) if axis is None else axes[axis]
        if index is None:
            return None
        indices.append(0 if extent == 1 else index)
    return views.viewed(rewriter, ops.View(node.shape, tuple(indices)), data)


def _wrapped_index(indices: Node, extent: Dim) -> Index | None:
    """Where an index tensor points along an axis, in terms of its own position."""
    index = _index_of(indices)
    if index is None or views.may_be_empty((extent,)):
        return None
    if ix.never_negative(index):
        return ix.minimum(index, extent - 1)
    return ix.maximum(index + extent, 0) if ix.never_negative(-1 - index) else None


def _index_of(node: Node) -> Index | None:
    match node.op:
        case ops.Generate(expression=sc.IndexValue() | sc.Literal() as expression):
            return as_index(expression)
        case ops.Constant(array=array):
            return index_formula(array)
        case ops.View(conditions=(), indices=source) if (table := node.inputs[0].array) is not None:
            index = index_formula(table)
            return None if index is None else ix.substitute(index, ix.bind(ix.axes_of(table.shape), source))
    return None


def _with_stored_weights(rewriter: Rewriter, node: Node) -> Node:
    """Weights are packed at compile time, so a formula does not serve as one."""
    if not isinstance(node.op, ops.Conv | ops.MatMul | ops.BatchNorm):
        return node

    def stored(operand: Node) -> Node:
        is_formula = isinstance(operand.op, ops.Generate) and _is_static(operand)
        return rewriter.constant(evaluate_node(operand, ())) if is_formula else operand

    weights = tuple(map(stored, node.inputs[1:]))
    return node if weights == node.inputs[1:] else rewriter.add(node.op, node.inputs[0], *weights, dtype=node.dtype)
