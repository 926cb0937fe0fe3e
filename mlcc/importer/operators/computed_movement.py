"""Reshape, Expand, Slice and Pad with operands that the device computes.

The host reads only what decides a shape. An offset stays on the device, where a gather applies it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mlcc.importer.lowering import Lowering
from mlcc.importer.measuring import LARGEST_OWN_CAP
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.ir.scalar import Operand, Scalar


def _clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return sc.call("minimum", sc.call("maximum", x, low), high)


def _modulo(x: Scalar, period: Scalar) -> Scalar:
    period = sc.call("maximum", period, 1)
    return sc.call("remainder", sc.call("remainder", x, period) + period, period)


def reshape_dims(b: Lowering, x: Node, shape: Node, allowzero: bool) -> list[Dim]:
    """The shape in ONNX's spelling. A single unknown size follows from the others, so it needs no read."""
    elements = b.elements(shape)
    known = [b.measurer.known(element) for element in elements]
    unknown = [axis for axis, dim in enumerate(known) if dim is None]
    if len(unknown) == 1 and -1 not in known:
        return [-1 if dim is None else dim for dim in known]

    def copied(axis: int, element: Node) -> Node:
        if allowzero or axis >= x.rank:
            return element
        return b.map(lambda size: sc.where(sc.call("equal", size, 0), sc.index_value(x.shape[axis]), size), element)

    def inferred(size: Scalar, *sizes: Scalar) -> Scalar:
        others = reduce(Scalar.__mul__, (sc.where(other < 0, 1, other) for other in sizes))
        return sc.where(size < 0, sc.index_value(x.type.elements) / sc.call("maximum", others, 1), size)

    # Each size may be as large as the tensor, so together they soon need a tighter bound.
    room = ix.upper(x.type.elements) ** (len(unknown) + (-1 in known))
    most = x.type.elements if 0 < room <= LARGEST_OWN_CAP else None
    given = [copied(axis, element) for axis, element in enumerate(elements)]
    sizes = given if -1 in known else [b.map(inferred, size, *given) for size in given]
    return [b.measurer.bounded(sizes[axis], most) if dim is None else dim for axis, dim in enumerate(known)]


def expand_dims(b: Lowering, x: Node, shape: Node) -> list[Dim]:
    """An axis that is never 1 keeps its size, whatever the shape says."""
    elements = b.elements(shape)
    extents = ((1,) * len(elements) + x.shape)[x.rank :]

    def size(element: Node, extent: Dim) -> Dim:
        if (known := b.measurer.known(element)) is not None:
            return known
        if extent == 1:
            return b.measurer.bounded(element)
        if ix.bounds(extent)[0] > 1 or extent == 0:
            return extent
        stretched = b.map(lambda size: sc.where(sc.call("equal", size, 1), sc.index_value(extent), size), element)
        return b.measured(stretched, extent)

    return [size(*pair) for pair in zip(elements, extents, strict=True)]


def slice_axis(b: Lowering, x: Node, axis: int, operands: Sequence[Node]) -> Node:
    """`operands` are the start, the end and the step."""
    extent = sc.index_value(x.shape[axis])

    def place(bound: Scalar, step: Scalar, backwards_least: int) -> Scalar:
        wrapped = sc.where(bound < 0, bound + extent, bound)
        return sc.where(step < 0, _clamp(wrapped, backwards_least, extent - 1), _clamp(wrapped, 0, extent))

    def length(start: Scalar, last: Scalar, step: Scalar) -> Scalar:
        end = place(last, step, -1)
        distance, stride = sc.where(step < 0, start - end, end - start), sc.call("maximum", sc.call("abs", step), 1)
        return (sc.call("maximum", distance, 0) + stride - 1) / stride

    first, last, step = operands
    step = b.map(lambda step: _clamp(step, -extent - 1, extent + 1), step)  # A huge one would overflow.
    start = b.map(lambda first, step: place(first, step, 0), first, step)
    count = b.measured(b.map(length, start, last, step), x.shape[axis])

    known_start, known_step = b.measurer.known(start), b.measurer.known(step)
    if known_start is not None and isinstance(known_step, int):
        return b.slice(x, axis, known_start, count, known_step)
    return b.take(x, b.map(lambda i, start, step: start + i * step, b.arange(count), start, step), axis)


def pad_axis(b: Lowering, x: Node, axis: int, amounts: Sequence[Node], mode: str, fill: Node) -> Node:
    """`amounts` go before and after. A negative one crops first."""
    extent = sc.index_value(x.shape[axis])
    length = b.measurer.bounded(b.map(lambda before, after: extent + before + after, *amounts))

    def source(position: Scalar, before: Scalar, after: Scalar) -> Scalar:
        if mode == "constant":
            return position - before
        cropped = sc.call("maximum", -before, 0)
        place, last = position - before - cropped, extent - 1 - cropped - sc.call("maximum", -after, 0)
        if mode == "reflect":
            return cropped + last - sc.call("abs", _modulo(place, 2 * last) - last)
        return cropped + (_modulo(place, last + 1) if mode == "wrap" else _clamp(place, 0, last))

    sources = b.map(source, b.arange(length), *amounts)
    taken = b.take(x, sources, axis)
    if mode != "constant":
        return taken
    inside = b.map(lambda place: (place >= 0) & (place < extent), b.along(sources, axis, x.rank), dtype=DType.BOOL)
    return b.map(sc.where, inside, taken, fill)
