"""Learns from what a model assumes of its inputs' sizes, so that importing it again needs fewer assumptions.

If two sizes must be equal, one stands for both. If a size must be a multiple of 32, it becomes `32 * q`. Either way
the algebra then proves what it had to assume, and the addresses in kernels are simpler.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlcc.importer.exhaustive import SizeGrid
from mlcc.ir import Graph, Procedure
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Check, Let, sizes_in
from mlcc.ir.index import Dim, Size


@dataclass
class Facts:
    """What stands for some of the inputs' sizes, and the steps after which that holds."""

    bindings: dict[ix.Expression, Dim] = field(default_factory=dict)
    steps: list[Check | Let] = field(default_factory=list)

    def apply(self, dim: Dim) -> Dim:
        return ix.substitute(dim, self.bindings)

    def bind(self, size: Size, value: Dim) -> None:
        self.bindings = {old: ix.substitute(new, {size.expression: value}) for old, new in self.bindings.items()}
        self.bindings[size.expression] = value


def input_checks(graph: Graph) -> list[Check]:
    """Those that every run makes, of its inputs' sizes alone."""
    steps = graph.steps if isinstance(graph, Procedure) else ()
    return [step for step in steps if isinstance(step, Check) and sizes_in(step.difference).keys() <= {*graph.sizes}]


def learn(checks: Sequence[Check], sizes: Sequence[Size]) -> Facts:
    facts = Facts(steps=list(checks))
    for check in checks:
        if solved := solve(facts.apply(check.difference), reversed(sizes)):
            facts.bind(*solved)

    differences = [facts.apply(check.difference) for check in checks]
    for size in sizes:
        if own := [difference for difference in differences if list(sizes_in(difference)) == [size]]:
            _learn_period(facts, size, own)
    return facts


def solve(difference: Dim, unknowns: Iterable[Size]) -> tuple[Size, Dim] | None:
    """The first unknown that `difference == 0` gives as a size in terms of the others."""
    for size in unknowns:
        for sign in (1, -1):
            value = size.expression - sign * difference
            if size in ix.leaves(difference) and size not in ix.leaves(value) and ix.never_negative(value):
                return size, value
    return None


def _learn_period(facts: Facts, size: Size, differences: Sequence[Dim]) -> None:
    """Finds `period * q + start + r`, with `r` below some width, that covers all the values that pass."""
    grid = SizeGrid(size.expression)
    if not grid.complete:
        return
    passing = grid.dim(size.expression)[np.all([grid.dim(difference) == 0 for difference in differences], axis=0)]
    runs = np.split(passing, np.flatnonzero(np.diff(passing) > 1) + 1)
    if len(runs) < 2:
        return

    # The range may cut the first run and the last one short.
    width = max(map(len, runs))
    start = int(runs[0][-1]) - width + 1
    period = int(runs[1][0]) - start
    if period <= width or ((passing - start) % period >= width).any():
        return

    start = -(-start % period)
    shifted = size.expression - start
    low, usual, high = ((int(value) - start) // period for value in (passing[0], size.usual, passing[-1]))
    whole = Size(str(shifted // period), low, min(max(usual, low), high), high)
    rest = Size(str(shifted % period), 0, min((size.usual - start) % period, width - 1), width - 1)

    facts.steps.append(Let(whole, sc.index_value(shifted // period)))
    facts.steps += [Let(rest, sc.index_value(shifted % period))] if width > 1 else []
    facts.bind(size, period * whole.expression + start + (rest.expression if width > 1 else 0))
