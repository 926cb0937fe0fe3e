"""The gradient of a view: each element of the source gets the sum of the places that show it."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.strided import split_into_digits, stride_along


def summed(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    axes = [axis for axis in axes if x.shape[axis] != 1]
    return b.reduce("add", x, axes) if axes else x


def summed_to(b: Builder, x: Node, shape: ix.Shape) -> Node:
    """The gradient of broadcasting."""
    return summed(b, x, [axis for axis, extent in enumerate(shape) if extent == 1])


def view_gradient(b: Builder, view: ops.View, source: ix.Shape, g: Node) -> Node:
    """It is another view, after a sum over what repeats. Only where places overlap does it have to scatter."""
    if 0 in view.shape or 0 in source:
        return b.full(source, 0, g.dtype)
    if inverse := view.inverse(source):
        return b.apply_view(inverse, g)
    if view.conditions:
        g = b.view(g, view.shape, lambda *index: index, lambda *_: view.conditions)
    return _by_axes(b, view, source, g) or _by_digits(b, view, source, g) or _scattered(b, view, source, g)


def _by_axes(b: Builder, view: ops.View, source: ix.Shape, g: Node) -> Node | None:
    """For slices, pads and broadcasts, in which each of the source's axes follows at most one of the view's."""
    places: dict[int, Index] = {}
    conditions: list[Index] = []
    variables = ix.axes_of(view.shape)
    for index, wanted in zip(view.indices, ix.axes_of(source), strict=True):
        used = [axis for axis, variable in enumerate(variables) if variable != 0 and ix.depends_on(index, variable)]
        if not used:
            conditions += [wanted - index, index - wanted]
            continue
        linear = stride_along(index, variables[used[0]])
        if len(used) > 1 or used[0] in places or linear is None or not isinstance(step := linear[1], int):
            return None
        distance = (wanted - linear[0]) * (1 if step > 0 else -1)
        places[used[0]] = distance // abs(step)
        conditions += [-(distance % abs(step)), *sc.in_range(places[used[0]], view.shape[used[0]])]

    g = summed(b, g, [axis for axis in range(g.rank) if axis not in places])
    return b.view(g, source, lambda *_: (places.get(axis, 0) for axis in range(g.rank)), lambda *_: conditions)


def _by_digits(b: Builder, view: ops.View, source: ix.Shape, g: Node) -> Node | None:
    """For tiling, repeating and patches that do not overlap, at fixed sizes."""
    split = split_into_digits(ix.flatten(view.indices, source), view.shape)
    if split is None or not all(isinstance(x, int) for d in split.digits for x in (d.extent, d.stride, split.offset)):
        return None
    extents, strides = ([ix.upper(getattr(digit, name)) for digit in split.digits] for name in ("extent", "stride"))
    moving = sorted((number for number, stride in enumerate(strides) if stride), key=lambda number: strides[number])
    covered = 1
    for number in moving:
        if strides[number] < covered:
            return None
        covered += strides[number] * (extents[number] - 1)

    rest = ix.flatten(ix.axes_of(source), source) - split.offset
    places: list[Index] = [0] * len(extents)
    conditions = [rest]
    for number in reversed(moving):
        places[number], rest = rest // strides[number], rest % strides[number]
        conditions.append(extents[number] - 1 - places[number])
    g = summed(b, b.reshape(g, extents), [number for number in range(len(extents)) if number not in moving])
    return b.view(g, source, lambda *_: places, lambda *_: [*conditions, -rest])


def _scattered(b: Builder, view: ops.View, source: ix.Shape, g: Node) -> Node:
    """Axes that the view leaves alone stay out of the search for what lands where."""
    variables = ix.axes_of(view.shape)
    followed: list[int | None] = []
    for index, extent in zip(view.indices, source, strict=True):
        axis = next((axis for axis, x in enumerate(variables) if x == index and view.shape[axis] == extent), None)
        followed.append(None if axis in followed or index == 0 else axis)

    def positions(index: Index) -> Node:
        shape = [x if v != 0 and ix.depends_on(index, v) else 1 for x, v in zip(view.shape, variables, strict=True)]
        return b.generate(shape, lambda *_: sc.index_value(index, DType.INT32))

    indices = (positions(index) for index, axis in zip(view.indices, followed, strict=True) if axis is None)
    return b.add(ops.Scatter(tuple(followed), "add"), b.full(source, 0, g.dtype), g, *indices)
