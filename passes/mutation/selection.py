"""Picks a few unlike mutants of a piece, and works out what each needs corrected."""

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
from mlcc.passes.mutation.enumeration import MOST_ARITHMETIC, Menu, arithmetic, enumerate_mutants, replay
from mlcc.passes.mutation.formulas import agree, formula_of
from mlcc.passes.mutation.patches import Patch, Stripes, cover, volume
from mlcc.passes.mutation.pieces import Piece
from mlcc.passes.mutation.regions import compare
from mlcc.passes.mutation.steps import Label, Mutant, build, name_of

# For each effort: where to look, and how many mutants to add to those of the effort before.
_ROUNDS = (
    (Menu(factors=(2, 4), most_verbs=1, budget=8), 8),
    (Menu(factors=(2, 3, 4), most_verbs=2, budget=8), 4),
)
_ALWAYS_TRIED = ((SIDE_BY_SIDE,), (DILATION,), (TILES,))
_MOST_REFUSALS = 8  # In one round, apart from those of the families that are always tried.

_SAMPLES = 32
_LEAST_SAMPLED_AGREEMENT = 0.15  # Far enough below what is needed that chance rejects nothing good.
_MOST_CORRECTED = 0.6
_MOST_PATCHES = 6


@dataclass(frozen=True)
class Finding:
    """A mutant of some piece, which equals the piece outside `patches`."""

    name: str
    labels: tuple[Label, ...]
    menu: Menu
    patches: tuple[Patch, ...]
    corrected_fraction: float

    def build(self, builder: Builder, piece: Piece, operands: Sequence[Node], dtype: DType) -> Node:
        """The piece's result, by the mutant and its corrections."""
        return build_corrected(builder, piece, replay(piece, self.labels, self.menu), self.patches, operands, dtype)


@lru_cache(maxsize=1 << 10)
def find_mutants(piece: Piece, effort: int) -> tuple[Finding, ...]:
    """A greater effort keeps the findings of a lesser one."""
    found = _search(piece.thinned(), piece.is_narrow, max(0, min(effort, len(_ROUNDS))))
    if isinstance(piece.op, ops.MatMul):
        return found
    filters = Stripes(0, piece.shape[-1])  # Thinning left two, and every step treats all alike.
    return tuple(replace(one, patches=tuple((*patch[:-1], filters) for patch in one.patches)) for one in found)


@lru_cache(maxsize=1 << 10)
def _search(piece: Piece, changes_channels: bool, effort: int) -> tuple[Finding, ...]:
    if effort == 0:
        return ()
    earlier = _search(piece, changes_channels, effort - 1)
    menu, quota = _ROUNDS[effort - 1]
    judge = _Judge(piece, replace(menu, changes_channels=changes_channels), earlier)
    return (*earlier, *itertools.islice(judge.in_turns(), quota))


class _Judge:
    def __init__(self, piece: Piece, menu: Menu, earlier: Sequence[Finding]) -> None:
        self.piece, self.menu, self.earlier = piece, menu, earlier
        self.original = formula_of(piece.shapes, piece.build)
        self.sample = np.random.default_rng(0).integers(piece.shape, size=(_SAMPLES, len(piece.shape)))
        self.seen = {_identity([piece], self.original)}
        self.refusals = 0

    def in_turns(self) -> Iterator[Finding]:
        """The best of each family, and then the second best of each."""
        families: dict[tuple[str, ...], list[Mutant]] = {}
        known = {one.labels for one in self.earlier}
        for mutant in sorted(enumerate_mutants(self.piece, self.menu), key=partial(_rank, self.piece, self.menu)):
            if _labels(mutant) not in known:
                families.setdefault(_family(_labels(mutant)), []).append(mutant)
        listed = {_family(one.labels) for one in self.earlier}
        owed = [one for one in _ALWAYS_TRIED if one in families and not self.earlier]

        def turn(family: tuple[str, ...]) -> tuple[int, ...]:
            plainest = self.menu.awkwardness(families[family][0][-1].parts[0].piece)
            return family in listed, plainest, len(family)

        order = dict.fromkeys((*owed, *sorted(families, key=turn)))
        queues = [self._accepted(families[one], insist=one in owed) for one in order]
        return filter(None, (next(queue, None) for queue in queues * 2))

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
        piece = self.piece
        formula = formula_of(piece.shapes, lambda builder, operands, dtype: build(builder, mutant, operands, dtype))
        if not self._is_new(mutant, formula):
            return None
        if agree(self.original, formula, piece.shape, self.sample).mean() < _LEAST_SAMPLED_AGREEMENT:
            return None
        comparison = compare(self.original, formula, piece.shape)
        if comparison is None or comparison.fraction > _MOST_CORRECTED:
            return None
        patches = cover(comparison)
        recomputed = sum(map(volume, patches)) / math.prod(piece.shape)
        if len(patches) > _MOST_PATCHES or arithmetic(piece, mutant) + recomputed > MOST_ARITHMETIC:
            return None
        labels = _labels(mutant)
        return Finding(name_of(labels, len(piece.shape) - 2), labels, self.menu, patches, comparison.fraction)

    def _is_new(self, mutant: Mutant, formula: sc.Scalar) -> bool:
        """Steps whose views compose to the same formula, around the same products, are one mutant."""
        key = _identity([part.piece for part in mutant[-1].parts], formula)
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new


def _identity(products: Sequence[Piece], formula: sc.Scalar) -> tuple[object, ...]:
    """Leading axes of size 1 make no difference to a product."""
    shapes = (tuple(itertools.dropwhile(lambda extent: extent == 1, shape)) for one in products for shape in one.shapes)
    return (formula, *(one.op for one in products), *shapes)


def _labels(mutant: Mutant) -> tuple[Label, ...]:
    return tuple(step.label for step in mutant)


def _family(labels: Sequence[Label]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(label.family for label in labels))


def _rank(piece: Piece, menu: Menu, mutant: Mutant) -> tuple[float, ...]:
    """The plainest product first, then steps that go along the whole image, then the least padding."""
    return menu.awkwardness(mutant[-1].parts[0].piece), -len(mutant), arithmetic(piece, mutant)
