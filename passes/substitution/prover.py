"""Proves rules from the axioms with z3. Only `make rules` and the tests import this.

Tensors are one uninterpreted sort and operators uninterpreted functions, so a proof is pure equational reasoning.
Shapes are not modelled: `matching.py` checks them wherever a rule is applied.
"""

from __future__ import annotations

from collections.abc import Sequence

import z3

from mlcc.passes.substitution.terms import Rule, Term, attribute_variables, load, subterms, variables

# z3 may never end on a false rule. This limit counts its steps, not seconds, so the verdict is the same on any machine.
_RESOURCE_LIMIT = 300_000


class Prover:
    """Decides what follows from some axioms, by default those of axioms.txt."""

    def __init__(self, axioms: Sequence[Rule] | None = None) -> None:
        axioms = load("axioms.txt") if axioms is None else axioms
        used = subterms(*(term for axiom in axioms for term in axiom.roots))
        functions = dict.fromkeys(_declaration(term) for term in used if term.operands)
        equations = (_axiom(*pair) for axiom in axioms for pair in zip(axiom.source, axiom.target, strict=True))
        self._theory = "\n".join(("(declare-sort Tensor)", *functions, *equations))
        self._context = z3.Context()

    def proves(self, rule: Rule) -> bool:
        """Whether z3 refutes, within its limit, that some result of the two sides differs."""
        solver = z3.SimpleSolver(ctx=self._context)
        solver.set(rlimit=_RESOURCE_LIMIT, auto_config=False, mbqi=False)  # Axioms are instantiated by matching only.
        constants = (f"(declare-const {name} {sort})" for name, sort in _free(*rule.roots).items())
        same = (f"(= {_spell(left)} {_spell(right)})" for left, right in zip(rule.source, rule.target, strict=True))
        solver.from_string("\n".join((self._theory, *constants, f"(assert (not (and {' '.join(same)})))")))
        return bool(solver.check() == z3.unsat)


def _declaration(term: Term) -> str:
    sorts = ["Tensor"] * len(term.operands)
    if term.attribute is not None:
        sorts.insert(0, "Int")
    return f"(declare-fun op.{term.operator} ({' '.join(sorts)}) Tensor)"


def _free(*roots: Term) -> dict[str, str]:
    """The sort of each variable."""
    return dict.fromkeys(map(str, variables(*roots)), "Tensor") | dict.fromkeys(attribute_variables(*roots), "Int")


def _axiom(left: Term, right: Term) -> str:
    """An equation that either side triggers, provided that it mentions every variable.

    A bare variable would trigger it everywhere. So one that cancels is triggered by a part of what cancels.
    """
    free = _free(left, right)
    binders = " ".join(f"({name} {sort})" for name, sort in free.items())
    places = (left, right) if right.operands else subterms(left)
    triggers = (f":pattern ({_spell(term)})" for term in places if term.operands and _free(term) == free)
    return f"(assert (forall ({binders}) (! (= {_spell(left)} {_spell(right)}) {' '.join(triggers)})))"


def _spell(term: Term) -> str:
    """The term in SMT-LIB."""
    if not term.operands:
        return term.operator

    arguments = [_spell(operand) for operand in term.operands]
    if isinstance(term.attribute, int) and term.attribute < 0:
        arguments.insert(0, f"(- {-term.attribute})")
    elif term.attribute is not None:
        arguments.insert(0, str(term.attribute))
    return f"(op.{term.operator} {' '.join(arguments)})"
