"""Offers each match of a shipped rule to the search."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from mlcc.ir import Graph, Node
from mlcc.passes.common.scaling import may_move, may_store
from mlcc.passes.search.moves import Move
from mlcc.passes.substitution.editing import Edit, merging_rules
from mlcc.passes.substitution.matching import Match, Matcher, shipped_rules
from mlcc.passes.substitution.operators import Activation, attribute_of
from mlcc.passes.substitution.terms import Rule, attribute_variables, operators_in, products_in, subterms

# Fusion makes these free in any order, so a rule among them alone cannot change a kernel's work.
_FUSED_ANYWAY = frozenset({"add", "mul", "scale", "bias", "activate", "transpose"})


def moves(graph: Graph) -> Iterator[Move]:
    """Every substitution that applies to a canonical graph, those that remove the most products first."""
    matcher = Matcher(graph)
    for rule in _offered_rules():
        for match in filter(_has_movable_scales, matcher.matches(rule)):
            apply = partial(_applied, matcher, match)
            yield Move("substitution", rule.name, match.origins, _signature(matcher, match), apply)


@cache
def _offered_rules() -> list[Rule]:
    rules = (rule for rule in shipped_rules() if not _FUSED_ANYWAY.issuperset(operators_in(*rule.roots)))
    return sorted(rules, key=lambda rule: products_in(rule.target) - products_in(rule.source))


def _has_movable_scales(match: Match) -> bool:
    scales = (attribute_of(term, match.bindings) for term in subterms(*match.rule.source) if term.operator == "scale")
    return all(isinstance(scale, int | float) and may_move(scale) for scale in scales)


def _applied(matcher: Matcher, match: Match) -> Graph:
    """After a merge, the biases and activations of the two parts are merged too, as far as rules allow.

    The graph stays as it is if the rule computes weights that are out of range.
    """
    edit, pair = Edit(matcher.bridge), match.roots
    edit.apply(match)
    while match.rule in merging_rules() and all(_has_one_reader(matcher, node) for node in pair):
        pair = [matcher.readers[node][0] for node in pair]
        if not edit.merge(*pair):
            break
    result = edit.finish()
    return result if all(map(may_store, edit.computed_weights)) else matcher.bridge.graph


def _has_one_reader(matcher: Matcher, node: Node) -> bool:
    return len(matcher.readers[node]) == 1 and node not in matcher.bridge.graph.results


def _signature(matcher: Matcher, match: Match) -> str:
    """The rule, what it is applied to, and what is on either side of that."""
    values = (match.bindings[name] for name in attribute_variables(*match.rule.roots))
    attributes = [value.expression.digest if isinstance(value, Activation) else value for value in values]
    return f"{match.rule.name} {attributes} {match.inputs} {[matcher.readers[root] for root in match.roots]}"
