"""Chooses the size of the pieces that a kernel's work is cut into, by costing that kernel alone in each form."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlcc.ir import Graph, Node
from mlcc.ir.specialising import specialise
from mlcc.passes.search.costs import Cost
from mlcc.passes.search.windows import SearchWindow, cut_kernels
from mlcc.targets.backend import Backend
from mlcc.targets.template import CLIFF

PieceOf: TypeAlias = Callable[[Node], int | None]  # None leaves a node as it is.


@dataclass(frozen=True)
class Cutting:
    pieces: Callable[[Node], Sequence[int]]  # Those worth trying, for a node that starts a kernel.
    apply: Callable[[Graph, PieceOf], Graph]
    team: Callable[[Node], Hashable] = lambda node: node  # Equal for kernels that must be cut alike.


def cut_where_it_pays(graph: Graph, cutting: Cutting, cost: Cost, backend: Backend) -> Graph:
    """Only estimates count, so that records do not change the graph that they were made for."""
    if not any(map(cutting.pieces, graph.nodes)):
        return graph

    teams: defaultdict[Hashable, dict[Node, SearchWindow]] = defaultdict(dict)
    for anchor, window in cut_kernels(graph, backend, lambda node: bool(cutting.pieces(node))).items():
        teams[cutting.team(anchor)][anchor] = window

    known: dict[Hashable, float] = {}

    def time_us(window: SearchWindow, piece: int | None) -> float:
        if (window.key, piece) not in known:
            known[window.key, piece] = _typical_us(cutting.apply(window.graph, lambda _: piece), cost)
        return known[window.key, piece]

    chosen: dict[Node, int | None] = {}
    for team in teams.values():
        pieces = None, *cutting.pieces(next(iter(team)))
        times = {piece: sum(time_us(window, piece) for window in team.values()) for piece in pieces}
        best = min(pieces, key=lambda piece: times[piece] * (CLIFF if piece else 1))
        chosen |= {node: best for window in team.values() for node in window.covered}
    return cutting.apply(graph, chosen.get)


def _typical_us(graph: Graph, cost: Cost) -> float:
    """Between the usual sizes and the largest, at which a kernel that does not spread may take a very long time."""
    largest = [specialise(graph, {size: size.high for size in graph.sizes})] if graph.sizes else []
    times = [sum(kernel.estimate_us for kernel in cost(sized)) for sized in (graph, *largest)]
    return float(math.prod(times) ** (1 / len(times)))
