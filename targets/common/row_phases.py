"""Takes a row nest apart into phases: the reductions that can run side by side, and then the stores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import RowNest, Store, extent_of
from mlcc.targets.common import loops
from mlcc.targets.common.loops import Axes, Stores


@dataclass(frozen=True)
class ReductionTerm(Store):
    """Combines `value` into the row's total number `buffer`, where `mask` holds. It is rewritten as a store is."""

    combine: str = "add"
    phase: int = 0

    @property
    def total(self) -> sc.Scalar:
        """What stands for the result in later phases."""
        return sc.argument(self.buffer, self.value.dtype)


@dataclass(frozen=True)
class RowStore(Store):
    """A store that is made once for each row."""


@lru_cache(maxsize=64)
def split_into_phases(problem: RowNest) -> tuple[Stores, Axes, Axes]:
    """The problem as terms, row stores and plain stores, with its rows and its columns merged where they can be."""
    columns = [column for column in problem.columns if column != 0]
    rows = {ix.as_atom(row) for row in problem.rows}
    terms: dict[sc.Scalar, ReductionTerm] = {}

    def extract(node: sc.Scalar) -> sc.Scalar:
        if not isinstance(node, sc.Reduction) or node.extents != tuple(map(extent_of, columns)):
            return node
        if any(isinstance(leaf, ix.Variable) and leaf not in rows for leaf in node.leaves):
            return node
        if node not in terms:
            needed = set(sc.walk(node.body))
            phase = max((term.phase + 1 for term in terms.values() if term.total in needed), default=0)
            body = sc.substitute(node.body, ix.bind(node.variables, columns))
            terms[node] = ReductionTerm(len(terms), 0, body, (), node.combine, phase)
        return terms[node].total

    def classify(store: Store) -> Store:
        value = sc.transform(store.value, extract)
        moves = any(ix.depends_on(index, *columns) for index in (store.offset, *store.mask))
        if moves or value.depends_on(*columns):
            return replace(store, value=value)
        return RowStore(store.buffer, store.offset, value, store.mask)

    stores = tuple(map(classify, problem.stores))
    stores, merged_rows = loops.coalesce((*terms.values(), *stores), problem.rows, "row")
    stores, merged_columns = loops.coalesce(stores, problem.columns, "column")
    return loops.expand_windows(stores), merged_rows, merged_columns
