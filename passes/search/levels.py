"""What each optimisation level searches, and for how long."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from mlcc.ir import Graph
from mlcc.options import Options
from mlcc.passes import mutation, substitution
from mlcc.passes.search.costs import Cost
from mlcc.passes.search.moves import MoveSource, Round
from mlcc.passes.search.mutants import Appraisal, appraise, force
from mlcc.passes.search.rounds import Budget, Outcome, repeat, search
from mlcc.targets.backend import Backend

BUDGETS = {
    2: Budget(
        steps=64,
        window_steps=range(6, 32),
        steps_per_us=2,
        depth=2,
        rounds=4,
        contenders=6,
        most_nodes=48,
        least_slack_us=1.5,
    ),
    3: Budget(steps=600, window_steps=range(16, 150), steps_per_us=10, depth=4, rounds=6, contenders=16),
}


def improve(
    graphs: Sequence[Graph], options: Options, cost: Cost, backend: Backend, *, mutates: bool = True
) -> list[Outcome]:
    """Searches from each canonical block. With a forced mutant that is the only change, so that nothing undoes it."""
    if options.force_mutant is not None:
        levels = dict.fromkeys((max(options.level, 2), 3))
        offered = ((graph, move) for level in levels for graph in graphs for move in _mutants(level)(graph))
        mutated, outcome = force(options.force_mutant, offered, cost)
        return [outcome if graph is mutated else Outcome(graph) for graph in graphs]
    if options.level not in BUDGETS:
        return [Outcome(graph) for graph in graphs]

    budget, mutants = BUDGETS[options.level], [_mutants(options.level)] if mutates else []
    return [search(graph, [substitution.moves], cost, backend, budget, mutants) for graph in graphs]


def improve_again(graph: Graph, rounds: Sequence[Round], options: Options, backend: Backend) -> Outcome:
    sources: dict[str, MoveSource] = {"substitution": substitution.moves, "mutation": _mutants(options.level)}
    return Outcome(repeat(graph, rounds, sources, backend), rounds=tuple(rounds))


def list_mutants(graph: Graph, options: Options, cost: Cost, backend: Backend) -> Iterator[Appraisal]:
    """The mutants of a canonical graph that the search chooses from, and that can be forced."""
    return appraise(graph, _mutants(options.level), cost, backend)


def _mutants(level: int) -> MoveSource:
    return partial(mutation.moves, effort=2 if level == 3 else 1)
