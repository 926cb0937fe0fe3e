"""Polynomials with integer coefficients, as dictionaries. The atoms are opaque here: they only have to sort."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from mlcc.ir.index import Atom

Monomial: TypeAlias = tuple["Atom", ...]  # Sorted. The empty one is the constant's.
Terms: TypeAlias = dict[Monomial, int]  # No coefficient is 0.


def accumulate(terms: Terms, more: Terms, scale: int = 1) -> None:
    """Adds `more * scale` in place."""
    for atoms, factor in more.items():
        if not terms.setdefault(atoms, 0) + scale * factor:
            del terms[atoms]
        else:
            terms[atoms] += scale * factor


def subtract(left: Terms, right: Terms) -> Terms:
    result = dict(left)
    accumulate(result, right, -1)
    return result


def multiply(left: Terms, right: Terms) -> Terms:
    result: Terms = {}
    for atoms, factor in left.items():
        accumulate(result, {tuple(sorted(atoms + others)): scale for others, scale in right.items()}, factor)
    return result


def divide(top: Terms, bottom: Terms) -> tuple[Terms, Terms]:
    """Long division: `(q, r)` with `top == q * bottom + r`, where `q` takes the terms that divide exactly."""
    lead = max(bottom, key=_graded)
    quotient: Terms = {}
    rest = dict(top)

    while divisible := [
        atoms for atoms, factor in rest.items() if factor % bottom[lead] == 0 and not Counter(lead) - Counter(atoms)
    ]:
        atoms = max(divisible, key=_graded)
        term = {tuple(sorted((Counter(atoms) - Counter(lead)).elements())): rest[atoms] // bottom[lead]}
        accumulate(quotient, term)
        accumulate(rest, multiply(term, bottom), -1)
    return quotient, rest


def _graded(atoms: Monomial) -> tuple[int, Monomial]:
    return len(atoms), atoms


def in_reading_order(terms: Terms) -> list[tuple[Monomial, int]]:
    """The largest coefficients first, and the constant last."""
    return sorted(terms.items(), key=lambda term: (not term[0], -abs(term[1])))


def infix(terms: Terms, spell_atom: Callable[[Atom], str]) -> str:
    """Text that both people and C understand."""
    text = ""
    for atoms, factor in in_reading_order(terms):
        parts = [spell_atom(atom) for atom in atoms] + ([str(abs(factor))] if abs(factor) != 1 or not atoms else [])
        text += (" - " if factor < 0 else " + ") + " * ".join(parts)
    return text[3:] if text.startswith(" + ") else f"-{text[3:]}" if text else "0"
