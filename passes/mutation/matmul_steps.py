"""Enumerates the steps that apply to a matrix product. Axes are those of its result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from mlcc.ir import ops
from mlcc.passes.mutation.folds import Fold, FoldAxis
from mlcc.passes.mutation.products import VECTOR, Extents, Product
from mlcc.passes.mutation.steps import (
    IndexMap,
    Label,
    MutationStep,
    Position,
    StepKind,
    StepPart,
    ceil_divide,
    put,
    stretch,
    swapped,
    unchanged,
)


class MatMulSteps:
    """`factors` are those to split axes by."""

    def __init__(self, product: Product, factors: Sequence[int]) -> None:
        self.product, self.factors, self.shape = product, factors, product.shape
        self.rows, self.columns = len(self.shape) - 2, len(self.shape) - 1
        self.names = {self.rows: "rows", self.columns: "columns"}

    def of_kind(self, kind: StepKind) -> Iterator[MutationStep]:
        match kind:
            case StepKind.SLICE:
                return iter(())
            case StepKind.FOLD:
                return self._folds()
            case StepKind.PAD:
                return self._pads()
        return itertools.chain(self._transposed(), self._splits())

    def _folds(self) -> Iterator[MutationStep]:
        """Between the last batch axis, which a plain matrix gains for this, and the rows or the columns."""
        added = 1 if len(self.shape) == 2 else 0
        shape = (1,) * added + self.shape
        axes = tuple(FoldAxis(extent, extent) for extent in shape)
        batch = len(shape) - 3

        for axis, name in self.names.items():
            directions = {f"batch-to-{name}": (batch, axis + added), f"{name}-to-batch": (axis + added, batch)}
            for verb, (source, target) in directions.items():
                for factor in dict.fromkeys((shape[batch], *self.factors) if source == batch else self.factors):
                    fold = Fold(axes, source, target, factor)
                    if factor > 1 and not fold.has_empty_part:
                        yield self._folded(Label(StepKind.FOLD, verb, verb, factor), fold, added)

    def _folded(self, label: Label, fold: Fold, added: int) -> MutationStep:
        part = part_for(self.product, IndexMap(fold.extents, lambda at: fold.enter(at)[added:]))
        return MutationStep(label, (part,), IndexMap(self.shape, lambda at: fold.leave((0,) * added + at)))

    def _pads(self) -> Iterator[MutationStep]:
        for axis, name in self.names.items():
            if self.shape[axis] % VECTOR:
                length = ceil_divide(self.shape[axis], VECTOR) * VECTOR
                part = part_for(self.product, stretch(self.shape, axis, length))
                yield MutationStep(Label(StepKind.PAD, "pad", f"pad-{name}", length), (part,), unchanged(self.shape))

    def _splits(self) -> Iterator[MutationStep]:
        """The first part takes a power of two, so that it has whole tiles."""
        for axis, name in self.names.items():
            if (extent := self.shape[axis]) > 1:
                first = 1 << ((extent - 1).bit_length() - 1)
                halves = (stretch(self.shape, axis, first), stretch(self.shape, axis, extent - first, first))
                parts = tuple(part_for(self.product, half) for half in halves)
                yield MutationStep(Label(StepKind.FINISH, "split", f"split-{name}"), parts, unchanged(self.shape), axis)

    def _transposed(self) -> Iterator[MutationStep]:
        def source(at: Position) -> Position:
            return swapped(at, self.rows, self.columns)

        left, right = (IndexMap(swapped(shape, self.rows, self.columns), source) for shape in self.product.shapes)
        part = StepPart(Product(ops.MatMul(), (right.shape, left.shape)), (left, right), exchanged=True)
        yield MutationStep(Label(StepKind.FINISH, "swap", "swap-operands"), (part,), IndexMap(self.shape, source))


def part_for(product: Product, wanted: IndexMap) -> StepPart:
    """The part that aims at `wanted` of the product's result, by rearranging each operand along the axes it has.

    It misses where an operand would have to vary along the other's axis.
    """
    rank = len(wanted.shape)
    left, right = (
        _operand_entry(shape, wanted.shape, wanted.source, depth_axis - rank)
        for shape, depth_axis in zip(product.shapes, (rank - 1, rank - 2), strict=True)
    )
    return StepPart(Product(ops.MatMul(), (left.shape, right.shape)), (left, right))


def _operand_entry(operand: Extents, result: Extents, source: Callable[[Position], Position], depth: int) -> IndexMap:
    """`depth` is the operand's summed axis, counted from the end."""
    rank = len(result)

    def locate(at: Position) -> Position:
        outer = source(put(at, rank + depth, 0))
        # Along the batch an operand may broadcast. Along its own axis, what lies past its end is padding.
        batch = (0 if extent == 1 else index for index, extent in zip(outer[:-2], operand, strict=False))
        return put((*batch, *outer[-2:]), len(operand) + depth, at[depth])

    origin = (0,) * rank
    batches = [
        extent if locate(put(origin, axis, extent - 1)) != locate(origin) else 1
        for axis, extent in enumerate(result[:-2])
    ]
    return IndexMap(put((*batches, *result[-2:]), rank + depth, operand[depth]), locate)
