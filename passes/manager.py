"""Runs passes, verifies what they return, and keeps account."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlcc.ir import Graph, verify
from mlcc.passes.search.moves import Rewrite

Observer = Callable[[str, Graph], None]

# Models settle in a few rounds. The limit keeps the time linear for any graph, which is valid whenever it stops.
MOST_ROUNDS = 12


@dataclass(frozen=True)
class Pass:
    """A function that returns the very same graph when it has nothing to do. It may also list its rewrites."""

    name: str
    run: Callable[[Graph], Graph | tuple[Graph, Sequence[Rewrite]]]


@dataclass(frozen=True)
class PassRecord:
    """What one pass did in all its runs together, counting nodes other than inputs and constants."""

    name: str
    nodes_before: int
    nodes_after: int


class PassManager:
    def __init__(self, graph: Graph, observe: Observer | None = None) -> None:
        self.rewrites: list[Rewrite] = []
        self._observe = observe
        self._first_count = graph.operation_count
        self._removed: dict[str, int] = {}
        self._idle_on: dict[str, Graph] = {}

    def run(self, step: Pass, graph: Graph) -> Graph:
        self._removed.setdefault(step.name, 0)
        if self._idle_on.get(step.name) is graph:
            return graph
        result = step.run(graph)
        if isinstance(result, tuple):
            result, rewrites = result
            self.rewrites += rewrites
        if result is graph:
            self._idle_on[step.name] = graph
            return graph
        self._idle_on.clear()
        verify(result, step.name)
        self._removed[step.name] += graph.operation_count - result.operation_count
        if self._observe:
            self._observe(step.name, result)
        return result

    def run_to_fixed_point(self, steps: Sequence[Pass], graph: Graph) -> Graph:
        for _ in range(MOST_ROUNDS):
            before = graph
            for step in steps:
                graph = self.run(step, graph)
            if graph is before:
                break
        return graph

    @property
    def records(self) -> tuple[PassRecord, ...]:
        """One for each pass, as if all its runs had been in one go: each starts from the count before it."""
        records, count = [], self._first_count
        for name, removed in self._removed.items():
            records.append(PassRecord(name, max(count, 0), max(count - removed, 0)))
            count -= removed
        return tuple(records)
