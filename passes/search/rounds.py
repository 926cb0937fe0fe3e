"""The search over a whole graph: each distinct window once, then the winners together, and again while that pays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest

from mlcc.ir import Graph, Node
from mlcc.passes.manager import PassManager
from mlcc.passes.pipeline import DCE, FOLD_SCALES, LOCAL, SHAPING
from mlcc.passes.search.best_first import UPHILL, Explorer, SearchState
from mlcc.passes.search.costs import Cost, Gain, difference, total_us
from mlcc.passes.search.moves import Move, MoveSource, Rewrite, Round, Turn
from mlcc.passes.search.windows import SearchWindow, cut_windows, splice
from mlcc.targets.backend import Backend

_TIDYING = (DCE, *LOCAL, *SHAPING, FOLD_SCALES)
_CONTENDERS_PER_WINDOW = 2


@dataclass(frozen=True)
class Budget:
    """How long to search, in steps and never in seconds, so that builds repeat. A step is about one move tried."""

    steps: int  # For the first round. Each later one has half as many as the one before.
    window_steps: range  # The least that is worth starting on a window, to the most that one gets.
    steps_per_us: float  # A window gets no more than this for each microsecond that it could possibly save.
    depth: int
    rounds: int
    contenders: int  # How many alternatives that are not clear winners are worth measuring, in each round.
    most_nodes: int = 128  # In a window. A larger one, as around an unrolled loop, is too slow to cost.
    least_slack_us: float = 0.0  # What a kernel must take beyond its least time for reshaping it to be tried.
    uphill: float = UPHILL


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    rewrites: tuple[Rewrite, ...] = ()
    alternatives: tuple[Graph, ...] = ()  # Windows, before and after moves. Measuring their kernels settles the choice.
    rounds: tuple[Round, ...] = ()  # What `repeat` takes.


@dataclass(frozen=True)
class _Contender:
    """A way to rewrite some equal windows."""

    windows: Sequence[SearchWindow]
    start: SearchState
    end: SearchState
    gain: Gain

    @property
    def best_case_us(self) -> float:
        """What it would save in all its windows, if every estimate were wrong in its favour."""
        return (self.gain.us + self.gain.doubt_us) * len(self.windows)


def tidy(graph: Graph) -> Graph:
    """Canonicalises, but merges no products: that is for the search to choose, and would undo some moves."""
    return PassManager(graph).run_to_fixed_point(_TIDYING, graph)


def search(
    graph: Graph,
    sources: Sequence[MoveSource],
    cost: Cost,
    backend: Backend,
    budget: Budget,
    reshaping: Sequence[MoveSource] = (),
) -> Outcome:
    """Afterwards the graph is either the very same one or costs less.

    The moves of `reshaping` remove no launch, so they are not tried where launching is most of the time.
    """
    return _GraphSearch(sources, reshaping, cost, backend, budget).run(graph)


def repeat(graph: Graph, rounds: Sequence[Round], sources: Mapping[str, MoveSource], backend: Backend) -> Graph:
    """Makes the moves of an earlier search, and costs nothing. `LookupError` if this graph lacks one of them."""
    for made in rounds:
        windows, edits = cut_windows(graph, backend), []
        for position, turns in made:
            window = windows[position]
            rewritten = window.graph
            for kind, signature, number in turns:
                alike = [x for x in _admitted(window, [sources[kind]], rewritten) if x.signature == signature]
                rewritten = tidy(alike[number].apply())
            edits.append((window, rewritten))
        if (spliced := splice(graph, edits)) is None:
            raise LookupError("the windows depend on each other")
        graph = tidy(spliced)
    return graph


class _GraphSearch:
    def __init__(
        self,
        sources: Sequence[MoveSource],
        reshaping: Sequence[MoveSource],
        cost: Cost,
        backend: Backend,
        budget: Budget,
    ) -> None:
        self._sources, self._reshaping = sources, reshaping
        self._cost, self._backend, self._budget = cost, backend, budget
        self._explorer = Explorer(cost, tidy, budget.uphill)
        self._starts: dict[Hashable, SearchState] = {}
        self._leaders: dict[Hashable, list[SearchState]] = {}

    def run(self, graph: Graph) -> Outcome:
        rewrites: list[Rewrite] = []
        alternatives: list[Graph] = []
        rounds: list[Round] = []
        for number in range(self._budget.rounds):
            windows = cut_windows(graph, self._backend)
            repeats = _equal_windows(windows)
            self._explore(repeats, self._budget.steps >> number)
            contenders = self._shortlist(repeats)
            alternatives += [state.graph for contender in contenders for state in (contender.start, contender.end)]

            winners = sorted(filter(None, map(_confirmed, contenders)), key=lambda winner: -winner.gain.us)
            outcome = self._applied(graph, windows, winners)
            if outcome is None and len(winners) > 1:  # Winners may get in each other's way.
                outcome = self._applied(graph, windows, winners[:1])
            if outcome is None:
                break

            graph = outcome.graph
            rewrites += outcome.rewrites
            rounds += outcome.rounds
        return Outcome(graph, tuple(rewrites), tuple(dict.fromkeys(alternatives)), tuple(rounds))

    def _explore(self, repeats: Sequence[Sequence[SearchWindow]], steps: int) -> None:
        """Searches the new windows. Moves that can remove a launch are few and pay best, so they go first in all."""
        budget, explorer = self._budget, self._explorer
        stakes = self._start_new_windows(repeats, most=steps)
        stakes = {window: us for window, us in stakes.items() if budget.steps_per_us * us >= budget.window_steps.start}
        last_step = explorer.steps_taken + steps

        matched = {window: us for window, us in stakes.items() if any(_admitted(window, self._sources, window.graph))}
        self._sweep(matched, self._sources, self._sources, steps * 2 // 3)

        slack = {window: us for window, us in stakes.items() if self._reshaping and self._has_slack(window)}
        self._sweep(slack, self._reshaping, [*self._sources, *self._reshaping], last_step - explorer.steps_taken)

    def _start_new_windows(self, repeats: Sequence[Sequence[SearchWindow]], most: int) -> dict[SearchWindow, float]:
        """Costs those with the most arithmetic. Returns the time that each could save, with its repeats."""
        small = [windows for windows in repeats if len(windows[0].covered) <= self._budget.most_nodes]
        fresh = [windows for windows in small if windows[0].key not in self._leaders]
        fresh.sort(key=lambda windows: -windows[0].multiply_adds * len(windows))

        stakes = {}
        for window, *others in fresh[:most]:
            start = self._starts[window.key] = self._explorer.start(window.graph)
            self._leaders[window.key] = []
            floor = max((kernel.least_us for kernel in start.kernels), default=0)
            stakes[window] = (start.time_us - floor) * (1 + len(others))
        return stakes

    def _has_slack(self, window: SearchWindow) -> bool:
        kernels, estimates = self._starts[window.key].kernels, self._explorer.estimates
        return any(estimates.time_us(kernel) - kernel.least_us >= self._budget.least_slack_us for kernel in kernels)

    def _sweep(
        self, stakes: Mapping[SearchWindow, float], first: Sequence[MoveSource], later: Sequence[MoveSource], steps: int
    ) -> None:
        """Shares the steps among the windows by the time that each could save. A path starts with a move of `first`."""
        budget, explorer = self._budget, self._explorer
        last_step = explorer.steps_taken + steps
        least = budget.window_steps.start
        at_stake = sum(stakes.values())
        for window in sorted(stakes, key=lambda window: -stakes[window]):
            left = last_step - explorer.steps_taken
            if left < least:
                break
            most = min(budget.window_steps.stop, int(budget.steps_per_us * stakes[window]))
            share = min(most, max(least, round(left * stakes[window] / at_stake)))
            at_stake -= stakes[window]

            start = self._starts[window.key]
            opening = _admitted(window, first, window.graph)
            found = explorer.explore(start, opening, partial(_admitted, window, later), share, budget.depth)
            self._leaders[window.key] = _leaders(start, [*self._leaders[window.key], *found])

    def _shortlist(self, repeats: Sequence[Sequence[SearchWindow]]) -> list[_Contender]:
        """The clear winners by the quick estimates, and the few others that could save the most if those are off."""
        contenders = []
        for windows in repeats:
            for end in self._leaders.get(windows[0].key, ()):
                start = self._starts[windows[0].key]
                gain = Gain.estimated(start.kernels, end.kernels, self._explorer.estimates.time_us)
                contenders.append(_Contender(windows, start, end, gain))

        clear = [contender for contender in contenders if contender.gain.is_clear]
        doubtful = [contender for contender in contenders if not contender.gain.is_clear and contender.best_case_us > 0]
        doubtful.sort(key=lambda contender: -contender.best_case_us)
        return clear + doubtful[: self._budget.contenders]

    def _applied(self, graph: Graph, windows: list[SearchWindow], winners: Sequence[_Contender]) -> Outcome | None:
        """The graph with the winners made, if it then costs less. Of two that overlap, one waits for a later round."""
        edits: list[tuple[SearchWindow, Graph]] = []
        rewrites: list[Rewrite] = []
        turns: list[tuple[int, Sequence[Turn]]] = []
        claimed: set[Node] = set()
        everything = [*self._sources, *self._reshaping]
        for winner in winners:
            for window in winner.windows:
                if not claimed.isdisjoint(window.covered):
                    continue
                if replayed := self._explorer.replay(winner.end, window.graph, partial(_admitted, window, everything)):
                    rewritten, moves = replayed
                    claimed |= window.covered
                    edits.append((window, rewritten))
                    rewrites += _records(winner.start, winner.end, [move for move, _ in moves])
                    turns.append((windows.index(window), [turn for _, turn in moves]))

        spliced = splice(graph, edits) if edits else None
        if spliced is None:
            return None
        result = tidy(spliced)
        gone, new = difference(self._cost(graph), self._cost(result))
        return Outcome(result, tuple(rewrites), rounds=(turns,)) if total_us(new) < total_us(gone) else None


def _equal_windows(windows: Sequence[SearchWindow]) -> list[list[SearchWindow]]:
    by_key: defaultdict[Hashable, list[SearchWindow]] = defaultdict(list)
    for window in windows:
        by_key[window.key].append(window)
    return list(by_key.values())


def _admitted(window: SearchWindow, sources: Sequence[MoveSource], graph: Graph) -> Iterator[Move]:
    """The sources take turns, so that a short search sees some of each. Corrections seldom pay, and come last."""
    offers = (filter(window.admits, source(graph)) for source in sources)
    ordered = [sorted(moves, key=lambda move: move.corrected_fraction) for moves in offers]
    return filter(None, chain.from_iterable(zip_longest(*ordered)))


def _leaders(start: SearchState, found: Sequence[SearchState]) -> list[SearchState]:
    """The cheapest few that have other kernels than the start and each other."""
    leaders: list[SearchState] = []
    for state in sorted(found, key=lambda state: (state.time_us, len(state.path))):
        if all(any(difference(other.kernels, state.kernels)) for other in (start, *leaders)):
            leaders.append(state)
    return leaders[:_CONTENDERS_PER_WINDOW]


def _confirmed(contender: _Contender) -> _Contender | None:
    """The contender with its gain by records and exact estimates, if that is clear."""
    before, after = contender.start.kernels, contender.end.kernels
    gone, new = difference(before, after)
    if not contender.gain.is_clear and not all(kernel.measured for kernel in (*gone, *new)):
        return None
    gain = Gain.between(before, after)
    return replace(contender, gain=gain) if gain.is_clear else None


def _records(start: SearchState, end: SearchState, moves: Sequence[Move]) -> Iterator[Rewrite]:
    """Each move with its own gain, which for an uphill one is negative."""
    for move, before, after in zip(moves, (start, *end.path), end.path, strict=False):
        yield with_gain(move, Gain.between(before.kernels, after.kernels))


def with_gain(move: Move, gain: Gain) -> Rewrite:
    return replace(Rewrite.of(move), gain_us=round(gain.us, 3), gain_source=gain.source)
