import operator
import random

import numpy as np
import pytest

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Evaluator, grid

BATCH, SEQ, PAST = ix.size("batch", 1, 2, 4), ix.size("seq", 1, 3, 5), ix.size("past", 0, 2, 3)


def random_pair(rng, variables, evaluator, depth):
    """An expression built by the simplifier, and its values computed without it."""
    if depth == 0:
        leaf = rng.choice([*variables, *variables, SEQ, rng.randint(-4, 9)])
        return leaf, evaluator.index(leaf)
    left, left_values = random_pair(rng, variables, evaluator, depth - 1)
    kind = rng.choice(["+", "+", "-", "*", "//", "%", "min", "digits"])
    if kind in ("+", "-", "min"):
        right, right_values = random_pair(rng, variables, evaluator, rng.randrange(depth))
    else:
        right = rng.choice([2, 3, 4, 6, 8, 12, SEQ, SEQ * 4, SEQ + PAST])
        right_values = evaluator.index(right)
    if kind == "min":
        return ix.minimum(left, right), np.minimum(left_values, right_values)
    if kind == "digits":
        return left % right + left // right % 3 * right, left_values % (3 * right_values)
    function = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
    return function[kind](left, right), function[kind](left_values, right_values)


@pytest.mark.parametrize("seed", range(8))
def test_simplification_keeps_values_and_bounds_hold(seed):
    rng = random.Random(seed)
    variables = ix.axes_of((24, SEQ, 4))
    for _ in range(150):
        sizes = {"seq": rng.randint(1, 5), "past": rng.randint(0, 3)}
        evaluator = Evaluator(sizes, grid(variables, (24, sizes["seq"], 4)))
        expression, expected = random_pair(rng, variables, evaluator, 4)
        assert (evaluator.index(expression) == expected).all(), expression
        for low, high in (ix.bounds(expression), ix.span(expression)):
            assert evaluator.index(low) <= expected.min() and expected.max() <= evaluator.index(high), expression


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_clamps_and_roundings_keep_their_values(seed):
    rng, length = random.Random(seed), ix.size("length", 0, 8, 24)
    steps = (
        lambda x, y, n, least: least(x, n),
        lambda x, y, n, least: -least(n - x, 0),
        lambda x, y, n, least: least(x + n, y),
        lambda x, y, n, least: least(x, n) - least(x - n, 0) + y,
        lambda x, y, n, least: (x - (x + 1) % n) // n,
        lambda x, y, n, least: x - least(x - x // n * n - 1, 0),
        lambda x, y, n, least: x * 2 - y,
    )
    for _ in range(40):
        chain = [(length, np.arange(25))]
        for _ in range(6):
            step, number = rng.choice(steps), rng.randint(1, 6)
            (x, x_values), (y, y_values) = chain[-1], rng.choice(chain)
            chain.append((step(x, y, number, ix.minimum), step(x_values, y_values, number, np.minimum)))

        dim, expected = chain[-1]
        assert [ix.concrete(dim, {"length": value}) for value in range(25)] == expected.tolist(), dim
        assert ix.bounds(dim)[0] <= expected.min() and expected.max() <= ix.upper(dim), dim


def test_a_dimension_that_uses_its_predecessor_twice_stays_small():
    dim, value = ix.size("length", 1, 1000, 5000), 1000
    for _ in range(200):
        dim, value = dim // 3 + dim % 7 * 50, value // 3 + value % 7 * 50
    assert ix.concrete(dim) == value
    assert len(str(dim)) < 200 * 500 and len(ix.key_of(dim)) < 10_000


@pytest.mark.parametrize(
    "shape", [(2, 3, 4), (7, 1, 5, 6), (BATCH, SEQ, 12, 64), (BATCH, 12, SEQ, 64), (BATCH, 4, SEQ + PAST, 8)]
)
def test_flattening_round_trips(shape):
    position = ix.variable("position", ix.product(shape))
    assert ix.flatten(ix.unflatten(position, shape), shape) == position
    assert ix.unflatten(ix.flatten(ix.axes_of(shape), shape), shape) == ix.axes_of(shape)


def test_dimensions_divide_exactly():
    assert BATCH * SEQ * 768 // (BATCH * 64) == SEQ * 12
    assert (SEQ + PAST) * (SEQ + PAST) * 6 // (SEQ + PAST) == SEQ * 6 + PAST * 6
    assert ix.minimum(SEQ, 512) == SEQ
    assert ix.concrete(ix.ceil_divide(SEQ, 2), {"seq": 5}) == 3
