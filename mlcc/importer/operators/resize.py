"""Resize, one axis at a time: each output element is a weighted sum of a few gathered neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.operators.activations import clamp
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops.base import replaced

_REAL = DType.FLOAT32  # Coordinates are rounded as onnxruntime rounds them, which decides ties.
_MOST_SEPARATE_TAPS = 8
_RULES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS: dict[str, Callable[[sc.Scalar], sc.Scalar]] = {
    "round_prefer_floor": lambda x: sc.call("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: sc.call("floor", x + 0.5),
    "floor": lambda x: sc.call("floor", x),
    "ceil": lambda x: sc.call("ceil", x),
}


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized."""

    before: Dim
    after: Dim
    scale: sc.Scalar
    rule: str
    region: tuple[float, float]

    def coordinate(self, output: Index) -> sc.Scalar:
        """Where in the input an output element lies."""
        x, before, after = (sc.index_value(dim, _REAL) for dim in (output, self.before, self.after))
        centred = (x + 0.5) / self.scale - 0.5
        match self.rule:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return before / 2 * (1 - after / (self.scale * before)) + centred
            case "pytorch_half_pixel":
                return sc.where(after > 1, centred, 0)
            case "align_corners":
                return sc.where(after > 1, x * (before - 1) / (after - 1), 0)
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "tf_crop_and_resize":
                start, end = self.region
                spread = x * (end - start) * (before - 1) / (after - 1) + (before - 1) * start
                return sc.where(after > 1, spread, (before - 1) * (0.5 * (start + end)))
        return x / self.scale

    def is_outside(self, place: sc.Scalar) -> sc.Scalar:
        return (place < 0) | (place > sc.index_value(self.before - 1, _REAL))

    def clamped(self, place: sc.Scalar) -> sc.Scalar:
        return sc.cast(clamp(place, 0, sc.index_value(self.before - 1, _REAL)), DType.INT32)


@operator("Resize")
def resize(
    b: Lowering,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    rule, listed = coordinate_transformation_mode, b.axes(axes or range(x.rank), x.rank)
    old = b.opset < 11
    if old:
        roi, scales, rule = None, roi, "asymmetric"
    one_of(mode, "mode", "nearest", "linear", "cubic")
    one_of(rule, "coordinate_transformation_mode", *_RULES)
    one_of(nearest_mode, "nearest_mode", *_ROUNDINGS)
    extents = [x.shape[axis] for axis in listed]
    if sizes is not None and sizes.type.elements != 0:
        targets = _from_sizes(extents, b.shape(sizes), keep_aspect_ratio_policy)
    else:
        targets = _from_scales(b, extents, scales)
    crops = rule == "tf_crop_and_resize"
    corners = b.array(roi).tolist() if crops and roi is not None else [0.0] * len(listed) + [1.0] * len(listed)
    plans = {
        axis: _Axis(x.shape[axis], *target, rule, (corners[place], corners[len(listed) + place]))
        for place, (axis, target) in enumerate(zip(listed, targets, strict=True))
    }
    plans = {axis: resizing for axis, resizing in plans.items() if not _is_unchanged(resizing)}
    # Convolutions on either side are channels-last, so this is too.
    order = [0, *range(2, x.rank), 1] if x.rank > 2 and 1 not in plans else list(range(x.rank))
    result = b.transpose(x, order)
    for axis, plan in plans.items():
        if mode == "nearest":
            rounding = ("ceil" if _shrinks(plan) else "floor") if old else nearest_mode
            result = _nearest(b, result, order.index(axis), plan, rounding)
        else:
            kernel = _triangle if mode == "linear" else lambda distance: cubic_weight(distance, cubic_coeff_a)
            radius = 1 if mode == "linear" else 2
            result = _filter(b, result, order.index(axis), plan, kernel, radius, bool(antialias), bool(exclude_outside))
    for axis, plan in plans.items() if crops else ():
        result = _extrapolate(b, result, order.index(axis), plan, extrapolation_value)
    if result.dtype.is_float and not x.dtype.is_float:
        limits = np.iinfo(x.dtype.numpy)
        result = b.map(lambda value: clamp(sc.call("round", value), limits.min, limits.max), result)
    return b.transpose(b.cast(result, x.dtype), [order.index(axis) for axis in range(x.rank)])


@operator("Upsample")
def upsample(b: Lowering, x: Node, scales: Node | Sequence[float], *, mode: str = "nearest") -> Node:
    b.opset = 10  # The first Resize is this operator under another name.
    factors = scales if isinstance(scales, Node) else b.constant(scales, _REAL)
    return resize(b, x, factors, mode="linear" if mode == "bilinear" else mode)


def _from_scales(b: Lowering, extents: Sequence[Dim], scales: Node | None) -> list[tuple[Dim, sc.Scalar]]:
    factors = [] if scales is None else b.array(scales).tolist()
    require(len(factors) == len(extents) and min(factors) > 0, "each axis needs a size or a positive scale")

    def length(extent: Dim, factor: float) -> Dim:
        top, bottom = factor.as_integer_ratio()
        if bottom <= 256:
            return extent * top // bottom
        scaled = sc.index_value(extent, DType.FLOAT32) * factor
        return b.dim(b.generate((), lambda: sc.cast(scaled, DType.INT64)))

    return [(length(*pair), sc.literal(pair[1], _REAL)) for pair in zip(extents, factors, strict=True)]


def _from_sizes(extents: Sequence[Dim], sizes: Sequence[Dim], policy: str) -> list[tuple[Dim, sc.Scalar]]:
    one_of(policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    require(len(sizes) == len(extents), "each axis needs a size or a positive scale")
    pairs = list(zip(sizes, extents, strict=True))
    if policy == "stretch":
        return [(size, _ratio(size, extent)) for size, extent in pairs]
    known = [(fixed(size, "a size"), fixed(extent, "a dimension that keeps its aspect")) for size, extent in pairs]
    scale = (min if policy == "not_larger" else max)(size / extent for size, extent in known)
    return [(int(scale * extent + 0.5), sc.literal(scale, _REAL)) for _, extent in known]


def _ratio(size: Dim, extent: Dim) -> sc.Scalar:
    if size == extent or ix.divides(extent, size):
        return sc.index_value(1 if size == extent else size // extent, _REAL)
    return sc.index_value(size, _REAL) / sc.index_value(extent, _REAL)


def _is_unchanged(plan: _Axis) -> bool:
    return plan.before == plan.after and plan.scale is sc.literal(1, _REAL) and plan.region == (0, 1)


def _shrinks(plan: _Axis) -> bool:
    return isinstance(plan.scale, sc.Literal) and plan.scale.value < 1


def _table(b: Lowering, shape: Sequence[Dim], formula: Callable[..., sc.Scalar]) -> Node:
    """Computed now if the sizes are fixed, and otherwise when the model runs."""
    table = b.generate(shape, formula)
    return b.constant(b.array(table)) if b.is_constant(table) else table


def _nearest(b: Lowering, x: Node, axis: int, plan: _Axis, rounding: str) -> Node:
    factor = plan.after // plan.before
    halves = plan.rule in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    repeats = (
        rounding.startswith("round")
        if halves
        else rounding == "floor" and plan.rule in ("asymmetric", "tf_half_pixel_for_nn")
    )
    if (
        repeats
        and isinstance(factor, int)
        and plan.after == factor * plan.before
        and plan.scale is sc.literal(factor, _REAL)
    ):
        return b.view(x, replaced(x.shape, axis, plan.after), lambda *at: replaced(at, axis, at[axis] // factor))
    return b.take(x, _table(b, [plan.after], lambda at: plan.clamped(_ROUNDINGS[rounding](plan.coordinate(at)))), axis)


def _triangle(distance: sc.Scalar) -> sc.Scalar:
    return sc.call("maximum", 1 - distance, 0)


def cubic_weight(distance: sc.Scalar, a: float) -> sc.Scalar:
    """Keys' cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return sc.where(distance <= 1, near, sc.where(distance < 2, far, 0))


def _filter(
    b: Lowering,
    x: Node,
    axis: int,
    plan: _Axis,
    kernel: Callable[[sc.Scalar], sc.Scalar],
    radius: int,
    antialias: bool,
    exclude_outside: bool,
) -> Node:
    """Interpolates along one axis. Antialiasing widens the kernel by as much as the axis shrinks."""
    squeeze = 1.0
    if antialias:
        if not isinstance(plan.scale, sc.Literal):
            raise ModelError("antialiasing needs a fixed scale", hint="fix the sizes with --dim")
        squeeze = min(float(plan.scale.value), 1.0)
    reach = math.ceil(radius / squeeze)
    dtype = x.dtype.arithmetic if x.dtype.is_float else _REAL

    def place(output: Index, tap: Index) -> sc.Scalar:
        return sc.call("floor", plan.coordinate(output)) + sc.index_value(tap - reach + 1, _REAL)

    def weight(output: Index, tap: Index) -> sc.Scalar:
        value = kernel(sc.call("abs", place(output, tap) - plan.coordinate(output)) * squeeze)
        return sc.cast(sc.where(plan.is_outside(place(output, tap)), 0, value) if exclude_outside else value, dtype)

    places = _table(b, (plan.after, 2 * reach), lambda *at: plan.clamped(place(*at)))
    weights = _table(b, places.shape, weight)
    if antialias or exclude_outside:
        weights = b.call("divide", weights, b.reduce("add", weights, [1]))
    if 2 * reach > _MOST_SEPARATE_TAPS:
        spread = b.reshape(weights, (*weights.shape, *[1] * (x.rank - axis - 1)))
        terms = b.wide(lambda value, part: sc.cast(value, dtype) * part, b.take(x, places, axis), spread)
        return b.squeeze(b.reduce("add", terms, [axis + 1]), [axis + 1])
    values = [b.take(x, b.pick(places, 1, tap), axis) for tap in range(2 * reach)]
    parts = [b.along(b.pick(weights, 1, tap), axis, x.rank) for tap in range(2 * reach)]

    def blend(*operands: sc.Scalar) -> sc.Scalar:
        pairs = zip(operands[: 2 * reach], operands[2 * reach :], strict=True)
        return reduce(add, (sc.cast(value, dtype) * part for value, part in pairs))

    return b.map(blend, *values, *parts, dtype=x.dtype if x.dtype.is_float else dtype)


def _extrapolate(b: Lowering, x: Node, axis: int, plan: _Axis, fill: float) -> Node:
    outside = b.along(_table(b, [plan.after], lambda at: plan.is_outside(plan.coordinate(at))), axis, x.rank)
    return b.map(lambda beyond, value: sc.where(beyond, fill, value), outside, x)
