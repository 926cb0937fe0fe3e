"""Builds a mutant with its corrections: the original operator, on just the inputs that each patch needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.passes.common import views
from mlcc.passes.mutation.matmul_steps import part_for
from mlcc.passes.mutation.patches import Patch, Stripes
from mlcc.passes.mutation.products import Product
from mlcc.passes.mutation.steps import IndexMap, Mutant, Position, StepPart, build


def build_corrected(
    builder: Builder, product: Product, mutant: Mutant, patches: Sequence[Patch], operands: Sequence[Node], dtype: DType
) -> Node:
    """The product's result, by way of the mutant.

    The corrections come first and are then selected by index. So the selection can join the epilogue of the mutant's
    own product, and the wrong values never reach memory.
    """
    corrections = [_correction(builder, product, patch, operands, dtype) for patch in patches]
    result = build(builder, mutant, operands, dtype)
    for inside, values in corrections:
        result = builder.map(sc.where, inside, values, result, dtype=dtype)
    return result


def _correction(
    builder: Builder, product: Product, patch: Patch, operands: Sequence[Node], dtype: DType
) -> tuple[Node, Node]:
    """Whether each element of the result is in the patch, and its value if so."""
    located = [stripes.locate(axis) for stripes, axis in zip(patch, ix.axes_of(product.shape), strict=True)]
    conditions = [
        side
        for stripes, (run, offset) in zip(patch, located, strict=True)
        for side in (*sc.in_range(run, stripes.count), *sc.in_range(offset, stripes.width))
    ]

    packed = [run * stripes.width + offset for stripes, (run, offset) in zip(patch, located, strict=True)]
    if isinstance(product.op, ops.Conv):
        part = _strips(product, product.op, patch)
        runs, offsets = zip(*located[1:-1], strict=True)
        packed[:-1] = ix.flatten((packed[0], *runs), _strip_counts(patch)), *offsets
    else:
        wanted = IndexMap(tuple(stripes.size for stripes in patch), lambda at: tuple(map(_unpacked, patch, at)))
        part = part_for(product, wanted)
    values = part.product.build(builder, part.operands(builder, operands), dtype)

    indices = views.broadcast_index(packed, values.shape)
    spread = ops.View.create(product.shape, indices, conditions, sc.literal(0, dtype))
    inside = builder.add(ops.Generate(product.shape, sc.holds(conditions)))
    return inside, views.viewed(builder, spread, values)


def _strips(product: Product, op: ops.Conv, patch: Patch) -> StepPart:
    """Each box of the patch is an image of its own, cut out with its halo. The patch spans all filters."""
    counts, image = _strip_counts(patch), list(zip(op.windows, patch[1:-1], strict=True))

    def source(at: Position) -> Position:
        batch, *runs = ix.unflatten(at[0], counts)
        corners = [
            window.source(stripes.position(run, 0), 0) for (window, stripes), run in zip(image, runs, strict=True)
        ]
        return (_unpacked(patch[0], batch), *(a + b for a, b in zip(corners, at[1:-1], strict=True)), at[-1])

    lengths = [(stripes.width - 1) * window.stride + window.reach + 1 for window, stripes in image]
    entry = IndexMap((math.prod(counts), *lengths, product.shapes[0][-1]), source)
    unpadded = replace(op, windows=tuple(replace(window, before=0, after=0) for window in op.windows))
    return StepPart(Product(unpadded, (entry.shape, *product.shapes[1:])), (entry,))


def _strip_counts(patch: Patch) -> tuple[int, ...]:
    return (patch[0].size, *(stripes.count for stripes in patch[1:-1]))


def _unpacked(stripes: Stripes, number: Index) -> Index:
    """The position of one of the stripes' elements, counted without the gaps."""
    return stripes.position(number // stripes.width, number % stripes.width)
