"""Lists a graph's mutants with their costs, and applies one by name."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from mlcc.errors import InputError
from mlcc.ir import Graph
from mlcc.passes.search.costs import Cost, Gain, difference, total_us
from mlcc.passes.search.moves import Move, MoveSource
from mlcc.passes.search.rounds import Outcome, tidy, with_gain
from mlcc.passes.search.windows import SearchWindow, cut_windows
from mlcc.targets.backend import Backend


@dataclass(frozen=True)
class Appraisal:
    """A move, with the time of the kernels that it replaces and what it would save of that."""

    move: Move
    replaced_us: float
    gain: Gain


def appraise(graph: Graph, source: MoveSource, cost: Cost, backend: Backend) -> Iterator[Appraisal]:
    """Every move that the source offers on the graph. Each is costed in its window, once for equal layers."""
    windows = cut_windows(graph, backend)
    kernels_of = cache(cost)
    moves_in = cache(lambda window: list(source(window.graph)))
    known: dict[Hashable, tuple[float, Gain]] = {}

    def compared(before: Graph, move: Move) -> tuple[float, Gain]:
        old, new = kernels_of(before), cost(tidy(move.apply()))
        return total_us(difference(old, new)[0]), Gain.between(old, new)

    def in_window(window: SearchWindow, move: Move) -> tuple[float, Gain] | None:
        key = window.key, move.signature
        if key not in known:
            alike = (other for other in moves_in(window) if other.signature == move.signature)
            twin = next((other for other in alike if other.origins == move.origins), None)
            if twin is None:
                return None
            known[key] = compared(window.graph, twin)
        return known[key]

    for move in source(graph):
        found = (in_window(window, move) for window in windows if window.admits(move))
        replaced_us, gain = next(filter(None, found), None) or compared(graph, move)
        yield Appraisal(move, replaced_us, gain)


def force(name: str, offered: Iterable[tuple[Graph, Move]], cost: Cost) -> tuple[Graph, Outcome]:
    """The graph that has the move of that name, and what the move makes of it, whatever it costs."""
    names = []
    for graph, move in offered:
        if move.name == name:
            result = tidy(move.apply())
            return graph, Outcome(result, (with_gain(move, Gain.between(cost(graph), cost(result))),))
        names.append(move.name)
    near = difflib.get_close_matches(name, dict.fromkeys(names), cutoff=0.3)
    raise InputError(
        f"--force-mutant {name!r} names no mutant of this model",
        found="" if names else "no mutants at all with these flags",
        needed=f"a name such as {' or '.join(map(repr, near or names[:3]))}" if names else "",
        hint="mlcc inspect MODEL.onnx --mutants, with the same flags",
    )
