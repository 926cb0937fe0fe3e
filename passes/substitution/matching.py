"""Finds where rules apply. A proof says nothing about shapes or the rest of the graph, so that is checked here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from mlcc.ir import Graph, Node
from mlcc.ir import index as ix
from mlcc.ir.graph import merged_origins
from mlcc.passes.substitution.bridge import Bridge, Reading
from mlcc.passes.substitution.operators import SeamedType, infer
from mlcc.passes.substitution.terms import (
    SPLITS,
    Assignment,
    Rule,
    Term,
    attribute_variables,
    load,
    operators_in,
    subterms,
    unify,
    variables,
)

_MOST_PARTNERS = 4  # A node is paired with so many siblings, which keeps the number of matches linear.
_MOST_NEW_ELEMENTS = 1 << 26  # Reassociation can make a tensor that dwarfs all the others.
_GROWTH = 16


@cache
def shipped_rules() -> tuple[Rule, ...]:
    """The proved rules, in each direction in which a match of the source says what the target is."""

    def is_usable(rule: Rule) -> bool:
        sizes = {term.attribute for term in subterms(*rule.target) if term.operator == "enlarge"}
        return (
            all(term.operands for term in rule.source)
            and "enlarge" not in operators_in(*rule.source)  # Enlarged weights are constants like any other.
            and set(variables(*rule.target)) <= set(variables(*rule.source))
            and set(attribute_variables(*rule.target)) - sizes <= set(attribute_variables(*rule.source))
        )

    return tuple(directed for rule in load("rules.txt") for directed in (rule, rule.reversed()) if is_usable(directed))


@dataclass(frozen=True)
class Match:
    """A rule's source bound to nodes, such that its target is well shaped and has the same types."""

    rule: Rule
    bindings: Assignment
    types: dict[Term, SeamedType]

    @property
    def roots(self) -> list[Node]:
        """The nodes to be replaced."""
        return [self.bindings[term] for term in self.rule.source]

    @property
    def inputs(self) -> list[Node]:
        return [self.bindings[term] for term in variables(*self.rule.source)]

    @property
    def operations(self) -> list[Node]:
        return [self.bindings[term] for term in subterms(*self.rule.source) if term.operands]

    @property
    def origins(self) -> tuple[str, ...]:
        return merged_origins(self.operations)


def checked(rule: Rule, bindings: Assignment) -> Match | None:
    """The match, if both sides are well shaped for all run-time sizes and split where the graph does."""
    given = {term: _with_seams(term, rule, bindings) for term in variables(*rule.source)}
    types = infer(rule.roots, given, bindings)
    if types is None:
        return None

    found = subterms(*rule.source)
    pairs = [*((term, term) for term in found), *zip(rule.source, rule.target, strict=True)]
    if any(bindings[old].type != types[new].type for old, new in pairs):
        return None

    sizes = {term: ix.upper(seamed.type.elements) for term, seamed in types.items()}
    fits = max(sizes.values()) <= max(_MOST_NEW_ELEMENTS, _GROWTH * max(sizes[term] for term in found))
    return Match(rule, bindings, types) if fits else None


def _with_seams(variable: Term, rule: Rule, bindings: Assignment) -> SeamedType:
    """A graph records no seams, so a variable is given one where the source splits it. Any guess here is safe."""
    tensor = bindings[variable].type
    for term in subterms(*rule.source):
        if term.operator == SPLITS[0] and variable in variables(term):
            extents = zip(bindings[term.operands[0]].shape, bindings[term].shape, strict=True)
            seams = {whole: (part, None, None) for whole, part in extents if whole != part}
            return SeamedType(tensor, tuple(map(seams.get, tensor.shape)))
    return SeamedType.of(tensor)


class Matcher:
    """A graph in pieces, indexed for matching."""

    def __init__(self, graph: Graph) -> None:
        self.bridge = Bridge(graph)
        self.readers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._positions: dict[Node, int] = {}
        self._by_operator: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self._number(node)

        live = set(graph.results)
        for node in reversed(self._positions):  # A convolution that gave up its bias to a sum is left out.
            if node in live:
                live.update(self._operands(node))

        for node in filter(live.__contains__, self._positions):
            for operand in dict.fromkeys(self._operands(node)):
                self.readers[operand].append(node)
            if reading := self.bridge.read(node):
                self._by_operator[reading.operator].append(node)

    def _operands(self, node: Node) -> tuple[Node, ...]:
        reading = self.bridge.read(node)
        return reading.operands if reading else node.inputs

    def _number(self, node: Node) -> None:
        if node not in self._positions:
            for operand in self._operands(node):  # Only pieces are new, so this is shallow.
                self._number(operand)
            self._positions[node] = len(self._positions)

    def matches(self, rule: Rule) -> Iterator[Match]:
        """Each place where the rule can be applied."""
        seen: set[frozenset[Node]] = set()
        for node in self._by_operator[rule.source[0].operator]:
            for bindings in self._completed(rule.source, node, {}):
                roots = frozenset(bindings[term] for term in rule.source)
                if len(roots) < len(rule.source) or (len(roots) > 1 and roots in seen):
                    continue
                for sized in self._with_filter_sizes(rule, bindings):
                    if (match := checked(rule, sized)) and self._is_private(match) and not self._makes_cycle(match):
                        seen.add(roots)
                        yield match

    def _completed(self, patterns: Sequence[Term], node: Node, bound: Assignment) -> Iterator[Assignment]:
        """Matches the first pattern at the node, and each further one near something that it shares."""
        for bindings in unify(patterns[:1], [node], self.bridge.read, bound):
            if len(patterns) == 1:
                yield bindings
                continue
            partners = (place for place in self._places(patterns[1], bindings) if place is not node)
            completed = (found for partner in partners for found in self._completed(patterns[1:], partner, bindings))
            yield from islice(completed, _MOST_PARTNERS)

    def _places(self, pattern: Term, bindings: Assignment) -> Iterator[Node]:
        """The nodes that could match, found by climbing from a part of the pattern that is bound already."""
        if pattern in bindings:
            yield bindings[pattern]
        elif shared := [operand for operand in pattern.operands if any(part in bindings for part in subterms(operand))]:
            for operand in self._places(shared[0], bindings):
                yield from self.readers[operand]

    def _with_filter_sizes(self, rule: Rule, bindings: Assignment) -> Iterator[Assignment]:
        """A filter is enlarged only to the size of a neighbour's, with which it might then merge."""
        names = [name for name in attribute_variables(*rule.target) if name not in bindings]
        if not names:
            yield bindings
            return

        matched = [bindings[term] for term in subterms(*rule.source) if term.operator == "conv"]
        neighbours = matched if len(matched) > 1 else [other for node in matched for other in self._neighbours(node)]
        slidings = {conv.attribute for conv in self._convolutions(matched)}
        filters = (conv.operands[1] for conv in self._convolutions(neighbours) if conv.attribute in slidings)
        for taps in dict.fromkeys(weights.shape[1:-1] for weights in filters):
            yield {**bindings, names[0]: taps}

    def _neighbours(self, node: Node) -> list[Node]:
        """The nodes that share its first input or one of its readers."""
        joined = (other for reader in self.readers[node] for other in self._operands(reader))
        return [*self.readers[node.inputs[0]], *joined]

    def _convolutions(self, nodes: Sequence[Node]) -> list[Reading]:
        return [reading for reading in map(self.bridge.read, nodes) if reading and reading.operator == "conv"]

    def _is_private(self, match: Match) -> bool:
        """Whether the tensors inside the match go away with it. Otherwise their work would be done twice."""
        operations, results = match.operations, self.bridge.graph.results
        inner = (node for node in operations if node not in match.roots)
        return all(node not in results and all(reader in operations for reader in self.readers[node]) for node in inner)

    def _makes_cycle(self, match: Match) -> bool:
        """Whether an input is computed from one of the results, as B is in `matmul(A, B)` with `B = matmul(A, C)`."""
        roots = match.roots
        earliest = min(self._positions[root] for root in roots)
        pending = match.inputs
        seen: set[Node] = set()
        while pending:
            if (node := pending.pop()) in roots:
                return True
            if node not in seen and self._positions[node] > earliest:
                seen.add(node)
                pending += self._operands(node)
        return False
