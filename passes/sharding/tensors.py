"""Divides each layer's tensors among the shards. The choices are those of an integer program, as in Alpa."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from mlcc.ir import Node, ops
from mlcc.passes.sharding.costs import ALL_REDUCE, Costs, collective_for
from mlcc.passes.sharding.flow import Flow, operands_of
from mlcc.passes.sharding.integer_program import IntegerProgram
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, Split, largest_share
from mlcc.passes.sharding.strategies import Strategy, formula_of

_CONTEXT = 24  # Nodes on either side that must be alike, for two nodes to count as the same in equal layers.
_SMALL_WEIGHT = 0.1  # Of the mean. A smaller one is split only if that saves time.
_TIE_US = 1e-3


def divide_tensors(
    flow: Flow, costs: Costs, shards: int, taken: Container[tuple[Node, int]], room: float | None
) -> dict[Node, Strategy]:
    """The fastest plan that splits every weight of any size, and if it can, holds no more than `room` bytes.

    The `taken` axes are divided with the batch.
    """
    if shards == 1:
        return {}
    options = _Candidates(flow, shards, taken).options()
    return _Program(flow, costs, shards, options).solve(room)


class _Candidates:
    """Spreads a split of each axis as far as the formulas let it, and keeps those that reach a weight."""

    def __init__(self, flow: Flow, shards: int, taken: Container[tuple[Node, int]]) -> None:
        self._flow, self._shards, self._taken = flow, shards, taken
        self._seen: set[tuple[Node, Split]] = set()
        self._assigned: defaultdict[Node, list[Node]] = defaultdict(list)  # Between a value and its `Fetch`.
        for assign in flow.assigns:
            if fetch := flow.divisible.get(assign.local):
                self._assigned[assign.value].append(fetch)
                self._assigned[fetch].append(assign.value)

    def options(self) -> dict[Node, list[Strategy]]:
        flow = self._flow
        options = {node: {Strategy.replicated(len(operands_of(node))): None} for node in flow.nodes}
        for node in flow.nodes:
            for axis in (axis for axis, dim in enumerate(node.shape) if isinstance(dim, int) and dim > 1):
                found = list(self._spread(node, Split.of_axis(node.shape, axis, self._shards)))
                for member, strategy in found if any(member in flow.weights for member, _ in found) else ():
                    options[member][strategy] = None

        for node in flow.nodes:
            may_be_partial = [any(x.result is PARTIAL for x in options[operand]) for operand in operands_of(node)]
            for strategy in formula.linear if any(may_be_partial) and (formula := formula_of(node)) else ():
                if all(may or x is not PARTIAL for may, x in zip(may_be_partial, strategy.operands, strict=True)):
                    options[node][strategy] = None
        return {node: sorted(found, key=repr) for node, found in options.items()}  # Alike for equal layers.

    def _spread(self, start: Node, split: Split) -> Iterator[tuple[Node, Strategy]]:
        pending = [(start, split)]
        while pending:
            node, split = item = pending.pop()
            if item in self._seen or (node, split.axis) in self._taken:
                continue
            self._seen.add(item)
            pending += [(other, split) for other in self._assigned[node]]

            for member, strategy in self._around(node, split):
                pairs = zip((member, *operands_of(member)), (strategy.result, *strategy.operands), strict=True)
                splits = [(tensor, layout) for tensor, layout in pairs if isinstance(layout, Split)]
                if not any((tensor, layout.axis) in self._taken for tensor, layout in splits):
                    yield member, strategy
                    pending += splits

    def _around(self, node: Node, split: Split) -> Iterator[tuple[Node, Strategy]]:
        """The strategies that give this split, and those that take it."""
        if isinstance(node.op, ops.Constant) or (isinstance(node.op, ops.Fetch) and self._may_hold(node, split)):
            yield node, Strategy(split, ())
        elif (formula := formula_of(node)) and (strategy := formula.giving(split)):
            yield node, strategy
        for user, position in self._flow.users[node]:
            if formula := formula_of(user):
                strategy = formula.following(position, split) or (None if position else formula.by_rows_of_table(split))
                yield from [(user, strategy)] if strategy else ()

    def _may_hold(self, fetch: Node, split: Split) -> bool:
        is_free = all((value, split.axis) not in self._taken for value in self._assigned[fetch])
        return is_free and split.axis in self._flow.divisible_axes(fetch) and split.periods(fetch.shape) == 1


class _Edge(NamedTuple):
    """The layout that each of a reader's strategies wants."""

    reader: int  # Its class.
    wants: tuple[Layout, ...]
    is_in_place: bool = False
    is_awaited: bool = True  # If not, later kernels hide the latency of its exchange.


class _Program:
    """Each class of nodes chooses a strategy, and each edge a pair of layouts that agrees with its two ends."""

    def __init__(self, flow: Flow, costs: Costs, shards: int, options: Mapping[Node, list[Strategy]]) -> None:
        self._flow, self._costs, self._shards, self._options = flow, costs, shards, options
        self._classes = _equal_nodes(flow, options)
        self._program = IntegerProgram()
        self._held: dict[int, float] = defaultdict(float)

        members = {number: node for node, number in self._classes.items()}
        counts = Counter(self._classes.values())
        self._choices = {number: self._add_choice(node, counts[number]) for number, node in members.items()}
        edges = self._edges()
        alike = Counter((self._classes[node], tuple(dict.fromkeys(edges[node]))) for node in flow.nodes)
        for (number, own), count in alike.items():
            if len(options[members[number]]) > 1 or any(edge.is_in_place for edge in own):
                self._add_edges(members[number], own, count)

    def solve(self, room: float | None) -> dict[Node, Strategy]:
        chosen = (room is not None and self._program.solve((self._held, room))) or self._program.solve()
        assert chosen, "replicating everything is always possible"
        pairs = {x: zip(self._choices[self._classes[x]], self._options[x], strict=True) for x in self._flow.nodes}
        return {node: next(strategy for variable, strategy in own if variable in chosen) for node, own in pairs.items()}

    def _add_choice(self, node: Node, count: int) -> list[int]:
        costs, shards, options = self._costs, self._shards, self._options[node]
        times = [_TIE_US if strategy.result is PARTIAL else 0.0 for strategy in options]
        if not isinstance(node.op, ops.Reduce):  # Splitting a norm would save less than its lost fusion costs.
            times = [time + costs.node_us(node, (x, shards)) for time, x in zip(times, options, strict=True)]
        if node in self._flow.weights and costs.stored_bytes(node) >= _SMALL_WEIGHT * self._mean_weight:
            times = [self._unsplit_us if strategy.result is REPLICATED else 0 for strategy in options]
        variables = self._program.add_choice([count * (time - min(times)) for time in times])
        for variable, strategy in zip(variables, options, strict=True) if self._flow.is_held(node) else ():
            self._held[variable] = count * costs.stored_bytes(node) * largest_share(strategy.result, shards)
        return variables

    @cached_property
    def _mean_weight(self) -> float:
        return fmean(map(self._costs.stored_bytes, self._flow.weights))

    @cached_property
    def _unsplit_us(self) -> float:
        """The price of holding a whole weight: more than any exchanges that splitting it could need."""
        largest = max(self._costs.sent_bytes(x) for x in self._flow.nodes if self._costs.node_us(x))
        return 8 * self._costs.exchange_us(ALL_REDUCE, largest, self._shards)

    def _edges(self) -> defaultdict[Node, list[_Edge]]:
        flow, edges = self._flow, defaultdict[Node, list[_Edge]](list)
        for node in flow.nodes:
            for position, operand in enumerate(operands_of(node)):
                wants = tuple(strategy.operands[position] for strategy in self._options[node])
                edges[operand].append(
                    _Edge(self._classes[node], wants, isinstance(node.op, ops.Update) and not position)
                )
        for assign in flow.assigns:
            fetch = flow.divisible.get(assign.local)
            wants = tuple(strategy.result for strategy in self._options[fetch]) if fetch else (REPLICATED,)
            is_in_place = isinstance(assign.value.op, ops.Update)
            edges[assign.value].append(_Edge(self._classes[fetch] if fetch else -1, wants, is_in_place))
        for node in flow.procedure.results:
            edges[node].append(_Edge(-1, (REPLICATED,), is_awaited=not flow.users[node]))
        return edges

    def _add_edges(self, node: Node, edges: Sequence[_Edge], count: int) -> None:
        """Readers that want the same layout share the exchange that makes it."""
        haves = _by_layout([x.result for x in self._options[node]], self._choices[self._classes[node]])
        exchanges: dict[tuple[Layout, Layout, bool], int] = {}
        for edge in edges:
            wants = _by_layout(edge.wants, self._choices[edge.reader]) if edge.reader >= 0 else {REPLICATED: []}
            allowed = [(have, want) for have in haves for want in wants if self._allows(node, edge, have, want)]
            for pair, variable in self._program.add_pairs(haves, wants, allowed).items():
                if collective := collective_for(*pair):
                    if (key := (*pair, edge.is_awaited)) not in exchanges:
                        time = self._costs.exchange_us(collective, self._costs.sent_bytes(node), self._shards)
                        time -= 0 if edge.is_awaited else self._costs.backend.peer_link.latency_us
                        exchanges[key] = self._program.add_variable(count * time)
                    self._program.require_at_most(variable, exchanges[key])

    def _allows(self, node: Node, edge: _Edge, have: Layout, want: Layout) -> bool:
        if have == want or edge.is_in_place:
            return have == want
        return have is REPLICATED or (want is not PARTIAL and node not in self._flow.constants)


def _by_layout(layouts: Sequence[Layout], variables: Sequence[int]) -> dict[Layout, list[int]]:
    found = defaultdict(list)
    for layout, variable in zip(layouts, variables, strict=True):
        found[layout].append(variable)
    return found


def _equal_nodes(flow: Flow, options: Mapping[Node, list[Strategy]]) -> dict[Node, int]:
    """Numbers the classes. Exporters write equal layers in the same order, so a node is known by its neighbours there.

    What is stored may stand anywhere, and so is known by its first reader.
    """
    numbers: dict[Hashable, int] = {}

    def number(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    def kind(node: Node) -> int:
        return number((type(node.op), node.type, frozenset(options[node]), node in flow.weights))

    computed = [x for x in flow.nodes if not flow.users[x] or not (x in flow.constants or flow.is_held(x))]
    kinds = list(map(kind, computed))
    windows = (tuple(kinds[max(at - _CONTEXT, 0) : at + _CONTEXT + 1]) for at in range(len(kinds)))
    classes = {x: number((own, window)) for x, own, window in zip(computed, kinds, windows, strict=True)}
    for node in (node for node in reversed(flow.nodes) if node not in classes):
        reader, position = flow.users[node][0]
        classes[node] = number((kind(node), classes[reader], position))
    return classes
