"""Lowers a depthwise convolution, a pool or a mean over pixels to a stencil."""

from __future__ import annotations

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.plan.groups import Group
from mlcc.plan.inlining import Inliner
from mlcc.problems import ACCUMULATOR, Patches, Stencil


def windows_of(group: Group) -> tuple[ops.Window, ...] | None:
    """Those of a group that is a stencil."""
    anchor, op = group.anchor, group.anchor.op
    if anchor.rank not in (3, 4) or anchor.dtype.arithmetic is not DType.FLOAT32 or group.absorption:
        return None
    if not anchor.inputs or not anchor.inputs[0].dtype.is_float:
        return None
    if isinstance(op, ops.Conv):
        is_depthwise = op.groups == anchor.shape[-1] == anchor.inputs[0].shape[-1]
        return op.windows if is_depthwise and not op.sparse else None
    if isinstance(op, ops.Pool):
        return op.windows

    pixels = group.shape[1:-1]
    is_global = (
        isinstance(op, ops.Reduce) and ix.product(anchor.shape[1:-1]) == 1 and group.reduced[-1:] < (anchor.rank - 1,)
    )
    has_only_results = all(member.type.elements == anchor.type.elements for member in group.places)
    is_alone = sum(isinstance(member.op, ops.Reduce) for member in group.places) == 1
    is_whole_image = is_global and 0 not in group.reduced and all(isinstance(extent, int) for extent in pixels)
    return tuple(ops.Window(ix.upper(x)) for x in pixels) if is_whole_image and has_only_results and is_alone else None


def stencil_problem(inliner: Inliner, windows: tuple[ops.Window, ...]) -> Stencil:
    anchor = inliner.group.anchor
    x, *parameters = anchor.inputs
    row, column = ix.variable("row", ix.product(anchor.shape[:-1])), ix.variable("column", anchor.shape[-1])
    index = *ix.unflatten(row, anchor.shape[:-1]), column

    # A line is an image of height 1.
    missing = 2 - len(windows)
    windows, shape = (ops.Window(1),) * missing + windows, (x.shape[0], *[1] * missing, *x.shape[1:])
    image, *place = ix.axes_of(shape)
    patches = Patches(inliner.tensor(x)[image, *place[missing:]], shape, windows, channels_first=False)

    weight: sc.Scalar | None = None
    if parameters:
        taps = ix.axes_of([window.taps for window in windows], "tap")
        weight = inliner.filters(parameters[0])[column, *taps[missing:], 0]
    inliner.provide(
        anchor, index, ACCUMULATOR + inliner.tensor(parameters[1])[column,] if parameters[1:] else ACCUMULATOR
    )

    stores = inliner.stores(index)
    combine = anchor.op.combine if isinstance(anchor.op, ops.Pool | ops.Reduce) else "add"
    return Stencil(inliner.slots, stores, inliner.is_exact, 0, row, column, patches, combine, weight)
