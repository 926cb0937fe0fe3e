"""Enumerates a product's mutants depth first, with integers alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlcc.ir import ops
from mlcc.passes.mutation.conv_steps import ConvSteps
from mlcc.passes.mutation.matmul_steps import MatMulSteps
from mlcc.passes.mutation.products import VECTOR, Product
from mlcc.passes.mutation.steps import Label, Mutant, MutationStep, StepKind

MOST_ARITHMETIC = 3.0  # A mutant's multiplications, padding and corrections included, over the product's.


@dataclass(frozen=True)
class MutationSpace:
    """How widely to look."""

    factors: tuple[int, ...]  # To split axes by.
    most_verbs: int  # The depth, past which each step must make the product plainer. Repeats of a verb count once.
    budget: int  # The most steps to try below each first step.
    changes_channels: bool = False

    def steps(self, product: Product, kind: StepKind) -> Iterator[MutationStep]:
        if isinstance(product.op, ops.MatMul):
            return MatMulSteps(product, self.factors).of_kind(kind)
        return ConvSteps(product, product.op, self.factors, changes_channels=self.changes_channels).of_kind(kind)

    def awkwardness(self, product: Product) -> int:
        """How far a product is from the plainest: a matrix product that loads whole vectors."""
        misalignment = 2 if self.changes_channels and product.shapes[0][-1] % VECTOR else 0
        if isinstance(product.op, ops.MatMul):
            return misalignment

        skipped = sum(window.stride - 1 for window in product.op.windows)
        between_taps = sum(window.dilation - 1 for window in product.op.windows if window.taps > 1)
        return 1 + misalignment + 3 * (skipped + between_taps)


def enumerate_mutants(product: Product, space: MutationSpace) -> Iterator[Mutant]:
    """Programs with the product's result shape and not too much more arithmetic. Nothing says yet where they agree."""
    for kind in StepKind:
        for first in space.steps(product, kind):
            yield from _DepthFirst(product, space).visit((first,))


def replay(product: Product, labels: Sequence[Label], space: MutationSpace) -> Mutant:
    """The mutant that was found for the thinned product, on the product itself."""
    steps = []
    for label in labels:
        steps.append(next(step for step in space.steps(product, label.kind) if step.label == label))
        product = steps[-1].parts[0].product
    return tuple(steps)


def arithmetic(product: Product, mutant: Mutant) -> float:
    """The mutant's multiplications over the product's."""
    return sum(part.product.multiplications for part in mutant[-1].parts) / product.multiplications


class _DepthFirst:
    def __init__(self, product: Product, space: MutationSpace) -> None:
        self.product, self.space, self.budget = product, space, space.budget

    def visit(self, mutant: Mutant) -> Iterator[Mutant]:
        if arithmetic(self.product, mutant) > MOST_ARITHMETIC:  # No later step takes padding away.
            return
        yield mutant
        for step in self._successors(mutant):
            if self.budget <= 0:
                return
            self.budget -= 1
            yield from self.visit((*mutant, step))

    def _successors(self, mutant: Mutant) -> Iterator[MutationStep]:
        """The last step again along a later axis, and then steps with other verbs."""
        last, inner = mutant[-1].label, mutant[-1].parts[0].product
        if last.kind is StepKind.FINISH:
            return
        if last.image_axis is not None and last.image_axis < len(inner.shape) - 2:
            yield from (step for step in self.space.steps(inner, last.kind) if _repeats(last, step.label))

        verbs = {step.label.verb for step in mutant}
        is_shallow = len(verbs) < self.space.most_verbs
        if is_shallow or self._only_simplifies(mutant):
            first = last.kind if is_shallow else last.kind + 1  # Mixed folds are many, and much alike.
            others = (step for kind in StepKind if kind >= first for step in self.space.steps(inner, kind))
            for step in others:
                if step.label.verb not in verbs and (is_shallow or self._only_simplifies((*mutant, step))):
                    yield step

    def _only_simplifies(self, mutant: Mutant) -> bool:
        scores = map(self.space.awkwardness, (self.product, *(step.parts[0].product for step in mutant)))
        return all(later < earlier for earlier, later in itertools.pairwise(scores))


def _repeats(last: Label, label: Label) -> bool:
    return label.verb == last.verb and (label.image_axis or 0) > (last.image_axis or 0)
