"""Where two sizes must agree and that cannot be proved, assumes it, and leaves a check for run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlcc.errors import ShapeError
from mlcc.importer.exhaustive import SizeGrid
from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir.control import Check, Message, sizes_in
from mlcc.ir.index import Dim, Shape

if TYPE_CHECKING:
    from mlcc.importer.lowering import Lowering


def may_be_zero(difference: Dim) -> bool:
    low, high = ix.bounds(difference)
    if not low <= 0 <= high:
        return False
    grid = SizeGrid(difference)
    return not grid.complete or bool((grid.dim(difference) == 0).any())


def assume_zero(b: Lowering, difference: Dim, *complaint: str | Dim) -> None:
    """Raises `ShapeError` if no sizes at all would do."""
    if difference == 0 or b.steps.recall((Check, difference)) is not None:
        return
    if not may_be_zero(difference):
        raise ShapeError("".join(map(str, complaint)))

    grid = SizeGrid(difference)
    if not grid.complete or grid.dim(difference).any():
        placed: Message = (f"{b.site.title}: ", *complaint)
        b.steps.add(Check(difference, placed))
    b.steps.remember((Check, difference), 0)
    b.steps.remember((Check, -difference), 0)


def assume_equal(b: Lowering, first: Dim, second: Dim) -> None:
    assume_zero(b, first - second, "the sizes ", first, " and ", second, " must be equal")


def assume_at_most(b: Lowering, size: Dim, limit: Dim) -> None:
    assume_zero(b, ix.minimum(limit - size, 0), "the size ", size, " must be at most ", limit)


def with_shape(b: Lowering, x: Node, shape: Sequence[Dim]) -> Node:
    """The same tensor, under other names for its sizes."""
    if x.rank != len(shape):
        raise ShapeError(f"{x.type} is given where the shape {list(shape)} is needed")
    for own, wanted in zip(x.shape, shape, strict=True):
        assume_equal(b, own, wanted)
    return b.view(x, shape, lambda *index: index)


def reconciled(b: Lowering, op: ops.Op, inputs: Sequence[Node]) -> list[Node] | None:
    """The operands, with the sizes that the operator needs equal made so. None if they cannot all be."""
    if len({x.rank for x in inputs}) > 1 and not isinstance(op, ops.Gather | ops.Scatter | ops.Conv):
        return None

    shapes = [list(x.shape) for x in inputs]
    for places, broadcasts in _axes_that_agree(op, inputs):
        dims = [shapes[operand][axis] for operand, axis in places]
        if (agreed := common_dims(dims, broadcasts=broadcasts)) is None:
            return None
        for (operand, axis), dim in zip(places, agreed, strict=True):
            shapes[operand][axis] = dim
    return [with_shape(b, x, shape) for x, shape in zip(inputs, shapes, strict=True)]


def common_dims(dims: Sequence[Dim], *, broadcasts: bool) -> list[Dim] | None:
    """What each size is taken to be: the simplest of them or, if it broadcasts and cannot be that, 1."""
    stretched = [dim for dim in dims if not (broadcasts and ix.upper(dim) == 1)] or dims
    simplest = min(stretched, key=lambda dim: (len(sizes_in(dim)), len(ix.atoms_of(dim)), len(ix.key_of(dim))))

    agreed: list[Dim] = []
    for dim in dims:
        if dim in stretched and may_be_zero(dim - simplest):
            agreed.append(simplest)
        elif broadcasts and may_be_zero(dim - 1):
            agreed.append(1)
        else:
            return None
    return agreed


def _axes_that_agree(op: ops.Op, inputs: Sequence[Node]) -> list[tuple[list[tuple[int, int]], bool]]:
    """Sets of (operand, axis), each with whether a size of 1 broadcasts in it."""
    rank, operands = inputs[-1].rank, range(len(inputs))

    def along(axis: int, among: Sequence[int] = operands) -> list[tuple[int, int]]:
        return [(operand, axis) for operand in among]

    batch = [(along(axis), True) for axis in range(rank - 2)]
    match op:
        case ops.Elementwise():
            return [(along(axis), True) for axis in range(rank)]
        case ops.Concat():
            return [(along(axis), False) for axis in range(rank) if axis != op.axis]
        case ops.MatMul() if rank >= 2:
            return [*batch, ([(0, -1), (1, -2)], False)]
        case ops.Attention() if rank >= 2:
            return [*batch, (along(-1, [0, 1]), False), (along(-2, [1, 2]), False)]
        case ops.Conv(groups=1):
            return [(along(-1, [0, 1]), False)]
    return []


def reshaped(b: Lowering, x: Node, shape: Shape) -> Node:
    """A reshape whose numbers of elements are only assumed equal. The axes that it keeps stay out of the formula."""
    old, new = x.shape, shape
    shortest = min(len(old), len(new))
    lead = next((axis for axis in range(shortest) if old[axis] != new[axis]), shortest)
    trail = next((count for count in range(shortest - lead) if old[-1 - count] != new[-1 - count]), shortest - lead)
    old_middle, new_middle = old[lead : len(old) - trail], new[lead : len(new) - trail]

    before, after = ix.product(old_middle), ix.product(new_middle)
    if not may_be_zero(before - after):
        raise ShapeError(f"{x.type} cannot take the shape {list(shape)}: the numbers of elements differ")
    assume_zero(b, before - after, "axes of ", before, " elements cannot be reshaped into axes of ", after)

    def source(*index: ix.Index) -> tuple[ix.Index, ...]:
        end = len(index) - trail
        return *index[:lead], *ix.unflatten(ix.flatten(index[lead:end], new_middle), old_middle), *index[end:]

    return b.view(x, shape, source)
