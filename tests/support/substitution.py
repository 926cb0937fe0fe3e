"""Turns the terms of an axiom or a rule into IR graphs of random, uneven shapes."""

from functools import cache
from itertools import product
from random import Random

import numpy as np

from mlcc.ir import DType, TensorType, interpret, ops
from mlcc.ir import scalar as sc
from mlcc.passes.substitution.operators import Activation, SeamedType, Sliding, attribute_of, lower
from mlcc.passes.substitution.terms import SPLITS, subterms, variables
from tests.support.passes import Case

_X = sc.argument(0, DType.FLOAT32)
_ATTRIBUTES = {
    "k": [-1, -2, 0],
    "s": [-1.5, 0.25],
    "f": [Activation(function, DType.FLOAT32) for function in (sc.call("maximum", _X, 0), sc.call("tanh", _X))],
    "n": [(3, 3), (5, 3)],
    "p": [(Sliding(),) * 2, (Sliding(2), Sliding(1, 2)), (Sliding(1, 1, 1, 0), Sliding(1, 1, -1, -1))],
    "q": [(ops.Window(3, before=1, after=1),) * 2, (ops.Window(2, 2), ops.Window(3, 1, 2, 2, 1))],
}
_EXTENTS = (1, 2, 3, 5)
_MIDDLES = {2: [()], 3: [(1,), (2,), (3,), (5,)], 4: [(1, 1), (3, 3), (1, 3), (6, 7)]}
_SEAMS = {2: (1, None, None), 5: (2, None, None)}  # By extent.
_TRIES = 400


@cache
def _pool(rank, with_seams):
    shapes = [(first, *middle, last) for first, middle, last in product(_EXTENTS, _MIDDLES[rank], _EXTENTS)]
    plain = [SeamedType.of(TensorType(DType.FLOAT32, shape)) for shape in shapes]
    return plain + [seamed._replace(seams=tuple(map(_SEAMS.get, seamed.shape))) for seamed in plain if with_seams]


def draw(rule, random):
    """Attributes, and a type for each subterm, with which both sides are well shaped."""
    terms = subterms(*rule.roots)
    names = variables(*terms)
    ready = [
        [term for term in terms if term.operands and max(map(names.index, variables(term))) == at]
        for at in range(len(names))
    ]
    has_window = any(term.attribute in ("p", "q", "n") for term in terms)
    has_split = any(term.operator in SPLITS for term in terms)
    for _ in range(200):
        attributes = {name: random.choice(values) for name, values in _ATTRIBUTES.items()}
        pool = _pool(4 if has_window else random.choice([2, 2, 3]), has_split)
        if types := _assign(list(zip(names, ready, strict=True)), {}, attributes, pool, random, iter(range(_TRIES))):
            return attributes, types
    raise AssertionError(f"no shapes found for {rule}")


def _assign(pending, types, attributes, pool, random, tries):
    if not pending:
        return types
    (variable, terms), *others = pending
    for seamed, _ in zip(random.sample(pool, len(pool)), tries, strict=False):
        grown = {**types, variable: seamed}
        for term in terms:
            lowered = lower(
                term.operator, attribute_of(term, attributes), *(grown[operand] for operand in term.operands)
            )
            if lowered is None:
                break
            grown[term] = lowered[1]
        else:
            if found := _assign(others, grown, attributes, pool, random, tries):
                return found
    return None


def build(case, roots, attributes, types):
    """A node for each root, on fed inputs."""
    nodes = {}
    for term in subterms(*roots):
        if term.operands:
            op, _ = lower(term.operator, attribute_of(term, attributes), *(types[operand] for operand in term.operands))
            nodes[term] = case.add(op, *(nodes[operand] for operand in term.operands))
        else:
            nodes[term] = case.fed(*types[term].shape)
    return [nodes[root] for root in roots]


def holds(rule, trials):
    """Whether the IR's NumPy references give both sides the same values, on each of several random shapes."""
    random = Random(rule.name)
    for _ in range(trials):
        case = Case()
        graph = case.graph(*build(case, rule.roots, *draw(rule, random)))
        values, count = list(interpret(graph, case.feeds).values()), len(rule.source)
        for left, right in zip(values[:count], values[count:], strict=True):
            if left.shape != right.shape or not np.allclose(left, right, rtol=1e-4, atol=1e-4):
                return False
    return True
