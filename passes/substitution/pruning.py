"""Reduces candidate equations to the most general ones that can be proved."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import permutations

from mlcc.passes.substitution.terms import (
    COMMUTATIVE,
    SPLITS,
    Rule,
    Side,
    Term,
    operators_in,
    subterms,
    unify,
    variables,
)

_PRODUCTS = ("matmul", "conv")


def has_common_ending(rule: Rule, fingerprints: Mapping[Term, bytes]) -> bool:
    """Whether the rule is smaller ones in disguise: both sides end alike, and are equal before that ending too."""

    def equal(left: Term, right: Term) -> bool:
        return left == right or (left in fingerprints and fingerprints[left] == fingerprints.get(right))

    def end_alike(left: Term, right: Term) -> bool:
        orders = permutations(right.operands) if right.operator in COMMUTATIVE else [right.operands]
        return left[:2] == right[:2] and any(all(map(equal, left.operands, order)) for order in orders)

    # Only a split makes two results of one piece of work. Without one, each result has a rule of its own.
    independent = len(rule.source) > 1 and not any(one.operator in SPLITS for one in (*rule.source, *rule.target))
    return independent or any(map(end_alike, rule.source, rule.target))


def most_general(candidates: Iterable[Rule], proves: Callable[[Rule], bool]) -> tuple[list[Rule], list[Rule]]:
    """The proved rules, named, and the candidates that could not be proved.

    No rule is an instance of another. That prunes renamed inputs, merged inputs, and common subgraphs at the inputs.
    Nor does a rule take a detour that a smaller one removes.
    """
    proved: list[Rule] = []
    unproved: list[Rule] = []
    detours: list[Term] = []
    by_roots: defaultdict[tuple[str, ...], list[Rule]] = defaultdict(list)
    for rule in sorted(set(map(_normalised, candidates)), key=_generality):
        if _contains(rule, detours) or any(is_instance(rule, other) for other in by_roots[_roots(rule)]):
            continue
        if found := next(filter(proves, _generalisations(rule)), None):
            proved.append(found)
            by_roots[_roots(found)].append(found)
            detours += _detours(found)
        else:
            unproved.append(rule)
    return _named(proved), unproved


def is_instance(rule: Rule, general: Rule) -> bool:
    """Whether replacing the variables of `general` can give `rule`, in either direction."""
    for source, target in ((rule.source, rule.target), (rule.target, rule.source)):
        for pairs in permutations(zip(source, target, strict=True)) if len(source) == len(general.source) else ():
            subjects = [pair[side] for side in (0, 1) for pair in pairs]
            if next(unify((*general.source, *general.target), subjects, lambda term: term, {}), None) is not None:
                return True
    return False


def _detours(rule: Rule) -> list[Term]:
    """A side that takes two operators where the other takes fewer, as two transposes do."""
    shorter, longer = sorted(rule[1:], key=lambda side: len(operators_in(*side)))
    return list(longer) if len(longer) == 1 and len(operators_in(*shorter)) < len(operators_in(*longer)) == 2 else []


def _contains(rule: Rule, patterns: Iterable[Term]) -> bool:
    terms = subterms(*rule.source, *rule.target)
    return any(any(unify([pattern], [term], lambda one: one, {})) for pattern in patterns for term in terms)


def _roots(rule: Rule) -> tuple[str, ...]:
    """What a rule has in common with its instances, unless a side is a bare variable."""
    roots = (*rule.source, *rule.target)
    return tuple(sorted(one.operator for one in roots)) if all(one.operands for one in roots) else ()


def _generality(rule: Rule) -> tuple[int, int, str]:
    """A rule sorts before its instances."""

    def size(term: Term) -> int:
        return 1 + sum(map(size, term.operands))

    roots = (*rule.source, *rule.target)
    return sum(map(size, roots)), -len(variables(*roots)), str(rule)


def _generalisations(rule: Rule) -> list[Rule]:
    """The rule for any axis, if it names just one and its source says which, and then the rule itself."""
    axes = [{one.attribute for one in subterms(*side) if isinstance(one.attribute, int)} for side in rule[1:]]
    if len(axes[0]) != 1 or not axes[1] <= axes[0]:
        return [rule]
    return [_mapped(rule, lambda one: one._replace(attribute="k") if one.attribute in axes[0] else one), rule]


def _mapped(rule: Rule, change: Callable[[Term], Term]) -> Rule:
    def rebuild(term: Term) -> Term:
        return change(term._replace(operands=tuple(map(rebuild, term.operands))))

    return Rule(rule.name, tuple(map(rebuild, rule.source)), tuple(map(rebuild, rule.target)))


def _normalised(rule: Rule) -> Rule:
    """The side with more work first, a head before its tail, and the variables in alphabetical order."""

    def work(side: Side) -> tuple[int, bool, int, list[str]]:
        steps = operators_in(*side)
        return sum(one in _PRODUCTS for one in steps), "enlarge" not in steps, len(steps), steps

    def has_tail(pair: tuple[Term, Term]) -> bool:
        return any(one.operator == "tail" for one in subterms(*pair))

    pairs = sorted(zip(*sorted(rule[1:], key=work, reverse=True), strict=True), key=has_tail)
    rule = Rule(rule.name, tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))
    names = dict(zip(variables(*rule.source, *rule.target), map(Term, "ABCDEFGH"), strict=False))
    return _mapped(rule, lambda term: term if term.operands else names[term])


def _named(rules: Iterable[Rule]) -> list[Rule]:
    """Each rule is named after its operators, with a number if others have the same."""
    seen: Counter[str] = Counter()
    named = []
    for rule in rules:
        name = "-to-".join("-".join(operators_in(*side)) or "nothing" for side in rule[1:])
        seen[name] += 1
        named.append(rule._replace(name=name if seen[name] == 1 else f"{name}-{seen[name]}"))
    return sorted(named)
