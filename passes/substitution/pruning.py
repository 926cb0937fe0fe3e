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
    products_in,
    subterms,
    unify,
    variables,
)


def has_common_ending(rule: Rule, fingerprints: Mapping[Term, bytes]) -> bool:
    """Whether the rule is smaller ones in disguise: both sides end alike, and are equal before that ending too."""

    def equal(left: Term, right: Term) -> bool:
        return left == right or (left in fingerprints and fingerprints[left] == fingerprints.get(right))

    def end_alike(left: Term, right: Term) -> bool:
        orders = permutations(right.operands) if right.operator in COMMUTATIVE else [right.operands]
        return left[:2] == right[:2] and any(all(map(equal, left.operands, order)) for order in orders)

    # Only a split makes two results of one piece of work. Without one, each result has a rule of its own.
    independent = len(rule.source) > 1 and not any(root.operator in SPLITS for root in rule.roots)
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
        if _contains(rule, detours) or any(is_instance(rule, other) for other in by_roots[_root_operators(rule)]):
            continue
        if found := next(filter(proves, _generalisations(rule)), None):
            proved.append(found)
            by_roots[_root_operators(found)].append(found)
            detours += _detours(found)
        else:
            unproved.append(rule)
    return _named(proved), unproved


def is_instance(rule: Rule, general: Rule) -> bool:
    """Whether replacing the variables of `general` can give `rule`, in either direction."""
    if len(rule.source) != len(general.source):
        return False

    for source, target in (rule.sides, rule.reversed().sides):
        for pairs in permutations(zip(source, target, strict=True)):
            subjects = [pair[side] for side in (0, 1) for pair in pairs]
            if next(unify(general.roots, subjects, lambda term: term, {}), None) is not None:
                return True
    return False


def _detours(rule: Rule) -> list[Term]:
    """A side that takes two operators where the other takes fewer, as two transposes do."""
    shorter, longer = sorted(rule.sides, key=lambda side: len(operators_in(*side)))
    return list(longer) if len(longer) == 1 and len(operators_in(*shorter)) < len(operators_in(*longer)) == 2 else []


def _contains(rule: Rule, patterns: Iterable[Term]) -> bool:
    terms = subterms(*rule.roots)
    return any(any(unify([pattern], [term], lambda subject: subject, {})) for pattern in patterns for term in terms)


def _root_operators(rule: Rule) -> tuple[str, ...]:
    """What a rule has in common with its instances, unless a side is a bare variable."""
    return tuple(sorted(root.operator for root in rule.roots)) if all(root.operands for root in rule.roots) else ()


def _generality(rule: Rule) -> tuple[int, int, str]:
    """A rule sorts before its instances."""

    def size(term: Term) -> int:
        return 1 + sum(map(size, term.operands))

    return sum(map(size, rule.roots)), -len(variables(*rule.roots)), str(rule)


def _generalisations(rule: Rule) -> list[Rule]:
    """The rule for any axis, if it names just one and its source says which, and then the rule itself."""

    def axes_in(side: Side) -> set[int]:
        return {term.attribute for term in subterms(*side) if isinstance(term.attribute, int)}

    axes = axes_in(rule.source)
    if len(axes) != 1 or not axes_in(rule.target) <= axes:
        return [rule]
    return [_mapped(rule, lambda term: term._replace(attribute="k") if term.attribute in axes else term), rule]


def _mapped(rule: Rule, change: Callable[[Term], Term]) -> Rule:
    def rebuild(term: Term) -> Term:
        return change(term._replace(operands=tuple(map(rebuild, term.operands))))

    return Rule(rule.name, tuple(map(rebuild, rule.source)), tuple(map(rebuild, rule.target)))


def _normalised(rule: Rule) -> Rule:
    """The side with more work first, a head before its tail, and the variables in alphabetical order."""

    def work(side: Side) -> tuple[int, bool, int, list[str]]:
        steps = operators_in(*side)
        return products_in(side), "enlarge" not in steps, len(steps), steps

    def has_tail(pair: tuple[Term, Term]) -> bool:
        return any(term.operator == "tail" for term in subterms(*pair))

    heavier, lighter = sorted(rule.sides, key=work, reverse=True)
    pairs = sorted(zip(heavier, lighter, strict=True), key=has_tail)
    rule = Rule(rule.name, tuple(left for left, _ in pairs), tuple(right for _, right in pairs))

    names = dict(zip(variables(*rule.roots), map(Term, "ABCDEFGH"), strict=False))
    return _mapped(rule, lambda term: term if term.operands else names[term])


def _named(rules: Iterable[Rule]) -> list[Rule]:
    """Each rule is named after its operators, with a number if others have the same."""
    seen: Counter[str] = Counter()
    named = []
    for rule in rules:
        name = "-to-".join("-".join(operators_in(*side)) or "nothing" for side in rule.sides)
        seen[name] += 1
        named.append(rule._replace(name=name if seen[name] == 1 else f"{name}-{seen[name]}"))
    return sorted(named)
