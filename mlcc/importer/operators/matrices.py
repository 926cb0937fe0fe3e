"""Matrix products."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Collection, Sequence

from mlcc.errors import ShapeError
from mlcc.importer.limits import check_steps
from mlcc.importer.lowering import Lowering, fixed, require
from mlcc.importer.operators.movement import cut
from mlcc.importer.operators.reductions import position_of_extreme
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.base import broadcast_shapes

Term = tuple[Node, list[str]]  # A tensor, and a label for each axis.


@operator("MatMul")
def matmul(b: Lowering, left: Node, right: Node) -> Node:
    return b.matmul(left, right)


def scaled(value: sc.Scalar, factor: float) -> sc.Scalar:
    """The product, which for integers is taken in floats and left there."""
    if factor == 1:
        return value
    return (value if value.dtype.is_float or factor.is_integer() else sc.cast(value, DType.FLOAT64)) * factor


@operator("Gemm")
def gemm(
    b: Lowering,
    left: Node,
    right: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    require(right.rank == 2 and (left.rank == 2 or b.opset >= 29), "an operand is not a matrix")
    product = b.matmul(b.swap_last(left) if transA and left.rank > 1 else left, b.swap_last(right) if transB else right)
    if bias is None or beta == 0:
        return product if alpha == 1 else b.map(lambda dot: sc.cast(scaled(dot, alpha), dot.dtype), product)

    def formula(dot: sc.Scalar, addend: sc.Scalar) -> sc.Scalar:
        terms = scaled(dot, alpha), scaled(addend, beta)
        dtype = next((term.dtype for term in terms if term.dtype.is_float), dot.dtype)
        return sc.cast(sc.cast(terms[0], dtype) + sc.cast(terms[1], dtype), dot.dtype)

    result = b.map(formula, product, bias)
    require(result.shape == product.shape, "the shape of the bias does not broadcast to that of the product")
    return result


@operator("Det")
def determinant(b: Lowering, x: Node) -> Node:
    """Gaussian elimination with partial pivoting, one column for each unrolled step."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], "the matrices must be square")
    rest, result = b.cast(x, x.dtype.arithmetic), b.full((*x.shape[:-2], 1, 1), 1, x.dtype.arithmetic)

    def eliminate(value: sc.Scalar, first: sc.Scalar, above: sc.Scalar, pivot: sc.Scalar) -> sc.Scalar:
        return sc.where(sc.call("equal", pivot, 0), value, value - first / pivot * above)

    for size in range(check_steps(fixed(x.shape[-1], "the size of the matrices")), 0, -1):
        best = position_of_extreme(b, "maximum", b.call("abs", b.slice(rest, -1, 0, 1)), x.rank - 2)
        order = b.map(
            lambda row, chosen: sc.where(row < 1, chosen, sc.where(sc.call("equal", row, chosen), 0, row)),
            b.arange(size, -2, x.rank),
            best,
        )
        top, below = cut(b, b.take_along(rest, b.broadcast(order, rest.shape), -2), -2, [1, size - 1])
        (pivot, above), (first, others) = (cut(b, rows, -1, [1, size - 1]) for rows in (top, below))
        result = b.map(lambda product, value, row: product * sc.where(row > 0, -value, value), result, pivot, best)
        rest = b.map(eliminate, others, first, above, pivot)
    return b.reshape(b.cast(result, x.dtype), x.shape[:-2])


@operator("Einsum")
def einsum(b: Lowering, *inputs: Node, equation: str) -> Node:
    """Contracts the operands from left to right, each pair by one batched matrix product."""
    labelled, output = _parse(equation, inputs)
    terms = [_diagonal(b, x, labels) for x, labels in zip(inputs, labelled, strict=True)]
    term = terms[0]
    for position in range(1, len(terms)):
        later = {*output, *(label for _, labels in terms[position + 1 :] for label in labels)}
        term = _contract(b, term, terms[position], later)
    x, labels = _sum_out(b, term, output)
    return b.transpose(x, [labels.index(label) for label in output])


def _parse(equation: str, inputs: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the output. The axes of an ellipsis are numbered from the right."""
    left, arrow, right = "".join(equation.split()).partition("->")
    texts = left.split(",")
    letters_only = all(set(text.replace("...", "", 1)) <= set(string.ascii_letters) for text in (*texts, right))
    require(letters_only and len(texts) == len(inputs), f"the equation {equation!r} does not fit the inputs")

    def expand(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(f".{axis}" for axis in range(hidden if dots else 0)[::-1]), *after]

    spans = [x.rank - len(text.replace("...", "")) for text, x in zip(texts, inputs, strict=True)]
    labelled = [expand(text, span) for text, span in zip(texts, spans, strict=True)]
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = expand(right, max(spans))
    ranks_fit = all(len(labels) == x.rank for labels, x in zip(labelled, inputs, strict=True))
    if not ranks_fit or len(set(output)) < len(output) or not all(label in counts for label in output):
        raise ShapeError(f"the equation {equation!r} does not fit the shapes of the inputs")
    return labelled, output


def _diagonal(b: Lowering, x: Node, labels: list[str]) -> Term:
    extents = dict(zip(labels, x.shape, strict=True))
    require(tuple(map(extents.get, labels)) == x.shape, "axes with the same label differ in size")
    unique = list(extents)
    return b.view(x, list(extents.values()), lambda *index: (index[unique.index(label)] for label in labels)), unique


def _sum_out(b: Lowering, term: Term, kept: Collection[str]) -> Term:
    x, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in kept]:
        x = b.squeeze(b.cast(b.reduce("add", x, axes), x.dtype), axes)
    return x, [label for label in labels if label in kept]


def _contract(b: Lowering, first: Term, second: Term, later: set[str]) -> Term:
    first, second = _sum_out(b, first, {*later, *second[1]}), _sum_out(b, second, {*later, *first[1]})
    sizes = [dict(zip(labels, x.shape, strict=True)) for x, labels in (first, second)]
    shared = [label for label in first[1] if label in second[1]]
    batch, inner = ([label for label in shared if (label in later) == stays] for stays in (True, False))
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (first, second))
    depth = broadcast_shapes(*(tuple(extents[label] for label in inner) for extents in sizes))

    def as_matrices(term: Term, own: dict[str, ix.Dim], down: list[str], across: list[str]) -> Node:
        order = [*batch, *down, *across]
        full = {**own, **dict(zip(inner, depth, strict=True))}
        transposed = b.transpose(term[0], [term[1].index(label) for label in order])
        x = b.broadcast(transposed, [full[label] for label in order])
        height, width = (ix.product(full[label] for label in side) for side in (down, across))
        return b.reshape(x, [*x.shape[: len(batch)], height, width])

    left, right = as_matrices(first, sizes[0], rows, inner), as_matrices(second, sizes[1], inner, columns)
    product = b.matmul(left, right) if inner else b.call("multiply", left, right)
    shape = [*product.shape[:-2], *(sizes[0][label] for label in rows), *(sizes[1][label] for label in columns)]
    return b.reshape(product, shape), [*batch, *rows, *columns]
