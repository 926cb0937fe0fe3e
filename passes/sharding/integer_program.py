"""A program of choices between options, and of pairs of such choices. HiGHS solves it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy import optimize, sparse

Key = TypeVar("Key", bound=Hashable)

# Limits on work and not on time, so that every machine comes to the same plan.
_OPTIONS = {"mip_rel_gap": 1e-5, "node_limit": 2000}


class IntegerProgram:
    """Every variable lies between 0 and 1. Only choices need be integers: all the others then are."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._integers: list[int] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []

    def add_variable(self, cost: float = 0) -> int:
        self._costs.append(cost)
        return len(self._costs) - 1

    def add_choice(self, costs: Iterable[float]) -> list[int]:
        """Just one of the variables is 1."""
        variables = list(map(self.add_variable, costs))
        self._integers += variables
        self._rows.append((dict.fromkeys(variables, 1), 1, 1))
        return variables

    def add_pairs(
        self, left: Mapping[Key, Sequence[int]], right: Mapping[Key, Sequence[int]], allowed: Iterable[tuple[Key, Key]]
    ) -> dict[tuple[Key, Key], int]:
        """That pair is 1 whose two keys have a variable that is. A key with no variables is always chosen."""
        pairs = {pair: self.add_variable() for pair in allowed}
        for side, groups in enumerate((left, right)):
            for key, variables in groups.items():
                own = {variable: 1 for pair, variable in pairs.items() if pair[side] == key}
                self._rows.append((own | dict.fromkeys(variables, -1), not variables, not variables))
        return pairs

    def require_at_most(self, lesser: int, greater: int) -> None:
        self._rows.append(({lesser: 1, greater: -1}, -np.inf, 0))

    def solve(self, *limits: tuple[Mapping[int, float], float]) -> set[int] | None:
        """The variables that are 1, if it can be that each of these sums is within its limit."""
        scaled = (({key: value / most for key, value in terms.items()}, -np.inf, 1) for terms, most in limits)
        terms, low, high = zip(*self._rows, *scaled, strict=True)
        rows, columns, values = zip(*((n, *item) for n, row in enumerate(terms) for item in row.items()), strict=True)
        matrix = sparse.csr_matrix((values, (rows, columns)), (len(terms), len(self._costs)), dtype=float)

        integrality = np.zeros(len(self._costs))
        integrality[self._integers] = 1
        constraints = optimize.LinearConstraint(matrix, low, high)
        found = optimize.milp(
            self._costs, integrality=integrality, bounds=(0, 1), constraints=constraints, options=dict(_OPTIONS)
        )
        return None if found.x is None else set(np.flatnonzero(found.x > 0.5).tolist())
