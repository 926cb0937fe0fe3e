"""Enumerates the steps that apply to a matrix product. Axes are those of its result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from mlcc.ir import ops
from mlcc.passes.mutation.folds import Axis, Fold
from mlcc.passes.mutation.pieces import VECTOR, Extents, Piece
from mlcc.passes.mutation.steps import (
    IndexMap,
    Label,
    Part,
    Position,
    Stage,
    Step,
    ceil_divide,
    put,
    stretch,
    swapped,
    unchanged,
)


class MatMulSteps:
    """`factors` are those to split axes by."""

    def __init__(self, piece: Piece, factors: Sequence[int]) -> None:
        self.piece, self.factors, self.shape = piece, factors, piece.shape
        self.rows, self.columns = len(self.shape) - 2, len(self.shape) - 1
        self.names = {self.rows: "rows", self.columns: "columns"}

    def of_stage(self, stage: Stage) -> Iterator[Step]:
        match stage:
            case Stage.SLICE:
                return iter(())
            case Stage.FOLD:
                return self._folds()
            case Stage.PAD:
                return self._pads()
        return itertools.chain(self._transposed(), self._splits())

    def _folds(self) -> Iterator[Step]:
        """Between the last batch axis, which a plain matrix gains for this, and the rows or the columns."""
        added = int(len(self.shape) == 2)
        shape = (1,) * added + self.shape
        axes, batch = tuple(Axis(extent, extent) for extent in shape), len(shape) - 3
        for axis, name in self.names.items():
            directions = {f"batch-to-{name}": (batch, axis + added), f"{name}-to-batch": (axis + added, batch)}
            for verb, (source, target) in directions.items():
                for factor in dict.fromkeys((shape[batch], *self.factors) if source == batch else self.factors):
                    fold = Fold(axes, source, target, factor)
                    if factor > 1 and not fold.has_empty_part:
                        yield self._folded(Label(Stage.FOLD, verb, verb, factor), fold, added)

    def _folded(self, label: Label, fold: Fold, added: int) -> Step:
        part = part_for(self.piece, IndexMap(fold.extents, lambda at: fold.enter(at)[added:]))
        return Step(label, (part,), IndexMap(self.shape, lambda at: fold.leave((0,) * added + at)))

    def _pads(self) -> Iterator[Step]:
        for axis, name in self.names.items():
            if self.shape[axis] % VECTOR:
                length = ceil_divide(self.shape[axis], VECTOR) * VECTOR
                part = part_for(self.piece, stretch(self.shape, axis, length))
                yield Step(Label(Stage.PAD, "pad", f"pad-{name}", length), (part,), unchanged(self.shape))

    def _splits(self) -> Iterator[Step]:
        """The first part takes a power of two, so that it has whole tiles."""
        for axis, name in self.names.items():
            if (extent := self.shape[axis]) > 1:
                first = 1 << (extent - 1).bit_length() - 1
                halves = (stretch(self.shape, axis, first), stretch(self.shape, axis, extent - first, first))
                parts = tuple(part_for(self.piece, half) for half in halves)
                yield Step(Label(Stage.FINISH, "split", f"split-{name}"), parts, unchanged(self.shape), axis)

    def _transposed(self) -> Iterator[Step]:
        def source(at: Position) -> Position:
            return swapped(at, self.rows, self.columns)

        left, right = (IndexMap(swapped(shape, self.rows, self.columns), source) for shape in self.piece.shapes)
        part = Part(Piece(ops.MatMul(), (right.shape, left.shape)), (left, right), exchanged=True)
        yield Step(Label(Stage.FINISH, "swap", "swap-operands"), (part,), IndexMap(self.shape, source))


def part_for(piece: Piece, wanted: IndexMap) -> Part:
    """The product that aims at `wanted` of the piece's result, by rearranging each operand along the axes it has.

    It misses where an operand would have to vary along the other's axis.
    """
    rank = len(wanted.shape)
    left, right = (
        _operand_entry(shape, wanted.shape, wanted.source, depth_axis - rank)
        for shape, depth_axis in zip(piece.shapes, (rank - 1, rank - 2), strict=True)
    )
    return Part(Piece(ops.MatMul(), (left.shape, right.shape)), (left, right))


def _operand_entry(operand: Extents, result: Extents, source: Callable[[Position], Position], depth: int) -> IndexMap:
    """`depth` is the operand's summed axis, counted from the end."""
    rank = len(result)

    def locate(at: Position) -> Position:
        outer = source(put(at, rank + depth, 0))
        # Along the batch an operand may broadcast. Along its own axis, what lies past its end is padding.
        batch = (0 if extent == 1 else one for one, extent in zip(outer[:-2], operand, strict=False))
        return put((*batch, *outer[-2:]), len(operand) + depth, at[depth])

    origin = (0,) * rank
    batches = [
        extent if locate(put(origin, axis, extent - 1)) != locate(origin) else 1
        for axis, extent in enumerate(result[:-2])
    ]
    return IndexMap(put((*batches, *result[-2:]), rank + depth, operand[depth]), locate)
