"""Best-first search with backtracking, on a graph that is small enough to cost again after every move."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass

from mlcc.errors import MlccError
from mlcc.ir import Graph
from mlcc.passes.search.costs import Cost, Kernels, QuickEstimates
from mlcc.passes.search.moves import Move, MoveSource, Turn
from mlcc.passes.search.structure import structure

log = logging.getLogger("mlcc")

UPHILL = 1.05  # A graph is searched on from if it costs at most this many times the best.
_ESTIMATE_STEPS = 2  # Estimating a new family of kernels takes as long as trying this many moves.
_NODES_PER_STEP = 16  # A move on a larger graph counts for more.

# One graph may have more moves than there are steps. So it loses priority with each move that is tried from it,
# until a worse or deeper one has its turn.
_AGEING = 0.03
_DEPTH_PENALTY = 0.05


@dataclass(frozen=True, eq=False)
class SearchState:
    """A graph that the search reached, and how."""

    graph: Graph
    key: Hashable
    kernels: Kernels
    time_us: float
    parent: SearchState | None = None
    signature: str = ""  # Of the move from the parent.

    @property
    def path(self) -> tuple[SearchState, ...]:
        """The state after each move from the start."""
        return (*self.parent.path, self) if self.parent else ()


class Explorer:
    """Searches one graph after another, and remembers from each which moves were worth trying."""

    def __init__(self, cost: Cost, tidy: Callable[[Graph], Graph], uphill: float = UPHILL) -> None:
        self.estimates = QuickEstimates()
        self._cost, self._tidy, self._uphill = cost, tidy, uphill
        self.steps_taken = 0
        self._savings: dict[str, float | None] = {}  # By signature, for first moves. None if it was too far uphill.

    def start(self, graph: Graph) -> SearchState:
        kernels = self._cost(graph)
        return SearchState(graph, structure(graph), kernels, sum(map(self.estimates.time_us, kernels)))

    def explore(
        self, start: SearchState, opening: Iterable[Move], moves: MoveSource, steps: int, depth: int
    ) -> list[SearchState]:
        """The graphs that were costed within `steps` steps and `depth` moves, the first of which is in `opening`."""
        last_step = self.steps_taken + steps
        best = start.time_us
        seen = {start.key}
        found: list[SearchState] = []

        queue = [(start.time_us, 0, start, self._by_promise(opening))]
        while queue and self.steps_taken < last_step:
            priority, number, state, remaining = heapq.heappop(queue)
            if state.time_us > self._uphill * best and state is not start:
                continue
            if (move := next(remaining, None)) is None:
                continue
            heapq.heappush(queue, (priority * (1 + _AGEING), number, state, remaining))

            reached = self._try(state, move, seen, self._uphill * best)
            if reached is None:
                continue
            found.append(reached)
            best = min(best, reached.time_us)

            is_idle_mutant = move.kind == "mutation" and _families(reached) == _families(state)
            if len(reached.path) < depth and not is_idle_mutant:
                priority = reached.time_us * (1 + _DEPTH_PENALTY * len(reached.path))
                heapq.heappush(queue, (priority, len(found), reached, _lazily(moves, reached.graph)))
        return found

    def _by_promise(self, moves: Iterable[Move]) -> Iterator[Move]:
        """What paid on an equal layer comes first, and what was hopeless there is left out."""
        hopeful = [move for move in moves if self._savings.get(move.signature, 0) is not None]
        yield from sorted(hopeful, key=lambda move: -(self._savings.get(move.signature) or 0))

    def _try(self, state: SearchState, move: Move, seen: set[Hashable], limit: float) -> SearchState | None:
        self.steps_taken += 1 + state.graph.operation_count // _NODES_PER_STEP
        estimates_before = self.estimates.count
        try:
            graph = self._tidy(move.apply())
            if (key := structure(graph)) in seen:
                return None
            seen.add(key)
            kernels = self._cost(graph)
            time_us = self.estimates.total_us(kernels, limit)
        except MlccError as error:  # The model itself is fine, and compiles without this move.
            log.warning("left out the rewrite %s: %s", move.name, error.message)
            return None

        self.steps_taken += _ESTIMATE_STEPS * (self.estimates.count - estimates_before)
        if state.parent is None:
            saving = None if time_us is None or time_us > self._uphill * state.time_us else state.time_us - time_us
            self._savings.setdefault(move.signature, saving)
        return None if time_us is None else SearchState(graph, key, kernels, time_us, state, move.signature)

    def replay(self, end: SearchState, graph: Graph, moves: MoveSource) -> tuple[Graph, list[tuple[Move, Turn]]] | None:
        """Makes the moves that led to `end` on a graph like the start, with its own weights and names."""
        made = []
        for state in end.path:
            for number, move in enumerate(move for move in moves(graph) if move.signature == state.signature):
                if structure(result := self._tidy(move.apply())) == state.key:
                    made.append((move, Turn(move.kind, move.signature, number)))
                    break
            else:
                return None
            graph = result
        return graph, made


def _families(state: SearchState) -> list[Hashable]:
    return [kernel.family for kernel in state.kernels]


def _lazily(moves: MoveSource, graph: Graph) -> Iterator[Move]:
    yield from moves(graph)
