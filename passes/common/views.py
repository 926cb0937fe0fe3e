"""Builds views in their simplest form, so that a pass leaves no chains of them behind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from mlcc.ir import Builder, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index, Shape
from mlcc.ir.ops import View
from mlcc.passes.common.algebra import simplify_scalar

# Reshapes and transposes that do not cancel can double an index's size with each one. Past this, they stay apart.
_LONGEST_INDEX_TEXT = 4000
_MOST_INHERITED_ORIGINS = 16
_SMALL_CONSTANT = 4096


@lru_cache(maxsize=1 << 12)
def composed(later: View, earlier: View) -> View | None:
    """The two as one view, if there is a reasonable one."""
    view = later.after(earlier)
    if view is None or sum(len(ix.key_of(index)) for index in (*view.indices, *view.conditions)) > _LONGEST_INDEX_TEXT:
        return None
    return view


@lru_cache(maxsize=1 << 12)
def is_reshape(view: View, source: Shape) -> bool:
    """`View.is_reshape_of`, remembered, since every layer of a model asks the same."""
    return view.is_reshape_of(source)


@lru_cache(maxsize=1 << 12)
def inverse(view: View, source: Shape) -> View | None:
    """`View.inverse`, remembered."""
    return view.inverse(source)


def is_identity(view: View, source: Shape) -> bool:
    """Whether the view changes nothing."""
    return view.shape == source and is_reshape(view, source)


def expands(view: View, source: Shape) -> bool:
    """Whether it has more elements than its source, at the usual sizes."""
    return ix.concrete(ix.product(view.shape)) > ix.concrete(ix.product(source))


def transposition(source: Shape, order: Sequence[int]) -> View:
    """The view whose axis i is the source's axis `order[i]`."""
    shape = tuple(source[axis] for axis in order)
    axes = ix.axes_of(shape)
    return View(shape, tuple(axes[order.index(axis)] for axis in range(len(order))))


def reshaping(source: Shape, shape: Shape) -> View:
    """The view that keeps every element's row-major position."""
    return View(shape, ix.unflatten(ix.flatten(ix.axes_of(shape), shape), source))


def broadcast_index(position: Sequence[Index], operand: Shape) -> tuple[Index, ...]:
    """The element of an operand that broadcasts to this position."""
    return tuple(0 if extent == 1 else index for index, extent in zip(position, operand, strict=True))


def for_operand(view: View, operand: Shape) -> View:
    """What a view of an elementwise result means for an operand that broadcasts to that result."""
    return unbroadcast(View(view.shape, broadcast_index(view.indices, operand)))


@lru_cache(maxsize=1 << 12)
def unbroadcast(view: View) -> View:
    """The view with extent 1 on each axis along which it only repeats."""
    used = {leaf for index in (*view.indices, *view.conditions) for leaf in ix.leaves(index)}
    return View(used_extents(view.shape, used), view.indices, view.conditions, view.fill)


def used_extents(shape: Shape, used: set[ix.Atom]) -> Shape:
    """The shape with 1 for each axis whose variable is not among `used`."""
    axes = map(ix.as_atom, ix.axes_of(shape))
    return tuple(extent if axis in used else 1 for axis, extent in zip(axes, shape, strict=True))


def may_be_empty(shape: Shape) -> bool:
    """Whether some size leaves it with no elements."""
    return not all(ix.never_negative(extent - 1) for extent in shape)


def fold_view(builder: Builder, view: View, x: Node) -> Node | None:
    """The view of a constant or a formula as another one, unless that would store many more values."""
    if isinstance(x.op, ops.Generate):
        formula = x.op
        element = view.element([ops.Tensor(x.type, lambda at: formula.element((), at))], ix.axes_of(view.shape))
        return builder.add(ops.Generate(view.shape, simplify_scalar(element)), dtype=x.dtype)
    if x.array is None or not is_static(view):
        return None
    if ix.concrete(ix.product(view.shape)) > max(x.array.size * 5 // 4, _SMALL_CONSTANT):
        return None
    return builder.constant(view.reference([x.array], {}))


def is_static(view: View) -> bool:
    """Whether it is the same at all sizes."""
    parts = (*view.shape, *view.indices, *view.conditions)
    fixed_fill = view.fill is None or isinstance(view.fill, sc.Literal)
    return fixed_fill and not any(isinstance(leaf, ix.Size) for part in parts for leaf in ix.leaves(part))


def viewed(builder: Builder, view: View, x: Node) -> Node:
    """`view` of `x`, joined with a view that `x` is, folded into a constant, or left out if it does nothing."""
    origins = builder.origins
    if is_identity(view, x.shape):
        return x
    if isinstance(x.op, View) and (joined := composed(view, x.op)):
        builder.origins = tuple(dict.fromkeys((*x.origins[-_MOST_INHERITED_ORIGINS:], *origins)))
        view, x = joined, x.inputs[0]
    result = x if is_identity(view, x.shape) else fold_view(builder, view, x) or builder.add(view, x)
    builder.origins = origins
    return result


def stretched(builder: Builder, x: Node, shape: Shape) -> Node:
    """`x` broadcast to `shape`, which has the same rank."""
    if x.shape == shape:
        return x
    return viewed(builder, View(shape, broadcast_index(ix.axes_of(shape), x.shape)), x)
