"""Picks a few unlike mutants of a product, and works out what each needs corrected."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from mlcc.ir import Builder, DType, Node, ops
from mlcc.ir import scalar as sc
from mlcc.passes.mutation.conv_steps import DILATION, SIDE_BY_SIDE, TILES
from mlcc.passes.mutation.corrections import build_corrected
from mlcc.passes.mutation.enumeration import MOST_ARITHMETIC, MutationSpace, arithmetic, enumerate_mutants, replay
from mlcc.passes.mutation.formulas import agree, formula_of
from mlcc.passes.mutation.patches import Patch, Stripes, cover, volume
from mlcc.passes.mutation.products import Product
from mlcc.passes.mutation.regions import compare
from mlcc.passes.mutation.steps import Label, Mutant, build, name_of

# For each effort: where to look, and how many mutants to add to those of the effort before.
_ROUNDS = (
    (MutationSpace(factors=(2, 4), most_verbs=1, budget=8), 8),
    (MutationSpace(factors=(2, 3, 4), most_verbs=2, budget=8), 4),
)
_ALWAYS_TRIED = ((SIDE_BY_SIDE,), (DILATION,), (TILES,))
_MOST_REFUSALS = 8  # In one round, apart from those of the families that are always tried.

_SAMPLES = 32
_LEAST_SAMPLED_AGREEMENT = 0.15  # Far enough below what is needed that chance rejects nothing good.
_MOST_CORRECTED = 0.6
_MOST_PATCHES = 6


@dataclass(frozen=True)
class Finding:
    """A mutant of some product, which equals the product outside `patches`."""

    name: str
    labels: tuple[Label, ...]
    space: MutationSpace
    patches: tuple[Patch, ...]
    corrected_fraction: float

    def build(self, builder: Builder, product: Product, operands: Sequence[Node], dtype: DType) -> Node:
        """The product's result, by the mutant and its corrections."""
        mutant = replay(product, self.labels, self.space)
        return build_corrected(builder, product, mutant, self.patches, operands, dtype)


@lru_cache(maxsize=1 << 10)
def find_mutants(product: Product, effort: int) -> tuple[Finding, ...]:
    """A greater effort keeps the findings of a lesser one."""
    found = _search(product.thinned(), product.is_narrow, max(0, min(effort, len(_ROUNDS))))
    if isinstance(product.op, ops.MatMul):
        return found
    filters = Stripes(0, product.shape[-1])  # Thinning left two, and every step treats all alike.
    return tuple(replace(thin, patches=tuple((*patch[:-1], filters) for patch in thin.patches)) for thin in found)


@lru_cache(maxsize=1 << 10)
def _search(product: Product, changes_channels: bool, effort: int) -> tuple[Finding, ...]:
    if effort == 0:
        return ()
    earlier = _search(product, changes_channels, effort - 1)
    space, quota = _ROUNDS[effort - 1]
    selector = _Selector(product, replace(space, changes_channels=changes_channels), earlier)
    return (*earlier, *itertools.islice(selector.in_turns(), quota))


class _Selector:
    def __init__(self, product: Product, space: MutationSpace, earlier: Sequence[Finding]) -> None:
        self.product, self.space, self.earlier = product, space, earlier
        self.original = formula_of(product.shapes, product.build)
        self.sample = np.random.default_rng(0).integers(product.shape, size=(_SAMPLES, len(product.shape)))
        self.seen = {_identity([product], self.original)}
        self.refusals = 0

    def in_turns(self) -> Iterator[Finding]:
        """The best of each family, and then the second best of each."""
        families: dict[tuple[str, ...], list[Mutant]] = {}
        known = {finding.labels for finding in self.earlier}
        for mutant in sorted(enumerate_mutants(self.product, self.space), key=partial(_rank, self.product, self.space)):
            if _labels(mutant) not in known:
                families.setdefault(_family(_labels(mutant)), []).append(mutant)

        listed = {_family(finding.labels) for finding in self.earlier}
        owed = [family for family in _ALWAYS_TRIED if family in families and not self.earlier]

        def turn(family: tuple[str, ...]) -> tuple[int, ...]:
            plainest = self.space.awkwardness(families[family][0][-1].parts[0].product)
            return family in listed, plainest, len(family)

        order = dict.fromkeys((*owed, *sorted(families, key=turn)))
        queues = [self._accepted(families[family], insist=family in owed) for family in order]
        return filter(None, (next(queue, None) for queue in (*queues, *queues)))

    def _accepted(self, family: Sequence[Mutant], *, insist: bool) -> Iterator[Finding]:
        for mutant in family:
            if self.refusals >= _MOST_REFUSALS and not insist:
                return
            if finding := self._examine(mutant):
                insist = False
                yield finding
            elif not insist:
                self.refusals += 1

    def _examine(self, mutant: Mutant) -> Finding | None:
        product = self.product
        formula = formula_of(product.shapes, lambda builder, operands, dtype: build(builder, mutant, operands, dtype))
        if not self._is_new(mutant, formula):
            return None
        if agree(self.original, formula, product.shape, self.sample).mean() < _LEAST_SAMPLED_AGREEMENT:
            return None

        comparison = compare(self.original, formula, product.shape)
        if comparison is None or comparison.fraction > _MOST_CORRECTED:
            return None

        patches = cover(comparison)
        recomputed = sum(map(volume, patches)) / math.prod(product.shape)
        if len(patches) > _MOST_PATCHES or arithmetic(product, mutant) + recomputed > MOST_ARITHMETIC:
            return None

        labels = _labels(mutant)
        return Finding(name_of(labels, len(product.shape) - 2), labels, self.space, patches, comparison.fraction)

    def _is_new(self, mutant: Mutant, formula: sc.Scalar) -> bool:
        """Steps whose views compose to the same formula, around the same products, are one mutant."""
        key = _identity([part.product for part in mutant[-1].parts], formula)
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new


def _identity(products: Sequence[Product], formula: sc.Scalar) -> tuple[object, ...]:
    """Leading axes of size 1 make no difference to a product."""
    shapes = (shape for product in products for shape in product.shapes)
    squeezed = (tuple(itertools.dropwhile(lambda extent: extent == 1, shape)) for shape in shapes)
    return (formula, *(product.op for product in products), *squeezed)


def _labels(mutant: Mutant) -> tuple[Label, ...]:
    return tuple(step.label for step in mutant)


def _family(labels: Sequence[Label]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(label.family for label in labels))


def _rank(product: Product, space: MutationSpace, mutant: Mutant) -> tuple[float, ...]:
    """The plainest product first, then steps that go along the whole image, then the least padding."""
    return space.awkwardness(mutant[-1].parts[0].product), -len(mutant), arithmetic(product, mutant)
