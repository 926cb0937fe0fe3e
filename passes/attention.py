"""Finds attention: a product, any elementwise change to its result, a softmax over the last axis, and a product.

It runs on a canonical graph, where every spelling looks alike: views have sunk out of the way or been joined, and
each stretch of elementwise work is one node.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from mlcc.ir import DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Argument, Call, Literal, Scalar
from mlcc.passes.common import views
from mlcc.passes.common.algebra import arguments_in, calls_in, has_step, is_cheap, simplify_scalar
from mlcc.passes.common.constants import band_formula
from mlcc.passes.common.formulas import OperandTable, compact, elementwise, with_least_operands
from mlcc.passes.common.products import expands
from mlcc.passes.common.scaling import may_move

# A tile of queries and one of results must fit on the chip. Wider heads run faster as two products.
WIDEST_HEAD = 256
_LONGEST_SCORE = 24
_DOT = sc.argument(0, DType.FLOAT32)


def fuse_attention(graph: Graph) -> Graph:
    """Afterwards, each attention whose scores and weights have no other reader is one `Attention` node.

    Its score holds the ordinary scales of the queries and keys, and the arithmetic that makes its masks.
    """
    return rewrite(rewrite(graph, _fuse), _grow_score)


def fuse_forward_attention(graph: Graph) -> Graph:
    """Likewise where a backward pass reads the weights too, if they are larger than the queries and the keys.

    They are then computed again for that alone, and so need not be stored in between.
    """
    return rewrite(graph, partial(_fuse, may_repeat=True))


# ---- Matching ------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class _Softmax:
    scores: Node
    zero_nan_weights: bool
    nodes: tuple[Node, ...]  # The last is the weights.
    zeroed_rows: Scalar | None  # A condition on the inputs of the weights that is the same along a row.


def _fuse(rewriter: Rewriter, node: Node, may_repeat: bool = False) -> Node | None:
    if not isinstance(node.op, ops.MatMul) or node.dtype.arithmetic is not DType.FLOAT32:
        return None
    graph, second = rewriter.graph, rewriter.original
    weights = _before_batch_reshape(second.inputs[0])
    if (softmax := _match_softmax(weights)) is None:
        return None

    scores = softmax.scores
    for dot in reversed(scores.inputs if isinstance(scores.op, ops.Elementwise) else (scores,)):
        first = _before_batch_reshape(dot)
        inner = tuple(dict.fromkeys((first, dot, scores, *softmax.nodes, second.inputs[0])))
        is_worthwhile = _is_private(graph, inner, second) or (may_repeat and expands(first))
        if is_worthwhile and _is_fusable(first, dot, weights, second):
            result = _build(rewriter, node, softmax, dot, inner)
            return views.viewed(rewriter, views.reshaping(result.shape, node.shape), result)
    return None


def _is_private(graph: Graph, inner: tuple[Node, ...], second: Node) -> bool:
    """Whether the nodes serve only to make the weights of the second product."""
    readers = {user for node in inner for user in graph.users[node]}
    return graph.results.isdisjoint(inner) and readers <= {*inner, second} and second.inputs[1] not in inner


def _build(rewriter: Rewriter, second: Node, softmax: _Softmax, dot: Node, inner: tuple[Node, ...]) -> Node:
    """`dot` is the first product as the scores read it. Only `second` is a copy: the rest are the old graph's."""
    first, scores, weights = _before_batch_reshape(dot), softmax.scores, softmax.nodes[-1]
    extras = OperandTable(first=1)
    score = _DOT
    if isinstance(scores.op, ops.Elementwise):
        arguments = [_DOT if operand is dot else extras[rewriter.copies[operand]] for operand in scores.inputs]
        score = sc.apply(scores.op.expression, arguments)

    left, right = (rewriter.copies[operand] for operand in first.inputs)
    queries = _rebatched(rewriter, left, first.shape, dot.shape)
    keys = _transposed(rewriter, _rebatched(rewriter, right, first.shape, dot.shape))
    values = _rebatched(rewriter, second.inputs[1], second.inputs[0].shape, weights.shape)

    rewriter.absorb(*inner)
    op = ops.Attention(score, softmax.zero_nan_weights)
    result = rewriter.add(op, queries, keys, values, *extras.nodes, dtype=second.dtype)
    return result if softmax.zeroed_rows is None else _with_rows_zeroed(rewriter, result, softmax.zeroed_rows, weights)


def _with_rows_zeroed(rewriter: Rewriter, result: Node, condition: Scalar, weights: Node) -> Node:
    """A row of zero weights gives a row of zero results."""
    inputs = (*(rewriter.copies[operand] for operand in weights.inputs), result)
    value = sc.argument(len(weights.inputs), result.dtype)
    return elementwise(rewriter, simplify_scalar(sc.where(condition, 0, value)), inputs, result.type)


def _is_fusable(first: Node, dot: Node, weights: Node, second: Node) -> bool:
    if not isinstance(first.op, ops.MatMul) or dot.shape[-2:] != weights.shape[-2:]:
        return False
    heads = (first.inputs[0].shape[-1], second.shape[-1])
    dtypes = {operand.dtype for operand in (*first.inputs, second.inputs[1])}
    values_fit = second.inputs[0] is weights or second.shape[:-2] == second.inputs[0].shape[:-2]
    return values_fit and len(dtypes) == 1 and all(isinstance(head, int) and 0 < head <= WIDEST_HEAD for head in heads)


def _before_batch_reshape(node: Node) -> Node:
    """What the node is a view of, if it only regroups the axes before the last two."""
    if isinstance(node.op, ops.View):
        source = node.inputs[0]
        if source.shape[-2:] == node.shape[-2:] and views.is_reshape(node.op, source.shape):
            return source
    return node


def _rebatched(rewriter: Rewriter, x: Node, old: ix.Shape, new: ix.Shape) -> Node:
    """A stack of matrices whose batch axes broadcast to those of `old`, with those of `new`."""
    if old == new:
        return x
    x = views.stretched(rewriter, x, (*old[:-2], *x.shape[-2:]))
    return views.viewed(rewriter, views.reshaping(x.shape, (*new[:-2], *x.shape[-2:])), x)


def _transposed(rewriter: Rewriter, x: Node) -> Node:
    return views.viewed(rewriter, views.transposition(x.shape, [*range(x.rank - 2), x.rank - 1, x.rank - 2]), x)


def _match_softmax(weights: Node) -> _Softmax | None:
    """Matches `exp(s - max(s)) / sum(exp(s - max(s)))`, with perhaps 0 in place of NaN or of whole rows."""
    if not isinstance(weights.op, ops.Elementwise):
        return None
    quotient, zeroed_rows = _without_row_mask(_without_rounding(weights.op.expression), weights)
    zero_nan_weights = False
    match quotient:
        case Call(name="where", arguments=(Call(name="is_nan", arguments=(tested,)), Literal(value=0), value)):
            if tested is value:
                quotient, zero_nan_weights = value, True

    division = _operands_of("divide", quotient, weights)
    if division is None or not _reduces_rows("add", *division):
        return None
    powers, total = division
    if not isinstance(powers.op, ops.Elementwise):
        return None

    match _without_rounding(powers.op.expression):
        case Call(name="exp", arguments=(exponent,)):
            difference = _operands_of("subtract", exponent, powers)
            if difference and _reduces_rows("maximum", *difference):
                scores, top = difference
                return _Softmax(scores, zero_nan_weights, (top, powers, total, weights), zeroed_rows)
    return None


def _without_row_mask(expression: Scalar, weights: Node) -> tuple[Scalar, Scalar | None]:
    """The value in `where(flag, 0, value)` and the flag, if that is read from tensors with one element a row."""
    match expression:
        case Call(name="where", arguments=(flag, Literal(value=0), value)):
            zeroed = flag
        case Call(name="where", arguments=(flag, value, Literal(value=0))):
            zeroed = sc.call("bit_not", flag)
        case _:
            return expression, None
    sources = [weights.inputs[position] for position in arguments_in(flag)]
    divided = [weights.inputs[position] for position in arguments_in(value)]
    is_by_row = all(source.shape[-1] == 1 and source not in divided for source in sources) and not flag.leaves
    return (value, zeroed) if is_by_row else (expression, None)


def _without_rounding(expression: Scalar) -> Scalar:
    """A softmax that is cast to a half type is still a softmax."""

    def unwrap(node: Scalar) -> Scalar:
        return node.arguments[0] if isinstance(node, Call) and node.name.startswith("round_to_") else node

    return sc.transform(expression, unwrap)


def _operands_of(name: str, expression: Scalar, node: Node) -> tuple[Node, Node] | None:
    """The two inputs of `node`, if the expression applies just this primitive to them."""
    match expression:
        case Call(arguments=(Argument(position=left), Argument(position=right))) if expression.name == name:
            return node.inputs[left], node.inputs[right]
    return None


def _reduces_rows(combine: str, x: Node, reduction: Node) -> bool:
    return reduction.op == ops.Reduce(combine, (x.rank - 1,)) and reduction.inputs == (x,)


# ---- Moving work into the score ------------------------------------------------------------------------------


def _grow_score(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, ops.Attention):
        return None
    (queries, query_scale), (keys, key_scale) = (_without_scale(rewriter, operand) for operand in node.inputs[:2])
    operands = OperandTable(first=1)
    dot = _DOT * (query_scale * key_scale)
    score = sc.apply(node.op.score, [dot, *(operands[extra] for extra in node.inputs[3:])])

    extras = operands.nodes
    while True:
        score, extras = with_least_operands(rewriter, score, extras, kept=[_DOT])
        score, extras = compact(simplify_scalar(score, may_round=not has_step(score)), extras, first=1)
        if (grown := _with_a_mask_inlined(rewriter, score, extras)) is None:
            break
        score, extras = grown

    inputs = (queries, keys, node.inputs[2], *extras)
    if score is node.op.score and inputs == node.inputs:
        return None
    result = rewriter.add(ops.Attention(score, node.op.zero_nan_weights), *inputs, dtype=node.dtype)
    return views.stretched(rewriter, result, node.shape)


def _behind_view(node: Node) -> tuple[ops.View | None, Node]:
    return (node.op, node.inputs[0]) if isinstance(node.op, ops.View) and not node.op.conditions else (None, node)


def _without_scale(rewriter: Rewriter, x: Node) -> tuple[Node, float]:
    """`x` as another node times a number, if that node can be stored in its place."""
    view, source = _behind_view(x)
    match source.op:
        case ops.Elementwise(expression=Call(name="multiply", arguments=(rest, Literal(value=scale)))):
            is_shared = rewriter.is_shared(x) or rewriter.is_shared(source)
            if may_move(scale) and (isinstance(rest, Argument) or not is_shared):
                origins, rewriter.origins = rewriter.origins, source.origins
                unscaled = elementwise(rewriter, rest, source.inputs, source.type)
                result = views.viewed(rewriter, view, unscaled) if view else unscaled
                rewriter.origins = origins
                return result, float(scale)
    return x, 1.0


def _with_a_mask_inlined(
    rewriter: Rewriter, score: Scalar, extras: tuple[Node, ...]
) -> tuple[Scalar, tuple[Node, ...]] | None:
    """Replaces one extra by what it is computed from, though other layers share it: that is cheaper than a kernel."""
    for position, extra in enumerate(extras):
        operands = OperandTable(first=1)
        arguments = [_DOT, *(operands[tensor] for tensor in extras)]
        view, source = _behind_view(extra)
        if extra.array is not None and (band := band_formula(extra.array)):
            formula = rewriter.add(ops.Generate(extra.shape, simplify_scalar(band)), dtype=extra.dtype)
            arguments[1 + position] = operands[formula]
        elif isinstance(source.op, ops.Elementwise) and _is_worth_inlining(source, source.op.expression, score):
            parts = list(source.inputs)
            if view:
                parts = [views.viewed(rewriter, views.for_operand(view, part.shape), part) for part in parts]
            arguments[1 + position] = sc.apply(source.op.expression, [operands[part] for part in parts])
            rewriter.absorb(source)
        else:
            continue
        return sc.apply(score, arguments), operands.nodes
    return None


def _is_worth_inlining(mask: Node, expression: Scalar, score: Scalar) -> bool:
    """It must be short and cheap, and not turn one tensor to load into several as large."""
    loaded = [node for node in mask.inputs if node.shape == mask.shape and not isinstance(node.op, ops.Generate)]
    is_short = len(calls_in(expression)) + len(calls_in(score)) <= _LONGEST_SCORE
    return is_short and is_cheap(expression) and len(loaded) <= 1
