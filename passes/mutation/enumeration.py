"""Enumerates a piece's mutants depth first, with integers alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlcc.ir import ops
from mlcc.passes.mutation.conv_steps import ConvSteps
from mlcc.passes.mutation.matmul_steps import MatMulSteps
from mlcc.passes.mutation.pieces import VECTOR, Piece
from mlcc.passes.mutation.steps import Label, Mutant, Stage, Step

MOST_ARITHMETIC = 3.0  # A mutant's multiplications, padding and corrections included, over the piece's.


@dataclass(frozen=True)
class Menu:
    """How widely to look."""

    factors: tuple[int, ...]  # To split axes by.
    most_verbs: int  # The depth, past which each step must make the product plainer. Repeats of a verb count once.
    budget: int  # The most steps to try below each first step.
    changes_channels: bool = False

    def steps(self, piece: Piece, stage: Stage) -> Iterator[Step]:
        if isinstance(piece.op, ops.MatMul):
            return MatMulSteps(piece, self.factors).of_stage(stage)
        return ConvSteps(piece, piece.op, self.factors, changes_channels=self.changes_channels).of_stage(stage)

    def awkwardness(self, piece: Piece) -> int:
        """How far a product is from the plainest: a matrix product that loads whole vectors."""
        unaligned = self.changes_channels and piece.shapes[0][-1] % VECTOR != 0
        if isinstance(piece.op, ops.MatMul):
            return 2 * unaligned
        gaps = sum(one.stride - 1 + (one.dilation - 1) * (one.taps > 1) for one in piece.op.windows)
        return 1 + 2 * unaligned + 3 * gaps


def enumerate_mutants(piece: Piece, menu: Menu) -> Iterator[Mutant]:
    """Programs with the piece's result shape and not too much more arithmetic. Nothing says yet where they agree."""
    for stage in Stage:
        for first in menu.steps(piece, stage):
            yield from _Search(piece, menu).visit((first,))


def replay(piece: Piece, labels: Sequence[Label], menu: Menu) -> Mutant:
    """The mutant that was found for the thinned piece, on the piece itself."""
    steps = []
    for label in labels:
        steps.append(next(step for step in menu.steps(piece, label.stage) if step.label == label))
        piece = steps[-1].parts[0].piece
    return tuple(steps)


def arithmetic(piece: Piece, mutant: Mutant) -> float:
    """The mutant's multiplications over the piece's."""
    return sum(part.piece.multiplications for part in mutant[-1].parts) / piece.multiplications


class _Search:
    def __init__(self, piece: Piece, menu: Menu) -> None:
        self.piece, self.menu, self.budget = piece, menu, menu.budget

    def visit(self, mutant: Mutant) -> Iterator[Mutant]:
        if arithmetic(self.piece, mutant) > MOST_ARITHMETIC:  # No later step takes padding away.
            return
        yield mutant
        for step in self._successors(mutant):
            if self.budget <= 0:
                return
            self.budget -= 1
            yield from self.visit((*mutant, step))

    def _successors(self, mutant: Mutant) -> Iterator[Step]:
        """The last step again along a later axis, and then steps of other kinds."""
        last, inner = mutant[-1].label, mutant[-1].parts[0].piece
        if last.stage is Stage.FINISH:
            return
        verbs = {step.label.verb for step in mutant}
        if last.image_axis is not None and last.image_axis < len(inner.shape) - 2:
            yield from (step for step in self.menu.steps(inner, last.stage) if _repeats(last, step.label))
        is_shallow = len(verbs) < self.menu.most_verbs
        if is_shallow or self._only_simplifies(mutant):
            first = last.stage if is_shallow else last.stage + 1  # Mixed folds are many, and much alike.
            others = (step for stage in Stage if stage >= first for step in self.menu.steps(inner, stage))
            for step in others:
                if step.label.verb not in verbs and (is_shallow or self._only_simplifies((*mutant, step))):
                    yield step

    def _only_simplifies(self, mutant: Mutant) -> bool:
        scores = map(self.menu.awkwardness, (self.piece, *(step.parts[0].piece for step in mutant)))
        return all(later < earlier for earlier, later in itertools.pairwise(scores))


def _repeats(last: Label, label: Label) -> bool:
    return label.verb == last.verb and (label.image_axis or 0) > (last.image_axis or 0)
