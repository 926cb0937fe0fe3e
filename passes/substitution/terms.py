"""The language of axioms and rules: terms, equations between them, their text, and pattern matching."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

COMMUTATIVE = frozenset({"add", "mul"})
SPLITS = ("head", "tail")  # The two results of one operator, `split`.


class Term(NamedTuple):
    """`operator[attribute](operands)`, or with no operands a variable that stands for any tensor.

    An attribute is an axis, or the name of a variable that stands for any value of it.
    """

    operator: str
    attribute: str | int | None = None
    operands: tuple[Term, ...] = ()

    def __str__(self) -> str:
        attribute = "" if self.attribute is None else f"[{self.attribute}]"
        return f"{self.operator}{attribute}({', '.join(map(str, self.operands))})" if self.operands else self.operator


Side: TypeAlias = tuple[Term, ...]


class Rule(NamedTuple):
    """Each term of `source` equals the term at the same place in `target`, wherever both sides are well shaped."""

    name: str
    source: Side
    target: Side

    def __str__(self) -> str:
        return f"{self.name}: {', '.join(map(str, self.source))} = {', '.join(map(str, self.target))}"

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.source, self.target

    @property
    def roots(self) -> Side:
        """The terms of both sides."""
        return *self.source, *self.target

    def reversed(self) -> Rule:
        return Rule(f"{self.name}-reversed", self.target, self.source)


def subterms(*roots: Term) -> list[Term]:
    """Each distinct subterm once, after its operands."""
    found: dict[Term, None] = {}
    for root in roots:
        found.update(dict.fromkeys((*subterms(*root.operands), root)))
    return list(found)


def variables(*roots: Term) -> list[Term]:
    """The tensor variables, in order of appearance."""
    return [term for term in subterms(*roots) if not term.operands]


def attribute_variables(*roots: Term) -> list[str]:
    """The attribute variables, innermost first."""
    return list(dict.fromkeys(term.attribute for term in subterms(*roots) if isinstance(term.attribute, str)))


def operators_in(*roots: Term) -> list[str]:
    """The operators in the order in which they run. A head and a tail of one tensor are one `split`."""
    steps = (term._replace(operator="split") if term.operator in SPLITS else term for term in subterms(*roots))
    return [term.operator for term in dict.fromkeys(steps) if term.operands]


def products_in(side: Side) -> int:
    return sum(operator in ("matmul", "conv") for operator in operators_in(*side))


# ---- Text ----------------------------------------------------------------------------------------------------


def parse_rule(line: str) -> Rule:
    """The inverse of `str(rule)`."""
    name, equation = line.split(":")
    source, target = (ast.parse(f"[{side}]", mode="eval").body for side in equation.split("="))
    match source, target:
        case ast.List(elts=left), ast.List(elts=right) if len(left) == len(right):
            return Rule(name, tuple(map(_parse_term, left)), tuple(map(_parse_term, right)))
    raise ValueError(f"the two sides must have as many terms: {line}")


def _parse_term(node: ast.expr) -> Term:
    match node:
        case ast.Name(id=name):
            return Term(name)
        case ast.Call(func=ast.Name(id=name), args=operands):
            return Term(name, None, tuple(map(_parse_term, operands)))
        case ast.Call(func=ast.Subscript(value=ast.Name(id=name), slice=inside), args=operands):
            attribute = inside.id if isinstance(inside, ast.Name) else int(ast.literal_eval(inside))
            return Term(name, attribute, tuple(map(_parse_term, operands)))
    raise ValueError(f"not a term: {ast.unparse(node)}")


def load(name: str) -> tuple[Rule, ...]:
    """The equations in one of this package's files: one on each line, with `#` for comments."""
    lines = files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines()
    return tuple(parse_rule(line) for line in lines if line and not line.startswith("#"))


# ---- Matching ------------------------------------------------------------------------------------------------

# What each subterm of a pattern stands for, and each attribute variable.
Assignment: TypeAlias = Mapping[Term | str, Any]
# A subject's operator, attribute and operands, if it has any. Subjects are terms in pruning, and nodes otherwise.
Reader: TypeAlias = Callable[[Any], tuple[str, Hashable, tuple[Any, ...]] | None]


def unify(patterns: Sequence[Term], subjects: Sequence[Any], read: Reader, bound: Assignment) -> Iterator[Assignment]:
    """Every way to extend `bound` so that each pattern matches its subject, up to commutativity."""
    if not patterns:
        yield bound
        return
    for extended in _unify_one(patterns[0], subjects[0], read, bound):
        yield from unify(patterns[1:], subjects[1:], read, extended)


def _unify_one(pattern: Term, subject: Any, read: Reader, bound: Assignment) -> Iterator[Assignment]:
    if pattern in bound or not pattern.operands:
        if bound.get(pattern, subject) == subject:
            yield {**bound, pattern: subject}
        return
    if (reading := read(subject)) is None or reading[0] != pattern.operator:
        return
    _, attribute, operands = reading

    extended = {**bound, pattern: subject}
    wanted = pattern.attribute
    if isinstance(wanted, str):  # A variable, which is bound now if it was not before.
        wanted = extended.setdefault(wanted, attribute)
    if wanted == attribute:
        yield from unify(pattern.operands, operands, read, extended)
        if pattern.operator in COMMUTATIVE:
            yield from unify(pattern.operands, operands[::-1], read, extended)
