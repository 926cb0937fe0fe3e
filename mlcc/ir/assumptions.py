"""Finds sizes that a procedure's assumptions allow."""

from __future__ import annotations

from mlcc.errors import InputError
from mlcc.ir.control import Procedure, split_prelude
from mlcc.ir.evaluate import Sizes
from mlcc.ir.graph import Graph
from mlcc.ir.interpreter import Machine

_FARTHEST = 300


def nearest_allowed(graph: Graph, sizes: Sizes) -> dict[str, int]:
    """The sizes, each moved no further than it takes to break the fewest assumptions. The later ones give way first.

    The result also has the sizes that follow from these.
    """
    if not isinstance(graph, Procedure):
        return dict(sizes)
    prelude, _ = split_prelude(graph.steps, graph.sizes)

    def judged(trial: Sizes) -> tuple[int, dict[str, int]]:
        machine: Machine[None] = Machine(trial)
        broken = 0
        for step in prelude:
            try:
                machine.run([step])
            except InputError:
                broken += 1
        return broken, machine.sizes

    fewest, best = judged({size.name: sizes.get(size.name, size.usual) for size in graph.sizes})
    for size in reversed(graph.sizes):
        present = best[size.name]
        nearby = {*range(present - _FARTHEST, present + _FARTHEST + 1), *sizes.values()}
        for value in sorted(nearby, key=lambda value: (abs(value - present), value)):
            if fewest and size.low <= value <= size.high and (trial := judged({**best, size.name: value}))[0] < fewest:
                fewest, best = trial
    return best
