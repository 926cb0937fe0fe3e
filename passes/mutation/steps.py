"""What mutants are made of. A step rearranges a product's operands, computes others, and rearranges the result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias, TypeVar

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.passes.common import views
from mlcc.passes.mutation.products import Extents, Product

Position: TypeAlias = tuple[Index, ...]
Item = TypeVar("Item")


@dataclass(frozen=True)
class IndexMap:
    """A tensor of `shape` that reads another at `source(position)`, and is 0 where that lies outside the other.

    Enumeration calls `source` on integers, which is cheap. It meets symbols only once a mutant is worth building.
    """

    shape: Extents
    source: Callable[[Position], Position]

    def of(self, builder: Builder, x: Node) -> Node:
        """The map applied to `x`, as one view with any that `x` already is."""
        position = self.source(ix.axes_of(self.shape))
        indices = views.broadcast_index(position, x.shape)
        inside = [side for index, extent in zip(position, x.shape, strict=True) for side in sc.in_range(index, extent)]
        return views.viewed(builder, ops.View.create(self.shape, indices, inside, sc.literal(0, x.dtype)), x)


class StepKind(IntEnum):
    """Kinds of step follow each other in this order only, since another order gives the same mutant."""

    SLICE = 0
    FOLD = 1
    PAD = 2
    FINISH = 3  # No step follows these.


@dataclass(frozen=True)
class Label:
    """What a step does. It identifies the step among those of one product."""

    kind: StepKind
    family: str  # Steps that differ only in axis or amount.
    verb: str
    amount: int = 0
    image_axis: int | None = None  # Set if the step can be repeated on the image's later axes.


@dataclass(frozen=True)
class StepPart:
    """A product, and how the first of its operands come from the operands before the step. The rest are unchanged."""

    product: Product
    entries: tuple[IndexMap, ...]
    exchanged: bool = False  # Whether the two operands then trade places.

    def operands(self, builder: Builder, outer: Sequence[Node]) -> list[Node]:
        entered = [entry.of(builder, x) for entry, x in zip(self.entries, outer, strict=False)]
        return [*(reversed(entered) if self.exchanged else entered), *outer[len(entered) :]]


@dataclass(frozen=True)
class MutationStep:
    """The result before the step is `exit` of the parts' results, concatenated along `axis`."""

    label: Label
    parts: tuple[StepPart, ...]
    exit: IndexMap
    axis: int = 0


Mutant: TypeAlias = tuple[MutationStep, ...]  # Each step rewrites the product that the one before it computes.


def build(builder: Builder, mutant: Mutant, operands: Sequence[Node], dtype: DType) -> Node:
    """The mutant's result, uncorrected."""
    step, later = mutant[0], mutant[1:]
    results = []
    for part in step.parts:
        entered = part.operands(builder, operands)
        results.append(build(builder, later, entered, dtype) if later else part.product.build(builder, entered, dtype))
    return step.exit.of(builder, builder.concat(results, step.axis))


def name_of(labels: Sequence[Label], image_rank: int) -> str:
    """A step that is repeated along the image is named once, with an amount for each axis: `tiles-to-batch-2x2`."""
    words = []
    for verb, group in itertools.groupby(labels, lambda label: label.verb):
        run = list(group)
        if run[0].image_axis is None:
            words += [f"{verb}-{label.amount}" if label.amount else verb for label in run]
        else:
            amounts = {label.image_axis: label.amount for label in run}
            words.append(f"{verb}-" + "x".join(str(amounts.get(axis, 1)) for axis in range(1, image_rank + 1)))
    return "+".join(words)


def put(items: Sequence[Item], place: int, item: Item) -> tuple[Item, ...]:
    """The items with one replaced. `place` is not negative."""
    return (*items[:place], item, *items[place + 1 :])


def swapped(items: Sequence[Item], first: int, second: int) -> tuple[Item, ...]:
    """The items with two exchanged."""
    return put(put(items, first, items[second]), second, items[first])


def stretch(shape: Extents, axis: int, length: int, start: int = 0, step: int = 1) -> IndexMap:
    """A slice along one axis, or a pad where it passes the ends."""
    return IndexMap(put(shape, axis, length), lambda at: put(at, axis, start + at[axis] * step))


def unchanged(shape: Extents) -> IndexMap:
    """The identity, or the corner of a larger tensor."""
    return IndexMap(shape, lambda at: at)


def ceil_divide(top: int, bottom: int) -> int:
    """The quotient, rounded up."""
    return -(-top // bottom)
