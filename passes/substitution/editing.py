"""Applies matches to a graph. Any number of them are collected first, so the graph is copied only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache

from mlcc.errors import InternalError
from mlcc.ir import Array, Builder, Graph, Node, ops
from mlcc.ir.interpreter import evaluate_node
from mlcc.passes.common.aliases import with_aliases
from mlcc.passes.common.packed import encoding_of
from mlcc.passes.substitution.bridge import Bridge, Reading
from mlcc.passes.substitution.matching import Match, checked, shipped_rules
from mlcc.passes.substitution.operators import SeamedType, attribute_of, lower
from mlcc.passes.substitution.terms import SPLITS, Rule, subterms, unify, variables


class Edit:
    """Pending replacements. What they build can be read and replaced in turn."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._readings: dict[Node, Reading] = {}
        self._replacements: dict[Node, Node] = {}
        self._weights: set[Node] = set()  # Built from constants alone. Those that survive are computed at the end.
        self.computed_weights: list[Array] = []  # Those of them that took arithmetic, once the edit is finished.
        self._sparse = {node.inputs[1] for node in bridge.graph.nodes if _is_sparse(node.op)}  # Filters with gaps.

    def read(self, node: Node) -> Reading | None:
        """The node's reading, on what has replaced its operands."""
        reading = self._readings.get(node) or self._bridge.read(node)
        if reading is None:
            return None
        return reading._replace(operands=tuple(self._replacements.get(old, old) for old in reading.operands))

    def build(
        self,
        operator: str,
        attribute: Hashable,
        operands: Sequence[Node],
        origins: tuple[str, ...],
        types: Sequence[SeamedType] = (),
    ) -> Node:
        """A new node. `types` are those of the operands, if their seams matter."""
        lowered = lower(operator, attribute, *(types or (SeamedType.of(operand.type) for operand in operands)))
        if lowered is None:
            raise InternalError(f"a substitution built an ill-shaped {operator}", found=f"{operands} from {origins}")
        op, result = lowered
        if isinstance(op, ops.Conv):
            op = replace(op, sparse=operands[1] in self._sparse)

        node = Node(op, tuple(operands), result.type, origins)
        if self._has_gaps(operator, operands):
            self._sparse.add(node)
        self._readings[node] = Reading(operator, attribute, tuple(operands))
        if all(map(self._is_weight, operands)):
            self._weights.add(node)
        return node

    def replace(self, old: Node, new: Node) -> None:
        self._replacements[old] = new

    def apply(self, match: Match) -> list[Node]:
        """Builds the rule's target, and returns what replaces each root."""
        rule, origins = match.rule, match.origins
        own_origins = {term: root.origins for term, root in zip(rule.target, match.roots, strict=True)}
        built = {term: match.bindings[term] for term in variables(*rule.target)}
        for term in subterms(*rule.target):
            if term.operands:
                built[term] = self.build(
                    term.operator,
                    attribute_of(term, match.bindings),
                    [built[operand] for operand in term.operands],
                    own_origins.get(term, origins) if term.operator in SPLITS else origins,
                    [match.types[operand] for operand in term.operands],
                )
        for root, term in zip(match.roots, rule.target, strict=True):
            self.replace(root, built[term])
        return [built[term] for term in rule.target]

    def merge(self, first: Node, second: Node) -> tuple[Rule, Node] | None:
        """Makes two nodes the head and tail of one, if a rule does that and concatenates only weights.

        Returns the rule and the one node.
        """
        for rule in merging_rules():
            for bindings in unify(rule.source, [first, second], self.read, {}):
                joined = variables(*(term for term in subterms(*rule.target) if term.operator == "concat"))
                parts = [bindings[term] for term in joined]
                are_weights = all(map(self._is_weight, parts)) or _are_packed_alike(parts)
                if are_weights and (match := checked(rule, bindings)):
                    return rule, self.apply(match)[0].inputs[0]
        return None

    def finish(self) -> Graph:
        """The graph with the replacements, and with the weights that it still reads computed."""
        bridge = self._bridge
        opened = {bridge.owners[old] for old in self._replacements if old in bridge.owners}
        aliases = {owner: bridge.in_pieces[owner] for owner in opened} | self._replacements

        def alias_of(node: Node) -> Node | None:
            if node in self._weights and node not in aliases:
                aliases[node] = Builder().constant(self._value(node))
            return aliases.get(node)

        result = with_aliases(bridge.graph, alias_of)
        if result is None:
            raise InternalError("a substitution made a cycle")
        return result

    def _has_gaps(self, operator: str, operands: Sequence[Node]) -> bool:
        """Whether the result is a filter with zeros that stand for no tap. A sum with a whole filter has none."""
        gaps = [operand in self._sparse for operand in operands]
        if operator in ("enlarge", "conv"):
            return operator == "enlarge"
        return all(gaps) if operator == "add" else any(gaps)

    def _is_weight(self, node: Node) -> bool:
        return node.array is not None or node in self._weights

    def _value(self, weight: Node) -> Array:
        if weight.array is not None:
            return weight.array
        operands = _parts(weight) if isinstance(weight.op, ops.Concat) else weight.inputs
        arrays = [self._value(operand) for operand in operands]
        value = evaluate_node(weight, arrays)
        if not weight.op.only_moves_data and all(array.any() for array in arrays):
            self.computed_weights.append(value)
        return value


def _are_packed_alike(weights: Sequence[Node]) -> bool:
    """Constant folding joins such weights."""
    encodings = set(map(encoding_of, weights))
    return len(encodings) == 1 and None not in encodings


def _is_sparse(op: ops.Op) -> bool:
    return isinstance(op, ops.Conv) and op.sparse


def _parts(concat: Node) -> list[Node]:
    """The leaves of nested concatenations, so that each weight is copied once."""
    return [part for operand in concat.inputs for part in (_parts(operand) if operand.op == concat.op else [operand])]


@cache
def merging_rules() -> tuple[Rule, ...]:
    """The rules whose target ends in a split."""
    return tuple(rule for rule in shipped_rules() if tuple(term.operator for term in rule.target) == SPLITS)
