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
